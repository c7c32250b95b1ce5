"""Channel snapshots, as a supervisor would report them."""

import numpy as np

from tasktap import ChannelSnapshot, Ledger, Status
from tasktap.schemas.control import ChannelStatus

from support.batches import EPOCH_NS, make_rows, make_task_batch


def make_open_tasks(starts_ns, published_tasks=0):
    """`published_tasks` is how many tasks the channel had published when the worker listed these."""
    starts_ns = np.array(starts_ns, np.int64)
    return make_task_batch(make_rows(starts_ns, starts_ns, status=Status.UNFINISHED), first=published_tasks)


def make_channel_snapshot(running=None, *, channel=1, taken_records=0, pending_records=0, is_live=True):
    ledgers = (
        Ledger("ring", in_=taken_records + pending_records, out=taken_records, pending=pending_records),
        Ledger("assembler", in_=taken_records),
    )
    status = ChannelStatus(
        channel=channel,
        device=0,
        source="test",
        state="open",
        worker=None,
        tasks=0,
        ledgers=ledgers,
        history_tasks=0,
        history_seconds=0,
        started_ns=EPOCH_NS,
        is_live=is_live,
    )
    return ChannelSnapshot(status=status, is_up=True, ring_fill=0, running=running)
