"""Numba kernels that encode rows as Perfetto's protobuf packets.

Slices on one track must nest, so a stream gets as many tracks as its overlapping tasks need. Time never
decreases on a track, so its packets are in the correct order even if their timestamps are equal.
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
    uint64,
)
from tasktap.jit.intrinsics import unlikely
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_COUNT, NO_VALUE, Details
from tasktap.schemas.limits import MAX_NAME_BYTES, MAX_SUBTASKS_PER_TASK
from tasktap.schemas.wire import NO_SUBTASK, NO_TIME, ROW_DTYPE

# Field numbers from Perfetto's .proto files, by message.
# Trace
PACKET_FIELD = 1
# TracePacket
TIMESTAMP_FIELD = 8
SEQUENCE_ID_FIELD = 10
TRACK_EVENT_FIELD = 11
INTERNED_DATA_FIELD = 12
SEQUENCE_FLAGS_FIELD = 13
TRACK_DESCRIPTOR_FIELD = 60
# TrackEvent
CATEGORY_IID_FIELD = 3
ANNOTATION_FIELD = 4
EVENT_TYPE_FIELD = 9
NAME_IID_FIELD = 10
TRACK_UUID_FIELD = 11
# TrackDescriptor
UUID_FIELD = 1
TRACK_NAME_FIELD = 2
PARENT_UUID_FIELD = 5
CHILD_ORDERING_FIELD = 11
SIBLING_RANK_FIELD = 12
# DebugAnnotation
ANNOTATION_NAME_IID_FIELD = 1
INT_VALUE_FIELD = 4
TEXT_VALUE_FIELD = 6
TEXT_VALUE_IID_FIELD = 17
# InternedData
CATEGORIES_FIELD = 1
EVENT_NAMES_FIELD = 2
ANNOTATION_NAMES_FIELD = 3
TEXT_VALUES_FIELD = 29
# The entries of InternedData. An iid is an interning id.
INTERNED_IID_FIELD = 1
INTERNED_TEXT_FIELD = 2

# Enum values from the same files.
TYPE_SLICE_BEGIN = 1
TYPE_SLICE_END = 2
TYPE_INSTANT = 3
SEQ_INCREMENTAL_STATE_CLEARED = 1
SEQ_NEEDS_INCREMENTAL_STATE = 2
CHILD_ORDERING_EXPLICIT = 3

LENGTH_DELIMITED_WIRE_TYPE = 2
MAX_SIBLING_RANK = 2**31 - 1
_FIRST_TWO_BYTE_TAG_FIELD = 16
_MIN_TWO_BYTE_LENGTH = 128
_HASH_MULTIPLIER = 0x1E3779B97F4A7C15

ANNOTATION_KEYS = ("task", "subtask", "kernel", "type", "status", *Details._fields)
# The iid of a key is its index in `ANNOTATION_KEYS` plus 1.
_TASK_KEY_IID = 1
_SUBTASK_KEY_IID = 2
_KERNEL_KEY_IID = 3
_TYPE_KEY_IID = 4
_STATUS_KEY_IID = 5

# Beyond either limit the encoder evicts a track, and writes a new one when it is needed again.
MAX_TRACKED_STREAMS = 4096
MAX_TRACKS_PER_STREAM = 16
MAX_ENCODED_ROW_BYTES = 256  # For a row and a new track, without their strings and column attributes.
_MAX_COLUMN_ATTRIBUTE_BYTES = 32  # For the annotation of the largest dimensions. Only a task has these.
# A task is never split between chunks. Its strings are at most those of its batch, a few MiB, and each is
# written to at most two interning tables.
MAX_OVERRUN_BYTES = (
    (MAX_SUBTASKS_PER_TASK + 1) * (MAX_ENCODED_ROW_BYTES + 128)
    + 256 * MAX_NAME_BYTES
    + COLUMN_ATTRIBUTE_COUNT * _MAX_COLUMN_ATTRIBUTE_BYTES
)

ENCODER_STATE_DTYPE = np.dtype(
    [(name, "i8") for name in ("output_bytes", "last_track_uuid", "stream_count", "last_end_ns")]
)
STREAM_TRACKS_DTYPE = np.dtype(
    [("key", "i8"), ("uuid", "i8", MAX_TRACKS_PER_STREAM), ("busy_until_ns", "i8", MAX_TRACKS_PER_STREAM)]
)
STRING_ENTRY_DTYPE = np.dtype([("iid", "i8"), ("start", "i8"), ("end", "i8")])  # One string of a batch.
# One attribute that a batch has. Its values start at `first_value_index`. There is one for each row if
# `is_per_row`, and otherwise one for each name, which the `type` of a row indexes.
ATTRIBUTE_DTYPE = np.dtype(
    [(name, "i8") for name in ("key_iid", "value_type", "is_per_row", "first_value_index")]
)
# In `PerfettoBatchTables.strings`, these follow the batch's own strings, and the status names follow these.
DEFAULT_SLICE_NAMES = ("task", "subtask")


class ValueType(IntEnum):
    NUMBER = 0
    TEXT = 1  # The value is an index into `PerfettoBatchTables.strings`.
    DIMENSIONS = 2  # The value has the layout of `PACKED_DIMENSIONS_DTYPE`.


class PerfettoEncoderBuffers(NamedTuple):
    output: Array
    state: Array
    stream_tracks: Array
    interned_flags: Array  # By iid: one bit for each interning table that has the string.


class PerfettoBatchTables(NamedTuple):
    """The values that the rows of one batch refer to."""

    strings: Array
    text: Array
    first_constant_index: int
    attributes: Array
    attribute_values: Array  # An absent value is NO_VALUE.


ENCODER_BUFFERS_TYPE = make_tuple_type(
    PerfettoEncoderBuffers,
    make_array_type("u1"),
    make_array_type(ENCODER_STATE_DTYPE),
    make_array_type(STREAM_TRACKS_DTYPE),
    make_array_type("u1"),
)
BATCH_TABLES_TYPE = make_tuple_type(
    PerfettoBatchTables,
    make_array_type(STRING_ENTRY_DTYPE),
    make_array_type("u1"),
    INT64_TYPE,
    make_array_type(ATTRIBUTE_DTYPE),
    make_array_type("i8"),
)
_OUTPUT_TYPE = make_array_type("u1")
_READONLY_ROWS_TYPE = make_array_type(ROW_DTYPE).copy(readonly=True)
_STREAM_NAME_PREFIX = np.frombuffer(b"stream ", np.uint8)


@kernel(_OUTPUT_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE)
def _write_varint_field(output: Array, offset: int, field_number: int, value: int) -> int:
    """Write a varint field at `offset`, and return the offset after it."""
    if field_number >= _FIRST_TWO_BYTE_TAG_FIELD:
        output[uint64(offset)] = field_number << 3 | 0x80
        output[uint64(offset + 1)] = field_number >> 4
        offset += 2
    else:
        output[uint64(offset)] = field_number << 3
        offset += 1
    remaining_bits = uint64(value)  # A negative number is encoded as its 64-bit two's complement.
    while remaining_bits >= uint64(0x80):
        output[uint64(offset)] = remaining_bits | uint64(0x80)
        offset += 1
        remaining_bits >>= uint64(7)
    output[uint64(offset)] = remaining_bits
    return offset + 1


@inline
def _write_decimal(output: Array, offset: int, value: int) -> int:
    """Write the digits of `value`, which is from 0 to 2**32, and return the offset after them."""
    end_offset = offset + 1
    next_power = 10
    while next_power <= value:
        next_power *= 10
        end_offset += 1
    for digit_offset in range(end_offset - 1, offset - 1, -1):
        output[uint64(digit_offset)] = ord("0") + value % 10
        value //= 10
    return end_offset


@inline
def _begin_message(output: Array, offset: int, field_number: int, size_bytes: int) -> int:
    """Write the tag and length of a length-delimited field, and return the offset of its content.

    If the content will be shorter than 128 bytes, `size_bytes` can be 0, and `_end_message` sets it.
    """
    content_offset = _write_varint_field(output, offset, int64(field_number), int64(size_bytes))
    output[uint64(offset)] |= LENGTH_DELIMITED_WIRE_TYPE
    return content_offset


@inline
def _end_message(output: Array, content_offset: int, offset: int) -> None:
    """Set the one-byte length of the field whose content is from `content_offset` to `offset`."""
    output[uint64(content_offset - 1)] = offset - content_offset


@inline
def _get_varint_size(value: int) -> int:
    """Return the encoded size of `value`, which must be below 2**28, without a branch."""
    return 1 + int(value >= 1 << 7) + int(value >= 1 << 14) + int(value >= 1 << 21)


@kernel(ENCODER_BUFFERS_TYPE, BATCH_TABLES_TYPE, INT64_TYPE, INT64_TYPE)
def _write_interned_string(
    buffers: PerfettoEncoderBuffers, tables: PerfettoBatchTables, index: int, table_field: int
) -> None:
    entry = tables.strings[index]
    iid = entry["iid"]
    size_bytes = entry["end"] - entry["start"]
    # An entry has 2 one-byte tags. The packet adds 2 two-byte fields, and the tag of the interned data.
    entry_bytes = 2 + _get_varint_size(iid) + _get_varint_size(size_bytes) + size_bytes
    interned_data_bytes = (
        1 + int(table_field >= _FIRST_TWO_BYTE_TAG_FIELD) + _get_varint_size(entry_bytes) + entry_bytes
    )
    output = buffers.output
    offset = _begin_message(
        output,
        buffers.state[0]["output_bytes"],
        PACKET_FIELD,
        5 + _get_varint_size(interned_data_bytes) + interned_data_bytes,
    )
    offset = _write_varint_field(output, offset, SEQUENCE_ID_FIELD, 1)
    offset = _write_varint_field(output, offset, SEQUENCE_FLAGS_FIELD, SEQ_NEEDS_INCREMENTAL_STATE)
    offset = _begin_message(output, offset, INTERNED_DATA_FIELD, interned_data_bytes)
    offset = _begin_message(output, offset, table_field, entry_bytes)
    offset = _write_varint_field(output, offset, INTERNED_IID_FIELD, iid)
    offset = _begin_message(output, offset, INTERNED_TEXT_FIELD, size_bytes)
    for byte_index in range(size_bytes):
        output[offset + byte_index] = tables.text[entry["start"] + byte_index]
    buffers.state[0]["output_bytes"] = offset + size_bytes


@inline
def _intern_string(
    buffers: PerfettoEncoderBuffers, tables: PerfettoBatchTables, index: int, table_field: int
) -> int:
    """Return the iid of string `index`. Write it first if the table `table_field` does not have it.

    This is inlined because a call copies both tuples, which costs more than the check.
    """
    iid: int = tables.strings[uint64(index)]["iid"]
    table_bit = 1 if table_field == EVENT_NAMES_FIELD else 2
    if unlikely(not buffers.interned_flags[uint64(iid)] & table_bit):
        buffers.interned_flags[uint64(iid)] |= table_bit
        _write_interned_string(buffers, tables, index, table_field)
    return iid


@kernel(ENCODER_BUFFERS_TYPE, INT64_TYPE, INT64_TYPE)
def _write_stream_track(buffers: PerfettoEncoderBuffers, parent_uuid: int, stream: int) -> int:
    """Write a new track, and return its uuid. The viewer merges a stream's tracks, as they share a name."""
    output = buffers.output
    state = buffers.state[0]
    state["last_track_uuid"] += 1
    packet_offset = _begin_message(output, state["output_bytes"], PACKET_FIELD, 0)
    offset = _write_varint_field(output, packet_offset, SEQUENCE_ID_FIELD, 1)
    track_offset = _begin_message(output, offset, TRACK_DESCRIPTOR_FIELD, 0)
    offset = _write_varint_field(output, track_offset, UUID_FIELD, state["last_track_uuid"])
    offset = _write_varint_field(output, offset, PARENT_UUID_FIELD, parent_uuid)
    offset = _write_varint_field(output, offset, SIBLING_RANK_FIELD, min(stream, MAX_SIBLING_RANK))
    name_offset = _begin_message(output, offset, TRACK_NAME_FIELD, 0)
    offset = name_offset
    for character in _STREAM_NAME_PREFIX:
        output[offset] = character
        offset += 1
    offset = _write_decimal(output, offset, stream)
    for content_offset in (name_offset, track_offset, packet_offset):
        _end_message(output, content_offset, offset)
    state["output_bytes"] = offset
    return state["last_track_uuid"]  # type: ignore[no-any-return]


