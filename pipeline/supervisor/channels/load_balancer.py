"""Assigns open channels to workers, and migrates channels to even out the load."""

from collections.abc import Callable, Mapping

from tasktap.schemas.process_messages import DetachChannel
from tasktap.supervisor.channels.open_channel import OpenChannel
from tasktap.supervisor.processes.child import ChildProcess

type ChannelsByWorker = dict[ChildProcess, list[OpenChannel]]


class LoadBalancer:
    """A worker's load is its channel count.

    A migration has two steps. The balancer sends `DetachChannel` to the current worker. Once that worker
    has released the channel, a later call assigns it like a new channel.
    """

    def __init__(
        self, open_channels: Mapping[int, OpenChannel], abort_channel: Callable[[OpenChannel, str], None]
    ) -> None:
        self._open_channels = open_channels
        self._abort_channel = abort_channel

    @property
    def is_migrating(self) -> bool:
        return any(channel.is_migrating for channel in self._open_channels.values())

    def balance_channels(self, workers: list[ChildProcess]) -> None:
        """Move every channel to one of `workers`, and start at most one migration to even out the load."""
        channels_by_worker: ChannelsByWorker = {worker: [] for worker in workers}
        for channel in self._open_channels.values():
            if channel.worker in channels_by_worker:
                channels_by_worker[channel.worker].append(channel)
            elif workers:
                _start_migration(channel)
        for channel in list(self._open_channels.values()):
            if channel.worker is not None:
                continue
            if workers:
                _assign_to_least_loaded_worker(channel, channels_by_worker)
            elif not channel.is_live:
                self._abort_channel(channel, "no worker is available")
        if not self.is_migrating:
            _migrate_from_most_loaded_worker(channels_by_worker)


def _assign_to_least_loaded_worker(channel: OpenChannel, channels_by_worker: ChannelsByWorker) -> None:
    """Choose a worker that is restarting only if none is ready."""
    worker = min(
        channels_by_worker, key=lambda worker: (not worker.is_ready, len(channels_by_worker[worker]))
    )
    channels_by_worker[worker].append(channel)
    channel.worker = worker
    channel.attach_child(worker)


def _migrate_from_most_loaded_worker(channels_by_worker: ChannelsByWorker) -> None:
    """Start a migration if the loads of two ready workers differ by more than one channel."""
    channel_lists = [channels for worker, channels in channels_by_worker.items() if worker.is_ready]
    if not channel_lists:
        return
    longest_list = max(channel_lists, key=len)
    if len(longest_list) > min(map(len, channel_lists)) + 1:
        _start_migration(longest_list[-1])


def _start_migration(channel: OpenChannel) -> None:
    if channel.worker is None:
        return
    if not channel.worker.connection:  # The process has exited, so it cannot access the channel.
        channel.worker = None
    elif not channel.is_migrating:
        channel.is_migrating = True
        channel.worker.send(DetachChannel(channel.number))
