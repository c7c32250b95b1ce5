"""Delivery to remote subscribers. Every connection is on loopback."""

import contextlib
import signal
import socket

import msgspec
import pytest
import zmq

import tasktap
from tasktap.net import connection_limiter
from tasktap.workers.gateway import MAX_REMOTE_SUBSCRIBERS

from support.cli_processes import (
    SubscriptionDigest,
    find_free_port_pair,
    get_process_status,
    list_session_pids,
    run_baseline,
    run_tasktap,
    signal_child,
    strip_log,
    wait_until,
)
from support.peers import (
    LARGE_WORKLOAD,
    LARGE_WORKLOAD_TASK_COUNT,
    LOW_RATE_SOURCE,
    DeliveryCounter,
    connect_raw_peer,
    connect_zmq_socket,
    count_published_tasks,
    encode_control_request,
    encode_subscribe_request,
    make_tcp_address,
    read_subscriber_counts,
    read_until_channel_closes,
    read_until_eof,
    send_and_receive_reply,
    start_gateway,
    start_subscriber_process,
    suspend_process,
)

SHORT_SOURCE = "synthetic:devices=2,tasks=3000,subtasks=2,subtask_every=7"


def read_first_batch(address, **options):
    with tasktap.subscribe(address, **options) as events:
        return next(event for event in events if isinstance(event, tasktap.TaskBatch))


def test_remote_subscriber_receives_same_rows_as_local_one(run_directory):
    with start_gateway(run_directory, SHORT_SOURCE, "--wait-for=2") as (process, port):
        with (
            tasktap.subscribe(make_tcp_address(port)) as all_devices,
            tasktap.subscribe(make_tcp_address(port), devices=[1]) as one_device,
        ):
            full_digest = SubscriptionDigest(all_devices)
            filtered_digest = SubscriptionDigest(one_device)
        assert process.wait() == 0
    assert full_digest.task_counts == {1: 3000, 2: 3000}
    assert full_digest.channel_digests == run_baseline(run_directory, SHORT_SOURCE).channel_digests
    assert filtered_digest.channel_digests == {2: full_digest.channel_digests[2]}


@pytest.mark.parametrize("history_mb", [4, 600])
def test_suspended_remote_subscriber_blocks_nothing_and_gets_history_or_gap(
    run_directory, get_synthetic_capture, history_mb
):
    arguments = (
        get_synthetic_capture(LARGE_WORKLOAD),
        LOW_RATE_SOURCE,
        "--wait-for=2",
        f"--history-mb={history_mb}",
    )
    with (
        start_gateway(run_directory, *arguments) as (_, port),
        start_subscriber_process(make_tcp_address(port)) as suspended_subscriber,
    ):
        suspend_process(suspended_subscriber.pid)
        with tasktap.subscribe(run_directory) as events:
            local_counts = read_until_channel_closes(events)
        assert local_counts == (LARGE_WORKLOAD_TASK_COUNT, 0, LARGE_WORKLOAD_TASK_COUNT)
        suspended_subscriber.send_signal(signal.SIGCONT)
        delivered_count, lost_count, total_count = read_subscriber_counts(suspended_subscriber)
    assert delivered_count + lost_count == total_count == LARGE_WORKLOAD_TASK_COUNT
    assert (lost_count > 0) == (history_mb == 4)


def test_remote_subscriber_loses_nothing_when_gateway_is_killed(run_directory):
    with (
        start_gateway(run_directory, LOW_RATE_SOURCE) as (process, port),
        tasktap.subscribe(make_tcp_address(port), recent_seconds=3600) as events,
    ):
        counter = DeliveryCounter()
        for _ in range(3):
            pid = signal_child(run_directory, "gateway", signal.SIGKILL)
            wait_until(lambda pid=pid: get_process_status(run_directory, "gateway").pid != pid)
            published_count = count_published_tasks(run_directory)
            counter.read_until(
                events, lambda published_count=published_count: counter.delivered[1] > published_count
            )
        process.terminate()
        for event in events:
            counter.add_event(event)
        assert process.wait() == 0
    assert counter.delivered == counter.published


