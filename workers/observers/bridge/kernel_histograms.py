"""The kernel durations and busy time of one channel, and their encoding in a `ChannelSummary`."""

from typing import NamedTuple

import numpy as np

from tasktap import Kind, TaskBatch
from tasktap.jit.compiler import Array
from tasktap.schemas.fleet import HISTOGRAM_BOUNDS_NS, HISTOGRAM_BUCKET_DTYPE, KERNEL_HISTOGRAM_DTYPE
from tasktap.schemas.summaries import MAX_SUMMARY_NAME_CHARACTERS
from tasktap.workers.stats.clock_skew import get_observation_start_ns
from tasktap.workers.stats.durations import DURATION_BUCKET_COUNT, OVERFLOW_KERNEL_NAME, DurationStats
from tasktap.workers.stats.row_counts import KIND_COUNT
from tasktap.workers.stats.timeline import BusyTimeline

MAX_KERNEL_NAMES = 2048
_DURATION_BUCKETS_PER_SUMMARY_BUCKET = DURATION_BUCKET_COUNT // len(HISTOGRAM_BOUNDS_NS)
_MAX_BUCKET_TASK_COUNT = 2**32 - 1


class KernelHistograms(NamedTuple):
    """Parallel sequences with one entry for each kernel, largest total duration first."""

    names: list[str]
    kinds: Array
    totals_ns: Array
    histograms: Array


class ChannelStats:
    """Each `pop_` method returns what was added since its last call."""

    def __init__(self) -> None:
        self._durations = DurationStats(MAX_KERNEL_NAMES)
        self._busy_timeline = BusyTimeline()
        self._compute_timeline = BusyTimeline([Kind.COMPUTE])
        self._reported_busy_ns = 0
        self._reported_compute_ns = 0

    def add_batch(self, batch: TaskBatch) -> None:
        self._durations.add_batch(batch)
        observation_start_ns = get_observation_start_ns(batch)
        self._busy_timeline.add_rows(batch.to_numpy(), observation_start_ns)
        self._compute_timeline.add_rows(batch.to_numpy(), observation_start_ns)

    def pop_busy_ns(self) -> int:
        previous_ns = self._reported_busy_ns
        self._reported_busy_ns = self._busy_timeline.busy_ns
        return self._reported_busy_ns - previous_ns

    def pop_compute_ns(self) -> int:
        previous_ns = self._reported_compute_ns
        self._reported_compute_ns = self._compute_timeline.busy_ns
        return self._reported_compute_ns - previous_ns

    def pop_kernel_histograms(self) -> KernelHistograms:
        durations = self._durations
        totals = durations.totals
        kernel_indexes = np.flatnonzero(totals["count"])
        kernel_indexes = kernel_indexes[np.argsort(-totals["total_ns"][kernel_indexes], kind="stable")]
        kernels = KernelHistograms(
            names=list(map(durations.names.__getitem__, kernel_indexes.tolist())),
            kinds=np.array(durations.kinds)[kernel_indexes],
            totals_ns=totals["total_ns"][kernel_indexes],
            histograms=durations.pop_histograms(kernel_indexes, _DURATION_BUCKETS_PER_SUMMARY_BUCKET),
        )
        # The first entries count the tasks whose names did not fit. If those are the majority, the table is
        # full of an earlier job's names.
        overflow_task_count = totals["count"][:KIND_COUNT].sum()
        if 2 * overflow_task_count > totals["count"].sum():
            self._durations = DurationStats(MAX_KERNEL_NAMES)
        totals[kernel_indexes] = 0
        return kernels


def encode_kernel_histograms(
    kernels: KernelHistograms, max_named_count: int, name_indexes: dict[str, int]
) -> tuple[bytes, bytes]:
    """Return the `kernels` and `buckets` of a `ChannelSummary`, and add their names to `name_indexes`.

    There is a row for each of the first `max_named_count` kernels, and then one for the rest of each kind.
    """
    is_named = np.array(
        [
            index < max_named_count and name != OVERFLOW_KERNEL_NAME
            for index, name in enumerate(kernels.names)
        ],
        np.bool_,
    )
    overflow_kinds = np.unique(kernels.kinds[~is_named])
    row_index_by_kernel = np.where(
        is_named, is_named.cumsum() - 1, is_named.sum() + overflow_kinds.searchsorted(kernels.kinds)
    )
    names = [kernels.names[index][:MAX_SUMMARY_NAME_CHARACTERS] for index in np.flatnonzero(is_named)]
    names += [OVERFLOW_KERNEL_NAME] * len(overflow_kinds)

    rows = np.zeros(len(names), KERNEL_HISTOGRAM_DTYPE)
    rows["name"] = [name_indexes.setdefault(name, len(name_indexes)) for name in names]
    rows["kind"][row_index_by_kernel] = kernels.kinds
    np.add.at(rows["total_ns"], row_index_by_kernel, kernels.totals_ns)

    row_histograms = np.zeros((len(names), len(HISTOGRAM_BOUNDS_NS)), np.int64)
    kernel_indexes, bucket_indexes = np.nonzero(kernels.histograms)
    task_counts = kernels.histograms[kernel_indexes, bucket_indexes]
    np.add.at(row_histograms, (row_index_by_kernel[kernel_indexes], bucket_indexes), task_counts)

    row_indexes, bucket_indexes = np.nonzero(row_histograms)
    rows["buckets"] = np.bincount(row_indexes, minlength=len(rows))
    buckets = np.empty(len(row_indexes), HISTOGRAM_BUCKET_DTYPE)
    buckets["bucket"] = bucket_indexes
    buckets["count"] = np.minimum(row_histograms[row_indexes, bucket_indexes], _MAX_BUCKET_TASK_COUNT)
    return rows.tobytes(), buckets.tobytes()
