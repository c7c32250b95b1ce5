"""Starting of benchmark processes, and measurement of their CPU time and memory."""

import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tasktap.run_directory import CONTROL_SOCKET_NAME, SOCKETS_DIRECTORY_NAME
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.limits import MIB
from tasktap.scripts import signals

PYTHON_COMMAND = (sys.executable, "-P")
TASKTAP_COMMAND = (*PYTHON_COMMAND, "-m", "tasktap.scripts")
STARTUP_TIMEOUT_SECONDS = 120  # The first run compiles the Numba kernels.
_SOCKET_POLL_INTERVAL_SECONDS = 0.02
_CPU_CLOCK_TYPE_BITS = 3
_CPUCLOCK_SCHED = 2


@contextlib.contextmanager
def start_process(*command: str) -> Iterator[subprocess.Popen[str]]:
    """Start `command`. At the end of the block, send it SIGTERM and wait for it."""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            with signals.allow_interrupts():
                yield process
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()


def wait_for_output(process: subprocess.Popen[str]) -> str:
    """Return the standard output of `process`, and raise if its exit status is not 0."""
    stdout, stderr = process.communicate()
    if process.returncode:
        last_error_line = stderr.strip().rpartition("\n")[2].removeprefix("tasktap: ")
        cause = last_error_line or f"exit status {process.returncode}"
        raise TasktapError(f"a process of the benchmark failed: {cause}")
    return stdout


def measure_command_seconds(*command: str) -> float:
    start_time = time.monotonic()
    with start_process(*command) as process:
        wait_for_output(process)
        return time.monotonic() - start_time


@contextlib.contextmanager
def start_supervisor(*arguments: str, wait_for: int = 1) -> Iterator[str]:
    """Start `tasktap run`, and yield its run directory once the control socket exists."""
    with (
        tempfile.TemporaryDirectory(prefix="tasktap-") as directory,
        start_process(
            *TASKTAP_COMMAND, "run", f"--wait-for={wait_for}", f"--dir={directory}", *arguments
        ) as process,
    ):
        while not Path(directory, SOCKETS_DIRECTORY_NAME, CONTROL_SOCKET_NAME).exists():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SOCKET_POLL_INTERVAL_SECONDS)
                wait_for_output(process)
                break
        yield directory


def get_cpu_seconds(pid: int) -> float:
    """Return the CPU time of all threads of `pid`, including those that have exited.

    psutil has a resolution of 10 ms, which is too coarse for an idle run. This reads the process's CPU clock,
    with the id that `clock_getcpuclockid` returns.
    """
    try:
        return time.clock_gettime(~pid << _CPU_CLOCK_TYPE_BITS | _CPUCLOCK_SCHED)
    except OSError:
        raise TasktapError(f"process {pid} exited during the benchmark") from None


def measure_process_tree_pss_mb(pid: int) -> float:
    """Return the proportional set size of `pid` and its descendants. An exited process counts as 0."""
    pss_bytes = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                pss_bytes += process.memory_full_info().pss
    return pss_bytes / MIB
