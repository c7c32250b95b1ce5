"""The decoder joins device records to the right launches: graphs, graph updates and several devices."""

from support.captures import CaptureBuilder, to_unix_ns
from support.pipeline_harness import read_in_steps


def read_names(capture, output_directory):
    return [task.name for task in read_in_steps(capture.write(output_directory)).tasks]


def test_graph_replay_has_the_names_and_only_its_own_subtasks(tmp_path):
    capture = CaptureBuilder()
    capture.add_launch(1, 0, 0, "a", is_persistent=True)
    capture.add_launch(1, 1, 1, "b", is_persistent=True)
    for replay, subtasks in enumerate([(0, 1), (), (2,)]):
        capture.add_task_records(1, 0, 100 + 100 * replay, subtasks)
        capture.add_task_records(1, 1, 150 + 100 * replay)
    tasks = read_in_steps(capture.write(tmp_path)).tasks
    assert [task.name for task in tasks] == ["a", "b"] * 3
    assert [[subtask.subtask for subtask in task.subtasks] for task in tasks[::2]] == [[0, 1], [], [2]]
    assert tasks[4].subtasks[0].start_ns == to_unix_ns(301)


def test_graph_update_renames_only_later_replays(tmp_path):
    capture = CaptureBuilder()
    capture.add_launch(1, 0, 0, "old", is_persistent=True)
    capture.add_launch(1, 0, 250, "new", is_persistent=True)
    for replay in range(4):
        capture.add_task_records(1, 0, 100 + 100 * replay)
    assert read_names(capture, tmp_path) == ["old", "old", "new", "new"]


def test_graph_update_before_first_replay_applies_after_many_other_launches(tmp_path):
    capture = CaptureBuilder()
    capture.add_launch(1, 0, 0, "old", is_persistent=True)
    for task in range(5000):
        capture.add_launch(2, task, 1 + task, "other", is_persistent=True)
    capture.add_launch(1, 0, 6000, "new", is_persistent=True)
    capture.add_task_records(1, 0, 7000)
    assert read_names(capture, tmp_path) == ["new"]


def test_graph_spanning_over_half_the_ids_is_not_a_wraparound(tmp_path):
    capture = CaptureBuilder()
    capture.add_launch(1, 0, 0, "k0", is_persistent=True)
    capture.add_launch(1, 40_000, 1, "k40000", is_persistent=True)
    for index, task in enumerate([0, 40_000] * 3):
        capture.add_task_records(1, task, 100 + 10 * index)
    assert read_names(capture, tmp_path) == ["k0", "k40000"] * 3


def test_devices_of_one_capture_use_only_their_own_launches(tmp_path):
    capture = CaptureBuilder()
    for device in (0, 3):
        capture.add_launch(1, 1, device, f"on {device}", device=device)
        capture.add_task_records(1, 1, 100, device=device)
    path = capture.write(tmp_path)
    assert [read_in_steps(path, device=index).tasks[0].name for index in (0, 1)] == ["on 0", "on 3"]


def test_name_over_the_size_limit_is_truncated_at_a_character_boundary(tmp_path):
    capture = CaptureBuilder()
    capture.add_launch(1, 1, 0, "a" + "é" * 20_000)
    capture.add_task_records(1, 1, 10)
    assert read_names(capture, tmp_path) == ["a" + "é" * 16_383]
