"""Decodes the items that a device's reader thread queues, and detects a hang or failure of that thread."""

import math
import time
from collections.abc import Iterator, Sequence

import msgspec

from tasktap.process.errors import RestartRequiredError
from tasktap.schemas import wire
from tasktap.schemas.events import Ledger
from tasktap.schemas.process_messages import DeviceConditionUpdate
from tasktap.schemas.records import RecordOp
from tasktap.schemas.source_plans import AscendDriverPlan
from tasktap.shm.channel import ChannelMemory
from tasktap.shm.memory import BytesLike
from tasktap.shm.record_writer import RecordWriter, append_marker
from tasktap.sources.ascend.driver.clock import ClockMapping
from tasktap.sources.ascend.driver.decoder import DriverLogDecoder
from tasktap.sources.ascend.driver.device_thread import (
    DeviceQueueItem,
    DeviceReaderThread,
    ReadingStarted,
    ReadingStopped,
)
from tasktap.sources.base import FillResult, SourceLoss, SourceReader

DRAIN_TIMEOUT_SECONDS = 2.0  # This is less than the time that a stopping run allows a channel.


class DriverReader(SourceReader):
    def __init__(
        self, plan: AscendDriverPlan, device: int, channel: ChannelMemory, saved_state: Sequence[bytes] | None
    ) -> None:
        self._plan = plan
        self._device = device
        # Only the ledger survives a restart. The task log ends with the process that started it.
        if saved_state:
            self._ledger = msgspec.msgpack.decode(saved_state[0], type=Ledger)
        else:
            self._ledger = Ledger(stage="source")
        self._has_restarted = saved_state is not None
        self._is_first_fill = True
        self._decoder: DriverLogDecoder | None = None
        self._drain_deadline_seconds = math.inf
        self.reader_thread = DeviceReaderThread(channel, device, is_first_start=saved_state is None)
        self.wakeup_fd = self.reader_thread.wakeup_fd
        self.reader_thread.start()

    def poll_condition_changes(self, hang_timeout_seconds: float) -> Iterator[DeviceConditionUpdate]:
        thread = self.reader_thread
        if thread.has_new_release_request:
            thread.wakeup_event.set()
        while thread.condition_updates:
            yield thread.condition_updates.popleft()
        if thread.error:
            raise RestartRequiredError(
                f"device {self._device}: {type(thread.error).__name__}: {thread.error}"
            )
        call = thread.active_driver_call
        if call and time.monotonic() - call.start_seconds > hang_timeout_seconds:
            raise RestartRequiredError(f"the Ascend driver hung {call.activity} device {self._device}")

    def fill_ring(self, writer: RecordWriter, elapsed_ns: int | None, losses: list[SourceLoss]) -> FillResult:
        # This is read before the queue, so that an item that the thread queues as it stops is not missed.
        has_thread_stopped = self.reader_thread.has_stopped
        has_changes = self._is_first_fill
        if self._is_first_fill and self._has_restarted:
            self._process_item(ReadingStopped("the producer was restarted"), writer, losses)
        self._is_first_fill = False
        while has_capacity := self._write_pending_records(writer, losses):
            item = self.reader_thread.pop_item()
            if item is None:
                break
            if not isinstance(item, ClockMapping):
                has_changes = True
            self._process_item(item, writer, losses)
        has_drain_timed_out = not has_thread_stopped and time.monotonic() > self._drain_deadline_seconds
        if has_drain_timed_out:
            losses.append(
                SourceLoss(
                    reason="the driver did not stop in time", count=0, unit="records", lower_bound=True
                )
            )
        if self._update_ledger(losses):
            has_changes = True
        if has_drain_timed_out or (has_thread_stopped and has_capacity):
            return FillResult.DONE
        self.reader_thread.is_consumer_waiting = not has_changes
        if not has_capacity:
            return FillResult.HAS_MORE
        return FillResult.WAIT_FOR_WAKEUP if has_changes else FillResult.IDLE

    def set_batch_period(self, period_ns: int) -> None:
        self.reader_thread.set_batch_period(period_ns)

    def get_idle_until_ns(self) -> int | None:
        """Poll once per batch while records arrive. After an empty batch, wait for `wakeup_fd` instead."""
        thread = self.reader_thread
        if thread.is_consumer_waiting and not (thread.has_items or thread.is_stop_requested):
            return None
        return 0

    def begin_drain(self) -> bool:
        self._drain_deadline_seconds = min(
            self._drain_deadline_seconds, time.monotonic() + DRAIN_TIMEOUT_SECONDS
        )
        self.close()
        return True

    def get_ledger(self) -> Ledger:
        return self._ledger

    def serialize_state(self) -> Sequence[BytesLike]:
        return [wire.encode(self._ledger)]

    def close(self) -> None:
        self.reader_thread.is_stop_requested = True
        self.reader_thread.wakeup_event.set()

    def _write_pending_records(self, writer: RecordWriter, losses: list[SourceLoss]) -> bool:
        """Write the decoder's buffered records. Return whether `writer` has capacity for another item."""
        has_written_all = self._decoder is None or self._decoder.write_records(writer, losses)
        return has_written_all and bool(writer.state[0]["write_position"] < writer.state[0]["stop_position"])

    def _process_item(self, item: DeviceQueueItem, writer: RecordWriter, losses: list[SourceLoss]) -> None:
        match item:
            case ReadingStarted():
                self._update_ledger([])  # The previous decoder may still have counts.
                self._decoder = DriverLogDecoder(item.chip, self._plan.id_mode, item.clock_mapping)
            case ReadingStopped():
                # The ends of the open tasks will never arrive, so these tasks would appear to hang.
                append_marker(writer, RecordOp.ABORT_OPEN_TASKS.value)
                losses.append(SourceLoss(reason=item.reason, count=0, unit="records", lower_bound=True))
            case bytes() if self._decoder:
                self._decoder.add_data(item)
            case ClockMapping() if self._decoder:
                self._decoder.add_clock_mapping(item, writer, losses)
            case SourceLoss() if self._decoder:
                self._decoder.mark_loss(writer)
                losses.append(item)

    def _update_ledger(self, losses: list[SourceLoss]) -> bool:
        """Add `losses` and the decoder's counts to the ledger. Return whether there was anything to add."""
        written_count, filtered_count = self._decoder.pop_record_counts() if self._decoder else (0, 0)
        lost_count = sum(loss.count for loss in losses)
        self._ledger = Ledger(
            stage="source",
            in_=self._ledger.in_ + written_count + filtered_count + lost_count,
            out=self._ledger.out + written_count,
            filtered=self._ledger.filtered + filtered_count,
            lost=self._ledger.lost + lost_count,
        )
        return bool(written_count or filtered_count or losses)
