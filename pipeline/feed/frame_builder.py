"""Groups a writer's entries and names into frames, and rebuilds them for a new connection."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tasktap.schemas import feed, limits
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_COUNT, NO_VALUE

MAX_FRAME_PAYLOAD_BYTES = feed.MAX_FRAME_BYTES - feed.FRAME_HEADER_STRUCT.size
_ENTRY_BYTES = feed.FEED_ENTRY_DTYPE.itemsize
MAX_ENTRIES_PER_FRAME = MAX_FRAME_PAYLOAD_BYTES // _ENTRY_BYTES
# An attribute row has one entry's value of each column attribute. A frame has only the columns in use.
ATTRIBUTE_ROW_STRUCT = struct.Struct(f"<{COLUMN_ATTRIBUTE_COUNT}q")
NO_ATTRIBUTES = (NO_VALUE,) * COLUMN_ATTRIBUTE_COUNT
_EMPTY_ATTRIBUTE_ROW = ATTRIBUTE_ROW_STRUCT.pack(*NO_ATTRIBUTES)
_ATTRIBUTE_FLAGS = 1 << np.arange(COLUMN_ATTRIBUTE_COUNT) << feed.ATTRIBUTE_MASK_SHIFT
# This is about as many as the assembler retains.
MAX_PERSISTENT_REGISTRATIONS = limits.MAX_TASK_TABLE_ENTRIES // 2
_REGISTRATION_COUNT_AFTER_EVICTION = MAX_PERSISTENT_REGISTRATIONS * 3 // 4
_NAME_LENGTH_BYTES = 4

type TaskKey = tuple[int, int]  # The stream and the task id.


class FeedFrame(NamedTuple):
    flags: int
    entries: bytes = b""
    names: Sequence[bytes] = ()
    # Both count the drops between the previous frame and this frame's entries.
    dropped_record_count: int = 0
    dropped_registration_count: int = 0
    attribute_values: bytes = b""  # `flags` has their mask.


class NameTableFullError(Exception):
    """The caller must call `FrameBuilder.reset_names`, and look up its names again."""


class FrameBuilder(dict[str, int]):
    """Accumulates one frame at a time, and passes each finished frame to `emit_frame`.

    It also maps names to their indexes, and adds a missing name to the current frame. It subclasses `dict`
    so that the lookup of a known name runs no Python code.
    """

    def __init__(self, emit_frame: Callable[[FeedFrame], None]) -> None:
        super().__init__({"": 0})
        self._emit_frame = emit_frame
        self._total_name_bytes = 0
        self._start_frame()

    def __missing__(self, name: str) -> int:
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {name!r}")
        encoded_name = name.encode(errors="replace")
        if len(encoded_name) > limits.MAX_NAME_BYTES:
            # Decoding removes a character that the truncation has split.
            encoded_name = encoded_name[: limits.MAX_NAME_BYTES].decode(errors="ignore").encode()
        index = len(self)
        total_name_bytes = self._total_name_bytes + len(encoded_name)
        if index > feed.MAX_FEED_NAMES or total_name_bytes > feed.MAX_FEED_NAME_TEXT_BYTES:
            raise NameTableFullError
        self.add_name(encoded_name)
        self[name] = index
        return index

    def add_name(self, encoded_name: bytes) -> None:
        required_bytes = _NAME_LENGTH_BYTES + len(encoded_name)
        if required_bytes > self._free_bytes:
            self.finish_frame()
        self._free_bytes -= required_bytes
        self._names.append(encoded_name)
        self._total_name_bytes += len(encoded_name)

    def add_entries(self, entries: bytes | memoryview) -> None:
        required_bytes = len(entries)
        if required_bytes > self._free_bytes:
            self.finish_frame()
        self._free_bytes -= required_bytes
        self._entries += entries

    def add_entries_with_attributes(self, entries: bytes | memoryview, attribute_rows: bytes) -> None:
        """The rows do not count against the frame's size. `finish_frame` splits it if they do not fit."""
        self.add_entries(entries)
        self._pad_attribute_rows((len(self._entries) - len(entries)) // _ENTRY_BYTES)
        self._attribute_rows += attribute_rows

    def count_dropped(self, *, record_count: int = 0, registration_count: int = 0) -> None:
        if self._entries:
            self.finish_frame()  # The reader applies a frame's drops before its entries.
        self._dropped_record_count += record_count
        self._dropped_registration_count += registration_count

    def reset_names(self) -> None:
        self.finish_frame()
        self.clear()
        self[""] = 0
        self._total_name_bytes = 0
        self._flags = feed.FLAG_RESET_NAMES

    def finish_frame(self, flags: int = 0) -> None:
        """Emit the current frame with `flags` added, unless it has no payload, drops or flags."""
        has_payload = self._free_bytes < MAX_FRAME_PAYLOAD_BYTES
        has_drops = self._dropped_record_count or self._dropped_registration_count
        if not (has_payload or has_drops or flags or self._flags):
            return
        frame = FeedFrame(
            flags=self._flags,
            entries=bytes(self._entries),
            names=self._names,
            dropped_record_count=self._dropped_record_count,
            dropped_registration_count=self._dropped_registration_count,
        )
        frames = list(self._split_with_attributes(frame)) if self._attribute_rows else [frame]
        if flags:
            frames[-1] = frames[-1]._replace(flags=frames[-1].flags | flags)
        for frame in frames:
            self._emit_frame(frame)
        self._start_frame()

    def _pad_attribute_rows(self, row_count: int) -> None:
        missing_count = row_count - len(self._attribute_rows) // ATTRIBUTE_ROW_STRUCT.size
        self._attribute_rows += _EMPTY_ATTRIBUTE_ROW * missing_count

    def _split_with_attributes(self, frame: FeedFrame) -> Iterator[FeedFrame]:
        """Yield `frame` in parts with capacity for attributes. The first has its names, flags and drops."""
        entries = frame.entries
        entry_count = len(entries) // _ENTRY_BYTES
        self._pad_attribute_rows(entry_count)
        all_values = np.frombuffer(bytes(self._attribute_rows), feed.ATTRIBUTE_VALUE_DTYPE)
        rows = all_values.reshape(entry_count, COLUMN_ATTRIBUTE_COUNT)
        is_used = np.array([column.max() != NO_VALUE for column in rows.T])
        attribute_flags = int(_ATTRIBUTE_FLAGS[is_used].sum())
        values = rows.compress(is_used, axis=1)
        bytes_per_entry = _ENTRY_BYTES + values[0].nbytes
        available_bytes = self._free_bytes + len(entries)
        start_index = 0
        while start_index < entry_count:
            end_index = start_index + available_bytes // bytes_per_entry
            yield frame._replace(
                flags=frame.flags | attribute_flags,
                entries=entries[start_index * _ENTRY_BYTES : end_index * _ENTRY_BYTES],
                attribute_values=values[start_index:end_index].tobytes(),
            )
            frame = FeedFrame(flags=0)
            available_bytes = MAX_FRAME_PAYLOAD_BYTES
            start_index = end_index

    def _start_frame(self) -> None:
        self._entries = bytearray()
        self._attribute_rows = bytearray()  # It ends at the last entry that has attributes.
        self._names: list[bytes] = []
        self._free_bytes = MAX_FRAME_PAYLOAD_BYTES
        self._flags = 0
        self._dropped_record_count = 0
        self._dropped_registration_count = 0


class ReconnectState:
    """The names and persistent registrations sent so far, which a new connection must receive first."""

    def __init__(self) -> None:
        self._names = [b""]
        # A value is the name, kernel, type, kind and attribute row. The most recent registration is last.
        self._registrations: dict[TaskKey, tuple[bytes, bytes, bytes, int, bytes]] = {}

    def record_sent_frame(self, frame: FeedFrame) -> None:
        if frame.flags & feed.FLAG_ERROR_REPORT:
            return
        if frame.flags & feed.FLAG_RESET_NAMES:
            self._names = [b""]
        self._names += frame.names
        names = self._names
        entries = np.frombuffer(frame.entries, feed.FEED_ENTRY_DTYPE)
        (indexes,) = np.nonzero(entries["entry_type"] == feed.EntryType.REGISTER_PERSISTENT)
        attribute_rows = _extract_attribute_rows(frame, indexes)
        for entry, attribute_row in zip(entries[indexes].tolist(), attribute_rows, strict=True):
            _, _, stream, task, name_index, kernel_index, type_index, _, _, kind = entry
            self._registrations.pop((stream, task), None)
            self._registrations[stream, task] = (
                names[name_index],
                names[kernel_index],
                names[type_index],
                kind,
                attribute_row,
            )
        if len(self._registrations) > MAX_PERSISTENT_REGISTRATIONS:
            newest_items = list(self._registrations.items())[-_REGISTRATION_COUNT_AFTER_EVICTION:]
            self._registrations = dict(newest_items)

    def build_frames(self) -> list[FeedFrame]:
        """Return frames that repeat the registrations, and then restore the current name indexes."""
        frames: list[FeedFrame] = []
        frame_builder = FrameBuilder(frames.append)
        entry_type = feed.EntryType.REGISTER_PERSISTENT
        for (stream, task), (*texts, kind, attribute_row) in self._registrations.items():
            try:
                indexes = [frame_builder[text.decode()] for text in texts]
            except NameTableFullError:
                frame_builder.reset_names()
                indexes = [frame_builder[text.decode()] for text in texts]
            name_index, kernel_index, type_index = indexes
            entry = feed.FEED_ENTRY_STRUCT.pack(
                0, 0, stream, task, name_index, kernel_index, type_index, 0, entry_type, kind
            )
            frame_builder.add_entries_with_attributes(entry, attribute_row)
        if self._registrations:
            frame_builder.reset_names()
        for encoded_name in self._names[1:]:
            frame_builder.add_name(encoded_name)
        frame_builder.finish_frame()
        return frames


def _extract_attribute_rows(frame: FeedFrame, entry_indexes: npt.NDArray[np.intp]) -> list[bytes]:
    if not (frame.attribute_values and len(entry_indexes)):
        return [_EMPTY_ATTRIBUTE_ROW] * len(entry_indexes)
    is_used = _ATTRIBUTE_FLAGS & frame.flags != 0
    values = np.frombuffer(frame.attribute_values, feed.ATTRIBUTE_VALUE_DTYPE).reshape(-1, is_used.sum())
    rows = np.full((len(entry_indexes), COLUMN_ATTRIBUTE_COUNT), NO_VALUE, feed.ATTRIBUTE_VALUE_DTYPE)
    rows[:, is_used] = values[entry_indexes]
    return list(map(bytes, rows))
