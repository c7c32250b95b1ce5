"""Rows that have no valid times."""

from tasktap import Kind, Status
from tasktap.workers.stats.durations import DurationStats
from tasktap.workers.stats.row_counts import RowCounts
from tasktap.workers.stats.timeline import BusyTimeline

from support.batches import EPOCH_NS, make_rows, make_task_batch


def test_rows_without_valid_times_are_counted_and_excluded_from_statistics():
    rows = make_rows([0, 2, 50, 50, 90, 0, 20], [10, 30, 60, 60, 80, 99, 40], name=1)
    rows["subtask"][1] = 0
    rows["start_ns"][5] = 0
    rows["kind"][6] = Kind.SYNC
    rows["status"][2:4] = Status.UNFINISHED, Status.NO_START
    assert RowCounts.from_rows(rows) == RowCounts(
        timed_counts=[1, 0, 0, 1, 0],
        unfinished_count=1,
        no_start_count=1,
        invalid_count=2,
        first_start_ns=EPOCH_NS,
        last_end_ns=EPOCH_NS + 40,
    )
    timeline = BusyTimeline()
    durations = DurationStats(10)
    timeline.add_rows(rows)
    durations.add_batch(make_task_batch(rows, ["a"]))
    assert timeline.busy_ns == 10
    assert [summary[:4] for summary in durations.get_summaries()] == [
        ("a", Kind.SYNC, 1, 20),
        ("a", Kind.COMPUTE, 1, 10),
    ]
