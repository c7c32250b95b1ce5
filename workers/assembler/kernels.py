"""The vendor-neutral kernels that assemble ring records into completed tasks.

Their output is a pure function of the ring: the same records give the same tasks in the same order, however
they are divided between calls. Another worker can therefore replay from a checkpoint.

A task uses one table entry from its registration to its end, so each record costs one lookup.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tasktap.jit.compiler import (
    INT64_TYPE,
    Array,
    StructElement,
    inline,
    int64,
    kernel,
    make_array_type,
    make_tuple_type,
    subroutine,
    uint32,
    uint64,
)
from tasktap.jit.intrinsics import prefetch, unlikely
from tasktap.schemas import limits
from tasktap.schemas.records import RECORD_DTYPE, RecordOp
from tasktap.schemas.wire import NO_TIME, Kind
from tasktap.workers.assembler import subtask_pool
from tasktap.workers.assembler.message_builder import (
    MESSAGE_BUILDER_TYPE,
    MessageBuilder,
    add_subtasks,
    add_task,
    finish_message,
    is_full,
    prefetch_names,
    reserve_attribute_columns,
)
from tasktap.workers.assembler.name_list import NAME_LIST_TYPE, NameList, add_text, finish_name
from tasktap.workers.assembler.subtask_attributes import add_subtask_attributes
from tasktap.workers.assembler.task_attributes import copy_attributes, store_attributes
from tasktap.workers.assembler.task_table import (
    FLAG_ALLOCATED,
    FLAG_HAS_ATTRIBUTES,
    FLAG_IN_BUCKET,
    FLAG_ONE_SHOT,
    FLAG_OPEN,
    TASK_TABLE_TYPE,
    TaskTable,
    allocate_entry,
    append_to_list,
    compute_bucket,
    find_entry,
    free_entry,
    get_entry_bucket,
    has_free_entry,
    link_entry,
    prefetch_next_bucket,
    remove_list_head,
    unlink_entry,
)

# Added to the epoch of a persistent registration, which separates its key from those of one-shot
# registrations. Each PERSISTENT_REGISTRATIONS_LOST record adds it once more, which makes the earlier ones
# unreachable.
PERSISTENT_EPOCH_OFFSET = 1 << 32
MAX_SUBTASK_RECORDS_PER_TASK = 2 * limits.MAX_SUBTASKS_PER_TASK
# The number of device records after a loss within which a task that was open at the loss can still end.
GRACE_PERIOD_RECORDS = 1 << 16
_RECORD_PREFETCH_DISTANCE = 64
_BUCKET_PREFETCH_DISTANCE = 32
_KIND_INDEX_MASK = 7  # Bounds the shift of `kind_mask`.

ASSEMBLER_STATE_DTYPE = np.dtype(
    [
        (name, "i8")
        for name in (
            "position",  # The ring position of the next record.
            "completion_count",
            "open_task_count",
            "loss_position",  # The position after the last LOSS or REGISTRATIONS_LOST record.
            "registration_loss_position",  # The position after the last REGISTRATIONS_LOST record.
            # PERSISTENT_EPOCH_OFFSET times the number of PERSISTENT_REGISTRATIONS_LOST records so far.
            "persistent_epoch_offset",
            "grace_start_position",  # The position of the loss whose grace period is running, or 0.
            # Measured in device records, because a producer restart inserts other records and so shifts
            # positions.
            "grace_end_record_count",
            "abort_before_position",  # If not 0, the tasks that opened below this position are being aborted.
            "is_evicting",  # Set if those tasks are being aborted because a table is full.
            "registration_index",  # The entry of the latest registration, to which ATTRIBUTES records apply.
            "has_attributes",  # Set by the channel's first ATTRIBUTES record.
            # Device record counts for the ledger.
            "consumed_record_count",
            "published_record_count",
            "filtered_record_count",
            "lost_record_count",
            # Losses that have not been reported yet.
            "evicted_task_count",
            "evicted_registration_count",
            "excess_record_count",
            "has_unreported_losses",
            # Set by `ChannelAssembler` each time that it attaches to the channel.
            "kind_mask",  # One bit for each `Kind` to publish.
            "already_published_count",  # Completions that a previous assembler has published.
        )
    ]
)

# Outcomes that `assemble_records` handles itself. They are negative, unlike the `AssemblerStopReason` values.
OUTCOME_CONTINUE = -1
OUTCOME_MESSAGE_FULL = -2  # The record was processed, and filled the message.
OUTCOME_STALE_TASK = -3  # The record cannot be processed until an open task with the same key is aborted.


class AssemblerStopReason(IntEnum):
    """The reason why `assemble_records` returned."""

    DRAINED = 0
    MESSAGE_FULL = 1
    EVENT = 2
    RESET_NAMES = 3
    OPEN_TASK_LIMIT = 4
    TABLE_FULL = 5
    GRACE_PERIOD_EXPIRED = 6


class AssemblerTables(NamedTuple):
    task_table: TaskTable  # Registrations and open tasks. Open tasks use at most a quarter of it.
    subtask_nodes: Array


ASSEMBLER_TABLES_TYPE = make_tuple_type(
    AssemblerTables, TASK_TABLE_TYPE, make_array_type(subtask_pool.SUBTASK_NODE_DTYPE)
)


@inline
def _copy_registration(table: TaskTable, target_index: int, source_index: int) -> int:
    """Copy an entry's names and attributes. Return FLAG_HAS_ATTRIBUTES if there are any, or else 0."""
    target = table.entries[target_index]
    source = table.entries[source_index]
    target["names"] = source["names"]
    target["type"] = source["type"]
    target["stream"] = source["stream"]
    target["kind"] = source["kind"]
    return copy_attributes(table, target_index, source_index)


