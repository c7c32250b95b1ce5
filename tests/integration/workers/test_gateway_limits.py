"""The gateway's limits on requests, subscribers and connections. Every connection is on loopback."""

import contextlib

import pytest
import zmq

import tasktap
from tasktap.net import connection_limiter

from support.cli_processes import (
    get_process_status,
)
from support.peers import (
    LOW_RATE_SOURCE,
    DeliveryCounter,
    connect_raw_peer,
    connect_zmq_socket,
    count_published_tasks,
    encode_control_request,
    encode_subscribe_request,
    encode_zmtp_frame,
    get_peak_rss_kb,
    make_tcp_address,
    send_and_receive_reply,
    start_gateway,
)


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    """The run directory and the gateway's port of one run that several tests use."""
    run_directory = tmp_path_factory.mktemp("gateway") / "run"
    with start_gateway(run_directory, LOW_RATE_SOURCE) as (_, port):
        yield run_directory, port


def test_remote_scale_and_status_requests_are_refused(shared_gateway):
    run_directory, port = shared_gateway
    with connect_zmq_socket(zmq.DEALER, make_tcp_address(port + 1)) as peer:
        fetch_request = encode_control_request("fetch", channel=1, number=0)
        assert send_and_receive_reply(peer, fetch_request)["reason"] == "subscribe first"
        assert send_and_receive_reply(peer, encode_subscribe_request("gateway"))["waited_for"] is False
        for forbidden_request in (
            encode_control_request("scale", workers=2),
            encode_control_request("get_status"),
        ):
            assert send_and_receive_reply(peer, forbidden_request) == {
                "type": "refused",
                "reason": "remote clients can only subscribe",
            }
        assert [process.role for process in tasktap.status(run_directory).processes].count("worker") == 1


# By name: the offset from the publisher port, the socket type, and a function that builds each chunk.
FLOODS = {
    "a request with no last frame": (
        1,
        b"DEALER",
        lambda chunk_index: encode_zmtp_frame(bytes(60_000), more=True),
    ),
    "empty frames with no last": (1, b"DEALER", lambda chunk_index: b"\x01\x00" * 30_000),
    "malformed requests": (1, b"DEALER", lambda chunk_index: encode_zmtp_frame(b"\xc1") * 5000),
    "one huge request": (1, b"DEALER", lambda chunk_index: encode_zmtp_frame(bytes(70_000))),
    "a subscription with no last frame": (
        0,
        b"SUB",
        lambda chunk_index: encode_zmtp_frame(bytes(1000), more=True) * 60,
    ),
    "topics": (
        0,
        b"SUB",
        lambda chunk_index: b"".join(
            encode_zmtp_frame((b"\x01%d/%d" % (chunk_index, index)).ljust(1000)) for index in range(60)
        ),
    ),
    "subscriptions inside multipart messages": (
        0,
        b"SUB",
        lambda chunk_index: (encode_zmtp_frame(b"x", more=True) + encode_zmtp_frame(b"\x01")) * 3000,
    ),
}


def test_flooding_peer_is_disconnected_without_affecting_others(shared_gateway):
    run_directory, port = shared_gateway
    with tasktap.subscribe(make_tcp_address(port), recent_seconds=3600) as events:
        pid = get_process_status(run_directory, "gateway").pid
        counter = DeliveryCounter()
        initial_peak_kb = get_peak_rss_kb(pid)
        for name, (port_offset, socket_type, make_chunk) in FLOODS.items():
            with (
                connect_raw_peer(port + port_offset, socket_type) as peer,
                contextlib.suppress(ConnectionError),
            ):
                for number in range(5000):  # 300 MB.
                    peer.sendall(make_chunk(number))
                pytest.fail(f"the gateway did not disconnect the flood {name!r}")
            published_count = count_published_tasks(run_directory)
            counter.read_until(
                events, lambda published_count=published_count: counter.delivered[1] > published_count
            )
        assert not counter.lost.total()
        assert get_peak_rss_kb(pid) - initial_peak_kb < 150_000
        assert get_process_status(run_directory, "gateway").pid == pid


def test_valid_requests_do_not_count_towards_byte_limit(shared_gateway):
    _, port = shared_gateway
    acknowledgement = encode_control_request("ack", channel=1, number=1)
    fetch_request = encode_control_request("fetch", channel=0, number=0)
    with connect_zmq_socket(zmq.DEALER, make_tcp_address(port + 1)) as peer:
        send_and_receive_reply(peer, encode_subscribe_request())
        for _ in range(2 * connection_limiter.MAX_UNACCOUNTED_BYTES // len(acknowledgement) // 500):
            for _ in range(500):
                peer.send(acknowledgement)
            assert send_and_receive_reply(peer, fetch_request)["type"] == "fetched"
