"""Builds one task message: its rows, the names that they use, and its attribute columns."""

from typing import NamedTuple

import numpy as np

from tasktap.jit.compiler import (
    Array,
    inline,
    int64,
    kernel,
    make_array_type,
    make_tuple_type,
    uint64,
)
from tasktap.jit.intrinsics import prefetch, unlikely
from tasktap.schemas import limits
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_COUNT, NO_VALUE
from tasktap.schemas.records import RecordOp
from tasktap.schemas.wire import NO_SUBTASK, NO_TIME, ROW_DTYPE, Status
from tasktap.shm import attribute_table
from tasktap.shm.memory import BytesLike, allocate_sparse_array, view_as_bytes
from tasktap.workers.assembler.name_list import (
    NAME_LIST_CAPACITY,
    NAME_LIST_TYPE,
    NameList,
    add_text,
    create_name_list,
    finish_name,
    get_name_index,
    get_used_names,
)
from tasktap.workers.assembler.task_table import FLAG_HAS_ATTRIBUTES, TaskTable

MESSAGE_COUNTS_DTYPE = np.dtype(
    [
        ("row_count", "i8"),
        ("task_count", "i8"),
        ("row_limit", "i8"),  # Set to 0 to mark the message as full.
        ("message_generation", "i8"),  # Incremented by `clear_message`.
        ("attribute_mask", "i8"),  # One bit for each column attribute that has a value.
    ]
)
# An entry is valid only while its `message_generation` is the builder's.
SUBTASK_TYPE_CACHE_DTYPE = np.dtype([("key", "i8"), ("message_generation", "i8"), ("name_index", "i8")])
MIN_NAMES_FOR_PREFETCH = 1 << 13
# Marks a name id as present in the message. Storing the value in a row's 16-bit field truncates the flag.
NAME_IN_MESSAGE_FLAG = 1 << 16
_SUBTASK_ID_COUNT = 1 << 16
_TYPE_CACHE_SLOTS = 1 << 14
_SUBTASK_TYPE_CACHE_SLOTS = 1 << 12
# The worst-case size of a message's header, its names, and the subtasks of its last task.
_RESERVED_MESSAGE_BYTES = (
    2 * limits.MAX_GROUP_TEXT_BYTES
    + np.dtype(np.uint32).itemsize * limits.MAX_MESSAGE_NAMES
    + limits.MAX_MESSAGE_TEXT_BYTES
    + ROW_DTYPE.itemsize * limits.MAX_SUBTASKS_PER_TASK
)
_MAX_TASK_BYTES = ROW_DTYPE.itemsize + np.dtype(np.int64).itemsize * COLUMN_ATTRIBUTE_COUNT
# The row limit of a message that can have attribute columns.
_COLUMN_CAPACITY = (limits.MAX_MESSAGE_BYTES - _RESERVED_MESSAGE_BYTES) // _MAX_TASK_BYTES


class MessageContents(NamedTuple):
    parts: list[BytesLike]  # The body: rows, name offsets, name text and attribute columns.
    task_count: int
    row_count: int
    name_count: int
    attribute_mask: int


class MessageBuilder(NamedTuple):
    counts: Array
    rows: Array
    names: NameList
    index_by_name_id: Array  # NAME_IN_MESSAGE_FLAG | the name's index in this message, or 0 if absent.
    name_id_by_index: Array  # The inverse of `index_by_name_id`.
    row_by_subtask_id: Array  # The index of the row that was last added for each subtask id.
    type_cache: Array  # Name indexes of subtask types that have attributes, by the hash of their text.
    subtask_type_cache: Array  # The same indexes, by task type, subtask id and subtask type.
    # `_COLUMN_CAPACITY` values for each column attribute, indexed by task. A column is initialized when its
    # bit of `attribute_mask` is set.
    attribute_columns: Array


MESSAGE_BUILDER_TYPE = make_tuple_type(
    MessageBuilder,
    make_array_type(MESSAGE_COUNTS_DTYPE),
    make_array_type(ROW_DTYPE),
    NAME_LIST_TYPE,
    make_array_type("u4"),
    make_array_type("u4"),
    make_array_type("u4"),
    make_array_type("u4"),
    make_array_type(SUBTASK_TYPE_CACHE_DTYPE),
    make_array_type("i8"),
)


