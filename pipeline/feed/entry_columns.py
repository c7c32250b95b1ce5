"""Validates the scalar and array arguments of `Feed` methods, and packs them as entries."""

import contextlib
import functools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from tasktap.feed.attribute_columns import AttributeColumn, encode_attribute_columns
from tasktap.feed.frame_builder import MAX_ENTRIES_PER_FRAME, NO_ATTRIBUTES, FrameBuilder, NameTableFullError
from tasktap.schemas.attributes import (
    COLUMN_ATTRIBUTE_NAMES,
    FIELD_SEPARATOR,
    TYPE_ATTRIBUTE_NAMES,
    encode_type_with_details,
)
from tasktap.schemas.feed import ATTRIBUTE_VALUE_DTYPE, FEED_ENTRY_DTYPE
from tasktap.schemas.wire import KIND_NAMES

type IntegerOrArray = int | Sequence[int] | npt.NDArray[np.integer[Any]]
type StringOrArray = str | Sequence[str] | npt.NDArray[Any]

KIND_VALUE_BY_NAME = {name: value for value, name in enumerate(KIND_NAMES)}
_ENTRY_FIELDS: tuple[str, ...] = FEED_ENTRY_DTYPE.names or ()
_TEXT_FIELDS = ("name", "kernel", "type")
_INTEGER_DETAIL_FIELDS = TYPE_ATTRIBUTE_NAMES[:-1]
_TYPE_ATTRIBUTE_NAME_SET = frozenset(TYPE_ATTRIBUTE_NAMES)
_MAX_DETAIL_VALUE = 10**18 - 1  # The decoder accepts 18 digits.
_CHUNK_GROWTH_ENTRIES = 16


class EntryColumns:
    """A batch of entries. `values` has a scalar or an array for each field of `FEED_ENTRY_DTYPE`.

    `attributes` is a result of `encode_attribute_columns`, or empty.
    """

    def __init__(self, values: Sequence[Any], attributes: Sequence[AttributeColumn]) -> None:
        self._values = values
        self._attributes = attributes
        self._columns = {
            field: _validate_column(field, value) for field, value in zip(_ENTRY_FIELDS, values, strict=True)
        }
        columns = (*self._columns.items(), *zip(COLUMN_ATTRIBUTE_NAMES, attributes, strict=False))
        length_by_name = {name: len(column) for name, column in columns if not isinstance(column, int | str)}
        lengths = set(length_by_name.values())
        if len(lengths) > 1:
            details = ", ".join(f"{name} has {length}" for name, length in length_by_name.items())
            raise ValueError(f"the arrays have different lengths: {details}")
        self.entry_count = max(lengths, default=1)

    @classmethod
    def from_rows(cls, rows: Iterable[tuple[Any, ...]]) -> Self:
        """`rows` are results of `iter_rows`."""
        columns = list(zip(*rows, strict=True))
        field_count = len(_ENTRY_FIELDS)
        return cls(columns[:field_count], [np.array(column, np.int64) for column in columns[field_count:]])

    def iter_rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield each entry's fields, followed by its column attributes."""
        values = (*self._values, *(self._attributes or NO_ATTRIBUTES))
        columns = [np.broadcast_to(np.array(value, object), self.entry_count) for value in values]
        return zip(*columns, strict=True)

    def write_entries(self, frame_builder: FrameBuilder) -> None:
        """Add the entries in chunks. A chunk is halved if its names do not fit in the name table."""
        written_count = 0
        chunk_size = MAX_ENTRIES_PER_FRAME
        while written_count < self.entry_count:
            end_index = min(written_count + chunk_size, self.entry_count)
            try:
                entries = self._pack_entries(written_count, end_index, frame_builder)
            except NameTableFullError:
                frame_builder.reset_names()
                chunk_size = max(chunk_size // 2, 1)
                continue
            entry_bytes = entries.view(np.uint8).data
            if self._attributes:
                attribute_rows = self._pack_attribute_rows(written_count, end_index)
                frame_builder.add_entries_with_attributes(entry_bytes, attribute_rows)
            else:
                frame_builder.add_entries(entry_bytes)
            written_count = end_index
            chunk_size = min(chunk_size + _CHUNK_GROWTH_ENTRIES, MAX_ENTRIES_PER_FRAME)

    def _pack_entries(
        self, start_index: int, end_index: int, frame_builder: FrameBuilder
    ) -> npt.NDArray[Any]:
        entries = np.empty(end_index - start_index, FEED_ENTRY_DTYPE)
        for field, column in self._columns.items():
            chunk: Any = column if isinstance(column, int | str) else column[start_index:end_index]
            entries[field] = _look_up_indexes(chunk, frame_builder) if field in _TEXT_FIELDS else chunk
        return entries

    def _pack_attribute_rows(self, start_index: int, end_index: int) -> bytes:
        rows = np.empty((end_index - start_index, len(self._attributes)), ATTRIBUTE_VALUE_DTYPE)
        for index, column in enumerate(self._attributes):
            rows[:, index] = column if isinstance(column, int) else column[start_index:end_index]
        return rows.tobytes()


def strip_nul(texts: StringOrArray) -> StringOrArray:
    """Remove NUL from `texts`, because on the wire it ends a text and starts its details."""
    if isinstance(texts, str):
        return texts.replace(FIELD_SEPARATOR, "") if FIELD_SEPARATOR in texts else texts
    values: Any = texts.tolist() if isinstance(texts, np.ndarray) else texts
    if isinstance(values, str):  # `texts` is a zero-dimensional array.
        return strip_nul(values)
    with contextlib.suppress(TypeError):  # `EntryColumns` reports a wrong type, with the argument's name.
        if isinstance(values, Sequence) and FIELD_SEPARATOR in "".join(values):
            return [text.replace(FIELD_SEPARATOR, "") for text in values]
    return values  # type: ignore[no-any-return]


def encode_details(
    types: StringOrArray, details: dict[str, Any]
) -> tuple[StringOrArray, Sequence[AttributeColumn]]:
    """Return `types` with the type attributes of `details` appended, and its column attributes if any."""
    attributes = () if _TYPE_ATTRIBUTE_NAME_SET.issuperset(details) else encode_attribute_columns(details)
    if _TYPE_ATTRIBUTE_NAME_SET.isdisjoint(details):
        return strip_nul(types), attributes
    return _encode_type([types, *map(details.get, TYPE_ATTRIBUTE_NAMES)]), attributes


def _encode_type(values: list[Any]) -> StringOrArray:
    """`values` has a scalar or an array for the type, and for each of `TYPE_ATTRIBUTE_NAMES`."""
    array_indexes = [index for index, value in enumerate(values) if not (value is None or np.isscalar(value))]
    if not array_indexes:
        return _encode_scalar_type(*values)
    if len(array_indexes) == 1 and 1 <= array_indexes[0] <= len(_INTEGER_DETAIL_FIELDS):
        array = np.asarray(values[array_indexes[0]])
        if array.size and array.ndim == 1 and array.dtype.kind in "iu":
            return _encode_types_by_number(values, array_indexes[0], array)
    columns = np.broadcast_arrays(*(np.array(value, object) for value in values))
    return list(map(_encode_scalar_type, *columns, strict=False))


def _encode_types_by_number(values: list[Any], array_index: int, array: npt.NDArray[Any]) -> list[str]:
    """Encode each distinct number of `array` once. It is `values[array_index]`, the only array there."""
    distinct_array, inverse_indexes = np.unique(array, return_inverse=True)
    distinct_numbers = distinct_array.tolist()
    for number in (distinct_numbers[0], distinct_numbers[-1]):  # Valid extremes imply that all are valid.
        template = _encode_scalar_type(*values[:array_index], number, *values[array_index + 1 :])
    fields = template.split(FIELD_SEPARATOR)
    prefix = FIELD_SEPARATOR.join([*fields[:array_index], ""])
    suffix = FIELD_SEPARATOR.join(["", *fields[array_index + 1 :]])
    distinct_types = np.array([f"{prefix}{number}{suffix}" for number in distinct_numbers], object)
    return distinct_types[inverse_indexes].tolist()  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4096, typed=True)
