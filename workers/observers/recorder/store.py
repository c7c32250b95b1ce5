"""Manages the directory of a recording, for its single writer.

Each file is written and synced under a hidden name and then renamed, so readers see only complete files. A
segment's events file is written first, so that no row is visible without its gaps. The tasks file, which
holds the recorder's position, commits the segment.
"""

import contextlib
import errno
import fcntl
import logging
import os
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from tasktap.recording import run_markers
from tasktap.recording.directory_format import (
    RecordingSegment,
    check_recording_version,
    is_recording_directory,
    list_segments,
    open_segment,
)
from tasktap.schemas import recording
from tasktap.schemas.control import SubscriberPosition
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.recording import EVENTS_TABLE, TASKS_TABLE
from tasktap.shm.memory import BytesLike
from tasktap.util.atomic_file import write_file_atomically

MAX_SEGMENTS = 50_000
# A file of this size is deleted if the disk is full at the end, so that the losses can still be recorded.
DISK_RESERVE_BYTES = 128 * 1024
_BLOCK_BYTES = 4096
_DIRECTORY_ENTRY_BYTES = 256
_FIXED_OVERHEAD_BYTES = DISK_RESERVE_BYTES + 16 * _BLOCK_BYTES  # All that is not in a segment.
_EMPTY_TABLE_FILE_NAME = "0000000000.parquet"  # A query of a directory with no file would fail.
_LOCK_FILE_NAME = ".lock"
_RESERVE_FILE_NAME = ".reserve"
_TEMPORARY_FILE_NAME = ".draft"
_logger = logging.getLogger("tasktap")


class _StoredSegment(NamedTuple):
    segment: RecordingSegment
    disk_bytes: int


