"""A command's output file: format selection, task filtering and atomic replacement of the target."""

import contextlib
import itertools
import os
import secrets
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tasktap.client.batch import TaskBatch
from tasktap.client.event_types import Event
from tasktap.schemas.devices import DeviceId, identify_device
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import ChannelOpened, Gap
from tasktap.schemas.limits import MIB
from tasktap.scripts.task_selection import TaskSelection
from tasktap.scripts.terminal import print_message
from tasktap.util.formatting import describe_gap, format_count
from tasktap.util.gap_totals import GapTotals
from tasktap.workers.export.registry import EXPORT_SUFFIXES, ExportWriter, create_export_writer

SELECT_ALL = TaskSelection()
STDOUT_NAME = "-"
MAX_PAGE_CACHE_BYTES = 32 * MIB


class TaskOutputFile:
    """Call `add_event` inside `with output.open_for_writing()`, and `print_summary` afterwards."""

    def __init__(self, name: str, selection: TaskSelection = SELECT_ALL) -> None:
        self._suffix = ".csv" if name == STDOUT_NAME else Path(name).suffix.lower()
        if self._suffix not in EXPORT_SUFFIXES:
            raise TasktapError(
                f"the output {name!r} must end in {', '.join(EXPORT_SUFFIXES)}, or be - for CSV"
            )
        self.name = name
        self.selection = selection
        self.is_terminal = name == STDOUT_NAME and sys.stdout.isatty()
        self.task_count = 0
        self.subtask_count = 0
        self._sources_by_channel: dict[int, str] = {}
        self._device_ids_by_channel: dict[int, DeviceId] = {}
        self._gap_totals = GapTotals()
        self._temporary_files: list[TemporaryOutputFile] = []
        self._writer: ExportWriter | None = None

    @contextlib.contextmanager
    def open_for_writing(self) -> Iterator[None]:
        """Write to temporary files in the target's directory, and rename them only if the block succeeds."""
        try:
            # Standard output is opened at the first row, so that an early failure prints no CSV header.
            if self.name != STDOUT_NAME:
                with self._translate_write_errors():
                    self._open_writer()
            yield
            with self._translate_write_errors():
                self._commit_files()
        finally:
            if self._writer:
                # Otherwise Arrow's finalizer would close the writer after the file has been closed.
                with contextlib.suppress(OSError):
                    self._writer.close()
            self._discard_temporary_files()

    def add_event(self, event: Event) -> None:
        match event:
            case TaskBatch():
                self._sources_by_channel[event.channel] = event.source
                self._device_ids_by_channel[event.channel] = event.device_id
                if batch := self.selection.filter_batch(event):
                    with self._translate_write_errors():
                        self._open_writer().write(batch)
                    if self._temporary_files:
                        self._temporary_files[-1].release_page_cache()
                    self.task_count += len(batch)
                    self.subtask_count += len(batch.to_numpy()) - len(batch)
            case ChannelOpened():
                self._sources_by_channel[event.channel] = event.source
                self._device_ids_by_channel[event.channel] = identify_device(event.device, event.job)
            case Gap() if self.selection.has_device(event.device):
                self._gap_totals.add_gap(event)

    def flush_stdout(self) -> None:
        """Write buffered rows if the output is standard output."""
        if self.name == STDOUT_NAME and self._writer:
            with self._translate_write_errors():
                self._writer.flush()

    def print_summary(self, empty_message: str | None = None) -> None:
        """Print the gaps. Print the row counts on a terminal, or if the output is empty or has parts."""
        device_counts_by_number = Counter(
            device_id.number for device_id in set(self._device_ids_by_channel.values())
        )
        for gap in self._gap_totals:
            device_id = self._device_ids_by_channel.get(gap.channel)
            label = device_id.label if device_id and device_counts_by_number[device_id.number] > 1 else None
            print_message(describe_gap(gap, self._sources_by_channel.get(gap.channel), label))
        part_count = len(self._temporary_files)
        if not self.task_count and empty_message:
            print_message(empty_message)
        elif not self.task_count and self.selection != SELECT_ALL:
            print_message("no task matches the selected devices and time range")
        elif part_count > 1 or (part_count and sys.stderr.isatty()):
            destination = self.name
            if part_count > 1:
                last_path = get_part_path(self.name, part_count)
                destination = f"{part_count} files, from {self.name} to {last_path}"
            tasks_text = format_count(self.task_count, "tasks")
            subtasks_text = format_count(self.subtask_count, "subtasks")
            print_message(f"wrote {tasks_text} and {subtasks_text} to {destination}")

    def _open_writer(self) -> ExportWriter:
        if self._writer is None:
            file = sys.stdout.buffer if self.name == STDOUT_NAME else self._open_next_part()
            self._writer = self._create_writer(file)
        return self._writer

    def _create_writer(self, file: BinaryIO) -> ExportWriter:
        return create_export_writer(self._suffix, file, self._open_next_part)

    def _create_temporary_file(self, target: Path) -> TemporaryOutputFile:
        path = target.with_name(f".tasktap-{secrets.token_hex(4)}.part")
        return TemporaryOutputFile(target=target, path=path, file=path.open("xb"))

    def _discard_temporary_files(self) -> None:
        for temporary_file in self._temporary_files:
            temporary_file.discard()

    def _open_next_part(self) -> BinaryIO:
        if self._temporary_files:
            self._temporary_files[-1].file.close()
        name = get_part_path(self.name, len(self._temporary_files) + 1)
        target = resolve_target(name)
        if target.exists() and not target.is_file():
            raise TasktapError(f"{name}: this is not a plain file; for a pipe, use -o -")
        temporary_file = self._create_temporary_file(target)
        self._temporary_files.append(temporary_file)
        if temporary_file.target.exists():
            temporary_file.path.chmod(temporary_file.target.stat().st_mode)
        return temporary_file.file

    def _commit_files(self) -> None:
        writer = self._open_writer()
        writer.flush()
        self._writer = None  # A failed `close` must not be repeated.
        writer.close()
        if self.name == STDOUT_NAME:
            return
        self._temporary_files[-1].file.close()
        # The first part is renamed last, so that its presence implies that all parts are complete.
        for temporary_file in reversed(self._temporary_files):
            temporary_file.path.replace(temporary_file.target)
        remove_stale_parts(self.name, len(self._temporary_files))

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise  # A reader such as `head` has exited, which needs no message.
        except OSError as error:
            name = "to standard output" if self.name == STDOUT_NAME else self.name
            raise TasktapError(f"cannot write {name}: {error.strerror or error}") from None


