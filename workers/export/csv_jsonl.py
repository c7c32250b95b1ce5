"""Writes batches as CSV or JSON Lines. Arrow formats the text, in several threads."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasktap.client.batch import TaskBatch
from tasktap.schemas.attributes import NO_VALUE, unpack_dimensions
from tasktap.schemas.limits import MIB
from tasktap.schemas.tables import ARROW_DIMENSIONS_TYPE, ARROW_TASK_SCHEMA, ARROW_TEXT_TYPE

MAX_CHUNK_TEXT_BYTES = 4 * MIB  # Long names repeat in every row, so text can be much larger than its batch.
MAX_CHUNK_ROWS = 8192  # The text of this many rows fits in the CPU cache.
MAX_FORMATTER_THREADS = 4
MAX_PENDING_CHUNKS = 8
# These have one value in all rows of a batch.
CHANNEL_COLUMNS = ("device", "source", "pid", "rank", "job", "host", "run")
_FORMULA_PREFIXES = pa.array([b"=", b"+", b"-", b"@", b"\t", b"\r"])
_NAMES_PER_LINE = 4  # The columns that can hold a long name: name, kernel, type and group.
_OTHER_VALUES_BYTES = 200  # An estimate for the rest of a line's values.
_MAX_CACHED_DICTIONARIES = 16

type _StringEscaper = Callable[[Any], Any]  # It maps an Arrow string array to the values' output text.


class _LineWriter:
    """Writes one line per row, with `delimiters` before, between and after its values."""

    def __init__(
        self,
        file: BinaryIO,
        delimiters: Sequence[str],
        escape_strings: _StringEscaper,
        *,
        null_text: str,
        list_quote: str,
    ) -> None:
        """`list_quote` is written before and after a list, such as [4,2,1]."""
        self._file = file
        self._delimiters = delimiters
        self._escape_strings = _cache_escaped_strings(escape_strings)
        self._null_text = null_text
        self._list_quote = list_quote
        self._executor = ThreadPoolExecutor(
            min(len(os.sched_getaffinity(0)), MAX_FORMATTER_THREADS), "tasktap-lines"
        )
        self._pending_chunks: deque[Future[Any]] = deque()

    def write(self, batch: TaskBatch) -> None:
        chunks = _split_into_chunks(
            batch,
            self._delimiters,
            self._escape_strings,
            null_text=self._null_text,
            list_quote=self._list_quote,
        )
        for columns in chunks:
            self._pending_chunks.append(self._executor.submit(_format_lines, columns, self._null_text))
            self._write_pending_chunks(MAX_PENDING_CHUNKS)

    def flush(self) -> None:
        self._write_pending_chunks(0)
        self._file.flush()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _write_pending_chunks(self, max_pending_count: int) -> None:
        while len(self._pending_chunks) > max_pending_count:
            self._file.write(self._pending_chunks.popleft().result())


def _split_into_chunks(
    batch: TaskBatch,
    delimiters: Sequence[str],
    escape_strings: _StringEscaper,
    *,
    null_text: str,
    list_quote: str,
) -> Iterator[list[Any]]:
    """Yield, for each chunk of rows, the columns and constant texts that are concatenated into lines."""
    record_batch = batch.to_arrow()
    # A column with one value in all rows becomes part of the constant text between columns.
    columns = []
    constant_texts = [delimiters[0]]
    for name, column, suffix in zip(
        record_batch.schema.names, record_batch.columns, delimiters[1:], strict=True
    ):
        if column.null_count == len(column):
            constant_texts[-1] += null_text + suffix
        elif name in CHANNEL_COLUMNS:
            value = escape_strings(column.dictionary)[0] if column.type == ARROW_TEXT_TYPE else column[0]
            constant_texts[-1] += f"{value.as_py()}{suffix}"
        else:
            columns.append((name, column))
            constant_texts.append(suffix)
    line_parts = []
    prefix = constant_texts[0]
    for (name, column), suffix in zip(columns, constant_texts[1:], strict=True):
        if column.type == ARROW_TEXT_TYPE:
            texts = escape_strings(column.dictionary)
            line_parts.append(_format_text_column(column.indices, texts, null_text, prefix, suffix))
            prefix = ""
        elif column.type == ARROW_DIMENSIONS_TYPE:
            indexes, texts = _format_dimensions(batch.attribute_columns[name], list_quote)
            line_parts.append(_format_text_column(indexes, texts, null_text, prefix, suffix))
            prefix = ""
        else:
            if prefix:
                line_parts.append(prefix)
            line_parts.append(column)
            prefix = suffix
    if prefix:
        line_parts.append(prefix)
    max_name_bytes = pc.max(pc.binary_length(record_batch["name"].dictionary)).as_py()
    max_line_bytes = _NAMES_PER_LINE * max_name_bytes + sum(map(len, constant_texts)) + _OTHER_VALUES_BYTES
    chunk_row_count = min(max(MAX_CHUNK_TEXT_BYTES // max_line_bytes, 1), MAX_CHUNK_ROWS)
    for start in range(0, len(record_batch), chunk_row_count):
        yield [
            _make_string_scalar(line_part)
            if isinstance(line_part, str)
            else line_part.slice(start, chunk_row_count)
            for line_part in line_parts
        ]


def _format_lines(columns: list[Any], null_text: str) -> Any:
    """Return a buffer with the concatenated values of `columns`, row by row."""
    texts = (column.cast(pa.string()) if isinstance(column, pa.Array) else column for column in columns)
    lines = pc.binary_join_element_wise(
        *texts, _make_string_scalar(""), null_handling="replace", null_replacement=null_text
    )
    _, offsets, text = lines.buffers()
    return text[: np.frombuffer(offsets, np.int32)[len(lines)]]


def _format_dimensions(packed_values: Any, quote: str) -> tuple[Any, Any]:
    """Return each row's index, and the text of each distinct value: [x,y,z] between two of `quote`."""
    encoded = pa.array(packed_values.copy(), mask=packed_values == NO_VALUE).dictionary_encode()
    axes = [pa.array(axis).cast(pa.string()) for axis in unpack_dimensions(encoded.dictionary.to_numpy()).T]
    texts = pc.binary_join_element_wise(
        _make_string_scalar(f"{quote}["),
        pc.binary_join_element_wise(*axes, _make_string_scalar(",")),
        _make_string_scalar(f"]{quote}"),
        _make_string_scalar(""),
    )
    return encoded.indices, texts


