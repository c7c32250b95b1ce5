"""The encoding of task batches and events in a fleet payload. The bridge encodes, and a reader decodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from tasktap.client.batch import TaskBatch, TaskRowArray
from tasktap.schemas import wire
from tasktap.schemas.events import EventMessage, decode_event
from tasktap.schemas.fleet import EventBatch, EventBatchItem

_DELTA_ENCODED_COLUMNS = ("start_ns", "task")


def encode_batch_item(batch: TaskBatch, teams: tuple[str, ...]) -> EventBatchItem:
    """Return the header, name table and attribute columns of `batch`. Its rows are encoded separately."""
    name_offsets, name_bytes = batch.get_encoded_names()
    attribute_columns = batch.get_encoded_attributes()
    header = wire.MessageHeader(
        version=wire.WIRE_FORMAT_VERSION,
        run=batch.run,
        channel=batch.channel,
        device=batch.device,
        source=batch.source,
        number=0,
        first=batch.first,
        body="tasks",
        tasks=len(batch),
        rows=len(batch.to_numpy()),
        names=len(name_offsets) - 1,
        job=batch.job,
        attributes=tuple(attribute_columns),
    )
    sections: list[Any] = [name_offsets, name_bytes, *attribute_columns.values()]
    body = b"".join(section.tobytes() for section in sections)
    return EventBatchItem(count=len(batch), teams=teams, body=body, header=header)


def delta_encode_rows(row_arrays: Sequence[Any]) -> bytes:
    """Concatenate `row_arrays`, delta-encode them and transpose their bytes, which compresses far better."""
    row_bytes = np.concatenate([rows.view(np.uint8) for rows in row_arrays])
    rows = row_bytes.view(wire.ROW_DTYPE)
    rows["end_ns"] -= rows["start_ns"]
    for column in _DELTA_ENCODED_COLUMNS:
        rows[column][1:] = np.diff(rows[column])
    return row_bytes.reshape(-1, wire.ROW_DTYPE.itemsize).T.tobytes()


def _delta_decode_rows(data: bytes) -> TaskRowArray:
    byte_planes = np.frombuffer(data, np.uint8).reshape(wire.ROW_DTYPE.itemsize, -1)
    rows = byte_planes.T.flatten().view(wire.ROW_DTYPE)
    for column in _DELTA_ENCODED_COLUMNS:
        rows[column] = np.cumsum(rows[column], dtype=rows[column].dtype)
    rows["end_ns"] += rows["start_ns"]
    return rows


def decode_event_batch(
    event_batch: EventBatch, host: str, run: str
) -> Iterator[tuple[EventBatchItem, TaskBatch | EventMessage | None]]:
    """Yield each item with its event, which is None if a later release has added its type."""
    all_rows = _delta_decode_rows(event_batch.rows)
    row_index = 0
    for item in event_batch.items:
        if header := item.header:
            rows = all_rows[row_index : row_index + header.rows]
            row_index += header.rows
            _validate_batch(rows, header, item.body)
            yield item, TaskBatch(header, b"".join((rows.view(np.uint8).data, item.body)), host)
            continue
        try:
            yield item, msgspec.structs.replace(decode_event(item.body), host=host, run=run)
        except msgspec.ValidationError:
            yield item, None


def _validate_batch(rows: TaskRowArray, header: wire.MessageHeader, body: bytes) -> None:
    """Check every index of a batch, because Numba kernels use them without bounds checks."""
    name_offsets: Any = np.frombuffer(body, "<u4", max(header.names, 1) + 1)
    attribute_bytes = np.dtype(np.int64).itemsize * len(header.attributes) * header.tasks
    index_limits = {
        "name": header.names,
        "kernel": header.names,
        "type": header.names,
        "kind": len(wire.KIND_NAMES),
        "status": len(wire.STATUS_NAMES),
    }
    if (
        header.device is None
        or len(rows) != header.rows
        or (name_offsets[1:] < name_offsets[:-1]).any()
        or name_offsets[-1] > len(body) - name_offsets.nbytes - attribute_bytes
        or header.tasks != np.count_nonzero(rows["subtask"] == wire.NO_SUBTASK)
        or any(rows[column].max(initial=0) >= limit for column, limit in index_limits.items())
    ):
        raise ValueError("a batch does not match its header")  # This text becomes part of a `Gap.reason`.
