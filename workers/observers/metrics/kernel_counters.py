"""Task counts and total durations by kernel name, for a bounded number of series."""

from collections.abc import Iterable

import msgspec
import numpy as np

from tasktap import TaskBatch
from tasktap.jit.compiler import Array
from tasktap.workers.observers.metrics.labels import sanitize_label
from tasktap.workers.stats.durations import OVERFLOW_KERNEL_NAME, DurationStats
from tasktap.workers.stats.row_counts import KIND_COUNT

# The series of a name that has not run for this long can be evicted for another name.
KERNEL_IDLE_TIMEOUT_SECONDS = 600.0
# This many names without a series are measured, so that free series go to those with the most time.
MAX_CANDIDATE_KERNELS = 2048
TABLE_RESET_INTERVAL_SECONDS = 10.0


class KernelTotals(msgspec.Struct, frozen=True, array_like=True, gc=False):
    label: str
    kind: int
    task_count: int = 0
    total_seconds: float = 0
    last_run_seconds: float = 0  # On the monotonic clock.


class KernelCounters:
    """Counts each task once, under its name or `OVERFLOW_KERNEL_NAME`. No count moves between series."""

    # By entry of `_durations`: the task count and total_ns that `_series` already includes.
    _exported_totals: Array
    _last_reset_seconds: float

    def __init__(self, max_kernels: int, saved_totals: Iterable[KernelTotals] = ()) -> None:
        self._max_series = max_kernels + KIND_COUNT
        self._series = {
            (OVERFLOW_KERNEL_NAME, kind): KernelTotals(OVERFLOW_KERNEL_NAME, kind)
            for kind in range(KIND_COUNT)
        }
        self._series |= {(kernel.label, kernel.kind): kernel for kernel in saved_totals}
        self._full_names: dict[tuple[str, int], str] = {}  # The names that differ from their series' labels.
        self._reset_durations(0)

    def add_batch(self, batch: TaskBatch) -> None:
        self._durations.add_batch(batch)

    def get_totals(self, now: float) -> list[KernelTotals]:
        durations = self._durations
        series = self._series
        self._labels += map(sanitize_label, durations.names[len(self._labels) :])
        current_totals = np.column_stack([durations.totals["count"], durations.totals["total_ns"]])
        increments = current_totals.copy()
        increments[: len(self._exported_totals)] -= self._exported_totals
        self._exported_totals = current_totals
        active_entries = np.flatnonzero(increments[:, 0])
        active_entries = active_entries[np.argsort(-increments[active_entries, 1], kind="stable")].tolist()
        keys = [(self._labels[entry], int(durations.kinds[entry])) for entry in active_entries]
        self._evict_idle_series(set(keys), now)
        for entry, key, (task_count, total_ns) in zip(
            active_entries, keys, increments[active_entries].tolist(), strict=True
        ):
            if key not in series and len(series) >= self._max_series:
                key = OVERFLOW_KERNEL_NAME, key[1]
            elif key[0] != durations.names[entry]:
                self._full_names[key] = durations.names[entry]
            label, kind = key
            previous = series.get(key) or KernelTotals(label, kind)
            series[key] = KernelTotals(
                label=label,
                kind=kind,
                task_count=previous.task_count + task_count,
                total_seconds=previous.total_seconds + total_ns / 1e9,
                last_run_seconds=now,
            )
        if now >= self._last_reset_seconds + TABLE_RESET_INTERVAL_SECONDS and durations.is_full:
            self._reset_durations(now)
        return list(series.values())

    def _evict_idle_series(self, active_keys: set[tuple[str, int]], now: float) -> None:
        series = self._series
        excess_count = len(active_keys.union(series)) - self._max_series
        if excess_count > 0:
            idle_keys = [
                key
                for key, kernel in series.items()
                if now - kernel.last_run_seconds >= KERNEL_IDLE_TIMEOUT_SECONDS
                and key not in active_keys
                and kernel.label != OVERFLOW_KERNEL_NAME
            ]
            for key in sorted(idle_keys, key=lambda key: series[key].last_run_seconds)[:excess_count]:
                del series[key]
                self._full_names.pop(key, None)

    def _reset_durations(self, now: float) -> None:
        self._durations = DurationStats(len(self._series) + MAX_CANDIDATE_KERNELS)
        # Names that have a series are added first, so that many new names cannot take their entries.
        names = [self._full_names.get(key, key[0]) for key in self._series]
        self._durations.reserve_entries(names, np.array([kind for _, kind in self._series], np.int64))
        self._labels: list[str] = []  # By entry of `_durations`.
        self._exported_totals = np.zeros((0, 2), np.int64)
        self._last_reset_seconds = now
