"""Suspends a device whose driver calls repeatedly hang or crash, so that the other devices can be read."""

import time

from tasktap.util.backoff import Backoff

_QUARANTINE_BACKOFF_SECONDS = Backoff(initial_delay=10, max_delay=600, multiplier=4)
_MIN_FAILURES_FOR_QUARANTINE = 2

# Indexes of the int64 words at the start of the channel's reader state region.
_IS_IN_CALL_INDEX = 0
_FAILURE_COUNT_INDEX = 1
_DEADLINE_NS_INDEX = 2
_STATE_BYTES = 3 * 8


class DeviceQuarantine:
    """Counts the producers that died inside a driver call for one device.

    The state is in `state_region`, which is shared memory that outlives a producer.
    """

    def __init__(self, state_region: memoryview) -> None:
        self._words = state_region[:_STATE_BYTES].cast("q")

    @property
    def is_active(self) -> bool:
        return time.monotonic_ns() < self._words[_DEADLINE_NS_INDEX]

    def check_previous_producer(self) -> None:
        """Count a failure if the previous producer died in a driver call, and quarantine after repeats."""
        if not self._words[_IS_IN_CALL_INDEX]:
            return
        self._words[_IS_IN_CALL_INDEX] = 0
        self._words[_FAILURE_COUNT_INDEX] += 1
        retry_index = self._words[_FAILURE_COUNT_INDEX] - _MIN_FAILURES_FOR_QUARANTINE
        if retry_index >= 0:
            duration_ns = int(_QUARANTINE_BACKOFF_SECONDS.get_delay(retry_index) * 10**9)
            self._words[_DEADLINE_NS_INDEX] = time.monotonic_ns() + duration_ns

    def mark_call_started(self) -> None:
        self._words[_IS_IN_CALL_INDEX] = 1

    def mark_call_finished(self) -> None:
        self._words[_IS_IN_CALL_INDEX] = 0

    def reset_failure_count(self) -> None:
        self._words[_FAILURE_COUNT_INDEX] = 0
