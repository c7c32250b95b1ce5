"""A hole in the persistent tracks may hide a graph update, so earlier names must not be used after it."""

import os
import shutil

import pytest

from support.captures import RECORD_BYTES, CaptureBuilder, close_slices, write_slices
from support.follow_harness import FollowHarness, IncrementalCaptureWriter
from support.pipeline_harness import read_in_steps
from support.record_removal import make_random_restart_predicate

GRAPH_TASK_COUNT = 10
VERSION_COUNT = 4
TASKS_PER_VERSION = 2 * GRAPH_TASK_COUNT
SLICE_BYTES = RECORD_BYTES * GRAPH_TASK_COUNT


def write_updated_graph(output_directory, series_name):
    """Write a capture with several versions of one graph. Each has its own slice, and is replayed twice."""
    capture = CaptureBuilder()
    add_launch = capture.add_launch_v2 if series_name.endswith("v2") else capture.add_launch
    for version in range(VERSION_COUNT):
        start_us = 10_000 * version
        for task in range(GRAPH_TASK_COUNT):
            add_launch(1, task, start_us + task, f"version {version}", is_persistent=True)
        for index in range(TASKS_PER_VERSION):
            capture.add_task_records(1, index % GRAPH_TASK_COUNT, start_us + 1000 + 10 * index)
    records = capture.host_logs.pop(series_name)
    path = capture.write(output_directory)
    write_slices(path / "host/data", series_name, records, SLICE_BYTES)
    return close_slices(path)


def delete_slice_and_done_file(path):
    path.unlink()
    path.with_name(f"{path.name}.done").unlink()


DAMAGE_FUNCTIONS = {
    "deleted": delete_slice_and_done_file,
    "only its done file": os.unlink,
    "empty": lambda path: os.truncate(path, 0),
    "half a record": lambda path: os.truncate(path, 30),
    "zeroed": lambda path: path.write_bytes(bytes(SLICE_BYTES)),
}


def follow_capture(capture_path, output_directory, clock):
    writer = IncrementalCaptureWriter(capture_path, output_directory)
    shutil.copytree(capture_path, writer.path, dirs_exist_ok=True)
    with FollowHarness(writer.path, clock) as harness:
        harness.run_for(1)
        harness.restart_producer()
        return harness.run_to_end(15)


@pytest.mark.parametrize("is_followed", [False, True])
@pytest.mark.parametrize("series_name", ["unaging.compact.task_track", "unaging.compact.task_track_v2"])
@pytest.mark.parametrize(
    ("damage", "lost_version"),
    [
        (damage, version)
        for damage in DAMAGE_FUNCTIONS
        for version in (0, 2, 3)
        if (damage, version) != ("deleted", 3)  # Without its `.done` file, a last slice leaves no evidence.
    ],
)
def test_replays_after_a_lost_update_have_no_name(
    tmp_path, fake_clock, series_name, damage, lost_version, is_followed
):
    path = write_updated_graph(tmp_path, series_name)
    DAMAGE_FUNCTIONS[damage](path / f"host/data/{series_name}.slice_{lost_version}")
    if is_followed:
        events = follow_capture(path, tmp_path, fake_clock)
    else:
        events = read_in_steps(path, make_random_restart_predicate())

    # The lost update may have occurred at any time after the last surviving one.
    unnamed_versions = (lost_version - 1, lost_version)
    expected_names = []
    for version in range(VERSION_COUNT):
        expected_names += ["" if version in unnamed_versions else f"version {version}"] * TASKS_PER_VERSION
    assert [task.name for task in events.tasks] == expected_names
    assert any(gap.reason.endswith(series_name) for gap in events.gaps)
