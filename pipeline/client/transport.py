"""The ways in which a session obtains the messages of channels: ZeroMQ, or shared memory.

With either transport, the events of the whole run and all control replies arrive through ZeroMQ.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from tasktap.schemas import control, wire
from tasktap.shm.memory import BytesLike


class ReceivedMessage(NamedTuple):
    header: wire.MessageHeader
    body: BytesLike
    is_oldest_available: bool  # If true, any earlier message that is missing cannot be fetched.
    message_count: int = 1  # The number of published messages that were merged into this one.


class HistoryTransport(Protocol):
    """Direct access to the histories of channels, for a child process that has mapped them."""

    def get_backlogged_heads(self) -> list[control.ChannelHead]:
        """Return the heads of the channels whose histories must be read before the next snapshot."""

    def read_message(self, cursor: control.ChannelCursor) -> ReceivedMessage | None:
        """Return the oldest message in history at or after `cursor`. It is valid until the next call."""

    def retain_channels(self, is_selected: Callable[[int], bool]) -> None:
        """Unmap each channel for which `is_selected` is false."""


class MessageTransport(Protocol):
    # How long a channel may lag behind its head before the session fetches the missing messages.
    fetch_delay_seconds: float
    # If true, a snapshot is delivered only after all tasks that were published before it.
    defers_snapshots: bool
    # If true, a message from `read_message` is delivered only after all run events published before it.
    orders_run_events: bool

    def get_topics(self, devices: frozenset[int] | None) -> list[bytes]:
        """Return the ZeroMQ topics to subscribe to. `devices` is None for all devices."""

    def read_message(self, cursor: control.ChannelCursor) -> ReceivedMessage | None:
        """Return the oldest message at or after `cursor`, or None if the supervisor must be asked for it."""

    def get_backlogged_heads(self) -> list[control.ChannelHead]:
        """Return channel heads that are known without waiting for the supervisor's next heartbeat."""

    def retain_channels(self, is_selected: Callable[[int], bool]) -> None:
        """Release the resources of each channel for which `is_selected` is false."""


class ZmqTransport:
    """Workers publish every message, and the supervisor sends missing ones on request."""

    fetch_delay_seconds = 0.02  # A heartbeat can overtake the messages that it counts.
    defers_snapshots = False
    orders_run_events = False

    def get_topics(self, devices: frozenset[int] | None) -> list[bytes]:
        return [b""] if devices is None else _make_topics(devices)

    def read_message(self, cursor: control.ChannelCursor) -> None:
        return None

    def get_backlogged_heads(self) -> list[control.ChannelHead]:
        return []

    def retain_channels(self, is_selected: Callable[[int], bool]) -> None:
        pass


class SharedMemoryTransport:
    """The session reads histories directly, when a heartbeat or a worker shows that they have grown."""

    fetch_delay_seconds = 0.0
    defers_snapshots = True

    def __init__(self, histories: HistoryTransport, *, orders_run_events: bool) -> None:
        self._histories = histories
        self.orders_run_events = orders_run_events

    def get_topics(self, devices: frozenset[int] | None) -> list[bytes]:
        return _make_topics(devices or frozenset())

    def read_message(self, cursor: control.ChannelCursor) -> ReceivedMessage | None:
        return self._histories.read_message(cursor)

    def get_backlogged_heads(self) -> list[control.ChannelHead]:
        return self._histories.get_backlogged_heads()

    def retain_channels(self, is_selected: Callable[[int], bool]) -> None:
        self._histories.retain_channels(is_selected)


def _make_topics(devices: frozenset[int]) -> list[bytes]:
    return [wire.RUN_TOPIC, *map(wire.make_device_topic, sorted(devices))]
