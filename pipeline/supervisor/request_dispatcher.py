"""Passes each control request to the component that handles it."""

import functools
from collections.abc import Callable

from tasktap.schemas import control, wire
from tasktap.schemas.endpoints import AddEndpoint, RemoveEndpoints
from tasktap.shm.history_positions import find_cursor_since
from tasktap.supervisor.channels.archive import MAX_FETCH_BYTES
from tasktap.supervisor.components import RunComponents
from tasktap.supervisor.snapshot_collector import SnapshotCollector
from tasktap.supervisor.status_reporter import StatusReporter


class RequestDispatcher:
    def __init__(
        self,
        components: RunComponents,
        *,
        status_reporter: StatusReporter,
        snapshot_collector: SnapshotCollector,
        receive_worker_messages: Callable[[], None],
    ) -> None:
        self._components = components
        self._status_reporter = status_reporter
        self._snapshot_collector = snapshot_collector
        self._receive_worker_messages = receive_worker_messages

    def can_affect_lifecycle(self, request: control.ControlRequest) -> bool:
        """Return False for the most frequent requests, which affect at most their own open channel."""
        if isinstance(request, control.Ack | control.Fetch):
            open_channels = self._components.channel_manager.open_channels
            return request.channel != wire.RUN_CHANNEL and request.channel not in open_channels
        return not isinstance(request, control.GetReport)

    def dispatch_request(self, peer: bytes, request: control.ControlRequest) -> None:
        components = self._components
        channel_manager = components.channel_manager
        send_reply = functools.partial(components.control_server.send_reply, peer)
        match request:
            case control.Subscribe():
                self._handle_subscribe(peer, request)
            case control.Ack():
                components.control_server.record_acknowledgement(peer, request)
                channel_manager.update_backpressure_cursor(request.channel)
            case control.Fetch():
                frames = [frame for message in self._fetch_messages(request) for frame in message]
                send_reply(control.Fetched(request.channel), frames)
            case control.GetReport():
                self._snapshot_collector.request_snapshot(peer)
            case control.GetChannelTeams():
                # A worker sends `GroupJoined` before it publishes the batch, so that message is queued.
                self._receive_worker_messages()
                send_reply(components.team_registry.get_channel_teams(request.channel))
            case control.Leave():
                components.control_server.remove_peer(peer, is_permanent=True)
            case control.CreateTeam() | control.JoinTeam() | control.LeaveTeam():
                send_reply(components.team_registry.handle_request(request))
            case AddEndpoint() | RemoveEndpoints():
                components.endpoint_registry.handle_request(request, send_reply)
            case control.ExpectPause():
                refusal = components.team_registry.refuse_unknown_devices(request.devices or ())
                send_reply(refusal or components.diagnosis_state.expect_pause(request))
            case control.GetStatus():
                send_reply(self._status_reporter.get_run_status())
            case control.Pause() | control.Resume():
                pending_plans = [channel.plan for channel in channel_manager.pending_channels.live_channels]
                channel_manager.device_arbiter.handle_request(request, pending_plans, send_reply)
            case control.Scale() if components.state_machine.state in ("stopping", "ended"):
                send_reply(control.Refused("the run is ending"))
            case control.Scale():
                components.worker_pool.scale_workers(request.workers, send_reply)

    def _fetch_messages(self, request: control.Fetch) -> list[wire.WireMessage]:
        if request.channel == wire.RUN_CHANNEL:
            return self._components.event_publisher.history.read(request.number, MAX_FETCH_BYTES)
        return self._components.channel_manager.fetch_messages(request.channel, request.number)

    def _handle_subscribe(self, peer: bytes, request: control.Subscribe) -> None:
        components = self._components
        channel_manager = components.channel_manager
        subscriber = components.control_server.add_subscriber(peer, request)
        if subscriber is None:
            return
        since_ns = components.clock.monotonic_ns() - request.age_ns
        truncations: list[control.HistoryTruncation] = []
        if subscriber.is_waited_for or (since_ns <= components.start_ns and not request.only_held):
            position = control.SubscriberPosition.from_run_start(components.run_id)
        else:
            cursors, truncations = channel_manager.seek_to_time(since_ns)
            run_channel_cursor = find_cursor_since(components.event_publisher.history, since_ns)
            position = control.SubscriberPosition(
                run=components.run_id,
                newest=channel_manager.last_channel_number,
                cursors=[run_channel_cursor, *cursors],
            )
        welcome = control.Welcome(
            position=position,
            endpoints=self._status_reporter.list_publisher_socket_names(),
            waited_for=subscriber.is_waited_for and channel_manager.pending_channels.allows_backpressure,
            teams=tuple(components.team_registry.list_teams()),
            truncations=tuple(truncations),
        )
        components.control_server.send_reply(peer, welcome)
        self._status_reporter.force_next_broadcast()
