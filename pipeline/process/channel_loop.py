"""The event loop of producer and worker processes, which schedules their channels."""

import select
import time
from typing import NamedTuple, Protocol

from tasktap.process.connection import SupervisorConnection
from tasktap.process.errors import RestartRequiredError, format_exception_message
from tasktap.schemas.process_messages import (
    AttachChannel,
    ChannelReleased,
    ChildCommand,
    DetachChannel,
    SealChannel,
)
from tasktap.schemas.shared_memory import CURRENT_ITEM_WORD
from tasktap.shm.channel import ChannelMemory

NO_DEADLINE_NS = 2**63 - 1


class ChannelHandler(Protocol):
    """Processes one channel in steps."""

    channel: ChannelMemory
    is_closed: bool

    def run_step(self) -> bool:
        """Do one batch of work. Return False if there is no more until the next wakeup or deadline."""

    def release_resources(self) -> None: ...


class _AttachedChannel[Handler: ChannelHandler](NamedTuple):
    handler: Handler
    wakeup_fds: list[int]


class ChannelLoop[Handler: ChannelHandler]:
    """Steps the runnable channels round-robin, and sleeps when there are none. Times are monotonic."""

    def __init__(self, connection: SupervisorConnection) -> None:
        self._connection = connection
        self._attached_channels: dict[int, _AttachedChannel[Handler]] = {}
        self._channel_id_by_wakeup_fd: dict[int, int] = {}
        self._runnable_channel_ids: dict[int, None] = {}  # An ordered set.
        self._poller = select.epoll()
        self._poller.register(connection, select.EPOLLIN)
        self._next_deadline_ns = 0

    def attach_channel(self, channel: ChannelMemory, command: AttachChannel) -> tuple[Handler, list[int]]:
        """Return a handler for `channel`, and the descriptors that make it runnable."""
        raise NotImplementedError

    def get_deadline_ns(self, handler: Handler) -> int:
        """Return the time at which to step `handler` even without a wakeup."""
        return NO_DEADLINE_NS

    def run_periodic_tasks(self, now_ns: int) -> int:
        """Do the work that belongs to no channel, and return the time at which it is next due."""
        return NO_DEADLINE_NS

    def drain_channel(self, handler: Handler) -> bool:
        """Prepare for a detach. Return True if `handler` will instead finish its work and close itself."""
        return False

    def detach_channel(self, handler: Handler) -> None:
        raise NotImplementedError

    def seal_channel(self, handler: Handler, command: SealChannel) -> None:
        raise NotImplementedError

    def run(self) -> None:
        while True:
            for fd, _ in self._wait_for_events():
                if fd == self._connection.fileno():
                    command, fds = self._connection.receive_command()
                    self._handle_command(command, fds)
                elif fd in self._channel_id_by_wakeup_fd:
                    self._mark_runnable(self._channel_id_by_wakeup_fd[fd])
            now_ns = time.monotonic_ns()
            if now_ns >= self._next_deadline_ns:
                self._process_deadlines(now_ns)
            for channel_id in list(self._runnable_channel_ids):
                self._step_channel(channel_id)
                self._connection.send_heartbeat()

    def _mark_runnable(self, channel_id: int) -> None:
        self._runnable_channel_ids[channel_id] = None

    def _set_current_channel(self, channel_id: int) -> None:
        """Record the channel to which the supervisor attributes a crash. 0 means none."""
        self._connection.persistent_state_words[CURRENT_ITEM_WORD] = channel_id

    def _wait_for_events(self) -> list[tuple[int, int]]:
        if not self._runnable_channel_ids:
            if self._next_deadline_ns == NO_DEADLINE_NS:
                return self._poller.poll()
            # `select` is used for the wait, because the timeout of epoll has millisecond resolution.
            timeout_seconds = max(self._next_deadline_ns - time.monotonic_ns(), 0) / 1e9
            if not select.select([self._poller], [], [], timeout_seconds)[0]:
                return []
        return self._poller.poll(0)

    def _process_deadlines(self, now_ns: int) -> None:
        self._next_deadline_ns = self.run_periodic_tasks(now_ns)
        for channel_id, attached_channel in self._attached_channels.items():
            deadline_ns = self.get_deadline_ns(attached_channel.handler)
            if deadline_ns <= now_ns:
                self._mark_runnable(channel_id)
            else:
                self._next_deadline_ns = min(self._next_deadline_ns, deadline_ns)

    def _step_channel(self, channel_id: int) -> None:
        handler = self._attached_channels[channel_id].handler
        self._set_current_channel(channel_id)
        try:
            if not handler.run_step():
                del self._runnable_channel_ids[channel_id]
                self._next_deadline_ns = min(self._next_deadline_ns, self.get_deadline_ns(handler))
        except RestartRequiredError:
            raise
        except Exception as error:
            # The exception would recur after a restart, so fail this channel and keep serving the others.
            self._release_channel(channel_id, format_exception_message(error))
        else:
            if handler.is_closed:
                self._release_channel(channel_id)
        self._set_current_channel(0)

    def _handle_command(self, command: ChildCommand, fds: list[int]) -> None:
        match command:
            case AttachChannel():
                self._set_current_channel(command.identity.channel)
                self._register_channel(command, ChannelMemory(command.identity, command.capacity, fds))
                self._set_current_channel(0)
                self._connection.send_heartbeat()
            case SealChannel() if command.channel in self._attached_channels:
                self.seal_channel(self._attached_channels[command.channel].handler, command)
                self._mark_runnable(command.channel)
            case DetachChannel() if command.channel in self._attached_channels:
                handler = self._attached_channels[command.channel].handler
                if self.drain_channel(handler):
                    self._mark_runnable(command.channel)
                else:
                    self.detach_channel(handler)
                    self._release_channel(command.channel)

    def _register_channel(self, command: AttachChannel, channel: ChannelMemory) -> None:
        channel_id = command.identity.channel
        try:
            channel.prefault(command.plan.expected_record_count)
            handler, wakeup_fds = self.attach_channel(channel, command)
        except Exception as error:
            channel.close()
            self._connection.send(ChannelReleased(channel=channel_id, error=format_exception_message(error)))
            return
        self._attached_channels[channel_id] = _AttachedChannel(handler, wakeup_fds)
        self._mark_runnable(channel_id)
        for wakeup_fd in wakeup_fds:
            self._channel_id_by_wakeup_fd[wakeup_fd] = channel_id
            # In edge-triggered mode, epoll reports every write to an eventfd, so it never has to be read.
            self._poller.register(wakeup_fd, select.EPOLLIN | select.EPOLLET)

    def _release_channel(self, channel_id: int, error: str | None = None) -> None:
        handler, wakeup_fds = self._attached_channels.pop(channel_id)
        self._runnable_channel_ids.pop(channel_id, None)
        for wakeup_fd in wakeup_fds:
            del self._channel_id_by_wakeup_fd[wakeup_fd]
            self._poller.unregister(wakeup_fd)
        handler.release_resources()
        self._connection.send(ChannelReleased(channel=channel_id, is_finished=handler.is_closed, error=error))
