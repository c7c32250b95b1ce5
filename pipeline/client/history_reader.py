"""A reader of a run's history that stops at the tasks published before it subscribed."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from tasktap.client.batch import TaskBatch
from tasktap.client.event_types import Event
from tasktap.client.session import SubscriberSession
from tasktap.client.snapshot import Snapshot
from tasktap.client.subscription import Subscription
from tasktap.schemas.control import HistoryTruncation
from tasktap.schemas.events import Gap
from tasktap.schemas.wire import NO_SUBTASK, RUN_CHANNEL

MIN_LONG_RUNNING_NS = 10**9
_RECEIVE_TIMEOUT_SECONDS = 0.1


class HistoryReader:
    """Reads each channel up to its task count in the first snapshot of `session`."""

    def __init__(self, session: SubscriberSession, deadline: float | None = None) -> None:
        """Reading stops early at `deadline`, a time on the monotonic clock."""
        self._session = session
        self._deadline = deadline
        self.truncations: dict[int, HistoryTruncation] = {}  # By channel, what was already overwritten.
        self.has_tasks = False
        # Tasks that have been open for `MIN_LONG_RUNNING_NS`. History has no record of that time.
        self.long_running_batches: list[TaskBatch] = []

    def read_events(self) -> Iterator[Event]:
        """Yield the batches and gaps of the channels that existed when the session subscribed."""
        with Subscription(lambda _: self._session) as subscription:
            sequencer = self._session.sequencer
            assert sequencer
            self.truncations = {truncation.channel: truncation for truncation in self._session.truncations}
            channels = [cursor.channel for cursor in sequencer.position.cursors]
            channels.remove(RUN_CHANNEL)
            selected_channels = set(channels)
            started_channels: set[int] = set()
            # None until the first snapshot. That omits closed channels, which are read to their end.
            task_limits: dict[int, int] | None = None

            def is_past_limit(channel: int, task_index: int) -> bool:
                limit = task_limits.get(channel) if task_limits else None
                return limit is not None and task_index >= limit

            while channels and not subscription.has_ended and not self._is_past_deadline():
                cursor = sequencer.get_cursor(channels[-1])
                if cursor is None or is_past_limit(cursor.channel, cursor.first):
                    channels.pop()
                    continue
                match event := subscription.receive(_RECEIVE_TIMEOUT_SECONDS):
                    case Snapshot() if task_limits is None:
                        self.long_running_batches = list(_find_long_running_tasks(event))
                        statuses = [channel.status for channel in event.channels]
                        task_limits = {status.channel: status.tasks for status in statuses}
                    case TaskBatch() if event.channel in selected_channels:
                        if not is_past_limit(event.channel, event.first):
                            started_channels.add(event.channel)
                            self.has_tasks = True
                            yield event
                    case Gap() if event.channel in selected_channels:
                        if event.stage == "subscriber" and event.channel not in started_channels:
                            # History that was overwritten before the first fetch only delays the start.
                            self._extend_truncation(event)
                        else:
                            yield event

    def _is_past_deadline(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def _extend_truncation(self, gap: Gap) -> None:
        if gap.unit == "tasks":
            empty_truncation = HistoryTruncation(channel=gap.channel, device=gap.device, tasks=0)
            truncation = self.truncations.get(gap.channel, empty_truncation)
            self.truncations[gap.channel] = replace(truncation, tasks=truncation.tasks + gap.count)


def _find_long_running_tasks(snapshot: Snapshot) -> Iterator[TaskBatch]:
    max_start_ns = snapshot.time_ns - MIN_LONG_RUNNING_NS
    for channel in snapshot.channels:
        if channel.running and channel.status.is_live:
            rows = channel.running.to_numpy()
            is_long_running = (rows["start_ns"] > 0) & (rows["start_ns"] < max_start_ns)
            if batch := channel.running.filter_rows(is_long_running & (rows["subtask"] == NO_SUBTASK)):
                yield batch
