"""Per-name totals of completed tasks."""

import numpy as np
import pytest

from tasktap.schemas.summaries import KERNEL_TOTAL_DTYPE, MAX_SUMMARY_KERNELS
from tasktap.schemas.wire import Kind
from tasktap.workers.observers.watcher.task_counters import MAX_COUNTED_NAMES, TaskCounters

from support.batches import make_rows, make_task_batch


def add_tasks(counters, names, duration_ns=10):
    """Add one compute task on stream 3 for each of `names`."""
    indexes = 1 + np.arange(len(names))
    rows = make_rows(indexes, indexes + duration_ns, name=indexes, kind=Kind.COMPUTE, stream=3)
    counters.add_batch(make_task_batch(rows, names))


def pop_kernel_totals(counters):
    return np.frombuffer(counters.pop_totals().kernels, KERNEL_TOTAL_DTYPE).tolist()


@pytest.mark.parametrize(("name", "expected_hash"), [("a", 0xE40C292C), ("foobar", 0xBF9CF968)])
def test_pop_totals_identifies_kernel_by_fnv1a_hash(name, expected_hash):
    counters = TaskCounters()
    add_tasks(counters, [name])
    add_tasks(counters, [name], duration_ns=5)
    assert pop_kernel_totals(counters) == [(expected_hash, 2, 15)]


def test_pop_totals_with_equal_durations_selects_same_kernels_in_any_arrival_order():
    names = [f"kernel{index}" for index in range(2 * MAX_SUMMARY_KERNELS)]
    forward_counters = TaskCounters()
    reverse_counters = TaskCounters()
    add_tasks(forward_counters, names)
    add_tasks(reverse_counters, names[::-1])
    assert pop_kernel_totals(forward_counters) == pop_kernel_totals(reverse_counters)


def test_get_completion_count_of_unknown_name_uses_stream_only_after_overflow():
    counters = TaskCounters()
    add_tasks(counters, [f"kernel{index}" for index in range(MAX_COUNTED_NAMES)])
    add_tasks(counters, ["kernel7"])
    assert counters.get_completion_count("kernel7", stream=9) == 2
    assert counters.get_completion_count("unknown", stream=3) == 0
    add_tasks(counters, ["overflow1", "overflow2"])
    assert counters.get_completion_count("unknown", stream=3) == 1
    assert counters.get_completion_count("unknown", stream=9) == 0


def test_pop_totals_clears_full_table_when_most_time_has_overflowed():
    counters = TaskCounters()
    add_tasks(counters, [f"kernel{index}" for index in range(MAX_COUNTED_NAMES)])
    counters.pop_totals()
    add_tasks(counters, ["a"])
    assert pop_kernel_totals(counters) == []
    add_tasks(counters, ["a"])
    assert pop_kernel_totals(counters) == [(0xE40C292C, 1, 10)]
