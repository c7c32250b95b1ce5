"""Stall and straggler detection for captures: the live detector, run on the captures' own timestamps.

Channels are not read in time order relative to each other. Their tasks are therefore totalled per summary
period, and all channels' periods are replayed together at the end. Period N holds the tasks that ended in the
`summary_period_ns` before the Unix time N * `summary_period_ns`. Period 0 means none.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from tasktap.client.batch import TaskBatch
from tasktap.client.event_types import Event
from tasktap.diagnosis.detector import AnomalyDetector
from tasktap.diagnosis.kernel_window import KernelWindow, merge_kernel_totals
from tasktap.jit.compiler import Array
from tasktap.schemas.events import (
    ChannelClosed,
    DiagnosisEvent,
    Gap,
    Job,
    PeerDevice,
    Stall,
    StallResolved,
    Straggler,
)
from tasktap.schemas.source_plans import SourcePlan
from tasktap.schemas.summaries import (
    ActivitySummary,
    ChannelKey,
    ComparisonGroup,
    CompletedTaskStats,
    OpenTask,
    TaskRef,
    TaskRole,
    Thresholds,
)
from tasktap.schemas.teams import WORLD_TEAM_NAME
from tasktap.schemas.wire import NO_SUBTASK, RUN_CHANNEL, Status
from tasktap.workers.observers.watcher.summarizer import (
    RESIDENT_KERNEL_MIN_PERIODS,
    get_task_role,
    is_record_or_task_loss,
    select_oldest_per_role,
)
from tasktap.workers.observers.watcher.task_counters import TaskCounters, make_task_ref, merge_completed_stats
from tasktap.workers.stats.row_counts import MAX_TIME_NS

MAX_SUMMARIES = 100_000  # Across all channels. This is three hours of eight devices.
MAX_LONG_TASKS = 1024  # Per channel.
MAX_REWINDS = 1024  # Per channel.
REORDER_TOLERANCE_NS = 5 * 10**9  # End times that are out of order by less do not rewind a channel's clock.
REWIND_TASK_COUNT = 3  # A rewind needs this many consecutive tasks with an earlier time.
_LONG_TASK_MIN_PERIODS = 2
_CONFIRMATION_PERIODS = 6  # The consecutive periods that the detector needs after the replay skips some.

type CaptureKey = tuple[str, str | None, str | None]  # Source, host and job name. Hosts may reuse a name.


@dataclass(kw_only=True)
class _LongTask:
    """A task that is unfinished, or lasts long enough to be open in a summary."""

    ref: TaskRef
    role: TaskRole
    group: str | None
    name: str
    end_ns: int | None  # None if it is unfinished.
    kind: int
    has_other_completions: bool = False  # Another task with this name has completed on its stream.


@dataclass(kw_only=True)
class _ChannelActivityHistory:
    key: ChannelKey
    device: int
    source: str
    job: Job
    counters: TaskCounters | None = field(default_factory=TaskCounters)  # None once it is finalized.
    current_period: int = 0  # The one that `counters` accumulates. After finalization, the last with tasks.
    stats_by_period: dict[int, CompletedTaskStats] = field(default_factory=dict)
    long_tasks: list[_LongTask] = field(default_factory=list)
    loss_periods: set[int] = field(default_factory=set)
    summary_count: int = 0
    rewind_count: int = 0
    rewound_periods: set[int] = field(default_factory=set)  # Those from which the clock was rewound.
    first_period: int = 0
    capture_end_period: int = 0

    @property
    def capture_key(self) -> CaptureKey:
        return self.source, self.job.host, self.job.name


def get_capture_end_times(sources: Iterable[SourcePlan]) -> dict[CaptureKey, int]:
    """Return each capture's recorded stop time, which is the only evidence of a hang's duration."""
    plans = (plan for source in sources for plan in source.channels)
    return {
        (plan.source, plan.job.host, plan.job.name): plan.capture_end_ns
        for plan in plans
        if plan.capture_end_ns is not None
    }


class OfflineDiagnosis:
    def __init__(self, thresholds: Thresholds, capture_end_times_ns: Mapping[CaptureKey, int] = {}) -> None:
        """A capture that is not in `capture_end_times_ns` ends with its last task."""
        self._thresholds = thresholds
        self._period_ns = thresholds.summary_period_ns
        self._capture_end_times_ns = capture_end_times_ns
        self._channels: dict[int, _ChannelActivityHistory] = {}
        self._summary_count = 0
        self._partial_channels: set[int] = set()  # Those that reached `MAX_SUMMARIES` or `MAX_LONG_TASKS`.

    @property
    def is_partial(self) -> bool:
        return bool(self._partial_channels)

    def add_event(self, event: Event) -> None:
        if isinstance(event, TaskBatch):
            self._add_batch(event)
            return
        channel = self._channels.get(getattr(event, "channel", RUN_CHANNEL))
        if channel is None or not channel.counters:
            return
        if isinstance(event, Gap) and is_record_or_task_loss(event):
            channel.loss_periods.add(channel.current_period)
        elif isinstance(event, ChannelClosed):
            self._finalize_channel(channel)

    def remove_channel(self, channel: int) -> None:
        """Discard all events of `channel`. Its summaries no longer count towards `MAX_SUMMARIES`."""
        if history := self._channels.pop(channel, None):
            self._summary_count -= history.summary_count
        self._partial_channels.discard(channel)

    def detect_findings(self) -> list[Stall | Straggler]:
        """Return all findings. The `age_ns` of a stall is its total duration."""
        for channel in self._channels.values():
            self._finalize_channel(channel)
        findings = [
            finding
            for channels in self._group_overlapping_channels()
            for finding in self._replay_channels(channels)
        ]
        return [self._add_origin(finding, finding_id) for finding_id, finding in enumerate(findings, 1)]

    def _add_origin(self, finding: Stall | Straggler, finding_id: int) -> Stall | Straggler:
        """Set the source and the hosts of `finding`. The detector saw all channels as one host's."""

        def add_hosts(peers: tuple[PeerDevice, ...]) -> tuple[PeerDevice, ...]:
            return tuple(replace(peer, host=self._channels[peer.channel].job.host or "") for peer in peers)

        channel = self._channels[finding.channel]
        finding = replace(finding, id=finding_id, source=channel.source, host=channel.job.host or "")
        if isinstance(finding, Stall):
            return replace(finding, suspects=add_hosts(finding.suspects), waiting=add_hosts(finding.waiting))
        return finding

    def _add_batch(self, batch: TaskBatch) -> None:
        if batch.channel not in self._channels:
            self._channels[batch.channel] = _ChannelActivityHistory(
                key=ChannelKey(host="", channel=batch.channel),
                device=batch.device,
                source=batch.source,
                job=batch.job,
            )
        channel = self._channels[batch.channel]
        rows = batch.to_numpy()
        if not (channel.counters and len(rows)):
            return
        is_task = (rows["subtask"] == NO_SUBTASK) & (rows["start_ns"] > 0)
        is_open = is_task & (rows["status"] == Status.UNFINISHED)
        is_completed = is_task & (rows["status"] == Status.OK)
        durations_ns = rows["end_ns"] - rows["start_ns"]
        is_long = is_open | (is_completed & (durations_ns > _LONG_TASK_MIN_PERIODS * self._period_ns))
        for row_index in np.flatnonzero(is_long)[: MAX_LONG_TASKS - len(channel.long_tasks)].tolist():
            channel.long_tasks.append(_make_long_task(batch, row_index))
        if len(channel.long_tasks) == MAX_LONG_TASKS:
            self._partial_channels.add(batch.channel)
        ends_ns = np.where(is_completed, rows["end_ns"], 0)
        if channel.long_tasks:
            _remove_contradicted_long_tasks(channel, rows, ends_ns)
        rewind_indexes = _find_rewinds(ends_ns, channel.current_period * self._period_ns)
        rewind_indexes = rewind_indexes[: MAX_REWINDS - channel.rewind_count]
        channel.rewind_count += len(rewind_indexes)
        for segment_index, (start, stop) in enumerate(itertools.pairwise([0, *rewind_indexes, len(rows)])):
            if segment_index > 0 and channel.counters and channel.current_period:
                channel.rewound_periods.add(channel.current_period)
                self._store_current_period(channel)
                channel.current_period = 0
            if start < stop:
                self._add_to_periods(channel, batch.slice_rows(start, stop), ends_ns[start:stop])

    def _add_to_periods(self, channel: _ChannelActivityHistory, batch: TaskBatch, ends_ns: Array) -> None:
        """Advance the clock of `channel` through `ends_ns`, and count each row in the period then current."""
        if not channel.counters:
            return
        clock_ns = np.maximum.accumulate(ends_ns)
        boundaries = [0, len(ends_ns)]
        if clock_ns[0] // self._period_ns != clock_ns[-1] // self._period_ns:
            boundaries[1:1] = (np.flatnonzero(np.diff(clock_ns // self._period_ns)) + 1).tolist()
        for start, stop in itertools.pairwise(boundaries):
            period = int(clock_ns[start]) // self._period_ns + 1
            if period > max(channel.current_period, 1):  # Rows that have no end time give period 1.
                if self._summary_count >= MAX_SUMMARIES:
                    self._truncate_channel(channel)
                    return
                self._store_current_period(channel)
                channel.current_period = period
            channel.counters.add_batch(batch.slice_rows(start, stop))

    def _truncate_channel(self, channel: _ChannelActivityHistory) -> None:
        """Ignore the rest of `channel`, and treat it as lost so that it cannot look like a stall."""
        self._partial_channels.add(channel.key.channel)
        channel.long_tasks = [task for task in channel.long_tasks if task.end_ns]
        self._finalize_channel(channel)
        channel.loss_periods.add(channel.current_period + 1)

    def _store_current_period(self, channel: _ChannelActivityHistory) -> None:
        if channel.current_period and channel.counters:
            stats = channel.counters.pop_totals()
            if earlier_stats := channel.stats_by_period.get(channel.current_period):
                stats = merge_completed_stats(earlier_stats, stats)
            channel.stats_by_period[channel.current_period] = stats
            channel.summary_count += 1
            self._summary_count += 1

    def _finalize_channel(self, channel: _ChannelActivityHistory) -> None:
        counters = channel.counters
        if not counters:
            return
        self._store_current_period(channel)
        channel.counters = None
        # An unfinished task that a later one on its stream has passed only lacks its end record.
        channel.long_tasks = [
            task for task in channel.long_tasks if task.end_ns or not counters.has_later_completion(task.ref)
        ]
        for task in channel.long_tasks:
            own_completion_count = 0 if task.end_ns is None else 1
            completion_count = counters.get_completion_count(task.name, task.ref.stream)
            task.has_other_completions = completion_count > own_completion_count
        # A period that the clock never reached again came from a wrong timestamp, unless a long task ends in
        # it or later.
        end_periods = [task.end_ns // self._period_ns + 1 for task in channel.long_tasks if task.end_ns]
        last_period = max([channel.current_period, *end_periods])
        for period in channel.rewound_periods:
            if period > last_period:
                del channel.stats_by_period[period]
        channel.first_period = min(channel.stats_by_period, default=0)
        channel.current_period = max(channel.stats_by_period, default=0)

    def _group_overlapping_channels(self) -> Iterator[list[_ChannelActivityHistory]]:
        """Yield the groups of channels that overlap in time, because only those can belong to one job."""
        channels = [channel for channel in self._channels.values() if channel.stats_by_period]
        channels.sort(key=lambda channel: channel.first_period)
        end_periods = {key: end_ns // self._period_ns for key, end_ns in self._capture_end_times_ns.items()}
        for channel in channels:
            key = channel.capture_key
            end_periods[key] = max(end_periods.get(key, 0), channel.current_period)
        group: list[_ChannelActivityHistory] = []
        for channel in channels:
            channel.capture_end_period = end_periods[channel.capture_key]
            if group and channel.first_period > max(member.capture_end_period for member in group) + 1:
                yield group
                group = []
            group.append(channel)
        if group:
            yield group

    def _replay_channels(self, channels: list[_ChannelActivityHistory]) -> list[Stall | Straggler]:
        detector = AnomalyDetector(self._thresholds)
        groups = [ComparisonGroup(WORLD_TEAM_NAME, tuple(channel.key for channel in channels))]
        for channel in channels:
            channel.long_tasks = [
                task for task in channel.long_tasks if not self._is_resident_kernel(channel, task)
            ]
        events: list[DiagnosisEvent] = []
        now_ns = 0
        for period in self._select_replay_periods(channels):
            now_ns = period * self._period_ns
            for channel in channels:
                if period >= channel.first_period:
                    detector.add_summary(self._build_summary(channel, period, detector), now_ns)
            events += detector.detect_findings(groups, now_ns, now_ns)

        # A capture can be shorter than the straggler window, so each is also compared as a single window.
        straggler_channels = {event.channel for event in events if isinstance(event, Straggler)}
        whole_windows = {channel.key: [_merge_kernel_window(channel)] for channel in channels}
        for straggler in detector.detect_stragglers(whole_windows, groups, now_ns, now_ns):
            if straggler.channel not in straggler_channels:
                events.append(straggler)

        durations_ns = {event.id: event.duration_ns for event in events if isinstance(event, StallResolved)}
        findings: list[Stall | Straggler] = []
        for event in events:
            if isinstance(event, Stall):
                final_age_ns = event.age_ns + now_ns - event.time_ns
                findings.append(replace(event, age_ns=durations_ns.get(event.id, final_age_ns)))
            elif isinstance(event, Straggler):
                findings.append(event)
        return findings

    def _is_resident_kernel(self, channel: _ChannelActivityHistory, task: _LongTask) -> bool:
        """Return True for a one-off task that stays open by design, while other tasks keep completing."""
        if task.has_other_completions:
            return False
        start_period = task.ref.start_ns // self._period_ns
        end_period = (task.end_ns or MAX_TIME_NS) // self._period_ns
        active_periods = (
            period
            for period, stats in channel.stats_by_period.items()
            if start_period + 1 < period <= end_period and stats.task_count
        )
        active_period_count = len(list(itertools.islice(active_periods, RESIDENT_KERNEL_MIN_PERIODS)))
        return active_period_count == RESIDENT_KERNEL_MIN_PERIODS

    def _select_replay_periods(self, channels: list[_ChannelActivityHistory]) -> Iterator[int]:
        """Yield every active period. Of an idle span, yield the start, the stall timeout and the end."""
        active_periods: set[int] = set()
        for channel in channels:
            active_periods.update(channel.stats_by_period, channel.loss_periods, [channel.capture_end_period])
        sorted_periods = sorted(active_periods - {0})
        timeout_period_count = self._thresholds.stall_ns // self._period_ns
        for period, next_period in itertools.pairwise([*sorted_periods, sorted_periods[-1] + 1]):
            range_starts = (
                period,
                period + timeout_period_count - _CONFIRMATION_PERIODS // 2,
                next_period - _CONFIRMATION_PERIODS,
            )
            candidates = {start + offset for start in range_starts for offset in range(_CONFIRMATION_PERIODS)}
            yield from sorted(candidate for candidate in candidates if period <= candidate < next_period)

    def _build_summary(
        self, channel: _ChannelActivityHistory, period: int, detector: AnomalyDetector
    ) -> ActivitySummary:
        now_ns = period * self._period_ns
        completed = channel.stats_by_period.get(period)
        if completed is None:
            state = detector.channel_states.get(channel.key)
            compute_count = state.summary.completed.compute_count_since_communication if state else 0
            completed = CompletedTaskStats(compute_count_since_communication=compute_count)
        last_loss_ns = max(channel.loss_periods, default=0) * self._period_ns
        open_tasks = [
            OpenTask(
                ref=task.ref,
                role=task.role,
                age_ns=now_ns - task.ref.start_ns,
                is_uncertain=not task.end_ns and last_loss_ns >= task.ref.start_ns,
                group=task.group,
            )
            for task in channel.long_tasks
            if task.ref.start_ns < now_ns <= (task.end_ns or now_ns)
        ]
        # After a capture has stopped, its device may still be running.
        is_incomplete = (
            period in channel.loss_periods
            or period > channel.capture_end_period
            or (self.is_partial and period > channel.current_period)
        )
        return ActivitySummary(
            channel_key=channel.key,
            device=channel.device,
            # Each rank has its own capture and process, so neither may be used to tell jobs apart.
            source="",
            job=replace(channel.job, pid=None, size=None),
            span_ns=self._period_ns,
            completed=completed,
            open_tasks=select_oldest_per_role(open_tasks),
            incomplete_reason="not captured" if is_incomplete else "",
        )


def _make_long_task(batch: TaskBatch, row_index: int) -> _LongTask:
    row = batch.to_numpy()[row_index]
    return _LongTask(
        ref=make_task_ref(batch, row_index),
        role=get_task_role(batch, row_index),
        group=batch.get_details(int(row["type"])).group,
        name=batch.get_name(int(row["name"])),
        end_ns=int(row["end_ns"]) if row["status"] == Status.OK else None,
        kind=int(row["kind"]),
    )


def _merge_kernel_window(channel: _ChannelActivityHistory) -> KernelWindow:
    """Return the kernels of all periods as one window. Its span only has to be nonzero."""
    kernel_totals = b"".join(stats.kernels for stats in channel.stats_by_period.values())
    return KernelWindow(span_ns=1, kernel_totals=merge_kernel_totals(kernel_totals))


def _find_rewinds(ends_ns: Array, clock_ns: int) -> list[int]:
    """Return the indexes of the rows at which a channel's clock, now at `clock_ns`, must move back.

    Otherwise one end time in the future would put all later tasks in its period. `ends_ns` is 0 for a row
    that has no end.
    """
    row_indexes = np.flatnonzero(ends_ns)
    if len(row_indexes) < REWIND_TASK_COUNT:
        return []
    times_ns = ends_ns[row_indexes]
    if max(clock_ns, times_ns.max()) - times_ns.min() <= REORDER_TOLERANCE_NS:
        return []
    following_ns = np.lib.stride_tricks.sliding_window_view(times_ns, REWIND_TASK_COUNT).max(axis=1)
    preceding_ns = np.append(clock_ns, times_ns)[: len(following_ns)]
    is_rewind = following_ns < preceding_ns - REORDER_TOLERANCE_NS
    rewind_indexes: list[int] = row_indexes[np.flatnonzero(is_rewind)].tolist()
    return rewind_indexes


def _remove_contradicted_long_tasks(channel: _ChannelActivityHistory, rows: Array, ends_ns: Array) -> None:
    """Remove each long task whose end is wrong: a row of the same stream and kind ran during it."""
    earliest_end_ns = int(ends_ns.min(where=ends_ns > 0, initial=MAX_TIME_NS))

    def is_contradicted(task: _LongTask) -> bool:
        if task.end_ns is None or task.end_ns - REORDER_TOLERANCE_NS <= earliest_end_ns:
            return False
        is_inside = (
            (rows["start_ns"] > task.ref.start_ns)
            & (ends_ns > 0)
            & (ends_ns < task.end_ns - REORDER_TOLERANCE_NS)
        )
        return bool((is_inside & (rows["stream"] == task.ref.stream) & (rows["kind"] == task.kind)).any())

    channel.long_tasks = [task for task in channel.long_tasks if not is_contradicted(task)]
