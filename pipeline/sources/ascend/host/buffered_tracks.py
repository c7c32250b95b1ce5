"""Buffers and sorts the track series that are small and not in time order: graph tasks, and task_track_v2."""

from dataclasses import dataclass

import numpy as np

from tasktap.jit.compiler import Array
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.records import make_dtype
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.dictionary import CaptureDictionary
from tasktap.sources.ascend.host.task_tracks import (
    FLAG_FLIP,
    FLAG_HAS_HIGH_STREAM_BITS,
    FLAG_PERSISTENT,
    FLAG_PERSISTENT_HOLE,
    FLAG_POSSIBLE_GRAPH_UPDATE,
    LAUNCH_DTYPE,
    convert_tracks_to_launches,
    count_preceding_launches,
    get_launch_mask,
)
from tasktap.sources.ascend.record_series import RecordChunk, RecordSeries, SeriesOpener

MAX_BUFFERED_TRACKS = 1 << 23

# A buffered track is a task_track record whose `level` and `record_type` are overwritten by the first three.
_BUFFERED_TRACK_DTYPE = make_dtype(
    64,
    series_index=("u1", 2),
    flags=("u1", 3),
    high_stream_bits=("u2", 4),
    timestamp=("i8", 16),
    ids=("i8", 24),
)
# NumPy copies a structured dtype field by field, which is much slower.
_OPAQUE_TRACK_DTYPE = np.dtype((np.void, _BUFFERED_TRACK_DTYPE.itemsize))
# The buffered series and the flags of their launches. Only the first is not task_track_v2.
_FORMATS_AND_FLAGS = (
    (formats.PERSISTENT_TRACK_SERIES, FLAG_PERSISTENT),
    (formats.PERSISTENT_TRACK_V2_SERIES, FLAG_PERSISTENT),
    (formats.AGING_TRACK_V2_SERIES, 0),
)
_NO_TIMESTAMP = -(2**63)
_TIMESTAMP_HASH_MULTIPLIER = 0x1E3779B97F4A7C15

type TrackCounts = tuple[int, ...]  # The number of tracks in each buffered series.
_ZERO_TRACK_COUNTS = (0,) * len(_FORMATS_AND_FLAGS)


@dataclass(kw_only=True)
class _SeriesState:
    series: RecordSeries
    position: int = 0
    max_timestamp: int = _NO_TIMESTAMP
    has_hole: bool = False
    ends_in_hole: bool = False


