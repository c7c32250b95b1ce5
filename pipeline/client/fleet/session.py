"""A session with the fleet. The connection's thread fetches messages, and the caller's decodes them."""

import asyncio
import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Iterator

from nats.aio.client import Client

from tasktap.client.fleet.consumer import StreamConsumer, StreamProgress, StreamUpdate
from tasktap.client.fleet.decoder import FleetMessageDecoder, update_stream_offset
from tasktap.client.fleet.event_filter import FleetEventFilter
from tasktap.client.fleet.event_types import FleetEvent
from tasktap.client.fleet.offset_store import OffsetStore
from tasktap.client.fleet.snapshot import FleetSnapshot
from tasktap.client.timer import Timer, get_timeout_ms
from tasktap.nats.connection import NATS_REQUEST_TIMEOUT_SECONDS, NatsConnection
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.fleet import STREAM_KINDS, StreamKind, StreamOffset, StreamOffsets
from tasktap.schemas.nats import Login, check_team_name

OFFSET_SAVE_INTERVAL_SECONDS = 1.0
FINAL_SAVE_TIMEOUT_SECONDS = 2 * NATS_REQUEST_TIMEOUT_SECONDS
CONNECT_POLL_INTERVAL_SECONDS = 0.02
FIRST_SNAPSHOT_DELAY_SECONDS = 0.1
MIN_READ_SECONDS = 0.02  # Between two snapshots. A local subscription has the same minimum.
MAX_POLL_SECONDS = 0.05  # `poll` must return even if the filter rejects every event of a busy fleet.

logger = logging.getLogger("tasktap")


