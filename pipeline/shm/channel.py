"""A channel's shared memory: one sealed memory file, and one wakeup eventfd per role.

The supervisor creates the file and keeps it open for the channel's lifetime, so its contents survive the exit
of any child. The ring and the history are preallocated. The other regions are sparse, and use memory only
where they are written. `tasktap.schemas.shared_memory` lists the regions and their writers.
"""

import contextlib
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec
import numpy as np

from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_COUNT
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import ChannelClosed, Ledger
from tasktap.schemas.limits import MAX_MESSAGE_TEXT_BYTES, MAX_SNAPSHOT_TASKS, MIB
from tasktap.schemas.process_messages import ChannelIdentity
from tasktap.schemas.records import RECORD_DTYPE
from tasktap.schemas.shared_memory import (
    NO_BACKPRESSURE,
    READER_STATE_PART_BYTES,
    UNACKNOWLEDGED_MESSAGE_CURSOR,
    ChannelCapacity,
    ProducerCheckpoint,
)
from tasktap.schemas.wire import ROW_DTYPE
from tasktap.shm.double_buffer import DoubleBuffer
from tasktap.shm.history import HISTORY_OVERHEAD_BYTES, ChannelHistory
from tasktap.shm.memory import create_shared_memory_file, populate_pages

_PAGE_BYTES = mmap.PAGESIZE
_PRODUCER_COMMITS_BYTES = 17 * MIB
_MAX_LEDGER_BYTES = 1024
_MAX_PRODUCER_CHECKPOINT_BYTES = 32 * 1024
_RUNNING_TASKS_PART_BYTES = (
    8,  # The encoded number of tasks whose end record may have been lost.
    4096,  # The message header.
    MAX_SNAPSHOT_TASKS * ROW_DTYPE.itemsize,  # The rows.
    16 * MAX_SNAPSHOT_TASKS,  # The name offsets.
    MAX_MESSAGE_TEXT_BYTES,  # The name text.
    8 * MAX_SNAPSHOT_TASKS * COLUMN_ATTRIBUTE_COUNT,  # The attribute columns.
)
_RUNNING_TASKS_BYTES = 4 * MIB
_READER_STATE_BYTES = 192 * MIB
_ASSEMBLER_CHECKPOINT_BYTES = 256 * MIB


_decode_producer_checkpoint = msgspec.msgpack.Decoder(ProducerCheckpoint).decode


_EVENTFD_COUNT = 3
_ATTACHMENT_FD_INDEX = 1 + _EVENTFD_COUNT


class _RegionSizes(NamedTuple):
    """The size in bytes of each region, in file order."""

    cursors: int
    ring: int
    history: int
    assembler_ledger: int
    producer_commits: int
    reader_state: int
    running_tasks: int
    assembler_checkpoint: int


