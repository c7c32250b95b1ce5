"""Real write failures: a small tmpfs in a private mount namespace, and the file size limit."""

import contextlib
import errno
import resource
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest


class SmallDisk(NamedTuple):
    path: Path  # The mount point, as any process can reach it.
    inner_path: Path  # The mount point for a command that starts with `command_prefix`.
    command_prefix: list[str]

    def fill(self):
        with (self.path / "filler").open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 16))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self):
        (self.path / "filler").unlink()


@contextlib.contextmanager
def mount_small_disk(mount_point, size_bytes):
    mount_point.mkdir()
    script = f'mount -t tmpfs -o size={size_bytes} tmpfs "$0" && echo mounted && read -r _'
    arguments = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, mount_point]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            pytest.skip("needs user namespaces, to mount a tmpfs")
        yield SmallDisk(
            path=Path(f"/proc/{process.pid}/root{mount_point}"),
            inner_path=mount_point,
            command_prefix=[
                "nsenter",
                f"--target={process.pid}",
                "--user",
                "--mount",
                "--preserve-credentials",
            ],
        )


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Make this process's writes fail beyond `max_bytes` of any file."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
