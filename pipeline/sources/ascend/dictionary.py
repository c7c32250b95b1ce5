"""The table of a capture's strings.

An *entry* is an index in the table. Entry 0 is the empty string. The hardware, subtask and runtime type names
have fixed entries. Kernel and operator names follow from FIRST_NAME_ENTRY on, and are found by their hash.
"""

import functools
import re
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
    uint32,
    uint64,
)
from tasktap.jit.intrinsics import prefetch, unlikely
from tasktap.schemas.limits import MAX_TYPE_BYTES, MIB
from tasktap.schemas.wire import Kind
from tasktap.shm.memory import allocate_sparse_array
from tasktap.shm.record_writer import SOURCE_NAMES_TYPE, SourceNames
from tasktap.sources.ascend import formats
from tasktap.sources.kernel_classifier import DEFAULT_KERNEL_CLASSIFIER, KernelClassifier
from tasktap.vendors.ascend.kernel_names import HCCL_PREFIXES, classify_ascend_type

MAX_DETAIL_ENTRIES = 1 << 19
MAX_DETAIL_BYTES = 128 * MIB
MAX_HARDWARE_TYPES = 64
MAX_SUBTASK_TYPES = 256
MAX_RUNTIME_TYPES = 1024
FIRST_HARDWARE_TYPE_ENTRY = 1
FIRST_SUBTASK_TYPE_ENTRY = FIRST_HARDWARE_TYPE_ENTRY + MAX_HARDWARE_TYPES
FIRST_RUNTIME_TYPE_ENTRY = FIRST_SUBTASK_TYPE_ENTRY + MAX_SUBTASK_TYPES
FIRST_NAME_ENTRY = FIRST_RUNTIME_TYPE_ENTRY + MAX_RUNTIME_TYPES

HASH_SLOT_DTYPE = np.dtype([("hash", "u8"), ("entry", "i8")])  # A slot with entry 0 is empty.
PREFETCH_DISTANCE = 16  # How many lookups ahead a loop prefetches.

_INITIAL_HASH_SLOTS = 8192
_MAX_ENTRIES_IN_CPU_CACHE = 8192
_FIBONACCI_MULTIPLIER = 0x9E3779B97F4A7C15
_RUNTIME_TYPE_LINE_PATTERN = re.compile(r"(?m)^5000_([0-9]{1,4}):(.*?)\r?$")
_PADDED_PREFIX_BYTES = max(map(len, HCCL_PREFIXES)) + 1  # Each prefix is followed by at least one zero.
_PADDED_HCCL_PREFIXES = np.array(HCCL_PREFIXES, f"S{_PADDED_PREFIX_BYTES}").view(np.uint8)

_ASCII_ZERO = ord("0")
_ASCII_NINE = ord("9")
_ASCII_COLON = ord(":")
_ASCII_NEWLINE = ord("\n")
_ASCII_CARRIAGE_RETURN = ord("\r")
_ASCII_LOWERCASE_BIT = 0x20


class CaptureDictionary(NamedTuple):
    names: SourceNames
    kinds: Array  # The `Kind` of each entry. A name's is COMMUNICATION or COMPUTE.
    hash_table: Array  # Open addressing with linear probing.
    details: SourceNames  # Type names with HCCL attributes. It is empty until `allocate_detail_storage`.


CAPTURE_DICTIONARY_TYPE = make_tuple_type(
    CaptureDictionary,
    SOURCE_NAMES_TYPE,
    make_array_type("u1"),
    make_array_type(HASH_SLOT_DTYPE),
    SOURCE_NAMES_TYPE,
)


def build_dictionary(
    hash_lines: bytes,
    type_lines: bytes,
    *,
    has_wide_ids: bool,
    is_hwts: bool = False,
    classifier: KernelClassifier = DEFAULT_KERNEL_CLASSIFIER,
) -> CaptureDictionary:
    """Return the dictionary for the text of hash_dic (`hash_lines`) and type_info_dic (`type_lines`)."""
    dictionary = CaptureDictionary(
        names=_create_empty_names(FIRST_NAME_ENTRY),
        kinds=np.zeros(FIRST_NAME_ENTRY, np.uint8),
        hash_table=np.zeros(_INITIAL_HASH_SLOTS, HASH_SLOT_DTYPE),
        details=_create_empty_names(0),
    )
    dictionary = set_type_names(dictionary, type_lines, has_wide_ids=has_wide_ids, is_hwts=is_hwts)
    return add_hashed_names(dictionary, hash_lines, classifier)


