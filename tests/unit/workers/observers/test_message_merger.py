"""Merging history messages into one batch."""

import numpy as np
import pytest

from tasktap import TaskBatch
from tasktap.schemas import limits, wire
from tasktap.schemas.attributes import list_masked_attributes
from tasktap.workers.observers.message_merger import MessageMerger

from support.batches import append_random_tasks, make_batch_message, make_rows
from support.pipeline_harness import create_test_channel


@pytest.fixture
def channel():
    with create_test_channel() as channel:
        yield channel


def test_merge_messages_on_corrupt_history_stays_within_bounds(channel):
    rng = np.random.default_rng(0)
    merger = MessageMerger()
    history = channel.history
    for _ in range(50):
        append_random_tasks(history, ["a", "b"], 1000, rng)
    history.message_buffer[:] = rng.bytes(len(history.message_buffer))
    words = np.frombuffer(history.index, np.int64)[: 50 * len(history.last_entry)]
    for _ in range(2000):
        words[rng.integers(len(words))] = rng.integers(-(2**63), 2**63) >> rng.integers(64)
        merged = merger.merge_messages(history, int(rng.integers(50)), 50)
        assert merged.row_count * wire.ROW_DTYPE.itemsize < len(merged.body) <= limits.MAX_MESSAGE_BYTES


def test_merge_messages_with_different_attribute_columns_keeps_every_value(channel):
    rng = np.random.default_rng(0)
    history = channel.history
    expected_tasks = []
    for attribute_mask in (0, 2, 0, 9, 15, 1, 0):
        columns = {name: rng.integers(1, 2**62, 5) for name in list_masked_attributes(attribute_mask)}
        header, body = make_batch_message(
            make_rows(range(5), range(5), name=1), ["a"], attribute_columns=columns
        )
        history.append([body], header.tasks, header.rows, header.names, attribute_mask)
        expected_tasks += TaskBatch(header, body)
    merged = MessageMerger().merge_messages(history, 0, history.message_count)
    header = history.encode_header(
        0, 0, "tasks", merged.task_count, merged.row_count, merged.name_count, merged.attribute_mask
    )
    assert list(TaskBatch(wire.decode_header(header), merged.body)) == expected_tasks
