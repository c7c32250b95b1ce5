"""Authentication of remote subscribers, on loopback or in a private network namespace."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
import zmq

import tasktap
from tasktap.net import curve_keys

from support.cli_processes import (
    TASKTAP_EXECUTABLE,
    find_free_port_pair,
    run_tasktap,
    strip_log,
)
from support.gateway_keys import write_test_keys
from support.peers import (
    LOW_RATE_SOURCE,
    DeliveryCounter,
    connect_zmq_socket,
    count_published_tasks,
    make_tcp_address,
    read_until_eof,
    start_gateway,
)

SHORT_SOURCE = "synthetic:devices=2,tasks=3000,subtasks=2,subtask_every=7"


@pytest.fixture
def key_directory(tmp_path):
    return write_test_keys(tmp_path / "keys")


def make_key_arguments(key_directory):
    return f"--key={key_directory}/gateway.key_secret", f"--allow={key_directory}/allowed"


def read_first_batch(address, **options):
    with tasktap.subscribe(address, **options) as events:
        return next(event for event in events if isinstance(event, tasktap.TaskBatch))


def test_allowed_keys_are_enforced_and_reloaded_during_run(run_directory, key_directory):
    with start_gateway(run_directory, LOW_RATE_SOURCE, *make_key_arguments(key_directory)) as (_, port):

        def read_batch_as(name, server="gateway"):
            return read_first_batch(
                make_tcp_address(port),
                key=key_directory / f"{name}.key_secret",
                server_key=key_directory / f"{server}.key",
            )

        def assert_refused(connect):
            with pytest.raises(
                tasktap.TasktapError, match=f"{make_tcp_address(port)} refused the connection: check your key"
            ):
                connect()

        with connect_zmq_socket(zmq.SUB, make_tcp_address(port), subscribe=b"") as keyless_socket:
            assert read_batch_as("alice").source == "synthetic"
            assert_refused(lambda: read_batch_as("unauthorized"))
            assert_refused(lambda: read_batch_as("alice", server="unauthorized"))
            assert_refused(lambda: read_first_batch(make_tcp_address(port)))
            (key_directory / "allowed" / "damaged.key").write_text("public-key\n")
            (key_directory / "allowed" / "alice.key").unlink()
            (key_directory / "unauthorized.key").rename(key_directory / "allowed" / "unauthorized.key")
            assert read_batch_as("unauthorized").source == "synthetic"
            assert_refused(lambda: read_batch_as("alice"))
            assert not keyless_socket.poll(0)


def test_key_removal_ends_only_that_subscription(run_directory, key_directory):
    (key_directory / "unauthorized.key").rename(key_directory / "allowed" / "unauthorized.key")
    with start_gateway(run_directory, LOW_RATE_SOURCE, *make_key_arguments(key_directory)) as (process, port):
        options = {"server_key": key_directory / "gateway.key", "recent_seconds": 3600}
        with (
            tasktap.subscribe(
                make_tcp_address(port), key=key_directory / "alice.key_secret", **options
            ) as alice,
            tasktap.subscribe(
                make_tcp_address(port), key=key_directory / "unauthorized.key_secret", **options
            ) as unauthorized,
        ):
            (key_directory / "allowed" / "unauthorized.key").unlink()
            with pytest.raises(tasktap.TasktapError, match="refused the connection"):
                list(unauthorized)
            counter = DeliveryCounter()
            published_count = count_published_tasks(run_directory)
            counter.read_until(alice, lambda: counter.delivered[1] > published_count)
            process.terminate()
            for event in alice:
                counter.add_event(event)
    assert counter.delivered == counter.published


def test_publisher_port_requires_allowed_key(run_directory, key_directory):
    def connect_sub_socket_as(name):
        public, secret = curve_keys.load_key_pair(key_directory / f"{name}.key_secret")
        key_options = {"curve_publickey": public, "curve_secretkey": secret}
        return connect_zmq_socket(
            zmq.SUB, make_tcp_address(port), subscribe=b"", curve_serverkey=server_key, **key_options
        )

    server_key = curve_keys.load_public_key(key_directory / "gateway.key")
    with (
        start_gateway(run_directory, LOW_RATE_SOURCE, *make_key_arguments(key_directory)) as (_, port),
        connect_sub_socket_as("unauthorized") as unauthorized,
        connect_sub_socket_as("alice") as alice,
    ):
        # Version 2 of ZeroMQ's protocol had no handshake in which to ask for a key.
        with socket.create_connection(("127.0.0.1", port), 40) as legacy_peer:
            legacy_peer.sendall(b"\xff" + bytes(8) + b"\x7f\x01\x02" + b"\0\0" + b"\0\x01\x01")
            assert b"device" not in read_until_eof(legacy_peer)
        assert {alice.recv_multipart()[0] for _ in range(5)} <= {b"device/0/tasks", b"device/0/event"}
        assert not unauthorized.poll(0)


NON_LOOPBACK_SCRIPT = """
ip link set lo up && ip address add 192.0.2.1/32 dev lo || exit 1
tasktap run synthetic:tasks=500 --wait-for 1 --listen tcp://192.0.2.1:7400 \
    --key gateway.key_secret --allow allowed &
tasktap tail tcp://192.0.2.1:7400 --key alice.key_secret --server-key gateway.key
wait $!
"""


def test_run_and_tail_work_on_non_loopback_address(run_directory, key_directory):
    unshare_command = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]
    if subprocess.run([*unshare_command, "ip link set lo up"], capture_output=True).returncode:
        pytest.skip("needs permission to create namespaces, and the ip command")
    path = f"{Path(TASKTAP_EXECUTABLE).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "TASKTAP_DIR": str(run_directory)}
    result = subprocess.run(
        [*unshare_command, NON_LOOPBACK_SCRIPT],
        cwd=key_directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (result.returncode, strip_log(result.stderr), len(result.stdout.splitlines())) == (0, "", 501)


def test_run_with_invalid_key_file_prints_one_error_line(run_directory, key_directory):
    listen_option = f"--listen={make_tcp_address(find_free_port_pair())}"
    key_options = ["--key=gateway.key", "--allow=allowed"]
    result = run_tasktap(
        "run", SHORT_SOURCE, "--dir", run_directory, listen_option, *key_options, cwd=key_directory
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "contains no secret key" in result.stderr


def test_keygen_writes_private_key_pair_and_never_overwrites(tmp_path):
    stem = tmp_path / "new directory" / "host.a"
    public, secret = map(Path, run_tasktap("keygen", stem, umask=0).stdout.splitlines())
    assert (public.name, secret.name) == ("host.a.key", "host.a.key_secret")
    assert secret.stat().st_mode & 0o777 == 0o600
    assert public.stat().st_mode & 0o777 == 0o644
    key_pair = curve_keys.load_key_pair(secret)
    assert key_pair[0] == curve_keys.load_public_key(public)
    assert key_pair[1] not in public.read_bytes()
    second_result = run_tasktap("keygen", stem)
    assert (second_result.returncode, curve_keys.load_key_pair(secret)) == (1, key_pair)
    assert "exists already" in second_result.stderr
