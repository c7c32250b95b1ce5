"""Extracts spans from host records, and finds the innermost span that encloses a record.

A span encloses a record of the same thread if begin < timestamp <= end. A launch span has the operator's
name. A node_basic_info record is stored as a span of zero length, and gives the enclosing span its name and
block count.
"""

from typing import NamedTuple

import numpy as np

from tasktap.jit.compiler import (
    INT64_TYPE,
    Array,
    inline,
    int64,
    kernel,
    make_array_type,
    make_tuple_type,
    subroutine,
    uint64,
)
from tasktap.jit.intrinsics import unlikely
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.host.span_window import SPAN_DTYPE
from tasktap.sources.ascend.host.task_tracks import LAUNCH_DTYPE

NO_SPANS = np.empty(0, SPAN_DTYPE)
NO_INDEX = -1
_CONFLICTING_BLOCK_COUNTS = -1  # The `block_count` of a span whose nodes have different ones.
_SEARCH_HINT_COUNT = 256
_MAX_INT64 = 2**63 - 1


class SpanIndex(NamedTuple):
    spans: Array  # Sorted by thread, and then by end.
    min_begin_timestamps: Array  # For each span, the earliest begin from it to the last span of its thread.
    search_hints: Array  # By thread id modulo its length, the index at which the last search ended.


SPAN_INDEX_TYPE = make_tuple_type(
    SpanIndex, make_array_type(SPAN_DTYPE), make_array_type("i8"), make_array_type("i8")
)


@inline
def _extract_spans_at_level(level: int, events: Array, spans: Array) -> tuple[int, int]:
    span_count = 0
    max_timestamp = 0
    for event in events:
        max_timestamp = max(max_timestamp, event["timestamp"])
        has_matching_type = level == formats.HCCL_LEVEL or event["record_type"] == formats.LAUNCH_TYPE
        if event["level"] == level and has_matching_type and event["end"] != formats.POINT_EVENT_END:
            span = spans[uint64(span_count)]
            span["begin"] = event["timestamp"]
            span["end"] = event["end"]
            span["name_hash"] = event["name_hash"]
            span["thread"] = event["thread"]
            span["block_count"] = 0
            span_count += 1
    return span_count, max_timestamp


@kernel(make_array_type(formats.API_EVENT_DTYPE), make_array_type(SPAN_DTYPE))
def extract_launch_spans(events: Array, spans: Array) -> tuple[int, int]:
    """The `SpanExtractor` for launch spans."""
    return _extract_spans_at_level(formats.NODE_LEVEL, events, spans)


@kernel(make_array_type(formats.API_EVENT_DTYPE), make_array_type(SPAN_DTYPE))
def extract_hccl_steps(events: Array, spans: Array) -> tuple[int, int]:
    """The `SpanExtractor` for spans at HCCL_LEVEL."""
    return _extract_spans_at_level(formats.HCCL_LEVEL, events, spans)


@kernel(make_array_type(formats.NODE_INFO_DTYPE), make_array_type(SPAN_DTYPE))
def extract_nodes(nodes: Array, spans: Array) -> tuple[int, int]:
    """The `SpanExtractor` for node_basic_info records."""
    max_timestamp = 0
    for index, node in enumerate(nodes):
        timestamp = node["timestamp"]
        span = spans[index]
        span["begin"] = timestamp
        span["end"] = timestamp
        span["name_hash"] = node["name_hash"]
        span["thread"] = node["thread"]
        span["block_count"] = node["block_count"]
        max_timestamp = max(max_timestamp, timestamp)
    return len(nodes), max_timestamp


def build_span_index(spans: Array, nodes: Array = NO_SPANS) -> SpanIndex:
    """Return an index of `spans`, in which each span that encloses one of `nodes` has that node's values."""
    span_index = SpanIndex(
        spans=spans,
        min_begin_timestamps=np.empty(len(spans), np.int64),
        search_hints=np.zeros(_SEARCH_HINT_COUNT, np.int64),
    )
    is_sorted = _compute_min_begin_timestamps(span_index)
    if not is_sorted:
        span_index = span_index._replace(spans=spans.take(np.lexsort((spans["end"], spans["thread"]))))
        _compute_min_begin_timestamps(span_index)
    if len(nodes):
        _apply_nodes(span_index, nodes)
    return span_index


