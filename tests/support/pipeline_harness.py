"""Runs a producer and an assembler in the test's own process, over real shared memory."""

import contextlib
import os

import tasktap
from tasktap.schemas import wire
from tasktap.schemas.events import decode_event
from tasktap.schemas.process_messages import AttachChannel, ChannelIdentity
from tasktap.schemas.settings import Settings
from tasktap.schemas.shared_memory import ChannelCapacity
from tasktap.shm.channel import ChannelMemory
from tasktap.sources.planner import plan_source
from tasktap.workers.assembler.channel_assembler import ChannelAssembler
from tasktap.workers.producer import ChannelProducer


class PublishedEventList(list):
    """Decoded task batches and events, in publication order."""

    def add_message(self, message):
        header = wire.decode_header(message.header)
        body = bytes(message.body)
        self.append(tasktap.TaskBatch(header, body) if header.body == "tasks" else decode_event(body))

    @property
    def tasks(self):
        return [task for event in self.get_events_of_type(tasktap.TaskBatch) for task in event]

    @property
    def gaps(self):
        return self.get_events_of_type(tasktap.Gap)

    def get_events_of_type(self, event_type):
        return [event for event in self if isinstance(event, event_type)]


def create_test_channel(ring_records=1 << 18, channel_number=1):
    """Return a context manager for a new `ChannelMemory` whose channel id is `channel_number`."""
    capacity = ChannelCapacity(ring_records, 4 << 20)
    return contextlib.closing(
        ChannelMemory.create(
            ChannelIdentity(run="run", channel=channel_number, device=0, source="test"), capacity, 0
        )
    )


def read_in_steps(source, should_restart=lambda: False, device=0):
    """Return everything that the channel at index `device` of `source` publishes.

    `should_restart` is called after each producer step and each time the assembler becomes idle. If it
    returns true, that object is replaced, as after a crash.
    """
    source_plan = plan_source(str(source))
    published_events = PublishedEventList()
    with create_test_channel(ring_records=1 << 16) as channel:
        if source_plan.attachment:
            channel.fds += (os.dup(source_plan.attachment.fileno()),)
        command = AttachChannel(
            identity=channel.identity,
            capacity=channel.capacity,
            plan=source_plan.channels[device],
            opened_ns=0,
            opened_wall_ns=0,
        )
        producer = ChannelProducer(channel, command, Settings())
        assembler = ChannelAssembler(channel, published_events.add_message)
        while not assembler.is_closed:
            if not producer.is_closed:
                producer.run_step()
                if should_restart():
                    producer = ChannelProducer(channel, command, Settings())
            if producer.is_closed:
                assembler.seal_ring(None)
            while assembler.run_step():
                pass
            if should_restart():
                assembler = ChannelAssembler(channel, published_events.add_message)
    assert_ledgers_balanced(published_events[-1].ledgers)
    return published_events


def assert_ledgers_balanced(ledgers):
    """Assert that each stage accounts for its input, and that its output is the next stage's input."""
    source, ring, assembler = ledgers
    for stage in ledgers:
        assert min(stage.out, stage.pending, stage.filtered, stage.lost) >= 0
        assert stage.in_ == stage.out + stage.pending + stage.filtered + stage.lost, stage
    assert (source.out, ring.out) == (ring.in_, assembler.in_)
