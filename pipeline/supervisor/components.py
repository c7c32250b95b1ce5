"""Creates and connects the long-lived objects of a run."""

import functools
import itertools
import math
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import msgspec
import zmq

from tasktap.run_directory import EVENTS_SOCKET_NAME, RunDirectory
from tasktap.schemas.process_messages import GATEWAY_PROCESS_NAME, HISTORY_READER_PROCESS_NAMES, ChildConfig
from tasktap.schemas.settings import Settings
from tasktap.schemas.source_plans import SourcePlan
from tasktap.sources.synthetic.options import get_flapping_endpoints
from tasktap.supervisor.accelerator_resource import AcceleratorResource
from tasktap.supervisor.channels.load_balancer import LoadBalancer
from tasktap.supervisor.channels.manager import ChannelManager
from tasktap.supervisor.clock import Clock
from tasktap.supervisor.control_server import ControlServer, create_control_socket
from tasktap.supervisor.diagnosis_state import DiagnosisState
from tasktap.supervisor.endpoints.registry import EndpointRegistry
from tasktap.supervisor.event_publisher import EventPublisher
from tasktap.supervisor.feed_listener import FeedListener
from tasktap.supervisor.processes.child import ChildProcess
from tasktap.supervisor.processes.manager import ProcessManager
from tasktap.supervisor.processes.observer_assignment import assign_observers_to_processes
from tasktap.supervisor.processes.restart_policy import RestartPolicy
from tasktap.supervisor.processes.worker_pool import WorkerPool
from tasktap.supervisor.recording_guard import RecordingGuard
from tasktap.supervisor.role_policies import ChannelOwnerPolicy, ObserverPolicy, WorkerPolicy
from tasktap.supervisor.run_log import RunLog
from tasktap.supervisor.run_state import RunStateMachine
from tasktap.supervisor.team_registry import create_team_registry

MAX_CAPTURE_PRODUCERS = 8  # A shell wildcard can expand to a thousand captures.


