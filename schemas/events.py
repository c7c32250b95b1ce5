"""The events that subscribers receive in addition to task batches."""

import re
from typing import Literal

import msgspec

from tasktap.schemas.teams import Team


def to_snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class TaggedStruct(msgspec.Struct, frozen=True, tag_field="type", tag=to_snake_case):
    """A struct that is encoded as a map, with its tag under the key `type`.

    Public messages set `tag=` explicitly. The default, the class name in snake case, is only for messages
    between the processes of one run.
    """


class EventBase(TaggedStruct, frozen=True, kw_only=True):
    """The base class of events. `host` and `run` are set only on events that are read from the fleet."""

    host: str = ""
    run: str = ""


class Ledger(msgspec.Struct, frozen=True):
    """The device record counts of one pipeline stage. Invariant: in = out + pending + filtered + lost."""

    stage: Literal["source", "ring", "assembler"]
    in_: int = msgspec.field(name="in", default=0)
    out: int = 0
    pending: int = 0
    filtered: int = 0
    lost: int = 0


class Job(msgspec.Struct, frozen=True, gc=False):
    """The job that a channel's tasks belong to. Fields that the source does not know are None."""

    pid: int | None = None
    rank: int | None = None
    name: str | None = None  # The name of the pod or Slurm job.
    size: int | None = None  # The number of ranks on all hosts.
    rendezvous: str | None = None  # The rendezvous address of the ranks, if `name` differs between hosts.
    host: str | None = None  # The host that ran the job, if a trace or capture records it.
    # True if the channel's device number is the process's own ordinal, which other processes may also use.
    has_local_device_number: bool = False

    @property
    def cross_host_id(self) -> str | None:
        """An identifier that all ranks of the job share on every host, or None if there is no rank."""
        return None if self.rank is None else self.rendezvous or self.name


class Gap(EventBase, frozen=True, tag="gap"):
    """A data loss: `count` items of `unit` were lost at `stage` because of `reason`."""

    channel: int
    device: int | None
    stage: Literal["source", "ring", "assembler", "subscriber", "recorder", "bridge", "stream"]
    reason: str
    count: int
    unit: Literal[
        "records", "host records", "tasks", "registrations", "names", "events", "summaries", "messages"
    ]
    lower_bound: bool = False

    def merge_with(self, other: Gap) -> Gap:
        """Return this gap with the count of `other` added. It is a lower bound if either gap is one."""
        lower_bound = self.lower_bound or other.lower_bound
        return msgspec.structs.replace(self, count=self.count + other.count, lower_bound=lower_bound)


class ChannelOpened(EventBase, frozen=True, tag="channel_opened"):
    channel: int
    device: int
    source: str
    job: Job = Job()


# The state of a device that is read through its driver. In "reading" all tasks are captured, in "partial"
# only those of jobs that enabled profiling, and in the other states none.
type DeviceCondition = Literal["starting", "reading", "partial", "busy", "paused", "yielded", "failed"]


class ChannelCondition(EventBase, frozen=True, tag="channel_condition"):
    channel: int
    device: int
    source: str
    condition: DeviceCondition
    detail: str
    time_ns: int


class ChannelRefused(EventBase, frozen=True, tag="channel_refused"):
    """No channel could be opened for a live device or a job, so none of its tasks are captured."""

    device: int
    source: str
    job: Job
    reason: str
    time_ns: int


class ChannelClosed(EventBase, frozen=True, tag="channel_closed"):
    """The last message of a channel. `error` is set if the channel closed before its source ended."""

    channel: int
    device: int
    source: str
    tasks: int
    ledgers: tuple[Ledger, ...]
    error: str | None = None


class NewRun(EventBase, frozen=True, tag="new_run"):
    """The client has reconnected to a different run, in which channel and message numbers restart."""

    run: str
    previous: str
    previous_ended: bool  # False if the previous run was interrupted, so its last tasks may be missing.


class ProcessRestarted(EventBase, frozen=True, tag="process_restarted"):
    process: str
    role: str
    reason: str
    time_ns: int


class ProcessFailed(EventBase, frozen=True, tag="process_failed"):
    """A child process has exited too many consecutive times."""

    process: str
    role: str
    reason: str
    time_ns: int


class ObserverFailed(EventBase, frozen=True, tag="observer_failed"):
    """An observer has raised `count` exceptions since the previous report. It still receives events."""

    observer: str
    error: str
    count: int
    time_ns: int


class TeamChanged(EventBase, frozen=True, tag="team_changed"):
    """The current state of a team. A team with no devices has been destroyed."""

    team: Team
    time_ns: int


class ScaleUp(EventBase, frozen=True, tag="scale_up"):
    group: str
    delta: int
    time_ns: int


class ScaleDown(EventBase, frozen=True, tag="scale_down"):
    group: str
    member: str
    time_ns: int
    expected_removal_ns: int


class ScaleUpFailed(EventBase, frozen=True, tag="scale_up_failed"):
    group: str
    reason: str
    error: str
    resource: str  # The Kubernetes resource name of the accelerators that the group serves.
    resource_type: str  # The model of those accelerators.
    time_ns: int


class ScaleDownFailed(EventBase, frozen=True, tag="scale_down_failed"):
    group: str
    reason: str
    time_ns: int


