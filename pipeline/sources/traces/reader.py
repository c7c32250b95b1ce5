"""Reads one channel's entries from the spool file that `loader` wrote."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tasktap.jit.compiler import Array
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import Ledger
from tasktap.schemas.feed import FEED_ENTRY_DTYPE
from tasktap.schemas.reader_checkpoints import ENTRY_WRITER_STATE_DTYPE
from tasktap.schemas.source_plans import TraceDevicePlan
from tasktap.shm.memory import BytesLike, allocate_sparse_array, view_as_bytes
from tasktap.shm.record_writer import RecordWriter, SourceNames
from tasktap.sources import entry_writer
from tasktap.sources.base import FillResult, SourceLoss, SourceReader

_CHUNK_TASK_COUNT = 1 << 15
_VALUE_BYTES = 8
_MAX_TIME_NS = 2**63 - 1
_UNREADABLE_EVENT_REASON = "an event of the trace was unreadable"


class TraceReader(SourceReader):
    def __init__(self, plan: TraceDevicePlan, spool_fd: int, saved_state: Sequence[bytes] | None) -> None:
        self._plan = plan
        self._spool_fd = spool_fd
        offsets = self._read_array(plan.names_offset, plan.name_count + 1, np.int64)
        self._names = SourceNames(
            text=self._read_array(plan.names_offset + offsets.nbytes, int(offsets[-1]), np.uint8),
            starts=offsets[:-1],
            ends=offsets[1:],
            ring_ids=allocate_sparse_array(plan.name_count, np.int64),
        )
        self._writer_state = np.zeros(1, ENTRY_WRITER_STATE_DTYPE)
        if saved_state:
            view_as_bytes(self._writer_state)[:] = saved_state[0]
        self._has_reported_parse_losses = saved_state is not None
        self._buffered_entries = np.zeros(0, FEED_ENTRY_DTYPE)
        self._values_per_entry = plan.attribute_mask.bit_count()
        self._buffered_values = entry_writer.NO_ATTRIBUTE_VALUES  # The attributes of `_buffered_entries`.

    def fill_ring(self, writer: RecordWriter, elapsed_ns: int | None, losses: list[SourceLoss]) -> FillResult:
        plan = self._plan
        state = self._writer_state
        self._report_parse_losses(losses)
        first_index, _, previous_invalid_count = state.item()
        if not len(self._buffered_entries):
            self._read_chunk(first_index)
        due_entries = self._buffered_entries
        if elapsed_ns is not None:
            now_ns = min(plan.origin_ns + elapsed_ns, _MAX_TIME_NS)
            due_entries = due_entries[: np.searchsorted(due_entries["end_ns"], now_ns, "right")]

        # `entry_index` is relative to the buffer during the call, and to the channel in the checkpoint.
        state["entry_index"] = 0
        has_written_all = entry_writer.write_entries(
            writer, self._names, due_entries, state, plan.attribute_mask, self._buffered_values
        )
        self._buffered_entries = self._buffered_entries[state["entry_index"][0] :]
        self._buffered_values = self._buffered_values[state["entry_index"][0] * self._values_per_entry :]
        state["entry_index"] += first_index

        invalid_count = int(state["invalid_record_count"][0]) - previous_invalid_count
        if invalid_count:
            reason = entry_writer.INVALID_TIMES_REASON
            losses.append(SourceLoss(reason=reason, count=invalid_count, unit="records", lower_bound=False))
        if state["entry_index"][0] == plan.task_count:
            return FillResult.DONE
        if has_written_all and len(self._buffered_entries):
            return FillResult.NOT_DUE
        return FillResult.HAS_MORE

    def get_ledger(self) -> Ledger:
        _, written_count, invalid_count = self._writer_state.item()
        lost_count = invalid_count + 2 * self._plan.lost_task_count
        return Ledger(stage="source", in_=written_count + lost_count, out=written_count, lost=lost_count)

    def serialize_state(self) -> Sequence[BytesLike]:
        return [view_as_bytes(self._writer_state)]

    def _report_parse_losses(self, losses: list[SourceLoss]) -> None:
        """Report the tasks that the parser could not read, once per channel."""
        if self._has_reported_parse_losses:
            return
        self._has_reported_parse_losses = True
        if self._plan.lost_task_count or self._plan.may_have_lost_tasks:
            losses.append(
                SourceLoss(
                    reason=_UNREADABLE_EVENT_REASON,
                    count=2 * self._plan.lost_task_count,
                    unit="records",
                    lower_bound=self._plan.may_have_lost_tasks,
                )
            )

    def _read_chunk(self, first_index: int) -> None:
        """Buffer the entries from `first_index` on, and their attribute values."""
        plan = self._plan
        entry_count = min(plan.task_count - first_index, _CHUNK_TASK_COUNT)
        entries_offset = plan.entries_offset + first_index * FEED_ENTRY_DTYPE.itemsize
        self._buffered_entries = self._read_array(entries_offset, entry_count, FEED_ENTRY_DTYPE)
        values_offset = plan.attributes_offset + first_index * self._values_per_entry * _VALUE_BYTES
        self._buffered_values = self._read_array(
            values_offset, entry_count * self._values_per_entry, np.int64
        )

    def _read_array(self, offset: int, element_count: int, dtype: Any) -> Array:
        values = np.empty(element_count, dtype)
        unfilled_view = view_as_bytes(values)
        while unfilled_view:
            read_bytes = os.preadv(self._spool_fd, [unfilled_view], offset)
            if not read_bytes:
                raise TasktapError(f"the temporary file of the trace's tasks is truncated at byte {offset:,}")
            unfilled_view = unfilled_view[read_bytes:]
            offset += read_bytes
        return values
