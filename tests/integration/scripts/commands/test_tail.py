"""`tasktap tail`, and the options of `tasktap run` that decide what it receives."""

import json
import os
import subprocess

import pytest

import tasktap

from support.captures import EVENT_RECORD, CaptureBuilder, to_unix_ns
from support.cli_processes import (
    parse_sorted_csv_rows,
    run_tasktap,
    start_supervisor,
    start_tasktap,
    strip_log,
    wait_until,
)
from support.terminals import run_on_terminal

MEMCPY = 5


@pytest.fixture(scope="module")
def capture_path(tmp_path_factory):
    """One task of each of four kinds on device 0, and a task with subtasks on device 1."""
    capture = CaptureBuilder()
    capture.add_launch(2, 1, 0, "Add\x1b[2J")
    capture.add_launch(2, 2, 1, "hcom_allReduce")
    capture.add_launch(2, 3, 2, runtime_type=MEMCPY)
    capture.add_launch(2, 4, 3, runtime_type=EVENT_RECORD)
    for task in (1, 2, 3, 4):
        capture.add_task_records(2, task, 100 * task)
    capture.add_launch(7, 9, 4, "Mul", device=1)
    capture.add_task_records(7, 9, 50, subtasks=[0, 1], device=1)
    return capture.write(tmp_path_factory.mktemp("capture"))


@pytest.fixture(scope="module")
def tail_outputs(capture_path, tmp_path_factory):
    """The outputs of three `tail` commands that read the same run."""
    run_directory = tmp_path_factory.mktemp("tail") / "run"
    options = {"env": os.environ | {"TASKTAP_DIR": str(run_directory)}, "stdout": subprocess.PIPE}
    with (
        start_supervisor(run_directory, capture_path, "--wait-for=3") as supervisor,
        start_tasktap("tail", "--device=1", **options) as csv_tail,
        start_tasktap("tail", "--events", "--device=0", **options) as event_tail,
    ):
        outputs = {"terminal": run_on_terminal("tail", "--dir", run_directory)}
        for name, process in (("csv", csv_tail), ("events", event_tail)):
            outputs[name], stderr = process.communicate()
            assert (process.returncode, stderr) == (0, "")
        assert (supervisor.wait(), strip_log(supervisor.stderr.read())) == (0, "")
    return outputs


def test_tail_in_a_pipe_prints_csv_rows_of_the_selected_device(tail_outputs):
    assert parse_sorted_csv_rows(tail_outputs["csv"]) == [
        ("1", "7", "9", subtask, "Mul", "Mul", kind, str(to_unix_ns(start)), str(to_unix_ns(end)), "ok")
        for subtask, kind, start, end in [
            ("", "KERNEL_AIVEC", 50, 59),
            ("0", "MIX_AIC", 51, 52),
            ("1", "MIX_AIC", 53, 54),
        ]
    ]


def test_tail_events_prints_json_lines_with_a_type(tail_outputs):
    events = map(json.loads, tail_outputs["events"].splitlines())
    assert [(event["type"], event["device"], event.get("tasks")) for event in events] == [
        ("channel_opened", 0, None),
        ("channel_closed", 0, 4),
    ]


def test_tail_on_a_terminal_prints_a_table_with_escaped_names(tail_outputs):
    status, output = tail_outputs["terminal"]
    assert (status, "\x1b" in output) == (0, False)
    assert {
        "start           dev stream  task   duration  type           name",
        "08:00:00.000100   0      2     1    9.00 us  KERNEL_AIVEC   Add\\x1b[2J",
        "08:00:00.000050   1      7     9    9.00 us  KERNEL_AIVEC   Mul +2",
    } <= set(output.splitlines())


def test_run_with_kinds_publishes_only_those_kinds(run_directory, capture_path):
    run_options = ("--kinds=communication, Copy", "--wait-for=1")
    with start_supervisor(run_directory, capture_path, *run_options) as supervisor:
        result = run_tasktap("tail", "--dir", run_directory)
        assert (result.returncode, result.stderr) == (0, "")
        assert (supervisor.wait(), strip_log(supervisor.stderr.read())) == (0, "")
    rows = parse_sorted_csv_rows(result.stdout)
    assert [(row[2], row[4], row[6]) for row in rows] == [
        ("2", "hcom_allReduce", "KERNEL_AIVEC"),
        ("3", "", "MEMCPY_ASYNC"),
    ]


def test_run_with_wait_for_reads_nothing_until_all_subscribers_connect(run_directory, capture_path):
    tail_arguments = ("tail", "--dir", run_directory)
    with (
        start_tasktap(*tail_arguments, stdout=subprocess.PIPE) as first_tail,
        start_supervisor(run_directory, capture_path, "--wait-for=2"),
    ):
        wait_until(lambda: tasktap.status(run_directory).subscribers == 1)
        wait_until(
            lambda: all(process.state == "running" for process in tasktap.status(run_directory).processes)
        )
        assert (tasktap.status(run_directory).state, tasktap.status(run_directory).channels) == (
            "waiting",
            [],
        )
        rows = parse_sorted_csv_rows(run_tasktap(*tail_arguments).stdout)
        assert (len(rows), parse_sorted_csv_rows(first_tail.stdout.read())) == (7, rows)
