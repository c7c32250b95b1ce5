"""The state of one supervised child across its restarts: connection, liveness and restart backoff."""

import contextlib
import math
import os
import select
import signal
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import psutil

from tasktap.process.roles import MODULE_BY_ROLE
from tasktap.schemas import limits, wire
from tasktap.schemas.control import ProcessStatus
from tasktap.schemas.events import EventMessage, ProcessRestarted
from tasktap.schemas.process_messages import (
    MAX_PROCESS_MESSAGE_BYTES,
    ChannelReleased,
    ChildCommand,
    ChildConfig,
    ChildMessage,
    FatalErrorMessage,
    Ping,
    Pong,
    decode_child_message,
)
from tasktap.schemas.shared_memory import (
    CURRENT_ITEM_WORD,
    OBSERVER_PROGRESS_WORD,
    PERSISTENT_STATE_BYTES,
    PERSISTENT_STATE_WORD_BYTES,
)
from tasktap.shm.memory import create_shared_memory_file
from tasktap.supervisor.clock import Clock
from tasktap.supervisor.processes import forkserver
from tasktap.util.backoff import Backoff

# Each exit adds to a child's failure score, and progress resets it.
EXIT_FAILURE_SCORE = 1
HANG_FAILURE_SCORE = 3  # Each hang costs seconds, so fewer hangs than exits make a crash loop.
BACKOFF_FAILURE_SCORE = 4  # Below this, a restart is immediate.
CRASH_LOOP_FAILURE_SCORE = 8
RESTART_BACKOFF_SECONDS = Backoff(initial_delay=0.05, max_delay=30.0)
MIN_STABLE_UPTIME_SECONDS = 10.0  # This uptime resets the failure score, even if the child has had no work.
PINGS_PER_HANG_TIMEOUT = 5
# A killed process never runs user code again, so one that is stuck in the kernel can be replaced after this.
KILL_GRACE_SECONDS = 1.0
SEND_BUFFER_BYTES = limits.MIB
_PROGRESS_MARKER = struct.Struct("q")  # One word of the persistent state.


