"""Command termination: a one-line error message, the exit status, and shutdown of the forkserver."""

import gc
import os
import re
import sys
from collections.abc import Callable
from typing import NoReturn

from tasktap.schemas.errors import TasktapError
from tasktap.scripts import signals
from tasktap.scripts.terminal import print_message

_SIGNAL_EXIT_STATUS_BASE = 128
_STDOUT_FD = 1
# Matches "user:password@" in an address. An error quotes an address that was given as the wrong argument.
_CREDENTIALS_PATTERN = re.compile(r"(?:(?<=://)|(?<=:/))[^\s/]+@|(?<![^\s'\"])[^\s/'\"]+@(?=[\w.-]+:\d)")


def run_with_exit_handling(command: Callable[[], None]) -> None:
    # Nothing uses BLAS, and its threads busy-wait at startup.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        command()
    except BaseException as error:
        # `CommandInterrupted` can be wrapped in another error, such as an extension's ImportError.
        if signals.abort_signal:
            _exit_without_flush(_SIGNAL_EXIT_STATUS_BASE + signals.abort_signal)
        if not isinstance(error, TasktapError | OSError):
            raise
        print_message(_CREDENTIALS_PATTERN.sub("...@", _describe_error(error)))
        _exit_without_flush(1)
    finally:
        signals.ignore_signals()
        if forkserver := sys.modules.get("tasktap.supervisor.processes.forkserver"):
            forkserver.shut_down_forkserver()
        gc.freeze()  # Saves about 0.1 s of garbage collection at interpreter shutdown.


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _exit_without_flush(status: int) -> NoReturn:
    """Exit and discard buffered standard output. Flushing it could block, or repeat the write error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT_FD)
    sys.exit(status)