type Severity = Literal["info", "warning", "error", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error", "critical")
type EndpointContext = dict[str, str | int]  # Unmodified values from the kernel or the vendor library.
type EndpointEventKind = Literal[
    "link_down",
    "link_up",
    "link_lost",
    "link_flapping",
    "link_stable",
    "speed_changed",
    "errors",
    "counter_reset",
    "counter_saturated",
    "fault",
    "fault_cleared",
    "notice",
    "unhealthy",
    "healthy",
    "query_failed",
    "query_hung",
    "query_crashed",
    "query_recovered",
    "job_error",
]


class EndpointEvent(EventBase, frozen=True, tag="endpoint_event"):
    """An event on a link or device that occurred `count` times between `first_ns` and `time_ns`."""

    device: int
    endpoint: str
    kind: EndpointEventKind
    severity: Severity
    code: str  # The name of the counter, Xid or fault.
    detail: str
    context: EndpointContext
    count: int
    first_ns: int
    time_ns: int
    channel: int = 0  # The run channel, unless a job reported the event.


# docs/reference/diagnosis.md defines these values.
ChannelActivity = Literal["progressing", "idle", "stalled", "unknown"]
type StallCause = Literal[
    "stuck_task",
    "never_entered",
    "exited",
    "silent",
    "other_collective",
    "collective",
    "unseen_peer",
    "fell_behind",
]
type DiagnosisScope = Literal["host", "fleet"]  # The detector that produced the diagnosis.
type DiagnosisOutcome = Literal["recovered", "closed", "unknown"]


class PeerDevice(msgspec.Struct, frozen=True, gc=False):
    device: int
    channel: int
    rank: int | None
    host: str  # Empty for the local host.
    run: str = ""


class RelatedLinkEvent(msgspec.Struct, frozen=True):
    endpoint: str
    device: int | None
    kind: str
    severity: str
    code: str
    time_ns: int
    host: str = ""


class _ResolvedDiagnosis(EventBase, frozen=True):
    id: int
    device: int
    channel: int
    host: str
    outcome: DiagnosisOutcome
    duration_ns: int
    time_ns: int
    scope: DiagnosisScope = "host"


class StallResolved(_ResolvedDiagnosis, frozen=True, tag="stall_resolved"):
    pass


class StragglerResolved(_ResolvedDiagnosis, frozen=True, tag="straggler_resolved"):
    pass


class _RaisedDiagnosis(EventBase, frozen=True, kw_only=True):
    id: int  # Stalls and stragglers share one sequence of ids per run, starting at 1.
    message: str
    device: int
    channel: int
    host: str
    source: str
    job: Job
    team: str
    time_ns: int
    scope: DiagnosisScope = "host"

    def _make_resolved_event[Resolution: _ResolvedDiagnosis](
        self, event_type: type[Resolution], outcome: DiagnosisOutcome, duration_ns: int, time_ns: int
    ) -> Resolution:
        shared_fields = {
            name: getattr(self, name) for name in ("id", "device", "channel", "host", "run", "scope")
        }
        return event_type(**shared_fields, outcome=outcome, duration_ns=duration_ns, time_ns=time_ns)


class Stall(_RaisedDiagnosis, frozen=True, kw_only=True, tag="stall"):
    """A hang whose most likely cause is `device`.

    The task fields describe the task that the device is blocked in, or else its last task.
    """

    cause: StallCause
    stream: int | None
    task: int | None
    name: str
    kernel: str
    age_ns: int
    collective: str
    suspects: tuple[PeerDevice, ...]
    waiting: tuple[PeerDevice, ...]
    waiting_count: int
    links: tuple[RelatedLinkEvent, ...]
    trace: str | None = None
    trace_error: str | None = None

    def make_resolved_event(self, outcome: DiagnosisOutcome, duration_ns: int, time_ns: int) -> StallResolved:
        return self._make_resolved_event(StallResolved, outcome, duration_ns, time_ns)


class Straggler(_RaisedDiagnosis, frozen=True, kw_only=True, tag="straggler"):
    slowdown: float  # For example, 1.3 if the device's kernels take 30% longer.
    kernels: int
    peers: int

    def make_resolved_event(
        self, outcome: DiagnosisOutcome, duration_ns: int, time_ns: int
    ) -> StragglerResolved:
        return self._make_resolved_event(StragglerResolved, outcome, duration_ns, time_ns)


class PauseExpected(EventBase, frozen=True, tag="pause_expected"):
    devices: tuple[int, ...] | None  # None means all devices.
    seconds: float  # 0 cancels the expected pause.
    reason: str
    pid: int | None  # The pid of the job that announced the pause, or None if an operator did.
    time_ns: int


class BridgeChanged(EventBase, frozen=True, tag="bridge_changed"):
    """The bridge has connected to the NATS server, or cannot connect for the reason in `detail`."""

    is_connected: bool
    detail: str
    time_ns: int


type HostState = Literal["live", "silent", "ended", "replaced"]


class HostChanged(EventBase, frozen=True, tag="host_changed"):
    """The state of a run in the fleet has changed. The fleet client generates this event locally."""

    state: HostState
    time_ns: int


DiagnosisEvent = Stall | StallResolved | Straggler | StragglerResolved
EventMessage = (
    Gap
    | ChannelOpened
    | ChannelCondition
    | ChannelRefused
    | ChannelClosed
    | NewRun
    | ProcessRestarted
    | ProcessFailed
    | ObserverFailed
    | EndpointEvent
    | TeamChanged
    | ScaleUp
    | ScaleDown
    | ScaleUpFailed
    | ScaleDownFailed
    | DiagnosisEvent
    | PauseExpected
    | BridgeChanged
    | HostChanged
)

decode_event = msgspec.msgpack.Decoder(EventMessage).decode