def create_message_builder() -> MessageBuilder:
    builder = MessageBuilder(
        counts=np.zeros(1, MESSAGE_COUNTS_DTYPE),
        rows=allocate_sparse_array(limits.MAX_MESSAGE_ROWS, ROW_DTYPE),
        names=create_name_list(limits.MAX_MESSAGE_NAMES, limits.MAX_MESSAGE_TEXT_BYTES),
        index_by_name_id=allocate_sparse_array(NAME_LIST_CAPACITY, np.uint32),
        name_id_by_index=allocate_sparse_array(limits.MAX_MESSAGE_NAMES, np.uint32),
        row_by_subtask_id=allocate_sparse_array(_SUBTASK_ID_COUNT, np.uint32),
        type_cache=allocate_sparse_array(_TYPE_CACHE_SLOTS, np.uint32),
        subtask_type_cache=allocate_sparse_array(_SUBTASK_TYPE_CACHE_SLOTS, SUBTASK_TYPE_CACHE_DTYPE),
        attribute_columns=allocate_sparse_array(COLUMN_ATTRIBUTE_COUNT * _COLUMN_CAPACITY, np.int64),
    )
    builder.index_by_name_id[0] = NAME_IN_MESSAGE_FLAG
    clear_message(builder)
    return builder


def get_message_contents(builder: MessageBuilder) -> MessageContents:
    """Return views of the message, which are valid until `builder` is modified."""
    row_count, task_count, *_, attribute_mask = builder.counts.item()
    offsets, text = get_used_names(builder.names)
    sections = [builder.rows[:row_count], offsets, text]
    for attribute_index in range(attribute_mask.bit_length()):
        if attribute_mask >> attribute_index & 1:
            sections.append(builder.attribute_columns[attribute_index * _COLUMN_CAPACITY :][:task_count])
    return MessageContents(
        parts=list(map(view_as_bytes, sections)),
        task_count=task_count,
        row_count=row_count,
        name_count=len(offsets) - 1,
        attribute_mask=attribute_mask,
    )


@kernel(MESSAGE_BUILDER_TYPE)
def clear_message(builder: MessageBuilder) -> None:
    name_counts = builder.names.counts[0]
    counts = builder.counts[0]
    for index in range(1, name_counts["name_count"]):
        builder.index_by_name_id[builder.name_id_by_index[index]] = 0
    name_counts["name_count"] = 1
    name_counts["text_bytes"] = 0
    counts["row_count"] = 0
    counts["task_count"] = 0
    counts["row_limit"] = limits.MESSAGE_FLUSH_ROWS
    counts["message_generation"] += 1
    counts["attribute_mask"] = 0


@inline
def reserve_attribute_columns(builder: MessageBuilder) -> None:
    """Lower the row limit. A task with attributes may be added only if the message is not full afterwards."""
    builder.counts[0]["row_limit"] = min(builder.counts[0]["row_limit"], _COLUMN_CAPACITY)


@inline
def finish_message(builder: MessageBuilder) -> None:
    """Mark the message as full, so that no further task is added."""
    builder.counts[0]["row_limit"] = 0


@inline
def is_full(builder: MessageBuilder) -> bool:
    return builder.counts[0]["row_count"] >= builder.counts[0]["row_limit"]  # type: ignore[no-any-return]


@inline
def finish_if_full(builder: MessageBuilder) -> None:
    """Mark the message as full if its names have reached a flush threshold."""
    name_counts = builder.names.counts[0]
    if (
        name_counts["name_count"] > limits.MESSAGE_FLUSH_NAMES
        or name_counts["text_bytes"] >= limits.MESSAGE_FLUSH_TEXT_BYTES
    ):
        finish_message(builder)


@inline
def _add_name(builder: MessageBuilder, names: NameList, name_id: int) -> None:
    source_index = get_name_index(names, name_id)
    text = names.text[names.offsets[source_index] : names.offsets[source_index + 1]]
    add_text(builder.names, attribute_table.parse_table(text)[0] if attribute_table.has_table(text) else text)
    message_index = finish_name(builder.names)
    builder.index_by_name_id[name_id] = NAME_IN_MESSAGE_FLAG | message_index
    builder.name_id_by_index[message_index] = name_id
    finish_if_full(builder)


@inline
def prefetch_names(builder: MessageBuilder, names: NameList, registrations: Array) -> None:
    """Prefetch the names of `registrations`.

    In a large name list, each lookup would otherwise cause three consecutive cache misses.
    """
    if names.counts[0]["name_count"] < MIN_NAMES_FOR_PREFETCH:
        return
    for record in registrations:
        if record["op"] == RecordOp.ATTRIBUTES.value:
            continue
        for name_id in (record["name"], record["kernel"]):
            prefetch(builder.index_by_name_id, int64(name_id))
            prefetch(names.text, int64(names.offsets[uint64(get_name_index(names, name_id))]))


@inline
def _compute_status(start_ns: int, end_ns: int) -> int:
    if unlikely(end_ns == NO_TIME):
        return Status.UNFINISHED.value
    return Status.NO_START.value if unlikely(start_ns == NO_TIME) else Status.OK.value


