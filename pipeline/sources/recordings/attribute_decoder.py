"""Decodes the attribute columns of a recording's row group."""

from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from tasktap.jit.compiler import Array
from tasktap.schemas.attributes import (
    COLUMN_ATTRIBUTE_NAMES,
    COLUMN_ATTRIBUTES,
    MAX_DIMENSIONS,
    NO_VALUE,
    pack_dimensions,
)
from tasktap.schemas.recording import EMBEDDED_ATTRIBUTES_METADATA_KEY, EmbeddedAttributes


def read_attributes(file: BinaryIO, parquet_file: Any, row_group_index: int) -> tuple[int, Array]:
    """Return a mask of the attributes that have values, and an array of shape (rows, set bits).

    `parquet_file` is a tasks file, which reads from `file`.
    """
    columns = _read_attribute_columns(parquet_file, row_group_index)
    if byte_range_json := parquet_file.metadata.metadata.get(EMBEDDED_ATTRIBUTES_METADATA_KEY):
        byte_range = msgspec.json.decode(byte_range_json, type=EmbeddedAttributes)
        file.seek(byte_range.offset)
        embedded_source = pa.BufferReader(file.read(byte_range.size))
        embedded_file = pyarrow.parquet.ParquetFile(embedded_source, page_checksum_verification=True)
        columns |= _read_attribute_columns(embedded_file, row_group_index)
    row_count = parquet_file.metadata.row_group(row_group_index).num_rows
    values = np.empty((row_count, len(columns)), np.int64)
    attribute_mask = 0
    for index, (name, is_dimensions) in enumerate(COLUMN_ATTRIBUTES):
        if name not in columns:
            continue
        column = columns[name]
        column_values = _pack_lists(column) if is_dimensions else column.fill_null(NO_VALUE).to_numpy()
        values[:, attribute_mask.bit_count()] = column_values
        attribute_mask |= 1 << index
    return attribute_mask, values


def _read_attribute_columns(parquet_file: Any, row_group_index: int) -> dict[str, Any]:
    """Return the attribute columns that the file has, except those in which all values are null."""
    stored_names = parquet_file.schema_arrow.names
    names = [name for name in COLUMN_ATTRIBUTE_NAMES if name in stored_names]
    table = parquet_file.read_row_group(row_group_index, names, use_threads=False)
    return {name: table[name].combine_chunks() for name in names if table[name].null_count < len(table)}


def _pack_lists(column: Any) -> Array:
    """Return each [x, y, z] of `column` as a packed value, and NO_VALUE for any other list or a null."""
    axis_count = len(MAX_DIMENSIONS)
    is_valid = pc.list_value_length(column).fill_null(0).to_numpy() == axis_count
    dimensions = column.filter(is_valid).flatten().fill_null(0).to_numpy().reshape(-1, axis_count)
    values = np.full(len(column), NO_VALUE)
    values[is_valid] = pack_dimensions(dimensions)
    return values
