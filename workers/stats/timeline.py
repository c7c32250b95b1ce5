"""The union of tasks' time intervals, in bounded memory, for any order of arrival.

A timeline is a sorted list of disjoint intervals. The newest are exact: busy from start to end. Older ones
are merged into coarse intervals, which store how much of their time was busy, but not when. The total stays
exact unless a late task starts or ends inside a coarse interval. That interval's busy time is then assumed to
be uniform, and the maximum error is added to `uncertain_ns`.
"""

import threading
from collections.abc import Iterable

import numpy as np

from tasktap.jit.compiler import INT64_TYPE, Array, inline, int64, kernel, make_array_type
from tasktap.schemas.wire import Kind
from tasktap.shm.memory import allocate_sparse_array
from tasktap.workers.stats.row_counts import MAX_TIME_NS, READONLY_ROWS_TYPE, get_row_kind, is_timed_task

BUSY_TASK_KINDS = (Kind.COMPUTE, Kind.COMMUNICATION, Kind.COPY, Kind.OTHER)  # All except waits.
DEFAULT_EXACT_INTERVALS = 1 << 13
MAX_EXACT_INTERVALS = 1 << 16
RETAINED_IDLE_GAP_COUNT = 256  # This many of the longest gaps are never merged into a coarse interval.

_INTERVAL_DTYPE = np.dtype([("start_ns", "i8"), ("end_ns", "i8"), ("busy_ns", "i8")])
_INTERVALS_TYPE = make_array_type(_INTERVAL_DTYPE)
_HEADER_DTYPE = np.dtype([("interval_count", "i8"), ("busy_ns", "i8"), ("uncertain_ns", "i8")])
_MAX_CHUNK_ROWS = 1 << 13  # Each row can add two intervals, by splitting a coarse one.
# Where `serialize_intervals` starts a new coarse interval, as distances from the end of the list.
_SERIALIZED_BOUNDARIES = np.unique(np.geomspace(1, 3 * MAX_EXACT_INTERVALS, 128).astype(np.int64))[::-1]
_MAX_MOVES_PER_ROW = 16  # Beyond this, sorting is cheaper than insertion.


class _ScratchBuffers(threading.local):
    def __init__(self) -> None:
        self.new_intervals = allocate_sparse_array(_MAX_CHUNK_ROWS, _INTERVAL_DTYPE)
        self.merged_intervals = allocate_sparse_array(_compute_capacity(MAX_EXACT_INTERVALS), _INTERVAL_DTYPE)


def _compute_capacity(exact_interval_count: int) -> int:
    return 3 * exact_interval_count + 2 * _MAX_CHUNK_ROWS


_scratch_buffers = _ScratchBuffers()


@inline
def _set_interval(intervals: Array, index: int, start_ns: int, end_ns: int, busy_ns: int) -> None:
    interval = intervals[index]
    interval["start_ns"] = start_ns
    interval["end_ns"] = end_ns
    interval["busy_ns"] = busy_ns


@inline
def _move_intervals(source: Array, source_index: int, target: Array, target_index: int, count: int) -> None:
    for step in range(count):
        offset = count - 1 - step if target_index > source_index else step  # The two ranges may overlap.
        interval = source[source_index + offset]
        _set_interval(
            target, target_index + offset, interval["start_ns"], interval["end_ns"], interval["busy_ns"]
        )


