"""Each command names the files that it skips, and reports unreadable ones as a gap."""

import json
import re

import pytest

from support.cli_processes import run_tasktap
from support.terminals import run_on_terminal
from support.traces import (
    make_long_trace_json,
    parse_csv_rows,
    write_partly_readable_traces,
    write_trace_file,
)

GAP_REASON = "a file or directory was unreadable"


@pytest.fixture
def trace_directory(tmp_path):
    return write_partly_readable_traces(tmp_path / "traces")


def write_other_json_files(directory):
    for index in range(100):
        write_trace_file(directory / f"config{index}.json", "{}")


def assert_skipped_files_are_named(result, trace_directory):
    assert result.returncode == 0, result.stderr
    assert f"skipped {trace_directory}/rank1.json: the trace is cut short" in result.stderr
    assert f"skipped {trace_directory}/cpu.json: this trace has no GPU tasks" in result.stderr


def test_export_names_all_skipped_files_and_reports_the_gap(trace_directory):
    write_other_json_files(trace_directory)
    result = run_tasktap("export", trace_directory, "-o", "-")
    assert_skipped_files_are_named(result, trace_directory)
    assert len(re.findall(r"config\d+\.json", result.stderr)) == 100
    assert len(parse_csv_rows(result.stdout)) == 1
    assert GAP_REASON in result.stderr


def test_export_on_a_terminal_shows_progress_and_only_the_first_skipped_files(trace_directory, tmp_path):
    write_other_json_files(trace_directory)
    write_trace_file(trace_directory / "rank0.json", make_long_trace_json(9))
    exit_status, output = run_on_terminal("export", trace_directory, "-o", tmp_path / "tasks.csv")
    assert exit_status == 0
    assert "Reading traces" in output
    assert "wrote 9 tasks" in output
    assert len(re.findall(r"config\d+\.json", output)) == 8
    assert "rank1.json" in output
    assert "skipped 92 more" in output
    assert {path.name for path in tmp_path.iterdir()} == {"traces", "tasks.csv"}


def test_report_names_skipped_files_and_reports_the_gap(trace_directory):
    result = run_tasktap("report", trace_directory, "--json")
    assert_skipped_files_are_named(result, trace_directory)
    assert [loss["reason"] for loss in json.loads(result.stdout)["losses"]] == [GAP_REASON]


def test_top_names_skipped_files(trace_directory):
    assert_skipped_files_are_named(run_tasktap("top", trace_directory), trace_directory)


def test_run_names_skipped_files(trace_directory, run_directory):
    result = run_tasktap("run", trace_directory, "--dir", run_directory)
    assert_skipped_files_are_named(result, trace_directory)
