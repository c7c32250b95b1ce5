"""Column attributes in Arrow, Parquet, JSON Lines and CSV."""

import csv
import io
import json

import pyarrow.parquet
import pytest

from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_NAMES
from tasktap.schemas.tables import ARROW_FLEET_TASK_SCHEMA
from tasktap.workers.export.csv_jsonl import CsvWriter, JsonLinesWriter
from tasktap.workers.export.parquet import ParquetWriter

from support.attribute_batches import (
    EXPECTED_ROW_ATTRIBUTES,
    NO_ATTRIBUTES,
    make_attribute_batch,
    select_attributes,
)
from support.batches import make_rows, make_task_batch

EXPECTED_EXPORT = [NO_ATTRIBUTES, *EXPECTED_ROW_ATTRIBUTES, *EXPECTED_ROW_ATTRIBUTES[2:4]]


def export_batches(writer_class):
    """Export a batch with no column, one with all columns, and one in which most columns have no value."""
    file = io.BytesIO()
    writer = writer_class(file)
    writer.write(make_task_batch(make_rows([0], [1])))
    writer.write(make_attribute_batch())
    writer.write(make_attribute_batch().slice_rows(2, 4))
    writer.flush()
    writer.close()
    return file.getvalue()


@pytest.mark.parametrize(("host", "preceding_names"), [("", ["host"]), ("node-a", ["host", "run"])])
def test_arrow_has_attributes_after_all_other_columns(host, preceding_names):
    record_batch = make_attribute_batch(host).to_arrow()
    record_batch.validate(full=True)
    assert record_batch.schema.names[20:] == [*preceding_names, *COLUMN_ATTRIBUTE_NAMES]
    assert select_attributes(record_batch.to_pylist()) == EXPECTED_ROW_ATTRIBUTES


def test_parquet_has_integer_and_list_columns():
    table = pyarrow.parquet.read_table(io.BytesIO(export_batches(ParquetWriter)))
    assert select_attributes(table.to_pylist()) == EXPECTED_EXPORT
    assert table["launch_ns"].type == pyarrow.int64()
    assert table["grid"].type == pyarrow.list_(pyarrow.uint32())


def test_json_lines_has_numbers_and_arrays():
    assert select_attributes(map(json.loads, export_batches(JsonLinesWriter).splitlines())) == EXPECTED_EXPORT


def test_csv_has_numbers_and_quoted_lists():
    text = export_batches(CsvWriter).decode()
    rows = select_attributes(csv.DictReader(io.StringIO(text)))
    assert [
        {name: json.loads(value or "null") for name, value in row.items()} for row in rows
    ] == EXPECTED_EXPORT
    assert ',1790000000000000001,,"[4,2,1]","[256,1,1]"' in text


def test_fleet_csv_has_attributes_after_run():
    file = io.BytesIO()
    writer = CsvWriter(file, ARROW_FLEET_TASK_SCHEMA)
    writer.write(make_attribute_batch("node-a"))
    writer.flush()
    writer.close()
    heading, first_line, *_ = file.getvalue().decode().splitlines()
    assert ",host,run,launch_ns,sequence,grid,block" in heading
    assert ',"node-a","run",1790000000000000001,,"[4,2,1]","[256,1,1]"' in first_line
