"""Inference of a trace's host from its file name."""

import pytest

from tasktap.sources.planner import plan_source

from support.traces import make_process_label_event, make_task_event, make_trace_json, write_trace_file


def plan_jobs(path):
    return [channel.job for channel in plan_source(str(path)).channels]


@pytest.mark.parametrize(("pid", "expected_host"), [(77, "node-b"), (78, None)])
def test_loader_takes_host_from_file_name_only_if_pid_matches(tmp_path, pid, expected_host):
    path = write_trace_file(
        tmp_path / "node-b_77.1711964646.pt.trace.json",
        make_trace_json(make_process_label_event(pid), make_task_event()),
    )
    assert plan_jobs(path)[0].host == expected_host
