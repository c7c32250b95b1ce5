"""task_track_v2 records, which no real capture has."""

import pytest

from support.captures import DESTROY_FLIP_NUMBER, FLIP, WIDE_ID_CHIP, CaptureBuilder
from support.pipeline_harness import read_in_steps


@pytest.mark.parametrize("has_v1_duplicates", [False, True])
def test_v2_tracks_name_tasks_and_count_no_flip_twice(tmp_path, has_v1_duplicates):
    capture = CaptureBuilder()
    add_functions = [capture.add_launch_v2]
    if has_v1_duplicates:
        add_functions.append(capture.add_launch)
    for add_launch in add_functions:
        add_launch(1, 1, 0, "graph", is_persistent=True)
        add_launch(2, 1, 1, "first generation")
    capture.add_launch_v2(2, DESTROY_FLIP_NUMBER << 16 | 0xFFFF, 200, runtime_type=FLIP)
    capture.add_flip(2, DESTROY_FLIP_NUMBER, host_us=200 if has_v1_duplicates else None, device_us=200)
    capture.add_launch_v2(2, 1, 210, "second generation")
    for index, stream in enumerate([1, 2, 1, 2], start=1):
        capture.add_task_records(stream, 1, 75 * index)
    names = [task.name for task in read_in_steps(capture.write(tmp_path)).tasks]
    assert names == ["graph", "first generation", "graph", "second generation"]


def test_v2_track_supplies_the_high_bits_of_a_stream_id(tmp_path):
    capture = CaptureBuilder(chip=WIDE_ID_CHIP)
    capture.add_launch(70_000 & 0xFFFF, 100_000, 0, "graph", is_persistent=True)
    capture.add_launch_v2(70_000, 100_000, 0, "graph", is_persistent=True)
    capture.add_task_records(0, 100_000, 100)
    (task,) = read_in_steps(capture.write(tmp_path)).tasks
    assert (task.stream, task.task, task.name) == (70_000, 100_000, "graph")
