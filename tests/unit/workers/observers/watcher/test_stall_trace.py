"""The contents and size limit of a stall trace."""

import time

import numpy as np
import pytest

from tasktap.schemas.events import Gap
from tasktap.workers.observers.watcher.stall_trace import encode_bounded_trace, read_recent_batches

from support.batches import make_batch_message, make_rows, make_task_batch
from support.pipeline_harness import create_test_channel


@pytest.fixture
def history():
    with create_test_channel() as channel:
        yield channel.history


def append_tasks(history, name):
    """Append one message, and return the size of its body."""
    header, body = make_batch_message(make_rows([1], [2], name=1), [name])
    history.append([body], header.tasks, header.rows, header.names)
    return len(body)


def get_names(batches):
    return [batch.get_name(1) for batch in batches]


def test_read_recent_batches_skips_events_and_batches_before_start(history):
    assert read_recent_batches(history, start_ns=0, max_bytes=10**6) == []
    append_tasks(history, "a")
    start_ns = time.monotonic_ns()
    append_tasks(history, "b")
    history.append_event(Gap(channel=1, device=0, stage="ring", reason="full", count=1, unit="records"))
    append_tasks(history, "c")
    assert get_names(read_recent_batches(history, start_ns, max_bytes=10**6)) == ["b", "c"]


def test_read_recent_batches_over_limit_keeps_newest(history):
    for name in "abcde":
        body_bytes = append_tasks(history, name)
    assert get_names(read_recent_batches(history, 0, max_bytes=2 * body_bytes - 1)) == ["d", "e"]


def test_read_recent_batches_stops_at_message_that_is_evicted_during_the_read(history, monkeypatch):
    for name in "abcd":
        append_tasks(history, name)
    read_messages = history.read

    def read_then_evict(number, max_bytes):
        messages = read_messages(number, max_bytes)
        history.evict_messages_before(2)
        return messages

    monkeypatch.setattr(history, "read", read_then_evict)
    assert get_names(read_recent_batches(history, 0, max_bytes=10**6)) == ["c", "d"]


def test_encode_bounded_trace_over_limit_keeps_open_and_newest_tasks():
    starts = np.arange(20_000) * 10
    completed_batch = make_task_batch(
        make_rows(starts, starts + 5, name=1 + (starts > 150_000)), ["older", "newer"]
    )
    running_batch = make_task_batch(make_rows([10**6], [0], name=1, status=1), ["hung"])
    trace = encode_bounded_trace([[completed_batch]], [running_batch], 50_000, lambda: None)
    assert 25_000 < len(trace) <= 50_000
    assert [name in trace for name in (b"older", b"newer", b"hung")] == [False, True, True]
