"""The metrics that only increase. They are stored by device, so that they outlast channels and jobs."""

import time

import msgspec
import numpy as np
from msgspec.structs import replace

from tasktap import TaskBatch
from tasktap.schemas import events, limits
from tasktap.schemas.control import SubscriberPosition
from tasktap.schemas.devices import DeviceId
from tasktap.schemas.wire import Kind
from tasktap.workers.observers.metrics.device_labels import get_device_label, identify_metric_device
from tasktap.workers.observers.metrics.kernel_counters import KernelCounters, KernelTotals
from tasktap.workers.observers.metrics.labels import sanitize_label
from tasktap.workers.stats.clock_skew import get_observation_start_ns
from tasktap.workers.stats.durations import DURATION_BUCKET_BOUNDS_NS, DurationStats
from tasktap.workers.stats.row_counts import KIND_COUNT, RowCounts
from tasktap.workers.stats.timeline import BUSY_TASK_KINDS, BusyTimeline

# Beyond this, the least recently used device is evicted.
MAX_METRIC_DEVICES = limits.MAX_OPEN_CHANNELS
MAX_LOSS_REASONS = 12  # Per device. Further reasons are counted as "other".
# Powers of two are also bounds of the finer `DurationStats` histogram, so bucket counts are exact.
METRIC_BUCKET_BOUNDS_NS = [2**power for power in (*range(10, 24), *range(24, 37, 2))]
_FIRST_FINE_BUCKET_INDEXES = np.append(
    0, np.searchsorted(DURATION_BUCKET_BOUNDS_NS, METRIC_BUCKET_BOUNDS_NS) + 1
)
BUSY_METRIC_KINDS = (Kind.COMPUTE, Kind.COMMUNICATION, Kind.COPY)
EXACT_INTERVALS_PER_KIND = 2048  # With the default, the three timelines by kind would use most of the memory.


class LossTotals(msgspec.Struct, frozen=True):
    gap_counts: dict[str, int] = {}  # By stage.
    # By unit, stage and reason. They are floats, because a feed can report counts of up to 2**64.
    lost_counts: dict[tuple[str, str, str], float] = {}

    def with_gap(self, gap: events.Gap) -> LossTotals:
        lost_counts = dict(self.lost_counts)
        if gap.unit in ("records", "tasks"):
            key = gap.unit, gap.stage, sanitize_label(gap.reason)
            if key not in lost_counts and len(lost_counts) >= MAX_LOSS_REASONS:
                key = gap.unit, gap.stage, "other"
            lost_counts[key] = lost_counts.get(key, 0.0) + gap.count
        return LossTotals(self.with_gap_counted(gap.stage).gap_counts, lost_counts)

    def with_gap_counted(self, stage: str) -> LossTotals:
        return LossTotals(self.gap_counts | {stage: self.gap_counts.get(stage, 0) + 1}, self.lost_counts)


class DeviceTotals(msgspec.Struct, frozen=True):
    device_id: DeviceId
    duration_buckets: list[list[int]]  # By kind.
    task_seconds: list[float]
    busy_ns: list[int]  # For all kinds together, then for each of `BUSY_METRIC_KINDS`.
    # The intervals behind each `busy_ns`, so that a restarted process does not count an overlap again.
    serialized_timelines: list[bytes]
    unfinished_count: int = 0
    no_start_count: int = 0
    invalid_count: int = 0
    losses: LossTotals = LossTotals()
    endpoint_event_counts: dict[str, float] = {}  # By severity.


class CounterTotals(msgspec.Struct, frozen=True):
    """The counters at one time. The contents are never modified, so any thread may read them."""

    start_time_seconds: float = msgspec.field(default_factory=time.time)
    devices: dict[str, DeviceTotals] = {}  # By label.
    # For open channels. A gap has no job, so its device's identity is looked up here.
    channel_devices: dict[int, DeviceId] = {}
    kernels: list[KernelTotals] = []
    losses: LossTotals = LossTotals()  # Losses that have no device.
    restart_counts: dict[str, int] = {}  # By role.
    refused_channel_count: int = 0
    failed_channel_count: int = 0
    observer_error_count: int = 0


