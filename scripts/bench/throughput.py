"""Throughput benchmarks: from a capture on disk to a subscriber in another process, and to Parquet."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from tasktap.client.batch import TaskBatch
from tasktap.client.control import status
from tasktap.client.subscription import subscribe
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import ChannelClosed, Gap
from tasktap.schemas.source_plans import SyntheticWorkload
from tasktap.scripts import signals
from tasktap.scripts.bench import processes
from tasktap.sources.synthetic.capture_writer import write_synthetic_capture

THROUGHPUT_WORKLOADS = {
    "plain": SyntheticWorkload(tasks=2_000_000, rate=1e6),
    "mixed": SyntheticWorkload(tasks=1_500_000, rate=1e6, subtasks=8, subtask_every=10),
    "subtasks": SyntheticWorkload(tasks=150_000, rate=1e6, subtasks=16),
}
EXPORT_WORKLOAD = SyntheticWorkload(tasks=10_000_000, rate=1e6)
MEMORY_SAMPLE_INTERVAL_SECONDS = 0.05


class ThroughputResult(msgspec.Struct, frozen=True, kw_only=True):
    """The field names are the keys of `bench --json`."""

    records: int
    tasks: int
    subtasks: int
    records_per_s: float

    def __str__(self) -> str:
        size = f"{self.tasks:,} tasks and {self.subtasks:,} subtasks"
        return f"{self.records_per_s / 1e6:.1f} M records/s, for {size}"


class ExportBenchmarkResult(msgspec.Struct, frozen=True, kw_only=True):
    """The field names are the keys of `bench --json`. Those with `tenth_` are for a tenth of the tasks."""

    tasks: int
    seconds: float
    memory_mb: float
    tenth_seconds: float
    tenth_memory_mb: float

    def __str__(self) -> str:
        return (
            f"{self.tasks:,} tasks in {self.seconds:.2f} s and {self.memory_mb:.0f} MB; "
            f"a tenth of them in {self.tenth_seconds:.2f} s and {self.tenth_memory_mb:.0f} MB"
        )


class _ExportMeasurement(NamedTuple):
    task_count: int
    seconds: float  # For the whole command.
    peak_memory_mb: float


def measure_capture_throughput(capture_path: Path) -> ThroughputResult:
    """Measure from the producer's first read until this process has received the last batch."""
    task_count = 0
    row_count = 0
    record_count = 0
    last_batch_ns = 0
    start_times_ns = []
    with (
        processes.start_supervisor(str(capture_path)) as directory,
        subscribe(directory, timeout=processes.STARTUP_TIMEOUT_SECONDS) as subscription,
    ):
        for event in subscription:
            if isinstance(event, TaskBatch):
                task_count += len(event)
                row_count += len(event.to_numpy())
                last_batch_ns = time.time_ns()
            elif isinstance(event, Gap):
                raise TasktapError(f"the benchmark lost {event.count} {event.unit}: {event.reason}")
            elif isinstance(event, ChannelClosed):
                record_count += event.ledgers[-1].out
                channels = status(directory).channels
                start_times_ns += [channel.started_ns for channel in channels if channel.started_ns]
    return ThroughputResult(
        records=record_count,
        tasks=task_count,
        subtasks=row_count - task_count,
        records_per_s=record_count * 1e9 / (last_batch_ns - min(start_times_ns)),
    )


def measure_workload_throughput(name: str, scale: float, pass_count: int) -> ThroughputResult:
    with _write_temporary_capture(THROUGHPUT_WORKLOADS[name], scale) as (capture_path, _):
        results = [measure_capture_throughput(capture_path) for _ in range(pass_count)]
    return max(results, key=lambda result: result.records_per_s)


def measure_export(scale: float, pass_count: int) -> ExportBenchmarkResult:
    tenth_size = _measure_export_command(scale / 10, pass_count)
    full_size = _measure_export_command(scale, pass_count)
    return ExportBenchmarkResult(
        tasks=full_size.task_count,
        seconds=full_size.seconds,
        memory_mb=full_size.peak_memory_mb,
        tenth_seconds=tenth_size.seconds,
        tenth_memory_mb=tenth_size.peak_memory_mb,
    )


def _measure_export_command(scale: float, pass_count: int) -> _ExportMeasurement:
    with _write_temporary_capture(EXPORT_WORKLOAD, scale) as (capture_path, task_count):
        output_path = capture_path.with_name("tasks.parquet")
        command = (*processes.TASKTAP_COMMAND, "export", str(capture_path), "-o", str(output_path))
        peak_memory_mb = 0.0
        # Memory is sampled in a separate pass, because sampling slows the command down.
        with processes.start_process(*command) as process:
            while process.poll() is None:
                peak_memory_mb = max(peak_memory_mb, processes.measure_process_tree_pss_mb(process.pid))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(MEMORY_SAMPLE_INTERVAL_SECONDS)
            processes.wait_for_output(process)
        seconds = min(processes.measure_command_seconds(*command) for _ in range(pass_count))
    return _ExportMeasurement(task_count=task_count, seconds=seconds, peak_memory_mb=peak_memory_mb)


@contextlib.contextmanager
def _write_temporary_capture(workload: SyntheticWorkload, scale: float) -> Iterator[tuple[Path, int]]:
    """Yield the path and the task count of a capture of `workload`, with its size multiplied by `scale`."""
    task_count = max(int((workload.tasks or 0) * scale), 1)
    with tempfile.TemporaryDirectory(prefix="tasktap-bench-") as directory:
        with signals.allow_interrupts():
            scaled_workload = msgspec.structs.replace(workload, tasks=task_count)
            capture_path = write_synthetic_capture(Path(directory), scaled_workload)
            for slice_path in capture_path.rglob("*.slice_*"):
                with slice_path.open("rb") as file:
                    os.fsync(file.fileno())  # Otherwise writeback would use a core during the measurement.
        yield capture_path, task_count
