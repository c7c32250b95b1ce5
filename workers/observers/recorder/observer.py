"""The observer behind `run --record`, which writes a recording.

It buffers a segment in memory, and commits it together with its position. A segment is small enough for
history to retain all of it, so a restarted process fetches the uncommitted part again. After each commit
attempt it also saves a checkpoint in shared memory, so that a restarted process neither omits nor repeats a
loss that is not on disk yet.
"""

import math
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tasktap.client.batch import TaskBatch
from tasktap.schemas import recording
from tasktap.schemas.control import SubscriberPosition
from tasktap.schemas.events import ChannelClosed, ChannelOpened, EventMessage, Gap, ObserverFailed
from tasktap.schemas.limits import MIB
from tasktap.schemas.recording import SegmentManifest, SegmentPart
from tasktap.schemas.wire import NO_TIME, RUN_CHANNEL
from tasktap.shm.history_budget import DEFAULT_CHANNEL_COUNT_ESTIMATE, compute_channel_history_bytes
from tasktap.util.gap_totals import GapTotals
from tasktap.util.host_name import get_host_name
from tasktap.workers.observers.built_in import BuiltInObserver, ObserverContext
from tasktap.workers.observers.checkpoint import Checkpoint
from tasktap.workers.observers.loss_reporter import LossReporter
from tasktap.workers.observers.recorder.store import SegmentStore
from tasktap.workers.observers.recorder.tables import (
    RecordedEvent,
    choose_tasks_schema,
    encode_events_file,
    encode_tasks_file,
)

# A segment ends at the first limit that it reaches. The age limit starts low and doubles with each segment,
# so that a short run also writes one.
FIRST_SEGMENT_SECONDS = 1.0
MAX_SEGMENT_SECONDS = 10.0
# These two are sizes of the received messages, not of the files.
MAX_SEGMENT_BYTES = 32 * MIB
MAX_PART_BYTES = 8 * MIB
MAX_SEGMENT_MESSAGES = 4096  # Half of the capacity of a channel's history.
MAX_RETAINED_WHILE_FAILING = 1024  # It limits both the events and the channels that await a retry.
_MAX_ERROR_CHARACTERS = 200


class _BufferedPart:
    """One channel's part of the current segment, with its batches."""

    def __init__(self, part: SegmentPart) -> None:
        self.part = part
        self.batches: list[TaskBatch] = []
        self.buffered_bytes = 0


class _RecorderState(msgspec.Struct, kw_only=True):
    """The state after a commit attempt. If the attempt failed, it has the parts, gaps and events to retry."""

    segment_number: int
    position: SubscriberPosition
    parts: list[SegmentPart]
    gaps: list[Gap]
    events: list[RecordedEvent]
    is_failing: bool
    loss_reporter: LossReporter


