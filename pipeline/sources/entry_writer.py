"""Converts arrays of feed entries to ring records. Feeds, traces and recordings all use this."""

import numpy as np

from tasktap.jit.compiler import INT64_TYPE, Array, StructElement, inline, int64, kernel, make_array_type
from tasktap.jit.intrinsics import prefetch_for_write, unlikely
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_COUNT
from tasktap.schemas.feed import FEED_ENTRY_DTYPE, EntryType
from tasktap.schemas.reader_checkpoints import ENTRY_WRITER_STATE_DTYPE
from tasktap.schemas.records import RecordOp
from tasktap.schemas.wire import NO_TIME
from tasktap.shm.record_writer import (
    RECORD_WRITER_TYPE,
    SOURCE_NAMES_TYPE,
    RecordWriter,
    SourceNames,
    append_attribute,
    append_record,
    is_full,
    send_names,
)

INVALID_TIMES_REASON = "a task had no times, or ended before it began"
# Entry types that only a reader sets. The second replaces a begin or an end: without the loss marker, the
# assembler could pair the remaining record with another execution of the same task.
ENTRY_TYPE_SKIP = EntryType.COMPLETE_TASK.value + 1
ENTRY_TYPE_SKIP_AND_MARK_LOSS = ENTRY_TYPE_SKIP + 1
# With its own epoch, a complete task cannot share a key with a task that is open or registered.
_COMPLETE_TASK_EPOCH = 1
# The assembler has one hot loop for registrations and one for other records, and each switch between them
# costs as much as several tasks. So the begins and ends of complete tasks are written in blocks.
_MAX_DEFERRED_TASKS = 64
_PREFETCH_DISTANCE_RECORDS = 64
NO_ATTRIBUTE_VALUES = np.zeros(0, np.int64)


@inline
def _append_entry_record(
    writer: RecordWriter, record_op: int, entry: StructElement, epoch: int, type_id: int
) -> StructElement:
    record = append_record(writer, record_op)
    record["stream"] = entry["stream"]
    record["task"] = entry["task"]
    record["epoch"] = epoch
    record["subtask"] = entry["subtask"]
    record["type"] = type_id
    record["kind"] = entry["kind"]
    return record


@inline
def has_invalid_times(entry: StructElement) -> bool:
    start_ns = entry["start_ns"]
    end_ns = entry["end_ns"]
    is_invalid: bool = unlikely(end_ns < start_ns or start_ns == NO_TIME or start_ns | end_ns == 0)
    return is_invalid


@kernel(
    RECORD_WRITER_TYPE,
    SOURCE_NAMES_TYPE,
    make_array_type(FEED_ENTRY_DTYPE),
    make_array_type(ENTRY_WRITER_STATE_DTYPE),
    INT64_TYPE,
    make_array_type("i8"),
)
def write_entries(
    writer: RecordWriter,
    names: SourceNames,
    entries: Array,
    state_array: Array,
    attribute_mask: int,
    attribute_values: Array,
) -> bool:
    """Write `entries` from `state_array[0]["entry_index"]` on. Return False if `writer` fills up first.

    The `name`, `kernel` and `type` of each entry are indexes into `names`. For each entry,
    `attribute_values` has one value for each set bit of `attribute_mask`, in ascending order.
    """
    state = state_array[0]
    ring_ids = names.ring_ids
    entry_index = state["entry_index"]
    # This many complete tasks before `entry_index` are registered, and still lack their begin and end.
    deferred_count = 0
    values_per_entry = 0
    for attribute_index in range(COLUMN_ATTRIBUTE_COUNT):
        values_per_entry += attribute_mask >> attribute_index & 1
    while True:
        must_return = entry_index == len(entries) or is_full(writer)
        if deferred_count and (
            must_return
            or deferred_count == _MAX_DEFERRED_TASKS
            or entries[entry_index]["entry_type"] != EntryType.COMPLETE_TASK.value
        ):
            for entry in entries[entry_index - deferred_count : entry_index]:
                if not has_invalid_times(entry):
                    record = _append_entry_record(
                        writer, RecordOp.BEGIN.value, entry, _COMPLETE_TASK_EPOCH, 0
                    )
                    record["time_ns"] = entry["start_ns"]
                    record = _append_entry_record(writer, RecordOp.END.value, entry, _COMPLETE_TASK_EPOCH, 0)
                    record["time_ns"] = entry["end_ns"]
                    state["written_record_count"] += 2
            deferred_count = 0
            continue
        if must_return:
            state["entry_index"] = entry_index
            return entry_index == len(entries)  # type: ignore[no-any-return]
        entry = entries[entry_index]
        entry_type = entry["entry_type"]
        is_complete = entry_type == EntryType.COMPLETE_TASK.value
        entry_index += 1
        deferred_count += is_complete  # This avoids a branch in the hot loop.
        if is_complete and has_invalid_times(entry):
            state["invalid_record_count"] += 2
            continue
        if unlikely(entry_type >= ENTRY_TYPE_SKIP):
            if entry_type == ENTRY_TYPE_SKIP_AND_MARK_LOSS:
                append_record(writer, RecordOp.LOSS.value)
            continue
        name_index = entry["name"]
        kernel_index = entry["kernel"]
        type_index = entry["type"]
        oldest_generation = min(ring_ids[name_index], ring_ids[kernel_index], ring_ids[type_index]) >> 32
        if unlikely(oldest_generation != writer.state[0]["generation"]):
            send_names(writer, names, int64(name_index), int64(kernel_index), int64(type_index))
        ring_index = writer.state[0]["write_position"] & (len(writer.records) - 1)
        prefetch_for_write(writer.records, ring_index + _PREFETCH_DISTANCE_RECORDS)
        epoch = _COMPLETE_TASK_EPOCH if is_complete else 0
        if entry_type >= EntryType.REGISTER.value:
            record_op = RecordOp.REGISTER.value if is_complete else entry_type
            record = _append_entry_record(writer, record_op, entry, epoch, ring_ids[type_index])
            record["name"] = ring_ids[name_index if name_index else kernel_index]
            record["kernel"] = ring_ids[kernel_index]
            record["display_stream"] = entry["stream"]
            if attribute_mask:
                value_index = (entry_index - 1) * values_per_entry
                for attribute_index in range(COLUMN_ATTRIBUTE_COUNT):
                    if attribute_mask >> attribute_index & 1:
                        append_attribute(writer, attribute_index, attribute_values[value_index])
                        value_index += 1
        else:
            record = _append_entry_record(writer, entry_type, entry, epoch, ring_ids[type_index])
            # END and SUBTASK_END are the odd entry types.
            record["time_ns"] = entry["end_ns"] if entry_type & 1 else entry["start_ns"]
            state["written_record_count"] += 1
