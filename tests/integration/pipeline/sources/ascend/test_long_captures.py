"""Long captures with what no real capture has: id wraparounds, several threads, losses and restarts."""

import functools
import os
import random

import pytest

from tasktap.schemas.source_plans import SyntheticWorkload
from tasktap.sources.ascend.host import launch_cache
from tasktap.sources.synthetic.capture_writer import write_synthetic_capture

from support.captures import (
    AGING_TRACKS_PATH,
    DEVICE_LOG_PATH,
    RECORD_BYTES,
    SYNC_WALL_TIME_NS,
    WIDE_ID_CHIP,
    CaptureBuilder,
)
from support.pipeline_harness import read_in_steps
from support.record_removal import make_random_restart_predicate

NAME_COUNT = 1009  # A prime, so that a name that is shifted by a wraparound differs from the correct one.
IDS_PER_WRAPAROUND = 65535  # The flip takes id 0.


def make_kernel_name(task_index):
    return f"k{task_index % NAME_COUNT}"


def make_long_capture(task_count, has_flips=True, launch_lead_us=500, first_task=0):
    """Return a builder in which task i begins at 10 * i us on stream 3, and has `make_kernel_name(i)`."""
    capture = CaptureBuilder()
    for index in range(task_count):
        flip_number, task = divmod(first_task + index, IDS_PER_WRAPAROUND)
        begin_us = 10 * index
        if has_flips and index > 0 and task == 0:
            capture.add_flip(3, flip_number, host_us=begin_us - launch_lead_us, device_us=begin_us)
        capture.add_launch(
            3, task + 1, begin_us - launch_lead_us, make_kernel_name(index), flip_number=flip_number
        )
        capture.add_task_records(3, task + 1, begin_us)
    return capture


@pytest.fixture(scope="module")
def get_long_capture():
    """`make_long_capture`, with the last result cached. Tests must not modify the builder."""
    return functools.lru_cache(maxsize=1)(make_long_capture)


def assert_no_name_or_time_shifted(tasks):
    for task in tasks:
        index = ((task.start_ns or task.end_ns) - SYNC_WALL_TIME_NS) // 10_000
        assert task.name in ("", make_kernel_name(index))
        assert task.duration_ns in (None, 9000)


def count_named_tasks(tasks):
    return sum(task.status == "ok" and task.name != "" for task in tasks)


@pytest.mark.parametrize("level", ["level0", "level1"])
def test_nested_spans_on_several_threads_give_correct_names_across_chunks(tmp_path, level):
    capture = CaptureBuilder(level=level)
    rng = random.Random(0)
    expected_names = {}
    for task in range(30_000):
        time_us = 20 * task
        thread = rng.choice([1, 2, 65, 257])
        capture.add_launch(1, task, time_us + 2, "kernel", thread=thread)
        capture.add_task_records(1, task, time_us + 5)
        expected_names[task] = "kernel"
        if rng.random() < 0.8:
            capture.add_span(time_us + 4, time_us + 6, "inner", thread)
            capture.add_node(time_us + 5, "inner node", thread)  # This must not rename the outer span.
            capture.add_span(time_us, time_us + 8, f"op{task % 7}", thread)
            expected_names[task] = f"op{task % 7}"
            if rng.random() < 0.5:
                capture.add_node(time_us + 7, f"node{task % 5}", thread)
                if level == "level1":
                    expected_names[task] = f"node{task % 5}"
    assert {task.task: task.name for task in read_in_steps(capture.write(tmp_path)).tasks} == expected_names


@pytest.fixture(scope="module")
def damaged_three_device_capture(tmp_path_factory):
    workload = SyntheticWorkload(devices=3, tasks=80_000, graph=7, operators=True)
    path = write_synthetic_capture(tmp_path_factory.mktemp("three_devices"), workload)
    (path / f"{AGING_TRACKS_PATH}.slice_2").unlink()
    os.truncate(path / f"{AGING_TRACKS_PATH}.slice_4", 1000)
    return path


