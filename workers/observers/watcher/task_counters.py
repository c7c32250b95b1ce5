"""Counts one channel's completed tasks between summaries.

Names stay encoded, and a summary identifies each by its FNV-1a hash. The watcher always runs, and decoding
each batch's names would cost more than all of its other work.
"""

import numpy as np

from tasktap import TaskBatch
from tasktap.jit.compiler import Array, inline, int64, kernel, make_array_type
from tasktap.schemas.limits import MIB
from tasktap.schemas.summaries import (
    KERNEL_TOTAL_DTYPE,
    MAX_SUMMARY_KERNELS,
    MAX_SUMMARY_NAME_CHARACTERS,
    CompletedTaskStats,
    TaskRef,
)
from tasktap.schemas.wire import Kind
from tasktap.workers.stats.row_counts import KIND_COUNT, READONLY_ROWS_TYPE, get_row_kind, is_timed_task
from tasktap.workers.stats.string_table import (
    READONLY_BYTES_TYPE,
    STRING_TABLE_TYPE,
    StringTable,
    StringTableArrays,
    find_string,
    intern_string,
)

MAX_COUNTED_NAMES = 1024
MAX_COUNTED_NAME_BYTES = 4 * MIB
# Entry 0 is for all names that do not fit in the string table, and entry n + 1 is for its string n.
_OVERFLOW_ENTRY = 0
_NAME_ENTRY_DTYPE = np.dtype(
    [
        ("hash", "i8"),  # See `_compute_summary_hash`.
        ("completion_count", "i8"),  # Tasks of any kind, since the table was last cleared.
        ("count", "i8"),  # This and `total_ns` cover the compute tasks since the last summary.
        ("total_ns", "f8"),
        ("weight", "f8"),  # An exponentially decaying sum of `total_ns`.
    ]
)
_STREAM_SLOT_COUNT = 1021  # Streams that map to one slot overwrite each other.
_STREAM_ENTRY_DTYPE = np.dtype([("stream", "i8"), ("start_ns", "i8")])
_TOTALS_DTYPE = np.dtype(
    [
        ("counts", "i8", KIND_COUNT),
        ("longest_ns", "i8", KIND_COUNT),
        ("compute_count_since_communication", "i8"),
    ]
)
_READONLY_OFFSETS_TYPE = make_array_type("u4").copy(readonly=True)
_FNV_OFFSET_BASIS = 0x811C9DC5
_FNV_PRIME = 0x01000193
_WEIGHT_DECAY = 0.9


@inline
def _compute_summary_hash(name: Array) -> int:
    """Return the 32-bit FNV-1a hash of `name`, or 1 if that is 0. Fleet summaries carry this value."""
    name_hash = _FNV_OFFSET_BASIS
    for offset in range(len(name)):
        name_hash = (name_hash ^ int64(name[offset])) * _FNV_PRIME & 0xFFFFFFFF
    return max(name_hash, 1)


@kernel(STRING_TABLE_TYPE, READONLY_BYTES_TYPE)
def _find_name_entry(names: StringTableArrays, name: Array) -> int:
    """Return the entry index of `name`, or `_OVERFLOW_ENTRY` if it has none."""
    return find_string(names, name) + 1


@kernel(
    READONLY_ROWS_TYPE,
    _READONLY_OFFSETS_TYPE,
    READONLY_BYTES_TYPE,
    make_array_type("i4"),
    make_array_type(_TOTALS_DTYPE),
    make_array_type(_STREAM_ENTRY_DTYPE),
    STRING_TABLE_TYPE,
    make_array_type(_NAME_ENTRY_DTYPE),
)
def _count_tasks(
    rows: Array,
    offsets: Array,
    text: Array,
    entry_cache: Array,
    totals_array: Array,
    stream_table: Array,
    names: StringTableArrays,
    name_entries: Array,
) -> int:
    """Count the timed tasks of `rows`. Return the index of the last that is not a wait, or -1.

    `entry_cache` must be zeroed. It stores 1 + the index in `name_entries` of each of the batch's names.
    """
    totals = totals_array[0]
    last_task_index = -1
    for index in range(len(rows)):
        row = rows[index]
        if not is_timed_task(row):
            continue
        kind = get_row_kind(row)
        name_index = int64(row["name"])
        duration_ns = row["end_ns"] - row["start_ns"]
        totals["counts"][kind] += 1
        totals["longest_ns"][kind] = max(totals["longest_ns"][kind], duration_ns)
        if kind == Kind.COMPUTE.value:
            totals["compute_count_since_communication"] += 1
        elif kind == Kind.COMMUNICATION.value:
            totals["compute_count_since_communication"] = 0
        if kind != Kind.SYNC.value:
            last_task_index = index
        stream_entry = stream_table[row["stream"] % np.uint32(_STREAM_SLOT_COUNT)]
        stream_entry["stream"] = row["stream"]
        stream_entry["start_ns"] = row["start_ns"]
        # An unnamed task has only a type, which many kernels share.
        if not 0 < name_index < len(entry_cache):
            continue
        if entry_cache[name_index] == 0:
            name = text[offsets[name_index] : offsets[name_index + 1]]
            entry_index = intern_string(names, name) + 1
            if name_entries[entry_index]["hash"] == 0:
                name_entries[entry_index]["hash"] = _compute_summary_hash(name)
            entry_cache[name_index] = 1 + entry_index
        entry = name_entries[entry_cache[name_index] - 1]
        entry["completion_count"] += 1
        if kind == Kind.COMPUTE.value:
            entry["count"] += 1
            entry["total_ns"] += duration_ns
    return last_task_index


