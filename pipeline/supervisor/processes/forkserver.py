"""Starts children from a forkserver that has the kernels loaded, so that a restart takes milliseconds.

Only this module and `forkserver_bootstrap` depend on the internals of the `multiprocess` library.
"""

import contextlib
import os
import resource
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import multiprocess
from multiprocess import forkserver, reduction, resource_tracker, spawn

from tasktap.supervisor.processes.child_entry import enter_child, unpickle_descriptor_handle

_BOOTSTRAP_MODULE = "tasktap.supervisor.processes.forkserver_bootstrap"
_DEFAULT_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # Otherwise a random.py in the working directory would shadow the standard one.
    "OPENBLAS_NUM_THREADS": "1",  # No child uses BLAS, and its threads busy-wait when they start.
}
_CHILD_PROCESS_NAME = "tasktap child"
_EXIT_STATUS_TIMEOUT_SECONDS = 0.1
_UNKNOWN_EXIT_CODE = 255  # The library reports this if the forkserver died before it sent the real code.

_context = multiprocess.get_context("forkserver")
_server = forkserver._forkserver
_server_lock = threading.Lock()
# Each new forkserver's descriptors are duplicated onto these, so their numbers never change.
_server_socket_fd = os.open(os.devnull, os.O_RDONLY)
_parent_death_pipe_fd = os.open(os.devnull, os.O_RDONLY)
_get_library_preparation_data = spawn.get_preparation_data


def _get_preparation_data(process_name: str) -> dict[str, Any]:
    """Keep tasktap's children from importing the main script, which could start another run."""
    preparation_data: dict[str, Any] = _get_library_preparation_data(process_name)
    if process_name != _CHILD_PROCESS_NAME:
        return preparation_data
    return {key: value for key, value in preparation_data.items() if not key.startswith("init_main")}


spawn.get_preparation_data = _get_preparation_data


class ChildSpawner:
    """One start of a child. It runs in a thread, because the first start waits for the kernels to compile."""

    def __init__(self, main_module: str, encoded_config: bytes, fds: list[int]) -> None:
        """Take ownership of `fds`. A failed start closes them, which the supervisor detects as an exit."""
        self.process: Any = None
        self._start_error = "the forkserver died"
        self._thread = threading.Thread(
            target=self._start_process,
            args=(main_module, encoded_config, fds),
            name="tasktap-spawn",
            daemon=True,
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            self._start_error = str(error)
            _close_fds(fds)

    def get_exit_reason(self) -> str:
        if self._thread.is_alive():
            self._thread.join(_EXIT_STATUS_TIMEOUT_SECONDS)
        if self.process is None:
            return self._start_error
        self.process.join(_EXIT_STATUS_TIMEOUT_SECONDS)
        exit_code = self.process.exitcode
        if exit_code in (None, _UNKNOWN_EXIT_CODE):
            return "exit status unknown"
        if exit_code < 0:
            return f"killed by signal {-exit_code}"
        return f"exit status {exit_code}"

    def _start_process(self, main_module: str, encoded_config: bytes, fds: list[int]) -> None:
        server_pid = None
        try:
            server_pid = start_forkserver()
            process = _context.Process(
                target=enter_child,
                args=(main_module, encoded_config, *map(_PicklableDescriptor, fds)),
                name=_CHILD_PROCESS_NAME,
                daemon=True,
            )
            process.start()
            self.process = process
        except ConnectionError, EOFError:
            pass  # The forkserver died, which is the default `_start_error`.
        except OSError as error:
            self._start_error = error.strerror or str(error)
        except Exception:
            # The library reads the server's address and key without a lock. If another thread replaces a
            # dead server meanwhile, the handshake fails with any of several exception types.
            if server_pid in (None, get_forkserver_pid()):
                raise
        finally:
            _close_fds(fds)


class _PicklableDescriptor:
    """A file descriptor that the child unpickles as a handle with a `detach` method."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __reduce__(self) -> Any:
        return unpickle_descriptor_handle, (reduction.DupFd(self._fd),)


def _close_fds(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)


def start_forkserver() -> int:
    """Start a forkserver unless one is alive, and return its pid. It loads the kernels in the background."""
    with _server_lock:
        try:
            Path.cwd()
        except FileNotFoundError:  # The library starts each child in the working directory, so it must exist.
            os.chdir("/")
        if pid := get_forkserver_pid():
            return pid
        tracker = resource_tracker._resource_tracker
        if tracker._fd is None:
            # tasktap creates no named resource that could leak, so the tracker process need never start.
            tracker._fd = os.open(os.devnull, os.O_WRONLY)
        _server.ensure_running = lambda: None  # The library's own restart would omit the setup below.
        _context.set_forkserver_preload([_BOOTSTRAP_MODULE])
        with _apply_inherited_settings(), _unlink_server_socket():
            forkserver.ensure_running()
        # The library sends this pipe with each request. A queued copy would keep a busy forkserver alive
        # after the supervisor's exit, so keep the pipe here and pass the library a dummy descriptor.
        os.dup2(_server._forkserver_alive_fd, _parent_death_pipe_fd, inheritable=False)
        os.dup2(tracker._fd, _server._forkserver_alive_fd, inheritable=False)
        return int(_server._forkserver_pid)


@contextlib.contextmanager
def _apply_inherited_settings() -> Iterator[None]:
    """Set the descriptor limit, signal mask and environment that the forkserver inherits."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # The default of 1024 is too low.
    # With this mask, only the supervisor reacts to Ctrl-C or to a service manager's SIGTERM.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    added_variables = _DEFAULT_ENVIRONMENT.keys() - os.environ.keys()
    os.environ.update({name: _DEFAULT_ENVIRONMENT[name] for name in added_variables})
    try:
        yield
    finally:
        for name in added_variables:
            del os.environ[name]
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextlib.contextmanager
def _unlink_server_socket() -> Iterator[None]:
    """Have the forkserver bind in a temporary directory, and keep only a descriptor of its socket.

    A killed supervisor then leaves no file, and a /tmp cleaner cannot delete the socket.
    """
    library_config = multiprocess.current_process()._config
    with tempfile.TemporaryDirectory(prefix="tasktap-") as directory, contextlib.ExitStack() as stack:
        directory_fd = os.open(directory, os.O_PATH)
        stack.callback(os.close, directory_fd)
        stack.callback(library_config.update, tempdir=library_config.get("tempdir"))
        library_config["tempdir"] = f"/proc/self/fd/{directory_fd}"  # TMPDIR may be too long for a socket.
        yield
        socket_fd = os.open(_server._forkserver_address, os.O_PATH)
        stack.callback(os.close, socket_fd)
        os.dup2(socket_fd, _server_socket_fd, inheritable=False)
        _server._forkserver_address = f"/proc/self/fd/{_server_socket_fd}"


def get_forkserver_pid() -> int | None:
    """Return the forkserver's pid, or None if it is not alive."""
    pid: int | None = _server._forkserver_pid
    with contextlib.suppress(ChildProcessError):
        if pid and not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return pid
    return None


def kill_forkserver() -> None:
    if pid := get_forkserver_pid():
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # The library still expects to reap it.


def shut_down_forkserver() -> None:
    """Kill and reap the forkserver before this process exits. No other can be started afterwards."""
    _server_lock.acquire()
    kill_forkserver()
    if _server._forkserver_pid:
        os.waitpid(_server._forkserver_pid, 0)
        _server._forkserver_pid = None
