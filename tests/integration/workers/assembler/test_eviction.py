"""Eviction from a task table of the default size."""

import numpy as np

import tasktap
from tasktap.schemas import limits
from tasktap.schemas.records import RecordOp

from support.assembler_model import make_unnamed_records, run_assembler


def test_assembler_with_only_begin_records_publishes_all_tasks_and_counts_evictions():
    task_ids = np.arange(1_000_000)
    events = run_assembler(make_unnamed_records(RecordOp.BEGIN, task_ids))
    rows = np.concatenate([batch.to_numpy() for batch in events.get_events_of_type(tasktap.TaskBatch)])
    assert np.array_equal(np.sort(rows["task"]), task_ids)
    assert (rows["status"] == tasktap.Status.UNFINISHED).all()
    assert {(gap.stage, gap.reason, gap.unit) for gap in events.gaps} == {
        ("assembler", "table full", "tasks")
    }
    evicted_count = sum(gap.count for gap in events.gaps)
    assert 0 < len(task_ids) - evicted_count <= limits.MAX_OPEN_TASKS
    assert events[-1].ledgers[-1].lost == evicted_count
