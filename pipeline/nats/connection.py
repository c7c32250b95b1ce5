"""A connection to NATS that runs in its own thread, and reconnects until it is closed.

The library's reconnection stops permanently after some server errors, and waits for a dead connection to
flush its buffer. So each connection has its own event loop, and the two are discarded together.
"""

import asyncio
import contextlib
import logging
import os
import random
import ssl
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any
from urllib.parse import urlparse

import nats.errors
import nats.js.errors
from nats.aio.client import Client

from tasktap.nats.auth import build_connect_options
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.nats import Login, parse_server_urls
from tasktap.util.backoff import Backoff

NATS_REQUEST_TIMEOUT_SECONDS = 3
RETRY_INTERVAL_SECONDS = 0.2
RETRY_TIMEOUT_SECONDS = 4.0  # Then another server is tried, because this one may be cut off from its cluster.
RECONNECT_BACKOFF_SECONDS = Backoff(initial_delay=0.1, max_delay=2.0)
PING_INTERVAL_SECONDS = 2
MAX_OUTSTANDING_PINGS = 3
CLIENT_CLOSE_TIMEOUT_SECONDS = 0.5
THREAD_JOIN_TIMEOUT_SECONDS = 2
MAX_ERROR_CHARACTERS = 300
CONNECTING_MESSAGE = "no answer yet"
_TIMEOUT_MESSAGE = "no answer"
_NO_INFO_MESSAGE = "the server sent no INFO message; if it sets handshake_first, use a tls:// URL"
# OpenSSL's reasons for a handshake that reads plain text. Version 3.2 added the second.
_PLAIN_TEXT_REASONS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
_RETRYABLE_ERRORS = (nats.errors.Error, OSError, TasktapError)
_CONNECT_OPERATION = "connect"

type ClientCoroutineFunction = Callable[[Client], Coroutine[Any, Any, None]]

# asyncio logs a spurious warning at the end of each connection that was upgraded to TLS.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))


