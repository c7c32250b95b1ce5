"""Batched acknowledgements, with which a subscriber paces a run that waits for it."""

from collections.abc import Iterable

from tasktap.client.timer import Timer
from tasktap.schemas.control import Ack, ChannelCursor

MAX_UNACKNOWLEDGED_MESSAGES = 4
MAX_ACK_DELAY_SECONDS = 0.01


class AckBatcher:
    def __init__(self) -> None:
        self.timer = Timer()  # When it expires, the owner sends the result of `pop_acks`.
        self._next_number_by_channel: dict[int, int] = {}
        self._unacknowledged_count = 0

    def add_messages(self, channel: int, next_number: int, message_count: int, *, is_last: bool) -> None:
        """Record `message_count` messages before `next_number`. `is_last` means that `channel` has closed."""
        self._next_number_by_channel[channel] = next_number
        self._unacknowledged_count += message_count
        if is_last or self._unacknowledged_count >= MAX_UNACKNOWLEDGED_MESSAGES:
            self.timer.start(0)
        else:
            self.timer.start_if_inactive(MAX_ACK_DELAY_SECONDS)

    def acknowledge_cursors(self, cursors: Iterable[ChannelCursor]) -> None:
        """Replace the pending acknowledgements with `cursors`, and make them due immediately."""
        self._next_number_by_channel = {cursor.channel: cursor.number for cursor in cursors}
        self.timer.start(0)

    def pop_acks(self) -> list[Ack]:
        acks = [Ack(channel, number) for channel, number in self._next_number_by_channel.items()]
        self.clear()
        return acks

    def clear(self) -> None:
        self._next_number_by_channel = {}
        self._unacknowledged_count = 0
        self.timer.cancel()
