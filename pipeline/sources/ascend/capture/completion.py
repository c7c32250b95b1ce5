"""Detects whether the collector has finished writing a capture, or has exited."""

import contextlib
import os
import socket
import time
from pathlib import Path

lazy import psutil

# How long to wait for one file of a capture when another file is ahead of it.
FILE_WAIT_TIMEOUT_NS = 5 * 10**9
_CLOCK_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")

# A pid, and the process's start time in clock ticks since boot, which detects reuse of the pid.
type CollectorIdentity = tuple[int, int]


def has_end_info(device_directory: Path, device: int) -> bool:
    """Return whether the collector has written end_info. It may still flush buffered records after that."""
    paths = (device_directory / f"end_info.{device}", device_directory.parent / "host" / "end_info")
    return any(path.exists() for path in paths)


def is_unmodified(*directories: Path, duration_ns: int = FILE_WAIT_TIMEOUT_NS) -> bool:
    """Return whether no entry of `directories` has changed in the last `duration_ns`."""
    since_ns = time.time_ns() - duration_ns
    for directory in directories:
        with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
            # This uses ctime, because a copy in progress may set mtime to the original's.
            if any(entry.stat().st_ctime_ns > since_ns for entry in entries):
                return False
    return True


def is_capture_unmodified(device_directory: Path) -> bool:
    """Return whether no file of the device or of the host has changed in the last FILE_WAIT_TIMEOUT_NS."""
    host_directory = device_directory.parent / "host"
    return is_unmodified(device_directory, device_directory / "data", host_directory, host_directory / "data")


def find_collector_process(hostname: object, pid: int | None, program: object) -> CollectorIdentity | None:
    """Return the profiled process that info.json describes, if it is visible on this host.

    None does not mean that the process has exited: it may run in another container.
    """
    if hostname != socket.gethostname() or not pid:
        return None
    try:
        arguments = psutil.Process(pid).cmdline()
    except psutil.Error, OSError:
        return None
    # psutil splits a command line without arguments at its spaces, so the joined form counts too.
    candidate_names = {Path(path).name for path in (*arguments[:1], " ".join(arguments))}
    if Path(str(program)).name not in candidate_names:
        return None
    start_ticks = _read_start_ticks(pid)
    return None if start_ticks is None else (pid, start_ticks)


def has_collector_exited(collector: CollectorIdentity | None) -> bool:
    """Return whether `collector` was visible once, and no longer runs."""
    if collector is None:
        return False
    pid, start_ticks = collector
    return _read_start_ticks(pid) != start_ticks


def _read_start_ticks(pid: int) -> int | None:
    """Return the start time of `pid` in clock ticks since boot, or None if it has exited."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        # `create_time` alone would change whenever the system clock is stepped.
        return round((process.create_time() - psutil.boot_time()) * _CLOCK_TICKS_PER_SECOND)
    except psutil.NoSuchProcess, psutil.AccessDenied:
        return None