class NatsConnection:
    def __init__(self, urls: str, login: Login, client_name: str) -> None:
        self.urls = urls
        self.is_authentication_failed = False  # The server rejected the login, or TLS failed.
        self._login = login
        self._client_name = client_name
        # These map a server's URL to the host name that its certificate must have. A discovered server
        # inherits the name of the server that announced it.
        self._configured_servers = {server: urlparse(server).hostname for server in parse_server_urls(urls)}
        self._servers = self._configured_servers
        # Building the options here raises the error for an invalid file in the caller's thread.
        self._uses_tls = build_connect_options(login, urls)["tls"] is not None
        # With TLS, a connection starts with the handshake, as `handshake_first` requires. Any other server
        # answers that at once with its INFO in plain text, and is added here.
        self._info_first_servers: set[str] = set()
        self._errors_by_operation = {_CONNECT_OPERATION: CONNECTING_MESSAGE}
        self._last_callback_error: Exception | None = None
        self._closed_event = threading.Event()
        self._wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._reconnect_index = 0

    def __del__(self) -> None:
        if hasattr(self, "_wakeup_fd"):
            os.close(self._wakeup_fd)

    @property
    def connection_error(self) -> str:
        """The oldest unresolved error, or an empty string. Any thread may read this."""
        return next(iter(self._errors_by_operation.copy().values()), "")

    def start(self, *coroutine_functions: ClientCoroutineFunction) -> None:
        """Start the thread. It calls each of `coroutine_functions` again on every new connection."""
        self._coroutine_functions = coroutine_functions
        self._thread = threading.Thread(target=self._run_reconnect_loop, name="tasktap-nats", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed_event.set()
        self.notify_coroutines()
        self._thread.join(THREAD_JOIN_TIMEOUT_SECONDS)

    def notify_coroutines(self) -> None:
        """Wake every coroutine in `wait_for_notification`. Any thread may call this."""
        os.eventfd_write(self._wakeup_fd, 1)

    async def wait_for_notification(self) -> None:
        await self._wakeup_event.wait()

    def clear_error(self, operation_name: str) -> None:
        """Record that `operation_name` has succeeded, which also shows that the connection works."""
        self._errors_by_operation.pop(operation_name, None)
        self._errors_by_operation.pop(_CONNECT_OPERATION, None)
        self._reconnect_index = 0
        self.is_authentication_failed = False

    async def retry_call[Result](
        self, client: Client, operation_name: str, operation: Callable[[], Awaitable[Result]]
    ) -> Result:
        """Call `operation`, and retry for up to `RETRY_TIMEOUT_SECONDS`, such as during a leader election."""
        deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
        while True:
            try:
                result = await operation()
            except _RETRYABLE_ERRORS as error:
                if client.is_closed:
                    raise
                self._errors_by_operation[operation_name] = self._describe_error(error)
                self._errors_by_operation.pop(_CONNECT_OPERATION, None)
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(RETRY_INTERVAL_SECONDS)
            else:
                self.clear_error(operation_name)
                return result

    def _run_reconnect_loop(self) -> None:
        while not self._closed_event.is_set():
            for server in random.sample(list(self._servers), len(self._servers)):
                if server in self._servers and not self._closed_event.is_set():
                    was_info_first = server in self._info_first_servers
                    asyncio.run(self._run_connection(server))
                    if not was_info_first and server in self._info_first_servers:
                        asyncio.run(self._run_connection(server))
            # The jitter prevents all hosts of a fleet from reconnecting at the same time.
            delay_seconds = RECONNECT_BACKOFF_SECONDS.get_delay(self._reconnect_index)
            self._closed_event.wait(delay_seconds * random.uniform(0.5, 1))
            self._reconnect_index += 1

    async def _run_connection(self, server: str) -> None:
        """Use `server` until the connection fails or `close` is called."""
        client = Client()
        self._wakeup_event = asyncio.Event()
        self._disconnect_event = asyncio.Event()
        self._last_callback_error = None
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda *_: None)  # The library's tasks fail whenever the connection does.
        loop.add_reader(self._wakeup_fd, self._handle_wakeup)
        client_task = asyncio.create_task(self._connect_and_run_coroutines(client, server))
        disconnect_task = asyncio.create_task(self._disconnect_event.wait())
        await asyncio.wait([client_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        self._record_disconnect(server, client_task.exception() if client_task.done() else None)
        scheme = urlparse(server).scheme
        if discovered_servers := [f"{scheme}://{url.netloc}" for url in client.discovered_servers]:
            cluster_servers = dict.fromkeys([server, *discovered_servers], self._servers.get(server))
            self._servers = cluster_servers | self._configured_servers
        with contextlib.suppress(Exception):
            await asyncio.wait_for(client.close(), CLIENT_CLOSE_TIMEOUT_SECONDS)

    def _record_disconnect(self, server: str, error: BaseException | None) -> None:
        if self._is_handshake_first(server) and getattr(error, "reason", None) in _PLAIN_TEXT_REASONS:
            self._info_first_servers.add(server)
            return
        reason = self._describe_error(error) if error else "the connection was lost"
        self._errors_by_operation = {_CONNECT_OPERATION: f"{server}: {reason}"}
        self.is_authentication_failed = "authoriz" in reason.lower() or "TLS" in reason
        if reason in (_NO_INFO_MESSAGE, _TIMEOUT_MESSAGE):  # It may have restarted with `handshake_first`.
            self._info_first_servers.discard(server)

    def _is_handshake_first(self, server: str) -> bool:
        return self._uses_tls and server not in self._info_first_servers

    def _handle_wakeup(self) -> None:
        os.eventfd_read(self._wakeup_fd)
        self._wakeup_event.set()
        self._wakeup_event = asyncio.Event()
        if self._closed_event.is_set():
            self._disconnect_event.set()

    async def _connect_and_run_coroutines(self, client: Client, server: str) -> None:
        async def record_error(error: Exception) -> None:
            self._last_callback_error = error

        async def signal_disconnect() -> None:
            self._disconnect_event.set()

        await client.connect(
            server,
            name=self._client_name,
            error_cb=record_error,
            closed_cb=signal_disconnect,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            connect_timeout=NATS_REQUEST_TIMEOUT_SECONDS,
            ping_interval=PING_INTERVAL_SECONDS,
            max_outstanding_pings=MAX_OUTSTANDING_PINGS,
            tls_hostname=self._servers[server],
            tls_handshake_first=self._is_handshake_first(server),
            # The files are read for each connection, because certificates are renewed.
            **build_connect_options(self._login, self.urls),
        )
        await asyncio.gather(*(function(client) for function in self._coroutine_functions))

    def _describe_error(self, error: BaseException) -> str:
        # The library reports a refused connection or a forbidden subject only to its error callback.
        if isinstance(error, nats.errors.NoServersError | TimeoutError) and self._last_callback_error:
            error = self._last_callback_error
        match error:
            case ssl.SSLError():
                return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason or error}"
            case nats.errors.SecureConnWantedError():
                return "the server does not offer TLS"
            case nats.errors.Error() if "when expecting INFO" in str(error):
                return _NO_INFO_MESSAGE
            case TimeoutError():
                return _TIMEOUT_MESSAGE
            case OSError(errno=int(error_number)):
                return os.strerror(error_number) if error_number > 0 else str(error.strerror)
            case nats.js.errors.APIError():
                return error.description or "JetStream is not available; start the server with --jetstream"
            case nats.js.errors.NoStreamResponseError():
                return "the stream is missing, or has no leader"
        return str(error).replace("nats: ", "").strip("'")[:MAX_ERROR_CHARACTERS] or type(error).__name__