@kernel(ENCODER_BUFFERS_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE)
def _allocate_track(
    buffers: PerfettoEncoderBuffers,
    parent_uuid: int,
    stream: int,
    start_ns: int,
    end_ns: int,
    excluded_uuid: int,
) -> int:
    """Return the uuid of the first track of `stream` that is free from `start_ns`, except `excluded_uuid`."""
    stream_tracks = buffers.stream_tracks
    key = parent_uuid << 32 | stream
    if buffers.state[0]["stream_count"] == MAX_TRACKED_STREAMS:
        buffers.state[0]["stream_count"] = 0
        for stream_entry in stream_tracks:
            stream_entry["key"] = 0
    slot = (key * _HASH_MULTIPLIER >> 40) & (len(stream_tracks) - 1)
    while stream_tracks[slot]["key"] != key and stream_tracks[slot]["key"] != 0:
        slot = (slot + 1) & (len(stream_tracks) - 1)
    uuids = stream_tracks[slot]["uuid"]
    busy_until_ns = stream_tracks[slot]["busy_until_ns"]
    if stream_tracks[slot]["key"] == 0:
        stream_tracks[slot]["key"] = key
        buffers.state[0]["stream_count"] += 1
        for track_index in range(MAX_TRACKS_PER_STREAM):
            uuids[track_index] = 0
            busy_until_ns[track_index] = 0
    track_index = 0
    while track_index < MAX_TRACKS_PER_STREAM - 1 and (
        busy_until_ns[track_index] > start_ns or uuids[track_index] == excluded_uuid
    ):
        track_index += 1
    if (
        uuids[track_index] == 0
        or busy_until_ns[track_index] > start_ns
        or uuids[track_index] == excluded_uuid
    ):
        uuids[track_index] = _write_stream_track(buffers, parent_uuid, stream)
    busy_until_ns[track_index] = end_ns
    return uuids[track_index]  # type: ignore[no-any-return]


