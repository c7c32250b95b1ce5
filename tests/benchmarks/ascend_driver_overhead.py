"""Measure the `ascend` source on eight fake devices: CPU use when idle and loaded, and pause latency.

.venv/bin/python tests/benchmarks/ascend_driver_overhead.py
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tasktap
from tasktap.scripts.bench.processes import get_cpu_seconds
from tasktap.sources.ascend.formats import DEVICE_MAGIC

sys.path.insert(0, str(Path(__file__).parents[1]))
from fakes.ascend_hal import FakeHal, get_current_ticks

from support.cli_processes import start_supervisor, wait_until

DEVICE_COUNT = 8
CHIP_ID = 5
MEASUREMENT_SECONDS = 8
RECORDS_PER_BURST = 6400
BURST_INTERVAL_SECONDS = 0.05
RECORDS_PER_SECOND = DEVICE_COUNT * RECORDS_PER_BURST / BURST_INTERVAL_SECONDS
PAUSE_COUNT = 20


def write_record_bursts(fake_hal):
    """Append alternating begin and end records to every device's log for `MEASUREMENT_SECONDS`."""
    record_words = np.zeros((RECORDS_PER_BURST, 8), np.uint64)
    start_time = time.monotonic()
    for burst_index in range(int(MEASUREMENT_SECONDS / BURST_INTERVAL_SECONDS)):
        first_index = burst_index * RECORDS_PER_BURST
        record_indexes = np.arange(first_index, first_index + RECORDS_PER_BURST, dtype=np.uint64)
        record_types = record_indexes & 1  # 0 is a begin record, and 1 is an end record.
        sequence_numbers = record_indexes % 16
        stream_id = 1
        task_ids = record_indexes // 2 % 65536
        record_words[:, 0] = (
            record_types | sequence_numbers << 6 | DEVICE_MAGIC << 16 | stream_id << 32 | task_ids << 48
        )
        record_words[:, 1] = get_current_ticks() - RECORDS_PER_BURST + np.arange(RECORDS_PER_BURST)
        for device in range(DEVICE_COUNT):
            fake_hal.append_log(device, record_words.data)
        next_burst_time = start_time + (burst_index + 1) * BURST_INTERVAL_SECONDS
        time.sleep(max(next_burst_time - time.monotonic(), 0))


def measure_cpu_use(label, pids, run_workload):
    start_cpu_seconds = sum(map(get_cpu_seconds, pids))
    start_time = time.monotonic()
    run_workload()
    cpu_seconds = sum(map(get_cpu_seconds, pids)) - start_cpu_seconds
    print(f"{label}: {cpu_seconds / (time.monotonic() - start_time):.2%} of a core")


def measure_pause_latency(fake_hal, run_directory):
    latencies_ms = []
    for _ in range(PAUSE_COUNT):
        start_time = time.monotonic()
        tasktap.pause(directory=run_directory)
        latencies_ms.append((time.monotonic() - start_time) * 1e3)
        assert all(map(fake_hal.is_free, range(DEVICE_COUNT)))
        tasktap.resume(directory=run_directory)
    print(f"pause: median {statistics.median(latencies_ms):.0f} ms, longest {max(latencies_ms):.0f} ms")


def run_benchmark(output_directory):
    fake_hal = FakeHal(output_directory, dict.fromkeys(range(DEVICE_COUNT), CHIP_ID))
    run_directory = Path(output_directory, "run")

    def get_channels():
        return tasktap.status(run_directory).channels

    with start_supervisor(run_directory, "ascend", env=fake_hal.env):
        wait_until(lambda: [channel.condition for channel in get_channels()] == ["reading"] * DEVICE_COUNT)
        wait_until(lambda: {channel.verdict.activity for channel in get_channels()} == {"idle"})
        pids = [process.pid for process in tasktap.status(run_directory).processes]
        measure_cpu_use("idle", pids, lambda: time.sleep(MEASUREMENT_SECONDS))
        measure_cpu_use(f"{RECORDS_PER_SECOND:,.0f} records/s", pids, lambda: write_record_bursts(fake_hal))
        measure_pause_latency(fake_hal, run_directory)

        ledgers = [ledger for channel in get_channels() for ledger in channel.ledgers]
        assembled_count = sum(ledger.in_ for ledger in ledgers if ledger.stage == "assembler")
        lost_count = sum(ledger.lost for ledger in ledgers)
        written_count = RECORDS_PER_SECOND * MEASUREMENT_SECONDS
        print(f"{assembled_count:,} of {written_count:,.0f} records assembled, {lost_count} counted as lost")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(temporary_directory)
