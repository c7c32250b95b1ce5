"""Reads the launches of a growing capture, and marks those whose names or attributes may be incomplete.

Each series is in order for any one thread, but the collector flushes each series at its own pace. So a series
has *passed* a launch once it has a later record of the same thread, or one a second later of any thread.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tasktap.jit.compiler import Array
from tasktap.schemas.source_plans import AscendCapturePlan
from tasktap.schemas.wire import Kind
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.dictionary import CaptureDictionary, find_entries
from tasktap.sources.ascend.host import span_lookup
from tasktap.sources.ascend.host.buffered_tracks import TrackCounts
from tasktap.sources.ascend.host.launch_log import LaunchLog, LaunchLogPosition, SpanContext
from tasktap.sources.ascend.host.span_window import SpanWindow
from tasktap.sources.ascend.host.task_tracks import FLAG_FLIP, NO_LAUNCHES
from tasktap.sources.ascend.record_series import SeriesOpener

RECENT_SPAN_COUNT = 256  # The newest spans are checked first, as they usually show that all threads passed.


class LaunchReadExtent(NamedTuple):
    """How much of the files one read used, so that it can be repeated after they have grown."""

    has_aging_chunk: bool
    buffered_track_counts: TrackCounts


class GrowingLaunchLog(LaunchLog):
    def __init__(
        self,
        open_series: SeriesOpener,
        dictionary: CaptureDictionary,
        plan: AscendCapturePlan,
        position: LaunchLogPosition,
        named_type_mask: Array,
    ) -> None:
        """`named_type_mask` marks the type entries that have names. Its owner updates it in place."""
        super().__init__(open_series, dictionary, plan, position)
        self._named_type_mask = named_type_mask
        self._max_reorder_ticks = plan.clock.host_hz  # One second.
        # The masks have one element for each launch of the last read.
        self.pending_mask = np.zeros(0, bool)  # A record that describes the launch may still be written.
        self.missing_name_mask = np.zeros(0, bool)  # The dictionary lacks one of its name hashes.
        # The launch is in a collective that the HCCL series have not passed. They may never do so.
        self.pending_hccl_mask = np.zeros(0, bool)

    def read_new_launches(self) -> tuple[Array, LaunchReadExtent] | None:
        """Return the next launches and the extent of that read, or None if there is no new data."""
        self._buffered_tracks.read_new_tracks()
        previous_aging_position = self.position.aging_position
        launches = self.read()
        if launches is None:
            return None
        has_aging_chunk = self.position.aging_position != previous_aging_position
        return launches, LaunchReadExtent(has_aging_chunk, self._buffered_tracks.track_counts)

    def reread_launches(self, position: LaunchLogPosition, extent: LaunchReadExtent) -> Array:
        """Repeat an earlier read. The launches are the same, with any names that were written since."""
        self.position = position
        aging_series = self._aging_series if extent.has_aging_chunk else None
        launches = self._read_merged_launches(aging_series, extent.buffered_track_counts)
        return NO_LAUNCHES if launches is None else launches

    def _has_spans(self) -> bool:
        return True  # A series that is empty now may get spans later.

    def _assign_names(self, launches: Array, context: SpanContext) -> None:
        operators = context.operator_index.spans
        operator_entries = find_entries(self.dictionary, operators["name_hash"])
        is_operator_unnamed = (operator_entries == 0) & (operators["name_hash"] != 0)
        lacks_name = self._find_unnamed_kernels(launches, context)
        lacks_name |= _map_to_launches(is_operator_unnamed, context.enclosing_span_indexes)

        is_pending = ~self._named_type_mask[launches["type"]]
        is_pending |= ~self._has_passed(self._operator_windows, launches["thread"], launches["timestamp"])
        if self._node_windows:
            have_nodes_passed = self._has_passed(self._node_windows, operators["thread"], operators["end"])
            is_pending |= _map_to_launches(~have_nodes_passed, context.enclosing_span_indexes)
        awaits_hccl, self.pending_hccl_mask = self._find_pending_collectives(
            launches, context, operator_entries
        )

        is_task = launches["flags"] & FLAG_FLIP == 0
        self.pending_mask = (is_pending | awaits_hccl | lacks_name) & is_task
        self.missing_name_mask = lacks_name & is_task
        super()._assign_names(launches, context)  # This comes last, because it overwrites `thread`.

    def _find_unnamed_kernels(self, launches: Array, context: SpanContext) -> Array:
        """Return which of `launches` have a kernel hash that the dictionary lacks."""
        mask = np.zeros(len(launches), bool)
        candidate_indexes = np.flatnonzero(launches["kernel"] == 0)
        if len(candidate_indexes):
            for tracks in context.track_arrays:
                has_hash = tracks["length"] >= formats.MIN_LENGTH_WITH_KERNEL_HASH
                timestamps = tracks["timestamp"][self._find_unknown_hashes(tracks["kernel_hash"]) & has_hash]
                mask[candidate_indexes] |= np.isin(launches["timestamp"][candidate_indexes], timestamps)
        return mask

    def _find_pending_collectives(
        self, launches: Array, context: SpanContext, operator_entries: Array
    ) -> tuple[Array, Array]:
        """Return which launches should still get HCCL data, and which the HCCL series have not passed."""
        no_launches_mask = np.zeros(len(launches), bool)
        annotator = self._hccl_annotator
        records = context.hccl_records
        collective_indexes = np.flatnonzero(
            self.dictionary.kinds[operator_entries] == Kind.COMMUNICATION.value
        )
        if not (len(collective_indexes) and records and annotator):
            return no_launches_mask, no_launches_mask
        span_index = span_lookup.build_span_index(context.operator_index.spans.take(collective_indexes))
        collectives = span_index.spans
        awaits_data = np.zeros(len(collectives), bool)
        is_not_passed = np.zeros(len(collectives), bool)
        for infos, windows in (
            (records.task_infos, annotator.task_info_windows),
            (records.op_infos, annotator.op_info_windows),
        ):
            is_not_passed |= ~self._has_passed(windows, collectives["thread"], collectives["end"])
            # A collective waits for the group name of any record that it encloses.
            unnamed_timestamps = np.sort(infos["begin"][self._find_unknown_hashes(infos["name_hash"])])
            first_enclosed = unnamed_timestamps.searchsorted(collectives["begin"])
            awaits_data |= first_enclosed < unnamed_timestamps.searchsorted(collectives["end"], "right")
        # The HCCL series may stay absent or idle, so the launch spans show how much host time has elapsed.
        max_timestamp = max(window.max_timestamp for window in self._operator_windows)
        awaits_data |= is_not_passed & (collectives["end"] > max_timestamp - self._max_reorder_ticks)
        if not (awaits_data.any() or is_not_passed.any()):
            return no_launches_mask, no_launches_mask
        enclosing_indexes = span_lookup.find_enclosing_spans(span_index, launches)
        return _map_to_launches(awaits_data, enclosing_indexes), _map_to_launches(
            is_not_passed, enclosing_indexes
        )

    def _find_unknown_hashes(self, hashes: Array) -> Array:
        """Return which of `hashes` are nonzero and missing from the dictionary."""
        mask: Array = (find_entries(self.dictionary, hashes) == 0) & (hashes != 0)
        return mask

    def _has_passed(self, windows: Sequence[SpanWindow], threads: Array, timestamps: Array) -> Array:
        """Return, for each pair of `threads` and `timestamps`, whether `windows` have passed it."""
        if not len(threads):
            return np.zeros(0, bool)
        # Removing adjacent duplicates first makes `unique` cheap.
        unique_threads = np.unique(np.append(threads[0], threads[1:][threads[1:] != threads[:-1]]))
        passed_by_all_threads = max(window.max_timestamp for window in windows) - self._max_reorder_ticks
        passed_timestamps = np.full(len(unique_threads), passed_by_all_threads)
        max_timestamp = timestamps.max()
        blocks = [spans for window in windows for spans in window.iterate_span_blocks()][::-1]
        if blocks:
            blocks.insert(0, blocks[0][-RECENT_SPAN_COUNT:])
        for spans in blocks:
            thread_indexes = unique_threads.searchsorted(spans["thread"]).clip(max=len(unique_threads) - 1)
            is_relevant = unique_threads[thread_indexes] == spans["thread"]
            np.maximum.at(passed_timestamps, thread_indexes[is_relevant], spans["begin"][is_relevant])
            if passed_timestamps.min() > max_timestamp:
                return np.ones(len(threads), bool)
        mask: Array = passed_timestamps[unique_threads.searchsorted(threads)] > timestamps
        return mask


def _map_to_launches(span_mask: Array, enclosing_span_indexes: Array) -> Array:
    """Return, for each launch, the `span_mask` value of its enclosing span, or False if it has none."""
    if not span_mask.any():
        return np.zeros(len(enclosing_span_indexes), bool)
    launch_mask: Array = np.append(span_mask, False)[enclosing_span_indexes]
    return launch_mask
