"""A feed writer built from docs/reference/feed.md, and helpers that read a feed's events."""

import contextlib
import os
import socket
import struct
from collections import deque

import tasktap
from tasktap.schemas.process_messages import AttachChannel
from tasktap.schemas.settings import Settings
from tasktap.sources.feed.handshake import plan_feed_connection
from tasktap.workers.assembler.channel_assembler import ChannelAssembler
from tasktap.workers.producer import ChannelProducer

from support.cli_processes import start_supervisor, wait_until
from support.pipeline_harness import PublishedEventList, assert_ledgers_balanced, create_test_channel
from support.rows import PAST_NS

COMPLETE_TASK = 6
SOCKET_TIMEOUT_SECONDS = 30


@contextlib.contextmanager
def start_feed_run(run_directory):
    """Yield the supervisor's process and a subscription, once the run accepts writers."""
    with (
        start_supervisor(run_directory, "--wait-for=1") as process,
        tasktap.subscribe(run_directory) as events,
    ):
        wait_until(lambda: tasktap.status(run_directory).state == "running")
        yield process, events


def read_until(subscription, condition):
    received = PublishedEventList()
    while not condition(received):
        received.append(next(subscription))
    return received


def read_until_closed(subscription, channel_count=1):
    """Return the channel events up to `channel_count` closes, and check that their ledgers balance."""
    received = PublishedEventList()
    while len(received.get_events_of_type(tasktap.ChannelClosed)) < channel_count:
        event = next(subscription)
        if hasattr(event, "channel"):
            received.append(event)
    for closed_event in received.get_events_of_type(tasktap.ChannelClosed):
        assert_ledgers_balanced(closed_event.ledgers)
    return received


@contextlib.contextmanager
def connect_raw_writer(run_directory, hello=b"tasktap-feed=1\0device=2"):
    """Yield the connection, and the supervisor's reply to `hello`."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        directory_fd = os.open(run_directory / "tasktap.feed", os.O_RDONLY)
        connection.connect(f"/proc/self/fd/{directory_fd}/socket")
        os.close(directory_fd)
        connection.send(hello)
        yield connection, connection.recv(1000).decode()


def bind_feed_socket(listener, run_directory):
    """Bind through a directory descriptor, because a socket path has at most 107 bytes."""
    (run_directory / "tasktap.feed").mkdir(parents=True, exist_ok=True)
    (run_directory / "tasktap.feed/socket").unlink(missing_ok=True)
    descriptor = os.open(run_directory / "tasktap.feed", os.O_RDONLY)
    try:
        listener.bind(f"/proc/self/fd/{descriptor}/socket")
    finally:
        os.close(descriptor)


def accept_feed_connection(feed, run_directory):
    """Admit `feed` as a supervisor does, and return the connection. `feed` must not be connected."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        bind_feed_socket(listener, run_directory)
        listener.listen()
        listener.settimeout(SOCKET_TIMEOUT_SECONDS)
        feed.flush(timeout=0)  # A feed that has no sender thread yet connects only in a call.
        connection = listener.accept()[0]
    connection.settimeout(SOCKET_TIMEOUT_SECONDS)
    connection.recv(8192)
    connection.send(b"channel=1")
    return connection


def read_frames(frames, *, plan=None, restarts_producer=False):
    """Return what a channel publishes for a connection that sends `frames` and closes.

    With `restarts_producer`, the producer is replaced after every second step, as after a crash.
    """
    plan = plan or plan_feed_connection(b"tasktap-feed=1\0device=0", 42)
    published_events = PublishedEventList()
    unsent_frames = deque(frames)
    writer, reader = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with writer, create_test_channel() as channel:
        channel.fds += (reader.detach(),)
        command = AttachChannel(
            identity=channel.identity, capacity=channel.capacity, plan=plan, opened_ns=0, opened_wall_ns=0
        )
        producer = ChannelProducer(channel, command, Settings())
        assembler = ChannelAssembler(channel, published_events.add_message)
        step_count = 0
        while not producer.is_closed:
            with contextlib.suppress(BlockingIOError):
                while unsent_frames:
                    writer.send(unsent_frames[0], socket.MSG_DONTWAIT)
                    unsent_frames.popleft()
                writer.close()
            step_count += 1
            if restarts_producer and step_count % 2:
                producer._reader.close()
                producer = ChannelProducer(channel, command, Settings())
            producer.run_step()
            assembler.run_step()
        assembler.seal_ring(None)
        while not assembler.is_closed:
            assembler.run_step()
    return published_events


def pack_frame(sequence, entries=(), names=(), flags=0, dropped=(0, 0, 0), attribute_values=()):
    header = struct.pack("<4sIQIIQQQ", b"TTF1", flags, sequence, len(entries), len(names), *dropped)
    name_lengths = struct.pack(f"<{len(names)}I", *map(len, names))
    values = struct.pack(f"<{len(attribute_values)}q", *attribute_values)
    return header + b"".join(entries) + values + name_lengths + b"".join(names)


def pack_entry(task, start_ns=PAST_NS + 5, end_ns=PAST_NS + 9, name=0, entry_type=COMPLETE_TASK, kind=0):
    """The entry is on stream 1, and the index `name` is also its kernel."""
    return struct.pack("<qqIIIIIHBB", start_ns, end_ns, 1, task, name, name, 0, 0, entry_type, kind)
