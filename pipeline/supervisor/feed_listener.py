"""Accepts connections on the feed socket, and answers each writer's handshake with a channel or a refusal."""

import contextlib
import select
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tasktap.schemas import control, feed
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import EventMessage, Gap
from tasktap.schemas.source_plans import ChannelPlan
from tasktap.schemas.wire import RUN_CHANNEL
from tasktap.sources.feed.handshake import is_standby_handshake, parse_pause_request, plan_feed_connection
from tasktap.supervisor.clock import Clock

HANDSHAKE_TIMEOUT_SECONDS = 10.0
ACCEPT_RETRY_SECONDS = 1.0
MAX_PENDING_CONNECTIONS = 256
MAX_STANDBY_CONNECTIONS = 256  # Any further standby writer gets a channel immediately.
_PEER_CREDENTIALS = struct.Struct("3i")  # Linux's struct ucred: pid, uid and gid.

# Takes ownership of the connection, and later passes the channel number to its third argument.
# On failure it publishes `ChannelRefused` and raises `TasktapError`.
type OpenFeedChannelCallback = Callable[[ChannelPlan, socket.socket, Callable[[int], None]], None]
type ExpectPauseCallback = Callable[[control.ExpectPause, int], control.ControlReply]


class _PendingConnection(NamedTuple):
    """A writer that has not sent its handshake yet."""

    connection: socket.socket
    handshake_deadline: float


class _StandbyConnection(NamedTuple):
    """A writer that has no device yet. It gets a channel, and so a gap, only if it disconnects silently."""

    connection: socket.socket
    handshake: bytes


class FeedListener:
    def __init__(
        self,
        listening_socket: socket.socket,
        *,
        open_feed_channel: OpenFeedChannelCallback,
        expect_pause: ExpectPauseCallback,
        publish_event: Callable[[EventMessage], None],
        clock: Clock,
        sysfs: Path,
    ) -> None:
        self._listening_socket = listening_socket
        self._open_feed_channel = open_feed_channel
        self._expect_pause = expect_pause
        self._publish_event = publish_event
        self._clock = clock
        self._sysfs = sysfs
        self._pending_by_fd: dict[int, _PendingConnection] = {}
        self._standby_by_fd: dict[int, _StandbyConnection] = {}
        self._accept_retry_time = 0.0

    def get_poll_descriptors(self) -> list[int]:
        """Reject the connections whose handshake has timed out, and return the descriptors to poll."""
        now = self._clock.monotonic()
        for fd, (connection, handshake_deadline) in list(self._pending_by_fd.items()):
            # If the supervisor was suspended, a punctual handshake can still be unread after the deadline.
            if handshake_deadline < now and not _is_readable(connection):
                del self._pending_by_fd[fd]
                self._reject_handshake(connection, f"no hello within {HANDSHAKE_TIMEOUT_SECONDS:g} s")
        fds = [*self._pending_by_fd, *self._standby_by_fd]
        if len(self._pending_by_fd) < MAX_PENDING_CONNECTIONS and now >= self._accept_retry_time:
            fds.append(self._listening_socket.fileno())
        return fds

    def accept_connections(self) -> None:
        """Accept new connections, and process whatever the pending and standby ones have sent."""
        try:
            while len(self._pending_by_fd) < MAX_PENDING_CONNECTIONS:
                connection, _ = self._listening_socket.accept()
                handshake_deadline = self._clock.monotonic() + HANDSHAKE_TIMEOUT_SECONDS
                self._pending_by_fd[connection.fileno()] = _PendingConnection(connection, handshake_deadline)
        except BlockingIOError:
            pass
        except OSError:  # No descriptor is free. The connection stays queued, so polling would busy-loop.
            self._accept_retry_time = self._clock.monotonic() + ACCEPT_RETRY_SECONDS
        self._receive_handshakes()
        self._check_standby_connections()

    def close(self) -> None:
        for connection, _ in self._pending_by_fd.values():
            connection.close()
        for connection, _ in self._standby_by_fd.values():
            connection.close()
        self._pending_by_fd.clear()
        self._standby_by_fd.clear()
        self._listening_socket.close()

    def _receive_handshakes(self) -> None:
        for fd, (connection, _) in list(self._pending_by_fd.items()):
            handshake = _receive_message(connection)
            if handshake is None:
                continue
            del self._pending_by_fd[fd]
            if is_standby_handshake(handshake) and len(self._standby_by_fd) < MAX_STANDBY_CONNECTIONS:
                self._standby_by_fd[fd] = _StandbyConnection(connection, handshake)
            else:
                self._handle_handshake(connection, handshake)

    def _check_standby_connections(self) -> None:
        for fd, (connection, handshake) in list(self._standby_by_fd.items()):
            message = _receive_message(connection)
            if message is None:
                continue
            del self._standby_by_fd[fd]
            if message:  # Any message ends the standby without a loss.
                connection.close()
            else:
                self._handle_handshake(connection, handshake)

    def _handle_handshake(self, connection: socket.socket, handshake: bytes) -> None:
        if not handshake:  # The client only tested whether a supervisor is listening.
            connection.close()
            return
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        pid, _, _ = _PEER_CREDENTIALS.unpack(credentials)
        try:
            plan = plan_feed_connection(handshake, pid, sysfs=self._sysfs)
            pause_request = parse_pause_request(handshake, plan.device)
        except TasktapError as error:
            self._reject_handshake(connection, str(error))
            return
        if pause_request:
            reply = self._expect_pause(pause_request, plan.job.pid or 0)
            if isinstance(reply, control.Refused):
                _refuse_connection(connection, reply.reason)
            else:
                _send_reply(connection, "expected=1")
                connection.close()
            return
        try:
            self._open_feed_channel(
                plan, connection, lambda channel: _send_reply(connection, f"channel={channel}")
            )
        except TasktapError as error:
            _refuse_connection(connection, str(error))

    def _reject_handshake(self, connection: socket.socket, reason: str) -> None:
        """The writer's device is unknown, so the loss is published as a gap of the run channel."""
        gap = Gap(
            channel=RUN_CHANNEL,
            device=None,
            stage="source",
            reason=f"a writer was refused: {reason}",
            count=0,
            unit="records",
            lower_bound=True,
        )
        self._publish_event(gap)
        _refuse_connection(connection, reason)


def _is_readable(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


def _receive_message(connection: socket.socket) -> bytes | None:
    """Return None if no message is queued, and empty bytes if the writer has disconnected."""
    try:
        # The extra byte lets the parser detect an oversized handshake.
        return connection.recv(feed.MAX_HANDSHAKE_BYTES + 1, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


def _refuse_connection(connection: socket.socket, reason: str) -> None:
    _send_reply(connection, f"refused={reason}")
    connection.close()


def _send_reply(connection: socket.socket, reply: str) -> None:
    with contextlib.suppress(OSError):
        connection.send(reply.encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
