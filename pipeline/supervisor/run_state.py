"""The state of a run, and the timeouts that bound its shutdown."""

import math
from typing import Literal

from tasktap.supervisor.clock import Clock

LINGER_SECONDS = 5.0  # After the end, subscribers have this long to fetch missing messages.
# These three timeouts start at the stop request.
STOP_SUBSCRIBER_TIMEOUT_SECONDS = 2.0  # Subscribers no longer apply backpressure.
STOP_DRAIN_TIMEOUT_SECONDS = 3.0  # Channels that are still open are aborted.
STOP_TIMEOUT_SECONDS = 4.0  # The event loop exits, even if subscribers are connected.

type RunState = Literal["waiting", "running", "stopping", "ended"]


class RunStateMachine:
    """Moves from "waiting" to "running" to "ended". A stop request inserts "stopping" before "ended"."""

    def __init__(self, clock: Clock) -> None:
        self.state: RunState = "waiting"
        self._clock = clock
        self._stop_request_time = math.inf
        self._end_time = math.inf

    @property
    def has_subscriber_timeout_expired(self) -> bool:
        return self._get_seconds_since_stop_request() > STOP_SUBSCRIBER_TIMEOUT_SECONDS

    @property
    def has_drain_timeout_expired(self) -> bool:
        return self._get_seconds_since_stop_request() > STOP_DRAIN_TIMEOUT_SECONDS

    def mark_running(self) -> None:
        self.state = "running"

    def request_stop(self) -> bool:
        """Start the stop timeouts at the first call. Return whether this call entered "stopping"."""
        self._stop_request_time = min(self._stop_request_time, self._clock.monotonic())
        if self.state not in ("waiting", "running"):
            return False
        self.state = "stopping"
        return True

    def mark_ended(self) -> None:
        self.state = "ended"
        self._end_time = self._clock.monotonic()

    def should_exit(self, *, has_subscribers: bool, must_wait_for_subscriber: bool) -> bool:
        """Return whether the event loop can exit.

        `must_wait_for_subscriber` extends the linger period without limit, unless a stop is requested.
        """
        if self.state != "ended":
            return False
        if not has_subscribers or self._get_seconds_since_stop_request() > STOP_TIMEOUT_SECONDS:
            return True
        return not must_wait_for_subscriber and self._clock.monotonic() - self._end_time > LINGER_SECONDS

    def _get_seconds_since_stop_request(self) -> float:
        """Return negative infinity if no stop has been requested."""
        return self._clock.monotonic() - self._stop_request_time
