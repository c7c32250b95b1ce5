"""The payloads of one stream that the server has not acknowledged, in memory that outlives the bridge.

A payload is sent only after the bridge has committed a write position beyond it. So a payload number never
refers to two different payloads, whenever the bridge is killed.
"""

import threading
import time
from typing import NamedTuple

import msgspec

from tasktap.shm.message_log import MessageLog, compute_overhead_bytes

MAX_QUEUED_PAYLOADS = 1 << 14
_INDEX_CAPACITY = MAX_QUEUED_PAYLOADS + 1
# The memory holds one word, the item count up to the end of the last acknowledged payload, and then the log.
_STORED_COUNT_BYTES = 8


class _PayloadEntry(NamedTuple):
    start_offset: int
    end_offset: int
    preceding_count: int
    item_count: int
    created_ns: int
    is_last: int
    gap_count: int


QUEUE_OVERHEAD_BYTES = _STORED_COUNT_BYTES + compute_overhead_bytes(_PayloadEntry, _INDEX_CAPACITY)


class PayloadQueuePosition(msgspec.Struct, frozen=True, array_like=True):
    next_payload_number: int = 0
    total_count: int = 0  # The number of items (events, summaries or tasks) in all earlier payloads.
    end_offset: int = 0  # It only increases. The position in the buffer is this modulo the capacity.


class QueuedPayload(NamedTuple):
    number: int
    preceding_count: int
    item_count: int
    stored_count: int
    created_ns: int  # On the monotonic clock.
    is_last: bool
    data: bytes


class PayloadQueue:
    """One thread adds payloads, and another sends them.

    A full queue evicts its oldest payloads. A reader detects that from the missing payload numbers.
    """

    def __init__(self, memory: memoryview, write_position: PayloadQueuePosition) -> None:
        """`write_position` is the last committed one. Any later payload in `memory` is discarded."""
        self.write_position = write_position
        self._stored_count = memory[:_STORED_COUNT_BYTES].cast("q")
        # It retains the payloads that are neither acknowledged nor evicted.
        self._log = MessageLog(memory[_STORED_COUNT_BYTES:], _PayloadEntry, _INDEX_CAPACITY)
        self._log.set_message_count(write_position.next_payload_number)
        self._committed_payload_count = write_position.next_payload_number
        self._lock = threading.Lock()
        self._dropped_count = 0
        self._in_flight_number: int | None = None
        self._evicted_in_flight_count = 0  # These items are lost only if the attempt to send them fails.

    @property
    def unsent_count(self) -> int:
        """The number of items after the last acknowledged payload."""
        return self.write_position.total_count - self._stored_count[0]

    @property
    def is_empty(self) -> bool:
        return self._log.oldest_message_number >= self.write_position.next_payload_number

    @property
    def has_committed_payload(self) -> bool:
        return self._log.oldest_message_number < self._committed_payload_count

    def add_payload(self, data: bytes, item_count: int, *, is_last: bool = False, gap_count: int = 0) -> None:
        """Append a payload. `gap_count` of its items are already lost, so an eviction does not count them."""
        with self._lock:
            position = self.write_position
            previous_oldest_number = self._log.oldest_message_number
            capacity_bytes = len(self._log.message_buffer)
            # An empty queue restarts at the beginning of the buffer, so that only the first pages are
            # touched while the server keeps up.
            reserved_bytes = capacity_bytes if self.is_empty else len(data)
            start_offset = self._log.get_next_start_offset(position.end_offset, reserved_bytes)
            end_offset = start_offset + len(data)
            if len(data) <= capacity_bytes:
                entry = _PayloadEntry(
                    start_offset=start_offset,
                    end_offset=end_offset,
                    preceding_count=position.total_count,
                    item_count=item_count,
                    created_ns=time.monotonic_ns(),
                    is_last=is_last,
                    gap_count=gap_count,
                )
                self._log.append_message(entry, [data], end_offset)
            else:
                self._dropped_count += item_count - gap_count
                self._log.evict_messages_before(position.next_payload_number + 1)
                self._log.set_message_count(position.next_payload_number + 1)
            evicted_stop_number = min(self._log.oldest_message_number, position.next_payload_number)
            self._count_evicted_items(range(previous_oldest_number, evicted_stop_number))
            self.write_position = PayloadQueuePosition(
                next_payload_number=position.next_payload_number + 1,
                total_count=position.total_count + item_count,
                end_offset=end_offset,
            )

    def _count_evicted_items(self, payload_numbers: range) -> None:
        for number in payload_numbers:
            entry = self._log.get_entry(number)
            evicted_count = entry.item_count - entry.gap_count
            if number == self._in_flight_number:
                self._evicted_in_flight_count = evicted_count
            else:
                self._dropped_count += evicted_count

    def pop_dropped_count(self) -> int:
        """Return the number of items that `add_payload` has dropped since the last call."""
        with self._lock:
            dropped_count = self._dropped_count
            self._dropped_count = 0
        return dropped_count

    def mark_committed(self) -> None:
        """Record that the checkpoint holds `write_position`, so that the payloads before it may be sent."""
        self._committed_payload_count = self.write_position.next_payload_number

    def peek_oldest_payload(self) -> QueuedPayload | None:
        """Return a copy of the oldest committed payload, and mark it as in flight."""
        with self._lock:
            self._dropped_count += self._evicted_in_flight_count
            self._evicted_in_flight_count = 0
            if not self.has_committed_payload:
                return None
            self._in_flight_number = self._log.oldest_message_number
            entry = self._log.get_entry(self._in_flight_number)
            return QueuedPayload(
                number=self._in_flight_number,
                preceding_count=entry.preceding_count,
                item_count=entry.item_count,
                stored_count=min(self._stored_count[0], entry.preceding_count),
                created_ns=entry.created_ns,
                is_last=bool(entry.is_last),
                data=bytes(self._log.get_view(entry.start_offset, entry.end_offset)),
            )

    def acknowledge_payload(self, payload: QueuedPayload) -> None:
        """Remove `payload`, which the server has stored."""
        with self._lock:
            self._evicted_in_flight_count = 0
            self._stored_count[0] = payload.preceding_count + payload.item_count
            self._log.evict_messages_before(payload.number + 1)
