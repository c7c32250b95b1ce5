"""Measure the throughput, CPU time, memory and scrape latency of `--metrics` in real runs.

.venv/bin/python tests/benchmarks/metrics_overhead.py [SHAPE...]
"""

import re
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tasktap.scripts.bench.processes import get_cpu_seconds

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.cli_processes import find_free_port_pair, get_process_status, get_pss_kb, start_supervisor
from support.metrics_client import ScrapedMetrics, http_get, scrape_metrics

WARM_UP_SECONDS = 5
SCRAPE_COUNT = 11
SCRAPE_INTERVAL_SECONDS = 1.05  # Just over the snapshot interval, so that each scrape renders a new page.
WORKLOAD_OPTIONS_BY_SHAPE = {
    "5M": "devices=8,rate=1e7",
    "5M-1-device": "devices=1,rate=1e7",
    "5k": "devices=8,rate=1e4",
    "subtasks": "devices=8,rate=1e7,subtasks=8,subtask_every=10",
    "100k-names": "devices=8,rate=2e6,names=100000",
    "128-devices": "devices=128,rate=1e6",
}


@dataclass(frozen=True, kw_only=True)
class ScrapeSample:
    """One scrape, and the resource use of the metrics process immediately after it."""

    start_time: float
    latency_ms: float
    body: bytes
    cpu_seconds: float
    pss_mb: float


def measure_scrape(port, metrics_pid):
    start_time = time.perf_counter()
    http_status, body = http_get(port, "/metrics")
    assert http_status == 200
    return ScrapeSample(
        start_time=start_time,
        latency_ms=1000 * (time.perf_counter() - start_time),
        body=body,
        cpu_seconds=get_cpu_seconds(metrics_pid),
        pss_mb=get_pss_kb(metrics_pid) / 1024,
    )


def parse_snapshot_time(body):
    return float(re.search(rb"last_poll\w+\{.*\} (.*)", body)[1])


def count_missed_tasks(page):
    return page("tasks_lost_total", stage="subscriber") or 0


def measure_shape(shape_name, run_directory):
    port = find_free_port_pair()
    samples = []
    with start_supervisor(
        run_directory, f"synthetic:{WORKLOAD_OPTIONS_BY_SHAPE[shape_name]}", "--metrics", port
    ):
        scrape_metrics(port, lambda page: page("tasks_total"))
        time.sleep(WARM_UP_SECONDS)
        metrics_pid = get_process_status(run_directory, "metrics").pid
        for _ in range(SCRAPE_COUNT):
            time.sleep(SCRAPE_INTERVAL_SECONDS)
            samples.append(measure_scrape(port, metrics_pid))

    first = samples[0]
    last = samples[-1]
    first_page = ScrapedMetrics(first.body)
    last_page = ScrapedMetrics(last.body)
    cpu_fraction = (last.cpu_seconds - first.cpu_seconds) / (last.start_time - first.start_time)
    task_count = last_page("tasks_total") - first_page("tasks_total")
    # A page's counters are as of its snapshot, which is earlier than the scrape.
    task_rate = task_count / (parse_snapshot_time(last.body) - parse_snapshot_time(first.body))
    missed_count = count_missed_tasks(last_page) - count_missed_tasks(first_page)
    latencies_ms = [sample.latency_ms for sample in samples]
    print(
        f"{shape_name:13}{task_rate / 1e6:10.3f}{missed_count:9.0f}{cpu_fraction:7.1%}"
        f"{task_rate / cpu_fraction / 1e6:14.1f}{first.pss_mb:9.0f}{last.pss_mb:8.0f}"
        f"{len(last_page.samples):8}{statistics.median(latencies_ms):11.0f}{max(latencies_ms):7.0f}",
        flush=True,
    )


def main():
    print(f"{'':13} M tasks/s   missed    CPU  M/CPU-second MB first MB last  series  scrape ms  worst")
    for shape_name in sys.argv[1:] or WORKLOAD_OPTIONS_BY_SHAPE:
        with tempfile.TemporaryDirectory() as run_directory:
            measure_shape(shape_name, Path(run_directory))


if __name__ == "__main__":
    main()
