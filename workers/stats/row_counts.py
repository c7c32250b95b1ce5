"""Classifies the rows of a batch by whether they have valid times, and counts each class."""

from dataclasses import dataclass, field

import numpy as np

from tasktap.jit.compiler import Array, StructElement, inline, kernel, make_array_type
from tasktap.schemas.wire import KIND_NAMES, NO_SUBTASK, ROW_DTYPE, Kind, Status

READONLY_ROWS_TYPE = make_array_type(ROW_DTYPE).copy(readonly=True)  # The type of `TaskBatch.to_numpy()`.
KIND_COUNT = len(KIND_NAMES)
MAX_TIME_NS = 2**63 - 1

# Indexes into the output of `_count_rows`, which starts with the timed task count of each kind.
_UNFINISHED_INDEX = KIND_COUNT
_NO_START_INDEX = KIND_COUNT + 1
_INVALID_INDEX = KIND_COUNT + 2
_FIRST_START_INDEX = KIND_COUNT + 3
_LAST_END_INDEX = KIND_COUNT + 4


@inline
def has_valid_times(row: StructElement) -> bool:
    """A profiler reports a failed measurement as a time of zero, or as an end before the start."""
    # This uses `&` instead of `and`, so that the per-row loops have no branch here.
    is_ordered = (row["start_ns"] > 0) & (row["end_ns"] >= row["start_ns"])
    return (row["status"] == Status.OK.value) & is_ordered  # type: ignore[no-any-return]


@inline
def is_timed_task(row: StructElement) -> bool:
    return has_valid_times(row) & (row["subtask"] == NO_SUBTASK)  # type: ignore[no-any-return]


@inline
def get_row_kind(row: StructElement) -> int:
    return min(row["kind"], Kind.OTHER.value)


@kernel(READONLY_ROWS_TYPE, make_array_type("i8"))
def _count_rows(rows: Array, counts: Array) -> None:
    first_ns = MAX_TIME_NS
    last_ns = 0
    for row in rows:
        if is_timed_task(row):
            counts[get_row_kind(row)] += 1
            first_ns = min(first_ns, row["start_ns"])
            last_ns = max(last_ns, row["end_ns"])
        elif row["subtask"] != NO_SUBTASK:
            continue
        elif row["status"] == Status.UNFINISHED.value:
            counts[_UNFINISHED_INDEX] += 1
        else:
            counts[_NO_START_INDEX if row["status"] == Status.NO_START.value else _INVALID_INDEX] += 1
    counts[_FIRST_START_INDEX] = first_ns
    counts[_LAST_END_INDEX] = last_ns


@kernel(READONLY_ROWS_TYPE, make_array_type("i8"))
def _find_time_range(rows: Array, time_range: Array) -> None:
    first_ns = MAX_TIME_NS
    last_ns = 0
    for row in rows:
        is_timed = is_timed_task(row)
        first_ns = min(first_ns, row["start_ns"] if is_timed else MAX_TIME_NS)
        last_ns = max(last_ns, row["end_ns"] if is_timed else 0)
    time_range[0] = first_ns
    time_range[1] = last_ns


def find_time_range(rows: Array) -> tuple[int, int]:
    """Return `first_start_ns` and `last_end_ns` of `RowCounts.from_rows(rows)`, at a lower cost."""
    time_range = np.empty(2, np.int64)
    _find_time_range(rows, time_range)
    return int(time_range[0]), int(time_range[1])


@dataclass
class RowCounts:
    """Task counts by class. Each task is in exactly one of the four classes."""

    timed_counts: list[int] = field(default_factory=lambda: [0] * KIND_COUNT)  # By `Kind`.
    unfinished_count: int = 0
    no_start_count: int = 0
    invalid_count: int = 0
    first_start_ns: int = MAX_TIME_NS  # This and `last_end_ns` cover only the timed tasks.
    last_end_ns: int = 0

    @classmethod
    def from_rows(cls, rows: Array) -> RowCounts:
        counts = np.zeros(_LAST_END_INDEX + 1, np.int64)
        _count_rows(rows, counts)
        values = counts.tolist()
        return cls(
            timed_counts=values[:KIND_COUNT],
            unfinished_count=values[_UNFINISHED_INDEX],
            no_start_count=values[_NO_START_INDEX],
            invalid_count=values[_INVALID_INDEX],
            first_start_ns=values[_FIRST_START_INDEX],
            last_end_ns=values[_LAST_END_INDEX],
        )

    @property
    def task_count(self) -> int:
        return sum(self.timed_counts) + self.unfinished_count + self.no_start_count + self.invalid_count

    def add_counts(self, other: RowCounts) -> None:
        self.timed_counts = [
            count + other_count
            for count, other_count in zip(self.timed_counts, other.timed_counts, strict=True)
        ]
        self.unfinished_count += other.unfinished_count
        self.no_start_count += other.no_start_count
        self.invalid_count += other.invalid_count
        self.first_start_ns = min(self.first_start_ns, other.first_start_ns)
        self.last_end_ns = max(self.last_end_ns, other.last_end_ns)
