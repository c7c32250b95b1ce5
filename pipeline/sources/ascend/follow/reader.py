"""Reads one device of a capture that the collector is still writing.

A device record is decoded once the launch log has passed its time, and the launches up to there have their
names. It waits for at most FILE_WAIT_TIMEOUT_NS. Then it is *overdue*, and is decoded with what is known.
"""

import time
from collections.abc import Sequence

import msgspec
import numpy as np

from tasktap.jit.compiler import Array
from tasktap.schemas import wire
from tasktap.schemas.source_plans import LiveCapturePlan
from tasktap.shm.memory import BytesLike
from tasktap.shm.record_writer import RecordWriter
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.capture.completion import FILE_WAIT_TIMEOUT_NS
from tasktap.sources.ascend.capture.planner import read_expand_ids
from tasktap.sources.ascend.capture.reader import MIN_HCCL_CHUNK_RECORDS, AscendLogReader, iterate_read_budget
from tasktap.sources.ascend.decode.decoder_state import (
    DEVICE_FLIP_DTYPE,
    INFINITY,
    MAX_CLOCK_ERROR_NS,
    DecoderStatus,
)
from tasktap.sources.ascend.decode.preprocessor import ID_MODE_CLASSIC, ID_MODE_EXPAND, ID_MODE_WIDE
from tasktap.sources.ascend.decode.stream_epochs import TASK_ID_BITS
from tasktap.sources.ascend.follow.capture_files import GrowingCaptureFiles
from tasktap.sources.ascend.follow.growing_series import ChunkBounds, GrowingSeries
from tasktap.sources.ascend.follow.pending_launches import GrowingLaunchLog, LaunchReadExtent
from tasktap.sources.ascend.host.launch_log import LaunchLogPosition
from tasktap.sources.ascend.host.task_tracks import NO_LAUNCHES
from tasktap.sources.ascend.record_series import SeriesLossLog
from tasktap.sources.base import FillResult, SourceLoss
from tasktap.sources.kernel_classifier import DEFAULT_KERNEL_CLASSIFIER, KernelClassifier

POLL_INTERVAL_NS = 100_000_000
# New data is read only after this delay, so that other threads and series can log what precedes it.
REORDER_DELAY_NS = 100_000_000
HCCL_WAIT_TIMEOUT_NS = 1_000_000_000  # For HCCL records that are already late by the host's timestamps.
# For pending launches that have their names, while an overdue record's launch may be queued behind them.
BLOCKING_LAUNCH_TIMEOUT_NS = FILE_WAIT_TIMEOUT_NS // 5
DRAIN_TIMEOUT_NS = 1_500_000_000  # This is within the time that a stopping run allows its sources.
MAX_PENDING_FLIPS = 1 << 15
LATE_LAUNCH_REASON = "a launch was not logged in time"
LATE_NAME_REASON = "a name was not logged in time"
_LENGTH_PREFIX_BYTES = 4


class _FollowCheckpoint(msgspec.Struct, array_like=True):
    """The state that `GrowingCaptureReader` saves in addition to that of its base class."""

    active_slice_numbers: dict[str, int] = {}
    device_chunk_bounds: ChunkBounds | None = None
    track_chunk_bounds: ChunkBounds | None = None
    launch_extent: LaunchReadExtent | None = None  # The extent of the current launches, if there are any.
    released_launch_count: int = 0  # How many of the current launches the decoder may read.
    flip_scan_position: int = 0  # The aging tracks have been searched for flips up to this position.
    flip_scan_time_ns: int = -INFINITY  # The time of the last track that was searched.
    pending_flips: bytes = b""
    is_id_mode_known: bool = False
    max_released_task: int = -1  # With wide ids, the highest task id among the last released launches.