def test_launch_cache_with_damaged_log_gives_each_device_its_uncached_result(
    damaged_three_device_capture, monkeypatch
):
    path = damaged_three_device_capture
    uncached_results = [read_in_steps(path / f"device_{device}") for device in range(3)]
    expected_tasks = [events.tasks for events in uncached_results]
    for cache_mib in (1, 64):
        monkeypatch.setattr(launch_cache, "MAX_LAUNCH_CACHE_BYTES", cache_mib << 20)
        monkeypatch.setattr(launch_cache, "_cache_by_log_key", {})
        for device in range(3):
            events = read_in_steps(path, make_random_restart_predicate(probability=0.3, seed=device), device)
            assert events.tasks == expected_tasks[device], (cache_mib, device)
            assert set(events.gaps) == set(uncached_results[device].gaps), (cache_mib, device)
            assert len(events.gaps) == 3, (cache_mib, device)


@pytest.mark.parametrize(
    ("has_flips", "launch_lead_us"), [(True, 500), (False, 500), (True, -50), (True, 10**8), (True, -(10**8))]
)
def test_names_follow_ids_through_wraparounds_at_any_clock_offset(tmp_path, has_flips, launch_lead_us):
    capture = make_long_capture(140_000, has_flips, launch_lead_us, first_task=60_000)
    events = read_in_steps(capture.write(tmp_path))
    tasks = events.tasks
    assert count_named_tasks(tasks) == 140_000
    assert events.gaps == []
    assert_no_name_or_time_shifted(tasks)


def test_launches_out_of_order_across_a_wraparound_lose_no_name(tmp_path):
    capture = make_long_capture(70_000, first_task=65_000)
    tracks = capture.host_logs["aging.compact.task_track"]
    tracks.insert(540, tracks.pop(534))  # The last id before the flip is logged after it.
    tracks.insert(5900, tracks.pop(5000))
    tasks = read_in_steps(capture.write(tmp_path)).tasks
    assert count_named_tasks(tasks) == 70_000
    assert_no_name_or_time_shifted(tasks)


