"""Conversion of task rows to Arrow. `TaskBatch.to_arrow` imports this lazily, because pyarrow is large."""

import functools
import itertools
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from tasktap.client.name_table import TextSpans, decode_name_table
from tasktap.schemas.attributes import (
    COLUMN_ATTRIBUTES,
    FIELD_SEPARATOR,
    NO_VALUE,
    TEXT_ATTRIBUTE_NAMES,
    TYPE_ATTRIBUTE_NAMES,
    Details,
    decode_type_with_details,
    unpack_dimensions,
)
from tasktap.schemas.devices import DeviceId
from tasktap.schemas.events import Job
from tasktap.schemas.tables import (
    ARROW_DIMENSIONS_TYPE,
    ARROW_FLEET_TASK_SCHEMA,
    ARROW_TASK_SCHEMA,
    ARROW_TEXT_TYPE,
)
from tasktap.schemas.wire import KIND_NAMES, NO_SUBTASK, NO_TIME, STATUS_NAMES

_KIND_DICTIONARY = pa.array(KIND_NAMES)
_STATUS_DICTIONARY = pa.array(STATUS_NAMES)
_EMPTY_NAME_INDEX = 0
_NO_DETAILS = Details()
# Up to this size, decoding a name table in Python costs less than the fixed overhead of NumPy.
_MAX_SMALL_TABLE_ENTRIES = 100


def build_record_batch(
    rows: npt.NDArray[np.void],
    *,
    name_offsets: npt.NDArray[np.uint32],
    name_text: npt.NDArray[np.uint8],
    attribute_columns: dict[str, npt.NDArray[np.int64]],
    device_id: DeviceId,
    source: str,
    job: Job,
    fleet_run: str | None,
) -> Any:
    """Return a `pyarrow.RecordBatch` with the columns of an export.

    `attribute_columns` has one value for each row. `fleet_run` is None unless the rows come from the fleet,
    whose schema has the additional column `run`.
    """
    row_count = len(rows)
    attribute_arrays = _convert_attribute_columns(attribute_columns)
    type_column = rows["type"]
    if name_text.all():  # No entry has a NUL, which precedes each type attribute.
        name_dictionary = _wrap_strings(name_offsets, name_text)
    else:
        is_small_table = len(name_offsets) <= _MAX_SMALL_TABLE_ENTRIES
        decode_table = _decode_small_name_table if is_small_table else _decode_large_name_table
        name_dictionary, lookup_tables = decode_table(name_offsets, name_text)
        type_indexes = _make_numeric_column(rows["type"])
        attribute_arrays |= {name: table.take(type_indexes) for name, table in lookup_tables.items()}
        # An entry that starts with NUL has attributes, and no type name.
        start_offsets = name_offsets[:-1]
        is_unnamed = (name_text.take(start_offsets, mode="clip") == 0) | (start_offsets == name_offsets[1:])
        if is_unnamed[1:].any():
            type_column = np.where(is_unnamed[type_column], _EMPTY_NAME_INDEX, type_column)
    for name, null_array in _get_cached_null_attributes(_round_up_length(row_count)).items():
        if name not in attribute_arrays:
            attribute_arrays[name] = null_array.slice(0, row_count)
    columns = [
        _make_numeric_column(np.full(row_count, device_id.number, np.uint32)),
        _make_numeric_column(rows["stream"]),
        _make_numeric_column(rows["task"]),
        _make_numeric_column(rows["subtask"], null_value=NO_SUBTASK),
        _make_dictionary_column(rows["name"], name_dictionary, null_index=_EMPTY_NAME_INDEX),
        _make_dictionary_column(rows["kernel"], name_dictionary, null_index=_EMPTY_NAME_INDEX),
        _make_dictionary_column(type_column, name_dictionary, null_index=_EMPTY_NAME_INDEX),
        _make_numeric_column(rows["start_ns"], null_value=NO_TIME),
        _make_numeric_column(rows["end_ns"], null_value=NO_TIME),
        _make_dictionary_column(rows["status"], _STATUS_DICTIONARY),
        _make_dictionary_column(rows["kind"], _KIND_DICTIONARY),
        _make_constant_column(source, row_count, ARROW_TEXT_TYPE),
        _make_constant_column(job.pid, row_count, pa.int64()),
        _make_constant_column(job.rank, row_count, pa.int64()),
        _make_constant_column(job.name, row_count, ARROW_TEXT_TYPE),
        *(attribute_arrays[name] for name in TYPE_ATTRIBUTE_NAMES),
        _make_constant_column(device_id.host or None, row_count, ARROW_TEXT_TYPE),
    ]
    schema = ARROW_TASK_SCHEMA
    if fleet_run is not None:
        schema = ARROW_FLEET_TASK_SCHEMA
        columns.append(_make_constant_column(fleet_run, row_count, ARROW_TEXT_TYPE))
    columns += (attribute_arrays[attribute.name] for attribute in COLUMN_ATTRIBUTES)
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _wrap_strings(offsets: npt.NDArray[np.uint32], text: npt.NDArray[np.uint8]) -> Any:
    """Return a string array that shares the memory of `offsets` and the UTF-8 `text`."""
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))


