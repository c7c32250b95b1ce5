"""Reads a series as chunks of valid records, and counts what is missing or damaged between them.

A *position* in a series of files is twice an offset, plus 1 if the offset is inside damaged bytes.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from tasktap.jit.compiler import Array
from tasktap.schemas.limits import MIB
from tasktap.shm.memory import allocate_scratch_array
from tasktap.sources.ascend.formats import DEVICE_MAGIC, SeriesFormat
from tasktap.sources.ascend.record_framing import UNPADDED_RECORD_DTYPE, compact_valid_records
from tasktap.sources.ascend.slice_files import SliceListing, read_exact_bytes
from tasktap.sources.base import SourceLoss

RECORDS_PER_CHUNK = 16384
CHUNK_SLACK_RECORDS = 8  # Chunk lengths differ by a few records, so reused buffers get this many extra.
FULL_SLICE_BYTES = 2 * MIB  # The collector closes a slice once it has reached this size.


class RecordChunk(NamedTuple):
    """Records that stay valid until the series' next read. One that follows a loss has its magic cleared."""

    records: Array
    next_position: int
    follows_hole: bool = False  # So much is missing before the chunk that task ids may have wrapped around.
    is_damaged: bool = False  # Bytes are missing or damaged before or after one of its records.
    ends_in_damage: bool = False  # Damaged bytes follow its last record.
    has_losses: bool = False  # Reading it counts a loss, such as a truncated record at the series' end.
    ends_in_hole: bool = False  # Damaged bytes or a truncated record follow its last record.


class RecordSeries(Protocol):
    def read(self, position: int) -> RecordChunk | None:
        """Return the chunk at `position`, which is 0 or a chunk's `next_position`; or None at the end."""


type SeriesOpener = Callable[[SeriesFormat], RecordSeries]


def iterate_chunks(series: RecordSeries, position: int = 0) -> Iterator[RecordChunk]:
    while chunk := series.read(position):
        yield chunk
        position = chunk.next_position


def strip_record_padding(records: Array) -> Array:
    """Return device `records` at 32 bytes each. `RecordValidator` has already stripped those from files."""
    if records.itemsize == UNPADDED_RECORD_DTYPE.itemsize:
        return records
    return records.view("V32")[::2].copy()


class SeriesLossLog:
    """Collects the losses in all series of one channel. A chunk that is read again is not counted again."""

    def __init__(self, counted_positions: dict[str, int] | None = None) -> None:
        # For each series, the position up to which its losses have been counted.
        self.counted_positions = counted_positions or {}
        self.unreported_losses: list[SourceLoss] = []

    def advance_counted_position(self, key: str, position: int) -> bool:
        """Mark the losses of `key` up to `position` as counted. Return False if they were counted before."""
        if position <= self.counted_positions.get(key, 0):
            return False
        self.counted_positions[key] = position
        return True


class ChunkEndReason(IntEnum):
    """Why the bytes that were read for a chunk end where they do."""

    BUFFER_FULL = 0  # More bytes follow.
    END_OR_HOLE = 1  # The series ends, or bytes are missing next.
    AWAITING_DATA = 2  # The collector may still write the rest of a record.


