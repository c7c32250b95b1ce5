"""Converts recorded rows to entries from which the assembler rebuilds the same rows, in the same order."""

import numpy as np

from tasktap.jit.compiler import Array, StructElement, inline, kernel, make_array_type
from tasktap.schemas.attributes import NO_VALUE
from tasktap.schemas.feed import FEED_ENTRY_DTYPE, EntryType
from tasktap.schemas.wire import NO_SUBTASK, NO_TIME

RECORDED_ROW_DTYPE = np.dtype(
    [("start_ns", "i8"), ("end_ns", "i8"), ("subtask", "i4"), ("kind", "u4")]
    + [(name, "u4") for name in ("stream", "task", "name", "kernel", "type")]
)
_MAX_ENTRIES_PER_ROW = 3  # A registration, a begin and an end.


def convert_rows_to_entries(rows: Array) -> Array:
    entries = np.empty(_MAX_ENTRIES_PER_ROW * len(rows), FEED_ENTRY_DTYPE)
    return entries[: _expand_rows(rows, entries)]


def convert_attributes_to_entries(row_values: Array, rows: Array, entries: Array) -> Array:
    """Return the `attribute_values` for `write_entries`. `row_values` has the shape (rows, attributes)."""
    entry_values = np.full((len(entries), row_values.shape[1]), NO_VALUE)
    if entry_values.size:
        # Each task has exactly one entry that registers it: REGISTER or COMPLETE_TASK.
        is_registration = entries["entry_type"] >= EntryType.REGISTER
        entry_values[is_registration] = row_values[rows["subtask"] == NO_SUBTASK]
    return entry_values.ravel()


@inline
def _append_entry(entries: Array, entry_count: int, entry_type: int, row: StructElement) -> int:
    """Write `entries[entry_count]`, and return the new entry count."""
    entry = entries[entry_count]
    entry["start_ns"] = row["start_ns"]
    entry["end_ns"] = row["end_ns"]
    entry["entry_type"] = entry_type
    entry["stream"] = row["stream"]
    entry["task"] = row["task"]
    entry["subtask"] = max(row["subtask"], 0)
    entry["name"] = row["name"]
    entry["kernel"] = row["kernel"]
    entry["type"] = row["type"]
    entry["kind"] = row["kind"]
    return entry_count + 1


@kernel(make_array_type(RECORDED_ROW_DTYPE), make_array_type(FEED_ENTRY_DTYPE))
def _expand_rows(rows: Array, entries: Array) -> int:
    """Fill `entries`, and return their count. In `rows`, each task is followed by its subtasks."""
    entry_count = 0
    task_index = 0
    for index, row in enumerate(rows):
        is_task = row["subtask"] == NO_SUBTASK
        is_last_row_of_task = index + 1 == len(rows) or rows[index + 1]["subtask"] == NO_SUBTASK
        if is_task and is_last_row_of_task and 0 < row["start_ns"] <= row["end_ns"]:
            entry_count = _append_entry(entries, entry_count, EntryType.COMPLETE_TASK.value, row)
            continue
        if is_task:
            task_index = index
            entry_count = _append_entry(entries, entry_count, EntryType.REGISTER.value, row)
        if row["start_ns"] != NO_TIME:
            entry_type = EntryType.BEGIN.value if is_task else EntryType.SUBTASK_BEGIN.value
            entry_count = _append_entry(entries, entry_count, entry_type, row)
        if row["end_ns"] != NO_TIME and not is_task:
            entry_count = _append_entry(entries, entry_count, EntryType.SUBTASK_END.value, row)
        if is_last_row_of_task:  # An end whose time is NO_TIME publishes the task as unfinished.
            entry_count = _append_entry(entries, entry_count, EntryType.END.value, rows[task_index])
    return entry_count
