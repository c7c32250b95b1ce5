"""Counters by kernel name."""

from tasktap.workers.observers.metrics.kernel_counters import (
    KERNEL_IDLE_TIMEOUT_SECONDS,
    MAX_CANDIDATE_KERNELS,
    KernelCounters,
)

from support.metrics_inputs import make_one_task_per_name


def test_kernel_series_go_to_longest_names_and_are_evicted_only_when_idle():
    kernels = KernelCounters(2)

    def add_and_get_counts(now, *batches):
        for batch in batches:
            kernels.add_batch(batch)
        return {kernel.label: kernel.task_count for kernel in kernels.get_totals(now) if kernel.task_count}

    first_counts = add_and_get_counts(
        1, make_one_task_per_name(["brief"], 1), make_one_task_per_name(["old", "steady"], 50)
    )
    assert first_counts == {"old": 1, "steady": 1, "(other)": 1}
    many_names = make_one_task_per_name([f"n{index}" for index in range(2 * MAX_CANDIDATE_KERNELS)], 1)
    add_and_get_counts(20, many_names)
    overflow_count = 2 + 4 * MAX_CANDIDATE_KERNELS
    assert add_and_get_counts(40, many_names, make_one_task_per_name(["steady", "new"])) == {
        "old": 1,
        "steady": 2,
        "(other)": overflow_count,
    }
    later_counts = add_and_get_counts(
        KERNEL_IDLE_TIMEOUT_SECONDS + 1, make_one_task_per_name(["steady", "new"])
    )
    assert later_counts == {"steady": 3, "new": 1, "(other)": overflow_count}


def test_kernel_labels_of_long_names_are_truncated_and_distinct():
    kernels = KernelCounters(5)
    kernels.add_batch(make_one_task_per_name(["x" * 30_000 + "a", "x" * 30_000 + "b", "\x1b" * 150]))
    labels = [kernel.label for kernel in kernels.get_totals(0) if kernel.task_count == 1]
    assert [len(label) for label in set(labels) if label.isprintable()] == [200] * 3
