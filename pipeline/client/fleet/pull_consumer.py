"""One ephemeral JetStream pull consumer, with the limits that the NATS library does not apply."""

import asyncio
import time
from collections.abc import Callable
from datetime import datetime

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError

from tasktap.nats.connection import NATS_REQUEST_TIMEOUT_SECONDS
from tasktap.schemas.limits import MIB

MAX_PULL_MESSAGES = 512
MAX_PULL_BYTES = 4 * MIB
PULL_TIMEOUT_NS = 5 * 10**8
_REQUEST_TIMEOUT_STATUS = "408"

# The arguments are the stream sequence, the server's timestamp in nanoseconds, and the message.
type MessageHandler = Callable[[int, int, Msg], None]


class PullConsumer:
    def __init__(
        self, client: Client, info: api.ConsumerInfo, *, max_batch_size: int, inactive_timeout_seconds: float
    ) -> None:
        # The stream sequence that precedes the first message of this consumer.
        self.preceding_sequence = info.delivered.stream_seq if info.delivered else 0
        self.pending_message_count = info.num_pending or 0
        self._client = client
        self._max_batch_size = max_batch_size
        self._inactive_timeout_seconds = inactive_timeout_seconds
        self._pull_subject = f"$JS.API.CONSUMER.MSG.NEXT.{info.stream_name}.{info.name}"
        self._server_clock_offset_ns = convert_to_unix_ns(info.created) - time.monotonic_ns()
        self._last_used_seconds = time.monotonic()
        self._received_count = 0

    @property
    def is_stale(self) -> bool:
        """True if the consumer has been unused for so long that the server may delete it."""
        return time.monotonic() - self._last_used_seconds > self._inactive_timeout_seconds / 2

    def get_server_time_ns(self) -> int:
        return self._server_clock_offset_ns + time.monotonic_ns()

    async def pull_messages(self, on_message: MessageHandler, max_count: int = MAX_PULL_MESSAGES) -> int:
        """Call `on_message` for each message of one pull request, and return their number.

        The library's `fetch` is not used, because it has no byte limit and waits for a full batch.
        """
        batch_size = min(max_count, self._max_batch_size)
        initial_count = self._received_count
        completion: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def handle_message(message: Msg) -> None:
            if completion.done():
                return
            if not message.reply:  # This is a status message, which ends the pull.
                headers = message.headers or {}
                description = headers.get("Description", "")
                if headers.get("Status") == _REQUEST_TIMEOUT_STATUS or "MaxBytes" in description:
                    completion.set_result(None)
                else:
                    completion.set_exception(nats.errors.Error(description or "the consumer was deleted"))
                return
            metadata = message.metadata
            if metadata.sequence.consumer != self._received_count + 1:
                completion.set_exception(nats.errors.Error("a message from the server was lost"))
                return
            self._received_count += 1
            self.pending_message_count = metadata.num_pending
            on_message(metadata.sequence.stream, convert_to_unix_ns(metadata.timestamp), message)
            if self._received_count - initial_count == batch_size:
                completion.set_result(None)

        request = {
            "batch": batch_size,
            "max_bytes": MAX_PULL_BYTES + self._client.max_payload,
            "expires": PULL_TIMEOUT_NS,
        }
        inbox = await self._client.subscribe(self._client.new_inbox(), cb=handle_message)
        try:
            await self._client.publish(self._pull_subject, msgspec.json.encode(request), reply=inbox.subject)
            await asyncio.wait_for(completion, NATS_REQUEST_TIMEOUT_SECONDS)
        finally:
            if not self._client.is_closed:
                await inbox.unsubscribe()
        self._last_used_seconds = time.monotonic()
        return self._received_count - initial_count


async def create_pull_consumer(client: Client, stream_name: str, config: api.ConsumerConfig) -> PullConsumer:
    """Create a consumer on the server. `config.inactive_threshold` must be set."""
    assert config.inactive_threshold
    # The library's `add_consumer` discards `max_batch`, in which the server states its limit for a pull.
    request = msgspec.json.encode({"stream_name": stream_name, "config": config.as_dict()})
    subject = f"$JS.API.CONSUMER.CREATE.{stream_name}"
    reply = await client.request(subject, request, NATS_REQUEST_TIMEOUT_SECONDS)
    response = msgspec.json.decode(reply.data)
    if "error" in response:
        raise APIError.from_error(response["error"])
    # This is read first, because `from_response` modifies `response`.
    server_max_batch = response["config"].get("max_batch") or MAX_PULL_MESSAGES
    return PullConsumer(
        client,
        api.ConsumerInfo.from_response(response),
        max_batch_size=min(server_max_batch, MAX_PULL_MESSAGES),
        inactive_timeout_seconds=config.inactive_threshold,
    )


def convert_to_unix_ns(timestamp: datetime) -> int:
    """A `datetime` has microsecond resolution, so rounding to that removes the floating-point error."""
    return round(timestamp.timestamp() * 1e6) * 1000
