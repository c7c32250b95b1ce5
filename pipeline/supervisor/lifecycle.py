"""Decides when a run starts reading, stops and ends, and performs the actions of each transition."""

from tasktap.supervisor.components import RunComponents
from tasktap.supervisor.run_log import logger
from tasktap.supervisor.run_state import STOP_DRAIN_TIMEOUT_SECONDS
from tasktap.supervisor.status_reporter import StatusReporter


class RunLifecycle:
    def __init__(self, components: RunComponents, status_reporter: StatusReporter) -> None:
        self._components = components
        self._state_machine = components.state_machine
        self._channel_manager = components.channel_manager
        self._control_server = components.control_server
        self._process_manager = components.process_manager
        self._status_reporter = status_reporter

    def advance_run(self, *, is_stop_requested: bool) -> None:
        """Perform every action that is due. Calling it again with no change in between has no effect."""
        self._process_manager.start_due_children()
        self._components.endpoint_registry.process_deadlines()
        if is_stop_requested:
            self._advance_stop()
        if self._control_server.has_lost_waited_for_subscriber:
            self._control_server.has_lost_waited_for_subscriber = False
            for channel_number in self._channel_manager.open_channels:
                self._channel_manager.update_backpressure_cursor(channel_number)
        if self._can_start_reading():
            self._start_reading()
        if self._state_machine.state == "running":
            self._channel_manager.open_pending_channels(len(self._components.worker_pool.workers))
        self._channel_manager.device_arbiter.process_pending_requests()
        self._advance_workers()
        if self._can_end_run():
            self._end_run()
        self._status_reporter.broadcast_progress_if_changed()

    def should_exit(self) -> bool:
        control_server = self._control_server
        can_wait = self._channel_manager.pending_channels.allows_backpressure or control_server.has_observers
        return self._state_machine.should_exit(
            has_subscribers=len(control_server) > 0,
            must_wait_for_subscriber=can_wait and control_server.has_waited_for_subscriber,
        )

    def _can_start_reading(self) -> bool:
        return (
            self._state_machine.state == "waiting"
            and self._process_manager.all_children_ready
            and self._control_server.missing_subscriber_count == 0
        )

    def _start_reading(self) -> None:
        self._state_machine.mark_running()
        logger.info("all processes have started; reading the sources")
        self._components.recording_guard.start()
        for gap in self._components.source_gaps:
            self._components.event_publisher.publish_event(gap)
        # Broadcast now, so that subscribers connect to the workers while the first channels open.
        self._status_reporter.broadcast_progress_if_changed()

    def _advance_workers(self) -> None:
        worker_pool = self._components.worker_pool
        load_balancer = self._components.load_balancer
        load_balancer.balance_channels(worker_pool.list_usable_workers())
        while drained_workers := worker_pool.advance_scaling(
            has_channels=lambda worker: bool(self._channel_manager.list_owned_channels(worker)),
            is_migrating=load_balancer.is_migrating,
        ):
            self._process_manager.terminate_children(drained_workers)

    def _advance_stop(self) -> None:
        if self._state_machine.request_stop():
            logger.info("stopping")
            if self._components.feed_listener:
                self._components.feed_listener.close()
            self._channel_manager.stop_reading()
        if self._state_machine.has_subscriber_timeout_expired:
            self._control_server.stop_waiting_for_subscribers()
        if self._state_machine.has_drain_timeout_expired and self._channel_manager.open_channels:
            children = self._process_manager.essential_children
            channel_owners = [child for child in children if self._channel_manager.list_owned_channels(child)]
            self._process_manager.terminate_children(channel_owners)
            self._channel_manager.abort_all_channels(
                f"the channel did not drain within {STOP_DRAIN_TIMEOUT_SECONDS:g} s of the stop request"
            )

    def _can_end_run(self) -> bool:
        return (
            self._state_machine.state in ("running", "stopping")
            and not self._channel_manager.open_channels
            and self._channel_manager.pending_channels.is_exhausted
        )

    def _end_run(self) -> None:
        self._components.team_registry.destroy_all_teams()
        self._components.endpoint_registry.close()
        self._components.diagnosis_state.resolve_open_findings()
        self._state_machine.mark_ended()
        logger.info("run %s ended", self._components.run_id)
