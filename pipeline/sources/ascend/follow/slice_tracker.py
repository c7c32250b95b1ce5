"""Tracks the slice files of series that the collector is still appending to, adding and deleting.

A *packed offset* is `slice number << OFFSET_BITS | offset in the slice`, so deleting a slice shifts none.
"""

import os
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from tasktap.jit.compiler import Array
from tasktap.schemas.errors import TasktapError
from tasktap.sources.ascend.capture.completion import FILE_WAIT_TIMEOUT_NS
from tasktap.sources.ascend.slice_files import parse_slice_name, read_done_file_size, read_exact_bytes

OFFSET_BITS = 33
# How long to wait for a missing slice once a later one exists. A copy creates slices in any order.
MISSING_SLICE_TIMEOUT_NS = 10**9
MAX_TRACKED_DELETED_SLICES = 4096  # Their sizes show whether a reader had reached their ends.
_CTIME_RESOLUTION_NS = 10**9


class WriteWatermark(NamedTuple):
    """At the monotonic time `observed_ns`, a series had been written up to `packed_offset`."""

    observed_ns: int
    packed_offset: int


class ByteRange(NamedTuple):
    packed_offset: int
    size_bytes: int


class SliceReadResult(NamedTuple):
    ranges: list[ByteRange]  # What was read, with one range for each slice.
    missing_slice_count: int  # Slices that are missing just before the first range.
    truncated_bytes: int  # Bytes that are missing there according to `.done` files.
    ends_at_hole: bool

    @property
    def size_bytes(self) -> int:
        return sum(byte_range.size_bytes for byte_range in self.ranges)

    @property
    def end_packed_offset(self) -> int:
        """The packed offset after the last byte read. `ranges` must not be empty."""
        return self.ranges[-1].packed_offset + self.ranges[-1].size_bytes

    def get_packed_offset_after(self, byte_count: int) -> int:
        """Return the packed offset that follows the first `byte_count` bytes read."""
        for byte_range in self.ranges:
            if byte_count < byte_range.size_bytes:
                return byte_range.packed_offset + byte_count
            byte_count -= byte_range.size_bytes
        return self.end_packed_offset


