"""Trimming and eviction of closed channels."""

import random
import time

from tasktap.schemas import limits
from tasktap.schemas.control import ChannelStatus
from tasktap.schemas.process_messages import ChannelIdentity
from tasktap.schemas.source_plans import ChannelPlan, FeedConnectionPlan
from tasktap.shm.history import HISTORY_OVERHEAD_BYTES, ChannelHistory
from tasktap.shm.memory import allocate_private_bytes
from tasktap.supervisor.channels.archive import ChannelArchive


def create_history(channel, capacity_bytes):
    return ChannelHistory(
        allocate_private_bytes(HISTORY_OVERHEAD_BYTES + capacity_bytes),
        ChannelIdentity(run="run", channel=channel, device=0, source="feed"),
    )


def add_to_archive(archive, history):
    status = ChannelStatus(
        channel=history.identity.channel,
        device=0,
        source="feed",
        state="closed",
        worker=None,
        tasks=history.last_entry.total_task_count,
        ledgers=(),
        history_tasks=0,
        history_seconds=0,
        started_ns=0,
    )
    plan = ChannelPlan(
        device=0, source="feed", reader=FeedConnectionPlan(False), expected_record_count=None, is_live=True
    )
    archive.add_channel(status, history, plan=plan)


def test_channels_closed_together_each_retain_newest_messages():
    rng = random.Random(0)
    histories = [create_history(channel, limits.MIB) for channel in range(1, 17)]
    bodies_by_channel = {history.identity.channel: [] for history in histories}
    for _ in range(200):  # Each history wraps.
        for history in histories:
            body = rng.randbytes(rng.randrange(1, 20_000))
            history.append([body], task_count=1)
            bodies_by_channel[history.identity.channel].append(body)
    archive = ChannelArchive(lambda *_: None, budget_bytes=4 * limits.MIB)
    for history in histories:
        add_to_archive(archive, history)
    retained_histories = archive.list_histories_since(0)
    assert len(retained_histories) == 16
    assert 3.5 * limits.MIB < sum(history.resident_bytes for history in retained_histories) <= 4 * limits.MIB
    for history in retained_histories:
        messages = history.read(0, 1 << 30)
        assert len(messages) >= 10
        assert [message.body for message in messages] == bodies_by_channel[history.identity.channel][
            -len(messages) :
        ]


def test_tasks_of_evicted_channels_are_counted(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CLOSED_CHANNELS", 2)
    archive = ChannelArchive(lambda *_: None, budget_bytes=limits.MIB)
    for channel in range(1, 6):
        history = create_history(channel, 4096)
        history.append([b"rows"], task_count=7)
        add_to_archive(archive, history)
    assert [history.identity.channel for history in archive.list_histories_since(0)] == [4, 5]
    truncations = archive.list_discarded_since(0)
    assert [(truncation.device, truncation.tasks) for truncation in truncations] == [(None, 21)]
    assert archive.list_discarded_since(time.monotonic_ns()) == []
