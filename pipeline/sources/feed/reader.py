"""Reads one writer's connection into a channel's ring.

A frame is read with MSG_PEEK, and stays in the socket until it has been committed. The supervisor also has
the socket open, so a restarted producer reads that frame again. While the ring is full, frames accumulate
in the socket, and the writer drops and counts what does not fit.
"""

import contextlib
import socket
from collections.abc import Sequence

import msgspec
import numpy as np

from tasktap.jit.compiler import Array
from tasktap.schemas import feed, limits, wire
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_NAMES, TIME_ATTRIBUTE_NAMES
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import Ledger
from tasktap.schemas.process_messages import ChannelIdentity
from tasktap.schemas.reader_checkpoints import ENTRY_WRITER_STATE_DTYPE, FeedReaderCheckpoint
from tasktap.schemas.records import RecordOp
from tasktap.schemas.shared_memory import RELEASE_REQUEST_CURSOR
from tasktap.schemas.source_plans import FeedConnectionPlan
from tasktap.shm.channel import ChannelMemory
from tasktap.shm.memory import BytesLike, allocate_sparse_array, view_as_bytes
from tasktap.shm.record_writer import RecordWriter, SourceNames, append_event, append_marker
from tasktap.sources import entry_writer
from tasktap.sources.base import FillResult, SourceLoss, SourceReader
from tasktap.sources.feed.demangler import demangle_names
from tasktap.sources.feed.frame_parser import (
    ParsedFrame,
    get_attribute_column,
    parse_error_report,
    parse_frame,
    validate_attributes,
    validate_entries,
)
from tasktap.sources.feed.time_validation import (
    NOT_UNIX_TIME_REASON,
    clear_non_unix_times,
    skip_non_unix_entries,
)
from tasktap.sources.kernel_classifier import KernelClassifier

_NAME_TABLE_SIZE = feed.MAX_FEED_NAMES + 1  # Index 0 is the empty name.
_NAME_OFFSETS_BYTES = np.dtype(np.int64).itemsize * (_NAME_TABLE_SIZE + 1)
_MAX_UTF8_EXPANSION = 3  # U+FFFD, which replaces an invalid byte, has three bytes.
_MAX_REASON_BYTES = 200
_DISCONNECTED_REASON = "the connection ended before its writer did"
_RUN_STOPPED_REASON = "the run was stopped before its writer had finished"