class SliceTracker:
    """The slices of one series, by number. Those below `active_slice_number` are closed, and never grow."""

    def __init__(self, active_slice_number: int = 0) -> None:
        self.active_slice_number = active_slice_number
        self.watermarks: deque[WriteWatermark] = (
            deque()
        )  # Those of the last FILE_WAIT_TIMEOUT_NS, and one more.
        self._paths: dict[int, Path] = {}
        self._sizes_bytes: dict[int, int] = {}
        self._open_slice_listed_ns: dict[int, int] = {}  # When each slice from the active one on appeared.
        self._deleted_numbers: deque[int] = deque()
        self._truncated_bytes: dict[int, int] = {}  # What a slice lacked when it was closed.

    @property
    def end_packed_offset(self) -> int:
        return (self.active_slice_number << OFFSET_BITS) + self._sizes_bytes.get(self.active_slice_number, 0)

    @property
    def is_last_slice_truncated(self) -> bool:
        """Whether the last slice was closed with fewer bytes than its `.done` file states."""
        return self.active_slice_number in self._truncated_bytes

    def has_pending_hole(self) -> bool:
        """Return whether bytes are missing that may still be copied in, and so do not count as lost yet."""
        has_later_slice = any(number > self.active_slice_number for number in self._open_slice_listed_ns)
        return has_later_slice or self._read_missing_bytes(self.active_slice_number) > 0

    def add_missing_slice(self, number: int, path: Path) -> None:
        """At the end of the capture, add a last slice of which only the `.done` file exists, as empty."""
        if number >= self.active_slice_number and number not in self._sizes_bytes:
            self._paths[number] = path
            self._sizes_bytes[number] = 0
            self.active_slice_number = number
            self._close_slice(number)
            self.watermarks.append(WriteWatermark(time.monotonic_ns(), self.end_packed_offset))

    def add_slice(self, number: int, path: Path, now_ns: int) -> None:
        self._paths[number] = path
        if number >= self.active_slice_number:
            self._open_slice_listed_ns[number] = now_ns
        else:
            self._update_size(number)
            self._close_slice(number)

    def remove_slice(self, number: int) -> None:
        self._paths.pop(number, None)
        self._deleted_numbers.append(number)
        if self._open_slice_listed_ns.pop(number, None) is not None:
            self._sizes_bytes.pop(number, None)  # The slice may have grown since it was measured.
        if len(self._deleted_numbers) > MAX_TRACKED_DELETED_SLICES:
            oldest_number = self._deleted_numbers.popleft()
            self._truncated_bytes.pop(oldest_number, None)
            self._sizes_bytes.pop(oldest_number, None)

    def poll(self, now_ns: int, *, is_final: bool) -> bool:
        """Measure the open slices, advance the active slice and the watermarks, and return if any changed."""
        changed_numbers = {number for number in list(self._open_slice_listed_ns) if self._update_size(number)}
        for number, listed_ns in sorted(self._open_slice_listed_ns.items()):
            if number <= self.active_slice_number:
                continue
            is_active_growing = self.active_slice_number in changed_numbers
            if not is_final and (is_active_growing or not self._may_advance_to(number, now_ns - listed_ns)):
                break
            self._close_slice(self.active_slice_number)
            self._open_slice_listed_ns.pop(self.active_slice_number, None)
            self.active_slice_number = number
        if is_final:
            self._close_slice(self.active_slice_number)

        previous_end = self.watermarks[-1].packed_offset if self.watermarks else 0
        has_advanced = self.end_packed_offset > previous_end
        if has_advanced or (self.is_last_slice_truncated and not self.watermarks):
            self.watermarks.append(WriteWatermark(now_ns, self.end_packed_offset))
        while len(self.watermarks) > 1 and now_ns - self.watermarks[1].observed_ns >= FILE_WAIT_TIMEOUT_NS:
            self.watermarks.popleft()
        return has_advanced or bool(changed_numbers)

    def read_range(self, start_packed_offset: int, end_packed_offset: int, buffer: Array) -> SliceReadResult:
        """Read the range into `buffer`. A leading hole is skipped, and any later one ends the read."""
        number, offset = divmod(start_packed_offset, 1 << OFFSET_BITS)
        end_number, end_offset = divmod(end_packed_offset, 1 << OFFSET_BITS)
        ranges: list[ByteRange] = []
        missing_slice_count = 0
        truncated_bytes = 0
        ends_at_hole = False
        while len(buffer) and (number, offset) < (end_number, end_offset) and not ends_at_hole:
            slice_end_offset = end_offset if number == end_number else self._sizes_bytes.get(number, 0)
            target = buffer[: max(slice_end_offset - offset, 0)]
            next_number = number + 1
            if number in self._sizes_bytes and (
                not len(target) or self._try_read_slice(number, offset, target)
            ):
                if len(target):
                    ranges.append(ByteRange((number << OFFSET_BITS) + offset, len(target)))
                buffer = buffer[len(target) :]
                following_truncated_bytes = self._get_truncated_bytes_at(number, offset + len(target))
                if ranges:
                    ends_at_hole = following_truncated_bytes > 0 and len(buffer) > 0
                else:
                    truncated_bytes += following_truncated_bytes
            elif ranges:
                ends_at_hole = True
            else:
                next_number = self._find_next_slice(number, default=end_number + 1)
                missing_slice_count += next_number - number
            number = next_number
            offset = 0
        if not ranges:
            truncated_bytes += self._get_truncated_bytes_at(number, offset)
        return SliceReadResult(
            ranges=ranges,
            missing_slice_count=missing_slice_count,
            truncated_bytes=truncated_bytes,
            ends_at_hole=ends_at_hole,
        )

    def _may_advance_to(self, number: int, age_ns: int) -> bool:
        """Return whether slice `number`, which appeared `age_ns` ago, may become the active slice."""
        is_direct_successor = (
            number == self.active_slice_number + 1 and self.active_slice_number in self._open_slice_listed_ns
        )
        if not is_direct_successor and age_ns < MISSING_SLICE_TIMEOUT_NS:
            return False
        # A copy in progress may still deliver the rest of the active slice.
        return age_ns >= FILE_WAIT_TIMEOUT_NS or not self._read_missing_bytes(self.active_slice_number)

    def _get_truncated_bytes_at(self, number: int, offset: int) -> int:
        """Return the bytes that closed slice `number` lacks if `offset` is its end, and otherwise 0."""
        return self._truncated_bytes.get(number, 0) if offset == self._sizes_bytes.get(number) else 0

    def _read_missing_bytes(self, number: int) -> int:
        """Return how many bytes slice `number` lacks according to its `.done` file."""
        path = self._paths.get(number)
        if path is None:
            return 0
        return max(read_done_file_size(f"{path}.done") - self._sizes_bytes.get(number, 0), 0)

    def _close_slice(self, number: int) -> None:
        if missing_bytes := self._read_missing_bytes(number):
            self._truncated_bytes[number] = missing_bytes

    def _find_next_slice(self, number: int, default: int) -> int:
        """Return the first known slice after `number`, or `default` if there is none below `default`."""
        if number + 1 in self._sizes_bytes:
            return number + 1
        return min((other for other in self._sizes_bytes if number < other < default), default=default)

    def _update_size(self, number: int) -> bool:
        """Measure slice `number`, and return whether it has grown, is new or has been deleted."""
        path = self._paths[number]
        previous_size_bytes = self._sizes_bytes.get(number)
        try:
            size_bytes = path.stat().st_size
        except FileNotFoundError:
            self.remove_slice(number)
            return True
        self._sizes_bytes[number] = size_bytes
        if size_bytes < (previous_size_bytes or 0):
            raise TasktapError(f"{path}: the file shrank while it was being read")
        if size_bytes >> OFFSET_BITS:
            raise TasktapError(f"{path}: the file has {size_bytes} bytes; a slice must be smaller than 8 GiB")
        return size_bytes != previous_size_bytes

    def _try_read_slice(self, number: int, offset: int, buffer: Array) -> bool:
        """Fill `buffer` from slice `number`. Return False if the slice has been deleted."""
        try:
            read_exact_bytes(self._paths[number], offset, buffer)
        except FileNotFoundError, KeyError:
            return False
        return True


