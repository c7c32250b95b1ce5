"""Reads chunks of records from a series that the collector is still writing.

A position is twice a packed offset (see `slice_tracker`), plus 1 if the offset is inside damaged bytes.
"""

from typing import NamedTuple

from tasktap.sources.ascend.follow.slice_tracker import (
    OFFSET_BITS,
    SliceReadResult,
    SliceTracker,
    WriteWatermark,
)
from tasktap.sources.ascend.formats import SeriesFormat
from tasktap.sources.ascend.record_series import (
    ChunkEndReason,
    RecordChunk,
    RecordValidator,
    SeriesLossLog,
    iterate_chunks,
)


class ChunkBounds(NamedTuple):
    """What is needed to read the same chunk again, whatever has been appended since."""

    position: int
    start_packed_offset: int
    end_packed_offset: int
    end_reason: ChunkEndReason
    next_position: int


class GrowingSeries:
    """A `RecordSeries` whose `read` returns None whenever no further data is available yet."""

    def __init__(self, tracker: SliceTracker, series_format: SeriesFormat, loss_log: SeriesLossLog) -> None:
        self._tracker = tracker
        self._validator = RecordValidator(series_format, loss_log)
        self._record_bytes = series_format.dtype.itemsize
        self.max_chunk_bytes = len(self._validator.buffer)
        # If set, a chunk extends to only one watermark, which must have been observed by this time.
        self.max_observed_ns: int | None = None
        self.is_final = False
        self.last_chunk_bounds: ChunkBounds | None = None
        self.last_chunk_observed_ns = tracker.watermarks[-1].observed_ns if tracker.watermarks else 0
        self.is_last_chunk_deleted = False  # The last read tried to repeat a chunk whose slice is gone.

    def read(self, position: int) -> RecordChunk | None:
        self.is_last_chunk_deleted = False
        if self.last_chunk_bounds and self.last_chunk_bounds.position == position:
            return self._reread_chunk(self.last_chunk_bounds)
        for watermark in self._get_readable_watermarks():
            buffer = self._validator.buffer[: self.max_chunk_bytes]
            result = self._tracker.read_range(position // 2, watermark.packed_offset, buffer)
            if self.is_final and result.truncated_bytes and not result.ranges:
                # The series ends in a hole. Keyed by the end, it counts once from whichever `position`.
                end_position = 2 * watermark.packed_offset
                self._validator.count_truncation_loss(result.truncated_bytes, end_position + 1)
                return self._validator.skip_deleted_chunk(end_position + 2, result.missing_slice_count)
            self._validator.count_truncation_loss(result.truncated_bytes, position + 1)
            if not result.ranges:
                continue
            end_reason = self._get_end_reason(result)
            if end_reason is ChunkEndReason.AWAITING_DATA and result.size_bytes < self._record_bytes:
                continue
            chunk = self._validate_chunk(position, result, end_reason)
            self.last_chunk_bounds = ChunkBounds(
                position=position,
                start_packed_offset=result.ranges[0].packed_offset,
                end_packed_offset=result.end_packed_offset,
                end_reason=end_reason,
                next_position=chunk.next_position,
            )
            self.last_chunk_observed_ns = watermark.observed_ns
            return chunk
        return None

    def report_truncated_end(self) -> None:
        """Count what the last slice lacks, even if the decoder needs no more of this series."""
        if not self._tracker.is_last_slice_truncated:
            return
        position = 2 * self._tracker.end_packed_offset
        bounds = self.last_chunk_bounds
        if bounds and bounds.next_position // 2 >> OFFSET_BITS == self._tracker.active_slice_number:
            position = bounds.next_position
        for _ in iterate_chunks(self, position):
            pass

    def _get_readable_watermarks(self) -> list[WriteWatermark]:
        watermarks = list(self._tracker.watermarks)
        if self.max_observed_ns is None or self.is_final:
            return watermarks[-1:]
        return [watermark for watermark in watermarks if watermark.observed_ns <= self.max_observed_ns]

    def _get_end_reason(self, result: SliceReadResult) -> ChunkEndReason:
        if result.ends_at_hole:
            return ChunkEndReason.END_OR_HOLE
        if result.size_bytes == self.max_chunk_bytes:
            return ChunkEndReason.BUFFER_FULL
        return ChunkEndReason.END_OR_HOLE if self.is_final else ChunkEndReason.AWAITING_DATA

    def _validate_chunk(
        self, position: int, result: SliceReadResult, end_reason: ChunkEndReason
    ) -> RecordChunk:
        return self._validator.validate_chunk(
            size_bytes=result.size_bytes,
            end_reason=end_reason,
            starts_in_damage=position % 2 == 1 or result.truncated_bytes > 0,
            deleted_slice_count=result.missing_slice_count,
            get_offset_after=result.get_packed_offset_after,
        )

    def _reread_chunk(self, bounds: ChunkBounds) -> RecordChunk:
        result = self._tracker.read_range(
            bounds.position // 2, bounds.end_packed_offset, self._validator.buffer
        )
        if (
            result.ranges
            and result.ranges[0].packed_offset == bounds.start_packed_offset
            and result.end_packed_offset == bounds.end_packed_offset
        ):
            return self._validate_chunk(bounds.position, result, ChunkEndReason(bounds.end_reason))
        self.is_last_chunk_deleted = True
        return self._validator.skip_deleted_chunk(bounds.next_position | 1)
