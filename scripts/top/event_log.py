"""The event log and the loss counters, which the host and fleet models share."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from tasktap.schemas.events import ChannelClosed, ChannelRefused, EventMessage, Gap, NewRun

GAP_MERGE_WINDOW_ENTRIES = 16


class EventLogEntry(NamedTuple):
    unix_seconds: float | None  # None if the time is unknown.
    event: EventMessage


class EventLog:
    """The most recent events, oldest first. Repeated gaps are merged into one entry."""

    def __init__(self, max_entries: int) -> None:
        self._entries: deque[EventLogEntry] = deque(maxlen=max_entries)

    def add_event(self, event: EventMessage, time_ns: int | None) -> None:
        if isinstance(event, Gap):
            event = self._merge_recent_gap(event)
        self._entries.append(EventLogEntry(time_ns / 1e9 if time_ns else None, event))

    def __iter__(self) -> Iterator[EventLogEntry]:
        return iter(self._entries)

    def __getitem__(self, index: int) -> EventLogEntry:
        return self._entries[index]

    def _merge_recent_gap(self, gap: Gap) -> Gap:
        """Remove a recent entry with the same origin and reason as `gap`, and return the sum of both."""
        recent_entries = itertools.islice(reversed(self._entries), GAP_MERGE_WINDOW_ENTRIES)
        for distance, (_, event) in enumerate(recent_entries, 1):
            if isinstance(event, Gap) and _get_gap_key(event) == _get_gap_key(gap):
                del self._entries[-distance]
                return event.merge_with(gap)
        return gap


class LossCounters:
    """Totals of all data loss since `top` started."""

    def __init__(self) -> None:
        self.gap_count = 0
        self.lost_counts_by_unit: dict[str, int] = {}
        self.lower_bound_units: set[str] = set()  # Units of which more than the count may be lost.
        self.has_uncounted_loss = False  # A channel was refused or failed, or a run did not end cleanly.

    def add_event(self, event: EventMessage) -> None:
        match event:
            case Gap(unit=unit):
                self.gap_count += 1
                self.lost_counts_by_unit[unit] = self.lost_counts_by_unit.get(unit, 0) + event.count
                if event.lower_bound:
                    self.lower_bound_units.add(unit)
            case ChannelRefused() | ChannelClosed(error=str()) | NewRun(previous_ended=False):
                self.has_uncounted_loss = True


def _get_gap_key(gap: Gap) -> tuple[object, ...]:
    return gap.host, gap.run, gap.channel, gap.device, gap.stage, gap.reason, gap.unit
