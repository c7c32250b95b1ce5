"""The benchmarks by name, and the output of their results."""

import functools
from collections.abc import Callable, Sequence

import msgspec

from tasktap.schemas.errors import TasktapError, check_range
from tasktap.scripts.bench import live_overhead, throughput
from tasktap.scripts.bench.fan_out import measure_fan_out
from tasktap.scripts.bench.startup_time import measure_startup_times
from tasktap.scripts.terminal import show_progress_bar

BASE_RECORDS_PER_SECOND = 1e6
MIN_SUBSCRIBER_COUNT = 2
MAX_SUBSCRIBER_COUNT = 32
NAME_COLUMN_WIDTH = 13


def run_benchmarks(
    names: Sequence[str], *, scale: float, seconds: float, pass_count: int, as_json: bool
) -> None:
    """Run the benchmarks in `names`, or all of them if it is empty."""
    check_range("--scale", scale, 1e-4, 100)
    check_range("--seconds", seconds, 0.1, 86400)
    benchmarks = _create_benchmarks(scale, seconds, pass_count)
    for name in names:
        if name not in benchmarks:
            raise TasktapError(f"there is no benchmark {name!r}; the names are {', '.join(benchmarks)}")
    for name in names or benchmarks:
        with show_progress_bar(f"Measuring {name}", None):
            result = benchmarks[name]()
        if as_json:
            labels = {"bench": name}
            if name in throughput.THROUGHPUT_WORKLOADS:
                labels["feed"] = name
            print(msgspec.json.encode(labels | msgspec.structs.asdict(result)).decode(), flush=True)
        else:
            print(f"{name:{NAME_COLUMN_WIDTH}}{result}", flush=True)


def _create_benchmarks(
    scale: float, seconds: float, pass_count: int
) -> dict[str, Callable[[], msgspec.Struct]]:
    records_per_second = BASE_RECORDS_PER_SECOND * scale
    subscriber_count = max(round(MAX_SUBSCRIBER_COUNT * min(scale, 1)), MIN_SUBSCRIBER_COUNT)
    return {
        **{
            name: functools.partial(throughput.measure_workload_throughput, name, scale, pass_count)
            for name in throughput.THROUGHPUT_WORKLOADS
        },
        "loaded": lambda: live_overhead.measure_under_load(records_per_second, seconds),
        "latency": lambda: live_overhead.measure_under_load(
            records_per_second, seconds, f"--batch-ms={live_overhead.LOW_LATENCY_BATCH_MS}"
        ),
        "idle": lambda: live_overhead.measure_idle_devices(seconds),
        "idle-feeds": lambda: live_overhead.measure_idle_feeds(seconds),
        "subscribers": lambda: measure_fan_out(
            subscriber_count=subscriber_count,
            device_count=live_overhead.DEVICE_COUNT,
            records_per_second=records_per_second,
            seconds=seconds,
        ),
        "parquet": lambda: throughput.measure_export(scale, pass_count),
        "start": lambda: measure_startup_times(live_overhead.DEVICE_COUNT, pass_count),
    }
