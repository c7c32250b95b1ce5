"""Truncated and missing slices in small captures are counted exactly."""

import os

import pytest

from support.captures import AGING_TRACKS_PATH, DEVICE_LOG_PATH, RECORD_BYTES, CaptureBuilder, close_slices
from support.pipeline_harness import read_in_steps
from support.record_removal import make_random_restart_predicate

HASH_DICTIONARY_PATH = "host/data/unaging.additional.hash_dic"
RECORDS_PER_SLICE = 200
TASK_COUNT = 1000


def write_closed_capture(output_directory, task_count=TASK_COUNT):
    capture = CaptureBuilder()
    for task in range(task_count):
        capture.add_launch(1, task, 20 * task, f"kernel {task}")
        capture.add_task_records(1, task, 20 * task + 5)
    return close_slices(capture.write(output_directory, slice_bytes=RECORDS_PER_SLICE * RECORD_BYTES))


def test_truncated_last_record_is_reported_and_the_rest_is_read(tmp_path):
    capture = CaptureBuilder()
    for task in (1, 2, 3):
        capture.add_launch(3, task, 10 * task - 500, f"k{task}")
        capture.add_task_records(3, task, 10 * task)
    path = capture.write(tmp_path)
    slice_path = path / f"{DEVICE_LOG_PATH}.slice_0"
    slice_path.write_bytes(slice_path.read_bytes()[:-20])
    events = read_in_steps(path)
    assert [task.status for task in events.tasks] == ["ok", "ok", "unfinished"]
    assert [(gap.reason, gap.count) for gap in events.gaps] == [
        ("cut-off last record in stars_soc.data.0", 1)
    ]


@pytest.mark.parametrize(
    ("series_path", "slice_number"),
    [(DEVICE_LOG_PATH, number) for number in (0, 2, 9)]
    + [(AGING_TRACKS_PATH, number) for number in (0, 2, 4)],
)
@pytest.mark.parametrize("remaining_bytes", [None, 0, 4096, 4100])
def test_truncated_or_missing_slice_is_counted_exactly(tmp_path, series_path, slice_number, remaining_bytes):
    """The slice is the first, a middle or the last one of its series."""
    path = write_closed_capture(tmp_path)
    slice_path = path / f"{series_path}.slice_{slice_number}"
    if remaining_bytes is None:
        slice_path.unlink()
    else:
        os.truncate(slice_path, remaining_bytes)
    events = read_in_steps(path, make_random_restart_predicate())

    lost_record_count = RECORDS_PER_SLICE - (remaining_bytes or 0) // RECORD_BYTES
    assert sum(gap.count for gap in events.gaps) == lost_record_count
    assert not any(gap.lower_bound for gap in events.gaps)
    assert events.gaps[-1].reason == f"incomplete slice in {series_path.rpartition('/')[2]}"
    lost_task_count = lost_record_count // 2 if series_path == DEVICE_LOG_PATH else lost_record_count
    named_tasks = [task for task in events.tasks if task.name]
    assert all(task.name == f"kernel {task.task}" for task in named_tasks)
    assert len(named_tasks) == TASK_COUNT - lost_task_count


def test_slice_truncated_to_the_collectors_full_size_has_a_gap(tmp_path):
    capture = CaptureBuilder()
    for task in range(17_000):
        capture.add_task_records(1, task, 20 * task)
    path = close_slices(capture.write(tmp_path, slice_bytes=2**21 + 32 * RECORD_BYTES))
    os.truncate(path / f"{DEVICE_LOG_PATH}.slice_0", 2**21)
    events = read_in_steps(path)
    assert len(events.tasks) == 17_000 - 16
    assert [gap.count for gap in events.gaps] == [32]


@pytest.mark.parametrize("slice_number", [0, 2])
def test_truncated_dictionary_has_a_gap_and_no_partial_name(tmp_path, slice_number):
    path = write_closed_capture(tmp_path)
    slice_path = path / f"{HASH_DICTIONARY_PATH}.slice_{slice_number}"
    text = slice_path.read_bytes()
    slice_path.write_bytes(text[: text.index(b"\n", 1000) - 1])
    events = read_in_steps(path, make_random_restart_predicate())
    assert [(gap.reason.split(" in ")[0], gap.unit) for gap in events.gaps] == [("incomplete slice", "names")]
    assert {task.name == f"kernel {task.task}" for task in events.tasks if task.name} == {True}


@pytest.mark.parametrize(
    "edit_text",
    [lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"), lambda text: text.removesuffix(b"\n")],
    ids=["BOM and CRLF", "no final newline"],
)
def test_text_files_saved_by_an_editor_have_no_gap(tmp_path, edit_text):
    path = write_closed_capture(tmp_path, task_count=100)
    for text_path in {*path.rglob("*.done"), *path.rglob("*_dic.*")}:
        text_path.write_bytes(edit_text(text_path.read_bytes()))
    events = read_in_steps(path)
    assert [task.name for task in events.tasks] == [f"kernel {task}" for task in range(100)]
    assert events.gaps == []
