"""A subscriber's session with one supervisor: it turns messages and control replies into ordered events.

No method blocks, so blocking and asyncio callers share all of it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from tasktap.client.acknowledgements import AckBatcher
from tasktap.client.batch import TaskBatch
from tasktap.client.connection import ClientConnection, ClientConnectionState, GatewayTarget, ZmqSocket
from tasktap.client.event_types import LocalRunEvent
from tasktap.client.handshake import HandshakeState, SubscriberHandshake
from tasktap.client.sequencer import MessageSequencer, SequenceCheck
from tasktap.client.snapshot import Snapshot, build_snapshot
from tasktap.client.team_filter import TeamFilter
from tasktap.client.timer import Timer, get_timeout_ms
from tasktap.client.transport import (
    HistoryTransport,
    MessageTransport,
    ReceivedMessage,
    SharedMemoryTransport,
    ZmqTransport,
)
from tasktap.schemas import control, wire
from tasktap.schemas.errors import RunLost, TasktapError
from tasktap.schemas.events import ChannelClosed, EventMessage, NewRun, decode_event
from tasktap.shm.memory import BytesLike, raise_heap_trim_threshold

REPLY_TIMEOUT_SECONDS = 5.0  # After this, a request is sent again.
CONTROL_POLL_INTERVAL_SECONDS = 0.002  # Between polls of the control socket while messages keep arriving.
GATEWAY_RECONNECT_TIMEOUT_SECONDS = 10.0
_FRAMES_PER_MESSAGE = 3  # A topic, a header and a body.


class _PublishedEvent(NamedTuple):
    event: LocalRunEvent
    published_ns: int


class SubscriberSession:
    def __init__(
        self,
        target: Path | GatewayTarget,
        name: str,
        devices: frozenset[int] | None,
        *,
        recent_seconds: float,
        reconnect: bool,
        timeout_seconds: float | None,
        snapshot_seconds: float | None = None,
        team: str | None = None,
        position: control.SubscriberPosition | None = None,
        on_end: Callable[[], None] = lambda: None,
        history_transport: HistoryTransport | None = None,
        orders_run_events: bool = False,
    ) -> None:
        """Resume from `position`, if given. `on_end` runs while the supervisor still waits for this session.

        With `orders_run_events`, a message from `history_transport` follows every run event that was
        published before it. That costs one request to the supervisor for each message.
        """
        raise_heap_trim_threshold()
        self.sequencer = MessageSequencer(position, devices) if position else None
        self.truncations: tuple[control.HistoryTruncation, ...] = ()  # What `recent_seconds` could not reach.
        self.published_ns = 0  # From the header of the last event that `poll` returned; 0 if it had none.
        self.is_finished = False
        self._target = target
        self._devices = devices
        self._reconnects = reconnect
        self._on_end = on_end
        self._team_filter = None if team is None else TeamFilter(team)
        self._transport: MessageTransport = ZmqTransport()
        if history_transport:
            self._transport = SharedMemoryTransport(history_transport, orders_run_events=orders_run_events)
        self._handshake = SubscriberHandshake(
            target,
            subscriber_name=name,
            devices=devices,
            topics=self._transport.get_topics(devices),
            recent_seconds=recent_seconds,
            timeout_seconds=timeout_seconds,
        )
        self._received_messages: deque[ReceivedMessage] = deque()
        self._ready_events: deque[LocalRunEvent] = deque()
        # No message is processed while an event is ready or queued in the team filter. So at most one
        # undelivered event has a header, and this is that event.
        self._last_published: _PublishedEvent | None = None
        self._is_waited_for = False
        self._acks = AckBatcher()
        self._probed_channel: int | None = None  # See `_handle_empty_fetch`.
        self._snapshot_seconds = snapshot_seconds
        self._deferred_snapshot: Snapshot | None = None
        self._snapshot_timer = Timer(None if snapshot_seconds is None else 0)
        self._control_poll_timer = Timer(0)
        self._fetch_timer = Timer()  # Active while a channel lags behind its head.
        # Active while a `Fetch` or `GetChannelTeams` is unanswered. No message is read during that time.
        self._reply_timer = Timer()

    @property
    def is_subscribed(self) -> bool:
        return self._handshake.state is HandshakeState.SUBSCRIBED

    @property
    def connection_error(self) -> str:
        return "" if self.is_subscribed or self.is_finished else "waiting for the supervisor"

    def requeue_last_event(self) -> None:
        """Do nothing, because the supervisor does not store the position of a subscriber that has left."""

    def get_poll_sockets(self) -> list[ZmqSocket]:
        """Return the sockets to wait on after `poll` has returned None."""
        connection = self._handshake.connection
        if connection is None:
            return []
        sockets = [connection.control_socket, connection.monitor_socket]
        if self.is_subscribed and not self._reply_timer.is_active:
            sockets.append(connection.message_socket)
        return sockets

    def get_poll_timeout_ms(self, deadline: float | None = None) -> int:
        """Return the longest time to wait before calling `poll` again. `deadline` is a monotonic time."""
        if not self.is_subscribed:
            return get_timeout_ms([deadline, self._handshake.wakeup_deadline])
        request_timer = self._reply_timer if self._reply_timer.is_active else self._fetch_timer
        return get_timeout_ms(
            [deadline, request_timer.deadline, self._acks.timer.deadline, self._snapshot_timer.deadline]
        )

    def poll(self) -> LocalRunEvent | None:
        """Return the next event, or None if none is ready. The call acknowledges the previous event."""
        while not self._ready_events and not self.is_finished and self.advance_handshake():
            if self._ready_events:  # The handshake has found a new run.
                break
            connection = self._handshake.connection
            assert connection
            assert self.sequencer
            self._send_due_requests(connection)
            if not self._try_run_step(connection, self.sequencer):
                break
        if not self._ready_events:
            return None
        event = self._ready_events.popleft()
        self.published_ns = 0
        if self._last_published and self._last_published.event is event:
            self.published_ns = self._last_published.published_ns
            self._last_published = None
        return event

    def schedule_snapshot(self, delay_seconds: float) -> None:
        self._snapshot_timer.start(delay_seconds)

    def advance_handshake(self) -> bool:
        """Advance the handshake as far as possible without blocking, and return `is_subscribed`."""
        if self.is_subscribed:
            return True
        if welcome := self._handshake.poll_welcome(has_position=self.sequencer is not None):
            self._handle_welcome(welcome)
        if not self.is_subscribed and self._handshake.timeout_timer.is_expired:
            if self.sequencer:
                raise RunLost(f"lost the connection to {self._target} before its run ended")
            raise TasktapError(f"no supervisor answered at {self._target}")
        return self.is_subscribed

    def close(self) -> None:
        self.is_finished = True
        self._disconnect()

    def _disconnect(self) -> None:
        self._handshake.disconnect()
        self._fetch_timer.cancel()
        self._reply_timer.cancel()
        self._acks.clear()
        self._received_messages.clear()

    def _handle_welcome(self, welcome: control.Welcome) -> None:
        if self.sequencer and self.sequencer.run == welcome.position.run:
            if self.sequencer.has_ended and not self.sequencer.find_lagging_cursor():
                self._handshake.decline_welcome()
                return
            self._acks.acknowledge_cursors(self.sequencer.position.cursors)
        elif self.sequencer and not self._reconnects:
            raise RunLost(f"the run at {self._target} was replaced before it ended")
        else:
            self._start_run(welcome)
        self._is_waited_for = welcome.waited_for
        self._handshake.accept_welcome(welcome)

    def _start_run(self, welcome: control.Welcome) -> None:
        previous = self.sequencer
        self.sequencer = MessageSequencer(welcome.position, self._devices)
        self.truncations = welcome.truncations
        self._probed_channel = None
        if self._team_filter:
            while self._team_filter.unresolved_channel is not None:
                self._ready_events += self._team_filter.cancel_query()
            self._team_filter.start_run(list(welcome.teams))
        if previous:
            self._ready_events.append(
                NewRun(run=self.sequencer.run, previous=previous.run, previous_ended=previous.has_ended)
            )

    def _emit_event(self, event: LocalRunEvent) -> None:
        if self._team_filter:
            self._ready_events += self._team_filter.process_event(event)
        else:
            self._ready_events.append(event)

    def _send_due_requests(self, connection: ClientConnection) -> None:
        if self._acks.timer.is_expired:
            for ack in self._acks.pop_acks():
                connection.send_request(ack)
        if self._snapshot_timer.is_expired:
            connection.send_request(control.GetReport())
            self._snapshot_timer.start(REPLY_TIMEOUT_SECONDS)
        unresolved_channel = self._team_filter.unresolved_channel if self._team_filter else None
        if unresolved_channel is not None and not self._reply_timer.is_active:
            # Reading is suspended until the reply, so unread messages stay in history.
            connection.send_request(control.GetChannelTeams(unresolved_channel))
            self._reply_timer.start(REPLY_TIMEOUT_SECONDS)

    def _try_run_step(self, connection: ClientConnection, sequencer: MessageSequencer) -> bool:
        """Do one unit of work, which may emit an event. Return False if the caller must wait for input."""
        if not self._reply_timer.is_active:
            if not self._received_messages and not self._control_poll_timer.is_expired:
                self._try_receive_message(connection)
            if self._received_messages:
                self._process_next_message(connection, sequencer)
                return True
        self._control_poll_timer.start(CONTROL_POLL_INTERVAL_SECONDS)
        # The state is read before the replies, so that a reply sent just before a disconnect is not missed.
        is_connected = connection.poll_state() is ClientConnectionState.CONNECTED
        if reply_and_frames := connection.receive_reply():
            reply, frames = reply_and_frames
            self._handle_reply(connection, sequencer, reply, frames)
            return True
        if not is_connected:
            self._handle_disconnect(connection, sequencer)
            return True
        if self._reply_timer.is_expired:
            self._reply_timer.cancel()
            return True
        if self._reply_timer.is_active:
            return False
        return self._try_receive_message(connection) or self._try_run_idle_work(connection, sequencer)

    def _try_receive_message(self, connection: ClientConnection) -> bool:
        message = connection.receive_message()
        if message is None:
            return False
        self._received_messages.append(message)
        return True

    def _try_run_idle_work(self, connection: ClientConnection, sequencer: MessageSequencer) -> bool:
        """Do the work that is due when no socket has input. Return False if there is none."""
        if cursor := sequencer.find_lagging_cursor():
            self._fetch_timer.start_if_inactive(self._transport.fetch_delay_seconds)
            if self._fetch_timer.is_expired:
                self._fetch_messages(connection, sequencer, cursor)
            return bool(self._received_messages)
        self._fetch_timer.cancel()
        if sequencer.has_ended:
            self._end_run()
            return True
        self._transport.retain_channels(sequencer.is_channel_selected)
        if self._deferred_snapshot:
            self._emit_snapshot(self._deferred_snapshot)
            self._deferred_snapshot = None
            return True
        heads = self._transport.get_backlogged_heads()
        for head in heads:
            sequencer.update_head(head)
        return bool(heads)

    def _emit_snapshot(self, snapshot: Snapshot) -> None:
        self._snapshot_timer.start(self._snapshot_seconds)
        self._emit_event(snapshot)

    def _process_next_message(self, connection: ClientConnection, sequencer: MessageSequencer) -> None:
        message = self._received_messages[0]
        header = message.header
        match sequencer.check_sequence(header):
            case SequenceCheck.IN_ORDER:
                self._received_messages.popleft()
                self._deliver_message(sequencer, message)
            case SequenceCheck.OUT_OF_ORDER if message.is_oldest_available:
                self._emit_event(sequencer.skip_to_message(header.channel, header.number, header.first))
            case SequenceCheck.OUT_OF_ORDER:
                cursor = sequencer.get_cursor(header.channel)
                assert cursor
                self._fetch_messages(connection, sequencer, cursor)
            case SequenceCheck.DISCARD:
                self._received_messages.popleft()
                is_event = header.run == sequencer.run and header.body == "event"
                if is_event and isinstance(_decode_known_event(message.body), ChannelClosed):
                    # The subscription started just after the channel's last message.
                    sequencer.remove_channel(header.channel)

    def _deliver_message(self, sequencer: MessageSequencer, message: ReceivedMessage) -> None:
        header = message.header
        body = message.body
        event = TaskBatch(header, body) if header.body == "tasks" else _decode_known_event(body)
        closes_channel = isinstance(event, ChannelClosed)
        sequencer.advance_cursor(header, message.message_count, closes_channel=closes_channel)
        if self._is_waited_for:
            next_number = header.number + message.message_count
            self._acks.add_messages(
                header.channel, next_number, message.message_count, is_last=closes_channel
            )
        if event is not None:
            self._last_published = _PublishedEvent(event, header.published_ns)
            self._emit_event(event)

    def _fetch_messages(
        self, connection: ClientConnection, sequencer: MessageSequencer, cursor: control.ChannelCursor
    ) -> None:
        """Obtain the messages from `cursor` on, from the transport or else from the supervisor."""
        if message := self._transport.read_message(cursor):
            self._received_messages.appendleft(message)
            if not self._transport.orders_run_events:
                return
            # Fetch the run's events instead. The reply is queued ahead of `message`.
            run_cursor = sequencer.get_cursor(wire.RUN_CHANNEL)
            assert run_cursor
            cursor = run_cursor
        connection.send_request(control.Fetch(cursor.channel, cursor.number))
        self._reply_timer.start(REPLY_TIMEOUT_SECONDS)

    def _handle_reply(
        self,
        connection: ClientConnection,
        sequencer: MessageSequencer,
        reply: control.ControlReply,
        frames: Sequence[bytes],
    ) -> None:
        team_filter = self._team_filter
        match reply:
            case control.Progress():
                sequencer.update_progress(reply)
                connection.update_endpoints(reply.endpoints)
            case control.Report() if self._transport.defers_snapshots:
                self._deferred_snapshot = build_snapshot(reply, self._devices)
                self._snapshot_timer.cancel()
            case control.Report():
                self._emit_snapshot(build_snapshot(reply, self._devices))
            case control.ChannelTeams() if team_filter and reply.channel == team_filter.unresolved_channel:
                self._reply_timer.cancel()
                self._ready_events += team_filter.resolve_membership(reply)
            case control.Fetched():
                self._reply_timer.cancel()
                self._handle_fetched(connection, sequencer, reply.channel, _decode_fetched_messages(frames))
            case control.Refused():
                raise TasktapError(reply.reason)

    def _handle_fetched(
        self,
        connection: ClientConnection,
        sequencer: MessageSequencer,
        channel: int,
        messages: list[ReceivedMessage],
    ) -> None:
        queued_header = self._received_messages[0].header if self._received_messages else None
        if queued_header and queued_header.channel == channel:
            if not messages or queued_header.number < messages[0].header.number:
                # The queued message is older than all of history, so resuming from it loses less.
                self._mark_next_message_oldest()
                return
        elif not messages:
            self._handle_empty_fetch(connection, sequencer, channel)
        self._received_messages.extendleft(reversed(messages))

    def _handle_empty_fetch(
        self, connection: ClientConnection, sequencer: MessageSequencer, channel: int
    ) -> None:
        """Handle a lagging channel for which the supervisor returned no message.

        Either the supervisor has discarded the channel's history, or the cursor is past its last message.
        One more fetch, of the preceding message, distinguishes these cases.
        """
        cursor = sequencer.find_lagging_cursor()
        if cursor is None or cursor.channel != channel:
            return
        if cursor.number == 0 or self._probed_channel == channel:
            self._emit_event(sequencer.skip_missing_messages(channel))
            return
        self._probed_channel = channel
        self._fetch_messages(connection, sequencer, control.ChannelCursor(channel, number=cursor.number - 1))

    def _mark_next_message_oldest(self) -> None:
        self._received_messages[0] = self._received_messages[0]._replace(is_oldest_available=True)

    def _handle_disconnect(self, connection: ClientConnection, sequencer: MessageSequencer) -> None:
        """Do one step of draining a closed connection: first the queued messages, then gaps for the rest."""
        if isinstance(self._target, GatewayTarget) and not sequencer.has_ended:
            # The gateway may have restarted while the run continues.
            self._disconnect()
            timeout_seconds = None if self._reconnects else GATEWAY_RECONNECT_TIMEOUT_SECONDS
            self._handshake.timeout_timer.start(timeout_seconds)
            return
        self._reply_timer.cancel()
        if self._team_filter and self._team_filter.unresolved_channel is not None:
            self._ready_events += self._team_filter.cancel_query()
        elif self._received_messages or self._try_receive_message(connection):
            self._mark_next_message_oldest()
        elif cursor := sequencer.find_lagging_cursor():
            self._emit_event(sequencer.skip_missing_messages(cursor.channel))
        elif sequencer.has_ended or self._reconnects:
            self._end_run()
        else:
            self.close()
            raise RunLost(f"the supervisor in {self._target} went away before its run ended")

    def _end_run(self) -> None:
        self._on_end()
        self._disconnect()
        self.is_finished = not self._reconnects
        self._handshake.timeout_timer.cancel()


def _decode_fetched_messages(frames: Sequence[bytes]) -> list[ReceivedMessage]:
    headers = frames[1::_FRAMES_PER_MESSAGE]
    bodies = frames[2::_FRAMES_PER_MESSAGE]
    return [
        ReceivedMessage(wire.decode_header(header), body, is_oldest_available=True)
        for header, body in zip(headers, bodies, strict=True)
    ]


def _decode_known_event(body: BytesLike) -> EventMessage | None:
    """Return None for an event type that a later release has added."""
    try:
        event: EventMessage = decode_event(body)
    except msgspec.ValidationError:
        return None
    return event
