"""Commands whose output cannot be written, or whose capture process is killed."""

import csv
import io
import json
import os
import signal
import subprocess
from pathlib import Path

import polars
import pytest

import tasktap

from support.cli_processes import TASKTAP_EXECUTABLE, start_supervisor, start_tasktap, wait_until
from support.full_disk import mount_small_disk
from support.pftrace import read_slices
from support.tap_jobs import resume_job, wait_for_job_marker

TASK_COUNT = 200_000
DISK_BYTES = 100 * 4096
# The name has newlines and quotes, so that a CSV file cannot be cut at just any newline.
JOB_SCRIPT = """
import os, sys, time, numpy, tasktap
count, status = map(int, sys.argv[1:3])
starts = time.time_ns() + numpy.random.default_rng(0).integers(10, 10**4, count).cumsum()
with tasktap.Feed(0) as feed:
    for first in range(0, count, 1000):
        times = starts[first : first + 1000]
        feed.add(1, first + numpy.arange(len(times)), 'a"\\n' * 8, times, times + times % 9 + 1)
    # With block=True, the job would wait forever after the capture process has failed.
    while not feed.flush(timeout=0.1) and os.path.exists(os.environ["TASKTAP_DIR"] + "/tasktap.sockets"):
        pass
if sys.argv[3:]:
    print("ready", flush=True)
    sys.stdin.readline()
print("done")
sys.exit(status)
"""


def get_job_command(task_count, status=0, should_pause=False):
    python = str(Path(TASKTAP_EXECUTABLE).with_name("python"))
    command = [python, "-c", JOB_SCRIPT, str(task_count), str(status)]
    return [*command, "pause"] if should_pause else command


def signal_capture_process(process, signal_number):
    first_child_pid = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[0]
    os.kill(int(first_child_pid), signal_number)


def read_task_ids(path):
    match path.suffix:
        case ".csv":
            return [int(row["task"]) for row in csv.DictReader(io.StringIO(path.read_text()), strict=True)]
        case ".jsonl":
            return [json.loads(line)["task"] for line in path.read_text().splitlines()]
        case ".parquet":
            return polars.read_parquet(path.read_bytes())["task"].to_list()
    return [trace_slice.arguments["task"] for trace_slice in read_slices(path.read_bytes())]


@pytest.mark.parametrize(
    ("suffix", "job_status", "expected_status"),
    [(".csv", 0, 1), (".jsonl", 5, 5), (".parquet", 0, 1), (".pftrace", 0, 1)],
)
def test_exec_on_a_full_disk_fails_and_keeps_the_first_rows(tmp_path, suffix, job_status, expected_status):
    # A trace is cut between chunks of up to 1 MiB.
    disk_bytes = 5 * DISK_BYTES if suffix == ".pftrace" else DISK_BYTES
    with mount_small_disk(tmp_path / "disk", disk_bytes) as disk:
        output = disk.inner_path / f"tasks{suffix}"
        arguments = [TASKTAP_EXECUTABLE, "exec", "-o", output, "--", *get_job_command(TASK_COUNT, job_status)]
        result = subprocess.run([*disk.command_prefix, *arguments], capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (expected_status, "done\n")
        assert f"cannot write {output}: No space left on device; {output} is incomplete" in result.stderr
        assert "Traceback" not in result.stderr
        (path,) = disk.path.iterdir()
        task_ids = read_task_ids(path)
        assert (path.name, task_ids) == (output.name, list(range(len(task_ids))))
        assert path.stat().st_size > 0.4 * disk_bytes


def test_exec_keeps_an_older_trace_if_no_row_fits(tmp_path):
    with mount_small_disk(tmp_path / "disk", 3 * 4096) as disk:
        (disk.path / "tasks.pftrace").write_text("older")
        arguments = [
            TASKTAP_EXECUTABLE,
            "exec",
            "-o",
            disk.inner_path / "tasks.pftrace",
            "--",
            *get_job_command(1000),
        ]
        result = subprocess.run([*disk.command_prefix, *arguments], capture_output=True, text=True)
        assert (result.returncode, "no row could be kept" in result.stderr) == (1, True)
        assert (disk.path / "tasks.pftrace").read_text() == "older"


def test_exec_writes_a_complete_parquet_file_with_no_preallocated_tail(tmp_path):
    output = tmp_path / "tasks.parquet"
    with start_tasktap(
        "exec", "-o", output, "--", *get_job_command(300_000), stdout=subprocess.PIPE
    ) as process:
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert read_task_ids(output) == list(range(300_000))


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_exec_fails_after_a_successful_job_if_its_capture_process_was_killed(tmp_path, suffix):
    (output_directory := tmp_path / "output").mkdir()
    (output := output_directory / f"tasks{suffix}").write_text("older")
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "env": os.environ | {"TMPDIR": str(tmp_path)},
    }
    with start_tasktap(
        "exec", "-o", output, "--", *get_job_command(3, should_pause=True), **options
    ) as process:
        wait_for_job_marker(process)
        if suffix == ".csv":
            wait_until(lambda: any(b"\n0,1,2," in path.read_bytes() for path in output_directory.iterdir()))
        signal_capture_process(process, signal.SIGKILL)
        resume_job(process)
        assert (process.stdout.read(), process.wait()) == ("done\n", 1)
        errors = process.stderr.read()
    assert list(output_directory.iterdir()) == [output]
    if suffix == ".csv":
        assert (read_task_ids(output), f"killed by signal 9; {output} is incomplete" in errors) == (
            [0, 1, 2],
            True,
        )
    else:
        assert (output.read_text(), "killed by signal 9; no row could be kept" in errors) == ("older", True)


def test_exec_fails_if_a_signal_stops_its_capture_process_before_the_job_ends(tmp_path):
    output = tmp_path / "tasks.parquet"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_tasktap(
        "exec", "-o", output, "--", *get_job_command(3, should_pause=True), **options
    ) as process:
        wait_for_job_marker(process)
        signal_capture_process(process, signal.SIGTERM)
        wait_until(output.exists)
        resume_job(process)
        assert (process.stdout.read(), process.wait()) == ("done\n", 1)
        assert "a signal stopped the recorder while the job was running" in process.stderr.read()
    assert read_task_ids(output) == [0, 1, 2]


def test_other_commands_fail_with_one_line_on_a_full_disk(tmp_path, run_directory):
    source = "synthetic:tasks=10"
    with (
        mount_small_disk(tmp_path / "disk", 4096) as disk,
        start_supervisor(run_directory, "synthetic:rate=1000"),
    ):
        disk.fill()
        wait_until(lambda: any(channel.tasks for channel in tasktap.status(run_directory).channels))
        for arguments in (
            ["export", source, "-o", disk.inner_path / "tasks.parquet"],
            ["export", source, "-o", "-"],
            ["dump", "--dir", run_directory, "-o", disk.inner_path / "tasks.pftrace"],
            ["report", source, "--json"],
            ["tail", "--dir", run_directory],
        ):
            with (disk.path / "stdout").open("wb") as stdout:
                command = [*disk.command_prefix, TASKTAP_EXECUTABLE, *arguments]
                result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
            assert (result.returncode, result.stderr.count("\n")) == (1, 1), arguments
            assert "No space left on device" in result.stderr
        assert sorted(path.name for path in disk.path.iterdir()) == ["filler", "stdout"]
