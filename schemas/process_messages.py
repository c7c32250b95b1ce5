"""Messages between the supervisor and its child processes."""

import msgspec

from tasktap.schemas.control import ChannelHealth
from tasktap.schemas.endpoints import (
    EndpointDiscovered,
    EndpointPolled,
    EndpointUnwatched,
    UnwatchEndpoint,
    WatchEndpoint,
)
from tasktap.schemas.events import (
    BridgeChanged,
    ChannelOpened,
    DeviceCondition,
    DiagnosisEvent,
    EndpointEvent,
    Gap,
    Job,
    ObserverFailed,
    TaggedStruct,
)
from tasktap.schemas.settings import Settings
from tasktap.schemas.shared_memory import ChannelCapacity
from tasktap.schemas.source_plans import ChannelPlan
from tasktap.schemas.teams import GroupMembership

MAX_PROCESS_MESSAGE_BYTES = 32 * 1024
# Each of these processes also uses its name as its subscriber name.
GATEWAY_PROCESS_NAME = "gateway"
WATCHER_PROCESS_NAME = "watcher"
METRICS_PROCESS_NAME = "metrics"
BRIDGE_PROCESS_NAME = "bridge"
# These processes attach to every channel and read its history directly from shared memory.
HISTORY_READER_PROCESS_NAMES = (
    WATCHER_PROCESS_NAME,
    METRICS_PROCESS_NAME,
    BRIDGE_PROCESS_NAME,
)


class ChannelIdentity(msgspec.Struct, frozen=True):
    run: str
    channel: int
    device: int | None
    source: str
    job: Job = Job()
    opened_ns: int = 0  # Unix time. 0 unless the channel is live.


class ChildConfig(msgspec.Struct, frozen=True):
    """The configuration that a child process starts with. The meaning of `argument` depends on its role."""

    name: str
    run: str
    directory: bytes
    settings: Settings
    argument: str


class AttachChannel(TaggedStruct, frozen=True):
    """Attach a channel and resume from its last checkpoint. The message carries its file descriptors."""

    identity: ChannelIdentity
    capacity: ChannelCapacity
    plan: ChannelPlan
    opened_ns: int  # Monotonic time.
    opened_wall_ns: int  # The same instant as Unix time.


class SealChannel(TaggedStruct, frozen=True):
    """To a worker: no more records will be written to the ring, so drain it and close the channel."""

    channel: int
    error: str | None


class DetachChannel(TaggedStruct, frozen=True):
    """Stop processing the channel, and reply with `ChannelReleased`."""

    channel: int


class Ping(TaggedStruct, frozen=True):
    pass


class Pong(TaggedStruct, frozen=True):
    """A heartbeat: the reply to `Ping`, also sent unsolicited during long work."""

    pid: int


class ChannelReleased(TaggedStruct, frozen=True):
    """The child no longer accesses the channel, because it finished, was detached or failed."""

    channel: int
    is_finished: bool = False
    error: str | None = None


class ChannelDiscovered(TaggedStruct, frozen=True):
    """From a producer: its source has a new channel. The supervisor ignores a repeated `key`."""

    key: bytes
    plan: ChannelPlan


class DiscoveryFinished(TaggedStruct, frozen=True):
    """From a producer: its source will have no more channels."""


class DeviceConditionUpdate(TaggedStruct, frozen=True):
    """From a producer: the device's condition after it handled release request `acknowledged_request`."""

    channel: int
    condition: DeviceCondition
    detail: str
    acknowledged_request: int


class GroupJoined(TaggedStruct, frozen=True):
    """From a worker: this channel has tasks of a communicator group."""

    channel: int
    membership: GroupMembership


class EventPublished(TaggedStruct, frozen=True):
    """From a worker: it has published this event in a channel. The supervisor only logs it."""

    event: ChannelOpened | Gap | EndpointEvent


class ChannelHealthUpdate(TaggedStruct, frozen=True):
    """From the watcher: the current health of the channels."""

    health_by_channel: dict[int, ChannelHealth]


class FatalErrorMessage(TaggedStruct, frozen=True):
    """The error that a child reports immediately before it exits."""

    error: str
    is_forkserver_error: bool = False


ChildCommand = AttachChannel | SealChannel | DetachChannel | Ping | WatchEndpoint | UnwatchEndpoint
DiagnosisMessage = ChannelHealthUpdate | DiagnosisEvent
ChildMessage = (
    DiagnosisMessage
    | GroupJoined
    | EventPublished
    | DeviceConditionUpdate
    | Gap
    | ObserverFailed
    | BridgeChanged
    | ChannelReleased
    | ChannelDiscovered
    | DiscoveryFinished
    | EndpointPolled
    | EndpointUnwatched
    | EndpointDiscovered
)
AnyChildMessage = Pong | FatalErrorMessage | ChildMessage

decode_child_command = msgspec.msgpack.Decoder(ChildCommand).decode
decode_child_message = msgspec.msgpack.Decoder(AnyChildMessage).decode
