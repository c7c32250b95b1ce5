"""Busy time by kind."""

import numpy as np
import pytest

from tasktap.workers.stats.busy_time import BusyTimeTracker

from support.batches import EPOCH_NS, compute_busy_mask, make_rows


@pytest.mark.parametrize("disorder_ns", [0, 300, 10**7])
def test_busy_time_is_the_union_in_any_order(disorder_ns):
    rng = np.random.default_rng(disorder_ns)
    starts_ns = rng.integers(0, 300_000, 20_000)
    rows = make_rows(starts_ns, starts_ns + rng.geometric(0.05, 20_000) - 1, kind=rng.integers(0, 5, 20_000))
    rows = rows[np.argsort(rows["end_ns"] + rng.integers(0, disorder_ns + 1, 20_000))]
    tracker = BusyTimeTracker()
    for chunk in np.split(rows, [1, 2, 50, 700, 12_000]):
        tracker.add_rows(chunk)
    compute, communication, copy, other = (compute_busy_mask(rows, kind) for kind in (0, 1, 2, 4))
    work = compute | communication | copy | other
    expected_masks = work, compute, communication, compute & communication, copy, other
    assert tracker.get_breakdown() == (*(mask.sum() for mask in expected_masks), 0)
    times = np.arange(1, 300_000, 977)
    assert (
        tracker.busy_timeline.get_cumulative_busy_ns(EPOCH_NS + times).tolist()
        == work.cumsum()[times - 1].tolist()
    )
