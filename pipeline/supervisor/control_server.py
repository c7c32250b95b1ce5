"""The supervisor's end of the control socket, and its state of each subscriber."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import zmq

from tasktap.net.control_requests import receive_request, requires_subscription
from tasktap.run_directory import CONTROL_SOCKET_NAME, RunDirectory
from tasktap.schemas import control, limits, wire
from tasktap.schemas.process_messages import (
    GATEWAY_PROCESS_NAME,
    HISTORY_READER_PROCESS_NAMES,
    WATCHER_PROCESS_NAME,
)
from tasktap.shm.memory import BytesLike
from tasktap.supervisor.run_log import logger

MAX_REQUESTS_PER_POLL = 64  # So that a flood of requests cannot starve the supervisor's other work.


def create_control_socket(
    zmq_context: zmq.Context[zmq.Socket[bytes]], directory: RunDirectory
) -> zmq.Socket[bytes]:
    socket = zmq_context.socket(zmq.ROUTER)
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)  # A send to a disconnected peer raises, which detects it.
    socket.setsockopt(zmq.SNDHWM, limits.MAX_QUEUED_REPLIES)
    socket.setsockopt(zmq.RCVHWM, limits.MAX_QUEUED_REPLIES)
    socket.setsockopt(zmq.MAXMSGSIZE, limits.MAX_REQUEST_BYTES)
    directory.bind_socket(socket, CONTROL_SOCKET_NAME)
    return socket


@dataclass(kw_only=True)
class SubscriberState:
    devices: frozenset[int] | None  # None selects every device.
    is_waited_for: bool  # Whether it applies backpressure.
    is_observer: bool = False  # An observer may slow down a capture, but never a live channel.
    acknowledged_by_channel: dict[int, int] = field(default_factory=dict)  # Least recently updated first.


class ControlServer:
    """A peer is one ZeroMQ connection. A subscriber has a name, which it keeps when it reconnects."""

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        *,
        required_subscriber_count: int,
        observer_names: Collection[str],
        expected_subscribers: Sequence[str],
    ) -> None:
        """Reading starts after `required_subscriber_count` subscribers. The local ones apply backpressure."""
        self.socket = socket
        self.missing_subscriber_count = required_subscriber_count
        self.has_lost_waited_for_subscriber = False  # The lifecycle resets it.
        self._subscriber_name_by_peer: dict[bytes, str] = {}
        # These keep their state while they are disconnected, such as an observer during its restart.
        self._persistent_names = {*observer_names, *expected_subscribers}
        self._subscriber_by_name = {
            name: SubscriberState(
                devices=None, is_waited_for=name != WATCHER_PROCESS_NAME, is_observer=name in observer_names
            )
            for name in self._persistent_names
        }
        self._has_run_ended = False

    def __len__(self) -> int:
        """Count the subscribers. The gateway counts only after the end, until it has relayed everything."""
        subscriber_count = len(self._subscriber_by_name)
        if GATEWAY_PROCESS_NAME in self._subscriber_by_name and not self._has_run_ended:
            subscriber_count -= 1
        return subscriber_count

    def __contains__(self, name: str) -> bool:
        return name in self._subscriber_by_name

    @property
    def has_waited_for_subscriber(self) -> bool:
        return any(subscriber.is_waited_for for subscriber in self._subscriber_by_name.values())

    @property
    def has_observers(self) -> bool:
        return any(subscriber.is_observer for subscriber in self._subscriber_by_name.values())

    def receive_requests(self) -> Iterator[tuple[bytes, control.ControlRequest]]:
        """Yield the queued valid requests with their peers, and refuse the invalid ones."""
        for _ in range(MAX_REQUESTS_PER_POLL):
            try:
                peer, request, _ = receive_request(self.socket)
            except zmq.Again:
                return
            if isinstance(request, control.Refused):
                self.send_reply(peer, request)
            elif requires_subscription(request) and peer not in self._subscriber_name_by_peer:
                self.send_reply(peer, control.Refused("subscribe first"))
            else:
                yield peer, request

    def add_subscriber(self, peer: bytes, request: control.Subscribe) -> SubscriberState | None:
        """Register `peer` and return its state, or send a refusal and return None."""
        name = request.subscriber
        if refusal_reason := self._get_refusal_reason(peer, request):
            self.send_reply(peer, control.Refused(refusal_reason))
            logger.warning("refused the subscriber %s: %s", name, refusal_reason)
            return None
        if name not in self._subscriber_by_name:
            is_required = self.missing_subscriber_count > 0 and name != GATEWAY_PROCESS_NAME
            if is_required:
                self.missing_subscriber_count -= 1
            self._subscriber_by_name[name] = SubscriberState(
                devices=None if request.devices is None else frozenset(request.devices),
                is_waited_for=is_required and not name.startswith(control.REMOTE_SUBSCRIBER_PREFIX),
            )
        if name == GATEWAY_PROCESS_NAME:
            self._persistent_names.add(name)  # If it exits near the end, its subscribers can still reconnect.
        self._subscriber_name_by_peer[peer] = name
        logger.debug("subscriber %s connected", name)
        return self._subscriber_by_name[name]

    def record_acknowledgement(self, peer: bytes, ack: control.Ack) -> None:
        subscriber = self._subscriber_by_name[self._subscriber_name_by_peer[peer]]
        acknowledged_by_channel = subscriber.acknowledged_by_channel
        previous_number = acknowledged_by_channel.pop(ack.channel, 0)
        acknowledged_by_channel[ack.channel] = max(ack.number, previous_number)
        if len(acknowledged_by_channel) > limits.MAX_CLOSED_CHANNELS:
            del acknowledged_by_channel[next(iter(acknowledged_by_channel))]

    def get_first_needed_message(self, channel: int, device: int | None, is_live: bool) -> int | None:
        """Return the lowest acknowledgement of the subscribers that apply backpressure to `channel`."""
        message_numbers = [
            subscriber.acknowledged_by_channel.get(channel, 0)
            for subscriber in self._subscriber_by_name.values()
            if subscriber.is_waited_for
            and not (is_live and subscriber.is_observer)
            and (subscriber.devices is None or device in subscriber.devices)
        ]
        return min(message_numbers, default=None)

    def remove_peer(self, peer: bytes, *, is_permanent: bool) -> None:
        """Remove `peer`, and its subscriber unless that has another peer or is expected to reconnect."""
        name = self._subscriber_name_by_peer.pop(peer, None)
        if name is None or name in self._subscriber_name_by_peer.values():
            return
        if is_permanent or name not in self._persistent_names:
            self.remove_subscriber(name)

    def remove_subscriber(self, name: str) -> None:
        self._persistent_names.discard(name)
        self._subscriber_name_by_peer = {
            peer: peer_name for peer, peer_name in self._subscriber_name_by_peer.items() if peer_name != name
        }
        subscriber = self._subscriber_by_name.pop(name, None)
        if subscriber and subscriber.is_waited_for:
            self.has_lost_waited_for_subscriber = True

    def stop_waiting_for_subscribers(self) -> None:
        for subscriber in self._subscriber_by_name.values():
            subscriber.is_waited_for = False
        self.has_lost_waited_for_subscriber = True

    def send_reply(self, peer: bytes, reply: control.ControlReply, frames: Sequence[BytesLike] = ()) -> None:
        try:
            self.socket.send_multipart([peer, wire.encode(reply), *frames], zmq.DONTWAIT)
        except zmq.Again:
            pass  # The peer's queue is full. It repeats any request whose reply it still needs.
        except zmq.ZMQError:
            self.remove_peer(peer, is_permanent=False)

    def is_history_reader(self, peer: bytes) -> bool:
        return self._subscriber_name_by_peer.get(peer) in HISTORY_READER_PROCESS_NAMES

    def broadcast_progress(self, make_progress: Callable[[], control.Progress], *, has_changed: bool) -> None:
        """Send `Progress`. Unless `has_changed`, skip the history readers, which get it with each report."""
        peers = [
            peer for peer in self._subscriber_name_by_peer if has_changed or not self.is_history_reader(peer)
        ]
        if peers or has_changed:
            progress = make_progress()
            self._has_run_ended = progress.ended
            for peer in peers:
                self.send_reply(peer, progress)

    def _get_refusal_reason(self, peer: bytes, request: control.Subscribe) -> str | None:
        if request.version != wire.WIRE_FORMAT_VERSION:
            return (
                f"the supervisor speaks version {wire.WIRE_FORMAT_VERSION} of the wire format, "
                f"not {request.version}"
            )
        if len(self._subscriber_name_by_peer) >= limits.MAX_SUBSCRIBERS:
            return f"there are {limits.MAX_SUBSCRIBERS} subscribers already"
        if peer in self._subscriber_name_by_peer:
            return "subscribed already"
        return None
