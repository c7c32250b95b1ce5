"""The run directory, in which clients find a supervisor's sockets.

The sockets are in a subdirectory. Its permissions provide the access control, and the supervisor holds a lock
on it. Sockets are addressed through a file descriptor of the subdirectory, so the 107-byte limit on socket
paths does not apply.
"""

import contextlib
import fcntl
import grp
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import zmq

from tasktap.schemas import limits
from tasktap.schemas.errors import TasktapError

SOCKETS_DIRECTORY_NAME = "tasktap.sockets"
# The feed socket has its own directory, which persists between runs so that it can be mounted into
# containers.
FEED_DIRECTORY_NAME = "tasktap.feed"
FEED_SOCKET_NAME = "socket"
CONTROL_SOCKET_NAME = "control"
EVENTS_SOCKET_NAME = "events"
FEED_LISTEN_BACKLOG = 65535  # The kernel caps this at net.core.somaxconn.
_SEND_BUFFER_BYTES = 2 * limits.MIB


def get_default_run_directory() -> Path:
    # Not under XDG_RUNTIME_DIR or TMPDIR: those differ between a service, a login and a batch job.
    return Path(f"/tmp/tasktap-{os.geteuid()}")


def resolve_run_directory(directory: str | os.PathLike[str] | None) -> Path:
    """Return the absolute path of `directory`, which defaults to $TASKTAP_DIR and then to the user's own."""
    path = Path(directory or os.environ.get("TASKTAP_DIR") or get_default_run_directory())
    return path.expanduser().absolute()


