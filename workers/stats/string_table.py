"""Interns UTF-8 strings in order of arrival, without decoding them: a batch can have one per row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tasktap.jit.byte_strings import are_bytes_equal, hash_bytes
from tasktap.jit.compiler import Array, inline, int64, kernel, make_array_type, make_tuple_type
from tasktap.jit.intrinsics import move_bytes, prefetch
from tasktap.schemas.limits import MAX_NAME_BYTES
from tasktap.shm.memory import allocate_sparse_array

_ENTRY_DTYPE = np.dtype([("hash", "u4"), ("tag", "u4"), ("start", "u4"), ("end", "u4")])
_USAGE_DTYPE = np.dtype([("string_count", "i8"), ("byte_count", "i8"), ("max_bytes", "i8")])
_PREFETCH_DISTANCE = 4


class StringSpans(NamedTuple):
    """String `n` is the UTF-8 in `text[starts[n]:ends[n]]`."""

    text: Array
    starts: Array
    ends: Array

    @classmethod
    def from_strings(cls, names: Sequence[str]) -> StringSpans:
        encoded = list(map(str.encode, names))
        offsets = np.cumsum([0, *map(len, encoded)])
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets[:-1], offsets[1:])

    @classmethod
    def from_encoded_names(cls, offsets: Array, text: Array) -> StringSpans:
        """Convert the result of `TaskBatch.get_encoded_names`. Each span ends at its first NUL, if any."""
        offsets = np.minimum(offsets, len(text)).astype(np.int64)
        starts = offsets[:-1]
        ends = offsets[1:]
        if not text.all():
            separators = np.append(np.flatnonzero(text == 0), len(text))
            ends = np.minimum(ends, separators[separators.searchsorted(starts)])
        return cls(text, starts, ends)


class StringTableArrays(NamedTuple):
    slots: Array  # The hash table: an entry's index plus 1, or 0 if the slot is empty.
    entries: Array
    text: Array
    usage: Array


READONLY_BYTES_TYPE = make_array_type("u1").copy(readonly=True)
STRING_TABLE_TYPE = make_tuple_type(
    StringTableArrays,
    make_array_type("u4"),
    make_array_type(_ENTRY_DTYPE),
    make_array_type("u1"),
    make_array_type(_USAGE_DTYPE),
)


@inline
def _find_slot(table: StringTableArrays, name: Array, tag: int, hash_value: int) -> int:
    """Return the slot of `name` and `tag`, or the empty slot in which they would be inserted."""
    mask = len(table.slots) - 1
    slot = hash_value & mask
    while table.slots[slot]:
        entry = table.entries[table.slots[slot] - 1]
        is_hash_match = entry["hash"] == hash_value and entry["tag"] == tag
        if is_hash_match and are_bytes_equal(name, table.text[entry["start"] : entry["end"]]):
            break
        slot = (slot + 1) & mask
    return slot


@inline
def _intern_hashed_string(table: StringTableArrays, name: Array, tag: int, hash_value: int) -> int:
    slot = _find_slot(table, name, tag, hash_value)
    if not table.slots[slot]:
        usage = table.usage[0]
        start = usage["byte_count"]
        end = start + len(name)
        if (
            usage["string_count"] == len(table.entries)
            or start >= usage["max_bytes"]
            or end > len(table.text)
        ):
            return -1
        move_bytes(table.text, start, name)
        entry = table.entries[usage["string_count"]]
        entry["hash"] = hash_value
        entry["tag"] = tag
        entry["start"] = start
        entry["end"] = end
        usage["string_count"] += 1
        usage["byte_count"] = end
        table.slots[slot] = usage["string_count"]
    return int64(table.slots[slot]) - 1


@inline
def find_string(table: StringTableArrays, name: Array) -> int:
    """Return the index of `name` with tag 0, or -1 if it is absent."""
    return int64(table.slots[_find_slot(table, name, 0, hash_bytes(name, 0))]) - 1


@inline
def intern_string(table: StringTableArrays, name: Array) -> int:
    """Return the index of `name` with tag 0, adding it if it is new. Return -1 if it does not fit."""
    return _intern_hashed_string(table, name, 0, hash_bytes(name, 0))


@kernel(
    STRING_TABLE_TYPE,
    READONLY_BYTES_TYPE,
    make_array_type("i8"),
    make_array_type("i8"),
    make_array_type("i8"),
    make_array_type("i8"),
)
def _intern_strings(
    table: StringTableArrays, text: Array, starts: Array, ends: Array, tags: Array, results: Array
) -> None:
    """Set `results` to each string's entry index, or -1. It first holds the strings' hashes."""
    mask = len(table.slots) - 1
    for index in range(len(results)):
        results[index] = hash_bytes(text[starts[index] : ends[index]], tags[index])
    for index in range(len(results)):
        # The slot, the entry and the text would each be a cache miss, so each has its own prefetch.
        if index + 3 * _PREFETCH_DISTANCE < len(results):
            prefetch(table.slots, results[index + 3 * _PREFETCH_DISTANCE] & mask)
            prefetch(table.entries, int64(table.slots[results[index + 2 * _PREFETCH_DISTANCE] & mask]) - 1)
            likely_entry_index = max(int64(table.slots[results[index + _PREFETCH_DISTANCE] & mask]) - 1, 0)
            prefetch(table.text, int64(table.entries[likely_entry_index]["start"]))
        name = text[starts[index] : ends[index]]
        results[index] = _intern_hashed_string(table, name, tags[index], results[index])


class StringTable:
    """Maps a string and an integer tag to an index. One string with two tags has two entries.

    A kernel can pass `arrays` to `find_string` and `intern_string`.
    """

    def __init__(self, max_strings: int, max_bytes: int) -> None:
        """The string that takes the text beyond `max_bytes` is the last one that is added."""
        self.arrays = StringTableArrays(
            slots=allocate_sparse_array(2 << max_strings.bit_length(), np.uint32),
            entries=allocate_sparse_array(max_strings, _ENTRY_DTYPE),
            # Replacing invalid UTF-8 with U+FFFD can triple the size of a name.
            text=allocate_sparse_array(max_bytes + 3 * MAX_NAME_BYTES, np.uint8),
            usage=np.zeros(1, _USAGE_DTYPE),
        )
        self.arrays.usage["max_bytes"] = max_bytes

    def __len__(self) -> int:
        return int(self.arrays.usage["string_count"][0])

    @property
    def text_bytes(self) -> int:
        return int(self.arrays.usage["byte_count"][0])

    @property
    def is_full(self) -> bool:
        max_bytes = int(self.arrays.usage["max_bytes"][0])
        return len(self) == len(self.arrays.entries) or self.text_bytes >= max_bytes

    def intern_strings(self, names: StringSpans, tags: Array | int = 0) -> Array:
        """Return the index of each of `names`, adding new ones. A new one is -1 if the table is full."""
        results = np.empty(len(names.starts), np.int64)
        tag_array = np.zeros_like(results) + tags
        _intern_strings(self.arrays, names.text, names.starts, names.ends, tag_array, results)
        return results

    def get_entries_from(self, first_index: int) -> tuple[list[str], list[int]]:
        """Return the strings from `first_index` on, and their tags."""
        entries = self.arrays.entries[first_index : len(self)]
        text = self.arrays.text.data
        spans = zip(entries["start"].tolist(), entries["end"].tolist(), strict=True)
        return [str(text[start:end], "utf-8") for start, end in spans], entries["tag"].tolist()
