"""Kernel helpers with which source readers write records and names directly into the ring."""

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
)
from tasktap.jit.intrinsics import move_bytes
from tasktap.schemas import wire
from tasktap.schemas.attributes import NO_VALUE
from tasktap.schemas.events import EventMessage
from tasktap.schemas.limits import MAX_GENERATION_BYTES, MAX_GENERATION_NAMES, MAX_NAME_BYTES
from tasktap.schemas.records import MAX_RECORD_ATTRIBUTES, RECORD_DTYPE, RECORD_TEXT_BYTES, RecordOp

# A reader may write this many records beyond `stop_position`: enough for a registration with names of the
# maximum length, or for a few events.
MAX_OVERRUN_RECORDS = 4096
assert MAX_OVERRUN_RECORDS > 2 * (MAX_NAME_BYTES // RECORD_TEXT_BYTES) + 1024

RECORD_WRITER_STATE_DTYPE = np.dtype(
    [
        ("write_position", "i8"),  # The ring position of the next record.
        ("stop_position", "i8"),  # The position at which the current batch is full. The producer sets it.
        ("generation", "i8"),  # Starts at 1, and is incremented by each RESET_NAMES record.
        ("name_count", "i8"),  # The names sent in this generation.
        ("name_bytes", "i8"),  # The total size of those names.
    ]
)

_UTF8_CONTINUATION_MASK = 0xC0
_UTF8_CONTINUATION_BITS = 0x80


class RecordWriter(NamedTuple):
    records: Array
    state: Array


class SourceNames(NamedTuple):
    """A source reader's string table. Entry i is `text[starts[i]:ends[i]]`, and entry 0 is empty."""

    text: Array
    starts: Array
    ends: Array
    ring_ids: Array  # For each entry, `generation << 32 | name id` from when it was last sent.


RECORD_WRITER_TYPE = make_tuple_type(
    RecordWriter, make_array_type(RECORD_DTYPE), make_array_type(RECORD_WRITER_STATE_DTYPE)
)
SOURCE_NAMES_TYPE = make_tuple_type(
    SourceNames, make_array_type("u1"), make_array_type("i8"), make_array_type("i8"), make_array_type("i8")
)


def create_record_writer(records: Array, write_position: int) -> RecordWriter:
    state = np.zeros(1, RECORD_WRITER_STATE_DTYPE)
    state["write_position"] = write_position
    state["generation"] = 1
    return RecordWriter(records, state)


@inline
def is_full(writer: RecordWriter) -> bool:
    return writer.state[0]["write_position"] >= writer.state[0]["stop_position"]  # type: ignore[no-any-return]


@inline
def get_writable_range(writer: RecordWriter) -> tuple[int, int]:
    """Return the contiguous index range of `writer.records` that a hot loop may fill.

    The caller then adds the number of records that it wrote to `write_position`.
    """
    write_position = writer.state[0]["write_position"]
    stop_position = writer.state[0]["stop_position"]
    start = write_position & (len(writer.records) - 1)
    return start, min(start + max(stop_position - write_position, 1), len(writer.records))


@inline
def pack_uint32_pair(low: int, high: int) -> int:
    """Pack two 32-bit fields into one word, which a hot loop can store in one instruction."""
    return int64(low) & 0xFFFFFFFF | int64(high) << 32


@inline
def pack_type_op_kind(type_id: int, op: int, kind: int) -> int:
    return pack_uint32_pair(type_id, int64(op) | int64(kind) << 8)


@inline
def append_record(writer: RecordWriter, op: int) -> StructElement:
    """Append a record with `op`, and return it for the caller to fill in."""
    record = writer.records[writer.state[0]["write_position"] & (len(writer.records) - 1)]
    writer.state[0]["write_position"] += 1
    record["op"] = op
    return record


@inline
def append_attribute(writer: RecordWriter, attribute_index: int, value: int) -> None:
    """Set a column attribute of the registration that was just appended. NO_VALUE appends nothing."""
    if value == NO_VALUE:
        return
    record = writer.records[(writer.state[0]["write_position"] - 1) & (len(writer.records) - 1)]
    if record["op"] != RecordOp.ATTRIBUTES.value or record["attribute_count"] == MAX_RECORD_ATTRIBUTES:
        record = append_record(writer, RecordOp.ATTRIBUTES.value)
        record["attribute_count"] = 0
    slot = record["attribute_count"]
    record["attribute_indexes"][slot] = attribute_index
    record["attribute_values"][slot] = value
    record["attribute_count"] = slot + 1


@kernel(RECORD_WRITER_TYPE, make_array_type("u1"), INT64_TYPE)
def append_text(writer: RecordWriter, text: Array, last_op: int) -> None:
    """Append `text` as TEXT records. The last fragment has the op `last_op`."""
    for start in range(0, len(text), RECORD_TEXT_BYTES):
        fragment_bytes = min(RECORD_TEXT_BYTES, len(text) - start)
        record = append_record(
            writer, last_op if start + fragment_bytes == len(text) else RecordOp.TEXT.value
        )
        record["text_bytes"] = fragment_bytes
        move_bytes(record["text"], 0, text[start : start + fragment_bytes])


@kernel(RECORD_WRITER_TYPE)
def reset_names(writer: RecordWriter) -> None:
    """Start a new generation of names. Each name is sent again before its next use."""
    append_record(writer, RecordOp.RESET_NAMES.value)
    state = writer.state[0]
    state["generation"] += 1
    state["name_count"] = state["name_bytes"] = 0


@inline
def is_name_sent(ring_id: int, generation: int) -> bool:
    return ring_id >> 32 == generation


@subroutine(RECORD_WRITER_TYPE, SOURCE_NAMES_TYPE, INT64_TYPE)
def send_name(writer: RecordWriter, names: SourceNames, name_index: int) -> None:
    """Write entry `name_index` of `names` to the ring, truncated to MAX_NAME_BYTES, and store its ring id."""
    state = writer.state[0]
    start = names.starts[name_index]
    end = min(names.ends[name_index], start + MAX_NAME_BYTES)
    # Truncate at a character boundary.
    while (
        start < end < names.ends[name_index]
        and names.text[end] & _UTF8_CONTINUATION_MASK == _UTF8_CONTINUATION_BITS
    ):
        end -= 1
    names.ring_ids[name_index] = state["generation"] << 32
    if end > start:
        append_text(writer, names.text[start:end], RecordOp.NAME.value)
        state["name_count"] += 1
        state["name_bytes"] += end - start
        names.ring_ids[name_index] |= state["name_count"]


@subroutine(RECORD_WRITER_TYPE, SOURCE_NAMES_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE)
def send_names(
    writer: RecordWriter, names: SourceNames, first_index: int, second_index: int, third_index: int
) -> None:
    """Send those of the three entries that need it, so that all three have ids in the same generation."""
    state = writer.state[0]
    if (
        state["name_count"] + 3 > MAX_GENERATION_NAMES
        or state["name_bytes"] + 3 * MAX_NAME_BYTES > MAX_GENERATION_BYTES
    ):
        reset_names(writer)
    for name_index in (first_index, second_index, third_index):
        if not is_name_sent(names.ring_ids[name_index], state["generation"]):
            send_name(writer, names, name_index)


@kernel(RECORD_WRITER_TYPE, INT64_TYPE)
def append_marker(writer: RecordWriter, op: int) -> None:
    """Append a record that has no field other than `op`."""
    append_record(writer, op)


def append_event(writer: RecordWriter, event: EventMessage) -> None:
    append_text(writer, np.frombuffer(bytearray(wire.encode(event)), np.uint8), RecordOp.EVENT.value)
