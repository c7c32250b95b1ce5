"""Derives the state and the events of one endpoint from its readings.

This runs in the supervisor, so that a restart of the monitor loses no counter baseline or link history.
`now` is in seconds on the monotonic clock, and `time_ns` is Unix time.
"""

import math
from collections import deque
from collections.abc import Callable

from tasktap.schemas.endpoints import (
    CounterReading,
    EndpointPolled,
    EndpointReading,
    EndpointState,
    EndpointStatus,
    ProbeEvent,
    QueryError,
)
from tasktap.schemas.events import EndpointContext, EndpointEvent, EndpointEventKind, Severity
from tasktap.util.rate_limit import EventRateLimiter

LINK_LOST_TIMEOUT_SECONDS = 4 * 60
# A link is flapping if it recovers this many times within the short window, or within the long window if
# each outage lasted at least `LONG_OUTAGE_SECONDS`.
FLAPPING_RECOVERY_COUNT = 3
SHORT_WINDOW_SECONDS = 10 * 60
LONG_WINDOW_SECONDS = 12 * 3600
LONG_OUTAGE_SECONDS = 25
_LINK_DOWN_COUNTER_NAME = "link downs"


class EndpointHealthTracker:
    def __init__(
        self,
        *,
        name: str,
        device: int,
        is_discovered: bool,
        publish_event: Callable[[EndpointEvent], None],
        time_ns: int,
    ) -> None:
        self.name = name
        self.device = device
        self._is_discovered = is_discovered
        self._publish_event = publish_event
        self._rate_limiter = EventRateLimiter()
        # The time of the current call.
        self._now = 0.0
        self._time_ns = time_ns

        self._state: EndpointState = "starting"
        self._state_detail = ""
        self._state_since_ns = time_ns
        self._last_reading = EndpointReading()
        self._query_error: QueryError | None = None
        self._is_in_use = not is_discovered  # A discovered port that has never been up may have no cable.
        self._last_counter_readings: dict[str, CounterReading] = {}
        self._error_count = 0

        self._is_up: bool | None = None
        self._known_links: set[int] = set()  # The links of a bundle that have ever been active.
        self._speed_mbit = 0
        self._max_speed_mbit = 0
        self._flap_count = 0
        self._uncounted_down_count = 0  # Seen in the link state, but not yet in the driver's counter.
        self._link_down_time = 0.0
        self._link_lost_deadline = math.inf
        self._link_stable_deadline = math.inf  # Finite while the link is flapping.
        self._recovery_times: deque[float] = deque(maxlen=FLAPPING_RECOVERY_COUNT)
        self._long_outage_recovery_times: deque[float] = deque(maxlen=FLAPPING_RECOVERY_COUNT)

    @property
    def next_deadline(self) -> float:
        return min(self._rate_limiter.summary_deadline, self._link_lost_deadline, self._link_stable_deadline)

    @property
    def _is_flapping(self) -> bool:
        return self._link_stable_deadline < math.inf

    def get_status(self) -> EndpointStatus:
        return EndpointStatus(
            name=self.name,
            device=self.device,
            origin="discovered" if self._is_discovered else "user",
            state=self._state,
            detail=self._state_detail,
            since_ns=self._state_since_ns,
            flaps=self._flap_count,
            is_flapping=self._is_flapping,
            errors=self._error_count,
        )

    def handle_poll_result(self, poll_result: EndpointPolled, now: float) -> None:
        self.process_deadlines(now, poll_result.time_ns)
        for probe_event in poll_result.probe_events:
            if probe_event.kind == "fault":
                self._error_count += probe_event.count
            self._publish_probe_event(probe_event)
        if isinstance(poll_result.outcome, QueryError):
            self._handle_query_error(poll_result.outcome)
        else:
            self._handle_reading(poll_result.outcome)

    def process_deadlines(self, now: float, time_ns: int) -> None:
        self._now = now
        self._time_ns = time_ns
        for summary in self._rate_limiter.pop_due_summaries(now):
            self._publish_event(summary)
        if now >= self._link_lost_deadline:
            self._link_lost_deadline = math.inf
            self._report_change(
                "link_lost", "critical", f"down for {LINK_LOST_TIMEOUT_SECONDS // 60} minutes"
            )
        if now >= self._link_stable_deadline:
            self._link_stable_deadline = math.inf
            self._report_change("link_stable", "info", "the link has stopped flapping")

    def mark_in_use(self) -> None:
        """Record that a user has named this endpoint, so that a link that is down is now reported."""
        if self._is_in_use:
            return
        self._begin_use()
        if self._last_reading.is_up is False:
            self._update_link_state(self._last_reading)

    def close(self) -> None:
        for summary in self._rate_limiter.pop_due_summaries(math.inf):
            self._publish_event(summary)

    def _begin_use(self) -> None:
        """Discard the link history from the time when the endpoint was unused."""
        self._is_in_use = True
        self._is_up = None
        self._last_counter_readings.pop(_LINK_DOWN_COUNTER_NAME, None)

    def _handle_query_error(self, error: QueryError) -> None:
        if error.is_unsupported and not self._is_in_use:
            self._set_state("unused", error.detail)
            return
        if self._query_error is None or self._query_error.kind != error.kind:
            severity: Severity = "warning" if error.kind == "query_failed" else "error"
            self._publish_probe_event(
                ProbeEvent(kind=error.kind, severity=severity, code="", detail=error.detail)
            )
        self._query_error = error
        self._link_lost_deadline = math.inf
        self._set_state("unknown", error.detail)

    def _handle_reading(self, reading: EndpointReading) -> None:
        previous_reading = self._last_reading
        self._last_reading = reading
        if self._query_error:
            self._query_error = None
            self._report_change("query_recovered", "info", "queries succeed again")
            if self._is_up is False and self._is_in_use:
                self._link_lost_deadline = self._now + LINK_LOST_TIMEOUT_SECONDS
        if reading.is_up is not False and not self._is_in_use:
            self._begin_use()
        if reading.is_up is None:
            self._update_fault_state(reading, previous_reading)
        else:
            self._update_link_state(reading)
        for counter_name, counter in reading.counters.items():
            self._update_error_counter(counter_name, counter)

    def _update_fault_state(self, reading: EndpointReading, previous_reading: EndpointReading) -> None:
        """Update the state of an endpoint that is not a link."""
        self._set_state("faulty" if reading.fault else "ok", reading.detail)
        has_changed = reading.fault != previous_reading.fault or reading.detail != previous_reading.detail
        if reading.fault and has_changed:
            self._report_change("unhealthy", reading.fault, reading.detail)
        elif previous_reading.fault and not reading.fault:
            self._report_change("healthy", "info", reading.detail)

    def _update_link_state(self, reading: EndpointReading) -> None:
        self._known_links.update(reading.active_links)
        inactive_links = sorted(self._known_links.difference(reading.active_links))
        detail = f"links down: {', '.join(map(str, inactive_links))}" if inactive_links else reading.detail
        was_up = self._is_up  # None at the first reading.
        is_up = bool(reading.is_up) and not inactive_links
        self._is_up = is_up
        counted_down_count = 0
        if reading.link_down_counter:
            counted_down_count = self._update_counter(_LINK_DOWN_COUNTER_NAME, reading.link_down_counter)
        if not self._is_in_use:
            self._set_state("unused", detail)
            return
        self._set_state("up" if is_up else "down", detail)

        if is_up and was_up is False:
            self._handle_link_recovery(detail)
        if was_up and not is_up:
            self._uncounted_down_count += 1
        unobserved_down_count = max(counted_down_count - self._uncounted_down_count, 0)
        self._uncounted_down_count = 0 if is_up else max(self._uncounted_down_count - counted_down_count, 0)
        if unobserved_down_count:
            self._report_unobserved_flaps(unobserved_down_count, is_still_down=was_up is False and not is_up)
        if not is_up and was_up is not False:
            if was_up:
                self._flap_count += 1
            self._link_down_time = self._now
            self._link_lost_deadline = self._now + LINK_LOST_TIMEOUT_SECONDS
            self._report_change("link_down", "error", detail)
        if is_up and reading.speed_mbit:
            self._update_speed(reading.speed_mbit)

    def _handle_link_recovery(self, link_detail: str) -> None:
        outage_seconds = self._now - self._link_down_time
        detail = f"after {outage_seconds:.0f} s"
        if link_detail:
            detail = f"{link_detail}, {detail}"
        self._report_change("link_up", "info", detail)
        self._link_lost_deadline = math.inf
        self._record_recoveries(1, outage_seconds)

    def _report_unobserved_flaps(self, flap_count: int, *, is_still_down: bool) -> None:
        """Report flaps that only the driver's counter shows, ordered to end in the last known state."""
        self._flap_count += flap_count
        transitions: list[tuple[EndpointEventKind, Severity]] = [("link_down", "error"), ("link_up", "info")]
        if is_still_down:
            transitions.reverse()
        for kind, severity in transitions:
            self._report_change(kind, severity, "between two polls", flap_count)
        self._record_recoveries(flap_count, outage_seconds=0)

    def _update_speed(self, speed_mbit: int) -> None:
        if self._speed_mbit not in (0, speed_mbit):
            severity: Severity = "warning" if speed_mbit < self._max_speed_mbit else "info"
            detail = f"from {self._speed_mbit / 1000:g} to {speed_mbit / 1000:g} Gb/s"
            self._report_change("speed_changed", severity, detail)
        self._speed_mbit = speed_mbit
        self._max_speed_mbit = max(speed_mbit, self._max_speed_mbit)

    def _record_recoveries(self, recovery_count: int, outage_seconds: float) -> None:
        """Record that the link has come up `recovery_count` times, and detect flapping."""
        self._recovery_times.extend([self._now] * min(recovery_count, FLAPPING_RECOVERY_COUNT))
        if outage_seconds >= LONG_OUTAGE_SECONDS:
            self._long_outage_recovery_times.append(self._now)
        stable_deadline = max(
            _get_flapping_end(self._recovery_times, SHORT_WINDOW_SECONDS),
            _get_flapping_end(self._long_outage_recovery_times, LONG_WINDOW_SECONDS),
        )
        if stable_deadline > self._now:
            if not self._is_flapping:
                detail = f"the link has gone down {self._flap_count} times so far"
                self._report_change("link_flapping", "error", detail)
            self._link_stable_deadline = stable_deadline

    def _update_error_counter(self, counter_name: str, counter: CounterReading) -> None:
        increase = self._update_counter(counter_name, counter)
        if increase and self._is_in_use:
            self._error_count += increase
            probe_event = ProbeEvent(
                kind="errors",
                severity=counter.severity,
                code=counter_name,
                detail=f"{counter_name} rose",
                context={counter_name: counter.value},
                count=increase,
            )
            self._publish_probe_event(probe_event)

    def _update_counter(self, counter_name: str, counter: CounterReading) -> int:
        """Store `counter`, and return its increase. A first or decreased value is only a new baseline."""
        previous_counter = self._last_counter_readings.get(counter_name)
        self._last_counter_readings[counter_name] = counter
        was_saturated = previous_counter is not None and previous_counter.is_saturated
        if counter.is_saturated and not was_saturated and self._is_in_use:
            probe_event = ProbeEvent(
                kind="counter_saturated",
                severity="warning",
                code=counter_name,
                detail=f"{counter_name} is at its maximum, and counts nothing until it is reset",
                context={counter_name: counter.value},
            )
            self._publish_probe_event(probe_event)
        if previous_counter is None:
            return 0
        if counter.value < previous_counter.value:
            context: EndpointContext = {"before": previous_counter.value, counter_name: counter.value}
            probe_event = ProbeEvent(
                kind="counter_reset",
                severity="info",
                code=counter_name,
                detail=f"{counter_name} was reset or has wrapped",
                context=context,
            )
            self._publish_probe_event(probe_event)
            return 0
        return counter.value - previous_counter.value

    def _set_state(self, state: EndpointState, detail: str) -> None:
        if state != self._state:
            self._state_since_ns = self._time_ns
        self._state = state
        self._state_detail = detail

    def _report_change(
        self, kind: EndpointEventKind, severity: Severity, detail: str, count: int = 1
    ) -> None:
        """Publish an event that has the context of the last reading."""
        context = self._last_reading.context
        self._publish_probe_event(
            ProbeEvent(kind=kind, severity=severity, code="", detail=detail, context=context, count=count)
        )

    def _publish_probe_event(self, probe_event: ProbeEvent) -> None:
        event = EndpointEvent(
            device=self.device,
            endpoint=self.name,
            kind=probe_event.kind,
            severity=probe_event.severity,
            code=probe_event.code,
            detail=probe_event.detail,
            context=probe_event.context,
            count=probe_event.count,
            first_ns=self._time_ns,
            time_ns=self._time_ns,
        )
        if self._rate_limiter.admit_event(event, self._now):
            self._publish_event(event)


def _get_flapping_end(recovery_times: deque[float], window_seconds: float) -> float:
    """Return when the oldest of `recovery_times` leaves the window, or -inf if there are too few."""
    if len(recovery_times) < FLAPPING_RECOVERY_COUNT:
        return -math.inf
    return recovery_times[0] + window_seconds
