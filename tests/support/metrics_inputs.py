"""Batches and snapshots for driving the metrics counters and gauges in the test's own process."""

import numpy as np

from tasktap.client.snapshot import ChannelSnapshot, Snapshot
from tasktap.schemas.control import ChannelStatus
from tasktap.schemas.summaries import SECOND_NS

from support.batches import EPOCH_NS, make_rows, make_task_batch


def compute_gauges(gauges, seconds, *channels, processes=()):
    return gauges.compute_values(
        Snapshot(
            time_ns=EPOCH_NS + seconds * SECOND_NS,
            processes=list(processes),
            channels=list(channels),
            teams=[],
        ),
        seconds,
    )


def make_channel(number=1, device=0, running=(), is_up=True, doubted=0, **status):
    """Return a channel's snapshot. Each of `running` is (start_ns, kind)."""
    starts_ns = [start for start, _ in running]
    kinds = [kind for _, kind in running]
    rows = make_rows(np.array(starts_ns, np.int64), np.array(starts_ns, np.int64), kind=kinds)
    status = ChannelStatus(
        channel=number,
        device=device,
        source="feed",
        state="open",
        worker="w",
        tasks=0,
        ledgers=(),
        history_tasks=0,
        history_seconds=0,
        started_ns=EPOCH_NS,
        **status,
    )
    return ChannelSnapshot(
        status=status, is_up=is_up, ring_fill=0.25, running=make_task_batch(rows), doubted=doubted
    )


def make_one_task_per_name(names, duration_ns=10, **header_fields):
    starts_ns = np.arange(len(names)) * 100
    return make_task_batch(
        make_rows(starts_ns, starts_ns + duration_ns, name=1 + np.arange(len(names))), names, **header_fields
    )
