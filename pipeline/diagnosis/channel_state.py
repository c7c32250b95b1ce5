"""The detector's state for one channel. All timestamps are on the detector's clock."""

from collections.abc import Iterable

import msgspec

from tasktap.diagnosis.kernel_window import KernelWindow, merge_kernel_totals
from tasktap.schemas.events import PeerDevice
from tasktap.schemas.summaries import (
    SECOND_NS,
    WARMUP_ITERATIONS,
    ActivitySummary,
    ChannelBaseline,
    ChannelKey,
    CompletedTaskStats,
    DurationBaseline,
    OpenTask,
    TaskRef,
    TaskRole,
    Thresholds,
)

NEVER_NS = -(2**62)
# The longest healthy duration stays in a baseline for between one and two of these periods.
BASELINE_RETENTION_NS = 3600 * SECOND_NS

# The `ChannelState` fields that `ChannelBaseline.timestamp_ages_ns` serializes, in wire order.
_BASELINE_TIMESTAMP_FIELDS = (
    "last_pause_ns",
    "last_completion_ns",
    "last_communication_ns",
    "last_active_ns",
    "last_loss_ns",
)
_NEVER_AGE_NS = -1


class ChannelState(msgspec.Struct, array_like=True):
    """A channel's latest summary, and its history. Each `last_*_ns` is when that condition last held."""

    summary: ActivitySummary
    last_received_ns: int
    baseline_rotated_ns: int
    baseline_restored_ns: int = NEVER_NS
    last_incomplete_ns: int = NEVER_NS
    last_pause_ns: int = NEVER_NS
    last_completion_ns: int = NEVER_NS
    last_communication_ns: int = NEVER_NS
    last_active_ns: int = NEVER_NS  # A task had completed, or was running.
    last_stalled_ns: int = NEVER_NS
    last_stall_resolved_ns: int = NEVER_NS
    last_loss_ns: int = NEVER_NS
    last_task: TaskRef | None = None
    work_baseline: DurationBaseline = msgspec.field(default_factory=DurationBaseline)
    wait_baseline: DurationBaseline = msgspec.field(default_factory=DurationBaseline)
    has_computed_since_communication: bool = False
    recent_kernel_totals: list[bytes] = []  # From the last `WARMUP_ITERATIONS` summaries that had kernels.
    # New summaries are added to the last window.
    windows: list[KernelWindow] = msgspec.field(default_factory=lambda: [KernelWindow()])
    group_peers: tuple[ChannelKey, ...] = ()  # A bounded sample of the members of its communicator groups.

    @property
    def peer(self) -> PeerDevice:
        channel_key = self.summary.channel_key
        return PeerDevice(
            device=self.summary.device,
            channel=channel_key.channel,
            rank=self.summary.job.rank,
            host=channel_key.host,
            run=channel_key.run,
        )

    @property
    def job_key(self) -> tuple[object, ...]:
        """Channels with different keys are different jobs, unless they share a communicator group."""
        channel_key = self.summary.channel_key
        job = self.summary.job
        pid = job.pid if job.rank is None else None
        return channel_key.host, channel_key.run, self.summary.source, job.name, pid

    def export_baseline(self) -> ChannelBaseline:
        """Return the history that a detector needs if it starts while this channel is stalled."""
        ages_ns = []
        for field_name in _BASELINE_TIMESTAMP_FIELDS:
            timestamp_ns = getattr(self, field_name)
            if timestamp_ns == NEVER_NS:
                ages_ns.append(_NEVER_AGE_NS)
            else:
                ages_ns.append(self.last_received_ns - timestamp_ns)
        kernel_totals = b""
        is_idle = not (self.summary.completed.task_count or self.summary.is_last)
        if is_idle and self.recent_kernel_totals:
            kernel_totals = merge_kernel_totals(b"".join(self.recent_kernel_totals))
        return ChannelBaseline(
            timestamp_ages_ns=ages_ns,
            work_baseline=self.work_baseline,
            wait_baseline=self.wait_baseline,
            last_task=self.last_task,
            recent_kernel_totals=kernel_totals,
        )

    def restore_baseline(self, baseline: ChannelBaseline) -> None:
        """Load `baseline`. Call this directly after adding the summary that was sent with it."""
        for field_name, age_ns in zip(_BASELINE_TIMESTAMP_FIELDS, baseline.timestamp_ages_ns, strict=True):
            setattr(self, field_name, NEVER_NS if age_ns < 0 else self.last_received_ns - age_ns)
        self.work_baseline = baseline.work_baseline
        self.wait_baseline = baseline.wait_baseline
        self.last_task = baseline.last_task
        if baseline.recent_kernel_totals:
            self.recent_kernel_totals = [baseline.recent_kernel_totals]
        self.baseline_restored_ns = self.last_received_ns

    def add_summary(self, summary: ActivitySummary, now_ns: int, thresholds: Thresholds) -> None:
        completed = summary.completed
        if summary.incomplete_reason:
            self.last_loss_ns = now_ns
        interval_ns = max(summary.span_ns, now_ns - self.last_received_ns)
        if summary.incomplete_reason or interval_ns > thresholds.stale_timeout_ns:
            self.last_incomplete_ns = now_ns
        if summary.is_pause_expected:
            self.last_pause_ns = now_ns
        if now_ns - self.baseline_rotated_ns > BASELINE_RETENTION_NS:
            self.baseline_rotated_ns = now_ns
            self.work_baseline = _rotate_baseline(self.work_baseline)
            self.wait_baseline = _rotate_baseline(self.wait_baseline)
        if completed.task_count or any(task.role in ("work", "collective") for task in summary.open_tasks):
            if now_ns - self.last_active_ns > thresholds.stall_ns:
                # Activity after a long idle period may be a new job, which needs its own warm-up.
                self.work_baseline.iteration_count = 0
                self.wait_baseline.iteration_count = 0
            self.last_active_ns = now_ns
        self._update_baselines(completed, now_ns, thresholds)
        self.summary = summary
        self.last_received_ns = now_ns
        self.last_task = completed.last_task or self.last_task
        if completed.task_count:
            self.last_completion_ns = now_ns
        if completed.communication_count:
            self.last_communication_ns = now_ns
        if completed.kernels:
            retained_totals = self.recent_kernel_totals[1 - WARMUP_ITERATIONS :]
            self.recent_kernel_totals = [*retained_totals, completed.kernels]
        self.windows[-1].span_ns += summary.span_ns
        self.windows[-1].kernel_totals += completed.kernels

    def is_summary_fresh(self, now_ns: int, thresholds: Thresholds) -> bool:
        return now_ns - self.last_received_ns <= thresholds.stale_timeout_ns

    def is_summary_reliable(self, now_ns: int, thresholds: Thresholds) -> bool:
        """Return whether `summary.open_tasks` is current and complete, and the channel is open."""
        return (
            self.is_summary_fresh(now_ns, thresholds)
            and now_ns - self.last_incomplete_ns > thresholds.tolerance_ns
            and not self.summary.is_last
        )

    def has_uncertain_task(self) -> bool:
        """Return whether a task is open whose end record may have been lost."""
        return any(task.is_uncertain for task in self.summary.open_tasks)

    def find_oldest_open_task(self, roles: Iterable[TaskRole]) -> OpenTask | None:
        """Return the oldest open task that has one of `roles` and is not uncertain."""
        tasks = [task for task in self.summary.open_tasks if task.role in roles and not task.is_uncertain]
        return max(tasks, key=lambda task: task.age_ns, default=None)

    def get_effective_age_ns(self, task: OpenTask, now_ns: int) -> int:
        """Return the age of `task`, counted from the last declared pause or resolved stall if that is later.

        Ranks leave a stall one at a time, so those that leave last must not start a new one.
        """
        return min(task.age_ns, now_ns - max(self.last_pause_ns, self.last_stall_resolved_ns))

    def get_idle_duration_ns(self, now_ns: int) -> int:
        return now_ns - max(self.last_completion_ns, self.last_pause_ns)

    def is_synchronized_with(self, other: ChannelState, thresholds: Thresholds) -> bool:
        """Return whether this channel and `other` last communicated, or else last worked, at the same time.

        The ranks of a job leave a collective together. Without communicator groups, this is the only
        evidence that two channels belong to one job.
        """
        if self.last_communication_ns == other.last_communication_ns == NEVER_NS:
            return (
                self.last_completion_ns != NEVER_NS
                and abs(self.last_completion_ns - other.last_completion_ns) <= thresholds.tolerance_ns
            )
        return abs(self.last_communication_ns - other.last_communication_ns) <= thresholds.tolerance_ns

    def _update_baselines(self, completed: CompletedTaskStats, now_ns: int, thresholds: Thresholds) -> None:
        self._record_duration(self.work_baseline, completed.longest_work_ns, now_ns, thresholds)
        # Waits during warm-up are not representative, because ranks can start minutes apart.
        if self.wait_baseline.iteration_count >= WARMUP_ITERATIONS:
            self._record_duration(self.wait_baseline, completed.longest_wait_ns, now_ns, thresholds)
        if completed.compute_count:
            self.work_baseline.iteration_count += 1
            self.has_computed_since_communication = True
        if completed.communication_count and self.has_computed_since_communication:
            self.wait_baseline.iteration_count += 1
            self.has_computed_since_communication = False

    def _record_duration(
        self, baseline: DurationBaseline, duration_ns: int, now_ns: int, thresholds: Thresholds
    ) -> None:
        """Add `duration_ns` to `baseline`, unless the task timed out or overlapped a pause or a stall."""
        was_interrupted = now_ns - duration_ns <= max(self.last_pause_ns, self.last_stalled_ns)
        if duration_ns < baseline.get_timeout_ns(thresholds) and not was_interrupted:
            baseline.max_duration_ns = max(baseline.max_duration_ns, duration_ns)


def _rotate_baseline(baseline: DurationBaseline) -> DurationBaseline:
    return DurationBaseline(
        iteration_count=baseline.iteration_count,
        max_duration_ns=0,
        previous_max_duration_ns=baseline.max_duration_ns,
    )
