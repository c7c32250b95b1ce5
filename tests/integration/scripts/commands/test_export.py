"""`tasktap export`."""

import csv
import io
import json
import os
import resource
import shutil
import subprocess
from datetime import UTC, datetime

import pyarrow.parquet
import pytest

from support.captures import CaptureBuilder, to_unix_ns
from support.cli_processes import (
    COMPARED_COLUMNS,
    TASKTAP_EXECUTABLE,
    export_rows,
    parse_sorted_csv_rows,
    run_tasktap,
    start_tasktap,
    wait_until,
)
from support.exports import export_from_one_run
from support.terminals import run_on_terminal, split_terminal_lines

SPECIAL_NAMES = ['say "hi", twice', "back\\slash\ttab", "a\rb", "\x1b[2J\x07", "算子 é 🙂", "null"]
FORMULA_NAMES = ["=cmd|' /C calc'!A0", "+1", "-1", "@SUM(A1)"]


def build_capture(names):
    capture = CaptureBuilder()
    for task, name in enumerate(names, 1):
        capture.add_launch(3, task, 100 * task - 1, name)
        capture.add_task_records(3, task, 100 * task)
    return capture


def make_expected_rows(names):
    return sorted(
        (
            "0",
            "3",
            str(task),
            "",
            name,
            name,
            "KERNEL_AIVEC",
            str(to_unix_ns(100 * task)),
            str(to_unix_ns(100 * task + 9)),
            "ok",
        )
        for task, name in enumerate(names, 1)
    )


def export_to_file(source, output):
    result = run_tasktap("export", source, "-o", output)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    return output


def test_export_formats_have_equal_rows_and_preserve_special_names(tmp_path, run_directory, capsys):
    names = SPECIAL_NAMES + FORMULA_NAMES
    capture = build_capture(names)
    capture.add_task_records(4, 1, 5000, subtasks=[0])
    capture.add_device_record(1, 5, 1, 6000)
    capture.add_device_record(0, 6, 1, 7000)
    capture_path = capture.write(tmp_path).rename(tmp_path / 'two\n"lines"')
    values = [
        (
            0,
            3,
            task,
            None,
            name,
            name,
            "KERNEL_AIVEC",
            to_unix_ns(100 * task),
            to_unix_ns(100 * task + 9),
            "ok",
        )
        for task, name in enumerate(names, 1)
    ] + [
        (0, 4, 1, None, None, None, "AI_CORE", to_unix_ns(5000), to_unix_ns(5009), "ok"),
        (0, 4, 1, 0, None, None, "MIX_AIC", to_unix_ns(5001), to_unix_ns(5002), "ok"),
        (0, 5, 1, None, None, None, "AI_CORE", None, to_unix_ns(6000), "no_start"),
        (0, 6, 1, None, None, None, "AI_CORE", to_unix_ns(7000), None, "unfinished"),
    ]
    empty_columns = dict.fromkeys(
        ["pid", "rank", "job", "bytes", "peer", "group_rank", "group_size", "group", "host"]
    )
    empty_columns |= dict.fromkeys(["launch_ns", "sequence", "grid", "block"])
    rows = [
        dict(
            zip(COMPARED_COLUMNS, row, strict=True), kind="compute", source=capture_path.name, **empty_columns
        )
        for row in values
    ]
    for task, row in enumerate(rows[: len(names)], 1):
        row["launch_ns"] = to_unix_ns(100 * task - 1)

    export_from_one_run(
        capture_path, run_directory, [tmp_path / name for name in ("a.parquet", "a.jsonl", "a.CSV")]
    )
    assert capsys.readouterr() == ("", "")
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist() == rows
    assert list(map(json.loads, (tmp_path / "a.jsonl").read_bytes().splitlines())) == rows
    text = (tmp_path / "a.CSV").read_bytes()
    assert text == subprocess.check_output([TASKTAP_EXECUTABLE, "export", capture_path, "-o", "-"])

    def format_csv_value(value):
        if value is None:
            return ""
        return f"'{value}" if value in FORMULA_NAMES else str(value)

    assert list(csv.DictReader(io.StringIO(text.decode(), newline=""))) == [
        {key: format_csv_value(value) for key, value in row.items()} for row in rows
    ]


