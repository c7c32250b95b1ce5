"""Computes a run's gauges and health from its snapshots. An unknown value is omitted, never 0."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import msgspec

from tasktap.client.batch import TaskBatch
from tasktap.client.snapshot import ChannelSnapshot, Snapshot
from tasktap.process.roles import BUILT_IN_OBSERVERS
from tasktap.schemas import events
from tasktap.schemas.control import ChannelHealth, ChannelStatus, merge_channel_health
from tasktap.schemas.endpoints import EndpointStatus
from tasktap.schemas.process_messages import BRIDGE_PROCESS_NAME, METRICS_PROCESS_NAME, WATCHER_PROCESS_NAME
from tasktap.workers.observers.metrics.device_labels import get_device_label, identify_metric_device
from tasktap.workers.observers.metrics.labels import sanitize_label
from tasktap.workers.stats.clock_skew import ClockSkewCorrector
from tasktap.workers.stats.open_task_ages import OpenTaskAgeTracker
from tasktap.workers.stats.row_counts import KIND_COUNT, RowCounts

UNHEALTHY_DURATION_SECONDS = 30.0  # /health fails for this long after a loss or an error.
MAX_TEAM_SERIES = 1000
# The process name of each built-in observer except this one, by each name that `ObserverFailed` uses for it.
_PROCESS_NAME_BY_OBSERVER = {
    alias: name
    for name, target in BUILT_IN_OBSERVERS.values()
    if name != METRICS_PROCESS_NAME
    for alias in (name, target)
}

# The `device` and `source` labels. All channels with the same labels share their series.
type DeviceSourceLabels = tuple[str, str]


@dataclass
class GaugeValues:
    is_up: dict[DeviceSourceLabels, bool] = field(default_factory=dict)
    is_paused: dict[DeviceSourceLabels, bool] = field(default_factory=dict)
    last_up_seconds: dict[DeviceSourceLabels, float] = field(default_factory=dict)  # Unix time.
    ring_fill_ratios: dict[DeviceSourceLabels, float] = field(default_factory=dict)
    open_task_age_seconds: dict[tuple[str, int], float] = field(default_factory=dict)  # By device and kind.
    device_health: dict[str, ChannelHealth] = field(default_factory=dict)  # By device.
    is_pause_expected: dict[str, bool] = field(default_factory=dict)  # By device.
    jobs: set[tuple[str, str, str]] = field(default_factory=set)  # Device, name and rank.
    team_members: list[tuple[str, str]] = field(default_factory=list)  # Team and device.
    failed_process_counts: Counter[str] = field(default_factory=Counter)  # By role.
    is_observer_up: dict[str, bool] = field(default_factory=dict)  # By process name.
    endpoints: list[EndpointStatus] = field(default_factory=list)
    health_errors: list[str] = field(default_factory=list)
    is_current: bool = True


class GaugeState(msgspec.Struct):
    """The state that snapshots do not contain, which is saved for use after a restart."""

    last_up_seconds: dict[DeviceSourceLabels, float] = {}
    last_error: str = ""
    error_expiry_seconds: float = 0  # On the monotonic clock.
    observer_failures: dict[str, tuple[str, float]] = {}  # By process name: the error, and when it expires.


class MetricGauges:
    def __init__(self, state: GaugeState) -> None:
        self.state = state
        self.skew_corrector = ClockSkewCorrector()
        self._task_ages = defaultdict[int, OpenTaskAgeTracker](OpenTaskAgeTracker)  # By channel.

    def add_batch(self, batch: TaskBatch) -> None:
        """`batch` must be a result of `skew_corrector.align_batch`."""
        self._task_ages[batch.channel].add_batch(batch, RowCounts.from_rows(batch.to_numpy()).last_end_ns)

    def add_event(self, event: events.EventMessage, now: float) -> None:
        state = self.state
        health_error = None
        match event:
            case events.Gap(count=0, stage="recorder" | "bridge"):
                health_error = f"lost an unknown number of {event.unit} at the {event.stage}: {event.reason}"
            # The gap of a killed job has no known size, and is not a failure of tasktap.
            case events.Gap() if event.count:
                health_error = f"lost {event.count} {event.unit} at the {event.stage}: {event.reason}"
            case events.ChannelClosed():
                health_error = (
                    event.error and f"device {event.device} of {event.source} failed: {event.error}"
                )
            case events.ChannelRefused():
                health_error = f"device {event.device} of {event.source} was refused: {event.reason}"
            case events.ObserverFailed() if event.observer in _PROCESS_NAME_BY_OBSERVER:
                self._set_failure(
                    _PROCESS_NAME_BY_OBSERVER[event.observer], event.error, now + UNHEALTHY_DURATION_SECONDS
                )
            case events.Stall(trace_error=str(error)):
                self._set_failure(WATCHER_PROCESS_NAME, error, now + UNHEALTHY_DURATION_SECONDS)
            case events.BridgeChanged(is_connected=True):
                state.observer_failures.pop(BRIDGE_PROCESS_NAME, None)
            case events.BridgeChanged():
                self._set_failure(BRIDGE_PROCESS_NAME, f"cannot send to the fleet: {event.detail}", math.inf)
            case events.ObserverFailed():
                health_error = f"the observer {event.observer} raised an exception"
        if health_error:
            state.last_error = sanitize_label(health_error)
            state.error_expiry_seconds = now + UNHEALTHY_DURATION_SECONDS

    def _set_failure(self, process: str, error: str, expiry_seconds: float) -> None:
        _, previous_expiry_seconds = self.state.observer_failures.get(process, ("", 0))
        if expiry_seconds >= previous_expiry_seconds:
            self.state.observer_failures[process] = sanitize_label(f"{process}: {error}"), expiry_seconds

    def _add_observer_values(self, snapshot: Snapshot, now: float, values: GaugeValues) -> None:
        for process in snapshot.processes:
            if process.name not in _PROCESS_NAME_BY_OBSERVER:
                continue
            error, expiry_seconds = self.state.observer_failures.get(process.name, ("", 0))
            has_recent_failure = now < expiry_seconds
            if has_recent_failure:
                values.health_errors.append(error)
            if has_recent_failure or process.state == "failed":
                values.is_observer_up[process.name] = False
            elif process.state != "starting":  # It is not yet known whether a starting observer works.
                values.is_observer_up[process.name] = True

    def compute_values(self, snapshot: Snapshot, now: float) -> GaugeValues:
        values = GaugeValues(endpoints=snapshot.endpoints)
        state = self.state
        for process in snapshot.processes:
            if process.state == "failed":
                values.failed_process_counts[process.role] += 1
                values.health_errors.append(
                    sanitize_label(f"{process.name} is in a crash loop: {process.last_failure}")
                )
        self._add_observer_values(snapshot, now, values)
        channels_by_source: dict[DeviceSourceLabels, list[ChannelSnapshot]] = {}
        for channel in snapshot.channels:
            device = _get_channel_device_label(channel.status)
            job = channel.status.job
            channels_by_source.setdefault((device, sanitize_label(channel.status.source)), []).append(channel)
            if health := merge_channel_health([values.device_health.get(device), channel.status.verdict]):
                values.device_health[device] = health
            values.is_pause_expected[device] = bool(
                values.is_pause_expected.get(device) or channel.status.expected_pause_seconds
            )
            if job.name or job.rank is not None:
                rank = "" if job.rank is None else str(job.rank)
                values.jobs.add((device, sanitize_label(job.name or ""), rank))
        for source, channels in channels_by_source.items():
            values.is_up[source] = all(map(_is_being_read, channels))
            values.is_paused[source] = all(map(_is_paused, channels))
            if values.is_up[source]:
                values.last_up_seconds[source] = snapshot.time_ns / 1e9
                values.ring_fill_ratios[source] = max(channel.ring_fill for channel in channels)
                continue
            if source in state.last_up_seconds:
                values.last_up_seconds[source] = state.last_up_seconds[source]
            if not values.is_paused[source]:
                detail = channels[0].status.condition_detail if channels[0].is_up else ""
                health_error = f"device {source[0]} of {source[1]} is not being read"
                values.health_errors.append(
                    f"{health_error}: {sanitize_label(detail)}" if detail else health_error
                )
        values.team_members = _list_team_members(snapshot)[:MAX_TEAM_SERIES]
        state.last_up_seconds = values.last_up_seconds
        values.open_task_age_seconds = self._compute_open_task_ages(snapshot)
        if now < state.error_expiry_seconds:
            values.health_errors.append(state.last_error)
        return values

    def _compute_open_task_ages(self, snapshot: Snapshot) -> dict[tuple[str, int], float]:
        """Return the oldest open task's age by device and kind, unless only uncertain tasks are open."""
        ages_seconds: dict[tuple[str, int], float] = {}
        uncertain_keys: set[tuple[str, int]] = set()
        open_channels = {channel.status.channel for channel in snapshot.channels}
        for closed_channel in self._task_ages.keys() - open_channels:
            del self._task_ages[closed_channel]
            self.skew_corrector.remove_channel(closed_channel)
        for channel in snapshot.channels:
            offset_ns = self.skew_corrector.get_offset_ns(channel.status.channel)
            ages_ns = self._task_ages[channel.status.channel].measure_ages(
                channel, snapshot.time_ns, offset_ns
            )
            if not _is_being_read(channel) or channel.running is None:
                continue
            status = channel.status
            rows = channel.running.to_numpy()
            device = _get_channel_device_label(status)
            uncertain_keys.update((device, kind) for kind in rows["kind"][: channel.doubted].tolist())
            for kind in range(KIND_COUNT):
                ages_seconds.setdefault((device, kind), 0.0)
            for kind, age_ns in list(zip(rows["kind"].tolist(), ages_ns, strict=True))[channel.doubted :]:
                ages_seconds[device, kind] = max(age_ns / 1e9, ages_seconds.get((device, kind), 0))
        return {
            key: age_seconds
            for key, age_seconds in ages_seconds.items()
            if age_seconds or key not in uncertain_keys
        }


