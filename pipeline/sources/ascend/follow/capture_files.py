"""Polls the files that one device of a growing capture needs, and detects the capture's end."""

import os
from pathlib import Path

import numpy as np

from tasktap.schemas.source_plans import LiveCapturePlan
from tasktap.sources.ascend import dictionary, formats
from tasktap.sources.ascend.capture import completion
from tasktap.sources.ascend.capture.completion import FILE_WAIT_TIMEOUT_NS
from tasktap.sources.ascend.follow.growing_dictionary import GrowingDictionaryText
from tasktap.sources.ascend.follow.growing_series import GrowingSeries
from tasktap.sources.ascend.follow.slice_tracker import SliceDirectoryPoller, SliceTracker
from tasktap.sources.ascend.record_series import SeriesLossLog
from tasktap.sources.kernel_classifier import KernelClassifier
from tasktap.vendors.ascend.chips import HWTS_CHIP_MODELS

_END_CHECK_INTERVAL_NS = FILE_WAIT_TIMEOUT_NS // 10
# How long the files must be unchanged for a capture to be final, if its collector exited without end_info.
_COLLECTOR_EXIT_TIMEOUT_NS = 2 * FILE_WAIT_TIMEOUT_NS
# How long the files must be unchanged before decoding continues despite a hole in the persistent tracks.
_PERSISTENT_HOLE_TIMEOUT_NS = 2 * FILE_WAIT_TIMEOUT_NS

_DICTIONARY_SERIES_NAMES = (formats.HASH_DICTIONARY_SERIES_NAME, formats.TYPE_DICTIONARY_SERIES_NAME)
_PERSISTENT_TRACK_SERIES = (formats.PERSISTENT_TRACK_SERIES, formats.PERSISTENT_TRACK_V2_SERIES)
_HOST_RECORD_SERIES = (
    formats.AGING_TRACK_SERIES,
    formats.PERSISTENT_TRACK_SERIES,
    formats.EXPAND_SPEC_SERIES,
    *formats.TRACK_V2_SERIES,
    *formats.API_EVENT_SERIES,
    *formats.NODE_INFO_SERIES,
    *formats.ALL_HCCL_SERIES,
)