@kernel(READONLY_ROWS_TYPE, INT64_TYPE, INT64_TYPE, _INTERVALS_TYPE)
def _compute_union(rows: Array, kind_mask: int, earliest_ns: int, new_intervals: Array) -> int:
    """Write the union of `rows` to `new_intervals`, and return its length.

    Return -1 if `rows` are too far from being sorted by end time for an insertion sort.
    """
    count = 0
    remaining_moves = _MAX_MOVES_PER_ROW * len(rows)
    for row in rows:
        start_ns = max(row["start_ns"], earliest_ns)
        end_ns = row["end_ns"]
        if not (is_timed_task(row) and kind_mask >> get_row_kind(row) & 1 and end_ns > start_ns):
            continue
        stop_index = count
        while stop_index and new_intervals[stop_index - 1]["start_ns"] > end_ns:
            stop_index -= 1
        insert_index = stop_index
        while insert_index and new_intervals[insert_index - 1]["end_ns"] >= start_ns:
            insert_index -= 1
            start_ns = min(start_ns, new_intervals[insert_index]["start_ns"])
            end_ns = max(end_ns, new_intervals[insert_index]["end_ns"])
        if stop_index < count:
            remaining_moves -= count - stop_index
            if remaining_moves < 0:
                return -1
            _move_intervals(new_intervals, stop_index, new_intervals, insert_index + 1, count - stop_index)
        _set_interval(new_intervals, insert_index, start_ns, end_ns, end_ns - start_ns)
        count += insert_index + 1 - stop_index
    return count


@inline
def _append_interval(intervals: Array, count: int, start_ns: int, end_ns: int, busy_ns: int) -> int:
    """Append an interval, or extend the last if both are exact and adjacent. Return the new `count`."""
    if count and intervals[count - 1]["end_ns"] == start_ns:
        last_interval = intervals[count - 1]
        if last_interval["busy_ns"] + busy_ns == end_ns - last_interval["start_ns"]:
            last_interval["end_ns"] = end_ns
            last_interval["busy_ns"] = last_interval["busy_ns"] + busy_ns
            return count
    _set_interval(intervals, count, start_ns, end_ns, busy_ns)
    return count + 1


@inline
def _trim_interval_start(intervals: Array, index: int, new_start_ns: int) -> int:
    """Move the start of `intervals[index]` to `new_start_ns`, and return the busy time that is removed."""
    interval = intervals[index]
    trimmed_ns = new_start_ns - interval["start_ns"]
    span_ns = interval["end_ns"] - interval["start_ns"]
    busy_ns = interval["busy_ns"]
    trimmed_busy_ns = int64(busy_ns * (trimmed_ns / span_ns) + 0.5)
    trimmed_busy_ns = max(min(trimmed_busy_ns, trimmed_ns, busy_ns), busy_ns - (span_ns - trimmed_ns))
    interval["start_ns"] = new_start_ns
    interval["busy_ns"] = busy_ns - trimmed_busy_ns
    return trimmed_busy_ns


@kernel(_INTERVALS_TYPE, make_array_type(_HEADER_DTYPE), _INTERVALS_TYPE, _INTERVALS_TYPE)
def _merge_intervals(
    intervals: Array, header_array: Array, new_intervals: Array, merged_intervals: Array
) -> None:
    """Merge the sorted `new_intervals` into `intervals`. `merged_intervals` is scratch space."""
    header = header_array[0]
    old_count = header["interval_count"]
    first_index = old_count
    while first_index and intervals[first_index - 1]["end_ns"] >= new_intervals[0]["start_ns"]:
        first_index -= 1
    old_index = first_index
    merged_count = 0
    for new_interval in new_intervals:
        start_ns = new_interval["start_ns"]
        end_ns = new_interval["end_ns"]
        added_ns = new_interval["busy_ns"]
        while old_index < old_count and intervals[old_index]["start_ns"] < end_ns:
            old_start_ns = intervals[old_index]["start_ns"]
            old_end_ns = intervals[old_index]["end_ns"]
            busy_ns = intervals[old_index]["busy_ns"]
            if old_end_ns <= start_ns:
                merged_count = _append_interval(
                    merged_intervals, merged_count, old_start_ns, old_end_ns, busy_ns
                )
                old_index += 1
                continue
            if old_start_ns < start_ns or old_end_ns > end_ns:
                overlap_ns = min(old_end_ns, end_ns) - max(old_start_ns, start_ns)
                header["uncertain_ns"] += min(overlap_ns, busy_ns, old_end_ns - old_start_ns - busy_ns)
            if old_start_ns < start_ns:
                merged_count = _append_interval(
                    merged_intervals,
                    merged_count,
                    old_start_ns,
                    start_ns,
                    _trim_interval_start(intervals, old_index, start_ns),
                )
            if old_end_ns > end_ns:
                added_ns -= _trim_interval_start(intervals, old_index, end_ns)
            else:
                added_ns -= intervals[old_index]["busy_ns"]
                old_index += 1
        merged_count = _append_interval(
            merged_intervals, merged_count, start_ns, end_ns, new_interval["busy_ns"]
        )
        header["busy_ns"] += added_ns
    _move_intervals(intervals, old_index, intervals, first_index + merged_count, old_count - old_index)
    _move_intervals(merged_intervals, 0, intervals, first_index, merged_count)
    header["interval_count"] = first_index + merged_count + old_count - old_index