class RunComponents:
    """The objects that the event loop drives. Children are registered here, but the loop starts them."""

    def __init__(
        self,
        *,
        sources: list[SourcePlan],
        settings: Settings,
        directory: RunDirectory,
        expected_subscribers: list[str],
        zmq_context: zmq.Context[zmq.Socket[bytes]],
        clock: Clock,
    ) -> None:
        self.run_id = secrets.token_hex(8)
        self.settings = settings
        self.clock = clock
        self.start_ns = clock.monotonic_ns()
        self.source_gaps = [gap for source in sources for gap in source.gaps]
        self.state_machine = RunStateMachine(clock)
        self.run_log = RunLog()
        self.recording_guard = RecordingGuard(settings.record, self.run_id)
        self.event_publisher = EventPublisher(
            directory.create_publisher(zmq_context, EVENTS_SOCKET_NAME),
            run_id=self.run_id,
            run_log=self.run_log,
            clock=clock,
        )
        publish_event = self.event_publisher.publish_event

        is_watcher_enabled = settings.watch and any(source.is_live for source in sources)
        observer_targets_by_process = assign_observers_to_processes(
            msgspec.structs.replace(settings, watch=is_watcher_enabled)
        )
        self.control_server = ControlServer(
            create_control_socket(zmq_context, directory),
            required_subscriber_count=settings.wait_for,
            observer_names=observer_targets_by_process,
            expected_subscribers=expected_subscribers,
        )
        self.diagnosis_state = DiagnosisState(publish_event, clock, is_watcher_enabled=is_watcher_enabled)

        base_config = ChildConfig(
            name="",
            run=self.run_id,
            directory=os.fsencode(directory.path),
            # The path may not be valid UTF-8, so children get it only as bytes.
            settings=msgspec.structs.replace(settings, directory=None),
            argument="",
        )
        self.process_manager = ProcessManager(base_config, publish_event, clock)
        self.endpoint_registry = self._create_endpoint_registry(sources)

        resource = AcceleratorResource.from_sources(sources)
        self.team_registry = create_team_registry(sources, settings, publish_event, resource)
        self.channel_manager = ChannelManager(
            run_id=self.run_id,
            settings=settings,
            get_first_needed_message=self.control_server.get_first_needed_message,
            team_registry=self.team_registry,
            publish_event=publish_event,
            run_log=self.run_log,
            clock=clock,
        )
        self.load_balancer = LoadBalancer(
            self.channel_manager.open_channels, self.channel_manager.abort_channel
        )
        self.channel_manager.enqueue_sources(self._add_producers(sources))
        self.worker_pool = self._create_worker_pool(resource)
        self._observer_policy = ObserverPolicy(
            settings.hang_seconds, self.channel_manager, self.control_server
        )
        self._add_observers(observer_targets_by_process)
        if settings.listen:
            gateway_policy = RestartPolicy(settings.hang_seconds)
            self.process_manager.add_child(GATEWAY_PROCESS_NAME, role="gateway", policy=gateway_policy)

        self.feed_listener: FeedListener | None = None
        if any(source.is_feed for source in sources):
            self.feed_listener = FeedListener(
                directory.listen_for_feeds(settings.feed_group or settings.group),
                open_feed_channel=self.channel_manager.open_feed_channel,
                expect_pause=self.diagnosis_state.expect_pause,
                publish_event=publish_event,
                clock=clock,
                sysfs=Path(settings.sysfs),
            )

    def list_errors(self) -> list[str]:
        """Return the errors that make the run fail once it has ended."""
        return [*self.channel_manager.errors, *self._observer_policy.error_by_process.values()]

    def close(self) -> None:
        if self.feed_listener:
            self.feed_listener.close()
        self.endpoint_registry.close()
        self.process_manager.terminate_children(self.process_manager.essential_children)
        self.recording_guard.close()
        self.channel_manager.close()
        self.run_log.flush_summaries(math.inf)

    def _create_endpoint_registry(self, sources: list[SourcePlan]) -> EndpointRegistry:
        endpoints = (*self.settings.endpoints, *get_flapping_endpoints(sources))
        has_feed = any(source.is_feed for source in sources)
        has_live_channel = any(plan.is_live for source in sources for plan in source.channels)
        return EndpointRegistry(
            msgspec.structs.replace(self.settings, endpoints=endpoints),
            process_manager=self.process_manager,
            publish_event=self.event_publisher.publish_event,
            clock=self.clock,
            is_live=has_feed or has_live_channel,
        )

    def _add_producers(self, sources: list[SourcePlan]) -> Iterator[tuple[SourcePlan, ChildProcess]]:
        """Yield each source with its producer.

        A live source has a dedicated producer. Captures share up to `MAX_CAPTURE_PRODUCERS`, round-robin.
        """
        policy = ChannelOwnerPolicy(self.settings.hang_seconds, self.channel_manager, self.state_machine)
        producer_indexes = itertools.count()

        def add_producer(discovery_spec: str = "") -> ChildProcess:
            name = f"producer-{next(producer_indexes)}"
            return self.process_manager.add_child(
                name, role="producer", policy=policy, argument=discovery_spec
            )

        # The generator is lazy, so a producer is added only when a capture needs it.
        capture_producers = itertools.cycle(add_producer() for _ in range(MAX_CAPTURE_PRODUCERS))
        for source in sources:
            if source.is_live:
                yield source, add_producer(source.discovery_spec or "")
            else:
                yield source, next(capture_producers)

    def _create_worker_pool(self, resource: AcceleratorResource) -> WorkerPool:
        policy = WorkerPolicy(
            self.settings.hang_seconds,
            self.channel_manager,
            self.state_machine,
            remove_exited_worker=lambda worker: self.worker_pool.remove_exited_worker(worker),
        )
        worker_pool = WorkerPool(
            create_worker=functools.partial(self.process_manager.add_child, role="worker", policy=policy),
            publish_event=self.event_publisher.publish_event,
            resource=resource,
            handover_timeout_seconds=self.settings.hang_seconds,
        )
        for _ in range(self.settings.workers):
            worker_pool.add_worker()
        return worker_pool

    def _add_observers(self, targets_by_process: dict[str, list[str]]) -> None:
        for name, targets in targets_by_process.items():
            child = self.process_manager.add_child(
                name, role="observer", policy=self._observer_policy, argument="\n".join(targets)
            )
            if name in HISTORY_READER_PROCESS_NAMES:
                self.channel_manager.history_readers.append(child)
