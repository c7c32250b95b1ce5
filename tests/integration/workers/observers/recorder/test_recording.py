"""Writing recordings, and reading them back after kills, size limits and damage."""

import itertools
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import duckdb
import polars
import pytest

import tasktap
from tasktap.schemas.recording import RECORDING_MARKER_FILE_NAME, UNCLEAN_END_GAP, make_truncation_gap
from tasktap.sources.planner import plan_source
from tasktap.sources.recordings.reader import SEGMENTS_REMOVED_REASON

from support.cli_processes import (
    SubscriptionDigest,
    get_process_status,
    run_tasktap,
    signal_child,
    start_supervisor,
    strip_log,
    wait_until,
)
from support.full_disk import limit_file_size
from support.paths import FIXTURES_DIRECTORY
from support.pipeline_harness import read_in_steps
from support.recorder_harness import (
    ROWS_AFTER_GAP,
    ROWS_BEFORE_GAP,
    SAMPLE_GAP,
    SAMPLE_JOB,
    RecorderHarness,
    get_task_numbers,
    make_numbered_rows,
    query_recording,
    record_sample,
    replay_recording,
)
from support.rows import NOW_NS, make_batch_from_rows

VERSION_1_RECORDING = FIXTURES_DIRECTORY / "recording-v1"
TRUNCATION_GAP = make_truncation_gap(0, 0).reason, 0


def measure_disk_bytes(directory):
    return sum(
        max(path.stat().st_blocks * 512, path.stat().st_size) for path in (directory, *directory.rglob("*"))
    )


@pytest.mark.parametrize("is_fixture", [True, False], ids=["version 1", "this version"])
def test_recording_replays_all_tasks_and_events(tmp_path, is_fixture):
    directory = VERSION_1_RECORDING if is_fixture else tmp_path
    if not is_fixture:
        record_sample(directory)
    plans = plan_source(str(directory)).channels
    assert [(plan.device, plan.source, plan.job) for plan in plans] == [
        (5, "test", SAMPLE_JOB),
        (0, "other", tasktap.Job()),
    ]
    expected = [
        *make_batch_from_rows(ROWS_BEFORE_GAP),
        (SAMPLE_GAP.reason, SAMPLE_GAP.count),
        *make_batch_from_rows(ROWS_AFTER_GAP),
    ]
    assert replay_recording(directory) == expected
    assert (
        replay_recording(
            directory, should_restart=itertools.chain([True] * 40, itertools.repeat(False)).__next__
        )
        == expected
    )
    assert replay_recording(directory, channel=1) == list(make_batch_from_rows(ROWS_AFTER_GAP))
    assert [(gap.stage, gap.unit) for gap in read_in_steps(directory).gaps] == [("ring", "records")]

    rows = query_recording(
        directory, "tasks", "run", "channel", "device", "job", "name", "start_ns", "bytes", "group"
    )
    assert len(rows) == len(ROWS_BEFORE_GAP) + 2 * len(ROWS_AFTER_GAP)
    assert ("a1", 1, 5, "pod-é", "sum", NOW_NS + 50, 10**18 - 1, "tp") in rows
    events = query_recording(directory, "events", "type", "device", "count", "json")
    assert [event[:3] for event in events] == [
        ("channel_opened", 5, None),
        ("gap", 5, 7),
        ("scale_up", None, None),
        ("channel_closed", 0, None),
        ("channel_closed", 5, None),
    ]
    assert (
        json.loads(events[2][3]).items()
        >= {"type": "scale_up", "group": "workers", "delta": 1, "time_ns": 123}.items()
    )


def test_recording_of_capture_replays_identical_rows(mixed_workload_capture, run_directory, tmp_path):
    def run_and_digest(*arguments):
        with start_supervisor(run_directory, *arguments, "--wait-for=1") as process:
            with tasktap.subscribe(run_directory) as events:
                digest = SubscriptionDigest(events)
            assert process.wait() == 0
            assert strip_log(process.stderr.read()) == ""
            assert digest.get_events_of_type(tasktap.Gap) == []
        return sorted(digest.channel_digests.values())

    assert run_and_digest(mixed_workload_capture, "--record", tmp_path / "recording") == run_and_digest(
        tmp_path / "recording", "--speed=20"
    )


