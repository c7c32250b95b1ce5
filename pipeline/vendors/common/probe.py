"""The interface between a monitor and its probes. Any call into a probe may fail, hang or crash."""

import threading
from pathlib import Path

from tasktap.schemas.endpoints import MAX_PROBE_EVENTS_PER_POLL, EndpointReading, ProbeEvent
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import SEVERITIES

MAX_EVENTS_PER_POLL = 4096  # Further events stay in the library's queue until the next poll.


class EndpointUnsupportedError(TasktapError):
    """This host lacks the endpoint's hardware or software, or this user lacks permission."""


class LibraryMissingError(TasktapError):
    """An accelerator's library cannot be loaded, so its faults are not watched."""


class ProbeEventBuffer:
    """Counts the events since the last poll by kind and code. A library's thread may call `add_event`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._events_by_key: dict[tuple[str, str], ProbeEvent] = {}

    def add_event(self, event: ProbeEvent) -> None:
        with self._lock:
            is_full = len(self._events_by_key) >= MAX_PROBE_EVENTS_PER_POLL
            if is_full and (event.kind, event.code) not in self._events_by_key:
                event.code = "various"
            if earlier_event := self._events_by_key.pop((event.kind, event.code), None):
                event.count += earlier_event.count
                event.severity = max(event.severity, earlier_event.severity, key=SEVERITIES.index)
            self._events_by_key[event.kind, event.code] = event

    def pop_events(self) -> list[ProbeEvent]:
        with self._lock:
            events = list(self._events_by_key.values())
            self._events_by_key.clear()
        return events


class EndpointProbe:
    def __init__(self, address: str, sysfs: Path, event_buffer: ProbeEventBuffer) -> None:
        """`address` is the part of the endpoint's name after the colon."""

    def read(self, read_counters: bool) -> EndpointReading:
        """Counters are expensive, so refresh them only if `read_counters` is set or the state changed."""
        raise NotImplementedError

    def close(self) -> None:
        pass
