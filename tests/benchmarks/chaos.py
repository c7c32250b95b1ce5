"""Kill processes and rescale a loaded run at random, and check that no row is lost or repeated.

    .venv/bin/python tests/benchmarks/chaos.py [--kills 1000] [--seed 0] [--devices 8] [--rate 1000000]

The stream counts as resumed once every channel has delivered a task that ended after the kill, both to a
subscriber and to an observer. At the end, the rows are compared with those of a run without faults.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import tasktap

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import fault_injection
from support.cli_processes import get_process_status, wait_until
from support.pipeline_harness import assert_ledgers_balanced

MAX_WORKERS = 4
OBSERVER_NAME = "LoggingObserver"

# One uniform sample from [0, 1) selects the fault. A sample in none of these ranges kills one process.
FORKSERVER_KILL_BELOW = 0.01
KILL_DURING_RESCALE_BELOW = 0.2
SIMULTANEOUS_KILLS_ABOVE = 0.7
KILL_DURING_RECOVERY_ABOVE = 0.8


@dataclass
class ChaosResult:
    kill_counts_by_role: Counter = field(default_factory=Counter)
    rescale_count: int = 0
    resume_seconds: list = field(default_factory=list)
    row_count: int = 0
    gaps: list = field(default_factory=list)


class FaultInjector:
    """Kills random processes of a run, and measures how long its stream takes to resume."""

    def __init__(self, *, run_directory, subscriber, observer_log, channel_ids, seed):
        self.result = ChaosResult()
        self._run_directory = run_directory
        self._subscriber = subscriber
        self._observer_log = observer_log
        self._channel_ids = channel_ids
        self._observed_end_ns_by_channel = {}
        self._partial_log_line = ""
        self._random = random.Random(seed)

    def inject_fault(self, executor):
        """Inject one random fault and wait for recovery. A concurrent rescale runs on `executor`."""
        time.sleep(self._random.uniform(0, 0.05))  # Randomize the phase within the batch interval.
        fault_sample = self._random.random()
        if fault_sample < FORKSERVER_KILL_BELOW:
            self._kill_forkserver()
            return

        rescale_future = None
        if fault_sample < KILL_DURING_RESCALE_BELOW:
            rescale_future = executor.submit(self._rescale_workers, self._random.randint(1, MAX_WORKERS))
            time.sleep(self._random.uniform(0, 0.03))
            role = "worker"
        else:
            role = self._random.choice(["producer", "worker", "worker", "observer"])
        process = self._choose_running_process(role)
        kill_time_ns = self._kill_process(process)

        if fault_sample > KILL_DURING_RECOVERY_ABOVE:
            restarted_process = wait_until(lambda: self._find_restarted_process(process))
            time.sleep(self._random.uniform(0, 0.02))
            kill_time_ns = self._kill_process(restarted_process)
        elif fault_sample > SIMULTANEOUS_KILLS_ABOVE:
            second_role = "worker" if role == "producer" else "producer"
            kill_time_ns = self._kill_process(self._choose_running_process(second_role))

        wait_until(lambda: self._has_resumed_after(kill_time_ns))
        self.result.resume_seconds.append((time.time_ns() - kill_time_ns) / 1e9)
        if rescale_future is not None:
            rescale_future.result()

    def _kill_forkserver(self):
        forkserver = self._choose_running_process("forkserver")
        self._kill_process(forkserver)
        wait_until(lambda: get_process_status(self._run_directory, "forkserver").pid != forkserver.pid)
        processes = tasktap.status(self._run_directory).processes
        worker_count = sum(process.role == "worker" for process in processes)
        # Adding a worker needs a fork, so this returns only once a new forkserver is running.
        self._rescale_workers(worker_count + 1)

    def _find_restarted_process(self, killed_process):
        process = get_process_status(self._run_directory, killed_process.name)
        if process.pid and process.pid != killed_process.pid:
            return process
        return None

    def _choose_running_process(self, role):
        def list_running_processes():
            status = tasktap.status(self._run_directory)
            for channel in status.channels:
                assert_ledgers_balanced(channel.ledgers)
            return [process for process in status.processes if process.role == role and process.pid]

        return self._random.choice(wait_until(list_running_processes))

    def _kill_process(self, process):
        """Send SIGKILL to `process`, and return the wall-clock time in nanoseconds."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
            self.result.kill_counts_by_role[process.role] += 1
        return time.time_ns()

    def _rescale_workers(self, worker_count):
        # The request fails if a worker is killed while it is being added or removed.
        with contextlib.suppress(tasktap.TasktapError):
            tasktap.scale(worker_count, self._run_directory)
        self.result.rescale_count += 1

    def _has_resumed_after(self, time_ns):
        *lines, self._partial_log_line = (self._partial_log_line + self._observer_log.read()).split("\n")
        for entry in map(json.loads, lines):
            if entry["type"] == "tasks":
                self._observed_end_ns_by_channel[entry["channel"]] = entry["end_ns"]
        has_observer_resumed = all(
            self._observed_end_ns_by_channel.get(channel_id, 0) > time_ns for channel_id in self._channel_ids
        )
        return has_observer_resumed and self._subscriber.has_tasks_after(time_ns, self._channel_ids)


