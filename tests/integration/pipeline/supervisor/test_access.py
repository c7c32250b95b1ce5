"""Which local users can reach a supervisor."""

import contextlib
import grp
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import tasktap

from support.cli_processes import list_session_pids, run_tasktap, start_supervisor, wait_until
from support.peers import (
    LOW_RATE_SOURCE,
    DeliveryCounter,
    count_published_tasks,
)

NOBODY_UID = 65534
# The script imports before it changes user, because that user may be unable to read the interpreter's files.
ACCESS_SCRIPT = """
import json, os, socket, sys
from tasktap import *

directory, uid, *groups = sys.argv[1:]
os.setgroups(list(map(int, groups)))
os.setgid(int(uid) - 1)
os.setuid(int(uid))

def read_batch():
    with subscribe(directory) as events:
        next(event for event in events if isinstance(event, TaskBatch))

def connect_socket(name):
    socket.socket(socket.AF_UNIX).connect(f"{directory}/tasktap.sockets/{name}")

def get_outcome(action, *arguments):
    try:
        action(*arguments)
    except (TasktapError, OSError) as error:
        return str(error).rpartition(": ")[2].rpartition("] ")[2]
    return "ok"

print(json.dumps({
    "use": [get_outcome(read_batch), get_outcome(status, directory), get_outcome(scale, 2, directory)]
    + [get_outcome(connect_socket, name) for name in ("control", "events", "worker-0", "worker-1")],
    "write": [get_outcome(os.mkdir, f"{directory}/{name}") == "ok" for name in ("x", "tasktap.sockets/x")],
}))
"""


@pytest.fixture
def public_run_directory():
    """A run directory whose parents every user can traverse."""
    if os.geteuid():
        pytest.skip("needs root, to act as other users")
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        Path(parent).chmod(0o755)
        yield Path(parent) / "run"


def try_access_as_other_user(directory, *groups):
    """Return the outcome of each access to the run, as an unprivileged user in `groups`."""
    arguments = [sys.executable, "-c", ACCESS_SCRIPT, directory, str(NOBODY_UID), *map(str, groups)]
    return json.loads(subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout)


PERMISSION_ERROR = (
    f"Permission denied for uid {NOBODY_UID}; a supervisor admits other users only with "
    "`tasktap run --group GROUP`, if they are in that group"
)
ACCESS_DENIED = {"use": [PERMISSION_ERROR] * 3 + ["Permission denied"] * 4, "write": [False, False]}


def test_other_user_is_denied_by_default(public_run_directory):
    with start_supervisor(public_run_directory, LOW_RATE_SOURCE, umask=0):
        wait_until(lambda: count_published_tasks(public_run_directory))
        assert try_access_as_other_user(public_run_directory, os.getegid()) == ACCESS_DENIED


def test_group_option_admits_only_members(public_run_directory):
    group = next(group for group in grp.getgrall() if 0 < group.gr_gid < NOBODY_UID - 1)
    with start_supervisor(public_run_directory, LOW_RATE_SOURCE, f"--group={group.gr_name}", umask=0o077):
        wait_until(lambda: count_published_tasks(public_run_directory))
        assert try_access_as_other_user(public_run_directory) == ACCESS_DENIED
        assert try_access_as_other_user(public_run_directory, group.gr_gid) == {
            "use": ["ok"] * 7,
            "write": [False, False],
        }


def test_directory_owned_by_other_user_is_refused(public_run_directory):
    (public_run_directory / "tasktap.sockets").mkdir(parents=True)
    os.chown(public_run_directory / "tasktap.sockets", NOBODY_UID, NOBODY_UID)
    result = run_tasktap("run", LOW_RATE_SOURCE, "--dir", public_run_directory)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "belongs to another user" in result.stderr


def test_unknown_group_is_reported_and_leaves_no_directory(run_directory):
    result = run_tasktap("run", LOW_RATE_SOURCE, "--dir", run_directory, "--group=no-such-group")
    assert (result.returncode, run_directory.exists()) == (1, False)
    assert "there is no group called 'no-such-group'" in result.stderr


def test_default_run_listens_only_on_unix_sockets_in_private_directories(run_directory):
    with start_supervisor(run_directory, LOW_RATE_SOURCE, umask=0) as process:
        wait_until(lambda: count_published_tasks(run_directory))
        pid_by_socket_inode = {}
        for pid in list_session_pids(process):
            for fd in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if match := re.fullmatch(r"socket:\[(\d+)]", str(fd.readlink())):
                        pid_by_socket_inode[match[1]] = pid

        def list_run_sockets(table, inode_column):
            rows = map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
            return [row for row in rows if row[inode_column] in pid_by_socket_inode]

        for table in Path("/proc/net").glob("[tu][cd]p*"):
            assert list_run_sockets(table.name, inode_column=9) == []
        listening_sockets = []
        for _, _, _, flags, _, _, inode, *paths in list_run_sockets("unix", inode_column=6):
            if flags == "00010000":  # __SO_ACCEPTCON
                listening_sockets.append((pid_by_socket_inode[inode], paths[0]))
        assert len(listening_sockets) >= 3
        for pid, path in listening_sockets:
            assert not path.startswith("@")  # An abstract socket has no permissions.
            assert Path(path.replace("/self/", f"/{pid}/")).parent.stat().st_mode & 0o077 == 0


def test_run_directory_longer_than_socket_path_limit_works(tmp_path):
    directory = tmp_path / ("目录 " * 30)
    with start_supervisor(directory, "synthetic:tasks=100", "--wait-for=1") as process:
        assert DeliveryCounter(tasktap.subscribe(directory)).delivered == {1: 100}
        assert (process.wait(), directory.exists()) == (0, False)
