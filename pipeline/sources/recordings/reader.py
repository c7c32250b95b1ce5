"""Reads one channel of a recording, one segment at a time."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from tasktap.jit.compiler import Array
from tasktap.recording.directory_format import RecordingSegment, parse_segment
from tasktap.schemas import wire
from tasktap.schemas.events import Gap, Ledger
from tasktap.schemas.process_messages import ChannelIdentity
from tasktap.schemas.reader_checkpoints import ENTRY_WRITER_STATE_DTYPE, RecordingReaderCheckpoint
from tasktap.schemas.recording import SegmentPart, convert_gap_for_replay, make_truncation_gap
from tasktap.schemas.source_plans import RecordedChannelPlan
from tasktap.shm.memory import BytesLike
from tasktap.shm.record_writer import RecordWriter, append_event
from tasktap.sources import entry_writer
from tasktap.sources.base import FillResult, SourceLoss, SourceReader
from tasktap.sources.recordings.row_converter import convert_attributes_to_entries, convert_rows_to_entries

# The decoders import pyarrow, which only a producer that reads a recording needs.
lazy from tasktap.sources.recordings import attribute_decoder, row_group_decoder

SEGMENTS_REMOVED_REASON = "their files have been removed from the recording"
_MAX_TIME_NS = 2**63 - 1


class RecordingReader(SourceReader):
    """Replays each segment as a list of steps. A step is a slice of its rows, or a gap between two slices."""

    def __init__(
        self, plan: RecordedChannelPlan, identity: ChannelIdentity, saved_state: Sequence[bytes] | None
    ) -> None:
        self._plan = plan
        self._identity = identity
        if saved_state:
            self._checkpoint = msgspec.msgpack.decode(saved_state[0], type=RecordingReaderCheckpoint)
        else:
            self._checkpoint = RecordingReaderCheckpoint(plan.first_segment)
        self._segment_part: SegmentPart | None = None
        self._segment_steps: list[slice | Gap] | None = None
        self._step_entries: Array | None = None
        self._step_attribute_values = entry_writer.NO_ATTRIBUTE_VALUES
        self._entry_due_ns: Array | None = None

    def fill_ring(self, writer: RecordWriter, elapsed_ns: int | None, losses: list[SourceLoss]) -> FillResult:
        checkpoint = self._checkpoint
        if checkpoint.segment_number > self._plan.last_segment:
            if not (checkpoint.is_closed or self._plan.is_run_live):
                self._replay_gap(writer, make_truncation_gap(0, None))
                checkpoint.is_closed = True
            return FillResult.DONE
        if self._segment_steps is None:
            self._segment_steps = self._load_segment()
        if checkpoint.step_index >= len(self._segment_steps):
            self._advance_segment()
            return FillResult.HAS_MORE
        step = self._segment_steps[checkpoint.step_index]
        if isinstance(step, Gap):
            self._replay_gap(writer, step)
        elif result := self._write_rows(writer, step, elapsed_ns):
            return result
        self._advance_step()
        return FillResult.HAS_MORE

    def get_ledger(self) -> Ledger:
        record_count = self._checkpoint.written_record_count
        return Ledger(stage="source", in_=record_count, out=record_count)

    def serialize_state(self) -> Sequence[BytesLike]:
        return [wire.encode(self._checkpoint)]

    def _advance_segment(self) -> None:
        if self._segment_part:
            self._checkpoint.task_count = self._segment_part.after
            self._checkpoint.is_closed = self._segment_part.is_closed
        self._checkpoint.segment_number += 1
        self._checkpoint.step_index = 0
        self._segment_steps = None

    def _advance_step(self) -> None:
        self._checkpoint.step_index += 1
        self._checkpoint.entry_index = 0
        self._step_entries = None
        self._entry_due_ns = None

    def _replay_gap(self, writer: RecordWriter, gap: Gap) -> None:
        identity = self._identity
        append_event(writer, convert_gap_for_replay(gap, channel=identity.channel, device=identity.device))

    def _write_rows(
        self, writer: RecordWriter, row_slice: slice, elapsed_ns: int | None
    ) -> FillResult | None:
        """Write the rows that are due at `elapsed_ns`. Return None once all of `row_slice` are written."""
        checkpoint = self._checkpoint
        if self._step_entries is None:
            rows = self._rows[row_slice]
            self._step_entries = convert_rows_to_entries(rows)
            self._step_attribute_values = convert_attributes_to_entries(
                self._attribute_values[row_slice], rows, self._step_entries
            )
        entries = self._step_entries
        due_count = len(entries)
        if elapsed_ns is not None:
            if self._entry_due_ns is None:
                self._entry_due_ns = np.maximum.accumulate(np.maximum(entries["start_ns"], entries["end_ns"]))
            now_ns = min(self._plan.origin_ns + elapsed_ns, _MAX_TIME_NS)
            due_count = max(int(self._entry_due_ns.searchsorted(now_ns, "right")), checkpoint.entry_index)
        writer_state = np.zeros(1, ENTRY_WRITER_STATE_DTYPE)
        writer_state["entry_index"] = checkpoint.entry_index
        writer_state["written_record_count"] = checkpoint.written_record_count
        has_written_all = entry_writer.write_entries(
            writer,
            self._names,
            entries[:due_count],
            writer_state,
            self._attribute_mask,
            self._step_attribute_values,
        )
        checkpoint.entry_index, checkpoint.written_record_count, _ = writer_state.item()
        if not has_written_all:
            return FillResult.HAS_MORE
        return FillResult.NOT_DUE if due_count < len(entries) else None

    def _load_segment(self) -> list[slice | Gap]:
        """Read this channel's part of the current segment, and return its steps."""
        plan = self._plan
        segment = RecordingSegment(self._checkpoint.segment_number, plan.run)
        path = segment.get_path(Path(os.fsdecode(plan.directory)))
        channel_part = None
        row_count = 0
        # If the file has been deleted, the `first` of the next part shows how many tasks are missing.
        with (
            contextlib.suppress(FileNotFoundError),
            path.open("rb") as file,
            parse_segment(file, path, read_dictionary=row_group_decoder.DICTIONARY_COLUMNS) as (
                parquet,
                manifest,
            ),
        ):
            channel_part = next((part for part in manifest.parts if part.channel == plan.channel), None)
            if channel_part and channel_part.rows:
                row_group_index = [part for part in manifest.parts if part.rows].index(channel_part)
                self._rows, self._names = row_group_decoder.read_row_group(parquet, row_group_index)
                self._attribute_mask, self._attribute_values = attribute_decoder.read_attributes(
                    file, parquet, row_group_index
                )
                row_count = len(self._rows)
        self._segment_part = channel_part
        if channel_part is None:
            return []
        return _build_steps(channel_part, row_count, self._checkpoint.task_count)


def _build_steps(part: SegmentPart, row_count: int, previous_task_count: int) -> list[slice | Gap]:
    """Interleave the rows with the gaps of `part`. The caller sets each gap's `channel` and `device`."""
    steps: list[slice | Gap] = []
    missing_task_count = part.first - previous_task_count
    if missing_task_count > 0:
        steps.append(
            Gap(
                channel=0,
                device=None,
                stage="source",
                reason=SEGMENTS_REMOVED_REASON,
                count=missing_task_count,
                unit="tasks",
            )
        )
    start_index = 0
    for end_index, gap in part.gaps:
        steps += [slice(start_index, end_index), gap]
        start_index = end_index
    steps.append(slice(start_index, row_count))
    if part.error:
        steps.append(
            Gap(
                channel=0,
                device=None,
                stage="source",
                reason=f"the recorded channel failed: {part.error}",
                count=0,
                unit="records",
                lower_bound=True,
            )
        )
    return [step for step in steps if isinstance(step, Gap) or range(row_count)[step]]