def test_recorder_kills_duplicate_no_row_and_record_every_loss(run_directory, tmp_path):
    directory = tmp_path / "recording"
    get_random_fraction = random.Random(0).random
    source = "synthetic:devices=2,streams=1,rate=400000"

    def count_segments():
        return len(list(directory.glob("tasks/*")))

    with start_supervisor(run_directory, source, "--record", directory, "--history-mb=4") as process:
        for _ in range(4):
            previous_count = count_segments()
            wait_until(lambda previous_count=previous_count: count_segments() > previous_count + 1)
            time.sleep(get_random_fraction() / 4)  # This only varies the time of the kill.
            pid = signal_child(run_directory, "recorder", signal.SIGKILL)
            wait_until(lambda pid=pid: get_process_status(run_directory, "recorder").pid != pid)
        second_run = run_tasktap(
            "run", "synthetic:tasks=1", "--dir", tmp_path / "second-run", "--record", directory
        )
        process.terminate()
        assert process.wait() == 0
    assert second_run.returncode == 1
    assert f"another run is recording to {directory}" in second_run.stderr

    tasks = f"'{directory}/tasks/*.parquet'"
    counts = duckdb.sql(
        f"select channel, count(*), count(distinct start_ns) from {tasks} group by 1"
    ).fetchall()
    assert polars.scan_parquet(directory / "tasks").collect().height == sum(
        row_count for _, row_count, _ in counts
    )
    events = [json.loads(text) for (text,) in query_recording(directory, "events", "json")]
    closed = [(event["channel"], event["tasks"]) for event in events if event["type"] == "channel_closed"]
    assert len(closed) == 2
    assert sum(event["type"] == "process_restarted" for event in events) == 4
    for channel, rows, distinct_count in counts:
        gaps = [
            event for event in events if event.get("stage") == "subscriber" and event["channel"] == channel
        ]
        lost_count = sum(gap["count"] for gap in gaps if gap["unit"] == "tasks")
        assert rows == distinct_count
        assert rows + lost_count == dict(closed)[channel]


@pytest.mark.parametrize("crash_call_index", range(4))
def test_segment_commit_interrupted_at_any_step_is_atomic(tmp_path, monkeypatch, crash_call_index):
    directory = tmp_path / "recording"
    crashed_directory = tmp_path / "crashed"
    call_counter = itertools.count()
    harness = RecorderHarness(directory)
    harness.add_tasks(make_numbered_rows(0, 3))
    harness.rotate_segment()

    def copy_directory_after(function):
        def call(*arguments):
            function(*arguments)
            if next(call_counter) == crash_call_index:
                shutil.copytree(directory, crashed_directory)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_directory_after(os.fsync))
        patch.setattr(Path, "replace", copy_directory_after(Path.replace))
        harness.recorder.on_event(SAMPLE_GAP)
        harness.add_tasks(make_numbered_rows(3, 3))
        harness.rotate_segment()
    assert len(query_recording(crashed_directory, "tasks", "task")) == (6 if crash_call_index == 3 else 3)
    restarted_harness = RecorderHarness(crashed_directory)
    if restarted_harness.cursors[1].first == 3:
        restarted_harness.recorder.on_event(SAMPLE_GAP)
        restarted_harness.add_tasks(make_numbered_rows(3, 3))
    restarted_harness.end_run()
    assert get_task_numbers(replay_recording(crashed_directory)) == [0, 1, 2, (SAMPLE_GAP.reason, 7), 3, 4, 5]
    assert query_recording(crashed_directory, "events", "type") == [("gap",), ("channel_closed",)]


