"""`tasktap.Feed`, the Python API for sending tasks to the feed socket."""

import atexit
import functools
import math
import operator
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from tasktap.feed.attribute_columns import AttributeColumn
from tasktap.feed.entry_columns import (
    KIND_VALUE_BY_NAME,
    EntryColumns,
    IntegerOrArray,
    StringOrArray,
    encode_details,
    strip_nul,
)
from tasktap.feed.error_reports import ErrorReportBuilder
from tasktap.feed.frame_builder import (
    ATTRIBUTE_ROW_STRUCT,
    MAX_PERSISTENT_REGISTRATIONS,
    FeedFrame,
    FrameBuilder,
    NameTableFullError,
    TaskKey,
)
from tasktap.feed.send_queue import FeedSendQueue
from tasktap.run_directory import resolve_run_directory
from tasktap.schemas import feed, limits
from tasktap.schemas.control import PAUSE_SECONDS_RANGE
from tasktap.schemas.events import Severity
from tasktap.schemas.feed import EntryType

FLUSH_INTERVAL_SECONDS = 0.05
CLOSE_TIMEOUT_SECONDS = 2.0
MAX_DEFERRED_CALLS = 1 << 16
_MAX_DEVICE_NUMBER = 999_999_999
_open_feeds: set[Feed] = set()
_pack_entry = feed.FEED_ENTRY_STRUCT.pack
# These are plain integers, because an enum member lookup is a significant part of the cost of a call.
_BEGIN = int(EntryType.BEGIN)
_END = int(EntryType.END)
_SUBTASK_BEGIN = int(EntryType.SUBTASK_BEGIN)
_SUBTASK_END = int(EntryType.SUBTASK_END)
_REGISTER = int(EntryType.REGISTER)
_REGISTER_PERSISTENT = int(EntryType.REGISTER_PERSISTENT)
_COMPLETE_TASK = int(EntryType.COMPLETE_TASK)


