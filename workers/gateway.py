"""The gateway process, which serves subscribers over TCP.

It republishes every message on one port. On the next port it relays subscriber requests, and refuses all
others. Each remote subscriber gets its own connection to the supervisor, which treats it like a local one.
"""

import contextlib
import math
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import zmq
from zmq.auth.thread import ThreadAuthenticator

from tasktap.client.connection import create_subscriber_socket, update_socket_endpoints
from tasktap.net import curve_keys
from tasktap.net.connection_limiter import ConnectionLimiter
from tasktap.net.control_requests import (
    REPLY_TYPE_BY_SUBSCRIBER_REQUEST,
    receive_request,
    requires_subscription,
)
from tasktap.net.gateway_address import GatewayAddress
from tasktap.process.connection import SupervisorConnection
from tasktap.run_directory import CONTROL_SOCKET_NAME, RunDirectory
from tasktap.schemas import control, limits, wire
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.process_messages import GATEWAY_PROCESS_NAME, ChildConfig
from tasktap.schemas.settings import Settings

MAX_REMOTE_SUBSCRIBERS = 64
MAX_QUEUED_REMOTE_REPLIES = 16
MAX_SUBSCRIPTION_BYTES = 1024  # A CURVE handshake must fit too.
MAX_SUBSCRIBER_NAME_CHARACTERS = 64  # The limit of `control.Subscribe.subscriber`.
HANDSHAKE_TIMEOUT_MS = 5000
LEAVE_REQUEST_LINGER_MS = 100
KEY_CHECK_INTERVAL_SECONDS = 1
LINGER_SECONDS = 0.4  # After the end of the run, for plain SUB sockets and reconnecting subscribers.
# The first byte of a frame that an XPUB socket receives. The topic follows it.
_SUBSCRIBE_PREFIX = b"\x01"
_UNSUBSCRIBE_PREFIX = b"\x00"

type ZmqSocket = zmq.Socket[bytes]


@dataclass
class _RemoteSubscriber:
    supervisor_socket: ZmqSocket
    has_received_welcome: bool = False
    pending_reply_types: set[type] = field(default_factory=set)


class _AllowedKeys:
    """Reads the key directory for each connection, so that keys can be added and removed during a run."""

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)
        self._authenticated_keys: set[bytes] = set()  # The authenticator's thread adds to it.
        self._check_deadline = 0.0

    def callback(self, domain: str, key: bytes) -> bool:
        """Return whether `key` may connect. pyzmq's authenticator requires this method name."""
        if key not in self._load_keys():
            return False
        self._authenticated_keys.add(key)
        return True

    def pop_revoked_keys(self) -> set[bytes]:
        """Return the keys that have authenticated, and whose files have been removed since the last check."""
        now = time.monotonic()
        if not self._authenticated_keys or now < self._check_deadline:
            return set()
        self._check_deadline = now + KEY_CHECK_INTERVAL_SECONDS
        revoked_keys = self._authenticated_keys.copy() - self._load_keys()
        self._authenticated_keys.difference_update(revoked_keys)
        return revoked_keys

    def _load_keys(self) -> set[bytes]:
        keys = set()
        for path in self._directory.glob("*.key"):
            with contextlib.suppress(TasktapError):
                keys.add(curve_keys.load_public_key(path))
        return keys


