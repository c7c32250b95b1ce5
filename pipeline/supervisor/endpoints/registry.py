"""The watched endpoints, the monitor process of each device that has any, and the discovery process."""

import fnmatch
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, override

from tasktap.schemas.control import ProcessStatus, Refused
from tasktap.schemas.endpoints import (
    MAX_ENDPOINTS,
    MAX_ENDPOINTS_PER_DEVICE,
    MAX_MONITORS,
    AddEndpoint,
    Endpoint,
    EndpointDiscovered,
    EndpointPolled,
    EndpointsChanged,
    EndpointStatus,
    EndpointUnwatched,
    QueryError,
    RemoveEndpoints,
    UnwatchEndpoint,
    WatchEndpoint,
)
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import EventMessage
from tasktap.schemas.settings import Settings
from tasktap.supervisor.clock import Clock
from tasktap.supervisor.endpoints.health import EndpointHealthTracker
from tasktap.supervisor.endpoints.quarantine import Quarantine
from tasktap.supervisor.processes.child import ChildProcess
from tasktap.supervisor.processes.manager import ProcessManager
from tasktap.supervisor.processes.restart_policy import RestartPolicy
from tasktap.vendors.registry import list_device_schemes

# A monitor handles hung queries itself, so it gets a longer timeout and fewer pings, which saves CPU time.
HANG_TIMEOUT_FACTOR = 6
MIN_HANG_TIMEOUT_SECONDS = 6.0
REMOVAL_TIMEOUT_SECONDS = 6.0  # A monitor that has not confirmed a removal by then is restarted.
MAX_QUOTED_NAME_CHARACTERS = 100

type EndpointReplyCallback = Callable[[EndpointsChanged | Refused], None]


@dataclass(kw_only=True)
class _RegisteredEndpoint:
    endpoint_id: int
    health: EndpointHealthTracker
    is_device_fixed: bool  # The user chose its device, so discovery must not change it.
    quarantine: Quarantine = field(default_factory=Quarantine)

    @property
    def next_deadline(self) -> float:
        return min(self.health.next_deadline, self.quarantine.release_deadline)


class _PendingRemoval(NamedTuple):
    deadline: float
    send_confirmation: Callable[[], None]


@dataclass
class _MonitorProcess:
    child: ChildProcess
    # Both are keyed by endpoint id.
    endpoints: dict[int, _RegisteredEndpoint] = field(default_factory=dict)
    pending_removals: dict[int, _PendingRemoval] = field(default_factory=dict)

    def send_watch_command(self, endpoint: _RegisteredEndpoint) -> None:
        self.child.send(WatchEndpoint(endpoint.endpoint_id, endpoint.health.name))

    def get_current_endpoint(self) -> _RegisteredEndpoint | None:
        """Return the endpoint that the process is querying, or was querying when it exited."""
        return self.endpoints.get(self.child.progress_marker)

    def confirm_all_removals(self) -> None:
        while self.pending_removals:
            _, removal = self.pending_removals.popitem()
            removal.send_confirmation()


class _DiscoveryPolicy(RestartPolicy):
    """Discovery is not restarted after a crash loop, but remains in the list of processes."""

    is_essential = False

    @override
    def handle_crash_loop(self, child: ChildProcess) -> None:
        child.cancel_restart()


class _MonitorPolicy(RestartPolicy):
    """An exit during a query quarantines that endpoint, and does not count towards a crash loop."""

    is_essential = False

    def __init__(
        self,
        hang_timeout_seconds: float,
        *,
        find_monitor: Callable[[ChildProcess], _MonitorProcess],
        handle_monitor_exit: Callable[[_MonitorProcess], None],
    ) -> None:
        super().__init__(hang_timeout_seconds)
        self._find_monitor = find_monitor
        self._handle_monitor_exit = handle_monitor_exit

    @override
    def should_reset_failure_score(self, child: ChildProcess) -> bool:
        return self._find_monitor(child).get_current_endpoint() is not None

    @override
    def handle_start(self, child: ChildProcess) -> None:
        monitor = self._find_monitor(child)
        for endpoint in monitor.endpoints.values():
            if not endpoint.quarantine.is_active:
                monitor.send_watch_command(endpoint)

    @override
    def handle_exit(self, child: ChildProcess) -> None:
        self._handle_monitor_exit(self._find_monitor(child))


