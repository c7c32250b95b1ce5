"""Parses and validates one frame of the feed protocol. An invalid frame raises TasktapError."""

import itertools
from typing import NamedTuple

import msgspec
import numpy as np

from tasktap.jit.compiler import INT64_TYPE, Array, kernel, make_array_type
from tasktap.schemas import feed, limits, wire
from tasktap.schemas.attributes import (
    COLUMN_ATTRIBUTE_COUNT,
    COLUMN_ATTRIBUTES,
    MAX_DIMENSIONS,
    NO_VALUE,
    TIME_ATTRIBUTE_NAMES,
    unpack_dimensions,
)
from tasktap.schemas.endpoints import MAX_JOB_REPORT_BYTES, JobErrorReport
from tasktap.schemas.errors import TasktapError

_HEADER_BYTES = feed.FRAME_HEADER_STRUCT.size
_NAME_LENGTH_DTYPE = np.dtype("<u4")
_MAX_DROPPED_COUNT = 2**48 - 1
_MAX_ERROR_CHARACTERS = 200
_MAX_ENTRY_TYPE = feed.EntryType.COMPLETE_TASK.value
_MAX_KIND = len(wire.KIND_NAMES) - 1
_MIN_REGISTRATION_ENTRY_TYPE = feed.EntryType.REGISTER.value


class ParsedFrame(NamedTuple):
    header: feed.FrameHeader
    entries: Array
    attribute_values: Array  # A row for each entry, and a column for each set bit of the attribute mask.
    names: list[bytes]


def parse_frame(buffer: bytearray, frame_bytes: int) -> ParsedFrame:
    """Split the first `frame_bytes` of `buffer`. The entries and attribute values are views of `buffer`."""
    if not _HEADER_BYTES <= frame_bytes <= feed.MAX_FRAME_BYTES:
        raise TasktapError(f"it has {frame_bytes} bytes, expected {_HEADER_BYTES} to {feed.MAX_FRAME_BYTES}")
    header = feed.FrameHeader._make(feed.FRAME_HEADER_STRUCT.unpack_from(buffer))
    if header.magic != feed.FRAME_MAGIC:
        raise TasktapError(f"magic={header.magic!r}, expected {feed.FRAME_MAGIC!r}")
    dropped_count = max(
        header.dropped_record_count, header.dropped_registration_count, header.vendor_dropped_record_count
    )
    if dropped_count > _MAX_DROPPED_COUNT:
        raise TasktapError(f"a drop count is {dropped_count}, expected at most {_MAX_DROPPED_COUNT}")

    if header.attribute_mask >> COLUMN_ATTRIBUTE_COUNT:
        raise TasktapError(
            f"flags={header.flags:#x} sets attribute bit {header.flags.bit_length() - 1}, expected bits "
            f"{feed.ATTRIBUTE_MASK_SHIFT} to {feed.ATTRIBUTE_MASK_SHIFT + COLUMN_ATTRIBUTE_COUNT - 1}"
        )

    values_per_entry = header.attribute_mask.bit_count()
    value_count = header.entry_count * values_per_entry
    values_offset = _HEADER_BYTES + header.entry_count * feed.FEED_ENTRY_DTYPE.itemsize
    lengths_offset = values_offset + value_count * feed.ATTRIBUTE_VALUE_DTYPE.itemsize
    text_offset = lengths_offset + header.name_count * _NAME_LENGTH_DTYPE.itemsize
    name_lengths = []
    if text_offset <= frame_bytes:
        name_lengths = np.frombuffer(buffer, _NAME_LENGTH_DTYPE, header.name_count, lengths_offset).tolist()
    if text_offset + sum(name_lengths) != frame_bytes:
        raise TasktapError(
            f"its {frame_bytes} bytes do not match entry_count={header.entry_count}, "
            f"name_count={header.name_count}, {values_per_entry} attribute values per entry "
            f"(flags={header.flags:#x}) and the name lengths"
        )
    if max(name_lengths, default=0) > limits.MAX_NAME_BYTES:
        raise TasktapError(f"a name has {max(name_lengths)} bytes, expected at most {limits.MAX_NAME_BYTES}")

    text = bytes(buffer[text_offset:frame_bytes])
    name_offsets = itertools.accumulate(name_lengths, initial=0)
    names = [text[start:end] for start, end in itertools.pairwise(name_offsets)]
    entries = np.frombuffer(buffer, feed.FEED_ENTRY_DTYPE, header.entry_count, _HEADER_BYTES)
    values = np.frombuffer(buffer, feed.ATTRIBUTE_VALUE_DTYPE, value_count, values_offset)
    return ParsedFrame(
        header=header,
        entries=entries,
        attribute_values=values.reshape(header.entry_count, values_per_entry),
        names=names,
    )