@kernel(_INTERVALS_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE)
def _coarsen_intervals(intervals: Array, exact_count: int, resolution: int, max_merged_gap_ns: int) -> int:
    """Merge intervals other than the last `exact_count`, and return the new interval count.

    A coarse interval contains at most 1/`resolution` as much idle time as has passed since its end. Any two
    neighbours together contain more, so their count grows with the logarithm of the total idle time.
    """
    idle_ns = intervals[len(intervals) - 1]["end_ns"] - intervals[0]["start_ns"]
    for interval in intervals:
        idle_ns -= interval["busy_ns"]
    count = 0
    busy_before_ns = 0
    for index in range(len(intervals) - exact_count):
        interval = intervals[index]
        last_interval = intervals[max(count - 1, 0)]
        busy_before_ns += interval["busy_ns"]
        idle_since_ns = idle_ns - (interval["end_ns"] - intervals[0]["start_ns"] - busy_before_ns)
        busy_ns = last_interval["busy_ns"] + interval["busy_ns"]
        is_within_resolution = (
            interval["end_ns"] - last_interval["start_ns"] - busy_ns <= idle_since_ns // resolution
        )
        if (
            count
            and is_within_resolution
            and interval["start_ns"] - last_interval["end_ns"] <= max_merged_gap_ns
        ):
            last_interval["end_ns"] = interval["end_ns"]
            last_interval["busy_ns"] = busy_ns
        else:
            _set_interval(intervals, count, interval["start_ns"], interval["end_ns"], interval["busy_ns"])
            count += 1
    _move_intervals(intervals, len(intervals) - exact_count, intervals, count, exact_count)
    return count + exact_count