def _format_text_column(indexes: Any, texts: Any, null_text: str, prefix: str, suffix: str) -> Any:
    """Return a dictionary array. `prefix` and `suffix` are added to each of `texts`, not to each row."""
    texts = pa.concat_arrays([texts, pa.repeat(_make_string_scalar(null_text), 1)])
    texts = pc.binary_join_element_wise(
        _make_string_scalar(prefix), texts, _make_string_scalar(suffix), _make_string_scalar("")
    )
    if indexes.null_count:
        indexes = indexes.fill_null(len(texts) - 1)
    return pa.DictionaryArray.from_arrays(indexes, texts, safe=False)


def _cache_escaped_strings(escape_strings: _StringEscaper) -> _StringEscaper:
    """Memoize `escape_strings`. Three columns share a batch's names, and other dictionaries rarely change."""
    cache: deque[tuple[Any, Any]] = deque(maxlen=_MAX_CACHED_DICTIONARIES)

    def escape_with_cache(texts: Any) -> Any:
        for cached_texts, escaped_texts in cache:
            if cached_texts.equals(texts):
                return escaped_texts
        cache.appendleft((texts, escape_strings(texts)))
        return cache[0][1]

    return escape_with_cache


@functools.lru_cache(maxsize=256)
def _make_string_scalar(text: str) -> Any:
    return pa.scalar(text, pa.string())


class CsvWriter(_LineWriter):
    def __init__(self, file: BinaryIO, schema: Any = ARROW_TASK_SCHEMA) -> None:
        escape_strings = _escape_for_terminal if file.isatty() else _escape_for_spreadsheet
        commas = [","] * (len(schema) - 1)
        super().__init__(file, ["", *commas, "\n"], escape_strings, null_text="", list_quote='"')
        file.write(",".join(schema.names).encode() + b"\n")


def _escape_for_spreadsheet(texts: Any) -> Any:
    """Quote `texts`, with an apostrophe before each one that a spreadsheet would evaluate as a formula."""
    is_formula = pc.is_in(pc.binary_slice(texts.cast(pa.binary()), 0, 1), _FORMULA_PREFIXES)
    return _quote_csv_values(
        texts, pc.if_else(is_formula, _make_string_scalar("\"'"), _make_string_scalar('"'))
    )


def _escape_for_terminal(texts: Any) -> Any:
    """Quote `texts`, and replace the control characters that a terminal would interpret."""
    return _quote_csv_values(
        pc.replace_substring_regex(texts, r"\p{Cc}", "\N{REPLACEMENT CHARACTER}"), _make_string_scalar('"')
    )


def _quote_csv_values(texts: Any, opening_quote: Any) -> Any:
    escaped_texts = pc.replace_substring(texts, '"', '""')
    return pc.binary_join_element_wise(
        opening_quote, escaped_texts, _make_string_scalar('"'), _make_string_scalar("")
    )


class JsonLinesWriter(_LineWriter):
    def __init__(self, file: BinaryIO) -> None:
        first_name, *other_names = ARROW_TASK_SCHEMA.names
        keys = [f'{{"{first_name}":', *(f',"{name}":' for name in other_names)]
        super().__init__(file, (*keys, "}\n"), _escape_as_json, null_text="null", list_quote="")


def _escape_as_json(texts: Any) -> Any:
    encoded = msgspec.json.Encoder().encode_lines(texts.to_pylist())
    return pc.split_pattern(pa.array([encoded[:-1]], pa.string()), "\n").values
