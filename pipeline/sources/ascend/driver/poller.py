"""Wakes a device's reader thread when it has records. The driver has one poll call for all devices."""

import functools
import threading
import time
from typing import NamedTuple

from tasktap.vendors.ascend import hal

TICK_NS = 100_000_000


class _TimerTick(NamedTuple):
    """A wakeup of the timer thread. It is replaced as a whole, so that readers need no lock."""

    time_ns: int
    total_delay_ns: int  # The total time so far in which the process was stopped or starved of CPU.


class DriverPoller:
    def __init__(self) -> None:
        self.wakeup_events: dict[int, threading.Event] = {}  # The key is the device.
        # The sleep between polls makes their CPU cost depend on time and not on arrivals.
        self.poll_interval_seconds = 0.01
        self._last_tick = _TimerTick(time_ns=time.monotonic_ns(), total_delay_ns=0)
        for target in (self._run_poll_loop, self._run_timer_loop):
            threading.Thread(target=target, name="tasktap-poller", daemon=True).start()

    def wait_for_records(self, device: int, timeout_seconds: float) -> int:
        """Wait for a wakeup, and return the nanoseconds in which a record would have caused one.

        That excludes any time in which the process was stopped or starved of CPU.
        """
        start_ns = self._get_responsive_time_ns()
        self.wakeup_events[device].wait(timeout_seconds)
        return self._get_responsive_time_ns() - start_ns

    def _get_responsive_time_ns(self) -> int:
        """Read a clock that advances only while the timer thread runs on schedule."""
        tick = self._last_tick
        return min(time.monotonic_ns(), tick.time_ns + TICK_NS) - tick.total_delay_ns

    def _run_timer_loop(self) -> None:
        while True:
            time.sleep(TICK_NS / 1e9)
            now_ns = time.monotonic_ns()
            delay_ns = max(now_ns - self._last_tick.time_ns - TICK_NS, 0)
            self._last_tick = _TimerTick(
                time_ns=now_ns, total_delay_ns=self._last_tick.total_delay_ns + delay_ns
            )

    def _run_poll_loop(self) -> None:
        while True:
            ready_devices = hal.load_hal().poll_devices()
            sleep_seconds = self.poll_interval_seconds
            if ready_devices is None:  # The poll failed, so every device is read periodically instead.
                ready_devices = list(self.wakeup_events)
                sleep_seconds = TICK_NS / 1e9
            for device in ready_devices:
                if wakeup_event := self.wakeup_events.get(device):
                    wakeup_event.set()
            time.sleep(sleep_seconds)


@functools.cache
def get_poller() -> DriverPoller:
    return DriverPoller()
