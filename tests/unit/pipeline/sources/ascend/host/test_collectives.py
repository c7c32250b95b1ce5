"""HCCL attributes in small captures. No real capture has HCCL records."""

from tasktap.schemas.attributes import Details

from support.captures import (
    FFTS_PLUS,
    SUBTASK_BEGIN,
    SUBTASK_END,
    TASK_BEGIN,
    TASK_END,
    CaptureBuilder,
    to_unix_ns,
)
from support.pipeline_harness import read_in_steps
from support.record_removal import make_random_restart_predicate


def test_kernel_in_nested_span_gets_the_collectives_group_hash_if_unnamed(tmp_path):
    capture = CaptureBuilder()
    capture.add_span(10, 20, "allreduceAicpuKernel")
    capture.add_collective(0, 50, "hcom_allReduce_", "unnamed", element_count=8)
    capture.add_launch(1, 1, 15)
    capture.add_task_records(1, 1, 100)
    group_hash = capture.hash_by_name.pop("unnamed")
    (task,) = read_in_steps(capture.write(tmp_path)).tasks
    assert (task.name, task.kind) == ("allreduceAicpuKernel", "communication")
    assert task.details == Details(bytes=16, group=str(group_hash), launch_ns=to_unix_ns(15))


def test_graph_collective_has_its_details_in_every_replay(tmp_path):
    capture = CaptureBuilder()
    capture.add_collective(0, 5, "hcom_allGather_", "tp", element_count=4, is_persistent=True)
    capture.add_launch(1, 0, 3, runtime_type=FFTS_PLUS, is_persistent=True)
    capture.add_hccl_step(2, 4, "tp", rank=0, rank_count=2, transfers={0: (8, 1)}, is_persistent=True)
    for replay in range(3):
        capture.add_task_records(1, 0, 100 + 100 * replay, subtasks=[0])
    tasks = read_in_steps(capture.write(tmp_path)).tasks
    assert [task.details for task in tasks] == [Details(bytes=8, group_rank=0, group_size=2, group="tp")] * 3
    assert [task.subtasks[0].details for task in tasks] == [
        Details(bytes=8, peer=1, group_rank=0, group_size=2)
    ] * 3


def test_subtasks_beyond_the_table_limit_have_no_bytes_and_are_counted_once(tmp_path):
    subtask_count = 4010
    long_group = "é" * 400
    capture = CaptureBuilder()
    capture.add_collective(0, 5, "hcom_alltoallv_", long_group, element_count=4)
    capture.add_launch(1, 1, 3, runtime_type=FFTS_PLUS)
    transfers = {subtask: (subtask + 1, subtask) for subtask in range(subtask_count)}
    capture.add_hccl_step(2, 4, long_group, rank=0, rank_count=2, transfers=transfers)
    capture.add_device_record(TASK_BEGIN, 1, 1, 10)
    for subtask in range(subtask_count):
        capture.add_device_record(SUBTASK_BEGIN, 1, 1, 10, subtask)
        capture.add_device_record(SUBTASK_END, 1, 1, 10, subtask)
    capture.add_device_record(TASK_END, 1, 1, 20)
    events = read_in_steps(capture.write(tmp_path), should_restart=make_random_restart_predicate(seed=1))
    (task,) = events.tasks
    assert task.details.group == "é" * 256
    assert [subtask.details.bytes for subtask in task.subtasks] == [*range(1, 4001), *[None] * 10]
    assert [(gap.reason, gap.count) for gap in events.gaps] == [("too many HCCL details", 10)]
