"""Forwards signals to a job that is a child of this process, so that it receives each one exactly once.

The job stays in this process group, so the terminal, a pipeline and `kill -- -PGID` work as usual. A signal
sent to the group has therefore already reached the job, and only one sent to this process is forwarded.
The probe, an idle process in the same group, distinguishes the two: it receives only the group's signals.
"""

import contextlib
import os
import resource
import signal
from collections.abc import Callable
from typing import NoReturn

_UNFORWARDED_SIGNALS = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU}
_FORWARDED_SIGNALS = signal.valid_signals() - _UNFORWARDED_SIGNALS
_TERMINATION_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT}
_PROBE_TIMEOUT_SECONDS = 0.02  # A service manager signals its processes one after another.
_EXIT_CANNOT_EXECUTE = 126
_SIGNAL_EXIT_STATUS_BASE = 128


class SignalForwarder:
    def __init__(self) -> None:
        """Block the signals, which stay pending until `wait_for_job` or `wait_for_helper` reads them."""
        self._initial_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED_SIGNALS, signal.SIGCHLD})
        # If SIGCHLD were ignored, the kernel would discard the children's wait statuses.
        self._initial_sigchld_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def start_job(self, exec_job: Callable[[], NoReturn]) -> int:
        """Call `exec_job` in a forked child that has the initial signal state, and return its pid."""
        job_pid = os.fork()
        if job_pid == 0:
            try:
                signal.signal(signal.SIGCHLD, self._initial_sigchld_handler)
                for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    if callable(signal.getsignal(signal_number)):
                        signal.signal(signal_number, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, self._initial_mask)
                exec_job()
            finally:
                os._exit(_EXIT_CANNOT_EXECUTE)
        return job_pid

    def wait_for_job(self, job_pid: int) -> int:
        """Forward signals until the job exits, and return its wait status."""
        with contextlib.closing(_SignalProbe()) as probe:
            while (wait_status := _poll_wait_status(job_pid)) is None:
                signal_info = signal.sigwaitinfo({*_FORWARDED_SIGNALS, signal.SIGCHLD})
                if signal_info.si_signo == signal.SIGCHLD:
                    continue
                job_has_signal = (
                    probe.has_received_signal(signal_info.si_signo) and os.getpgid(job_pid) == os.getpgrp()
                )
                if not job_has_signal and signal_info.si_pid != job_pid:
                    with contextlib.suppress(PermissionError):
                        os.kill(job_pid, signal_info.si_signo)
                if signal_info.si_signo == signal.SIGTSTP:
                    _raise_blocked_signal(signal.SIGTSTP)  # The shell waits for this process to stop.
        while signal.sigtimedwait(_FORWARDED_SIGNALS, 0):  # Discard pending signals, which were for the job.
            pass
        return wait_status

    def wait_for_helper(self, helper_pid: int) -> int | None:
        """Return the helper's wait status, or None after a termination signal. The helper keeps running."""
        with contextlib.suppress(ChildProcessError):
            while (wait_status := _poll_wait_status(helper_pid)) is None:
                if signal.sigwaitinfo({*_TERMINATION_SIGNALS, signal.SIGCHLD}).si_signo != signal.SIGCHLD:
                    return None
            return wait_status
        return None


class _SignalProbe:
    """A child process that blocks the forwarded signals, and reports on request whether one is pending."""

    def __init__(self) -> None:
        child_request_fd, self._request_fd = os.pipe()
        self._reply_fd, child_reply_fd = os.pipe()
        self._pid = 0
        with contextlib.suppress(OSError):  # If the fork fails, every signal is forwarded.
            self._pid = os.fork()
            if self._pid == 0:
                self._serve_requests(child_request_fd, child_reply_fd)
        os.close(child_request_fd)
        os.close(child_reply_fd)

    def has_received_signal(self, signal_number: int) -> bool:
        try:
            os.write(self._request_fd, bytes([signal_number]))
            return os.read(self._reply_fd, 1) == b"\1"
        except OSError:
            signal.sigtimedwait({signal.SIGPIPE}, 0)  # The failed write raised it.
            return False

    def close(self) -> None:
        os.close(self._request_fd)
        os.close(self._reply_fd)
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def _serve_requests(self, child_request_fd: int, child_reply_fd: int) -> NoReturn:
        try:
            os.close(self._request_fd)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN, signal.SIGTTOU})
            while request := os.read(child_request_fd, 1):
                was_received = signal.sigtimedwait({request[0]}, _PROBE_TIMEOUT_SECONDS) is not None
                os.write(child_reply_fd, bytes([was_received]))
        finally:
            os._exit(0)


def exit_with_wait_status(wait_status: int) -> NoReturn:
    """Exit with the job's exit status, or terminate by the signal that terminated the job."""
    if os.WIFSIGNALED(wait_status):
        signal_number = os.WTERMSIG(wait_status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would overwrite the job's.
        if signal_number != signal.SIGKILL:
            signal.signal(signal_number, signal.SIG_DFL)
        _raise_blocked_signal(signal_number)
        os._exit(_SIGNAL_EXIT_STATUS_BASE + signal_number)  # PID 1 of a container cannot signal itself.
    os._exit(os.WEXITSTATUS(wait_status))


def _poll_wait_status(pid: int) -> int | None:
    exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
    return wait_status if exited_pid else None


def _raise_blocked_signal(signal_number: int) -> None:
    """Deliver `signal_number` to this process by unblocking it briefly."""
    os.kill(os.getpid(), signal_number)
    previous_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal_number})
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
