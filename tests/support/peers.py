"""Subscriber processes, and raw ZeroMQ and TCP peers for protocol tests."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import msgspec
import psutil
import zmq

import tasktap

from support.cli_processes import find_free_port_pair, start_supervisor, wait_until
from support.paths import TESTS_DIRECTORY

RECEIVE_TIMEOUT_MS = 40_000
LOW_RATE_SOURCE = "synthetic:rate=20000"  # It never ends, so it keeps a run open.
# Long names limit the tasks in a message, so this is about 400 messages and 100 MB, which exceeds all queues.
LARGE_WORKLOAD_TASK_COUNT = 100_000
LARGE_WORKLOAD = f"tasks={LARGE_WORKLOAD_TASK_COUNT},names=4000,name_bytes=1000"

# From the ZMTP 3.0 specification.
_ZMTP_MORE_FLAG = 1
_ZMTP_LONG_FLAG = 2
_ZMTP_COMMAND_FLAG = 4
_ZMTP_NULL_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")


class DeliveryCounter:
    """Counts tasks by channel, and asserts that each batch starts where the previous batch or gap ended."""

    def __init__(self, events=()):
        self.delivered = Counter()
        self.lost = Counter()
        self.published = {}
        self.first_task_indexes = {}
        for event in events:
            self.add_event(event)

    def add_event(self, event):
        match event:
            case tasktap.TaskBatch(channel=channel):
                preceding_count = self.delivered[channel] + self.lost[channel]
                first_index = self.first_task_indexes.setdefault(channel, event.first - preceding_count)
                assert event.first == first_index + preceding_count
                self.delivered[channel] += len(event)
            case tasktap.Gap(stage="subscriber"):
                assert not event.lower_bound
                self.lost[event.channel] += event.count if event.unit == "tasks" else 0
            case tasktap.ChannelClosed():
                self.published[event.channel] = event.tasks
        return event

    def read_until(self, events, condition):
        while not condition():
            self.add_event(next(events))


@contextlib.contextmanager
def start_subscriber_process(target):
    """Yield a process that has subscribed from the start of history. See `read_subscriber_counts`."""
    environment = os.environ | {"PYTHONPATH": str(TESTS_DIRECTORY)}
    arguments = [sys.executable, "-m", "support.peers", str(target)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout.readline() == "subscribed\n"
            yield process
        finally:
            process.kill()


def read_subscriber_counts(process):
    """Return the result of `read_until_channel_closes` in a subscriber process."""
    return tuple(json.loads(process.stdout.readline()))


def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
    wait_until(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))


def read_until_channel_closes(events):
    """Read until a channel closes. Return its delivered, lost and published task counts."""
    counter = DeliveryCounter()
    counter.read_until(events, lambda: counter.published)
    ((channel, published_count),) = counter.published.items()
    return counter.delivered[channel], counter.lost[channel], published_count


def count_published_tasks(directory):
    return sum(channel.tasks for channel in tasktap.status(directory).channels)


def get_peak_rss_kb(pid):
    """Read /proc directly, because psutil does not report the peak on Linux."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


@contextlib.contextmanager
def start_gateway(directory, *arguments, port=None):
    """Yield a supervisor process whose gateway is listening on loopback, and the gateway's port."""
    port = port or find_free_port_pair()
    with start_supervisor(directory, *arguments, f"--listen=tcp://127.0.0.1:{port}") as process:
        wait_until(lambda: all(child.state == "running" for child in tasktap.status(directory).processes))
        yield process, port


def make_tcp_address(port):
    return f"tcp://127.0.0.1:{port}"


def get_control_address(directory):
    return f"ipc://{directory}/tasktap.sockets/control"


@contextlib.contextmanager
def connect_zmq_socket(socket_type, address, **options):
    with zmq.Context() as context, context.socket(socket_type) as peer:
        for name, value in ({"linger": 0, "rcvtimeo": RECEIVE_TIMEOUT_MS} | options).items():
            setattr(peer, name, value)
        peer.connect(address)
        yield peer


def encode_control_request(request_type, **fields):
    return msgspec.msgpack.encode({"type": request_type, **fields})


def encode_subscribe_request(name="test"):
    return encode_control_request("subscribe", version=1, subscriber=name)


def send_and_receive_reply(peer, *frames):
    """Send a message, and return the next reply that is not a heartbeat."""
    peer.send_multipart(frames)
    while (reply := msgspec.msgpack.decode(peer.recv_multipart()[0]))["type"] == "progress":
        pass
    return reply


def encode_zmtp_frame(body, *, more=False, command=False):
    flags = _ZMTP_LONG_FLAG
    if more:
        flags |= _ZMTP_MORE_FLAG
    if command:
        flags |= _ZMTP_COMMAND_FLAG
    return bytes([flags]) + len(body).to_bytes(8, "big") + body


def connect_raw_peer(port, socket_type):
    """Return a TCP socket that has completed the ZeroMQ handshake, and can send arbitrary frames."""
    peer = socket.create_connection(("127.0.0.1", port), RECEIVE_TIMEOUT_MS / 1000)
    peer.sendall(_ZMTP_NULL_GREETING)
    ready_command = b"\x05READY\x0bSocket-Type" + len(socket_type).to_bytes(4, "big") + socket_type
    peer.sendall(encode_zmtp_frame(ready_command, command=True))
    received = b""
    while b"Socket-Type" not in received:
        chunk = peer.recv(4096)
        assert chunk
        received += chunk
    return peer


def read_until_eof(peer):
    received = b""
    with contextlib.suppress(ConnectionError):
        while chunk := peer.recv(1 << 16):
            received += chunk
    return received


if __name__ == "__main__":
    with tasktap.subscribe(sys.argv[1], recent_seconds=3600) as events:
        print("subscribed", flush=True)
        print(json.dumps(read_until_channel_closes(events)))
