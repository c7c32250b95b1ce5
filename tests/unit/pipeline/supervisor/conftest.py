"""Fixtures that run the supervisor's components with a manual clock and no child process."""

import contextlib
from unittest import mock

import msgspec
import pytest

from tasktap.schemas.process_messages import AttachChannel, ChannelIdentity, ChildConfig
from tasktap.schemas.settings import Settings
from tasktap.schemas.shared_memory import ChannelCapacity
from tasktap.schemas.source_plans import ChannelPlan, FeedConnectionPlan
from tasktap.shm.channel import ChannelMemory
from tasktap.supervisor.channels.open_channel import OpenChannel
from tasktap.supervisor.processes import forkserver
from tasktap.supervisor.processes.manager import ProcessManager

from support.supervisor_fakes import FAKE_PID, FakeProcess, ManualClock


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def published_events():
    return []


@pytest.fixture
def fake_processes():
    """The latest `FakeProcess` of each child, by name."""
    return {}


@pytest.fixture
def process_manager(monkeypatch, clock, published_events, fake_processes):
    def spawn_fake_process(main_module, encoded_config, fds):
        name = msgspec.msgpack.decode(encoded_config, type=ChildConfig).name
        if name in fake_processes:
            fake_processes[name].exit()
        fake_processes[name] = FakeProcess(fds)
        return fake_processes[name]

    monkeypatch.setattr(forkserver, "ChildSpawner", spawn_fake_process)
    monkeypatch.setattr(forkserver, "get_forkserver_pid", lambda: FAKE_PID)
    monkeypatch.setattr(forkserver, "kill_forkserver", lambda: None)
    base_config = ChildConfig(name="", run="run", directory=b"", settings=Settings(), argument="")
    manager = ProcessManager(base_config, published_events.append, clock)
    yield manager
    for process in fake_processes.values():
        process.exit()
    manager.children_ready_event.set()  # So that the list includes the non-essential children.
    manager.terminate_children(manager.list_active_children())


@pytest.fixture
def open_channels():
    return {}


@pytest.fixture
def add_open_channel(open_channels, clock):
    """A function that adds a live channel with shared memory and a mock producer to `open_channels`."""
    with contextlib.ExitStack() as stack:

        def add_channel(*, device=0, source="feed", reader=None, **capabilities):
            identity = ChannelIdentity(
                run="run", channel=len(open_channels) + 1, device=device, source=source
            )
            capacity = ChannelCapacity(ring_records=1024, history_bytes=4096)
            plan = ChannelPlan(
                device=device,
                source=source,
                reader=reader or FeedConnectionPlan(False),
                expected_record_count=None,
                is_live=True,
                **capabilities,
            )
            attach_command = AttachChannel(
                identity=identity,
                capacity=capacity,
                plan=plan,
                opened_ns=clock.monotonic_ns(),
                opened_wall_ns=clock.time_ns(),
            )
            channel = OpenChannel(
                memory=ChannelMemory.create(identity, capacity, 0),
                attach_command=attach_command,
                producer=mock.Mock(is_ready=True),
            )
            stack.callback(channel.close)
            open_channels[channel.number] = channel
            return channel

        yield add_channel
