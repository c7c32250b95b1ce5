"""A capture that is followed while it grows gives the same rows and gaps as the finished capture."""

import json
import os
import random
import signal
import socket
import subprocess

import pytest

import tasktap

from support.captures import (
    DESTROY_FLIP_NUMBER,
    CaptureBuilder,
    close_slices,
    get_shared_capture_path,
    make_collectives_capture,
    make_operators_capture,
)
from support.cli_processes import (
    export_rows,
    parse_sorted_csv_rows,
    run_tasktap,
    signal_child,
    start_tasktap,
    wait_until,
)
from support.follow_harness import FollowHarness, IncrementalCaptureWriter
from support.pipeline_harness import read_in_steps

DEVICE_LOG = "stars_soc"
AGING_TRACKS = "aging.compact.task_track"
HASH_DICTIONARY = "hash_dic"


def make_stream_reuse_capture():
    """Stream 1 is destroyed and recreated, stream 2 wraps around early, and stream 3's graph is updated."""
    capture = CaptureBuilder(level="l1")
    for index in range(3000):
        time_us = 1000 * index
        generation, task = divmod(index, 700)
        if index > 0 and task == 0:
            capture.add_flip(1, DESTROY_FLIP_NUMBER, host_us=time_us - 300, device_us=time_us - 300)
            capture.add_flip(2, generation, host_us=time_us - 200, device_us=time_us)
        if index % 1000 == 0:
            capture.add_launch(3, 1, time_us - 1, f"graph{index}", is_persistent=True)
        for stream, first_id in ((1, 350 * (generation % 3) ** 2), (2, 0)):
            capture.add_launch(
                stream, first_id + task, time_us + 3 * stream, f"k{stream}.{index}", thread=stream
            )
            capture.add_span(time_us, time_us + 8, "overridden", thread=stream)
            capture.add_node(time_us + 8, f"op{stream}.{index}", thread=stream)
            capture.add_task_records(stream, first_id + task, time_us + 100 * stream)
        capture.add_task_records(3, 1, time_us + 300)
    return capture


CAPTURE_FACTORIES = {
    "stream reuse": make_stream_reuse_capture,
    "collectives": lambda: make_collectives_capture(3000),
}
SHARED_CAPTURE_NAMES = [
    "ascend/910b-qwen-llm",
    "ascend/910b-pypto-ffts",
    "ascend/910b-torch-mul",
    "ascend/910b-spmm-ffts",
    "ascend/910b-eye-2025",
    "ascend/310b-lpnorm-unfinished",
    *(f"ascend-edited/{name}" for name in ("chip15", "ffts", "orphans", "slices", "swizzle", "wrap")),
]


def assert_no_task_misnamed(tasks):
    """Check the tasks of `make_operators_capture`."""
    assert all(task.name in ("", f"k{task.task}", f"op{task.task}") for task in tasks)


def get_incomplete_slice_gaps(events):
    return [(gap.reason, gap.count) for gap in events.gaps if "incomplete slice" in gap.reason]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FOLLOW_SEEDS", "1"))))