@kernel(_OUTPUT_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE)
def _write_annotation(output: Array, offset: int, key_iid: int, field_number: int, value: int) -> int:
    content_offset = _begin_message(output, offset, ANNOTATION_FIELD, 0)
    offset = _write_varint_field(output, content_offset, ANNOTATION_NAME_IID_FIELD, key_iid)
    offset = _write_varint_field(output, offset, field_number, value)
    _end_message(output, content_offset, offset)
    return offset


@inline
def _write_dimensions_annotation(output: Array, offset: int, key_iid: int, packed_value: int) -> int:
    """Write the text [x,y,z]. It is not interned, because it may differ in every task."""
    content_offset = _begin_message(output, offset, ANNOTATION_FIELD, 0)
    offset = _write_varint_field(output, content_offset, ANNOTATION_NAME_IID_FIELD, key_iid)
    text_offset = _begin_message(output, offset, TEXT_VALUE_FIELD, 0)
    output[text_offset] = ord("[")
    offset = text_offset + 1
    for size in (packed_value & 0xFFFFFFFF, packed_value >> 32 & 0xFFFF, packed_value >> 48 & 0xFFFF):
        offset = _write_decimal(output, offset, size)
        output[offset] = ord(",")
        offset += 1
    output[offset - 1] = ord("]")
    _end_message(output, text_offset, offset)
    _end_message(output, content_offset, offset)
    return offset


