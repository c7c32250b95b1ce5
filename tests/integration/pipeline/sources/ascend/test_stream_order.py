"""Holes of a multiple of 16 device records, which only the streams' order and the host's launches show."""

import random

import numpy as np
import pytest

from tasktap.schemas.source_plans import SyntheticWorkload
from tasktap.sources.synthetic.capture_writer import write_synthetic_capture

from support.captures import (
    RECORD_BYTES,
    TASK_BEGIN,
    TASK_END,
    CaptureBuilder,
    get_shared_capture_path,
    to_unix_ns,
)
from support.follow_harness import FollowHarness, IncrementalCaptureWriter
from support.pipeline_harness import read_in_steps
from support.record_removal import RecordRemovalCapture, make_random_restart_predicate, write_hwts_capture

ORDER_LOSS_REASON = "records are missing from a stream's order"
WORKLOADS = {
    "plain": SyntheticWorkload(tasks=1600),
    "one stream": SyntheticWorkload(tasks=800, streams=1),
    "graph among 15 streams": SyntheticWorkload(tasks=1600, rate=1e6, graph=5),
    "graph beside one stream": SyntheticWorkload(tasks=800, streams=2, graph=4, subtasks=1, subtask_every=3),
    "graph of one task": SyntheticWorkload(tasks=800, streams=2, graph=1),
    "graph alone": SyntheticWorkload(tasks=2000, streams=1, graph=1001),
    "mixed kernels": SyntheticWorkload(tasks=800, streams=1, subtasks=1),
    "16 records a task": SyntheticWorkload(tasks=200, streams=1, subtasks=7),
    "subtasks": SyntheticWorkload(tasks=160, subtasks=16),
    "wrap": SyntheticWorkload(tasks=800, streams=2, first_task=65_400),
    "training": SyntheticWorkload(training=True, seconds=0.4),
}
REAL_CAPTURE_NAMES = ["910b-qwen-llm", "910b-pypto-ffts", "910b-torch-mul", "910b-matmul-long"]


def choose_hole(rng, record_count):
    """Return the start index and record count of a hole in the middle three quarters of the log."""
    margin = record_count // 8
    hole_length = min(rng.choice([16, 16, 32, 160, 16 * rng.randint(1, 40), rng.randint(1, 200)]), 4 * margin)
    return rng.randrange(margin, record_count - margin - hole_length), hole_length


def check_random_holes(capture, rng, hole_count):
    assert capture.baseline_gaps == []
    for _ in range(hole_count):
        start_index, hole_length = choose_hole(rng, capture.record_count)
        result = capture.read_without_records(start_index, hole_length, lambda: rng.random() < 0.1)
        assert result.false_rows == set(), (start_index, hole_length)
        assert 0 < sum(gap.count for gap in result.gaps) <= hole_length, (start_index, hole_length)
        assert result.lost_row_count <= hole_length + 20, (start_index, hole_length)


@pytest.mark.parametrize("name", WORKLOADS)
def test_random_hole_in_a_workload_has_a_gap_and_no_false_row(tmp_path, name):
    capture = RecordRemovalCapture(write_synthetic_capture(tmp_path, WORKLOADS[name]), tmp_path)
    check_random_holes(capture, random.Random(name), hole_count=25)


@pytest.mark.parametrize("name", REAL_CAPTURE_NAMES)
def test_random_hole_in_a_real_capture_has_a_gap_and_no_false_row(tmp_path, name):
    capture = RecordRemovalCapture(get_shared_capture_path("ascend") / name, tmp_path)
    check_random_holes(capture, random.Random(name), hole_count=10)


