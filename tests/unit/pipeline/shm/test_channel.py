"""Creation of a channel's shared memory."""

import os

import psutil
import pytest

import tasktap
from tasktap.schemas.process_messages import ChannelIdentity
from tasktap.schemas.shared_memory import ChannelCapacity
from tasktap.shm.channel import ChannelMemory

from support.pipeline_harness import create_test_channel


def test_channel_memory_file_cannot_be_truncated():
    with create_test_channel() as channel, pytest.raises(PermissionError):
        os.ftruncate(channel.fds[0], 0)


def test_create_with_insufficient_memory_names_the_setting_and_leaks_no_descriptor():
    initial_fd_count = psutil.Process().num_fds()
    capacity = ChannelCapacity(ring_records=1 << 18, history_bytes=1 << 60)
    with pytest.raises(tasktap.TasktapError, match=r"cannot reserve \d+ MiB .* --history-mb"):
        ChannelMemory.create(
            ChannelIdentity(run="run", channel=1, device=0, source=""), capacity, expected_records=0
        )
    assert psutil.Process().num_fds() == initial_fd_count
