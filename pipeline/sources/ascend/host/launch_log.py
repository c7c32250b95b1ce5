"""Reads one device's aging and persistent launches in time order, with their names and attributes."""

from typing import NamedTuple

import msgspec
import numpy as np

from tasktap.jit.compiler import Array, int64, kernel, make_array_type, uint64
from tasktap.schemas.source_plans import AscendCapturePlan
from tasktap.schemas.wire import Kind
from tasktap.shm.memory import allocate_scratch_array
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.dictionary import (
    CAPTURE_DICTIONARY_TYPE,
    PREFETCH_DISTANCE,
    CaptureDictionary,
    find_entry,
    is_larger_than_cpu_cache,
    prefetch_entry,
)
from tasktap.sources.ascend.host import span_lookup
from tasktap.sources.ascend.host.buffered_tracks import (
    BufferedTracks,
    TrackCounts,
    convert_buffered_tracks,
    remove_v2_duplicates,
)
from tasktap.sources.ascend.host.collectives import HcclAnnotator, HcclRecords
from tasktap.sources.ascend.host.span_window import (
    SPAN_DTYPE,
    THREAD_BIT_MASK,
    SpanFilter,
    SpanWindow,
    copy_matching_spans,
    extend_to_span_bounds,
)
from tasktap.sources.ascend.host.task_tracks import (
    FLAG_FOLLOWS_HOLE,
    FLAG_REACHES_HOLE,
    LAUNCH_DTYPE,
    NO_LAUNCHES,
    NO_TRACKS,
    OPAQUE_LAUNCH_DTYPE,
    convert_tracks_to_launches,
    count_preceding_launches,
)
from tasktap.sources.ascend.record_series import (
    CHUNK_SLACK_RECORDS,
    RECORDS_PER_CHUNK,
    RecordChunk,
    RecordSeries,
    SeriesOpener,
)

_NO_LIMIT = 2**62


class LaunchLogPosition(msgspec.Struct, frozen=True, array_like=True):
    """Everything that is needed to repeat a read of the launch log."""

    aging_position: int = 0
    consumed_buffered_count: int = 0  # See `BufferedTracks.get_next_tracks`.
    span_window_positions: tuple[int, ...] = ()  # A window without a position starts at 0.
    is_in_hole: bool = False  # The aging tracks have a hole after the last launch read.
    buffered_track_counts: TrackCounts = ()
    hccl_window_positions: tuple[int, ...] = ()


class SpanContext(NamedTuple):
    """The records from which one chunk of launches gets its names and attributes."""

    track_arrays: tuple[Array, Array]  # The aging tracks and the buffered tracks.
    operator_index: span_lookup.SpanIndex
    enclosing_span_indexes: Array  # For each launch, an index in `operator_index.spans`, or NO_INDEX.
    hccl_records: HcclRecords | None


