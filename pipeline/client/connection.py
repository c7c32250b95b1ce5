"""The sockets of one connection to a supervisor, either local or through its gateway."""

import contextlib
import os
import struct
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import msgspec
import zmq

from tasktap.net.curve_keys import load_key_pair, load_public_key
from tasktap.net.gateway_address import GatewayAddress
from tasktap.run_directory import CONTROL_SOCKET_NAME, RunDirectory, resolve_run_directory
from tasktap.schemas import control, limits
from tasktap.schemas.errors import TasktapError
lazy from tasktap.client.transport import ReceivedMessage
lazy from tasktap.schemas import wire

type ZmqSocket = zmq.Socket[bytes]
type PathLike = str | os.PathLike[str]

_POLLIN = int(zmq.POLLIN)
_DISCONNECT_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED
_REJECTION_EVENTS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
# The control socket must not reconnect, because it could reach another run. Disabling reconnection would
# discard unread replies, so the interval is effectively infinite instead.
_CONTROL_RECONNECT_INTERVAL_MS = 10**9
_MAX_QUEUED_REPLIES = 4096
_FLUSH_TIMEOUT_MS = 200
# A worker restarts within a few of these intervals.
_MIN_SUBSCRIBER_RECONNECT_INTERVAL_MS = 20
_MAX_SUBSCRIBER_RECONNECT_INTERVAL_MS = 250


class CurveClientKeys(NamedTuple):
    public_key: bytes
    secret_key: bytes
    server_key: bytes


@dataclass(frozen=True)
class GatewayTarget:
    address: GatewayAddress
    curve_keys: CurveClientKeys | None

    def __str__(self) -> str:
        return f"tcp://{self.address.host}:{self.address.port}"

    def connect_socket(self, socket: ZmqSocket, *, is_control: bool) -> None:
        if self.curve_keys:
            socket.curve_publickey = self.curve_keys.public_key
            socket.curve_secretkey = self.curve_keys.secret_key
            socket.curve_serverkey = self.curve_keys.server_key
        try:
            socket.connect(self.address.configure_socket(socket, is_control=is_control))
        except zmq.ZMQError as error:
            raise TasktapError(f"cannot connect to {self}: {os.strerror(error.errno or 0)}") from None


def resolve_target(
    where: PathLike | None, key: PathLike | None = None, server_key: PathLike | None = None
) -> Path | GatewayTarget:
    """Return the run directory or the gateway that `where` names. The arguments are those of `subscribe`."""
    if not (isinstance(where, str) and "://" in where):
        return resolve_run_directory(where)
    if (key is None) != (server_key is None):
        raise TasktapError("give both your own key and the server's, or neither")
    curve_keys = None
    if key and server_key:
        public_key, secret_key = load_key_pair(key)
        curve_keys = CurveClientKeys(
            public_key=public_key, secret_key=secret_key, server_key=load_public_key(server_key)
        )
    return GatewayTarget(GatewayAddress.parse(where), curve_keys)


class ClientConnectionState(Enum):
    CONNECTING = auto()
    CONNECTED = auto()
    DISCONNECTED = auto()
    REJECTED = auto()  # A peer is listening, but the ZeroMQ handshake failed.

    @property
    def is_terminal(self) -> bool:
        return self in (ClientConnectionState.DISCONNECTED, ClientConnectionState.REJECTED)


