"""A fake clock and fake child processes, for unit tests of the supervisor's state machines."""

import os
import socket
import struct

from tasktap.schemas import wire
from tasktap.schemas.process_messages import (
    MAX_PROCESS_MESSAGE_BYTES,
    Ping,
    Pong,
    decode_child_command,
)

FAKE_PID = 2**30  # Above the kernel's maximum, so it is never the pid of a real process.


class ManualClock:
    """Implements `tasktap.supervisor.clock.Clock`. Time advances only through `advance_seconds`."""

    def __init__(self):
        self._now_ns = 1000 * 10**9

    def advance_seconds(self, seconds):
        self._now_ns += round(seconds * 1e9)

    def monotonic(self):
        return self._now_ns / 1e9

    def monotonic_ns(self):
        return self._now_ns

    def time_ns(self):
        return self._now_ns


class FakeProcess:
    """Replaces `ChildSpawner`. It starts nothing; the test acts as the child through its descriptors."""

    process = None

    def __init__(self, fds):
        connection_fd, self._parent_death_pipe_fd, self._persistent_state_fd = fds
        self._connection = socket.socket(fileno=connection_fd)
        self._connection.setblocking(False)
        os.set_blocking(self._parent_death_pipe_fd, False)
        self._has_exited = False

    @property
    def is_killed(self):
        try:
            return os.read(self._parent_death_pipe_fd, 1) == b""
        except BlockingIOError:
            return False

    def get_exit_reason(self):
        return "exit status 1"

    def send_message(self, message):
        self._connection.send(wire.encode(message))

    def answer_ping(self):
        self.send_message(Pong(FAKE_PID))

    def receive_commands(self):
        """Return the queued commands, except pings."""
        commands = []
        while True:
            try:
                command = decode_child_command(self._connection.recv(MAX_PROCESS_MESSAGE_BYTES))
            except BlockingIOError:
                return commands
            if not isinstance(command, Ping):
                commands.append(command)

    def set_progress_marker(self, marker):
        os.pwrite(self._persistent_state_fd, struct.pack("q", marker), 0)

    def exit(self):
        if not self._has_exited:
            self._has_exited = True
            self._connection.close()
            os.close(self._parent_death_pipe_fd)
            os.close(self._persistent_state_fd)