@inline
def _free_queued_registrations(table: TaskTable, index: int) -> int:
    entry = table.entries[index]
    freed_count = 0
    while entry["queue_tail"]:
        entry["queue_tail"] = remove_list_head(table, entry["queue_tail"])
        freed_count += 1
    return freed_count


@inline
def _complete_task(
    state: StructElement,
    tables: AssemblerTables,
    names: NameList,
    builder: MessageBuilder,
    bucket: int,
    index: int,
    end_ns: int,
) -> None:
    """Add the task at `index` and its subtasks to the message.

    Then reuse its entry for the next queued registration, or free it. `end_ns` is NO_TIME for an unfinished
    task.
    """
    table = tables.task_table
    task = tables.task_table.entries[index]
    counts = builder.counts[0]
    task_row = counts["row_count"]
    # Branch-free, because this runs for every task.
    record_count = int(task["start_ns"] != NO_TIME) + int(end_ns != NO_TIME)
    add_task(builder, names, table, index, end_ns)
    if task["subtask_tail"]:
        subtask_record_count = int64(task["subtask_record_count"])
        first_node = subtask_pool.release_subtask_records(tables.subtask_nodes, task)
        excess_count = add_subtasks(builder, names, tables.subtask_nodes, first_node, subtask_record_count)
        record_count += subtask_record_count - excess_count
        if unlikely(task["kind"] == Kind.COMMUNICATION.value):
            add_subtask_attributes(builder, names, int64(task["type"]), task_row)
        if unlikely(excess_count != 0 or subtask_record_count == MAX_SUBTASK_RECORDS_PER_TASK):
            state["lost_record_count"] += excess_count
            state["excess_record_count"] += excess_count
            state["has_unreported_losses"] = 1
            finish_message(builder)

    # The rows of a filtered or already published task are removed again, which keeps the common path short.
    if unlikely(state["kind_mask"] >> (task["kind"] & _KIND_INDEX_MASK) & 1 == 0):
        counts["row_count"] = task_row
        counts["task_count"] -= 1
        state["filtered_record_count"] += record_count
    else:
        if unlikely(state["completion_count"] < state["already_published_count"]):
            counts["row_count"] = task_row
            counts["task_count"] -= 1
        state["completion_count"] += 1
        if unlikely(end_ns == NO_TIME and state["is_evicting"] != 0):
            state["evicted_task_count"] += 1
            state["lost_record_count"] += record_count
        else:
            state["published_record_count"] += record_count

    state["open_task_count"] -= 1
    if unlikely(task["queue_tail"] != 0):
        attributes_flag = _copy_registration(table, index, table.entries[task["queue_tail"]]["next_in_queue"])
        task["queue_tail"] = remove_list_head(table, task["queue_tail"])
        task["subtask_tail"] = 0
        task["subtask_record_count"] = 0
        task["flags"] = FLAG_ALLOCATED | FLAG_IN_BUCKET | attributes_flag
    else:
        unlink_entry(table, bucket, index)
        free_entry(table, index)


