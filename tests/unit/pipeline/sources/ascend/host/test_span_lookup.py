"""Operator names come from the launch spans and node records that enclose a launch."""

import pytest

from support.captures import EVENT_RECORD, CaptureBuilder
from support.pipeline_harness import read_in_steps


@pytest.mark.parametrize(("level", "outer_name"), [("l0", "outer"), ("l1", "node")])
def test_kernel_gets_the_name_of_the_innermost_span_of_its_thread(tmp_path, level, outer_name):
    capture = CaptureBuilder(level=level)
    capture.add_span(20, 30, "inner")
    capture.add_span(5, 45, "other thread", thread=2)
    capture.add_span(10, 50, "outer")
    capture.add_node(50, "node")
    for task, time_us in enumerate((10, 15, 30, 50, 51)):
        capture.add_launch(1, task, time_us, "kernel")
    capture.add_launch(1, 5, 40, runtime_type=EVENT_RECORD)
    for task in range(6):
        capture.add_task_records(1, task, 100 + 10 * task)
    tasks = read_in_steps(capture.write(tmp_path)).tasks
    assert [task.name for task in tasks] == ["kernel", outer_name, "inner", outer_name, "kernel", ""]
    assert [task.kind for task in tasks] == ["compute"] * 5 + ["sync"]
