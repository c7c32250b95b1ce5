"""Lower bounds on the ages of a channel's open tasks.

A snapshot shows a task as open until its end record has been assembled, so the snapshot's time minus the
task's start includes the pipeline's latency and backlog. Only two things prove that a task ran for longer:

- Another task ended later, and was published before the snapshot was taken.
- On a live channel, the task is still open after the records of an earlier snapshot have been assembled.
"""

from collections import deque
from typing import NamedTuple

from tasktap import ChannelSnapshot, TaskBatch
from tasktap.workers.stats.clock_skew import MAX_BACKLOG_NS

SOURCE_LATENCY_NS = 5 * 10**8  # Sources are read in batches, so a task may look open this long after its end.
MAX_TRACKED_BATCHES = 1024

type _TaskKey = tuple[int, int, int]  # Stream, task and start.


class _OpenTaskAge(NamedTuple):
    first_seen_ns: int  # On the host's clock.
    first_age_ns: int
    age_ns: int


class OpenTaskAgeTracker:
    """Takes one channel's batches and snapshots, in the order in which they are received."""

    def __init__(self) -> None:
        # False while the assembler has not taken all the records that the previous snapshot counted.
        self.is_caught_up = False
        # For each batch: the channel's task count after it, and its latest end time.
        self._batch_ends: deque[tuple[int, int]] = deque(maxlen=MAX_TRACKED_BATCHES)
        self._last_completion_ns = 0
        self._open_task_ages: dict[_TaskKey, _OpenTaskAge] = {}
        self._written_record_count: int | None = None
        self._published_task_count: int | None = None

    def add_batch(self, batch: TaskBatch, last_end_ns: int) -> None:
        """`last_end_ns` is the latest end in `batch` on the host's clock, or 0 if it has no timed task."""
        if last_end_ns:
            self._batch_ends.append((batch.first + len(batch), last_end_ns))

    def measure_ages(self, channel: ChannelSnapshot, time_ns: int, offset_ns: int = 0) -> list[int]:
        """Return an age in nanoseconds for each row of `channel.running`; 0 if none can be proved.

        `time_ns` is the snapshot's, and `offset_ns` is how far the channel's clock is ahead of the host's.
        """
        self._update_backlog(channel)
        if channel.running is None:
            return []
        # Batches can overtake a snapshot, and a later one may hold the end of a task that it shows as open.
        published_task_count = channel.running.first
        while self._batch_ends and self._batch_ends[0][0] <= published_task_count:
            self._last_completion_ns = self._batch_ends.popleft()[1]
        has_no_new_tasks = published_task_count == self._published_task_count
        self._published_task_count = published_task_count
        status = channel.status
        is_confirming = status.is_live and channel.is_up and self.is_caught_up
        previous_ages = self._open_task_ages
        self._open_task_ages = {}
        ages_ns = []
        for key in channel.running.to_numpy()[["stream", "task", "start_ns"]].tolist():
            has_start = key[2] > 0
            start_ns = key[2] - offset_ns
            age_ns = max(self._last_completion_ns - start_ns, 0) if has_start else 0
            task_age = previous_ages.get(key) or _OpenTaskAge(
                first_seen_ns=time_ns, first_age_ns=age_ns, age_ns=age_ns
            )
            age_ns = max(age_ns, task_age.age_ns)
            confirmed_ns = time_ns - SOURCE_LATENCY_NS
            # While tasks complete, their end times are the better reference: the source itself may lag.
            if is_confirming and has_no_new_tasks and confirmed_ns >= task_age.first_seen_ns:
                age_ns = max(age_ns, task_age.first_age_ns + confirmed_ns - task_age.first_seen_ns)
                if start_ns >= status.started_ns - MAX_BACKLOG_NS:  # Otherwise it is on another clock.
                    age_ns = max(age_ns, confirmed_ns - start_ns)
            self._open_task_ages[key] = task_age._replace(age_ns=age_ns)
            ages_ns.append(age_ns)
        return ages_ns

    def _update_backlog(self, channel: ChannelSnapshot) -> None:
        ring_ledgers = [ledger for ledger in channel.status.ledgers if ledger.stage == "ring"]
        consumed_record_count = sum(ledger.out for ledger in ring_ledgers)
        self.is_caught_up = (
            self._written_record_count is not None and consumed_record_count >= self._written_record_count
        )
        self._written_record_count = consumed_record_count + sum(ledger.pending for ledger in ring_ledgers)
