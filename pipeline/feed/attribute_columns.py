"""Validates the column attributes that are keywords of `Feed` methods, and converts them to int64 values."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tasktap.schemas import feed
from tasktap.schemas.attributes import (
    COLUMN_ATTRIBUTES,
    MAX_DIMENSIONS,
    NO_VALUE,
    TIME_ATTRIBUTE_NAMES,
    Details,
    pack_dimensions,
)

type Int64Array = npt.NDArray[np.int64]
# A value for all entries, or an array with one for each entry.
type AttributeColumn = int | Int64Array

_MAX_INT64 = 2**63 - 1
_AXIS_COUNT = len(MAX_DIMENSIONS)
_MAX_X, _MAX_Y, _MAX_Z = MAX_DIMENSIONS
_DETAIL_NAMES = frozenset(Details._fields)


def encode_attribute_columns(details: dict[str, Any]) -> list[AttributeColumn]:
    """Return a column for each of `COLUMN_ATTRIBUTES`. Raise TypeError or ValueError for invalid input."""
    if not _DETAIL_NAMES.issuperset(details):
        raise TypeError(
            f"unexpected keyword argument {min(details.keys() - _DETAIL_NAMES)!r}; "
            f"the attributes are {', '.join(Details._fields)}"
        )
    columns: list[AttributeColumn] = []
    for name, is_dimensions in COLUMN_ATTRIBUTES:
        value = details.get(name)
        if value is None:
            columns.append(NO_VALUE)
        elif is_dimensions:
            columns.append(_encode_dimensions(name, value))
        else:
            columns.append(_encode_numbers(name, value))
    return columns


def _encode_numbers(name: str, value: Any) -> AttributeColumn:
    min_value = 0
    max_value = _MAX_INT64
    if name in TIME_ATTRIBUTE_NAMES:
        min_value = feed.MIN_TIME_NS
        max_value = feed.MAX_TIME_NS - 1
    if type(value) is int and min_value <= value <= max_value:
        return value

    value = _normalize_array(value)
    if isinstance(value, np.ndarray):
        if value.ndim > 1:
            raise TypeError(f"{name} has the shape {value.shape}, expected a scalar or one dimension")
        numbers = value.astype(np.int64)
    elif isinstance(value, list | tuple):
        is_known = np.fromiter(map(operator.is_not_none, value), bool)
        numbers = np.full(len(value), NO_VALUE)
        numbers[is_known] = _convert_integers(name, filter(operator.is_not_none, value))
    else:
        numbers = _convert_integers(name, [NO_VALUE if value is None else value]).reshape(())

    is_invalid = ((numbers < min_value) | (numbers > max_value)) & (numbers != NO_VALUE)
    if is_invalid.any():
        expected = feed.UNIX_TIME_RANGE if name in TIME_ATTRIBUTE_NAMES else f"0 to {max_value}"
        raise ValueError(f"{name}={numbers[is_invalid][0]}, expected {expected}")
    return numbers if numbers.ndim else int(numbers)


def _encode_dimensions(name: str, value: Any) -> AttributeColumn:
    """A flat sequence of integers is always one (x, y, z), so its meaning never depends on the task count."""
    if type(value) is int:
        value = (value,)
    if type(value) is tuple and 0 < len(value) <= _AXIS_COUNT:  # Calls for one task avoid NumPy's overhead.
        x, y, z = (*value, 1, 1)[:_AXIS_COUNT]
        if type(x) is type(y) is type(z) is int and 0 < x <= _MAX_X and 0 < y <= _MAX_Y and 0 < z <= _MAX_Z:
            packed_value: int = x | y << 32 | z << 48
            return packed_value if packed_value <= _MAX_INT64 else packed_value - 2**64

    value = _normalize_array(value)
    if isinstance(value, np.ndarray):
        if value.ndim > 2:
            raise TypeError(f"{name} has the shape {value.shape}, expected (task count, {_AXIS_COUNT})")
        if value.ndim == 2:
            return _pack_rows(name, value.ravel(), np.full(len(value), value.shape[1]))
        value = value.tolist()
    if not isinstance(value, list | tuple):
        value = (value,)
    if value == ():
        raise ValueError(f"{name} has 0 dimensions, expected 1 to {_AXIS_COUNT}")
    if value and value[0] is not None and not hasattr(value[0], "__len__"):
        if len(value) > _AXIS_COUNT or any(map(operator.is_none, value)):
            raise ValueError(_describe_dimensions_format(name))
        return int(_pack_rows(name, _convert_integers(name, value), [len(value)])[0])

    known_rows = list(filter(operator.is_not_none, value))
    try:
        row_lengths = np.fromiter(map(len, known_rows), np.int64)
    except TypeError:
        raise ValueError(_describe_dimensions_format(name)) from None
    sizes = _convert_integers(name, itertools.chain.from_iterable(known_rows))
    packed_values = np.full(len(value), NO_VALUE)
    packed_values[np.fromiter(map(operator.is_not_none, value), bool)] = _pack_rows(name, sizes, row_lengths)
    return packed_values


def _describe_dimensions_format(name: str) -> str:
    return (
        f"{name} must be one (x, y, z) of up to {_AXIS_COUNT} integers, or a tuple or None for each task; "
        "for only x of each task, pass an array of shape (task count, 1)"
    )


def _pack_rows(name: str, sizes: npt.NDArray[Any], row_lengths: Sequence[int] | Int64Array) -> Int64Array:
    """`sizes` is the concatenation of rows with `row_lengths`. Each row is padded with 1."""
    lengths = np.asarray(row_lengths)
    invalid_lengths = lengths[(lengths < 1) | (lengths > _AXIS_COUNT)]
    if len(invalid_lengths):
        raise ValueError(f"{name} has {invalid_lengths[0]} dimensions, expected 1 to {_AXIS_COUNT}")
    dimensions = np.ones((len(lengths), _AXIS_COUNT), np.int64)
    dimensions[np.arange(_AXIS_COUNT) < lengths[:, np.newaxis]] = sizes
    packed_values = pack_dimensions(dimensions)
    invalid_rows = dimensions[packed_values == NO_VALUE]
    if len(invalid_rows):
        raise ValueError(f"{name}={tuple(invalid_rows[0].tolist())}, expected (1, 1, 1) to {MAX_DIMENSIONS}")
    return packed_values


def _normalize_array(value: Any) -> Any:
    """Return an array-like `value` as an array whose values fit in int64, or else as Python objects."""
    if isinstance(value, range):
        return list(value)
    if not hasattr(value, "__array__"):
        return value
    array = np.asanyarray(value)
    if type(array) is np.ndarray and array.dtype.kind in "iu" and array.max(initial=0).item() <= _MAX_INT64:
        return array
    if isinstance(array, np.ma.MaskedArray) and array.ndim == 2:
        return [None if None in row else row for row in array.tolist()]
    return array.tolist()  # A masked element becomes None.


def _convert_integers(name: str, values: Iterable[Any]) -> Int64Array:
    try:
        return np.fromiter(map(operator.index, values), np.int64)
    except TypeError as error:
        raise TypeError(f"{name} must contain only integers: {error}") from None
    except OverflowError:
        raise ValueError(f"{name} has a value that does not fit in a signed 64-bit integer") from None
