"""The bridge observer. It encodes a run as payloads, which another thread sends, so it never blocks on NATS.

Its subscriber position and the write positions of its queues are committed atomically, so a restarted bridge
encodes each event and task exactly once.
"""

import sys
import time
from collections.abc import Collection

import msgspec

from tasktap import ChannelOpened, Gap, Job, Snapshot, TaskBatch, TeamChanged, teams
from tasktap.nats.codec import PayloadCodec
from tasktap.nats.connection import CONNECTING_MESSAGE, NatsConnection
from tasktap.schemas import wire
from tasktap.schemas.control import SubscriberPosition
from tasktap.schemas.events import BridgeChanged, DiagnosisEvent, EventMessage
from tasktap.schemas.fleet import STREAM_KINDS, EventBatch, EventBatchItem, StreamKind
from tasktap.schemas.limits import MIB
from tasktap.schemas.summaries import Thresholds
from tasktap.schemas.teams import WORLD_TEAM_NAME
from tasktap.workers.observers.bridge.membership_tracker import MembershipTracker, resolve_team_names
from tasktap.workers.observers.bridge.payload_queue import (
    QUEUE_OVERHEAD_BYTES,
    PayloadQueue,
    PayloadQueuePosition,
)
from tasktap.workers.observers.bridge.publisher import StreamPublisher
from tasktap.workers.observers.bridge.summary_builder import HostSummaryBuilder, SummaryBuilderState
from tasktap.workers.observers.bridge.task_forwarder import TaskForwarder
from tasktap.workers.observers.built_in import BuiltInObserver, ObserverContext
from tasktap.workers.observers.checkpoint import Checkpoint
from tasktap.workers.observers.loss_reporter import LossReporter

QUEUE_CAPACITY_BYTES: dict[StreamKind, int] = {"events": 4 * MIB, "summaries": 4 * MIB, "tasks": 64 * MIB}
MAX_EVENTS_PER_PAYLOAD = 256
ERROR_REPORT_INTERVAL_SECONDS = 30.0  # The minimum time between two error messages of one outage.
DRAIN_TIMEOUT_SECONDS = 2.0  # At the end of the run, the longest wait for the server to accept a payload.
DRAIN_POLL_INTERVAL_SECONDS = 0.005
# `persistent_state` holds the checkpoint, and then the queues.
_CHECKPOINT_REGION_BYTES = 8 * MIB


class _SummaryState(msgspec.Struct, array_like=True):
    """The state at the last summary. A restarted bridge reads the run again from `position`."""

    position: SubscriberPosition
    builder_state: SummaryBuilderState
    memberships: MembershipTracker
    has_ended: bool


class _BridgeState(msgspec.Struct, array_like=True):
    """The state at the last payload of any stream."""

    # A `_SummaryState`. It is encoded at each summary, because later batches modify its objects.
    encoded_summary_state: bytes
    write_positions: list[PayloadQueuePosition]  # In the order of `STREAM_KINDS`.
    next_task_indexes: dict[int, int]
    has_queued_final_payload: bool = False
    loss_reporter: LossReporter = msgspec.field(default_factory=lambda: LossReporter("bridge"))


def _make_initial_state(run: str) -> _BridgeState:
    summary_state = _SummaryState(
        position=SubscriberPosition.from_run_start(run),
        builder_state=SummaryBuilderState(),
        memberships=MembershipTracker(),
        has_ended=False,
    )
    return _BridgeState(
        encoded_summary_state=wire.encode(summary_state),
        write_positions=[PayloadQueuePosition() for _ in STREAM_KINDS],
        next_task_indexes={},
    )


