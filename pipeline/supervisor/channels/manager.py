"""Opens and closes the channels of a run, and handles the exits of the children that own them."""

import functools
import socket
from collections.abc import Callable, Iterable

from tasktap.schemas import limits, wire
from tasktap.schemas.control import ChannelCursor, ChannelStatus, HistoryTruncation
from tasktap.schemas.devices import identify_device
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import ChannelRefused, EventMessage, Ledger
from tasktap.schemas.process_messages import AttachChannel, ChannelIdentity, ChannelReleased, DetachChannel
from tasktap.schemas.settings import Settings
from tasktap.schemas.shared_memory import NO_BACKPRESSURE, UNACKNOWLEDGED_MESSAGE_CURSOR
from tasktap.schemas.source_plans import ChannelPlan, SourcePlan
from tasktap.shm.channel import ChannelMemory, signal_eventfd
from tasktap.shm.history_budget import compute_channel_history_bytes
from tasktap.shm.history_positions import find_cursor_since, find_truncation
from tasktap.supervisor.channels.archive import MAX_FETCH_BYTES, ChannelArchive, FirstNeededMessageCallback
from tasktap.supervisor.channels.capacity import compute_channel_capacity, require_available_memory
from tasktap.supervisor.channels.device_arbiter import DeviceArbiter
from tasktap.supervisor.channels.open_channel import OpenChannel
from tasktap.supervisor.channels.pending import PendingChannel, PendingChannelQueue
from tasktap.supervisor.clock import Clock
from tasktap.supervisor.processes.child import CRASH_LOOP_FAILURE_SCORE, ChildProcess
from tasktap.supervisor.run_log import RunLog, log_channel_closed
from tasktap.supervisor.team_registry import TeamRegistry

# The limit on how far `ChannelPlan.shared_read_channel_count` raises the number of open channels.
MAX_CONCURRENT_CAPTURE_DEVICES = 8
MAX_UNREAD_CLOSED_CHANNELS = 8  # Captures run at most this far ahead of a waited-for subscriber.
MAX_FAILED_WORKERS_PER_CAPTURE = 1  # A capture channel is aborted when more workers than this crash-loop.


