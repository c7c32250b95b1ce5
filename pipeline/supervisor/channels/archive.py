"""Retains the newest messages of closed channels within a byte budget, and each one's last message."""

import heapq
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tasktap.schemas import limits, wire
from tasktap.schemas.control import ChannelHead, ChannelStatus, HistoryTruncation
from tasktap.schemas.source_plans import ChannelPlan
from tasktap.shm.history import ChannelHistory
from tasktap.shm.history_positions import get_history_head

MAX_FETCH_BYTES = limits.MIB
MAX_CLOSED_CHANNELS_IN_STATUS = 256
DISCARD_DIVISOR = 8  # One step discards 1/8 of a history's messages, so that trimming takes few steps.

# Takes a channel number, its device and whether it is live. Returns the number of the first message that a
# waited-for subscriber has not acknowledged, or None if the channel has no such subscriber.
type FirstNeededMessageCallback = Callable[[int, int | None, bool], int | None]


@dataclass(kw_only=True)
class _ClosedChannel:
    status: ChannelStatus
    head: ChannelHead
    plan: ChannelPlan
    closed_ns: int
    last_message: wire.WireMessage  # A subscriber can compute the size of its gap from this.


class ChannelArchive:
    """The budget is separate from that of the open channels, so that they cannot exhaust it."""

    def __init__(self, get_first_needed_message: FirstNeededMessageCallback, budget_bytes: int) -> None:
        self._get_first_needed_message = get_first_needed_message
        self._budget_bytes = budget_bytes
        # Both are keyed by channel number, in order of closing. Trimming removes a history first.
        self._closed_channels: dict[int, _ClosedChannel] = {}
        self._histories: dict[int, ChannelHistory] = {}
        self._retained_bytes = 0
        self._unread_channel_numbers: list[int] = []  # Not trimmed: a waited-for subscriber needs them.
        # The other channels, as (publication time of the oldest message, channel number).
        self._trim_heap: list[tuple[int, int]] = []
        # Totals of the channels that were evicted to stay within `limits.MAX_CLOSED_CHANNELS`.
        self._evicted_task_count = 0
        self._last_evicted_closed_ns = -1

    @property
    def unread_channel_count(self) -> int:
        """The number of closed channels that a waited-for subscriber has not finished reading."""
        return sum(map(self._is_unread, self._unread_channel_numbers))

    def add_channel(
        self, status: ChannelStatus, shared_history: ChannelHistory, *, plan: ChannelPlan
    ) -> None:
        history = shared_history.make_private_copy()
        self._histories[status.channel] = history
        self._closed_channels[status.channel] = _ClosedChannel(
            status=status,
            head=get_history_head(history),
            plan=plan,
            closed_ns=time.monotonic_ns(),
            last_message=history.read(history.message_count - 1, 1)[0],
        )
        self._retained_bytes += history.resident_bytes
        self._unread_channel_numbers.append(status.channel)
        self._trim_to_budget()

    def fetch_messages(self, channel_number: int, message_number: int) -> list[wire.WireMessage]:
        if history := self._histories.get(channel_number):
            return history.read(message_number, MAX_FETCH_BYTES)
        if channel := self._closed_channels.get(channel_number):
            return [channel.last_message]
        return []

    def list_histories_since(self, time_ns: int) -> list[ChannelHistory]:
        return [
            history
            for channel_number, history in self._histories.items()
            if self._closed_channels[channel_number].closed_ns >= time_ns
        ]

    def list_discarded_since(self, time_ns: int) -> list[HistoryTruncation]:
        """Return the channels that were open at or after `time_ns`, and have no history left."""
        truncations = [
            HistoryTruncation(
                channel=channel_number,
                device=channel.head.device,
                job=channel.plan.job,
                tasks=channel.head.tasks,
            )
            for channel_number, channel in self._closed_channels.items()
            if channel_number not in self._histories and channel.closed_ns >= time_ns and channel.head.tasks
        ]
        if self._evicted_task_count and self._last_evicted_closed_ns >= time_ns:
            truncations.append(
                HistoryTruncation(channel=wire.RUN_CHANNEL, device=None, tasks=self._evicted_task_count)
            )
        return truncations

    def list_heads(self) -> tuple[ChannelHead, ...]:
        return tuple(channel.head for channel in self._closed_channels.values())

    def list_statuses(self) -> list[ChannelStatus]:
        newest_channels = list(self._closed_channels.values())[-MAX_CLOSED_CHANNELS_IN_STATUS:]
        return [channel.status for channel in newest_channels]

    def _trim_to_budget(self) -> None:
        """Discard the oldest messages, whichever channel has them, until the rest fit the budget."""
        unread_numbers = []
        for channel_number in self._unread_channel_numbers:
            if self._is_unread(channel_number):
                unread_numbers.append(channel_number)
            else:
                self._enqueue_for_trimming(channel_number)
        self._unread_channel_numbers = unread_numbers
        while self._retained_bytes > self._budget_bytes and self._trim_heap:
            _, channel_number = heapq.heappop(self._trim_heap)
            if channel_number in self._histories:
                self._discard_oldest_messages(channel_number)
        while len(self._closed_channels) > limits.MAX_CLOSED_CHANNELS:
            oldest_number = next(number for number in self._closed_channels if number not in unread_numbers)
            self._evict_channel(oldest_number)

    def _enqueue_for_trimming(self, channel_number: int) -> None:
        history = self._histories[channel_number]
        oldest_entry = history.get_entry(history.oldest_message_number)
        heapq.heappush(self._trim_heap, (oldest_entry.published_ns, channel_number))

    def _discard_oldest_messages(self, channel_number: int) -> None:
        """Discard a fraction of the channel's messages, or its whole history if no task would remain."""
        history = self._histories[channel_number]
        self._retained_bytes -= history.resident_bytes
        retained_count = history.message_count - history.oldest_message_number
        new_oldest_number = history.oldest_message_number + max(retained_count // DISCARD_DIVISOR, 1)
        has_remaining_tasks = (
            new_oldest_number < history.message_count
            and history.get_entry(new_oldest_number).previous_task_count < history.last_entry.total_task_count
        )
        if has_remaining_tasks:
            history.discard_messages_before(new_oldest_number)
            self._retained_bytes += history.resident_bytes
            self._enqueue_for_trimming(channel_number)
            task_count, span_seconds = history.measure_span()
        else:
            del self._histories[channel_number]
            task_count = 0
            span_seconds = 0.0
        channel = self._closed_channels[channel_number]
        channel.status = msgspec.structs.replace(
            channel.status, history_tasks=task_count, history_seconds=span_seconds
        )

    def _evict_channel(self, channel_number: int) -> None:
        channel = self._closed_channels.pop(channel_number)
        self._evicted_task_count += channel.head.tasks
        self._last_evicted_closed_ns = max(self._last_evicted_closed_ns, channel.closed_ns)
        if history := self._histories.pop(channel_number, None):
            self._retained_bytes -= history.resident_bytes
        if len(self._trim_heap) > 2 * limits.MAX_CLOSED_CHANNELS:
            # Drop the entries of evicted channels. A sorted list is a valid heap.
            self._trim_heap = sorted(
                (published_ns, number)
                for published_ns, number in self._trim_heap
                if number in self._histories
            )

    def _is_unread(self, channel_number: int) -> bool:
        channel = self._closed_channels[channel_number]
        if not channel.plan.can_wait:
            return False
        message_number = self._get_first_needed_message(
            channel_number, channel.head.device, channel.plan.is_live
        )
        return message_number is not None and message_number < channel.head.messages
