"""The state that `top` maintains for one device and its channels, and the figures derived from it."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tasktap.client.batch import Task, TaskBatch
from tasktap.client.snapshot import ChannelSnapshot
from tasktap.schemas.control import ChannelHealth, merge_channel_health
from tasktap.schemas.events import Job
from tasktap.schemas.wire import Kind
from tasktap.workers.stats.clock_skew import get_observation_start_ns
from tasktap.workers.stats.durations import DurationStats
from tasktap.workers.stats.open_task_ages import OpenTaskAgeTracker
from tasktap.workers.stats.row_counts import MAX_TIME_NS, RowCounts
from tasktap.workers.stats.timeline import BUSY_TASK_KINDS, BusyTimeline

RATE_WINDOW_NS = 2 * 10**9  # The window of a live device's shares and task rate.
HISTORY_COLUMN_NS = 10**9
MAX_DELIVERY_DELAY_NS = 2 * 10**9  # A shorter time without tasks may be delivery latency, and is not idle.
MAX_KERNEL_NAMES = 4096

_RATE_SAMPLE_INTERVAL_NS = 50 * 10**6
_MAX_RATE_SAMPLES = 256
_KINDS_BY_SHARE = {
    "busy": BUSY_TASK_KINDS,
    "compute": (Kind.COMPUTE,),
    "communication": (Kind.COMMUNICATION,),
}


class RunningTaskView(NamedTuple):
    age_ns: int  # A lower bound.
    task: Task


class DeviceView(NamedTuple):
    """One row of the device table. A share is None for a time that was not observed."""

    state: str  # "live", "down", "ended", or the `DeviceCondition` of a device that is not being read.
    jobs: list[Job]
    busy_share: float | None
    compute_share: float | None
    communication_share: float | None
    tasks_per_second: float | None
    busy_history: list[float | None]
    running_tasks: list[RunningTaskView]  # Oldest first, with waits last.
    unfinished_count: int
    has_losses: bool
    health: ChannelHealth | None  # The worst among the device's channels.


@dataclass(kw_only=True)
class _Utilization:
    busy_history: list[float | None]
    shares: dict[str, float | None] = field(default_factory=dict)  # The keys are those of `_KINDS_BY_SHARE`.
    tasks_per_second: float | None = None


class _RateSample(NamedTuple):
    time_ns: int  # On the device's clock.
    task_count: int  # Cumulative.


class RotatingKernelStats:
    """Kernel durations of the current time window and the previous one."""

    def __init__(self) -> None:
        self.previous = DurationStats(MAX_KERNEL_NAMES)
        self.current = DurationStats(MAX_KERNEL_NAMES)

    def rotate_windows(self) -> None:
        self.previous = self.current
        self.current = DurationStats(MAX_KERNEL_NAMES)

    def merge_windows(self) -> DurationStats:
        merged_stats = DurationStats(2 * MAX_KERNEL_NAMES)
        merged_stats.merge_stats(self.previous)
        merged_stats.merge_stats(self.current)
        return merged_stats


class TopChannelState:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.counts = RowCounts()
        self.is_up = True
        self.condition = "reading"
        self.health: ChannelHealth | None = None
        self.age_tracker = OpenTaskAgeTracker()
        self.running_tasks: list[RunningTaskView] = []
        self.next_task_index: int | None = None  # The first task not yet received; None after a gap.
        # All activity from `first_start_ns` to `observed_until_ns` is known, except while not reading.
        self.first_start_ns = MAX_TIME_NS
        self.observed_until_ns = 0
        self.next_observed_until_ns = 0  # Takes effect at the next snapshot.
        self.last_not_reading_ns = 0
        self._rate_samples: deque[_RateSample] = deque(maxlen=_MAX_RATE_SAMPLES)

    @property
    def state(self) -> str:
        if self.condition != "reading":
            return self.condition
        return "live" if self.is_up else "down"

    def add_counts(self, counts: RowCounts) -> None:
        previous_task_count = self.counts.task_count
        self.counts.add_counts(counts)
        if not counts.last_end_ns:
            return
        self.first_start_ns = min(self.first_start_ns, counts.first_start_ns)
        samples = self._rate_samples
        if not samples or counts.first_start_ns > samples[-1].time_ns + _RATE_SAMPLE_INTERVAL_NS:
            # Without this sample, interpolation would spread the batch over the idle time before it.
            samples.append(_RateSample(counts.first_start_ns, previous_task_count))
        elif len(samples) > 1 and samples[-1].time_ns < samples[-2].time_ns + _RATE_SAMPLE_INTERVAL_NS:
            samples.pop()
        samples.append(_RateSample(self.counts.last_end_ns, self.counts.task_count))

    def estimate_task_count(self, start_ns: int, end_ns: int) -> float:
        if not self._rate_samples:
            return 0
        times_ns, task_counts = np.array(self._rate_samples).T
        # Times are made relative to `start_ns`, because Unix nanoseconds exceed a float's precision.
        start_count, end_count = np.interp([0, end_ns - start_ns], times_ns - start_ns, task_counts)
        return float(end_count - start_count)


class TopDeviceState:
    def __init__(self) -> None:
        self.channels: dict[int, TopChannelState] = {}  # Only the open ones.
        self.kernel_stats = RotatingKernelStats()
        self.has_losses = False
        self._timelines = {name: BusyTimeline(kinds) for name, kinds in _KINDS_BY_SHARE.items()}
        self._observed_timeline = BusyTimeline()  # Its "busy" time is the denominator of every share.
        self._counts = RowCounts()
        self._backlog_task_count = 0  # Tasks that ended before the observed time.

    def add_batch(self, channel: TopChannelState, batch: TaskBatch, *, is_cumulative: bool) -> None:
        rows = batch.to_numpy()
        counts = RowCounts.from_rows(rows)
        channel.next_task_index = batch.first + len(batch)
        channel.age_tracker.add_batch(batch, counts.last_end_ns)
        observation_start_ns = get_observation_start_ns(batch)
        if counts.first_start_ns < observation_start_ns:
            observed_counts = RowCounts.from_rows(rows[rows["end_ns"] >= observation_start_ns])
            self._backlog_task_count += sum(counts.timed_counts) - sum(observed_counts.timed_counts)
            counts.first_start_ns = max(observed_counts.first_start_ns, observation_start_ns)
            counts.last_end_ns = observed_counts.last_end_ns
        channel.add_counts(counts)
        self._counts.add_counts(counts)
        for timeline in self._timelines.values():
            timeline.add_rows(rows, observation_start_ns)
        self.kernel_stats.current.add_batch(batch)
        if is_cumulative:
            self._extend_observed_time(channel, counts.last_end_ns)

    def close_channel(self, channel_number: int) -> None:
        if channel := self.channels.pop(channel_number, None):
            self._extend_observed_time(channel, channel.counts.last_end_ns)

    def add_snapshot(
        self, channel: TopChannelState, snapshot: ChannelSnapshot, *, now_ns: int, clock_offset_ns: int
    ) -> None:
        """`clock_offset_ns` is how far the clock of `channel` is ahead of the snapshot's time, `now_ns`."""
        status = snapshot.status
        ages_ns = channel.age_tracker.measure_ages(snapshot, now_ns, clock_offset_ns)
        channel.is_up = snapshot.is_up
        channel.job = status.job
        channel.running_tasks = []
        channel.condition = status.condition or "reading"
        channel.health = status.verdict
        if channel.condition != "reading":  # For example paused. That time is unobserved, not idle.
            self._extend_observed_time(channel, channel.counts.last_end_ns)
            channel.last_not_reading_ns = now_ns
        if channel.state != "live":
            return
        # A batch can arrive before an older snapshot, so an open task is known to have run only until the
        # previous snapshot.
        self._extend_observed_time(channel, channel.next_observed_until_ns)
        tasks_with_ages = list(zip(snapshot.running or (), ages_ns, strict=True))
        for task, age_ns in tasks_with_ages[snapshot.doubted :]:
            if task.start_ns is not None and task.start_ns > 0:
                channel.running_tasks.append(RunningTaskView(age_ns, task))
                start_ns = task.start_ns - clock_offset_ns
                if status.is_live:
                    start_ns = min(start_ns, now_ns - age_ns)
                self._add_open_task(channel, task, start_ns, start_ns + age_ns)
        last_end_ns = channel.counts.last_end_ns
        channel.next_observed_until_ns = max(channel.next_observed_until_ns, last_end_ns)
        # Time without tasks is idle only on a live channel that has nothing left to deliver.
        delivered_until_ns = now_ns - MAX_DELIVERY_DELAY_NS
        has_unread_tasks = channel.next_task_index is not None and channel.next_task_index < status.tasks
        has_started = delivered_until_ns > status.started_ns > 0 or last_end_ns > 0
        if status.is_live and has_started and channel.age_tracker.is_caught_up and not has_unread_tasks:
            channel.next_observed_until_ns = max(channel.next_observed_until_ns, delivered_until_ns)

    def build_view(self, history_column_count: int, *, is_cumulative: bool, is_stale: bool) -> DeviceView:
        """`is_stale` means that snapshots have stopped arriving."""
        channels = list(self.channels.values())
        states = [channel.state for channel in channels] or ["ended"]
        state = states[0]
        if "live" in states:
            state = "down" if is_stale else "live"
        intervals = self._observed_timeline.get_intervals()
        if not intervals:
            utilization = _Utilization(busy_history=[None] * history_column_count)
        elif is_cumulative or state == "ended":
            utilization = self._measure_total_utilization(intervals, history_column_count)
        else:
            # The open channels take precedence: a closed one may have been a replay of a later time.
            _, last_observed_ns = intervals[-1]
            end_ns = max(channel.observed_until_ns for channel in channels) or last_observed_ns
            utilization = self._measure_recent_utilization(end_ns, history_column_count, state == "live")
        running_tasks = []
        if state == "live":
            running_tasks = [running for channel in channels for running in channel.running_tasks]
            running_tasks.sort(key=lambda running: (running.task.kind == "sync", -running.age_ns))
        return DeviceView(
            state=state,
            jobs=[channel.job for channel in channels if channel.job != Job()],
            busy_share=utilization.shares.get("busy"),
            compute_share=utilization.shares.get("compute"),
            communication_share=utilization.shares.get("communication"),
            tasks_per_second=utilization.tasks_per_second,
            busy_history=utilization.busy_history,
            running_tasks=running_tasks,
            unfinished_count=self._counts.unfinished_count,
            has_losses=self.has_losses,
            health=None if is_stale else merge_channel_health([channel.health for channel in channels]),
        )

    def _measure_total_utilization(self, intervals: list[tuple[int, int]], column_count: int) -> _Utilization:
        observed_ns = self._observed_timeline.busy_ns
        edges_ns = _split_intervals_evenly(intervals, column_count)
        return _Utilization(
            busy_history=self._measure_shares(self._timelines["busy"], edges_ns),
            shares={
                name: min(timeline.busy_ns / observed_ns, 1) for name, timeline in self._timelines.items()
            },
            tasks_per_second=(self._counts.task_count - self._backlog_task_count) * 1e9 / observed_ns,
        )

    def _measure_recent_utilization(self, end_ns: int, column_count: int, is_live: bool) -> _Utilization:
        edges_ns = (end_ns // HISTORY_COLUMN_NS - np.arange(column_count, -1, -1)) * HISTORY_COLUMN_NS
        utilization = _Utilization(busy_history=self._measure_shares(self._timelines["busy"], edges_ns))
        if is_live:
            start_ns = end_ns - RATE_WINDOW_NS
            window_ns = np.array([start_ns, end_ns])
            for name, timeline in self._timelines.items():
                (utilization.shares[name],) = self._measure_shares(timeline, window_ns)
            task_count = sum(
                channel.estimate_task_count(start_ns, end_ns) for channel in self.channels.values()
            )
            observed_ns = int(np.diff(self._observed_timeline.get_cumulative_busy_ns(window_ns))[0])
            utilization.tasks_per_second = task_count * 1e9 / max(observed_ns, 1)
        return utilization

    def _measure_shares(self, timeline: BusyTimeline, edges_ns: np.ndarray) -> list[float | None]:
        """Return the share of the observed time that `timeline` covers between consecutive `edges_ns`."""
        busy_times_ns = np.diff(timeline.get_cumulative_busy_ns(edges_ns)).tolist()
        observed_times_ns = np.diff(self._observed_timeline.get_cumulative_busy_ns(edges_ns)).tolist()
        return [
            min(busy_ns / observed_ns, 1) if observed_ns else None
            for busy_ns, observed_ns in zip(busy_times_ns, observed_times_ns, strict=True)
        ]

    def _extend_observed_time(self, channel: TopChannelState, end_ns: int) -> None:
        start_ns = min(channel.first_start_ns, channel.observed_until_ns or MAX_TIME_NS)
        start_ns = max(start_ns, channel.last_not_reading_ns)
        channel.observed_until_ns = max(channel.observed_until_ns, end_ns)
        self._observed_timeline.add_interval(start_ns, channel.observed_until_ns)

    def _add_open_task(self, channel: TopChannelState, task: Task, start_ns: int, end_ns: int) -> None:
        start_ns = max(start_ns, min(channel.first_start_ns, channel.observed_until_ns - RATE_WINDOW_NS))
        end_ns = min(end_ns, channel.observed_until_ns)
        self._observed_timeline.add_interval(start_ns, end_ns)
        for name, kinds in _KINDS_BY_SHARE.items():
            if Kind[task.kind.upper()] in kinds:
                self._timelines[name].add_interval(start_ns, end_ns)


def _split_intervals_evenly(intervals: list[tuple[int, int]], column_count: int) -> np.ndarray:
    """Return column edges that give each column an equal part of `intervals`, skipping the time between."""
    starts_ns, ends_ns = np.array(intervals).T
    cumulative_ns = np.cumsum(ends_ns - starts_ns)
    total_ns = int(cumulative_ns[-1])
    offsets_ns = np.array([total_ns * column // max(column_count, 1) for column in range(column_count + 1)])
    interval_indexes = np.searchsorted(cumulative_ns, offsets_ns)
    edges_ns: np.ndarray = ends_ns[interval_indexes] - (cumulative_ns[interval_indexes] - offsets_ns)
    return edges_ns
