"""Conversion of the messages of the fleet's streams to a reader's events.

The offsets advance just before each event is yielded, so they can be saved between any two events.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from tasktap.client.fleet.batch_codec import decode_event_batch
from tasktap.client.fleet.consumer import StreamMessage, StreamProgress, StreamUpdate
from tasktap.client.fleet.event_filter import FleetEventFilter
from tasktap.client.fleet.event_types import FleetEvent
from tasktap.client.fleet.host_registry import HostRegistry
from tasktap.client.fleet.reassembler import MAX_TRACKED_RUNS, PayloadReassembler
from tasktap.client.fleet.run_end_tracker import RunEndTracker
from tasktap.client.fleet.summary import HostSummary
from tasktap.nats.codec import PAYLOAD_DECODE_ERRORS, PayloadCodec
from tasktap.schemas.events import (
    EndpointEvent,
    EventMessage,
    Gap,
    HostChanged,
    Stall,
    StallResolved,
    Straggler,
    StragglerResolved,
)
from tasktap.schemas.fleet import (
    EventBatch,
    EventBatchItem,
    Fragment,
    HostSummaryMessage,
    PayloadCursor,
    RunEndRecord,
    RunKey,
    StreamKind,
    StreamOffset,
    StreamOffsets,
    make_subject,
)
from tasktap.schemas.wire import RUN_CHANNEL

OUTAGE_THRESHOLD_SECONDS = 1.5  # A longer time without a summary or an idle pull may be an outage.
MAX_GAP_REASON_CHARACTERS = 300
_WRONG_SENDER_REASON = "it speaks for another host"  # This text becomes part of a `Gap.reason`.
_FRAGMENT_DECODER = msgspec.msgpack.Decoder(Fragment)
_SUMMARY_ITEM = EventBatchItem(count=1, teams=None, body=b"")

type _DecodedItems = Sequence[tuple[EventBatchItem, FleetEvent | None]]


class FleetMessageDecoder:
    def __init__(
        self, event_filter: FleetEventFilter, stream_kinds: Sequence[StreamKind], offsets: StreamOffsets
    ) -> None:
        """`offsets` is updated in place. Its entries for streams outside `stream_kinds` are preserved."""
        self.host_registry = HostRegistry()
        self.published_ns = 0  # When the payload of the last event was created, by the server's clock.
        self.undo_last_event: Callable[[], object] | None = None  # Restores the offsets before that event.
        self._event_filter = event_filter
        self._codec = PayloadCodec()
        self._offsets = offsets
        self._reassemblers = {
            stream_kind: PayloadReassembler(stream_kind, offsets.setdefault(stream_kind, StreamOffset()))
            for stream_kind in stream_kinds
        }
        self._run_end_tracker = RunEndTracker(stream_kinds, offsets)
        self._open_finding_ids: set[int] = set()  # The findings that were yielded and are not resolved.
        self._last_summary_update_seconds = time.monotonic()

    def get_resume_offsets(self) -> StreamOffsets:
        return self._offsets | {
            stream_kind: reassembler.get_resume_offset()
            for stream_kind, reassembler in self._reassemblers.items()
        }

    def decode_update(self, update: StreamUpdate) -> Iterator[FleetEvent]:
        if isinstance(update, StreamMessage) and update.is_before_start:
            with contextlib.suppress(*PAYLOAD_DECODE_ERRORS):
                self._register_past_summary(update)
            return
        self.published_ns = update.timestamp_ns
        gap = None
        if isinstance(update, StreamMessage):
            try:
                yield from self._decode_message(update)
            except PAYLOAD_DECODE_ERRORS as error:
                gap = _make_message_gap(f"{update.subject} is unreadable: {error}", message_count=1)
        elif update.missed_count != 0:
            reason = f"dropped from the {update.stream_kind} before they were read"
            gap = _make_message_gap(reason, update.missed_count)
        offset = self._offsets[update.stream_kind]
        if gap:
            previous_progress = StreamProgress(
                stream_kind=update.stream_kind,
                sequence=offset.sequence,
                timestamp_ns=offset.timestamp_ns,
                created_ns=offset.created_ns,
            )
            self.undo_last_event = functools.partial(update_stream_offset, offset, previous_progress)
        update_stream_offset(offset, update)
        if gap:
            yield gap
        if isinstance(update, StreamProgress) and update.is_idle:
            self._run_end_tracker.record_idle_pull(update.stream_kind)
        for run_key, end_record in self._run_end_tracker.pop_changed_runs():
            yield from self._end_run_if_drained(run_key, end_record)
        if update.stream_kind == "summaries" and update.timestamp_ns:
            yield from self._advance_registry_clock(update)

    def _advance_registry_clock(self, update: StreamUpdate) -> Iterator[EventMessage]:
        now = time.monotonic()
        waited_seconds = now - self._last_summary_update_seconds
        self._last_summary_update_seconds = now
        # An idle pull right after old summaries jumps to the present. That shows silent hosts, not an outage.
        may_end_outage = isinstance(update, StreamMessage) or waited_seconds > OUTAGE_THRESHOLD_SECONDS
        events = self.host_registry.advance_clock(update.timestamp_ns, may_end_outage=may_end_outage)
        return filter(self._accept_registry_event, events)

    def _decode_message(self, message: StreamMessage) -> Iterator[FleetEvent]:
        fragment = _decode_fragment(message)
        reassembler = self._reassemblers[message.stream_kind]
        is_host_selected = self._event_filter.is_host_selected(fragment.host)
        if not is_host_selected and message.stream_kind == "tasks":
            return
        payload = reassembler.add_fragment(fragment, message.sequence, message.timestamp_ns)
        if payload is None:
            return
        # The whole payload is decoded first. An invalid one then delivers nothing, and its items are
        # counted in the gap before the next payload.
        items = self._decode_payload(message, fragment, payload)
        run_key = (fragment.host, fragment.run)
        self._run_end_tracker.record_payload(run_key)
        for next_cursor, event in self._plan_delivery(reassembler, fragment, items):
            previous_cursor = reassembler.get_fragment_cursor(fragment)
            reassembler.set_cursor(run_key, next_cursor)
            if event is not None and is_host_selected:
                self.undo_last_event = functools.partial(reassembler.set_cursor, run_key, previous_cursor)
                yield event
        cursors = reassembler.stream_offset.cursors
        # Only summaries arrive regularly, so only their order shows which run has been silent longest.
        if message.stream_kind == "summaries" and len(cursors) > MAX_TRACKED_RUNS:
            oldest_run_key = next(iter(cursors))
            for stream_reassembler in self._reassemblers.values():
                stream_reassembler.evict_run(oldest_run_key)

    def _plan_delivery(
        self, reassembler: PayloadReassembler, fragment: Fragment, items: _DecodedItems
    ) -> list[tuple[PayloadCursor, FleetEvent | None]]:
        """Return the undelivered steps of a payload: the cursor after each step, and its event if any."""
        total_count = fragment.before
        steps: list[tuple[PayloadCursor, FleetEvent | None]] = [
            (PayloadCursor(fragment.number, total_count), reassembler.find_gap_before(fragment))
        ]
        for item_count, (item, event) in enumerate(items, 1):
            total_count += item.count
            cursor = PayloadCursor(
                payload_number=fragment.number, total_count=total_count, delivered_item_count=item_count
            )
            is_selected = self._event_filter.is_event_selected(fragment.host, event, item.teams)
            steps.append((cursor, event if is_selected else None))
        steps.append((PayloadCursor(fragment.number + 1, total_count), None))
        cursor = reassembler.get_fragment_cursor(fragment)
        if cursor.payload_number == fragment.number and cursor.delivered_item_count:
            # A durable reader stopped inside this payload. Skip the gap and the items that it delivered.
            return steps[1 + cursor.delivered_item_count :]
        return steps

    def _decode_payload(self, message: StreamMessage, fragment: Fragment, payload: bytes) -> _DecodedItems:
        created_ns = message.timestamp_ns - fragment.age_ns
        self.published_ns = created_ns
        if message.stream_kind == "summaries":
            summary_message = self._codec.decode_payload(payload, HostSummaryMessage)
            self._register_summary(message, fragment, summary_message)
            summary = HostSummary(
                host=fragment.host,
                run=fragment.run,
                time_ns=created_ns,
                channels=summary_message.channels,
                _names=summary_message.names,
            )
            return [(_SUMMARY_ITEM, self._event_filter.filter_summary(summary))]
        event_batch = self._codec.decode_payload(payload, EventBatch)
        items = list(decode_event_batch(event_batch, fragment.host, fragment.run))
        registry = self.host_registry
        for _, event in items:
            if isinstance(event, EndpointEvent):
                registry.detector.add_endpoint_event(event, created_ns + registry.clock_offset_ns)
        if fragment.is_last and message.stream_kind == "events":
            end_record = RunEndRecord(message.timestamp_ns, event_batch.totals)
            self._run_end_tracker.add_run((fragment.host, fragment.run), end_record)
        return items

    def _end_run_if_drained(self, run_key: RunKey, end_record: RunEndRecord) -> Iterator[FleetEvent]:
        """Yield `HostChanged` once no stream can deliver more of the run, after a gap for what is missing.

        `end_record` holds the totals that the run sent to its other streams.
        """
        host, run = run_key
        is_host_selected = self._event_filter.is_host_selected(host)
        is_drained = True
        for stream_kind, (payload_count, total_count, stored_count) in end_record.stream_totals.items():
            reassembler = self._reassemblers.get(stream_kind)
            if reassembler is None or not is_host_selected:
                continue
            cursor = reassembler.get_run_cursor(run_key, payload_number=0, stored_count=stored_count)
            if cursor.payload_number >= payload_count:
                continue
            if self._run_end_tracker.is_stream_pending(run_key, stream_kind):
                is_drained = False
                continue
            reassembler.set_cursor(run_key, PayloadCursor(payload_count, total_count))
            if lost_count := total_count - cursor.total_count:
                self.undo_last_event = functools.partial(reassembler.set_cursor, run_key, cursor)
                yield Gap(
                    channel=RUN_CHANNEL,
                    device=None,
                    stage="stream",
                    reason="not in it at the end",
                    count=lost_count,
                    unit=stream_kind,
                    host=host,
                    run=run,
                )
        if not is_drained:
            return
        self._run_end_tracker.remove_run(run_key)
        self.host_registry.remove_run(run_key)
        for reassembler in self._reassemblers.values():
            reassembler.mark_run_ended(run_key)
        if is_host_selected:
            self.undo_last_event = functools.partial(self._run_end_tracker.add_run, run_key, end_record)
            yield HostChanged(state="ended", time_ns=end_record.timestamp_ns, host=host, run=run)

    def _register_summary(
        self, message: StreamMessage, fragment: Fragment, summary: HostSummaryMessage
    ) -> None:
        run_key = (fragment.host, fragment.run)
        for channel in (*summary.channels, *summary.closed_channels):
            channel_key = channel.summary.channel_key
            if (channel_key.host, channel_key.run) != run_key:
                raise ValueError(_WRONG_SENDER_REASON)
        cursor = self._offsets["summaries"].cursors.get(run_key)
        if cursor is None or not cursor.has_ended:
            self.host_registry.add_summary(run_key, summary, message.timestamp_ns, fragment.age_ns)
        if fragment.is_last:
            self.host_registry.remove_run(run_key)

    def _register_past_summary(self, message: StreamMessage) -> None:
        fragment = _decode_fragment(message)
        if fragment.is_last:
            return
        if len(fragment.data) == fragment.size:
            summary = self._codec.decode_payload(fragment.data, HostSummaryMessage)
        else:  # The last fragment of a larger payload shows only that the run existed.
            summary = HostSummaryMessage(thresholds=self.host_registry.detector.thresholds, uptime_ns=0)
        self._register_summary(message, fragment, summary)

    def _accept_registry_event(self, event: EventMessage) -> bool:
        """Filter the registry's events. A resolution passes if its finding did, even if teams changed."""
        if isinstance(event, StallResolved | StragglerResolved):
            is_open = event.id in self._open_finding_ids
            self._open_finding_ids.discard(event.id)
            return is_open
        if not self._event_filter.is_host_selected(event.host):
            return False
        channel = getattr(event, "channel", RUN_CHANNEL)
        teams = self.host_registry.get_channel_teams((event.host, event.run), channel)
        if not self._event_filter.is_event_selected(event.host, event, teams):
            return False
        if isinstance(event, Stall | Straggler):
            self._open_finding_ids.add(event.id)
        return True


def update_stream_offset(offset: StreamOffset, update: StreamUpdate) -> None:
    offset.sequence = update.sequence
    offset.timestamp_ns = update.timestamp_ns
    if isinstance(update, StreamProgress):
        offset.created_ns = update.created_ns


def _make_message_gap(reason: str, message_count: int | None) -> Gap:
    """`message_count` is None if the number of lost messages is unknown."""
    return Gap(
        channel=RUN_CHANNEL,
        device=None,
        stage="stream",
        reason=reason[:MAX_GAP_REASON_CHARACTERS],
        count=message_count or 0,
        unit="messages",
        lower_bound=message_count is None,
    )


def _decode_fragment(message: StreamMessage) -> Fragment:
    """Servers grant permissions by subject, so the fragment's `host` and `run` must match the subject."""
    fragment: Fragment = _FRAGMENT_DECODER.decode(message.data)
    if make_subject(message.stream_kind, fragment.host, fragment.run) != message.subject:
        raise ValueError(_WRONG_SENDER_REASON)
    return fragment