class SliceDirectoryPoller:
    """Updates `trackers`, by series name, from a data directory. It is listed only when it has changed."""

    def __init__(self, directory: Path, trackers: dict[str, SliceTracker]) -> None:
        self._directory = directory
        self._trackers = trackers
        self._file_names: set[str] = set()
        self._listed_version: tuple[int, int] | None = None  # The directory's inode and ctime.

    def poll(self, now_ns: int, *, is_final: bool) -> bool:
        """Return whether any file has changed."""
        # Listing comes first, so that a slice with a listed successor is measured at its final size.
        has_changed = self._update_listing(now_ns)
        for tracker in self._trackers.values():
            has_changed |= tracker.poll(now_ns, is_final=is_final)
        if is_final:
            self._add_missing_slices()
        return has_changed

    def _add_missing_slices(self) -> None:
        """Add the slices of which only the `.done` file exists."""
        missing_names = {name.removesuffix(".done") for name in self._file_names} - self._file_names
        missing_slices = [(parsed, name) for name in missing_names if (parsed := parse_slice_name(name))]
        for slice_name, file_name in sorted(missing_slices):
            if tracker := self._trackers.get(slice_name.series_name):
                tracker.add_missing_slice(slice_name.number, self._directory / file_name)

    def _update_listing(self, now_ns: int) -> bool:
        try:
            status = self._directory.stat()
            version = (status.st_ino, status.st_ctime_ns)
            if version == self._listed_version:
                return False
            # File timestamps are coarse, so after a recent change a second one may leave the ctime as it is.
            is_recent = abs(time.time_ns() - status.st_ctime_ns) <= _CTIME_RESOLUTION_NS
            self._listed_version = None if is_recent else version
            file_names = set(os.listdir(self._directory))  # noqa: PTH208
        except FileNotFoundError:
            file_names = set()
        changed_names = file_names ^ self._file_names
        self._file_names = file_names
        for file_name in changed_names:
            slice_name = parse_slice_name(file_name)
            if slice_name is None or slice_name.series_name not in self._trackers:
                continue
            tracker = self._trackers[slice_name.series_name]
            if file_name in file_names:
                tracker.add_slice(slice_name.number, self._directory / file_name, now_ns)
            else:
                tracker.remove_slice(slice_name.number)
        return bool(changed_names)
