"""The HTTP server. Its threads read only an immutable `MetricsPage`, so they never block counting."""

import contextlib
import gzip
import io
import socket
import socketserver
import sys
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from tasktap.schemas.address import split_address
from tasktap.schemas.errors import TasktapError
from tasktap.workers.observers.metrics.counters import CounterTotals
from tasktap.workers.observers.metrics.families import MetricFamilyCollector
from tasktap.workers.observers.metrics.gauges import GaugeValues, make_stale_values

PAGE_STALE_TIMEOUT_SECONDS = 7.0  # This allows for one unanswered snapshot request.
MAX_HTTP_CONNECTIONS = 64  # Beyond this the oldest is closed, so that idle connections cannot block a scrape.
MAX_HTTP_REQUEST_BYTES = 16 * 1024
CLIENT_TIMEOUT_SECONDS = 10
_SHUTDOWN_POLL_SECONDS = 3600  # The server is never shut down, so its thread need not wake up to check.


class MetricsPage:
    """The metrics at one time. Each encoding is rendered at most once, for any number of requests."""

    def __init__(self, totals: CounterTotals, gauge_values: GaugeValues, sampled_at_seconds: float) -> None:
        self.totals = totals
        self.gauge_values = gauge_values
        self.sampled_at_seconds = sampled_at_seconds
        self._lock = threading.Lock()
        self._plain_body = b""
        self._gzip_body = b""
        self._stale_page: MetricsPage | None = None

    def get_page_at(self, now: float) -> MetricsPage:
        """Return this page, or its stale variant if it is too old at `now`."""
        if now - self.sampled_at_seconds < PAGE_STALE_TIMEOUT_SECONDS:
            return self
        stale_values = make_stale_values(self.gauge_values, "the supervisor is not answering")
        self._stale_page = self._stale_page or MetricsPage(self.totals, stale_values, self.sampled_at_seconds)
        return self._stale_page

    def render_body(self, *, use_gzip: bool = False) -> bytes:
        with self._lock:
            self._plain_body = self._plain_body or generate_latest(
                MetricFamilyCollector(self.totals, self.gauge_values)
            )
            if use_gzip:
                self._gzip_body = self._gzip_body or gzip.compress(self._plain_body, compresslevel=1)
            return self._gzip_body if use_gzip else self._plain_body


class MetricsServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 2 * MAX_HTTP_CONNECTIONS

    def __init__(self, address: str) -> None:
        """Listen on `address`. Clients wait in the listen backlog until the first `publish_page`."""
        self.page: MetricsPage | None = None
        self._connections: dict[Any, None] = {}  # Oldest first.
        self._lock = threading.Lock()
        try:
            address_infos = socket.getaddrinfo(*split_address("--metrics", address), type=socket.SOCK_STREAM)
            self.address_family, _, _, _, socket_address = min(
                address_infos, key=lambda address_info: address_info[0] != socket.AF_INET
            )
            super().__init__(socket_address, _RequestHandler)  # type: ignore[arg-type]
        except OSError as error:
            raise TasktapError(f"cannot listen on {address}: {error.strerror}") from None

    def publish_page(self, page: MetricsPage) -> None:
        is_first_page = self.page is None
        self.page = page
        if is_first_page:
            threading.Thread(
                target=self.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), name="http", daemon=True
            ).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            self._connections[request] = None
            if len(self._connections) > MAX_HTTP_CONNECTIONS:
                oldest_connection = next(iter(self._connections))
                del self._connections[oldest_connection]
                with contextlib.suppress(OSError):
                    oldest_connection.shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._connections.pop(request, None)
            request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A client's disconnection needs no traceback.
            super().handle_error(request, client_address)


class _RequestHandler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = CLIENT_TIMEOUT_SECONDS

    def handle(self) -> None:
        """Read at most `MAX_HTTP_REQUEST_BYTES`. The base class would accept 6 MB of headers."""
        request_head = bytearray()
        while (line := self.rfile.readline(MAX_HTTP_REQUEST_BYTES - len(request_head))).strip():
            request_head += line
        if line:
            with self.rfile:
                self.rfile = io.BytesIO(request_head)
                self.handle_one_request()

    def do_GET(self) -> None:
        assert self.server.page
        page = self.server.page.get_page_at(time.monotonic())
        match self.path.partition("?")[0]:
            case "/metrics":
                use_gzip = "gzip" in self.headers.get("Accept-Encoding", "")
                self._send_body(
                    HTTPStatus.OK, page.render_body(use_gzip=use_gzip), CONTENT_TYPE_PLAIN_0_0_4, use_gzip
                )
            case "/health":
                self._send_health(page.gauge_values.health_errors)
            case "/live":
                self._send_health([] if page.gauge_values.is_current else page.gauge_values.health_errors)
            case path:
                status = HTTPStatus.OK if path == "/" else HTTPStatus.NOT_FOUND
                self._send_body(status, b"tasktap serves /metrics, /health and /live\n")

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        pass

    def version_string(self) -> str:
        return "tasktap"

    def _send_health(self, errors: list[str]) -> None:
        status = HTTPStatus.SERVICE_UNAVAILABLE if errors else HTTPStatus.OK
        self._send_body(status, "".join(f"{line}\n" for line in errors or ["ok"]).encode())

    def _send_body(
        self,
        status: int,
        body: bytes,
        content_type: str = "text/plain; charset=utf-8",
        use_gzip: bool = False,
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Length", str(len(body)))
        if use_gzip:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