class GrowingCaptureFiles:
    """The series and dictionary of one device. `active_slice_numbers` is from a checkpoint, or empty."""

    def __init__(
        self,
        plan: LiveCapturePlan,
        active_slice_numbers: dict[str, int],
        now_ns: int,
        classifier: KernelClassifier,
    ) -> None:
        capture = plan.capture
        self._classifier = classifier
        self._collector = plan.collector
        self._device = capture.device
        self._has_wide_ids = capture.chip in formats.WIDE_ID_CHIPS
        self._is_hwts = capture.chip in HWTS_CHIP_MODELS
        device_data_directory = Path(os.fsdecode(capture.device_data_directory))
        self._device_directory = device_data_directory.parent
        self.host_data_directory = Path(os.fsdecode(capture.host_data_directory))

        log_name = formats.get_device_log_format(capture.device, capture.chip).name
        host_names = [*_DICTIONARY_SERIES_NAMES, *(series.name for series in _HOST_RECORD_SERIES)]
        device_trackers = {log_name: SliceTracker(active_slice_numbers.get(log_name, 0))}
        host_trackers = {name: SliceTracker(active_slice_numbers.get(name, 0)) for name in host_names}
        self._trackers = device_trackers | host_trackers
        self._device_poller = SliceDirectoryPoller(device_data_directory, device_trackers)
        self._host_poller = SliceDirectoryPoller(self.host_data_directory, host_trackers)
        self._opened_series: list[GrowingSeries] = []

        self._hash_text, self._type_text = (
            GrowingDictionaryText(host_trackers[name], self.host_data_directory / name)
            for name in _DICTIONARY_SERIES_NAMES
        )
        self._type_lines = b""
        empty_dictionary = dictionary.build_dictionary(
            b"", b"", has_wide_ids=self._has_wide_ids, is_hwts=self._is_hwts, classifier=classifier
        )
        self.dictionary = dictionary.allocate_detail_storage(empty_dictionary)
        # For each type entry, whether type_info_dic has named it. Entry 0 needs no name.
        self.named_type_mask = np.arange(dictionary.FIRST_NAME_ENTRY) == 0

        self.has_new_host_data = False  # The reader clears this.
        self.has_end_info = completion.has_end_info(self._device_directory, self._device)
        self.has_collector_exited = False
        # Once the capture is final, no more data is expected, and whatever is missing counts as lost.
        self.is_final = self.has_end_info and completion.is_capture_unmodified(self._device_directory)
        self._last_change_ns = now_ns
        self._last_end_check_ns = now_ns
        self.poll(now_ns, is_final=self.is_final)

    @property
    def active_slice_numbers(self) -> dict[str, int]:
        """The active slice of each series, by name, unless it is slice 0."""
        return {
            name: tracker.active_slice_number
            for name, tracker in self._trackers.items()
            if tracker.active_slice_number
        }

    @property
    def has_hccl(self) -> bool:
        return any(self._trackers[series.name].watermarks for series in formats.ALL_HCCL_SERIES)

    def has_pending_persistent_hole(self, now_ns: int) -> bool:
        """Return whether the persistent tracks have a hole that may still be filled."""
        if self.is_final or now_ns - self._last_change_ns >= _PERSISTENT_HOLE_TIMEOUT_NS:
            return False
        return any(self._trackers[series.name].has_pending_hole() for series in _PERSISTENT_TRACK_SERIES)

    def report_truncated_ends(self) -> None:
        for series in self._opened_series:
            series.report_truncated_end()

    def report_dictionary_holes(self, loss_log: SeriesLossLog) -> None:
        self._hash_text.report_holes(loss_log)
        self._type_text.report_holes(loss_log)

    def open_series(self, series_format: formats.SeriesFormat, loss_log: SeriesLossLog) -> GrowingSeries:
        """Return a new series reader. The flip log is always empty: it fills too slowly to be flushed."""
        tracker = self._trackers.get(series_format.name, SliceTracker())
        series = GrowingSeries(tracker, series_format, loss_log)
        series.is_final = self.is_final
        self._opened_series.append(series)
        return series

    def poll(self, now_ns: int, *, is_final: bool = False) -> None:
        """Check the files for new data. With `is_final`, or once the capture has ended, make it final."""
        # The device is polled first, so that the view of the host's files is never the older one.
        has_changed = self._device_poller.poll(now_ns, is_final=is_final)
        if self._host_poller.poll(now_ns, is_final=is_final) or is_final:
            has_changed = True
            self.has_new_host_data = True
            self._update_dictionary(is_final)
        if is_final:
            self.is_final = True
            for series in self._opened_series:
                series.is_final = True
        elif self._update_collector_state(now_ns) or has_changed:
            self._last_change_ns = now_ns
        elif self._has_capture_ended(now_ns):
            self.poll(now_ns, is_final=True)

    def _has_capture_ended(self, now_ns: int) -> bool:
        unchanged_ns = now_ns - self._last_change_ns
        if self.has_end_info:
            return unchanged_ns >= FILE_WAIT_TIMEOUT_NS
        return self.has_collector_exited and unchanged_ns >= _COLLECTOR_EXIT_TIMEOUT_NS

    def _update_collector_state(self, now_ns: int) -> bool:
        """Periodically update `has_end_info` and `has_collector_exited`. Return whether either changed."""
        if self.has_end_info or now_ns - self._last_end_check_ns < _END_CHECK_INTERVAL_NS:
            return False
        self._last_end_check_ns = now_ns
        had_exited = self.has_collector_exited
        self.has_end_info = (
            completion.has_end_info(self._device_directory, self._device)
            or not self._device_directory.exists()
        )
        self.has_collector_exited = not self.has_end_info and completion.has_collector_exited(self._collector)
        return self.has_end_info or self.has_collector_exited != had_exited

    def _update_dictionary(self, is_final: bool) -> None:
        new_hash_lines = self._hash_text.read(is_final=is_final)
        new_type_lines = self._type_text.read(is_final=is_final)
        if new_hash_lines:
            self.dictionary = dictionary.add_hashed_names(self.dictionary, new_hash_lines, self._classifier)
        if new_type_lines:
            self._type_lines += new_type_lines
            self.dictionary = dictionary.set_type_names(
                self.dictionary, self._type_lines, has_wide_ids=self._has_wide_ids, is_hwts=self._is_hwts
            )
            for runtime_type in dictionary.parse_runtime_type_names(self._type_lines):
                if runtime_type < dictionary.MAX_RUNTIME_TYPES:
                    self.named_type_mask[dictionary.FIRST_RUNTIME_TYPE_ENTRY + runtime_type] = True
