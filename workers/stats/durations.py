"""Task counts, total durations and duration histograms, by name and kind."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tasktap import TaskBatch
from tasktap.jit.compiler import Array, StructElement, inline, int64, kernel, make_array_type, uint64
from tasktap.schemas.limits import MIB
from tasktap.schemas.wire import NO_SUBTASK, Kind
from tasktap.shm.memory import allocate_sparse_array
from tasktap.vendors.registry import list_vendors
from tasktap.workers.stats.row_counts import (
    KIND_COUNT,
    MAX_TIME_NS,
    READONLY_ROWS_TYPE,
    get_row_kind,
    has_valid_times,
    is_timed_task,
)
from tasktap.workers.stats.string_table import StringSpans, StringTable

OVERFLOW_KERNEL_NAME = "(other)"  # The entry of all names beyond the limit.
MAX_NAME_TEXT_BYTES = 16 * MIB

# A bucket holds the durations above the previous bound, up to and including its own. With 16 buckets per
# octave, the midpoint is within 3.2% of every duration in the bucket, and each power of two is a bound.
_BUCKET_BITS_PER_OCTAVE = 4
_OCTAVE_COUNT = 44
DURATION_BUCKET_COUNT = _OCTAVE_COUNT << _BUCKET_BITS_PER_OCTAVE
_BUCKETS_PER_OCTAVE = 1 << _BUCKET_BITS_PER_OCTAVE
_FLOAT64_MANTISSA_BITS = 52
_FLOAT64_EXPONENT_BIAS = 1023
DURATION_BUCKET_BOUNDS_NS = np.ldexp(
    _BUCKETS_PER_OCTAVE + 1 + np.arange(DURATION_BUCKET_COUNT) % _BUCKETS_PER_OCTAVE,
    np.arange(DURATION_BUCKET_COUNT) // _BUCKETS_PER_OCTAVE - _BUCKET_BITS_PER_OCTAVE,
)
DURATION_BUCKET_BOUNDS_NS[-1] = np.inf
_BUCKET_MIDPOINTS_NS = (
    np.append(1, DURATION_BUCKET_BOUNDS_NS[:-1]) + np.minimum(DURATION_BUCKET_BOUNDS_NS, 2.0**_OCTAVE_COUNT)
) / 2

DURATION_TOTALS_DTYPE = np.dtype([("count", "i8"), ("total_ns", "i8"), ("min_ns", "i8"), ("max_ns", "i8")])


class DurationSummary(NamedTuple):
    name: str
    kind: Kind
    task_count: int
    total_ns: int
    min_ns: int
    p50_ns: int
    p99_ns: int
    max_ns: int


@inline
def _get_slot_index(rows: Array, index: int) -> int:
    """Return the slot of a row's name and kind. A task with no name uses its type as the name."""
    row = rows[index]
    name_index = row["name"] if row["name"] else row["type"]
    return name_index * KIND_COUNT + get_row_kind(row)  # type: ignore[no-any-return]


@kernel(READONLY_ROWS_TYPE, make_array_type("i4"))
def _mark_used_slots(rows: Array, slots: Array) -> int:
    """Set the slot of each timed task to 1. Return -1 if a name index is out of range, else 0."""
    for index in range(len(rows)):
        if max(rows[index]["name"], rows[index]["type"]) * KIND_COUNT >= len(slots):
            return -1
        if is_timed_task(rows[index]):
            slots[_get_slot_index(rows, index)] = 1
    return 0


@inline
def _get_bucket_index(duration_ns: int) -> int:
    """Return the bucket of `duration_ns`, which is the exponent and leading mantissa bits of its float."""
    # Subtracting 1 gives the preceding float, so that each bucket includes its upper bound.
    bits = int64(np.float64(duration_ns).view(np.int64)) - 1
    biased_index = bits >> (_FLOAT64_MANTISSA_BITS - _BUCKET_BITS_PER_OCTAVE)
    return min(max(biased_index - _FLOAT64_EXPONENT_BIAS * _BUCKETS_PER_OCTAVE, 0), DURATION_BUCKET_COUNT - 1)


@inline
def _add_to_totals(entry: StructElement, count: int, total_ns: int, min_ns: int, max_ns: int) -> None:
    entry["min_ns"] = min(entry["min_ns"], min_ns) if entry["count"] else min_ns
    entry["max_ns"] = max(entry["max_ns"], max_ns)
    entry["total_ns"] = int64(min(uint64(entry["total_ns"]) + uint64(total_ns), uint64(MAX_TIME_NS)))
    entry["count"] += count