@pytest.mark.parametrize("name", [*CAPTURE_FACTORIES, *SHARED_CAPTURE_NAMES])
def test_follow_of_random_appends_gives_the_finished_captures_tasks(tmp_path, fake_clock, name, seed):
    step_count = 40
    rng = random.Random(f"{name}{seed}")
    if name in CAPTURE_FACTORIES:
        finished_path = CAPTURE_FACTORIES[name]().write(tmp_path, slice_bytes=50_021)
    else:
        finished_path = get_shared_capture_path(name)
    writer = IncrementalCaptureWriter(finished_path, tmp_path)
    writer.write(1, "unaging.compact.task_track")  # No other record shows that a graph update is pending.
    fractions = dict.fromkeys(writer.slices_by_series, 0)
    end_info_step = rng.randrange(step_count)
    first_steps = {series_name: rng.randrange(15) for series_name in fractions}
    with FollowHarness(writer.path, fake_clock) as harness:
        for step in range(step_count):
            for series_name in fractions:
                if step == step_count - 1:
                    fractions[series_name] = 1
                elif step >= first_steps[series_name]:
                    fractions[series_name] = min(fractions[series_name] + rng.random() ** 3 / 4, 1)
                writer.write(fractions[series_name], series_name)
            if step == end_info_step:
                writer.write_end_info()
            harness.run_for(0.1)
            if rng.random() < 0.1:
                harness.restart_producer()
        events = harness.run_to_end()
    assert events.tasks == read_in_steps(writer.source_capture).tasks
    assert {gap.reason for gap in events.gaps} <= {"a launch was not logged in time"}


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("is_read_before_deletion", [False, True])
def test_follow_with_deleted_slices_loses_only_unread_records(
    tmp_path, fake_clock, is_restarted, is_read_before_deletion
):
    writer = IncrementalCaptureWriter(
        make_operators_capture(4000).write(tmp_path, slice_bytes=20_011), tmp_path
    )
    with FollowHarness(writer.path, fake_clock) as harness:
        writer.write(0.5, exclude=[HASH_DICTIONARY])
        if is_read_before_deletion:
            writer.write(1, HASH_DICTIONARY)
            harness.run_for(7)
        else:
            harness.run_for(3)
        writer.write(1)
        for path in writer.path.rglob("*.slice_[0-2]"):
            if not path.name.startswith("unaging"):
                path.unlink()
        if is_restarted:
            harness.restart_producer()
        writer.write_end_info()
        events = harness.run_to_end(9)
    tasks = events.tasks
    assert len({task.task for task in tasks}) == len(tasks)
    assert_no_task_misnamed(tasks)
    assert [task.name for task in tasks[-1990:]] == [f"op{task}" for task in range(2010, 4000)]
    if is_read_before_deletion:
        assert [task.name for task in tasks] == [f"op{task}" for task in range(4000)]
    else:
        assert any("slices deleted" in gap.reason for gap in events.gaps)


@pytest.mark.parametrize(
    ("series_name", "slice_index", "remaining_bytes"),
    [
        (DEVICE_LOG, 1, 0),
        (DEVICE_LOG, 1, 5000),
        (DEVICE_LOG, 1, 6400),
        (DEVICE_LOG, -1, 100),
        (AGING_TRACKS, 1, 5000),
        (HASH_DICTIONARY, 1, 5000),
    ],
)
def test_follow_with_truncated_slice_has_the_finished_captures_loss(
    tmp_path, fake_clock, series_name, slice_index, remaining_bytes
):
    finished_path = close_slices(make_operators_capture(1000).write(tmp_path, slice_bytes=12_800))
    truncated_path = sorted(finished_path.rglob(f"*{series_name}*[0-9]"))[slice_index]
    os.truncate(truncated_path, remaining_bytes)
    expected_events = read_in_steps(finished_path)
    writer = IncrementalCaptureWriter(finished_path, tmp_path)
    writer.write_done_files()
    with FollowHarness(writer.path, fake_clock) as harness:
        writer.get_target_path(truncated_path).touch()
        writer.write(1, exclude=[] if series_name == DEVICE_LOG else [DEVICE_LOG])
        harness.run_for(6)
        harness.restart_producer()
        writer.write(1)
        writer.write_end_info()
        events = harness.run_to_end(13)

    assert get_incomplete_slice_gaps(events) == get_incomplete_slice_gaps(expected_events) != []
    assert [(task.task, task.status) for task in events.tasks] == [
        (task.task, task.status) for task in expected_events.tasks
    ]
    assert_no_task_misnamed(events.tasks)


