"""Writes batches as Perfetto traces. Each file is self-contained, and small enough for the viewer."""

from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from tasktap.client.batch import TaskBatch
from tasktap.client.name_table import decode_name_table
from tasktap.jit.compiler import Array
from tasktap.schemas import limits
from tasktap.schemas.attributes import COLUMN_ATTRIBUTES, NO_VALUE, TEXT_ATTRIBUTE_NAMES
from tasktap.schemas.wire import KIND_NAMES, STATUS_NAMES
from tasktap.shm.memory import allocate_sparse_array
from tasktap.workers.export import perfetto_encoder as encoder
from tasktap.workers.stats.string_table import StringSpans, StringTable

MAX_TRACE_FILE_BYTES = 200_000_000
CHUNK_BYTES = limits.MIB
# When either limit is exceeded, the interned strings are cleared.
MAX_INTERNED_STRINGS = 1 << 17
MAX_INTERNED_BYTES = 16 * limits.MIB
_CONSTANT_STRINGS = [*encoder.DEFAULT_SLICE_NAMES, *STATUS_NAMES]
_CONSTANT_SPANS = StringSpans.from_strings(_CONSTANT_STRINGS)
_MAX_BATCH_STRINGS = (1 + len(TEXT_ATTRIBUTE_NAMES)) * limits.MAX_MESSAGE_NAMES + len(_CONSTANT_STRINGS)
# The parent of all channel tracks. The viewer applies an explicit order only to the children of a track.
_ROOT_TRACK_UUID = 1


class _AttributeValues(NamedTuple):
    name: str
    value_type: encoder.ValueType
    is_per_row: bool  # Otherwise there is one value for each of the batch's names.
    values: Array


