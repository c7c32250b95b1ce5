"""Builds an `ActivitySummary` for each channel from a run's batches, gaps and snapshots.

A task's age is the time for which snapshots have shown it, on the caller's clock. Its own start time is not
used, because a step of the device's or the job's clock could then give it any age.
"""

import re

import msgspec

from tasktap import ChannelSnapshot, Gap, Snapshot, TaskBatch
from tasktap.schemas.events import Job
from tasktap.schemas.summaries import ActivitySummary, ChannelKey, ComparisonGroup, OpenTask, TaskRole
from tasktap.schemas.wire import NO_SUBTASK, Kind
from tasktap.workers.observers.watcher.task_counters import TaskCounters, make_task_ref
from tasktap.workers.stats.clock_skew import ClockSkewCorrector

# A kernel that has never completed is resident, not stuck, if other tasks complete in this many summaries
# while it stays open.
RESIDENT_KERNEL_MIN_PERIODS = 5
_RECEIVE_NAME_PATTERN = re.compile(r"recv|receive|broadcast|bcast", re.IGNORECASE)

type _TaskKey = tuple[int, int, int]  # Stream, task and start.


class _OpenTaskState(msgspec.Struct, array_like=True):
    first_seen_ns: int
    has_completed_before: bool = False  # An earlier task with the same name has completed.
    has_later_completion: bool = False  # A later task on its stream has completed, so it blocks nothing.
    active_period_count: int = 0  # The summaries in which other tasks completed while it was open.


class SummarizerState(msgspec.Struct, array_like=True):
    """One channel's state, which is saved so that a restarted process can continue."""

    device: int
    source: str
    job: Job
    last_summary_ns: int | None = None
    lost_count: int = 0
    assembled_record_count: int = 0
    has_gap: bool = False
    compute_count_since_communication: int = 0
    open_task_states: dict[_TaskKey, _OpenTaskState] = {}


def get_task_role(batch: TaskBatch, index: int) -> TaskRole:
    row = batch.to_numpy()[index]
    if row["kind"] != Kind.COMMUNICATION:
        return "wait" if row["kind"] == Kind.SYNC else "work"
    has_peer = batch.get_details(int(row["type"])).peer is not None
    if has_peer or _RECEIVE_NAME_PATTERN.search(batch.get_name(int(row["name"]))):
        return "receive"
    return "collective"


def is_record_or_task_loss(gap: Gap) -> bool:
    return gap.unit in ("records", "tasks")


def select_oldest_per_role(tasks: list[OpenTask]) -> tuple[OpenTask, ...]:
    youngest_first = sorted(tasks, key=lambda task: (task.age_ns, -task.ref.start_ns))
    return tuple({(task.role, task.is_uncertain): task for task in youngest_first}.values())


def build_comparison_groups(snapshot: Snapshot) -> list[ComparisonGroup]:
    """Return a group for each team except the world."""
    statuses = [channel.status for channel in snapshot.channels]
    return [
        ComparisonGroup(
            name=team.name,
            channel_keys=tuple(
                ChannelKey("", status.channel)
                for status in statuses
                if team.has_member(status.device, status.channel)
            ),
            size=team.size if team.origin == "job" else None,
        )
        for team in snapshot.teams
        if team.origin != "world"
    ]