def test_stream_without_launches_does_not_overflow_the_registration_table(tmp_path):
    capture = CaptureBuilder()
    for index in range(300_000):
        task, stream_offset = divmod(index, 8)
        capture.add_launch(3 + stream_offset, task, 10 * index, make_kernel_name(index))
        capture.add_task_records(3 + stream_offset, task, 10 * index)
        if index % 100 == 0:
            capture.add_task_records(20, index // 100, 10 * index)
    events = read_in_steps(capture.write(tmp_path))
    tasks = events.tasks
    assert count_named_tasks(tasks) == 300_000
    assert len(tasks) == 303_000
    assert events.gaps == []


def test_wide_id_task_gets_its_stream_from_the_launch(tmp_path):
    capture = CaptureBuilder(chip=WIDE_ID_CHIP)
    expected_rows = [(index % 5, 65_000 + index * 7, make_kernel_name(index)) for index in range(50_000)]
    for index, (stream, task, name) in enumerate(expected_rows):
        capture.add_launch(stream, task, 10 * index - 300, name)
        capture.add_task_records(0, task, 10 * index)
    tasks = read_in_steps(capture.write(tmp_path)).tasks
    assert [(task.stream, task.task, task.name) for task in tasks] == expected_rows


@pytest.mark.parametrize(
    ("has_flips", "lost_count"),
    [(True, 1), (True, 15), (True, 2 * IDS_PER_WRAPAROUND), (True, 100_001), (False, 7), (False, 100_001)],
)
def test_lost_device_records_have_a_gap_and_shift_nothing(
    tmp_path, monkeypatch, get_long_capture, has_flips, lost_count
):
    capture = get_long_capture(150_000, has_flips)
    log = capture.device_logs[0]
    monkeypatch.setitem(capture.device_logs, 0, log[:60_001] + log[60_001 + lost_count :])
    events = read_in_steps(capture.write(tmp_path))
    tasks = events.tasks
    assert [(gap.stage, gap.count, gap.lower_bound) for gap in events.gaps] == [
        ("source", lost_count % 16, True)
    ]
    assert_no_name_or_time_shifted(tasks)
    assert count_named_tasks(tasks) == 150_000 - (lost_count + 2) // 2


@pytest.mark.parametrize(
    ("series_path", "slice_numbers"),
    [
        (DEVICE_LOG_PATH, [0, 1, 2]),
        (DEVICE_LOG_PATH, [2, 3, 4, 5, 6]),
        (AGING_TRACKS_PATH, [0, 1, 2]),
        (AGING_TRACKS_PATH, [1, 2, 3]),
    ],
)
def test_deleted_slices_have_a_gap_and_shift_nothing(tmp_path, get_long_capture, series_path, slice_numbers):
    slice_bytes = 2_000_003
    path = get_long_capture(200_000).write(tmp_path, slice_bytes=slice_bytes)
    for number in slice_numbers:
        (path / f"{series_path}.slice_{number}").unlink()
    events = read_in_steps(path)
    tasks = events.tasks
    assert any("slices deleted" in gap.reason and gap.lower_bound for gap in events.gaps)
    assert_no_name_or_time_shifted(tasks)
    bytes_per_task = 2 * RECORD_BYTES if series_path == DEVICE_LOG_PATH else RECORD_BYTES
    max_named_count = 200_000 - len(slice_numbers) * slice_bytes // bytes_per_task
    assert max_named_count - 3 <= count_named_tasks(tasks) <= max_named_count


@pytest.mark.parametrize("seed", range(30))
def test_damaged_bytes_lose_only_the_records_that_they_overlap(tmp_path, get_long_capture, seed):
    rng = random.Random(seed)
    path = get_long_capture(10_000).write(tmp_path)
    slice_path = path / f"{rng.choice([DEVICE_LOG_PATH, AGING_TRACKS_PATH])}.slice_0"
    data = bytearray(slice_path.read_bytes())
    # The damage starts at a record boundary, because damage after a record's magic is undetectable.
    start = RECORD_BYTES * rng.randrange(len(data) // RECORD_BYTES - 100)
    damage_bytes = rng.randint(4, 3000)
    damage = rng.choice([bytes(damage_bytes), rng.randbytes(damage_bytes)])
    overwritten_bytes = rng.choice([damage_bytes, 0])
    data[start : start + overwritten_bytes] = damage
    slice_path.write_bytes(data)
    events = read_in_steps(path)
    tasks = events.tasks
    assert_no_name_or_time_shifted(tasks)
    assert count_named_tasks(tasks) >= 10_000 - overwritten_bytes // RECORD_BYTES - 2
    assert [gap.reason.split(" in ")[0] for gap in events.gaps] == ["damaged stretch"]


def test_names_stay_correct_through_many_name_generations(tmp_path):
    long_names = [f"{task:01500}" for task in range(20_000)]
    capture = CaptureBuilder()
    capture.add_launch(2, 0, 0, "graph", is_persistent=True)
    for task, name in enumerate(long_names):
        capture.add_launch(1, task, 10 * task, name)
        capture.add_task_records(1, task, 10 * task)
    capture.add_task_records(2, 0, 10**6)
    assert [task.name for task in read_in_steps(capture.write(tmp_path)).tasks] == [*long_names, "graph"]


def assert_restarts_change_nothing(path):
    baseline = read_in_steps(path)
    expected_tasks = baseline.tasks
    for seed in range(3):
        events = read_in_steps(path, make_random_restart_predicate(seed=seed))
        assert events.tasks == expected_tasks, seed
        assert events[-1] == baseline[-1], seed
        assert sum(gap.count for gap in events.gaps) == sum(gap.count for gap in baseline.gaps), seed


def test_restarts_in_a_mixed_workload_change_nothing(mixed_workload_capture):
    assert_restarts_change_nothing(mixed_workload_capture)


def test_restarts_in_a_damaged_capture_change_nothing(tmp_path):
    path = make_long_capture(100_000).write(tmp_path, slice_bytes=500_009)
    (path / f"{DEVICE_LOG_PATH}.slice_5").unlink()
    (path / f"{AGING_TRACKS_PATH}.slice_7").unlink()
    assert_restarts_change_nothing(path)
