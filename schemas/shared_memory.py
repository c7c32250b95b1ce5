"""Layouts of the shared memory of a channel and of a child process. Words are native-endian int64.

A channel's memory file has these regions, in order. `tasktap.shm.channel` sets their sizes.

    region                 writer      readers                contents
    cursors                see below   all                    int64 words
    ring                   producer    assembler              RECORD_DTYPE array
    history                assembler   supervisor, observers  header, HistoryEntry index, messages
    assembler ledger       assembler   supervisor             double buffer: Ledger
    producer commits       producer    supervisor, assembler  double buffer: ProducerCheckpoint, reader state
    reader state           producer    restarted producer     defined by the source reader
    running tasks          assembler   supervisor             double buffer: uncertain count, task message
    assembler checkpoint   assembler   next assembler         double buffer: name list, state, tables

The history region:

    offset 0   message count, written after the message is complete
    offset 8   oldest message number, written before a message is overwritten
    offset 64  HISTORY_INDEX_CAPACITY entries; message n uses entry n % HISTORY_INDEX_CAPACITY
    then       circular message buffer of `ChannelCapacity.history_bytes`

A child's persistent state region is created by the supervisor, starts as zeros, and survives restarts of
the child. Only the child writes it, except that the supervisor clears CURRENT_ITEM_WORD before each start
of a child that is not an observer. The supervisor reads only word 0.

    offset  producer                 worker, monitor    observer
    0       CURRENT_ITEM_WORD        CURRENT_ITEM_WORD  OBSERVER_PROGRESS_WORD
    8       DISCOVERY_FINISHED_WORD                     OBSERVER_CURRENT_CHANNEL_WORD
    16                                                  OBSERVER_IS_ENDING_WORD
    24                                                  double buffer: SubscriberPosition
    1 MiB                                               defined by the built-in observer
"""

from typing import NamedTuple

import msgspec

from tasktap.schemas.events import DeviceCondition, Gap, Ledger
from tasktap.schemas.limits import MIB

# Word indexes into a channel's cursors region. Each cursor has one writer, and they are 128 bytes apart
# so that no two share a cache line.

# Written by the producer: the total number of records written to the ring.
WRITTEN_CURSOR = 0
# Written by the assembler: the total number of records that it will never read again.
RELEASED_CURSOR = 16
# Written by the supervisor: the first message that a waited-for subscriber has not acknowledged,
# or NO_BACKPRESSURE.
UNACKNOWLEDGED_MESSAGE_CURSOR = 32
# Written by the supervisor: the monotonic time of its latest request for the running tasks.
SNAPSHOT_REQUEST_CURSOR = 48
# Written by the assembler: the value of SNAPSHOT_REQUEST_CURSOR that it answered last.
SNAPSHOT_REPLY_CURSOR = 64
# Written by the assembler, only when it answers a snapshot request: the number of records processed.
CONSUMED_CURSOR = 80
# Written by the supervisor: whether the producer must release the device. See RELEASE_REQUEST_CONDITIONS.
RELEASE_REQUEST_CURSOR = 96
# Written by the producer: the monotonic time at which it last polled its source.
LAST_POLL_NS_CURSOR = 112

NO_BACKPRESSURE = 2**62
# RELEASE_REQUEST_CURSOR holds `serial_number * len(RELEASE_REQUEST_CONDITIONS) + index of the condition`.
RELEASE_REQUEST_CONDITIONS: tuple[DeviceCondition | None, ...] = (None, "paused", "yielded")

# The capacity of each part of a source reader's serialized state.
READER_STATE_PART_BYTES = (4096, 4096, 64 * 1024, 8 * MIB)

HISTORY_MESSAGE_COUNT_WORD = 0
HISTORY_OLDEST_MESSAGE_WORD = 1
HISTORY_INDEX_OFFSET = 64
HISTORY_INDEX_CAPACITY = 8192

PERSISTENT_STATE_BYTES = 128 * MIB  # The file is sparse.
PERSISTENT_STATE_WORD_BYTES = 8
PERSISTENT_STATE_HEADER_BYTES = 3 * PERSISTENT_STATE_WORD_BYTES
# The id of the channel or endpoint being processed, or 0. The supervisor attributes a crash to it.
CURRENT_ITEM_WORD = 0
# 1 once the producer has sent `DiscoveryFinished`, so that a restarted producer does not discover again.
DISCOVERY_FINISHED_WORD = 1
# A count of delivered events. The supervisor detects a crash loop when it does not change between exits.
OBSERVER_PROGRESS_WORD = 0
# 1 + the channel of the event being delivered, or 0. After a crash it stays set until an event of that
# channel has been delivered.
OBSERVER_CURRENT_CHANNEL_WORD = 1
# 1 once the process has started to call `on_end`.
OBSERVER_IS_ENDING_WORD = 2
OBSERVER_POSITION_OFFSET = PERSISTENT_STATE_HEADER_BYTES
BUILT_IN_OBSERVER_STATE_OFFSET = MIB


class ChannelCapacity(msgspec.Struct, frozen=True):
    """The sizes of a channel's ring and message buffer. `ring_records` is a power of two."""

    ring_records: int
    history_bytes: int


class ProducerCheckpoint(msgspec.Struct):
    """The first part of a producer's commit. The other parts hold the state of its source reader."""

    written_position: int = 0
    source_ledger: Ledger = Ledger("source")
    dropped_record_count: int = 0  # Device records dropped because the ring was full.
    is_dropping: bool = False  # Records were dropped, and the ring has no LOSS record for them yet.
    unreported_gaps: dict[str, Gap] = {}  # Keyed by reason. They wait here until the ring has free space.
    started_ns: int = 0  # The Unix time at which a producer first attached the channel.
    generator_cpu_ns: int = 0  # The CPU time spent generating synthetic records.


class HistoryEntry(NamedTuple):
    """The index entry of one history message: ten words, all written by the process that appends it.

    Offsets never wrap; the position in the message buffer is the offset modulo the buffer's size.
    The totals include this message.
    """

    start_offset: int = 0
    body_offset: int = 0
    end_offset: int = 0
    previous_task_count: int = 0
    total_task_count: int = 0
    total_event_count: int = 0
    published_ns: int = 0  # Monotonic time.
    row_count: int = 0  # In this message only.
    name_count: int = 0  # In this message only.
    attribute_mask: int = 0  # One bit for each column attribute that this message has.
