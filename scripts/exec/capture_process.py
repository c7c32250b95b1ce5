"""The child process of `tasktap exec -o`, which runs a temporary supervisor and writes the job's tasks.

It starts a new session, so a Ctrl-C for the job does not reach it. It depends on its parent only for the
job's pid, and finishes the file when that job has exited. Messages to the user call it "the recorder".
The lazy imports are slow, and the parent needs them only if the capture process is killed.
"""

import contextlib
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

lazy import psutil

from tasktap.schemas.errors import TasktapError
from tasktap.scripts import signals
from tasktap.scripts.exec.output_progress import OutputProgress
from tasktap.scripts.exit_handling import run_with_exit_handling
from tasktap.scripts.terminal import STARTUP_MESSAGE, print_message, show_progress_bar
lazy from tasktap.client import control
lazy from tasktap.client.event_types import Event
lazy from tasktap.schemas.events import ChannelRefused
lazy from tasktap.schemas.settings import Settings
lazy from tasktap.scripts.config import read_kernel_patterns
lazy from tasktap.scripts.exec.job_output import JobOutputFile, discard_output, keep_partial_output
lazy from tasktap.scripts.temporary_run import start_temporary_run
lazy from tasktap.supervisor.processes.forkserver import start_forkserver
lazy from tasktap.supervisor.runner import SupervisorRunner

# How long to wait for ranks that outlive the command, or for a job that received the same signal.
JOB_EXIT_TIMEOUT_SECONDS = 5.0
FLUSH_INTERVAL_SECONDS = 0.25  # A killed capture process loses the rows received since the last flush.
_POLL_INTERVAL_SECONDS = 0.05
_MAX_MESSAGE_BYTES = 8192


class CaptureProcess:
    """Forks the capture process, and is the parent's handle to it."""

    def __init__(self, output: str, config: Path | None) -> None:
        if output == "-":
            raise TasktapError("standard output is the job's; give -o a file")
        self._socket, child_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._output = output
        self._progress = OutputProgress()
        self.pid = os.fork()
        if self.pid == 0:
            self._socket.close()
            _run_capture_process(output, config, self._progress, child_socket)
        child_socket.close()

    def wait_until_ready(self) -> str:
        """Return the temporary run's directory. If the child fails, it prints the error, and this exits."""
        if directory := self._socket.recv(_MAX_MESSAGE_BYTES):
            return os.fsdecode(directory)
        with contextlib.suppress(ChildProcessError):
            _, wait_status = os.waitpid(self.pid, 0)
            if os.WIFSIGNALED(wait_status):
                raise TasktapError("the recorder was killed before the job began")
        sys.exit(1)

    def send_job_pid(self, job_pid: int) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(str(job_pid).encode(), socket.MSG_NOSIGNAL)
        self._socket.close()

    def keep_partial_output(self) -> str:
        """Save the complete rows after the child was killed, and return a message with the outcome."""
        return keep_partial_output(self._output, self._progress)


@dataclass
class _JobState:
    """Written by the thread that watches the job, except `signal_received` and a failed run's `error`."""

    signal_received: threading.Event = field(default_factory=threading.Event)
    has_started: bool = False
    error: str | None = None  # Why the recording ended before the job did.


def _run_capture_process(
    output: str, config: Path | None, progress: OutputProgress, parent_socket: socket.socket
) -> NoReturn:
    exit_status = 1
    try:
        os.setsid()
        null_fd = os.open(os.devnull, os.O_RDWR)
        # Release standard input and output, so that a shell pipeline ends when the job closes them.
        for fd in {0, 1} - {parent_socket.fileno()}:
            os.dup2(null_fd, fd)
        run_with_exit_handling(lambda: _record_job(output, config, progress, parent_socket))
        exit_status = 0
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(exit_status)