class BufferedTracks:
    """All tracks of one device in the buffered series, sorted by timestamp."""

    def __init__(self, open_series: SeriesOpener, device: int) -> None:
        self._device = device
        self._series_states = [
            _SeriesState(series=open_series(series_format)) for series_format, _ in _FORMATS_AND_FLAGS
        ]
        self.track_counts: TrackCounts = _ZERO_TRACK_COUNTS
        self._tracks = np.empty(0, _OPAQUE_TRACK_DTYPE)
        self._timestamps = np.empty(0, np.int64)
        self._indexes_in_series = np.empty(0, np.int64)
        self.read_new_tracks()

    def read_new_tracks(self) -> None:
        """Add the tracks that were written since the last call, and update `track_counts`."""
        track_arrays = [self._tracks]
        index_arrays = [self._indexes_in_series]
        counts = list(self.track_counts)
        for series_index, state in enumerate(self._series_states):
            while chunk := state.series.read(state.position):
                state.position = chunk.next_position
                new_tracks = self._convert_chunk(chunk, series_index)
                track_arrays.append(new_tracks)
                index_arrays.append(np.arange(counts[series_index], counts[series_index] + len(new_tracks)))
                counts[series_index] += len(new_tracks)
                if sum(counts) > MAX_BUFFERED_TRACKS:
                    raise TasktapError(
                        f"a capture may register at most {MAX_BUFFERED_TRACKS} graph tasks per device"
                    )
        if tuple(counts) != self.track_counts:
            tracks = np.concatenate(track_arrays).view(_BUFFERED_TRACK_DTYPE)
            sort_order = np.lexsort((tracks["series_index"], tracks["timestamp"]))
            self._tracks = tracks.view(_OPAQUE_TRACK_DTYPE).take(sort_order)
            self._timestamps = tracks["timestamp"].take(sort_order)
            self._indexes_in_series = np.concatenate(index_arrays).take(sort_order)
            self.track_counts = tuple(counts)

    def get_next_tracks(
        self,
        *,
        consumed_count: int,
        previous_track_counts: TrackCounts,
        track_counts: TrackCounts,
        max_timestamp: int,
        max_count: int,
    ) -> tuple[Array, int]:
        """Return the next tracks up to `max_timestamp`, and the new `consumed_count`.

        Track counts select a prefix of each series, so that a read is repeatable after the files have grown.
        The earliest `consumed_count` tracks within `previous_track_counts` have been returned before. This
        returns up to `max_count` further ones within `track_counts`, and any earlier ones that are new.
        """
        if track_counts == self.track_counts and (
            previous_track_counts == track_counts or not consumed_count
        ):
            due_count = int(self._timestamps.searchsorted(max_timestamp, "right"))
            end = min(max(due_count, consumed_count), consumed_count + max_count)
            return self._tracks[consumed_count:end].view(formats.TASK_TRACK_DTYPE), end
        indexes = self._select_indexes(track_counts)
        consumed_indexes = self._select_indexes(previous_track_counts or _ZERO_TRACK_COUNTS)[:consumed_count]
        start = int(indexes.searchsorted(consumed_indexes[-1], "right")) if len(consumed_indexes) else 0
        due_count = int(self._timestamps[indexes].searchsorted(max_timestamp, "right"))
        end = min(max(due_count, start), start + max_count)
        next_indexes = np.setdiff1d(indexes[:end], consumed_indexes, assume_unique=True)
        return self._tracks.take(next_indexes).view(formats.TASK_TRACK_DTYPE), end

    def _select_indexes(self, track_counts: TrackCounts) -> Array:
        """Return the buffer indexes of the first `track_counts` tracks of each series."""
        series_indexes = self._tracks.view(_BUFFERED_TRACK_DTYPE)["series_index"]
        return np.flatnonzero(self._indexes_in_series < np.take(track_counts, series_indexes))

    def _convert_chunk(self, chunk: RecordChunk, series_index: int) -> Array:
        """Return the chunk's buffered tracks, with a marker at each hole that follows a persistent track.

        A marker has the latest timestamp before its hole, which is the earliest that a lost update can have.
        """
        opaque_tracks = self._convert_records(chunk.records, series_index)
        _, series_flags = _FORMATS_AND_FLAGS[series_index]
        if series_flags != FLAG_PERSISTENT:
            return opaque_tracks
        state = self._series_states[series_index]
        tracks = opaque_tracks.view(_BUFFERED_TRACK_DTYPE)

        # Whether a hole precedes each record, and whether one follows the last.
        hole_mask = np.append(chunk.records["magic"] == 0, chunk.ends_in_hole)
        if state.ends_in_hole:
            hole_mask[0] = False  # The previous chunk has the marker for this hole.
        state.ends_in_hole = chunk.ends_in_hole
        hole_indexes = np.unique(count_preceding_launches(chunk.records, self._device)[hole_mask])
        if state.has_hole:
            tracks["flags"] |= FLAG_POSSIBLE_GRAPH_UPDATE
        elif len(hole_indexes):
            tracks["flags"][hole_indexes[0] :] |= FLAG_POSSIBLE_GRAPH_UPDATE
            state.has_hole = True

        max_timestamps = np.maximum.accumulate(np.append(state.max_timestamp, tracks["timestamp"]))
        state.max_timestamp = int(max_timestamps[-1])
        hole_indexes = hole_indexes[max_timestamps[hole_indexes] != _NO_TIMESTAMP]
        markers = np.zeros(len(hole_indexes), _BUFFERED_TRACK_DTYPE)
        markers["series_index"] = series_index
        markers["flags"] = FLAG_PERSISTENT_HOLE | FLAG_FLIP
        markers["timestamp"] = max_timestamps[hole_indexes]
        markers["ids"] = self._device
        return np.insert(opaque_tracks, hole_indexes, markers.view(_OPAQUE_TRACK_DTYPE))

    def _convert_records(self, records: Array, series_index: int) -> Array:
        """Return a copy of the device's `records` as buffered tracks, in the opaque dtype."""
        series_format, flags = _FORMATS_AND_FLAGS[series_index]
        launch_mask = get_launch_mask(records, self._device)
        records = records.view(_OPAQUE_TRACK_DTYPE)[launch_mask].view(series_format.dtype)
        opaque_tracks = records.view(_OPAQUE_TRACK_DTYPE).copy()
        high_stream_bits = np.zeros(len(records), np.uint32)
        if series_format.dtype == formats.TASK_TRACK_V2_DTYPE:
            high_stream_bits = records["stream"] >> 16
            v1_tracks = opaque_tracks.view(formats.TASK_TRACK_DTYPE)
            v1_tracks["stream"] = records["stream"]
            v1_tracks["type"] = records["type"]
            v1_tracks["length"] = formats.MIN_LENGTH_WITH_KERNEL_HASH
            v1_tracks["task"] = records["task"]
            v1_tracks["flip_number"] = records["task"] >> 16
        tracks = opaque_tracks.view(_BUFFERED_TRACK_DTYPE)
        tracks["series_index"] = series_index
        tracks["high_stream_bits"] = high_stream_bits
        tracks["flags"] = np.where(high_stream_bits, flags | FLAG_HAS_HIGH_STREAM_BITS, flags)
        return opaque_tracks


