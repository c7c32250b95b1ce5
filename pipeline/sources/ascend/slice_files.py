"""Lists and reads the slice files in a capture's data directory.

A series is stored as `<series name>.slice_<number>`. When the collector closes a slice, it writes the slice's
size to a file of the same name plus `.done`.
"""

import contextlib
import functools
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tasktap.schemas.errors import TasktapError

_SLICE_NAME_PATTERN = re.compile(r"(?!hwts\.log\.)(.+)\.slice_(0|[1-9][0-9]{0,8})")
_OLD_HWTS_SLICE_NAME_PATTERN = re.compile(r"hwts\.log\.data\..+\.([0-9]+)\.(?:slice_)?([0-9]{1,9})")
_FILE_SIZE_PATTERN = re.compile(rb"filesize:([0-9]{1,12})(?![0-9])")
_MAX_DONE_FILE_BYTES = 256


class SliceName(NamedTuple):
    series_name: str
    number: int


class SliceFile(NamedTuple):
    """One slice. `path` or `done_path` is empty if that file does not exist."""

    path: str
    size_bytes: int
    done_path: str
    preceding_deleted_count: int  # Slices directly before this one of which neither file exists.

    def read_closed_size(self) -> int:
        """Return the slice's size in bytes when the collector closed it, or 0 if that is unknown."""
        return read_done_file_size(self.done_path) if self.done_path else 0


class SliceListing:
    """A snapshot of the slices in `directory`. Any series may be absent, and so may the directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # Both are indexed by series name and then by slice number.
        self._entries = defaultdict[str, dict[int, os.DirEntry[str]]](dict)
        self._done_paths = defaultdict[str, dict[int, str]](dict)
        with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
            for entry in entries:
                slice_name = parse_slice_name(entry.name.removesuffix(".done"))
                if slice_name is None:
                    continue
                if not entry.name.endswith(".done"):
                    self._entries[slice_name.series_name][slice_name.number] = entry
                elif entry.is_file():
                    self._done_paths[slice_name.series_name][slice_name.number] = entry.path

    def list_files(self, series_name: str) -> list[os.DirEntry[str]]:
        """Return the slice files that exist, in numeric order."""
        return [entry for _, entry in sorted(self._entries[series_name].items())]

    def get_series_bytes(self, series_name: str) -> int:
        return sum(entry.stat().st_size for entry in self._entries[series_name].values())

    def list_slices(self, series_name: str) -> list[SliceFile]:
        """Return the slices in numeric order, including those of which only the `.done` file exists."""
        entries = self._entries[series_name]
        done_paths = self._done_paths[series_name]
        slices = []
        expected_number = 0
        for number in sorted(entries.keys() | done_paths.keys()):
            entry = entries.get(number)
            slice_file = SliceFile(
                path=entry.path if entry else "",
                size_bytes=entry.stat().st_size if entry else 0,
                done_path=done_paths.get(number, ""),
                preceding_deleted_count=number - expected_number,
            )
            slices.append(slice_file)
            expected_number = number + 1
        return slices


@functools.lru_cache(maxsize=4096)  # The host's directory is listed once for each device.
def parse_slice_name(file_name: str) -> SliceName | None:
    """Return the series and number of `file_name`, or None if it does not name a slice."""
    if match := _SLICE_NAME_PATTERN.fullmatch(file_name):
        return SliceName(match[1], int(match[2]))
    if match := _OLD_HWTS_SLICE_NAME_PATTERN.fullmatch(file_name):
        return SliceName(f"hwts.data.{match[1]}", int(match[2]))
    return None


def read_done_file_size(done_path: str | Path) -> int:
    """Return the size in bytes that a `.done` file states, or 0 if the file is missing or unreadable."""
    try:
        fd = os.open(done_path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            match = _FILE_SIZE_PATTERN.search(os.read(fd, _MAX_DONE_FILE_BYTES))
        finally:
            os.close(fd)
    except OSError:  # The slice itself may still be readable.
        return 0
    return int(match[1]) if match else 0


def read_exact_bytes(path: str | Path, offset: int, buffer: np.ndarray) -> None:
    """Fill `buffer` from `offset` in the file, or raise `TasktapError` if the file is too short."""
    # With mmap, a file that shrinks would kill the process with SIGBUS.
    fd = os.open(path, os.O_RDONLY)
    try:
        if os.preadv(fd, [buffer.data], offset) < len(buffer):
            raise TasktapError(f"{path}: the file shrank while it was being read")
    finally:
        os.close(fd)
