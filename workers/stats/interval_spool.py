"""Spools task intervals to a temporary file, and returns them in an order that keeps a timeline exact."""

import itertools
import tempfile
from collections.abc import Iterator

import numpy as np

from tasktap.jit.compiler import Array, kernel, make_array_type
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.wire import NO_SUBTASK, ROW_DTYPE
from tasktap.shm.memory import view_as_bytes
from tasktap.workers.stats.row_counts import READONLY_ROWS_TYPE, is_timed_task

_INTERVAL_DTYPE = np.dtype([("start_ns", "i8"), ("end_ns", "i8"), ("kind", "u1")])
_MAX_CHUNK_ROWS = 4096


@kernel(READONLY_ROWS_TYPE, make_array_type(_INTERVAL_DTYPE))
def _extract_intervals(rows: Array, intervals: Array) -> int:
    """Copy the timed tasks of `rows` to `intervals`, and return their count."""
    interval_count = 0
    for row in rows:
        if is_timed_task(row):
            interval = intervals[interval_count]
            interval["start_ns"] = row["start_ns"]
            interval["end_ns"] = row["end_ns"]
            interval["kind"] = row["kind"]
            interval_count += 1
    return interval_count


class IntervalSpool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # Each is (earliest start_ns, file offset, size in bytes).
        self._chunks_by_channel: dict[int, list[tuple[int, int, int]]] = {}

    def add_rows(self, rows: Array, channel: int) -> None:
        chunks = self._chunks_by_channel.setdefault(channel, [])
        intervals = np.empty(len(rows), _INTERVAL_DTYPE)
        intervals = intervals[: _extract_intervals(rows, intervals)]
        for first_index in range(0, len(intervals), _MAX_CHUNK_ROWS):
            chunk = intervals[first_index : first_index + _MAX_CHUNK_ROWS]
            chunks.append((int(chunk["start_ns"].min()), self._file.tell(), chunk.nbytes))
            unwritten_bytes = view_as_bytes(chunk)
            try:
                while unwritten_bytes:
                    unwritten_bytes = unwritten_bytes[self._file.write(unwritten_bytes) :]
            except OSError as error:
                raise TasktapError(f"cannot write in {tempfile.gettempdir()}: {error.strerror}") from None

    def remove_channel(self, channel: int) -> None:
        self._chunks_by_channel.pop(channel, None)

    def read_sorted_chunks(self) -> Iterator[Array]:
        """Yield rows that have only times and kinds, in chunks sorted by their earliest start."""
        for _, offset, size_bytes in sorted(itertools.chain.from_iterable(self._chunks_by_channel.values())):
            self._file.seek(offset)
            chunk = np.frombuffer(self._file.read(size_bytes), _INTERVAL_DTYPE)
            rows = np.zeros(len(chunk), ROW_DTYPE)
            rows[["start_ns", "end_ns", "kind"]] = chunk
            rows["subtask"] = NO_SUBTASK
            yield rows

    def close(self) -> None:
        self._file.close()