def remove_v2_duplicates(tracks: Array, aging_tracks: Array, *, has_aging_series: bool) -> Array:
    """Return the buffered `tracks` without task_track_v2 records that repeat a task_track record.

    The runtime logs both for one launch. They differ only in the width of the stream id, so a graph's v2
    record is retained if its stream id needs the high bits.
    """
    buffered_fields = tracks.view(_BUFFERED_TRACK_DTYPE)
    is_v2 = buffered_fields["series_index"] != 0
    if not is_v2.any():
        return tracks
    track_hashes = _hash_tracks(tracks)
    v1_hashes = np.concatenate([_hash_tracks(aging_tracks), track_hashes[~is_v2]])
    retained_flags = FLAG_PERSISTENT | FLAG_HAS_HIGH_STREAM_BITS
    is_duplicate = np.isin(track_hashes, v1_hashes)
    is_duplicate &= buffered_fields["flags"] & retained_flags != retained_flags
    if has_aging_series:  # A flip must not count twice, even if its original is in another chunk.
        is_duplicate |= tracks["type"] == formats.FLIP_TYPE
    unique_tracks: Array = tracks.view(_OPAQUE_TRACK_DTYPE)[~(is_v2 & is_duplicate)]
    return unique_tracks.view(formats.TASK_TRACK_DTYPE)


def convert_buffered_tracks(tracks: Array, device: int, dictionary: CaptureDictionary) -> Array:
    """Return one launch for each of the buffered `tracks`."""
    launches = np.empty(len(tracks), LAUNCH_DTYPE)
    convert_tracks_to_launches(tracks, device, dictionary, launches)
    buffered_fields = tracks.view(_BUFFERED_TRACK_DTYPE)
    launches["flags"] |= buffered_fields["flags"]
    launches["high_stream_bits"] = buffered_fields["high_stream_bits"]
    return launches


def _hash_tracks(tracks: Array) -> Array:
    hashes: Array = tracks["timestamp"] * _TIMESTAMP_HASH_MULTIPLIER + tracks["ids"]
    return hashes