def _encode_scalar_type(type_name: str, *detail_values: Any) -> str:
    for field, value in zip(_INTEGER_DETAIL_FIELDS, detail_values, strict=False):
        if value is None:
            continue
        if not (isinstance(value, numbers.Integral) and 0 <= int(value) <= _MAX_DETAIL_VALUE):
            raise ValueError(f"{field} must be a whole number from 0 to {_MAX_DETAIL_VALUE}, not {value!r}")
    return encode_type_with_details(type_name, *detail_values)


def _look_up_indexes(texts: StringOrArray, index_by_text: dict[str, int]) -> Any:
    if isinstance(texts, str):
        return index_by_text[texts]
    return np.fromiter(map(index_by_text.__getitem__, texts), np.uint32)


@functools.cache
def _get_integer_bounds(dtype: np.dtype[Any]) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _validate_column(field: str, value: Any) -> Any:
    """Return `value` as an int, a str or a sequence. Raise TypeError or ValueError if it is invalid."""
    if field in _TEXT_FIELDS:
        return _validate_text_column(field, value)
    if field == "kind":
        try:
            return _look_up_indexes(_validate_text_column(field, value), KIND_VALUE_BY_NAME)
        except KeyError as error:
            raise ValueError(f"unknown kind {error}; the kinds are {', '.join(KIND_NAMES)}") from None
    return _validate_integer_column(field, value)


def _validate_text_column(field: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, str | Sequence):
        raise TypeError(f"{field} must be a string or a sequence of strings, not {value!r}")
    return value


def _validate_integer_column(field: str, value: Any) -> Any:
    field_dtype = FEED_ENTRY_DTYPE[field]
    min_value, max_value = _get_integer_bounds(field_dtype)
    if type(value) is int and min_value <= value <= max_value:
        return value
    array = np.asarray(value)
    if array.size and (array.ndim > 1 or array.dtype.kind not in "iu"):
        raise TypeError(f"{field} must be an integer or a one-dimensional array of integers")
    needs_range_check = array.size and not np.can_cast(array.dtype, field_dtype)
    if needs_range_check and not min_value <= int(array.min()) <= int(array.max()) <= max_value:
        raise ValueError(f"{field} must be from {min_value} to {max_value}")
    return array if array.ndim else int(array)