class ClientConnection:
    """One connection attempt. After a terminal state, the caller closes it and creates another."""

    def __init__(self, target: Path | GatewayTarget, topics: Iterable[bytes] = ()) -> None:
        """Raise FileNotFoundError if `target` is a run directory that no supervisor has used."""
        self._run_directory = RunDirectory(target) if isinstance(target, Path) else None
        self._connected_endpoints: set[str] = set()
        self._state = ClientConnectionState.CONNECTING
        context = zmq.Context()
        context.setsockopt(zmq.LINGER, 0)
        self.message_socket = create_subscriber_socket(context, topics)
        self.control_socket: ZmqSocket = context.socket(zmq.DEALER)
        self.control_socket.setsockopt(zmq.RECONNECT_IVL, _CONTROL_RECONNECT_INTERVAL_MS)
        self.control_socket.setsockopt(zmq.RCVHWM, _MAX_QUEUED_REPLIES)
        # With no limit on the send queue, a send fails only if the peer has disconnected.
        self.control_socket.setsockopt(zmq.SNDHWM, 0)
        monitored_events = zmq.EVENT_HANDSHAKE_SUCCEEDED | _REJECTION_EVENTS | _DISCONNECT_EVENTS
        self.monitor_socket: ZmqSocket = self.control_socket.get_monitor_socket(monitored_events)
        # A context that is garbage-collected in a cycle with its sockets would block forever.
        sockets = (self.message_socket, self.control_socket, self.monitor_socket)
        self._finalizer = weakref.finalize(self, _release_resources, context, sockets, self._run_directory)
        self._finalizer.atexit = False
        try:
            if isinstance(target, GatewayTarget):
                target.connect_socket(self.control_socket, is_control=True)
                target.connect_socket(self.message_socket, is_control=False)
            elif self._run_directory:
                self.control_socket.connect(self._run_directory.get_socket_address(CONTROL_SOCKET_NAME))
        except TasktapError:
            self.close()
            raise

    def poll_state(self) -> ClientConnectionState:
        while not self._state.is_terminal and is_socket_readable(self.monitor_socket):
            (event,) = struct.unpack_from("=H", self.monitor_socket.recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._state = ClientConnectionState.CONNECTED
            elif event & _DISCONNECT_EVENTS:
                self._state = ClientConnectionState.DISCONNECTED
            else:
                self._state = ClientConnectionState.REJECTED
        return self._state

    def update_endpoints(self, endpoints: list[str]) -> None:
        """Connect `message_socket` to the publishers in `endpoints`. A gateway does that for its clients."""
        if self._run_directory:
            update_socket_endpoints(
                self.message_socket, self._run_directory, self._connected_endpoints, endpoints
            )

    def send_request(self, request: control.ControlRequest) -> None:
        try:
            self.control_socket.send(msgspec.msgpack.encode(request), zmq.DONTWAIT)
        except zmq.Again:
            self._state = ClientConnectionState.DISCONNECTED

    def receive_reply(self) -> tuple[control.ControlReply, list[bytes]] | None:
        """Return the next reply and the frames that follow it, or None if none is queued."""
        while is_socket_readable(self.control_socket):
            encoded_reply, *frames = self.control_socket.recv_multipart()
            with contextlib.suppress(msgspec.ValidationError):  # A later release may add reply types.
                return control.decode_reply(encoded_reply), frames
        return None

    def receive_message(self) -> ReceivedMessage | None:
        """Return the next published message, or None if none is queued."""
        if not is_socket_readable(self.message_socket):
            return None
        self.message_socket.recv()  # Discard the topic.
        header = wire.decode_header(self.message_socket.recv())
        body = self.message_socket.recv(copy=False).buffer
        return ReceivedMessage(header, body, is_oldest_available=False)

    def close(self, *, flush: bool = False) -> None:
        """With `flush`, wait up to `_FLUSH_TIMEOUT_MS` for queued requests to be sent."""
        self.control_socket.disable_monitor()
        should_flush = flush and self._state is ClientConnectionState.CONNECTED
        self.control_socket.close(linger=_FLUSH_TIMEOUT_MS if should_flush else 0)
        self._finalizer()


def _release_resources(
    context: zmq.Context[ZmqSocket], sockets: Iterable[ZmqSocket], run_directory: RunDirectory | None
) -> None:
    for socket in sockets:
        socket.close(linger=0)
    context.term()
    if run_directory:
        run_directory.close()


def is_socket_readable(socket: ZmqSocket) -> bool:
    return bool(zmq.zmq_poll([(socket, _POLLIN)], 0))  # This is faster than reading `zmq.EVENTS`.


def create_subscriber_socket(context: zmq.Context[ZmqSocket], topics: Iterable[bytes]) -> ZmqSocket:
    socket = context.socket(zmq.SUB)
    socket.setsockopt(zmq.RCVHWM, limits.MAX_QUEUED_MESSAGES)
    socket.setsockopt(zmq.RECONNECT_IVL, _MIN_SUBSCRIBER_RECONNECT_INTERVAL_MS)
    socket.setsockopt(zmq.RECONNECT_IVL_MAX, _MAX_SUBSCRIBER_RECONNECT_INTERVAL_MS)
    for topic in topics:
        socket.setsockopt(zmq.SUBSCRIBE, topic)
    return socket


def update_socket_endpoints(
    socket: ZmqSocket, directory: RunDirectory, connected: set[str], requested: list[str]
) -> None:
    """Connect and disconnect `socket`, updating `connected`, until its endpoints are those in `requested`."""
    for endpoint in connected.difference(requested):
        socket.disconnect(directory.get_socket_address(endpoint))
        connected.remove(endpoint)
    for endpoint in set(requested) - connected:
        socket.connect(directory.get_socket_address(endpoint))
        connected.add(endpoint)