def test_export_to_a_terminal_has_no_control_character_or_progress_bar(tmp_path):
    status, terminal_output = run_on_terminal(
        "export", build_capture(["\x1b[2J\x07\x9b"]).write(tmp_path), "-o", "-"
    )
    assert status == 0
    assert parse_sorted_csv_rows(terminal_output) == make_expected_rows(["\ufffd[2J\ufffd\ufffd"])


def test_export_on_a_terminal_shows_progress_and_a_summary(tmp_path):
    status, terminal_output = run_on_terminal(
        "export", build_capture("ab").write(tmp_path), "-o", tmp_path / "a.csv"
    )
    assert status == 0
    assert any(
        line.startswith("Exporting") and "100%" in line for line in split_terminal_lines(terminal_output)
    )
    assert (
        split_terminal_lines(terminal_output)[-1]
        == f"tasktap: wrote 2 tasks and 0 subtasks to {tmp_path / 'a.csv'}"
    )


def test_export_to_a_symlink_replaces_its_target_and_keeps_the_mode(tmp_path):
    (target := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(target)
    export_to_file(build_capture("a").write(tmp_path), link)
    assert (parse_sorted_csv_rows(target.read_text()), target.stat().st_mode & 0o777) == (
        make_expected_rows("a"),
        0o600,
    )


def test_export_ignores_unrelated_files_unusual_paths_and_crlf(tmp_path):
    capture_path = build_capture("abc").write(
        tmp_path / os.fsdecode(b"my \xff r\xc3\xa9sum\xc3\xa9: 1"), slice_bytes=100
    )
    text_paths = [*capture_path.glob("device_0/*.*"), *capture_path.glob("host/data/*hash_dic.slice_0")]
    for path in text_paths:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    shutil.copytree(capture_path, tmp_path / ".snapshot" / capture_path.name)
    for name in ("notes.txt", "device_1", "device_0/data/stars_soc.data.0.slice_0.bak", "host/data/._x"):
        (capture_path / name).write_text("stray")
    for name in ("device_2", "device_0 copy/data", "device_00/data"):
        (capture_path / name).mkdir(parents=True)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "broken").symlink_to("nowhere")
    for path in (capture_path, *capture_path.rglob("*")):
        path.chmod(0o555)
    modification_times = {path: path.stat().st_mtime_ns for path in capture_path.rglob("*")}

    result = run_tasktap("export", tmp_path, "-o", "-")
    assert (result.returncode, parse_sorted_csv_rows(result.stdout)) == (0, make_expected_rows("abc"))
    skipped = [line for line in result.stderr.splitlines() if line.startswith("tasktap: skipped ")]
    assert [line.split(": ")[1] for line in skipped] == [f"skipped {tmp_path / 'broken'}"]
    assert {path: path.stat().st_mtime_ns for path in capture_path.rglob("*")} == modification_times


def test_export_of_300_captures_attributes_rows_to_each(tmp_path):
    expected = []
    for rank in range(300):
        capture_path = build_capture([f"kernel{rank}"]).write(tmp_path / f"host_{rank}_20270101_ascend_pt")
        (capture_path.parent / "ASCEND_PROFILER_OUTPUT").mkdir()
        (capture_path.parent / f"profiler_info_{rank}.json").write_text("{}")
        expected.append((f"kernel{rank}", str(capture_path)))
    result = run_tasktap("export", tmp_path, "-o", "-", "--workers=2")
    assert (result.returncode, result.stderr) == (0, "")
    rows = csv.DictReader(io.StringIO(result.stdout))
    assert sorted((row["name"], row["source"]) for row in rows) == sorted(expected)