class FeedReader(SourceReader):
    def __init__(
        self,
        plan: FeedConnectionPlan,
        identity: ChannelIdentity,
        connection_fd: int,
        channel: ChannelMemory,
        saved_state: Sequence[bytes] | None,
        classifier: KernelClassifier,
    ) -> None:
        self.wakeup_fd = connection_fd
        self._identity = identity
        self._socket = socket.fromfd(connection_fd, socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._is_mangled = plan.is_mangled
        self._platform = plan.platform
        self._classifier = classifier
        self._state_region = channel.reader_state_region
        self._cursors = channel.cursors
        self._checkpoint = FeedReaderCheckpoint()
        self._writer_state = np.zeros(1, ENTRY_WRITER_STATE_DTYPE)
        if saved_state:
            self._checkpoint = msgspec.msgpack.decode(saved_state[0], type=FeedReaderCheckpoint)
            view_as_bytes(self._writer_state)[:] = saved_state[1]
        self._may_repeat_frame = saved_state is not None
        self._frame_buffer = bytearray(feed.MAX_FRAME_BYTES)
        self._current_frame: ParsedFrame | None = None
        self._classified_name_count = 0
        self._map_name_table()

    def fill_ring(self, writer: RecordWriter, elapsed_ns: int | None, losses: list[SourceLoss]) -> FillResult:
        writer_state = self._writer_state
        frame = self._current_frame
        if frame is not None and writer_state["entry_index"][0] == len(frame.entries):
            self._receive_frame(should_peek=False)  # The producer committed it after the previous call.
            self._current_frame = None
            frame = None
        if frame is None:
            frame_bytes = self._receive_frame(should_peek=True)
            if frame_bytes is None:
                return FillResult.IDLE
            if frame_bytes == 0:
                self._handle_disconnect(losses)
                return FillResult.DONE
            try:
                frame = self._process_frame(frame_bytes, writer, losses)
            except TasktapError as error:
                with contextlib.suppress(OSError):
                    self._socket.send(f"refused={error}".encode(), socket.MSG_DONTWAIT)
                last_sequence = self._checkpoint.frame_sequence
                position = f"after number {last_sequence}" if last_sequence else "at the start of the feed"
                raise TasktapError(f"{feed.BAD_FRAME_ERROR_PREFIX} {position}: {error}") from None
            self._current_frame = frame
            if self._platform or self._classifier.has_patterns:
                self._classify_entries(frame.entries)
        previous_invalid_count = int(writer_state["invalid_record_count"][0])
        entry_writer.write_entries(
            writer,
            self._names,
            frame.entries,
            writer_state,
            frame.header.attribute_mask,
            frame.attribute_values.ravel(),
        )
        new_invalid_count = int(writer_state["invalid_record_count"][0]) - previous_invalid_count
        if new_invalid_count:
            losses.append(_make_record_loss(entry_writer.INVALID_TIMES_REASON, new_invalid_count))
        return FillResult.HAS_MORE

    def get_ledger(self) -> Ledger:
        _, written_count, invalid_count = self._writer_state.item()
        lost_count = self._checkpoint.lost_record_count + invalid_count
        return Ledger(stage="source", in_=written_count + lost_count, out=written_count, lost=lost_count)

    def serialize_state(self) -> Sequence[BytesLike]:
        return [wire.encode(self._checkpoint), view_as_bytes(self._writer_state)]

    def close(self) -> None:
        self._socket.close()

    def _receive_frame(self, *, should_peek: bool) -> int | None:
        """Peek at the next frame, or discard it. Return its size, 0 at end of file, or None if none waits."""
        flags = socket.MSG_DONTWAIT | socket.MSG_TRUNC
        copy_bytes = 1
        if should_peek:
            flags |= socket.MSG_PEEK
            copy_bytes = len(self._frame_buffer)
        while True:
            try:
                return self._socket.recv_into(self._frame_buffer, copy_bytes, flags)
            except BlockingIOError:
                return None
            except ConnectionResetError:
                continue  # The writer closed without reading the reply. Its frames are still queued.

    def _handle_disconnect(self, losses: list[SourceLoss]) -> None:
        if not self._checkpoint.is_last_frame:
            reason = _RUN_STOPPED_REASON if self._cursors[RELEASE_REQUEST_CURSOR] else _DISCONNECTED_REASON
            losses.append(_make_unknown_loss(reason))

    def _process_frame(self, frame_bytes: int, writer: RecordWriter, losses: list[SourceLoss]) -> ParsedFrame:
        """Validate the buffered frame, apply its names, flags and drop counts, and return it."""
        frame = parse_frame(self._frame_buffer, frame_bytes)
        header, entries, _, names = frame
        checkpoint = self._checkpoint
        may_repeat_frame = self._may_repeat_frame
        self._may_repeat_frame = False
        if may_repeat_frame and header.sequence == checkpoint.frame_sequence != 0:
            # The previous producer has reported these losses.
            skip_non_unix_entries(entries)
            _clear_non_unix_attributes(frame)
            return frame
        if header.sequence != checkpoint.frame_sequence + 1:
            raise TasktapError(f"sequence={header.sequence}, expected {checkpoint.frame_sequence + 1}")
        if header.flags & feed.FLAG_ERROR_REPORT:
            report = parse_error_report(header, names)
            names = []
            append_event(writer, report.to_event(self._identity.device or 0, self._identity.channel))

        resets_names = header.flags & feed.FLAG_RESET_NAMES
        name_count = len(names)
        total_name_bytes = sum(map(len, names))
        if not resets_names:
            name_count += checkpoint.name_count
            total_name_bytes += checkpoint.total_name_bytes
        if name_count > feed.MAX_FEED_NAMES or total_name_bytes > feed.MAX_FEED_NAME_TEXT_BYTES:
            raise TasktapError(
                f"the name table has {name_count} names in {total_name_bytes} bytes, "
                f"expected at most {feed.MAX_FEED_NAMES} in {feed.MAX_FEED_NAME_TEXT_BYTES}"
            )
        validate_entries(entries, name_count)
        validate_attributes(frame)

        if resets_names:
            checkpoint.name_generation += 1
            checkpoint.name_count = 0
            self._map_name_table()
        self._store_names(names)
        checkpoint.frame_sequence = header.sequence
        checkpoint.is_last_frame = bool(header.flags & feed.FLAG_LAST_FRAME)
        checkpoint.name_count = name_count
        checkpoint.total_name_bytes = total_name_bytes
        self._writer_state["entry_index"] = 0

        self._record_drops(header, writer, losses)
        if skipped_count := skip_non_unix_entries(entries):
            checkpoint.lost_record_count += skipped_count
            losses.append(_make_record_loss(NOT_UNIX_TIME_REASON, skipped_count))
        losses.extend(_clear_non_unix_attributes(frame))
        if header.flags & feed.FLAG_UNREAD_FRAMES:
            losses.append(_make_unknown_loss("an earlier run ended with frames unread"))
        if header.flags & feed.FLAG_COVERAGE_GAP and names:
            losses.append(_make_unknown_loss(names[-1][:_MAX_REASON_BYTES].decode(errors="replace")))
        return frame

    def _classify_entries(self, entries: Array) -> None:
        """Replace each `compute` kind by the kind of the entry's kernel. Each name is classified once."""
        names = self._names
        for index in range(self._classified_name_count + 1, self._checkpoint.name_count + 1):
            name = str(names.text.data[names.starts[index] : names.ends[index]], "utf-8")
            self._kind_by_name_index[index] = self._classifier.classify_kernel(name, self._platform)
        self._classified_name_count = self._checkpoint.name_count
        name_indexes = entries["kernel"]
        if not self._platform:
            name_indexes = np.where(name_indexes, name_indexes, entries["name"])
        kinds = entries["kind"]
        np.copyto(kinds, self._kind_by_name_index.take(name_indexes), where=kinds == wire.Kind.COMPUTE.value)

    def _record_drops(self, header: feed.FrameHeader, writer: RecordWriter, losses: list[SourceLoss]) -> None:
        if not (
            header.dropped_record_count
            or header.dropped_registration_count
            or header.vendor_dropped_record_count
        ):
            return
        drops = [
            _make_record_loss("the writer's buffer was full", header.dropped_record_count),
            SourceLoss(
                reason="the writer's buffer was too full for names",
                count=header.dropped_registration_count,
                unit="registrations",
                lower_bound=False,
            ),
            _make_record_loss("the vendor's library dropped them", header.vendor_dropped_record_count),
        ]
        losses.extend(loss for loss in drops if loss.count)
        self._checkpoint.lost_record_count += header.dropped_record_count + header.vendor_dropped_record_count
        marker = RecordOp.REGISTRATIONS_LOST if header.dropped_registration_count else RecordOp.LOSS
        append_marker(writer, marker.value)

    def _map_name_table(self) -> None:
        """Generations alternate between the region's halves, so the committed table survives a kill."""
        table_bytes = len(self._state_region) // 2
        table_offset = self._checkpoint.name_generation % 2 * table_bytes
        table = self._state_region[table_offset : table_offset + table_bytes]
        name_offsets = np.frombuffer(table[:_NAME_OFFSETS_BYTES], np.int64)
        self._names = SourceNames(
            text=np.frombuffer(table[_NAME_OFFSETS_BYTES:], np.uint8),
            starts=name_offsets[:-1],
            ends=name_offsets[1:],
            ring_ids=allocate_sparse_array(_NAME_TABLE_SIZE, np.int64),
        )
        self._kind_by_name_index = allocate_sparse_array(_NAME_TABLE_SIZE, np.uint8)
        self._classified_name_count = 0

    def _store_names(self, names: list[bytes]) -> None:
        first_index = self._checkpoint.name_count + 1
        start_offset = int(self._names.starts[first_index])
        if self._is_mangled:
            # Space for the writer's own text is reserved. Demangled names may use only the remainder.
            reserved_bytes = _MAX_UTF8_EXPANSION * feed.MAX_FEED_NAME_TEXT_BYTES
            free_bytes = len(self._names.text) - reserved_bytes - start_offset
            demangled_names = demangle_names(names, limits.MAX_NAME_BYTES)
            if _MAX_UTF8_EXPANSION * sum(map(len, demangled_names)) < free_bytes:
                names = demangled_names
        names = [name.decode(errors="replace").encode() for name in names]
        text = b"".join(names)
        self._names.text.data[start_offset : start_offset + len(text)] = text
        end_offsets = start_offset + np.cumsum(list(map(len, names)))
        self._names.ends[first_index : first_index + len(names)] = end_offsets


def _clear_non_unix_attributes(frame: ParsedFrame) -> list[SourceLoss]:
    """Make out-of-range time attributes unknown, and return those losses. Their tasks are still delivered."""
    losses = []
    for name in TIME_ATTRIBUTE_NAMES:
        times_ns = get_attribute_column(frame, COLUMN_ATTRIBUTE_NAMES.index(name))
        if times_ns is not None and (cleared_count := clear_non_unix_times(frame.entries, times_ns)):
            reason = f"{name} must be {feed.UNIX_TIME_RANGE}"
            losses.append(
                SourceLoss(reason=reason, count=cleared_count, unit="host records", lower_bound=False)
            )
    return losses


def _make_record_loss(reason: str, record_count: int) -> SourceLoss:
    return SourceLoss(reason=reason, count=record_count, unit="records", lower_bound=False)


def _make_unknown_loss(reason: str) -> SourceLoss:
    return SourceLoss(reason=reason, count=0, unit="records", lower_bound=True)