class Feed:
    """Sends the tasks of one device to tasktap. Any thread or signal handler may call its methods.

    Each task argument is a scalar or an array, and scalars are broadcast. Times are Unix nanoseconds.
    Unless `block` is set, only `flush` and `close` wait for tasktap, and no call fails because of tasktap:
    entries that do not fit in `buffer_mb` are dropped, and subscribers receive a gap.
    """

    def __init__(
        self,
        device: int = 0,
        *,
        directory: str | os.PathLike[str] | None = None,
        source: str = "feed",
        rank: int | None = None,
        job: str | None = None,
        block: bool = False,
        buffer_mb: float = 64,
    ) -> None:
        if not 0 <= operator.index(device) <= _MAX_DEVICE_NUMBER:
            raise ValueError(f"device must be from 0 to {_MAX_DEVICE_NUMBER}, not {device}")
        fields = {"device": int(device), "source": source, "RANK": rank, "TASKTAP_JOB": job}
        self._send_queue = FeedSendQueue(
            resolve_run_directory(directory),
            {key: value for key, value in fields.items() if value is not None},
        )
        self._frame_builder = FrameBuilder(self._send_queue.add_frame)
        self._is_blocking = block
        self._max_queued_bytes = buffer_mb * limits.MIB
        # Persistent registrations that did not fit. Dropping one would leave a graph with stale names.
        self._deferred_registrations: dict[TaskKey, tuple[Any, ...]] = {}
        self._reset_thread_state()
        _open_feeds.add(self)

    @property
    def channel(self) -> int | None:
        """The channel number, or None while the feed is not connected."""
        return self._send_queue.channel

    def register(
        self,
        stream: IntegerOrArray,
        task: IntegerOrArray,
        name: StringOrArray,
        *,
        kernel: StringOrArray = "",
        type: StringOrArray = "",
        kind: StringOrArray = "compute",
        lasting: bool = False,
        **details: Any,
    ) -> None:
        """Name the next run of `task`, or every run if `lasting` is set. `details` is as for `add`."""
        entry_type = _REGISTER_PERSISTENT if lasting else _REGISTER
        encoded_type, attributes = encode_details(type, details) if details else (strip_nul(type), ())
        name = strip_nul(name)
        kernel = strip_nul(kernel)
        self._run_operation_under_lock(
            self._write_entries,
            0,
            0,
            stream,
            task,
            name,
            kernel,
            encoded_type,
            0,
            entry_type,
            kind,
            attributes,
        )

    def begin(
        self,
        stream: IntegerOrArray,
        task: IntegerOrArray,
        time_ns: IntegerOrArray | None = None,
        *,
        subtask: IntegerOrArray | None = None,
        type: StringOrArray = "",
    ) -> None:
        """Record that `task`, or its `subtask`, began at `time_ns`. The default is the current time."""
        entry_type = _BEGIN if subtask is None else _SUBTASK_BEGIN
        subtask_id = 0 if subtask is None else subtask
        start_ns = time.time_ns() if time_ns is None else time_ns
        self._run_operation_under_lock(
            self._write_entries,
            start_ns,
            0,
            stream,
            task,
            "",
            "",
            strip_nul(type),
            subtask_id,
            entry_type,
            "compute",
            (),
        )

    def end(
        self,
        stream: IntegerOrArray,
        task: IntegerOrArray,
        time_ns: IntegerOrArray | None = None,
        *,
        subtask: IntegerOrArray | None = None,
    ) -> None:
        """Record that `task`, or its `subtask`, ended at `time_ns`. The default is the current time."""
        entry_type = _END if subtask is None else _SUBTASK_END
        subtask_id = 0 if subtask is None else subtask
        end_ns = time.time_ns() if time_ns is None else time_ns
        self._run_operation_under_lock(
            self._write_entries, 0, end_ns, stream, task, "", "", "", subtask_id, entry_type, "compute", ()
        )

    def add(
        self,
        stream: IntegerOrArray,
        task: IntegerOrArray,
        name: StringOrArray,
        start_ns: IntegerOrArray,
        end_ns: IntegerOrArray,
        *,
        kernel: StringOrArray = "",
        type: StringOrArray = "",
        kind: StringOrArray = "compute",
        **details: Any,
    ) -> None:
        """Record a finished task. `details` may set any field of `tasktap.Details`, and None is unknown.

        For `grid` and `block`, an integer or a flat sequence of up to 3 is one (x, y, z) for all tasks,
        padded with 1. Values for each task are an array of shape (n, 1 to 3), or a list of tuples and None.
        """
        encoded_type, attributes = encode_details(type, details) if details else (strip_nul(type), ())
        self._run_operation_under_lock(
            self._write_entries,
            start_ns,
            end_ns,
            stream,
            task,
            strip_nul(name),
            strip_nul(kernel),
            encoded_type,
            0,
            _COMPLETE_TASK,
            kind,
            attributes,
        )

    def report_error(
        self,
        endpoint: str,
        code: str | int,
        detail: str = "",
        *,
        severity: Severity = "error",
        context: bytes = b"",
    ) -> None:
        """Report an error on one of this job's queues or endpoints, which other processes cannot observe.

        Subscribers receive an EndpointEvent. Repeats are aggregated, so it is safe to report every error.
        """
        self._run_operation_under_lock(self._write_error_report, endpoint, code, severity, detail, context)

    def expect_pause(self, seconds: float, reason: str = "") -> bool:
        """Suppress this device's stall reports for `seconds`, as during a checkpoint. 0 cancels the pause.

        It never blocks, and opens no channel. It returns False if no supervisor is reachable.
        """
        if not 0 <= seconds <= PAUSE_SECONDS_RANGE[1]:
            raise ValueError(f"seconds must be from 0 to {PAUSE_SECONDS_RANGE[1]}, not {seconds}")
        return self._send_queue.send_standalone_handshake(pause=math.ceil(seconds), reason=reason)

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until all earlier entries have been sent. Return False if `timeout` seconds pass first."""
        if self._closing_event.is_set():
            raise ValueError("the feed is closed")
        if self._is_reentrant_call():
            return False
        self._run_operation_under_lock(self._finish_frame)
        return self._send_frames_until(
            lambda: not self._send_queue.frames and self.channel is not None, timeout
        )

    def close(self) -> None:
        """Send the remaining entries, and close the channel. Unless `block` is set, the timeout is 2 s."""
        if self._is_reentrant_call():
            self._defer_call(self.close)
            return
        if not self._run_operation_under_lock(self._finish_last_frame):
            return
        send_queue = self._send_queue
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS

        def is_drained() -> bool:
            """Return True if nothing is left to send, or if there is no supervisor to wait for."""
            must_wait_for_supervisor = self._is_blocking and send_queue.has_undelivered_data
            return not send_queue.frames or not (
                send_queue.is_supervisor_reachable or must_wait_for_supervisor
            )

        try:
            if send_queue.is_supervisor_reachable:
                self._send_frames_until(is_drained, None if self._is_blocking else CLOSE_TIMEOUT_SECONDS)
            if not send_queue.is_supervisor_reachable and send_queue.has_undelivered_data:
                # A new supervisor may have started since the last connection attempt.
                send_queue.reset_retry_delay()
                self._send_frames_until(
                    is_drained, None if self._is_blocking else deadline - time.monotonic()
                )
        finally:
            self._run_operation_under_lock(send_queue.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            self._is_blocking = False  # Otherwise `close` would block again after a KeyboardInterrupt.
        self.close()

    def _reset_thread_state(self) -> None:
        self._lock = threading.RLock()
        self._closing_event = threading.Event()
        self._is_writable = False  # Caches the success of `_prepare_write` for the per-task path.
        self._is_operation_running = False
        self._deferred_calls: list[Callable[[], object]] = []
        self._sender_thread: threading.Thread | None = None
        self._error_reports = ErrorReportBuilder()

    def _start_sender_thread(self) -> None:
        self._sender_thread = threading.Thread(target=self._run_sender_loop, name="tasktap-feed", daemon=True)
        self._sender_thread.start()
        # A `multiprocessing` child exits without running `atexit` handlers.
        if multiprocessing_util := sys.modules.get("multiprocessing.util"):
            multiprocessing_util.Finalize(None, _close_open_feeds, exitpriority=0)

    def _run_operation_under_lock(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        """Run `operation` under the lock. In a signal handler, defer it until the interrupted one ends."""
        with self._lock:
            if self._is_operation_running:
                # A lambda would make every call allocate closure cells.
                return self._defer_call(
                    functools.partial(self._run_operation_under_lock, operation, *arguments)
                )
            try:
                self._is_operation_running = True
                return operation(*arguments)
            finally:
                self._is_operation_running = False
                if self._deferred_calls:
                    calls = self._deferred_calls
                    self._deferred_calls = []
                    for call in calls:
                        if not self._send_queue.is_closed:
                            call()

    def _is_reentrant_call(self) -> bool:
        """Return True in a signal handler that has interrupted an operation of this feed."""
        with self._lock:
            return self._is_operation_running

    def _defer_call(self, call: Callable[[], object]) -> None:
        if len(self._deferred_calls) >= MAX_DEFERRED_CALLS:
            raise RuntimeError(
                f"{MAX_DEFERRED_CALLS} calls from signal handlers are waiting for a blocked feed call"
            )
        self._deferred_calls.append(call)

    def _run_sender_loop(self) -> None:
        while not self._closing_event.is_set():
            self._run_operation_under_lock(self._flush_periodically)
            if self._send_queue.frames:
                self._send_queue.wait_for_socket(FLUSH_INTERVAL_SECONDS)
            else:
                self._closing_event.wait(FLUSH_INTERVAL_SECONDS)

    def _flush_periodically(self) -> None:
        if self._closing_event.is_set():
            return
        if self._send_queue.queued_bytes < self._max_queued_bytes:
            self._queue_report_frames(self._error_reports.pop_summary_frames(time.monotonic()))
            self._finish_frame()
        self._send_queue.send_pending_frames()

    def _send_frames_until(self, is_done: Callable[[], bool], timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            with self._lock:
                self._run_operation_under_lock(self._send_queue.send_pending_frames)
                if is_done():
                    return True
                if self._send_queue.is_closed:
                    return not self._send_queue.has_undelivered_data
            if time.monotonic() >= deadline:
                return False
            self._send_queue.wait_for_socket(deadline - time.monotonic())

    def _finish_last_frame(self) -> bool:
        """Queue the frame with FLAG_LAST_FRAME. Return False if it was already queued."""
        if self._closing_event.is_set():
            return False
        self._is_writable = False
        self._closing_event.set()
        _open_feeds.discard(self)
        self._queue_report_frames(self._error_reports.pop_summary_frames(math.inf))
        self._finish_frame(feed.FLAG_LAST_FRAME)
        return True

    def _prepare_write(self) -> None:
        if self._closing_event.is_set():
            raise ValueError("the feed is closed")
        if self._sender_thread is None:
            self._start_sender_thread()
        self._is_writable = True

    def _write_error_report(
        self, endpoint: str, code: str | int, severity: Severity, detail: str, context: bytes
    ) -> None:
        self._prepare_write()
        has_capacity = self._send_queue.queued_bytes < self._max_queued_bytes
        self._queue_report_frames(
            self._error_reports.add_report(
                endpoint, code, severity, detail, context, has_capacity=has_capacity
            )
        )

    def _finish_frame(self, flags: int = 0) -> None:
        self._write_deferred_registrations()
        self._frame_builder.finish_frame(flags)

    def _queue_report_frames(self, frames: list[FeedFrame]) -> None:
        for frame in frames:
            self._frame_builder.finish_frame()  # The report must follow the earlier tasks.
            self._send_queue.add_frame(frame)

    def _write_deferred_registrations(self) -> None:
        if self._deferred_registrations:
            rows = self._deferred_registrations.values()
            self._deferred_registrations = {}
            EntryColumns.from_rows(rows).write_entries(self._frame_builder)

    def _write_entries(self, *values: Any) -> None:
        """`values` has a scalar or an array for each field of `FEED_ENTRY_DTYPE`, and then the attributes.

        They are positional because this is the per-task path.
        """
        send_queue = self._send_queue
        frame_builder = self._frame_builder
        if not self._is_writable:
            self._prepare_write()
        while (initial_queued_bytes := send_queue.queued_bytes) >= self._max_queued_bytes:
            if not self._is_blocking:
                self._drop_entries(values[:-1], values[-1])
                return
            send_queue.wait_for_socket(FLUSH_INTERVAL_SECONDS)
            send_queue.send_pending_frames()
        if self._deferred_registrations:
            self._write_deferred_registrations()
        start_ns, end_ns, stream, task, name, kernel, type_name, subtask, entry_type, kind, attributes = (
            values
        )
        try:
            attribute_row = ATTRIBUTE_ROW_STRUCT.pack(*attributes) if attributes else None
            entry = _pack_entry(
                start_ns,
                end_ns,
                stream,
                task,
                frame_builder[name],
                frame_builder[kernel],
                frame_builder[type_name],
                subtask,
                entry_type,
                KIND_VALUE_BY_NAME[kind],
            )
        except TypeError, KeyError, struct.error, NameTableFullError:
            entry = None  # `EntryColumns` handles arrays, invalid values and a full name table.
        if not entry:
            EntryColumns(values[:-1], attributes).write_entries(frame_builder)
        elif attribute_row:
            frame_builder.add_entries_with_attributes(entry, attribute_row)
        else:
            frame_builder.add_entries(entry)
        if send_queue.queued_bytes > initial_queued_bytes:
            # A busy caller could otherwise starve the sender thread of the GIL.
            send_queue.send_pending_frames()

    def _drop_entries(self, values: tuple[Any, ...], attributes: Sequence[AttributeColumn]) -> None:
        if not self._send_queue.is_supervisor_reachable:  # Otherwise the supervisor reports the gap.
            self._send_queue.warn_undelivered()
        entry_type = values[-2]
        if entry_type == _REGISTER_PERSISTENT:
            self._defer_registrations(EntryColumns(values, attributes))
            return
        is_scalar = all(isinstance(value, int | str) for value in (*values, *attributes))
        entry_count = 1 if is_scalar else EntryColumns(values, attributes).entry_count
        if entry_type == _REGISTER:
            self._frame_builder.count_dropped(registration_count=entry_count)
        else:
            self._frame_builder.count_dropped(
                record_count=entry_count * feed.RECORD_COUNT_BY_ENTRY_TYPE[entry_type]
            )

    def _defer_registrations(self, registrations: EntryColumns) -> None:
        deferred = self._deferred_registrations
        for row in registrations.iter_rows():
            _, _, stream, task, *_ = row
            if (stream, task) in deferred or len(deferred) < MAX_PERSISTENT_REGISTRATIONS:
                deferred[stream, task] = row
            else:
                self._frame_builder.count_dropped(registration_count=1)


def _close_open_feeds() -> None:
    for open_feed in list(_open_feeds):
        open_feed._is_blocking = False
        open_feed.close()


def _reset_feeds_after_fork() -> None:
    """Detach a forked child from its parent's channels. Its first write opens a new channel."""
    for open_feed in _open_feeds:
        open_feed._reset_thread_state()
        open_feed._finish_frame()
        open_feed._send_queue.reset_after_fork()


def _acquire_feed_locks() -> None:
    """Prevent a forked child from inheriting a partial write. A blocked feed delays the fork."""
    _fork_state.locks = [open_feed._lock for open_feed in sorted(_open_feeds, key=id)]
    for lock in _fork_state.locks:
        lock.acquire()


def _release_feed_locks() -> None:
    for lock in _fork_state.locks:
        lock.release()


_fork_state = threading.local()
atexit.register(_close_open_feeds)
os.register_at_fork(
    before=_acquire_feed_locks, after_in_parent=_release_feed_locks, after_in_child=_reset_feeds_after_fork
)
