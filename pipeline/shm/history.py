"""A channel's recent messages in shared memory. One process appends, and any process may read.

`tasktap.shm.message_log` has the ordering rules that make this safe. Stored messages are immutable.
"""

import bisect
import mmap
import time
from collections.abc import Sequence
from typing import Literal

from tasktap.schemas import wire
from tasktap.schemas.attributes import list_masked_attributes
from tasktap.schemas.events import ChannelClosed, EventMessage, decode_event
from tasktap.schemas.limits import MAX_MESSAGE_BYTES
from tasktap.schemas.process_messages import ChannelIdentity
from tasktap.schemas.shared_memory import HISTORY_INDEX_CAPACITY, HISTORY_INDEX_OFFSET, HistoryEntry
from tasktap.schemas.teams import GroupMembership
from tasktap.shm.memory import BytesLike, allocate_private_bytes, memory_fence, populate_pages, release_pages
from tasktap.shm.message_log import MessageLog, compute_overhead_bytes

# Added to each message's size in `read`, because even a small message occupies a slot in the socket's queue.
_READ_OVERHEAD_BYTES = 4096
HISTORY_OVERHEAD_BYTES = compute_overhead_bytes(HistoryEntry, HISTORY_INDEX_CAPACITY)


class ChannelHistory(MessageLog[HistoryEntry]):
    def __init__(self, memory: memoryview, identity: ChannelIdentity) -> None:
        super().__init__(memory, HistoryEntry, HISTORY_INDEX_CAPACITY)
        self.identity = identity
        self._memory = memory
        self._event_topic = wire.make_topic(identity.device, "event")
        self._tasks_topic = wire.make_topic(identity.device, "tasks")

    @property
    def last_entry(self) -> HistoryEntry:
        """The entry of the newest message, which has the channel's totals."""
        message_count = self.message_count
        memory_fence()
        return self.get_entry(message_count - 1) if message_count else HistoryEntry()

    @property
    def is_closed(self) -> bool:
        """Whether the newest message is `ChannelClosed`. Only the appending process may read this."""
        last_entry = self.last_entry
        is_event = self.message_count > 0 and last_entry.total_task_count == last_entry.previous_task_count
        return is_event and isinstance(decode_event(self._get_message_view(last_entry).body), ChannelClosed)

    @property
    def used_bytes(self) -> int:
        return min(self.last_entry.end_offset, len(self.message_buffer))

    @property
    def resident_bytes(self) -> int:
        """The resident size of a private copy: its messages, its index and their partial pages."""
        message_bytes = self.last_entry.end_offset - self.get_entry(self.oldest_message_number).start_offset
        return message_bytes + self._used_index_bytes + 3 * mmap.PAGESIZE

    @property
    def _used_index_bytes(self) -> int:
        return min(self.message_count, HISTORY_INDEX_CAPACITY) * self._entry_struct.size

    def measure_span(self) -> tuple[int, float]:
        """Return the number of retained tasks, and the seconds from the oldest message to the newest."""
        last_entry = self.last_entry
        oldest_entry = self.get_entry(self.oldest_message_number)
        task_count = max(last_entry.total_task_count - oldest_entry.previous_task_count, 0)
        span_ns = max(last_entry.published_ns - oldest_entry.published_ns, 0)
        return task_count, span_ns / 1e9

    def copy_header(self, number: int) -> bytes:
        """Return the encoded header of message `number`. It is intact if that message is still retained."""
        return self._get_message_view(self.get_entry(number)).header

    def encode_header(
        self,
        number: int,
        previous_task_count: int,
        body_type: Literal["tasks", "event"],
        task_count: int,
        row_count: int,
        name_count: int,
        attribute_mask: int,
        groups: tuple[GroupMembership, ...] | None = None,
    ) -> bytes:
        identity = self.identity
        header = wire.MessageHeader(
            version=wire.WIRE_FORMAT_VERSION,
            run=identity.run,
            channel=identity.channel,
            device=identity.device,
            source=identity.source,
            number=number,
            first=previous_task_count,
            body=body_type,
            tasks=task_count,
            rows=row_count,
            names=name_count,
            job=identity.job,
            opened_ns=identity.opened_ns,
            published_ns=time.time_ns() if identity.opened_ns else 0,
            attributes=list_masked_attributes(attribute_mask) if attribute_mask else (),
            groups=groups,
        )
        return wire.encode(header)

    def append_event(
        self, event: EventMessage, groups: tuple[GroupMembership, ...] | None = None
    ) -> wire.WireMessage:
        return self.append([wire.encode(event)], groups=groups)

    def append(
        self,
        parts: Sequence[BytesLike],
        task_count: int = 0,
        row_count: int = 0,
        name_count: int = 0,
        attribute_mask: int = 0,
        groups: tuple[GroupMembership, ...] | None = None,
    ) -> wire.WireMessage:
        """Store the concatenation of `parts` as the next message. It is an event if `task_count` is 0.

        The returned body is a view of the buffer, and is valid until the next append.
        """
        number = self.message_count
        last_entry = self.last_entry
        is_event = task_count == 0
        body_type: Literal["tasks", "event"] = "event" if is_event else "tasks"
        header = self.encode_header(
            number,
            last_entry.total_task_count,
            body_type,
            task_count,
            row_count,
            name_count,
            attribute_mask,
            groups,
        )
        message_bytes = len(header) + sum(map(len, parts))
        start_offset = self.get_next_start_offset(last_entry.end_offset, message_bytes)
        end_offset = start_offset + message_bytes
        entry = HistoryEntry(
            start_offset=start_offset,
            body_offset=start_offset + len(header),
            end_offset=end_offset,
            previous_task_count=last_entry.total_task_count,
            total_task_count=last_entry.total_task_count + task_count,
            total_event_count=last_entry.total_event_count + (1 if is_event else 0),
            published_ns=time.monotonic_ns(),
            row_count=row_count,
            name_count=name_count,
            attribute_mask=attribute_mask,
        )
        self.append_message(entry, (header, *parts), end_offset)
        topic = self._event_topic if is_event else self._tasks_topic
        return wire.WireMessage(topic=topic, header=header, body=self.get_view(entry.body_offset, end_offset))

    def can_append_without_evicting(self, number: int) -> bool:
        """Return whether a maximum-size message can be appended without overwriting message `number`."""
        if not self.oldest_message_number <= number < self.message_count:
            return True
        end = self.get_next_start_offset(self.last_entry.end_offset, MAX_MESSAGE_BYTES) + MAX_MESSAGE_BYTES
        return end - self.get_entry(number).start_offset <= len(self.message_buffer)

    def read(self, number: int, max_bytes: int) -> list[wire.WireMessage]:
        """Return copies of the oldest retained messages from `number` on, totalling about `max_bytes`."""
        messages: list[wire.WireMessage] = []
        while max_bytes > 0:
            number = max(number, self.oldest_message_number)
            if number >= self.message_count:
                break
            memory_fence()
            message = self._get_message_view(self.get_entry(number))
            message = message._replace(body=bytes(message.body))
            memory_fence()
            if number >= self.oldest_message_number:  # Otherwise it was overwritten during the copy.
                messages.append(message)
                max_bytes -= len(message.body) + _READ_OVERHEAD_BYTES
                number += 1
        return messages

    def find_first_message_since(self, time_ns: int) -> tuple[int, int]:
        """Find the first retained message that was published at or after the monotonic `time_ns`.

        Returns its number, and the number of tasks published before it.
        """
        while True:
            oldest_number = self.oldest_message_number
            message_count = self.message_count
            memory_fence()
            number = bisect.bisect_left(
                range(message_count),
                time_ns,
                lo=oldest_number,
                key=lambda candidate: self.get_entry(candidate).published_ns,
            )
            if number < message_count:
                previous_task_count = self.get_entry(number).previous_task_count
            else:
                previous_task_count = (
                    self.get_entry(message_count - 1).total_task_count if message_count else 0
                )
            memory_fence()
            if min(number, message_count - 1) >= self.oldest_message_number or not message_count:
                return number, previous_task_count

    def make_private_copy(self) -> ChannelHistory:
        """Copy the history of a closed channel to private memory, so that its shared memory can be freed."""
        size = HISTORY_OVERHEAD_BYTES + self.used_bytes
        copy = allocate_private_bytes(size)
        populate_pages(copy, HISTORY_OVERHEAD_BYTES, self.used_bytes, for_write=True)
        index_end = HISTORY_INDEX_OFFSET + self._used_index_bytes
        copy[:index_end] = self._memory[:index_end]
        copy[HISTORY_OVERHEAD_BYTES:] = self._memory[HISTORY_OVERHEAD_BYTES:size]
        return ChannelHistory(copy, self.identity)

    def discard_messages_before(self, number: int) -> None:
        """Free the messages below `number`, which must be retained. Valid only on a private copy."""
        self.evict_messages_before(number)
        retained_start = self.get_entry(number).start_offset % len(self.message_buffer)
        retained_end = retained_start + self.last_entry.end_offset - self.get_entry(number).start_offset
        # If `retained_end` is beyond the buffer, the retained bytes wrap and the second range is empty.
        for start, end in (
            (max(retained_end - len(self.message_buffer), 0), retained_start),
            (retained_end, len(self.message_buffer)),
        ):
            release_pages(self._memory, HISTORY_OVERHEAD_BYTES + start, HISTORY_OVERHEAD_BYTES + end)

    def _get_message_view(self, entry: HistoryEntry) -> wire.WireMessage:
        return wire.WireMessage(
            topic=self._tasks_topic
            if entry.total_task_count > entry.previous_task_count
            else self._event_topic,
            header=bytes(self.get_view(entry.start_offset, entry.body_offset)),
            body=self.get_view(entry.body_offset, entry.end_offset),
        )
