"""Real and edited captures give the stored expected rows, and agree with the vendor's own exports."""

import csv
import functools
import gzip
import io
import os
import struct
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

import pytest

from tasktap.sources.planner import plan_source

from support.captures import SYNC_DEVICE_TICKS, SYNC_WALL_TIME_NS, get_shared_capture_path
from support.cli_processes import COMPARED_COLUMNS, export_rows, parse_sorted_csv_rows, run_tasktap
from support.pipeline_harness import read_in_steps
from support.record_removal import read_real_hwts_log, write_hwts_capture

# The largest constant offset of the vendor's times from ours. Its older exporters round the clock offset.
TOLERANCE_NS_BY_REAL_CAPTURE = {
    "310b-lpnorm-unfinished": 90_000,
    "310b-spence": 90_000,
    "910b-eye-2025": 250,
    "910b-matmul-long": 1,
    "910b-pypto-ffts": 1,
    "910b-qwen-llm": 1,
    "910b-spmm-ffts": 1,
    "910b-torch-mul": 1,
}
EDITED_CAPTURE_NAMES = ("chip15", "ffts", "orphans", "slices", "swizzle", "wrap")


@functools.cache
def export_rows_by_capture(directory):
    """Export all captures in `directory` with one command, and return sorted rows by subdirectory name."""
    name_by_label = {
        plan.source: Path(os.fsdecode(plan.reader.device_data_directory)).relative_to(directory).parts[0]
        for plan in plan_source(str(directory)).channels
    }
    result = run_tasktap("export", directory, "-o", "-")
    assert (result.returncode, result.stderr) == (0, "")
    rows_by_name = defaultdict(list)
    for row in csv.DictReader(io.StringIO(result.stdout)):
        rows_by_name[name_by_label[row["source"]]].append(tuple(row[column] for column in COMPARED_COLUMNS))
    return {name: sorted(rows) for name, rows in rows_by_name.items()}


def read_expected_rows(directory):
    return parse_sorted_csv_rows(gzip.decompress((directory / "expected.csv.gz").read_bytes()).decode())


def read_vendor_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def parse_microseconds_as_ns(text):
    return int(Decimal(text.strip()) * 1000)


@pytest.mark.parametrize("name", EDITED_CAPTURE_NAMES)
def test_export_of_edited_capture_has_the_expected_rows(name):
    directory = get_shared_capture_path("ascend-edited")
    assert export_rows_by_capture(directory)[name] == read_expected_rows(directory / name)


@pytest.mark.parametrize(("name", "tolerance_ns"), TOLERANCE_NS_BY_REAL_CAPTURE.items())
def test_export_of_real_capture_has_the_expected_rows_and_matches_the_vendor(name, tolerance_ns):
    directory = get_shared_capture_path("ascend") / name
    rows = export_rows_by_capture(directory.parent)[name]
    assert rows == read_expected_rows(directory)

    named_rows = [dict(zip(COMPARED_COLUMNS, row, strict=True)) for row in rows]
    ok_rows = [row for row in named_rows if row["status"] == "ok"]
    tasks = sorted((row for row in ok_rows if not row["subtask"]), key=lambda row: int(row["start_ns"]))
    subtask_by_ids = {(row["stream"], row["task"]): row for row in ok_rows if row["subtask"]}
    if task_time_path := next(directory.rglob("task_time_*.csv"), None):
        vendor_rows = read_vendor_rows(task_time_path)
        vendor_rows.sort(key=lambda row: (row["stream_id"], row["task_id"]))
        tasks.sort(key=lambda row: (row["stream"], row["task"]))
        assert [(row["stream_id"], row["task_id"]) for row in vendor_rows] == [
            (task["stream"], task["task"]) for task in tasks
        ]
        for row, task in zip(vendor_rows, tasks, strict=True):
            assert row["kernel_name"].replace("N/A", "") in (task["name"], task["kernel"])
            assert row["kernel_type"] in (task["type"], task["type"].removeprefix("KERNEL_"))
        start_column = "task_start(us)"
        duration_column = "task_time(us)"
    else:
        vendor_rows = read_vendor_rows(next(directory.rglob("kernel_details.csv")))
        tasks = [task for task in tasks if task["name"]]
        assert [row["Name"] for row in vendor_rows] == [task["name"] for task in tasks]
        start_column = "Start Time(us)"
        duration_column = "Duration(us)"

    offsets_ns = []
    for vendor_row, task in zip(vendor_rows, tasks, strict=True):
        # For a mixed kernel, this capture's exporter gives the task's times, and the others its subtask's.
        timed_row = (
            task if name == "910b-spmm-ffts" else subtask_by_ids.get((task["stream"], task["task"]), task)
        )
        duration_ns = int(timed_row["end_ns"]) - int(timed_row["start_ns"])
        assert abs(duration_ns - parse_microseconds_as_ns(vendor_row[duration_column])) <= 1
        offsets_ns.append(int(timed_row["start_ns"]) - parse_microseconds_as_ns(vendor_row[start_column]))
    assert max(map(abs, offsets_ns)) <= tolerance_ns
    assert max(offsets_ns) - min(offsets_ns) <= 2


@pytest.mark.parametrize("worker_count", [1, 2, 5])
def test_export_of_several_directories_has_all_rows_with_any_worker_count(worker_count):
    real_directory = get_shared_capture_path("ascend")
    edited_directory = get_shared_capture_path("ascend-edited")
    directories = [real_directory / name for name in TOLERANCE_NS_BY_REAL_CAPTURE]
    directories += [edited_directory / name for name in EDITED_CAPTURE_NAMES]
    rows = export_rows(real_directory, edited_directory, f"--workers={worker_count}")
    assert rows == sorted(row for directory in directories for row in read_expected_rows(directory))


def test_real_hwts_log_gives_every_task(tmp_path):
    start_ns_by_ids = {}
    expected_rows = []
    for head, task, ticks, stream in struct.iter_unpack("<B5xHqI44x", read_real_hwts_log()):
        time_ns = SYNC_WALL_TIME_NS + (ticks - SYNC_DEVICE_TICKS) * 10  # The counter runs at 100 MHz.
        is_end = head & 7 != 0
        if is_end:
            expected_rows.append((stream, task, start_ns_by_ids.pop((stream, task)), time_ns))
            continue
        if (stream, task) in start_ns_by_ids:
            expected_rows.append((stream, task, start_ns_by_ids[stream, task], None))
        start_ns_by_ids[stream, task] = time_ns
    expected_rows += [(stream, task, start_ns, None) for (stream, task), start_ns in start_ns_by_ids.items()]

    events = read_in_steps(write_hwts_capture(tmp_path, slice_bytes=1_000_003))
    tasks = events.tasks
    assert len(tasks) == 31_462
    assert events.gaps == []
    assert {(task.stream, task.task, task.start_ns, task.end_ns) for task in tasks} == set(expected_rows)
    assert sum(task.status == "unfinished" for task in tasks) == 77
