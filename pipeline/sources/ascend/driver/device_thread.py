"""The thread that makes all driver calls for one device, so that a slow call delays no other device.

It starts the task log whenever the device is available, and drains the driver's small buffer. It queues the
records for the producer's main thread, in order with clock mappings and loss reports.
"""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import DeviceCondition
from tasktap.schemas.limits import MIB
from tasktap.schemas.process_messages import DeviceConditionUpdate
from tasktap.schemas.shared_memory import RELEASE_REQUEST_CONDITIONS, RELEASE_REQUEST_CURSOR
from tasktap.shm.channel import ChannelMemory, signal_eventfd
from tasktap.shm.memory import allocate_private_bytes
from tasktap.sources.ascend.driver import clock
from tasktap.sources.ascend.driver.overrun_detector import OverrunDetector
from tasktap.sources.ascend.driver.poller import get_poller
from tasktap.sources.ascend.driver.quarantine import DeviceQuarantine
from tasktap.sources.ascend.formats import WIDE_ID_CHIPS, get_device_record_bytes
from tasktap.sources.base import SourceLoss
from tasktap.util.backoff import Backoff
from tasktap.vendors.ascend import hal
from tasktap.vendors.ascend.chips import (
    PARTIAL_LOG_CHIPS,
    PARTIAL_LOG_DETAIL,
    check_chip_support,
)

MAX_QUEUE_BYTES = 16 * MIB
MAX_QUEUE_ITEMS = 4096
# The thread sleeps for up to this long after a read, so that CPU cost depends on time and not on arrivals.
MAX_READ_INTERVAL_SECONDS = 0.02
READ_LEAD_FRACTION = 0.2  # A read precedes the end of a batch period by this fraction of the read interval.
RETRY_BACKOFF_SECONDS = Backoff(initial_delay=0.5, max_delay=8)
# The tap of a job that is already running reconnects every 0.25 s, and must get its device first.
FIRST_START_DELAY_SECONDS = 0.45
FAILURE_RESET_INTERVAL_NS = 60 * 10**9
_STOPPED_POLL_INTERVAL_SECONDS = 0.5
_DRAIN_POLL_INTERVAL_SECONDS = 0.001
_MAX_CONDITION_UPDATES = 64
_MAX_RECORD_BYTES = 64
_NARROW_ID_SAMPLE_PERIOD = 20  # Chips with wide ids take 0.
_GAP_REASON_BY_CONDITION = {
    "partial": "the chip does not log unprofiled jobs",
    "paused": "paused",
    "yielded": "an exec job has the device",
    "busy": "another profiler has the device",
    "failed": "the driver failed",
}


class ReadingStarted(NamedTuple):
    chip: int
    clock_mapping: clock.ClockMapping


class ReadingStopped(NamedTuple):
    """Tasks are missing from this item until the next ReadingStarted."""

    reason: str


class DriverCall(NamedTuple):
    activity: str
    start_seconds: float  # On the monotonic clock.


class StaleSessionError(Exception):
    """The library keeps using a session that the device has closed, so only a new process can reconnect."""


type DeviceQueueItem = bytes | ReadingStarted | ReadingStopped | SourceLoss | clock.ClockMapping


