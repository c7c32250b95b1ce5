"""Builds and sends the messages that describe a run: `RunStatus`, `Progress` and `Report`."""

import os
from collections.abc import Iterable

from tasktap.run_directory import EVENTS_SOCKET_NAME
from tasktap.schemas import control
from tasktap.schemas.process_messages import WATCHER_PROCESS_NAME
from tasktap.shm.history_positions import get_history_head
from tasktap.supervisor.components import RunComponents
from tasktap.supervisor.processes import forkserver


class StatusReporter:
    def __init__(self, components: RunComponents) -> None:
        self._components = components
        # The publisher socket names, the channel change count, and whether the run had ended.
        self._last_broadcast_state: tuple[list[str], int, bool] | None = None

    def list_publisher_socket_names(self) -> list[str]:
        """Return the sockets that a subscriber connects to, which the wire format calls `endpoints`."""
        workers = self._components.worker_pool.workers
        return [EVENTS_SOCKET_NAME, *(worker.name for worker in workers if worker.was_ever_ready)]

    def get_run_status(self) -> control.RunStatus:
        components = self._components
        subscriber_count = len(components.control_server)
        if WATCHER_PROCESS_NAME in components.control_server:
            subscriber_count -= 1
        channel_statuses = components.channel_manager.list_statuses()
        return control.RunStatus(
            run=components.run_id,
            state=components.state_machine.state,
            uptime_seconds=(components.clock.monotonic_ns() - components.start_ns) / 1e9,
            subscribers=subscriber_count,
            processes=self._list_process_statuses(),
            channels=[components.diagnosis_state.annotate_status(status) for status in channel_statuses],
            queued_channels=len(components.channel_manager.pending_channels),
            teams=components.team_registry.list_teams(),
            endpoints=components.endpoint_registry.list_endpoint_statuses(),
            bridge=components.event_publisher.last_bridge_event,
        )

    def send_report(
        self, peers: Iterable[bytes], time_ns: int, channel_reports: list[control.ChannelReport]
    ) -> None:
        control_server = self._components.control_server
        report = control.Report(
            time_ns=time_ns,
            processes=self._list_process_statuses(),
            channels=channel_reports,
            teams=self._components.team_registry.list_teams(),
            endpoints=self._components.endpoint_registry.list_endpoint_statuses(),
        )
        for peer in peers:
            if control_server.is_history_reader(peer):  # It gets no periodic heartbeat.
                control_server.send_reply(peer, self._make_progress())
            control_server.send_reply(peer, report)

    def send_heartbeat(self) -> None:
        self._components.control_server.broadcast_progress(self._make_progress, has_changed=False)

    def broadcast_progress_if_changed(self) -> None:
        """Send `Progress` if a worker or channel has been added or removed, or the run has ended."""
        current_state = (
            self.list_publisher_socket_names(),
            self._components.channel_manager.change_count,
            self._components.state_machine.state == "ended",
        )
        if current_state != self._last_broadcast_state:
            self._last_broadcast_state = current_state
            self._components.control_server.broadcast_progress(self._make_progress, has_changed=True)

    def force_next_broadcast(self) -> None:
        """Make the next call of `broadcast_progress_if_changed` send, even if nothing has changed."""
        self._last_broadcast_state = None

    def _make_progress(self) -> control.Progress:
        channel_manager = self._components.channel_manager
        histories = [self._components.event_publisher.history]
        histories += [channel.memory.history for channel in channel_manager.open_channels.values()]
        has_ended = self._components.state_machine.state == "ended"
        return control.Progress(
            endpoints=self.list_publisher_socket_names(),
            newest=channel_manager.last_channel_number,
            open=[get_history_head(history) for history in histories],
            ended=has_ended,
            closed=channel_manager.archive.list_heads() if has_ended else (),
        )

    def _list_process_statuses(self) -> list[control.ProcessStatus]:
        pid_by_name = {"supervisor": os.getpid(), "forkserver": forkserver.get_forkserver_pid()}
        statuses = [
            control.ProcessStatus(name=name, role=name, pid=pid, state="running" if pid else "starting")
            for name, pid in pid_by_name.items()
        ]
        statuses += [child.get_status() for child in self._components.process_manager.essential_children]
        return statuses + self._components.endpoint_registry.list_process_statuses()
