"""A bounded hash table of registrations and open tasks.

Its whole state is a prefix of `entries` and `attributes`, which a checkpoint copies; the buckets are
rebuilt. Entry indexes start at 1. Index 0 means none, and entry 0 is the table's header. Freed entries are
reused first, so the prefix is only as long as the peak number of entries. An entry can own linked lists,
which are circular and identified by their tail.
"""

from typing import NamedTuple

import numpy as np

from tasktap.jit.compiler import (
    Array,
    inline,
    int64,
    kernel,
    make_array_type,
    make_tuple_type,
    uint32,
    uint64,
)
from tasktap.jit.intrinsics import prefetch, unlikely
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_COUNT
from tasktap.schemas.records import make_dtype
from tasktap.shm.memory import allocate_sparse_array

TASK_ENTRY_DTYPE = make_dtype(
    64,
    key=("i8", 0),  # `task << 32 | stream`, as in a record.
    epoch=("i8", 8),  # Also part of the lookup key.
    start_ns=("i8", 16),
    last_used_position=("i8", 24),  # The ring position of the record that last used or opened the entry.
    next_in_bucket=("u4", 32),  # The next entry in its bucket, or in the free list.
    subtask_tail=("u4", 36),  # The task's list of nodes in the subtask pool.
    name=("u4", 40),
    kernel=("u4", 44),
    names=("i8", 40),  # `name` and `kernel` as one word.
    queue_tail=("u4", 48),  # The list of later registrations with the same key.
    type=("u4", 52),
    stream=("u4", 56),
    subtask_record_count=("u2", 60),
    kind=("u1", 62),
    flags=("u1", 63),
    # Only in a queued registration.
    next_in_queue=("u4", 36),
    # Fields of entry 0, which is the table's header.
    free_list_head=("u4", 32),
    max_allocated_index=("u4", 36),
)
TASK_ATTRIBUTES_DTYPE = np.dtype([("values", "i8", COLUMN_ATTRIBUTE_COUNT)])

MIN_BUCKET_COUNT = 1 << 13
MAX_BUCKET_COUNT = 1 << 19
_MIN_BUCKETS_PER_ENTRY = 16
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
_HASH_SHIFT = 45  # Leaves the 19 bits that MAX_BUCKET_COUNT needs.
_TASK_LOW_BYTE_MASK = 0xFF << 32

FLAG_ALLOCATED = 1
FLAG_IN_BUCKET = 2  # Not set on queued registrations.
FLAG_OPEN = 4  # The entry is a task with at least one device record, rather than only a registration.
# The task had a one-shot registration, so another execution with the same key is possible only if a
# registration is queued behind it.
FLAG_ONE_SHOT = 8
FLAG_HAS_ATTRIBUTES = 16  # The entry's element of `attributes` is valid.


class TaskTable(NamedTuple):
    entries: Array
    buckets: Array
    attributes: Array  # Parallel to `entries`.


TASK_TABLE_TYPE = make_tuple_type(
    TaskTable,
    make_array_type(TASK_ENTRY_DTYPE),
    make_array_type("u4"),
    make_array_type(TASK_ATTRIBUTES_DTYPE),
)


def create_task_table(capacity: int) -> TaskTable:
    return TaskTable(
        entries=allocate_sparse_array(capacity + 1, TASK_ENTRY_DTYPE),
        buckets=np.zeros(1, np.uint32),
        attributes=allocate_sparse_array(capacity + 1, TASK_ATTRIBUTES_DTYPE),
    )


def grow_buckets(table: TaskTable) -> TaskTable:
    """Return `table`, with a larger bucket array if its peak entry count requires one.

    Each collision costs a mispredicted branch, so the load factor is kept low. The array grows on demand to
    keep its cache footprint small.
    """
    peak_entry_count = int(table.entries["max_allocated_index"][0])
    bucket_count = _MIN_BUCKETS_PER_ENTRY << peak_entry_count.bit_length()
    bucket_count = min(max(bucket_count, MIN_BUCKET_COUNT), MAX_BUCKET_COUNT)
    if len(table.buckets) < bucket_count:
        table = table._replace(buckets=np.zeros(bucket_count, np.uint32))
        _fill_buckets(table)
    return table


def get_used_entries(table: TaskTable) -> Array:
    return table.entries[: table.entries["max_allocated_index"][0] + 1]


@inline
def compute_bucket(table: TaskTable, key: int, epoch: int) -> int:
    # The high half of `key` is the task id, which increases. Each run of 256 consecutive ids maps to
    # consecutive buckets, for cache locality. The other bits are hashed.
    hash_value = uint64((key & ~_TASK_LOW_BYTE_MASK) + (epoch << 16)) * uint64(_HASH_MULTIPLIER)
    return ((hash_value >> uint64(_HASH_SHIFT)) + uint64(key >> 32)) & uint64(len(table.buckets) - 1)


@inline
def find_entry(table: TaskTable, bucket: int, key: int, epoch: int) -> int:
    index = table.buckets[bucket]
    while index and unlikely(table.entries[index]["key"] != key or table.entries[index]["epoch"] != epoch):
        index = table.entries[index]["next_in_bucket"]
    return uint32(index)


