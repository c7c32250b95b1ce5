"""The queue of channels that have not opened yet, and the producers that may discover more."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from tasktap.schemas import limits
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.process_messages import ChannelDiscovered
from tasktap.schemas.source_plans import ChannelPlan, SourcePlan
from tasktap.shm.history_budget import DEFAULT_CHANNEL_COUNT_ESTIMATE
from tasktap.supervisor.processes.child import ChildProcess


class PendingChannel(NamedTuple):
    plan: ChannelPlan
    producer: ChildProcess
    attachment: Any = None  # An open file or a feed's connection, which is passed to the producer.


class PendingChannelQueue:
    def __init__(self, sources: Iterable[tuple[SourcePlan, ChildProcess]] = ()) -> None:
        self.live_channels: deque[PendingChannel] = deque()
        self.capture_channels: deque[PendingChannel] = deque()
        self.discovering_producers: dict[ChildProcess, SourcePlan] = {}
        self._discovered_key_hashes: set[int] = set()
        for source, producer in sources:
            for plan in source.channels:
                self._add_channel(plan, source, producer)
            if source.is_open_ended:
                self.discovering_producers[producer] = source
        live_count = len(self.live_channels)
        if live_count > limits.MAX_OPEN_CHANNELS:
            raise TasktapError(
                f"{live_count} live devices are more than the limit of {limits.MAX_OPEN_CHANNELS}"
            )
        self.estimated_live_count = live_count
        if self.discovering_producers:
            self.estimated_live_count += DEFAULT_CHANNEL_COUNT_ESTIMATE
        self.planned_capture_count = len(self.capture_channels)
        # Whether a waited-for subscriber can apply backpressure to any channel of the run.
        self.allows_backpressure = bool(self.discovering_producers) or any(
            channel.plan.can_wait for channel in self.list_channels()
        )

    def __len__(self) -> int:
        return len(self.live_channels) + len(self.capture_channels)

    @property
    def is_exhausted(self) -> bool:
        return len(self) == 0 and not self.discovering_producers

    @property
    def feed_producer(self) -> ChildProcess:
        return next(producer for producer, source in self.discovering_producers.items() if source.is_feed)

    def list_channels(self) -> list[PendingChannel]:
        return [*self.live_channels, *self.capture_channels]

    def add_discovered_channel(self, producer: ChildProcess, message: ChannelDiscovered) -> None:
        """Ignore a known `message.key`, because a restarted producer discovers its channels again."""
        source = self.discovering_producers.get(producer)
        key_hash = hash((producer.name, message.key))
        if source is not None and key_hash not in self._discovered_key_hashes:
            self._discovered_key_hashes.add(key_hash)
            self._add_channel(message.plan, source, producer)

    def finish_discovery(self, producer: ChildProcess) -> None:
        self.discovering_producers.pop(producer, None)

    def remove_producer_captures(self, producer: ChildProcess) -> int:
        """Remove the capture channels of `producer`, and return their count."""
        previous_count = len(self.capture_channels)
        self.capture_channels = deque(
            channel for channel in self.capture_channels if channel.producer is not producer
        )
        return previous_count - len(self.capture_channels)

    def clear(self) -> None:
        self.live_channels.clear()
        self.capture_channels.clear()
        self.discovering_producers.clear()

    def _add_channel(self, plan: ChannelPlan, source: SourcePlan, producer: ChildProcess) -> None:
        queue = self.live_channels if plan.is_live else self.capture_channels
        queue.append(PendingChannel(plan=plan, producer=producer, attachment=source.attachment))