def _copy_strings(spans: TextSpans, text: npt.NDArray[np.uint8], *, is_empty_null: bool = False) -> Any:
    # The even elements are the spans, and the odd elements are the text between them.
    offsets = np.empty(2 * len(spans.starts), np.uint32)
    offsets[0::2] = spans.starts
    offsets[1::2] = spans.ends
    strings = _wrap_strings(offsets, text)
    strings.validate(full=True)  # `take` does not check that the offsets ascend.
    indexes = np.arange(0, len(offsets), 2)
    if is_empty_null:
        indexes[spans.starts == spans.ends] = NO_VALUE
    return strings.take(_make_numeric_column(indexes, null_value=NO_VALUE))


def _decode_small_name_table(
    offsets: npt.NDArray[np.uint32], text: npt.NDArray[np.uint8]
) -> tuple[Any, dict[str, Any]]:
    """Return an array of the names, and an array of each type attribute, with one element for each entry."""
    text_bytes = text.tobytes()
    entries = [text_bytes[start:end].decode() for start, end in itertools.pairwise(offsets.tolist())]
    decoded_entries = (
        decode_type_with_details(entry) if FIELD_SEPARATOR in entry else (entry, _NO_DETAILS)
        for entry in entries
    )
    names, details = zip(*decoded_entries, strict=True)
    lookup_tables = {}
    for name, values in zip(TYPE_ATTRIBUTE_NAMES, zip(*details, strict=True), strict=False):
        if name in TEXT_ATTRIBUTE_NAMES:
            lookup_tables[name] = pa.array(values, pa.string()).dictionary_encode()
        else:
            lookup_tables[name] = pa.array(values, pa.int64())
    return pa.array(names, pa.string()), lookup_tables


def _decode_large_name_table(
    offsets: npt.NDArray[np.uint32], text: npt.NDArray[np.uint8]
) -> tuple[Any, dict[str, Any]]:
    """Like `_decode_small_name_table`, but without Python code per entry. It omits unused attributes."""
    name_table = decode_name_table(offsets, text)
    lookup_tables = {}
    for name, values in name_table.number_attributes.items():
        lookup_tables[name] = _make_numeric_column(values, null_value=NO_VALUE)
    for name, spans in name_table.text_attributes.items():
        lookup_tables[name] = _copy_strings(spans, text, is_empty_null=True).dictionary_encode()
    return _copy_strings(name_table.names, text), lookup_tables


def _convert_attribute_columns(attribute_columns: dict[str, npt.NDArray[np.int64]]) -> dict[str, Any]:
    arrays = {}
    for name, is_dimensions in COLUMN_ATTRIBUTES:
        values = attribute_columns.get(name)
        if values is None:
            continue
        if is_dimensions:
            arrays[name] = _make_dimensions_column(values)
        else:
            # A message does not align its columns, and Arrow's kernels expect aligned buffers.
            arrays[name] = _make_numeric_column(np.require(values, requirements="A"), null_value=NO_VALUE)
    return arrays


def _make_dimensions_column(packed_values: npt.NDArray[np.int64]) -> Any:
    is_valid = packed_values != NO_VALUE
    dimensions = unpack_dimensions(packed_values[is_valid])
    offsets = np.zeros(len(packed_values) + 1, np.int32)
    offsets[1:] = is_valid.cumsum() * dimensions.shape[1]
    buffers = [_make_validity_bitmap(is_valid), pa.py_buffer(offsets)]
    elements = _make_numeric_column(dimensions.ravel())
    return pa.Array.from_buffers(ARROW_DIMENSIONS_TYPE, len(packed_values), buffers, children=[elements])


def _round_up_length(row_count: int) -> int:
    """Return a power of two above `row_count`, so that batches of similar sizes share one cached array."""
    return 1 << row_count.bit_length()


@functools.lru_cache(maxsize=16)
def _get_cached_null_attributes(length: int) -> dict[str, Any]:
    return {
        name: _get_cached_constant_array(None, length, ARROW_TASK_SCHEMA.field(name).type)
        for name in Details._fields
    }


def _make_constant_column(value: int | str | None, row_count: int, arrow_type: Any) -> Any:
    return _get_cached_constant_array(value, _round_up_length(row_count), arrow_type).slice(0, row_count)


@functools.lru_cache(maxsize=64)
def _get_cached_constant_array(value: int | str | None, length: int, arrow_type: Any) -> Any:
    if arrow_type != ARROW_TEXT_TYPE:
        return pa.repeat(pa.scalar(value, arrow_type), length)
    indexes = _get_cached_constant_array(None if value is None else 0, length, pa.int32())
    return pa.DictionaryArray.from_arrays(indexes, pa.array([value or ""]))


def _make_validity_bitmap(is_valid: npt.NDArray[np.bool_]) -> Any:
    if np.count_nonzero(is_valid) == len(is_valid):  # For a small array, this is faster than `all`.
        return None
    return pa.py_buffer(np.packbits(is_valid, bitorder="little"))


def _make_numeric_column(values: npt.NDArray[Any], null_value: int | None = None) -> Any:
    values = np.ascontiguousarray(values)
    validity_bitmap = None if null_value is None else _make_validity_bitmap(values != null_value)
    buffers = [validity_bitmap, pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _make_dictionary_column(indexes: npt.NDArray[Any], dictionary: Any, null_index: int | None = None) -> Any:
    index_column = _make_numeric_column(indexes.astype(np.int32), null_index)
    return pa.DictionaryArray.from_arrays(index_column, dictionary)
