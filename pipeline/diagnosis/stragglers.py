"""Straggler scores: how much longer a device takes than its peers to run the same kernels."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tasktap.diagnosis.kernel_window import MAX_WINDOW_KERNELS, IndexArray, KernelWindow, factorize_hashes
from tasktap.schemas.summaries import KERNEL_TOTAL_DTYPE

MIN_WINDOW_LAUNCHES = 20  # A window with fewer comparable launches is not scored.
MIN_KERNEL_MIX_OVERLAP = 0.75  # The fraction of their launches that two peers must have in common.
LAUNCH_RATE_TOLERANCE = 0.1
# A slow device is slow in most kernels. A mixture-of-experts rank with more tokens is slow in only a few.
MIN_SLOW_KERNEL_FRACTION = 2 / 3
MIN_Z_SCORE = 5
MAX_COHORTS = 64
MAX_COMPARED_KERNELS = 4 * MAX_WINDOW_KERNELS

type FloatArray = npt.NDArray[np.float64]


class StragglerScore(NamedTuple):
    slowdown: float
    is_slow: bool
    kernel_count: int
    cohort_indexes: IndexArray  # The device itself, and those that it was compared with.


def score_devices(
    windows_by_device: Sequence[Sequence[KernelWindow]], slowdown_threshold: float, *, is_team: bool
) -> dict[int, StragglerScore]:
    """Return a score, by index, for each device that has peers with the same work.

    All devices must have the same number of windows. Unless `is_team` is set, peers must also launch kernels
    at the same rate, as the ranks of one job do.
    """
    counts, totals_ns = _build_kernel_tables(
        [[window.kernel_totals for window in windows] for windows in windows_by_device]
    )
    spans_ns = np.array([[max(window.span_ns, 1) for window in windows] for windows in windows_by_device])
    launch_rates = None if is_team else counts.sum(axis=2) / spans_ns
    scores: dict[int, StragglerScore] = {}
    for cohort in _cluster_devices(counts.sum(axis=1), launch_rates):
        scores.update(_score_cohort(cohort, counts[cohort], totals_ns[cohort], np.log(slowdown_threshold)))
    return scores


def find_cohorts(kernel_totals_by_device: Sequence[bytes]) -> list[IndexArray]:
    """Return the indexes of each set of devices that run the same mix of kernels."""
    counts, _ = _build_kernel_tables([[kernel_totals] for kernel_totals in kernel_totals_by_device])
    return list(_cluster_devices(counts[:, 0], launch_rates=None))


def _build_kernel_tables(kernel_totals_by_device: list[list[bytes]]) -> tuple[FloatArray, FloatArray]:
    """Return launch counts and total durations, indexed by device, window and kernel.

    Only the `MAX_COMPARED_KERNELS` kernels with the most time get a column.
    """
    windows = [window for device_windows in kernel_totals_by_device for window in device_windows]
    entries = np.frombuffer(b"".join(windows), KERNEL_TOTAL_DTYPE)
    entry_counts = [len(window) // KERNEL_TOTAL_DTYPE.itemsize for window in windows]
    window_indexes = np.repeat(np.arange(len(windows)), entry_counts)
    _, kernel_indexes = factorize_hashes(entries["name_hash"])
    kernel_ranks = np.argsort(np.argsort(-np.bincount(kernel_indexes, entries["total_ns"])))
    column_indexes = kernel_ranks[kernel_indexes]
    column_count = min(int(column_indexes.max(initial=0)) + 1, MAX_COMPARED_KERNELS)
    is_included = column_indexes < column_count
    flat_indexes = (window_indexes * column_count + column_indexes)[is_included]

    def sum_field(field_name: str) -> FloatArray:
        sums = np.bincount(flat_indexes, entries[field_name][is_included], len(windows) * column_count)
        return sums.reshape(len(kernel_totals_by_device), -1, column_count).astype(np.float64)

    return sum_field("count"), sum_field("total_ns")


def _cluster_devices(counts: FloatArray, launch_rates: FloatArray | None) -> Iterator[IndexArray]:
    """Yield cohorts of similar devices.

    `counts` is indexed by device and kernel, and `launch_rates` by device and window.
    """
    launch_counts = counts.sum(axis=1)
    kernel_mixes = counts / np.maximum(launch_counts, 1)[:, None]
    remaining_devices = np.flatnonzero(launch_counts)
    for _ in range(MAX_COHORTS):
        if len(remaining_devices) < 2:
            return
        median_device = remaining_devices[
            np.argsort(launch_counts[remaining_devices])[len(remaining_devices) // 2]
        ]
        mix_overlaps = np.minimum(kernel_mixes[remaining_devices], kernel_mixes[median_device]).sum(axis=1)
        is_similar = mix_overlaps >= MIN_KERNEL_MIX_OVERLAP
        if launch_rates is not None:
            rate_differences = launch_rates[remaining_devices] - launch_rates[median_device]
            rate_tolerance = LAUNCH_RATE_TOLERANCE * launch_rates[median_device].sum()
            is_similar &= np.abs(rate_differences.sum(axis=1)) <= rate_tolerance
            # The tolerance per window is doubled, because a step can span two windows.
            is_similar &= np.abs(rate_differences).sum(axis=1) <= 2 * rate_tolerance
        if is_similar.sum() > 1:
            yield remaining_devices[is_similar]
        remaining_devices = remaining_devices[~is_similar]


def _score_cohort(
    cohort: IndexArray, counts: FloatArray, totals_ns: FloatArray, log_threshold: float
) -> dict[int, StragglerScore]:
    """Score the devices of `cohort`. Slowdowns are natural logarithms until they are returned."""
    window_slowdowns, is_window_scored = _compute_window_slowdowns(counts, totals_ns)
    kernel_slowdowns, kernel_weights = _compare_with_peers(counts.sum(axis=1), totals_ns.sum(axis=1))
    scored_window_counts = is_window_scored.sum(axis=1)
    has_enough_windows = scored_window_counts >= (counts.shape[1] + 1) // 2
    if not has_enough_windows.any():
        return {}
    mean_slowdowns = (window_slowdowns * is_window_scored).sum(axis=1) / np.maximum(scored_window_counts, 1)
    # Uneven batch sizes add noise to every rank, and by chance one of many ranks is slow for some time.
    sum_of_squares = ((window_slowdowns - mean_slowdowns[:, None]) ** 2 * is_window_scored).sum()
    degrees_of_freedom = max(np.maximum(scored_window_counts - 1, 0).sum(), 1)
    standard_deviation = np.sqrt(sum_of_squares / degrees_of_freedom)
    is_kernel_compared = kernel_weights > 0
    kernel_counts = is_kernel_compared.sum(axis=1)
    slow_kernel_counts = ((kernel_slowdowns >= log_threshold / 2) & is_kernel_compared).sum(axis=1)
    is_slow = (
        (mean_slowdowns >= log_threshold)
        & (mean_slowdowns * np.sqrt(scored_window_counts) >= MIN_Z_SCORE * standard_deviation)
        & ((window_slowdowns >= log_threshold / 2) | ~is_window_scored).all(axis=1)
        & (slow_kernel_counts >= MIN_SLOW_KERNEL_FRACTION * kernel_counts)
    )
    return {
        int(cohort[index]): StragglerScore(
            slowdown=float(np.exp(mean_slowdowns[index])),
            is_slow=bool(is_slow[index]),
            kernel_count=int(kernel_counts[index]),
            cohort_indexes=cohort,
        )
        for index in np.flatnonzero(has_enough_windows)
    }


def _compute_window_slowdowns(
    counts: FloatArray, totals_ns: FloatArray
) -> tuple[FloatArray, npt.NDArray[np.bool_]]:
    """Return the weighted mean log slowdown by device and window, and whether each has enough launches."""
    slowdowns, weights = _compare_with_peers(counts, totals_ns)
    is_scored = (counts * (weights > 0)).sum(axis=-1) >= MIN_WINDOW_LAUNCHES
    return (slowdowns * weights).sum(axis=-1) / np.maximum(weights.sum(axis=-1), 1), is_scored


def _compare_with_peers(counts: FloatArray, totals_ns: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each kernel's log slowdown relative to the median of the other devices (axis 0), and a weight.

    The weight is the time that the launches would take at the median duration. It is 0 for a kernel that
    fewer than half of the other devices ran.
    """
    device_count = len(counts)
    has_run = totals_ns > 0
    log_durations = np.where(has_run, np.log(np.maximum(totals_ns, 1) / np.maximum(counts, 1)), np.inf)
    sorted_durations = np.sort(log_durations, axis=0)
    peer_counts = has_run.sum(axis=0, keepdims=True) - 1
    is_compared = has_run & (peer_counts > 0) & (2 * peer_counts >= device_count - 1)

    def select_peer_duration(sorted_index: npt.NDArray[Any]) -> FloatArray:
        """Return the duration at `sorted_index` when each device's own is removed from the sorted list."""
        duration = np.take_along_axis(sorted_durations, sorted_index.clip(0, device_count - 1), axis=0)
        next_duration = np.take_along_axis(
            sorted_durations, (sorted_index + 1).clip(0, device_count - 1), axis=0
        )
        return np.where(log_durations > duration, duration, next_duration)

    low_medians = select_peer_duration((peer_counts - 1) // 2)
    high_medians = select_peer_duration(peer_counts // 2)
    medians = np.where(is_compared, (low_medians + high_medians) / 2, 0)
    return np.where(is_compared, log_durations - medians, 0), np.exp(medians) * counts * is_compared
