"""Launch counts and total durations by kernel, over a window of time."""

import msgspec
import numpy as np
import numpy.typing as npt

from tasktap.schemas.summaries import KERNEL_TOTAL_DTYPE, MAX_SUMMARY_KERNELS

MAX_WINDOW_KERNELS = 2 * MAX_SUMMARY_KERNELS
_MAX_LAUNCH_COUNT = 2**32 - 1

type IndexArray = npt.NDArray[np.intp]


class KernelWindow(msgspec.Struct, array_like=True, gc=False):
    span_ns: int = 0
    kernel_totals: bytes = b""  # An array of `KERNEL_TOTAL_DTYPE`.


def merge_kernel_totals(kernel_totals: bytes) -> bytes:
    """Sum concatenated `KERNEL_TOTAL_DTYPE` arrays by kernel, and return the `MAX_WINDOW_KERNELS` longest."""
    entries = np.frombuffer(kernel_totals, KERNEL_TOTAL_DTYPE)
    unique_hashes, kernel_indexes = factorize_hashes(entries["name_hash"])
    merged = np.empty(len(unique_hashes), KERNEL_TOTAL_DTYPE)
    merged["name_hash"] = unique_hashes
    merged["total_ns"] = np.bincount(kernel_indexes, entries["total_ns"])
    merged["count"] = np.minimum(np.bincount(kernel_indexes, entries["count"]), _MAX_LAUNCH_COUNT)
    return merged[np.argsort(-merged["total_ns"])[:MAX_WINDOW_KERNELS]].tobytes()


def factorize_hashes(hashes: npt.NDArray[np.uint32]) -> tuple[npt.NDArray[np.uint32], IndexArray]:
    """Return the same as `np.unique(hashes, return_inverse=True)`, which takes several times as long."""
    sorted_hashes = np.sort(hashes)
    is_new_value = sorted_hashes[1:] != sorted_hashes[:-1]
    unique_hashes = np.concatenate([sorted_hashes[:1], sorted_hashes[1:][is_new_value]])
    return unique_hashes, unique_hashes.searchsorted(hashes)
