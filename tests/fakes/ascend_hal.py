"""Builds the fake driver in ascend_hal.c, and simulates its devices and other profilers."""

import contextlib
import fcntl
import functools
import os
import shutil
import struct
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from support.captures import require_dependency

# The function codes of device records.
BEGIN = 0
END = 1
RECORD_MAGIC = 0x6BD3
NS_PER_TICK = 20
_TASK_DURATION_TICKS = 500
_PARTIAL_LOG_CHIPS = (15, 16)


@functools.cache
def _build_library():
    """Return the TemporaryDirectory with the library. The cache keeps it from being deleted."""
    require_dependency(shutil.which("cc"), "a C compiler")
    directory = tempfile.TemporaryDirectory(prefix="fake-hal-")
    compiler_options = ["-shared", "-fPIC", "-pthread", "-Wall", "-Werror", "-Wl,-soname,libascend_hal.so"]
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", *compiler_options, source, "-o", f"{directory.name}/libascend_hal.so"], check=True)
    return directory


def get_fake_hal_path():
    return Path(_build_library().name) / "libascend_hal.so"


def get_current_ticks():
    return time.monotonic_ns() // NS_PER_TICK


class FakeHal:
    """Controls the fake driver through its state files, which ascend_hal.c describes."""

    def __init__(self, directory, chip_by_device):
        self.state_directory = Path(directory) / "hal"
        self.state_directory.mkdir(exist_ok=True)
        (self.state_directory / "devices").write_text(
            "".join(f"{device} {chip}\n" for device, chip in chip_by_device.items())
        )
        self.env = os.environ | {
            "FAKE_HAL": str(self.state_directory),
            "LD_LIBRARY_PATH": str(get_fake_hal_path().parent),
        }
        self._record_count_by_device = Counter()
        self._chip_by_device = chip_by_device

    def make_record(self, device, function, stream, task, ticks=None):
        # Bits 6 to 9 of the head are the rolling counter.
        head = function | self._record_count_by_device[device] % 16 << 6
        self._record_count_by_device[device] += 1
        return struct.pack("<4Hq48x", head, RECORD_MAGIC, stream, task, ticks or get_current_ticks())

    def make_task_records(self, device, stream, task, ticks=None):
        """Return the begin and end records of a task that lasts 10 us."""
        ticks = ticks or get_current_ticks()
        begin_record = self.make_record(device, BEGIN, stream, task, ticks)
        end_record = self.make_record(device, END, stream, task, ticks + _TASK_DURATION_TICKS)
        return begin_record + end_record

    def append_log(self, device, data, file_suffix="log", *, is_job_profiled=False):
        if self._chip_by_device[device] in _PARTIAL_LOG_CHIPS and not is_job_profiled:
            return  # These chips log only the jobs that enabled profiling.
        with (self.state_directory / f"{device}.{file_suffix}").open("ab", buffering=0) as file:
            file.write(data)

    def inject_fault(self, device, text):
        """`text` is "CALL hang", "CALL crash" or "CALL CODE". `device` is None for calls without one."""
        (self.state_directory / ("fault" if device is None else f"{device}.fault")).write_text(text)

    def end_session(self, device, *, is_closed_by_device):
        """End the session of a started channel, as the device or a command timeout does."""
        with (self.state_directory / f"{device}.session").open("a") as file:
            file.write("c" if is_closed_by_device else "t")

    def was_loaded(self):
        return (self.state_directory / "loads").exists()

    def get_calls(self):
        path = self.state_directory / "calls"
        return path.read_text().splitlines() if path.exists() else []

    @contextlib.contextmanager
    def hold_channel(self, device):
        """Lock the channel of `device`, as another profiler does. Raises BlockingIOError if it is in use."""
        with (self.state_directory / f"{device}.lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    def is_free(self, device):
        with contextlib.suppress(BlockingIOError), self.hold_channel(device):
            return True
        return False
