"""Merges consecutive history messages into one batch, so that cost is per task and not per message.

The worker may overwrite a message while it is read. The caller detects that only afterwards, so this module
checks every offset, and the worst outcome is a batch with wrong contents.
"""

from typing import NamedTuple

import numpy as np

from tasktap.jit.byte_strings import are_bytes_equal, hash_bytes
from tasktap.jit.compiler import INT64_TYPE, Array, inline, int64, kernel, make_array_type
from tasktap.jit.intrinsics import move_bytes
from tasktap.schemas import limits
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_COUNT, NO_VALUE
from tasktap.schemas.shared_memory import HISTORY_INDEX_CAPACITY, HistoryEntry
from tasktap.schemas.wire import ROW_DTYPE
from tasktap.shm.history import ChannelHistory
from tasktap.shm.memory import BytesLike, allocate_sparse_array

_HISTORY_ENTRY_DTYPE = np.dtype([(field, "i8") for field in HistoryEntry._fields])
# A structured dtype needs no alignment, unlike a plain `u4`.
_UNALIGNED_OFFSET_DTYPE = np.dtype([("offset", "<u4")])
_UNALIGNED_VALUE_DTYPE = np.dtype([("value", "<i8")])
_COUNTS_DTYPE = np.dtype(
    [(field, "i8") for field in ("message_count", "task_count", "row_count", "name_count", "attribute_mask")]
)
_VALUE_BYTES = _UNALIGNED_VALUE_DTYPE.itemsize
_COLUMN_CAPACITY = limits.MAX_MESSAGE_ROWS
_ROW_BYTES = ROW_DTYPE.itemsize
_OFFSET_BYTES = _UNALIGNED_OFFSET_DTYPE.itemsize
# The name table is only a cache: a name that a lookup misses is stored twice, which is harmless.
_NAME_SLOT_COUNT = 1 << 16
_MAX_PROBES = 4
_HASHED_BYTES_PER_END = 24
_MAX_NAME_INDEXES = 1 << 16  # A row's name index has 16 bits.


class MergedMessages(NamedTuple):
    message_count: int
    task_count: int
    row_count: int
    name_count: int
    attribute_mask: int
    body: BytesLike  # Valid until the next merge.


@inline
def _get_first_slot(name: Array) -> int:
    """Return the first slot of `name`, from its length and `_HASHED_BYTES_PER_END` bytes at each end."""
    hash_value = hash_bytes(name[:_HASHED_BYTES_PER_END], len(name))
    if len(name) > _HASHED_BYTES_PER_END:
        hash_value = hash_bytes(name[len(name) - _HASHED_BYTES_PER_END :], hash_value)
    return hash_value & (_NAME_SLOT_COUNT - 1)


@inline
def _intern_name(name: Array, offsets: Array, text: Array, slots: Array, name_count: int) -> int:
    """Return the index of `name`, which is `name_count` if it was appended.

    `slots` is not cleared between batches. A stale slot is harmless, because its text is compared.
    """
    first_slot = _get_first_slot(name)
    for probe in range(_MAX_PROBES):
        slot = (first_slot + probe) & (_NAME_SLOT_COUNT - 1)
        index = int64(slots[slot])
        if not 0 < index < name_count:
            break
        if are_bytes_equal(name, text[offsets[index] : offsets[index + 1]]):
            return index
    move_bytes(text, int64(offsets[name_count]), name)
    slots[slot] = name_count
    offsets[name_count + 1] = offsets[name_count] + len(name)
    return name_count


@inline
def _count_attribute_bytes(attribute_mask: int, task_count: int) -> int:
    byte_count = 0
    for attribute_index in range(COLUMN_ATTRIBUTE_COUNT):
        if attribute_mask >> attribute_index & 1:
            byte_count += _VALUE_BYTES * task_count
    return byte_count


@inline
def _append_attributes(
    columns: Array,
    merged_mask: int,
    merged_task_count: int,
    section: Array,
    message_mask: int,
    task_count: int,
) -> None:
    """Append a message's attribute `section` to `columns`, with NO_VALUE where either side lacks a column."""
    values = section.view(_UNALIGNED_VALUE_DTYPE)
    for attribute_index in range(COLUMN_ATTRIBUTE_COUNT):
        column = columns[attribute_index * _COLUMN_CAPACITY :]
        is_in_merged = merged_mask >> attribute_index & 1
        if message_mask >> attribute_index & 1:
            for task_index in range(0 if is_in_merged else merged_task_count):
                column[task_index] = NO_VALUE
            for task_index in range(task_count):
                column[merged_task_count + task_index] = values[task_index]["value"]
            values = values[task_count:]
        elif is_in_merged:
            for task_index in range(task_count):
                column[merged_task_count + task_index] = NO_VALUE


