"""Every file or directory that is not read is listed in the plan, and each loss is also a gap."""

import os

import pytest

from tasktap import TasktapError
from tasktap.sources.planner import plan_source

from support.captures import CaptureBuilder
from support.traces import make_task_event, make_trace_json, write_partly_readable_traces, write_trace_file

NOBODY_UID = 65534


def index_skipped_paths(plan, root):
    return {os.path.relpath(skipped.path, root): skipped for skipped in plan.skipped}


@pytest.fixture
def trace_directory(tmp_path):
    return write_partly_readable_traces(tmp_path / "traces")


def test_plan_lists_each_skipped_path_with_its_cause(trace_directory):
    write_trace_file(trace_directory / "config.json", '{"hidden_size": 8}')
    write_trace_file(trace_directory / "rank2.json.tmp", "{")
    write_trace_file(trace_directory / "rank3.json.zst", "x")
    write_trace_file(trace_directory / "recording/tasktap-recording.json", "{}")
    write_trace_file(trace_directory / "notes.txt", "")
    os.mkfifo(trace_directory / "pipe.json")
    for name in ("rank4.json", "node2", "debug.log"):
        (trace_directory / name).symlink_to("absent")
    (trace_directory / "loop.json").symlink_to("loop.json")
    expected = {
        "rank1.json": ("cut short", True),
        "cpu.json": ("no GPU tasks", False),
        "config.json": ("not a PyTorch trace", False),
        "rank2.json.tmp": ("not finished writing", True),
        "rank3.json.zst": ("unsupported compression", True),
        "recording": ("a recording", False),
        "pipe.json": ("not a regular file", False),
        "rank4.json": ("symbolic link does not exist", True),
        "node2": ("symbolic link does not exist", True),
        "debug.log": ("symbolic link does not exist", False),
        "loop.json": ("Too many levels of symbolic links", True),
    }
    skipped = index_skipped_paths(plan_source(str(trace_directory)), trace_directory)
    assert skipped.keys() == expected.keys()
    for name, (cause, is_loss) in expected.items():
        assert (cause in skipped[name].cause, skipped[name].is_loss) == (True, is_loss), name


def test_plan_has_no_gap_for_file_without_tasks(trace_directory):
    (trace_directory / "rank1.json").unlink()
    plan = plan_source(str(trace_directory))
    assert (len(plan.skipped), plan.gaps) == (1, ())


def test_plan_reports_paths_without_read_permission_as_losses(trace_directory, monkeypatch):
    write_trace_file(trace_directory / "rank1.json", make_trace_json(make_task_event())).chmod(0)
    write_trace_file(trace_directory / "node1/rank8.json", make_trace_json(make_task_event())).parent.chmod(0)
    monkeypatch.chdir(trace_directory)
    plan_source("rank0.json")  # Imports the parser while its files are readable.
    original_uid = os.geteuid()
    os.seteuid(original_uid or NOBODY_UID)  # Root ignores permissions.
    try:
        plan = plan_source(".")
    finally:
        os.seteuid(original_uid)
        (trace_directory / "node1").chmod(0o700)
    losses = {skipped.path: skipped.cause for skipped in plan.skipped if skipped.is_loss}
    assert losses == {"node1": "Permission denied", "rank1.json": "Permission denied"}
    assert (len(plan.channels), len(plan.gaps)) == (1, 1)


def test_plan_reports_directory_past_path_length_limit_as_loss(trace_directory, monkeypatch):
    (trace_directory / "rank1.json").unlink()
    monkeypatch.chdir(trace_directory)
    for _ in range(21):
        os.mkdir("d" * 200)  # noqa: PTH102
        os.chdir("d" * 200)
    os.chdir(trace_directory)
    plan = plan_source(str(trace_directory))
    assert [skipped.cause for skipped in plan.skipped if skipped.is_loss] == ["File name too long"]


def test_plan_without_readable_files_fails_and_names_them(trace_directory):
    (trace_directory / "rank0.json").unlink()
    with pytest.raises(TasktapError, match=r"rank1\.json: the trace is cut short.*cpu\.json: .*no GPU tasks"):
        plan_source(str(trace_directory))


def test_plan_does_not_list_capture_control_files_as_skipped(tmp_path):
    capture = CaptureBuilder()
    capture.add_task_records(1, 1, 0)
    capture.write(tmp_path)
    write_trace_file(tmp_path / "profiler_info_0.json", "{}")
    assert plan_source(str(tmp_path)).skipped == ()


def test_follow_plan_lists_traces_as_skipped(trace_directory):
    skipped = index_skipped_paths(plan_source(str(trace_directory), follow=True), trace_directory)
    assert skipped["rank0.json"].cause == "--follow reads only Ascend captures"
