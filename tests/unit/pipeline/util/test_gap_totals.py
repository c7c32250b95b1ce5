"""Merging of gaps into totals."""

import pytest

from tasktap.schemas.events import Gap
from tasktap.util.gap_totals import GapTotals


def make_gap(**fields):
    defaults = {
        "channel": 1,
        "device": 0,
        "stage": "ring",
        "reason": "ring full",
        "count": 1,
        "unit": "records",
    }
    return Gap(**defaults | fields)


def test_gap_totals_sum_counts_and_keep_lower_bound():
    totals = GapTotals([make_gap(count=2), make_gap(count=3, lower_bound=True), make_gap(count=4)])
    assert list(totals) == [make_gap(count=9, lower_bound=True)]


@pytest.mark.parametrize(
    "fields",
    [
        {"channel": 2},
        {"device": None},
        {"stage": "source"},
        {"reason": "other"},
        {"unit": "tasks"},
        {"host": "node-a"},
        {"run": "other"},
    ],
)
def test_gap_totals_separate_different_gaps_in_arrival_order(fields):
    totals = GapTotals([make_gap(), make_gap(**fields), make_gap()])
    assert len(totals) == 2
    assert list(totals) == [make_gap(count=2), make_gap(**fields)]


def test_pop_totals_resets_totals():
    totals = GapTotals([make_gap(count=2)])
    assert totals.pop_totals() == [make_gap(count=2)]
    assert not totals
    totals.add_gap(make_gap(count=3))
    assert totals.pop_totals() == [make_gap(count=3)]
