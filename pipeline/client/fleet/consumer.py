"""In-order reading of one stream from a given offset, across any number of connections.

The offset is kept by the client. The server's consumer is never acknowledged, and is replaced after any
error.
"""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import NotFoundError

from tasktap.client.fleet.pull_consumer import (
    MAX_PULL_BYTES,
    PULL_TIMEOUT_NS,
    PullConsumer,
    convert_to_unix_ns,
    create_pull_consumer,
)
from tasktap.nats.connection import NATS_REQUEST_TIMEOUT_SECONDS, NatsConnection
from tasktap.schemas.fleet import StreamKind, StreamOffset, get_stream_name, make_subject

CONSUMER_INACTIVE_TIMEOUT_SECONDS = 30.0
TIMESTAMP_TOLERANCE_NS = 2000  # The library truncates the server's timestamps to microseconds.
MAX_RECENT_SECONDS = 1e9  # So that an infinite `recent_seconds` converts to an integer.
_UPDATE_OVERHEAD_BYTES = 500


class StreamMessage(NamedTuple):
    stream_kind: StreamKind
    sequence: int
    timestamp_ns: int  # When the server stored it, by the server's clock.
    subject: str
    data: bytes
    is_before_start: bool = False  # It is a run's last summary before the reader's start offset.


class StreamProgress(NamedTuple):
    """The stream has no more messages for this reader up to `sequence`."""

    stream_kind: StreamKind
    sequence: int
    timestamp_ns: int
    missed_count: int | None = 0  # Messages that were deleted unread; None if their number is unknown.
    is_idle: bool = False  # The stream had no later message either.
    created_ns: int = 0  # The `created` time of the stream that `sequence` belongs to; 0 if unknown.


type StreamUpdate = StreamMessage | StreamProgress


