"""Writes a file so that readers see either all of it or none of it."""

import os
from collections.abc import Buffer, Callable
from pathlib import Path


def write_file_atomically(
    path: Path,
    content: Buffer,
    *,
    temporary_path: Path,
    fsync: bool,
    mode: int = 0o666,
    before_rename: Callable[[Path], None] | None = None,
) -> None:
    """Write `content` to `temporary_path`, then rename that to `path`. On failure, `path` is unchanged.

    `temporary_path` must be on the file system of `path`, and have no other writer. It is created with `mode`
    (less the umask), replacing any file that a killed process left there. Without `fsync`, a power failure
    can leave `path` without its content. `before_rename` is called with the complete temporary file.
    """
    try:
        temporary_path.unlink(missing_ok=True)
        with os.fdopen(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            if fsync:
                file.flush()
                os.fsync(file.fileno())
        if before_rename:
            before_rename(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
