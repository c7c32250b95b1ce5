"""The producer process, which reads the channels of one source into their rings.

After each batch it commits the reader's state and the ring position atomically, and only then makes the
records visible to the assembler. A restarted producer therefore resumes exactly where the visible records
end.
"""

import functools
import time
from collections.abc import Callable
from typing import Literal

from tasktap.jit.compiler import Array
from tasktap.process.channel_loop import NO_DEADLINE_NS, ChannelLoop
from tasktap.process.connection import SupervisorConnection
from tasktap.schemas import wire
from tasktap.schemas.events import Gap
from tasktap.schemas.process_messages import AttachChannel, ChildConfig, ChildMessage, DiscoveryFinished
from tasktap.schemas.records import RECORD_DTYPE, RecordOp
from tasktap.schemas.settings import Settings
from tasktap.schemas.shared_memory import DISCOVERY_FINISHED_WORD, LAST_POLL_NS_CURSOR
from tasktap.shm.channel import ChannelMemory
from tasktap.shm.memory import allocate_sparse_array
from tasktap.shm.record_writer import (
    MAX_OVERRUN_RECORDS,
    RecordWriter,
    append_event,
    append_marker,
    create_record_writer,
    reset_names,
)
from tasktap.shm.ring import RingWriter
from tasktap.sources.base import ChannelDiscovery, FillResult, SourceLoss
from tasktap.sources.kernel_classifier import get_kernel_classifier
from tasktap.sources.reader_factory import create_channel_discovery, open_source_reader

MAX_BATCH_RECORDS = 96 * 1024
MIN_BATCH_RECORDS = 16 * 1024
# Ring space that batches leave free, so that the final gap events fit even if the ring is otherwise full.
RESERVED_RECORDS = 2 * MAX_OVERRUN_RECORDS
# An idle source is still polled at this interval, so that LAST_POLL_NS_CURSOR shows that its producer is
# alive.
IDLE_POLL_INTERVAL_NS = 10**9
_SCRATCH_RING_RECORDS = 1024


class ChannelProducer:
    """Reads one channel from its source reader into its ring, one batch per step."""

    def __init__(
        self,
        channel: ChannelMemory,
        command: AttachChannel,
        settings: Settings,
        send_message: Callable[[ChildMessage], None] = lambda _: None,
    ) -> None:
        self.channel = channel
        self._send_message = send_message
        self._hang_seconds = settings.hang_seconds
        self.is_closed = False
        self._can_wait = command.plan.can_wait
        self._speed = 1 if command.plan.is_live else settings.speed
        self._opened_ns = command.opened_ns
        self._batch_period_ns = int(settings.batch_ms * 1e6)
        self._last_step_ns = 0
        self._next_batch_ns = 0
        self._ring = RingWriter(channel)
        self._checkpoint = channel.read_producer_checkpoint()
        # The previous producer may have exited between committing these records and publishing them.
        self._ring.publish_records(self._checkpoint.written_position)
        self._checkpoint.started_ns = self._checkpoint.started_ns or time.time_ns()
        saved_parts = channel.producer_commits.read()
        self._reader = open_source_reader(
            channel,
            command,
            saved_parts[1:] if saved_parts else None,
            get_kernel_classifier(settings.kernel_kinds),
        )
        self._reader.set_batch_period(self._batch_period_ns)
        self._record_writer = create_record_writer(channel.records, self._checkpoint.written_position)
        self._writer_state = self._record_writer.state[0]
        # The assembler's names no longer match the writer's after a restart, or after names were dropped.
        self._has_stale_names = saved_parts is not None
        self._needs_initial_commit = saved_parts is None

    @property
    def wakeup_fds(self) -> list[int]:
        return [fd for fd in (self.channel.producer_wakeup_fd, self._reader.wakeup_fd) if fd is not None]

    @property
    def deadline_ns(self) -> int:
        """The monotonic time of the next step, unless a wakeup comes first."""
        idle_poll_ns = _get_next_period_start(self._last_step_ns, IDLE_POLL_INTERVAL_NS)
        idle_until_ns = self._reader.get_idle_until_ns()
        if idle_until_ns is None:
            return idle_poll_ns
        ready_ns = max(self._last_step_ns, self._opened_ns + int(idle_until_ns / (self._speed or 1)))
        return min(_get_next_period_start(ready_ns, self._batch_period_ns), idle_poll_ns)

    def run_step(self) -> bool:
        """Read at most one batch, and return whether the reader has more records ready."""
        for condition_update in self._reader.poll_condition_changes(self._hang_seconds):
            self._send_message(condition_update)
        now_ns = time.monotonic_ns()
        self._last_step_ns = now_ns
        self.channel.cursors[LAST_POLL_NS_CURSOR] = now_ns
        written_position = self._checkpoint.written_position
        free_records = self._ring.get_write_limit() - written_position - RESERVED_RECORDS
        is_ring_full = free_records < MIN_BATCH_RECORDS
        if now_ns < self._next_batch_ns or (self._can_wait and is_ring_full):
            return False

        elapsed_ns = None if self._speed is None else int((now_ns - self._opened_ns) * self._speed)
        if is_ring_full:
            self._writer_state["stop_position"] = written_position + MAX_BATCH_RECORDS
            fill_result = self._drop_batch(elapsed_ns)
        else:
            self._writer_state["stop_position"] = written_position + min(free_records, MAX_BATCH_RECORDS)
            fill_result = self._write_batch(elapsed_ns)

        has_new_records = self._writer_state["write_position"] != written_position
        if fill_result is FillResult.DONE:
            self.finish_channel()
        elif fill_result is not FillResult.IDLE or has_new_records or self._needs_initial_commit:
            self._commit_batch()
        if fill_result is FillResult.NOT_DUE:
            # Without this delay, every wakeup from the assembler would produce a very small batch.
            self._next_batch_ns = _get_next_period_start(now_ns, self._batch_period_ns)
        return fill_result is FillResult.HAS_MORE

    def drain_reader(self) -> bool:
        return self._reader.begin_drain()

    def finish_channel(self) -> None:
        self._write_pending_gaps()
        self._commit_batch()
        self.is_closed = True

    def release_resources(self) -> None:
        self._reader.close()
        self.channel.close()

    def _write_batch(self, elapsed_ns: int | None) -> FillResult:
        self._write_pending_gaps()
        if self._has_stale_names:
            reset_names(self._record_writer)
            self._has_stale_names = False
        fill_result = self._read_batch(self._record_writer, elapsed_ns)
        self._write_pending_gaps()
        return fill_result

    def _drop_batch(self, elapsed_ns: int | None) -> FillResult:
        """Decode a batch and discard it, for a live source that cannot wait for free space in the ring."""
        previous_record_count = self._checkpoint.source_ledger.out
        fill_result = self._read_batch(
            RecordWriter(_get_scratch_ring(), self._record_writer.state), elapsed_ns
        )
        if self._writer_state["write_position"] != self._checkpoint.written_position:
            self._writer_state["write_position"] = self._checkpoint.written_position
            self._has_stale_names = True
            self._checkpoint.is_dropping = True
        if dropped_count := self._checkpoint.source_ledger.out - previous_record_count:
            self._checkpoint.dropped_record_count += dropped_count
            self._record_loss(
                "ring", SourceLoss(reason="ring full", count=dropped_count, unit="records", lower_bound=False)
            )
        return fill_result

    def _read_batch(self, record_writer: RecordWriter, elapsed_ns: int | None) -> FillResult:
        losses: list[SourceLoss] = []
        fill_result = self._reader.fill_ring(record_writer, elapsed_ns, losses)
        self._checkpoint.source_ledger = self._reader.get_ledger()
        self._checkpoint.generator_cpu_ns = self._reader.generator_cpu_ns
        for loss in losses:
            self._record_loss("source", loss)
        return fill_result

    def _record_loss(self, stage: Literal["source", "ring"], loss: SourceLoss) -> None:
        gap = Gap(
            channel=self.channel.identity.channel,
            device=self.channel.identity.device,
            stage=stage,
            reason=loss.reason,
            count=loss.count,
            unit=loss.unit,
            lower_bound=loss.lower_bound,
        )
        previous_gap = self._checkpoint.unreported_gaps.get(loss.reason)
        self._checkpoint.unreported_gaps[loss.reason] = previous_gap.merge_with(gap) if previous_gap else gap

    def _write_pending_gaps(self) -> None:
        if self._checkpoint.is_dropping:
            append_marker(self._record_writer, RecordOp.LOSS.value)
            self._checkpoint.is_dropping = False
        for gap in self._checkpoint.unreported_gaps.values():
            append_event(self._record_writer, gap)
        self._checkpoint.unreported_gaps.clear()

    def _commit_batch(self) -> None:
        self._needs_initial_commit = False  # Even an idle channel commits once, to record `started_ns`.
        previous_position = self._checkpoint.written_position
        self._checkpoint.written_position = int(self._writer_state["write_position"])
        self.channel.producer_commits.commit([wire.encode(self._checkpoint), *self._reader.serialize_state()])
        if self._checkpoint.written_position > previous_position:
            self._ring.publish_records(self._checkpoint.written_position)