class ChannelMemory:
    """One process's mapping of a channel's memory file."""

    def __init__(self, identity: ChannelIdentity, capacity: ChannelCapacity, fds: Sequence[int]) -> None:
        """Map a channel, and take ownership of `fds`: the memory file, the eventfds and any attachment."""
        self.identity = identity
        self.capacity = capacity
        self.fds = tuple(fds)
        memory_fd, self.worker_wakeup_fd, self.producer_wakeup_fd, self.readers_wakeup_fd, *_ = fds
        self._mapping = memoryview(mmap.mmap(memory_fd, 0))
        regions = {}
        offset = 0
        for name, region_bytes in _compute_region_sizes(capacity)._asdict().items():
            regions[name] = self._mapping[offset : offset + region_bytes]
            offset += region_bytes
        self.cursors = np.frombuffer(regions["cursors"], np.int64)
        self.records = np.frombuffer(regions["ring"], RECORD_DTYPE)
        self.history = ChannelHistory(regions["history"], identity)
        self.assembler_ledger = DoubleBuffer(regions["assembler_ledger"], [_MAX_LEDGER_BYTES])
        self.producer_commits = DoubleBuffer(
            regions["producer_commits"], [_MAX_PRODUCER_CHECKPOINT_BYTES, *READER_STATE_PART_BYTES]
        )
        # For source reader state that is too large to copy in every commit.
        self.reader_state_region = regions["reader_state"]
        self.running_tasks = DoubleBuffer(regions["running_tasks"], _RUNNING_TASKS_PART_BYTES)
        self.assembler_checkpoint_region = regions["assembler_checkpoint"]

    @classmethod
    def create(
        cls, identity: ChannelIdentity, capacity: ChannelCapacity, expected_records: int | None
    ) -> Self:
        """Create a channel.

        If `expected_records` is set, preallocate only what that many records can fill.
        """
        sizes = _compute_region_sizes(capacity)
        with contextlib.ExitStack() as cleanup:
            try:
                fds = [create_shared_memory_file(f"channel-{identity.channel}", sum(sizes))]
                cleanup.callback(os.close, fds[0])
                for _ in range(_EVENTFD_COUNT):
                    fds.append(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
                    cleanup.callback(os.close, fds[-1])
                for start, size in _get_preallocated_ranges(capacity, expected_records):
                    os.posix_fallocate(fds[0], start, size)
                channel = cls(identity, capacity, fds)
            except OSError as error:
                raise TasktapError(
                    f"cannot reserve {(sizes.ring + sizes.history) // MIB} MiB of shared memory for device "
                    f"{identity.device}: {error.strerror}; free some, raise the limit or lower --history-mb"
                ) from None
            cleanup.pop_all()
        channel.cursors[UNACKNOWLEDGED_MESSAGE_CURSOR] = NO_BACKPRESSURE
        return channel

    @property
    def attachment_fd(self) -> int:
        """The file or socket that the source reader reads. Only a producer receives this descriptor."""
        return self.fds[_ATTACHMENT_FD_INDEX]

    def prefault(self, expected_records: int | None) -> None:
        """Map the preallocated pages now, so that the first pass through the ring has no page faults."""
        for start, size in _get_preallocated_ranges(self.capacity, expected_records):
            populate_pages(self._mapping, start, size)

    def read_producer_checkpoint(self) -> ProducerCheckpoint:
        parts = self.producer_commits.read(1)
        return _decode_producer_checkpoint(parts[0]) if parts else ProducerCheckpoint()

    def read_ledgers(self) -> tuple[Ledger, Ledger, Ledger]:
        """Return the ledgers of the source, the ring and the assembler."""
        # The assembler's ledger is read first, so that it is never newer than the producer's.
        parts = self.assembler_ledger.read()
        assembler_ledger = msgspec.msgpack.decode(parts[0], type=Ledger) if parts else Ledger("assembler")
        checkpoint = self.read_producer_checkpoint()
        ring_ledger = Ledger(
            stage="ring",
            in_=checkpoint.source_ledger.out,
            out=assembler_ledger.in_,
            pending=checkpoint.source_ledger.out - checkpoint.dropped_record_count - assembler_ledger.in_,
            lost=checkpoint.dropped_record_count,
        )
        return checkpoint.source_ledger, ring_ledger, assembler_ledger

    def make_closed_event(self, error: str | None) -> ChannelClosed:
        identity = self.identity
        assert identity.device is not None
        task_count = self.history.last_entry.total_task_count
        return ChannelClosed(
            channel=identity.channel,
            device=identity.device,
            source=identity.source,
            tasks=task_count,
            ledgers=self.read_ledgers(),
            error=error,
        )

    def close(self) -> None:
        """Close the descriptors. The memory is unmapped when the last view of it is released."""
        for fd in self.fds:
            os.close(fd)


def signal_eventfd(eventfd: int) -> None:
    os.eventfd_write(eventfd, 1)


def _compute_region_sizes(capacity: ChannelCapacity) -> _RegionSizes:
    return _RegionSizes(
        cursors=_PAGE_BYTES,
        ring=capacity.ring_records * RECORD_DTYPE.itemsize,
        history=HISTORY_OVERHEAD_BYTES + capacity.history_bytes,
        assembler_ledger=_PAGE_BYTES,
        producer_commits=_PRODUCER_COMMITS_BYTES,
        reader_state=_READER_STATE_BYTES,
        running_tasks=_RUNNING_TASKS_BYTES,
        assembler_checkpoint=_ASSEMBLER_CHECKPOINT_BYTES,
    )


def _get_preallocated_ranges(
    capacity: ChannelCapacity, expected_records: int | None
) -> list[tuple[int, int]]:
    """Return the offset and size of the parts of the ring and message buffer that `expected_records` fill."""
    sizes = _compute_region_sizes(capacity)
    ring_bytes = sizes.ring
    message_bytes = capacity.history_bytes
    if expected_records is not None:
        # These are estimates. A task's two device records come with a registration and its attributes. They
        # make one row, plus a `launch_ns` value and some name text.
        task_bytes = ROW_DTYPE.itemsize + 8 + 4
        ring_bytes = min(ring_bytes, _PAGE_BYTES + expected_records * 2 * RECORD_DTYPE.itemsize)
        message_bytes = min(message_bytes, _PAGE_BYTES + expected_records * task_bytes // 2)
    ring_offset = sizes.cursors
    messages_offset = ring_offset + sizes.ring + HISTORY_OVERHEAD_BYTES
    return [(ring_offset, ring_bytes), (messages_offset, message_bytes)]