class FleetSession:
    def __init__(
        self,
        urls: str,
        login: Login,
        event_filter: FleetEventFilter,
        *,
        include_tasks: bool,
        durable_name: str | None,
        recent_seconds: float,
        snapshot_seconds: float | None,
        timeout_seconds: float | None,
    ) -> None:
        if event_filter.team is not None:
            check_team_name("team", event_filter.team)
        client_name = f"tasktap reader {durable_name or ''}".strip()
        self._connection = NatsConnection(urls, login.fill_from_environment(), client_name)
        self.is_finished = False
        self.published_ns = 0  # Of the last event that `poll` returned, by the server's clock.
        self._is_subscribed = False
        self._event_filter = event_filter
        self._recent_seconds = recent_seconds
        self._stream_kinds = [kind for kind in STREAM_KINDS if include_tasks or kind != "tasks"]
        self._offset_store = None if durable_name is None else OffsetStore(self._connection, durable_name)
        # The connection's thread sets these three in `_create_consumers`.
        self._offsets: StreamOffsets = {}
        self._decoder: FleetMessageDecoder
        self._consumers: dict[StreamKind, StreamConsumer] = {}
        self._updates: deque[StreamUpdate] = deque()
        self._wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)  # Readable if there are updates.
        self._decoded_events: Iterator[FleetEvent] = iter(())
        self._connect_timer = Timer(timeout_seconds)
        self._save_timer = Timer(0 if self._offset_store else None)
        self._snapshot_seconds = snapshot_seconds
        self._snapshot_timer = Timer()
        if snapshot_seconds is not None:
            self._snapshot_timer.start(min(snapshot_seconds, FIRST_SNAPSHOT_DELAY_SECONDS))
        self._reserved_read_seconds = 0.0  # The next `poll` postpones the next snapshot by at least this.
        if self._offset_store:
            self._connection.start(self._read_streams, self._offset_store.run)
        else:
            self._connection.start(self._read_streams)

    def __del__(self) -> None:
        if hasattr(self, "_wakeup_fd"):
            os.close(self._wakeup_fd)  # The connection's thread can still write to it after `close`.

    @property
    def connection_error(self) -> str:
        return self._connection.connection_error

    def get_poll_sockets(self) -> list[int]:
        return [self._wakeup_fd] if self._is_subscribed else []

    def get_poll_timeout_ms(self, deadline: float | None = None) -> int:
        if not self._is_subscribed:
            return get_timeout_ms([deadline, time.monotonic() + CONNECT_POLL_INTERVAL_SECONDS])
        return get_timeout_ms([deadline, self._snapshot_timer.deadline, self._save_timer.deadline])

    def advance_handshake(self) -> bool:
        """Return True once the start offset of every stream is known."""
        if self._is_subscribed:
            return True
        if self._consumers and all(consumer.is_ready for consumer in self._consumers.values()):
            self._is_subscribed = True
        elif self._connection.is_authentication_failed or self._connect_timer.is_expired:
            raise TasktapError(f"cannot read the fleet: {self.connection_error}")
        return self._is_subscribed

    def poll(self) -> FleetEvent | None:
        """Return the next event, or None if none is ready. The call acknowledges the previous event."""
        poll_timer = Timer(MAX_POLL_SECONDS)
        if self._reserved_read_seconds:
            # Otherwise a short snapshot interval or a slow caller would leave no time for other events.
            self._snapshot_timer.postpone(self._reserved_read_seconds)
            self._reserved_read_seconds = 0.0
        while not self.is_finished and self.advance_handshake():
            self._decoder.undo_last_event = None
            if self._save_timer.is_expired:
                self._save_offsets()
            if (event := next(self._decoded_events, None)) is not None:
                self.published_ns = self._decoder.published_ns
                return event
            if self._snapshot_timer.is_expired:
                self.published_ns = 0
                return self._take_snapshot()
            if not self._updates:
                with contextlib.suppress(BlockingIOError):
                    os.eventfd_read(self._wakeup_fd)
            # This is checked again, because the signal of an update that has just arrived may be cleared.
            if not self._updates:
                break
            if poll_timer.is_expired:
                os.eventfd_write(self._wakeup_fd, 1)
                break
            update = self._updates.popleft()
            self._consumers[update.stream_kind].mark_processed(update)
            self._decoded_events = self._decoder.decode_update(update)
        return None

    def requeue_last_event(self) -> None:
        """Move the offsets back by one event, so that a durable reader gets it again when it resumes."""
        if self._is_subscribed and self._decoder.undo_last_event:
            self._decoder.undo_last_event()

    def close(self) -> None:
        if self.is_finished:
            return
        self.is_finished = True
        if self._offset_store and self._is_subscribed:
            self._save_offsets()
            if not self._offset_store.wait_until_stored(FINAL_SAVE_TIMEOUT_SECONDS):
                logger.warning(
                    "tasktap: cannot store this reader's offsets, so some events will be delivered again: %s",
                    self.connection_error,
                )
        self._connection.close()

    def _take_snapshot(self) -> FleetSnapshot:
        start_seconds = time.monotonic()
        unread_count = len(self._updates) + self._consumers["summaries"].pending_message_count
        snapshot = self._decoder.host_registry.build_snapshot(unread_count, self.connection_error)
        snapshot = self._event_filter.filter_snapshot(snapshot)
        self._snapshot_timer.start(self._snapshot_seconds)
        self._reserved_read_seconds = max(time.monotonic() - start_seconds, MIN_READ_SECONDS)
        return snapshot

    def _save_offsets(self) -> None:
        assert self._offset_store
        self._offset_store.set_offsets(self._decoder.get_resume_offsets())
        self._save_timer.start(OFFSET_SAVE_INTERVAL_SECONDS)

    # The remaining methods run in the connection's thread.

    async def _read_streams(self, client: Client) -> None:
        if not self._consumers:
            await self._create_consumers(client)
        await asyncio.gather(*(consumer.run(client) for consumer in self._consumers.values()))

    async def _create_consumers(self, client: Client) -> None:
        if store := self._offset_store:
            self._offsets = await self._connection.retry_call(
                client, "readers", lambda: store.load_offsets(client)
            )
            if not self._recent_seconds:
                # A missing offset may have been lost with the server's storage, so do not skip to now.
                for stream_kind in self._stream_kinds:
                    self._offsets.setdefault(stream_kind, StreamOffset(is_from_start=True))
        # The consumers are created first, because the decoder adds a default for each missing offset.
        consumers = {stream_kind: self._create_consumer(stream_kind) for stream_kind in self._stream_kinds}
        self._decoder = FleetMessageDecoder(self._event_filter, self._stream_kinds, self._offsets)
        self._consumers = consumers

    def _create_consumer(self, stream_kind: StreamKind) -> StreamConsumer:
        # Only tasks are filtered on the server. The detector needs every host's summaries and link events.
        hosts = self._event_filter.hosts or ()
        host = next(iter(hosts)) if stream_kind == "tasks" and len(hosts) == 1 else None
        return StreamConsumer(
            self._connection,
            stream_kind,
            start_offset=self._offsets.get(stream_kind),
            recent_seconds=self._recent_seconds,
            host=host,
            on_update=self._enqueue_update,
        )

    def _enqueue_update(self, update: StreamUpdate) -> None:
        is_starting = not self._consumers[update.stream_kind].is_ready
        if is_starting and isinstance(update, StreamProgress) and update.missed_count == 0:
            # This lets a durable reader that never calls `poll` store its start offset.
            update_stream_offset(self._offsets[update.stream_kind], update)
        self._updates.append(update)
        os.eventfd_write(self._wakeup_fd, 1)
