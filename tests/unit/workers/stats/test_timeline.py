"""The union of task intervals."""

import numpy as np
import pytest

from tasktap.workers.stats.timeline import BusyTimeline

from support.batches import EPOCH_NS, compute_busy_mask, make_rows


def test_restored_timeline_keeps_total_and_counts_overlap_once():
    starts_ns = np.arange(100_000) * 10
    original = BusyTimeline()
    restored = BusyTimeline()
    original.add_rows(make_rows(starts_ns, starts_ns + 4))
    restored.restore_intervals(original.serialize_intervals())
    assert restored.busy_ns == 400_000
    restored.add_rows(make_rows([999_952], [1_000_000]))
    assert restored.busy_ns == 400_000 + 30
    restored.add_rows(make_rows([0], [1_000_000]))
    assert restored.busy_ns == 1_000_000


def test_coarsened_timeline_keeps_total_and_longest_gaps():
    periods_ns = np.full(2_000_000, 10)
    periods_ns[[1_000, 900_000]] = 507, 907
    starts_ns = periods_ns.cumsum()
    timeline = BusyTimeline()
    timeline.add_rows(make_rows(starts_ns, starts_ns + 7))
    assert timeline.busy_ns == 14_000_000
    assert timeline.uncertain_ns == 0
    span = EPOCH_NS + 10, EPOCH_NS + starts_ns[-1] + 7
    early = (EPOCH_NS + starts_ns[999] + 7, 500)
    late = (EPOCH_NS + starts_ns[899_999] + 7, 900)
    assert timeline.find_longest_gaps(2, *span) == [late, early]

    # This task overlaps 1.5 million others.
    timeline.add_rows(make_rows([starts_ns[500_000]], [starts_ns[-1] + 7]))
    assert abs(timeline.busy_ns - (3_500_000 + starts_ns[-1] + 7 - starts_ns[500_000])) <= 7
    assert 0 < timeline.uncertain_ns < timeline.busy_ns / 1000
    assert [length for _, length in timeline.find_longest_gaps(2, *span)] == [500, 3]


@pytest.mark.parametrize("seed", range(4))
def test_uncertain_ns_bounds_error_of_late_tasks(seed):
    rng = np.random.default_rng(seed)
    starts_ns = rng.geometric(0.05, 60_000).cumsum()
    late = rng.integers(0, starts_ns[-1], 10**seed)
    on_time = make_rows(starts_ns, starts_ns + rng.integers(1, 20, len(starts_ns)))
    delayed = make_rows(late, late + rng.integers(1, 100_000 // 10**seed, len(late)))
    timeline = BusyTimeline(exact_interval_count=1024)
    timeline.add_rows(on_time)
    assert timeline.busy_ns == compute_busy_mask(on_time, 0).sum()
    timeline.add_rows(delayed)
    error_ns = abs(timeline.busy_ns - compute_busy_mask(np.concatenate([on_time, delayed]), 0).sum())
    assert error_ns <= timeline.uncertain_ns < starts_ns[-1] / 10
