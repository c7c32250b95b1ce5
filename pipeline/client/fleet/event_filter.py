"""The filter of a fleet reader's events by host, device and team."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tasktap.client.fleet.snapshot import FleetHost, FleetSnapshot
from tasktap.client.fleet.summary import HostSummary
from tasktap.schemas.devices import matches_device_filter
from tasktap.schemas.events import Gap
from tasktap.schemas.fleet import ChannelSummary
from tasktap.schemas.teams import WORLD_TEAM_NAME, is_job_team_name, strip_host_suffix


class FleetEventFilter(NamedTuple):
    """A field that is None selects everything."""

    hosts: frozenset[str] | None = None
    devices: frozenset[int] | None = None
    team: str | None = None

    def is_host_selected(self, host: str) -> bool:
        """An empty `host` is always selected, because such an event applies to all hosts."""
        return self.hosts is None or not host or host in self.hosts

    def is_device_selected(self, host: str, device: int | None, teams: Sequence[str] | None) -> bool:
        """A `device` or `teams` of None is unknown or not applicable, and matches any filter."""
        if not matches_device_filter(device, self.devices):
            return False
        if self.team is None or teams is None:
            return True
        unsplit_team = strip_host_suffix(self.team, host)
        return unsplit_team == WORLD_TEAM_NAME or unsplit_team in teams or self.team in teams

    def is_event_selected(self, host: str, event: object, teams: Sequence[str] | None) -> bool:
        is_bridge_gap = isinstance(event, Gap) and event.stage == "bridge"
        if is_bridge_gap and self.team and is_job_team_name(self.team):
            # A bridge reads a job's teams from a channel's messages, so `teams` omits any in the lost ones.
            teams = None
        return self.is_device_selected(host, getattr(event, "device", None), teams)

    def filter_summary(self, summary: HostSummary) -> HostSummary | None:
        if self.devices is None and self.team is None:
            return summary
        channels = list(filter(self._is_channel_selected, summary.channels))
        return dataclasses.replace(summary, channels=channels) if channels else None

    def filter_snapshot(self, snapshot: FleetSnapshot) -> FleetSnapshot:
        hosts = [host for host in snapshot.hosts if self.is_host_selected(host.host)]
        if self.devices is not None or self.team is not None:
            hosts = [host for host in map(self._filter_host, hosts) if host.channels]
        return dataclasses.replace(snapshot, hosts=hosts)

    def _filter_host(self, host: FleetHost) -> FleetHost:
        channels = [channel for channel in host.channels if self._is_channel_selected(channel.latest)]
        faults = [fault for fault in host.faults if self.is_device_selected(host.host, fault.device, None)]
        return msgspec.structs.replace(host, channels=channels, faults=faults)

    def _is_channel_selected(self, channel: ChannelSummary) -> bool:
        return self.is_device_selected(channel.summary.channel_key.host, channel.device, channel.teams)
