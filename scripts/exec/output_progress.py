"""Tracks how much of the output of `exec -o` is complete, in memory that outlives the capture process."""

import mmap
import secrets
from pathlib import Path

# Indexes of the int64 fields in the shared memory.
_PART_COUNT = 0
_COMPLETE_BYTES = 1
_HAS_ROWS = 2
_SHARED_MEMORY_BYTES = 3 * 8


class OutputProgress:
    """Create it before the fork. The capture process writes it, and its parent reads it afterwards."""

    def __init__(self) -> None:
        self._random_id = secrets.token_hex(4)
        self._fields = memoryview(mmap.mmap(-1, _SHARED_MEMORY_BYTES)).cast("q")

    @property
    def part_count(self) -> int:
        return self._fields[_PART_COUNT]

    @property
    def complete_bytes(self) -> int:
        """The length of the last part's longest prefix that is a valid file."""
        return self._fields[_COMPLETE_BYTES]

    @property
    def has_rows(self) -> bool:
        return bool(self._fields[_HAS_ROWS])

    def get_temporary_path(self, target: Path, part_number: int) -> Path:
        return target.with_name(f".tasktap-{self._random_id}-{part_number}.part")

    def start_part(self) -> None:
        self._fields[_COMPLETE_BYTES] = 0
        self._fields[_PART_COUNT] += 1

    def set_complete_bytes(self, byte_count: int, *, has_rows: bool) -> None:
        self._fields[_COMPLETE_BYTES] = byte_count
        if has_rows:
            self._fields[_HAS_ROWS] = 1
