"""The single-producer, single-consumer ring of records between a producer and an assembler.

Each cursor is a total record count that never wraps and has one writer. Record n is at index n modulo the
capacity, which is a power of two. Invariant: released <= written <= released + capacity.
"""

from tasktap.jit import intrinsics
from tasktap.jit.compiler import INT64_TYPE, Array, kernel, make_array_type
from tasktap.schemas.shared_memory import RELEASED_CURSOR, WRITTEN_CURSOR
from tasktap.shm.channel import ChannelMemory, signal_eventfd


@kernel(make_array_type("i8"), INT64_TYPE)
def load_acquire(cursors: Array, index: int) -> int:
    return intrinsics.load_acquire(cursors, index)  # type: ignore[no-any-return]


@kernel(make_array_type("i8"), INT64_TYPE, INT64_TYPE)
def store_release(cursors: Array, index: int, value: int) -> None:
    intrinsics.store_release(cursors, index, value)


class RingWriter:
    def __init__(self, channel: ChannelMemory) -> None:
        self._channel = channel

    def get_write_limit(self) -> int:
        """Return the position below which records may be written."""
        return load_acquire(self._channel.cursors, RELEASED_CURSOR) + len(self._channel.records)

    def publish_records(self, written_position: int) -> None:
        """Make the records below `written_position` visible, and wake the assembler."""
        store_release(self._channel.cursors, WRITTEN_CURSOR, written_position)
        signal_eventfd(self._channel.worker_wakeup_fd)


class RingReader:
    def __init__(self, channel: ChannelMemory) -> None:
        self._channel = channel

    def get_written_position(self) -> int:
        """Return the position below which records may be read."""
        return load_acquire(self._channel.cursors, WRITTEN_CURSOR)

    def release_records(self, released_position: int) -> None:
        """Allow the producer to overwrite the records below `released_position`."""
        previous_position = load_acquire(self._channel.cursors, RELEASED_CURSOR)
        store_release(self._channel.cursors, RELEASED_CURSOR, released_position)
        # The producer can be waiting for free space only if the ring was more than half full.
        was_over_half_full = 2 * (self.get_written_position() - previous_position) > len(
            self._channel.records
        )
        # A restarted assembler repeats the last release. Its previous process may have exited between
        # storing the cursor and waking the producer.
        is_repeated_release = released_position == previous_position
        if was_over_half_full or is_repeated_release:
            signal_eventfd(self._channel.producer_wakeup_fd)
