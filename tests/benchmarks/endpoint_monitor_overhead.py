"""Measure the CPU time and memory that endpoint monitors add to an idle run.

    .venv/bin/python tests/benchmarks/endpoint_monitor_overhead.py [SECONDS]

The host has 8 GPUs, each with five endpoints: NVML, NVLink, a port, verbs and a network interface. The
libraries and sysfs are fakes, so the results exclude the memory and CPU time of the real ones.
"""

import sys
import tempfile
import time
from pathlib import Path

import tasktap
from tasktap.scripts.bench.processes import get_cpu_seconds

sys.path.insert(0, str(Path(__file__).parents[1]))
from fakes.health import FakeHost

from support.cli_processes import get_pss_kb, start_supervisor, wait_until

GPU_COUNT = 8
ENDPOINTS_PER_GPU = 5
DEFAULT_SECONDS = 30
STARTUP_TIMEOUT_SECONDS = 120


def measure_idle_run(run_directory, host, discovery_option, endpoint_count, seconds):
    def count_started_endpoints():
        return sum(endpoint.state != "starting" for endpoint in tasktap.status(run_directory).endpoints)

    config_path = host.state_directory / "run.toml"
    config_path.write_text('sysfs = "../sys"')
    with start_supervisor(run_directory, "--config", config_path, discovery_option, env=host.env):
        wait_until(lambda: tasktap.status(run_directory).state == "running", STARTUP_TIMEOUT_SECONDS)
        wait_until(lambda: count_started_endpoints() == endpoint_count)
        pids = [process.pid for process in tasktap.status(run_directory).processes]
        start_cpu_seconds = sum(map(get_cpu_seconds, pids))
        time.sleep(seconds)
        cpu_fraction = (sum(map(get_cpu_seconds, pids)) - start_cpu_seconds) / seconds
        pss_mb = sum(map(get_pss_kb, pids)) / 1024
        print(
            f"{endpoint_count:2} endpoints, {len(pids):2} processes: "
            f"{cpu_fraction:.2%} of a core, {pss_mb:.0f} MB"
        )


def main():
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_SECONDS
    with tempfile.TemporaryDirectory() as temporary_directory:
        host = FakeHost(temporary_directory, GPU_COUNT, ["nvml", "verbs"])
        run_directory = Path(temporary_directory, "run")
        measure_idle_run(run_directory, host, "--no-discover-endpoints", 0, seconds)
        measure_idle_run(run_directory, host, "--discover-endpoints", GPU_COUNT * ENDPOINTS_PER_GPU, seconds)


if __name__ == "__main__":
    main()
