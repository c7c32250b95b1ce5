"""`tasktap bench`, at a small scale."""

import json
import os

import pytest

from support.cli_processes import run_tasktap
from support.in_process_cli import run_tasktap_in_process


@pytest.fixture
def run_benchmarks(tmp_path):
    def run_and_parse(*names):
        options = "--scale=0.001", "--passes=1", "--seconds=0.3", "--json"
        result = run_tasktap("bench", *names, *options, env=os.environ | {"TMPDIR": str(tmp_path)})
        assert (result.returncode, result.stderr, list(tmp_path.iterdir())) == (0, "", [])
        results = list(map(json.loads, result.stdout.splitlines()))
        assert tuple(entry.pop("bench") for entry in results) == names
        return results

    return run_and_parse


def test_throughput_benchmarks_count_every_record(run_benchmarks):
    *throughputs, export = run_benchmarks("plain", "mixed", "subtasks", "parquet")
    assert all(result.pop("records_per_s") > 0 for result in throughputs)
    assert throughputs == [
        {"feed": "plain", "records": 4000, "tasks": 2000, "subtasks": 0},
        {"feed": "mixed", "records": 5400, "tasks": 1500, "subtasks": 1200},
        {"feed": "subtasks", "records": 5100, "tasks": 150, "subtasks": 2400},
    ]
    assert export["tasks"] == 10_000
    assert min(export.values()) > 0


def test_overhead_benchmarks_count_every_process_and_separate_the_generator(run_benchmarks):
    loaded, idle = run_benchmarks("loaded", "idle-feeds")
    process_names = {"supervisor", "forkserver", "producer-0", "worker-0", "watcher"}
    for overhead, expected_names in ((loaded, {*process_names, "metrics"}), (idle, process_names)):
        assert overhead["cpu_percent_by_process"].keys() == expected_names
        total_percent = sum(overhead["cpu_percent_by_process"].values())
        assert overhead["cpu_percent"] + overhead["generator_percent"] == pytest.approx(total_percent)
        assert 0 < overhead["p50_ms"] <= overhead["p99_ms"]
        assert overhead["memory_mb"] > 100


def test_fan_out_and_startup_benchmarks_report_their_fields(run_benchmarks):
    fan_out, startup_times = run_benchmarks("subscribers", "start")
    assert fan_out == {"subscribers": 2, "tasks": 152, "lost": 0, "gaps": 0}
    assert startup_times.keys() == {"status_seconds", "help_seconds", "import_seconds"}


@pytest.mark.parametrize(
    ("argument", "error"), [("plane", "no benchmark 'plane'"), ("--seconds=nan", "--seconds must be")]
)
def test_bench_with_invalid_argument_fails_before_any_benchmark(argument, error):
    result = run_tasktap_in_process("bench", "plain", argument)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert error in result.stderr
