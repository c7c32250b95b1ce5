"""Converts lists of JSON values to NumPy arrays, without Python code per value where possible."""

import array
import contextlib
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasktap.schemas.attributes import NO_VALUE, pack_dimensions
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.wire import NO_TIME

type TraceColumn = np.ndarray[Any, np.dtype[Any]]
MAX_TRACE_TIME_NS = 2**62  # The sum of two times must fit in an int64.
INVALID_INTEGER = -(2**63)  # Its low 32 bits are 0.
MAX_DISTINCT_VALUES = 1 << 21
# This has enough digits for Unix time in microseconds, and for every fractional digit of a printed float.
_FULL_PRECISION_DECIMAL = pa.decimal128(38, 21)
_NANOSECOND_PRECISION_DECIMAL = pa.decimal128(38, 3)
# Any number of up to 18 digits fits in an int64.
_COUNT_REGEX = r'^"?(?P<count>[0-9]{1,18})"?$'
_DIMENSIONS_REGEX = r"^\[\s*(?P<x>[0-9]{1,18})\s*,\s*(?P<y>[0-9]{1,18})\s*,\s*(?P<z>[0-9]{1,18})\s*\]$"
_LOOKUP_CHUNK_KEYS = 1 << 16


class ValueInterner(dict[Any, int]):
    """Assigns consecutive indexes to values, in order of first lookup."""

    def __missing__(self, value: Any) -> int:
        if len(self) == MAX_DISTINCT_VALUES:
            raise TasktapError(
                f"a trace may have at most {MAX_DISTINCT_VALUES:,} different names or magnitudes"
            )
        index = len(self)
        self[value] = index
        return index

    def intern_values(self, values: Iterable[Any]) -> TraceColumn:
        return np.fromiter(map(self.__getitem__, values), np.uint32)


def convert_to_integers(values: list[Any]) -> TraceColumn:
    """Return an int64 column, with INVALID_INTEGER for each value that is not a 64-bit integer."""
    try:
        return np.frombuffer(array.array("q", values), np.int64)
    except TypeError, OverflowError:
        return np.array(list(map(_convert_to_integer, values)), np.int64)


def _convert_to_integer(value: Any) -> int:
    if value is None:
        return INVALID_INTEGER
    try:
        integer = msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        return INVALID_INTEGER
    return integer if abs(integer) < 2**63 else INVALID_INTEGER


def convert_to_ids(values: list[Any]) -> TraceColumn:
    """Return the low 32 bits of each value, or 0 for one that is not an integer."""
    return convert_to_integers(values).astype(np.uint32)


def convert_to_counts(texts: list[msgspec.Raw]) -> TraceColumn:
    """Return an attribute column of non-negative integers. Any other JSON value becomes NO_VALUE."""
    return _convert_matching_texts(texts, _COUNT_REGEX, np.ravel)


def convert_to_dimensions(texts: list[msgspec.Raw]) -> TraceColumn:
    """Return an attribute column of packed `[x, y, z]` lists. Any other JSON value becomes NO_VALUE."""
    return _convert_matching_texts(texts, _DIMENSIONS_REGEX, pack_dimensions)


def _convert_matching_texts(
    texts: list[msgspec.Raw], regex: str, combine_numbers: Callable[[TraceColumn], TraceColumn]
) -> TraceColumn:
    """Apply `combine_numbers` to a matrix of the groups of `regex`, which has a row per distinct text."""
    # JSON text cannot contain a NUL byte.
    joined_text = b"\0".join(texts)
    if joined_text == b"null\0" * (len(texts) - 1) + b"null":
        return np.broadcast_to(np.int64(NO_VALUE), len(texts))  # This view uses no memory per task.
    encoded = pc.split_pattern(pa.array([joined_text], pa.large_binary()), "\0").values.dictionary_encode()
    matches = pc.extract_regex(encoded.dictionary, regex)
    groups = [group.cast(pa.int64()).fill_null(NO_VALUE).to_numpy() for group in matches.flatten()]
    values: TraceColumn = combine_numbers(np.stack(groups, axis=1))[encoded.indices.to_numpy()]
    return values


def look_up_unique_keys(
    keys: TraceColumn, values: TraceColumn, query_keys: TraceColumn, *, default: int
) -> TraceColumn:
    """Return the value of each of `query_keys`, or `default` unless it occurs exactly once in `keys`.

    Concatenated traces repeat their ids. `keys` must not be empty.
    """
    sort_order = np.argsort(keys, kind="stable")
    results = np.empty(len(query_keys), values.dtype)
    sorted_keys = keys[sort_order]
    # Chunks limit the size of the temporary arrays.
    for start in range(0, len(query_keys), _LOOKUP_CHUNK_KEYS):
        chunk = slice(start, start + _LOOKUP_CHUNK_KEYS)
        first_indexes = sorted_keys.searchsorted(query_keys[chunk])
        is_unique = sorted_keys.searchsorted(query_keys[chunk], "right") - first_indexes == 1
        results[chunk] = np.where(is_unique, values[sort_order.take(first_indexes, mode="clip")], default)
    return results


def convert_to_nanoseconds(microseconds: Sequence[msgspec.Raw]) -> TraceColumn:
    """Convert JSON numbers through decimals, rounding to the nanosecond. An invalid time becomes NO_TIME."""
    try:
        return _convert_valid_times(microseconds)
    except pa.ArrowInvalid:
        return np.array(list(map(_convert_time, microseconds)), np.int64)


def _convert_valid_times(microseconds: Sequence[msgspec.Raw]) -> TraceColumn:
    joined_text = b",".join(microseconds).replace(b'"', b"")
    texts = pc.split_pattern(pa.array([joined_text], pa.large_binary()), ",").values
    if b"null" in joined_text:
        texts = pc.if_else(pc.equal(texts, b"null"), None, texts)
    if len(texts) != len(microseconds):
        raise pa.ArrowInvalid
    # Arrow's own checks do not cover every overflow, so the range is checked with floats.
    magnitudes = pc.abs(texts.cast(pa.float64()))
    is_in_range = (pc.max(magnitudes).as_py() or 0) < MAX_TRACE_TIME_NS / 1000
    if not is_in_range or pc.any(pc.is_nan(magnitudes)).as_py():
        raise pa.ArrowInvalid
    try:
        rounded = texts.cast(_NANOSECOND_PRECISION_DECIMAL)
    except pa.ArrowInvalid:
        rounded = pc.round(texts.cast(_FULL_PRECISION_DECIMAL), 3).cast(_NANOSECOND_PRECISION_DECIMAL)
    times: TraceColumn = rounded.view(pa.decimal128(38, 0)).cast(pa.int64()).fill_null(NO_TIME).to_numpy()
    return times


def _convert_time(microseconds: msgspec.Raw) -> int:
    with contextlib.suppress(ArithmeticError, UnicodeError):
        time_ns = Decimal(bytes(microseconds).strip(b'"').decode()) * 1000
        if abs(time_ns) < MAX_TRACE_TIME_NS:
            return round(time_ns)
    return NO_TIME


def parse_base_time_ns(value: Any) -> int:
    try:
        base_ns = Decimal(0 if value is None else value)
        if abs(base_ns) < MAX_TRACE_TIME_NS:
            return int(base_ns)
    except ArithmeticError, TypeError, ValueError:
        pass
    raise TasktapError("baseTimeNanoseconds is not a time in nanoseconds")
