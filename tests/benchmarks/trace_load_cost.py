"""Measure the time and memory to load a large PyTorch trace, both uncompressed and gzipped.

.venv/bin/python tests/benchmarks/trace_load_cost.py [GIGABYTES [SHAPE...]]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from isal import igzip
from trace_writer import format_kernel_only_task, format_training_task, write_trace

TASK_FORMATTERS_BY_SHAPE = {"training": format_training_task, "only-kernels": format_kernel_only_task}
TASKTAP_EXECUTABLE = Path(sys.executable).with_name("tasktap")
LOAD_TRACE_CODE = """
import sys
from tasktap.sources.planner import plan_source
print(plan_source(sys.argv[1]).channels[0].expected_record_count)
"""


@dataclass(frozen=True, kw_only=True)
class CommandMeasurement:
    """A command's output and cost. CPU time and memory are what `wait4` reports for its first process."""

    stdout: bytes
    wall_seconds: float
    cpu_seconds: float
    peak_rss_bytes: int


def measure_command(*command):
    start_time = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        stdout = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    assert wait_status == 0, command
    return CommandMeasurement(
        stdout=stdout,
        wall_seconds=time.monotonic() - start_time,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_rss_bytes=usage.ru_maxrss * 1024,
    )


def measure_trace(trace_path, task_count):
    load = measure_command(sys.executable, "-c", LOAD_TRACE_CODE, trace_path)
    assert int(load.stdout) == 2 * task_count
    export = measure_command(
        TASKTAP_EXECUTABLE, "export", trace_path, "-o", trace_path.with_name("t.parquet")
    )
    print(
        f"{trace_path.name:22}{trace_path.stat().st_size / 1e6:8.0f}{task_count:11,}{load.wall_seconds:8.1f}"
        f"{load.cpu_seconds:7.1f}{load.peak_rss_bytes / 1e6:9.0f}{export.wall_seconds:14.1f}",
        flush=True,
    )


def main():
    gigabytes = float(sys.argv[1]) if len(sys.argv) > 1 else 1
    print(f"{'':22}{'file MB':>8}{'tasks':>11}{'load s':>8}{'CPU s':>7}{'peak MB':>9}{'to Parquet s':>14}")
    for shape_name in sys.argv[2:] or TASK_FORMATTERS_BY_SHAPE:
        with tempfile.TemporaryDirectory() as temporary_directory:
            json_path = Path(temporary_directory, f"{shape_name}.json")
            gzip_path = Path(temporary_directory, f"{shape_name}.json.gz")
            task_count = write_trace(json_path, TASK_FORMATTERS_BY_SHAPE[shape_name], gigabytes * 1e9)
            with json_path.open("rb") as json_file, igzip.open(gzip_path, "wb") as gzip_file:
                shutil.copyfileobj(json_file, gzip_file)
            measure_trace(json_path, task_count)
            measure_trace(gzip_path, task_count)


if __name__ == "__main__":
    main()