@pytest.mark.parametrize("series_name", [DEVICE_LOG, AGING_TRACKS, "api_event"])
@pytest.mark.parametrize("remaining_bytes", [None, 0, 100, 6400])
@pytest.mark.parametrize("slice_bytes", [12_800, 1 << 21])
def test_follow_with_truncated_last_slice_has_the_finished_captures_gaps(
    tmp_path, fake_clock, series_name, remaining_bytes, slice_bytes
):
    """Every device record has been decoded before the capture is known to have ended."""
    finished_path = close_slices(make_operators_capture(1000).write(tmp_path, slice_bytes=slice_bytes))
    writer = IncrementalCaptureWriter(finished_path, tmp_path)
    writer.write(1)
    writer.write_done_files()
    last_slice_path = sorted(finished_path.rglob(f"*{series_name}*[0-9]"))[-1]
    for path in (last_slice_path, writer.get_target_path(last_slice_path)):
        if remaining_bytes is None:
            path.unlink()
        else:
            os.truncate(path, min(remaining_bytes, path.stat().st_size // 2))
    with FollowHarness(writer.path, fake_clock) as harness:
        harness.run_for(12)
        writer.write_end_info()
        events = harness.run_to_end()
    expected_gaps = {(gap.reason, gap.count) for gap in read_in_steps(finished_path).gaps}
    assert any("incomplete slice" in reason for reason, _ in expected_gaps)
    assert {(gap.reason, gap.count) for gap in events.gaps if "in time" not in gap.reason} == expected_gaps


def test_follow_ends_after_the_collector_process_exits(tmp_path, fake_clock):
    writer = IncrementalCaptureWriter(make_operators_capture(10).write(tmp_path), tmp_path)
    info_path = writer.path / "device_0" / "info.json.0"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as collector:
        collector.stdin.write(b"!")
        collector.stdout.read(1)  # After this echo, the process has its final command line.
        process_fields = {"pid": str(collector.pid), "pid_name": "cat", "hostname": socket.gethostname()}
        info_path.write_text(json.dumps(json.loads(info_path.read_text()) | process_fields))
        harness = FollowHarness(writer.path, fake_clock)
        writer.write(1, exclude=[DEVICE_LOG])
        writer.write(0.99, DEVICE_LOG)
        harness.run_for(30)
        assert not harness.producer.is_closed
    with harness:
        events = harness.run_to_end(11)
    assert events.tasks == read_in_steps(writer.path).tasks
    assert [gap.reason.split(" in ")[0] for gap in events.gaps] == [
        "cut-off last record",
        "the collector died",
    ]


def test_export_follows_one_capture_to_its_end_despite_a_killed_producer(tmp_path, run_directory):
    writer = IncrementalCaptureWriter(
        make_operators_capture(1000).write(tmp_path, slice_bytes=20_011), tmp_path
    )
    writer.write(0.5)
    arguments = ("export", writer.path, "--follow", "-o", "-", "--dir", run_directory)
    with start_tasktap(*arguments, stdout=subprocess.PIPE) as export:
        header_and_first_row = export.stdout.readline() + export.stdout.readline()
        signal_child(run_directory, "producer-0", signal.SIGKILL)
        writer.write_end_info()
        writer.write(1)
        remaining_rows = export.stdout.read()
        assert export.wait() == 0
    assert parse_sorted_csv_rows(header_and_first_row + remaining_rows) == export_rows(writer.source_capture)


def test_export_of_a_directory_ends_on_sigint_and_includes_the_waiting_rows(tmp_path, run_directory):
    followed_directory = tmp_path / "growing"
    followed_directory.mkdir()
    output_path = tmp_path / "rows.csv"
    with start_tasktap(
        "export", followed_directory, "--follow", "-o", output_path, "--dir", run_directory
    ) as export:
        wait_until(lambda: tasktap.status(run_directory).state == "running")
        writer = IncrementalCaptureWriter(make_operators_capture(100).write(tmp_path), tmp_path)
        wait_until(lambda: tasktap.status(run_directory).channels)
        writer.write(1)
        export.send_signal(signal.SIGINT)
        assert (export.wait(), export.stderr.read()) == (0, "")
    assert parse_sorted_csv_rows(output_path.read_text()) == export_rows(writer.source_capture)


def test_export_with_follow_refuses_a_file(tmp_path):
    file_path = tmp_path / "rows.csv"
    file_path.touch()
    result = run_tasktap("export", file_path, "--follow", "-o", "-")
    assert result.returncode == 1
    assert "--follow takes a directory" in result.stderr
