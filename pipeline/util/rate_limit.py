"""Rate limiting of endpoint events: the first few of each key pass, and the rest are summarized."""

import math
from collections import Counter
from typing import NamedTuple

import msgspec

from tasktap.schemas.events import SEVERITIES, EndpointEvent

RATE_LIMIT_WINDOW_SECONDS = 30.0
MAX_BURST_EVENTS = 6
MAX_EVENT_KEYS = 32  # Per window. Events with further keys are summarized by kind alone.
# Kinds that reverse each other share one quota, so that the last event published is the last that occurred.
_QUOTA_KIND_BY_EVENT_KIND = {
    "link_up": "link_down",
    "fault_cleared": "fault",
    "healthy": "unhealthy",
    "query_hung": "query_failed",
    "query_crashed": "query_failed",
    "query_recovered": "query_failed",
}


class _EventKey(NamedTuple):
    kind: str
    endpoint: str = ""  # This and `code` are empty for events beyond MAX_EVENT_KEYS.
    code: str = ""


class EventRateLimiter:
    """Admits a burst of events per key and window, and merges the others into one summary per key."""

    def __init__(self) -> None:
        self.summary_deadline = math.inf
        self._admitted_counts: Counter[_EventKey] = Counter()
        self._summaries: dict[_EventKey, EndpointEvent] = {}  # Ordered by latest occurrence.

    def admit_event(self, event: EndpointEvent, now: float, *, has_capacity: bool = True) -> bool:
        """Return True if the caller should publish `event` now, or add it to a summary and return False."""
        self.summary_deadline = min(self.summary_deadline, now + RATE_LIMIT_WINDOW_SECONDS)
        quota_key = _get_quota_key(event)
        if quota_key not in self._admitted_counts and len(self._admitted_counts) >= MAX_EVENT_KEYS:
            self._add_to_overflow_summary(event)
            return False
        quota = 1 if event.kind == "errors" else MAX_BURST_EVENTS
        if has_capacity and self._admitted_counts[quota_key] < quota:
            self._admitted_counts[quota_key] += 1
            return True
        # Exhaust the quota, so that no later event is published before this one's summary.
        self._admitted_counts[quota_key] = MAX_BURST_EVENTS
        self._add_to_summary(_EventKey(kind=event.kind, endpoint=event.endpoint, code=event.code), event)
        return False

    def pop_due_summaries(self, now: float) -> list[EndpointEvent]:
        """Return the summaries and start a new window, if `now` has reached `summary_deadline`.

        Pass `math.inf` to flush. A key that has a summary starts the new window with its quota exhausted.
        """
        if now < self.summary_deadline:
            return []
        summaries = self._summaries
        self._summaries = {}
        self._admitted_counts = Counter(
            {_get_quota_key(event): MAX_BURST_EVENTS for key, event in summaries.items() if key.endpoint}
        )
        self.summary_deadline = now + RATE_LIMIT_WINDOW_SECONDS if summaries else math.inf
        return list(summaries.values())

    def _add_to_overflow_summary(self, event: EndpointEvent) -> None:
        key = _EventKey(kind=event.kind)
        event = msgspec.structs.replace(event, code="various")
        previous_summary = self._summaries.get(key)
        if previous_summary and previous_summary.endpoint != event.endpoint:
            event = msgspec.structs.replace(event, endpoint="various")
        self._add_to_summary(key, event)

    def _add_to_summary(self, key: _EventKey, event: EndpointEvent) -> None:
        if previous_summary := self._summaries.pop(key, None):
            event = msgspec.structs.replace(
                event,
                count=previous_summary.count + event.count,
                first_ns=previous_summary.first_ns,
                severity=max(previous_summary.severity, event.severity, key=SEVERITIES.index),
            )
        self._summaries[key] = event


def _get_quota_key(event: EndpointEvent) -> _EventKey:
    quota_kind = _QUOTA_KIND_BY_EVENT_KIND.get(event.kind, event.kind)
    return _EventKey(kind=quota_kind, endpoint=event.endpoint, code=event.code)