@kernel(
    make_array_type(_HISTORY_ENTRY_DTYPE),
    make_array_type("u1"),
    INT64_TYPE,
    INT64_TYPE,
    make_array_type(ROW_DTYPE),
    make_array_type("u4"),
    make_array_type("u1"),
    make_array_type("i8"),
    make_array_type("u2"),
    make_array_type(_COUNTS_DTYPE),
)
def _merge_messages(
    history_index: Array,
    message_buffer: Array,
    first_number: int,
    stop_number: int,
    rows: Array,
    offsets: Array,
    text: Array,
    attribute_columns: Array,
    scratch: Array,
    counts: Array,
) -> None:
    """Merge from `first_number` until `stop_number`, an event, or a message that does not fit."""
    slots = scratch[:_NAME_SLOT_COUNT]
    merged_name_indexes = scratch[_NAME_SLOT_COUNT:]
    message_number = first_number
    task_count = 0
    row_count = 0
    name_count = 1
    attribute_mask = 0
    while message_number < stop_number:
        entry = history_index[message_number % HISTORY_INDEX_CAPACITY]
        message_row_count = entry["row_count"]
        message_name_count = entry["name_count"]
        message_task_count = entry["total_task_count"] - entry["previous_task_count"]
        message_mask = entry["attribute_mask"]
        body_offset = entry["body_offset"]
        if not (
            0 < message_task_count <= message_row_count <= len(rows) - row_count
            and 0 < message_name_count <= len(offsets) - name_count
        ):
            break
        body = message_buffer[body_offset % len(message_buffer) :][: entry["end_offset"] - body_offset]
        offsets_start = message_row_count * _ROW_BYTES
        text_start = offsets_start + _OFFSET_BYTES * (message_name_count + 1)
        text_end = len(body) - _count_attribute_bytes(message_mask, message_task_count)
        if not 0 <= text_end - text_start <= len(text) - int64(offsets[name_count]):
            break
        message_offsets = body[offsets_start:text_start].view(_UNALIGNED_OFFSET_DTYPE)
        message_text = body[text_start:text_end]
        name_end = 0
        for name_index in range(1, message_name_count):
            name_start = name_end
            name_end = max(name_end, int64(message_offsets[name_index + 1]["offset"]))
            merged_index = _intern_name(message_text[name_start:name_end], offsets, text, slots, name_count)
            merged_name_indexes[name_index] = merged_index
            name_count += merged_index == name_count  # This avoids a branch in a per-name loop.
        message_rows = body[:offsets_start].view(ROW_DTYPE)
        target_rows = rows[row_count:]
        for row_index in range(len(message_rows)):
            row = message_rows[row_index]
            target_rows[row_index] = row
            merged_row = target_rows[row_index]
            merged_row["name"] = merged_name_indexes[row["name"]]
            merged_row["kernel"] = merged_name_indexes[row["kernel"]]
            merged_row["type"] = merged_name_indexes[row["type"]]
        if attribute_mask | message_mask:
            _append_attributes(
                attribute_columns,
                attribute_mask,
                task_count,
                body[text_end:],
                message_mask,
                message_task_count,
            )
            attribute_mask |= message_mask
        message_number += 1
        task_count += message_task_count
        row_count += message_row_count
    counts[0]["message_count"] = message_number - first_number
    counts[0]["task_count"] = task_count
    counts[0]["attribute_mask"] = attribute_mask
    counts[0]["row_count"] = row_count
    counts[0]["name_count"] = name_count


class MessageMerger:
    def __init__(self) -> None:
        self._offsets = allocate_sparse_array(limits.MAX_MESSAGE_NAMES + 1, np.uint32)
        self._text = allocate_sparse_array(limits.MAX_MESSAGE_TEXT_BYTES, np.uint8)
        self._attribute_columns = allocate_sparse_array(COLUMN_ATTRIBUTE_COUNT * _COLUMN_CAPACITY, np.int64)
        self._body = allocate_sparse_array(
            limits.MAX_MESSAGE_BYTES + self._attribute_columns.nbytes, np.uint8
        )
        self._rows = self._body[: limits.MAX_MESSAGE_ROWS * _ROW_BYTES].view(ROW_DTYPE)
        self._scratch = allocate_sparse_array(_NAME_SLOT_COUNT + _MAX_NAME_INDEXES, np.uint16)
        self._counts = np.zeros(1, _COUNTS_DTYPE)

    def merge_messages(self, history: ChannelHistory, first_number: int, stop_number: int) -> MergedMessages:
        history_index = np.frombuffer(history.index, _HISTORY_ENTRY_DTYPE)
        message_buffer = np.frombuffer(history.message_buffer, np.uint8)
        _merge_messages(
            history_index,
            message_buffer,
            first_number,
            stop_number,
            self._rows,
            self._offsets,
            self._text,
            self._attribute_columns,
            self._scratch,
            self._counts,
        )
        message_count, task_count, row_count, name_count, attribute_mask = self._counts.item()
        sections = [self._offsets[: name_count + 1].view(np.uint8), self._text[: self._offsets[name_count]]]
        for attribute_index in range(COLUMN_ATTRIBUTE_COUNT):
            if attribute_mask >> attribute_index & 1:
                column = self._attribute_columns[attribute_index * _COLUMN_CAPACITY :]
                sections.append(column[:task_count].view(np.uint8))
        body_bytes = row_count * _ROW_BYTES
        for section in sections:
            self._body[body_bytes : body_bytes + len(section)] = section
            body_bytes += len(section)
        return MergedMessages(
            message_count=message_count,
            task_count=task_count,
            row_count=row_count,
            name_count=name_count,
            attribute_mask=attribute_mask,
            body=self._body[:body_bytes].data,
        )
