"""The non-blocking state machine that connects a subscriber and exchanges `Subscribe` for `Welcome`.

    DISCONNECTED -> CONNECTING -> AWAITING_WELCOME -> SUBSCRIBED

A failure in any state, or a call of `disconnect`, leads back to DISCONNECTED.
"""

import time
from enum import Enum, auto
from pathlib import Path

from tasktap.client.connection import ClientConnection, ClientConnectionState, GatewayTarget
from tasktap.client.timer import Timer
from tasktap.schemas import control, wire
from tasktap.schemas.errors import TasktapError

CONNECT_INTERVAL_SECONDS = 0.025  # Between checks for the run directory.
RECONNECT_INTERVAL_SECONDS = 0.1  # After a failed connection, which costs far more than such a check.
ENDED_RUN_RETRY_INTERVAL_SECONDS = 0.25
MAX_HANDSHAKE_REJECTIONS = 3  # A gateway that is killed during a handshake looks like one rejection.
MAX_RECENT_SECONDS = 1e9  # So that the age in nanoseconds fits in 64 bits.


class HandshakeState(Enum):
    DISCONNECTED = auto()  # There is no connection. The next attempt starts when the retry timer expires.
    CONNECTING = auto()  # The sockets exist, and the ZeroMQ handshake is in progress.
    AWAITING_WELCOME = auto()  # `Subscribe` has been sent.
    SUBSCRIBED = auto()


class SubscriberHandshake:
    """Owns the connection of a session, and replaces it after each failure."""

    def __init__(
        self,
        target: Path | GatewayTarget,
        *,
        subscriber_name: str,
        devices: frozenset[int] | None,
        topics: list[bytes],
        recent_seconds: float,
        timeout_seconds: float | None,
    ) -> None:
        self.state = HandshakeState.DISCONNECTED
        self.connection: ClientConnection | None = None  # None exactly in the state DISCONNECTED.
        self.timeout_timer = Timer(timeout_seconds)  # The owner abandons a handshake when this expires.
        self._target = target
        self._subscriber_name = subscriber_name
        self._devices = devices
        self._topics = topics
        self._start_time_seconds = time.monotonic() - min(recent_seconds, MAX_RECENT_SECONDS)
        self._skips_overwritten_history = recent_seconds > 0
        self._retry_timer = Timer(0)
        self._rejection_count = 0

    @property
    def wakeup_deadline(self) -> float | None:
        """The monotonic time at which `poll_welcome` must be called even if no socket is readable."""
        if self.state is HandshakeState.DISCONNECTED:
            return self._retry_timer.deadline
        return self.timeout_timer.deadline

    def poll_welcome(self, *, has_position: bool) -> control.Welcome | None:
        """Advance the handshake. The caller passes a result to `accept_welcome` or calls `decline_welcome`.

        `has_position` is true if the subscriber already has a position in a run.
        """
        if self.state is HandshakeState.DISCONNECTED and self._retry_timer.is_expired:
            self._connect()
        if self.connection is None:
            return None
        connection_state = self.connection.poll_state()
        if self.state is HandshakeState.CONNECTING and connection_state is ClientConnectionState.CONNECTED:
            self.connection.send_request(self._make_subscribe_request(has_position=has_position))
            self.state = HandshakeState.AWAITING_WELCOME
            self._rejection_count = 0
        match self.connection.receive_reply():
            case control.Welcome() as welcome, _:
                return welcome
            case control.Refused() as refusal, _:
                raise TasktapError(refusal.reason)
        if connection_state.is_terminal:
            self._handle_failure(connection_state)
        return None

    def accept_welcome(self, welcome: control.Welcome) -> None:
        assert self.connection
        self.state = HandshakeState.SUBSCRIBED
        self._skips_overwritten_history = False
        self.connection.update_endpoints(welcome.endpoints)

    def decline_welcome(self) -> None:
        """Leave a run that has ended and is waiting for other subscribers, and try again later."""
        self._close_connection(sends_leave=True)
        self._retry_timer.start(ENDED_RUN_RETRY_INTERVAL_SECONDS)

    def disconnect(self) -> None:
        self._close_connection(sends_leave=self.state is HandshakeState.SUBSCRIBED)

    def _connect(self) -> None:
        self._retry_timer.start(CONNECT_INTERVAL_SECONDS)
        try:
            self.connection = ClientConnection(self._target, self._topics)
        except FileNotFoundError:
            return
        self.state = HandshakeState.CONNECTING

    def _make_subscribe_request(self, *, has_position: bool) -> control.Subscribe:
        if has_position:
            # If the run is not the one of the position, the subscriber must get it from its start.
            age_ns = control.SINCE_RUN_START_AGE_NS
        else:
            age_ns = int((time.monotonic() - self._start_time_seconds) * 1e9)
        return control.Subscribe(
            version=wire.WIRE_FORMAT_VERSION,
            subscriber=self._subscriber_name,
            devices=None if self._devices is None else sorted(self._devices),
            age_ns=age_ns,
            only_held=self._skips_overwritten_history,
        )

    def _handle_failure(self, connection_state: ClientConnectionState) -> None:
        self._close_connection(sends_leave=False)
        self._retry_timer.start(RECONNECT_INTERVAL_SECONDS)
        if connection_state is ClientConnectionState.REJECTED:
            self._rejection_count += 1
        if self._rejection_count >= MAX_HANDSHAKE_REJECTIONS and isinstance(self._target, GatewayTarget):
            raise TasktapError(f"{self._target} refused the connection: check your key and the server's")

    def _close_connection(self, *, sends_leave: bool) -> None:
        if self.connection:
            if sends_leave:
                self.connection.send_request(control.Leave())
            self.connection.close(flush=sends_leave)
        self.connection = None
        self.state = HandshakeState.DISCONNECTED
