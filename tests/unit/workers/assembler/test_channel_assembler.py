"""The assembler's size limits, grace period and snapshots."""

import msgspec
import numpy as np

from tasktap.schemas import limits
from tasktap.schemas.records import RecordOp
from tasktap.schemas.shared_memory import SNAPSHOT_REQUEST_CURSOR
from tasktap.schemas.wire import decode_header
from tasktap.shm.ring import RingWriter
from tasktap.workers.assembler import kernels
from tasktap.workers.assembler.channel_assembler import ChannelAssembler

from support.assembler_model import (
    Operation,
    TaskKey,
    TaskNames,
    encode_operations,
    make_unnamed_records,
    run_assembler,
)
from support.pipeline_harness import create_test_channel


def test_unused_registrations_evict_neither_open_task_nor_active_persistent_registration():
    names = TaskNames(stream=0, name="graph", kernel="graph", type="T", kind=0)

    def make_operation(op, task_id, time_ns=0):
        return Operation(op=op, key=TaskKey(stream=0, task=task_id, epoch=0), names=names, time_ns=time_ns)

    operations = [
        make_operation(RecordOp.REGISTER_PERSISTENT, 1),
        make_operation(RecordOp.BEGIN, 2, time_ns=5),
    ]
    for index in range(100, 600):
        operations.append(make_operation(RecordOp.BEGIN, 1, time_ns=index))
        operations.append(make_operation(RecordOp.END, 1, time_ns=index))
        operations.append(make_operation(RecordOp.REGISTER, index))
    operations.append(make_operation(RecordOp.END, 2, time_ns=999))
    events = run_assembler(encode_operations(operations), capacities=(64, 4))
    assert [(task.name, task.status) for task in events.tasks] == [("graph", "ok")] * 500 + [("", "ok")]
    assert {gap.unit for gap in events.gaps} == {"registrations"}


def test_subtasks_beyond_limit_are_counted_as_lost():
    subtask_count = limits.MAX_SUBTASKS_PER_TASK + 5
    ops = [RecordOp.BEGIN, *[RecordOp.SUBTASK_BEGIN, RecordOp.SUBTASK_END] * subtask_count, RecordOp.END]
    records = make_unnamed_records(ops, [7] * len(ops))
    records["subtask"][1:-1] = np.arange(subtask_count).repeat(2)
    events = run_assembler(records)
    assert [(task.status, len(task.subtasks)) for task in events.tasks] == [
        ("ok", limits.MAX_SUBTASKS_PER_TASK)
    ]
    assert [(gap.count, gap.unit) for gap in events.gaps] == [(10, "records")]


def test_task_open_at_loss_is_aborted_after_grace_period():
    later_task_count = kernels.GRACE_PERIOD_RECORDS
    ops = [RecordOp.BEGIN, RecordOp.LOSS, *[RecordOp.BEGIN, RecordOp.END] * later_task_count]
    task_ids = [1, 0, *[2] * (2 * later_task_count)]
    statuses = [task.status for task in run_assembler(make_unnamed_records(ops, task_ids)).tasks]
    assert statuses.index("unfinished") == later_task_count // 2


def test_snapshot_counts_tasks_open_at_loss_as_uncertain():
    records = make_unnamed_records(
        [RecordOp.BEGIN, RecordOp.BEGIN, RecordOp.LOSS, RecordOp.BEGIN], [1, 2, 0, 3]
    )
    records["stream"] = range(4)
    with create_test_channel() as channel:
        channel.records[:4] = records
        assembler = ChannelAssembler(channel, lambda message: None)
        for written_position, expected_task_count, expected_uncertain_count in ((2, 2, 0), (4, 3, 2)):
            RingWriter(channel).publish_records(written_position)
            while assembler.run_step():
                pass
            channel.cursors[SNAPSHOT_REQUEST_CURSOR] += 1
            assembler.run_step()
            encoded_uncertain_count, header, *_ = channel.running_tasks.read()
            assert decode_header(header).tasks == expected_task_count
            assert msgspec.msgpack.decode(encoded_uncertain_count) == expected_uncertain_count
