"""The attribute keywords of `Feed`, from the call to the published tasks."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tasktap
from tasktap import Details
from tasktap.feed import send_queue

from support.feed_protocol import accept_feed_connection, read_frames
from support.rows import PAST_NS


@pytest.fixture(autouse=True)
def retry_immediately(monkeypatch):
    monkeypatch.setattr(send_queue, "CONNECT_INTERVAL_SECONDS", 0.001)


@pytest.fixture
def feed(run_directory):
    with tasktap.Feed(directory=run_directory) as feed:
        yield feed


def close_and_read(feed, run_directory):
    """Connect and close `feed`, and return the events that its frames produce."""
    with accept_feed_connection(feed, run_directory) as connection, ThreadPoolExecutor() as executor:
        frames = executor.submit(list, iter(functools.partial(connection.recv, 1 << 18), b""))
        feed.close()
        return read_frames(frames.result())


def list_details(events):
    assert events.gaps == []
    return [task.details for task in events.tasks]


@pytest.mark.parametrize(
    ("name", "value", "expected_values"),
    [
        ("sequence", 0, [0] * 3),
        ("sequence", np.uint8(4), [4] * 3),
        ("sequence", None, [None] * 3),
        ("sequence", range(3), [0, 1, 2]),
        ("sequence", [2**63 - 1, None, np.int32(1)], [2**63 - 1, None, 1]),
        ("sequence", np.array([5, tasktap.NO_VALUE, 6]), [5, None, 6]),
        ("sequence", np.ma.array([5, 6, 7], mask=[0, 1, 0]), [5, None, 7]),
        ("launch_ns", np.array([PAST_NS + 1, None, PAST_NS]), [PAST_NS + 1, None, PAST_NS]),
        ("grid", 7, [(7, 1, 1)] * 3),
        ("grid", np.int32(7), [(7, 1, 1)] * 3),
        ("grid", (7, 2), [(7, 2, 1)] * 3),
        ("grid", (2**32 - 1, 65535, 65535), [(2**32 - 1, 65535, 65535)] * 3),
        ("grid", [7, 2, 3], [(7, 2, 3)] * 3),
        ("grid", np.array([7, 2, 3]), [(7, 2, 3)] * 3),
        ("grid", np.array([[7], [2], [3]], np.uint8), [(7, 1, 1), (2, 1, 1), (3, 1, 1)]),
        ("grid", np.arange(1, 10).reshape(3, 3).T, [(1, 4, 7), (2, 5, 8), (3, 6, 9)]),
        ("block", [None, (7, 2), [1, 2, 3]], [None, (7, 2, 1), (1, 2, 3)]),
        ("block", np.ma.masked_equal([[1, 2], [0, 0], [3, 4]], 0), [(1, 2, 1), None, (3, 4, 1)]),
        ("block", [None] * 3, [None] * 3),
        ("bytes", np.array([10, 0, 10]), [10, 0, 10]),
        ("group_size", [10, None, 9], [10, None, 9]),
    ],
)
def test_add_broadcasts_scalars_and_takes_arrays_per_task(feed, run_directory, name, value, expected_values):
    feed.add(0, [0, 1, 2], "a", PAST_NS, PAST_NS + 1, **{name: value})
    details = list_details(close_and_read(feed, run_directory))
    assert details == [Details(**{name: expected_value}) for expected_value in expected_values]


def test_array_of_one_type_attribute_keeps_the_other_fields(feed, run_directory):
    feed.add(0, 0, "a", PAST_NS, PAST_NS + 1, type="P2P", bytes=8, peer=[3, 0], group="tp", sequence=1)
    assert [(task.type, task.details) for task in close_and_read(feed, run_directory).tasks] == [
        ("P2P", Details(bytes=8, peer=peer, group="tp", sequence=1)) for peer in (3, 0)
    ]


@pytest.mark.parametrize(
    ("details", "error_type", "message"),
    [
        ({"gird": None}, TypeError, "unexpected keyword argument 'gird'"),
        ({"sequence": -1}, ValueError, "sequence=-1, expected 0 to"),
        ({"sequence": 1.0}, TypeError, "sequence must contain only integers"),
        ({"sequence": np.ones(2)}, TypeError, "sequence must contain only integers"),
        ({"sequence": np.ones((2, 1), int)}, TypeError, r"sequence has the shape \(2, 1\)"),
        ({"sequence": np.full(2, 2**63, np.uint64)}, ValueError, "sequence has a value that does not fit"),
        ({"sequence": [1, 2, 3]}, ValueError, "different lengths: .* has 2, .*sequence has 3"),
        ({"launch_ns": [PAST_NS, 12345]}, ValueError, "launch_ns=12345, expected Unix nanoseconds"),
        ({"grid": 0}, ValueError, r"grid=\(0, 1, 1\), expected \(1, 1, 1\) to"),
        ({"grid": [(1,), (1, 65536)]}, ValueError, r"grid=\(1, 65536, 1\)"),
        ({"grid": ()}, ValueError, "grid has 0 dimensions"),
        ({"grid": np.ones((2, 4), int)}, ValueError, "grid has 4 dimensions"),
        ({"grid": np.arange(1, 5)}, ValueError, r"pass an array of shape \(task count, 1\)"),
        ({"block": [4, None]}, ValueError, "a tuple or None for each task"),
        ({"block": [None, 4]}, ValueError, "a tuple or None for each task"),
        ({"block": (1.5, 1)}, TypeError, "block must contain only integers"),
        ({"bytes": np.array([1, -1])}, ValueError, "bytes must be a whole number"),
        ({"bytes": np.array([1, 10**18])}, ValueError, "bytes must be a whole number"),
    ],
)
def test_invalid_attribute_raises_and_queues_nothing(feed, capsys, details, error_type, message):
    with pytest.raises(error_type, match=message):
        feed.add(0, [0, 1], "a", PAST_NS, PAST_NS + 1, **details)
    feed.close()
    assert capsys.readouterr().err == ""  # Queued tasks would be reported as undelivered.


def test_distinct_values_add_no_names_and_no_python_call_per_task(feed, run_directory):
    tasks = np.arange(100_000)
    details = {
        "launch_ns": PAST_NS + tasks,
        "sequence": [None, *range(1, len(tasks))],
        "grid": tasks[:, None] + 1,
        "block": [(task + 1, 2) for task in range(len(tasks))],
        "bytes": tasks % 2,
    }
    profile_events = []
    sys.setprofile(lambda frame, event, argument: profile_events.append(event))
    try:
        feed.add(0, tasks, "a", PAST_NS + tasks, PAST_NS + tasks + 1, **details)
    finally:
        sys.setprofile(None)
    assert len(profile_events) < len(tasks) // 5
    events = close_and_read(feed, run_directory)
    assert max(len(batch.names) for batch in events.get_events_of_type(tasktap.TaskBatch)) <= 4
    assert list_details(events) == [
        Details(
            bytes=task % 2,
            launch_ns=PAST_NS + task,
            sequence=task or None,
            grid=(task + 1, 1, 1),
            block=(task + 1, 2, 1),
        )
        for task in range(len(tasks))
    ]


def test_calls_with_and_without_attributes_share_frames(feed, run_directory):
    expected_details = []
    for task in range(3000):
        details = [{}, {"sequence": task}, {"grid": (task + 1, 1, 1)}][task % 3]
        feed.register(0, task, f"{task:060}", **details)
        feed.begin(0, task, PAST_NS)
        feed.end(0, task, PAST_NS + 1)
        expected_details.append(Details(**details))
    assert list_details(close_and_read(feed, run_directory)) == expected_details


def test_lasting_registrations_keep_attributes_after_a_reconnect(feed, run_directory):
    feed.register(0, [0, 1, 2], "graph", lasting=True, sequence=[7, None, 9], block=32)
    feed.register(0, 2, "graph", lasting=True)
    with accept_feed_connection(feed, run_directory):
        assert feed.flush(30)
    feed.begin(0, [0, 1, 2], PAST_NS)
    feed.end(0, [0, 1, 2], PAST_NS + 1)
    assert not feed.flush(0)
    assert [task.details for task in close_and_read(feed, run_directory).tasks] == [
        Details(sequence=7, block=(32, 1, 1)),
        Details(block=(32, 1, 1)),
        Details(),
    ]


def test_full_buffer_defers_lasting_attributes_and_counts_tasks_by_attribute_length(run_directory):
    with tasktap.Feed(directory=run_directory, buffer_mb=0.0001) as feed:
        feed.add(1, 0, "filler", PAST_NS, PAST_NS + 1)
        assert not feed.flush(0)
        feed.add(1, 1, "dropped", PAST_NS, PAST_NS + 1, sequence=[1, 2, 3])
        feed.register(0, [0, 1], "graph", lasting=True, grid=[(4, 2, 65535), None])
        feed.register(0, 2, "graph", lasting=True)
        with accept_feed_connection(feed, run_directory) as connection:
            assert feed.flush(30)
            feed.begin(0, [0, 1, 2], PAST_NS)
            feed.close()
            events = read_frames(iter(functools.partial(connection.recv, 1 << 18), b""))
    assert [(gap.count, gap.unit) for gap in events.gaps] == [(6, "records")]
    assert {task.task: task.details.grid for task in events.tasks if task.name == "graph"} == {
        0: (4, 2, 65535),
        1: None,
        2: None,
    }