class GrowingCaptureReader(AscendLogReader):
    def __init__(
        self,
        plan: LiveCapturePlan,
        saved_state: Sequence[bytes] | None,
        classifier: KernelClassifier = DEFAULT_KERNEL_CLASSIFIER,
    ) -> None:
        self._follow_state = _FollowCheckpoint()
        if saved_state:
            self._follow_state, saved_state = _split_saved_state(saved_state)
        self._now_ns = time.monotonic_ns()
        self._last_poll_ns = self._now_ns
        self._launches_observed_ns = self._now_ns
        self._drain_deadline_ns = INFINITY
        self._current_launches = NO_LAUNCHES  # The decoder's `_launches` are the released prefix of these.
        self._is_waiting_for_poll = False
        self._files = GrowingCaptureFiles(
            plan, self._follow_state.active_slice_numbers, self._now_ns, classifier
        )
        self._flip_scan_series = self._files.open_series(formats.AGING_TRACK_SERIES, SeriesLossLog())
        self._expand_spec_series = self._files.open_series(formats.EXPAND_SPEC_SERIES, SeriesLossLog())
        super().__init__(plan.capture, self._files.dictionary, self._open_growing_series, saved_state)
        self._decoder_context.config["is_growing"] = 1
        self._set_pending_flips(np.frombuffer(bytearray(self._follow_state.pending_flips), DEVICE_FLIP_DTYPE))
        self._apply_file_changes()

    def begin_drain(self) -> bool:
        self._now_ns = time.monotonic_ns()
        self._drain_deadline_ns = min(self._drain_deadline_ns, self._now_ns + DRAIN_TIMEOUT_NS)
        self._files.poll(self._now_ns, is_final=True)
        self._apply_file_changes()
        return True

    def serialize_state(self) -> Sequence[BytesLike]:
        """Return the base class's parts, with the length and bytes of `_FollowCheckpoint` before the last."""
        self._follow_state.active_slice_numbers = self._files.active_slice_numbers
        self._follow_state.device_chunk_bounds = self._device_series.last_chunk_bounds
        self._follow_state.track_chunk_bounds = self._track_series.last_chunk_bounds
        self._follow_state.pending_flips = self._get_pending_flips().tobytes()
        *leading_parts, last_part = super().serialize_state()
        encoded_state = wire.encode(self._follow_state)
        length_prefix = len(encoded_state).to_bytes(_LENGTH_PREFIX_BYTES, "little")
        return [*leading_parts, b"".join((length_prefix, encoded_state, last_part))]

    def _open_growing_series(
        self, series_format: formats.SeriesFormat, loss_log: SeriesLossLog
    ) -> GrowingSeries:
        series = self._files.open_series(series_format, loss_log)
        if loss_log is not self._loss_log:  # This is the lookahead's reader of the device log.
            return series
        if series_format.magic == formats.DEVICE_MAGIC:
            series.last_chunk_bounds = self._follow_state.device_chunk_bounds
            self._device_series = series
        elif series_format == formats.AGING_TRACK_SERIES:
            series.last_chunk_bounds = self._follow_state.track_chunk_bounds
            self._track_series = series
        return series

    def _resume_from_position(self, position: LaunchLogPosition) -> None:
        self._growing_log = GrowingLaunchLog(
            self._open_record_series, self._dictionary, self._plan, position, self._files.named_type_mask
        )
        self._launch_log = self._growing_log
        self._launches = NO_LAUNCHES
        self._preprocessed_records = self._preprocess_buffer
        self._chunk = None
        bounds = self._device_series.last_chunk_bounds
        if bounds and bounds.position == self._checkpoint.device_log_position:
            self._read_records()

    def _apply_file_changes(self) -> None:
        """Update the dictionary, the read limits and the id mode after a poll."""
        self._dictionary = self._files.dictionary
        self._launch_log.dictionary = self._files.dictionary
        self._files.report_dictionary_holes(self._loss_log)
        self._device_series.max_observed_ns = self._now_ns - REORDER_DELAY_NS
        self._track_series.max_observed_ns = self._now_ns - REORDER_DELAY_NS
        if self._files.has_hccl:
            self._track_series.max_chunk_bytes = MIN_HCCL_CHUNK_RECORDS * formats.TASK_TRACK_DTYPE.itemsize
        if self._id_mode == ID_MODE_WIDE or self._is_hwts:
            self._follow_state.is_id_mode_known = True
        elif self._expand_spec_series.last_chunk_bounds is None:
            self._read_id_mode()

    def _read_id_mode(self) -> None:
        chunk = self._expand_spec_series.read(0)
        if chunk is None or not len(chunk.records):
            return
        self._follow_state.is_id_mode_known = True
        self._id_mode = ID_MODE_EXPAND if chunk.records[0]["expand"] == 1 else ID_MODE_CLASSIC
        if self._chunk:
            self._read_records()  # The current chunk was preprocessed before the mode was known.

    def _read_records(self) -> None:
        super()._read_records()
        state = self._decoder_state
        if self._device_series.is_last_chunk_deleted:
            if state["has_current_record"]:  # It was counted as read, and will never be written.
                state["filtered_count"] += 1
            state["has_current_record"] = 0
            state["record_index"] = 0
        self._chunk_end_ns = -INFINITY
        if self._chunk:
            self._chunk_end_ns = int(self._preprocessed_records["time_ns"].max(initial=-INFINITY))

    def _read_launches(self) -> None:
        """Read the current launches again. `_read_next_launches` advances to new ones."""
        follow_state = self._follow_state
        self._files.has_new_host_data = False
        extent = follow_state.launch_extent
        if not (extent and self._checkpoint.launch_log_position):
            return
        self._current_launches = self._growing_log.reread_launches(
            self._checkpoint.launch_log_position, extent
        )
        released_count = min(follow_state.released_launch_count, len(self._current_launches))
        if extent.has_aging_chunk and self._track_series.is_last_chunk_deleted:
            released_count = 0
        follow_state.released_launch_count = released_count
        self._decoder_state["launch_index"] = min(self._decoder_state["launch_index"], released_count)
        self._launches = self._current_launches[:released_count]

    def _decode_chunks(self, writer: RecordWriter, until_ns: int) -> FillResult:
        self._now_ns = time.monotonic_ns()
        if self._now_ns >= self._drain_deadline_ns:
            return FillResult.DONE
        if not self._files.is_final:
            if self._now_ns - self._last_poll_ns >= POLL_INTERVAL_NS:
                self._last_poll_ns = self._now_ns
                self._files.poll(self._now_ns)
                self._apply_file_changes()
            elif self._is_waiting_for_poll:
                return FillResult.IDLE
        if self._files.has_pending_persistent_hole(self._now_ns):
            result = FillResult.NOT_DUE
        else:
            result = self._decode_due_records(writer)
        self._is_waiting_for_poll = result is FillResult.NOT_DUE
        if result is FillResult.DONE:
            self._files.report_truncated_ends()
            if self._files.has_collector_exited:
                loss = SourceLoss(reason="the collector died", count=0, unit="records", lower_bound=True)
                self._loss_log.unreported_losses.append(loss)
        return result

    def _decode_due_records(self, writer: RecordWriter) -> FillResult:
        state = self._decoder_state
        follow_state = self._follow_state
        state["is_host_paused"] = 0
        first_unreleased_ns = INFINITY
        for _ in iterate_read_budget():
            if self._chunk is None:
                self._read_records()
                state["is_host_paused"] = 0
                first_unreleased_ns = INFINITY
                if self._chunk is None:
                    return FillResult.DONE if self._files.is_final else FillResult.NOT_DUE
            if self._scan_for_flips():
                continue
            chunk_age_ns = self._now_ns - self._device_series.last_chunk_observed_ns
            is_overdue = self._files.is_final or chunk_age_ns >= FILE_WAIT_TIMEOUT_NS
            state["is_overdue"] = is_overdue
            if not follow_state.is_id_mode_known:
                if not is_overdue:
                    return FillResult.NOT_DUE
                # This raises if expand_stream_spec was written and is lost. Otherwise the plan's mode holds.
                read_expand_ids(self._files.host_data_directory, is_complete=True)
                follow_state.is_id_mode_known = True

            until_ns = INFINITY
            if not is_overdue:
                until_ns = min(follow_state.flip_scan_time_ns, first_unreleased_ns) - MAX_CLOCK_ERROR_NS
            first_record_index = int(state["record_index"])
            status = self._run_decoder(writer, until_ns)
            self._report_late_launches(first_record_index)
            if status == DecoderStatus.NEEDS_RECORDS:
                self._checkpoint.device_log_position = self._chunk.next_position
                state["record_index"] = 0
                self._chunk = None
            elif status == DecoderStatus.NEEDS_CAPACITY:
                return FillResult.HAS_MORE
            elif status != DecoderStatus.NEEDS_LAUNCHES or state["is_host_paused"]:
                return FillResult.NOT_DUE
            elif not self._release_launches():
                state["is_host_paused"] = 1
                timestamps = self._current_launches["timestamp"][follow_state.released_launch_count :]
                first_unreleased_ns = INFINITY
                if len(timestamps):
                    first_unreleased_ns = int(self._convert_to_wall_ns(timestamps.min()))
        return FillResult.HAS_MORE

    def _release_launches(self) -> bool:
        """Give the decoder the next launches that are complete or have timed out. Return False if none is."""
        follow_state = self._follow_state
        if follow_state.released_launch_count == len(self._current_launches):
            self._read_next_launches()
            if not len(self._current_launches):
                return follow_state.launch_extent is not None
        elif self._files.has_new_host_data:
            self._read_launches()
        start = follow_state.released_launch_count
        must_wait = self._find_waiting_launches(start)
        end = start + int(must_wait.argmax()) if must_wait.any() else len(self._current_launches)
        follow_state.released_launch_count = end
        self._launches = self._current_launches[:end]
        self._report_missing_names(
            LATE_NAME_REASON, int(self._growing_log.missing_name_mask[start:end].sum())
        )
        if end > start:
            follow_state.max_released_task = int(_get_wide_task_ids(self._current_launches[start:end]).max())
        return end > start or start == len(self._current_launches)

    def _read_next_launches(self) -> None:
        """Replace the current launches with the next chunk, of which none is released yet."""
        self._checkpoint.launch_log_position = self._growing_log.position
        self._current_launches, extent = self._growing_log.read_new_launches() or (NO_LAUNCHES, None)
        self._follow_state.launch_extent = extent
        self._follow_state.released_launch_count = 0
        self._decoder_state["launch_index"] = 0
        self._launches = NO_LAUNCHES
        self._files.has_new_host_data = False
        self._launches_observed_ns = self._now_ns
        if extent and extent.has_aging_chunk:
            self._launches_observed_ns = self._track_series.last_chunk_observed_ns
        self._report_dropped_hccl_records()

    def _find_waiting_launches(self, start: int) -> Array:
        """Return which of the current launches from index `start` on must not be released yet."""
        log = self._growing_log
        launches = self._current_launches[start:]
        end = len(self._current_launches)
        age_ns = self._now_ns - self._launches_observed_ns
        if self._files.is_final or age_ns >= FILE_WAIT_TIMEOUT_NS:
            return np.zeros(len(launches), bool)
        must_wait: Array = log.pending_mask[start:end]
        if age_ns < HCCL_WAIT_TIMEOUT_NS:
            must_wait = must_wait | log.pending_hccl_mask[start:end]
        if self._decoder_state["is_overdue"]:
            must_wait = must_wait & (np.arange(len(launches)) > self._find_last_required_launch(launches))
            if self._is_current_launch_unread() and age_ns >= BLOCKING_LAUNCH_TIMEOUT_NS:
                must_wait &= log.missing_name_mask[start:]
        return must_wait

    def _is_current_launch_unread(self) -> bool:
        """Return whether the launches read so far end before the task of the current device record."""
        record = self._preprocessed_records[self._decoder_state["record_index"]]
        task = int(record["task"])
        if self._id_mode == ID_MODE_WIDE:
            return task > self._follow_state.max_released_task
        slot = self._decoder_context.slot_by_stream_id[record["stream"]]
        last_launch_position = int(self._decoder_context.streams["last_launch_position"][slot])
        return last_launch_position < int(self._decoder_state["epoch"]) << TASK_ID_BITS | task

    def _find_last_required_launch(self, launches: Array) -> int:
        """Return the index of the last of `launches` that the current chunk's records need, or -1.

        A launch is matched by ids as well as by time, because the host and device clocks drift apart.
        """
        if self._id_mode == ID_MODE_WIDE:
            keys = _get_wide_task_ids(launches) << 32 | formats.UNKNOWN_STREAM
        else:
            keys = launches["task"].astype(np.int64) << 32 | launches["stream"]
        is_required = np.isin(keys, self._preprocessed_records["key"][self._decoder_state["record_index"] :])
        is_required |= (
            self._convert_to_wall_ns(launches["timestamp"]) <= self._chunk_end_ns + MAX_CLOCK_ERROR_NS
        )
        return int(np.flatnonzero(is_required).max(initial=-1))

    def _scan_for_flips(self) -> bool:
        """Search the next aging tracks for destroyed streams. Return False if no chunk was read.

        The scan stays ahead of the current device records, and replaces the device's flip log.
        """
        follow_state = self._follow_state
        pending_flips = self._get_pending_flips()
        is_scan_ahead = follow_state.flip_scan_time_ns > self._chunk_end_ns + MAX_CLOCK_ERROR_NS
        if is_scan_ahead or len(pending_flips) > MAX_PENDING_FLIPS:
            return False
        chunk = self._flip_scan_series.read(follow_state.flip_scan_position)
        if chunk is None:
            return False
        follow_state.flip_scan_position = chunk.next_position
        tracks = chunk.records
        if len(tracks):  # With the maximum instead of the last, one damaged timestamp would end all waiting.
            follow_state.flip_scan_time_ns = int(self._convert_to_wall_ns(tracks["timestamp"][-1]))
        is_destroy = (tracks["type"] == formats.FLIP_TYPE) & (
            tracks["flip_number"] == formats.STREAM_DESTROYED_FLIP
        )
        destroy_tracks = tracks[is_destroy & (tracks["device"] == self._plan.device)]
        if len(destroy_tracks):
            new_flips = np.empty(len(destroy_tracks), DEVICE_FLIP_DTYPE)
            new_flips["time_ns"] = self._convert_to_wall_ns(destroy_tracks["timestamp"])
            new_flips["stream"] = destroy_tracks["stream"]
            new_flips["is_destroy"] = 1
            flips = np.concatenate([pending_flips, new_flips])
            self._set_pending_flips(flips[flips["time_ns"].argsort(kind="stable")])
        return True

    def _get_pending_flips(self) -> Array:
        return self._decoder_context.flips[self._decoder_state["flip_index"] :]

    def _set_pending_flips(self, flips: Array) -> None:
        self._decoder_context = self._decoder_context._replace(flips=flips)
        self._decoder_state["flip_index"] = 0

    def _convert_to_wall_ns(self, host_timestamps: Array) -> Array:
        clock = self._plan.clock
        elapsed_ns = (host_timestamps - float(clock.host_ticks)) * (formats.NS_PER_SECOND / clock.host_hz)
        wall_ns: Array = clock.wall_ns + np.clip(elapsed_ns, -INFINITY // 2, INFINITY // 2).astype(np.int64)
        return wall_ns

    def _report_late_launches(self, first_record_index: int) -> None:
        """Report the tasks from `first_record_index` on that were decoded before their launch was logged."""
        state = self._decoder_state
        late_count = int(state["late_launch_count"])
        state["late_launch_count"] = 0
        # The decoder does not count these with wide ids. Those only increase, so a higher id is a late one.
        if self._id_mode == ID_MODE_WIDE and state["is_host_paused"]:
            decoded_records = self._preprocessed_records[first_record_index : state["record_index"]]
            is_begin = decoded_records["function_and_type"] & formats.FUNCTION_MASK == formats.TASK_BEGIN
            is_late = decoded_records["task"].astype(np.int64) > self._follow_state.max_released_task
            late_count = int((is_begin & is_late).sum())
        self._report_missing_names(LATE_LAUNCH_REASON, late_count)

    def _report_missing_names(self, reason: str, count: int) -> None:
        # After a regular end, the data is not late but absent, which a finished capture does not report.
        if count and not (self._files.is_final and self._files.has_end_info):
            loss = SourceLoss(reason=reason, count=count, unit="names", lower_bound=False)
            self._loss_log.unreported_losses.append(loss)


def _split_saved_state(saved_state: Sequence[bytes]) -> tuple[_FollowCheckpoint, list[bytes]]:
    """Split the result of `serialize_state` into the `_FollowCheckpoint` and the base class's parts."""
    *leading_parts, last_part = saved_state
    end_offset = _LENGTH_PREFIX_BYTES + int.from_bytes(last_part[:_LENGTH_PREFIX_BYTES], "little")
    follow_state = msgspec.msgpack.decode(last_part[_LENGTH_PREFIX_BYTES:end_offset], type=_FollowCheckpoint)
    return follow_state, [*leading_parts, last_part[end_offset:]]


def _get_wide_task_ids(launches: Array) -> Array:
    task_ids: Array = launches["flip_number"].astype(np.int64) << TASK_ID_BITS | launches["task"]
    return task_ids
