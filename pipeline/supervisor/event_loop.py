"""The supervisor's poll loop, and the routing of the messages that it receives from children."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

from tasktap.run_directory import RunDirectory
from tasktap.schemas.endpoints import EndpointDiscovered, EndpointPolled, EndpointUnwatched
from tasktap.schemas.events import BridgeChanged, EventMessage, Gap, ObserverFailed
from tasktap.schemas.process_messages import (
    ChannelDiscovered,
    ChannelHealthUpdate,
    ChannelReleased,
    ChildMessage,
    DeviceConditionUpdate,
    DiscoveryFinished,
    EventPublished,
    GroupJoined,
)
from tasktap.schemas.settings import Settings
from tasktap.schemas.source_plans import SourcePlan
from tasktap.supervisor.clock import Clock
from tasktap.supervisor.components import RunComponents
from tasktap.supervisor.lifecycle import RunLifecycle
from tasktap.supervisor.processes import forkserver
from tasktap.supervisor.processes.child import PINGS_PER_HANG_TIMEOUT, ChildProcess
from tasktap.supervisor.request_dispatcher import RequestDispatcher
from tasktap.supervisor.snapshot_collector import SnapshotCollector
from tasktap.supervisor.status_reporter import StatusReporter

TICK_INTERVAL_SECONDS = 0.25
IDLE_CHECK_INTERVAL_SECONDS = 1.0  # While the run is idle, the ticks in between only send the heartbeat.
SOCKET_LINGER_MS = 100

# Takes the run's state, and whether every essential child has started.
type IterationCallback = Callable[[str, bool], None]


class SupervisorEventLoop:
    """Runs in one thread. Other threads may call only the `request_*` methods and `enqueue_event`."""

    def __init__(
        self,
        sources: list[SourcePlan],
        settings: Settings,
        directory: RunDirectory,
        expected_subscribers: list[str],
        clock: Clock = time,
    ) -> None:
        self._wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._clock = clock
        self._is_stop_requested = False
        self._is_abort_requested = False
        self._queued_events: deque[EventMessage] = deque()
        self._should_advance_run = True  # Whether anything has happened that the lifecycle could act on.
        self._last_tick_time = clock.monotonic()
        self._liveness_check_deadline = 0.0

        self._zmq_context = zmq.Context()
        self._zmq_context.setsockopt(zmq.LINGER, SOCKET_LINGER_MS)
        try:
            self._components = RunComponents(
                sources=sources,
                settings=settings,
                directory=directory,
                expected_subscribers=expected_subscribers,
                zmq_context=self._zmq_context,
                clock=clock,
            )
        except BaseException:
            # If the garbage collector destroyed the context, it could block an arbitrary thread for ever.
            self._zmq_context.destroy()
            raise
        self._status_reporter = StatusReporter(self._components)
        self._lifecycle = RunLifecycle(self._components, self._status_reporter)
        self._snapshot_collector = SnapshotCollector(
            self._components.channel_manager.open_channels,
            annotate_status=self._components.diagnosis_state.annotate_status,
            send_report=self._status_reporter.send_report,
            clock=clock,
        )
        self._request_dispatcher = RequestDispatcher(
            self._components,
            status_reporter=self._status_reporter,
            snapshot_collector=self._snapshot_collector,
            receive_worker_messages=self._receive_worker_messages,
        )

    def __del__(self) -> None:
        os.close(self._wakeup_fd)  # Not in `close`, because another thread may still wake the loop.

    @property
    def run_id(self) -> str:
        return self._components.run_id

    @property
    def children_ready_event(self) -> threading.Event:
        return self._components.process_manager.children_ready_event

    def list_errors(self) -> list[str]:
        return self._components.list_errors()

    def request_stop(self) -> None:
        """Make the run drain its channels and end. This is safe in a signal handler."""
        self._is_stop_requested = True
        self._wake_loop()

    def request_abort(self) -> None:
        """Make `run` return without draining the channels."""
        self._is_abort_requested = True
        self._wake_loop()

    def enqueue_event(self, event: EventMessage) -> None:
        """Make the loop publish `event` on the run channel."""
        self._queued_events.append(event)
        self._wake_loop()

    def run(self, on_iteration: IterationCallback) -> None:
        """Serve until the run is over. Call `on_iteration` after each lifecycle step and each tick."""
        self._advance_run()
        while not (self._is_abort_requested or self._lifecycle.should_exit()):
            self._poll_until_change(on_iteration)
            self._advance_run()
            self._report_iteration(on_iteration)

    def close(self) -> None:
        self._components.close()
        self._zmq_context.destroy()

    def _wake_loop(self) -> None:
        os.eventfd_write(self._wakeup_fd, 1)

    def _report_iteration(self, on_iteration: IterationCallback) -> None:
        on_iteration(self._components.state_machine.state, self.children_ready_event.is_set())

    def _advance_run(self) -> None:
        # Read the flag first, so that an event that was enqueued before the stop request precedes the end.
        is_stop_requested = self._is_stop_requested
        while self._queued_events:
            self._components.event_publisher.publish_event(self._queued_events.popleft())
        self._lifecycle.advance_run(is_stop_requested=is_stop_requested)

    def _poll_until_change(self, on_iteration: IterationCallback) -> None:
        """Handle requests, messages and ticks until one of them sets `_should_advance_run`.

        Anything that changes the set of descriptors sets that flag, so the set is built once per call.
        """
        control_server = self._components.control_server
        process_manager = self._components.process_manager
        feed_listener = self._components.feed_listener
        children = process_manager.list_active_children()
        child_by_fd = {child.connection.fileno(): child for child in children if child.connection}
        pollables = [control_server.socket, self._wakeup_fd, *child_by_fd]
        if feed_listener and self._components.state_machine.state == "running":
            pollables += feed_listener.get_poll_descriptors()
        poll_items: list[Any] = [(pollable, zmq.POLLIN) for pollable in pollables]
        restart_deadline = process_manager.get_next_restart_deadline()

        self._should_advance_run = False
        while not self._should_advance_run:
            tick_deadline = self._last_tick_time + TICK_INTERVAL_SECONDS
            poll_deadline = min(restart_deadline, tick_deadline, self._snapshot_collector.reply_deadline)
            timeout_ms = max(math.floor((poll_deadline - self._clock.monotonic()) * 1000) + 1, 0)
            ready_items: list[Any] = zmq.zmq_poll(poll_items, timeout_ms)
            for pollable, _ in ready_items:
                if pollable is control_server.socket:
                    self._receive_requests()
                elif pollable in child_by_fd:
                    self._receive_child_messages(child_by_fd[pollable])
                elif pollable == self._wakeup_fd:
                    os.eventfd_read(self._wakeup_fd)
                    self._should_advance_run = True
                elif feed_listener:
                    feed_listener.accept_connections()
                    self._should_advance_run = True
            self._snapshot_collector.send_due_reports()
            now = self._clock.monotonic()
            if now >= tick_deadline:
                self._run_tick(now, children)
                self._report_iteration(on_iteration)
            if control_server.has_lost_waited_for_subscriber or now >= restart_deadline:
                self._should_advance_run = True

    def _run_tick(self, now: float, children: list[ChildProcess]) -> None:
        # Time in which the supervisor itself was suspended must not count towards a child's hang timeout.
        elapsed_seconds = min(now - self._last_tick_time, 2 * TICK_INTERVAL_SECONDS)
        self._last_tick_time = now
        self._status_reporter.send_heartbeat()
        self._components.run_log.flush_summaries(now)
        if now >= self._liveness_check_deadline or not self._is_idle(now, children):
            ping_interval_seconds = self._components.settings.hang_seconds / PINGS_PER_HANG_TIMEOUT
            self._liveness_check_deadline = now + min(ping_interval_seconds, IDLE_CHECK_INTERVAL_SECONDS)
            self._components.process_manager.check_liveness(elapsed_seconds)
            self._should_advance_run = True

    def _is_idle(self, now: float, children: list[ChildProcess]) -> bool:
        """Return whether no timer needs a check at this tick."""
        return (
            self._components.state_machine.state == "running"
            and all(child.is_idle for child in children)
            and self._components.channel_manager.device_arbiter.is_idle
            and now < self._components.endpoint_registry.next_deadline
            and forkserver.get_forkserver_pid() is not None
        )

    def _receive_requests(self) -> None:
        for peer, request in self._components.control_server.receive_requests():
            if self._request_dispatcher.can_affect_lifecycle(request):
                self._should_advance_run = True
            self._request_dispatcher.dispatch_request(peer, request)

    def _receive_worker_messages(self) -> None:
        for worker in list(self._components.worker_pool.workers):
            self._receive_child_messages(worker)

    def _receive_child_messages(self, child: ChildProcess) -> None:
        was_ready = child.is_ready
        self._components.process_manager.receive_messages(child, self._route_child_message)
        if not (was_ready and child.is_ready):  # It is starting, or it has exited.
            self._should_advance_run = True

    def _route_child_message(self, child: ChildProcess, message: ChildMessage) -> None:
        """Pass `message` to the component that handles it. Ignore a message about a closed channel."""
        components = self._components
        channel_manager = components.channel_manager
        open_channels = channel_manager.open_channels
        if not isinstance(message, ChannelHealthUpdate | EventPublished):
            self._should_advance_run = True
        match message:
            case ChannelDiscovered():
                channel_manager.pending_channels.add_discovered_channel(child, message)
            case DiscoveryFinished():
                channel_manager.pending_channels.finish_discovery(child)
            case ChannelReleased():
                if channel := open_channels.get(message.channel):
                    channel_manager.handle_channel_released(channel, child, message)
            case EventPublished():
                if channel := open_channels.get(message.event.channel):
                    channel_manager.log_channel_event(channel, message.event)
            case GroupJoined():
                if channel := open_channels.get(message.channel):
                    components.team_registry.add_group_member(
                        channel.attach_command.identity, message.membership
                    )
            case DeviceConditionUpdate():
                if channel := open_channels.get(message.channel):
                    channel_manager.device_arbiter.handle_condition_update(channel, message)
            case Gap() | ObserverFailed() | BridgeChanged():
                components.event_publisher.publish_event(message)
            case EndpointPolled() | EndpointUnwatched() | EndpointDiscovered():
                components.endpoint_registry.handle_child_message(child, message)
            case _:  # The type checker verifies that only the watcher's messages remain.
                components.diagnosis_state.handle_watcher_message(message)
