"""Low-level memory operations: anonymous shared files, sparse arrays, page control and a memory fence."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import threading
from typing import Any

import numpy as np

type BytesLike = bytes | memoryview
_CACHE_LINE_BYTES = 64
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23
# Up to this size, zeroing heap memory is cheaper than a new mapping and its page faults.
_MAX_HEAP_ARRAY_BYTES = 32 * 1024
_HEAP_TRIM_THRESHOLD_BYTES = 16 << 20

# conda-forge builds Python against C headers that predate memfd, so its `os` and `fcntl` lack the function
# and these constants. The values are those of linux/memfd.h and linux/fcntl.h, on every architecture.
_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 0x1
_MFD_ALLOW_SEALING = 0x2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL = 0x1
_F_SEAL_SHRINK = 0x2
_F_SEAL_GROW = 0x4


def create_shared_memory_file(name: str, size: int) -> int:
    """Create a sparse memfd of `size` bytes, and return its descriptor.

    The file has no path, so it cannot leak. Its size is sealed, so no process can truncate it while another
    has it mapped.
    """
    fd: int = _libc.memfd_create(f"tasktap-{name}".encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except OSError:
        os.close(fd)
        raise
    return fd


def allocate_private_bytes(size: int) -> memoryview:
    """Return `size` zero bytes that use memory only where touched. NumPy would request 2 MiB pages."""
    return memoryview(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE))


def populate_pages(memory: memoryview, start: int, size: int, *, for_write: bool = False) -> None:
    """Fault in `size` bytes at offset `start` with one system call. `memory` must view a whole mapping."""
    assert isinstance(memory.obj, mmap.mmap)
    advice = _MADV_POPULATE_WRITE if for_write else _MADV_POPULATE_READ
    page_offset = start % mmap.PAGESIZE
    with contextlib.suppress(OSError):  # MADV_POPULATE_* requires Linux 5.14.
        memory.obj.madvise(advice, start - page_offset, size + page_offset)


def release_pages(memory: memoryview, start: int, end: int) -> None:
    """Free the whole pages between offsets `start` and `end` of a mapping from `allocate_private_bytes`."""
    assert isinstance(memory.obj, mmap.mmap)
    aligned_start = start + -start % mmap.PAGESIZE
    aligned_end = end - end % mmap.PAGESIZE
    if aligned_start < aligned_end:
        memory.obj.madvise(mmap.MADV_DONTNEED, aligned_start, aligned_end - aligned_start)


def allocate_sparse_array(count: int, dtype: Any) -> np.ndarray[Any, np.dtype[Any]]:
    """Return a zeroed array of `count` elements. A large one uses memory only where it is touched."""
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(
        allocate_private_bytes(size) if size > _MAX_HEAP_ARRAY_BYTES else bytearray(size), dtype, count
    )


def allocate_scratch_array(count: int, dtype: Any) -> np.ndarray[Any, np.dtype[Any]]:
    """Return a cache-line-aligned array. It is uninitialized, so that it can reuse freed heap pages."""
    memory = np.empty(count * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.frombuffer(memory, dtype, count, -memory.ctypes.data % _CACHE_LINE_BYTES)


def raise_heap_trim_threshold() -> None:
    """Stop glibc from returning each large message's pages to the kernel, only to fault them in again.

    glibc raises its mmap and trim thresholds to fit the largest block that has been freed, so this allocates
    and frees one.
    """
    np.empty(_HEAP_TRIM_THRESHOLD_BYTES, np.uint8)


def trim_heap() -> None:
    with contextlib.suppress(AttributeError):  # Only glibc has `malloc_trim`.
        _libc.malloc_trim(0)


def view_as_bytes(values: np.ndarray[Any, Any]) -> memoryview:
    return np.frombuffer(values, np.uint8).data


def memory_fence() -> None:
    """Prevent the reordering of memory accesses across this call, without loading Numba.

    Earlier accesses cannot move after the lock's release, and later ones cannot move before the acquire that
    follows it. Both x86-64 and ARMv8 keep those two atomic operations in order.
    """
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
