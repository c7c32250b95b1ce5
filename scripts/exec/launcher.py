"""Starts the job of `tasktap exec`, and exits with its status."""

import contextlib
import ctypes
import errno
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from tasktap.run_directory import connect_to_feed, resolve_run_directory
from tasktap.schemas.errors import TasktapError
from tasktap.scripts import signals
from tasktap.scripts.exec.capture_process import CaptureProcess
from tasktap.scripts.exec.signal_forwarder import SignalForwarder, exit_with_wait_status
from tasktap.scripts.terminal import print_message
from tasktap.tap.environment import build_tap_environment

# The exit statuses that a shell uses.
_EXIT_CANNOT_EXECUTE = 126
_EXIT_NOT_FOUND = 127


def run_job(
    command: Sequence[str], output: str | None, directory: str | None, config: Path | None = None
) -> NoReturn:
    """Without `output`, replace this process with `command`. With it, run `command` as a child."""
    environment, warnings = build_tap_environment(_read_initial_environment())
    for warning in warnings:
        _print_warning(warning)
    run_directory = resolve_run_directory(directory)
    if output is None:
        _warn_if_no_supervisor(run_directory)
        with signals.allow_interrupts():
            _exec_command(command, environment | {"TASKTAP_DIR": str(run_directory)})

    with signals.allow_interrupts():
        capture_process = CaptureProcess(output, config)
        environment |= {
            "TASKTAP_DIR": capture_process.wait_until_ready(),
            "TASKTAP_OTHER_DIR": str(run_directory),
        }
        signal_forwarder = SignalForwarder()
    job_pid = signal_forwarder.start_job(lambda: _exec_command(command, environment))
    capture_process.send_job_pid(job_pid)
    job_status = signal_forwarder.wait_for_job(job_pid)
    capture_status = signal_forwarder.wait_for_helper(capture_process.pid)
    if capture_status and os.WIFSIGNALED(capture_status):  # Otherwise it printed the error.
        signal_number = os.WTERMSIG(capture_status)
        outcome = capture_process.keep_partial_output()
        _print_warning(f"the recorder was killed by signal {signal_number}; {outcome}")
    if capture_status and job_status == 0:
        os._exit(1)
    exit_with_wait_status(job_status)


def _read_initial_environment() -> dict[str, str]:
    """Return the environment from before Python and tasktap added to it, such as a BLAS thread limit.

    psutil is not used, because it is slow to import and its parser translates carriage returns.
    """
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, separator, value in pairs if separator}


def _print_warning(message: str) -> None:
    with contextlib.suppress(OSError):  # The job runs even if standard error is closed.
        if sys.stderr:
            print_message(message)


def _warn_if_no_supervisor(directory: Path) -> None:
    try:
        connect_to_feed(directory).close()
    except FileNotFoundError, ConnectionRefusedError:
        _print_warning(
            f"no supervisor with a feed is running in {directory}; start `tasktap run` to see the tasks"
        )
    except (OSError, TasktapError) as error:
        _print_warning(
            f"cannot reach the supervisor in {directory}: {getattr(error, 'strerror', None) or error}"
        )


def _exec_command(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process with `command`, after restoring the initial signal dispositions."""
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(signal_number, signal.SIG_DFL)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        was_ignored = signal_number in signals.initially_ignored_signals
        signal.signal(signal_number, signal.SIG_IGN if was_ignored else signal.SIG_DFL)
    arguments = _make_c_string_array(command)
    variables = _make_c_string_array([f"{name}={value}" for name, value in environment.items()])
    # Unlike `os.execvpe`, the C function runs a script that has no #! line, as a shell does.
    ctypes.CDLL(None, use_errno=True).execvpe(os.fsencode(command[0]), arguments, variables)
    error_number = ctypes.get_errno()
    _print_warning(f"cannot run {command[0]}: {os.strerror(error_number)}")
    os._exit(_EXIT_NOT_FOUND if error_number == errno.ENOENT else _EXIT_CANNOT_EXECUTE)


def _make_c_string_array(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts))
