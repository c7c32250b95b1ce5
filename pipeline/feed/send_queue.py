"""The writer's connection to the feed socket, and the frames that are waiting to be sent on it."""

import contextlib
import os
import select
import socket
import struct
import sys
import time
from collections import deque
from pathlib import Path

from tasktap.feed.frame_builder import FeedFrame, ReconnectState
from tasktap.run_directory import connect_to_feed
from tasktap.schemas import feed
from tasktap.schemas.errors import TasktapError

CONNECT_INTERVAL_SECONDS = 0.2
REFUSAL_BACKOFF_SECONDS = 5.0
HANDSHAKE_POLL_TIMEOUT_SECONDS = 0.02
_MAX_HANDSHAKE_FIELD_CHARACTERS = 150
_FRAME_OVERHEAD_BYTES = 256  # An estimate for a frame's Python objects.


class FeedSendQueue:
    """Connects, reconnects and sends without blocking. Only `wait_for_socket` blocks."""

    def __init__(self, directory: Path, handshake_fields: dict[str, object]) -> None:
        self.frames: deque[FeedFrame] = deque()
        self.queued_bytes = 0
        self.channel: int | None = None
        self.is_closed = False
        self._directory = directory
        self._handshake_fields = handshake_fields
        self._reconnect_state = ReconnectState()
        self._reconnect_frames: deque[FeedFrame] = deque()  # A new connection sends these before `frames`.
        self._socket: socket.socket | None = None
        self._sequence = 0
        self._next_connect_time = 0.0
        # True if a connection ended with unread frames, until FLAG_UNREAD_FRAMES reports that.
        self._has_unreported_loss = False
        self._is_backlog_full = False  # True if the last connect failed because of the listen backlog.
        self._has_warned = False  # Reset when a supervisor admits this writer.

    @property
    def is_supervisor_reachable(self) -> bool:
        """True if the most recent connect or send found a supervisor."""
        return self._socket is not None or self._is_backlog_full

    @property
    def has_undelivered_data(self) -> bool:
        if self._has_unreported_loss:
            return True
        return any(
            frame.entries
            or frame.dropped_record_count
            or frame.dropped_registration_count
            or frame.flags & feed.FLAG_ERROR_REPORT
            for frame in self.frames
        )

    def reset_retry_delay(self) -> None:
        self._next_connect_time = 0.0

    def add_frame(self, frame: FeedFrame) -> None:
        self.frames.append(frame)
        self.queued_bytes += _estimate_frame_bytes(frame)

    def send_pending_frames(self) -> None:
        """Connect if necessary, and send frames until the socket is full."""
        try:
            if self.is_closed or (self.channel is None and not self._advance_handshake()):
                return
            self._send_frames()
        except BlockingIOError:
            pass
        except OSError as error:
            # Linux returns ECONNRESET only if the peer closed the connection with unread data.
            if isinstance(error, ConnectionResetError) and self._sequence > 0:
                self._has_unreported_loss = True
            self.disconnect()

    def wait_for_socket(self, timeout_seconds: float) -> None:
        """Block until `send_pending_frames` may make progress, or for at most `timeout_seconds`."""
        poller = select.poll()
        with contextlib.suppress(ValueError):  # Another thread may close the socket.
            if connection := self._socket:
                poller.register(connection, select.POLLIN if self.channel is None else select.POLLOUT)
                if self.channel is None:
                    # If another thread reads the reply first, nothing ends the poll before its timeout.
                    timeout_seconds = min(timeout_seconds, HANDSHAKE_POLL_TIMEOUT_SECONDS)
        poller.poll(1000 * max(min(timeout_seconds, CONNECT_INTERVAL_SECONDS), 0))

    def send_standalone_handshake(self, **fields: object) -> bool:
        """Send a hello with `fields` on a separate connection. Return False if that fails."""
        try:
            with connect_to_feed(self._directory) as connection:
                connection.send(self._encode_handshake(**fields), socket.MSG_NOSIGNAL)
        except OSError, TasktapError:
            return False
        return True

    def reset_after_fork(self) -> None:
        """Drop the connection and the queued frames in a forked child. The parent sends those frames."""
        while self.frames:
            self._pop_frame()
        self.disconnect()
        self.reset_retry_delay()
        self._has_unreported_loss = False

    def warn_undelivered(self) -> None:
        if self.is_supervisor_reachable:
            self._print_warning_once(f"the supervisor in {self._directory} did not read them in time")
        else:
            self._print_warning_once(f"no supervisor with a feed is running in {self._directory}")

    def close(self) -> None:
        if self.has_undelivered_data and self._socket and self.channel is None:
            # The hello is unanswered. The socket buffers the frames in case it is accepted later.
            self._queue_reconnect_frames()
            with contextlib.suppress(OSError):
                self._send_frames()
            self._print_warning_once(
                f"the supervisor in {self._directory} did not answer in time", is_certain=False
            )
        elif self.has_undelivered_data:
            self.warn_undelivered()
        self.disconnect()
        self._is_backlog_full = False
        self.is_closed = True

    def disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None
        self.channel = None
        self._sequence = 0

    def _send_frames(self) -> None:
        assert self._socket
        while queue := self._reconnect_frames or self.frames:
            self._socket.sendmsg(self._encode_frame(queue[0]), (), socket.MSG_NOSIGNAL)
            self._sequence += 1
            if queue is self.frames:
                self._pop_frame()
            elif queue.popleft().flags & feed.FLAG_UNREAD_FRAMES:
                self._has_unreported_loss = False

    def _queue_reconnect_frames(self) -> None:
        self._reconnect_frames = deque(self._reconnect_state.build_frames())
        if self._has_unreported_loss:
            self._reconnect_frames.appendleft(FeedFrame(flags=feed.FLAG_UNREAD_FRAMES))

    def _pop_frame(self) -> None:
        frame = self.frames.popleft()
        self.queued_bytes -= _estimate_frame_bytes(frame)
        self._reconnect_state.record_sent_frame(frame)

    def _advance_handshake(self) -> bool:
        """Return True once the supervisor has assigned a channel. A pending reply raises BlockingIOError."""
        if self._socket is None:
            if time.monotonic() < self._next_connect_time:
                return False
            self._next_connect_time = time.monotonic() + CONNECT_INTERVAL_SECONDS
            self._is_backlog_full = False
            try:
                self._socket = connect_to_feed(self._directory)
            except BlockingIOError:
                self._is_backlog_full = True
                return False
            except TasktapError as error:
                self._handle_refusal(str(error))
                return False
            self._socket.send(self._encode_handshake(), socket.MSG_NOSIGNAL)
        reply = self._socket.recv(feed.MAX_HANDSHAKE_BYTES).decode(errors="replace")
        reply_key, _, reply_value = reply.partition("=")
        if reply_key == "refused":
            self._handle_refusal(reply_value)
            return False
        if reply_key != "channel":
            raise ConnectionResetError
        self.channel = int(reply_value)
        self._has_warned = False
        self._queue_reconnect_frames()
        return True

    def _handle_refusal(self, reason: str) -> None:
        self._print_warning_once(reason)
        self.disconnect()
        self._next_connect_time = time.monotonic() + REFUSAL_BACKOFF_SECONDS

    def _print_warning_once(self, reason: str, *, is_certain: bool = True) -> None:
        """Write directly to standard error, because the job may have configured `logging` to discard it."""
        if self._has_warned or sys.stderr is None:
            return
        self._has_warned = True
        outcome = "were not delivered" if is_certain else "may not be delivered"
        device = self._handshake_fields["device"]
        # The stream may be closed, or a signal handler may have interrupted another write to it.
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            sys.stderr.write(f"tasktap: tasks of device {device} {outcome}: {reason}\n")

    def _encode_handshake(self, **extra_fields: object) -> bytes:
        variables = {name: os.environ.get(name, "") for name in feed.HANDSHAKE_VARIABLES}
        fields = variables | {"pid": os.getpid()} | self._handshake_fields | extra_fields
        encoded_fields = [feed.VERSION_FIELD]
        for key, value in fields.items():
            text = f"{key}={value}"[:_MAX_HANDSHAKE_FIELD_CHARACTERS].replace("\0", "")
            encoded_fields.append(text.encode(errors="replace"))
        return b"\0".join(encoded_fields)

    def _encode_frame(self, frame: FeedFrame) -> list[bytes]:
        header = feed.FrameHeader(
            magic=feed.FRAME_MAGIC,
            flags=frame.flags,
            sequence=self._sequence + 1,
            entry_count=len(frame.entries) // feed.FEED_ENTRY_DTYPE.itemsize,
            name_count=len(frame.names),
            dropped_record_count=frame.dropped_record_count,
            dropped_registration_count=frame.dropped_registration_count,
        )
        name_lengths = struct.pack(f"<{len(frame.names)}I", *map(len, frame.names))
        return [
            feed.FRAME_HEADER_STRUCT.pack(*header),
            frame.entries,
            frame.attribute_values,
            name_lengths,
            b"".join(frame.names),
        ]


def _estimate_frame_bytes(frame: FeedFrame) -> int:
    return (
        _FRAME_OVERHEAD_BYTES + len(frame.entries) + len(frame.attribute_values) + sum(map(len, frame.names))
    )