def make_task_ref(batch: TaskBatch, index: int) -> TaskRef:
    row = batch.to_numpy()[index]
    return TaskRef(
        stream=int(row["stream"]),
        task=int(row["task"]),
        name=batch.get_name(row["name"] or row["type"])[:MAX_SUMMARY_NAME_CHARACTERS],
        kernel=batch.get_name(row["kernel"])[:MAX_SUMMARY_NAME_CHARACTERS],
        start_ns=int(row["start_ns"]),
        is_copy=bool(row["kind"] == Kind.COPY),
    )


def merge_completed_stats(earlier: CompletedTaskStats, later: CompletedTaskStats) -> CompletedTaskStats:
    return CompletedTaskStats(
        task_count=earlier.task_count + later.task_count,
        compute_count=earlier.compute_count + later.compute_count,
        communication_count=earlier.communication_count + later.communication_count,
        compute_count_since_communication=later.compute_count_since_communication,
        longest_work_ns=max(earlier.longest_work_ns, later.longest_work_ns),
        longest_wait_ns=max(earlier.longest_wait_ns, later.longest_wait_ns),
        last_task=later.last_task or earlier.last_task,
        kernels=earlier.kernels + later.kernels,
    )


class TaskCounters:
    def __init__(self, compute_count_since_communication: int = 0) -> None:
        self._totals = np.zeros(1, _TOTALS_DTYPE)
        self._totals["compute_count_since_communication"] = compute_count_since_communication
        self._stream_table = np.zeros(_STREAM_SLOT_COUNT, _STREAM_ENTRY_DTYPE)
        self._names = StringTable(MAX_COUNTED_NAMES, MAX_COUNTED_NAME_BYTES)
        self._name_entries = np.zeros(MAX_COUNTED_NAMES + 1, _NAME_ENTRY_DTYPE)
        self._last_task: TaskRef | None = None

    def add_batch(self, batch: TaskBatch) -> None:
        offsets, text = batch.get_encoded_names()
        entry_cache = np.zeros(len(offsets) - 1, np.int32)
        last_task_index = _count_tasks(
            batch.to_numpy(),
            offsets,
            text,
            entry_cache,
            self._totals,
            self._stream_table,
            self._names.arrays,
            self._name_entries,
        )
        if last_task_index >= 0:
            self._last_task = make_task_ref(batch, last_task_index)

    def pop_totals(self) -> CompletedTaskStats:
        totals = self._totals[0]
        counts = totals["counts"].tolist()
        longest_ns = totals["longest_ns"].tolist()
        totals["counts"] = 0
        totals["longest_ns"] = 0
        last_task = self._last_task
        self._last_task = None
        return CompletedTaskStats(
            task_count=sum(counts) - counts[Kind.SYNC],
            compute_count=counts[Kind.COMPUTE],
            communication_count=counts[Kind.COMMUNICATION],
            compute_count_since_communication=int(totals["compute_count_since_communication"]),
            longest_work_ns=max(longest_ns[Kind.COMPUTE], longest_ns[Kind.COPY], longest_ns[Kind.OTHER]),
            longest_wait_ns=max(longest_ns[Kind.COMMUNICATION], longest_ns[Kind.SYNC]),
            last_task=last_task,
            kernels=self._pop_kernel_totals() if counts[Kind.COMPUTE] else b"",
        )

    def has_later_completion(self, task: TaskRef, offset_ns: int = 0) -> bool:
        """Return whether a task that started after `task` has completed on its stream.

        `offset_ns` has been subtracted from the times of completed tasks, but not from that of `task`.
        """
        stream, start_ns = self._stream_table[task.stream % _STREAM_SLOT_COUNT].item()
        return bool(stream == task.stream and start_ns > task.start_ns - offset_ns)

    def get_completion_count(self, name: str, stream: int) -> int:
        """Return how many tasks called `name` have completed.

        If `name` is empty or may be in the overflow entry, return 1 if any task has completed on `stream`,
        else 0.
        """
        if name:
            entry_index = _find_name_entry(self._names.arrays, np.frombuffer(name.encode(), np.uint8))
            completion_count = int(self._name_entries["completion_count"][entry_index])
            if entry_index != _OVERFLOW_ENTRY or completion_count == 0:
                return completion_count
        slot = self._stream_table[stream % _STREAM_SLOT_COUNT]
        return int(slot["stream"] == stream and slot["start_ns"] > 0)

    def _pop_kernel_totals(self) -> bytes:
        entries = self._name_entries[: len(self._names) + 1]
        # Kernels are ranked by decayed time and then by hash, so that peers select the same ones in every
        # summary.
        entries["weight"] = _WEIGHT_DECAY * entries["weight"] + entries["total_ns"]
        used_indexes = 1 + np.flatnonzero(entries["count"][1:])
        ranking = np.lexsort((entries["hash"][used_indexes], -entries["weight"][used_indexes]))
        selected_entries = entries[used_indexes[ranking[:MAX_SUMMARY_KERNELS]]]
        kernels = selected_entries[["hash", "count", "total_ns"]].astype(KERNEL_TOTAL_DTYPE)
        # Most time is in the overflow entry, so the table is full of an earlier job's names.
        if 2 * entries["total_ns"][_OVERFLOW_ENTRY] > entries["total_ns"].sum():
            entries[:] = 0
            self._names = StringTable(MAX_COUNTED_NAMES, MAX_COUNTED_NAME_BYTES)
        entries["count"] = 0
        entries["total_ns"] = 0
        return kernels.tobytes()