@inline
def _get_attribute_value(
    tables: PerfettoBatchTables, attribute: StructElement, row_index: int, type_index: int
) -> int:
    value_index = row_index if attribute["is_per_row"] else type_index
    value: int = tables.attribute_values[uint64(attribute["first_value_index"] + value_index)]
    return value


@inline
def _write_attributes(
    output: Array, offset: int, tables: PerfettoBatchTables, row_index: int, type_index: int
) -> int:
    """Write an annotation for each attribute of a row. Its text attributes must already be interned."""
    for attribute in tables.attributes:
        value = _get_attribute_value(tables, attribute, row_index, type_index)
        if value == NO_VALUE:
            continue
        key_iid = attribute["key_iid"]
        if attribute["value_type"] == ValueType.NUMBER.value:
            offset = _write_annotation(output, offset, key_iid, INT_VALUE_FIELD, value)
        elif attribute["value_type"] == ValueType.TEXT.value:
            offset = _write_annotation(
                output, offset, key_iid, TEXT_VALUE_IID_FIELD, tables.strings[value]["iid"]
            )
        else:
            offset = _write_dimensions_annotation(output, offset, key_iid, value)
    return offset


@kernel(ENCODER_BUFFERS_TYPE, INT64_TYPE, INT64_TYPE)
def _end_slice(buffers: PerfettoEncoderBuffers, uuid: int, time_ns: int) -> None:
    output = buffers.output
    packet_offset = _begin_message(output, buffers.state[0]["output_bytes"], PACKET_FIELD, 0)
    offset = _write_varint_field(output, packet_offset, TIMESTAMP_FIELD, time_ns)
    offset = _write_varint_field(output, offset, SEQUENCE_ID_FIELD, 1)
    event_offset = _begin_message(output, offset, TRACK_EVENT_FIELD, 0)
    offset = _write_varint_field(output, event_offset, EVENT_TYPE_FIELD, TYPE_SLICE_END)
    offset = _write_varint_field(output, offset, TRACK_UUID_FIELD, uuid)
    _end_message(output, event_offset, offset)
    _end_message(output, packet_offset, offset)
    buffers.state[0]["output_bytes"] = offset