class LaunchLog:
    def __init__(
        self,
        open_series: SeriesOpener,
        dictionary: CaptureDictionary,
        plan: AscendCapturePlan,
        position: LaunchLogPosition,
    ) -> None:
        self.position = position  # The position of the next read.
        self.dictionary = dictionary
        self.dropped_hccl_record_count = 0  # HCCL records that the last read dropped at a size limit.
        self._device = plan.device
        self._aging_series = open_series(formats.AGING_TRACK_SERIES)
        self._launch_buffer = NO_LAUNCHES
        self._buffered_tracks = BufferedTracks(open_series, plan.device)
        window_positions = iter(position.span_window_positions)
        self._operator_windows = [
            SpanWindow(open_series(series), span_lookup.extract_launch_spans, next(window_positions, 0))
            for series in formats.API_EVENT_SERIES
        ]
        self._node_windows = [
            SpanWindow(open_series(series), span_lookup.extract_nodes, next(window_positions, 0))
            for series in formats.NODE_INFO_SERIES
            if plan.has_node_names
        ]
        self._span_windows = [*self._operator_windows, *self._node_windows]
        self._hccl_annotator = None
        if len(dictionary.details.text):
            self._hccl_annotator = HcclAnnotator(open_series, position.hccl_window_positions)

    def read(self) -> Array | None:
        """Return the next launches, possibly none, or None at the end. They are valid until the next read."""
        return self._read_merged_launches(self._aging_series, self._buffered_tracks.track_counts)

    def close(self) -> None:
        """Release whatever the log shares with other devices."""

    def _read_aging_launches(self, series: RecordSeries, position: int) -> tuple[RecordChunk | None, Array]:
        chunk = series.read(position)
        if chunk is None:
            return None, NO_LAUNCHES
        return chunk, self._convert_tracks(chunk.records, self._device)

    def _convert_tracks(self, tracks: Array, device: int) -> Array:
        if len(tracks) > len(self._launch_buffer):
            self._launch_buffer = allocate_scratch_array(len(tracks) + CHUNK_SLACK_RECORDS, LAUNCH_DTYPE)
        launch_count = convert_tracks_to_launches(tracks, device, self.dictionary, self._launch_buffer)
        return self._launch_buffer[:launch_count]

    def _read_merged_launches(
        self, aging_series: RecordSeries | None, track_counts: TrackCounts
    ) -> Array | None:
        """Merge the next chunk of `aging_series` with the buffered tracks within `track_counts`."""
        self.dropped_hccl_record_count = 0
        chunk = None
        launches = NO_LAUNCHES
        if aging_series:
            chunk, launches = self._read_aging_launches(aging_series, self.position.aging_position)
        aging_tracks = chunk.records if chunk else NO_TRACKS
        hole_indexes = self._find_holes(chunk)
        ends_in_hole = len(hole_indexes) > 0 and int(hole_indexes[-1]) == len(launches)
        _set_launch_flag(launches, hole_indexes, FLAG_FOLLOWS_HOLE)

        buffered_tracks, consumed_count = self._get_due_buffered_tracks(chunk, launches, track_counts)
        if chunk is None and not len(buffered_tracks):
            return None
        if len(buffered_tracks):
            has_aging_series = bool(chunk or self.position.aging_position)
            buffered_tracks = remove_v2_duplicates(
                buffered_tracks, aging_tracks, has_aging_series=has_aging_series
            )
            buffered_launches = convert_buffered_tracks(buffered_tracks, self._device, self.dictionary)
            insert_indexes = launches["timestamp"].searchsorted(buffered_launches["timestamp"])
            launches = np.insert(
                launches.view(OPAQUE_LAUNCH_DTYPE),
                insert_indexes,
                buffered_launches.view(OPAQUE_LAUNCH_DTYPE),
            ).view(LAUNCH_DTYPE)
            hole_indexes = hole_indexes + insert_indexes.searchsorted(hole_indexes)
        _set_launch_flag(launches, hole_indexes, FLAG_REACHES_HOLE)

        if len(launches) and self._has_spans():
            self._assign_names(launches, self._build_span_context(launches, (aging_tracks, buffered_tracks)))
        hccl_windows = self._hccl_annotator.windows if self._hccl_annotator else []
        self.position = LaunchLogPosition(
            aging_position=chunk.next_position if chunk else self.position.aging_position,
            consumed_buffered_count=consumed_count,
            span_window_positions=tuple(window.position for window in self._span_windows),
            is_in_hole=ends_in_hole,
            buffered_track_counts=track_counts,
            hccl_window_positions=tuple(window.position for window in hccl_windows),
        )
        return launches

    def _get_due_buffered_tracks(
        self, chunk: RecordChunk | None, aging_launches: Array, track_counts: TrackCounts
    ) -> tuple[Array, int]:
        """Return the buffered tracks up to the last of `aging_launches`, and the new consumed count.

        After the last aging `chunk`, the remaining tracks are returned one chunk at a time.
        """
        if not any(track_counts):
            return NO_TRACKS, 0
        if chunk is None:
            max_timestamp = _NO_LIMIT
        elif len(aging_launches):
            max_timestamp = aging_launches["timestamp"][-1]
        else:
            max_timestamp = -_NO_LIMIT
        return self._buffered_tracks.get_next_tracks(
            consumed_count=self.position.consumed_buffered_count,
            previous_track_counts=self.position.buffered_track_counts,
            track_counts=track_counts,
            max_timestamp=max_timestamp,
            max_count=_NO_LIMIT if chunk else RECORDS_PER_CHUNK,
        )

    def _find_holes(self, chunk: RecordChunk | None) -> Array:
        """Return, for each hole in order, how many of the launches in `chunk` precede it."""
        starts_with_hole = self.position.is_in_hole or (chunk is not None and chunk.follows_hole)
        hole_indexes = np.array([0] if starts_with_hole else [], np.int64)
        if chunk and chunk.is_damaged:
            hole_mask = np.append(chunk.records["magic"] == 0, chunk.ends_in_damage)
            preceding_counts = count_preceding_launches(chunk.records, self._device)
            hole_indexes = np.append(hole_indexes, preceding_counts[hole_mask])
        return hole_indexes

    def _has_spans(self) -> bool:
        return not all(window.is_exhausted for window in self._span_windows)

    def _build_span_context(self, launches: Array, track_arrays: tuple[Array, Array]) -> SpanContext:
        min_timestamp, max_timestamp, thread_mask = _get_launch_bounds(launches)
        span_filter = SpanFilter(
            min_timestamp=min_timestamp, max_timestamp=max_timestamp, thread_mask=thread_mask
        )
        annotator = self._hccl_annotator
        for window in self._span_windows + (annotator.windows if annotator else []):
            window.advance_to_range(span_filter)
        enclosing_windows = self._operator_windows + (annotator.step_windows if annotator else [])
        span_filter = extend_to_span_bounds(span_filter, enclosing_windows)
        operator_index = span_lookup.build_span_index(
            spans=copy_matching_spans(span_filter, self._operator_windows),
            nodes=copy_matching_spans(span_filter, self._node_windows),
        )
        return SpanContext(
            track_arrays=track_arrays,
            operator_index=operator_index,
            enclosing_span_indexes=span_lookup.find_enclosing_spans(operator_index, launches),
            hccl_records=annotator.copy_matching_records(span_filter) if annotator else None,
        )

    def _assign_names(self, launches: Array, context: SpanContext) -> None:
        _apply_operator_spans(
            launches, context.operator_index.spans, context.enclosing_span_indexes, self.dictionary
        )
        records = context.hccl_records
        if self._hccl_annotator and records and (len(records.task_infos) or len(records.op_infos)):
            self.dropped_hccl_record_count = self._hccl_annotator.annotate_launches(
                launches, context.operator_index, records, self.dictionary
            )


