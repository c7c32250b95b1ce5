"""Invalid input gives a one-line error, and changes no file."""

import pytest

from support.captures import CaptureBuilder
from support.cli_processes import run_tasktap
from support.in_process_cli import run_tasktap_in_process


def write_capture(directory, **options):
    capture = CaptureBuilder(**options)
    capture.add_task_records(1, 1, 0)
    return capture.write(directory)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["export", "absent", "-o", "existing.csv"], "absent: No such file or directory"),
        (["export", "", "-o", "existing.csv"], "the source is an empty path"),
        (["export", "empty", "-o", "existing.csv"], "empty: no Ascend capture here"),
        (["export", "existing.csv", "-o", "new.csv"], "existing.csv: this is not a PyTorch trace"),
        (["export", "good", "unknown", "-o", "new.parquet"], "unknown chip 99"),
        (["export", "good", "incomplete", "-o", "-"], "start_info.0: this control file is missing"),
        (["export", "new\n\x1b[2J", "-o", "-"], r"new\n\x1b[2J: No such file"),
        (["export", "synthetic:", "-o", "existing.csv"], "an export needs an end"),
        (["export", "good", "-o", "new.xlsx"], "must end in .csv, .jsonl, .parquet"),
        (["export", "good", "-o", "absent/new.csv"], "cannot write absent/new.csv: No such file"),
        (["export", "good", "-o", "existing.csv", "--kinds=io"], "unknown task kind 'io'"),
        (["run", "absent", "--dir=run"], "absent: No such file or directory"),
        (["run", "good", "--dir=run", "--speed=0"], "--speed must be from"),
        (["tail", "good"], "use `tasktap export`"),
        (["status", "--dir=run"], "no supervisor is running in"),
        (["synth", "new", "tasks=many"], "'many' is not a valid value for tasks"),
        (["synth", "existing.csv"], "cannot write a capture in existing.csv: Not a directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_command_with_invalid_input_prints_one_line_and_changes_no_file(
    tmp_path, monkeypatch, arguments, cause
):
    write_capture(tmp_path / "good")
    write_capture(tmp_path / "unknown", chip=99)
    (write_capture(tmp_path / "incomplete") / "device_0/start_info.0").unlink()
    (tmp_path / "empty").mkdir()
    (tmp_path / "existing.csv").write_text("existing")
    paths_before = set(tmp_path.rglob("*"))

    monkeypatch.chdir(tmp_path)
    # `synthetic:` starts a run. The other cases cover the real exit path, with and without a forkserver.
    needs_process = arguments[1] in ("synthetic:", "absent") or arguments[0] == "status"
    result = run_tasktap(*arguments) if needs_process else run_tasktap_in_process(*arguments)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert line.startswith("tasktap: ")
    assert cause in line
    assert (set(tmp_path.rglob("*")), (tmp_path / "existing.csv").read_text()) == (paths_before, "existing")
