"""Measure the CPU time and memory that `--follow` and HCCL records cost the producer.

.venv/bin/python tests/benchmarks/capture_follow_overhead.py [TASKS]
"""

import functools
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

from capture_shapes import write_llm_capture
from msgspec.structs import replace

from tasktap.schemas.records import RECORD_DTYPE
from tasktap.schemas.source_plans import LiveCapturePlan, SyntheticWorkload
from tasktap.shm.memory import allocate_sparse_array, raise_heap_trim_threshold
from tasktap.shm.record_writer import create_record_writer
from tasktap.sources.ascend.capture.reader import open_capture
from tasktap.sources.ascend.follow.reader import GrowingCaptureReader
from tasktap.sources.base import FillResult
from tasktap.sources.planner import plan_source
from tasktap.sources.synthetic.capture_writer import write_synthetic_capture

DEFAULT_TASK_COUNT = 500_000
RING_CAPACITY_RECORDS = 1 << 18
MAX_BATCH_RECORDS = 96 * 1024
POLL_INTERVAL_SECONDS = 0.05
IDLE_SECONDS = 2
APPROXIMATE_TASKS_PER_LLM_STEP = 600


def read_batch(reader, writer):
    """Do what one iteration of the producer's loop does: fill the ring, then serialize a checkpoint."""
    writer.state["stop_position"] = writer.state["write_position"] + MAX_BATCH_RECORDS
    fill_result = reader.fill_ring(writer, None, [])
    reader.serialize_state()
    if fill_result is not FillResult.HAS_MORE:
        time.sleep(POLL_INTERVAL_SECONDS)


def measure_capture(shape_name, capture):
    (plan,) = plan_source(str(capture)).channels
    # Without its end_info files, the capture appears to be still growing.
    for end_info_path in capture.rglob("end_info*"):
        end_info_path.unlink()

    for mode in ("read", "followed"):
        writer = create_record_writer(allocate_sparse_array(RING_CAPACITY_RECORDS, RECORD_DTYPE), 0)
        start_cpu_seconds = time.process_time()
        if mode == "read":
            reader = open_capture(plan.reader, None)
        else:
            reader = GrowingCaptureReader(LiveCapturePlan(capture=plan.reader, collector=None), None)
        while reader.get_ledger().out < plan.expected_record_count:
            read_batch(reader, writer)
        record_rate = plan.expected_record_count / (time.process_time() - start_cpu_seconds)
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(
            f"{shape_name:12}{mode:9}{record_rate / 1e6:7.1f} M records per CPU second; "
            f"peak so far {peak_mb} MB",
            flush=True,
        )

    start_cpu_seconds = time.process_time()
    deadline = time.monotonic() + IDLE_SECONDS
    while time.monotonic() < deadline:
        read_batch(reader, writer)
    cpu_fraction = (time.process_time() - start_cpu_seconds) / IDLE_SECONDS
    print(f"{shape_name:12}idle     {cpu_fraction:8.2%} of a core", flush=True)


def main():
    raise_heap_trim_threshold()  # Use the same allocator settings as a producer.
    task_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_TASK_COUNT
    workload = SyntheticWorkload(tasks=task_count, rate=1e6)
    llm_step_count = task_count // APPROXIMATE_TASKS_PER_LLM_STEP + 1
    capture_writers = {
        "plain": functools.partial(write_synthetic_capture, workload=workload),
        "operators": functools.partial(write_synthetic_capture, workload=replace(workload, operators=True)),
        "llm": functools.partial(write_llm_capture, step_count=llm_step_count),
    }
    for shape_name, write_capture in capture_writers.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            capture = Path(temporary_directory)
            # A child process writes the capture, so that writing does not count toward the peak memory.
            writer_process = multiprocessing.get_context("fork").Process(target=write_capture, args=[capture])
            writer_process.start()
            writer_process.join()
            measure_capture(shape_name, capture)


if __name__ == "__main__":
    main()