def allocate_detail_storage(dictionary: CaptureDictionary) -> CaptureDictionary:
    """Return `dictionary` with capacity for HCCL attributes."""
    details = SourceNames(
        text=allocate_sparse_array(MAX_DETAIL_BYTES, np.uint8),
        starts=allocate_sparse_array(MAX_DETAIL_ENTRIES, np.int64),
        ends=allocate_sparse_array(MAX_DETAIL_ENTRIES, np.int64),
        ring_ids=allocate_sparse_array(MAX_DETAIL_ENTRIES, np.int64),
    )
    return dictionary._replace(details=details)


def set_type_names(
    dictionary: CaptureDictionary, type_lines: bytes, *, has_wide_ids: bool, is_hwts: bool
) -> CaptureDictionary:
    """Return `dictionary` with new type names. Entry numbers stay valid, but the argument does not."""
    text, relative_ends, kinds = _encode_type_names(type_lines, has_wide_ids, is_hwts)
    names = dictionary.names
    ends = relative_ends + len(names.text)
    names.starts[0] = ends[0]
    names.starts[1:FIRST_NAME_ENTRY] = ends[:-1]
    names.ends[:FIRST_NAME_ENTRY] = ends
    names.ring_ids[:FIRST_NAME_ENTRY] = 0
    dictionary.kinds[:FIRST_NAME_ENTRY] = kinds
    names = names._replace(text=np.append(names.text, np.frombuffer(text, np.uint8)))
    return dictionary._replace(names=names)


def add_hashed_names(
    dictionary: CaptureDictionary, hash_lines: bytes, classifier: KernelClassifier
) -> CaptureDictionary:
    """Return `dictionary` plus the names in `hash_lines`. Entry numbers stay valid; the argument does not."""
    first_new_entry = len(dictionary.kinds)
    first_new_offset = len(dictionary.names.text)
    line_count = hash_lines.count(b"\n") + 1
    names = SourceNames(
        text=np.frombuffer(bytearray().join((dictionary.names.text.data, hash_lines, b"\n")), np.uint8),
        starts=_append_zeros(dictionary.names.starts, line_count),
        ends=_append_zeros(dictionary.names.ends, line_count),
        ring_ids=_append_zeros(dictionary.names.ring_ids, line_count),
    )
    kinds = _append_zeros(dictionary.kinds, line_count)
    required_slot_count = 2 << (len(kinds) - FIRST_NAME_ENTRY).bit_length()
    if required_slot_count <= len(dictionary.hash_table):
        hash_table = dictionary.hash_table
        slots_to_rehash = dictionary.hash_table[:0]
    else:
        hash_table = allocate_sparse_array(required_slot_count, HASH_SLOT_DTYPE)
        slots_to_rehash = dictionary.hash_table
    dictionary = dictionary._replace(names=names, kinds=kinds, hash_table=hash_table)
    _index_hash_lines(dictionary, first_new_offset, first_new_entry, slots_to_rehash, _PADDED_HCCL_PREFIXES)
    if classifier.has_patterns:
        for entry in range(first_new_entry, len(kinds)):
            name = str(names.text.data[names.starts[entry] : names.ends[entry]], "utf-8")
            kinds[entry] = classifier.classify_kernel(name, "ascend")
    return dictionary


def parse_runtime_type_names(type_lines: bytes) -> dict[int, str]:
    return {int(number): name for number, name in _RUNTIME_TYPE_LINE_PATTERN.findall(type_lines.decode())}


def find_entries(dictionary: CaptureDictionary, hashes: Array) -> Array:
    """Return the entry of each of `hashes`, or 0 for one that `dictionary` lacks."""
    entries = np.array(hashes, np.uint64)
    _replace_hashes_with_entries(dictionary, entries)
    return entries.view(np.int64)


def _create_empty_names(entry_count: int) -> SourceNames:
    return SourceNames(
        text=np.zeros(0, np.uint8),
        starts=np.zeros(entry_count, np.int64),
        ends=np.zeros(entry_count, np.int64),
        ring_ids=np.zeros(entry_count, np.int64),
    )


def _append_zeros(array: Array, zero_count: int) -> Array:
    return np.append(array, np.zeros(zero_count, array.dtype))


@functools.lru_cache(maxsize=4)  # Captures from one machine have the same types.
def _encode_type_names(type_lines: bytes, has_wide_ids: bool, is_hwts: bool) -> tuple[bytes, Array, Array]:
    """Return the concatenated text of the entries below FIRST_NAME_ENTRY, their end offsets and kinds."""
    if has_wide_ids:
        hardware_type_names = formats.WIDE_ID_HARDWARE_TYPE_NAMES
    elif is_hwts:
        hardware_type_names = formats.HWTS_HARDWARE_TYPE_NAMES
    else:
        hardware_type_names = formats.HARDWARE_TYPE_NAMES
    names = [""]
    for name_by_number, type_count in (
        (hardware_type_names, MAX_HARDWARE_TYPES),
        (formats.SUBTASK_TYPE_NAMES, MAX_SUBTASK_TYPES),
        (formats.RUNTIME_TYPE_NAMES | parse_runtime_type_names(type_lines), MAX_RUNTIME_TYPES),
    ):
        names += (name_by_number.get(number, str(number)) for number in range(type_count))
    encoded_names = [name.encode()[:MAX_TYPE_BYTES].decode(errors="ignore").encode() for name in names]
    ends = np.cumsum([len(name) for name in encoded_names])
    kinds = np.array([classify_ascend_type(name) for name in names], np.uint8)
    return b"".join(encoded_names), ends, kinds