class ChannelManager:
    def __init__(
        self,
        *,
        run_id: str,
        settings: Settings,
        get_first_needed_message: FirstNeededMessageCallback,
        team_registry: TeamRegistry,
        publish_event: Callable[[EventMessage], None],
        run_log: RunLog,
        clock: Clock,
    ) -> None:
        self.pending_channels = PendingChannelQueue()
        self.open_channels: dict[int, OpenChannel] = {}  # By channel number. Other components alias it.
        self.archive = ChannelArchive(get_first_needed_message, budget_bytes=settings.history_mb * limits.MIB)
        self.device_arbiter = DeviceArbiter(self.open_channels, publish_event, clock)
        self.history_readers: list[ChildProcess] = []  # Observers that map the history of every channel.
        self.errors: list[str] = []
        self.last_channel_number = 0
        self.change_count = 0  # Incremented when a channel opens or closes.
        self._run_id = run_id
        self._settings = settings
        self._get_first_needed_message = get_first_needed_message
        self._team_registry = team_registry
        self._publish_event = publish_event
        self._run_log = run_log
        self._clock = clock
        self._is_stopping = False
        self._max_open_captures = 0
        self._expected_open_channel_count = 0
        self._channel_history_bytes = 0

    def enqueue_sources(self, sources: Iterable[tuple[SourcePlan, ChildProcess]]) -> None:
        """Queue every channel of `sources`, which pairs each source with its producer."""
        self.pending_channels = PendingChannelQueue(sources)
        self._update_channel_limits(self._settings.workers)
        first_channels = self.pending_channels.list_channels()[: self._expected_open_channel_count]
        require_available_memory([channel.plan for channel in first_channels], self._channel_history_bytes)

    def open_pending_channels(self, worker_count: int) -> None:
        """Open as many channels as the limits allow. A failure is fatal only at the start of the run."""
        self._update_channel_limits(worker_count)
        is_failure_fatal = self.last_channel_number == 0 and not self.pending_channels.discovering_producers
        # Channels that open together get the same timestamps.
        monotonic_ns = self._clock.monotonic_ns()
        unix_ns = self._clock.time_ns()
        while pending_channel := self._pop_next_pending_channel():
            try:
                self._open_channel(pending_channel, monotonic_ns=monotonic_ns, unix_ns=unix_ns)
            except TasktapError as error:
                if is_failure_fatal:
                    raise
                self.errors.append(f"{pending_channel.plan.source}: {error}")

    def open_feed_channel(
        self, plan: ChannelPlan, connection: socket.socket, on_opened: Callable[[int], None]
    ) -> None:
        """Open a channel, and call `on_opened` with its number once the writer may use its device."""
        pending_channel = PendingChannel(
            plan=plan, producer=self.pending_channels.feed_producer, attachment=connection
        )
        self._open_channel(
            pending_channel, monotonic_ns=self._clock.monotonic_ns(), unix_ns=self._clock.time_ns()
        )
        self.device_arbiter.call_when_device_released(
            plan, functools.partial(on_opened, self.last_channel_number)
        )

    def list_owned_channels(self, child: ChildProcess) -> list[OpenChannel]:
        return [channel for channel in self.open_channels.values() if channel.is_owned_by(child)]

    def handle_channel_released(
        self, channel: OpenChannel, child: ChildProcess, message: ChannelReleased
    ) -> None:
        if child is channel.producer:
            self._seal_channel(channel, message.error)
        elif child is channel.worker:
            if message.is_finished:
                self._archive_channel(channel)
            elif message.error:
                self.abort_channel(channel, message.error)
            else:
                channel.unassign_worker()

    def handle_child_exit(self, child: ChildProcess) -> None:
        """Keep the channels of `child` for its restart, unless they are migrating or it is crash-looping."""
        is_caused_by_capture = self._attribute_crash_to_capture(child)
        has_child_failed = child.is_crash_looping and not is_caused_by_capture
        for channel in self.list_owned_channels(child):
            if child is channel.producer:
                self.device_arbiter.handle_producer_exit(channel, f"{child.name} died: {child.last_failure}")
                if self._is_stopping and not channel.feed_connection:
                    self._seal_channel(channel, None)
                elif has_child_failed and not channel.is_live:
                    self._seal_channel(channel, child.describe_crash_loop())
            elif has_child_failed or channel.is_migrating:
                channel.unassign_worker()
                if has_child_failed:
                    channel.failed_worker_count += 1
                if channel.failed_worker_count > MAX_FAILED_WORKERS_PER_CAPTURE and not channel.is_live:
                    self.abort_channel(channel, child.describe_crash_loop())
        if has_child_failed:
            unread_count = self.pending_channels.remove_producer_captures(child)
            if unread_count:
                self.errors.append(f"{unread_count} more devices were not read")

    def stop_reading(self) -> None:
        """Discard the pending channels, and make every producer release its open ones."""
        self._is_stopping = True
        self.pending_channels.clear()
        for channel in self.open_channels.values():
            producer = channel.producer
            if channel.feed_connection:
                channel.shut_down_feed()
            elif producer is None:
                continue
            elif producer.is_ready:
                producer.send(DetachChannel(channel.number))
            elif producer.connection:
                producer.kill()  # Its start could take long, and its exit seals the channel.
            else:
                self._seal_channel(channel, None)

    def abort_channel(self, channel: OpenChannel, error: str) -> None:
        """Close `channel` and count its pending records as lost. No worker may still be attached to it."""
        if channel.producer:
            channel.producer.send(DetachChannel(channel.number))
        if not channel.memory.history.is_closed:
            channel.error = channel.error or error
        final_ledgers, gaps = channel.count_pending_as_lost()
        for gap in gaps:
            self.log_channel_event(channel, gap)
        self._archive_channel(channel, final_ledgers)

    def abort_all_channels(self, error: str) -> None:
        """Abort every open channel. The caller must have terminated their producers and workers."""
        for channel in list(self.open_channels.values()):
            self.abort_channel(channel, error)

    def update_backpressure_cursor(self, channel_number: int) -> None:
        """Give the channel's worker the first message that a waited-for subscriber has not acknowledged."""
        channel = self.open_channels.get(channel_number)
        if channel is None or not channel.plan.can_wait:
            return
        message_number = self._get_first_needed_message(channel_number, channel.plan.device, channel.is_live)
        cursor_value = NO_BACKPRESSURE if message_number is None else message_number
        channel.memory.cursors[UNACKNOWLEDGED_MESSAGE_CURSOR] = cursor_value
        signal_eventfd(channel.memory.worker_wakeup_fd)

    def fetch_messages(self, channel_number: int, message_number: int) -> list[wire.WireMessage]:
        if channel := self.open_channels.get(channel_number):
            return channel.memory.history.read(message_number, MAX_FETCH_BYTES)
        return self.archive.fetch_messages(channel_number, message_number)

    def seek_to_time(self, time_ns: int) -> tuple[list[ChannelCursor], list[HistoryTruncation]]:
        """Return each channel's first retained message since `time_ns`, and what has been discarded since."""
        open_histories = [channel.memory.history for channel in self.open_channels.values()]
        cursors = []
        truncations = self.archive.list_discarded_since(time_ns)
        for history in open_histories + self.archive.list_histories_since(time_ns):
            cursor = find_cursor_since(history, time_ns)
            cursors.append(cursor)
            if truncation := find_truncation(history, cursor, time_ns):
                truncations.append(truncation)
        return cursors, truncations

    def list_statuses(self) -> list[ChannelStatus]:
        open_statuses = [channel.get_status() for channel in self.open_channels.values()]
        return self.archive.list_statuses() + open_statuses

    def log_channel_event(self, channel: OpenChannel, event: EventMessage) -> None:
        device_label = identify_device(channel.plan.device, channel.plan.job).label
        self._run_log.log_event(event, self._clock.monotonic(), device_label)

    def close(self) -> None:
        for channel in self.open_channels.values():
            channel.close()
        self.open_channels.clear()

    def _update_channel_limits(self, worker_count: int) -> None:
        """Choose how many captures are open at once, and divide the history budget between the channels."""
        pending_channels = self.pending_channels
        # Paced captures must play concurrently. Otherwise, a few at a time keep every worker busy.
        max_open_captures = limits.MAX_OPEN_CHANNELS if self._settings.speed else worker_count + 1
        if pending_channels.capture_channels:
            next_plan = pending_channels.capture_channels[0].plan
            device_count = min(next_plan.shared_read_channel_count, MAX_CONCURRENT_CAPTURE_DEVICES)
            max_open_captures = max(max_open_captures, device_count)
        capture_count = min(max_open_captures, pending_channels.planned_capture_count)
        channel_count = min(pending_channels.estimated_live_count + capture_count, limits.MAX_OPEN_CHANNELS)
        self._max_open_captures = max_open_captures
        self._expected_open_channel_count = channel_count
        self._channel_history_bytes = compute_channel_history_bytes(self._settings.history_mb, channel_count)

    def _pop_next_pending_channel(self) -> PendingChannel | None:
        """Return a live channel if one is pending, or else a capture if the limits allow another."""
        if self.pending_channels.live_channels:
            return self.pending_channels.live_channels.popleft()
        if not self.pending_channels.capture_channels or len(self.open_channels) >= limits.MAX_OPEN_CHANNELS:
            return None
        open_capture_count = sum(not channel.is_live for channel in self.open_channels.values())
        if open_capture_count >= self._max_open_captures:
            return None
        if self.archive.unread_channel_count >= MAX_UNREAD_CLOSED_CHANNELS:
            return None
        return self.pending_channels.capture_channels.popleft()

    def _open_channel(self, pending_channel: PendingChannel, *, monotonic_ns: int, unix_ns: int) -> None:
        """On failure, publish `ChannelRefused` and raise `TasktapError`."""
        plan = pending_channel.plan
        identity = ChannelIdentity(
            run=self._run_id,
            channel=self.last_channel_number + 1,
            device=plan.device,
            source=plan.source,
            job=plan.job,
            opened_ns=unix_ns if plan.is_live else 0,
        )
        capacity = compute_channel_capacity(plan, self._channel_history_bytes)
        try:
            if len(self.open_channels) >= limits.MAX_OPEN_CHANNELS:
                raise TasktapError(f"{limits.MAX_OPEN_CHANNELS} channels are open already")
            if plan.is_live:
                require_available_memory([plan], self._channel_history_bytes)
            memory = ChannelMemory.create(identity, capacity, plan.expected_record_count)
        except TasktapError as error:
            refusal = ChannelRefused(
                device=plan.device,
                source=plan.source,
                job=plan.job,
                reason=str(error),
                time_ns=self._clock.time_ns(),
            )
            self._publish_event(refusal)
            raise
        memory.prefault(plan.expected_record_count)
        self.last_channel_number = identity.channel
        self._team_registry.add_world_devices([plan.device])
        attach_command = AttachChannel(
            identity=identity, capacity=capacity, plan=plan, opened_ns=monotonic_ns, opened_wall_ns=unix_ns
        )
        channel = OpenChannel(
            memory=memory,
            attach_command=attach_command,
            producer=pending_channel.producer,
            attachment=pending_channel.attachment,
        )
        self.open_channels[channel.number] = channel
        self.update_backpressure_cursor(channel.number)
        self.device_arbiter.update_release_request(channel)
        channel.attach_child(pending_channel.producer)
        for reader in self.history_readers:
            channel.attach_history_reader(reader)
        self.change_count += 1

    def _attribute_crash_to_capture(self, child: ChildProcess) -> bool:
        """Return whether `child` exited while it was processing a capture channel.

        A channel that causes repeated crashes is closed with an error, so that the other channels continue.
        """
        channel = self.open_channels.get(child.progress_marker)
        if channel is None or channel.is_live or not channel.is_owned_by(child):
            return False
        if channel.record_crash(child) >= CRASH_LOOP_FAILURE_SCORE:
            if child is channel.producer:
                self._seal_channel(channel, child.describe_crash_loop())
            else:
                self.abort_channel(channel, child.describe_crash_loop())
        return True

    def _seal_channel(self, channel: OpenChannel, error: str | None) -> None:
        for gap in channel.seal_ring(error):
            self._publish_event(gap)

    def _archive_channel(self, channel: OpenChannel, ledgers: tuple[Ledger, ...] | None = None) -> None:
        channel.unassign_worker()
        status = channel.get_status("failed" if channel.error else "closed", ledgers)
        log_channel_closed(status)
        self.archive.add_channel(status, channel.memory.history, plan=channel.plan)
        del self.open_channels[channel.number]
        channel.close()
        self._team_registry.remove_channel(channel.number)
        if channel.error and not channel.feed_connection:  # A feed writer's error does not fail the run.
            self.errors.append(f"device {status.device} of {status.source}: {channel.error}")
        self.change_count += 1
