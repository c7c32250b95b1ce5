"""Conversion of positions in a `ChannelHistory` to the structs of the control protocol."""

import time

from tasktap.schemas.control import ChannelCursor, ChannelHead, HistoryTruncation
from tasktap.shm.history import ChannelHistory


def get_history_head(history: ChannelHistory) -> ChannelHead:
    return ChannelHead(
        channel=history.identity.channel,
        device=history.identity.device,
        messages=history.message_count,
        tasks=history.last_entry.total_task_count,
    )


def find_cursor_since(history: ChannelHistory, time_ns: int) -> ChannelCursor:
    """Return a cursor at the first retained message published at or after the monotonic `time_ns`."""
    message_number, previous_task_count = history.find_first_message_since(time_ns)
    return ChannelCursor(
        channel=history.identity.channel,
        device=history.identity.device,
        number=message_number,
        first=previous_task_count,
    )


def find_truncation(history: ChannelHistory, cursor: ChannelCursor, time_ns: int) -> HistoryTruncation | None:
    """Return a `HistoryTruncation` if `history` has evicted messages published at or after `time_ns`.

    `cursor` is the result of `find_cursor_since` for the same time.
    """
    # The index keeps the entry of the newest discarded message.
    if cursor.first == 0 or history.get_entry(cursor.number - 1).published_ns < time_ns:
        return None
    return HistoryTruncation(
        channel=cursor.channel,
        device=cursor.device,
        job=history.identity.job,
        tasks=cursor.first,
        history_age_ns=time.monotonic_ns() - history.get_entry(cursor.number).published_ns,
    )
