"""Sums of gaps, for summaries and rate-limited reports."""

from collections.abc import Iterable, Iterator

import msgspec

from tasktap.schemas.events import Gap


class GapTotals:
    """Merges gaps that differ only in `count` and `lower_bound`. Iterates in order of first arrival."""

    def __init__(self, gaps: Iterable[Gap] = ()) -> None:
        self._totals: dict[Gap, Gap] = {}
        for gap in gaps:
            self.add_gap(gap)

    def add_gap(self, gap: Gap) -> None:
        key = msgspec.structs.replace(gap, count=0, lower_bound=False)
        previous_total = self._totals.get(key)
        self._totals[key] = gap if previous_total is None else previous_total.merge_with(gap)

    def pop_totals(self) -> list[Gap]:
        """Return the totals, and reset them."""
        totals = list(self)
        self._totals.clear()
        return totals

    def __iter__(self) -> Iterator[Gap]:
        return iter(self._totals.values())

    def __len__(self) -> int:
        return len(self._totals)
