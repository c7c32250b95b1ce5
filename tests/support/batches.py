"""Builds task batches and their wire messages from NumPy columns."""

import msgspec
import numpy as np

from tasktap import TaskBatch
from tasktap.schemas.wire import NO_SUBTASK, ROW_DTYPE, WIRE_FORMAT_VERSION, MessageHeader

EPOCH_NS = 1_790_000_000 * 10**9


def make_rows(start_ns, end_ns, **columns):
    """Return a `ROW_DTYPE` array. `start_ns` and `end_ns` are relative to `EPOCH_NS`."""
    rows = np.zeros(len(start_ns), ROW_DTYPE)
    rows["start_ns"] = np.add(start_ns, EPOCH_NS)
    rows["end_ns"] = np.add(end_ns, EPOCH_NS)
    rows["subtask"] = NO_SUBTASK
    for field, values in columns.items():
        rows[field] = values
    return rows


def make_batch_message(rows, names=(), device=0, channel=1, attribute_columns=None, **header_fields):
    """Return the header and body of a task message. The first of `names` has name index 1.

    `attribute_columns` maps an attribute's name to one int64 for each task.
    """
    attribute_columns = attribute_columns or {}
    texts = [b"", *(name.encode() for name in names)]
    offsets = np.cumsum([0, *map(len, texts)]).astype("<u4")
    task_count = int((rows["subtask"] == NO_SUBTASK).sum())
    header = MessageHeader(
        version=WIRE_FORMAT_VERSION,
        run="run",
        channel=channel,
        device=device,
        source="test",
        number=0,
        first=0,
        body="tasks",
        tasks=task_count,
        rows=len(rows),
        names=len(texts),
        attributes=tuple(attribute_columns),
    )
    body = b"".join(
        [
            rows.tobytes(),
            offsets.tobytes(),
            *texts,
            np.array(list(attribute_columns.values()), "<i8").tobytes(),
        ]
    )
    return msgspec.structs.replace(header, **header_fields), body


def make_task_batch(rows, names=(), device=0, channel=1, **header_fields):
    header, body = make_batch_message(rows, names, device, channel, **header_fields)
    return TaskBatch(header, body)


def make_live_batch(rows, published_ns, names=(), **header_fields):
    """Return a batch of a live channel that opened at `EPOCH_NS`. `published_ns` is relative to that."""
    return make_task_batch(
        rows, names, opened_ns=EPOCH_NS, published_ns=EPOCH_NS + published_ns, **header_fields
    )


def append_random_tasks(history, names, task_count, rng):
    columns = {column: rng.integers(len(names) + 1, size=task_count) for column in ("name", "kernel", "type")}
    header, body = make_batch_message(
        make_rows(np.arange(task_count), np.arange(task_count) + 5, **columns), names
    )
    history.append([body], header.tasks, header.rows, header.names)
    return list(TaskBatch(header, body))


def compute_busy_mask(rows, *kinds):
    """Return, for each nanosecond, whether a task of one of `kinds` is running."""
    edges = np.zeros(rows["end_ns"].max() - EPOCH_NS + 1, int)
    rows = rows[np.isin(rows["kind"], kinds)]
    np.add.at(edges, rows["start_ns"] - EPOCH_NS, 1)
    np.add.at(edges, rows["end_ns"] - EPOCH_NS, -1)
    return edges.cumsum() > 0