def test_hole_that_splits_a_task_in_the_real_hwts_log_has_a_gap(tmp_path):
    capture = RecordRemovalCapture(write_hwts_capture(tmp_path), tmp_path)
    assert capture.baseline_gaps == []
    functions = np.frombuffer(capture.log, np.uint8)[::RECORD_BYTES] & 7
    streams = np.frombuffer(capture.log, np.uint16)[8 :: RECORD_BYTES // 2]
    # The last record of the hole is a begin, and the next record is an end on the same stream.
    splits_task = (
        (functions[15:-1] == TASK_BEGIN) & (functions[16:] == TASK_END) & (streams[15:-1] == streams[16:])
    )
    start_indexes = np.flatnonzero(splits_task)
    for start_index in random.Random(0).sample(start_indexes[start_indexes > 5000].tolist(), 4):
        result = capture.read_without_records(start_index, 16)
        assert result.false_rows == set(), start_index
        assert [gap.reason for gap in result.gaps] == [ORDER_LOSS_REASON], start_index


def test_complete_real_or_edited_capture_has_no_gap():
    paths = sorted(
        [*get_shared_capture_path("ascend").glob("*/"), *get_shared_capture_path("ascend-edited").glob("*/")]
    )
    assert len(paths) >= 14
    assert {path.name: read_in_steps(path).gaps for path in paths} == {path.name: [] for path in paths}


def make_model_capture(replay_count, graph_size):
    """Stream 2 replays a graph. Stream 1 has one task for each replay, which lasts as long as the replay."""
    capture = CaptureBuilder()
    for task in range(graph_size):
        capture.add_launch(2, task, task - graph_size, f"node {task}", is_persistent=True)
    for replay in range(replay_count):
        start_us = 1000 + replay * (10 * graph_size + 50)
        capture.add_launch(1, replay, start_us - 5, f"execute {replay}")
        capture.add_device_record(TASK_BEGIN, 1, replay, start_us)
        for task in range(graph_size):
            capture.add_task_records(2, task, start_us + 1 + 10 * task)
        capture.add_device_record(TASK_END, 1, replay, start_us + 10 * graph_size + 1)
    return capture


@pytest.fixture(scope="module")
def model_capture(tmp_path_factory):
    """A replay has 4,000 records, so the first chunk ends 384 records into the fifth replay."""
    directory = tmp_path_factory.mktemp("model")
    return RecordRemovalCapture(make_model_capture(7, graph_size=1999).write(directory), directory)


@pytest.mark.parametrize("is_followed", [False, True])
@pytest.mark.parametrize("replay", [0, 1, 4])
def test_hole_of_one_replay_is_detected_from_a_record_in_the_next_chunk(
    tmp_path, fake_clock, model_capture, replay, is_followed
):
    start_index = 4000 * replay + 2 + 2 * 100  # The record after the begin of task 100.
    model_capture.write_without_records(start_index, 4000)
    if is_followed:
        writer = IncrementalCaptureWriter(model_capture.path, tmp_path)
        with FollowHarness(writer.path, fake_clock) as harness:
            writer.write(1)
            writer.write_end_info()
            events = harness.run_to_end()
    else:
        events = read_in_steps(model_capture.path, make_random_restart_predicate())
    assert model_capture.compare_rows(events).false_rows == set()
    assert [(gap.reason, gap.count, gap.lower_bound) for gap in events.gaps] == [(ORDER_LOSS_REASON, 2, True)]
    # The first tasks of the first replay are split too, because no replay duration is known yet.
    first_checked_task = 3 if replay == 0 else 0
    incomplete_rows = [
        (task.task, task.status)
        for task in events.tasks
        if task.stream == 2 and task.status != "ok" and task.task >= first_checked_task
    ]
    assert incomplete_rows == [(100, "unfinished"), (100, "no_start")]


@pytest.mark.parametrize("has_flips", [True, False])
@pytest.mark.parametrize("lost_task_count", [40_000, 65_536 + 8])
def test_hole_that_hides_a_wraparound_has_a_gap_and_moves_no_name(tmp_path, has_flips, lost_task_count):
    capture = CaptureBuilder()
    for index in range(lost_task_count + 2000):
        flip_number, task = divmod(60_000 + index, 65_536)
        if has_flips and task == 0:
            capture.add_flip(1, flip_number, host_us=10 * index - 6, device_us=10 * index)
        capture.add_launch(1, task, 10 * index - 5, f"k{index % 1009}", flip_number=flip_number)
        capture.add_task_records(1, task, 10 * index)
    del capture.device_logs[0][2000 : 2000 + 2 * lost_task_count]
    events = read_in_steps(capture.write(tmp_path))
    tasks = events.tasks
    assert [gap.reason for gap in events.gaps] == [ORDER_LOSS_REASON]
    assert [task.name for task in tasks] == [
        f"k{(task.start_ns - to_unix_ns(0)) // 10_000 % 1009}" for task in tasks
    ]
    assert len(tasks) == 2000


@pytest.mark.parametrize(
    "workload",
    [
        SyntheticWorkload(seconds=1, training=True, devices=2, hang=0, hang_after=0.3),
        SyntheticWorkload(seconds=1, training=True, devices=2, slow=0, fault_after=0.3),
        SyntheticWorkload(seconds=0.2, hang=0, hang_after=0.1, subtasks=3, graph=7),
        SyntheticWorkload(tasks=100_000, streams=1, graph=40_000),
        SyntheticWorkload(tasks=20_001, streams=1000, graph=3, subtasks=2, subtask_every=3),
    ],
    ids=["hung training", "slow training", "hung kernel", "large graph", "1000 streams"],
)
def test_synthetic_workload_without_loss_has_no_gap(tmp_path, workload):
    path = write_synthetic_capture(tmp_path, workload)
    for device in range(workload.devices):
        events = read_in_steps(path, device=device)
        assert len(events.tasks) > 0
        assert events.gaps == []
