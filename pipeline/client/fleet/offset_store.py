"""Storage of a durable reader's offsets on the server.

A JetStream consumer stores only a sequence, which is not enough to detect a duplicate payload or to size a
gap after a restart.
"""

import contextlib
import threading

from nats.aio.client import Client
from nats.js.errors import NotFoundError

from tasktap.nats.codec import PayloadCodec
from tasktap.nats.connection import NATS_REQUEST_TIMEOUT_SECONDS, NatsConnection
from tasktap.nats.streams import ensure_stream
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.fleet import StreamOffsets, get_stream_name, make_subject


class OffsetStore:
    """The coroutines run in the connection's thread, and the other methods in the subscriber's."""

    def __init__(self, connection: NatsConnection, durable_name: str) -> None:
        self._connection = connection
        self._subject = make_subject("readers", durable_name)
        self._codec = PayloadCodec()  # For the subscriber's thread only.
        self._latest_payload = b""
        self._stored_payload = b""
        self._stored_condition = threading.Condition()

    def set_offsets(self, offsets: StreamOffsets) -> None:
        """Schedule `offsets` to be stored, in place of any earlier ones that have not been sent."""
        self._latest_payload = self._codec.encode_payload(offsets)
        self._connection.notify_coroutines()

    def wait_until_stored(self, timeout_seconds: float) -> bool:
        with self._stored_condition:
            return self._stored_condition.wait_for(self._is_up_to_date, timeout_seconds)

    async def load_offsets(self, client: Client) -> StreamOffsets:
        await ensure_stream(client, "readers")
        with contextlib.suppress(NotFoundError):
            manager = client.jsm(timeout=NATS_REQUEST_TIMEOUT_SECONDS)
            message = await manager.get_last_msg(get_stream_name("readers"), self._subject)
            return PayloadCodec().decode_payload(message.data or b"", StreamOffsets)
        return {}

    async def run(self, client: Client) -> None:
        await self._connection.retry_call(client, "readers", lambda: ensure_stream(client, "readers"))
        while True:
            while self._is_up_to_date():
                await self._connection.wait_for_notification()
            await self._connection.retry_call(client, "readers", lambda: self._store_offsets(client))

    def _is_up_to_date(self) -> bool:
        return self._stored_payload == self._latest_payload

    async def _store_offsets(self, client: Client) -> None:
        payload = self._latest_payload
        if len(payload) > client.max_payload:
            raise TasktapError(
                f"this reader's offsets take {len(payload)} bytes; raise the server's max_payload"
                f" from {client.max_payload}"
            )
        await client.jetstream(timeout=NATS_REQUEST_TIMEOUT_SECONDS).publish(self._subject, payload)
        with self._stored_condition:
            self._stored_payload = payload
            self._stored_condition.notify_all()
