"""The messages that a bridge sends to NATS, and stored reader offsets. See docs/reference/fleet-format.md."""

import re
from typing import Annotated, Literal

import msgspec
import numpy as np

from tasktap.schemas.endpoints import EndpointStatus
from tasktap.schemas.events import Job
from tasktap.schemas.limits import MIB
from tasktap.schemas.summaries import ActivitySummary, OpenTask, Thresholds
from tasktap.schemas.wire import MessageHeader

FLEET_FORMAT_VERSION = 1
MAX_PAYLOAD_BYTES = 32 * MIB  # After decompression.

# A run sends one numbered sequence of payloads per kind. Each kind has its own NATS stream, so that one kind
# cannot evict another.
type StreamKind = Literal["events", "summaries", "tasks"]
STREAM_KINDS: tuple[StreamKind, ...] = ("events", "summaries", "tasks")
NatsStreamKind = StreamKind | Literal["readers"]
type _Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

KERNEL_HISTOGRAM_DTYPE = np.dtype([("name", "<u2"), ("kind", "u1"), ("buckets", "u1"), ("total_ns", "<i8")])
HISTOGRAM_BUCKET_DTYPE = np.dtype([("bucket", "u1"), ("count", "<u4")])
# The inclusive upper bound of each histogram bucket. There are four buckets per power of two.
HISTOGRAM_BOUNDS_NS = np.ldexp(5 + np.arange(176) % 4, np.arange(176) // 4 - 2)


def get_stream_name(stream: NatsStreamKind) -> str:
    return f"TASKTAP_{stream.upper()}"


def make_subject(stream: NatsStreamKind, *names: str) -> str:
    """Return the NATS subject for `names` in `stream`.

    Each name is percent-encoded into exactly one token.
    """
    return ".".join(
        ["tasktap", stream, *(re.sub(r"[^A-Za-z0-9_-]", _percent_encode_match, name) for name in names)]
    )


def _percent_encode_match(match: re.Match[str]) -> str:
    return "%" + match[0].encode().hex("%").upper()


class Fragment(msgspec.Struct, frozen=True):
    """One NATS message: a whole payload, or the part of it that fits the server's message size limit."""

    version: Literal[1]
    host: str
    run: str
    number: _Count  # The payload's number among the run's payloads of this kind. Numbers are consecutive.
    before: _Count  # The total number of events, summaries or tasks in all earlier payloads.
    stored: _Count  # The same total, up to the end of the last payload that the server accepted.
    is_last: bool
    age_ns: _Count  # The time that the payload spent queued in the bridge.
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_PAYLOAD_BYTES)]
    offset: _Count = 0
    data: bytes = b""


class EventBatchItem(msgspec.Struct, frozen=True, array_like=True):
    """An event, or a task batch without its rows."""

    count: _Count  # The item's contribution to `Fragment.before`.
    teams: tuple[str, ...] | None  # None if the item does not belong to a device.
    body: bytes
    header: MessageHeader | None = None


class EventBatch(msgspec.Struct, frozen=True):
    """The payload of the events stream and of the tasks stream."""

    items: list[EventBatchItem]
    rows: bytes = b""  # The concatenated rows of all task batches in `items`.
    # The next `number`, `before` and `stored` of each other stream. Set only in a run's last events payload,
    # which is sent after all other payloads.
    totals: dict[StreamKind, tuple[_Count, _Count, _Count]] = {}


class TeamMembership(msgspec.Struct, frozen=True, array_like=True, gc=False):
    team: str
    origin: Literal["user", "job", "group"]
    rank: int | None = None
    size: int | None = None


class ChannelSummary(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The activity of one channel since its previous summary."""

    summary: ActivitySummary
    memberships: tuple[TeamMembership, ...]
    busy_ns: int
    compute_ns: int
    collectives: int  # The total since the channel opened.
    lost: int  # The total of lost records since the channel opened.
    kernels: bytes  # A KERNEL_HISTOGRAM_DTYPE array. Each element gives its number of consecutive `buckets`.
    buckets: bytes  # A HISTOGRAM_BUCKET_DTYPE array.
    baseline: bytes  # An encoded `ChannelBaseline`, for a detector that has not seen the channel yet.
    age_ns: int = 0  # The age of the summary, if the channel has closed.

    @property
    def channel(self) -> int:
        return self.summary.channel_key.channel

    @property
    def device(self) -> int:
        return self.summary.device

    @property
    def job(self) -> Job:
        return self.summary.job

    @property
    def span_ns(self) -> int:
        return self.summary.span_ns

    @property
    def tasks(self) -> int:
        return self.summary.completed.task_count

    @property
    def teams(self) -> tuple[str, ...]:
        return tuple(membership.team for membership in self.memberships)

    @property
    def oldest(self) -> OpenTask | None:
        """The oldest open task that is not uncertain. A wait is returned only if no other task is open."""
        tasks = (task for task in self.summary.open_tasks if not task.is_uncertain)
        return max(tasks, key=lambda task: (task.role != "wait", task.age_ns), default=None)


class HostSummaryMessage(msgspec.Struct, frozen=True):
    """The payload of the summaries stream. With no channels, it serves as the host's heartbeat."""

    thresholds: Thresholds = msgspec.field(name="rules")
    uptime_ns: _Count
    names: list[str] = []
    channels: list[ChannelSummary] = []
    # Ranks that closed earlier. Their peers may still be waiting for them.
    closed_channels: list[ChannelSummary] = msgspec.field(name="departed", default_factory=list)
    faults: list[EndpointStatus] = []


type RunKey = tuple[str, str]  # The host name and the run id.


class PayloadCursor(msgspec.Struct, frozen=True, array_like=True):
    """A reader's position in one run's sequence of payloads."""

    payload_number: int  # The next expected payload.
    total_count: int  # The number of events, summaries or tasks that were delivered or reported as lost.
    delivered_item_count: int = 0  # The items of payload `payload_number` that `total_count` includes.
    has_ended: bool = False


class RunEndRecord(msgspec.Struct, frozen=True, array_like=True):
    timestamp_ns: int
    stream_totals: dict[StreamKind, tuple[int, int, int]]


class StreamOffset(msgspec.Struct):
    """A reader's position in one NATS stream."""

    sequence: int = 0
    timestamp_ns: int = msgspec.field(name="stamp_ns", default=0)
    cursors: dict[RunKey, PayloadCursor] = {}
    is_from_start: bool = False  # The reader expects every payload of every run, starting with the first.
    # Ended runs whose other streams are still being read.
    end_records: dict[RunKey, RunEndRecord] = msgspec.field(name="endings", default_factory=dict)
    created_ns: int = 0  # The `created` time of the stream that `sequence` belongs to; 0 if unknown.


StreamOffsets = dict[StreamKind, StreamOffset]