def test_recorder_on_full_disk_records_counted_gap_and_resumes(tmp_path):
    harness = RecorderHarness(tmp_path)
    assert query_recording(tmp_path, "tasks", "task") == query_recording(tmp_path, "events", "type") == []
    harness.add_tasks(make_numbered_rows(0, 2))
    harness.rotate_segment()
    with limit_file_size(8000):
        for first_task in (2, 1002):
            harness.add_tasks(make_numbered_rows(first_task, 1000))
            harness.rotate_segment()
    assert query_recording(tmp_path, "tasks", "task") == [(0,), (1,)]
    harness.add_tasks(make_numbered_rows(2002, 1))
    harness.rotate_segment()
    with limit_file_size(8000):
        harness.add_tasks(make_numbered_rows(2003, 1000))
        harness.end_run()
    reason = "the recording could not be written: File too large"
    assert get_task_numbers(replay_recording(tmp_path)) == [0, 1, (reason, 2000), 2002, (reason, 1000)]
    assert query_recording(tmp_path, "events", "reason", "count") == [
        (reason, 2000),
        (None, None),
        (reason, 1000),
    ]
    failure, gap = harness.published_events
    assert failure.observer == "recorder"
    assert failure.count == 3
    assert "File too large" in failure.error
    assert gap == tasktap.Gap(
        channel=0, device=None, stage="recorder", reason=reason, count=3000, unit="tasks"
    )


def test_size_limit_holds_across_runs_and_evicted_segments_replay_as_gap(tmp_path):
    (tmp_path / "tasks").mkdir()
    (unrelated_file := tmp_path / "tasks" / ".notes").touch()
    for run, segment_count in (("a1", 5), ("b2", 10), ("c3", 5)):
        harness = RecorderHarness(tmp_path, run, record_mb=1)
        for first_task in range(0, segment_count * 5000, 5000):
            harness.add_tasks(make_numbered_rows(first_task, 5000))
            harness.rotate_segment()
            assert measure_disk_bytes(tmp_path) <= 10**6
        harness.end_run()
    unrelated_file.unlink()
    retained_rows = query_recording(tmp_path, "tasks", "run", "task")
    oldest_task = retained_rows[0][1]
    assert oldest_task > 0
    assert measure_disk_bytes(tmp_path) > 800_000
    assert retained_rows == [("b2", task) for task in range(oldest_task, 50_000)] + [
        ("c3", task) for task in range(25_000)
    ]
    assert get_task_numbers(replay_recording(tmp_path)) == [
        (SEGMENTS_REMOVED_REASON, oldest_task),
        *range(oldest_task, 50_000),
    ]


def test_killed_run_and_deleted_file_replay_as_gaps(tmp_path):
    harness = RecorderHarness(tmp_path)
    for first_task in (0, 2, 4):
        harness.add_tasks(make_numbered_rows(first_task, 2))
        harness.rotate_segment()
    harness.simulate_kill()
    (tmp_path / "tasks" / "0000000002-a1.parquet").unlink()
    assert get_task_numbers(replay_recording(tmp_path)) == [
        0,
        1,
        (SEGMENTS_REMOVED_REASON, 2),
        4,
        5,
        TRUNCATION_GAP,
    ]
    for run in ("b2", "c3"):
        RecorderHarness(tmp_path, run).end_run()
    assert query_recording(tmp_path, "events", "run", "channel", "reason", "lower_bound") == [
        ("a1", 0, UNCLEAN_END_GAP.reason, True),
        ("a1", 1, TRUNCATION_GAP[0], True),
    ]


def test_recording_of_newer_version_is_neither_read_nor_modified(tmp_path):
    (tmp_path / RECORDING_MARKER_FILE_NAME).write_text('{"version": 2, "more": []}')
    for operation in (lambda: plan_source(str(tmp_path)), lambda: RecorderHarness(tmp_path)):
        with pytest.raises(tasktap.TasktapError, match=r"format version 2.*upgrade tasktap"):
            operation()
    assert [path.name for path in tmp_path.iterdir()] == [RECORDING_MARKER_FILE_NAME]


@pytest.mark.parametrize("damage", ["emptied", "truncated", "one bit"])
def test_replay_of_damaged_file_raises_with_its_name(tmp_path, damage):
    harness = RecorderHarness(tmp_path)
    harness.add_tasks(make_numbered_rows(0, 5000))
    harness.end_run()
    data = bytearray((path := tmp_path / "tasks" / "0000000001-a1.parquet").read_bytes())
    data[len(data) // 4] ^= 1
    path.write_bytes({"emptied": b"", "truncated": data[:-9], "one bit": data}[damage])
    with pytest.raises(tasktap.TasktapError, match=f"{path.name}: this file is damaged"):
        replay_recording(tmp_path)