class _DeviceCounters:
    def __init__(self, device_id: DeviceId, saved_totals: DeviceTotals | None = None) -> None:
        self._timelines = [
            BusyTimeline(BUSY_TASK_KINDS),
            *(BusyTimeline([kind], EXACT_INTERVALS_PER_KIND) for kind in BUSY_METRIC_KINDS),
        ]
        self._totals = saved_totals or DeviceTotals(
            device_id=device_id,
            duration_buckets=[[0] * len(_FIRST_FINE_BUCKET_INDEXES)] * KIND_COUNT,
            task_seconds=[0.0] * KIND_COUNT,
            busy_ns=[0] * len(self._timelines),
            serialized_timelines=[],
        )
        for timeline, serialized_intervals in zip(
            self._timelines, self._totals.serialized_timelines, strict=False
        ):
            timeline.restore_intervals(serialized_intervals)
        # The tasks that are not in `_totals` yet.
        self._pending_stats: tuple[DurationStats, RowCounts] | None = None

    def add_batch(self, batch: TaskBatch) -> None:
        if self._pending_stats is None:
            self._pending_stats = DurationStats(max_names=0), RowCounts()
        durations, counts = self._pending_stats
        durations.add_batch(batch)
        rows = batch.to_numpy()
        batch_counts = RowCounts.from_rows(rows)
        counts.add_counts(batch_counts)
        earliest_ns = get_observation_start_ns(batch)
        self._timelines[0].add_rows(rows, earliest_ns)
        for kind, timeline in zip(BUSY_METRIC_KINDS, self._timelines[1:], strict=True):
            if batch_counts.timed_counts[kind]:
                timeline.add_rows(rows, earliest_ns)

    def add_gap(self, gap: events.Gap) -> None:
        self._totals = replace(self._totals, losses=self._totals.losses.with_gap(gap))

    def add_endpoint_event(self, event: events.EndpointEvent) -> None:
        counts = self._totals.endpoint_event_counts
        counts = counts | {event.severity: counts.get(event.severity, 0.0) + event.count}
        self._totals = replace(self._totals, endpoint_event_counts=counts)

    def get_totals(self) -> DeviceTotals:
        if self._pending_stats is None:
            return self._totals
        durations, counts = self._pending_stats
        self._pending_stats = None
        previous = self._totals
        new_buckets = np.add.reduceat(durations.histograms, _FIRST_FINE_BUCKET_INDEXES, axis=1)
        self._totals = replace(
            previous,
            duration_buckets=(new_buckets + previous.duration_buckets).tolist(),
            task_seconds=(durations.totals["total_ns"] / 1e9 + previous.task_seconds).tolist(),
            busy_ns=[timeline.busy_ns for timeline in self._timelines],
            serialized_timelines=[timeline.serialize_intervals() for timeline in self._timelines],
            unfinished_count=previous.unfinished_count + counts.unfinished_count,
            no_start_count=previous.no_start_count + counts.no_start_count,
            invalid_count=previous.invalid_count + counts.invalid_count,
        )
        return self._totals


class MetricCounters:
    def __init__(self, max_kernels: int, saved_totals: CounterTotals) -> None:
        self._totals = saved_totals
        self._devices = {
            label: _DeviceCounters(device_totals.device_id, device_totals)
            for label, device_totals in saved_totals.devices.items()
        }
        self._channel_devices = dict(saved_totals.channel_devices)
        self._kernels = KernelCounters(max_kernels, saved_totals.kernels)

    def add_batch(self, batch: TaskBatch) -> None:
        self.register_channel(batch.channel, batch.device, batch.job).add_batch(batch)
        self._kernels.add_batch(batch)

    def add_event(self, event: events.EventMessage) -> None:
        totals = self._totals
        match event:
            case events.ChannelOpened():
                self.register_channel(event.channel, event.device, event.job)
            case events.Gap() if event.device is not None:
                self._get_channel_device(event.channel, event.device).add_gap(event)
            case events.Gap():
                self._totals = replace(totals, losses=totals.losses.with_gap(event))
            case events.EndpointEvent():
                self._get_channel_device(event.channel, event.device).add_endpoint_event(event)
            case events.Stall(trace_error=str()):
                self._totals = replace(totals, losses=totals.losses.with_gap_counted("watcher"))
            case events.ProcessRestarted(role=role):
                restart_counts = totals.restart_counts | {role: totals.restart_counts.get(role, 0) + 1}
                self._totals = replace(totals, restart_counts=restart_counts)
            case events.ChannelRefused():
                self._totals = replace(totals, refused_channel_count=totals.refused_channel_count + 1)
            case events.ChannelClosed() if event.error:
                self._totals = replace(totals, failed_channel_count=totals.failed_channel_count + 1)
            case events.ObserverFailed():
                self._totals = replace(totals, observer_error_count=totals.observer_error_count + event.count)

    def register_channel(self, channel: int, device_number: int, job: events.Job) -> _DeviceCounters:
        device_id = identify_metric_device(device_number, job)
        self._channel_devices[channel] = device_id
        return self.register_device(device_id)

    def remove_closed_channels(self, position: SubscriberPosition) -> None:
        """Remove the device mapping of each channel that has no events after `position`."""
        open_channels = {cursor.channel for cursor in position.cursors}
        self._channel_devices = {
            channel: device_id
            for channel, device_id in self._channel_devices.items()
            if channel in open_channels or channel > position.newest
        }

    def _get_channel_device(self, channel: int, device_number: int) -> _DeviceCounters:
        return self.register_device(self._channel_devices.get(channel) or DeviceId(number=device_number))

    def register_device(self, device_id: DeviceId) -> _DeviceCounters:
        """Create the series of `device_id` at 0, so that its first task or loss is visible as an increase."""
        label = get_device_label(device_id)
        device = self._devices.pop(label) if label in self._devices else _DeviceCounters(device_id)
        self._devices[label] = device
        if len(self._devices) > MAX_METRIC_DEVICES:
            del self._devices[next(iter(self._devices))]
        return device

    def get_totals(self, now: float) -> CounterTotals:
        return replace(
            self._totals,
            devices={label: device.get_totals() for label, device in self._devices.items()},
            channel_devices=dict(self._channel_devices),
            kernels=self._kernels.get_totals(now),
        )