@kernel(
    READONLY_ROWS_TYPE,
    make_array_type("i4"),
    make_array_type("?"),
    make_array_type(DURATION_TOTALS_DTYPE),
    make_array_type("i8"),
)
def _add_durations(rows: Array, slots: Array, is_mixed_type: Array, totals: Array, buckets: Array) -> None:
    """Add each timed task to the entry that `slots` holds for its name and kind."""
    for index in range(len(rows)):
        row = rows[index]
        if not is_timed_task(row):
            continue
        if index + 1 < len(rows) and rows[index + 1]["subtask"] == 0:
            subtask = rows[index + 1]
            is_only_subtask = index + 2 == len(rows) or rows[index + 2]["subtask"] == NO_SUBTASK
            if is_only_subtask and is_mixed_type[subtask["type"]] and has_valid_times(subtask):
                row = subtask
        duration_ns = row["end_ns"] - row["start_ns"]
        entry_index = slots[_get_slot_index(rows, index)]
        _add_to_totals(totals[entry_index], 1, duration_ns, duration_ns, duration_ns)
        buckets[_get_bucket_index(duration_ns) * len(totals) + entry_index] += 1


@kernel(*(make_array_type(DURATION_TOTALS_DTYPE), make_array_type("i8"), make_array_type("i8")) * 2)
def _merge_entries(
    totals: Array,
    buckets: Array,
    entry_indexes: Array,
    other_totals: Array,
    other_buckets: Array,
    other_indexes: Array,
) -> None:
    for index in range(len(entry_indexes)):
        other_entry = other_totals[other_indexes[index]]
        _add_to_totals(
            totals[entry_indexes[index]],
            other_entry["count"],
            other_entry["total_ns"],
            other_entry["min_ns"],
            other_entry["max_ns"],
        )
        for bucket in range(
            _get_bucket_index(other_entry["min_ns"]), _get_bucket_index(other_entry["max_ns"]) + 1
        ):
            count = other_buckets[bucket * len(other_totals) + other_indexes[index]]
            if count:  # Adding zero would allocate a page of the sparse array.
                buckets[bucket * len(totals) + entry_indexes[index]] += count


@kernel(
    make_array_type(DURATION_TOTALS_DTYPE),
    make_array_type("i8"),
    make_array_type("i8"),
    make_array_type("i8"),
    make_array_type("i8"),
)
def _find_quantile_buckets(
    totals: Array, buckets: Array, entry_indexes: Array, ranks: Array, result_buckets: Array
) -> None:
    """For each of `entry_indexes`, find the bucket of the duration with the 1-based rank in `ranks`."""
    for index in range(len(entry_indexes)):
        bucket = _get_bucket_index(totals[entry_indexes[index]]["min_ns"]) - 1
        remaining_count = ranks[index]
        while remaining_count > 0 and bucket < DURATION_BUCKET_COUNT - 1:
            bucket += 1
            remaining_count -= buckets[bucket * len(totals) + entry_indexes[index]]
        result_buckets[index] = bucket


def _match_mixed_kernel_types(text: Array, starts: Array, ends: Array) -> Array:
    """Return whether each name `text[start:end]` is in a vendor's `mixed_kernel_types`."""
    is_mixed_type = np.zeros(len(starts), bool)
    name_lengths = ends - starts
    for vendor in list_vendors():
        for type_name in vendor.mixed_kernel_types:
            type_bytes = np.frombuffer(type_name.encode(), np.uint8)
            (name_indexes,) = (name_lengths == len(type_bytes)).nonzero()
            name_bytes = text[starts[name_indexes, None] + np.arange(len(type_bytes))]
            is_mixed_type[name_indexes] |= (name_bytes == type_bytes).all(axis=1)
    return is_mixed_type