@kernel(ENCODER_BUFFERS_TYPE, BATCH_TABLES_TYPE, _READONLY_ROWS_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE)
def _begin_slice(
    buffers: PerfettoEncoderBuffers,
    tables: PerfettoBatchTables,
    rows: Array,
    index: int,
    uuid: int,
    time_ns: int,
) -> None:
    """Write the begin event of `rows[index]`, or an instant event if the row lacks a start or an end."""
    row = rows[index]
    output = buffers.output
    is_subtask = row["subtask"] != NO_SUBTASK
    type_index = int64(row["type"])
    name_index = int64(row["type"] if is_subtask or not row["name"] else row["name"])
    is_named = tables.strings[name_index]["end"] > tables.strings[name_index]["start"]
    name_iid = _intern_string(
        buffers,
        tables,
        name_index if is_named else tables.first_constant_index + is_subtask,
        EVENT_NAMES_FIELD,
    )
    kernel_iid = 0
    type_iid = 0
    status_iid = 0
    if row["kernel"] and row["kernel"] != name_index and not is_subtask:
        kernel_iid = _intern_string(buffers, tables, int64(row["kernel"]), TEXT_VALUES_FIELD)
    if tables.strings[type_index]["end"] > tables.strings[type_index]["start"]:
        type_iid = _intern_string(buffers, tables, type_index, TEXT_VALUES_FIELD)
    if row["status"]:
        status_iid = _intern_string(
            buffers,
            tables,
            tables.first_constant_index + len(DEFAULT_SLICE_NAMES) + row["status"],
            TEXT_VALUES_FIELD,
        )
    for attribute in tables.attributes:
        if attribute["value_type"] == ValueType.TEXT.value:
            string_index = _get_attribute_value(tables, attribute, index, type_index)
            if string_index != NO_VALUE:
                _intern_string(buffers, tables, string_index, TEXT_VALUES_FIELD)

    # The packet and the event can exceed 127 bytes, so each length has two bytes. Protobuf allows the
    # padding.
    packet_offset = _begin_message(
        output, buffers.state[0]["output_bytes"], PACKET_FIELD, _MIN_TWO_BYTE_LENGTH
    )
    offset = _write_varint_field(output, packet_offset, TIMESTAMP_FIELD, time_ns)
    offset = _write_varint_field(output, offset, SEQUENCE_ID_FIELD, 1)
    offset = _write_varint_field(output, offset, SEQUENCE_FLAGS_FIELD, SEQ_NEEDS_INCREMENTAL_STATE)
    event_offset = _begin_message(output, offset, TRACK_EVENT_FIELD, _MIN_TWO_BYTE_LENGTH)
    offset = _write_varint_field(
        output, event_offset, EVENT_TYPE_FIELD, int64(TYPE_INSTANT if row["status"] else TYPE_SLICE_BEGIN)
    )
    offset = _write_varint_field(output, offset, TRACK_UUID_FIELD, uuid)
    offset = _write_varint_field(output, offset, NAME_IID_FIELD, name_iid)
    offset = _write_varint_field(output, offset, CATEGORY_IID_FIELD, row["kind"] + 1)
    offset = _write_annotation(output, offset, _TASK_KEY_IID, INT_VALUE_FIELD, int64(row["task"]))
    if is_subtask:
        offset = _write_annotation(output, offset, _SUBTASK_KEY_IID, INT_VALUE_FIELD, int64(row["subtask"]))
    for key_iid, iid in (
        (_KERNEL_KEY_IID, kernel_iid),
        (_TYPE_KEY_IID, type_iid),
        (_STATUS_KEY_IID, status_iid),
    ):
        if iid:
            offset = _write_annotation(output, offset, key_iid, TEXT_VALUE_IID_FIELD, iid)
    offset = _write_attributes(output, offset, tables, index, type_index)
    for content_offset in (event_offset, packet_offset):
        output[content_offset - 2] = (offset - content_offset) | 0x80
        output[content_offset - 1] = (offset - content_offset) >> 7
    buffers.state[0]["output_bytes"] = offset


