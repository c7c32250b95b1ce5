"""One-shot timers for the non-blocking sessions, which report how long their caller may sleep."""

import math
import time
from collections.abc import Iterable

MAX_POLL_TIMEOUT_SECONDS = 60.0


class Timer:
    """A deadline on the monotonic clock. It stays active after it expires, until it is cancelled."""

    def __init__(self, delay_seconds: float | None = None) -> None:
        self.deadline: float | None = None
        self.start(delay_seconds)

    @property
    def is_active(self) -> bool:
        return self.deadline is not None

    @property
    def is_expired(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def start(self, delay_seconds: float | None) -> None:
        """Expire after `delay_seconds`. None cancels the timer."""
        self.deadline = None if delay_seconds is None else time.monotonic() + delay_seconds

    def start_if_inactive(self, delay_seconds: float) -> None:
        if self.deadline is None:
            self.start(delay_seconds)

    def postpone(self, min_delay_seconds: float) -> None:
        """If the timer is active, make it expire no sooner than `min_delay_seconds` from now."""
        if self.deadline is not None:
            self.deadline = max(self.deadline, time.monotonic() + min_delay_seconds)

    def cancel(self) -> None:
        self.deadline = None


def get_timeout_ms(deadlines: Iterable[float | None]) -> int:
    """Return the time to the earliest of `deadlines`, rounded up, and at most `MAX_POLL_TIMEOUT_SECONDS`."""
    now = time.monotonic()
    timeout_seconds = MAX_POLL_TIMEOUT_SECONDS
    for deadline in deadlines:
        if deadline is not None:
            timeout_seconds = min(timeout_seconds, deadline - now)
    return math.ceil(max(timeout_seconds, 0) * 1000)