class StreamConsumer:
    """Runs in the connection's thread, and passes each message and offset change to `on_update`."""

    def __init__(
        self,
        connection: NatsConnection,
        stream_kind: StreamKind,
        *,
        start_offset: StreamOffset | None,
        recent_seconds: float,
        host: str | None,
        on_update: Callable[[StreamUpdate], None],
    ) -> None:
        """Without `start_offset`, start `recent_seconds` ago. With `host`, read only that host's subjects."""
        self.is_ready = False  # The start offset has been determined.
        self.pending_message_count = 0
        self._connection = connection
        self._stream_kind = stream_kind
        self._stream_name = get_stream_name(stream_kind)
        self._on_update = on_update
        self._recent_seconds = recent_seconds
        self._has_offset = start_offset is not None
        start_offset = start_offset or StreamOffset()
        self._sequence = start_offset.sequence
        self._timestamp_ns = start_offset.timestamp_ns
        self._stream_created_ns = start_offset.created_ns
        self._inactive_timeout_seconds = CONSUMER_INACTIVE_TIMEOUT_SECONDS
        self._filter_subject = None if host is None else f"{make_subject(stream_kind, host)}.*"
        self._scanned_sequence = 0  # No unread message up to this sequence matches `_filter_subject`.
        self._needs_last_summaries = stream_kind == "summaries"
        self._pull_consumer: PullConsumer | None = None
        self._delivered_bytes = 0  # Only the connection's thread writes this.
        self._processed_bytes = 0  # Only the subscriber's thread writes this.

    async def run(self, client: Client) -> None:
        self._pull_consumer = None
        while True:
            await self._connection.retry_call(
                client, self._stream_kind, lambda: self._pull_next_batch(client)
            )
            while self._delivered_bytes - self._processed_bytes > MAX_PULL_BYTES:
                await self._connection.wait_for_notification()

    def mark_processed(self, update: StreamUpdate) -> None:
        """Remove `update` from the backlog, and resume `run` if that takes the backlog below its limit."""
        update_bytes = _estimate_update_bytes(update)
        self._processed_bytes += update_bytes
        backlog_bytes = self._delivered_bytes - self._processed_bytes
        if backlog_bytes <= MAX_PULL_BYTES < backlog_bytes + update_bytes:
            self._connection.notify_coroutines()

    async def _pull_next_batch(self, client: Client) -> None:
        try:
            stream = await client.jsm(timeout=NATS_REQUEST_TIMEOUT_SECONDS).stream_info(self._stream_name)
        except NotFoundError:  # No bridge has created the stream yet, so it will be read from its start.
            self._connection.clear_error(self._stream_kind)
            self._has_offset = True
            self.is_ready = True
            self._move_offset(self._sequence, self._timestamp_ns, is_idle=True)
            await asyncio.sleep(PULL_TIMEOUT_NS / 1e9)
            return
        self._inactive_timeout_seconds = _get_inactive_timeout_seconds(stream.config)
        await self._reconcile_offset(client, stream)
        if self._needs_last_summaries and self._sequence:
            await self._fetch_last_summaries(client)
        if not self.is_ready:
            self._connection.clear_error(self._stream_kind)
        self._needs_last_summaries = False
        self.is_ready = True
        consumer = self._pull_consumer
        self._pull_consumer = None  # It is reused only if this pull succeeds.
        if consumer is None or consumer.is_stale:
            consumer = await self._create_consumer(
                client, deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=self._sequence + 1
            )
        if not await consumer.pull_messages(self._handle_message):
            if stream.state.last_seq > self._sequence and not self._filter_subject:
                return  # The last messages were lost in transit, and no later message has revealed that.
            # `last_seq` takes effect one pull later, because the consumer's replica may lag slightly.
            sequence = max(self._sequence, self._scanned_sequence)
            self._scanned_sequence = stream.state.last_seq
            self._move_offset(sequence, consumer.get_server_time_ns(), is_idle=True)
        self._pull_consumer = consumer
        self.pending_message_count = consumer.pending_message_count

    async def _reconcile_offset(self, client: Client, stream: api.StreamInfo) -> None:
        """Choose the first offset, or correct the offset if the server has deleted or lost messages."""
        state = stream.state
        created_ns = convert_to_unix_ns(stream.created) if stream.created else 0
        if not self._has_offset:
            self._stream_created_ns = created_ns
            await self._choose_start_offset(client, state)
        elif created_ns != self._stream_created_ns:
            is_recreated = await self._is_stream_recreated(client, state, created_ns)
            self._stream_created_ns = created_ns
            if is_recreated:
                self._discard_consumer()
                self._move_offset(max(state.first_seq - 1, 0), created_ns, missed_count=None)
            else:
                self._move_offset(self._sequence, self._timestamp_ns)
        if state.last_seq < self._sequence:
            # The server has lost its newest messages, and will reuse their sequence numbers.
            self._discard_consumer()
            sequence = await self._find_sequence_before(client, self._timestamp_ns)
            self._move_offset(sequence, self._timestamp_ns)
        deleted_count = state.first_seq - 1 - max(self._sequence, self._scanned_sequence)
        if deleted_count > 0:
            missed_count = None if self._filter_subject else deleted_count
            self._move_offset(state.first_seq - 1, self._timestamp_ns, missed_count=missed_count)

    async def _choose_start_offset(self, client: Client, state: api.StreamState) -> None:
        clock_probe = await self._create_consumer(client, deliver_policy=api.DeliverPolicy.NEW)
        recent_ns = int(min(self._recent_seconds, MAX_RECENT_SECONDS) * 1e9)
        start_ns = max(clock_probe.get_server_time_ns() - recent_ns, 0)
        sequence = state.last_seq
        if self._recent_seconds:
            sequence = await self._find_sequence_before(client, start_ns)
        self._move_offset(max(sequence, state.first_seq - 1), start_ns)
        self._has_offset = True

    def _discard_consumer(self) -> None:
        self._pull_consumer = None
        self._scanned_sequence = 0

    async def _is_stream_recreated(self, client: Client, state: api.StreamState, created_ns: int) -> bool:
        """Return True if the stream was deleted and created again after the last message that was read.

        A later `created_ns` does not prove that: before 2.15, a server moves it forward after a restart, an
        update of the stream and another restart. Such a stream still holds messages up to `_timestamp_ns`.
        """
        if not self._sequence or created_ns <= self._timestamp_ns:
            return False
        if not state.messages:
            return True
        sequence = await self._find_sequence_before(client, self._timestamp_ns + TIMESTAMP_TOLERANCE_NS)
        return sequence < state.first_seq

    async def _find_sequence_before(self, client: Client, timestamp_ns: int) -> int:
        """Return the sequence of the last message that was stored before `timestamp_ns`."""
        consumer = await self._create_consumer(
            client,
            deliver_policy=api.DeliverPolicy.BY_START_TIME,
            opt_start_time=datetime.fromtimestamp(timestamp_ns / 1e9, UTC),
        )
        return consumer.preceding_sequence

    async def _fetch_last_summaries(self, client: Client) -> None:
        """Deliver each run's last summary before the offset, to detect hosts that were already silent."""
        has_reached_offset = False

        def handle_summary(sequence: int, timestamp_ns: int, message: Msg) -> None:
            nonlocal has_reached_offset
            if sequence >= self._sequence:
                has_reached_offset = True
            if sequence <= self._sequence:
                self._deliver_message(sequence, timestamp_ns, message, is_before_start=True)

        consumer = await self._create_consumer(
            client,
            deliver_policy=api.DeliverPolicy.LAST_PER_SUBJECT,
            filter_subject=f"{make_subject(self._stream_kind)}.>",
        )
        while consumer.pending_message_count and not has_reached_offset:
            if not await consumer.pull_messages(handle_summary, consumer.pending_message_count):
                break

    async def _create_consumer(self, client: Client, **options: Any) -> PullConsumer:
        config = api.ConsumerConfig(
            ack_policy=api.AckPolicy.NONE,
            filter_subject=self._filter_subject,
            inactive_threshold=self._inactive_timeout_seconds,
            mem_storage=True,
            num_replicas=1,
        )
        return await create_pull_consumer(client, self._stream_name, config.evolve(**options))

    def _handle_message(self, sequence: int, timestamp_ns: int, message: Msg) -> None:
        missed_count = sequence - 1 - self._sequence
        if missed_count > 0 and not self._filter_subject:
            self._move_offset(sequence - 1, self._timestamp_ns, missed_count=missed_count)
        if sequence > self._sequence:
            self._sequence = sequence
            self._timestamp_ns = timestamp_ns
            self._deliver_message(sequence, timestamp_ns, message, is_before_start=False)

    def _deliver_message(
        self, sequence: int, timestamp_ns: int, message: Msg, *, is_before_start: bool
    ) -> None:
        self._deliver_update(
            StreamMessage(
                stream_kind=self._stream_kind,
                sequence=sequence,
                timestamp_ns=timestamp_ns,
                subject=message.subject,
                data=message.data,
                is_before_start=is_before_start,
            )
        )

    def _move_offset(
        self, sequence: int, timestamp_ns: int, *, missed_count: int | None = 0, is_idle: bool = False
    ) -> None:
        self._sequence = sequence
        self._timestamp_ns = timestamp_ns
        self._deliver_update(
            StreamProgress(
                stream_kind=self._stream_kind,
                sequence=sequence,
                timestamp_ns=timestamp_ns,
                missed_count=missed_count,
                is_idle=is_idle,
                created_ns=self._stream_created_ns,
            )
        )

    def _deliver_update(self, update: StreamUpdate) -> None:
        self._delivered_bytes += _estimate_update_bytes(update)
        self._on_update(update)


def _get_inactive_timeout_seconds(config: api.StreamConfig) -> float:
    """Return a consumer's `inactive_threshold`. The server refuses one above the stream's limit."""
    if config.consumer_limits and config.consumer_limits.inactive_threshold:
        return min(config.consumer_limits.inactive_threshold, CONSUMER_INACTIVE_TIMEOUT_SECONDS)
    return CONSUMER_INACTIVE_TIMEOUT_SECONDS


def _estimate_update_bytes(update: StreamUpdate) -> int:
    if isinstance(update, StreamMessage):
        return _UPDATE_OVERHEAD_BYTES + len(update.data)
    return _UPDATE_OVERHEAD_BYTES
