"""Lookups in a channel's history."""

import time

from tasktap.schemas.shared_memory import HISTORY_INDEX_CAPACITY

from support.pipeline_harness import create_test_channel


def test_find_first_message_since_with_full_index_searches_retained_messages():
    with create_test_channel() as channel:
        history = channel.history
        assert history.find_first_message_since(0) == (0, 0)
        for _ in range(HISTORY_INDEX_CAPACITY):
            history.append([b"x"], task_count=3)
        time_ns = time.monotonic_ns()
        for _ in range(100):
            history.append([b"x"], task_count=3)
        assert history.find_first_message_since(time_ns) == (
            HISTORY_INDEX_CAPACITY,
            3 * HISTORY_INDEX_CAPACITY,
        )
        assert history.find_first_message_since(0) == (101, 303)
        assert history.find_first_message_since(2**62) == (history.message_count, 3 * history.message_count)
