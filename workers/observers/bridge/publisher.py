"""The coroutine that sends the payloads of one queue to its stream.

One message is in flight at a time. With more, a leader election could store a later message before an earlier
one, which readers would then count as lost. A payload holds many batches, so this costs little throughput.
"""

import time

import msgspec
from nats.aio.client import Client

from tasktap.nats.connection import NATS_REQUEST_TIMEOUT_SECONDS, NatsConnection
from tasktap.nats.streams import ensure_stream
from tasktap.schemas import fleet, wire
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.limits import MIB
from tasktap.schemas.settings import Settings
from tasktap.workers.observers.bridge.payload_queue import PayloadQueue, QueuedPayload

MAX_NATS_MESSAGE_BYTES = MIB // 2  # So that a publish on a slow network completes within its timeout.
MIN_FRAGMENT_DATA_BYTES = 256
# For the NATS header and the fragment's `offset`. A server counts both, and disconnects if they do not fit.
_RESERVED_BYTES = 128


class StreamPublisher:
    def __init__(
        self,
        connection: NatsConnection,
        stream_kind: fleet.StreamKind,
        queue: PayloadQueue,
        *,
        host: str,
        run: str,
        settings: Settings,
    ) -> None:
        self.last_sent_seconds = 0.0  # On the monotonic clock.
        self._connection = connection
        self._stream_kind = stream_kind
        self._queue = queue
        self._host = host
        self._run_id = run
        self._settings = settings
        self._subject = fleet.make_subject(stream_kind, host, run)
        self._max_message_bytes: int | None = None  # None until the stream is known to exist.

    async def run(self, client: Client) -> None:
        self._max_message_bytes = None
        while True:
            while not self._queue.has_committed_payload:
                await self._connection.wait_for_notification()
            await self._connection.retry_call(
                client, self._stream_kind, lambda: self._send_oldest_payload(client)
            )

    async def _send_oldest_payload(self, client: Client) -> None:
        max_message_bytes = self._max_message_bytes
        self._max_message_bytes = None  # If this attempt fails, the stream may have been deleted.
        if max_message_bytes is None:
            max_message_bytes = await self._prepare_stream(client)
        if payload := self._queue.peek_oldest_payload():
            await self._send_payload(client, payload, max_message_bytes)
            self._queue.acknowledge_payload(payload)
        self._max_message_bytes = max_message_bytes
        self.last_sent_seconds = time.monotonic()

    async def _prepare_stream(self, client: Client) -> int:
        """Create the stream if it is missing, and return the size limit of a message in bytes."""
        config = await ensure_stream(
            client,
            self._stream_kind,
            total_mb=self._settings.nats_stream_mb,
            replica_count=self._settings.nats_replicas,
        )
        limits = (client.max_payload, config.max_msg_size or 0, MAX_NATS_MESSAGE_BYTES)
        return min(limit for limit in limits if limit > 0)

    async def _send_payload(self, client: Client, payload: QueuedPayload, max_message_bytes: int) -> None:
        empty_fragment = fleet.Fragment(
            version=1,
            host=self._host,
            run=self._run_id,
            number=payload.number,
            before=payload.preceding_count,
            stored=payload.stored_count,
            is_last=payload.is_last,
            age_ns=time.monotonic_ns() - payload.created_ns,
            size=len(payload.data),
        )
        max_data_bytes = max_message_bytes - len(wire.encode(empty_fragment)) - _RESERVED_BYTES
        if max_data_bytes < MIN_FRAGMENT_DATA_BYTES:
            raise TasktapError(
                f"the server limits a message to {max_message_bytes} bytes; raise its max_payload"
            )
        jetstream = client.jetstream(timeout=NATS_REQUEST_TIMEOUT_SECONDS)
        for offset in range(0, len(payload.data), max_data_bytes):
            data = payload.data[offset : offset + max_data_bytes]
            fragment = msgspec.structs.replace(empty_fragment, offset=offset, data=data)
            message_id = f"{self._run_id}.{payload.number}.{offset}.{len(data)}"
            await jetstream.publish(self._subject, wire.encode(fragment), headers={"Nats-Msg-Id": message_id})
