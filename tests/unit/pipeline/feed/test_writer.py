"""`Feed` without a supervisor process."""

import contextlib
import threading
import time

import numpy as np
import pytest

import tasktap
from tasktap.run_directory import RunDirectory, connect_to_feed

from support.rows import PAST_NS

NOW_NS = time.time_ns()


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ((0, -1, "a", 1, 2), "task must be from 0"),
        ((0, [1, 2**32], "a", 1, 2), "task must be from 0"),
        ((0, 1, "a", 1.5, 2), "start_ns must be an integer"),
        ((0, [1, 2], ["a"], 1, 2), "different lengths"),
        ((0, 1, None, 1, 2), "name must be a string"),
    ],
)
def test_add_with_an_invalid_argument_names_it(run_directory, arguments, expected_error):
    with (
        tasktap.Feed(directory=run_directory) as feed,
        pytest.raises((TypeError, ValueError), match=expected_error),
    ):
        feed.add(*arguments)


@pytest.mark.parametrize("details", [{"bytes": 4096.0}, {"peer": -1}, {"bytes": np.array([1.5])}])
def test_add_with_an_invalid_detail_raises(run_directory, details):
    with tasktap.Feed(directory=run_directory) as feed, pytest.raises(ValueError, match="whole number"):
        feed.add(0, 0, "a", PAST_NS + 1, PAST_NS + 2, **details)


def test_close_retries_while_the_listen_backlog_is_full(run_directory):
    with RunDirectory.acquire_lock(run_directory, None) as directory, contextlib.ExitStack() as stack:
        listener = stack.enter_context(directory.listen_for_feeds(None))
        listener.listen(0)
        listener.settimeout(30)
        stack.enter_context(connect_to_feed(run_directory))
        feed = tasktap.Feed(directory=run_directory, block=True)
        feed.add(0, 0, "kernel", NOW_NS, NOW_NS + 1)
        assert not feed.flush(timeout=0)
        close_thread = threading.Thread(target=feed.close)
        close_thread.start()
        stack.enter_context(listener.accept()[0])
        connection = stack.enter_context(listener.accept()[0])
        assert connection.recv(8192).startswith(b"tasktap-feed=1")
        connection.send(b"channel=1")
        assert b"kernel" in connection.recv(8192)
        close_thread.join()


@pytest.mark.parametrize(("task_count", "line_count"), [(0, 0), (1, 1), (100_000, 1)])
def test_feed_without_a_supervisor_warns_once(run_directory, capsys, task_count, line_count):
    with tasktap.Feed(3, directory=run_directory, buffer_mb=0.1) as feed:
        for _ in range(3 if task_count else 0):
            feed.add(0, np.arange(task_count), "kernel", NOW_NS, NOW_NS + 1)
    reason = f"no supervisor with a feed is running in {run_directory}"
    line = f"tasktap: tasks of device 3 were not delivered: {reason}\n"
    assert capsys.readouterr().err == line * line_count
