"""The entry point of a worker process, which steps its channels' assemblers and publishes their messages."""

import os
from pathlib import Path

import zmq

from tasktap.process.channel_loop import ChannelLoop
from tasktap.process.connection import SupervisorConnection
from tasktap.run_directory import RunDirectory
from tasktap.schemas import wire
from tasktap.schemas.events import ChannelOpened, EndpointEvent, EventMessage, Gap
from tasktap.schemas.process_messages import AttachChannel, ChildConfig, EventPublished, SealChannel
from tasktap.schemas.shared_memory import HISTORY_INDEX_CAPACITY
from tasktap.shm.channel import ChannelMemory, signal_eventfd
from tasktap.workers.assembler.channel_assembler import ChannelAssembler
from tasktap.workers.assembler.message_builder import create_message_builder

# The fraction of a live channel's history that is filled before its shared-memory readers are woken.
READER_WAKEUP_THRESHOLD = 1 / 8
_SEND_MORE_FLAG = int(zmq.SNDMORE)


class _ChannelPublisher:
    """Sends a channel's messages to the subscribers, and wakes the readers of its history."""

    def __init__(self, publisher: zmq.Socket[bytes], channel: ChannelMemory, *, is_live: bool) -> None:
        self._publisher = publisher
        self._channel = channel
        # A capture may be blocked until its readers acknowledge, so they are woken for every message.
        self._wakeup_threshold = READER_WAKEUP_THRESHOLD if is_live else 0
        self._unread_fraction = 0.0

    def publish(self, message: wire.WireMessage) -> None:
        send = self._publisher.send  # `send_multipart` takes three times as long.
        send(message.topic, _SEND_MORE_FLAG)
        send(message.header, _SEND_MORE_FLAG)
        send(message.body)
        self._unread_fraction += max(
            len(message.body) / self._channel.capacity.history_bytes, 1 / HISTORY_INDEX_CAPACITY
        )
        if self._unread_fraction >= self._wakeup_threshold:
            self._unread_fraction = 0
            signal_eventfd(self._channel.readers_wakeup_fd)


class AssemblerLoop(ChannelLoop[ChannelAssembler]):
    def __init__(
        self, connection: SupervisorConnection, config: ChildConfig, publisher: zmq.Socket[bytes]
    ) -> None:
        super().__init__(connection)
        self._kinds = config.settings.kinds
        self._shared_builder = create_message_builder()
        self._publisher = publisher

    def attach_channel(
        self, channel: ChannelMemory, command: AttachChannel
    ) -> tuple[ChannelAssembler, list[int]]:
        channel_publisher = _ChannelPublisher(self._publisher, channel, is_live=command.plan.is_live)
        assembler = ChannelAssembler(
            channel,
            channel_publisher.publish,
            self._kinds,
            on_group=self._connection.send,
            shared_builder=self._shared_builder,
            on_event=self._report_event,
        )
        return assembler, [channel.worker_wakeup_fd]

    def seal_channel(self, assembler: ChannelAssembler, command: SealChannel) -> None:
        assembler.seal_ring(command.error)

    def detach_channel(self, assembler: ChannelAssembler) -> None:
        assembler.save_checkpoint()

    def _report_event(self, event: EventMessage) -> None:
        if isinstance(event, ChannelOpened | Gap | EndpointEvent):
            self._connection.try_send(EventPublished(event))


def main(connection: SupervisorConnection, config: ChildConfig) -> None:
    directory = RunDirectory(Path(os.fsdecode(config.directory)), config.settings.group)
    AssemblerLoop(connection, config, directory.create_publisher(zmq.Context(), config.name)).run()
