"""A soak test: sample the memory and file descriptors of a loaded run, then of one whose tasks never end.

    .venv/bin/python tests/benchmarks/resource_growth.py [--seconds 600] [--devices 8] [--rate 1000000]

Memory is the PSS of the supervisor and all its children. It rises until the history buffer has filled once.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tasktap
from tasktap.sources.ascend.formats import DEVICE_MAGIC

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import fault_injection
from support.captures import SYNC_DEVICE_TICKS, CaptureBuilder
from support.cli_processes import SubscriptionDigest, get_pss_kb, list_session_pids, start_supervisor

LOADED_RUN_SAMPLE_COUNT = 20
UNFINISHED_TASK_COUNT = 10_000_000
UNFINISHED_RUN_SAMPLE_COUNT = 5
WRITE_CHUNK_COUNT = 100


def get_total_pss_mib(pids):
    return sum(map(get_pss_kb, pids)) / 1024


def measure_loaded_run(run_directory, seconds, device_count, records_per_second):
    source = fault_injection.make_live_source(device_count, records_per_second)
    print(f"{'seconds':>8}{'records':>15}{'PSS MiB':>10}{'descriptors':>13}")
    with fault_injection.start_run_with_subscriber(run_directory, source) as (supervisor, subscriber):
        start_time = time.monotonic()
        for sample_number in range(1, LOADED_RUN_SAMPLE_COUNT + 1):
            sample_time = start_time + sample_number * seconds / LOADED_RUN_SAMPLE_COUNT
            time.sleep(max(sample_time - time.monotonic(), 0))
            pids = list_session_pids(supervisor)
            pss_mib = get_total_pss_mib(pids)
            descriptor_count = sum(map(fault_injection.count_file_descriptors, pids))
            record_count = sum(channel.ledgers[0].in_ for channel in tasktap.status(run_directory).channels)
            elapsed_seconds = time.monotonic() - start_time
            print(f"{elapsed_seconds:8.0f}{record_count:15,}{pss_mib:10.1f}{descriptor_count:13}", flush=True)
        digest = fault_injection.stop_run_and_get_digest(supervisor, subscriber)
    fault_injection.assert_losses_accounted(digest)
    gap_count = len(digest.get_events_of_type(tasktap.Gap))
    print(f"{sum(digest.task_counts.values()):,} tasks delivered, {gap_count} gaps")


def write_unfinished_task_capture(output_directory, task_count):
    """Write a capture with `task_count` begin records, each with its own task id, and no end record."""
    builder = CaptureBuilder(chip=15)
    builder.add_device_record(0, 0, 0, 0)  # This creates the device log, which is overwritten below.
    capture = builder.write(output_directory)
    with next(capture.glob("device_0/data/stars_soc.*")).open("wb") as device_log:
        for task_ids in np.array_split(np.arange(task_count), WRITE_CHUNK_COUNT):
            sequence_numbers = task_ids % 16
            record_words = np.zeros((len(task_ids), 4), np.int64)
            record_words[:, 0] = sequence_numbers << 6 | DEVICE_MAGIC << 16 | task_ids << 32
            record_words[:, 1] = SYNC_DEVICE_TICKS + task_ids
            device_log.write(record_words.data)
    return capture


def measure_unfinished_tasks(output_directory, task_count):
    capture = write_unfinished_task_capture(output_directory, task_count)
    run_directory = output_directory / "run"
    digest = SubscriptionDigest()
    pss_samples_mib = []
    with (
        start_supervisor(run_directory, capture, "--wait-for=1") as supervisor,
        tasktap.subscribe(run_directory) as events,
    ):
        for event in events:
            digest.add_event(event)
            next_sample_task_count = (len(pss_samples_mib) + 1) * task_count / UNFINISHED_RUN_SAMPLE_COUNT
            if digest.task_counts[1] >= next_sample_task_count:
                pss_samples_mib.append(get_total_pss_mib(list_session_pids(supervisor)))
    fault_injection.assert_losses_accounted(digest)
    samples_text = ", ".join(f"{pss_mib:.0f}" for pss_mib in pss_samples_mib)
    print(f"{digest.task_counts[1]:,} begins with no end; PSS MiB after each fifth: {samples_text}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--rate", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tasktap-soak-") as directory:
        measure_loaded_run(Path(directory, "loaded"), options.seconds, options.devices, options.rate)
        measure_unfinished_tasks(Path(directory, "unfinished"), UNFINISHED_TASK_COUNT)


if __name__ == "__main__":
    main()
