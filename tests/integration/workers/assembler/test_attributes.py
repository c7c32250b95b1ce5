"""Column attributes at full message size."""

import numpy as np

import tasktap
from tasktap.schemas import limits
from tasktap.schemas.records import RecordOp

from support.assembler_model import make_unnamed_records, run_assembler


def test_distinct_attribute_values_after_plain_tasks_add_no_names():
    plain_count = limits.MESSAGE_FLUSH_ROWS - 10  # The first message is nearly full when attributes start.
    attributed_count = 100_000
    plain_ops = [RecordOp.BEGIN, RecordOp.END]
    attributed_ops = [RecordOp.REGISTER, RecordOp.ATTRIBUTES, *plain_ops]
    ops = np.concatenate([np.tile(plain_ops, plain_count), np.tile(attributed_ops, attributed_count)])
    records = make_unnamed_records(ops, np.zeros(len(ops)))
    is_attributes = ops == RecordOp.ATTRIBUTES
    values = np.arange(1, 3 * attributed_count + 1).reshape(-1, 3)
    records["attribute_count"][is_attributes] = 3
    records["attribute_indexes"][is_attributes] = (0, 1, 2)
    records["attribute_values"][is_attributes] = values + np.array([0, 0, 1 << 32 | 1 << 48])
    events = run_assembler(records)
    assert {len(batch.names) for batch in events.get_events_of_type(tasktap.TaskBatch)} == {1}
    assert [task.details for task in events.tasks] == [tasktap.Details()] * plain_count + [
        tasktap.Details(launch_ns=launch_ns, sequence=sequence, grid=(grid_x, 1, 1))
        for launch_ns, sequence, grid_x in values.tolist()
    ]
