"""The workloads and timers that the cases in interface_cases.py share.

A measurement is a dictionary with the keys `seconds` and `cpu_seconds`, and optionally `tasks`, `peak_mb` and
`lost`. The `--json` option of interface_performance.py prints these keys.
"""

import concurrent.futures
import contextlib
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import tasktap
from tasktap.sources.synthetic.capture_writer import write_synthetic_capture
from tasktap.sources.synthetic.options import parse_workload

from support.cli_processes import get_pss_kb, list_session_pids, start_supervisor, wait_until

# For each shape name: its workload options, and the fraction of --tasks that it uses.
WORKLOAD_SHAPES = {
    "plain": ("rate=1e6", 1),
    "16-devices": ("devices=16,rate=1e6", 1),
    "1000-streams": ("streams=1000,rate=1e6", 1),
    "10-names": ("names=10,rate=1e6", 1),
    "100k-names": ("names=100000,rate=1e6", 1),
    "5kB-names": ("name_bytes=5000,rate=1e6", 1),
    "subtasks": ("subtasks=8,rate=1e6", 1 / 9),
}
LONG_NAME_TASK_DIVISOR = 50
MEMORY_SAMPLE_INTERVAL_SECONDS = 0.25


class CaseContext:
    """The workload and the directories of the cases for one shape."""

    def __init__(self, root_directory, shape_name, requested_task_count):
        self._root_directory = root_directory
        self._shape_name = shape_name
        self._requested_task_count = requested_task_count
        self.run_directory = root_directory / "run"
        self.output_directory = root_directory / "out"
        workload_options, task_fraction = WORKLOAD_SHAPES[shape_name]
        device_count = parse_workload(workload_options).devices
        tasks_per_device = max(int(requested_task_count * task_fraction) // device_count, 1)
        self.workload = parse_workload(f"{workload_options},tasks={tasks_per_device}")
        self.task_count = tasks_per_device * device_count

    @functools.cached_property
    def text_output_context(self):
        """The context for text formats. They repeat the name in every row, so long names get fewer rows."""
        if not self.workload.name_bytes:
            return self
        reduced_task_count = self._requested_task_count // LONG_NAME_TASK_DIVISOR
        return CaseContext(self._root_directory, self._shape_name, reduced_task_count)

    @functools.cached_property
    def capture(self):
        capture = write_synthetic_capture(self._root_directory, self.workload)
        os.sync()
        return capture

    @functools.cached_property
    def task_names(self):
        return [
            f"kernel_{index}".ljust(self.workload.name_bytes, "x") for index in range(self.workload.names)
        ]

    def get_run_status(self):
        return tasktap.status(self.run_directory)


def copy_niceness_to_session(process):
    """Apply this process's nice value to the session of `process`.

    Linux schedules each new session as its own autogroup, in which an inherited nice value has no effect.
    """
    with contextlib.suppress(OSError):
        Path(f"/proc/{process.pid}/autogroup").write_text(str(os.nice(0)))


@contextlib.contextmanager
def start_run(context, *arguments):
    with start_supervisor(context.run_directory, *arguments) as supervisor:
        copy_niceness_to_session(supervisor)
        yield


@contextlib.contextmanager
def start_run_awaiting_subscriber(context, *arguments):
    """Start a run that reads nothing until it has a subscriber, and wait until its processes are running."""
    with start_run(context, *arguments, "--wait-for=1"):
        wait_until(lambda: all(process.state == "running" for process in context.get_run_status().processes))
        yield


def measure_command(*command, task_count=None, env=None):
    """Measure `command` from start to exit. CPU time and memory include its descendant processes."""
    peak_pss_kb = 0
    start_time = time.monotonic()
    with subprocess.Popen(
        list(map(str, command)),
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        copy_niceness_to_session(process)
        # A thread waits for the exit, so that the sampling interval does not delay its detection.
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            exit_future = executor.submit(os.wait4, process.pid, 0)
            while concurrent.futures.wait([exit_future], MEMORY_SAMPLE_INTERVAL_SECONDS).not_done:
                with contextlib.suppress(OSError, StopIteration):  # A process can exit while it is sampled.
                    peak_pss_kb = max(peak_pss_kb, sum(map(get_pss_kb, list_session_pids(process))))
            seconds = time.monotonic() - start_time
        _, wait_status, usage = exit_future.result()
    assert wait_status == 0, command
    measurement = {"seconds": seconds, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    if task_count:
        measurement |= {"tasks": task_count, "peak_mb": peak_pss_kb / 1024}
    return measurement


@contextlib.contextmanager
def measure_block(task_count):
    """Yield a measurement whose times are set when the block exits. CPU time is this process's only."""
    measurement = {"tasks": task_count}
    start_time = time.monotonic()
    start_cpu_seconds = time.process_time()
    yield measurement
    measurement["seconds"] = time.monotonic() - start_time
    measurement["cpu_seconds"] = time.process_time() - start_cpu_seconds