class BusyTimeline:
    """The times at which tasks of the given kinds were running. Subtasks are ignored."""

    def __init__(
        self, kinds: Iterable[Kind] = BUSY_TASK_KINDS, exact_interval_count: int = DEFAULT_EXACT_INTERVALS
    ) -> None:
        if not 4 * RETAINED_IDLE_GAP_COUNT <= exact_interval_count <= MAX_EXACT_INTERVALS:
            raise ValueError(
                f"exact_interval_count={exact_interval_count}, "
                f"expected {4 * RETAINED_IDLE_GAP_COUNT} to {MAX_EXACT_INTERVALS}"
            )
        self._kind_mask = sum(1 << kind for kind in set(kinds))
        self._exact_interval_count = exact_interval_count
        self._buffer = allocate_sparse_array(_compute_capacity(exact_interval_count), _INTERVAL_DTYPE)
        self._header = np.zeros(1, _HEADER_DTYPE)

    @property
    def busy_ns(self) -> int:
        """The total busy time, which never decreases."""
        return int(self._header["busy_ns"][0])

    @property
    def uncertain_ns(self) -> int:
        return int(self._header["uncertain_ns"][0])

    @property
    def _intervals(self) -> Array:
        return self._buffer[: self._header["interval_count"][0]]

    def add_rows(self, rows: Array, earliest_ns: int = 0) -> None:
        """Add the intervals of `rows`, without any part before `earliest_ns`."""
        new_intervals = _scratch_buffers.new_intervals
        for first_index in range(0, len(rows), _MAX_CHUNK_ROWS):
            chunk = rows[first_index : first_index + _MAX_CHUNK_ROWS]
            interval_count = _compute_union(chunk, self._kind_mask, earliest_ns, new_intervals)
            if interval_count < 0:
                interval_count = _compute_union(
                    chunk.take(np.argsort(chunk["end_ns"])), self._kind_mask, earliest_ns, new_intervals
                )
            if interval_count:
                _merge_intervals(
                    self._buffer,
                    self._header,
                    new_intervals[:interval_count],
                    _scratch_buffers.merged_intervals,
                )
                self._compact_intervals()

    def add_interval(self, start_ns: int, end_ns: int) -> None:
        """Add one busy interval, unless it is empty or `start_ns` is not positive."""
        if 0 < start_ns < end_ns:
            new_intervals = np.array([(start_ns, end_ns, end_ns - start_ns)], _INTERVAL_DTYPE)
            _merge_intervals(self._buffer, self._header, new_intervals, _scratch_buffers.merged_intervals)
            self._compact_intervals()

    def get_intervals(self) -> list[tuple[int, int]]:
        """Return the start and end time of each interval."""
        return self._intervals[["start_ns", "end_ns"]].tolist()  # type: ignore[no-any-return]

    def get_cumulative_busy_ns(self, times_ns: Array) -> Array:
        """Return the total busy time before each of `times_ns`."""
        intervals = self._intervals
        if not len(intervals):
            return np.zeros(len(times_ns), np.int64)
        indexes = np.minimum(np.searchsorted(intervals["end_ns"], times_ns), len(intervals) - 1)
        enclosing = intervals[indexes]
        later_fractions = np.clip(
            (enclosing["end_ns"] - times_ns) / (enclosing["end_ns"] - enclosing["start_ns"]), 0, 1
        )
        later_busy_ns = np.rint(enclosing["busy_ns"] * later_fractions).astype(np.int64)
        return np.cumsum(intervals["busy_ns"])[indexes] - later_busy_ns  # type: ignore[no-any-return]

    def find_longest_gaps(self, count: int, start_ns: int, end_ns: int) -> list[tuple[int, int]]:
        """Return the start and length of the `count` longest idle gaps in a time range, longest first."""
        intervals = self._intervals
        starts_ns = np.maximum(np.append(start_ns, intervals["end_ns"]), start_ns)
        lengths_ns = np.minimum(np.append(intervals["start_ns"], MAX_TIME_NS), end_ns) - starts_ns
        gap_indexes = np.flatnonzero(lengths_ns > 0)
        gap_indexes = gap_indexes[np.argsort(-lengths_ns[gap_indexes], kind="stable")[:count]]
        return list(zip(starts_ns[gap_indexes].tolist(), lengths_ns[gap_indexes].tolist(), strict=True))

    def serialize_intervals(self) -> bytes:
        """Return a few kilobytes for `restore_intervals`, in which older intervals are coarser."""
        intervals = self._intervals
        if not len(intervals):
            return b""
        first_indexes = np.append(
            0, len(intervals) - _SERIALIZED_BOUNDARIES[len(intervals) > _SERIALIZED_BOUNDARIES]
        )
        coarse_intervals = intervals[first_indexes]
        coarse_intervals["end_ns"] = intervals["end_ns"][np.append(first_indexes[1:], 0) - 1]
        coarse_intervals["busy_ns"] = np.add.reduceat(intervals["busy_ns"], first_indexes)
        return bytes(coarse_intervals.tobytes())

    def restore_intervals(self, serialized: bytes) -> None:
        intervals = np.frombuffer(serialized, _INTERVAL_DTYPE)
        self._buffer[: len(intervals)] = intervals
        self._header[0] = len(intervals), intervals["busy_ns"].sum(), 0

    def _compact_intervals(self) -> None:
        """Coarsen the old intervals until at most three times `exact_interval_count` remain."""
        resolution = self._exact_interval_count // 32
        while len(intervals := self._intervals) > 3 * self._exact_interval_count:
            gaps_ns = intervals["start_ns"][1:] - intervals["end_ns"][:-1]
            gaps_ns.partition(-RETAINED_IDLE_GAP_COUNT - 1)
            self._header["interval_count"] = _coarsen_intervals(
                intervals, self._exact_interval_count, resolution, gaps_ns[-RETAINED_IDLE_GAP_COUNT - 1]
            )
            resolution = max(resolution // 2, 1)
