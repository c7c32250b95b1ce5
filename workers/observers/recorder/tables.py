"""Encodes the two Parquet files of a segment in memory, so that their sizes are known before writing."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet

from tasktap.client.batch import TaskBatch
from tasktap.schemas.events import EventMessage, Gap
from tasktap.schemas.recording import EMBEDDED_ATTRIBUTES_METADATA_KEY, TASKS_TABLE, EmbeddedAttributes
from tasktap.schemas.tables import ARROW_ATTRIBUTE_SCHEMA, ARROW_TASK_SCHEMA, ARROW_TEXT_TYPE
from tasktap.workers.export.parquet import build_arrow_table, open_parquet_writer

# Every tasks file starts with these columns of an export, `run` and `channel`. Attribute columns follow.
_EXPORT_COLUMNS = (
    *("device", "stream", "task", "subtask", "name", "kernel", "type", "start_ns", "end_ns", "status"),
    *("kind", "source", "pid", "rank", "job", "bytes", "peer", "group_rank", "group_size", "group"),
)
_LEADING_FIELDS = pa.schema(
    [*map(ARROW_TASK_SCHEMA.field, _EXPORT_COLUMNS), ("run", ARROW_TEXT_TYPE), ("channel", pa.int64())]
)
_GAP_COLUMNS = {
    "stage": pa.string(),
    "reason": pa.string(),
    "count": pa.int64(),
    "unit": pa.string(),
    "lower_bound": pa.bool_(),
}
RECORDED_EVENTS_SCHEMA = pa.schema(
    {
        "run": pa.string(),
        "time_ns": pa.int64(),
        "type": pa.string(),
        "channel": pa.int64(),
        "device": pa.uint32(),
        **_GAP_COLUMNS,
        "json": pa.string(),
    }
)


class RecordedEvent(NamedTuple):
    run: str
    time_ns: int
    event: EventMessage


def choose_tasks_schema(directory: Path) -> Any:
    """Return the schema for new tasks files in `directory`.

    Polars refuses a directory whose files differ in columns, so a directory keeps the attribute columns of
    the release that began it.
    """
    with contextlib.suppress(OSError):
        for path in sorted((directory / TASKS_TABLE).glob("[0-9]*.parquet")):
            with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
                schema = pyarrow.parquet.read_schema(file)
                if schema.names[: len(_LEADING_FIELDS)] == _LEADING_FIELDS.names:
                    return pa.schema([*_LEADING_FIELDS, *list(schema)[len(_LEADING_FIELDS) :]])
    return pa.schema([*_LEADING_FIELDS, *ARROW_ATTRIBUTE_SCHEMA])


def encode_tasks_file(
    channels: Iterable[Sequence[TaskBatch]], schema: Any, metadata: Mapping[bytes, bytes]
) -> memoryview:
    """Return a Parquet file with one row group for each of `channels` that has batches.

    Attributes that have values and are not in `schema` are stored as `EmbeddedAttributes`.
    """
    file = pa.BufferOutputStream()
    excluded_names = [name for name in ARROW_ATTRIBUTE_SCHEMA.names if name not in schema.names]
    excluded_tables = []
    with open_parquet_writer(file, schema) as writer:
        for batches in filter(None, channels):
            table = build_arrow_table(batches)
            writer.write_table(_convert_to_schema(table, schema, batches[0]), len(table))
            excluded_tables.append(table.select(excluded_names))
        if embedded_file := _encode_attributes_file(excluded_tables):
            # Parquet readers follow the offsets in the footer, so they never see these bytes.
            byte_range = EmbeddedAttributes(offset=file.tell(), size=len(embedded_file))
            file.write(embedded_file)
            metadata = {**metadata, EMBEDDED_ATTRIBUTES_METADATA_KEY: msgspec.json.encode(byte_range)}
        writer.add_key_value_metadata(dict(metadata))
    return memoryview(file.getvalue())


def _convert_to_schema(table: Any, schema: Any, first_batch: TaskBatch) -> Any:
    """Return the export columns in `table` with `schema`. An attribute of a later release is null."""
    row_count = len(table)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    run_indexes = pa.repeat(pa.scalar(0, pa.int32()), row_count)
    columns["run"] = pa.DictionaryArray.from_arrays(run_indexes, [first_batch.run])
    columns["channel"] = pa.repeat(first_batch.channel, row_count)
    arrays = [
        columns[field.name] if field.name in columns else pa.nulls(row_count, field.type) for field in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def _encode_attributes_file(tables: Sequence[Any]) -> memoryview | None:
    """Return a Parquet file with one row group for each of `tables`, or None if all values are null."""
    if all(column.null_count == len(column) for table in tables for column in table.columns):
        return None
    file = pa.BufferOutputStream()
    with open_parquet_writer(file, tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table, len(table))
    return memoryview(file.getvalue())


def encode_events_file(events: Iterable[RecordedEvent]) -> memoryview:
    file = pa.BufferOutputStream()
    with open_parquet_writer(file, RECORDED_EVENTS_SCHEMA) as writer:
        if rows := list(map(_make_event_row, events)):
            writer.write_table(pa.Table.from_pylist(rows, RECORDED_EVENTS_SCHEMA))
    return memoryview(file.getvalue())


def _make_event_row(recorded: RecordedEvent) -> dict[str, Any]:
    """Return a row of `RECORDED_EVENTS_SCHEMA`. An event's own `time_ns` replaces the time of receipt."""
    fields = msgspec.to_builtins(recorded.event)
    row = {
        "run": recorded.run,
        "time_ns": recorded.time_ns,
        "type": fields["type"],
        "json": msgspec.json.encode(recorded.event).decode(),
    }
    row |= {name: fields[name] for name in ("time_ns", "channel", "device") if type(fields.get(name)) is int}
    if isinstance(recorded.event, Gap):
        row |= {name: fields[name] for name in _GAP_COLUMNS}
    return row