def test_remote_subscriber_detects_replaced_run(run_directory):
    with contextlib.ExitStack() as stack:
        with start_gateway(run_directory, LOW_RATE_SOURCE) as (process, port):
            reconnecting_subscription = stack.enter_context(
                tasktap.subscribe(make_tcp_address(port), reconnect=True)
            )
            plain_subscription = stack.enter_context(tasktap.subscribe(make_tcp_address(port)))
            previous_run_id = tasktap.status(run_directory).run
        wait_until(lambda: not list_session_pids(process))
        with start_gateway(run_directory, LOW_RATE_SOURCE, port=port):
            with pytest.raises(tasktap.RunLost, match="replaced before it ended"):
                list(plain_subscription)
            new_run_event = next(
                event for event in reconnecting_subscription if isinstance(event, tasktap.NewRun)
            )
            assert new_run_event == tasktap.NewRun(
                tasktap.status(run_directory).run, previous_run_id, previous_ended=False
            )
            assert next(reconnecting_subscription) == tasktap.ChannelOpened(1, 0, "synthetic")


def test_plain_sub_socket_receives_its_device_until_channel_closes(run_directory):
    source = "synthetic:devices=11,rate=100000"
    with (
        start_gateway(run_directory, source) as (process, port),
        connect_zmq_socket(zmq.SUB, make_tcp_address(port), subscribe=b"device/1/") as sub_socket,
    ):
        while (message := sub_socket.recv_multipart())[0] == b"device/1/event":
            pass
        topic, header, body = message
        header = msgspec.msgpack.decode(header)
        assert (topic, header["device"], header["version"]) == (b"device/1/tasks", 1, 1)
        assert len(body) > 36 * header["rows"] > 0
        process.terminate()
        while (message := sub_socket.recv_multipart())[0] == b"device/1/tasks":
            pass
        assert msgspec.msgpack.decode(message[2])["type"] == "channel_closed"
        assert process.wait() == 0


def test_remote_subscriber_slots_are_limited_and_freed_on_leave_or_disconnect(run_directory):
    with start_gateway(run_directory, LOW_RATE_SOURCE) as (_, port):
        with contextlib.ExitStack() as stack:
            peers = [
                stack.enter_context(connect_zmq_socket(zmq.DEALER, make_tcp_address(port + 1)))
                for _ in range(MAX_REMOTE_SUBSCRIBERS + 1)
            ]
            for peer in peers:
                request = encode_control_request("subscribe", version=2, subscriber="")
                assert "version 1" in send_and_receive_reply(peer, request)["reason"]
            replies = [
                send_and_receive_reply(peer, encode_subscribe_request(str(number)))
                for number, peer in enumerate(peers)
            ]
            assert [reply["type"] for reply in replies] == ["welcome"] * MAX_REMOTE_SUBSCRIBERS + ["refused"]
            assert read_first_batch(run_directory)
            peers[0].send(encode_control_request("leave"))
            wait_until(
                lambda: send_and_receive_reply(peers[-1], encode_subscribe_request())["type"] == "welcome"
            )
        wait_until(lambda: tasktap.status(run_directory).subscribers == 0)


def test_connections_beyond_limit_are_closed(run_directory):
    with start_gateway(run_directory, LOW_RATE_SOURCE) as (_, port):
        with contextlib.ExitStack() as stack:
            for _ in range(connection_limiter.MAX_CONNECTIONS_PER_PORT):
                stack.enter_context(connect_raw_peer(port, b"SUB"))
            with (
                contextlib.suppress(AssertionError, ConnectionError),
                connect_raw_peer(port, b"SUB") as excess_peer,
            ):
                read_until_eof(excess_peer)
        with connect_zmq_socket(zmq.SUB, make_tcp_address(port), subscribe=b"") as sub_socket:
            assert sub_socket.recv().startswith(b"device/0/")


def test_port_in_use_is_reported(run_directory):
    port = find_free_port_pair()
    with socket.create_server(("127.0.0.1", port + 1)):
        result = run_tasktap("run", SHORT_SOURCE, "--dir", run_directory, f"--listen=tcp://localhost:{port}")
    assert (result.returncode, strip_log(result.stderr).count("\n")) == (1, 1)
    assert f"cannot listen on {make_tcp_address(port + 1)}: Address already in use" in result.stderr
