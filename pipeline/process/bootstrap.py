"""The entry point of every child process."""

import contextlib
import fcntl
import importlib
import os
import signal
from typing import Any

import msgspec

from tasktap.process.connection import SupervisorConnection
from tasktap.process.errors import format_exception_message
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.process_messages import (
    ChildConfig,
    FatalErrorMessage,
)
from tasktap.shm.memory import raise_heap_trim_threshold


def run_child(
    load_error: str | None,
    main_module: str,
    encoded_config: bytes,
    connection_handle: Any,
    parent_death_pipe: Any,
    persistent_state_handle: Any,
) -> None:
    """Call `main(connection, config)` of `main_module`, and report an exception to the supervisor.

    `load_error` is set if the forkserver failed to preload its modules. It is then reported instead.
    """
    kill_on_pipe_close(parent_death_pipe.detach())
    raise_heap_trim_threshold()
    config = msgspec.msgpack.decode(encoded_config, type=ChildConfig)
    connection = SupervisorConnection(
        connection_handle.detach(), persistent_state_handle.detach(), config.settings.hang_seconds
    )
    try:
        if load_error:
            raise TasktapError(load_error)
        importlib.import_module(main_module).main(connection, config)
    except Exception as error:
        connection.send(
            FatalErrorMessage(format_exception_message(error), is_forkserver_error=bool(load_error))
        )
        os._exit(1)


def kill_on_pipe_close(parent_death_pipe: int) -> None:
    """Make the kernel send this process SIGKILL when the write end of `parent_death_pipe` closes.

    This works even if the process is stopped or hung.
    """
    # PR_SET_PDEATHSIG is unsuitable: it would track the forkserver, or a single thread of the supervisor.
    fcntl.fcntl(parent_death_pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent_death_pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent_death_pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(parent_death_pipe, 1)
        os._exit(0)  # The pipe closed before the signal was configured.