@inline
def _add_attributes(builder: MessageBuilder, table: TaskTable, index: int) -> None:
    """Write the next task's value in each attribute column, from the table entry at `index`."""
    counts = builder.counts[0]
    task_index = counts["task_count"]
    has_attributes = table.entries[index]["flags"] & FLAG_HAS_ATTRIBUTES != 0
    attribute_mask = counts["attribute_mask"]
    for attribute_index in range(COLUMN_ATTRIBUTE_COUNT):
        value = table.attributes[index]["values"][attribute_index] if has_attributes else NO_VALUE
        column_start = attribute_index * _COLUMN_CAPACITY
        if not attribute_mask >> attribute_index & 1:
            if not unlikely(value != NO_VALUE):
                continue
            counts["attribute_mask"] |= 1 << attribute_index
            for earlier_index in range(task_index):
                builder.attribute_columns[uint64(column_start + earlier_index)] = NO_VALUE
        builder.attribute_columns[uint64(column_start + task_index)] = value


@inline
def add_task(builder: MessageBuilder, names: NameList, table: TaskTable, index: int, end_ns: int) -> None:
    """Append the row and attributes of the table entry at `index`, and any names that the message lacks."""
    task = table.entries[index]
    index_by_name_id = builder.index_by_name_id
    counts = builder.counts[0]
    if unlikely(
        index_by_name_id[task["name"]] & index_by_name_id[task["kernel"]] & index_by_name_id[task["type"]]
        == 0
    ):
        for name_id in (task["name"], task["kernel"], task["type"]):
            if not index_by_name_id[name_id]:
                _add_name(builder, names, name_id)
    name_indexes = (
        index_by_name_id[task["name"]],
        index_by_name_id[task["kernel"]],
        index_by_name_id[task["type"]],
    )
    start_ns = task["start_ns"]
    row = builder.rows[uint64(counts["row_count"])]
    row["name"], row["kernel"], row["type"] = name_indexes
    row["start_ns"] = start_ns
    row["end_ns"] = end_ns
    row["status"] = _compute_status(start_ns, end_ns)
    row["stream"] = task["stream"]
    row["task"] = task["key"] >> 32
    row["subtask"] = NO_SUBTASK
    row["kind"] = task["kind"]
    if task["flags"] & FLAG_HAS_ATTRIBUTES | counts["attribute_mask"]:
        _add_attributes(builder, table, index)
    counts["row_count"] += 1
    counts["task_count"] += 1


@inline
def add_subtasks(
    builder: MessageBuilder, names: NameList, nodes: Array, node_index: int, record_count: int
) -> int:
    """Pair the `record_count` subtask records from `node_index` on into rows, after the row of their task.

    Returns the number of records that were dropped because of a size limit.
    """
    first_row = uint64(builder.counts[0]["row_count"])
    next_row = first_row
    task_row = builder.rows[first_row - uint64(1)]
    excess_count = 0
    for _ in range(record_count):
        node = nodes[node_index]
        node_index = node["next_index"]
        subtask_id = node["subtask"]
        time_ns = node["time_ns"]
        type_id = node["type"]
        node["type"] = 0
        is_begin = node["op"] == RecordOp.SUBTASK_BEGIN.value
        if not is_begin and first_row <= builder.row_by_subtask_id[subtask_id] < next_row:
            row = builder.rows[builder.row_by_subtask_id[subtask_id]]
            if not unlikely(
                row["subtask"] != subtask_id or row["end_ns"] != NO_TIME or time_ns < row["start_ns"]
            ):
                row["end_ns"] = time_ns
                row["status"] = Status.OK.value
                continue
        if unlikely(next_row - first_row == limits.MAX_SUBTASKS_PER_TASK):
            excess_count += 1
            continue
        if unlikely(builder.index_by_name_id[type_id] == 0):
            # A feed can give subtasks any number of long types, which could overflow the message's text.
            if builder.names.counts[0]["text_bytes"] > limits.MAX_MESSAGE_TEXT_BYTES - limits.MAX_NAME_BYTES:
                excess_count += 1
                continue
            _add_name(builder, names, type_id)
        row = builder.rows[next_row]
        builder.row_by_subtask_id[subtask_id] = next_row
        next_row += uint64(1)
        row["start_ns"] = time_ns if is_begin else NO_TIME
        row["end_ns"] = NO_TIME if is_begin else time_ns
        row["status"] = Status.UNFINISHED.value if is_begin else Status.NO_START.value
        row["stream"] = task_row["stream"]
        row["task"] = task_row["task"]
        row["subtask"] = subtask_id
        row["name"] = task_row["name"]
        row["kernel"] = task_row["kernel"]
        row["kind"] = task_row["kind"]
        row["type"] = builder.index_by_name_id[type_id]
    builder.counts[0]["row_count"] = next_row
    return excess_count
