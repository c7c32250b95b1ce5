"""Writes batches as Parquet."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from tasktap.client.batch import TaskBatch
from tasktap.schemas.attributes import COLUMN_ATTRIBUTES
from tasktap.schemas.limits import MIB
from tasktap.schemas.tables import ARROW_DIMENSIONS_TYPE, ARROW_TASK_SCHEMA

MAX_ROW_GROUP_ROWS = 1 << 18
MAX_ROW_GROUP_BYTES = 32 * MIB
_NAME_COLUMNS = ("name", "kernel", "type")
# These differ in almost every row, so a dictionary would not help.
_DELTA_COLUMNS = (
    "task",
    "start_ns",
    "end_ns",
    *(attribute.name for attribute in COLUMN_ATTRIBUTES if not attribute.is_dimensions),
)


def open_parquet_writer(file: Any, schema: Any) -> Any:
    """Return a `pyarrow.parquet.ParquetWriter` with encodings that suit task columns."""
    delta_columns = [name for name in schema.names if name in _DELTA_COLUMNS]
    dictionary_paths = [
        f"{field.name}.list.element" if field.type == ARROW_DIMENSIONS_TYPE else field.name
        for field in schema
        if field.name not in delta_columns
    ]
    return pyarrow.parquet.ParquetWriter(
        file,
        schema,
        compression="zstd",
        store_schema=False,  # Every reader then sees plain text columns.
        use_dictionary=dictionary_paths,
        # Above this limit Parquet stops using a dictionary, and stores long names in every row.
        dictionary_pagesize_limit=2 * MAX_ROW_GROUP_BYTES,
        column_encoding=dict.fromkeys(delta_columns, "DELTA_BINARY_PACKED"),
        write_statistics=["device", "start_ns", "end_ns"],
        write_batch_size=8192,
        write_page_checksum=True,
    )


def build_arrow_table(batches: Sequence[TaskBatch]) -> Any:
    """Return `batches` as a table in which each column has one dictionary, of only the values it uses."""
    record_batches = [batch.to_arrow() for batch in batches]
    table = pa.Table.from_batches(record_batches)
    # Three columns share each batch's names, so the names are deduplicated once for all three.
    encoded_names = pa.chunked_array(
        [record_batch["name"].dictionary for record_batch in record_batches]
    ).dictionary_encode()
    index_mappings = [chunk.indices for chunk in encoded_names.chunks]
    unique_names = encoded_names.chunk(0).dictionary
    name_columns = {}
    for name in _NAME_COLUMNS:
        indexes = pa.concat_arrays(
            [
                index_mapping.take(record_batch[name].indices)
                for index_mapping, record_batch in zip(index_mappings, record_batches, strict=True)
            ]
        )
        is_used = np.zeros(len(unique_names), np.bool_)
        is_used[indexes.drop_null().to_numpy()] = True
        compact_indexes = pa.array(is_used.cumsum(dtype=np.int32) - 1).take(indexes)
        name_columns[name] = pa.DictionaryArray.from_arrays(
            compact_indexes, unique_names.filter(is_used), safe=False
        )
    columns = [
        name_columns[name] if name in name_columns else table[name].unify_dictionaries()
        for name in ARROW_TASK_SCHEMA.names
    ]
    return pa.Table.from_arrays(columns, schema=ARROW_TASK_SCHEMA)


class ParquetWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._writer = open_parquet_writer(file, ARROW_TASK_SCHEMA)
        self._buffered_batches: list[TaskBatch] = []
        self._buffered_row_count = 0
        self._buffered_bytes = 0

    def write(self, batch: TaskBatch) -> None:
        self._buffered_batches.append(batch)
        self._buffered_row_count += len(batch.to_numpy())
        self._buffered_bytes += batch.nbytes
        if self._buffered_row_count >= MAX_ROW_GROUP_ROWS or self._buffered_bytes >= MAX_ROW_GROUP_BYTES:
            self.flush()

    def close(self) -> None:
        self._writer.close()

    def flush(self) -> None:
        batches = self._buffered_batches
        self._buffered_batches = []
        self._buffered_row_count = 0
        self._buffered_bytes = 0
        if batches:
            self._writer.write_table(build_arrow_table(batches))