@inline
def _get_bucket_index(hash_table: Array, name_hash: int) -> int:
    return (name_hash * uint64(_FIBONACCI_MULTIPLIER) >> uint64(32)) & uint64(len(hash_table) - 1)


@inline
def _find_slot(hash_table: Array, name_hash: int) -> StructElement:
    """Return the slot that has `name_hash`, or else the empty slot in which to insert it."""
    index = _get_bucket_index(hash_table, name_hash)
    while unlikely(hash_table[index]["hash"] != name_hash) and hash_table[index]["entry"]:
        index = (index + uint64(1)) & uint64(len(hash_table) - 1)
    return hash_table[index]


@inline
def find_entry(dictionary: CaptureDictionary, name_hash: int) -> int:
    """Return the entry of `name_hash`, or 0 if `dictionary` lacks it."""
    return uint32(_find_slot(dictionary.hash_table, name_hash)["entry"])


@inline
def is_larger_than_cpu_cache(names: SourceNames) -> bool:
    return len(names.ring_ids) > _MAX_ENTRIES_IN_CPU_CACHE


@inline
def prefetch_entry(dictionary: CaptureDictionary, name_hash: int) -> None:
    prefetch(dictionary.hash_table, int64(_get_bucket_index(dictionary.hash_table, name_hash)))


@kernel(CAPTURE_DICTIONARY_TYPE, make_array_type("u8"))
def _replace_hashes_with_entries(dictionary: CaptureDictionary, hashes: Array) -> None:
    for index in range(len(hashes)):
        hashes[index] = find_entry(dictionary, hashes[index])


@inline
def _has_any_prefix(text: Array, start: int, padded_prefixes: Array) -> bool:
    """Return whether `text` has one of `padded_prefixes` at `start`, ignoring case.

    `text` ends with a newline and no prefix contains one, so the comparison stays within bounds.
    """
    for prefix_start in range(0, len(padded_prefixes), _PADDED_PREFIX_BYTES):
        offset = 0
        while (
            text[uint64(start + offset)] | _ASCII_LOWERCASE_BIT
            == padded_prefixes[uint64(prefix_start + offset)] | _ASCII_LOWERCASE_BIT
        ):
            offset += 1
            if padded_prefixes[uint64(prefix_start + offset)] == 0:
                return True
    return False


@kernel(
    CAPTURE_DICTIONARY_TYPE, INT64_TYPE, INT64_TYPE, make_array_type(HASH_SLOT_DTYPE), make_array_type("u1")
)
def _index_hash_lines(
    dictionary: CaptureDictionary, offset: int, entry: int, slots_to_rehash: Array, hccl_prefixes: Array
) -> None:
    """Insert `slots_to_rehash`, and then each `<decimal hash>:<name>` line from `offset`, from `entry` up."""
    for old_slot in slots_to_rehash:
        if old_slot["entry"]:
            slot = _find_slot(dictionary.hash_table, old_slot["hash"])
            slot["hash"] = old_slot["hash"]
            slot["entry"] = old_slot["entry"]
    text = dictionary.names.text
    while offset < len(text):
        name_hash = uint64(0)
        while _ASCII_ZERO <= text[uint64(offset)] <= _ASCII_NINE:
            name_hash = name_hash * uint64(10) + uint64(text[uint64(offset)] - _ASCII_ZERO)
            offset += 1
        colon_offset = offset
        while text[uint64(offset)] != _ASCII_NEWLINE:
            offset += 1
        if text[colon_offset] == _ASCII_COLON and name_hash:
            dictionary.names.starts[entry] = colon_offset + 1
            dictionary.names.ends[entry] = (
                offset - 1 if text[offset - 1] == _ASCII_CARRIAGE_RETURN else offset
            )
            is_hccl = _has_any_prefix(text, colon_offset + 1, hccl_prefixes)
            dictionary.kinds[entry] = Kind.COMMUNICATION.value if is_hccl else Kind.COMPUTE.value
            slot = _find_slot(dictionary.hash_table, name_hash)
            slot["hash"] = name_hash
            slot["entry"] = entry
            entry += 1
        offset += 1
