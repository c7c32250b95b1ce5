"""Selects the export writer for a file suffix. The imports are lazy: they load Numba or pyarrow."""

from collections.abc import Callable
from typing import BinaryIO, Protocol

from tasktap.client.batch import TaskBatch
lazy from tasktap.workers.export.csv_jsonl import CsvWriter, JsonLinesWriter
lazy from tasktap.workers.export.parquet import ParquetWriter
lazy from tasktap.workers.export.perfetto import PerfettoWriter

type NextFileOpener = Callable[[], BinaryIO]  # For a format that splits large output.


class ExportWriter(Protocol):
    def write(self, batch: TaskBatch) -> None:
        """Write `batch`. The writer may buffer some of its rows."""

    def flush(self) -> None:
        """Write the buffered rows."""

    def close(self) -> None:
        """Finish the format, and discard the buffered rows. The file stays open."""


EXPORT_SUFFIXES = (".csv", ".jsonl", ".parquet", ".pftrace")


def create_export_writer(suffix: str, file: BinaryIO, open_next_file: NextFileOpener) -> ExportWriter:
    if suffix == ".pftrace":
        return PerfettoWriter(file, open_next_file)
    if suffix == ".parquet":
        return ParquetWriter(file)
    if suffix == ".csv":
        return CsvWriter(file)
    return JsonLinesWriter(file)
