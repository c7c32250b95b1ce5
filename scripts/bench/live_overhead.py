"""Benchmarks of a continuous run: its CPU time, its memory and its delivery latency."""

import contextlib
import gzip
import re
import socket
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from typing import NamedTuple

import msgspec
import numpy as np

from tasktap.client.batch import TaskBatch
from tasktap.client.control import status
from tasktap.client.subscription import Subscription, subscribe
from tasktap.feed.writer import Feed
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import ChannelOpened, Gap
from tasktap.scripts.bench import processes

DEVICE_COUNT = 8
RECORDS_PER_TASK = 2
LOW_LATENCY_BATCH_MS = 0.5
WARM_UP_FRACTION = 0.4  # Of the measured time. With the default `--seconds`, this fills the history.
MAX_LOADED_WARM_UP_SECONDS = 4
MAX_IDLE_WARM_UP_SECONDS = 2
MAX_SINGLE_TASK_PHASE_SECONDS = 2  # The time in which each idle device runs one task.
BACKLOG_DRAIN_SECONDS = 0.05
SCRAPE_INTERVAL_SECONDS = 15
SCRAPE_TIMEOUT_SECONDS = 30
MAX_LATENCY_SAMPLES = 1 << 23  # The capacity of a ring buffer, which retains the newest.


class OverheadResult(msgspec.Struct, frozen=True, kw_only=True):
    """The field names are the keys of `bench --json`."""

    records_per_s: float
    cpu_percent: float  # Of one core, for all processes of the run, excluding the synthetic generator.
    generator_percent: float
    cpu_percent_by_process: dict[str, float]  # The producer's value includes the generator.
    memory_mb: float
    p50_ms: float
    p99_ms: float
    gaps: int

    def __str__(self) -> str:
        generator = f" and {self.generator_percent:.1f}% for the generator" if self.generator_percent else ""
        return (
            f"{self.cpu_percent:.2f}% of a core{generator}, {self.memory_mb:.0f} MB, "
            f"p50 {self.p50_ms:.2f} ms, p99 {self.p99_ms:.2f} ms, {self.gaps} gaps"
        )


class _ResourceUsage(NamedTuple):
    cpu_percent_by_process: dict[str, float]
    generator_percent: float
    memory_mb: float


