"""Calls kernels once in the forkserver, so that children skip Numba's first-call cost of about 1 ms each."""

import time

from tasktap.schemas.limits import MIB
from tasktap.schemas.process_messages import AttachChannel, ChannelIdentity
from tasktap.schemas.settings import Settings
from tasktap.schemas.shared_memory import ChannelCapacity
from tasktap.shm.channel import ChannelMemory
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.record_series import ChunkEndReason, RecordValidator, SeriesLossLog
from tasktap.sources.planner import plan_source
from tasktap.workers.assembler.channel_assembler import ChannelAssembler
from tasktap.workers.producer import ChannelProducer

_CHANNEL_CAPACITY = ChannelCapacity(ring_records=1 << 16, history_bytes=4 * MIB)
_CHANNEL_AGE_NS = 10**6  # Long enough that all tasks of the workload are due in the first step.


def warm_up_kernels() -> None:
    """Pass a few synthetic tasks through a producer and an assembler."""
    plan = plan_source("synthetic:tasks=4,operators=true,rate=1e8").channels[0]
    command = AttachChannel(
        identity=ChannelIdentity(run="", channel=1, device=0, source=""),
        capacity=_CHANNEL_CAPACITY,
        plan=plan,
        opened_ns=time.monotonic_ns() - _CHANNEL_AGE_NS,
        opened_wall_ns=0,
    )
    channel = ChannelMemory.create(command.identity, command.capacity, plan.expected_record_count)
    ChannelProducer(channel, command, Settings()).run_step()
    assembler = ChannelAssembler(channel, lambda message: None)
    while assembler.run_step():
        pass
    channel.close()
    # Only capture files are validated, so the synthetic source does not call this kernel.
    validator = RecordValidator(formats.AGING_TRACK_SERIES, SeriesLossLog(), 1)
    validator.validate_chunk(0, ChunkEndReason.END_OR_HOLE, 0, 0, int)