class RecordValidator:
    """Converts the bytes in `buffer` to a chunk, and adds what is lost to a `SeriesLossLog`."""

    def __init__(
        self, series_format: SeriesFormat, loss_log: SeriesLossLog, max_chunk_records: int = RECORDS_PER_CHUNK
    ) -> None:
        self._format = series_format
        self._loss_log = loss_log
        self._record_bytes = series_format.dtype.itemsize
        self._partial_record_bytes = 0  # The size of a truncated record at the end of the last chunk.
        self.buffer = allocate_scratch_array(max_chunk_records * self._record_bytes, np.uint8)
        unpadded_count = len(self.buffer) // UNPADDED_RECORD_DTYPE.itemsize
        self._unpadded_view = np.frombuffer(self.buffer, UNPADDED_RECORD_DTYPE, unpadded_count)
        self._is_device_log = series_format.magic == DEVICE_MAGIC
        self._records = (
            self._unpadded_view if self._is_device_log else np.frombuffer(self.buffer, series_format.dtype)
        )

    def validate_chunk(
        self,
        size_bytes: int,
        end_reason: ChunkEndReason,
        starts_in_damage: int,
        deleted_slice_count: int,
        get_offset_after: Callable[[int], int],
    ) -> RecordChunk:
        """Return the valid records among the first `size_bytes` of `buffer`.

        `deleted_slice_count` slices are missing just before those bytes. `get_offset_after(n)` returns the
        offset in the series that follows the first n of them.
        """
        follows_damage = bool(starts_in_damage or deleted_slice_count)
        valid_count, consumed_bytes, ends_in_damage = compact_valid_records(
            self.buffer[:size_bytes],
            self._unpadded_view,
            self._record_bytes,
            self._records.itemsize,
            self._format.magic_offset,
            self._format.magic,
            end_reason is not ChunkEndReason.BUFFER_FULL,
            follows_damage,
        )
        skipped_bytes = consumed_bytes - valid_count * self._record_bytes
        partial_record_bytes = size_bytes - consumed_bytes if end_reason is ChunkEndReason.END_OR_HOLE else 0
        self._partial_record_bytes = partial_record_bytes
        next_position = 2 * get_offset_after(consumed_bytes + partial_record_bytes) + ends_in_damage
        has_losses = bool(deleted_slice_count or partial_record_bytes or skipped_bytes)
        if has_losses and self._loss_log.advance_counted_position(self._format.name, next_position):
            self._add_loss("slices deleted", deleted_slice_count, lower_bound=True)
            damaged_bytes = skipped_bytes + partial_record_bytes if ends_in_damage else skipped_bytes
            damaged_count = -(-damaged_bytes // self._record_bytes)
            self._add_loss(
                "damaged stretch", damaged_count, lower_bound=damaged_bytes % self._record_bytes != 0
            )
            if partial_record_bytes and not ends_in_damage:
                self._add_loss("cut-off last record", 1, lower_bound=False)
        return RecordChunk(
            records=self._records[:valid_count],
            next_position=next_position,
            follows_hole=deleted_slice_count > 0 or valid_count == 0,
            is_damaged=follows_damage or skipped_bytes > 0,
            ends_in_damage=bool(ends_in_damage),
            has_losses=has_losses,
            ends_in_hole=bool(ends_in_damage or partial_record_bytes),
        )

    def skip_deleted_chunk(self, next_position: int, deleted_slice_count: int = 1) -> RecordChunk:
        """Count `deleted_slice_count` slices as lost, and return an empty chunk that stands for them."""
        if self._loss_log.advance_counted_position(self._format.name, next_position):
            self._add_loss("slices deleted", deleted_slice_count, lower_bound=True)
        return RecordChunk(
            records=self._records[:0],
            next_position=next_position,
            follows_hole=True,
            is_damaged=True,
            ends_in_damage=True,
            ends_in_hole=True,
        )

    def count_truncation_loss(self, missing_bytes: int, position: int) -> None:
        """Count the complete records in the `missing_bytes` that a slice lacks after the last chunk.

        `validate_chunk` counts a record of which only a part is missing.
        """
        if missing_bytes and self._loss_log.advance_counted_position(f"{self._format.name}.done", position):
            rest_of_partial_record_bytes = -self._partial_record_bytes % self._record_bytes
            record_count = max(missing_bytes - rest_of_partial_record_bytes, 0) // self._record_bytes
            self._add_loss("incomplete slice", record_count, lower_bound=False)

    def _add_loss(self, cause: str, count: int, *, lower_bound: bool) -> None:
        if count:
            loss = SourceLoss(
                reason=f"{cause} in {self._format.name}",
                count=count,
                unit="records" if self._is_device_log else "host records",
                lower_bound=lower_bound,
            )
            self._loss_log.unreported_losses.append(loss)


class SliceFileSeries:
    """A finished series on disk. An offset counts the bytes of the slices that exist."""

    def __init__(
        self,
        listing: SliceListing,
        series_format: SeriesFormat,
        loss_log: SeriesLossLog,
        max_chunk_records: int = RECORDS_PER_CHUNK,
    ) -> None:
        self._slices = listing.list_slices(series_format.name)
        # The start of each slice, followed by the end of the last one.
        self._slice_offsets = list(
            itertools.accumulate((file.size_bytes for file in self._slices), initial=0)
        )
        self._size_bytes = self._slice_offsets[-1]
        # What is missing just before an offset. The byte counts come from the `.done` files.
        self._deleted_count_by_offset = Counter[int]()
        self._truncated_bytes_by_offset = Counter[int]()
        self._unchecked_indexes = {index for index, file in enumerate(self._slices) if file.done_path}
        for slice_file, offset in zip(self._slices, self._slice_offsets, strict=False):
            if slice_file.preceding_deleted_count:
                self._deleted_count_by_offset[offset] += slice_file.preceding_deleted_count
        # The sorted offsets of the holes and of the series' end. No chunk crosses one.
        self._segment_ends = [*self._deleted_count_by_offset, self._size_bytes]
        max_record_count = self._size_bytes // series_format.dtype.itemsize + 1
        self._validator = RecordValidator(series_format, loss_log, min(max_chunk_records, max_record_count))

    @property
    def has_holes(self) -> bool:
        """Whether a slice is missing or truncated. A full-size slice can lack little, and is not checked."""
        self._check_slice_sizes(
            index for index, file in enumerate(self._slices) if file.size_bytes < FULL_SLICE_BYTES
        )
        return bool(self._deleted_count_by_offset or self._truncated_bytes_by_offset)

    def read(self, position: int) -> RecordChunk | None:
        offset, is_in_damage = divmod(position, 2)
        # Check the slices that end within reach of this read.
        first_index = bisect.bisect_left(self._slice_offsets, offset) - 1
        end_index = bisect.bisect_right(self._slice_offsets, offset + len(self._validator.buffer)) - 1
        self._check_slice_sizes(range(first_index, end_index))
        deleted_slice_count = self._deleted_count_by_offset[offset]
        truncated_bytes = self._truncated_bytes_by_offset[offset]
        if offset == 0:
            self._validator.count_truncation_loss(truncated_bytes, 1)
        if offset >= self._size_bytes:
            if deleted_slice_count or truncated_bytes:
                return self._validator.skip_deleted_chunk(2 * (offset + 1), deleted_slice_count)
            return None

        segment_end = self._segment_ends[bisect.bisect_right(self._segment_ends, offset)]
        data = self._validator.buffer[: segment_end - offset]
        self._read_into(data, offset)
        is_at_segment_end = offset + len(data) == segment_end
        chunk = self._validator.validate_chunk(
            size_bytes=len(data),
            end_reason=ChunkEndReason.END_OR_HOLE if is_at_segment_end else ChunkEndReason.BUFFER_FULL,
            starts_in_damage=is_in_damage or truncated_bytes > 0,
            deleted_slice_count=deleted_slice_count,
            get_offset_after=lambda byte_count: offset + byte_count,
        )
        if is_at_segment_end and self._truncated_bytes_by_offset[segment_end]:
            self._validator.count_truncation_loss(
                self._truncated_bytes_by_offset[segment_end], segment_end + 1
            )
            return chunk._replace(has_losses=True)
        return chunk

    def _check_slice_sizes(self, indexes: Iterable[int]) -> None:
        """Compare each slice in `indexes` with its `.done` file, once, and record a truncation as a hole."""
        for index in self._unchecked_indexes.intersection(indexes):
            self._unchecked_indexes.remove(index)
            truncated_bytes = self._slices[index].read_closed_size() - self._slices[index].size_bytes
            if truncated_bytes > 0:
                end_offset = self._slice_offsets[index + 1]
                self._truncated_bytes_by_offset[end_offset] += truncated_bytes
                bisect.insort(self._segment_ends, end_offset)

    def _read_into(self, buffer: Array, offset: int) -> None:
        index = bisect.bisect_right(self._slice_offsets, offset) - 1
        while len(buffer):
            target = buffer[: self._slice_offsets[index + 1] - offset]
            if self._slices[index].path:
                read_exact_bytes(self._slices[index].path, offset - self._slice_offsets[index], target)
            buffer = buffer[len(target) :]
            offset += len(target)
            index += 1
