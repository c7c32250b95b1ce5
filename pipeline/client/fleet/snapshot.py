"""The state of the fleet at one point in time."""

from dataclasses import dataclass

import msgspec

from tasktap.client.fleet.teams import FleetTeam
from tasktap.schemas.control import ChannelHealth
from tasktap.schemas.endpoints import EndpointStatus
from tasktap.schemas.events import HostState
from tasktap.schemas.fleet import ChannelSummary


class FleetChannel(msgspec.Struct, frozen=True, gc=False):
    host: str
    run: str
    latest: ChannelSummary
    verdict: ChannelHealth
    busy: float | None  # The busy share, from 0 to 1. This and `tasks_per_s` are None on a silent host.
    tasks_per_s: float | None


class FleetHost(msgspec.Struct, frozen=True):
    host: str
    run: str
    state: HostState
    silent_ns: int  # The time since its last summary.
    channels: list[FleetChannel]
    faults: list[EndpointStatus]


@dataclass(frozen=True)
class FleetSnapshot:
    time_ns: int  # By the server's clock.
    hosts: list[FleetHost]  # One for each run that is live or silent.
    teams: list[FleetTeam]
    is_behind: bool  # More than a few seconds of summaries are unread.
    trouble: str  # The connection error, if any. The other fields then hold their last known values.
