"""One channel's assembler: it reads the ring, appends to history, publishes, checkpoints and releases
records.

History is the authority on what has been published. An assembler that takes over a channel replays from the
last checkpoint, and skips the tasks and events that history has already counted, so none is sent twice.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np

from tasktap.schemas import limits, wire
from tasktap.schemas.events import ChannelOpened, EventMessage, Gap, Ledger, decode_event
from tasktap.schemas.process_messages import GroupJoined
from tasktap.schemas.shared_memory import (
    CONSUMED_CURSOR,
    NO_BACKPRESSURE,
    SNAPSHOT_REPLY_CURSOR,
    SNAPSHOT_REQUEST_CURSOR,
    UNACKNOWLEDGED_MESSAGE_CURSOR,
)
from tasktap.shm.channel import ChannelMemory
from tasktap.shm.double_buffer import DoubleBuffer
from tasktap.shm.memory import view_as_bytes
from tasktap.shm.ring import RingReader
from tasktap.workers.assembler import kernels, message_builder, name_list, subtask_pool, task_table
from tasktap.workers.assembler.group_detector import GroupDetector
from tasktap.workers.assembler.kernels import AssemblerStopReason

# Below MAX_QUEUED_MESSAGES, so that a waited-for subscriber never has to fetch from history.
MAX_UNACKNOWLEDGED_MESSAGES = 12
CHECKPOINT_INTERVAL_RECORDS = 1 << 17
# The number of task table entries, and the number of subtask nodes.
DEFAULT_CAPACITIES = (limits.MAX_TASK_TABLE_ENTRIES, limits.MAX_BUFFERED_SUBTASK_RECORDS)

_LEDGER_FIELDS = [
    "consumed_record_count",
    "published_record_count",
    "filtered_record_count",
    "lost_record_count",
]
# The name list's offsets and text are the first two parts of a checkpoint.
_NAME_LIST_PART_INDEXES = (0, 1)

type _LossUnit = Literal["tasks", "registrations", "records", "names"]
# The state field, reason and unit of each type of loss that the kernels count.
_TABLE_LOSS_COUNTERS: tuple[tuple[str, str, _LossUnit], ...] = (
    ("evicted_task_count", "table full", "tasks"),
    ("evicted_registration_count", "table full", "registrations"),
    ("excess_record_count", "too many subtasks in one task", "records"),
)


class ChannelAssembler:
    """Assembles one channel's records, and publishes at most one message per step."""

    def __init__(
        self,
        channel: ChannelMemory,
        publish: Callable[[wire.WireMessage], None],
        kinds: Iterable[str] = wire.KIND_NAMES,
        capacities: tuple[int, int] = DEFAULT_CAPACITIES,
        on_group: Callable[[GroupJoined], None] = lambda _: None,
        shared_builder: message_builder.MessageBuilder | None = None,
        on_event: Callable[[EventMessage], None] = lambda _: None,
    ) -> None:
        """Attach to `channel`, and resume from its last checkpoint.

        A message builder is empty between steps, so all channels of a worker can use one `shared_builder`.
        """
        self.channel = channel
        self.is_closed = channel.history.is_closed
        self._publish = publish
        self._on_event = on_event
        self._group_detector = GroupDetector(channel.history, on_group)
        self._ring = RingReader(channel)
        self._is_sealed = False
        self._seal_error: str | None = None
        self._pending_events: deque[EventMessage] = deque()
        self._last_snapshot_key: object = None

        self._states = np.zeros(1, kernels.ASSEMBLER_STATE_DTYPE)
        self._state = self._states[0]
        self._ledger_counts = self._states[_LEDGER_FIELDS]
        # The events processed so far, including those that a replay skipped. It is an array so that it can be
        # checkpointed.
        self._event_count = np.zeros(1, np.int64)
        self._tables = kernels.AssemblerTables(
            task_table.create_task_table(capacities[0]), subtask_pool.create_node_pool(capacities[1])
        )
        self._names = name_list.create_name_list(
            name_list.NAME_LIST_CAPACITY, name_list.NAME_LIST_CAPACITY_BYTES
        )
        self._builder = shared_builder or message_builder.create_message_builder()
        self._restore_checkpoint()
        self._state["kind_mask"] = sum({1 << wire.KIND_NAMES.index(kind) for kind in kinds})
        self._state["already_published_count"] = channel.history.last_entry.total_task_count

    def seal_ring(self, error: str | None) -> None:
        """Close the channel with `error` once the ring is drained. No more records will be written."""
        self._is_sealed = True
        self._seal_error = error

    def run_step(self) -> bool:
        """Publish at most one message. Return False if there is nothing to do until the next wakeup."""
        snapshot_request = self.channel.cursors[SNAPSHOT_REQUEST_CURSOR]
        if snapshot_request != self.channel.cursors[SNAPSHOT_REPLY_CURSOR]:
            self._commit_running_tasks()
            self.channel.cursors[SNAPSHOT_REPLY_CURSOR] = snapshot_request
        if self.is_closed or not self._can_publish():
            return False
        if self._pending_events:
            self._publish_event(self._pending_events.popleft())
            return True
        if self._state["position"] - self._checkpoint_position >= self._checkpoint_interval_records:
            self.save_checkpoint()
        written_position = self._ring.get_written_position()
        if self._state["abort_before_position"] or self._state["position"] < written_position:
            self._tables = kernels.AssemblerTables(
                task_table.grow_buckets(self._tables.task_table), self._tables.subtask_nodes
            )
            if self._state["abort_before_position"]:
                self._abort_old_tasks()
            else:
                self._assemble_records(written_position)
            if self._state["has_unreported_losses"]:
                self._queue_table_loss_gaps()
            self._commit_ledger()
            return True
        if self._is_sealed:
            self._run_close_step()
        return self._is_sealed

    def release_resources(self) -> None:
        # The builder is shared, and a failed step may have left rows in it.
        message_builder.clear_message(self._builder)
        self.channel.close()

    def save_checkpoint(self) -> None:
        """Save the state and tables, and release the ring records that a replay no longer needs."""
        if self._pending_events or self.is_closed:
            # The state is past the records of any pending events, so a replay from it would omit them.
            return
        offsets, text = name_list.get_used_names(self._names)
        parts = [offsets, text, *self._get_counter_arrays()]
        entries = task_table.get_used_entries(self._tables.task_table)
        parts += [
            entries,
            self._tables.task_table.attributes[: len(entries) if self._state["has_attributes"] else 0],
            subtask_pool.get_used_nodes(self._tables.subtask_nodes),
        ]
        # Once both slots contain the current name list, only the names added since need to be copied.
        append_only = _NAME_LIST_PART_INDEXES if self._name_list_checkpoint_count >= 2 else ()
        self._checkpoints.commit([view_as_bytes(part) for part in parts], append_only=append_only)
        self._name_list_checkpoint_count += 1
        self._checkpoint_position = int(self._state["position"])
        self._ring.release_records(self._checkpoint_position)

    def _get_counter_arrays(self) -> list[np.ndarray]:
        return [self._states, self._event_count, self._names.counts]

    def _restore_checkpoint(self) -> None:
        arrays = [self._names.offsets, self._names.text, *self._get_counter_arrays()]
        arrays += [
            self._tables.task_table.entries,
            self._tables.task_table.attributes,
            self._tables.subtask_nodes,
        ]
        self._checkpoints = DoubleBuffer(
            self.channel.assembler_checkpoint_region, [array.nbytes for array in arrays]
        )
        self._name_list_checkpoint_count = 0
        self._checkpoint_interval_records = min(CHECKPOINT_INTERVAL_RECORDS, len(self.channel.records) // 4)
        if parts := self._checkpoints.read():
            for array, part in zip(arrays, parts, strict=True):
                view_as_bytes(array)[: len(part)] = part
        else:
            identity = self.channel.identity
            assert identity.device is not None
            self._pending_events.append(
                ChannelOpened(
                    channel=identity.channel, device=identity.device, source=identity.source, job=identity.job
                )
            )
        self._checkpoint_position = int(self._state["position"])
        # The previous assembler may have exited between saving the checkpoint and releasing its records.
        self._ring.release_records(self._checkpoint_position)

    def _can_publish(self) -> bool:
        """Return False if a waited-for subscriber must acknowledge more messages first."""
        unacknowledged_number = int(self.channel.cursors[UNACKNOWLEDGED_MESSAGE_CURSOR])
        history = self.channel.history
        if unacknowledged_number == NO_BACKPRESSURE:
            return True
        return (
            history.message_count - unacknowledged_number < MAX_UNACKNOWLEDGED_MESSAGES
            and history.can_append_without_evicting(unacknowledged_number)
        )

    def _assemble_records(self, written_position: int) -> None:
        written_position = min(written_position, int(self._state["position"]) + CHECKPOINT_INTERVAL_RECORDS)
        stop_reason = kernels.assemble_records(
            self.channel.records, written_position, self._states, self._tables, self._names, self._builder
        )
        self._publish_tasks()
        if stop_reason == AssemblerStopReason.EVENT:
            self._pending_events.append(decode_event(self._pop_event_text()))
        elif stop_reason == AssemblerStopReason.OPEN_TASK_LIMIT:
            self._state["abort_before_position"] = task_table.find_eviction_threshold(
                self._tables.task_table, task_table.FLAG_OPEN
            )
            self._state["is_evicting"] = 1
        elif stop_reason == AssemblerStopReason.TABLE_FULL:
            threshold_position = task_table.find_eviction_threshold(self._tables.task_table, 0)
            kernels.evict_registrations(self._states, self._tables.task_table, threshold_position)
            self._queue_table_loss_gaps()
        elif stop_reason == AssemblerStopReason.RESET_NAMES:
            self._name_list_checkpoint_count = 0
            name_id_columns = [
                *task_table.get_name_columns(self._tables.task_table),
                subtask_pool.get_used_nodes(self._tables.subtask_nodes)["type"],
            ]
            if lost_name_count := name_list.remove_unused_names(self._names, name_id_columns):
                self._queue_gap("dictionary full", lost_name_count, "names")

    def _abort_old_tasks(self) -> None:
        """Abort the tasks below `abort_before_position`, oldest first, until the message is full."""
        indexes, open_positions = task_table.sort_entries_by_age(
            self._tables.task_table, task_table.FLAG_OPEN
        )
        indexes = indexes[open_positions < self._state["abort_before_position"]]
        is_done = kernels.abort_tasks(indexes, self._states, self._tables, self._names, self._builder)
        self._publish_tasks()
        if is_done:
            self._state["abort_before_position"] = 0
            self._state["is_evicting"] = 0
            self._queue_table_loss_gaps()

    def _commit_running_tasks(self) -> None:
        """Write the oldest open task of each stream to the channel's `running_tasks` buffer."""
        table = self._tables.task_table
        history = self.channel.history
        snapshot_key = (self._states.tobytes(), history.message_count)
        if snapshot_key == self._last_snapshot_key:
            return
        self._last_snapshot_key = snapshot_key
        indexes, open_positions = task_table.sort_entries_by_age(table, task_table.FLAG_OPEN)
        _, oldest_per_stream = np.unique(table.entries["stream"][indexes], return_index=True)
        selected_indexes = np.sort(oldest_per_stream)[: limits.MAX_SNAPSHOT_TASKS]
        kernels.add_open_tasks(indexes[selected_indexes], table, self._names, self._builder)
        contents = message_builder.get_message_contents(self._builder)
        # The end record of a task that opened before the last loss may have been lost.
        selected_positions = open_positions[selected_indexes[: contents.task_count]]
        uncertain_count = int(selected_positions.searchsorted(self._state["loss_position"]))
        header = history.encode_header(
            number=history.message_count,
            previous_task_count=history.last_entry.total_task_count,
            body_type="tasks",
            task_count=contents.task_count,
            row_count=contents.row_count,
            name_count=contents.name_count,
            attribute_mask=contents.attribute_mask,
        )
        rows, name_offsets, name_text, *attribute_columns = contents.parts
        self.channel.running_tasks.commit(
            [wire.encode(uncertain_count), header, rows, name_offsets, name_text, b"".join(attribute_columns)]
        )
        self.channel.cursors[CONSUMED_CURSOR] = self._state["position"]
        message_builder.clear_message(self._builder)

    def _commit_ledger(self) -> None:
        consumed, published, filtered, lost = self._ledger_counts.item()
        ledger = Ledger(
            stage="assembler",
            in_=consumed,
            out=published,
            pending=kernels.count_pending_records(self._tables.task_table),
            filtered=filtered,
            lost=lost,
        )
        self.channel.assembler_ledger.commit([wire.encode(ledger)])

    def _publish_tasks(self) -> None:
        if self._builder.counts["task_count"][0]:
            self._group_detector.scan_message(self._builder)
            contents = message_builder.get_message_contents(self._builder)
            message = self.channel.history.append(
                contents.parts,
                task_count=contents.task_count,
                row_count=contents.row_count,
                name_count=contents.name_count,
                attribute_mask=contents.attribute_mask,
                groups=self._group_detector.groups,
            )
            self._publish(message)
        message_builder.clear_message(self._builder)

    def _publish_event(self, event: EventMessage) -> None:
        """Publish `event`, unless a previous assembler already did."""
        self._event_count += 1
        if self._event_count[0] > self.channel.history.last_entry.total_event_count:
            self._publish(self.channel.history.append_event(event, self._group_detector.groups))
            self._on_event(event)

    def _pop_event_text(self) -> bytes:
        """Remove and return the text after the last name, which TEXT and EVENT records accumulated."""
        offsets, text = name_list.get_used_names(self._names)
        self._names.counts["text_bytes"] = offsets[-1]
        # A checkpoint may contain the start of this text, so the name list is no longer append-only.
        self._name_list_checkpoint_count = 0
        return text[offsets[-1] :].tobytes()

    def _queue_table_loss_gaps(self) -> None:
        self._state["has_unreported_losses"] = 0
        for state_field, reason, unit in _TABLE_LOSS_COUNTERS:
            if count := int(self._state[state_field]):
                self._state[state_field] = 0
                self._queue_gap(reason, count, unit)

    def _queue_gap(self, reason: str, count: int, unit: _LossUnit) -> None:
        identity = self.channel.identity
        self._pending_events.append(
            Gap(
                channel=identity.channel,
                device=identity.device,
                stage="assembler",
                reason=reason,
                count=count,
                unit=unit,
            )
        )

    def _run_close_step(self) -> None:
        """Do the next closing step: abort open tasks, then report losses, then publish `ChannelClosed`."""
        if self._state["open_task_count"]:
            self._state["abort_before_position"] = self._state["position"] + 1
            return
        self._queue_table_loss_gaps()
        if not self._pending_events:
            self._publish_event(self.channel.make_closed_event(self._seal_error))
            self.is_closed = True
