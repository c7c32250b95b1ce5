"""Reads channel histories from shared memory, for the built-in observers that act only at snapshots.

These observers receive no tasks through ZeroMQ. They sleep until a snapshot, or until a worker signals that a
history is filling up. They therefore add no cost to the workers, and their own cost is independent of the
batch size.
"""

import select
from collections.abc import Callable

from tasktap.client.transport import ReceivedMessage
from tasktap.process.connection import SupervisorConnection
from tasktap.schemas import wire
from tasktap.schemas.control import ChannelCursor, ChannelHead
from tasktap.schemas.process_messages import AttachChannel
from tasktap.shm.channel import ChannelMemory
from tasktap.shm.history import ChannelHistory
from tasktap.shm.history_positions import get_history_head
from tasktap.shm.memory import memory_fence
from tasktap.workers.observers.message_merger import MessageMerger


class SharedMemoryHistoryTransport:
    def __init__(self, connection: SupervisorConnection) -> None:
        """From now on, only this object may receive commands from `connection`."""
        self._connection = connection
        self._merger = MessageMerger()
        self._channels: dict[int, ChannelMemory] = {}
        self._channels_by_wakeup_fd: dict[int, ChannelMemory] = {}
        self._backlogged_channels: dict[int, ChannelMemory] = {}
        self._poller = select.epoll()
        self._poller.register(connection, select.EPOLLIN)

    def fileno(self) -> int:
        """Return a descriptor that is readable when `handle_ready_descriptors` has work."""
        return self._poller.fileno()

    def handle_ready_descriptors(self) -> None:
        while ready_events := self._poller.poll(0):
            for fd, _ in ready_events:
                if channel := self._channels_by_wakeup_fd.get(fd):
                    self._backlogged_channels[channel.identity.channel] = channel
                else:
                    self._handle_command()

    def get_backlogged_heads(self) -> list[ChannelHead]:
        """Return the history head of each channel that was attached or signalled since the last call."""
        channels = self._backlogged_channels
        self._backlogged_channels = {}
        return [get_history_head(channel.history) for channel in channels.values()]

    def find_history(self, channel_number: int) -> ChannelHistory | None:
        """Return the history of a channel, or None if it is not mapped, as after it has closed."""
        if channel_number not in self._channels:
            self.handle_ready_descriptors()  # A channel's events can arrive before its `AttachChannel`.
        channel = self._channels.get(channel_number)
        return channel.history if channel else None

    def read_message(self, cursor: ChannelCursor) -> ReceivedMessage | None:
        """Return the event at `cursor`, or the task messages there merged into one, or None."""
        history = self.find_history(cursor.channel)
        if history is None:
            return None
        while True:
            first_number = max(cursor.number, history.oldest_message_number)
            stop_number = history.message_count
            if first_number >= stop_number:
                return None
            memory_fence()
            merged = self._merger.merge_messages(history, first_number, stop_number)
            if not merged.message_count:  # The first message is an event, or cannot be merged.
                messages = history.read(first_number, 1)
                if not messages:
                    return None
                return ReceivedMessage(
                    wire.decode_header(messages[0].header), messages[0].body, is_oldest_available=True
                )
            first_task = history.get_entry(first_number).previous_task_count
            last_header = history.copy_header(first_number + merged.message_count - 1)
            memory_fence()
            # If the worker overwrote the first message during the merge, retry from the oldest one.
            if first_number >= history.oldest_message_number:
                header = history.encode_header(
                    number=first_number,
                    previous_task_count=first_task,
                    body_type="tasks",
                    task_count=merged.task_count,
                    row_count=merged.row_count,
                    name_count=merged.name_count,
                    attribute_mask=merged.attribute_mask,
                    groups=wire.decode_header(last_header).groups,
                )
                return ReceivedMessage(
                    wire.decode_header(header),
                    merged.body,
                    is_oldest_available=True,
                    message_count=merged.message_count,
                )

    def retain_channels(self, is_selected: Callable[[int], bool]) -> None:
        for channel_number in [
            channel_number for channel_number in self._channels if not is_selected(channel_number)
        ]:
            channel = self._channels.pop(channel_number)
            self._backlogged_channels.pop(channel_number, None)
            del self._channels_by_wakeup_fd[channel.readers_wakeup_fd]
            self._poller.unregister(channel.readers_wakeup_fd)
            channel.close()

    def _handle_command(self) -> None:
        command, fds = self._connection.receive_command()
        if isinstance(command, AttachChannel):
            channel = ChannelMemory(command.identity, command.capacity, fds)
            channel_number = command.identity.channel
            self._channels[channel_number] = channel
            self._backlogged_channels[channel_number] = channel
            self._channels_by_wakeup_fd[channel.readers_wakeup_fd] = channel
            self._poller.register(channel.readers_wakeup_fd, select.EPOLLIN | select.EPOLLET)