class ChannelSummarizer:
    def __init__(
        self, state_by_channel: dict[int, SummarizerState] | None = None, host: str = "", run: str = ""
    ) -> None:
        self.state_by_channel = state_by_channel or {}
        self._host = host
        self._run = run
        self._skew_corrector = ClockSkewCorrector()
        self._counters_by_channel = {
            channel: TaskCounters(state.compute_count_since_communication)
            for channel, state in self.state_by_channel.items()
        }

    def add_batch(self, batch: TaskBatch) -> TaskBatch:
        """Return `batch` as it was counted: with its times checked against the host's clock."""
        batch = self._skew_corrector.align_batch(batch)
        self._register_channel(batch.channel, batch.device, batch.source, batch.job)
        self._counters_by_channel[batch.channel].add_batch(batch)
        return batch

    def add_gap(self, gap: Gap) -> None:
        if is_record_or_task_loss(gap) and gap.channel in self.state_by_channel:
            self.state_by_channel[gap.channel].has_gap = True

    def close_channel(self, channel: int) -> list[ActivitySummary]:
        """Remove `channel`, and return its final summary if it has had an earlier one."""
        state = self.state_by_channel.get(channel)
        has_earlier_summary = state is not None and state.last_summary_ns is not None
        summaries = self.pop_final_summary(channel)
        return summaries if has_earlier_summary else []

    def pop_final_summary(self, channel: int) -> list[ActivitySummary]:
        """Remove `channel`, and return its final summary; an empty list if the channel is unknown."""
        state = self.state_by_channel.pop(channel, None)
        if state is None:
            return []
        self._skew_corrector.remove_channel(channel)
        summary = ActivitySummary(
            channel_key=ChannelKey(self._host, channel, self._run),
            device=state.device,
            source=state.source,
            job=state.job,
            span_ns=0,
            completed=self._counters_by_channel.pop(channel).pop_totals(),
            is_last=True,
        )
        return [summary]

    def summarize_snapshot(self, snapshot: Snapshot, now_ns: int) -> list[ActivitySummary]:
        """Return a summary of each open or newly closed channel. `now_ns` must be from a monotonic clock."""
        summaries = [self.summarize_channel(channel, now_ns) for channel in snapshot.channels]
        open_channels = {channel.status.channel for channel in snapshot.channels}
        for closed_channel in self.state_by_channel.keys() - open_channels:
            summaries += self.close_channel(closed_channel)
        return summaries

    def _register_channel(self, channel: int, device: int, source: str, job: Job) -> SummarizerState:
        if channel not in self.state_by_channel:
            self.state_by_channel[channel] = SummarizerState(device=device, source=source, job=job)
            self._counters_by_channel[channel] = TaskCounters()
        return self.state_by_channel[channel]

    def summarize_channel(self, channel: ChannelSnapshot, now_ns: int) -> ActivitySummary:
        status = channel.status
        state = self._register_channel(status.channel, status.device, status.source, status.job)
        counters = self._counters_by_channel[status.channel]
        completed = counters.pop_totals()
        ledgers = {ledger.stage: ledger for ledger in status.ledgers}
        lost_count = sum(ledger.lost for ledger in status.ledgers)
        has_loss = state.has_gap or lost_count > state.lost_count  # A snapshot can arrive before the gap.
        is_reading = status.condition in (None, "reading")

        incomplete_reason = ""
        if not is_reading:
            incomplete_reason = f"its source is {status.condition}"
        elif not channel.is_up or channel.running is None:
            incomplete_reason = "its producer or worker is not answering"
        elif ledgers["ring"].pending and ledgers["assembler"].in_ == state.assembled_record_count:
            incomplete_reason = "its records are waiting to be read"
        elif has_loss:
            incomplete_reason = "records were lost"

        state.has_gap = not is_reading  # The gap for the time without reading arrives later.
        open_tasks: tuple[OpenTask, ...] = ()
        if channel.running is not None:
            uncertain_count = channel.doubted if is_reading else len(channel.running)
            offset_ns = self._skew_corrector.get_offset_ns(status.channel)
            open_tasks = _update_open_tasks(
                state,
                channel.running,
                counters,
                uncertain_count=uncertain_count,
                has_completed_tasks=completed.task_count > 0,
                now_ns=now_ns,
                offset_ns=offset_ns,
            )
        span_ns = 0 if state.last_summary_ns is None else now_ns - state.last_summary_ns
        state.last_summary_ns = now_ns
        state.lost_count = lost_count
        state.assembled_record_count = ledgers["assembler"].in_
        state.compute_count_since_communication = completed.compute_count_since_communication
        return ActivitySummary(
            channel_key=ChannelKey(self._host, status.channel, self._run),
            device=status.device,
            source=status.source,
            job=status.job,
            span_ns=span_ns,
            completed=completed,
            open_tasks=open_tasks,
            incomplete_reason=incomplete_reason,
            is_pause_expected=status.expected_pause_seconds > 0,
        )


def _update_open_tasks(
    state: SummarizerState,
    batch: TaskBatch,
    counters: TaskCounters,
    *,
    uncertain_count: int,
    has_completed_tasks: bool,
    now_ns: int,
    offset_ns: int,
) -> tuple[OpenTask, ...]:
    """Record the open tasks in `batch`, and return the oldest of each role that could be blocking the job.

    The first `uncertain_count` rows may have lost their end records. For a task that the previous snapshot
    did not show, only the key is stored.
    """
    rows = batch.to_numpy()
    previous_states = state.open_task_states
    state.open_task_states = {}
    blocking_tasks = []
    for index, (stream, task, start_ns, subtask) in enumerate(
        rows[["stream", "task", "start_ns", "subtask"]].tolist()
    ):
        if subtask != NO_SUBTASK:
            continue
        key = stream, task, start_ns
        task_state = previous_states.get(key) or _OpenTaskState(now_ns)
        state.open_task_states[key] = task_state
        if key not in previous_states:
            continue
        task_ref = make_task_ref(batch, index)
        row = rows[index]
        task_state.has_later_completion |= counters.has_later_completion(task_ref, offset_ns)
        if not task_state.has_completed_before:
            name = batch.get_name(int(row["name"]))
            task_state.has_completed_before = counters.get_completion_count(name, stream) > 0
        if has_completed_tasks:
            task_state.active_period_count += 1
        is_resident = (
            not task_state.has_completed_before
            and task_state.active_period_count >= RESIDENT_KERNEL_MIN_PERIODS
        )
        if not (task_state.has_later_completion or is_resident):
            blocking_tasks.append(
                OpenTask(
                    ref=task_ref,
                    role=get_task_role(batch, index),
                    age_ns=now_ns - task_state.first_seen_ns,
                    is_uncertain=index < uncertain_count,
                    group=batch.get_details(int(row["type"])).group,
                )
            )
    return select_oldest_per_role(blocking_tasks)