def _record_job(
    output: str, config: Path | None, progress: OutputProgress, parent_socket: socket.socket
) -> None:
    start_forkserver()  # It starts up while this process resolves its lazy imports.
    settings = Settings(kernel_kinds=read_kernel_patterns(config))
    output_file = JobOutputFile(output, progress)
    state = _JobState()
    try:
        with signals.call_on_signal(state.signal_received.set), output_file.open_for_writing():
            with contextlib.closing(_iter_job_events(settings, parent_socket, state)) as events:
                for event in events:
                    if event is None:
                        output_file.flush_rows()
                    else:
                        output_file.add_event(event)
            if not state.has_started:  # No job ran, so an existing output file is not replaced.
                if state.error:
                    raise TasktapError(state.error)
                sys.exit(1)
    except BaseException as error:
        if not state.has_started:
            discard_output(output, progress)
            raise
        outcome = keep_partial_output(output, progress)
        if isinstance(error, TasktapError):
            raise TasktapError(f"{error}; {outcome}") from None
        raise
    output_file.print_summary(f"no device task was seen, so {output} has no rows")
    if state.error:  # Not raised, because `run_with_exit_handling` prints no error after a signal.
        print_message(f"{state.error}; {output} may be incomplete")
        sys.exit(1)


def _iter_job_events(
    settings: Settings, parent_socket: socket.socket, state: _JobState
) -> Generator[Event | None]:
    """Yield the run's events, and None every `FLUSH_INTERVAL_SECONDS`. A failure sets `state.error`."""
    try:
        with (
            contextlib.suppress(signals.CommandInterrupted),
            start_temporary_run(["feed"], settings) as (supervisor, events),
        ):
            threading.Thread(target=_watch_job, args=(supervisor, parent_socket, state), daemon=True).start()
            next_flush_time = time.monotonic() + FLUSH_INTERVAL_SECONDS
            while True:
                event = events.receive(FLUSH_INTERVAL_SECONDS)
                if event is None and events.has_ended:
                    break
                if isinstance(event, ChannelRefused):
                    print_message(
                        f"device {event.device} of pid {event.job.pid} is not recorded: {event.reason}"
                    )
                if event is not None:
                    yield event
                if time.monotonic() >= next_flush_time:
                    next_flush_time = time.monotonic() + FLUSH_INTERVAL_SECONDS
                    yield None
    except TasktapError as error:
        state.error = str(error)


def _watch_job(supervisor: SupervisorRunner, parent_socket: socket.socket, state: _JobState) -> None:
    """Let the parent start the job once the run is ready, and stop the run once the job has exited."""
    try:
        with show_progress_bar(STARTUP_MESSAGE, None):
            while control.status(supervisor.directory).state == "waiting":
                # The parent sends nothing yet, so a readable socket means that it has exited.
                if (
                    state.signal_received.is_set()
                    or select.select([parent_socket], [], [], _POLL_INTERVAL_SECONDS)[0]
                ):
                    return
        parent_socket.send(os.fsencode(supervisor.directory), socket.MSG_NOSIGNAL)
        pid_message = parent_socket.recv(_MAX_MESSAGE_BYTES)
        if not pid_message:
            return
        job_pid = int(pid_message)
        state.has_started = True
        while _is_process_alive(job_pid) and not state.signal_received.wait(_POLL_INTERVAL_SECONDS):
            pass
        deadline = time.monotonic() + JOB_EXIT_TIMEOUT_SECONDS
        while time.monotonic() < deadline and (_is_process_alive(job_pid) or _has_open_channel(supervisor)):
            time.sleep(_POLL_INTERVAL_SECONDS)
        if _is_process_alive(job_pid):
            state.error = "a signal stopped the recorder while the job was running"
        elif time.monotonic() >= deadline:
            print_message("the job still has processes running; their later tasks are not recorded")
    except OSError, TasktapError:
        pass  # The main thread also detects a failed run, and reports its cause.
    finally:
        supervisor.stop()


def _has_open_channel(supervisor: SupervisorRunner) -> bool:
    return any(channel.state == "open" for channel in control.status(supervisor.directory).channels)


def _is_process_alive(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # A process whose main thread has exited is a zombie, even while its other threads run.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False
