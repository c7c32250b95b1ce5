"""A sliding window over a series of spans, which advances together with the launches.

A span's dtype has four to eight 64-bit words, of which the first four are those of SPAN_DTYPE.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tasktap.jit.compiler import INT64_TYPE, Array, kernel, make_array_type, uint64
from tasktap.sources.ascend.record_series import RECORDS_PER_CHUNK, RecordSeries

# A span is logged when it ends, and threads log out of order, so a window reads this far past a launch.
MARGIN_CHUNKS = 2
THREAD_BIT_MASK = 63  # A thread's bit in a `thread_mask` is its id modulo 64.

# `block_count` comes from a node_basic_info record, and is 0 without one.
SPAN_DTYPE = np.dtype(
    [("begin", "i8"), ("end", "i8"), ("name_hash", "u8"), ("thread", "u4"), ("block_count", "i4")]
)
# Takes records and an output array of spans. Returns the span count, and the records' latest timestamp.
type SpanExtractor = Callable[[Array, Array], tuple[int, int]]

_WORD_BYTES = 8
_MIN_SPAN_WORDS = 4
_MAX_SPAN_WORDS = 8
_MAX_INT64 = 2**63 - 1
_NO_OUTPUT = np.empty(0, np.int64)


class SpanFilter(NamedTuple):
    """Matches the spans that overlap a range of timestamps, on the threads whose bits are set."""

    min_timestamp: int
    max_timestamp: int
    thread_mask: int


_MATCH_ALL = SpanFilter(min_timestamp=-(2**63), max_timestamp=_MAX_INT64, thread_mask=-1)


class _SpanBlock(NamedTuple):
    """The spans of one chunk, or of several short chunks."""

    position: int
    max_timestamp: int  # The latest timestamp in this block or any before it.
    spans: Array
    record_count: int
    min_begin: int
    max_end: int


class SpanWindow:
    def __init__(
        self,
        series: RecordSeries,
        extract_spans: SpanExtractor,
        position: int,
        dtype: np.dtype[np.void] = SPAN_DTYPE,
    ):
        self.dtype = dtype
        self.is_exhausted = False  # The window is empty, and the series has no further chunk.
        self._series = series
        self._extract_spans = extract_spans
        self._blocks: deque[_SpanBlock] = deque()
        self._next_position = position

    @property
    def position(self) -> int:
        """The position from which a new window would load the same blocks."""
        return self._blocks[0].position if self._blocks else self._next_position

    @property
    def max_timestamp(self) -> int:
        return self._blocks[-1].max_timestamp if self._blocks else 0

    def advance_to_range(self, span_filter: SpanFilter) -> None:
        """Load blocks up to MARGIN_CHUNKS past the filter's range, and drop those before it."""
        blocks = self._blocks
        while (
            len(blocks) <= MARGIN_CHUNKS
            or blocks[-1 - MARGIN_CHUNKS].max_timestamp < span_filter.max_timestamp
        ):
            chunk = self._series.read(self._next_position)
            if chunk is None:
                self.is_exhausted = not blocks
                break
            self._append_block(chunk.records)
            self._next_position = chunk.next_position
            self._drop_blocks_before(span_filter.min_timestamp)
        self._drop_blocks_before(span_filter.min_timestamp)

    def iterate_span_blocks(self, span_filter: SpanFilter = _MATCH_ALL) -> Iterator[Array]:
        """Yield the spans of each block that may have a match for `span_filter`, oldest first."""
        for block in self._blocks:
            if (
                len(block.spans)
                and block.min_begin <= span_filter.max_timestamp
                and block.max_end >= span_filter.min_timestamp
            ):
                yield block.spans

    def _append_block(self, records: Array) -> None:
        spans = np.empty(len(records), self.dtype)
        span_count, max_timestamp = self._extract_spans(records, spans)
        spans = spans[:span_count]
        max_timestamp = max(max_timestamp, self.max_timestamp)
        position = self._next_position
        record_count = len(records)
        # The margin is measured in blocks, so a short block is merged with the next.
        if self._blocks and self._blocks[-1].record_count < RECORDS_PER_CHUNK // 2:
            short_block = self._blocks.pop()
            position = short_block.position
            record_count += short_block.record_count
            spans = np.concatenate([_view_words(short_block.spans), _view_words(spans)]).view(self.dtype)
        _, min_begin, max_end = _filter_spans(spans, _MATCH_ALL)
        block = _SpanBlock(
            position=position,
            max_timestamp=max_timestamp,
            spans=spans,
            record_count=record_count,
            min_begin=min_begin,
            max_end=max_end,
        )
        self._blocks.append(block)

    def _drop_blocks_before(self, timestamp: int) -> None:
        while len(self._blocks) > 1 and self._blocks[1].max_timestamp < timestamp:
            self._blocks.popleft()


