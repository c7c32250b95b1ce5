"""Suspends the polling of an endpoint whose query has crashed its monitor process."""

import math

from tasktap.util.backoff import Backoff

QUARANTINE_BACKOFF_SECONDS = Backoff(initial_delay=1.0, max_delay=300.0)
CRASH_COUNT_RESET_SECONDS = 2 * QUARANTINE_BACKOFF_SECONDS.max_delay


class Quarantine:
    """Each crash within `CRASH_COUNT_RESET_SECONDS` of the previous one doubles the duration."""

    def __init__(self) -> None:
        self.release_deadline = math.inf  # Infinite unless the quarantine is active.
        self._crash_count = 0
        self._last_crash_time = -math.inf

    @property
    def is_active(self) -> bool:
        return self.release_deadline < math.inf

    def record_crash(self, now: float) -> None:
        if now - self._last_crash_time >= CRASH_COUNT_RESET_SECONDS:
            self._crash_count = 0
        self.release_deadline = now + QUARANTINE_BACKOFF_SECONDS.get_delay(self._crash_count)
        self._crash_count += 1
        self._last_crash_time = now

    def expire_quarantine(self, now: float) -> bool:
        """End the quarantine if its deadline has passed, and return whether this call ended it."""
        if now < self.release_deadline:
            return False
        self.release_deadline = math.inf
        return True
