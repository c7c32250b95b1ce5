"""The trace event fields that tasktap reads, and their decoder."""

import contextlib
import functools
import operator
import re

import msgspec

MTIA_CATEGORY = "mtia_ccp_events"
MTIA_SYNC_CATEGORY = (
    "mtia_sync"  # Not from Kineto: the collector assigns it to MTIA's event records and waits.
)
# The capitalized categories are from before 2022.
TASK_TYPE_BY_CATEGORY = {
    "kernel": "kernel",
    "gpu_memcpy": "memcpy",
    "gpu_memset": "memset",
    "Kernel": "kernel",
    "Memcpy": "memcpy",
    "Memset": "memset",
    MTIA_CATEGORY: "kernel",
    MTIA_SYNC_CATEGORY: "event",
}
OPERATOR_CATEGORIES = frozenset({"cpu_op", "Operator"})
LAUNCH_CATEGORIES = frozenset(
    {
        "cuda_runtime",
        "cuda_driver",
        "Runtime",
        "mtia_runtime",
        "xpu_runtime",
        "xpu_driver",
        "privateuse1_runtime",
        "privateuse1_driver",
    }
)
IGNORED_PHASES = frozenset("EestfCiI")  # Ends, flows, counters and instants.

# Host events use the same keys for arbitrary values, so types are checked later, and only in tasks.
type JsonScalar = int | float | str | bool | None
_RAW_NULL = msgspec.Raw(b"null")


class TraceEventArgs(msgspec.Struct, gc=False, frozen=True):
    device: JsonScalar = None
    stream: JsonScalar = None
    correlation: JsonScalar = 0
    bytes: JsonScalar = None
    external_id: JsonScalar = msgspec.field(name="External id", default=0)
    old_external_id: JsonScalar = msgspec.field(name="external id", default=0)
    collective: JsonScalar = msgspec.field(name="Collective name", default=None)
    dtype: JsonScalar = None
    elements_in: JsonScalar = msgspec.field(name="In msg nelems", default=None)
    elements_out: JsonScalar = msgspec.field(name="Out msg nelems", default=None)
    group: JsonScalar = msgspec.field(name="Process Group Name", default=None)
    group_size: JsonScalar = msgspec.field(name="Group size", default=None)
    ranks: str | tuple[int, ...] | None = msgspec.field(name="Process Group Ranks", default=None)
    source_rank: JsonScalar = msgspec.field(name="Src Rank", default=None)
    target_rank: JsonScalar = msgspec.field(name="Dst Rank", default=None)
    # These stay text, which `columns` parses for many tasks at once. Any JSON value is then accepted.
    sequence: msgspec.Raw = msgspec.field(name="Seq", default=_RAW_NULL)
    grid: msgspec.Raw = _RAW_NULL
    block: msgspec.Raw = _RAW_NULL
    peer_copy_device: JsonScalar = msgspec.field(name="inDevice", default=None)
    size: JsonScalar = None  # MTIA's key for `bytes`.
    labels: JsonScalar = None  # "CPU" in the metadata event of the profiled process.
    # TraceLens adds these when it merges traces.
    rank: JsonScalar = None
    pid_raw: JsonScalar = None


class TraceEvent(msgspec.Struct, gc=False):
    ph: JsonScalar = None
    cat: JsonScalar = None
    name: str = ""
    pid: JsonScalar = None
    tid: JsonScalar = None
    ts: msgspec.Raw = _RAW_NULL  # This stays text, because a float would lose the nanoseconds.
    dur: msgspec.Raw = _RAW_NULL
    args: TraceEventArgs = TraceEventArgs()


def _define_phase_type(phase: str) -> type[msgspec.Struct]:
    """Return a struct type like TraceEvent that is tagged with `phase`. An ignored phase has no fields."""
    fields = [(field.name, field.type, field.default) for field in msgspec.structs.fields(TraceEvent)[1:]]
    constants: dict[str, JsonScalar] = {"ph": phase}
    if phase in IGNORED_PHASES:
        fields = []
        constants["cat"] = None
    return msgspec.defstruct(
        f"Phase{phase}", fields, tag_field="ph", tag=phase, gc=False, namespace=constants
    )


_PHASE_TYPES = functools.reduce(operator.or_, map(_define_phase_type, ["X", "M", *sorted(IGNORED_PHASES)]))
_decode_by_phase = msgspec.json.Decoder(list[_PHASE_TYPES]).decode  # type: ignore[valid-type]
_decode_all_fields = msgspec.json.Decoder(list[TraceEvent]).decode
_PHASE_FIRST_PATTERN = re.compile(rb'\[\{\s*+"ph"')


def decode_trace_events(text: bytes) -> list[TraceEvent]:
    """Decode a JSON list. Up to half of a trace is flow events, so skipping their fields saves time."""
    if _PHASE_FIRST_PATTERN.match(text):  # Otherwise the decoder would scan each event twice.
        with contextlib.suppress(msgspec.ValidationError):  # An event's phase is missing or unknown.
            return _decode_by_phase(text)
    return _decode_all_fields(text)