def _get_next_period_start(time_ns: int, period_ns: int) -> int:
    """Return the next multiple of `period_ns`. Aligned deadlines let one wakeup serve all channels."""
    return (time_ns // period_ns + 1) * period_ns


@functools.cache
def _get_scratch_ring() -> Array:
    return allocate_sparse_array(_SCRATCH_RING_RECORDS, RECORD_DTYPE)


class ProducerLoop(ChannelLoop[ChannelProducer]):
    """Schedules the channels of one source, and polls the source for new channels."""

    def __init__(
        self, connection: SupervisorConnection, settings: Settings, discovery: ChannelDiscovery | None
    ) -> None:
        super().__init__(connection)
        self._settings = settings
        self._discovery = discovery
        self._next_discovery_ns = 0

    def attach_channel(
        self, channel: ChannelMemory, command: AttachChannel
    ) -> tuple[ChannelProducer, list[int]]:
        producer = ChannelProducer(channel, command, self._settings, self._connection.send)
        return producer, producer.wakeup_fds

    def drain_channel(self, producer: ChannelProducer) -> bool:
        return producer.drain_reader()

    def detach_channel(self, producer: ChannelProducer) -> None:
        producer.finish_channel()

    def get_deadline_ns(self, producer: ChannelProducer) -> int:
        return producer.deadline_ns

    def run_periodic_tasks(self, now_ns: int) -> int:
        if self._discovery and now_ns >= self._next_discovery_ns:
            self._next_discovery_ns = _get_next_period_start(now_ns, int(self._settings.batch_ms * 1e6))
            for discovered_channel in self._discovery.discover_channels():
                self._connection.send(discovered_channel)
            if self._discovery.is_exhausted:
                self._connection.send(DiscoveryFinished())
                self._discovery = None
                self._connection.persistent_state_words[DISCOVERY_FINISHED_WORD] = 1
        return self._next_discovery_ns if self._discovery else NO_DEADLINE_NS


def main(connection: SupervisorConnection, config: ChildConfig) -> None:
    """Run the producer. `config.argument` is the source's `discovery_spec`, or empty."""
    discovery = None
    if config.argument and not connection.persistent_state_words[DISCOVERY_FINISHED_WORD]:
        discovery = create_channel_discovery(config.argument)
    ProducerLoop(connection, config.settings, discovery).run()
