"""Requests and replies on the control socket. See docs/reference/wire-format.md."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from tasktap.schemas.endpoints import AddEndpoint, EndpointsChanged, EndpointStatus, RemoveEndpoints
from tasktap.schemas.events import BridgeChanged, ChannelActivity, DeviceCondition, Job, Ledger, TaggedStruct
from tasktap.schemas.teams import Team, TeamDeviceList, TeamSplit

type NonNegativeInt = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
MAX_FILTER_DEVICES = 1024
SINCE_RUN_START_AGE_NS = 2**62  # The `Subscribe.age_ns` that requests everything since the run began.
PAUSE_SECONDS_RANGE = (0.1, 7 * 86400)
DEFAULT_PAUSE_SECONDS = 600
MAX_REASON_CHARACTERS = 200
_ACTIVITIES_BY_PRIORITY = ("idle", "unknown", "progressing", "stalled")  # Lowest first.
REMOTE_SUBSCRIBER_PREFIX = "remote:"  # The gateway adds this prefix to the names of its subscribers.


class ChannelCursor(msgspec.Struct):
    """The next message (`number`) that a subscriber needs from a channel, and the task count before it
    (`first`).
    """

    channel: NonNegativeInt
    device: int | None = None
    number: NonNegativeInt = 0
    first: NonNegativeInt = 0


class SubscriberPosition(msgspec.Struct):
    """A subscriber's position in a run. A channel up to `newest` that has no cursor is fully consumed."""

    run: str
    newest: NonNegativeInt
    cursors: list[ChannelCursor]

    @classmethod
    def from_run_start(cls, run: str) -> SubscriberPosition:
        return cls(run, newest=0, cursors=[ChannelCursor(channel=0)])


class Subscribe(TaggedStruct, frozen=True, tag="subscribe"):
    version: int
    # Chosen by the subscriber, which reuses it when it reconnects.
    subscriber: Annotated[str, msgspec.Meta(max_length=64)]
    devices: Annotated[list[NonNegativeInt], msgspec.Meta(max_length=MAX_FILTER_DEVICES)] | None = None
    age_ns: NonNegativeInt = 0  # Start with the messages that were published this long ago.
    # If `age_ns` reaches before the start of the run, still skip the messages that history has evicted.
    only_held: bool = False


class Fetch(TaggedStruct, frozen=True, tag="fetch"):
    """Request the oldest messages in the history of `channel` whose numbers are at least `number`."""

    channel: NonNegativeInt
    number: NonNegativeInt


class Ack(TaggedStruct, frozen=True, tag="ack"):
    """Acknowledge all messages of `channel` below `number`."""

    channel: NonNegativeInt
    number: NonNegativeInt


class Leave(TaggedStruct, frozen=True, tag="leave"):
    pass


class GetReport(TaggedStruct, frozen=True, tag="get_report"):
    pass


class GetChannelTeams(TaggedStruct, frozen=True, tag="get_channel_teams"):
    channel: NonNegativeInt


class GetStatus(TaggedStruct, frozen=True, tag="get_status"):
    pass


class Scale(TaggedStruct, frozen=True, tag="scale"):
    workers: int


# None selects all devices.
type DeviceFilter = (
    Annotated[list[NonNegativeInt], msgspec.Meta(min_length=1, max_length=MAX_FILTER_DEVICES)] | None
)


class Pause(TaggedStruct, frozen=True, tag="pause"):
    seconds: Annotated[float, msgspec.Meta(ge=PAUSE_SECONDS_RANGE[0], le=PAUSE_SECONDS_RANGE[1])] = (
        DEFAULT_PAUSE_SECONDS
    )
    devices: DeviceFilter = None


class ExpectPause(TaggedStruct, frozen=True, tag="expect_pause"):
    """Announce that the jobs on `devices` will appear to hang for `seconds`. A value of 0 cancels that."""

    seconds: Annotated[float, msgspec.Meta(ge=0, le=PAUSE_SECONDS_RANGE[1])]
    devices: DeviceFilter = None
    reason: Annotated[str, msgspec.Meta(max_length=MAX_REASON_CHARACTERS)] = ""


class Resume(TaggedStruct, frozen=True, tag="resume"):
    devices: DeviceFilter = None


class CreateTeam(TaggedStruct, frozen=True, tag="create_team"):
    name: str
    members: TeamDeviceList | TeamSplit


class JoinTeam(TaggedStruct, frozen=True, tag="join_team"):
    name: str
    devices: TeamDeviceList


class LeaveTeam(TaggedStruct, frozen=True, tag="leave_team"):
    name: str
    devices: TeamDeviceList | None  # None removes all devices, which destroys the team.


class Teams(TaggedStruct, frozen=True, tag="teams"):
    teams: list[Team]


class ChannelTeams(TaggedStruct, frozen=True, tag="channel_teams"):
    """All job teams that `channel` has joined in the batches that it has published so far."""

    channel: int
    teams: list[str]


class HistoryTruncation(msgspec.Struct, frozen=True, kw_only=True):
    """History has discarded messages that a channel published within the `age_ns` of a `Subscribe`."""

    channel: int  # 0, with no device, represents all closed channels beyond `MAX_CLOSED_CHANNELS`.
    device: int | None
    job: Job = Job()
    tasks: int  # All discarded tasks, including those published before the requested time.
    history_age_ns: int | None = None  # The age of the oldest retained message, or None if there is none.


