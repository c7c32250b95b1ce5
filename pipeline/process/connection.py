"""A child's connection to the supervisor: commands, messages, heartbeats and persistent state."""

import contextlib
import mmap
import os
import socket
import time

from tasktap.schemas import wire
from tasktap.schemas.process_messages import (
    MAX_PROCESS_MESSAGE_BYTES,
    AnyChildMessage,
    ChildCommand,
    Ping,
    Pong,
    decode_child_command,
)
from tasktap.schemas.shared_memory import PERSISTENT_STATE_BYTES, PERSISTENT_STATE_HEADER_BYTES
from tasktap.shm.memory import trim_heap

# Without trimming, the heap would keep the size that it reached during the largest backlog.
HEAP_TRIM_INTERVAL_SECONDS = 10.0
_HEARTBEATS_PER_HANG_TIMEOUT = 3
_MAX_COMMAND_FDS = 5  # A channel's memory file, its three eventfds and an attachment.


class SupervisorConnection:
    def __init__(self, fd: int, persistent_state_fd: int, hang_seconds: float) -> None:
        self._socket = socket.socket(fileno=fd)
        # If a subprocess of an observer inherited the socket, the supervisor would not see this process exit.
        self._socket.set_inheritable(False)
        self.persistent_state = memoryview(mmap.mmap(persistent_state_fd, PERSISTENT_STATE_BYTES))
        # Indexed by the `*_WORD` constants of `tasktap.schemas.shared_memory`.
        self.persistent_state_words = self.persistent_state[:PERSISTENT_STATE_HEADER_BYTES].cast("q")
        os.close(persistent_state_fd)
        self._heartbeat_interval_seconds = hang_seconds / _HEARTBEATS_PER_HANG_TIMEOUT
        self._next_heartbeat_time = 0.0
        self._next_heap_trim_time = time.monotonic() + HEAP_TRIM_INTERVAL_SECONDS

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: AnyChildMessage) -> None:
        # A ConnectionError means that the supervisor has exited, so this process is about to be killed.
        with contextlib.suppress(ConnectionError):
            self._socket.send(wire.encode(message))

    def try_send(self, message: AnyChildMessage) -> None:
        """Drop `message` if the socket is full, so that a stopped supervisor cannot block this process."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            self._socket.send(wire.encode(message), socket.MSG_DONTWAIT)

    def receive_command(self) -> tuple[ChildCommand, list[int]]:
        """Wait for the next command, and return it with its descriptors. Exits if the supervisor has closed
        the connection.

        `Ping` is answered here rather than in a thread, so a child whose main loop hangs misses its
        heartbeat.
        """
        data = b""
        fds: list[int] = []
        with contextlib.suppress(ConnectionError):
            data, fds, _, _ = socket.recv_fds(self._socket, MAX_PROCESS_MESSAGE_BYTES, _MAX_COMMAND_FDS)
        if not data:
            os._exit(0)
        command = decode_child_command(data)
        if isinstance(command, Ping):
            self._send_pong()
        return command, fds

    def send_heartbeat(self) -> None:
        """Send a heartbeat if one is due.

        Call this between work items, so that a long series of them is not mistaken for a hang.
        """
        if time.monotonic() >= self._next_heartbeat_time:
            self._send_pong()

    def _send_pong(self) -> None:
        self._next_heartbeat_time = time.monotonic() + self._heartbeat_interval_seconds
        self.try_send(Pong(os.getpid()))
        if time.monotonic() >= self._next_heap_trim_time:
            self._next_heap_trim_time = time.monotonic() + HEAP_TRIM_INTERVAL_SECONDS
            trim_heap()