class _LatencyRecorder:
    """A subscriber that records the time from each task's end to its delivery."""

    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self.channel_count = 0
        self.gap_count = 0
        self.task_count = 0
        # Filled now, so that page faults do not add to the measured latency.
        self._latencies_ns = np.full(MAX_LATENCY_SAMPLES, -1)

    def receive_events(self, seconds: float, stop_condition: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while not stop_condition() and (remaining_seconds := deadline - time.monotonic()) > 0:
            event = self._subscription.receive(remaining_seconds)
            if isinstance(event, TaskBatch):
                self._record_latencies(event)
            elif self._subscription.has_ended:
                raise TasktapError("the benchmark's run ended early")
            elif isinstance(event, ChannelOpened):
                self.channel_count += 1
            elif isinstance(event, Gap):
                self.gap_count += 1

    def receive_until(self, condition: Callable[[], bool]) -> None:
        timeout_seconds = processes.STARTUP_TIMEOUT_SECONDS
        self.receive_events(timeout_seconds, condition)
        if not condition():
            raise TasktapError(f"the benchmark's run did not send the expected events in {timeout_seconds} s")

    def get_percentile_ms(self, percentile: float) -> float:
        return float(np.percentile(self._latencies_ns[: self.task_count], percentile)) / 1e6

    def _record_latencies(self, batch: TaskBatch) -> None:
        now_ns = time.time_ns()
        ends_ns = batch.to_numpy()["end_ns"]
        write_index = self.task_count % MAX_LATENCY_SAMPLES
        destination = self._latencies_ns[write_index : write_index + len(ends_ns)]
        np.subtract(now_ns, ends_ns[: len(destination)], out=destination)
        wrapped_ends_ns = ends_ns[len(destination) :]
        self._latencies_ns[: len(wrapped_ends_ns)] = now_ns - wrapped_ends_ns
        self.task_count += len(ends_ns)


class _ResourceMeter:
    """Measures the processes of a run, from its construction until `measure_usage`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._pids = {process.name: process.pid for process in status(directory).processes if process.pid}
        self._start_generator_seconds = self._read_generator_seconds()
        self._start_time = time.monotonic()
        self._start_cpu_seconds = self._read_cpu_seconds()

    def measure_usage(self) -> _ResourceUsage:
        elapsed_seconds = time.monotonic() - self._start_time
        cpu_percents = {
            name: 100 * (cpu_seconds - self._start_cpu_seconds[name]) / elapsed_seconds
            for name, cpu_seconds in self._read_cpu_seconds().items()
        }
        generator_seconds = self._read_generator_seconds() - self._start_generator_seconds
        return _ResourceUsage(
            cpu_percent_by_process=cpu_percents,
            generator_percent=100 * generator_seconds / elapsed_seconds,
            memory_mb=processes.measure_process_tree_pss_mb(self._pids["supervisor"]),
        )

    def _read_cpu_seconds(self) -> dict[str, float]:
        return {name: processes.get_cpu_seconds(pid) for name, pid in self._pids.items()}

    def _read_generator_seconds(self) -> float:
        return sum(channel.generator_seconds for channel in status(self._directory).channels)


def measure_under_load(records_per_second: float, seconds: float, *run_options: str) -> OverheadResult:
    """Measure a run with one subscriber, and with metrics that are scraped at Prometheus's default rate."""
    source = f"synthetic:devices={DEVICE_COUNT},rate={records_per_second}"
    port = _find_free_port()
    with (
        processes.start_supervisor(source, f"--metrics={port}", *run_options) as directory,
        _open_latency_recorder(directory) as recorder,
    ):
        recorder.receive_until(lambda: recorder.channel_count == DEVICE_COUNT)
        recorder.receive_events(min(WARM_UP_FRACTION * seconds, MAX_LOADED_WARM_UP_SECONDS))
        meter = _ResourceMeter(directory)
        # The tasks that were queued while the meter started are late because of this process.
        recorder.receive_events(BACKLOG_DRAIN_SECONDS)
        recorder.task_count = 0
        start_time = time.monotonic()
        for interval_seconds in np.diff([*np.arange(0, seconds, SCRAPE_INTERVAL_SECONDS), seconds]):
            with _scrape_metrics(port):
                recorder.receive_events(interval_seconds)
        measured_rate = RECORDS_PER_TASK * recorder.task_count / (time.monotonic() - start_time)
        usage = meter.measure_usage()
        recorder.receive_until(lambda: recorder.task_count > 0)
    return _build_result(usage, recorder, measured_rate)


def measure_idle_devices(seconds: float) -> OverheadResult:
    """A synthetic device has a constant rate, so a second run measures the latency of a single task."""
    # With these options, the first record is due after several minutes.
    idle_source = f"synthetic:devices={DEVICE_COUNT},streams=2048,rate=1"
    with processes.start_supervisor(idle_source, wait_for=0) as directory:
        usage = _measure_idle_usage(directory, seconds)
    rate = RECORDS_PER_TASK * DEVICE_COUNT / min(seconds, MAX_SINGLE_TASK_PHASE_SECONDS)
    with (
        processes.start_supervisor(f"synthetic:devices={DEVICE_COUNT},streams=1,rate={rate}") as directory,
        _open_latency_recorder(directory) as recorder,
    ):
        recorder.receive_until(lambda: recorder.task_count >= DEVICE_COUNT)
    return _build_result(usage, recorder)


def measure_idle_feeds(seconds: float) -> OverheadResult:
    """The latency includes the time for which a `Feed` buffers a task."""
    with processes.start_supervisor("feed", wait_for=0) as directory, contextlib.ExitStack() as stack:
        feeds = [stack.enter_context(Feed(device, directory=directory)) for device in range(DEVICE_COUNT)]
        for feed in feeds:
            feed.register(0, 1, "task")  # A feed does not buffer its first write, so that is not measured.
            feed.flush(processes.STARTUP_TIMEOUT_SECONDS)
        usage = _measure_idle_usage(directory, seconds)
        with _open_latency_recorder(directory) as recorder:
            for feed in feeds:
                recorder.receive_events(min(seconds, MAX_SINGLE_TASK_PHASE_SECONDS) / (DEVICE_COUNT + 1))
                feed.begin(0, 1)
                feed.end(0, 1)
            recorder.receive_until(lambda: recorder.task_count >= DEVICE_COUNT)
    return _build_result(usage, recorder)


def _build_result(
    usage: _ResourceUsage, recorder: _LatencyRecorder, records_per_second: float = 0
) -> OverheadResult:
    return OverheadResult(
        records_per_s=records_per_second,
        cpu_percent=sum(usage.cpu_percent_by_process.values()) - usage.generator_percent,
        generator_percent=usage.generator_percent,
        cpu_percent_by_process=usage.cpu_percent_by_process,
        memory_mb=usage.memory_mb,
        p50_ms=recorder.get_percentile_ms(50),
        p99_ms=recorder.get_percentile_ms(99),
        gaps=recorder.gap_count,
    )


@contextlib.contextmanager
def _open_latency_recorder(directory: str) -> Iterator[_LatencyRecorder]:
    with subscribe(directory, timeout=processes.STARTUP_TIMEOUT_SECONDS) as subscription:
        yield _LatencyRecorder(subscription)


def _measure_idle_usage(directory: str, seconds: float) -> _ResourceUsage:
    """Wait until all channels are open, and then measure for `seconds` with no subscriber."""
    with subscribe(directory, recent_seconds=processes.STARTUP_TIMEOUT_SECONDS) as subscription:
        recorder = _LatencyRecorder(subscription)
        recorder.receive_until(lambda: recorder.channel_count == DEVICE_COUNT)
        recorder.receive_events(min(WARM_UP_FRACTION * seconds, MAX_IDLE_WARM_UP_SECONDS))
    meter = _ResourceMeter(directory)
    time.sleep(seconds)
    return meter.measure_usage()


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextlib.contextmanager
def _scrape_metrics(port: int) -> Iterator[None]:
    """Request the metrics before the block and read them after it, so that the subscriber never waits."""
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=SCRAPE_TIMEOUT_SECONDS)) as connection:
        connection.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})
        yield
        page = gzip.decompress(connection.getresponse().read())
    if re.search(rb'tasktap_gaps_total\{.*stage="subscriber"\} [1-9]', page):
        raise TasktapError("the metrics observer lost tasks during the benchmark")