class Gateway:
    def __init__(self, connection: SupervisorConnection, directory: RunDirectory, settings: Settings) -> None:
        self._connection = connection
        self._directory = directory
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._poller = zmq.Poller()
        self._allowed_keys = _AllowedKeys(settings.allow) if settings.allow else None
        if self._allowed_keys:
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve_callback("*", self._allowed_keys)

        self._publisher_socket, self._publisher_limiter = self._bind_tcp_socket(zmq.XPUB, settings)
        self._request_socket, self._request_limiter = self._bind_tcp_socket(zmq.ROUTER, settings)
        self._request_socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._subscribed_topics: set[bytes] = set()
        self._subscriber_by_peer: dict[bytes, _RemoteSubscriber] = {}

        # The gateway's own subscription, from which it republishes.
        self._message_socket = create_subscriber_socket(self._context, topics=())
        self._connected_endpoints: set[str] = set()
        self._leave_deadline = math.inf
        self._control_socket = self._connect_to_supervisor()
        request = control.Subscribe(version=wire.WIRE_FORMAT_VERSION, subscriber=GATEWAY_PROCESS_NAME)
        self._control_socket.send(wire.encode(request))

        self._poller.register(connection.fileno(), zmq.POLLIN)
        for socket in (self._publisher_socket, self._request_socket, self._message_socket):
            self._poller.register(socket, zmq.POLLIN)

    def run(self) -> None:
        """Serve until the supervisor kills this process."""
        timeout_ms = 1000 * KEY_CHECK_INTERVAL_SECONDS if self._allowed_keys else None
        while True:
            ready_sockets = dict(self._poller.poll(timeout_ms))
            if self._connection.fileno() in ready_sockets:
                self._connection.receive_command()
            if self._publisher_socket in ready_sockets:
                # Receive one frame: XPUB drops some frames, so a multipart message may never complete.
                self._handle_subscription_frame(self._publisher_socket.recv())
            if self._message_socket in ready_sockets:
                frames = self._message_socket.recv_multipart(copy=False)
                self._publisher_socket.send_multipart(frames, copy=False)
            if self._control_socket in ready_sockets:
                self._handle_control_reply(control.decode_reply(self._control_socket.recv()))
            for peer, subscriber in list(self._subscriber_by_peer.items()):
                if subscriber.supervisor_socket in ready_sockets:
                    self._relay_reply(peer, subscriber)
            if self._request_socket in ready_sockets:
                self._handle_remote_request()
            if self._allowed_keys and self._allowed_keys.pop_revoked_keys():
                self._disconnect_all_peers()

    def _disconnect_all_peers(self) -> None:
        """ZeroMQ does not expose a connection's key. The peers that are still allowed reconnect."""
        self._request_limiter.disconnect_all()
        self._publisher_limiter.disconnect_all()
        for peer in list(self._subscriber_by_peer):
            self._remove_subscriber(peer)

    def _bind_tcp_socket(self, socket_type: int, settings: Settings) -> tuple[ZmqSocket, ConnectionLimiter]:
        socket = self._context.socket(socket_type)
        is_control = socket_type == zmq.ROUTER
        socket.setsockopt(zmq.MAXMSGSIZE, limits.MAX_REQUEST_BYTES if is_control else MAX_SUBSCRIPTION_BYTES)
        socket.setsockopt(zmq.SNDHWM, MAX_QUEUED_REMOTE_REPLIES if is_control else limits.MAX_QUEUED_MESSAGES)
        socket.setsockopt(zmq.RCVHWM, MAX_QUEUED_REMOTE_REPLIES)
        socket.setsockopt(zmq.HANDSHAKE_IVL, HANDSHAKE_TIMEOUT_MS)
        limiter = ConnectionLimiter(socket)
        if settings.key:
            socket.curve_publickey, socket.curve_secretkey = curve_keys.load_key_pair(settings.key)
            socket.curve_server = True
        address = GatewayAddress.parse(settings.listen or "").resolve_host()
        endpoint = address.configure_socket(socket, is_control=is_control)
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            raise TasktapError(f"cannot listen on {endpoint}: {os.strerror(error.errno or 0)}") from None
        return socket, limiter

    def _connect_to_supervisor(self) -> ZmqSocket:
        socket = self._context.socket(zmq.DEALER)
        socket.setsockopt(zmq.RCVHWM, MAX_QUEUED_REMOTE_REPLIES)
        socket.connect(self._directory.get_socket_address(CONTROL_SOCKET_NAME))
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _handle_subscription_frame(self, frame: bytes) -> None:
        """Subscribe to the workers' messages only while a remote socket is subscribed to some topic."""
        had_topics = bool(self._subscribed_topics)
        if frame.startswith(_SUBSCRIBE_PREFIX):
            self._subscribed_topics.add(frame.removeprefix(_SUBSCRIBE_PREFIX))
        elif frame.startswith(_UNSUBSCRIBE_PREFIX):
            self._subscribed_topics.discard(frame.removeprefix(_UNSUBSCRIBE_PREFIX))
        has_topics = bool(self._subscribed_topics)
        if has_topics != had_topics:
            self._message_socket.setsockopt(zmq.SUBSCRIBE if has_topics else zmq.UNSUBSCRIBE, b"")

    def _handle_control_reply(self, reply: control.ControlReply) -> None:
        if isinstance(reply, control.Welcome | control.Progress):
            update_socket_endpoints(
                self._message_socket, self._directory, self._connected_endpoints, reply.endpoints
            )
        if isinstance(reply, control.Progress) and reply.ended:
            now = time.monotonic()
            self._leave_deadline = min(self._leave_deadline, now + LINGER_SECONDS)
            if now >= self._leave_deadline:
                self._control_socket.send(wire.encode(control.Leave()))

    def _handle_remote_request(self) -> None:
        peer, request, frame = receive_request(self._request_socket)
        if isinstance(request, control.Refused):
            self._refuse_request(peer, request.reason)
        elif isinstance(request, control.Subscribe):
            self._add_subscriber(peer, request)
        elif isinstance(request, control.Leave):
            self._remove_subscriber(peer)
        elif not requires_subscription(request):
            self._refuse_request(peer, "remote clients can only subscribe")
        elif subscriber := self._subscriber_by_peer.get(peer):
            self._relay_request(subscriber, request, frame)
        else:
            self._refuse_request(peer, "subscribe first")

    def _add_subscriber(self, peer: bytes, request: control.Subscribe) -> None:
        if peer in self._subscriber_by_peer:
            self._refuse_request(peer, "subscribed already")
            return
        if len(self._subscriber_by_peer) >= MAX_REMOTE_SUBSCRIBERS:
            self._refuse_request(peer, f"there are {MAX_REMOTE_SUBSCRIBERS} remote subscribers already")
            return
        name = (control.REMOTE_SUBSCRIBER_PREFIX + request.subscriber)[:MAX_SUBSCRIBER_NAME_CHARACTERS]
        subscriber = _RemoteSubscriber(self._connect_to_supervisor())
        self._subscriber_by_peer[peer] = subscriber
        subscriber.supervisor_socket.send(wire.encode(msgspec.structs.replace(request, subscriber=name)))

    def _relay_request(
        self, subscriber: _RemoteSubscriber, request: control.ControlRequest, frame: zmq.Frame
    ) -> None:
        reply_type = REPLY_TYPE_BY_SUBSCRIBER_REQUEST[type(request)]
        if reply_type in subscriber.pending_reply_types:
            return  # Relay one request of each type at a time, so that no flood reaches the supervisor.
        if reply_type is not None:  # An `Ack` is not relayed: a remote subscriber applies no backpressure.
            subscriber.pending_reply_types.add(reply_type)
            subscriber.supervisor_socket.send(wire.encode(request))
        self._request_limiter.record_valid_request(frame)

    def _relay_reply(self, peer: bytes, subscriber: _RemoteSubscriber) -> None:
        frames = subscriber.supervisor_socket.recv_multipart()
        reply = control.decode_reply(frames[0])
        if isinstance(reply, control.Welcome):
            subscriber.has_received_welcome = True
        subscriber.pending_reply_types.discard(type(reply))
        self._send_reply(peer, frames)
        # A refused peer gets no heartbeats, so no failed send would ever detect its disconnect.
        if not subscriber.has_received_welcome:
            self._remove_subscriber(peer)

    def _refuse_request(self, peer: bytes, reason: str) -> None:
        self._send_reply(peer, [wire.encode(control.Refused(reason))])

    def _send_reply(self, peer: bytes, frames: list[bytes]) -> None:
        try:
            self._request_socket.send_multipart([peer, *frames], zmq.DONTWAIT)
        except zmq.Again:
            pass  # The peer's queue is full. It repeats any request whose reply it still needs.
        except zmq.ZMQError:
            self._remove_subscriber(peer)

    def _remove_subscriber(self, peer: bytes) -> None:
        if subscriber := self._subscriber_by_peer.pop(peer, None):
            self._poller.unregister(subscriber.supervisor_socket)
            subscriber.supervisor_socket.send(wire.encode(control.Leave()))
            subscriber.supervisor_socket.close(linger=LEAVE_REQUEST_LINGER_MS)


def main(connection: SupervisorConnection, config: ChildConfig) -> None:
    directory = RunDirectory(Path(os.fsdecode(config.directory)))
    Gateway(connection, directory, config.settings).run()
