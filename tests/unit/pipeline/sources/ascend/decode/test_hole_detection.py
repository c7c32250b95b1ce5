"""Which breaks in a stream's order count as lost records, in small captures."""

import pytest

from support.captures import DESTROY_FLIP_NUMBER, TASK_BEGIN, TASK_END, CaptureBuilder
from support.pipeline_harness import read_in_steps
from support.record_removal import make_random_restart_predicate

ORDER_LOSS_REASON = "records are missing from a stream's order"
KERNEL_AICORE = 0
STREAM_SWITCH = 18


def test_slow_graph_task_without_loss_stays_ok(tmp_path):
    capture = CaptureBuilder()
    for task in range(4):
        capture.add_launch(2, task, task, f"node {task}", is_persistent=True)
    time_us = 100
    for index in range(400):
        duration_us = 5000 if index % 37 == 36 else 9
        capture.add_launch(1, index, time_us, "concurrent")
        capture.add_device_record(TASK_BEGIN, 2, index % 4, time_us)
        capture.add_task_records(1, index, time_us)
        capture.add_device_record(TASK_END, 2, index % 4, time_us + duration_us)
        time_us += duration_us + 1
    events = read_in_steps(capture.write(tmp_path))
    assert {task.status for task in events.tasks} == {"ok"}
    assert events.gaps == []


@pytest.mark.parametrize("logged_tasks", [range(8, 16), range(8), range(0)], ids=["head", "tail", "all"])
def test_hole_at_either_end_of_one_stream_has_a_gap(tmp_path, logged_tasks):
    capture = CaptureBuilder()
    capture.add_launch(1, 0, 0)
    capture.add_task_records(1, 0, 5)
    for task in range(16):
        capture.add_launch(2, task, 1000 + 10 * task)
        if task in logged_tasks:
            capture.add_task_records(2, task, 1000 + 10 * task)
    capture.add_launch(1, 1, 9000)
    capture.add_task_records(1, 1, 9005)
    gaps = read_in_steps(capture.write(tmp_path), make_random_restart_predicate()).gaps
    assert [(gap.reason, gap.count) for gap in gaps] == [(ORDER_LOSS_REASON, 2 * (16 - len(logged_tasks)))]


def add_unused_ids(capture):
    for index in range(1000):  # This exceeds MAX_UNLAUNCHED_RANGES.
        capture.add_launch(1, 9 * index, 10 * index)
        capture.add_task_records(1, 9 * index, 10 * index)


def add_branching_graph(capture):
    for task in range(20):
        capture.add_launch(
            1, task, task, runtime_type=STREAM_SWITCH if task == 1 else KERNEL_AICORE, is_persistent=True
        )
    for index, task in enumerate([*range(20), 0, 1, 18, 19, 0, 1, *range(20)]):
        capture.add_task_records(1, task, 100 + 10 * index)


def add_extended_graph(capture):
    for task in range(20):
        capture.add_launch(1, task, task if task < 10 else 500 + task, is_persistent=True)
    for index, task in enumerate([*range(10)] * 2):
        capture.add_task_records(1, task, 100 + 10 * index)
    for index, task in enumerate([*range(20)] * 2):
        capture.add_task_records(1, task, 1000 + 10 * index)


def add_overlapping_tasks(capture):
    for task in range(0, 40, 2):
        time_us = 10 * task
        capture.add_launch(1, task, time_us)
        capture.add_launch(1, task + 1, time_us)
        capture.add_device_record(TASK_BEGIN, 1, task, time_us)
        capture.add_device_record(TASK_BEGIN, 1, task + 1, time_us + 1)
        capture.add_device_record(TASK_END, 1, task, time_us + 2)
        capture.add_device_record(TASK_END, 1, task + 1, time_us + 3)


def add_tasks_queued_behind_a_hang(capture):
    for task in range(50):
        capture.add_launch(1, task, 200 + task)
        capture.add_launch(2, task, 200 + task)
    capture.add_task_records(3, 0, 0)
    capture.add_device_record(TASK_BEGIN, 1, 0, 300)
    capture.add_task_records(3, 1, 50_000)


def add_tasks_from_before_the_log(capture):
    for task in range(50):
        capture.add_launch(1, task, task)
    capture.add_task_records(3, 0, 1000)
    capture.add_device_record(TASK_END, 1, 40, 1020)
    for task in range(41, 50):
        capture.add_task_records(1, task, 1000 + 10 * task)


def add_reused_stream(capture):
    for generation, first_task in enumerate([500, 0, 900]):
        start_us = 1000 * generation
        for index in range(10):
            capture.add_launch(1, first_task + index, start_us + 10 * index)
            capture.add_task_records(1, first_task + index, start_us + 10 * index)
        capture.add_flip(1, DESTROY_FLIP_NUMBER, host_us=start_us + 500, device_us=start_us + 500)


@pytest.mark.parametrize(
    "add_records",
    [
        add_unused_ids,
        add_branching_graph,
        add_extended_graph,
        add_overlapping_tasks,
        add_tasks_queued_behind_a_hang,
        add_tasks_from_before_the_log,
        add_reused_stream,
    ],
)
def test_order_break_that_needs_no_loss_has_no_gap(tmp_path, add_records):
    capture = CaptureBuilder()
    add_records(capture)
    events = read_in_steps(capture.write(tmp_path))
    assert events.gaps == []
    assert 2 * sum(task.status == "ok" for task in events.tasks) >= len(capture.device_logs[0]) - 1
