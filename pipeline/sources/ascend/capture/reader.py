"""Reads one device of a capture: supplies the decoder with chunks, and checkpoints its position."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from tasktap.jit.compiler import Array
from tasktap.schemas import wire
from tasktap.schemas.events import Ledger
from tasktap.schemas.records import RecordOp
from tasktap.schemas.source_plans import AscendCapturePlan
from tasktap.shm.memory import BytesLike, allocate_scratch_array, view_as_bytes
from tasktap.shm.record_writer import RecordWriter, append_marker
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.decode import (
    device_records,
    hole_detection,
    lookahead,
    preprocessor,
    stream_epochs,
)
from tasktap.sources.ascend.decode.context_factory import (
    LOSS_REASON_BY_COUNTER,
    STREAM_ID_COUNT,
    create_decoder_context,
)
from tasktap.sources.ascend.decode.decoder_state import NO_RECORDS, PREPROCESSED_RECORD_DTYPE, DecoderStatus
from tasktap.sources.ascend.dictionary import CaptureDictionary, allocate_detail_storage, build_dictionary
from tasktap.sources.ascend.dictionary_files import read_dictionary_text
from tasktap.sources.ascend.host.launch_cache import CachedLaunchLog, LaunchCache, get_launch_cache
from tasktap.sources.ascend.host.launch_log import LaunchLog, LaunchLogPosition
from tasktap.sources.ascend.host.task_tracks import NO_LAUNCHES
from tasktap.sources.ascend.record_series import (
    CHUNK_SLACK_RECORDS,
    RECORDS_PER_CHUNK,
    RecordSeries,
    SeriesLossLog,
    SeriesOpener,
    SliceFileSeries,
    iterate_chunks,
    strip_record_padding,
)
from tasktap.sources.ascend.slice_files import SliceListing
from tasktap.sources.base import FillResult, SourceLoss, SourceReader
from tasktap.sources.kernel_classifier import DEFAULT_KERNEL_CLASSIFIER, KernelClassifier
from tasktap.vendors.ascend.chips import HWTS_CHIP_MODELS

# Limits on one `fill_ring` call. Without them, a long range with nothing to write would look like a hang.
MAX_READS_PER_FILL = 64
MAX_FILL_DURATION_NS = 200_000_000
# One launch may have thousands of hccl_info records, which are read together with it. So a chunk of launches
# is shortened to have about HCCL_INFOS_PER_CHUNK of those, but never below MIN_HCCL_CHUNK_RECORDS launches.
HCCL_INFOS_PER_CHUNK = 4 * RECORDS_PER_CHUNK
MIN_HCCL_CHUNK_RECORDS = 2048
_MAX_INT64 = 2**63 - 1
# NumPy copies a structured dtype field by field, which is much slower.
_OPAQUE_RECORD_DTYPE = np.dtype((np.void, PREPROCESSED_RECORD_DTYPE.itemsize))


def iterate_read_budget() -> Iterator[int]:
    """Yield once for each read that one `fill_ring` call may make."""
    deadline_ns = time.monotonic_ns() + MAX_FILL_DURATION_NS
    return itertools.takewhile(lambda _: time.monotonic_ns() < deadline_ns, range(MAX_READS_PER_FILL))


class _ReaderCheckpoint(msgspec.Struct, array_like=True):
    """The positions of the current chunks. The decoder state has the indexes within them."""

    device_log_position: int = 0
    launch_log_position: LaunchLogPosition | None = None  # None until the first launches are needed.
    counted_positions: dict[str, int] = {}
    lost_record_count: int = 0
    is_end_checked: bool = False


class AscendLogReader(SourceReader):
    """Decodes the series that `open_series` returns, which need not be files.

    `saved_state` is the result of an earlier `serialize_state`. `name_losses` are the holes in `dictionary`.
    """

    def __init__(
        self,
        plan: AscendCapturePlan,
        dictionary: CaptureDictionary,
        open_series: Callable[[formats.SeriesFormat, SeriesLossLog], RecordSeries],
        saved_state: Sequence[bytes] | None,
        *,
        name_losses: Sequence[SourceLoss] = (),
        launch_cache: LaunchCache | None = None,
    ) -> None:
        self._plan = plan
        self._dictionary = dictionary
        self._launch_cache = launch_cache
        self._checkpoint = _ReaderCheckpoint()
        if saved_state:
            self._checkpoint = msgspec.msgpack.decode(saved_state[0], type=_ReaderCheckpoint)
        loss_log = SeriesLossLog(self._checkpoint.counted_positions)
        self._loss_log = loss_log
        if not saved_state:
            loss_log.unreported_losses += name_losses

        # The closures must not refer to `self`: a cycle would retain the buffers after the channel closes.
        log_format = formats.get_device_log_format(plan.device, plan.chip)
        self._open_record_series: SeriesOpener = lambda series_format: open_series(series_format, loss_log)
        self._open_lookahead_log = functools.cache(lambda: open_series(log_format, SeriesLossLog()))
        self._device_log = self._open_record_series(log_format)

        flip_log = self._open_record_series(formats.get_flip_log_format(plan.device))
        self._decoder_context = create_decoder_context(plan, flip_log)
        self._decoder_state = self._decoder_context.state[0]
        config = self._decoder_context.config[0]
        has_holes = isinstance(self._device_log, SliceFileSeries) and self._device_log.has_holes
        if has_holes and not (config["has_wrap_flips"] or config["has_wide_ids"]):
            self._decoder_state["is_recovering"] = 1

        self._is_hwts = plan.chip in HWTS_CHIP_MODELS
        if plan.chip in formats.WIDE_ID_CHIPS:
            self._id_mode = preprocessor.ID_MODE_WIDE
        elif plan.expand_ids and not self._is_hwts:
            self._id_mode = preprocessor.ID_MODE_EXPAND
        else:
            self._id_mode = preprocessor.ID_MODE_CLASSIC
        self._preprocess_buffer = np.empty(0, PREPROCESSED_RECORD_DTYPE)

        if saved_state:
            self._restore_decoder_arrays(saved_state[1:])
        self._resume_from_position(self._checkpoint.launch_log_position or LaunchLogPosition())
        if self._checkpoint.launch_log_position and not self._decoder_state["has_host_ended"]:
            self._read_launches()

    @property
    def last_record_time_ns(self) -> int:
        """The time of the latest device record that the decoder has reached."""
        return int(self._decoder_state["now_ns"])

    @property
    def _used_streams(self) -> Array:
        return self._decoder_context.streams[1 : self._decoder_state["stream_count"] + 1]

    def fill_ring(self, writer: RecordWriter, elapsed_ns: int | None, losses: list[SourceLoss]) -> FillResult:
        until_ns = _MAX_INT64 if elapsed_ns is None else min(self._plan.origin_ns + elapsed_ns, _MAX_INT64)
        previous_counts = {counter: int(self._decoder_state[counter]) for counter in LOSS_REASON_BY_COUNTER}
        result = self._decode_chunks(writer, until_ns)
        if result is FillResult.DONE and not self._checkpoint.is_end_checked:
            self._checkpoint.is_end_checked = True
            hole_detection.check_end_of_log(self._decoder_context)
        for counter, reason in LOSS_REASON_BY_COUNTER.items():
            if lost_count := int(self._decoder_state[counter]) - previous_counts[counter]:
                losses.append(SourceLoss(reason=reason, count=lost_count, unit="records", lower_bound=True))
        self._checkpoint.lost_record_count += sum(
            loss.count for loss in self._loss_log.unreported_losses if loss.unit == "records"
        )
        losses += self._loss_log.unreported_losses
        self._loss_log.unreported_losses.clear()
        return result

    def skip_to_position(self, writer: RecordWriter, position: int, lost_record_count: int) -> None:
        """Continue from `position` in every series, in new epochs so that no earlier task key is reused."""
        context = self._decoder_context
        state = self._decoder_state
        streams = self._used_streams
        epochs = np.append(streams["host"]["epoch"], streams["device"]["epoch"])
        first_epoch = epochs.max(initial=state["first_epoch"]) + 2
        ledger_counts = {
            field: int(state[field]) for field in ("written_count", "filtered_count", *LOSS_REASON_BY_COUNTER)
        }
        for array in (streams, context.slot_by_stream_id, context.host_history, context.state):
            array[:] = 0
        for field, count in ledger_counts.items():
            state[field] = count
        state["read_count"] = ledger_counts["written_count"] + ledger_counts["filtered_count"]
        state["first_epoch"] = first_epoch
        state["expected_counter"] = stream_epochs.UNSET

        launch_log_position = LaunchLogPosition(aging_position=position, span_window_positions=(position, 0))
        self._checkpoint = _ReaderCheckpoint(
            device_log_position=position,
            launch_log_position=launch_log_position,
            lost_record_count=self._checkpoint.lost_record_count + lost_record_count,
        )
        self._resume_from_position(launch_log_position)
        self._read_launches()
        append_marker(writer, RecordOp.LOSS.value)

    def get_ledger(self) -> Ledger:
        state = self._decoder_state
        lost_count = self._checkpoint.lost_record_count
        lost_count += sum(int(state[counter]) for counter in LOSS_REASON_BY_COUNTER)
        return Ledger(
            stage="source",
            in_=int(state["read_count"]) + lost_count,
            out=int(state["written_count"]),
            pending=int(state["has_current_record"]),
            filtered=int(state["filtered_count"]),
            lost=lost_count,
        )

    def serialize_state(self) -> Sequence[BytesLike]:
        self._checkpoint.counted_positions = self._loss_log.counted_positions
        arrays = self._get_checkpoint_arrays(self._decoder_state["stream_count"])
        return [wire.encode(self._checkpoint), *map(view_as_bytes, arrays)]

    def close(self) -> None:
        self._launch_log.close()

    def _get_checkpoint_arrays(self, stream_count: int) -> list[Array]:
        context = self._decoder_context
        return [context.state, context.host_history, context.streams[1 : stream_count + 1]]

    def _restore_decoder_arrays(self, saved_arrays: Sequence[bytes]) -> None:
        for array, data in zip(self._get_checkpoint_arrays(STREAM_ID_COUNT), saved_arrays, strict=True):
            view_as_bytes(array)[: len(data)] = data
        stream_ids = self._used_streams["id"]
        self._decoder_context.slot_by_stream_id[stream_ids] = np.arange(1, len(stream_ids) + 1)

    def _resume_from_position(self, position: LaunchLogPosition) -> None:
        """Open the launch log at `position`, and read the checkpoint's chunk of device records."""
        self._launch_log: LaunchLog
        if self._launch_cache:
            self._launch_log = CachedLaunchLog(
                self._open_record_series, self._dictionary, self._plan, position, self._launch_cache
            )
        else:
            self._launch_log = LaunchLog(self._open_record_series, self._dictionary, self._plan, position)
        self._launches = NO_LAUNCHES
        self._read_records()

    def _read_records(self) -> None:
        """Read and preprocess the chunk at the checkpoint's device log position."""
        self._chunk = self._device_log.read(self._checkpoint.device_log_position)
        if self._chunk:
            record_count = len(self._chunk.records)
            if len(self._preprocess_buffer) < record_count:
                capacity_records = record_count + CHUNK_SLACK_RECORDS
                self._preprocess_buffer = allocate_scratch_array(capacity_records, PREPROCESSED_RECORD_DTYPE)
            self._preprocessed_records = self._preprocess_buffer[:record_count]
            self._preprocess_records(self._chunk.records, self._preprocessed_records)
        self._upcoming_records: Array | None = None

    def _preprocess_records(self, records: Array, output: Array) -> None:
        words = np.frombuffer(strip_record_padding(records), np.int64)
        if self._is_hwts:
            preprocessor.convert_hwts_to_stars(words, self._plan.chip)
        preprocessor.preprocess_records(
            self._decoder_context.config, words, np.frombuffer(output, np.int64), self._id_mode
        )

    def _read_upcoming_records(self) -> Array:
        """Return about RECORDS_PER_CHUNK preprocessed records after the current chunk, up to any damage."""
        assert self._chunk is not None
        arrays = [NO_RECORDS.view(_OPAQUE_RECORD_DTYPE)]
        record_count = 0
        for chunk in iterate_chunks(self._open_lookahead_log(), self._chunk.next_position):
            output = np.empty(len(chunk.records), _OPAQUE_RECORD_DTYPE)
            self._preprocess_records(chunk.records, output)
            arrays.append(output)
            record_count += len(output)
            if record_count >= RECORDS_PER_CHUNK or chunk.is_damaged:
                break
        return np.concatenate(arrays).view(PREPROCESSED_RECORD_DTYPE)

    def _run_decoder(self, writer: RecordWriter, until_ns: int) -> int:
        """Decode the current chunk, and return a `DecoderStatus` value other than NEEDS_LOOKAHEAD."""
        while True:
            status = device_records.decode_records(
                writer,
                self._dictionary,
                self._decoder_context,
                self._preprocessed_records,
                self._launches,
                until_ns,
            )
            if status != DecoderStatus.NEEDS_LOOKAHEAD:
                return status
            if self._upcoming_records is None:
                self._upcoming_records = self._read_upcoming_records()
            lookahead.find_suspect_interval(
                self._decoder_context, self._preprocessed_records, self._upcoming_records
            )

    def _read_launches(self) -> None:
        """Read the launch log's next chunk. After a restart, that is the checkpoint's chunk again."""
        is_new_chunk = self._checkpoint.launch_log_position != self._launch_log.position
        self._checkpoint.launch_log_position = self._launch_log.position
        launches = self._launch_log.read()
        if is_new_chunk:
            self._report_dropped_hccl_records()
        self._decoder_state["has_host_ended"] = launches is None
        if launches is None and self._launch_log.position.is_in_hole:
            self._decoder_state["is_at_host_hole"] = 1
        self._launches = NO_LAUNCHES if launches is None else launches

    def _report_dropped_hccl_records(self) -> None:
        if dropped_count := self._launch_log.dropped_hccl_record_count:
            loss = SourceLoss(
                reason="too many HCCL details", count=dropped_count, unit="host records", lower_bound=False
            )
            self._loss_log.unreported_losses.append(loss)

    def _decode_chunks(self, writer: RecordWriter, until_ns: int) -> FillResult:
        for _ in iterate_read_budget():
            if self._chunk is None:
                return FillResult.DONE
            status = self._run_decoder(writer, until_ns)
            if status == DecoderStatus.NEEDS_RECORDS:
                self._checkpoint.device_log_position = self._chunk.next_position
                self._decoder_state["record_index"] = 0
                self._read_records()
            elif status == DecoderStatus.NEEDS_LAUNCHES:
                self._decoder_state["launch_index"] = 0
                self._read_launches()
            elif status == DecoderStatus.TIME_LIMIT_REACHED:
                return FillResult.NOT_DUE
            else:
                return FillResult.HAS_MORE
        return FillResult.HAS_MORE


