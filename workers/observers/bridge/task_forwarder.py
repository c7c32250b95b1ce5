"""Accumulation of task batches and their gaps into payloads for the tasks stream."""

from collections.abc import Callable

import msgspec
import numpy as np

from tasktap import Gap, TaskBatch
from tasktap.client.fleet.batch_codec import delta_encode_rows, encode_batch_item
from tasktap.jit.compiler import Array
from tasktap.nats.codec import PayloadCodec
from tasktap.schemas import wire
from tasktap.schemas.fleet import EventBatch, EventBatchItem
from tasktap.schemas.limits import MIB
from tasktap.workers.observers.bridge.payload_queue import PayloadQueue

FLUSH_THRESHOLD_BYTES = MIB


class TaskForwarder:
    """Its state is committed more often than the bridge's position, so a restart must skip duplicates."""

    def __init__(self, queue: PayloadQueue, next_task_indexes: dict[int, int]) -> None:
        self.next_task_indexes = next_task_indexes  # By channel, the number of tasks already processed.
        self._queue = queue
        self._codec = PayloadCodec()
        self._pending_items: list[EventBatchItem] = []
        self._pending_rows: list[Array] = []
        self._pending_bytes = 0
        self._pending_gap_count = 0  # The number of tasks that the gaps in `_pending_items` count.

    @property
    def is_flush_due(self) -> bool:
        return self._pending_bytes >= FLUSH_THRESHOLD_BYTES

    def add_batch(self, batch: TaskBatch, teams: tuple[str, ...] | None) -> None:
        """Add the tasks of `batch` that are new. If `teams` is None, only mark them as processed."""
        duplicate_count = self.next_task_indexes.get(batch.channel, 0) - batch.first
        if duplicate_count >= len(batch):
            return
        self.next_task_indexes[batch.channel] = batch.first + len(batch)
        if teams is None:
            return
        if duplicate_count > 0:  # Messages are merged as they are read, so batch boundaries can change.
            task_row_indexes = np.flatnonzero(batch.to_numpy()["subtask"] == wire.NO_SUBTASK)
            batch = batch.slice_rows(int(task_row_indexes[duplicate_count]), len(batch.to_numpy()))
            batch.first += duplicate_count
        self._pending_items.append(encode_batch_item(batch, teams))
        self._pending_bytes += batch.nbytes
        self._pending_rows.append(batch.to_numpy().view(np.uint8).copy())  # The next read overwrites them.

    def add_gap(self, gap: Gap, next_task_index: int | None, teams: tuple[str, ...]) -> None:
        """Add `gap`, which ends at `next_task_index`, without any tasks that were sent before a restart."""
        if next_task_index is not None:
            lost_count = min(next_task_index - self.next_task_indexes.get(gap.channel, 0), gap.count)
            if lost_count <= 0:
                return
            gap = msgspec.structs.replace(gap, count=lost_count)
            self.next_task_indexes[gap.channel] = next_task_index
        self._pending_gap_count += gap.count
        self._pending_items.append(EventBatchItem(count=gap.count, teams=teams, body=wire.encode(gap)))

    def remove_closed_channels(self, is_closed: Callable[[int], bool]) -> None:
        for channel in list(filter(is_closed, self.next_task_indexes)):
            del self.next_task_indexes[channel]

    def flush(self) -> None:
        if not self._pending_items:
            return
        encoded_rows = delta_encode_rows(self._pending_rows) if self._pending_rows else b""
        payload = self._codec.encode_payload(EventBatch(items=self._pending_items, rows=encoded_rows))
        task_count = sum(item.count for item in self._pending_items)
        self._queue.add_payload(payload, task_count, gap_count=self._pending_gap_count)
        self._pending_items = []
        self._pending_rows = []
        self._pending_bytes = 0
        self._pending_gap_count = 0