@subroutine(
    make_array_type(ASSEMBLER_STATE_DTYPE),
    ASSEMBLER_TABLES_TYPE,
    NAME_LIST_TYPE,
    MESSAGE_BUILDER_TYPE,
    INT64_TYPE,
)
def _abort_task(
    states: Array, tables: AssemblerTables, names: NameList, builder: MessageBuilder, index: int
) -> None:
    entry_index = uint32(index)
    _complete_task(
        states[0],
        tables,
        names,
        builder,
        get_entry_bucket(tables.task_table, entry_index),
        entry_index,
        NO_TIME,
    )


@kernel(make_array_type(ASSEMBLER_STATE_DTYPE), TASK_TABLE_TYPE, INT64_TYPE)
def evict_registrations(states: Array, table: TaskTable, threshold_position: int) -> None:
    """Evict the registrations that were last used below `threshold_position`."""
    evicted_count = 0
    for index in range(1, table.entries[0]["max_allocated_index"] + 1):
        entry = table.entries[index]
        if (
            entry["flags"] & (FLAG_IN_BUCKET | FLAG_OPEN) == FLAG_IN_BUCKET
            and entry["last_used_position"] < threshold_position
        ):
            evicted_count += 1 + _free_queued_registrations(table, index)
            unlink_entry(table, get_entry_bucket(table, uint32(index)), uint32(index))
            free_entry(table, uint32(index))
    if not evicted_count:  # All registrations are queued behind open tasks.
        for index in range(1, table.entries[0]["max_allocated_index"] + 1):
            if table.entries[index]["flags"] & FLAG_OPEN:
                evicted_count += _free_queued_registrations(table, index)
    states[0]["evicted_registration_count"] += evicted_count


@inline
def _add_registration(
    state: StructElement, table: TaskTable, record: StructElement, key: int, position: int
) -> None:
    """Store a registration. If the key exists, a one-shot one is queued and a persistent one replaces it."""
    is_persistent = record["op"] == RecordOp.REGISTER_PERSISTENT.value
    epoch = record["epoch"] + (
        PERSISTENT_EPOCH_OFFSET + state["persistent_epoch_offset"] if unlikely(is_persistent) else 0
    )
    bucket = compute_bucket(table, key, epoch)
    prefetch(table.buckets, int64(bucket) + _BUCKET_PREFETCH_DISTANCE)
    existing_index = find_entry(table, bucket, key, epoch)
    index = existing_index
    if not unlikely(existing_index != 0):
        index = allocate_entry(table, key, epoch, FLAG_ALLOCATED | FLAG_IN_BUCKET)
        link_entry(table, bucket, index)
    elif not is_persistent:
        index = allocate_entry(table, key, epoch, FLAG_ALLOCATED)
        table.entries[existing_index]["queue_tail"] = append_to_list(
            table, table.entries[existing_index]["queue_tail"], index
        )
    else:
        table.entries[index]["flags"] &= ~FLAG_HAS_ATTRIBUTES
    state["registration_index"] = index
    entry = table.entries[index]
    entry["names"] = record["names"]
    entry["type"] = record["type"]
    entry["kind"] = record["kind"]
    entry["stream"] = record["display_stream"]
    entry["last_used_position"] = position


@inline
def _assign_fallback_names(
    state: StructElement, table: TaskTable, index: int, record: StructElement, position: int
) -> int:
    """Name a task that has no one-shot registration, from a persistent one or else from `record`.

    Returns FLAG_HAS_ATTRIBUTES if the task has attributes, or else 0.
    """
    task = table.entries[index]
    key = task["key"]
    epoch = task["epoch"] + PERSISTENT_EPOCH_OFFSET + state["persistent_epoch_offset"]
    persistent_index = find_entry(table, compute_bucket(table, key, epoch), key, epoch)
    if persistent_index != 0:
        table.entries[persistent_index]["last_used_position"] = position
        return _copy_registration(table, index, persistent_index)
    task["names"] = 0
    task["type"] = record["type"] if record["op"] <= RecordOp.END.value else 0
    task["stream"] = record["stream"]
    task["kind"] = record["kind"]
    return 0