class DurationStats:
    """One entry per name and kind, in order of arrival, after one overflow entry per kind.

    A mixed kernel is a task around one subtask. As in the vendor's tables, its duration is that of
    the subtask, which is the time on the cores. With `max_names=0`, there is only a histogram per kind.
    """

    def __init__(self, max_names: int) -> None:
        self.names = [OVERFLOW_KERNEL_NAME] * KIND_COUNT
        self.kinds = list(Kind)
        self._capacity = KIND_COUNT + max_names
        self._name_table = StringTable(max_names, MAX_NAME_TEXT_BYTES) if max_names else None
        self._totals = allocate_sparse_array(self._capacity, DURATION_TOTALS_DTYPE)
        # The layout is bucket-major, so that many names with few durations each touch few pages.
        self._buckets = allocate_sparse_array(self._capacity * DURATION_BUCKET_COUNT, np.int64)

    @property
    def totals(self) -> Array:
        return self._totals[: len(self.names)]

    @property
    def is_full(self) -> bool:
        """Whether new names go to `OVERFLOW_KERNEL_NAME`, or a total has saturated."""
        return (
            self._name_table is None
            or self._name_table.is_full
            or bool((self.totals["total_ns"] == MAX_TIME_NS).any())
        )

    @property
    def histograms(self) -> Array:
        """One row per entry, and one column per element of `DURATION_BUCKET_BOUNDS_NS`."""
        return self._buckets.reshape(DURATION_BUCKET_COUNT, -1).T[: len(self.names)]

    def add_batch(self, batch: TaskBatch) -> None:
        rows = batch.to_numpy()
        text, starts, ends = StringSpans.from_encoded_names(*batch.get_encoded_names())
        slots = np.zeros(len(starts) * KIND_COUNT, np.int32)
        if _mark_used_slots(rows, slots) < 0:
            raise ValueError(f"{batch} has a row whose name index is not below name_count={len(starts)}")
        used_slots = np.flatnonzero(slots)
        name_indexes, kinds = np.divmod(used_slots, KIND_COUNT)
        slots[used_slots] = self._intern_entries(
            StringSpans(text, starts[name_indexes], ends[name_indexes]), kinds
        )
        if len(rows) > len(batch):  # The batch has subtasks.
            is_mixed_type = _match_mixed_kernel_types(text, starts, ends)
        else:
            is_mixed_type = np.zeros(len(starts), bool)
        _add_durations(rows, slots, is_mixed_type, self._totals, self._buckets)

    def merge_stats(self, other: DurationStats) -> None:
        other_indexes = np.flatnonzero(other.totals["count"])
        if len(other_indexes):
            kinds = np.array([other.kinds[entry] for entry in other_indexes])
            entry_indexes = kinds.copy()
            is_named = other_indexes >= KIND_COUNT
            entry_indexes[is_named] = self.reserve_entries(
                [other.names[entry] for entry in other_indexes[is_named]], kinds[is_named]
            )
            _merge_entries(
                self._totals, self._buckets, entry_indexes, other._totals, other._buckets, other_indexes
            )

    def reserve_entries(self, names: Sequence[str], kinds: Array) -> Array:
        """Return the entry index of each name and kind. New ones are added until the table is full."""
        return self._intern_entries(StringSpans.from_strings(names), kinds)

    def pop_histograms(self, entries: Array, buckets_per_group: int) -> Array:
        """Return and clear the histograms of `entries`, summing each `buckets_per_group` buckets.

        Only nonzero counts are written, so that no page of the sparse array is allocated.
        """
        histograms = np.zeros((len(entries), DURATION_BUCKET_COUNT // buckets_per_group), np.int64)
        if len(entries):
            totals = self.totals[entries]
            first_bucket, last_bucket = DURATION_BUCKET_BOUNDS_NS.searchsorted(
                [totals["min_ns"].min(), totals["max_ns"].max()]
            )
            counts = self._buckets.reshape(DURATION_BUCKET_COUNT, -1)[first_bucket : last_bucket + 1]
            bucket_offsets, result_rows = np.nonzero(counts[:, entries])
            np.add.at(
                histograms,
                (result_rows, (first_bucket + bucket_offsets) // buckets_per_group),
                counts[bucket_offsets, entries[result_rows]],
            )
            counts[bucket_offsets, entries[result_rows]] = 0
        return histograms

    def get_summaries(
        self, max_count: int | None = None, excluded_kind: Kind | None = None
    ) -> list[DurationSummary]:
        """Return up to `max_count` entries that have tasks, by descending total duration."""
        sorted_indexes = np.argsort(-self.totals["total_ns"], kind="stable")
        is_selected = (self.totals["count"] > 0) & (np.array(self.kinds) != excluded_kind)
        entry_indexes = sorted_indexes[is_selected[sorted_indexes]][:max_count]
        entries = zip(
            entry_indexes.tolist(),
            self.totals[entry_indexes].tolist(),
            self._estimate_percentile_ns(entry_indexes, 50).tolist(),
            self._estimate_percentile_ns(entry_indexes, 99).tolist(),
            strict=True,
        )
        return [
            DurationSummary(
                name=self.names[index],
                kind=self.kinds[index],
                task_count=task_count,
                total_ns=total_ns,
                min_ns=min_ns,
                p50_ns=p50_ns,
                p99_ns=p99_ns,
                max_ns=max_ns,
            )
            for index, (task_count, total_ns, min_ns, max_ns), p50_ns, p99_ns in entries
        ]

    def _estimate_percentile_ns(self, entry_indexes: Array, percent: int) -> Array:
        """Return the midpoint of each entry's bucket at `percent`, or its exact minimum or maximum."""
        totals = self.totals[entry_indexes]
        ranks = -(-totals["count"] * percent // 100)  # Rounded up.
        buckets = np.empty_like(entry_indexes)
        _find_quantile_buckets(self._totals, self._buckets, entry_indexes, ranks, buckets)
        midpoints_ns = np.rint(_BUCKET_MIDPOINTS_NS[buckets]).astype(np.int64)
        estimates_ns = np.where(
            ranks == 1, totals["min_ns"], midpoints_ns.clip(totals["min_ns"], totals["max_ns"])
        )
        return np.where(ranks == totals["count"], totals["max_ns"], estimates_ns)

    def _intern_entries(self, names: StringSpans, kinds: Array) -> Array:
        if self._name_table is None:
            return kinds
        name_indexes = self._name_table.intern_strings(names, kinds)
        new_names, new_kinds = self._name_table.get_entries_from(len(self.names) - KIND_COUNT)
        self.names += new_names
        self.kinds += map(self.kinds.__getitem__, new_kinds)
        return np.where(name_indexes < 0, kinds, name_indexes + KIND_COUNT)