def open_capture(
    plan: AscendCapturePlan,
    saved_state: Sequence[bytes] | None,
    classifier: KernelClassifier = DEFAULT_KERNEL_CLASSIFIER,
) -> AscendLogReader:
    """Return a reader for the files of a finished capture."""
    device_listing = SliceListing(Path(os.fsdecode(plan.device_data_directory)))
    host_listing = SliceListing(Path(os.fsdecode(plan.host_data_directory)))
    launches_per_chunk = _choose_launches_per_chunk(host_listing)

    def open_series(series_format: formats.SeriesFormat, loss_log: SeriesLossLog) -> RecordSeries:
        listing = host_listing if series_format.magic == formats.HOST_MAGIC else device_listing
        if series_format == formats.AGING_TRACK_SERIES:
            return SliceFileSeries(listing, series_format, loss_log, launches_per_chunk)
        return SliceFileSeries(listing, series_format, loss_log)

    name_losses: list[SourceLoss] = []
    hash_lines = read_dictionary_text(host_listing, formats.HASH_DICTIONARY_SERIES_NAME, name_losses)
    type_lines = read_dictionary_text(host_listing, formats.TYPE_DICTIONARY_SERIES_NAME, name_losses)
    dictionary = build_dictionary(
        hash_lines,
        type_lines,
        has_wide_ids=plan.chip in formats.WIDE_ID_CHIPS,
        is_hwts=plan.chip in HWTS_CHIP_MODELS,
        classifier=classifier,
    )
    if any(host_listing.list_files(series_format.name) for series_format in formats.ALL_HCCL_SERIES):
        dictionary = allocate_detail_storage(dictionary)
    launch_cache = get_launch_cache(plan, host_listing, (hash_lines, type_lines))
    return AscendLogReader(
        plan, dictionary, open_series, saved_state, name_losses=name_losses, launch_cache=launch_cache
    )


def _choose_launches_per_chunk(host_listing: SliceListing) -> int:
    aging_hccl_info_series, _ = formats.HCCL_INFO_SERIES
    launch_count, hccl_info_count = (
        host_listing.get_series_bytes(series_format.name) // series_format.dtype.itemsize
        for series_format in (formats.AGING_TRACK_SERIES, aging_hccl_info_series)
    )
    if hccl_info_count == 0:
        return RECORDS_PER_CHUNK
    target_count = HCCL_INFOS_PER_CHUNK * launch_count // hccl_info_count
    return min(max(target_count, MIN_HCCL_CHUNK_RECORDS), RECORDS_PER_CHUNK)
