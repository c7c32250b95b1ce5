"""Breaks one device's busy time down by task kind."""

from typing import NamedTuple

from tasktap.jit.compiler import Array
from tasktap.schemas.wire import Kind
from tasktap.workers.stats.timeline import DEFAULT_EXACT_INTERVALS, BusyTimeline


class BusyTimeBreakdown(NamedTuple):
    busy_ns: int  # Time with any task other than a wait running.
    compute_ns: int
    communication_ns: int
    hidden_communication_ns: int  # The part of `communication_ns` that overlaps compute.
    copy_ns: int
    other_ns: int
    uncertain_ns: int  # The largest `BusyTimeline.uncertain_ns` of the timelines behind these values.


class BusyTimeTracker:
    """Takes the rows of all channels of a device. For `busy_ns` alone, use a `BusyTimeline`."""

    def __init__(self, exact_interval_count: int = DEFAULT_EXACT_INTERVALS) -> None:
        self.busy_timeline = BusyTimeline(exact_interval_count=exact_interval_count)
        kinds = Kind.COMPUTE, Kind.COMMUNICATION, Kind.COPY, Kind.OTHER
        self.timelines_by_kind = {kind: BusyTimeline([kind], exact_interval_count) for kind in kinds}
        self._compute_or_communication_timeline = BusyTimeline(
            [Kind.COMPUTE, Kind.COMMUNICATION], exact_interval_count
        )
        self._all_timelines = [
            self.busy_timeline,
            self._compute_or_communication_timeline,
            *self.timelines_by_kind.values(),
        ]

    def add_rows(self, rows: Array) -> None:
        for timeline in self._all_timelines:
            timeline.add_rows(rows)

    def get_breakdown(self) -> BusyTimeBreakdown:
        compute_ns = self.timelines_by_kind[Kind.COMPUTE].busy_ns
        communication_ns = self.timelines_by_kind[Kind.COMMUNICATION].busy_ns
        overlap_ns = compute_ns + communication_ns - self._compute_or_communication_timeline.busy_ns
        return BusyTimeBreakdown(
            busy_ns=self.busy_timeline.busy_ns,
            compute_ns=compute_ns,
            communication_ns=communication_ns,
            # It is clamped because the three timelines' estimates can be inconsistent.
            hidden_communication_ns=max(0, min(overlap_ns, compute_ns, communication_ns)),
            copy_ns=self.timelines_by_kind[Kind.COPY].busy_ns,
            other_ns=self.timelines_by_kind[Kind.OTHER].busy_ns,
            uncertain_ns=max(timeline.uncertain_ns for timeline in self._all_timelines),
        )