class EndpointRegistry:
    def __init__(
        self,
        settings: Settings,
        *,
        process_manager: ProcessManager,
        publish_event: Callable[[EventMessage], None],
        clock: Clock,
        is_live: bool,
    ) -> None:
        """Endpoints are discovered only if `is_live`: a capture does not describe this host."""
        self.next_deadline = math.inf  # `process_deadlines` has nothing to do before this.
        self._settings = settings
        self._process_manager = process_manager
        self._publish_event = publish_event
        self._clock = clock
        self._monitor_by_device: dict[int, _MonitorProcess] = {}
        self._endpoint_by_name: dict[str, _RegisteredEndpoint] = {}
        self._endpoint_ids = itertools.count(1)
        self._is_closed = False
        self._discovery_process: ChildProcess | None = None
        self._names_removed_during_discovery: set[str] = set()  # Discovery must not add them again.

        hang_timeout_seconds = max(HANG_TIMEOUT_FACTOR * settings.hang_seconds, MIN_HANG_TIMEOUT_SECONDS)
        self._monitor_policy = _MonitorPolicy(
            hang_timeout_seconds,
            find_monitor=self._find_monitor,
            handle_monitor_exit=self._handle_monitor_exit,
        )
        for endpoint in settings.endpoints:
            self._add_endpoint(endpoint, is_discovered=False)
        if is_live and settings.discover_endpoints:
            self._discovery_process = process_manager.add_child(
                "discovery", role="discovery", policy=_DiscoveryPolicy(hang_timeout_seconds)
            )

    def list_process_statuses(self) -> list[ProcessStatus]:
        """The discovery process is short-lived, so it is listed only if it has failed."""
        statuses = [monitor.child.get_status() for monitor in self._monitor_by_device.values()]
        if self._discovery_process and self._discovery_process.last_failure:
            statuses.append(self._discovery_process.get_status())
        return statuses

    def list_endpoint_statuses(self) -> list[EndpointStatus]:
        statuses = (endpoint.health.get_status() for endpoint in self._endpoint_by_name.values())
        return sorted(statuses, key=lambda status: (status.device, status.name))

    def handle_request(
        self, request: AddEndpoint | RemoveEndpoints, send_reply: EndpointReplyCallback
    ) -> None:
        if self._is_closed:
            send_reply(Refused("the run is ending"))
            return
        try:
            if isinstance(request, RemoveEndpoints):
                self._remove_endpoints(request, send_reply)
            else:
                self._add_endpoint(request.endpoint, is_discovered=False)
                send_reply(EndpointsChanged([request.endpoint.name]))
        except TasktapError as error:
            send_reply(Refused(str(error)))

    def handle_child_message(
        self, child: ChildProcess, message: EndpointPolled | EndpointUnwatched | EndpointDiscovered
    ) -> None:
        match message:
            case EndpointPolled():
                if endpoint := self._find_monitor(child).endpoints.get(message.endpoint_id):
                    self._apply_poll_result(endpoint, message)
            case EndpointUnwatched():
                if removal := self._find_monitor(child).pending_removals.pop(message.endpoint_id, None):
                    removal.send_confirmation()
            case EndpointDiscovered():
                if message.endpoint is None:
                    self._end_discovery()
                else:
                    self._add_discovered_endpoint(message.endpoint)

    def process_deadlines(self) -> None:
        """Publish timed events, end expired quarantines, and kill monitors whose removals timed out."""
        now = self._clock.monotonic()
        if now < self.next_deadline:
            return
        self.next_deadline = math.inf
        for monitor in self._monitor_by_device.values():
            for endpoint in monitor.endpoints.values():
                endpoint.health.process_deadlines(now, self._clock.time_ns())
                if endpoint.quarantine.expire_quarantine(now):
                    monitor.send_watch_command(endpoint)
                self.next_deadline = min(self.next_deadline, endpoint.next_deadline)
            for removal in monitor.pending_removals.values():
                self.next_deadline = min(self.next_deadline, removal.deadline)
                if removal.deadline <= now:
                    monitor.child.kill()

    def close(self) -> None:
        self._is_closed = True
        for monitor in self._monitor_by_device.values():  # Kill all of them first, so they exit concurrently.
            monitor.child.kill()
        self._end_discovery()
        for device in list(self._monitor_by_device):
            self._remove_monitor(device)

    def _find_monitor(self, child: ChildProcess) -> _MonitorProcess:
        return next(monitor for monitor in self._monitor_by_device.values() if monitor.child is child)

    def _create_health_tracker(self, name: str, device: int, *, is_discovered: bool) -> EndpointHealthTracker:
        return EndpointHealthTracker(
            name=name,
            device=device,
            is_discovered=is_discovered,
            publish_event=self._publish_event,
            time_ns=self._clock.time_ns(),
        )

    def _add_endpoint(self, endpoint: Endpoint, *, is_discovered: bool) -> None:
        device = endpoint.resolve_device(list_device_schemes())
        if existing_endpoint := self._endpoint_by_name.get(endpoint.name):
            current_device = existing_endpoint.health.device
            if current_device != device:
                raise TasktapError(f"{endpoint.name} is watched for device {current_device}; remove it first")
            if not is_discovered:
                existing_endpoint.is_device_fixed = True
                existing_endpoint.health.mark_in_use()
            return
        if len(self._endpoint_by_name) >= MAX_ENDPOINTS:
            raise TasktapError(f"{MAX_ENDPOINTS} endpoints are watched already")
        monitor = self._monitor_by_device.get(device) or self._add_monitor(device)
        if len(monitor.endpoints) >= MAX_ENDPOINTS_PER_DEVICE:
            raise TasktapError(f"device {device} has {MAX_ENDPOINTS_PER_DEVICE} endpoints already")
        watched_endpoint = _RegisteredEndpoint(
            endpoint_id=next(self._endpoint_ids),
            health=self._create_health_tracker(endpoint.name, device, is_discovered=is_discovered),
            is_device_fixed=not is_discovered,
        )
        self._endpoint_by_name[endpoint.name] = watched_endpoint
        monitor.endpoints[watched_endpoint.endpoint_id] = watched_endpoint
        monitor.send_watch_command(watched_endpoint)

    def _add_monitor(self, device: int) -> _MonitorProcess:
        if len(self._monitor_by_device) >= MAX_MONITORS:
            raise TasktapError(f"{MAX_MONITORS} devices have endpoints already")
        child = self._process_manager.add_child(
            f"monitor-{device}", role="monitor", policy=self._monitor_policy
        )
        monitor = _MonitorProcess(child)
        self._monitor_by_device[device] = monitor
        return monitor

    def _add_discovered_endpoint(self, endpoint: Endpoint) -> None:
        name = endpoint.name
        existing_endpoint = self._endpoint_by_name.get(name)
        if (
            existing_endpoint
            and not existing_endpoint.is_device_fixed
            and endpoint.device not in (None, existing_endpoint.health.device)
        ):
            # Discovery assigned this adapter before DCMI had reported the devices' PCI addresses.
            self._remove_endpoints(RemoveEndpoints(name=name), lambda _: None)
            self._names_removed_during_discovery.discard(name)
        is_ignored = any(fnmatch.fnmatchcase(name, pattern) for pattern in self._settings.ignore_endpoints)
        if is_ignored or name in self._endpoint_by_name or name in self._names_removed_during_discovery:
            return
        try:
            self._add_endpoint(endpoint, is_discovered=True)
        except TasktapError as error:
            # No client is waiting for a reply, so a temporary tracker publishes the refusal as an event.
            health = self._create_health_tracker(name, endpoint.device or 0, is_discovered=False)
            poll_result = EndpointPolled(
                endpoint_id=0,
                time_ns=self._clock.time_ns(),
                outcome=QueryError("query_failed", f"not watched: {error}"),
            )
            health.handle_poll_result(poll_result, self._clock.monotonic())

    def _remove_endpoints(self, request: RemoveEndpoints, send_reply: EndpointReplyCallback) -> None:
        """Reply once no query of the removed endpoints can start."""
        endpoints = self._select_endpoints(request)
        reply = EndpointsChanged([endpoint.health.name for endpoint in endpoints])
        if self._discovery_process and len(self._names_removed_during_discovery) < MAX_ENDPOINTS:
            self._names_removed_during_discovery.update(endpoint.health.name for endpoint in endpoints)
        device = endpoints[0].health.device
        monitor = self._monitor_by_device[device]
        if len(endpoints) == len(monitor.endpoints):
            self._remove_monitor(device)
            send_reply(reply)
            return
        (endpoint,) = endpoints
        del monitor.endpoints[endpoint.endpoint_id]
        del self._endpoint_by_name[endpoint.health.name]
        endpoint.health.close()
        if not monitor.child.connection:
            send_reply(reply)
            return
        monitor.child.send(UnwatchEndpoint(endpoint.endpoint_id))
        deadline = self._clock.monotonic() + REMOVAL_TIMEOUT_SECONDS
        monitor.pending_removals[endpoint.endpoint_id] = _PendingRemoval(deadline, lambda: send_reply(reply))
        self.next_deadline = min(self.next_deadline, deadline)

    def _select_endpoints(self, request: RemoveEndpoints) -> list[_RegisteredEndpoint]:
        """Return the endpoint that `request` names, or else all endpoints of its device."""
        if request.name:
            if request.name not in self._endpoint_by_name:
                raise TasktapError(f"{request.name[:MAX_QUOTED_NAME_CHARACTERS]!r} is not being watched")
            return [self._endpoint_by_name[request.name]]
        if request.device is None or request.device not in self._monitor_by_device:
            raise TasktapError(f"nothing of device {request.device} is being watched")
        return list(self._monitor_by_device[request.device].endpoints.values())

    def _remove_monitor(self, device: int) -> None:
        monitor = self._monitor_by_device.pop(device)
        self._process_manager.terminate_children([monitor.child])
        monitor.confirm_all_removals()
        for endpoint in monitor.endpoints.values():
            del self._endpoint_by_name[endpoint.health.name]
            endpoint.health.close()

    def _end_discovery(self) -> None:
        if self._discovery_process:
            self._process_manager.terminate_children([self._discovery_process])
        self._discovery_process = None
        self._names_removed_during_discovery.clear()

    def _apply_poll_result(self, endpoint: _RegisteredEndpoint, poll_result: EndpointPolled) -> None:
        endpoint.health.handle_poll_result(poll_result, self._clock.monotonic())
        self.next_deadline = min(self.next_deadline, endpoint.next_deadline)

    def _handle_monitor_exit(self, monitor: _MonitorProcess) -> None:
        child = monitor.child
        monitor.confirm_all_removals()
        if failed_endpoint := monitor.get_current_endpoint():
            failed_endpoint.quarantine.record_crash(self._clock.monotonic())
            self._report_crash(failed_endpoint, f"the monitor exited during a query: {child.last_failure}")
        if child.is_crash_looping:
            for endpoint in monitor.endpoints.values():
                self._report_crash(endpoint, f"its monitor is in a crash loop: {child.last_failure}")

    def _report_crash(self, endpoint: _RegisteredEndpoint, detail: str) -> None:
        poll_result = EndpointPolled(
            endpoint_id=endpoint.endpoint_id,
            time_ns=self._clock.time_ns(),
            outcome=QueryError("query_crashed", detail),
        )
        self._apply_poll_result(endpoint, poll_result)