class RunDirectory:
    """An open descriptor of one socket subdirectory of a run directory."""

    def __init__(
        self, path: Path, group: str | None = None, subdirectory: str = SOCKETS_DIRECTORY_NAME
    ) -> None:
        """Open `path / subdirectory`. Raises FileNotFoundError if no supervisor has created it."""
        self.path = path
        self._group_id = _resolve_group_id(group)
        try:
            self._fd = os.open(path / subdirectory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except PermissionError:
            raise _make_permission_error(path, subdirectory) from None
        except NotADirectoryError as error:
            raise TasktapError(f"cannot use the run directory {path}: {error.strerror}") from None
        # Any user can create the default path in /tmp, and could then impersonate the supervisor.
        if path == get_default_run_directory():
            self._require_owner()

    @classmethod
    @contextlib.contextmanager
    def acquire_lock(cls, path: Path, group: str | None) -> Iterator[Self]:
        """Lock `path` for one supervisor. On exit, remove the sockets, and `path` if this call created it."""
        is_new = not path.exists()
        try:
            directory = cls._create_and_lock(path, group)
        except OSError as error:
            raise TasktapError(f"cannot use the run directory {path}: {error.strerror}") from None
        try:
            if is_new:
                # Regardless of the umask, group members must be able to traverse it, and only the owner may
                # write.
                path.chmod(0o755)
            directory._remove_files()
            directory._set_permissions(".", 0o700, 0o750)
            yield directory
        finally:
            with contextlib.suppress(OSError):
                directory._remove_files()
                (path / SOCKETS_DIRECTORY_NAME).rmdir()
                if is_new:
                    path.rmdir()
            directory.close()

    def get_socket_address(self, name: str) -> str:
        return f"ipc://{self._get_descriptor_path(name)}"

    def bind_socket(self, zmq_socket: zmq.Socket[bytes], name: str) -> None:
        try:
            zmq_socket.bind(self.get_socket_address(name))
        except zmq.ZMQError as error:
            socket_path = self.path / SOCKETS_DIRECTORY_NAME / name
            raise TasktapError(f"cannot listen on {socket_path}: {os.strerror(error.errno or 0)}") from None
        self._set_permissions(name, 0o600, 0o660)

    def create_publisher(self, context: zmq.Context[zmq.Socket[bytes]], name: str) -> zmq.Socket[bytes]:
        publisher = context.socket(zmq.PUB)
        publisher.setsockopt(zmq.SNDHWM, limits.MAX_QUEUED_MESSAGES)
        publisher.setsockopt(zmq.SNDBUF, _SEND_BUFFER_BYTES)
        publisher.setsockopt(zmq.MAXMSGSIZE, limits.MAX_REQUEST_BYTES)
        self.bind_socket(publisher, name)
        return publisher

    def listen_for_feeds(self, group: str | None) -> socket.socket:
        try:
            (self.path / FEED_DIRECTORY_NAME).mkdir(0o700, exist_ok=True)
            with contextlib.closing(RunDirectory(self.path, group, FEED_DIRECTORY_NAME)) as feed_directory:
                feed_directory._require_owner()
                feed_directory._remove_files()
                feed_directory._set_permissions(".", 0o700, 0o750)
                listener = _create_feed_socket()
                listener.bind(feed_directory._get_descriptor_path(FEED_SOCKET_NAME))
                feed_directory._set_permissions(FEED_SOCKET_NAME, 0o600, 0o660)
        except OSError as error:
            raise TasktapError(
                f"cannot listen in {self.path / FEED_DIRECTORY_NAME}: {error.strerror}"
            ) from None
        listener.listen(FEED_LISTEN_BACKLOG)
        return listener

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = -1

    @classmethod
    def _create_and_lock(cls, path: Path, group: str | None) -> Self:
        _resolve_group_id(group)  # Reject an invalid group before creating any directory.
        while True:
            (path / SOCKETS_DIRECTORY_NAME).mkdir(0o700, parents=True, exist_ok=True)
            directory = cls(path, group)
            directory._require_owner()
            try:
                fcntl.flock(directory._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                directory.close()
                raise TasktapError(
                    f"a supervisor is already running in {path}; choose another --dir"
                ) from None
            # With no links, the previous supervisor removed the directory after it was opened here, so retry.
            if os.fstat(directory._fd).st_nlink:
                return directory
            directory.close()

    def _get_descriptor_path(self, name: str) -> str:
        return f"/proc/self/fd/{self._fd}/{name}"

    def _require_owner(self) -> None:
        if os.fstat(self._fd).st_uid != os.geteuid():
            self.close()
            raise TasktapError(f"the run directory {self.path} belongs to another user")

    def _set_permissions(self, name: str, private_mode: int, group_mode: int) -> None:
        if self._group_id is not None:
            os.chown(name, -1, self._group_id, dir_fd=self._fd)
        os.chmod(name, private_mode if self._group_id is None else group_mode, dir_fd=self._fd)

    def _remove_files(self) -> None:
        for name in os.listdir(self._fd):  # noqa: PTH208
            with contextlib.suppress(IsADirectoryError):
                os.unlink(name, dir_fd=self._fd)


def connect_to_feed(path: Path) -> socket.socket:
    """Return a non-blocking connection to the feed socket of the run directory `path`.

    Raises BlockingIOError if the listen backlog is full, and another OSError if no supervisor is listening.
    """
    with (
        contextlib.closing(RunDirectory(path, None, FEED_DIRECTORY_NAME)) as feed_directory,
        contextlib.ExitStack() as cleanup,
    ):
        connection = cleanup.enter_context(_create_feed_socket())
        try:
            connection.connect(feed_directory._get_descriptor_path(FEED_SOCKET_NAME))
        except PermissionError:
            raise _make_permission_error(path, FEED_DIRECTORY_NAME) from None
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        cleanup.pop_all()
    return connection


def _make_permission_error(path: Path, subdirectory: str) -> TasktapError:
    option = "--feed-group" if subdirectory == FEED_DIRECTORY_NAME else "--group"
    return TasktapError(
        f"cannot use the run directory {path}: Permission denied for uid {os.geteuid()}; a supervisor admits "
        f"other users only with `tasktap run {option} GROUP`, if they are in that group"
    )


def _create_feed_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _resolve_group_id(group: str | None) -> int | None:
    if group is None:
        return None
    try:
        group_id = grp.getgrnam(group).gr_gid
    except KeyError:
        raise TasktapError(f"there is no group called {group!r}") from None
    if os.geteuid() and group_id not in (os.getegid(), *os.getgroups()):
        raise TasktapError(f"you are not in the group {group!r}")
    return group_id