class PerfettoWriter:
    def __init__(
        self,
        file: BinaryIO,
        open_next_file: Callable[[], BinaryIO],
        max_file_bytes: int = MAX_TRACE_FILE_BYTES,
    ) -> None:
        """A file ends with the first task that takes it to within `MAX_OVERRUN_BYTES` of `max_file_bytes`."""
        self._open_next_file = open_next_file
        self._split_threshold_bytes = max_file_bytes - encoder.MAX_OVERRUN_BYTES
        self._buffers = encoder.PerfettoEncoderBuffers(
            output=allocate_sparse_array(CHUNK_BYTES + encoder.MAX_OVERRUN_BYTES, np.uint8),
            state=np.zeros(1, encoder.ENCODER_STATE_DTYPE),
            stream_tracks=allocate_sparse_array(2 * encoder.MAX_TRACKED_STREAMS, encoder.STREAM_TRACKS_DTYPE),
            interned_flags=np.zeros(1 + MAX_INTERNED_STRINGS + _MAX_BATCH_STRINGS, np.uint8),
        )
        self._state = self._buffers.state[0]
        self._start_file(file)

    def write(self, batch: TaskBatch) -> None:
        rows = batch.to_numpy()
        next_row_index = 0
        tables = None
        while next_row_index < len(rows):
            if self._written_bytes >= self._split_threshold_bytes:
                self._start_file(self._open_next_file())
                tables = None
            tables = tables or self._build_batch_tables(batch)
            parent_uuid = self._get_channel_track(batch)
            stop_bytes = max(min(self._split_threshold_bytes - self._written_bytes, CHUNK_BYTES), 1)
            self._state["output_bytes"] = 0
            next_row_index = encoder.encode_rows(
                self._buffers, tables, rows, next_row_index, parent_uuid, stop_bytes
            )
            self._write_bytes(self._buffers.output[: self._state["output_bytes"]].data)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _start_file(self, file: BinaryIO) -> None:
        self._file = file
        self._written_bytes = 0
        self._track_uuids_by_channel: dict[tuple[str, int], int] = {}
        self._state["last_track_uuid"] = _ROOT_TRACK_UUID
        # The encoder clears its table of stream tracks when that is full.
        self._state["stream_count"] = encoder.MAX_TRACKED_STREAMS
        self._clear_interned_strings()
        self._write_bytes(_encode_track_packet(_ROOT_TRACK_UUID, "devices"))

    def _write_bytes(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._written_bytes += len(data)

    def _clear_interned_strings(self) -> None:
        self._string_table = StringTable(
            MAX_INTERNED_STRINGS + _MAX_BATCH_STRINGS, MAX_INTERNED_BYTES + limits.MAX_MESSAGE_BYTES
        )
        self._buffers.interned_flags[:] = 0
        constant_tables = _encode_interned_table(encoder.CATEGORIES_FIELD, KIND_NAMES)
        constant_tables += _encode_interned_table(encoder.ANNOTATION_NAMES_FIELD, encoder.ANNOTATION_KEYS)
        cleared_flag = _encode_field(encoder.SEQUENCE_FLAGS_FIELD, encoder.SEQ_INCREMENTAL_STATE_CLEARED)
        self._write_bytes(
            _encode_packet(cleared_flag + _encode_field(encoder.INTERNED_DATA_FIELD, constant_tables))
        )

    def _get_channel_track(self, batch: TaskBatch) -> int:
        """Return the uuid of the channel's track, the parent of its streams. Write it if it is new."""
        key = batch.run, batch.channel
        if key not in self._track_uuids_by_channel:
            if len(self._track_uuids_by_channel) == limits.MAX_CLOSED_CHANNELS:
                self._track_uuids_by_channel.clear()
            self._state["last_track_uuid"] += 1
            uuid = int(self._state["last_track_uuid"])
            self._track_uuids_by_channel[key] = uuid
            parent_fields = _encode_field(encoder.PARENT_UUID_FIELD, _ROOT_TRACK_UUID)
            parent_fields += _encode_field(
                encoder.SIBLING_RANK_FIELD, min(batch.device, encoder.MAX_SIBLING_RANK)
            )
            self._write_bytes(_encode_track_packet(uuid, _format_track_name(batch), parent_fields))
        return self._track_uuids_by_channel[key]

    def _build_batch_tables(self, batch: TaskBatch) -> encoder.PerfettoBatchTables:
        if (
            len(self._string_table) > MAX_INTERNED_STRINGS
            or self._string_table.text_bytes > MAX_INTERNED_BYTES
        ):
            self._clear_interned_strings()
        offsets, text = batch.get_encoded_names()
        name_table = decode_name_table(offsets, text)
        starts = [name_table.names.starts, _CONSTANT_SPANS.starts + len(text)]
        ends = [name_table.names.ends, _CONSTANT_SPANS.ends + len(text)]
        attributes = [
            _AttributeValues(name, encoder.ValueType.NUMBER, is_per_row=False, values=values)
            for name, values in name_table.number_attributes.items()
        ]
        for name, text_spans in name_table.text_attributes.items():
            has_text = text_spans.starts < text_spans.ends
            string_indexes = np.where(has_text, sum(map(len, starts)) + has_text.cumsum() - 1, NO_VALUE)
            attributes.append(
                _AttributeValues(name, encoder.ValueType.TEXT, is_per_row=False, values=string_indexes)
            )
            starts.append(text_spans.starts[has_text])
            ends.append(text_spans.ends[has_text])
        attributes += _list_column_attributes(batch)
        spans = StringSpans(
            text=np.append(text, _CONSTANT_SPANS.text),
            starts=np.concatenate(starts),
            ends=np.concatenate(ends),
        )
        strings = np.zeros(len(spans.starts), encoder.STRING_ENTRY_DTYPE)
        strings["iid"] = 1 + self._string_table.intern_strings(spans)
        strings["start"] = spans.starts
        strings["end"] = spans.ends
        attribute_entries, attribute_values = _pack_attributes(attributes)
        return encoder.PerfettoBatchTables(
            strings=strings,
            text=spans.text,
            first_constant_index=len(name_table.names.starts),
            attributes=attribute_entries,
            attribute_values=attribute_values,
        )


def _list_column_attributes(batch: TaskBatch) -> list[_AttributeValues]:
    attributes = []
    for name, is_dimensions in COLUMN_ATTRIBUTES:
        if (values := batch.attribute_columns.get(name)) is not None:
            value_type = encoder.ValueType.DIMENSIONS if is_dimensions else encoder.ValueType.NUMBER
            attributes.append(_AttributeValues(name, value_type, is_per_row=True, values=values))
    return attributes


def _pack_attributes(attributes: Sequence[_AttributeValues]) -> tuple[Array, Array]:
    """Return an `ATTRIBUTE_DTYPE` array, and the concatenated values of all `attributes`."""
    entries = np.zeros(len(attributes), encoder.ATTRIBUTE_DTYPE)
    values = np.empty(sum(len(attribute.values) for attribute in attributes), np.int64)
    value_index = 0
    for index, attribute in enumerate(attributes):
        key_iid = 1 + encoder.ANNOTATION_KEYS.index(attribute.name)
        entries[index] = key_iid, attribute.value_type, attribute.is_per_row, value_index
        values[value_index : value_index + len(attribute.values)] = attribute.values
        value_index += len(attribute.values)
    return entries, values


def _format_track_name(batch: TaskBatch) -> str:
    job = batch.job
    parts = [batch.device_id.host, batch.source, job.name]
    parts += [f"{key} {value}" for key, value in (("rank", job.rank), ("pid", job.pid)) if value is not None]
    return f"device {batch.device} ({', '.join(filter(None, parts))})"


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


def _encode_field(field_number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _encode_varint(field_number << 3) + _encode_varint(value)
    return (
        _encode_varint(field_number << 3 | encoder.LENGTH_DELIMITED_WIRE_TYPE)
        + _encode_varint(len(value))
        + value
    )


def _encode_packet(fields: bytes) -> bytes:
    return _encode_field(encoder.PACKET_FIELD, _encode_field(encoder.SEQUENCE_ID_FIELD, 1) + fields)


def _encode_track_packet(uuid: int, name: str, parent_fields: bytes = b"") -> bytes:
    fields = (
        _encode_field(encoder.UUID_FIELD, uuid)
        + _encode_field(encoder.TRACK_NAME_FIELD, name.encode())
        + parent_fields
    )
    fields += _encode_field(encoder.CHILD_ORDERING_FIELD, encoder.CHILD_ORDERING_EXPLICIT)
    return _encode_packet(_encode_field(encoder.TRACK_DESCRIPTOR_FIELD, fields))


def _encode_interned_table(table_field: int, strings: Sequence[str]) -> bytes:
    return b"".join(
        _encode_field(
            table_field,
            _encode_field(encoder.INTERNED_IID_FIELD, iid)
            + _encode_field(encoder.INTERNED_TEXT_FIELD, text.encode()),
        )
        for iid, text in enumerate(strings, 1)
    )