def extend_to_span_bounds(span_filter: SpanFilter, windows: Sequence[SpanWindow]) -> SpanFilter:
    """Widen `span_filter` to cover each span that it matches, as any record inside may describe that span."""
    min_timestamp = span_filter.min_timestamp
    max_timestamp = span_filter.max_timestamp
    for window in windows:
        for spans in window.iterate_span_blocks(span_filter):
            _, min_begin, max_end = _filter_spans(spans, span_filter)
            min_timestamp = min(min_timestamp, min_begin)
            max_timestamp = max(max_timestamp, max_end)
    return span_filter._replace(min_timestamp=min_timestamp, max_timestamp=min(max_timestamp + 1, _MAX_INT64))


def copy_matching_spans(span_filter: SpanFilter, windows: Sequence[SpanWindow]) -> Array:
    """Return a copy of the spans that `span_filter` matches. All `windows` must have the same dtype."""
    blocks = [spans for window in windows for spans in window.iterate_span_blocks(span_filter)]
    matches = np.empty(sum(map(len, blocks)), windows[0].dtype if windows else SPAN_DTYPE)
    match_count = 0
    for spans in blocks:
        copied_count, _, _ = _filter_spans(spans, span_filter, _view_words(matches[match_count:]))
        match_count += copied_count
    return matches[:match_count]


def _view_words(spans: Array) -> Array:
    return np.frombuffer(spans, np.int64)


def _filter_spans(
    spans: Array, span_filter: SpanFilter, output_words: Array = _NO_OUTPUT
) -> tuple[int, int, int]:
    return _filter_span_words(
        _view_words(spans),
        spans.itemsize // _WORD_BYTES,
        span_filter.min_timestamp,
        span_filter.max_timestamp,
        span_filter.thread_mask,
        output_words,
    )


@kernel(make_array_type("i8"), INT64_TYPE, INT64_TYPE, INT64_TYPE, INT64_TYPE, make_array_type("i8"))
def _filter_span_words(
    words: Array,
    words_per_span: int,
    min_timestamp: int,
    max_timestamp: int,
    thread_mask: int,
    output_words: Array,
) -> tuple[int, int, int]:
    """Return the count, earliest begin and latest end of the matching spans.

    Unless `output_words` is empty, the matching spans are also copied to it.
    """
    match_count = 0
    min_begin = _MAX_INT64
    max_end = -_MAX_INT64
    for index in range(len(words) // words_per_span):
        offset = index * words_per_span
        begin = words[uint64(offset)]
        end = words[uint64(offset + 1)]
        thread = words[uint64(offset + 3)]  # The high half is `block_count`.
        if begin <= max_timestamp and end >= min_timestamp and thread_mask >> (thread & THREAD_BIT_MASK) & 1:
            if len(output_words):
                output_offset = match_count * words_per_span
                output_words[uint64(output_offset)] = begin
                output_words[uint64(output_offset + 1)] = end
                output_words[uint64(output_offset + 2)] = words[uint64(offset + 2)]
                output_words[uint64(output_offset + 3)] = thread
                for word_index in range(_MIN_SPAN_WORDS, min(words_per_span, _MAX_SPAN_WORDS)):
                    output_words[uint64(output_offset + word_index)] = words[uint64(offset + word_index)]
            match_count += 1
            min_begin = min(min_begin, begin)
            max_end = max(max_end, end)
    return match_count, min_begin, max_end
