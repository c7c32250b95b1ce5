"""The model of `top --nats`: devices, hosts and teams ordered by severity, and one host's kernels."""

from collections import deque
from typing import NamedTuple

from tasktap.client.event_types import Event
from tasktap.client.fleet.snapshot import FleetChannel, FleetSnapshot
from tasktap.client.fleet.summary import HostSummary, KernelSummary
from tasktap.schemas import events
from tasktap.schemas.endpoints import EndpointStatus
from tasktap.schemas.teams import add_host_suffix
from tasktap.schemas.wire import Kind
from tasktap.scripts.top.event_log import EventLog, LossCounters
from tasktap.workers.stats.durations import DurationSummary

FLEET_SNAPSHOT_INTERVAL_SECONDS = 1.0
FLEET_LOOKBACK_SECONDS = 40  # Longer than the default window of straggler detection.
KERNEL_WINDOW_SUMMARY_COUNT = 30
MAX_EVENT_LOG_ENTRIES = 500
# Worst first. A silent host has many devices, which would push stragglers off the screen if they came first.
CONDITIONS_BY_SEVERITY = ("stalled", "slow", "silent", "unknown", "waiting", "ok", "idle")

_ROUTINE_EVENT_TYPES = (events.ChannelOpened, events.TeamChanged, events.ScaleUp, events.ScaleDown)
_CONDITIONS_BY_ACTIVITY = {"stalled": "waiting", "progressing": "ok"}
_BUSY_SHARE_SORT_STEPS = 10  # The share is quantized, so that small changes do not reorder the rows.


class FleetDeviceRow(NamedTuple):
    condition: str
    channel: FleetChannel

    @property
    def row_id(self) -> tuple[object, ...]:
        return self.channel.latest.summary.channel_key

    @property
    def sort_key(self) -> tuple[object, ...]:
        channel = self.channel
        return (
            CONDITIONS_BY_SEVERITY.index(self.condition),
            -(channel.verdict.slowdown or 0),
            int(_BUSY_SHARE_SORT_STEPS * (channel.busy or 0)),
            channel.host,
            channel.latest.device,
        )


class FleetGroupRow(NamedTuple):
    """A row for a host's run, or for a team."""

    name: str
    device_rows: list[FleetDeviceRow]  # Worst first.
    run: str = ""  # Empty for a team.
    team_size: int = 0  # 0 for a host.
    silent_ns: int | None = None
    faults: tuple[EndpointStatus, ...] = ()

    @property
    def row_id(self) -> tuple[object, ...]:
        return self.name, self.run

    @property
    def sort_key(self) -> tuple[object, ...]:
        condition = self.device_rows[0].condition if self.device_rows else "idle"
        if self.silent_ns and condition != "stalled":
            condition = "silent"
        return CONDITIONS_BY_SEVERITY.index(condition), not self.faults, -self.team_size, self.name, self.run


class FleetTopModel:
    def __init__(self, selected_host: str | None = None) -> None:
        self.snapshot: FleetSnapshot | None = None
        self.device_rows: list[FleetDeviceRow] = []
        self.host_rows: list[FleetGroupRow] = []
        self.team_rows: list[FleetGroupRow] = []
        self.event_log = EventLog(MAX_EVENT_LOG_ENTRIES)
        self.losses = LossCounters()
        self.selected_host = selected_host
        self._recent_kernels: deque[list[KernelSummary]] = deque(maxlen=KERNEL_WINDOW_SUMMARY_COUNT)

    def add_event(self, event: Event, published_ns: int = 0) -> None:
        """`published_ns` is the time of an event that has no `time_ns`, or 0 if that is unknown."""
        if isinstance(event, HostSummary):
            if event.host == self.selected_host:
                self._recent_kernels.append(event.kernels())
        elif isinstance(event, FleetSnapshot):
            self._rebuild_rows(event)
        elif isinstance(event, events.EventMessage) and is_notable_event(event):
            self.losses.add_event(event)
            self.event_log.add_event(event, getattr(event, "time_ns", published_ns))

    def select_host(self, host: str | None) -> None:
        """Start collecting the kernels of `host`. Those of other hosts are not retained."""
        self.selected_host = host
        self._recent_kernels.clear()

    def get_host_runs(self, host: str) -> list[FleetGroupRow]:
        return [row for row in self.host_rows if row.name == host]

    def get_host_devices(self, host: str) -> list[FleetDeviceRow]:
        rows = (row for run_row in self.get_host_runs(host) for row in run_row.device_rows)
        return sorted(rows, key=lambda row: (row.channel.latest.device, row.channel.run))

    def get_kernel_summaries(self) -> list[DurationSummary]:
        merged_kernels = KernelSummary.merge(
            kernel for kernels in self._recent_kernels for kernel in kernels if kernel.kind != "sync"
        )
        return [
            DurationSummary(
                name=kernel.name,
                kind=Kind[kernel.kind.upper()],
                task_count=kernel.tasks,
                total_ns=kernel.total_ns,
                min_ns=kernel.quantile_ns(0),
                p50_ns=kernel.quantile_ns(0.5),
                p99_ns=kernel.quantile_ns(0.99),
                max_ns=kernel.quantile_ns(1),
            )
            for kernel in merged_kernels
        ]

    def _rebuild_rows(self, snapshot: FleetSnapshot) -> None:
        self.snapshot = snapshot
        self.device_rows = [
            FleetDeviceRow(_classify_channel(channel, is_host_silent=host.state == "silent"), channel)
            for host in snapshot.hosts
            for channel in host.channels
        ]
        self.device_rows.sort(key=lambda row: row.sort_key)
        host_rows = {
            (host.host, host.run): FleetGroupRow(
                name=host.host,
                run=host.run,
                device_rows=[],
                silent_ns=host.silent_ns if host.state == "silent" else None,
                faults=tuple(host.faults),
            )
            for host in snapshot.hosts
        }
        team_rows = {
            team.name: FleetGroupRow(name=team.name, device_rows=[], team_size=team.size)
            for team in snapshot.teams
        }
        for row in self.device_rows:
            host_name = row.channel.host
            host_rows[host_name, row.channel.run].device_rows.append(row)
            for membership in row.channel.latest.memberships:
                team_row = team_rows.get(membership.team) or team_rows.get(
                    add_host_suffix(membership.team, host_name)
                )
                if team_row:
                    team_row.device_rows.append(row)
        self.host_rows = sorted(host_rows.values(), key=lambda row: row.sort_key)
        self.team_rows = [row for row in team_rows.values() if row.device_rows]
        self.team_rows.sort(key=lambda row: row.sort_key)


def is_notable_event(event: events.EventMessage) -> bool:
    """Return False for routine events, and for a host's findings, which the fleet's detector also reports."""
    match event:
        case events.ChannelClosed(error=None) | events.BridgeChanged(is_connected=True):
            return False
    return not isinstance(event, _ROUTINE_EVENT_TYPES) and getattr(event, "scope", None) != "host"


def _classify_channel(channel: FleetChannel, *, is_host_silent: bool) -> str:
    """Return one of `CONDITIONS_BY_SEVERITY`."""
    health = channel.verdict
    if health.is_suspect:
        return "stalled"
    if is_host_silent:
        return "silent"
    if health.slowdown:
        return "slow"
    return _CONDITIONS_BY_ACTIVITY.get(health.activity, health.activity)