def make_stale_values(values: GaugeValues, health_error: str) -> GaugeValues:
    """Return the gauges that remain valid after snapshots have stopped."""
    is_up = dict.fromkeys(values.is_up, False)
    return GaugeValues(
        is_up=is_up, last_up_seconds=values.last_up_seconds, health_errors=[health_error], is_current=False
    )


def _get_channel_device_label(status: ChannelStatus) -> str:
    return get_device_label(identify_metric_device(status.device, status.job))


def _list_team_members(snapshot: Snapshot) -> list[tuple[str, str]]:
    """Expand each device number of a team to the devices of its open channels with that number."""
    statuses_by_number: dict[int, list[ChannelStatus]] = {}
    for channel in snapshot.channels:
        statuses_by_number.setdefault(channel.status.device, []).append(channel.status)
    members: dict[tuple[str, str], None] = {}
    for team in sorted(snapshot.teams, key=lambda team: team.origin == "job"):
        for number in dict.fromkeys(team.devices):
            statuses = [
                status
                for status in statuses_by_number.get(number, ())
                if team.has_member(number, status.channel)
            ]
            for label in map(_get_channel_device_label, statuses) if statuses else [str(number)]:
                members[sanitize_label(team.name), label] = None
    return list(members)


def _is_being_read(channel: ChannelSnapshot) -> bool:
    return channel.is_up and channel.status.condition in (None, "reading")


def _is_paused(channel: ChannelSnapshot) -> bool:
    return channel.is_up and channel.status.condition in ("paused", "yielded")
