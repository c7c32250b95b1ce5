"""Adapts the capture decoder to one continuous session of a live task log.

A live log has no host records, and its clock mapping changes over time. Because there are no registrations to
join, a task key only has to distinguish open tasks, and the task ids alone reveal a wraparound.
"""

import math
from collections import deque

import numpy as np

from tasktap.schemas.records import RecordOp
from tasktap.schemas.source_plans import AscendCapturePlan, CaptureClock
from tasktap.shm.record_writer import RecordWriter, append_marker
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.decode import (
    decoder_state,
    device_records,
    lookahead,
    preprocessor,
    stream_epochs,
)
from tasktap.sources.ascend.decode.context_factory import (
    LOSS_REASON_BY_COUNTER,
    configure_clock,
    create_decoder_context,
)
from tasktap.sources.ascend.dictionary import build_dictionary
from tasktap.sources.ascend.driver.clock import ClockMapping
from tasktap.sources.ascend.driver.options import TaskIdMode
from tasktap.sources.ascend.host.task_tracks import NO_LAUNCHES
from tasktap.sources.ascend.record_framing import compact_valid_records
from tasktap.sources.ascend.record_series import RECORDS_PER_CHUNK
from tasktap.sources.base import SourceLoss
from tasktap.vendors.ascend.chips import CHIP_MODELS

# A record that arrives more than this many clock samples late is converted with a newer mapping than its own.
MAX_PENDING_CLOCK_MAPPINGS = 64
# Only the first 32 bytes of a record are decoded, even if it has 64.
_RECORD_PREFIX_DTYPE = formats.make_stars_record_dtype(32)
_MAGIC_OFFSET_BYTES = 2
_NO_TIME_LIMIT_NS = 2**63 - 1


class _EmptyFlipSeries:
    def read(self, position: int) -> None:
        return None


