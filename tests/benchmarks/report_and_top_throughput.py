"""Measure how many tasks per second `report` and `top` process, and whether their memory stays constant.

    .venv/bin/python tests/benchmarks/report_and_top_throughput.py [MILLIONS_OF_TASKS]

Each receives wire-format batches from eight devices, and is measured in CPU time. The time of `top` includes
rendering its real screen twice per 5 M tasks. Finally, the whole `report` command is timed on a capture.
"""

import asyncio
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tasktap import TaskBatch
from tasktap.schemas.source_plans import SyntheticWorkload
from tasktap.scripts.report.builder import ReportBuilder
from tasktap.scripts.top.host_model import HostTopModel
from tasktap.scripts.top.host_screen import HostTopScreen
from tasktap.sources.synthetic.capture_writer import write_synthetic_capture

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.batches import make_batch_message, make_rows

DEFAULT_MILLIONS_OF_TASKS = 100
DEVICE_COUNT = 8
ROWS_PER_BATCH = 16_384
TASK_INTERVAL_NS = 1600  # On each device, which makes 5 M tasks per second in total.
BATCHES_PER_RENDER = 2_500_000 // ROWS_PER_BATCH


class BatchGenerator:
    """Generates short tasks with idle time between them, the worst case for merging busy intervals."""

    def __init__(self, name_count, task_count):
        generator = np.random.default_rng(0)
        end_ns = np.arange(1, ROWS_PER_BATCH + 1) * TASK_INTERVAL_NS
        kinds_by_name_id = generator.choice([0, 0, 0, 0, 0, 1, 2, 3], name_count + 1)
        name_ids = generator.integers(1, name_count + 1, ROWS_PER_BATCH)
        start_ns = end_ns - generator.integers(100, 2000, ROWS_PER_BATCH)
        self._rows = make_rows(start_ns, end_ns, name=name_ids, kind=kinds_by_name_id[name_ids])
        self._names = [f"aclnnSomeOperator_SomeKernel_{index}" for index in range(name_count)]
        self._batch_count = task_count // ROWS_PER_BATCH
        self.task_count = self._batch_count * ROWS_PER_BATCH
        self.generation_cpu_seconds = 0.0
        self.rss_samples_mb = []  # Sampled at the middle batch and at the last one.

    def __iter__(self):
        for batch_index in range(self._batch_count):
            start_cpu_seconds = time.process_time()
            device = batch_index % DEVICE_COUNT
            if device == 0:
                self._rows["start_ns"] += ROWS_PER_BATCH * TASK_INTERVAL_NS
                self._rows["end_ns"] += ROWS_PER_BATCH * TASK_INTERVAL_NS
            message = make_batch_message(self._rows, self._names, device, device + 1)
            if batch_index in (self._batch_count // 2, self._batch_count - 1):
                self.rss_samples_mb.append(psutil.Process().memory_info().rss / 1e6)
            self.generation_cpu_seconds += time.process_time() - start_cpu_seconds
            yield TaskBatch(*message)


def consume_with_report(batches):
    with ReportBuilder(10) as builder:
        for batch in batches:
            builder.add_event(batch)
        assert sum(device.tasks for device in builder.build_report([]).devices) == batches.task_count


def consume_with_top(batches):
    async def generate_no_events():
        for event in ():
            yield event

    async def run_screen():
        model = HostTopModel(is_cumulative=True)
        screen = HostTopScreen(model, generate_no_events(), "", deadline=math.inf, exit_on_run_end=False)
        async with screen.run_test(size=(160, 50)) as pilot:
            screen.action_pause()  # Stop periodic refreshes, so that only the loop below renders.
            for batch_index, batch in enumerate(batches):
                model.add_event(batch)
                if batch_index % BATCHES_PER_RENDER == 0:
                    screen.action_move_selection(0)
                    await pilot.pause(0)
                    screen.screen._compositor.render_full_update().render_segments(screen.console)
        assert model.task_count == batches.task_count

    asyncio.run(run_screen())


def time_report_command(task_count):
    """Return the wall-clock seconds that `tasktap report` takes on a capture of `task_count` tasks."""
    workload = SyntheticWorkload(devices=DEVICE_COUNT, tasks=task_count // DEVICE_COUNT, rate=1e7)
    with tempfile.TemporaryDirectory() as capture_directory:
        capture = write_synthetic_capture(Path(capture_directory), workload)
        command = [sys.executable, "-P", "-m", "tasktap.scripts", "report", capture]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start_time


def main():
    millions_of_tasks = float(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_MILLIONS_OF_TASKS
    for command_name, consume_batches in {"report": consume_with_report, "top": consume_with_top}.items():
        for name_count in (200, 2000):
            batches = BatchGenerator(name_count, int(millions_of_tasks * 1e6))
            start_cpu_seconds = time.process_time()
            consume_batches(batches)
            cpu_seconds = time.process_time() - start_cpu_seconds - batches.generation_cpu_seconds
            task_rate = batches.task_count / cpu_seconds
            middle_rss_mb, final_rss_mb = batches.rss_samples_mb
            print(
                f"{command_name:7}{name_count:5} names {task_rate / 1e6:5.1f} M tasks/s of CPU; "
                f"{middle_rss_mb:.0f} MB halfway, {final_rss_mb:.0f} MB at the end",
                flush=True,
            )
    small_capture_seconds = time_report_command(8)
    large_capture_seconds = time_report_command(8_000_000)
    print(f"tasktap report: {small_capture_seconds:.1f} s for 8 tasks, {large_capture_seconds:.1f} s for 8 M")


if __name__ == "__main__":
    main()