class Welcome(TaggedStruct, frozen=True, tag="welcome"):
    position: SubscriberPosition
    endpoints: list[str]
    waited_for: bool  # If true, captures are read no faster than this subscriber sends `Ack`.
    teams: tuple[Team, ...] = ()
    truncations: tuple[HistoryTruncation, ...] = ()


class ChannelHead(msgspec.Struct, frozen=True):
    """The total numbers of messages and tasks that a channel has published."""

    channel: int
    device: int | None
    messages: int
    tasks: int


class Progress(TaggedStruct, frozen=True, tag="progress"):
    """The supervisor's heartbeat. A channel up to `newest` that is not in `open` has closed."""

    endpoints: list[str]
    newest: int
    open: list[ChannelHead]
    ended: bool = False
    # Set only after the run has ended, for a subscriber that can no longer fetch messages.
    closed: tuple[ChannelHead, ...] = ()


class Fetched(TaggedStruct, frozen=True, tag="fetched"):
    """The reply to `Fetch`. The messages follow in the same multipart reply, with three frames each."""

    channel: int


class Scaled(TaggedStruct, frozen=True, tag="scaled"):
    workers: int


class PauseReply(TaggedStruct, frozen=True, tag="held"):
    """The reply to `Pause` and `Resume`: the devices that the request affected."""

    devices: list[int]


class Refused(TaggedStruct, frozen=True, tag="refused"):
    reason: str


class ProcessStatus(msgspec.Struct, frozen=True):
    name: str
    role: str
    pid: int | None
    state: Literal["starting", "running", "failed", "stopping"]
    restarts: int = 0
    last_failure: str | None = None


class ChannelHealth(msgspec.Struct, frozen=True, gc=False):
    activity: ChannelActivity
    detail: str = ""
    is_suspect: bool = False  # The channel is stalled, and not only because it waits for another channel.
    slowdown: float | None = None  # Set while the channel is a straggler.
    stall: int | None = None  # The id of the stall that the channel is part of.


def merge_channel_health(health_values: Iterable[ChannelHealth | None]) -> ChannelHealth | None:
    """Combine the health of one device's channels: the highest-priority activity and the largest slowdown."""
    known_values = [health for health in health_values if health]
    if not known_values:
        return None
    selected_health = max(
        known_values, key=lambda health: (_ACTIVITIES_BY_PRIORITY.index(health.activity), health.is_suspect)
    )
    max_slowdown = max((health.slowdown for health in known_values if health.slowdown), default=None)
    return msgspec.structs.replace(selected_health, slowdown=max_slowdown)


class ChannelStatus(msgspec.Struct, frozen=True):
    channel: int
    device: int
    source: str
    state: Literal["open", "closed", "failed"]
    worker: str | None
    tasks: int
    ledgers: tuple[Ledger, ...]
    history_tasks: int
    history_seconds: float
    started_ns: int  # The Unix time at which the producer first read the channel, or 0 if it has not.
    error: str | None = None
    job: Job = Job()
    condition: DeviceCondition | None = None
    condition_detail: str = ""
    verdict: ChannelHealth | None = None  # Set only while the channel is open, in a run that has a watcher.
    expected_pause_seconds: float = 0
    is_live: bool = True  # False if the task times are from the past, as in a capture.
    # The CPU time that the producer has spent generating a synthetic device's records.
    generator_seconds: float = 0


class RunStatus(TaggedStruct, frozen=True, tag="run_status"):
    run: str
    state: Literal["waiting", "running", "stopping", "ended"]
    uptime_seconds: float
    subscribers: int
    processes: list[ProcessStatus]
    channels: list[ChannelStatus]
    queued_channels: int
    teams: list[Team]
    endpoints: list[EndpointStatus] = msgspec.field(default_factory=list)
    bridge: BridgeChanged | None = None  # The bridge's latest state.


class ChannelReport(msgspec.Struct, frozen=True):
    status: ChannelStatus
    is_up: bool
    ring_fill: float
    running: tuple[bytes, bytes] | None  # The header and body of a task message with the running tasks.
    doubted: int = 0  # The number of running tasks whose end record may have been lost.


class Report(TaggedStruct, frozen=True, tag="report"):
    time_ns: int
    processes: list[ProcessStatus]
    channels: list[ChannelReport]
    teams: list[Team]
    endpoints: list[EndpointStatus] = msgspec.field(default_factory=list)


SubscriberRequest = Subscribe | Fetch | Ack | GetReport | GetChannelTeams | Leave
TeamRequest = CreateTeam | JoinTeam | LeaveTeam
ControlRequest = (
    SubscriberRequest
    | TeamRequest
    | GetStatus
    | AddEndpoint
    | RemoveEndpoints
    | Scale
    | Pause
    | Resume
    | ExpectPause
)
ControlReply = (
    Welcome
    | Teams
    | ChannelTeams
    | Report
    | Progress
    | Fetched
    | Scaled
    | PauseReply
    | EndpointsChanged
    | Refused
    | RunStatus
)

decode_reply = msgspec.msgpack.Decoder(ControlReply).decode
_decode_request = msgspec.msgpack.Decoder(ControlRequest).decode


def parse_request(frame: bytes) -> ControlRequest | Refused:
    """Decode `frame`. If it is malformed, return the `Refused` reply to send."""
    try:
        return _decode_request(frame)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        return Refused(f"malformed request: {error}"[:MAX_REASON_CHARACTERS])
