"""The `bench` command."""

from typing import Annotated

from typer import Argument, Option

lazy from tasktap.scripts.bench.suite import run_benchmarks


def benchmark_host(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[NAME]...",
            help="Run only these benchmarks: plain, mixed, subtasks, loaded, latency, idle, idle-feeds, "
            "subscribers, parquet, start.",
        ),
    ] = None,
    scale: Annotated[
        float, Option(metavar="X", help="Multiply sizes and rates by X. At 1, up to 2.1 GB is written.")
    ] = 1,
    seconds: Annotated[float, Option(metavar="S", help="The duration of each live measurement.")] = 8,
    pass_count: Annotated[
        int, Option("--passes", metavar="N", min=1, help="Report the best of N passes.")
    ] = 3,
    as_json: Annotated[bool, Option("--json", help="Print JSON lines.")] = False,
) -> None:
    """Measure tasktap's throughput and overhead on this host."""
    run_benchmarks(names or (), scale=scale, seconds=seconds, pass_count=pass_count, as_json=as_json)