@inline
def _get_slice_times(row: StructElement, default_ns: int) -> tuple[int, int]:
    """Return the start and end of `row`, or `default_ns` if it has neither. Negative times become 0."""
    end_ns = max(row["start_ns"], row["end_ns"])
    end_ns = default_ns if end_ns == NO_TIME else max(end_ns, 0)
    return end_ns if row["status"] else max(row["start_ns"], 0), end_ns


@kernel(ENCODER_BUFFERS_TYPE, BATCH_TABLES_TYPE, _READONLY_ROWS_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE)
def encode_rows(
    buffers: PerfettoEncoderBuffers,
    tables: PerfettoBatchTables,
    rows: Array,
    task_index: int,
    parent_uuid: int,
    stop_bytes: int,
) -> int:
    """Encode tasks from row `task_index` until the output has `stop_bytes`. Return the next row's index."""
    state = buffers.state[0]
    while task_index < len(rows) and state["output_bytes"] < stop_bytes:
        next_task_index = task_index + 1
        while next_task_index < len(rows) and rows[next_task_index]["subtask"] != NO_SUBTASK:
            next_task_index += 1
        task = rows[task_index]
        stream = int64(rows[task_index]["stream"])
        # A task with no times of its own is placed at the start of its first subtask.
        first_subtask = rows[min(task_index + 1, next_task_index - 1)]
        default_ns = _get_slice_times(first_subtask, state["last_end_ns"])[0]
        start_ns, end_ns = _get_slice_times(task, default_ns)
        state["last_end_ns"] = end_ns
        task_uuid = _allocate_track(buffers, parent_uuid, stream, start_ns, end_ns, int64(-1))
        _begin_slice(buffers, tables, rows, task_index, task_uuid, start_ns)
        nested_until_ns = start_ns
        for index in range(task_index + 1, next_task_index):
            subtask_start_ns, subtask_end_ns = _get_slice_times(rows[index], start_ns)
            if nested_until_ns <= subtask_start_ns < end_ns and subtask_end_ns <= end_ns:
                subtask_uuid = task_uuid
                nested_until_ns = subtask_end_ns
            else:  # The task's own track is excluded, because its end event is not written yet.
                subtask_uuid = _allocate_track(
                    buffers, parent_uuid, stream, subtask_start_ns, subtask_end_ns, task_uuid
                )
            _begin_slice(buffers, tables, rows, index, subtask_uuid, subtask_start_ns)
            if not rows[index]["status"]:
                _end_slice(buffers, subtask_uuid, subtask_end_ns)
        if not task["status"]:
            _end_slice(buffers, task_uuid, end_ns)
        task_index = next_task_index
    return task_index
