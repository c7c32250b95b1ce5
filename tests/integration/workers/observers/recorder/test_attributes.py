"""Column attributes in a recording, whichever release began its directory."""

import itertools
import shutil

import duckdb
import msgspec
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet
import pytest

import tasktap
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_NAMES
from tasktap.schemas.recording import EMBEDDED_ATTRIBUTES_METADATA_KEY, EmbeddedAttributes
from tasktap.sources.planner import plan_source

from support.attribute_batches import EXPECTED_ROW_ATTRIBUTES, NO_ATTRIBUTES, make_attribute_batch
from support.batches import EPOCH_NS, make_rows, make_task_batch
from support.paths import FIXTURES_DIRECTORY
from support.recorder_harness import (
    SAMPLE_GAP,
    RecorderHarness,
    make_numbered_rows,
    query_recording,
    replay_recording,
)
from support.rows import make_batch_from_rows

VERSION_1_RECORDING = FIXTURES_DIRECTORY / "recording-v1"
PLAIN_ROWS = make_numbered_rows(0, 2)
EMPTY_TASKS_PATH = "tasks/0000000000.parquet"


def record_attributes(directory):
    """Record a channel without attributes, and one that has them on both sides of a gap, in one segment."""
    harness = RecorderHarness(directory, "b2")
    harness.add_tasks(PLAIN_ROWS, channel=2)
    harness.add_batch(make_attribute_batch(run="b2", device=5))
    harness.recorder.on_event(SAMPLE_GAP)
    harness.add_tasks(PLAIN_ROWS)
    harness.add_batch(make_attribute_batch(run="b2", device=5, first=6))
    harness.end_run()


def assert_replay_has_attributes(directory):
    last_channel = len(plan_source(str(directory)).channels) - 1
    plain_tasks = list(make_batch_from_rows(PLAIN_ROWS))
    tasks = list(make_attribute_batch())
    expected = [*tasks, (SAMPLE_GAP.reason, SAMPLE_GAP.count), *plain_tasks, *tasks]
    assert replay_recording(directory, last_channel - 1) == plain_tasks
    assert replay_recording(directory, last_channel) == expected
    should_restart = itertools.chain([True] * 20, itertools.repeat(False)).__next__
    assert replay_recording(directory, last_channel, should_restart=should_restart) == expected


def assert_directory_is_one_table(directory, row_count):
    assert len(duckdb.sql(f"select * from '{directory}/tasks/*.parquet'").fetchall()) == row_count
    assert len(polars.scan_parquet(directory / "tasks").collect()) == row_count
    assert (
        len({pyarrow.parquet.read_schema(path).remove_metadata() for path in directory.glob("tasks/*")}) == 1
    )


def assert_queries_have_attributes(directory):
    rows = query_recording(directory, "tasks", *COLUMN_ATTRIBUTE_NAMES)
    expected = [*[NO_ATTRIBUTES] * 2, *EXPECTED_ROW_ATTRIBUTES] * 2
    assert rows == [tuple(row.values()) for row in expected]


@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_recording_has_attribute_columns_and_replays_them(tmp_path, has_earlier_run):
    if has_earlier_run:
        RecorderHarness(tmp_path).end_run()
    record_attributes(tmp_path)
    assert_queries_have_attributes(tmp_path)
    assert_directory_is_one_table(tmp_path, 14)
    assert_replay_has_attributes(tmp_path)


@pytest.mark.parametrize("is_empty_file_removed", [False, True])
def test_directory_of_older_release_keeps_its_columns_and_replays_attributes(tmp_path, is_empty_file_removed):
    shutil.copytree(VERSION_1_RECORDING, tmp_path, dirs_exist_ok=True)
    if is_empty_file_removed:
        (tmp_path / EMPTY_TASKS_PATH).unlink()
    record_attributes(tmp_path)
    assert_directory_is_one_table(tmp_path, len(query_recording(VERSION_1_RECORDING, "tasks", "task")) + 14)
    assert replay_recording(tmp_path) == replay_recording(VERSION_1_RECORDING)
    assert_replay_has_attributes(tmp_path)


def test_directory_of_later_release_keeps_its_additional_column(tmp_path):
    RecorderHarness(tmp_path).end_run()
    table = pyarrow.parquet.read_table(tmp_path / EMPTY_TASKS_PATH)
    table = table.append_column("later", pa.array([], pa.int64()))
    pyarrow.parquet.write_table(table, tmp_path / EMPTY_TASKS_PATH, store_schema=False)
    record_attributes(tmp_path)
    assert_queries_have_attributes(tmp_path)
    assert query_recording(tmp_path, "tasks", "later") == [(None,)] * 14


def test_replay_of_damaged_embedded_attributes_raises_with_the_file_name(tmp_path):
    shutil.copytree(VERSION_1_RECORDING, tmp_path, dirs_exist_ok=True)
    record_attributes(tmp_path)
    (path,) = tmp_path.glob("tasks/*-b2.parquet")
    byte_range_json = pyarrow.parquet.read_metadata(path).metadata[EMBEDDED_ATTRIBUTES_METADATA_KEY]
    byte_range = msgspec.json.decode(byte_range_json, type=EmbeddedAttributes)
    data = bytearray(path.read_bytes())
    data[byte_range.offset + byte_range.size - 1] ^= 1
    path.write_bytes(data)
    with pytest.raises(tasktap.TasktapError, match=f"{path.name}: this file is damaged"):
        replay_recording(tmp_path, 3)


def test_replay_keeps_distinct_values_of_tasks_that_reuse_ids(tmp_path):
    numbers = np.arange(20_000)
    rows = make_rows(10 * numbers, 10 * numbers + 5, task=numbers % 3, name=1)
    sequences = np.where(numbers % 5, numbers, tasktap.NO_VALUE)
    attribute_columns = {"launch_ns": EPOCH_NS + numbers, "sequence": sequences}
    batch = make_task_batch(rows, ["kernel"], attribute_columns=attribute_columns, run="a1")
    harness = RecorderHarness(tmp_path)
    harness.add_batch(batch)
    harness.end_run()
    assert replay_recording(tmp_path) == list(batch)