class DriverLogDecoder:
    """Validates, preprocesses and decodes log bytes.

    Call `add_data`, `add_clock_mapping` and `mark_loss` only after `write_records` has returned True.
    """

    def __init__(self, chip: int, id_mode: TaskIdMode | None, clock_mapping: ClockMapping) -> None:
        self._id_mode = _select_id_mode(chip, id_mode)
        self._record_bytes = formats.get_device_record_bytes(chip)
        self._dictionary = build_dictionary(b"", b"", has_wide_ids=chip in formats.WIDE_ID_CHIPS)
        plan = AscendCapturePlan(
            device_data_directory=b"",
            host_data_directory=b"",
            device=0,
            chip=chip,
            clock=_make_capture_clock(clock_mapping),
            expand_ids=False,
            has_node_names=False,
            origin_ns=0,
        )
        self._context = create_decoder_context(plan, _EmptyFlipSeries())
        # Without this, the decoder would wait after each loss for a host record to identify the epoch.
        self._context.config["has_wrap_flips"] = 1
        self._state = self._context.state[0]
        self._state["has_host_ended"] = 1
        self._pending_mappings = deque[ClockMapping]()
        self._is_in_damaged_data = 0
        # Records pass through these three buffers in order.
        self._unvalidated_data = memoryview(b"")
        self._valid_records = np.empty(0, _RECORD_PREFIX_DTYPE)
        self._preprocessed_records = np.empty(0, decoder_state.PREPROCESSED_RECORD_DTYPE)

    def pop_record_counts(self) -> tuple[int, int]:
        """Return the numbers of records written and filtered since the previous call."""
        written_count = int(self._state["written_count"])
        filtered_count = int(self._state["filtered_count"])
        self._state["written_count"] = 0
        self._state["filtered_count"] = 0
        return written_count, filtered_count

    def add_data(self, data: bytes) -> None:
        self._unvalidated_data = memoryview(bytes(self._unvalidated_data) + data)

    def add_clock_mapping(
        self, mapping: ClockMapping, writer: RecordWriter, losses: list[SourceLoss]
    ) -> None:
        self._pending_mappings.append(mapping)
        while len(self._pending_mappings) > MAX_PENDING_CLOCK_MAPPINGS:
            self._apply_next_mapping(writer, losses)

    def mark_loss(self, writer: RecordWriter) -> None:
        """Mark a loss that the caller has counted, so that the rolling counter does not count it again."""
        self._state["expected_counter"] = stream_epochs.UNSET
        append_marker(writer, RecordOp.LOSS.value)

    def write_records(self, writer: RecordWriter, losses: list[SourceLoss]) -> bool:
        """Decode all buffered data into `writer`. Return False if `writer` fills up first."""
        while True:
            if self._state["record_index"] < len(self._preprocessed_records):
                if not self._decode_records(writer, losses):
                    return False
            elif len(self._valid_records):
                self._preprocess_records(writer, losses)
            elif len(self._unvalidated_data) >= self._record_bytes:
                self._validate_records(losses)
            else:
                return True

    def _decode_records(self, writer: RecordWriter, losses: list[SourceLoss]) -> bool:
        """Run the decoder once. Return False if it stopped because `writer` is full."""
        records = self._preprocessed_records
        status = device_records.decode_records(
            writer, self._dictionary, self._context, records, NO_LAUNCHES, _NO_TIME_LIMIT_NS
        )
        for counter_name, reason in LOSS_REASON_BY_COUNTER.items():
            if lost_count := int(self._state[counter_name]):
                losses.append(SourceLoss(reason=reason, count=lost_count, unit="records", lower_bound=True))
                self._state[counter_name] = 0
        if status == decoder_state.DecoderStatus.NEEDS_CAPACITY:
            return False
        if status == decoder_state.DecoderStatus.NEEDS_LOOKAHEAD:
            lookahead.find_suspect_interval(self._context, records, decoder_state.NO_RECORDS)
        return True

    def _validate_records(self, losses: list[SourceLoss]) -> None:
        """Move one chunk of data to `_valid_records`, and report the bytes that are not valid records."""
        record_bytes = self._record_bytes
        buffer = np.frombuffer(self._unvalidated_data[: RECORDS_PER_CHUNK * record_bytes], np.uint8).copy()
        records = np.frombuffer(buffer, _RECORD_PREFIX_DTYPE, len(buffer) // _RECORD_PREFIX_DTYPE.itemsize)
        # In the last chunk, the final record is accepted without waiting for the record after it.
        is_last_chunk = len(buffer) == len(self._unvalidated_data)
        valid_count, consumed_bytes, self._is_in_damaged_data = compact_valid_records(
            buffer,
            records,
            record_bytes,
            _RECORD_PREFIX_DTYPE.itemsize,
            _MAGIC_OFFSET_BYTES,
            formats.DEVICE_MAGIC,
            is_last_chunk,
            self._is_in_damaged_data,
        )
        self._unvalidated_data = self._unvalidated_data[consumed_bytes:]
        self._valid_records = records[:valid_count]
        damaged_bytes = consumed_bytes - valid_count * record_bytes
        if damaged_bytes:
            losses.append(
                SourceLoss(
                    reason="damaged stretch",
                    count=math.ceil(damaged_bytes / record_bytes),
                    unit="records",
                    lower_bound=damaged_bytes % record_bytes != 0,
                )
            )

    def _preprocess_records(self, writer: RecordWriter, losses: list[SourceLoss]) -> None:
        """Preprocess the leading valid records that use the same clock mapping."""
        ticks = self._valid_records["ticks"]
        while self._pending_mappings and self._pending_mappings[0].ticks <= ticks[0]:
            self._apply_next_mapping(writer, losses)
        record_count = len(ticks)
        if self._pending_mappings:
            # The first record precedes the next mapping, so `argmax` is 0 only if all records do.
            record_count = int((ticks >= self._pending_mappings[0].ticks).argmax()) or len(ticks)
        self._preprocessed_records = np.empty(record_count, decoder_state.PREPROCESSED_RECORD_DTYPE)
        input_words = np.frombuffer(self._valid_records[:record_count], np.int64)
        output_words = np.frombuffer(self._preprocessed_records, np.int64)
        preprocessor.preprocess_records(self._context.config, input_words, output_words, self._id_mode)
        self._valid_records = self._valid_records[record_count:]
        self._state["record_index"] = 0

    def _apply_next_mapping(self, writer: RecordWriter, losses: list[SourceLoss]) -> None:
        mapping = self._pending_mappings.popleft()
        configure_clock(self._context.config, _make_capture_clock(mapping))
        if mapping.is_step:  # A task that began before the step would get a wrong duration.
            append_marker(writer, RecordOp.ABORT_OPEN_TASKS.value)
            losses.append(
                SourceLoss(reason="the clock was stepped", count=0, unit="records", lower_bound=False)
            )


def _select_id_mode(chip: int, requested_mode: TaskIdMode | None) -> int:
    if chip in formats.WIDE_ID_CHIPS:
        return preprocessor.ID_MODE_WIDE
    default_mode = "classic" if CHIP_MODELS[chip] == "310B" else "expand"
    if (requested_mode or default_mode) == "classic":
        return preprocessor.ID_MODE_CLASSIC
    return preprocessor.ID_MODE_EXPAND


def _make_capture_clock(mapping: ClockMapping) -> CaptureClock:
    return CaptureClock(
        wall_ns=mapping.wall_ns,
        device_ticks=mapping.ticks,
        device_hz=mapping.frequency_hz,
        host_ticks=0,
        host_hz=10**9,
    )