def get_part_path(name: str, number: int) -> Path:
    """Return the path of part `number`, counted from 1, of the output called `name`."""
    path = Path(name)
    return path if number == 1 else path.with_suffix(f".part{number}{path.suffix}")


def resolve_target(path: Path) -> Path:
    return Path(os.path.realpath(path))


def remove_stale_parts(name: str, part_count: int) -> None:
    """Remove the parts after `part_count`, which an earlier and longer trace called `name` has left."""
    if Path(name).suffix.lower() == ".pftrace":
        later_paths = (get_part_path(name, number) for number in itertools.count(part_count + 1))
        for path in itertools.takewhile(Path.is_file, later_paths):
            path.unlink()


class TemporaryOutputFile:
    """An open `file` at `path`, which replaces `target` when it is complete."""

    def __init__(self, *, target: Path, path: Path, file: BinaryIO) -> None:
        self.target = target
        self.path = path
        self.file = file
        self._evicted_bytes = 0
        self._eviction_thread = threading.Thread()

    def release_page_cache(self) -> None:
        """Evict the file from the page cache after every `MAX_PAGE_CACHE_BYTES`, so that pages are reused.

        Gigabytes of new pages would evict a job's files, and allocating them can cost more than formatting
        the rows. Eviction runs in a thread, so a slow disk does not block the export.
        """
        is_due = self.file.tell() >= self._evicted_bytes + MAX_PAGE_CACHE_BYTES
        if is_due and not self._eviction_thread.is_alive():
            self._evicted_bytes = self.file.tell()
            self._eviction_thread = threading.Thread(
                target=_evict_pages, args=(os.dup(self.file.fileno()),), daemon=True
            )
            self._eviction_thread.start()

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Closing flushes, which fails again if the disk is full.
            self.file.close()


def _evict_pages(fd: int) -> None:
    """Start writeback of the dirty pages of `fd`, drop its clean pages, and close it."""
    with contextlib.suppress(OSError):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(fd)
