"""Decodes a Parquet row group of a recording to an array of rows and a table of names."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasktap.jit.compiler import Array
from tasktap.schemas.attributes import FIELD_SEPARATOR, TYPE_ATTRIBUTE_NAMES
from tasktap.schemas.wire import KIND_NAMES, NO_SUBTASK, NO_TIME, Kind
from tasktap.shm.memory import allocate_sparse_array
from tasktap.shm.record_writer import SourceNames
from tasktap.sources.recordings.row_converter import RECORDED_ROW_DTYPE

DICTIONARY_COLUMNS = ("name", "kernel", "type", "kind", "group")
_NAME_COLUMNS = ("name", "kernel", "type")
_NULL_VALUE_BY_NUMERIC_COLUMN = {
    "start_ns": NO_TIME,
    "end_ns": NO_TIME,
    "stream": 0,
    "task": 0,
    "subtask": NO_SUBTASK,
}


def read_row_group(parquet_file: Any, row_group_index: int) -> tuple[Array, SourceNames]:
    """Return the rows and their names. `parquet_file` must read DICTIONARY_COLUMNS as dictionary arrays."""
    column_names = list({*_NULL_VALUE_BY_NUMERIC_COLUMN, *DICTIONARY_COLUMNS, *TYPE_ATTRIBUTE_NAMES})
    table = parquet_file.read_row_group(row_group_index, column_names, use_threads=False).unify_dictionaries()
    columns = {name: table[name].combine_chunks() for name in column_names}
    rows = np.zeros(len(table), RECORDED_ROW_DTYPE)
    for name, null_value in _NULL_VALUE_BY_NUMERIC_COLUMN.items():
        rows[name] = columns[name].fill_null(null_value).to_numpy()
    kinds = pc.index_in(columns["kind"].dictionary, pa.array(KIND_NAMES)).take(columns["kind"].indices)
    rows["kind"] = kinds.fill_null(Kind.OTHER.value).to_numpy()
    if any(columns[name].null_count < len(table) for name in TYPE_ATTRIBUTE_NAMES):
        columns["type"] = _encode_types_with_details(
            [columns[name] for name in ("type", *TYPE_ATTRIBUTE_NAMES)]
        )
    return rows, _merge_name_dictionaries(columns, rows)


def _merge_name_dictionaries(columns: dict[str, Any], rows: Array) -> SourceNames:
    """Return one table for all of _NAME_COLUMNS, and store the indexes into it in `rows`."""
    dictionaries = [columns[name].dictionary for name in _NAME_COLUMNS]
    merged = pa.concat_arrays([pa.array([""]), *dictionaries]).dictionary_encode()
    dictionary_offset = 1  # Index 0 is the empty name.
    for name, dictionary in zip(_NAME_COLUMNS, dictionaries, strict=True):
        name_indexes = merged.indices.slice(dictionary_offset).take(columns[name].indices)
        rows[name] = name_indexes.fill_null(0).to_numpy()
        dictionary_offset += len(dictionary)
    _, offset_buffer, text_buffer = merged.dictionary.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(merged.dictionary) + 1).astype(np.int64)
    return SourceNames(
        text=np.frombuffer(bytearray(text_buffer), np.uint8),
        starts=offsets[:-1],
        ends=offsets[1:],
        ring_ids=allocate_sparse_array(len(offsets), np.int64),
    )


def _encode_types_with_details(columns: list[Any]) -> Any:
    """Apply `encode_type_with_details` to whole columns. Each distinct combination is formatted only once."""
    key_columns = [getattr(column, "indices", column) for column in columns]
    indexes = _join_columns(key_columns).dictionary_encode().indices
    first_row_indexes = np.unique(indexes.to_numpy(), return_index=True)[1]
    texts = _join_columns([column.take(first_row_indexes) for column in columns])
    return pa.DictionaryArray.from_arrays(indexes, pc.ascii_rtrim(texts, FIELD_SEPARATOR))


def _join_columns(columns: list[Any]) -> Any:
    texts = [column.cast(pa.string()) for column in columns]
    return pc.binary_join_element_wise(*texts, FIELD_SEPARATOR, null_handling="replace")
