"""Builds task batches from individual rows, without a pipeline."""

import numpy as np

import tasktap
from tasktap.schemas import attributes, wire
from tasktap.schemas.events import Job

PAST_NS = 1_700_000_000 * 10**9  # A live feed accepts only Unix times.
NOW_NS = 1_800_000_000_000_000_000
UNKNOWN_JOB = Job()


def make_row(
    start, end, *, stream=0, task=0, subtask=None, name="", kernel="", type="", kind=0, detail_values=()
):
    """Return a tuple in the field order of `ROW_DTYPE`, with strings in place of name indexes.

    `start` and `end` are nanoseconds after NOW_NS, or None. `detail_values` are the fields of `Details`.
    """
    if end is None:
        status = wire.Status.UNFINISHED
    elif start is None:
        status = wire.Status.NO_START
    else:
        status = wire.Status.OK
    start_ns = wire.NO_TIME if start is None else NOW_NS + start
    end_ns = wire.NO_TIME if end is None else NOW_NS + end
    subtask = wire.NO_SUBTASK if subtask is None else subtask
    encoded_type = attributes.encode_type_with_details(type, *detail_values)
    return start_ns, end_ns, stream, task, subtask, name, kernel, encoded_type, kind, status


def make_batch_from_rows(rows, **header_fields):
    """Return a `TaskBatch` of `rows`, which are results of `make_row`."""
    index_by_name = {"": 0}
    indexed_rows = []
    for *numeric_fields, name, kernel, type_name, kind, status in rows:
        name_indexes = [
            index_by_name.setdefault(text, len(index_by_name)) for text in (name, kernel, type_name)
        ]
        indexed_rows.append((*numeric_fields, *name_indexes, kind, status))
    return make_batch_from_array(np.array(indexed_rows, wire.ROW_DTYPE), list(index_by_name), **header_fields)


def make_batch_from_array(
    rows, names, *, run="run", channel=1, device=0, source="test", first=0, job=UNKNOWN_JOB, groups=()
):
    texts = [name.encode() for name in names]
    offsets = np.cumsum([0, *map(len, texts)], dtype="<u4")
    task_count = int((rows["subtask"] == wire.NO_SUBTASK).sum())
    header = wire.MessageHeader(
        version=wire.WIRE_FORMAT_VERSION,
        run=run,
        channel=channel,
        device=device,
        source=source,
        number=0,
        first=first,
        body="tasks",
        tasks=task_count,
        rows=len(rows),
        names=len(names),
        job=job,
        groups=groups,
    )
    return tasktap.TaskBatch(header, b"".join([rows.tobytes(), offsets.tobytes(), *texts]))
