"""`--from` and `--to`."""

import pytest

import tasktap
from tasktap.scripts.task_selection import parse_selection

from support.rows import NOW_NS, make_batch_from_rows, make_row


def test_filter_batch_with_one_missing_time_uses_the_other():
    rows = [
        make_row(None, 5, task=1),
        make_row(None, 15, task=2),
        make_row(15, None, task=3),
        make_row(25, None, task=4),
    ]
    selection = parse_selection(None, "1800000000.00000001", str(NOW_NS + 20))
    assert [task.task for task in selection.filter_batch(make_batch_from_rows(rows))] == [2, 3]


@pytest.mark.parametrize(
    "times", [("5", None), (None, "1800000000000"), ("noon", None), ("2027-02-01", "2027-01-01")]
)
def test_parse_selection_with_ambiguous_or_reversed_times_raises(times):
    with pytest.raises(tasktap.TasktapError, match=r"is not a time|is after"):
        parse_selection(None, *times)
