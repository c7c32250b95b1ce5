"""The `launch_ns` and `grid` of the tasks in a capture."""

import csv
import json
import struct
from fractions import Fraction

import pytest

from tasktap import Details

from support.captures import (
    AIVEC,
    EVENT_RECORD,
    FLIP,
    WIDE_ID_CHIP,
    CaptureBuilder,
    get_shared_capture_path,
    get_slice_number,
    to_unix_ns,
)
from support.follow_harness import FollowHarness, IncrementalCaptureWriter
from support.pipeline_harness import read_in_steps
from support.record_removal import make_random_restart_predicate

MAX_LAUNCH_AFTER_START_NS = 58_000
MAINTENANCE_TYPE = 6


def compute_launch_times(directory):
    """Return the exact Unix time of each task_track record by (stream, task), without the product's code."""

    def read_control_file(name):
        return next(directory.rglob(f"device_*/{name}.[0-9]")).read_text()

    start_info = json.loads(read_control_file("start_info"))
    host_start = dict(
        line.split(":") for line in read_control_file("host_start.log").splitlines()[1:] if line
    )
    megahertz = json.loads(read_control_file("info.json"))["CPU"][0]["Frequency"]
    offset_ns = 1000 * int(start_info["collectionTimeBegin"]) - int(start_info["clockMonotonicRaw"])
    slice_paths = directory.rglob("aging.compact.task_track.slice_*[0-9]")
    data = b"".join(path.read_bytes() for path in sorted(slice_paths, key=get_slice_number))
    launch_ns_by_ids = {}
    for timestamp, stream, task, runtime_type in struct.iter_unpack("<16xq2xHH2xQ24x", data):
        monotonic_ns = timestamp
        if megahertz:
            ticks = timestamp - int(host_start["cntvct"]) + int(host_start.get("cntvct_diff", 0))
            monotonic_ns = int(host_start["clock_monotonic_raw"]) + 1000 * ticks / Fraction(megahertz)
        if runtime_type not in (MAINTENANCE_TYPE, FLIP):
            launch_ns_by_ids[stream, task] = offset_ns + monotonic_ns
    return launch_ns_by_ids


@pytest.mark.parametrize(
    "name", ["310b-spence", "910b-eye-2025", "910b-matmul-long", "910b-pypto-ffts", "910b-qwen-llm"]
)
def test_real_capture_has_the_launch_times_of_its_host_records(name):
    directory = get_shared_capture_path("ascend") / name
    launch_ns_by_ids = compute_launch_times(directory)
    for task in read_in_steps(directory).tasks:
        expected_ns = launch_ns_by_ids.get((task.stream, task.task))
        if expected_ns is None:
            assert task.details.launch_ns is None
        else:
            assert abs(task.details.launch_ns - expected_ns) < 2
            assert -MAX_LAUNCH_AFTER_START_NS < task.start_ns - task.details.launch_ns < 10**9


@pytest.mark.parametrize(
    ("name", "grid_count"), [("310b-spence", 1), ("910b-eye-2025", 1), ("910b-spmm-ffts", 0)]
)
def test_real_capture_has_the_block_dim_of_the_vendor_export(name, grid_count):
    directory = get_shared_capture_path("ascend") / name
    vendor_rows = csv.DictReader(next(directory.rglob("op_summary_*.csv")).read_text().splitlines())
    expected_grids = {
        (int(row["Stream ID"]), int(row["Task ID"])): (int(row["Block Dim"]), 1, 1)
        for row in vendor_rows
        if row["Block Dim"] != "0"
    }
    tasks = read_in_steps(directory).tasks
    assert {
        (task.stream, task.task): task.details.grid for task in tasks if task.details.grid
    } == expected_grids
    assert len(expected_grids) == grid_count


def test_grid_is_set_only_for_kernels_whose_nodes_agree(tmp_path):
    capture = CaptureBuilder(level="l1")
    # The high half of a block dim is the ratio of a mixed kernel's two core types.
    block_dims_by_task = [[2 << 16 | 24], [], [0], [8, 8], [8, 4, 8], [65535], [16]]
    for task, block_dims in enumerate(block_dims_by_task):
        time_us = 20 * task
        capture.add_span(time_us, time_us + 5, "operator")
        for block_dim in block_dims:
            capture.add_node(time_us + 5, "node", block_dim=block_dim)
        capture.add_launch(1, task, time_us + 1, runtime_type=EVENT_RECORD if task == 6 else AIVEC)
        capture.add_task_records(1, task, time_us + 10)
    grids = [task.details.grid for task in read_in_steps(capture.write(tmp_path)).tasks]
    assert grids == [(24, 1, 1), None, None, (8, 1, 1), None, (65535, 1, 1), None]


def test_graph_replay_has_a_grid_but_no_launch_time(tmp_path):
    capture = CaptureBuilder(level="l1")
    capture.add_span(0, 5, "operator", is_persistent=True)
    capture.add_node(5, "node", block_dim=20, is_persistent=True)
    capture.add_launch(1, 0, 3, "kernel", is_persistent=True)
    for replay in range(3):
        capture.add_task_records(1, 0, 100 + 100 * replay)
    tasks = read_in_steps(capture.write(tmp_path)).tasks
    assert [task.details for task in tasks] == [Details(grid=(20, 1, 1))] * 3


def make_distinct_attributes_capture(task_count, chip=5):
    """Return a builder whose tasks all have different attributes, and the `Details` of each."""
    capture = CaptureBuilder(chip=chip, level="l1")
    expected_details = []
    for task in range(task_count):
        time_us = 20 * task - 100  # The first launches precede the synchronization point.
        capture.add_span(time_us, time_us + 5, "operator")
        capture.add_node(time_us + 5, "node", block_dim=task + 1)
        capture.add_launch(1, task, time_us + 1, "kernel")
        capture.add_task_records(1, task, time_us + 10)
        expected_details.append(Details(launch_ns=to_unix_ns(time_us + 1), grid=(task + 1, 1, 1)))
    return capture, expected_details


@pytest.mark.parametrize("chip", [5, WIDE_ID_CHIP])
def test_attributes_stay_with_their_tasks_across_ring_wraparound_and_restarts(tmp_path, chip):
    capture, expected_details = make_distinct_attributes_capture(20_000, chip)
    events = read_in_steps(capture.write(tmp_path), make_random_restart_predicate(probability=0.3, seed=1))
    assert [task.details for task in events.tasks] == expected_details


def test_followed_capture_waits_for_late_block_counts(tmp_path, fake_clock):
    capture, expected_details = make_distinct_attributes_capture(100)
    writer = IncrementalCaptureWriter(capture.write(tmp_path), tmp_path)
    with FollowHarness(writer.path, fake_clock) as harness:
        writer.write(1, exclude=["node_basic_info"])
        harness.run_for(2)
        writer.write(1)
        writer.write_end_info()
        events = harness.run_to_end()
    assert [task.details for task in events.tasks] == expected_details
