"""The metadata that a recording stores on disk. See docs/reference/recorder.md.

Every later release must read version 1, so these structs and those nested in them may only gain optional
fields.
"""

import msgspec

from tasktap.schemas.events import Gap, Job
from tasktap.schemas.wire import RUN_CHANNEL

RECORDING_FORMAT_VERSION = 1
RECORDING_MARKER_FILE_NAME = "tasktap-recording.json"
TASKS_TABLE = "tasks"
EVENTS_TABLE = "events"
# Keys of a tasks file's metadata.
MANIFEST_METADATA_KEY = b"tasktap.manifest"
POSITION_METADATA_KEY = b"tasktap.position"
EMBEDDED_ATTRIBUTES_METADATA_KEY = b"tasktap.attributes"
UNCLEAN_END_GAP = Gap(
    channel=RUN_CHANNEL,
    device=None,
    stage="subscriber",
    reason="a recorded run ended uncleanly",
    count=0,
    unit="tasks",
    lower_bound=True,
)


class RecordingVersion(msgspec.Struct):
    """The contents of the marker file, and the only field that manifests of all versions have."""

    version: int


class SegmentPart(msgspec.Struct):
    """One channel's data in one segment. Its rows, if any, form one Parquet row group."""

    channel: int
    device: int
    first: int  # The number of tasks that the channel had published before this part.
    after: int  # The same count after this part. Each task in between is in the rows or counted in `gaps`.
    source: str | None = None  # None in a part that has no rows and follows a recorder restart.
    job: Job = Job()
    rows: int = 0
    earliest_ns: int | None = None
    gaps: list[tuple[int, Gap]] = []  # Each gap, with the number of rows that precede it.
    is_closed: bool = False
    error: str | None = None


class SegmentManifest(RecordingVersion):
    run: str
    parts: list[SegmentPart]  # In the order of the row groups.
    host: str | None = None  # The host of the run.
    gaps: list[Gap] = []  # Losses that belong to no part.


class EmbeddedAttributes(msgspec.Struct):
    """The byte range of a Parquet file inside a tasks file, between its last row group and its footer.

    It has the same row groups as the tasks file, and the attribute columns that the tasks file lacks.
    """

    offset: int
    size: int


def make_truncation_gap(channel: int, device: int | None) -> Gap:
    """Return the gap for a channel whose recording ends before the channel closed."""
    reason = "the recording stops before its channel did"
    return Gap(
        channel=channel,
        device=device,
        stage="subscriber",
        reason=reason,
        count=0,
        unit="tasks",
        lower_bound=True,
    )


def convert_gap_for_replay(gap: Gap, *, channel: int, device: int | None) -> Gap:
    """Return a stored `gap` as the replaying channel publishes it.

    A gap at stage `subscriber` was the recorder's loss, so its stage becomes `source`.
    """
    stage = "source" if gap.stage == "subscriber" else gap.stage
    return msgspec.structs.replace(gap, channel=channel, device=device, stage=stage)