@inline
def _is_registration_ambiguous(state: StructElement, registration: StructElement) -> bool:
    """Return whether a loss makes it unknown which execution `registration` belongs to.

    An execution with the same key may have been among the lost records.
    """
    if not unlikely(registration["last_used_position"] < state["loss_position"]):
        return False
    return (  # type: ignore[no-any-return]
        registration["queue_tail"] != 0
        or registration["last_used_position"] < state["registration_loss_position"]
    )


@inline
def _open_task(
    state: StructElement,
    table: TaskTable,
    record: StructElement,
    bucket: int,
    registration_index: int,
    position: int,
) -> int:
    """Open a task from its first record, and return its entry. `registration_index` is 0 if it has none."""
    index = registration_index
    task = table.entries[index]
    registration_flags = FLAG_ONE_SHOT | task["flags"] & FLAG_HAS_ATTRIBUTES
    if unlikely(registration_index == 0 or _is_registration_ambiguous(state, task)):
        if registration_index == 0:
            index = allocate_entry(table, record["key"], int64(record["epoch"]), 0)
            link_entry(table, bucket, index)
        _free_queued_registrations(table, int64(index))
        task = table.entries[index]
        registration_flags = _assign_fallback_names(state, table, index, record, position)
    task["start_ns"] = record["time_ns"]
    task["last_used_position"] = position
    task["flags"] = FLAG_ALLOCATED | FLAG_IN_BUCKET | FLAG_OPEN | registration_flags
    state["open_task_count"] += 1
    return index


@inline
def _process_device_record(
    state: StructElement,
    tables: AssemblerTables,
    names: NameList,
    builder: MessageBuilder,
    record: StructElement,
    position: int,
) -> int:
    """Apply one device record, and return an `OUTCOME_*` or `AssemblerStopReason` value."""
    op = record["op"]
    table = tables.task_table
    key = record["key"]
    epoch = int64(record["epoch"])
    bucket = compute_bucket(table, key, epoch)
    index = find_entry(table, bucket, key, epoch)
    task = table.entries[index]
    if op == RecordOp.BEGIN.value or unlikely(task["flags"] & FLAG_OPEN == 0):
        if unlikely(task["flags"] & FLAG_OPEN != 0):
            return OUTCOME_STALE_TASK
        if unlikely(state["open_task_count"] >= len(table.entries) >> 2):
            return AssemblerStopReason.OPEN_TASK_LIMIT.value
        if unlikely(index == 0 and not has_free_entry(table)):
            return AssemblerStopReason.TABLE_FULL.value
        index = _open_task(state, table, record, bucket, index, position)
        if op == RecordOp.BEGIN.value:
            prefetch_next_bucket(table, bucket)
            return OUTCOME_CONTINUE
        task = table.entries[index]
        task["start_ns"] = NO_TIME
    elif unlikely(task["last_used_position"] < state["loss_position"]) and (
        task["queue_tail"] or not task["flags"] & FLAG_ONE_SHOT
    ):
        # The task's END may have been lost, so this record may belong to the next execution.
        return OUTCOME_STALE_TASK

    if op == RecordOp.END.value:
        if unlikely(record["time_ns"] <= task["start_ns"]):
            if record["time_ns"] == NO_TIME:  # The source reports that the task will never finish.
                state["filtered_record_count"] += 1
            elif record["time_ns"] < task["start_ns"]:
                return OUTCOME_STALE_TASK
        if unlikely(task["type"] == 0):
            task["type"] = record["type"]
        _complete_task(state, tables, names, builder, bucket, index, record["time_ns"])
        return OUTCOME_MESSAGE_FULL if unlikely(is_full(builder)) else OUTCOME_CONTINUE
    if unlikely(task["subtask_record_count"] == MAX_SUBTASK_RECORDS_PER_TASK):
        state["excess_record_count"] += 1
        state["lost_record_count"] += 1
    elif unlikely(not subtask_pool.append_subtask_record(tables.subtask_nodes, task, record)):
        return AssemblerStopReason.OPEN_TASK_LIMIT.value
    return OUTCOME_CONTINUE


