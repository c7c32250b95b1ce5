"""Publishes a built-in observer's losses and failures to the whole run, at a limited rate."""

from collections.abc import Callable
from typing import Literal

import msgspec

from tasktap.schemas.events import Gap, ObserverFailed
from tasktap.schemas.wire import RUN_CHANNEL
from tasktap.util.gap_totals import GapTotals

REPORT_INTERVAL_SECONDS = 1.0


class LossReporter(msgspec.Struct):
    """Sums losses and failures between reports. It is a struct so that an observer can checkpoint it.

    The gaps have no channel and no device: other subscribers did receive the tasks, so their accounts of each
    channel must not change.
    """

    stage: Literal["recorder", "bridge"]
    gaps: list[Gap] = []  # One per reason and unit.
    failure: ObserverFailed | None = None
    next_report_seconds: float = 0  # On the monotonic clock.

    def add_gap(self, gap: Gap) -> None:
        gap = msgspec.structs.replace(gap, channel=RUN_CHANNEL, device=None, stage=self.stage)
        self.gaps = list(GapTotals([*self.gaps, gap]))

    def add_failure(self, error: str, time_ns: int) -> None:
        count = self.failure.count + 1 if self.failure else 1
        self.failure = ObserverFailed(observer=self.stage, error=error, count=count, time_ns=time_ns)

    def is_report_due(self, now: float) -> bool:
        return bool(self.gaps or self.failure) and now >= self.next_report_seconds

    def send_report(self, publish_event: Callable[[Gap | ObserverFailed], None], now: float) -> None:
        if self.failure:
            publish_event(self.failure)
        for gap in self.gaps:
            publish_event(gap)
        self.gaps = []
        self.failure = None
        self.next_report_seconds = now + REPORT_INTERVAL_SECONDS