class ChildProcess:
    def __init__(self, role: str, config: ChildConfig, clock: Clock) -> None:
        self.role = role
        self.name = config.name
        self.connection: socket.socket | None = None  # Reads end of file once the process has exited.
        self.is_ready = False  # Whether the current process has answered a ping.
        self.was_ever_ready = False
        self.is_draining = False
        self.restart_count = 0
        self.restart_deadline = clock.monotonic()  # Infinite unless a start is scheduled.
        self.last_failure: str | None = None
        self.fatal_error: str | None = None  # If set, it replaces the exit status in `last_failure`.
        self._config = config
        self._clock = clock
        self._failure_score = 0
        self._persistent_state_fd = create_shared_memory_file(self.name, PERSISTENT_STATE_BYTES)
        self._parent_death_pipe_fd: int | None = None  # Closing it makes the kernel kill the child.
        self._spawner: forkserver.ChildSpawner | None = None
        self._reported_pid: int | None = None  # From `Pong`. A killed forkserver may not have reported it.
        self._forkserver_cpu_usage: tuple[int, float] | None = None
        self._start_time = 0.0
        self._last_ping_time = 0.0
        self._unanswered_seconds: float | None = None  # None unless a ping is outstanding.
        self._kill_time: float | None = None
        self._has_hung = False

    @property
    def pid(self) -> int | None:
        if self._spawner and self._spawner.process:
            return int(self._spawner.process.pid)
        return self._reported_pid

    @property
    def is_idle(self) -> bool:
        """Whether `check_liveness` has nothing to do before the next ping."""
        return (
            self.is_ready
            and self._unanswered_seconds is None
            and self._kill_time is None
            and self._failure_score == 0
        )

    @property
    def is_crash_looping(self) -> bool:
        return self._failure_score >= CRASH_LOOP_FAILURE_SCORE

    @property
    def exit_failure_score(self) -> int:
        """What the exit of the current process adds to a failure score."""
        return HANG_FAILURE_SCORE if self._has_hung else EXIT_FAILURE_SCORE

    @property
    def is_misconfigured(self) -> bool:
        """Whether the child exited with a fatal error, which a restart would only repeat."""
        return self.fatal_error is not None and not self._has_hung

    @property
    def progress_marker(self) -> int:
        """An observer's progress count, or for other roles the id of the current channel or endpoint."""
        word_index = OBSERVER_PROGRESS_WORD if self.role == "observer" else CURRENT_ITEM_WORD
        offset = word_index * PERSISTENT_STATE_WORD_BYTES
        (marker,) = _PROGRESS_MARKER.unpack(
            os.pread(self._persistent_state_fd, _PROGRESS_MARKER.size, offset)
        )
        return int(marker)

    def describe_crash_loop(self) -> str:
        return f"{self.name} is in a crash loop: {self.last_failure}"

    def start(self, publish_event: Callable[[EventMessage], None]) -> bool:
        """Start a process in the background. If this returns False, the caller must handle it as an exit."""
        try:
            self._spawn_process()
        except OSError as error:
            self.fatal_error = error.strerror
            return False
        if self.last_failure:
            self.restart_count += 1
            event = ProcessRestarted(
                process=self.name, role=self.role, reason=self.last_failure, time_ns=self._clock.time_ns()
            )
            publish_event(event)
        return True

    def send(self, command: ChildCommand, fds: Sequence[int] = ()) -> None:
        """Drop `command` if no process is running: a restarted child gets all its assignments again."""
        if not self.connection:
            return
        try:
            socket.send_fds(self.connection, [wire.encode(command)], fds)
        except OSError:
            self.kill()

    def receive_messages(self) -> Iterator[ChildMessage]:
        """Yield the queued messages without blocking. Raise `EOFError` if the process has exited."""
        while self.connection:
            try:
                encoded_message = self.connection.recv(MAX_PROCESS_MESSAGE_BYTES)
            except BlockingIOError:
                return
            except ConnectionResetError:
                continue  # The child exited with unread commands. Its own messages are still queued.
            if not encoded_message:
                raise EOFError
            message = decode_child_message(encoded_message)
            match message:
                case Pong():
                    self._unanswered_seconds = None
                    self._reported_pid = message.pid
                    self.is_ready = True
                    self.was_ever_ready = True
                case FatalErrorMessage():
                    self.fatal_error = message.error
                    if message.is_forkserver_error:
                        forkserver.kill_forkserver()
                case _:
                    if isinstance(message, ChannelReleased) and message.is_finished:
                        self._failure_score = 0
                    yield message

    def check_liveness(
        self, *, elapsed_seconds: float, hang_timeout_seconds: float, has_progressed: Callable[[], bool]
    ) -> bool:
        """Ping the child, and kill it once a ping is unanswered for `hang_timeout_seconds`.

        Return False if it was killed `KILL_GRACE_SECONDS` ago, and must now be handled as an exit.
        """
        now = self._clock.monotonic()
        if self._kill_time is not None:
            return now - self._kill_time < KILL_GRACE_SECONDS
        if self._failure_score and has_progressed():
            self._failure_score = 0
        if self._unanswered_seconds is None:
            if now - self._start_time > MIN_STABLE_UPTIME_SECONDS:
                self._failure_score = 0
            if now - self._last_ping_time >= hang_timeout_seconds / PINGS_PER_HANG_TIMEOUT:
                self._send_ping()
        elif self.pid is None and self._poll_forkserver_activity():
            self._unanswered_seconds = 0.0  # The forkserver is still loading or compiling the kernels.
        else:
            self._unanswered_seconds += elapsed_seconds
            if self._unanswered_seconds >= hang_timeout_seconds:
                self._has_hung = True
                self.fatal_error = f"no answer for {hang_timeout_seconds:g} s"
                if self.pid is None:
                    forkserver.kill_forkserver()
                self.kill()
        return True

    def kill(self) -> None:
        if self._kill_time is None:
            self._kill_time = self._clock.monotonic()
        if self._parent_death_pipe_fd is None:
            return
        os.close(self._parent_death_pipe_fd)
        self._parent_death_pipe_fd = None
        pid = self.pid
        if pid and not self.is_ready:  # The child may not have armed its end of the pipe yet.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def record_exit(self, *, should_reset_failure_score: bool) -> None:
        """Update `last_failure` and the failure score, and schedule the restart."""
        exit_reason = self.fatal_error
        if not exit_reason and self._spawner:
            exit_reason = self._spawner.get_exit_reason()
        self.last_failure = exit_reason
        self._spawner = None
        self._reported_pid = None
        self.kill()
        if self.connection:
            self.connection.close()
        self.connection = None
        self.is_ready = False
        if should_reset_failure_score:
            self._failure_score = 0
        self._failure_score += self.exit_failure_score
        delay_seconds = RESTART_BACKOFF_SECONDS.get_delay(self._failure_score - BACKOFF_FAILURE_SCORE)
        self.restart_deadline = self._clock.monotonic() + delay_seconds

    def cancel_restart(self) -> None:
        self.restart_deadline = math.inf

    def close(self) -> None:
        """Kill the child permanently, and wait up to `KILL_GRACE_SECONDS` for its exit."""
        self.kill()
        if self.connection:
            if self.pid and self._kill_time is not None:
                remaining_seconds = self._kill_time + KILL_GRACE_SECONDS - self._clock.monotonic()
                poller = select.poll()
                poller.register(self.connection, select.POLLHUP)
                poller.poll(max(remaining_seconds, 0) * 1000)
            self.connection.close()
        os.close(self._persistent_state_fd)
        self.cancel_restart()
        self.connection = None
        self._spawner = None
        self._reported_pid = None

    def get_status(self) -> ProcessStatus:
        return ProcessStatus(
            name=self.name,
            role=self.role,
            pid=self.pid,
            state=self._get_state(),
            restarts=self.restart_count,
            last_failure=self.last_failure,
        )

    def _get_state(self) -> Literal["starting", "running", "failed", "stopping"]:
        if self.is_crash_looping:
            return "failed"
        if self.is_draining:
            return "stopping"
        return "running" if self.is_ready else "starting"

    def _spawn_process(self) -> None:
        self.cancel_restart()
        self.fatal_error = None
        self._kill_time = None
        self._has_hung = False
        self._start_time = self._clock.monotonic()
        if self.role != "observer":  # An observer's progress count continues across restarts.
            offset = CURRENT_ITEM_WORD * PERSISTENT_STATE_WORD_BYTES
            os.pwrite(self._persistent_state_fd, _PROGRESS_MARKER.pack(0), offset)
        with contextlib.ExitStack() as cleanup_on_error:
            supervisor_socket, child_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            cleanup_on_error.enter_context(supervisor_socket)
            cleanup_on_error.enter_context(child_socket)
            pipe_read_fd, pipe_write_fd = os.pipe()
            cleanup_on_error.callback(os.close, pipe_read_fd)
            cleanup_on_error.callback(os.close, pipe_write_fd)
            persistent_state_fd = os.dup(self._persistent_state_fd)
            cleanup_on_error.pop_all()
        supervisor_socket.setblocking(False)
        supervisor_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        self.connection = supervisor_socket
        self._parent_death_pipe_fd = pipe_write_fd
        child_fds = [child_socket.detach(), pipe_read_fd, persistent_state_fd]
        self._spawner = forkserver.ChildSpawner(
            MODULE_BY_ROLE[self.role], wire.encode(self._config), child_fds
        )
        self._send_ping()

    def _send_ping(self) -> None:
        self._last_ping_time = self._clock.monotonic()
        self._unanswered_seconds = 0.0
        self.send(Ping())

    def _poll_forkserver_activity(self) -> bool:
        """Return whether the forkserver has used CPU time, or been replaced, since the previous call."""
        previous_usage = self._forkserver_cpu_usage
        self._forkserver_cpu_usage = _get_forkserver_cpu_usage()
        return self._forkserver_cpu_usage != previous_usage


def _get_forkserver_cpu_usage() -> tuple[int, float] | None:
    """Return the forkserver's pid and CPU seconds, or None if it is not running."""
    pid = forkserver.get_forkserver_pid()
    if pid is None:
        return None
    try:
        cpu_times = psutil.Process(pid).cpu_times()
    except OSError, psutil.Error:
        return None
    return pid, cpu_times.user + cpu_times.system
