"""HCCL attributes through an export, and in a long capture. No real capture has HCCL records."""

from tasktap.schemas.attributes import Details

from support.captures import (
    EVENT_RECORD,
    FFTS_PLUS,
    MEMCPY,
    NO_SUBTASK_ID,
    SDMA,
    CaptureBuilder,
    make_collective_transfers,
    make_collectives_capture,
    to_unix_ns,
)
from support.cli_processes import run_tasktap
from support.pipeline_harness import read_in_steps
from support.record_removal import make_random_restart_predicate

NO_PEER_RANK = 0xFFFFFFFF


def test_collective_tasks_and_subtasks_have_their_own_details(tmp_path):
    capture = CaptureBuilder()
    capture.add_collective(0, 50, "hcom_allReduce_", "world", element_count=1000)
    capture.add_launch(1, 1, 2, runtime_type=EVENT_RECORD)
    capture.add_launch(1, 2, 11, runtime_type=MEMCPY)
    capture.add_hccl_step(10, 12, "world", rank=3, rank_count=8, transfers={NO_SUBTASK_ID: (500, 4)})
    capture.add_launch(1, 3, 21, runtime_type=FFTS_PLUS)
    transfers = {0: (250, 2), 1: (0, NO_PEER_RANK), 3: (2**33, 0)}
    capture.add_hccl_step(20, 22, "world", rank=3, rank_count=8, transfers=transfers)
    capture.add_launch(2, 1, 21, "other thread", thread=2)
    capture.add_launch(1, 4, 60, "after")
    for task in (1, 2, 3, 4):
        capture.add_task_records(
            1, task, 100 * task, subtasks=range(4) if task == 3 else (), subtask_type=SDMA
        )
    capture.add_task_records(2, 1, 500, subtasks=[0])
    path = capture.write(tmp_path)

    tasks = read_in_steps(path).tasks
    assert [(task.name, task.type, task.kind, task.details) for task in tasks] == [
        ("", "EVENT_RECORD", "communication", Details(group="world", launch_ns=to_unix_ns(2))),
        (
            "",
            "MEMCPY_ASYNC",
            "communication",
            Details(bytes=500, peer=4, group_rank=3, group_size=8, group="world", launch_ns=to_unix_ns(11)),
        ),
        (
            "hcom_allReduce_",
            "FFTS_PLUS",
            "communication",
            Details(bytes=2000, group_rank=3, group_size=8, group="world", launch_ns=to_unix_ns(21)),
        ),
        ("after", "KERNEL_AIVEC", "compute", Details(launch_ns=to_unix_ns(60))),
        ("other thread", "KERNEL_AIVEC", "compute", Details(launch_ns=to_unix_ns(21))),
    ]
    expected_transfers = [(250, 2), (None, None), (None, None), (2**33, 0)]
    assert [(subtask.type, subtask.details) for subtask in tasks[2].subtasks] == [
        ("SDMA", Details(bytes=size_bytes, peer=peer, group_rank=3, group_size=8))
        for size_bytes, peer in expected_transfers
    ]
    assert tasks[4].subtasks[0].details == Details()
    exported_csv = run_tasktap("export", path, "-o", "-").stdout
    assert ',2000,,3,8,"world"' in exported_csv
    assert ",8589934592,0,3,8," in exported_csv


def test_unique_details_stay_correct_through_restarts_and_name_generations(tmp_path):
    path = make_collectives_capture(30_000).write(tmp_path)
    events = read_in_steps(path, make_random_restart_predicate(probability=0.3, seed=1))
    tasks = events.tasks
    assert events.gaps == []
    assert len(tasks) == 30_000
    for index, task in enumerate(tasks):
        assert task.details == Details(
            bytes=2 * (index + 1),
            group_rank=1,
            group_size=8,
            group=f"group {index % 3}",
            launch_ns=to_unix_ns(20 * index + 3),
        )
        transfers = [(subtask.details.bytes, subtask.details.peer) for subtask in task.subtasks]
        assert transfers == list(make_collective_transfers(index).values())