class RecorderObserver(BuiltInObserver):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        settings = context.settings
        assert settings.record
        capacity_bytes = settings.record_mb * 10**6
        self._tasks_schema = choose_tasks_schema(Path(settings.record))
        empty_tables = {
            recording.TASKS_TABLE: encode_tasks_file([], self._tasks_schema, {}),
            recording.EVENTS_TABLE: encode_events_file([]),
        }
        self._store = SegmentStore(Path(settings.record), capacity_bytes, empty_tables, _encode_unclean_end)
        self._host = get_host_name()
        self._history_mb = settings.history_mb
        self._max_segment_bytes = min(MAX_SEGMENT_BYTES, capacity_bytes // 2)
        self._task_counts: dict[int, int] = {}  # The task count of each open channel.
        self._buffered_parts: dict[int, _BufferedPart] = {}
        self._events: list[RecordedEvent] = []
        self._gaps: list[Gap] = []  # The segment's gaps that belong to no part.
        self._loss_reporter = LossReporter("recorder")
        # These are reported only when the segment ends, because a restarted process would receive them again.
        self._subscriber_gaps: list[Gap] = []
        self._buffered_bytes = 0
        self._message_count = 0
        self._segment_seconds = FIRST_SEGMENT_SECONDS
        self._segment_deadline = time.monotonic() + self._segment_seconds
        self._is_failing = False

    def restore_state(self, run: str) -> SubscriberPosition | None:
        self._run = run
        self._checkpoint = Checkpoint(self.context.persistent_state, _RecorderState)
        stored_position = self._store.recover_last_position(run)  # This also removes a half-written segment.
        position = self._restore_checkpoint() or stored_position
        self._store.begin_run(run)
        if position is None:
            return None
        cursors = [cursor for cursor in position.cursors if cursor.channel != RUN_CHANNEL]
        if position.run == run:
            self._task_counts = {cursor.channel: cursor.first for cursor in cursors}
            return position
        for cursor in cursors:  # The previous run was killed, so it could not record these gaps itself.
            self._events.append(
                RecordedEvent(
                    run=position.run,
                    time_ns=time.time_ns(),
                    event=recording.make_truncation_gap(cursor.channel, cursor.device),
                )
            )
        return None

    def on_tasks(self, batch: TaskBatch) -> None:
        buffered = self._get_buffered_part(batch.channel, batch.device)
        part = buffered.part
        rows = batch.to_numpy()
        if part.earliest_ns is None:
            starts_ns = rows["start_ns"][rows["start_ns"] != NO_TIME]
            if len(starts_ns):
                part.earliest_ns = int(starts_ns.min())
        part.source = batch.source
        part.job = batch.job
        part.rows += len(rows)
        part.after = batch.first + len(batch)
        self._task_counts[batch.channel] = part.after
        buffered.batches.append(batch)
        buffered.buffered_bytes += batch.nbytes
        self._buffered_bytes += batch.nbytes
        channel_count = max(len(self._task_counts), DEFAULT_CHANNEL_COUNT_ESTIMATE)
        history_bytes = compute_channel_history_bytes(self._history_mb, channel_count)
        self._count_message(is_part_full=buffered.buffered_bytes >= min(history_bytes // 2, MAX_PART_BYTES))

    def on_gap(self, gap: Gap) -> None:
        if gap.stage in ("recorder", "bridge"):  # The recorder's own report, or a loss only for the fleet.
            return
        if gap.stage == "subscriber":
            self._subscriber_gaps.append(gap)
        self.on_event(gap)

    def on_event(self, event: EventMessage) -> None:
        self._events.append(RecordedEvent(run=self._run, time_ns=time.time_ns(), event=event))
        match event:
            case ChannelOpened():
                part = self._get_buffered_part(event.channel, event.device).part
                part.source = event.source
                part.job = event.job
            case ChannelClosed():
                part = self._get_buffered_part(event.channel, event.device).part
                part.is_closed = True
                part.error = event.error
                self._task_counts.pop(event.channel, None)
            case Gap(device=int(device)):
                part = self._get_buffered_part(event.channel, device).part
                part.gaps.append((part.rows, event))
                part.after = self._get_cursor_task_count(event.channel, part.after)
                self._task_counts[event.channel] = part.after
            case Gap():
                self._gaps.append(event)
        self._count_message()

    def run_periodic_tasks(self) -> None:
        if time.monotonic() >= self._segment_deadline:
            self._rotate_segment()
        if self._loss_reporter.is_report_due(time.monotonic()):
            self._report_losses()

    def on_end(self) -> None:
        self._rotate_segment()
        if self._is_failing:
            self._store.release_reserve()
            self._rotate_segment()
        if self._loss_reporter.is_report_due(math.inf):
            self._report_losses()
        if not self._is_failing:  # Otherwise the marker remains, and readers report a gap of unknown size.
            self._store.end_run(self._run)
        self._store.close()

    def _restore_checkpoint(self) -> SubscriberPosition | None:
        state = self._checkpoint.load()
        if state is None:
            return None
        self._loss_reporter = state.loss_reporter
        if state.segment_number < self._store.last_segment_number:  # A later commit succeeded.
            return None
        self._buffered_parts = {part.channel: _BufferedPart(part) for part in state.parts}
        self._gaps = state.gaps
        self._events = state.events
        self._is_failing = state.is_failing
        return state.position

    def _save_checkpoint(self) -> None:
        state = _RecorderState(
            segment_number=self._store.last_segment_number,
            position=self.context.get_position(),
            parts=[buffered.part for buffered in self._buffered_parts.values()],
            gaps=self._gaps,
            events=self._events,
            is_failing=self._is_failing,
            loss_reporter=self._loss_reporter,
        )
        self._checkpoint.save(state)

    def _report_losses(self) -> None:
        self._loss_reporter.send_report(self.context.send_to_supervisor, time.monotonic())
        state = self._checkpoint.load()
        assert state  # Losses are added only together with a checkpoint.
        self._checkpoint.save(replace(state, loss_reporter=self._loss_reporter))

    def _get_buffered_part(self, channel: int, device: int) -> _BufferedPart:
        if channel not in self._buffered_parts:
            task_count = self._task_counts.setdefault(channel, 0)
            self._buffered_parts[channel] = _BufferedPart(
                SegmentPart(channel=channel, device=device, first=task_count, after=task_count)
            )
        return self._buffered_parts[channel]

    def _get_cursor_task_count(self, channel: int, default: int) -> int:
        """Return the task count at the cursor of `channel`.

        A gap's count cannot be used instead: a gap that is replayed from a recording skips no task of this
        run.
        """
        return next(
            (cursor.first for cursor in self.context.get_position().cursors if cursor.channel == channel),
            default,
        )

    def _count_message(self, is_part_full: bool = False) -> None:
        self._message_count += 1
        if (
            is_part_full
            or self._buffered_bytes >= self._max_segment_bytes
            or self._message_count >= MAX_SEGMENT_MESSAGES
        ):
            self._rotate_segment()

    def _rotate_segment(self) -> None:
        if not (self._buffered_parts or self._events):
            return
        try:
            self._commit_segment()
        except Exception as error:  # After any error, the rows must be dropped to bound memory.
            self._drop_buffered_rows(getattr(error, "strerror", None) or repr(error)[:_MAX_ERROR_CHARACTERS])
        else:
            self._buffered_parts = {}
            self._events = []
            self._gaps = []
            self._is_failing = False
        for gap in self._subscriber_gaps:
            self._loss_reporter.add_gap(gap)
        self._subscriber_gaps = []
        self._save_checkpoint()
        self._buffered_bytes = 0
        self._message_count = 0
        self._segment_seconds = min(2 * self._segment_seconds, MAX_SEGMENT_SECONDS)
        self._segment_deadline = time.monotonic() + self._segment_seconds

    def _commit_segment(self) -> None:
        manifest = SegmentManifest(
            version=recording.RECORDING_FORMAT_VERSION,
            run=self._run,
            parts=[buffered.part for buffered in self._buffered_parts.values()],
            host=self._host,
            gaps=self._gaps,
        )
        metadata = {
            recording.MANIFEST_METADATA_KEY: msgspec.json.encode(manifest),
            recording.POSITION_METADATA_KEY: msgspec.json.encode(self.context.get_position()),
        }
        tasks_file = encode_tasks_file(
            (buffered.batches for buffered in self._buffered_parts.values()), self._tasks_schema, metadata
        )
        self._store.add_segment(
            self._run, tasks_file, encode_events_file(self._events) if self._events else None
        )

    def _drop_buffered_rows(self, cause: str) -> None:
        """Replace the buffered rows with gaps, which go into the next segment that can be written."""
        reason = f"the recording could not be written: {cause}"
        now_ns = time.time_ns()
        error_message = f"cannot write to {self._store.directory}: {cause}; tasks go unrecorded until it can"
        self._loss_reporter.add_failure(error_message, now_ns)
        self._is_failing = True
        for buffered in self._buffered_parts.values():
            part = buffered.part
            if task_count := sum(map(len, buffered.batches)):
                gap = Gap(
                    channel=part.channel,
                    device=part.device,
                    stage="subscriber",
                    reason=reason,
                    count=task_count,
                    unit="tasks",
                )
                self._events.append(RecordedEvent(run=self._run, time_ns=now_ns, event=gap))
                self._loss_reporter.add_gap(gap)
                part.gaps.append((0, gap))
            part.gaps = [(0, gap) for gap in GapTotals(gap for _, gap in part.gaps)]
            buffered.batches = []
            buffered.buffered_bytes = 0
            part.rows = 0
            part.earliest_ns = None
        for channel in list(self._buffered_parts)[:-MAX_RETAINED_WHILE_FAILING]:
            self._gaps += (gap for _, gap in self._buffered_parts.pop(channel).part.gaps)
        self._gaps = list(GapTotals(replace(gap, channel=RUN_CHANNEL, device=None) for gap in self._gaps))
        events = _merge_events(self._events)
        excess_count = len(events) - MAX_RETAINED_WHILE_FAILING
        if excess_count > 0:
            gap = Gap(
                channel=RUN_CHANNEL,
                device=None,
                stage="subscriber",
                reason=reason,
                count=excess_count,
                unit="events",
            )
            self._loss_reporter.add_gap(gap)
            events = [
                RecordedEvent(run=self._run, time_ns=now_ns, event=gap),
                *events[:MAX_RETAINED_WHILE_FAILING],
            ]
        self._events = _merge_events(events)


def _encode_unclean_end(run: str) -> memoryview:
    return encode_events_file(
        [RecordedEvent(run=run, time_ns=time.time_ns(), event=recording.UNCLEAN_END_GAP)]
    )


def _merge_events(events: Iterable[RecordedEvent]) -> list[RecordedEvent]:
    """Sum the gaps, and the observer failures, that differ only in their counts."""
    merged_events: dict[object, RecordedEvent] = {}
    for index, recorded in enumerate(events):
        match event := recorded.event:
            case Gap():
                key: object = recorded.run, event.channel, event.stage, event.reason, event.unit
            case ObserverFailed():
                key = recorded.run, event.observer, event.error
            case _:
                key = index
        match merged_events.get(key), event:
            case RecordedEvent(event=Gap() as gap) as earlier, Gap() as later_gap:
                merged_events[key] = earlier._replace(event=gap.merge_with(later_gap))
            case RecordedEvent(event=ObserverFailed() as failure) as earlier, ObserverFailed(count=count):
                merged_events[key] = earlier._replace(event=replace(failure, count=failure.count + count))
            case _:
                merged_events[key] = recorded
    return list(merged_events.values())