class DeviceReaderThread:
    """Reads one device's task log into a queue. The producer's main thread is the queue's consumer."""

    def __init__(self, channel: ChannelMemory, device: int, is_first_start: bool) -> None:
        self.wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)  # It wakes the consumer.
        self.wakeup_event = threading.Event()  # It wakes this thread.
        self.condition_updates: deque[DeviceConditionUpdate] = deque(maxlen=_MAX_CONDITION_UPDATES)
        self.is_stop_requested = False
        self.has_stopped = False
        # The consumer sets this and then checks `has_items` before it sleeps, so no wakeup is missed.
        self.is_consumer_waiting = False
        self.active_driver_call: DriverCall | None = None
        self.waited_ns = 0  # The time since the last read during which a record would have woken this thread.
        self.error: Exception | None = None

        self._driver = hal.load_hal()
        self._device = device
        self._channel_number = channel.identity.channel
        self._cursors = channel.cursors

        self._items: deque[DeviceQueueItem] = deque()
        self._enqueued_bytes = 0  # Only this thread writes it.
        self._dequeued_bytes = 0  # Only the consumer writes it.
        self._dropped_record_count = 0
        self._buffer = allocate_private_bytes(hal.DRIVER_BUFFER_BYTES + _MAX_RECORD_BYTES)
        self._partial_record_bytes = 0
        self._record_bytes = 0
        self._read_interval_seconds = MAX_READ_INTERVAL_SECONDS

        self._last_condition_update: DeviceConditionUpdate | None = None
        self._release_request = 0
        self._next_sync_ns = 0
        self._log_started_ns = 0
        self._is_log_started = False
        self._is_log_partial = False
        self._has_read_since_sync = True
        self._has_session_failed = False  # A successful start resets it.

        self._retry_count = 0
        self._next_retry_seconds = 0.0
        self._earliest_start_seconds = time.monotonic()
        if is_first_start:
            self._earliest_start_seconds += FIRST_START_DELAY_SECONDS
        self._quarantine = DeviceQuarantine(channel.reader_state_region)
        self._quarantine.check_previous_producer()

    def __del__(self) -> None:
        # It cannot be closed earlier, because a thread that was blocked in the driver may still write to it.
        os.close(self.wakeup_fd)

    @property
    def has_new_release_request(self) -> bool:
        return bool(self._cursors[RELEASE_REQUEST_CURSOR] != self._release_request)

    @property
    def has_items(self) -> bool:
        return bool(self._items)

    @property
    def _queued_bytes(self) -> int:
        return self._enqueued_bytes - self._dequeued_bytes

    def set_batch_period(self, period_ns: int) -> None:
        """Divide `period_ns` into equal read intervals, so that a read comes just before each batch."""
        period_seconds = period_ns / 1e9
        self._read_interval_seconds = period_seconds / math.ceil(period_seconds / MAX_READ_INTERVAL_SECONDS)
        get_poller().poll_interval_seconds = self._read_interval_seconds / 2

    def start(self) -> None:
        get_poller().wakeup_events[self._device] = self.wakeup_event
        threading.Thread(target=self._run_loop, name=f"tasktap-device-{self._device}", daemon=True).start()

    def pop_item(self) -> DeviceQueueItem | None:
        if not self._items:
            return None
        item = self._items.popleft()
        if isinstance(item, bytes):
            self._dequeued_bytes += len(item)
        return item

    def run_iteration(self) -> bool:
        """Start, read or stop the log, whichever is due. Return True if new data was read."""
        release_request = int(self._cursors[RELEASE_REQUEST_CURSOR])
        if release_request != self._release_request:
            self._release_request = release_request
            self._next_retry_seconds = 0.0
            self._retry_count = 0
        requested_condition = RELEASE_REQUEST_CONDITIONS[release_request % len(RELEASE_REQUEST_CONDITIONS)]
        try:
            if requested_condition:
                self._stop_log()
                self._set_condition(requested_condition)
            elif self._is_log_started:
                self._report_log_started()
                return self._sync_clock_and_read_log()
            elif self._quarantine.is_active:
                self._set_condition("failed", "the driver keeps hanging or crashing on this device")
            elif time.monotonic() >= max(self._next_retry_seconds, self._earliest_start_seconds):
                self._start_log()
        except TasktapError as error:
            if self._is_log_started:
                self._has_session_failed = True
            self._stop_log()
            self._schedule_retry("failed", str(error))
        return False

    def _run_loop(self) -> None:
        try:
            while not self.is_stop_requested:
                if self.run_iteration():
                    self._sleep_until_next_read()
                if self._is_log_started:
                    seconds_until_sync = (self._next_sync_ns - clock.get_monotonic_ns()) / 1e9
                    timeout_seconds = max(seconds_until_sync, MAX_READ_INTERVAL_SECONDS)
                else:
                    timeout_seconds = _STOPPED_POLL_INTERVAL_SECONDS
                self.waited_ns = get_poller().wait_for_records(self._device, timeout_seconds)
                self.wakeup_event.clear()
            self._stop_log()
            self.has_stopped = True
        except Exception as error:
            self.error = error
        signal_eventfd(self.wakeup_fd)

    def _sleep_until_next_read(self) -> None:
        interval_seconds = self._read_interval_seconds
        phase_seconds = (time.monotonic() + interval_seconds * READ_LEAD_FRACTION) % interval_seconds
        time.sleep(interval_seconds - phase_seconds)

    @contextlib.contextmanager
    def _track_driver_call(self, activity: str) -> Iterator[None]:
        """Publish the call, so that the consumer can detect a hang and the next producer a crash."""
        self.active_driver_call = DriverCall(activity, time.monotonic())
        self._quarantine.mark_call_started()
        try:
            yield
        finally:
            self.active_driver_call = None
            self._quarantine.mark_call_finished()

    def _start_log(self) -> None:
        with self._track_driver_call("starting"):
            chip = self._driver.get_chip(self._device)
            check_chip_support(self._device, chip)
            self._clock = clock.DeviceClock(self._driver.get_nominal_hz(self._device), self._sample_clocks())
            try:
                self._driver.start_log(self._device, 0 if chip in WIDE_ID_CHIPS else _NARROW_ID_SAMPLE_PERIOD)
            except hal.DriverError as error:
                # No code means only "in use": the library maps that error, among others, to "inner error".
                if error.code in (hal.ERROR_INVALID_VALUE, hal.ERROR_NOT_SUPPORTED):
                    raise
                if self._has_session_failed:
                    raise StaleSessionError(f"cannot restart the task log: {error}") from None
                self._schedule_retry("busy", str(error))
                return
        self._is_log_started = True
        self._is_log_partial = chip in PARTIAL_LOG_CHIPS
        self._has_read_since_sync = True
        self._has_session_failed = False
        self._record_bytes = get_device_record_bytes(chip)
        self._partial_record_bytes = 0
        self._log_started_ns = clock.get_monotonic_ns()
        self._overrun_detector = OverrunDetector(
            record_bytes=self._record_bytes,
            frequency_hz=self._clock.mapping.frequency_hz,
            now_ns=self._log_started_ns,
        )
        self._items.append(ReadingStarted(chip, self._clock.mapping))
        self._report_log_started()

    def _report_log_started(self) -> None:
        if self._is_log_partial:
            self._set_condition("partial", PARTIAL_LOG_DETAIL)
        else:
            self._set_condition("reading")

    def _sync_clock_and_read_log(self) -> bool:
        with self._track_driver_call("reading"):
            # The clock comes first, so that a mapping is queued before any record that needs it.
            if clock.get_monotonic_ns() >= self._next_sync_ns and len(self._items) < 2 * MAX_QUEUE_ITEMS:
                self._items.append(self._clock.update_mapping(self._sample_clocks()))
                # A silent log may mean a hang, whose last records matter most, or a closed session.
                if not self._has_read_since_sync:
                    self._driver.flush_log(self._device)
                self._has_read_since_sync = False
                if clock.get_monotonic_ns() - self._log_started_ns > FAILURE_RESET_INTERVAL_NS:
                    self._quarantine.reset_failure_count()
                    self._retry_count = 0
            return self._read_records()

    def _sample_clocks(self) -> clock.ClockSample:
        sample = clock.sample_clocks(lambda: self._driver.read_ticks(self._device))
        # Aligning to the interval makes the threads of all devices wake together.
        self._next_sync_ns = (sample.monotonic_ns // clock.SYNC_INTERVAL_NS + 1) * clock.SYNC_INTERVAL_NS
        return sample

    def _read_records(self) -> bool:
        """Drain the driver's buffer into the queue. Return True if any byte was read."""
        filled_bytes = self._partial_record_bytes
        try:
            while filled_bytes < len(self._buffer):
                read_bytes = self._driver.read_log(self._device, self._buffer[filled_bytes:])
                if not read_bytes:
                    break
                filled_bytes += read_bytes
        finally:  # A stop completes as soon as its last bytes are read, so the next read can fail.
            has_new_data = self._queue_records(filled_bytes)
        return has_new_data

    def _queue_records(self, filled_bytes: int) -> bool:
        """Queue the complete records in the buffer's first `filled_bytes`. Return whether any byte is new.

        An incomplete last record moves to the start of the buffer.
        """
        has_new_data = filled_bytes > self._partial_record_bytes
        self._partial_record_bytes = filled_bytes % self._record_bytes
        record_data = self._buffer[: filled_bytes - self._partial_record_bytes]
        may_have_overrun = self._overrun_detector.detect_overrun(
            np.frombuffer(record_data, np.int64), clock.get_monotonic_ns(), self.waited_ns
        )
        self.waited_ns = 0
        if self._queued_bytes > MAX_QUEUE_BYTES or len(self._items) >= MAX_QUEUE_ITEMS:
            self._dropped_record_count += len(record_data) // self._record_bytes
        else:
            self._report_dropped_records()
            if may_have_overrun:
                self._queue_loss("the driver's buffer may have overflowed", 0, lower_bound=True)
            if record_data:
                self._items.append(bytes(record_data))
                self._enqueued_bytes += len(record_data)
        if has_new_data:
            self._has_read_since_sync = True
            self._buffer[: self._partial_record_bytes] = bytes(self._buffer[len(record_data) : filled_bytes])
            if self.is_consumer_waiting or self._queued_bytes > MAX_QUEUE_BYTES // 4:
                signal_eventfd(self.wakeup_fd)
        return has_new_data

    def _queue_loss(self, reason: str, record_count: int, *, lower_bound: bool) -> None:
        self._items.append(
            SourceLoss(reason=reason, count=record_count, unit="records", lower_bound=lower_bound)
        )

    def _report_dropped_records(self) -> None:
        if self._dropped_record_count:
            self._queue_loss("the producer fell behind", self._dropped_record_count, lower_bound=False)
            self._dropped_record_count = 0

    def _stop_log(self) -> None:
        if not self._is_log_started:
            return
        self._is_log_started = False
        with self._track_driver_call("stopping"):
            if not self._has_session_failed:
                self._read_during_call(self._flush_before_stop)
            # The stop may return immediately, and then it discards any unread records.
            with contextlib.suppress(hal.DriverError):
                self._read_records()
            self._read_during_call(self._driver.stop_log)
        self._report_dropped_records()
        # If the thread keeps running, its next condition reports this gap.
        if self._has_session_failed and self.is_stop_requested:
            self._queue_loss(_GAP_REASON_BY_CONDITION["failed"], 0, lower_bound=True)
        if self._partial_record_bytes:
            self._queue_loss("cut-off last record", 1, lower_bound=False)

    def _flush_before_stop(self, device: int) -> None:
        try:
            self._driver.flush_log(device)
        except hal.DriverError:
            self._has_session_failed = True

    def _read_during_call(self, driver_call: Callable[[int], object]) -> None:
        """Run `driver_call` in another thread, because it may block until this one drains the buffer."""
        thread = threading.Thread(
            target=driver_call, args=(self._device,), name="tasktap-stopper", daemon=True
        )
        thread.start()
        while thread.is_alive():
            with contextlib.suppress(hal.DriverError):  # Reads fail once the log has stopped.
                self._read_records()
            thread.join(_DRAIN_POLL_INTERVAL_SECONDS)

    def _schedule_retry(self, condition: DeviceCondition, detail: str) -> None:
        self._next_retry_seconds = time.monotonic() + RETRY_BACKOFF_SECONDS.get_delay(self._retry_count)
        self._retry_count += 1
        self._set_condition(condition, detail)

    def _set_condition(self, condition: DeviceCondition, detail: str = "") -> None:
        """Report any change to the supervisor. Entering a condition other than "reading" starts a gap."""
        update = DeviceConditionUpdate(
            channel=self._channel_number,
            condition=condition,
            detail=detail,
            acknowledged_request=self._release_request,
        )
        previous_update = self._last_condition_update
        if update == previous_update:
            return
        is_new_condition = previous_update is None or previous_update.condition != condition
        if is_new_condition and condition != "reading":
            self._items.append(ReadingStopped(_GAP_REASON_BY_CONDITION[condition]))
        self._last_condition_update = update
        self.condition_updates.append(update)
        signal_eventfd(self.wakeup_fd)
