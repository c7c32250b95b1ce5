"""Reads the new lines of a dictionary series that the collector is still writing."""

from pathlib import Path

import numpy as np

from tasktap.schemas.limits import MIB
from tasktap.sources.ascend.dictionary_files import (
    check_dictionary_size,
    make_dictionary_loss,
    sanitize_dictionary_text,
    strip_partial_line,
)
from tasktap.sources.ascend.follow.slice_tracker import SliceTracker
from tasktap.sources.ascend.record_series import SeriesLossLog
from tasktap.sources.base import SourceLoss

_READ_BUFFER_BYTES = MIB


class GrowingDictionaryText:
    """`series_path` is the path of the series' files without the slice suffix."""

    def __init__(self, tracker: SliceTracker, series_path: Path) -> None:
        self._tracker = tracker
        self._series_path = series_path
        self._packed_offset = 0
        self._total_bytes = 0
        self._partial_line = b""
        self._unreported_holes: list[tuple[int, SourceLoss]] = []  # Each with a packed offset after it.

    def read(self, *, is_final: bool) -> bytes:
        """Return the new complete lines, sanitized. If `is_final`, the last line needs no newline."""
        texts = [self._partial_line]
        end_packed_offset = self._tracker.watermarks[-1].packed_offset if self._tracker.watermarks else 0
        while self._packed_offset < end_packed_offset or is_final:
            buffer = np.empty(_READ_BUFFER_BYTES, np.uint8)
            result = self._tracker.read_range(self._packed_offset, end_packed_offset, buffer)
            is_at_end = not result.ranges
            self._packed_offset = end_packed_offset if is_at_end else result.end_packed_offset
            self._total_bytes += result.size_bytes
            tolerated_bytes = 1 if is_at_end else 0  # An editor may have removed the last newline.
            if result.missing_slice_count or result.truncated_bytes > tolerated_bytes:
                texts = [strip_partial_line(b"".join(texts))]
                loss = make_dictionary_loss(self._series_path.name, result.missing_slice_count)
                offset_after_hole = self._packed_offset + 1 if is_at_end else self._packed_offset
                self._unreported_holes.append((offset_after_hole, loss))
            if is_at_end:
                break
            texts.append(buffer[: result.size_bytes].tobytes())
            check_dictionary_size(self._series_path, self._total_bytes)
        text = b"".join(texts)
        lines = text if is_final else strip_partial_line(text)
        self._partial_line = text[len(lines) :]
        return sanitize_dictionary_text(lines)

    def report_holes(self, loss_log: SeriesLossLog) -> None:
        """Add the holes found by `read` to `loss_log`, except those that it counted before a restart."""
        for offset_after_hole, loss in self._unreported_holes:
            if loss_log.advance_counted_position(self._series_path.name, offset_after_hole):
                loss_log.unreported_losses.append(loss)
        self._unreported_holes.clear()
