"""The monitor process, which polls the endpoints of one device.

One thread polls every endpoint in turn, so each poll interval costs one wakeup. The main thread makes no
queries, and handles the supervisor's commands. When a query is slow, the main thread starts a new poll thread
for the other endpoints, and the old thread exits once its query returns.
"""

import contextlib
import select
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from tasktap.process.connection import SupervisorConnection
from tasktap.process.errors import RestartRequiredError
from tasktap.schemas.endpoints import (
    MAX_ENDPOINTS_PER_DEVICE,
    EndpointPolled,
    EndpointReading,
    EndpointUnwatched,
    QueryError,
    UnwatchEndpoint,
    WatchEndpoint,
)
from tasktap.schemas.process_messages import ChildConfig
from tasktap.schemas.settings import Settings
from tasktap.schemas.shared_memory import CURRENT_ITEM_WORD
from tasktap.util.backoff import Backoff
from tasktap.util.text import sanitize_text
from tasktap.vendors.common.probe import EndpointProbe, EndpointUnsupportedError, ProbeEventBuffer
from tasktap.vendors.registry import list_vendors

# A monitor imports only the probes that its endpoints need.
lazy from tasktap.workers.monitor.probes.synthetic import FlappingLinkProbe
lazy from tasktap.workers.monitor.probes.sysfs import NetworkInterfaceProbe, RdmaPortProbe
lazy from tasktap.workers.monitor.probes.verbs import RdmaAdapterProbe

COUNTER_READ_INTERVAL_POLLS = 10
# A probe is reopened after this many consecutive failures. It misses events while it is closed.
REOPEN_INTERVAL_FAILURES = 3
RETRY_BACKOFF_POLLS = Backoff(initial_delay=1, max_delay=32)
IDLE_CHECK_INTERVAL_SECONDS = 2.0
SLOW_QUERY_THRESHOLD_SECONDS = 0.25
MAX_SLOW_QUERIES = 2 * MAX_ENDPOINTS_PER_DEVICE
_MAX_ERROR_CHARACTERS = 500
_NO_ENDPOINT_ID = 0


def get_probe_class(scheme: str) -> type[EndpointProbe]:
    match scheme:
        case "net":
            return NetworkInterfaceProbe
        case "rdma":
            return RdmaPortProbe
        case "verbs":
            return RdmaAdapterProbe
        case "synthetic":
            return FlappingLinkProbe
    for vendor in list_vendors():
        if scheme in vendor.endpoint_schemes:
            return vendor.get_probe_class(scheme)
    raise ValueError(f"unknown endpoint scheme {scheme!r}")


@dataclass(eq=False)
class _WatchedEndpoint:
    endpoint_id: int
    name: str
    event_buffer: ProbeEventBuffer = field(default_factory=ProbeEventBuffer)
    probe: EndpointProbe | None = None
    last_outcome: EndpointReading | QueryError | None = None
    poll_count: int = 0  # Since the last failure.
    failure_count: int = 0  # Since the last successful poll.
    next_poll_time: float = 0.0
    query_start_time: float | None = None  # None unless a query is running.
    is_removed: bool = False


def main(connection: SupervisorConnection, config: ChildConfig) -> None:
    EndpointMonitor(connection, config.settings).run()


