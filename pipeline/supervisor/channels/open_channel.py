"""The supervisor's state of one open channel: its shared memory, its producer and its worker."""

import select
import socket
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from tasktap.schemas import wire
from tasktap.schemas.control import ChannelStatus
from tasktap.schemas.events import DeviceCondition, Gap, Ledger
from tasktap.schemas.process_messages import AttachChannel, SealChannel
from tasktap.schemas.shared_memory import RELEASE_REQUEST_CURSOR, WRITTEN_CURSOR
from tasktap.schemas.source_plans import ChannelPlan
from tasktap.shm.channel import ChannelMemory, signal_eventfd
from tasktap.shm.memory import memory_fence
from tasktap.supervisor.processes.child import ChildProcess


@dataclass(kw_only=True)
class OpenChannel:
    memory: ChannelMemory
    attach_command: AttachChannel
    producer: ChildProcess | None  # None once the ring is sealed.
    attachment: Any = None  # An open file or a feed's connection, which is passed to the producer.
    worker: ChildProcess | None = None
    is_migrating: bool = False
    failed_worker_count: int = 0
    error: str | None = None
    # These three apply only to a device that is read from its driver.
    condition: DeviceCondition | None = None
    condition_detail: str = ""
    acknowledged_release_request: int | None = None
    # The last progress that was seen at an attach or a crash, and the score of the crashes since then.
    _progress_baseline_by_role: dict[str, Ledger | int] = field(default_factory=dict)
    _failure_score_by_role: dict[str, int] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return self.attach_command.identity.channel

    @property
    def plan(self) -> ChannelPlan:
        return self.attach_command.plan

    @property
    def is_live(self) -> bool:
        return self.plan.is_live

    @property
    def feed_connection(self) -> socket.socket | None:
        return self.attachment if isinstance(self.attachment, socket.socket) else None

    def is_owned_by(self, child: ChildProcess) -> bool:
        return child is self.producer or child is self.worker

    def close(self) -> None:
        self.memory.close()
        if self.feed_connection:
            self.feed_connection.close()

    def attach_child(self, child: ChildProcess) -> None:
        """Send the channel's descriptors to `child`, which is its producer or its worker."""
        self._reset_failure_score_on_progress(child)
        fds = list(self.memory.fds)
        if self.attachment and child is self.producer:
            fds.append(self.attachment.fileno())
        child.send(self.attach_command, fds)
        if child is self.worker and self.producer is None:
            child.send(SealChannel(self.number, self.error))

    def attach_history_reader(self, reader: ChildProcess) -> None:
        reader.send(self.attach_command, self.memory.fds)

    def unassign_worker(self) -> None:
        self.worker = None
        self.is_migrating = False

    def has_progressed(self, child: ChildProcess) -> bool:
        return self._get_progress(child) != self._progress_baseline_by_role.get(child.role)

    def record_crash(self, child: ChildProcess) -> int:
        """Record that `child` exited while processing this channel. Return the score since any progress."""
        self._reset_failure_score_on_progress(child)
        self._failure_score_by_role[child.role] += child.exit_failure_score
        return self._failure_score_by_role[child.role]

    def shut_down_feed(self) -> None:
        """Make the producer read the buffered frames of a feed, followed by end of file."""
        connection = self.feed_connection
        assert connection is not None
        poller = select.poll()
        poller.register(connection, select.POLLHUP)
        has_writer_disconnected = bool(poller.poll(0))
        # A nonzero request tells the producer that the supervisor, not the writer, caused the end of file.
        self.memory.cursors[RELEASE_REQUEST_CURSOR] = 0 if has_writer_disconnected else 1
        connection.shutdown(socket.SHUT_RD)

    def seal_ring(self, error: str | None) -> list[Gap]:
        """End the ring's input, and return the gaps that the producer has not reported.

        The producer must have released the channel or exited.
        """
        checkpoint = self.memory.read_producer_checkpoint()
        source_ledger = checkpoint.source_ledger
        if source_ledger.pending:  # These records will never be read, like the ones after them.
            checkpoint.source_ledger = msgspec.structs.replace(
                source_ledger, in_=source_ledger.in_ - source_ledger.pending, pending=0
            )
            self.memory.producer_commits.commit([wire.encode(checkpoint)])
        memory_fence()
        # The producer may have exited between its commit and its update of this cursor.
        self.memory.cursors[WRITTEN_CURSOR] = checkpoint.written_position
        signal_eventfd(self.memory.worker_wakeup_fd)
        self.producer = None
        self.error = error
        if self.worker:
            self.worker.send(SealChannel(self.number, error))
        return list(checkpoint.unreported_gaps.values())

    def count_pending_as_lost(self) -> tuple[tuple[Ledger, ...], list[Gap]]:
        """Close the history without a worker: append a gap for all pending records, and `ChannelClosed`.

        Return the final ledgers and the appended gaps.
        """
        history = self.memory.history
        ledgers = self.memory.read_ledgers()
        if history.is_closed:
            return ledgers, []
        gaps: list[Gap] = []
        if self.producer:  # Otherwise `seal_ring` has returned these.
            gaps += self.memory.read_producer_checkpoint().unreported_gaps.values()
        gaps += [
            Gap(
                channel=self.number,
                device=self.plan.device,
                stage=ledger.stage,
                reason="the channel was given up",
                count=ledger.pending,
                unit="records",
            )
            for ledger in ledgers
            if ledger.pending
        ]
        for gap in gaps:
            history.append_event(gap)
        final_ledgers = tuple(
            msgspec.structs.replace(ledger, pending=0, lost=ledger.lost + ledger.pending)
            for ledger in ledgers
        )
        closed_event = self.memory.make_closed_event(self.error)
        history.append_event(msgspec.structs.replace(closed_event, ledgers=final_ledgers))
        return final_ledgers, gaps

    def get_status(
        self, state: Literal["open", "closed", "failed"] = "open", ledgers: tuple[Ledger, ...] | None = None
    ) -> ChannelStatus:
        history = self.memory.history
        history_task_count, history_seconds = history.measure_span()
        checkpoint = self.memory.read_producer_checkpoint()
        return ChannelStatus(
            channel=self.number,
            device=self.plan.device,
            source=self.plan.source,
            state=state,
            worker=self.worker.name if self.worker else None,
            tasks=history.last_entry.total_task_count,
            ledgers=ledgers or self.memory.read_ledgers(),
            history_tasks=history_task_count,
            history_seconds=history_seconds,
            started_ns=checkpoint.started_ns,
            generator_seconds=checkpoint.generator_cpu_ns / 1e9,
            error=self.error,
            job=self.plan.job,
            is_live=self.is_live,
            condition=self.condition if self.producer else None,
            condition_detail=self.condition_detail if self.producer else "",
        )

    def _reset_failure_score_on_progress(self, child: ChildProcess) -> None:
        if self.has_progressed(child):
            self._progress_baseline_by_role[child.role] = self._get_progress(child)
            self._failure_score_by_role[child.role] = 0

    def _get_progress(self, child: ChildProcess) -> Ledger | int:
        """Return a value that changes whenever the role of `child` advances this channel."""
        if child.role == "producer":
            return self.memory.read_producer_checkpoint().source_ledger
        return self.memory.history.message_count