def _set_launch_flag(launches: Array, indexes: Array, flag: int) -> None:
    """Set `flag` on `launches` at `indexes`. An index past the last launch is ignored."""
    if len(indexes):
        launches["flags"][indexes[indexes < len(launches)]] |= flag


@kernel(make_array_type(LAUNCH_DTYPE))
def _get_launch_bounds(launches: Array) -> tuple[int, int, int]:
    """Return the earliest and latest timestamps and the thread mask of `launches`, which is not empty."""
    min_timestamp = launches[0]["timestamp"]
    max_timestamp = launches[0]["timestamp"]
    thread_mask = 0
    for launch in launches:
        min_timestamp = min(min_timestamp, launch["timestamp"])
        max_timestamp = max(max_timestamp, launch["timestamp"])
        thread_mask |= 1 << (int64(launch["thread"]) & THREAD_BIT_MASK)
    return min_timestamp, max_timestamp, thread_mask


@kernel(
    make_array_type(LAUNCH_DTYPE),
    make_array_type(SPAN_DTYPE),
    make_array_type("i8"),
    CAPTURE_DICTIONARY_TYPE,
)
def _apply_operator_spans(
    launches: Array, operator_spans: Array, enclosing_span_indexes: Array, dictionary: CaptureDictionary
) -> None:
    for index in range(len(launches)):
        span_index = enclosing_span_indexes[index]
        if span_index == span_lookup.NO_INDEX:
            continue
        if is_larger_than_cpu_cache(dictionary.names):
            later_span = operator_spans[uint64(min(span_index + PREFETCH_DISTANCE, len(operator_spans) - 1))]
            prefetch_entry(dictionary, later_span["name_hash"])
        launch = launches[index]
        span = operator_spans[uint64(span_index)]
        entry = find_entry(dictionary, span["name_hash"])
        # Only kernels get the name and block count, but a collective's copies and waits also get its kind.
        if dictionary.kinds[launch["type"]] == Kind.COMPUTE.value:
            launch["block_count"] = max(span["block_count"], 0)
            if entry:
                launch["name"] = entry
        if dictionary.kinds[entry] == Kind.COMMUNICATION.value:
            launch["kind"] = Kind.COMMUNICATION.value