class SegmentStore:
    """Adds segments to `directory`, and deletes the oldest to keep it within `capacity_bytes`."""

    def __init__(
        self,
        directory: Path,
        capacity_bytes: int,
        empty_tables: Mapping[str, BytesLike],
        encode_unclean_end: Callable[[str], BytesLike],
    ) -> None:
        """`encode_unclean_end` returns the events file that says that a given run ended uncleanly."""
        self.directory = directory
        self._max_segments_bytes = capacity_bytes - _FIXED_OVERHEAD_BYTES
        self._empty_tables = empty_tables
        self._encode_unclean_end = encode_unclean_end
        self._run_marker: BinaryIO | None = None
        self._used_bytes: int = 0
        self._highest_number: int = 0
        try:
            if is_recording_directory(directory):
                check_recording_version(directory)
            directory.mkdir(parents=True, exist_ok=True)
            self._lock_file = (directory / _LOCK_FILE_NAME).open("ab")
            try:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._lock_file.close()
                raise TasktapError(f"another run is recording to {directory}") from None
            self._initialize_directory()
        except OSError as error:
            raise TasktapError(f"cannot record to {directory}: {error.strerror}") from None

    @property
    def last_segment_number(self) -> int:
        return self._segments[-1].segment.number if self._segments else 0

    def close(self) -> None:
        if self._run_marker:
            self._run_marker.close()
        self._lock_file.close()

    def begin_run(self, run: str) -> None:
        """Write the gap that is published if `run` ends uncleanly, and record earlier unclean ends."""
        with contextlib.suppress(OSError):  # `add_segment` retries it.
            try:
                self._write_pending_gap(run)
            except OSError:
                self.release_reserve()
                self._write_pending_gap(run)
        with contextlib.suppress(OSError):  # Their markers remain, for readers and for the next run.
            self._record_unclean_ends(run)

    def end_run(self, run: str) -> None:
        """Mark the recording of `run` as complete."""
        run_markers.get_marker_path(self.directory, run).unlink(missing_ok=True)
        run_markers.get_pending_gap_path(self.directory, run).unlink(missing_ok=True)

    def recover_last_position(self, run: str) -> SubscriberPosition | None:
        """Return the position in the last complete segment.

        An incomplete segment of `run` is deleted, because its events will be delivered again.
        """
        for segment, _ in reversed(self._segments.copy()):
            try:
                with open_segment(segment.get_path(self.directory)) as (parquet, _):
                    return msgspec.json.decode(
                        parquet.metadata.metadata[recording.POSITION_METADATA_KEY], type=SubscriberPosition
                    )
            except FileNotFoundError:  # The recorder was killed between the events file and the tasks file.
                if segment.run == run:
                    self._delete_segment(self._segments.pop())
            except TasktapError:
                if segment.run == run:
                    raise
                break
        return None

    def add_segment(self, run: str, tasks: BytesLike, events: BytesLike | None) -> None:
        """Write a complete segment or none. Old ones are deleted first, so the size limit always holds."""
        if not is_recording_directory(self.directory):  # The directory was emptied during the run.
            self._initialize_directory()
        if not (self._run_marker and run_markers.get_marker_path(self.directory, run).exists()):
            if self._run_marker:
                self._run_marker.close()
            self._run_marker = run_markers.lock_run_marker(self.directory, run)
        self._write_pending_gap(run)
        data_by_table = {TASKS_TABLE: tasks} if events is None else {EVENTS_TABLE: events, TASKS_TABLE: tasks}
        size_bytes = sum(_estimate_disk_bytes(len(data)) for data in data_by_table.values())
        if size_bytes > self._max_segments_bytes:
            raise OSError(errno.EFBIG, "one segment is larger than --record-mb")
        self._evict_segments(size_bytes)
        segment = RecordingSegment(self._highest_number + 1, run)
        try:
            for table, data in data_by_table.items():
                self._write_file(segment.get_path(self.directory, table), data)
        except OSError:
            self._delete_segment(_StoredSegment(segment, disk_bytes=0))
            raise
        self._append_segment(_StoredSegment(segment, size_bytes))

    def release_reserve(self) -> None:
        with contextlib.suppress(OSError):
            (self.directory / _RESERVE_FILE_NAME).unlink()

    def _evict_segments(self, needed_bytes: int) -> None:
        while (
            self._used_bytes + needed_bytes > self._max_segments_bytes or len(self._segments) >= MAX_SEGMENTS
        ):
            self._delete_segment(self._segments[0])
            self._segments.popleft()

    def _write_pending_gap(self, run: str) -> None:
        if not (path := run_markers.get_pending_gap_path(self.directory, run)).exists():
            self._write_file(path, self._encode_unclean_end(run))

    def _record_unclean_ends(self, current_run: str) -> None:
        """Make the gap of each unclean end a segment, so that the size cap applies to it."""
        run_states = run_markers.read_run_states(self.directory)
        unclean_segment_numbers = run_markers.list_unclean_files(self.directory)
        for run in sorted(run_states.unclean_runs - {current_run}):
            if unclean_segment_numbers.get(run) is None:
                _logger.warning("tasktap: run %s ended uncleanly, so %s has a gap", run, self.directory)
                self._add_unclean_segment(run)
            run_markers.get_marker_path(self.directory, run).unlink(missing_ok=True)
        # A run that failed before it started has left a pending gap, and no marker.
        for path in self.directory.glob(run_markers.get_pending_gap_path(Path(), "*").name):
            if path.stem.removeprefix(".") not in {current_run, *run_states.live_runs}:
                path.unlink(missing_ok=True)

    def _add_unclean_segment(self, run: str) -> None:
        self._evict_segments(_estimate_disk_bytes(_BLOCK_BYTES))
        segment = RecordingSegment(self._highest_number + 1, run)
        path = run_markers.get_unclean_path(self.directory, run, segment.number)
        # The guard process of `run` may be moving the file from the first name to the second.
        for source_path in (
            run_markers.get_pending_gap_path(self.directory, run),
            run_markers.get_unclean_path(self.directory, run),
        ):
            with contextlib.suppress(FileNotFoundError):
                source_path.rename(path)
        if not path.exists():
            self._write_file(path, self._encode_unclean_end(run))
        self._append_segment(self._measure_segment(segment))

    def _initialize_directory(self) -> None:
        (self.directory / _TEMPORARY_FILE_NAME).unlink(missing_ok=True)
        for table, data in self._empty_tables.items():
            (self.directory / table).mkdir(parents=True, exist_ok=True)
            empty_path = self.directory / table / _EMPTY_TABLE_FILE_NAME
            if not empty_path.exists():
                self._write_file(empty_path, data)
        if not is_recording_directory(self.directory):
            marker = msgspec.json.encode(recording.RecordingVersion(recording.RECORDING_FORMAT_VERSION))
            self._write_file(self.directory / recording.RECORDING_MARKER_FILE_NAME, marker + b"\n")
        reserve_path = self.directory / _RESERVE_FILE_NAME
        if not reserve_path.exists():
            # The content is random, because a compressing file system would reserve no space for zeros.
            with contextlib.suppress(OSError):
                self._write_file(reserve_path, os.urandom(DISK_RESERVE_BYTES))
        unclean_segment_numbers = run_markers.list_unclean_files(self.directory)
        unclean_segments = (
            RecordingSegment(number, run)
            for run, number in unclean_segment_numbers.items()
            if number is not None
        )
        segments = sorted(
            {
                *list_segments(self.directory, TASKS_TABLE),
                *list_segments(self.directory, EVENTS_TABLE),
                *unclean_segments,
            }
        )
        self._segments = deque(map(self._measure_segment, segments))
        self._used_bytes = sum(stored.disk_bytes for stored in self._segments)
        self._highest_number = segments[-1].number if segments else 0

    def _measure_segment(self, segment: RecordingSegment) -> _StoredSegment:
        disk_bytes = 0
        for path in self._list_paths(segment):
            with contextlib.suppress(FileNotFoundError):
                disk_bytes += _estimate_disk_bytes(path.stat().st_size)
        return _StoredSegment(segment, disk_bytes)

    def _list_paths(self, segment: RecordingSegment) -> list[Path]:
        unclean_path = run_markers.get_unclean_path(self.directory, segment.run, segment.number)
        return [
            segment.get_path(self.directory, TASKS_TABLE),
            segment.get_path(self.directory, EVENTS_TABLE),
            unclean_path,
        ]

    def _delete_segment(self, stored: _StoredSegment) -> None:
        for path in self._list_paths(stored.segment):
            path.unlink(missing_ok=True)
        self._used_bytes -= stored.disk_bytes

    def _append_segment(self, stored: _StoredSegment) -> None:
        self._segments.append(stored)
        self._highest_number = stored.segment.number
        self._used_bytes += stored.disk_bytes

    def _write_file(self, path: Path, data: BytesLike) -> None:
        write_file_atomically(path, data, temporary_path=self.directory / _TEMPORARY_FILE_NAME, fsync=True)


def _estimate_disk_bytes(size_bytes: int) -> int:
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES + _DIRECTORY_ENTRY_BYTES
