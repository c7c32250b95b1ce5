"""tasktap shows what every accelerator on a host is running, task by task, and lets any program subscribe."""

# Lazy, so that a job which imports only `Feed` does not load Numba, Arrow or ZeroMQ.
lazy from tasktap.client.batch import Subtask, Task, TaskBatch
lazy from tasktap.client.callbacks import Watch
lazy from tasktap.client.control import (
    add_endpoint,
    add_to_team,
    create_team,
    destroy_team,
    expect_pause,
    pause,
    remove_endpoints,
    remove_from_team,
    resume,
    scale,
    split_team,
    status,
    teams,
)
lazy from tasktap.client.fleet.snapshot import FleetSnapshot
lazy from tasktap.client.fleet.summary import HostSummary, KernelSummary
lazy from tasktap.client.observer import Observer, ObserverList
lazy from tasktap.client.snapshot import ChannelSnapshot, Snapshot
lazy from tasktap.client.subscription import Event, Subscription, subscribe
lazy from tasktap.feed.writer import Feed
lazy from tasktap.schemas.attributes import NO_VALUE, Details
lazy from tasktap.schemas.endpoints import EndpointStatus
lazy from tasktap.schemas.errors import RunLost, TasktapError
lazy from tasktap.schemas.events import (
    BridgeChanged,
    ChannelClosed,
    ChannelCondition,
    ChannelOpened,
    ChannelRefused,
    EndpointEvent,
    Gap,
    HostChanged,
    Job,
    Ledger,
    NewRun,
    ObserverFailed,
    PauseExpected,
    ProcessFailed,
    ProcessRestarted,
    ScaleDown,
    ScaleDownFailed,
    ScaleUp,
    ScaleUpFailed,
    Stall,
    StallResolved,
    Straggler,
    StragglerResolved,
    TeamChanged,
)
lazy from tasktap.schemas.nats import Login
lazy from tasktap.schemas.teams import Team
lazy from tasktap.schemas.wire import NO_SUBTASK, NO_TIME, Kind, Status
lazy from tasktap.supervisor.api import Supervisor

__all__ = [
    "NO_SUBTASK",
    "NO_TIME",
    "NO_VALUE",
    "BridgeChanged",
    "ChannelClosed",
    "ChannelCondition",
    "ChannelOpened",
    "ChannelRefused",
    "ChannelSnapshot",
    "Details",
    "EndpointEvent",
    "EndpointStatus",
    "Event",
    "Feed",
    "FleetSnapshot",
    "Gap",
    "HostChanged",
    "HostSummary",
    "Job",
    "KernelSummary",
    "Kind",
    "Ledger",
    "Login",
    "NewRun",
    "Observer",
    "ObserverFailed",
    "ObserverList",
    "PauseExpected",
    "ProcessFailed",
    "ProcessRestarted",
    "RunLost",
    "ScaleDown",
    "ScaleDownFailed",
    "ScaleUp",
    "ScaleUpFailed",
    "Snapshot",
    "Stall",
    "StallResolved",
    "Status",
    "Straggler",
    "StragglerResolved",
    "Subscription",
    "Subtask",
    "Supervisor",
    "Task",
    "TaskBatch",
    "TasktapError",
    "Team",
    "TeamChanged",
    "Watch",
    "add_endpoint",
    "add_to_team",
    "create_team",
    "destroy_team",
    "expect_pause",
    "pause",
    "remove_endpoints",
    "remove_from_team",
    "resume",
    "scale",
    "split_team",
    "status",
    "subscribe",
    "teams",
]
