"""Malformed and excessive control requests, sent directly and through the gateway."""

import os
import pickle
import random

import pytest
import zmq

import tasktap

from support.cli_processes import wait_until
from support.peers import (
    LOW_RATE_SOURCE,
    DeliveryCounter,
    connect_zmq_socket,
    count_published_tasks,
    encode_control_request,
    encode_subscribe_request,
    get_control_address,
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


class UnpickleDetector:
    """Creates the directory `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("is_remote", [False, True])
def test_malformed_requests_are_refused_without_unpickling_or_loss(shared_gateway, tmp_path, is_remote):
    run_directory, port = shared_gateway
    rng = random.Random(1)
    messages = [
        [pickle.dumps(UnpickleDetector(tmp_path / "unpickled"))],
        [b""],
        [b"", encode_subscribe_request()],
        [b"x"] * 5000,
        [b"\x81\xa1x" + b"\x91" * 60_000],  # Nested too deeply for any stack.
        [b"\x81\xa1x\xdd\xff\xff\xff\xff"],  # An array that claims four billion items.
        [b"\x81\xa4type\xa2\xff\xfe"],
        [encode_control_request("shut_down")],
        [encode_control_request("fetch", channel=-1, number=2**63)],
        [encode_control_request("ack", channel=1, number=0)],
        [encode_control_request("subscribe", version=1, subscriber="x" * 65)],
        [encode_control_request("subscribe", version=1, subscriber="", devices=[0] * 5000)],
        [encode_control_request("scale", workers="many")],
        *([rng.randbytes(rng.randrange(1, 200))] for _ in range(300)),
    ]
    with tasktap.subscribe(run_directory, recent_seconds=3600) as events:
        address = make_tcp_address(port + 1) if is_remote else get_control_address(run_directory)
        for message_group in (messages[:4], messages[4:5], messages[5:]):
            with connect_zmq_socket(zmq.DEALER, address) as peer:
                assert {send_and_receive_reply(peer, *frames)["type"] for frames in message_group} == {
                    "refused"
                }
        with (
            connect_zmq_socket(zmq.DEALER, address) as peer,
            peer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as disconnect_monitor,
        ):
            peer.send(bytes(64 * 1024 + 1))
            assert disconnect_monitor.poll(40_000)
            peer.disable_monitor()
        with connect_zmq_socket(zmq.DEALER, address) as peer:
            send_and_receive_reply(peer, encode_subscribe_request())
            peer.send(encode_control_request("ack", channel=2**62, number=2**62))
            for channel in (0, 1, 2**62):
                request = encode_control_request("fetch", channel=channel, number=2**62)
                assert send_and_receive_reply(peer, request)["type"] == "fetched"
        counter = DeliveryCounter()
        published_count = count_published_tasks(run_directory)
        counter.read_until(events, lambda: counter.delivered[1] > published_count)
        assert not counter.lost.total()
        assert not any(process.restarts for process in tasktap.status(run_directory).processes)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("is_remote", [False, True])
def test_unread_replies_use_bounded_memory(run_directory, is_remote):
    with start_gateway(run_directory, "synthetic:rate=200000") as (_, port):
        wait_until(lambda: count_published_tasks(run_directory) > 30_000)  # So that each reply is 1 MB.
        processes = tasktap.status(run_directory).processes
        pids = [process.pid for process in processes if process.role in ("supervisor", "gateway")]
        initial_peak_kb = sum(map(get_peak_rss_kb, pids))
        address = make_tcp_address(port + 1) if is_remote else get_control_address(run_directory)
        with connect_zmq_socket(zmq.DEALER, address, rcvhwm=1) as peer:
            send_and_receive_reply(peer, encode_subscribe_request())
            for _ in range(1000):
                peer.send(encode_control_request("fetch", channel=1, number=0))
            assert tasktap.status(run_directory).subscribers == 1
            peer.send(encode_control_request("leave"))
            wait_until(lambda: tasktap.status(run_directory).subscribers == 0)
        assert sum(map(get_peak_rss_kb, pids)) - initial_peak_kb < 250_000