class EndpointMonitor:
    def __init__(self, connection: SupervisorConnection, settings: Settings) -> None:
        self._connection = connection
        self._sysfs = Path(settings.sysfs)
        self._poll_interval_seconds = settings.endpoint_poll_ms / 1000
        self._hang_seconds = settings.hang_seconds
        # After a crash, the supervisor reads the id of the endpoint being queried from CURRENT_ITEM_WORD.
        self._status_words = connection.persistent_state_words
        # It guards the attributes below, and every `_WatchedEndpoint`.
        self._condition = threading.Condition(threading.Lock())
        self._endpoints: dict[int, _WatchedEndpoint] = {}
        self._current_endpoint: _WatchedEndpoint | None = None  # The poll thread is querying it.
        # Each of these is still being queried by a replaced poll thread.
        self._slow_endpoints: set[_WatchedEndpoint] = set()
        self._start_poll_thread()

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        while True:
            if self._current_endpoint is not None or self._slow_endpoints:
                timeout_seconds = SLOW_QUERY_THRESHOLD_SECONDS
            else:
                timeout_seconds = min(IDLE_CHECK_INTERVAL_SECONDS, self._hang_seconds)
            command = None
            if poller.poll(1000 * timeout_seconds):
                command, _ = self._connection.receive_command()
            with self._condition:
                if isinstance(command, WatchEndpoint):
                    self._endpoints.setdefault(
                        command.endpoint_id, _WatchedEndpoint(command.endpoint_id, command.name)
                    )
                    self._condition.notify()
                elif isinstance(command, UnwatchEndpoint):
                    self._unwatch_endpoint(command.endpoint_id)
                self._check_slow_queries(time.monotonic())

    def _unwatch_endpoint(self, endpoint_id: int) -> None:
        endpoint = self._endpoints.get(endpoint_id)
        if endpoint:
            endpoint.is_removed = True
            endpoint.next_poll_time = 0.0
            self._condition.notify()
        # For the current endpoint, the reply is sent when its query returns or becomes slow.
        if endpoint is None or endpoint is not self._current_endpoint:
            self._connection.send(EndpointUnwatched(endpoint_id))

    def _check_slow_queries(self, now: float) -> None:
        """Replace the poll thread if its query is slow, and report queries that have hung."""
        current_endpoint = self._current_endpoint
        if (
            current_endpoint
            and now - (current_endpoint.query_start_time or now) >= SLOW_QUERY_THRESHOLD_SECONDS
        ):
            if len(self._slow_endpoints) >= MAX_SLOW_QUERIES:
                raise RestartRequiredError(f"{MAX_SLOW_QUERIES} endpoint queries are hanging")
            self._slow_endpoints.add(current_endpoint)
            self._current_endpoint = None
            self._status_words[CURRENT_ITEM_WORD] = _NO_ENDPOINT_ID
            if current_endpoint.is_removed:
                self._connection.send(EndpointUnwatched(current_endpoint.endpoint_id))
            self._start_poll_thread()
        for endpoint in self._slow_endpoints:
            if now - (endpoint.query_start_time or now) >= self._hang_seconds:
                self._report_outcome(
                    endpoint, QueryError("query_hung", f"no answer for {self._hang_seconds:g} s")
                )

    def _start_poll_thread(self) -> None:
        threading.Thread(target=self._run_poll_loop, name="tasktap-poller", daemon=True).start()

    def _run_poll_loop(self) -> None:
        while True:
            with self._condition:
                endpoint = self._wait_for_due_endpoint()
                endpoint.query_start_time = time.monotonic()
                self._current_endpoint = endpoint
                self._status_words[CURRENT_ITEM_WORD] = endpoint.endpoint_id
                is_removed = endpoint.is_removed
            outcome = None
            if is_removed:
                self._close_probe(endpoint)
            else:
                outcome = self._query_endpoint(endpoint)
            with self._condition:
                self._finish_query(endpoint, outcome)
                if endpoint in self._slow_endpoints:
                    self._slow_endpoints.remove(endpoint)
                    self._condition.notify()
                    if not self._current_endpoint:
                        self._status_words[CURRENT_ITEM_WORD] = _NO_ENDPOINT_ID
                    return  # Another thread has replaced this one.
                self._current_endpoint = None
                slow_ids = (slow_endpoint.endpoint_id for slow_endpoint in self._slow_endpoints)
                self._status_words[CURRENT_ITEM_WORD] = next(slow_ids, _NO_ENDPOINT_ID)

    def _wait_for_due_endpoint(self) -> _WatchedEndpoint:
        while True:
            idle_endpoints = (
                endpoint for endpoint in self._endpoints.values() if endpoint.query_start_time is None
            )
            endpoint = min(idle_endpoints, key=lambda endpoint: endpoint.next_poll_time, default=None)
            if endpoint and endpoint.next_poll_time <= time.monotonic():
                return endpoint
            self._condition.wait(endpoint.next_poll_time - time.monotonic() if endpoint else None)

    def _query_endpoint(self, endpoint: _WatchedEndpoint) -> EndpointReading | QueryError:
        try:
            if endpoint.probe is None:
                scheme, _, address = endpoint.name.partition(":")
                endpoint.probe = get_probe_class(scheme)(address, self._sysfs, endpoint.event_buffer)
            reading = endpoint.probe.read(
                read_counters=endpoint.poll_count % COUNTER_READ_INTERVAL_POLLS == 0
            )
        except Exception as error:
            endpoint.failure_count += 1
            endpoint.poll_count = 0
            if endpoint.failure_count % REOPEN_INTERVAL_FAILURES == 0:
                self._close_probe(endpoint)
            message = error.strerror if isinstance(error, OSError) else str(error)
            return QueryError(
                kind="query_failed",
                detail=sanitize_text(message or type(error).__name__, _MAX_ERROR_CHARACTERS),
                is_unsupported=isinstance(error, EndpointUnsupportedError),
            )
        endpoint.failure_count = 0
        endpoint.poll_count += 1
        return reading

    @staticmethod
    def _close_probe(endpoint: _WatchedEndpoint) -> None:
        probe = endpoint.probe
        endpoint.probe = None
        if probe:
            with contextlib.suppress(Exception):
                probe.close()

    def _finish_query(self, endpoint: _WatchedEndpoint, outcome: EndpointReading | QueryError | None) -> None:
        """`outcome` is None if the endpoint was removed and its probe has been closed."""
        endpoint.query_start_time = None
        if outcome is None:
            del self._endpoints[endpoint.endpoint_id]
        elif endpoint.is_removed:
            self._connection.send(EndpointUnwatched(endpoint.endpoint_id))
        else:
            self._report_outcome(endpoint, outcome)
            delay_polls = RETRY_BACKOFF_POLLS.get_delay(
                max(endpoint.failure_count - REOPEN_INTERVAL_FAILURES, 0)
            )
            # Poll times are multiples of the interval, so that one wakeup serves every endpoint.
            interval_index = time.monotonic() // self._poll_interval_seconds
            endpoint.next_poll_time = (interval_index + delay_polls) * self._poll_interval_seconds

    def _report_outcome(self, endpoint: _WatchedEndpoint, outcome: EndpointReading | QueryError) -> None:
        probe_events = endpoint.event_buffer.pop_events()
        # An idle probe returns the same object, so the identity test usually avoids the comparison.
        has_changed = outcome is not endpoint.last_outcome and outcome != endpoint.last_outcome
        if probe_events or has_changed:
            self._connection.send(
                EndpointPolled(
                    endpoint_id=endpoint.endpoint_id,
                    time_ns=time.time_ns(),
                    outcome=outcome,
                    probe_events=probe_events,
                )
            )
        endpoint.last_outcome = outcome