@subroutine(
    make_array_type(RECORD_DTYPE),
    INT64_TYPE,
    make_array_type(ASSEMBLER_STATE_DTYPE),
    ASSEMBLER_TABLES_TYPE,
    NAME_LIST_TYPE,
    MESSAGE_BUILDER_TYPE,
)
def _process_device_records(
    records: Array,
    start_position: int,
    states: Array,
    tables: AssemblerTables,
    names: NameList,
    builder: MessageBuilder,
) -> int:
    """Hot loop: process device records until another type of record, or an outcome that needs handling."""
    processed_count = 0
    outcome = OUTCOME_CONTINUE
    while not unlikely(
        processed_count == len(records) or records[uint64(processed_count)]["op"] > RecordOp.SUBTASK_END.value
    ):
        prefetch(records, processed_count + _RECORD_PREFETCH_DISTANCE)
        outcome = _process_device_record(
            states[0],
            tables,
            names,
            builder,
            records[uint64(processed_count)],
            start_position + processed_count,
        )
        if outcome != OUTCOME_CONTINUE:
            # Branch-free. With any other outcome, the record was not processed and is retried.
            processed_count += outcome == OUTCOME_MESSAGE_FULL
            break
        processed_count += 1
    states[0]["position"] += processed_count
    states[0]["consumed_record_count"] += processed_count
    return outcome


@subroutine(
    make_array_type(RECORD_DTYPE), INT64_TYPE, make_array_type(ASSEMBLER_STATE_DTYPE), TASK_TABLE_TYPE
)
def _process_registrations(records: Array, start_position: int, states: Array, table: TaskTable) -> int:
    """Hot loop: process registrations and their attributes, until another record or a full table."""
    state = states[0]
    processed_count = 0
    while processed_count < len(records):
        record = records[uint64(processed_count)]
        prefetch(records, processed_count + _RECORD_PREFETCH_DISTANCE)
        # The two registration ops differ only in their lowest bit.
        if record["op"] >> 1 == RecordOp.REGISTER.value >> 1 and has_free_entry(table):
            _add_registration(state, table, record, record["key"], start_position + processed_count)
        elif record["op"] == RecordOp.ATTRIBUTES.value:
            store_attributes(table, uint32(state["registration_index"]), record)
            state["has_attributes"] = 1
        else:
            break
        processed_count += 1
    state["position"] += processed_count
    return OUTCOME_CONTINUE if processed_count else AssemblerStopReason.TABLE_FULL.value


@inline
def _process_control_record(state: StructElement, names: NameList, record: StructElement) -> int:
    state["position"] += 1
    if record["op"] == RecordOp.REGISTRATIONS_LOST.value:
        state["registration_loss_position"] = state["position"]
    if record["op"] == RecordOp.LOSS.value or record["op"] == RecordOp.REGISTRATIONS_LOST.value:
        state["loss_position"] = state["position"]
        if not state["grace_start_position"]:
            state["grace_start_position"] = state["position"]
            state["grace_end_record_count"] = state["consumed_record_count"] + GRACE_PERIOD_RECORDS
        return OUTCOME_CONTINUE
    if record["op"] == RecordOp.PERSISTENT_REGISTRATIONS_LOST.value:
        state["persistent_epoch_offset"] += PERSISTENT_EPOCH_OFFSET
        return OUTCOME_CONTINUE
    if record["op"] == RecordOp.ABORT_OPEN_TASKS.value:
        state["abort_before_position"] = state["position"]
        return AssemblerStopReason.GRACE_PERIOD_EXPIRED.value
    if record["op"] == RecordOp.RESET_NAMES.value:
        return AssemblerStopReason.RESET_NAMES.value
    add_text(names, record["text"][: record["text_bytes"]])
    if record["op"] == RecordOp.NAME.value:
        finish_name(names)
    return AssemblerStopReason.EVENT.value if record["op"] == RecordOp.EVENT.value else OUTCOME_CONTINUE


