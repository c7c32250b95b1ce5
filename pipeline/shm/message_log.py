"""A circular log of variable-size messages in shared memory. One thread appends, and any process may read.

    | message count | oldest message number | circular index of entries | circular message buffer |

The writer advances `oldest_message_number` before it overwrites a message, and `message_count` after it has
written one. A killed writer therefore leaves a valid log, and a reader's copy of message n is intact if
`oldest_message_number <= n` still holds after the copy.

Offsets never wrap: a position in the message buffer is an offset modulo the buffer's size.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from tasktap.schemas.shared_memory import (
    HISTORY_INDEX_OFFSET,
    HISTORY_MESSAGE_COUNT_WORD,
    HISTORY_OLDEST_MESSAGE_WORD,
)
from tasktap.shm.memory import BytesLike, memory_fence

_WORD_BYTES = 8


def compute_overhead_bytes(entry_type: type[NamedTuple], index_capacity: int) -> int:
    """Return the size of the header and the index of a `MessageLog`."""
    return HISTORY_INDEX_OFFSET + index_capacity * len(entry_type._fields) * _WORD_BYTES


class MessageLog[Entry: NamedTuple]:
    """Each message has an `Entry` of int64 fields, of which the first must be its start offset."""

    def __init__(self, memory: memoryview, entry_type: type[Entry], index_capacity: int) -> None:
        """`memory` must be zeroed before its first use. It retains up to `index_capacity - 1` messages."""
        overhead_bytes = compute_overhead_bytes(entry_type, index_capacity)
        field_count = len(entry_type._fields)
        self.index = memory[HISTORY_INDEX_OFFSET:overhead_bytes]
        self.message_buffer = memory[overhead_bytes:]
        self._entry_type = entry_type
        self._entry_struct = struct.Struct(f"{field_count}q")
        self._index_capacity = index_capacity
        self._header_words = memory[:HISTORY_INDEX_OFFSET].cast("q")
        self._start_offsets = self.index.cast("q")[::field_count]

    @property
    def message_count(self) -> int:
        return self._header_words[HISTORY_MESSAGE_COUNT_WORD]

    @property
    def oldest_message_number(self) -> int:
        return self._header_words[HISTORY_OLDEST_MESSAGE_WORD]

    def get_entry(self, number: int) -> Entry:
        entry_offset = number % self._index_capacity * self._entry_struct.size
        return self._entry_type._make(self._entry_struct.unpack_from(self.index, entry_offset))

    def get_view(self, start_offset: int, end_offset: int) -> memoryview:
        """Return the bytes between two offsets in one message, without a copy."""
        position = start_offset % len(self.message_buffer)
        return self.message_buffer[position : position + end_offset - start_offset]

    def get_next_start_offset(self, previous_end_offset: int, message_bytes: int) -> int:
        """Return the offset for a message after `previous_end_offset`.

        Messages are contiguous, so one that does not fit before the end of the buffer starts at its
        beginning.
        """
        free_bytes = len(self.message_buffer) - previous_end_offset % len(self.message_buffer)
        return previous_end_offset if message_bytes <= free_bytes else previous_end_offset + free_bytes

    def append_message(self, entry: Entry, parts: Iterable[BytesLike], end_offset: int) -> None:
        """Store the concatenation of `parts`, from the start offset in `entry` to `end_offset`.

        The entries of the messages that this evicts stay readable until the next append.
        """
        number = self.message_count
        self._evict_overwritten_messages(number, end_offset)
        position = entry[0] % len(self.message_buffer)
        for part in parts:
            self.message_buffer[position : position + len(part)] = part
            position += len(part)
        entry_offset = number % self._index_capacity * self._entry_struct.size
        self._entry_struct.pack_into(self.index, entry_offset, *entry)
        memory_fence()
        self._header_words[HISTORY_MESSAGE_COUNT_WORD] = number + 1

    def evict_messages_before(self, number: int) -> None:
        """Evict the messages below `number`."""
        self._header_words[HISTORY_OLDEST_MESSAGE_WORD] = max(self.oldest_message_number, number)

    def set_message_count(self, message_count: int) -> None:
        """Remove the messages from `message_count` on. No other process may be reading the log.

        To skip numbers instead, first call `evict_messages_before(message_count)`.
        """
        self._header_words[HISTORY_OLDEST_MESSAGE_WORD] = min(self.oldest_message_number, message_count)
        self._header_words[HISTORY_MESSAGE_COUNT_WORD] = message_count

    def _evict_overwritten_messages(self, number: int, end_offset: int) -> None:
        """Evict the messages whose bytes or index entries message `number` will overwrite."""
        # One extra index entry stays valid: that of the newest evicted message.
        oldest_number = max(self.oldest_message_number, number + 2 - self._index_capacity)
        min_start_offset = end_offset - len(self.message_buffer)
        while (
            oldest_number < number
            and self._start_offsets[oldest_number % self._index_capacity] < min_start_offset
        ):
            oldest_number += 1
        self._header_words[HISTORY_OLDEST_MESSAGE_WORD] = oldest_number
        memory_fence()
