"""Helpers that a test's job imports to use the fake CUDA libraries. It needs only the standard library."""

import ctypes
import os
import sys
import time

# Values of CUpti_ActivityKind.
ACTIVITY_MEMCPY = 1
ACTIVITY_MEMSET = 2
ACTIVITY_KERNEL = 10
ACTIVITY_PEER_COPY = 22
driver = ctypes.CDLL("libcuda.so.1")
_libc = ctypes.CDLL(None)
_libc.strdup.restype = ctypes.c_void_p


def init_cuda():
    assert driver.cuInit(0) == 0


def load_cupti():
    return ctypes.CDLL("libcupti.so.13")


def get_counter(name):
    return ctypes.c_uint64.in_dll(load_cupti(), f"fake_{name}")


def set_dimensions(grid, block):
    """Set the (x, y, z) that later kernel records have."""
    (ctypes.c_int32 * 6).in_dll(load_cupti(), "fake_dimensions")[:] = (*grid, *block)


def allocate_name(name):
    """Return the address of a copy of `name` that, like CUPTI's own, is never freed.

    The tap's last flush runs in an exit handler, after the interpreter has freed its objects.
    """
    return _libc.strdup(name.encode())


def launch_tasks(*names, kind=ACTIVITY_KERNEL, device=0, count=None, size=0, duration_ns=5, launch_ns=0):
    """Each of `names` is a string, an address or None."""
    addresses = [allocate_name(name) if isinstance(name, str) else name for name in names]
    name_array = (ctypes.c_char_p * (len(names) or 1))(*addresses)
    uint64_arguments = map(ctypes.c_uint64, (count or len(name_array), size, duration_ns, launch_ns))
    driver.fake_launch(kind, device, name_array, len(name_array), *uint64_arguments)


def wait_for_flush():
    """Block until the tap has received every finished record."""
    target_flush_count = get_counter("flushes").value + 2
    while get_counter("flushes").value < target_flush_count:
        time.sleep(0.002)


def wait_for_test(marker="ready"):
    """Print `marker`, and block until the test calls `resume_job`."""
    print(marker, flush=True)
    sys.stdin.readline()


def list_tap_threads():
    paths = (f"/proc/self/task/{thread_id}/comm" for thread_id in os.listdir("/proc/self/task"))  # noqa: PTH208
    return [path.removesuffix("/comm") for path in paths if open(path).read() == "tasktap\n"]  # noqa: PTH123
