"""Plans a recording: one channel for each recorded channel of each run in it."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tasktap.recording.directory_format import (
    RecordingSegment,
    check_recording_version,
    list_segments,
    open_segment,
)
from tasktap.recording.run_markers import read_run_states
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import Gap, Job
from tasktap.schemas.recording import UNCLEAN_END_GAP, SegmentManifest, SegmentPart, convert_gap_for_replay
from tasktap.schemas.source_plans import ChannelPlan, RecordedChannelPlan, SourcePlan
from tasktap.schemas.wire import RUN_CHANNEL
from tasktap.sources.progress_reporter import ProgressReporter
from tasktap.util.gap_totals import GapTotals
from tasktap.util.text import sanitize_path


@dataclass(kw_only=True)
class _ChannelExtent:
    """The segments that contain one recorded channel."""

    identity_part: SegmentPart  # The last part that has a source, or else the first part.
    first_segment: int
    last_segment: int = 0
    row_count: int = 0


class _ManifestIndex:
    """The contents of a recording's manifests, indexed by channel and by run."""

    def __init__(self) -> None:
        self.extents: dict[tuple[str, int], _ChannelExtent] = {}  # The key is (run, channel).
        self.origin_ns_by_run: dict[str, int] = {}
        self.host_by_run: dict[str, str] = {}
        self.gaps: list[Gap] = []

    def add_manifest(self, segment: RecordingSegment, manifest: SegmentManifest) -> None:
        self.gaps += manifest.gaps
        if manifest.host:
            self.host_by_run[segment.run] = manifest.host
        for part in manifest.parts:
            extent = self.extents.setdefault(
                (segment.run, part.channel), _ChannelExtent(identity_part=part, first_segment=segment.number)
            )
            extent.last_segment = segment.number
            extent.row_count += part.rows
            if part.source is not None:
                extent.identity_part = part
            if part.earliest_ns is not None:
                origin_ns = self.origin_ns_by_run.get(segment.run, part.earliest_ns)
                self.origin_ns_by_run[segment.run] = min(part.earliest_ns, origin_ns)


def plan_recording(directory: Path, progress: ProgressReporter) -> SourcePlan:
    check_recording_version(directory)
    index = _ManifestIndex()
    try:
        # A run may end or start while the segments are listed.
        earlier_live_runs = read_run_states(directory).live_runs
        segments = list_segments(directory)
        states = read_run_states(directory)
        with progress("Reading the recording", len(segments)) as advance_progress:
            for segment in segments:
                path = segment.get_path(directory)
                with contextlib.suppress(FileNotFoundError), open_segment(path) as (_, manifest):
                    index.add_manifest(segment, manifest)
                advance_progress(1)
    except OSError as error:
        raise TasktapError(f"{error.filename}: {error.strerror}") from None
    if states.unclean_runs:
        index.gaps.append(UNCLEAN_END_GAP)
    if not (index.extents or index.gaps):
        raise TasktapError(f"{directory}: this recording contains no tasks")
    live_runs = (earlier_live_runs | states.live_runs) - states.unclean_runs
    # A run that stored no host is attributed to another run's host, or else to the directory.
    default_host = next(iter(index.host_by_run.values()), sanitize_path(directory.resolve()))
    channel_plans = []
    for (run, channel), extent in index.extents.items():
        reader = RecordedChannelPlan(
            directory=os.fsencode(directory.absolute()),
            run=run,
            channel=channel,
            first_segment=extent.first_segment,
            last_segment=extent.last_segment,
            origin_ns=index.origin_ns_by_run.get(run, 0),
            host=index.host_by_run.get(run, default_host),
            is_run_live=run in live_runs,
        )
        part = extent.identity_part
        channel_plans.append(
            ChannelPlan(
                device=part.device,
                source=part.source or "recording",
                reader=reader,
                expected_record_count=2 * extent.row_count,
                job=get_recorded_job(part),
            )
        )
    gap_totals = GapTotals(
        convert_gap_for_replay(gap, channel=RUN_CHANNEL, device=None) for gap in index.gaps
    )
    return SourcePlan(
        channels=channel_plans, resource="recording", resource_type="recording", gaps=tuple(gap_totals)
    )


def get_recorded_job(part: SegmentPart) -> Job:
    """Return the job of `part`.

    A trace's device numbers are local to its process. Release 0.1.0 did not store `has_local_device_number`,
    so the flag is inferred from the source's file name.
    """
    if part.source and part.source.lower().endswith((".json", ".json.gz")):
        return replace(part.job, has_local_device_number=True)
    return part.job
