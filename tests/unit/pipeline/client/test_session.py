"""A session and its handshake, against a supervisor that the test scripts."""

import contextlib

import msgspec
import pytest
import zmq

import tasktap
from tasktap.client.handshake import HandshakeState, SubscriberHandshake
from tasktap.schemas import control, wire
from tasktap.schemas.attributes import FIELD_SEPARATOR

from support.batches import EPOCH_NS, make_batch_message, make_rows
from support.cli_processes import wait_until
from support.peers import encode_control_request, get_control_address

RUN_ID = "run"
WELCOME = control.Welcome(
    position=control.SubscriberPosition.from_run_start(RUN_ID), endpoints=[], waited_for=False
)


class FakeSupervisor:
    def __init__(self, socket):
        self._socket = socket
        self._peer = None

    def receive_request(self, poll_client):
        """Call `poll_client`, which must return no result, until a request arrives. Return its type."""

        def has_request():
            assert poll_client() is None
            return self._socket.poll(0)

        wait_until(has_request)
        self._peer, request = self._socket.recv_multipart()
        return msgspec.msgpack.decode(request)["type"]

    def send_frames(self, *frames):
        self._socket.send_multipart([self._peer, *frames])

    def send_reply(self, reply, *frames):
        self.send_frames(wire.encode(reply), *frames)


@pytest.fixture
def supervisor(run_directory):
    (run_directory / "tasktap.sockets").mkdir(parents=True)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger = 0
        socket.bind(get_control_address(run_directory))
        yield FakeSupervisor(socket)


@contextlib.contextmanager
def open_subscription(supervisor, run_directory, **options):
    events = tasktap.subscribe(run_directory, **options)
    assert supervisor.receive_request(lambda: events.receive(0)) == "subscribe"
    supervisor.send_reply(WELCOME)
    with events:
        yield events


def test_handshake_passes_through_its_states_and_leaves_on_disconnect(supervisor, run_directory):
    handshake = SubscriberHandshake(
        run_directory, subscriber_name="test", devices=None, topics=[], recent_seconds=0, timeout_seconds=None
    )
    assert handshake.state is HandshakeState.DISCONNECTED
    assert supervisor.receive_request(lambda: handshake.poll_welcome(has_position=False)) == "subscribe"
    assert handshake.state is HandshakeState.AWAITING_WELCOME
    supervisor.send_reply(WELCOME)
    handshake.accept_welcome(wait_until(lambda: handshake.poll_welcome(has_position=False)))
    assert handshake.state is HandshakeState.SUBSCRIBED
    handshake.disconnect()
    assert handshake.state is HandshakeState.DISCONNECTED
    assert supervisor.receive_request(lambda: None) == "leave"


def test_session_skips_reply_and_event_types_of_later_release(supervisor, run_directory):
    known_event = tasktap.ScaleDownFailed("workers", "test", 1)
    frames = []
    for number, body in enumerate([msgspec.msgpack.encode({"type": "link_down"}), wire.encode(known_event)]):
        header = wire.MessageHeader(
            version=1, run=RUN_ID, channel=0, device=None, source="", number=number, first=0, body="event"
        )
        frames += [b"run/event", wire.encode(header), body]
    with open_subscription(supervisor, run_directory) as events:
        supervisor.send_frames(encode_control_request("weather"))
        supervisor.send_reply(control.Fetched(0), *frames)
        assert next(events) == known_event


def test_published_ns_of_event_queued_by_team_filter_is_from_its_own_header(supervisor, run_directory):
    frames = []
    for number in range(2):
        rows = make_rows([0], [1], type=1)
        type_name = FIELD_SEPARATOR.join(["type", "", "", "", "", "g"])
        header, body = make_batch_message(
            rows, [type_name], number=number, first=number, published_ns=EPOCH_NS + number
        )
        frames += [b"topic", wire.encode(header), body]
    with open_subscription(supervisor, run_directory, team="job:g", snapshot_seconds=60) as events:
        supervisor.receive_request(lambda: events.receive(0))  # The session asks for a snapshot.
        supervisor.send_reply(control.Fetched(1), *frames)
        supervisor.receive_request(lambda: events.receive(0))  # The filter asks for the channel's teams.
        supervisor.send_reply(control.Report(time_ns=0, processes=[], channels=[], teams=[]))
        supervisor.send_reply(control.ChannelTeams(channel=1, teams=["job:g"]))
        received = [(type(events.receive(10)), events.published_ns) for _ in range(3)]
    assert received == [
        (tasktap.TaskBatch, EPOCH_NS),
        (tasktap.Snapshot, 0),
        (tasktap.TaskBatch, EPOCH_NS + 1),
    ]
