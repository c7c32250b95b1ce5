"""Parses the TCP address of a gateway, and configures ZeroMQ sockets for it."""

import ipaddress
from socket import gethostbyname
from typing import NamedTuple
from urllib.parse import urlsplit

import zmq

from tasktap.schemas.errors import TasktapError

MAX_PUBLISHER_PORT = 65534  # The control socket needs the next port.
KEEPALIVE_IDLE_SECONDS = 10
KEEPALIVE_INTERVAL_SECONDS = 5
KEEPALIVE_PROBE_COUNT = 4


class GatewayAddress(NamedTuple):
    """Messages are published on `port`, and the control socket listens on `port + 1`."""

    host: str
    port: int

    @classmethod
    def parse(cls, address: str) -> GatewayAddress:
        try:
            url = urlsplit(address)
            if url.scheme == "tcp" and url.hostname and url.port and url.port <= MAX_PUBLISHER_PORT:
                return cls("127.0.0.1" if url.hostname == "localhost" else url.hostname, url.port)
        except ValueError:
            pass
        raise TasktapError(
            f"{address!r} is not of the form tcp://HOST:PORT, with a port from 1 to {MAX_PUBLISHER_PORT}"
        )

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def resolve_host(self) -> GatewayAddress:
        """Return this address with a numeric host. ZeroMQ resolves names for connect, but not for bind."""
        if self.host == "*" or self.is_ipv6:
            return self
        try:
            return self._replace(host=gethostbyname(self.host))
        except OSError as error:
            raise TasktapError(f"cannot listen on {self.host}: {error.strerror}") from None

    def configure_socket(self, socket: zmq.Socket[bytes], *, is_control: bool) -> str:
        """Set the TCP options of `socket`, and return the endpoint that it should bind or connect to."""
        socket.setsockopt(zmq.IPV6, self.is_ipv6)
        # Use TCP keepalive, because ZeroMQ's heartbeats would also disconnect a peer that is only slow.
        socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
        socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, KEEPALIVE_IDLE_SECONDS)
        socket.setsockopt(zmq.TCP_KEEPALIVE_INTVL, KEEPALIVE_INTERVAL_SECONDS)
        socket.setsockopt(zmq.TCP_KEEPALIVE_CNT, KEEPALIVE_PROBE_COUNT)
        host = f"[{self.host}]" if self.is_ipv6 else self.host
        port = self.port + 1 if is_control else self.port
        return f"tcp://{host}:{port}"