class BridgeObserver(BuiltInObserver):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        settings = context.settings
        self._settings = settings
        self._host = str(settings.nats_host)
        self._thresholds = Thresholds.from_settings(settings)
        self._codec = PayloadCodec()
        self._forwarded_teams = frozenset([WORLD_TEAM_NAME] if settings.nats_tasks else settings.nats_teams)
        self._pending_events: list[EventBatchItem] = []
        self._last_reported_error: str | None = None  # None before the first report; empty if connected.
        self._last_report_seconds = time.monotonic()
        # The teams of a batch must be known when it is read.
        self.needs_ordered_events = bool(self._forwarded_teams)
        self.snapshot_seconds = self._thresholds.summary_period_ns / 1e9

    def restore_state(self, run: str) -> SubscriberPosition | None:
        self._checkpoint = Checkpoint(self.context.persistent_state[:_CHECKPOINT_REGION_BYTES], _BridgeState)
        state = self._checkpoint.load() or _make_initial_state(run)
        self._encoded_summary_state = state.encoded_summary_state
        self._summary_state = msgspec.msgpack.decode(state.encoded_summary_state, type=_SummaryState)
        self._memberships = self._summary_state.memberships
        self._has_queued_final_payload = state.has_queued_final_payload
        self._loss_reporter = state.loss_reporter
        self._queues = self._open_queues(state.write_positions)
        self._summary_builder = HostSummaryBuilder(
            self._host, run, self._thresholds, self._summary_state.builder_state
        )
        self._task_forwarder = TaskForwarder(self._queues["tasks"], state.next_task_indexes)
        self._start_publishers(run)
        for team in teams(self.context.run_directory).values():  # The first summary can precede their events.
            self._memberships.update_team(team, time.time_ns())
        return self._summary_state.position

    def _open_queues(self, write_positions: list[PayloadQueuePosition]) -> dict[StreamKind, PayloadQueue]:
        queues = {}
        start_offset = _CHECKPOINT_REGION_BYTES
        for stream_kind, write_position in zip(STREAM_KINDS, write_positions, strict=True):
            end_offset = start_offset + QUEUE_OVERHEAD_BYTES + QUEUE_CAPACITY_BYTES[stream_kind]
            queues[stream_kind] = PayloadQueue(
                self.context.persistent_state[start_offset:end_offset], write_position
            )
            start_offset = end_offset
        return queues

    def _start_publishers(self, run: str) -> None:
        settings = self._settings
        client_name = f"tasktap bridge {self._host}"
        self._nats_connection = NatsConnection(str(settings.nats), settings.nats_login, client_name)
        self._publishers = [
            StreamPublisher(
                self._nats_connection, stream_kind, queue, host=self._host, run=run, settings=settings
            )
            for stream_kind, queue in self._queues.items()
        ]
        self._nats_connection.start(*(publisher.run for publisher in self._publishers))

    def on_tasks(self, batch: TaskBatch) -> None:
        self._memberships.register_batch_groups(batch)
        self._summary_builder.add_batch(batch)
        if self._forwarded_teams:
            team_names = self._get_teams_if_forwarded(batch.channel, batch.device, batch.job)
            self._task_forwarder.add_batch(batch, team_names)

    def on_gap(self, gap: Gap) -> None:
        if gap.stage == "bridge":
            return  # This is the bridge's report to its own host. The fleet gets a separate gap for the loss.
        self._summary_builder.add_gap(gap)
        if gap.stage == "subscriber":
            gap = msgspec.structs.replace(gap, stage="bridge", reason="it fell behind the run")
            self._loss_reporter.add_gap(gap)
            team_names = self._get_teams_if_forwarded(gap.channel, gap.device, Job())
            if gap.unit == "tasks" and team_names is not None:
                next_task_indexes = {
                    cursor.channel: cursor.first for cursor in self.context.get_position().cursors
                }
                self._task_forwarder.add_gap(gap, next_task_indexes.get(gap.channel), team_names)
                return
        self.on_event(gap)

    def on_event(self, event: EventMessage) -> None:
        match event:
            case ChannelOpened():
                self._memberships.register_job(event.channel, event.job)
            case TeamChanged():
                self._memberships.update_team(event.team, event.time_ns)
        device = getattr(event, "device", None)
        channel = getattr(event, "channel", wire.RUN_CHANNEL)
        team_names = None if device is None else self._memberships.get_team_names(channel, device)
        if isinstance(event, DiagnosisEvent) and channel not in self._memberships.job_memberships:
            team_names = None  # The channel has closed, so its job's teams are no longer known.
        self._pending_events.append(EventBatchItem(count=1, teams=team_names, body=wire.encode(event)))

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self._memberships.apply_snapshot(snapshot.teams, snapshot.time_ns)
        self._queue_summary_and_events(snapshot, is_last=False)

    def run_periodic_tasks(self) -> None:
        if self._task_forwarder.is_flush_due:
            self._save_checkpoint()
        self._report_connection_state()

    def on_end(self) -> None:
        empty_snapshot = Snapshot(time_ns=time.time_ns(), processes=[], channels=[], teams=[])
        self._queue_summary_and_events(empty_snapshot, is_last=True)
        has_sent_all = self._wait_until_sent(self._queues.values())
        event_queue = self._queues["events"]
        if event_queue.is_empty and not self._has_queued_final_payload:
            self._queue_final_payload()
            if not self._wait_until_sent([event_queue]):
                has_sent_all = False
        if not has_sent_all:
            self._report_unsent_items()

    def _queue_final_payload(self) -> None:
        """Queue the payload that ends the run, with the totals from which a reader sizes its last gaps."""
        totals: dict[StreamKind, tuple[int, int, int]] = {}
        for stream_kind, queue in self._queues.items():
            if stream_kind != "events":
                position = queue.write_position
                stored_count = position.total_count - queue.unsent_count
                totals[stream_kind] = (position.next_payload_number, position.total_count, stored_count)
        payload = self._codec.encode_payload(EventBatch(items=[], totals=totals))
        self._queues["events"].add_payload(payload, item_count=0, is_last=True)
        self._has_queued_final_payload = True
        self._save_checkpoint()

    def _wait_until_sent(self, queues: Collection[PayloadQueue]) -> bool:
        """Return True once `queues` are empty, or False after `DRAIN_TIMEOUT_SECONDS` without progress."""
        start_seconds = time.monotonic()
        while not all(queue.is_empty for queue in queues):
            last_sent_seconds = max(publisher.last_sent_seconds for publisher in self._publishers)
            if time.monotonic() > max(start_seconds, last_sent_seconds) + DRAIN_TIMEOUT_SECONDS:
                return False
            self.context.send_heartbeat()
            time.sleep(DRAIN_POLL_INTERVAL_SECONDS)
        return True

    def _get_teams_if_forwarded(self, channel: int, device: int | None, job: Job) -> tuple[str, ...] | None:
        """Return the team names of `channel`, or None if its tasks are not sent to the fleet."""
        team_names = () if device is None else self._memberships.get_team_names(channel, device)
        forwarded_names = resolve_team_names(self._forwarded_teams, self._host, job)
        return None if forwarded_names.isdisjoint((WORLD_TEAM_NAME, *team_names)) else team_names

    def _queue_summary_and_events(self, snapshot: Snapshot, *, is_last: bool) -> None:
        if self._summary_state.has_ended:
            return
        position = self.context.get_position()
        unfinished_channels = {cursor.channel for cursor in position.cursors}

        def is_closed(channel: int) -> bool:
            return is_last or (channel <= position.newest and channel not in unfinished_channels)

        summary_payload = self._summary_builder.build_payload(
            snapshot, is_closed, self._memberships, time.monotonic_ns()
        )
        self._queues["summaries"].add_payload(summary_payload, item_count=1, is_last=is_last)
        while self._pending_events:
            items = self._pending_events[:MAX_EVENTS_PER_PAYLOAD]
            del self._pending_events[:MAX_EVENTS_PER_PAYLOAD]
            self._queues["events"].add_payload(self._codec.encode_payload(EventBatch(items)), len(items))
        self._memberships.remove_closed_channels(is_closed)
        self._task_forwarder.remove_closed_channels(is_closed)
        self._summary_state.position = position
        self._summary_state.has_ended = is_last
        self._encoded_summary_state = wire.encode(self._summary_state)
        self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        """Save the state, and then let the publishers send every queued payload."""
        self._task_forwarder.flush()
        self._report_losses()
        state = _BridgeState(
            encoded_summary_state=self._encoded_summary_state,
            write_positions=[queue.write_position for queue in self._queues.values()],
            next_task_indexes=self._task_forwarder.next_task_indexes,
            has_queued_final_payload=self._has_queued_final_payload,
            loss_reporter=self._loss_reporter,
        )
        self._checkpoint.save(state)
        for queue in self._queues.values():
            queue.mark_committed()
        self._nats_connection.notify_coroutines()

    def _report_losses(self) -> None:
        for stream_kind, queue in self._queues.items():
            if dropped_count := queue.pop_dropped_count():
                gap = Gap(
                    channel=wire.RUN_CHANNEL,
                    device=None,
                    stage="bridge",
                    reason="its buffer was full",
                    count=dropped_count,
                    unit=stream_kind,
                )
                self._loss_reporter.add_gap(gap)
        now = time.monotonic()
        if self._loss_reporter.is_report_due(now):
            self._loss_reporter.send_report(self.context.send_to_supervisor, now)

    def _report_connection_state(self) -> None:
        error = self._nats_connection.connection_error
        if error in (self._last_reported_error, CONNECTING_MESSAGE):
            return
        is_same_outage = bool(error and self._last_reported_error)
        if is_same_outage and time.monotonic() < self._last_report_seconds + ERROR_REPORT_INTERVAL_SECONDS:
            return
        if error:
            _print_message(f"cannot send to the fleet, and will keep trying: {error}")
        elif self._last_reported_error:
            _print_message("reconnected to the fleet")
        self._last_reported_error = error
        self._last_report_seconds = time.monotonic()
        detail = error or self._nats_connection.urls
        self.context.send_to_supervisor(
            BridgeChanged(is_connected=not error, detail=detail, time_ns=time.time_ns())
        )

    def _report_unsent_items(self) -> None:
        unsent_counts = [
            f"{queue.unsent_count:,} {stream_kind}"
            for stream_kind, queue in self._queues.items()
            if queue.unsent_count
        ]
        description = f"the last {', '.join(unsent_counts)}" if unsent_counts else "the end of this run"
        error = self._nats_connection.connection_error or "no answer"
        _print_message(f"the fleet never got {description}: {error}")


def _print_message(message: str) -> None:
    """Control characters are escaped, because `message` can contain text from the server."""
    print(f"tasktap: {message.encode('unicode_escape').decode()}", file=sys.stderr, flush=True)
