"""A batch of completed tasks, which can be read as NumPy rows, as Arrow or as Python objects."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from tasktap.schemas.attributes import (
    COLUMN_ATTRIBUTES,
    FIELD_SEPARATOR,
    NO_VALUE,
    TYPE_ATTRIBUTE_NAMES,
    Details,
    decode_type_with_details,
    unpack_dimensions,
)
from tasktap.schemas.devices import DeviceId, identify_device
from tasktap.schemas.wire import KIND_NAMES, NO_SUBTASK, NO_TIME, ROW_DTYPE, STATUS_NAMES, MessageHeader
lazy from tasktap.client.arrow import build_record_batch

type TaskRowArray = npt.NDArray[np.void]
type AttributeColumns = dict[str, npt.NDArray[np.int64]]
type RowSelector = slice | npt.NDArray[np.intp]

_NO_DETAILS = Details()
# With more names than this for each row, decoding names on demand is faster than decoding all of them.
_ON_DEMAND_NAMES_PER_ROW = 8


class Subtask(msgspec.Struct, frozen=True, gc=False):
    subtask: int
    type: str
    start_ns: int | None
    end_ns: int | None
    status: str
    details: Details = _NO_DETAILS


class Task(msgspec.Struct, frozen=True, gc=False):
    device: int
    stream: int
    task: int
    name: str
    kernel: str
    type: str
    start_ns: int | None
    end_ns: int | None
    status: str
    kind: str
    subtasks: tuple[Subtask, ...] = ()
    details: Details = _NO_DETAILS
    host: str = ""

    @property
    def duration_ns(self) -> int | None:
        if self.start_ns is None or self.end_ns is None:
            return None
        return self.end_ns - self.start_ns


class TaskBatch:
    """Consecutive completed tasks of one channel. `len` counts tasks, and excludes subtasks."""

    def __init__(self, header: MessageHeader, body: bytes | memoryview, host: str = "") -> None:
        assert header.device is not None
        self.run = header.run
        self.channel = header.channel
        self.device = header.device
        self.source = header.source
        self.job = header.job
        self.host = host  # Empty unless the batch comes from the fleet.
        self.first = header.first  # The number of tasks that the channel published before this batch.
        # Unix time on the supervisor's host. Both are 0 unless the channel is live.
        self.opened_ns = header.opened_ns
        self.published_ns = header.published_ns
        # The channel's communicator groups so far. None if they are not stated, as in the fleet.
        self.groups = header.groups
        self._task_count = header.tasks
        body = memoryview(body).toreadonly()
        self.nbytes = body.nbytes
        self._rows = np.frombuffer(body, ROW_DTYPE, header.rows)
        self._name_offsets = np.frombuffer(body, "<u4", header.names + 1, self._rows.nbytes)
        text_start = self._rows.nbytes + self._name_offsets.nbytes
        text_end = text_start + int(self._name_offsets[-1])
        self._name_bytes = body[text_start:text_end]
        self._task_attribute_columns: AttributeColumns = {}
        if header.attributes:
            values = np.frombuffer(body, "<i8", len(header.attributes) * header.tasks, text_end)
            columns = values.reshape(len(header.attributes), header.tasks)
            self._task_attribute_columns = dict(zip(header.attributes, columns, strict=True))

    def __len__(self) -> int:
        return self._task_count

    def __iter__(self) -> Iterator[Task]:
        return iter(self.build_tasks(slice(None)))

    def __repr__(self) -> str:
        host = f" on {self.host!r}" if self.host else ""
        return f"<TaskBatch of {len(self)} tasks from device {self.device}{host}, channel {self.channel}>"

    @cached_property
    def device_id(self) -> DeviceId:
        """The key to group batches by. Other hosts and other ranks may use the same `device` number."""
        return identify_device(self.device, self.job, self.host)

    @cached_property
    def names(self) -> list[str]:
        """The strings that the `name`, `kernel` and `type` columns of `to_numpy` index. Index 0 is empty."""
        if not self._has_details:
            return self._name_entries
        return [entry.partition(FIELD_SEPARATOR)[0] for entry in self._name_entries]

    @cached_property
    def details(self) -> list[Details]:
        """The type attributes of rows, indexed by the `type` column of `to_numpy`.

        The other fields of each `Details` are None. Their values are in `attribute_columns`.
        """
        return [
            decode_type_with_details(entry)[1] if FIELD_SEPARATOR in entry else _NO_DETAILS
            for entry in self._name_entries
        ]

    @cached_property
    def attribute_columns(self) -> AttributeColumns:
        """The column attributes that this batch has, by name. Each array has one value for each row.

        A subtask, and a task without the attribute, has NO_VALUE. `grid` and `block` are packed.
        """
        if self._task_count == len(self._rows):
            return self._task_attribute_columns
        row_columns = {}
        for name, task_values in self._task_attribute_columns.items():
            row_columns[name] = np.full(len(self._rows), NO_VALUE)
            row_columns[name][self._rows["subtask"] == NO_SUBTASK] = task_values
        return row_columns

    def get_encoded_attributes(self) -> AttributeColumns:
        """Return the attribute columns as a message stores them: one value for each task."""
        return self._task_attribute_columns

    @cached_property
    def _name_entries(self) -> list[str]:
        """The decoded name table. An entry is a name, optionally followed by encoded details."""
        name_bytes = bytes(self._name_bytes)
        bounds = itertools.pairwise(self._name_offsets.tolist())
        return [name_bytes[start:end].decode() for start, end in bounds]

    @cached_property
    def _has_details(self) -> bool:
        # `FIELD_SEPARATOR` is NUL, the only byte that is false.
        return not np.frombuffer(self._name_bytes, np.uint8).all()

    def get_name(self, index: int) -> str:
        """Return `names[index]` without decoding the other names."""
        return self._decode_name_entry(index).partition(FIELD_SEPARATOR)[0]

    def get_details(self, index: int) -> Details:
        """Return `details[index]` without decoding the other names."""
        return decode_type_with_details(self._decode_name_entry(index))[1]

    def _decode_name_entry(self, index: int) -> str:
        start, end = self._name_offsets[index : index + 2].tolist()
        return str(self._name_bytes[start:end], "utf-8")

    def to_numpy(self) -> TaskRowArray:
        """Return the rows without a copy. Each task is followed by its subtasks."""
        return self._rows

    def get_encoded_names(self) -> tuple[npt.NDArray[np.uint32], npt.NDArray[np.uint8]]:
        """Return the offsets and UTF-8 bytes of the name table, for a Numba kernel.

        Entry `i` occupies the bytes from `offsets[i]` to `offsets[i + 1]`.
        """
        return self._name_offsets, np.frombuffer(self._name_bytes, np.uint8)

    def to_arrow(self) -> Any:
        """Return a `pyarrow.RecordBatch` with the columns of an export. Text columns are dictionaries."""
        name_offsets, name_text = self.get_encoded_names()
        return build_record_batch(
            self._rows,
            name_offsets=name_offsets,
            name_text=name_text,
            attribute_columns=self.attribute_columns,
            device_id=self.device_id,
            source=self.source,
            job=self.job,
            fleet_run=self.run if self.host else None,
        )

    def filter_rows(self, row_mask: npt.NDArray[np.bool_]) -> TaskBatch:
        """Return a batch of the rows in `row_mask`, which must not separate a task from its subtasks."""
        return self._select_rows(np.flatnonzero(row_mask))

    def slice_rows(self, start: int, stop: int) -> TaskBatch:
        """Return a batch that views the rows from `start` to `stop`, which must be task boundaries."""
        return self._select_rows(slice(start, stop))

    def replace_rows(self, rows: TaskRowArray) -> TaskBatch:
        """Return a copy of this batch with `rows`, which must be the same tasks with other values."""
        batch = copy.copy(self)
        batch._rows = rows
        return batch

    def replace_attribute(self, name: str, row_values: npt.NDArray[np.int64]) -> TaskBatch:
        """Return a copy of this batch in which `attribute_columns[name]` is `row_values`."""
        batch = copy.copy(self)
        task_values = row_values[self._rows["subtask"] == NO_SUBTASK]
        batch._task_attribute_columns = self._task_attribute_columns | {name: task_values}
        vars(batch).pop("attribute_columns", None)  # The copied cache has the previous values.
        return batch

    def _get_rows(self, selector: RowSelector) -> TaskRowArray:
        # For a structured array, `take` is several times faster than indexing with an array.
        return self._rows[selector] if isinstance(selector, slice) else self._rows.take(selector)

    def _select_rows(self, selector: RowSelector) -> TaskBatch:
        batch = self.replace_rows(self._get_rows(selector))
        is_task = batch._rows["subtask"] == NO_SUBTASK
        batch._task_count = int(np.count_nonzero(is_task))
        batch._task_attribute_columns = self._select_attributes(selector, is_task)
        vars(batch).pop("attribute_columns", None)  # The copied cache has this batch's rows.
        return batch

    def _select_attributes(self, selector: RowSelector, is_task: npt.NDArray[np.bool_]) -> AttributeColumns:
        return {name: values[selector][is_task] for name, values in self.attribute_columns.items()}

    def build_tasks(self, selector: RowSelector) -> list[Task]:
        """Return objects for the rows in `selector`, in which each task must be followed by its subtasks."""
        rows = self._get_rows(selector)
        is_on_demand = _ON_DEMAND_NAMES_PER_ROW * len(rows) < len(self._name_offsets)
        get_name = self.get_name if is_on_demand else self.names.__getitem__
        is_task = rows["subtask"] == NO_SUBTASK
        subtask_tuples: Iterator[tuple[Subtask, ...]]
        if is_task.all():
            task_rows = rows
            subtask_tuples = itertools.repeat(())
        else:
            task_rows = rows.compress(is_task)
            subtasks = self._build_subtasks(rows.compress(~is_task), get_name)
            # The subtasks of task `i` are `subtasks[bounds[i] : bounds[i + 1]]`.
            bounds = [*(np.flatnonzero(is_task) - np.arange(len(task_rows))).tolist(), len(subtasks)]
            subtask_tuples = map(subtasks.__getitem__, map(slice, bounds, bounds[1:], strict=False))
        # `map` runs no Python code per row. The columns are in the order of the fields of `Task`.
        columns: list[Any] = [
            itertools.repeat(self.device),
            task_rows["stream"].tolist(),
            task_rows["task"].tolist(),
            map(get_name, task_rows["name"].tolist()),
            map(get_name, task_rows["kernel"].tolist()),
            map(get_name, task_rows["type"].tolist()),
            _convert_times(task_rows["start_ns"]),
            _convert_times(task_rows["end_ns"]),
            _look_up_values(STATUS_NAMES, task_rows["status"]),
            _look_up_values(KIND_NAMES, task_rows["kind"]),
            subtask_tuples,
        ]
        # Trailing columns that hold only their default are omitted, for speed.
        if self._task_attribute_columns:
            attribute_columns = self._select_attributes(selector, is_task)
            columns.append(_merge_details(self._iter_details(task_rows), attribute_columns))
        elif self._has_details or self.host:
            columns.append(self._iter_details(task_rows))
        if self.host:
            columns.append(itertools.repeat(self.host))
        return list(map(Task, *columns, strict=False))

    def _build_subtasks(self, rows: TaskRowArray, get_name: Callable[[int], str]) -> tuple[Subtask, ...]:
        columns: list[Any] = [
            rows["subtask"].tolist(),
            map(get_name, rows["type"].tolist()),
            _convert_times(rows["start_ns"]),
            _convert_times(rows["end_ns"]),
            _look_up_values(STATUS_NAMES, rows["status"]),
        ]
        if self._has_details:
            columns.append(self._iter_details(rows))
        return tuple(map(Subtask, *columns, strict=False))

    def _iter_details(self, rows: TaskRowArray) -> Iterator[Details]:
        if not self._has_details:
            return itertools.repeat(_NO_DETAILS)
        return _look_up_values(self.details, rows["type"])


def _look_up_values[Value](values: Sequence[Value], indexes: npt.NDArray[Any]) -> Iterator[Value]:
    return map(values.__getitem__, indexes.tolist())


def _merge_details(type_details: Iterator[Details], attribute_columns: AttributeColumns) -> Iterator[Details]:
    """Return each of `type_details` with the task's column attributes, without Python code per task."""
    fields: list[Iterable[Any]] = []
    for name, is_dimensions in COLUMN_ATTRIBUTES:
        column = attribute_columns.get(name)
        fields.append(itertools.repeat(None) if column is None else _convert_attribute(column, is_dimensions))
    type_values = map(operator.itemgetter(slice(len(TYPE_ATTRIBUTE_NAMES))), type_details)
    all_values = map(operator.add, type_values, zip(*fields, strict=False), strict=False)
    return map(tuple.__new__, itertools.repeat(Details), all_values, strict=False)


def _convert_attribute(column: npt.NDArray[np.int64], is_dimensions: bool) -> list[Any]:
    """Return `column` as a list of numbers or (x, y, z) tuples, with None for NO_VALUE."""
    if is_dimensions:
        objects = np.fromiter(zip(*unpack_dimensions(column).T.tolist(), strict=True), object, len(column))
    else:
        objects = column.astype(object)
    objects[column == NO_VALUE] = None
    values: list[Any] = objects.tolist()
    return values


def _convert_times(times_ns: npt.NDArray[Any]) -> list[int | None]:
    """Return `times_ns` as a list, with None for `NO_TIME`."""
    values: list[int | None] = times_ns.tolist()
    for index in np.flatnonzero(times_ns == NO_TIME).tolist():
        values[index] = None
    return values