def run_chaos_test(output_directory, kill_count, seed, device_count, records_per_second):
    """Inject faults until `kill_count` processes were killed, check the rows, and return a `ChaosResult`."""
    run_directory = output_directory / "run"
    observer_log_path = output_directory / OBSERVER_NAME
    source = fault_injection.make_live_source(device_count, records_per_second)
    observer_arguments, run_options = fault_injection.make_observer_arguments(output_directory, OBSERVER_NAME)
    run_context = fault_injection.start_run_with_subscriber(
        run_directory, source, "--workers=2", *observer_arguments, **run_options
    )
    with (
        run_context as (supervisor, subscriber),
        observer_log_path.open() as observer_log,
        ThreadPoolExecutor(1) as executor,
    ):
        injector = FaultInjector(
            run_directory=run_directory,
            subscriber=subscriber,
            observer_log=observer_log,
            channel_ids=range(1, device_count + 1),
            seed=seed,
        )
        while injector.result.kill_counts_by_role.total() < kill_count:
            injector.inject_fault(executor)
        channel_digests = subscriber.get_channel_digests()
        digest = fault_injection.stop_run_and_get_digest(supervisor, subscriber)

    fault_injection.assert_matches_baseline(source, channel_digests, digest)
    log_entries = fault_injection.read_observer_log(observer_log_path)
    assert fault_injection.count_logged_tasks(log_entries) == digest.task_counts

    result = injector.result
    record_count = sum(event.ledgers[-1].out for event in digest.get_events_of_type(tasktap.ChannelClosed))
    result.row_count = record_count // 2  # A row has a begin record and an end record.
    result.gaps = digest.get_events_of_type(tasktap.Gap)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--rate", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tasktap-chaos-") as temporary_directory:
        result = run_chaos_test(
            Path(temporary_directory),
            kill_count=options.kills,
            seed=options.seed,
            device_count=options.devices,
            records_per_second=options.rate,
        )

    kills_by_role = ", ".join(f"{count} {role}" for role, count in result.kill_counts_by_role.most_common())
    print(
        f"{result.kill_counts_by_role.total():,} kills ({kills_by_role}) and {result.rescale_count} rescales"
    )
    p50_ms, p99_ms, max_ms = np.percentile(result.resume_seconds, [50, 99, 100]) * 1000
    print(f"time to resume: p50 {p50_ms:.0f} ms, p99 {p99_ms:.0f} ms, max {max_ms:.0f} ms")
    lost_record_count = sum(gap.count for gap in result.gaps)
    if lost_record_count:
        sys.exit(
            f"{result.row_count:,} rows; devices lost {lost_record_count:,} records, all reported as gaps"
        )
    print(f"{result.row_count:,} rows, none lost or repeated")


if __name__ == "__main__":
    main()