def find_enclosing_spans(span_index: SpanIndex, launches: Array) -> Array:
    """Return, for each of `launches`, the index of the innermost span that encloses it, or NO_INDEX."""
    enclosing_indexes = np.empty(len(launches), np.int64)
    _fill_enclosing_indexes(span_index, launches, enclosing_indexes)
    return enclosing_indexes


@inline
def _is_sorted_before(spans: Array, index: int, thread: int, timestamp: int) -> bool:
    """Return whether the thread and end of `spans[index]` are less than (`thread`, `timestamp`)."""
    span = spans[uint64(index)]
    return span["thread"] < thread or (span["thread"] == thread and span["end"] < timestamp)  # type: ignore[no-any-return]


@subroutine(make_array_type(SPAN_DTYPE), INT64_TYPE, INT64_TYPE, INT64_TYPE)
def _find_lower_bound(spans: Array, start_index: int, thread: int, timestamp: int) -> int:
    """Return the first index for which `_is_sorted_before` is false, by exponential search."""
    low = start_index
    high = start_index
    step = 1
    while low > 0 and not _is_sorted_before(spans, low - 1, thread, timestamp):
        low = max(low - step, 0)
        step *= 2
    while high < len(spans) and _is_sorted_before(spans, high, thread, timestamp):
        high = min(high + step, len(spans))
        step *= 2
    while low < high:
        middle = (low + high) >> 1
        if _is_sorted_before(spans, middle, thread, timestamp):
            low = middle + 1
        else:
            high = middle
    return low


@inline
def find_innermost_span(span_index: SpanIndex, thread: int, timestamp: int) -> int:
    """Return the index of the innermost span that encloses `timestamp` on `thread`, or NO_INDEX."""
    spans = span_index.spans
    hint_index = uint64(thread & _SEARCH_HINT_COUNT - 1)
    # A thread's records are nearly in order, so the lower bound is usually the hint or the span after it.
    index = span_index.search_hints[hint_index]
    if index < len(spans) and _is_sorted_before(spans, index, thread, timestamp):
        index += 1
        if unlikely(index < len(spans) and _is_sorted_before(spans, index, thread, timestamp)):
            index = _find_lower_bound(spans, index, thread, timestamp)
    elif unlikely(index > 0 and not _is_sorted_before(spans, index - 1, thread, timestamp)):
        index = _find_lower_bound(spans, index, thread, timestamp)
    span_index.search_hints[hint_index] = index
    if (
        index == len(spans)
        or spans[uint64(index)]["thread"] != thread
        or span_index.min_begin_timestamps[uint64(index)] >= timestamp
    ):
        return NO_INDEX
    while spans[uint64(index)]["begin"] >= timestamp:
        index += 1
    return index  # type: ignore[no-any-return]


@kernel(SPAN_INDEX_TYPE)
def _compute_min_begin_timestamps(span_index: SpanIndex) -> bool:
    """Fill `min_begin_timestamps` and return True, or return False if the spans are not sorted."""
    next_thread = _MAX_INT64
    next_end = _MAX_INT64
    min_begin = _MAX_INT64
    for index in range(len(span_index.spans) - 1, -1, -1):
        span = span_index.spans[uint64(index)]
        if unlikely(
            span["thread"] > next_thread or (span["thread"] == next_thread and span["end"] > next_end)
        ):
            return False
        min_begin = min(span["begin"], min_begin) if span["thread"] == next_thread else span["begin"]
        next_thread = span["thread"]
        next_end = span["end"]
        span_index.min_begin_timestamps[uint64(index)] = min_begin
    return True


@kernel(SPAN_INDEX_TYPE, make_array_type(LAUNCH_DTYPE), make_array_type("i8"))
def _fill_enclosing_indexes(span_index: SpanIndex, launches: Array, enclosing_indexes: Array) -> None:
    for index in range(len(launches)):
        launch = launches[index]
        enclosing_indexes[index] = find_innermost_span(
            span_index, int64(launch["thread"]), launch["timestamp"]
        )


@kernel(SPAN_INDEX_TYPE, make_array_type(SPAN_DTYPE))
def _apply_nodes(span_index: SpanIndex, nodes: Array) -> None:
    for node in nodes:
        enclosing_index = find_innermost_span(span_index, int64(node["thread"]), node["end"])
        if enclosing_index != NO_INDEX:
            span = span_index.spans[uint64(enclosing_index)]
            span["name_hash"] = node["name_hash"]
            has_conflict = span["block_count"] != 0 and span["block_count"] != node["block_count"]
            span["block_count"] = _CONFLICTING_BLOCK_COUNTS if has_conflict else node["block_count"]