@inline
def _end_grace_period(state: StructElement) -> int:
    """Request the abort of tasks that were open at the loss. Start a new period if there was a later loss."""
    state["abort_before_position"] = state["grace_start_position"]
    state["grace_start_position"] = (
        state["loss_position"] if state["loss_position"] > state["grace_start_position"] else 0
    )
    state["grace_end_record_count"] = state["consumed_record_count"] + GRACE_PERIOD_RECORDS
    return AssemblerStopReason.GRACE_PERIOD_EXPIRED.value


@kernel(
    make_array_type(RECORD_DTYPE),
    INT64_TYPE,
    make_array_type(ASSEMBLER_STATE_DTYPE),
    ASSEMBLER_TABLES_TYPE,
    NAME_LIST_TYPE,
    MESSAGE_BUILDER_TYPE,
)
def assemble_records(
    records: Array,
    written_position: int,
    states: Array,
    tables: AssemblerTables,
    names: NameList,
    builder: MessageBuilder,
) -> int:
    """Process the records below `written_position` into `builder`. Returns an `AssemblerStopReason`."""
    state = states[0]
    outcome = OUTCOME_CONTINUE
    while outcome < 0:
        if state["has_attributes"]:
            reserve_attribute_columns(builder)
        ring_index = state["position"] & (len(records) - 1)
        pending_count = written_position - state["position"]
        if state["grace_start_position"]:
            pending_count = min(
                pending_count, state["grace_end_record_count"] - state["consumed_record_count"]
            )
        record = records[ring_index]
        pending_records = records[ring_index : ring_index + pending_count]
        if outcome == OUTCOME_STALE_TASK:
            key = record["key"]
            epoch = int64(record["epoch"])
            stale_index = find_entry(
                tables.task_table, compute_bucket(tables.task_table, key, epoch), key, epoch
            )
            _abort_task(states, tables, names, builder, stale_index)
            outcome = OUTCOME_CONTINUE
        elif is_full(builder):
            outcome = AssemblerStopReason.MESSAGE_FULL.value
        elif state["position"] >= written_position:
            outcome = AssemblerStopReason.DRAINED.value
        elif pending_count == 0:
            outcome = _end_grace_period(state)
        elif record["op"] > RecordOp.REGISTER_PERSISTENT.value and record["op"] != RecordOp.ATTRIBUTES.value:
            outcome = _process_control_record(state, names, record)
        elif record["op"] > RecordOp.SUBTASK_END.value:
            start_position = state["position"]
            outcome = _process_registrations(pending_records, start_position, states, tables.task_table)
            prefetch_names(builder, names, pending_records[: state["position"] - start_position])
        else:
            outcome = _process_device_records(
                pending_records, state["position"], states, tables, names, builder
            )
    return outcome


@kernel(
    make_array_type("i8"),
    make_array_type(ASSEMBLER_STATE_DTYPE),
    ASSEMBLER_TABLES_TYPE,
    NAME_LIST_TYPE,
    MESSAGE_BUILDER_TYPE,
)
def abort_tasks(
    indexes: Array, states: Array, tables: AssemblerTables, names: NameList, builder: MessageBuilder
) -> bool:
    """Add the tasks at `indexes` to the message as unfinished. Returns False if it became full first."""
    if states[0]["has_attributes"]:
        reserve_attribute_columns(builder)
    for index in indexes:
        if is_full(builder):
            return False
        _abort_task(states, tables, names, builder, index)
    return True


@kernel(make_array_type("i8"), TASK_TABLE_TYPE, NAME_LIST_TYPE, MESSAGE_BUILDER_TYPE)
def add_open_tasks(indexes: Array, table: TaskTable, names: NameList, builder: MessageBuilder) -> None:
    """Add the tasks at `indexes` to the message for a snapshot, and leave them open."""
    for index in indexes:
        if not is_full(builder):
            add_task(builder, names, table, uint32(index), NO_TIME)


@kernel(TASK_TABLE_TYPE)
def count_pending_records(table: TaskTable) -> int:
    """Count the device records of open tasks.

    This does not use the running totals, so that the ledger checks them.
    """
    pending_count = 0
    for task in table.entries[1 : table.entries[0]["max_allocated_index"] + 1]:
        if task["flags"] & FLAG_OPEN:
            pending_count += int(task["start_ns"] != NO_TIME) + task["subtask_record_count"]
    return pending_count