@inline
def prefetch_next_bucket(table: TaskTable, bucket: int) -> None:
    """Prefetch the entry in the following bucket, which is most likely the stream's next task."""
    prefetch(table.entries, int64(table.buckets[(bucket + uint64(1)) & uint64(len(table.buckets) - 1)]))


@inline
def has_free_entry(table: TaskTable) -> bool:
    header = table.entries[0]
    return header["free_list_head"] != 0 or header["max_allocated_index"] + 1 < len(table.entries)  # type: ignore[no-any-return]


@inline
def allocate_entry(table: TaskTable, key: int, epoch: int, flags: int) -> int:
    """Allocate an entry that is not yet linked into a bucket. `has_free_entry(table)` must be true."""
    header = table.entries[0]
    index = header["free_list_head"]
    if unlikely(index == 0):
        header["max_allocated_index"] += 1
        index = header["max_allocated_index"]
    entry = table.entries[index]
    header["free_list_head"] = entry["next_in_bucket"]
    entry["key"] = key
    entry["epoch"] = epoch
    entry["subtask_tail"] = 0
    entry["queue_tail"] = 0
    entry["subtask_record_count"] = 0
    entry["flags"] = flags
    return uint32(index)


@inline
def link_entry(table: TaskTable, bucket: int, index: int) -> None:
    table.entries[index]["next_in_bucket"] = table.buckets[bucket]
    table.buckets[bucket] = index


@inline
def unlink_entry(table: TaskTable, bucket: int, index: int) -> None:
    entry = table.entries[index]
    previous_index = table.buckets[bucket]
    if unlikely(previous_index != index):
        while table.entries[previous_index]["next_in_bucket"] != index:
            previous_index = table.entries[previous_index]["next_in_bucket"]
        table.entries[previous_index]["next_in_bucket"] = entry["next_in_bucket"]
    else:
        table.buckets[bucket] = entry["next_in_bucket"]


@inline
def get_entry_bucket(table: TaskTable, index: int) -> int:
    return compute_bucket(table, table.entries[index]["key"], table.entries[index]["epoch"])


@inline
def free_entry(table: TaskTable, index: int) -> None:
    """Free an unlinked entry. Its fields, except `flags` and `next_in_bucket`, stay until it is reused."""
    table.entries[index]["flags"] = 0
    table.entries[index]["next_in_bucket"] = table.entries[0]["free_list_head"]
    table.entries[0]["free_list_head"] = index


@inline
def append_to_list(table: TaskTable, tail_index: int, new_index: int) -> int:
    """Append `new_index` to the list at `tail_index`, which is 0 if empty, and return the new tail."""
    table.entries[new_index]["next_in_queue"] = (
        table.entries[tail_index]["next_in_queue"] if tail_index else new_index
    )
    if tail_index:
        table.entries[tail_index]["next_in_queue"] = new_index
    return new_index


@inline
def remove_list_head(table: TaskTable, tail_index: int) -> int:
    """Free the first entry of the list at `tail_index`. Return the tail, or 0 if the list is now empty."""
    head_index = table.entries[tail_index]["next_in_queue"]
    table.entries[tail_index]["next_in_queue"] = table.entries[head_index]["next_in_queue"]
    free_entry(table, head_index)
    return uint32(0 if head_index == tail_index else tail_index)


@kernel(TASK_TABLE_TYPE)
def _fill_buckets(table: TaskTable) -> None:
    for index in range(1, table.entries[0]["max_allocated_index"] + 1):
        if table.entries[index]["flags"] & FLAG_IN_BUCKET:
            link_entry(table, get_entry_bucket(table, uint32(index)), uint32(index))


def get_name_columns(table: TaskTable) -> list[Array]:
    """Return writable views of all name ids in the table, after clearing those of free entries."""
    entries = get_used_entries(table)[1:]
    columns = [entries[field] for field in ("name", "kernel", "type")]
    for column in columns:
        column[entries["flags"] & FLAG_ALLOCATED == 0] = 0
    return columns


def sort_entries_by_age(table: TaskTable, open_flag: int) -> tuple[Array, Array]:
    """Return entry indexes and their `last_used_position`, oldest first.

    `open_flag` is FLAG_OPEN to select open tasks, or 0 to select registrations.
    """
    entries = get_used_entries(table)
    indexes = np.flatnonzero(entries["flags"] & (FLAG_IN_BUCKET | FLAG_OPEN) == FLAG_IN_BUCKET | open_flag)
    indexes = indexes[entries["last_used_position"][indexes].argsort()]
    return indexes, entries["last_used_position"][indexes]


def find_eviction_threshold(table: TaskTable, open_flag: int) -> int:
    """Return the position below which the oldest quarter of the entries selected by `open_flag` were used.

    Evicting in bulk avoids maintaining an LRU order for every record.
    """
    _, positions = sort_entries_by_age(table, open_flag)
    if len(positions) == 0:
        return 0
    return int(positions[(len(positions) - 1) // 4]) + 1
