"""The output file of `exec -o`. A job cannot be replayed, so its complete rows survive a failure."""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast, override

from tasktap.client.batch import TaskBatch
from tasktap.client.event_types import Event
from tasktap.scripts.exec.output_progress import OutputProgress
from tasktap.scripts.output_file import (
    TaskOutputFile,
    TemporaryOutputFile,
    get_part_path,
    remove_stale_parts,
    resolve_target,
)
from tasktap.workers.export.registry import ExportWriter
lazy from tasktap.scripts.exec.preallocating_parquet import PreallocatingParquetWriter


class JobOutputFile(TaskOutputFile):
    """After an error it leaves its temporary files, for `keep_partial_output` or `discard_output`."""

    def __init__(self, name: str, progress: OutputProgress) -> None:
        super().__init__(name)
        self._progress = progress
        self._may_have_rows = False

    @override
    def add_event(self, event: Event) -> None:
        # A trace's track descriptors are written before its first rows, by separate writes.
        if isinstance(event, TaskBatch) and self._suffix != ".pftrace":
            self._may_have_rows = True
        super().add_event(event)
        if self.task_count and not self._may_have_rows:
            self._may_have_rows = True
            self._record_complete_bytes(self._progress.complete_bytes)

    def flush_rows(self) -> None:
        """Write buffered rows, so that they survive a kill. Parquet has no valid prefix, so it is skipped."""
        if self._writer and self._suffix != ".parquet":
            with self._translate_write_errors():
                self._writer.flush()

    @override
    def _create_temporary_file(self, target: Path) -> TemporaryOutputFile:
        self._progress.start_part()
        path = self._progress.get_temporary_path(target, self._progress.part_count)
        file = _TrackedFile(path, self._suffix, self._record_complete_bytes)
        return TemporaryOutputFile(target=target, path=path, file=cast(BinaryIO, file))

    @override
    def _create_writer(self, file: BinaryIO) -> ExportWriter:
        if self._suffix != ".parquet":
            return super()._create_writer(file)
        return PreallocatingParquetWriter(file, self._progress)

    @override
    def _discard_temporary_files(self) -> None:
        for temporary_file in self._temporary_files:
            with contextlib.suppress(OSError):
                temporary_file.file.close()

    def _record_complete_bytes(self, byte_count: int) -> None:
        if self._suffix != ".parquet":
            self._progress.set_complete_bytes(byte_count, has_rows=self._may_have_rows)


class _TrackedFile(io.FileIO):
    """An unbuffered file. Each `write` has complete rows, and `on_complete` receives their end offset."""

    def __init__(self, path: Path, suffix: str, on_complete: Callable[[int], None]) -> None:
        super().__init__(path, "x+")
        self._suffix = suffix
        self._on_complete = on_complete

    @override
    def write(self, data: Any, /) -> int:
        view = memoryview(data).cast("B")
        start_offset = self.tell()
        written_bytes = 0
        try:
            while written_bytes < len(view):
                written_bytes += super().write(view[written_bytes:])
        except OSError:
            if byte_count := _measure_complete_lines(bytes(view[:written_bytes]), self._suffix):
                self._on_complete(start_offset + byte_count)
            raise
        self._on_complete(start_offset + written_bytes)
        return written_bytes


def _measure_complete_lines(data: bytes, suffix: str) -> int:
    """Return the length of the complete rows at the start of `data`, or 0 if the format has no lines."""
    if suffix not in (".csv", ".jsonl"):
        return 0
    end_offset = data.rfind(b"\n") + 1
    if suffix == ".csv":
        # A newline that follows an odd number of quotes is inside a field.
        quote_count = data.count(b'"', 0, end_offset)
        while quote_count % 2:
            line_start = data.rfind(b"\n", 0, end_offset - 1) + 1
            quote_count -= data.count(b'"', line_start, end_offset)
            end_offset = line_start
    return end_offset


def keep_partial_output(name: str, progress: OutputProgress) -> str:
    """Move the complete rows to `name`, and return a message with the outcome."""
    if not progress.has_rows:
        discard_output(name, progress)
        return f"no row could be kept, so {name} was not written"
    parts = _list_parts(name, progress)
    try:
        last_path, _ = parts[-1]
        if not progress.complete_bytes:
            parts.pop()
            last_path.unlink(missing_ok=True)
        elif last_path.exists():  # Otherwise the capture process was killed after it renamed the file.
            os.truncate(last_path, progress.complete_bytes)
        for path, target in reversed(parts):
            if path.exists() or not target.exists():
                path.replace(target)
        remove_stale_parts(name, len(parts))
    except OSError as error:
        return f"cannot keep the rows in {error.filename}: {error.strerror}"
    return f"{name} is incomplete, and has only the rows from before the failure"


def discard_output(name: str, progress: OutputProgress) -> None:
    for path, _ in _list_parts(name, progress):
        with contextlib.suppress(OSError):
            path.unlink()


def _list_parts(name: str, progress: OutputProgress) -> list[tuple[Path, Path]]:
    """Return the temporary path and the target of each part."""
    part_numbers = range(1, progress.part_count + 1)
    targets = {part_number: resolve_target(get_part_path(name, part_number)) for part_number in part_numbers}
    return [
        (progress.get_temporary_path(target, part_number), target) for part_number, target in targets.items()
    ]
