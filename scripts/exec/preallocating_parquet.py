"""A Parquet writer whose file stays readable when the disk fills.

Parquet is unreadable without its footer, so disk space for each row group and for its share of the footer is
allocated before the row group is written.
"""

import os
from typing import Any, BinaryIO

import pyarrow as pa

from tasktap.schemas.tables import ARROW_TASK_SCHEMA
from tasktap.scripts.exec.output_progress import OutputProgress
from tasktap.workers.export.parquet import ParquetWriter, open_parquet_writer

MIN_GROUP_ROWS = 64  # A row group that does not fit is halved down to this size.
_OFFSET_GROWTH_BYTES = 1024  # Per row group: the footer's varint offsets are longer in a longer file.


class PreallocatingParquetWriter(ParquetWriter):
    def __init__(self, file: BinaryIO, progress: OutputProgress) -> None:
        super().__init__(file)
        self._writer = _PreallocatingTableWriter(self._writer, file, progress)


class _PreallocatingTableWriter:
    """Wraps a `pyarrow.parquet.ParquetWriter`."""

    def __init__(self, writer: Any, file: BinaryIO, progress: OutputProgress) -> None:
        self._writer = writer
        self._file = file
        self._progress = progress
        self._allocated_bytes = file.tell()
        self._has_rows = False

    def write_table(self, table: Any) -> None:
        """Write as many rows as fit, and raise OSError if any do not."""
        group_row_count = len(table)
        while len(table):
            group = table.slice(0, group_row_count)
            try:
                self._allocate_disk_space(_measure_encoded_bytes(group) + _OFFSET_GROWTH_BYTES)
            except OSError:
                if len(group) <= MIN_GROUP_ROWS:
                    raise
                group_row_count = len(group) // 2
                continue
            self._writer.write_table(group)
            self._has_rows = True
            table = table.slice(len(group))

    def close(self) -> None:
        self._writer.close()
        self._progress.set_complete_bytes(self._file.truncate(), has_rows=self._has_rows)

    def _allocate_disk_space(self, byte_count: int) -> None:
        try:
            os.posix_fallocate(self._file.fileno(), self._allocated_bytes, byte_count)
        except OSError:
            self._file.truncate(self._allocated_bytes)  # A failed call may keep part of the space.
            raise
        self._allocated_bytes += byte_count


def _measure_encoded_bytes(table: Any) -> int:
    """Return the size of a Parquet file that holds only `table`."""
    sink = pa.MockOutputStream()
    with open_parquet_writer(sink, ARROW_TASK_SCHEMA) as writer:
        writer.write_table(table)
    return int(sink.size())
