"""NATS servers on loopback, a proxy that drops traffic, and a collector of a fleet reader's events."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from collections import defaultdict

import nats
import pytest

import tasktap

from support.cli_processes import SubscriptionDigest, wait_until

CLUSTER_START_ATTEMPTS = 3
CLUSTER_START_TIMEOUT_SECONDS = 15
POLL_INTERVAL_SECONDS = 0.1
_port_counter = itertools.count(1)


def find_free_port():
    """Return a port below the ephemeral range, apart from those of other test processes and gateways."""
    for _ in range(1000):
        port = 10000 + (os.getpid() % 100 * 100 + next(_port_counter)) % 10000
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no free ports")


def find_nats_server():
    if executable := shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin"):
        return executable
    if os.environ.get("CI") == "true":
        pytest.fail("nats-server is not installed")
    pytest.skip("nats-server is not installed")


def require_server_version(*min_version):
    output = subprocess.check_output([find_nats_server(), "--version"], text=True)
    if tuple(map(int, re.findall(r"\d+", output))) < min_version:
        pytest.skip(f"{output.strip()} is older than {'.'.join(map(str, min_version))}")


class NatsServerProcess:
    def __init__(self, directory, config="", jetstream_config=""):
        self.port = find_free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.store_directory = directory / f"store-{self.port}"
        self.config = config
        self.process = None
        self._directory = directory
        self._jetstream_config = jetstream_config

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        config_path = self._directory / f"{self.port}.conf"
        log_path = self._directory / f"{self.port}.log_path"
        base_config = f'listen: "127.0.0.1:{self.port}"\nserver_name: n{self.port}\n'
        base_config += f'jetstream {{ store_dir: "{self.store_directory}"\n{self._jetstream_config} }}'
        config_path.write_text(f"{base_config}\n{self.config}\n")
        with log_path.open("w") as output:
            self.process = subprocess.Popen([find_nats_server(), "-c", config_path], stderr=output)
        wait_until(lambda: self.process.poll() is not None or "Server is ready" in log_path.read_text())
        assert self.process.returncode is None, log_path.read_text()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.process.terminate()
        self.process.wait()
        self.start()

    def publish_messages(self, messages):
        """Store each (subject, payload) in order."""

        async def publish(jetstream):
            for subject, payload in messages:
                await jetstream.publish(subject, payload)

        self.call_jetstream(publish)

    def call_jetstream(self, action):
        """Await `action(jetstream)` on a new connection, and return its result."""

        async def run_action():
            async with await nats.connect(self.url, allow_reconnect=False) as client:
                return await action(client.jetstream(timeout=2))

        return asyncio.run(run_action())

    def get_stream_info(self, stream_kind):
        """Return None until the stream exists and has a leader."""
        with contextlib.suppress(nats.errors.Error):
            return self.call_jetstream(
                lambda jetstream: jetstream.stream_info(f"TASKTAP_{stream_kind.upper()}")
            )

    def add_stream(self, stream_kind, **limits):
        self.call_jetstream(
            lambda jetstream: jetstream.add_stream(
                name=f"TASKTAP_{stream_kind.upper()}", subjects=[f"tasktap.{stream_kind}.>"], **limits
            )
        )

    def get_last_sequence(self, stream_kind):
        info = self.get_stream_info(stream_kind)
        return info.state.last_seq if info else 0

    def get_message(self, stream_kind, sequence):
        return self.call_jetstream(
            lambda jetstream: jetstream.get_msg(f"TASKTAP_{stream_kind.upper()}", sequence)
        )


@contextlib.contextmanager
def start_nats_cluster(directory):
    """Yield three servers that can place a stream with three replicas.

    If nats-server 2.10 elects its metadata leader before all routes are connected, the metadata group can
    permanently have only two peers. Such a cluster is replaced by a new one.
    """
    for _ in range(CLUSTER_START_ATTEMPTS):
        with _start_cluster_servers(directory) as servers:
            error = _wait_for_three_peers(servers[0])
            if error is None:
                yield servers
                return
    raise AssertionError(f"none of {CLUSTER_START_ATTEMPTS} clusters could place 3 replicas: {error!r}")


def _wait_for_three_peers(server):
    """Return None once a stream with three replicas can be created, or the last error at the timeout."""

    async def probe_placement(jetstream):
        await jetstream.add_stream(name="PLACEMENT_PROBE", num_replicas=3)
        await jetstream.delete_stream("PLACEMENT_PROBE")

    deadline = time.monotonic() + CLUSTER_START_TIMEOUT_SECONDS
    while True:
        try:
            return server.call_jetstream(probe_placement)
        except nats.errors.Error as error:
            if time.monotonic() >= deadline:
                return error
        time.sleep(POLL_INTERVAL_SECONDS)


@contextlib.contextmanager
def _start_cluster_servers(directory):
    ports = [find_free_port() for _ in range(3)]
    routes = json.dumps([f"nats://127.0.0.1:{port}" for port in ports])
    with contextlib.ExitStack() as stack:
        configs = (f'cluster {{ name: c, listen: "127.0.0.1:{port}", routes: {routes} }}' for port in ports)
        yield [stack.enter_context(NatsServerProcess(directory, config)) for config in configs]


class LossyTcpProxy:
    """Forwards connections to a server. Traffic is dropped without an error, as on a failed network."""

    def __init__(self, server):
        self._server = server
        self._listener = socket.create_server(("127.0.0.1", find_free_port()))
        self._sockets = []
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"
        self.drops_all_traffic = False
        self.drops_replies = False
        self.bytes_sent = 0

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._close_sockets([self._listener, *self._sockets])

    def restore_traffic(self):
        self._close_sockets(self._sockets.copy())
        self.drops_all_traffic = False
        self.drops_replies = False

    def _close_sockets(self, sockets):
        for open_socket in sockets:
            with contextlib.suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
            open_socket.close()

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                client_socket = self._listener.accept()[0]
                server_socket = socket.create_connection(("127.0.0.1", self._server.port))
                self._sockets += [client_socket, server_socket]
                for direction in [
                    (client_socket, server_socket, False),
                    (server_socket, client_socket, True),
                ]:
                    threading.Thread(target=self._forward_data, args=direction, daemon=True).start()

    def _forward_data(self, source, target, is_reply):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not (self.drops_all_traffic or (is_reply and self.drops_replies)):
                    if not is_reply:
                        self.bytes_sent += len(data)
                    target.sendall(data)


class FleetEventCollector:
    """Collects the events of a fleet reader. The dictionaries are keyed by run."""

    def __init__(self):
        self.digests = defaultdict(SubscriptionDigest)
        self.summaries = defaultdict(list)
        self.states = defaultdict(list)
        self.hosts = {}
        self.gaps = []
        self.findings = []
        self.snapshot = None
        self.unfinished_count = 0

    def add_event(self, event):
        match event:
            case tasktap.FleetSnapshot():
                self.snapshot = event
                return
            case tasktap.HostSummary():
                self.summaries[event.run].append(event)
            case tasktap.HostChanged():
                self.states[event.run].append(event.state)
            case tasktap.Gap(stage="bridge" | "stream"):
                self.gaps.append(event)
            case _ if getattr(event, "scope", None) == "fleet":
                self.findings.append(event)
            case tasktap.TaskBatch():
                self.unfinished_count += int((event.to_numpy()["status"] == tasktap.Status.UNFINISHED).sum())
                self.digests[event.run].add_event(event)
            case _:
                self.digests[event.run].add_event(event)
        self.hosts[event.run] = event.host

    def read_until(self, events, condition, timeout_seconds=60):
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            assert time.monotonic() < deadline, (events.trouble, self.states, self.gaps, self.findings)
            if (event := events.receive(0.05)) is not None:
                self.add_event(event)
        return self

    def read_until_runs_end(self, events, run_count=1):
        return self.read_until(
            events, lambda: sum("ended" in states for states in self.states.values()) >= run_count
        )

    @property
    def all_summaries(self):
        return [summary for summaries in self.summaries.values() for summary in summaries]

    @property
    def task_count(self):
        return sum(sum(digest.task_counts.values()) for digest in self.digests.values())

    def get_lost_count(self, unit):
        return sum(gap.count for gap in self.gaps if gap.unit == unit)