def parse_error_report(header: feed.FrameHeader, texts: list[bytes]) -> JobErrorReport:
    """`texts` are the names of a frame that has FLAG_ERROR_REPORT."""
    if header.entry_count or len(texts) != 1 or len(texts[0]) > MAX_JOB_REPORT_BYTES:
        raise TasktapError(
            f"an error report must have no entries, and one text of at most {MAX_JOB_REPORT_BYTES} bytes"
        )
    try:
        return msgspec.json.decode(texts[0], type=JobErrorReport)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise TasktapError(f"its error report is malformed: {error}"[:_MAX_ERROR_CHARACTERS]) from None


def validate_entries(entries: Array, name_count: int) -> None:
    """`name_count` is the size of the connection's name table, including this frame's names."""
    index = _find_invalid_entry(entries, name_count)
    if index < 0:
        return
    entry = entries[index]
    if entry["entry_type"] > _MAX_ENTRY_TYPE:
        raise TasktapError(
            f"entry {index}: entry_type={entry['entry_type']}, expected 0 to {_MAX_ENTRY_TYPE}"
        )
    if entry["kind"] > _MAX_KIND:
        raise TasktapError(f"entry {index}: kind={entry['kind']}, expected 0 to {_MAX_KIND}")
    name_index = max(entry["name"], entry["kernel"], entry["type"])
    raise TasktapError(f"entry {index}: name index {name_index} exceeds name_count={name_count}")


def get_attribute_column(frame: ParsedFrame, attribute_index: int) -> Array | None:
    """Return a view of the frame's values of `COLUMN_ATTRIBUTES[attribute_index]`, if it has any."""
    attribute_mask = frame.header.attribute_mask
    attribute_bit = 1 << attribute_index
    if not attribute_mask & attribute_bit:
        return None
    return frame.attribute_values[:, (attribute_mask & attribute_bit - 1).bit_count()]


def validate_attributes(frame: ParsedFrame) -> None:
    """Reject a negative number or a size of 0 in a registration or a complete task.

    Other entries' values are ignored. An invalid time only becomes unknown, in the reader.
    """
    for attribute_index, (name, is_dimensions) in enumerate(COLUMN_ATTRIBUTES):
        column = get_attribute_column(frame, attribute_index)
        if column is None or name in TIME_ATTRIBUTE_NAMES:
            continue
        index = _find_invalid_value(frame.entries, np.ascontiguousarray(column), is_dimensions)
        if index < 0:
            continue
        if is_dimensions:
            dimensions = tuple(unpack_dimensions(column)[index].tolist())
            raise TasktapError(f"entry {index}: {name}={dimensions}, expected (1, 1, 1) to {MAX_DIMENSIONS}")
        raise TasktapError(f"entry {index}: {name}={column[index]}, expected 0 or more")


@kernel(make_array_type(feed.FEED_ENTRY_DTYPE), make_array_type("i8"), INT64_TYPE)
def _find_invalid_value(entries: Array, values: Array, is_dimensions: bool) -> int:
    """Return the index of the first registration or complete task with an invalid value, or -1."""
    for index, value in enumerate(values):
        is_invalid = value < 0
        if is_dimensions:
            is_invalid = value & 0xFFFFFFFF == 0 or value >> 32 & 0xFFFF == 0 or value >> 48 == 0
        if is_invalid and value != NO_VALUE and entries[index]["entry_type"] >= _MIN_REGISTRATION_ENTRY_TYPE:
            return index
    return -1


@kernel(make_array_type(feed.FEED_ENTRY_DTYPE), INT64_TYPE)
def _find_invalid_entry(entries: Array, name_count: int) -> int:
    """Return the index of the first invalid entry, or -1."""
    for index, entry in enumerate(entries):
        has_unknown_value = entry["entry_type"] > _MAX_ENTRY_TYPE or entry["kind"] > _MAX_KIND
        if has_unknown_value or max(entry["name"], entry["kernel"], entry["type"]) > name_count:
            return index
    return -1
