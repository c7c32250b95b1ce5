"""Per-channel message sequencing: detection of duplicates and of missing messages, and the size of a gap."""

from enum import Enum, auto

from tasktap.schemas import wire
from tasktap.schemas.control import ChannelCursor, ChannelHead, Progress, SubscriberPosition
from tasktap.schemas.devices import matches_device_filter
from tasktap.schemas.events import Gap

HISTORY_OVERWRITTEN_REASON = "no longer in history"


class SequenceCheck(Enum):
    IN_ORDER = auto()
    DISCARD = auto()  # It is a duplicate, or belongs to another run or to a channel without a cursor.
    OUT_OF_ORDER = auto()  # An earlier message of its channel is missing.


class MessageSequencer:
    """Holds a cursor for each selected channel of one run, until the channel's last message is delivered."""

    def __init__(self, position: SubscriberPosition, devices: frozenset[int] | None) -> None:
        self.run = position.run
        self._newest_channel = position.newest
        self._selected_devices = devices
        self._cursors = {cursor.channel: cursor for cursor in position.cursors}
        self._last_progress = Progress(endpoints=[], newest=0, open=[])
        self._heads: dict[int, ChannelHead] = {}

    @property
    def has_ended(self) -> bool:
        return self._last_progress.ended

    @property
    def position(self) -> SubscriberPosition:
        cursors = list(self._cursors.values())
        return SubscriberPosition(run=self.run, newest=self._newest_channel, cursors=cursors)

    def update_progress(self, progress: Progress) -> None:
        self._last_progress = progress
        self._heads = {head.channel: head for head in (*progress.open, *progress.closed)}
        self._add_channels_through(progress.newest)
        for channel in list(self._cursors):
            if channel in self._heads:
                self._set_channel_device(channel, self._heads[channel].device)

    def update_head(self, head: ChannelHead) -> None:
        self._add_channels_through(head.channel)
        self._heads[head.channel] = head

    def is_channel_selected(self, channel: int) -> bool:
        """Return True if messages of `channel` may still be delivered."""
        return channel in self._cursors or channel > self._newest_channel

    def check_sequence(self, header: wire.MessageHeader) -> SequenceCheck:
        if header.run != self.run:
            return SequenceCheck.DISCARD
        self._add_channels_through(header.channel)
        self._set_channel_device(header.channel, header.device)
        cursor = self._cursors.get(header.channel)
        if cursor is None or header.number < cursor.number:
            return SequenceCheck.DISCARD
        return SequenceCheck.IN_ORDER if header.number == cursor.number else SequenceCheck.OUT_OF_ORDER

    def get_cursor(self, channel: int) -> ChannelCursor | None:
        return self._cursors.get(channel)

    def advance_cursor(self, header: wire.MessageHeader, message_count: int, *, closes_channel: bool) -> None:
        cursor = self._cursors[header.channel]
        cursor.number = header.number + message_count
        cursor.first = header.first + header.tasks
        if closes_channel:
            del self._cursors[header.channel]

    def remove_channel(self, channel: int) -> None:
        self._cursors.pop(channel, None)

    def skip_to_message(self, channel: int, message_number: int, preceding_task_count: int) -> Gap:
        """Move the cursor to `message_number`. The gap counts tasks, or events if no task was skipped."""
        cursor = self._cursors[channel]
        skipped_task_count = preceding_task_count - cursor.first
        skipped_message_count = message_number - cursor.number
        cursor.number = message_number
        cursor.first = preceding_task_count
        return Gap(
            channel=channel,
            device=cursor.device,
            stage="subscriber",
            reason=HISTORY_OVERWRITTEN_REASON,
            count=skipped_task_count or skipped_message_count,
            unit="tasks" if skipped_task_count else "events",
        )

    def skip_missing_messages(self, channel: int) -> Gap:
        """Skip to the head of `channel`. If no head is known, remove the channel and return a lower bound."""
        if head := self._heads.get(channel):
            return self.skip_to_message(channel, head.messages, head.tasks)
        cursor = self._cursors.pop(channel)
        return Gap(
            channel=channel,
            device=cursor.device,
            stage="subscriber",
            reason=HISTORY_OVERWRITTEN_REASON,
            count=0,
            unit="tasks",
            lower_bound=True,
        )

    def find_lagging_cursor(self) -> ChannelCursor | None:
        """Return the cursor of a channel that is known to have undelivered messages."""
        for cursor in self._cursors.values():
            if head := self._heads.get(cursor.channel):
                if cursor.number < head.messages:
                    return cursor
            elif wire.RUN_CHANNEL < cursor.channel <= self._last_progress.newest:
                # The heartbeat omits the channel, so it has closed, and `ChannelClosed` is undelivered.
                return cursor
        return None

    def _add_channels_through(self, channel: int) -> None:
        """Channel numbers are consecutive, so the existence of `channel` implies all lower numbers."""
        for new_channel in range(self._newest_channel + 1, channel + 1):
            self._cursors[new_channel] = ChannelCursor(new_channel)
        self._newest_channel = max(self._newest_channel, channel)

    def _set_channel_device(self, channel: int, device: int | None) -> None:
        """Record the device of `channel`, or remove its cursor if `device` is not selected."""
        if not matches_device_filter(device, self._selected_devices):
            self._cursors.pop(channel, None)
        elif cursor := self._cursors.get(channel):
            cursor.device = device
