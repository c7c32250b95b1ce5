"""Devices that share a number are distinct in every view and export."""

import csv
import io
import json
import re

import pyarrow.parquet
import pytest

from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_NAMES

from support.cli_processes import run_tasktap
from support.exports import export_from_one_run
from support.in_process_cli import run_tasktap_in_process
from support.pftrace import read_slices


@pytest.fixture
def two_host_traces(tmp_path):
    """Device 0 of two hosts. Each is 50% busy, at the times when the other is idle but for 10 us."""
    directory = tmp_path / "traces"
    directory.mkdir()
    for rank, host, spans_us in ((0, "node-a", [(0, 40), (90, 10)]), (8, "node-b", [(0, 10), (60, 40)])):
        kernel = {
            "ph": "X",
            "cat": "kernel",
            "name": "gemm",
            "pid": 0,
            "tid": 7,
            "args": {"device": 0, "stream": 7},
        }
        trace = {
            "host_name": host,
            "distributedInfo": {"rank": rank, "world_size": 16},
            "baseTimeNanoseconds": 1_790_000_000 * 10**9,
            "traceEvents": [kernel | {"ts": 1000 + start, "dur": duration} for start, duration in spans_us],
        }
        (directory / f"rank{rank}.json").write_text(json.dumps(trace))
    return directory


def test_report_of_two_hosts_has_an_entry_for_each(two_host_traces, tmp_path):
    saved_path = tmp_path / "report.json"
    saved_path.write_text(run_tasktap("report", two_host_traces, "--json").stdout)
    devices = json.loads(saved_path.read_text())["devices"]
    assert [(entry["device"], entry["host"], entry["rank"], entry["busy_share"]) for entry in devices] == [
        (0, "node-a", 0, 0.5),
        (0, "node-b", 8, 0.5),
    ]
    text = run_tasktap_in_process("report", saved_path, "--against", saved_path).stdout
    assert re.findall(r"(?m)^  (0 \(.*\)) +2 +100.00 us +50.0%", text) == [
        "0 (node-a, rank 0)",
        "0 (node-b, rank 8)",
    ]
    assert "before: busy for 100.00 us of device time, 50.0%" in text


def test_top_of_two_hosts_has_a_line_for_each(two_host_traces):
    text = run_tasktap("top", two_host_traces).stdout
    assert re.findall(r"(?m)^(0 \(.*\)) 50.0% .* ended$", text) == [
        "0 (node-a, rank 0)",
        "0 (node-b, rank 8)",
    ]


def test_export_in_every_format_includes_the_host(two_host_traces, tmp_path, run_directory):
    paths = {suffix: tmp_path / f"tasks{suffix}" for suffix in (".csv", ".jsonl", ".parquet", ".pftrace")}
    export_from_one_run(two_host_traces, run_directory, paths.values())
    tables = [
        list(csv.DictReader(io.StringIO(paths[".csv"].read_text()))),
        list(map(json.loads, paths[".jsonl"].read_text().splitlines())),
        pyarrow.parquet.read_table(paths[".parquet"]).to_pylist(),
    ]
    for rows in tables:
        assert {(row["host"], int(row["rank"])) for row in rows} == {("node-a", 0), ("node-b", 8)}
        assert list(rows[0])[19:] == ["group", "host", *COLUMN_ATTRIBUTE_NAMES]
    titles = {trace_slice.track[1] for trace_slice in read_slices(paths[".pftrace"].read_bytes())}
    assert sorted(title.split(",")[0] for title in titles) == ["device 0 (node-a", "device 0 (node-b"]
