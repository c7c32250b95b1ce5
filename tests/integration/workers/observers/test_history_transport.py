"""Reading and merging the messages of a history in shared memory."""

import os
import random
import socket

import numpy as np
import pytest

from tasktap import TaskBatch
from tasktap.process.connection import SupervisorConnection
from tasktap.schemas import limits, wire
from tasktap.schemas.control import ChannelCursor
from tasktap.schemas.events import Gap
from tasktap.schemas.process_messages import AttachChannel
from tasktap.schemas.shared_memory import PERSISTENT_STATE_BYTES
from tasktap.schemas.teams import GroupMembership
from tasktap.shm.memory import create_shared_memory_file
from tasktap.sources.planner import plan_source
from tasktap.workers.observers.history_transport import SharedMemoryHistoryTransport

from support.batches import append_random_tasks, make_batch_message, make_rows
from support.fault_injection import count_file_descriptors
from support.pipeline_harness import create_test_channel


@pytest.fixture
def channel():
    with create_test_channel() as channel:
        yield channel


@pytest.fixture
def transport(channel):
    supervisor_socket, child_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    transport = SharedMemoryHistoryTransport(
        SupervisorConnection(
            child_socket.detach(), create_shared_memory_file("test", PERSISTENT_STATE_BYTES), 5
        )
    )
    command = AttachChannel(channel.identity, channel.capacity, plan_source("synthetic:").channels[0], 0, 0)
    with supervisor_socket:
        socket.send_fds(supervisor_socket, [wire.encode(command)], channel.fds)
        yield transport
        transport.retain_channels(lambda _: False)


@pytest.mark.parametrize("padding_length", [3, 5000])
def test_read_message_merges_tasks_and_stops_at_events(channel, transport, padding_length):
    rng = np.random.default_rng(padding_length)
    chooser = random.Random(padding_length)
    # Long names differ only in the middle, which the hash ignores.
    names = [f"{'é' * padding_length}{index}{'_' * padding_length}" for index in range(60)]
    cursor = ChannelCursor(1)
    merged_counts = []
    for _ in range(20):  # The history wraps around several times.
        expected = []
        received = []
        for _ in range(chooser.randrange(1, 12)):
            if chooser.random() < 0.2:
                channel.history.append_event(
                    Gap(channel=1, device=0, stage="ring", reason="full", count=1, unit="records")
                )
                expected.append("event")
            expected += append_random_tasks(
                channel.history, chooser.sample(names, 10), chooser.randrange(1, 6000), rng
            )
        while message := transport.read_message(cursor):
            header = message.header
            assert header.number == cursor.number
            assert header.first == cursor.first
            cursor.number = header.number + message.message_count
            cursor.first = header.first + header.tasks
            received += TaskBatch(header, message.body) if header.body == "tasks" else ["event"]
            merged_counts.append(message.message_count)
            assert padding_length > 3 or header.names <= len(names) + 1
        assert received == expected
    assert max(merged_counts) > 3


def test_merged_message_has_groups_of_its_last_message(channel, transport):
    groups = (GroupMembership(group="tp", rank=1, size=2), GroupMembership(group="dp"))
    header, body = make_batch_message(make_rows([0], [1]))
    for group_count in range(3):
        channel.history.append([body], header.tasks, header.rows, header.names, groups=groups[:group_count])
    message = transport.read_message(ChannelCursor(1))
    assert (message.message_count, message.header.groups) == (3, groups)


def test_read_message_after_overwrite_resumes_at_oldest_message(channel, transport):
    for _ in range(10):
        append_random_tasks(channel.history, ["name"], limits.MESSAGE_FLUSH_ROWS, np.random.default_rng(0))
    header = transport.read_message(ChannelCursor(1)).header
    assert header.number == channel.history.oldest_message_number > 0
    assert header.first == header.number * limits.MESSAGE_FLUSH_ROWS


def test_retain_channels_closes_descriptors_of_unselected_channel(transport):
    descriptor_count = count_file_descriptors(os.getpid())
    transport.handle_ready_descriptors()
    assert [head.channel for head in transport.get_backlogged_heads()] == [1]
    transport.retain_channels(lambda _: False)
    assert count_file_descriptors(os.getpid()) == descriptor_count
