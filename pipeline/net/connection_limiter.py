"""Limits the number of TCP connections to a ZeroMQ socket, and the bytes that each may send.

ZeroMQ limits the size of a frame and the number of complete messages. It does not limit the frames in one
message, a subscriber's topics, or connections.
"""

import contextlib
import socket
import struct
import threading
from dataclasses import dataclass

import zmq

from tasktap.schemas import limits

MAX_CONNECTIONS_PER_PORT = 128
MAX_UNACCOUNTED_BYTES = 2 * limits.MAX_REQUEST_BYTES  # Per connection: bytes outside of valid requests.
CONNECTION_CHECK_INTERVAL_MS = 20
RECEIVE_BUFFER_BYTES = 16 * 1024  # Small, because ZeroMQ still reads the buffer after a disconnect.
_MAX_FRAMING_BYTES = 48  # The overhead of ZMTP and CURVE per frame.
_TCP_INFO_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received in Linux's struct tcp_info.
_MONITOR_EVENT = struct.Struct("=hi")  # The event and the descriptor. pyzmq's parser imports asyncio and ssl.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # A struct linger that is enabled, with a timeout of 0.


@dataclass
class _LimitedConnection:
    socket: socket.socket  # A duplicate of ZeroMQ's descriptor.
    accounted_bytes: int = 0

    def disconnect(self) -> None:
        """End the connection with a reset, which even a sender that is blocked on a full buffer notices."""
        with contextlib.suppress(OSError):
            self._read_received_bytes()  # This raises if the descriptor was reused for a non-TCP socket.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self.socket.shutdown(socket.SHUT_RDWR)

    def enforce_byte_limit(self) -> None:
        try:
            received_bytes = self._read_received_bytes()
        except OSError:
            return
        # The framing is overestimated, and the excess must not accumulate as credit.
        self.accounted_bytes = min(self.accounted_bytes, received_bytes)
        if received_bytes - self.accounted_bytes > MAX_UNACCOUNTED_BYTES:
            self.disconnect()

    def _read_received_bytes(self) -> int:
        tcp_info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTES_RECEIVED.size)
        (received_bytes,) = _TCP_INFO_BYTES_RECEIVED.unpack(tcp_info)
        return int(received_bytes)


class ConnectionLimiter:
    """Ends each TCP connection that exceeds `MAX_CONNECTIONS_PER_PORT` or `MAX_UNACCOUNTED_BYTES`.

    It runs in its own thread, because a flood can keep the socket's owner inside a ZeroMQ call.
    """

    def __init__(self, listener: zmq.Socket[bytes]) -> None:
        """Call this before `listener` binds."""
        listener.setsockopt(zmq.RCVBUF, RECEIVE_BUFFER_BYTES)
        self._monitor_socket = listener.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._connection_by_fd: dict[int, _LimitedConnection] = {}  # The key is ZeroMQ's descriptor.
        self._lock = threading.Lock()
        threading.Thread(target=self._monitor_connections, name="tasktap-limiter", daemon=True).start()

    def record_valid_request(self, request: zmq.Frame) -> None:
        with self._lock:
            if connection := self._connection_by_fd.get(int(request.get(zmq.SRCFD))):
                connection.accounted_bytes += len(request) + _MAX_FRAMING_BYTES

    def disconnect_all(self) -> None:
        with self._lock:
            for connection in self._connection_by_fd.values():
                connection.disconnect()

    def _monitor_connections(self) -> None:
        while True:
            timeout_ms = CONNECTION_CHECK_INTERVAL_MS if self._connection_by_fd else None
            has_event = self._monitor_socket.poll(timeout_ms)
            with self._lock:
                if has_event:
                    self._handle_monitor_event()
                for connection in self._connection_by_fd.values():
                    connection.enforce_byte_limit()

    def _handle_monitor_event(self) -> None:
        event, fd = _MONITOR_EVENT.unpack(self._monitor_socket.recv_multipart()[0])
        if previous_connection := self._connection_by_fd.pop(fd, None):
            previous_connection.socket.close()
        if event != zmq.EVENT_ACCEPTED:
            return
        # ZeroMQ may have closed `fd` already, and its number may be reused. A later event reports that.
        try:
            connection = _LimitedConnection(socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM))
        except OSError:
            return
        self._connection_by_fd[fd] = connection
        if len(self._connection_by_fd) > MAX_CONNECTIONS_PER_PORT:
            connection.disconnect()