def test_export_of_a_device_directory_reads_only_that_device(tmp_path):
    capture = build_capture("a")
    capture.add_task_records(1, 1, 0, device=1)
    assert export_rows(capture.write(tmp_path) / "device_0") == make_expected_rows("a")


def test_export_with_device_and_time_range_selects_whole_tasks(tmp_path):
    capture = CaptureBuilder()
    for device in (0, 1):
        for task in range(1, 6):
            capture.add_task_records(3, task, 100 * task, subtasks=[0], device=device)
    until_iso = datetime.fromtimestamp(to_unix_ns(0) // 10**9, UTC).replace(microsecond=400).isoformat()
    filters = "--device=1", "--from", to_unix_ns(208), "--to", until_iso
    result = run_tasktap("export", capture.write(tmp_path), *filters, "-o", "-")
    rows = [
        (row["device"], row["task"], row["subtask"]) for row in csv.DictReader(io.StringIO(result.stdout))
    ]
    assert rows == [("1", task, subtask) for task in "234" for subtask in ("", "0")]


def test_export_of_damaged_input_keeps_valid_rows_and_reports_gaps(tmp_path):
    capture_path = build_capture("abcde").write(tmp_path)
    log_path = capture_path / "device_0/data/stars_soc.data.0.slice_0"
    data = log_path.read_bytes()
    log_path.write_bytes(data[:128] + bytes(128) + data[256:-10])
    result = run_tasktap("export", capture_path, "-o", "-")
    row_a, _, row_c, row_d, row_e = make_expected_rows("abcde")
    assert (result.returncode, parse_sorted_csv_rows(result.stdout)) == (
        0,
        [row_a, row_c, row_d, (*row_e[:-2], "", "unfinished")],
    )
    assert result.stderr.splitlines() == [
        f"tasktap: device 0 of {capture_path.name}: "
        f"lost {amount} at the source ({reason} in stars_soc.data.0)"
        for amount, reason in [("2 records", "damaged stretch"), ("1 record", "cut-off last record")]
    ]


def test_export_without_a_task_log_writes_an_empty_table_and_a_message(tmp_path):
    capture_path = build_capture("a").write(tmp_path)
    (capture_path / "device_0/data/stars_soc.data.0.slice_0").unlink()
    result = run_tasktap("export", capture_path, "-o", tmp_path / "a.parquet")
    assert (result.returncode, "no device records" in result.stderr) == (0, True)
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").shape == (0, 25)


def test_export_memory_is_independent_of_capture_size(tmp_path):
    def measure_peak_mb(task_count):
        run_tasktap("synth", tmp_path / "capture", f"tasks={task_count},rate=1e6", check=True)
        with start_tasktap("export", tmp_path / "capture", "-o", tmp_path / "a.parquet") as process:
            _, status, usage = os.wait4(process.pid, 0)
        shutil.rmtree(tmp_path / "capture")
        assert (status, pyarrow.parquet.read_metadata(tmp_path / "a.parquet").num_rows) == (0, task_count)
        return usage.ru_maxrss / 1024

    # The larger capture is 860 MB larger. Queues may be full or empty in either.
    assert measure_peak_mb(5_000_000) - measure_peak_mb(500_000) < 100


@pytest.mark.parametrize("output", ["a.csv", "a.parquet"])
def test_export_at_the_file_size_limit_prints_one_line_and_leaves_no_file(tmp_path, output):
    """The limit is set after startup, because it also applies to shared memory files."""

    with start_tasktap("export", "synthetic:seconds=600,rate=1e6", "-o", output, cwd=tmp_path) as process:
        wait_until(lambda: any(path.stat().st_size > 1000 for path in tmp_path.iterdir()))
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, 1))
        assert (process.stderr.read(), process.wait()) == (
            f"tasktap: cannot write {output}: File too large\n",
            1,
        )
    assert list(tmp_path.iterdir()) == []
