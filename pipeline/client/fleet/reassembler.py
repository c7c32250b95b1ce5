"""Per-run sequencing of one stream's payloads: it joins fragments, drops duplicates and sizes gaps."""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from tasktap.schemas.events import Gap
from tasktap.schemas.fleet import Fragment, PayloadCursor, RunKey, StreamKind, StreamOffset
from tasktap.schemas.limits import MIB
from tasktap.schemas.wire import RUN_CHANNEL

# Beyond this, the run that has been silent longest is evicted. This many cursors fit in one NATS message.
MAX_TRACKED_RUNS = 1 << 13
MAX_ENDED_RUNS = 1 << 10  # Their cursors are retained, because a duplicate can arrive just after the end.
MAX_PARTIAL_PAYLOAD_BYTES = 256 * MIB  # For all runs together.
REASSEMBLY_TIMEOUT_NS = 600 * 10**9


class _PartialPayload(NamedTuple):
    payload_number: int
    first_sequence: int
    first_timestamp_ns: int
    data: bytearray


class _JoinedPayload(NamedTuple):
    run_key: RunKey
    payload_number: int
    first_sequence: int


class PayloadReassembler:
    def __init__(self, stream_kind: StreamKind, stream_offset: StreamOffset) -> None:
        self.stream_offset = stream_offset
        self._stream_kind = stream_kind
        # These three maps are oldest first. A plain dict finds its first key by scanning past deleted ones.
        stream_offset.cursors = OrderedDict(stream_offset.cursors)
        self._ended_runs = OrderedDict.fromkeys(
            run_key for run_key, cursor in stream_offset.cursors.items() if cursor.has_ended
        )
        self._partial_payloads: OrderedDict[RunKey, _PartialPayload] = OrderedDict()
        self._partial_payload_bytes = 0
        self._last_joined: _JoinedPayload | None = None  # Set if the last fragment completed a partial one.

    def get_resume_offset(self) -> StreamOffset:
        """Return an offset before the first fragment of each payload that is incomplete or undelivered."""
        sequences = [self.stream_offset.sequence]
        sequences += [partial.first_sequence - 1 for partial in self._partial_payloads.values()]
        if joined := self._last_joined:
            cursor = self.stream_offset.cursors.get(joined.run_key)
            if cursor and cursor.payload_number <= joined.payload_number:
                sequences.append(joined.first_sequence - 1)
        return msgspec.structs.replace(self.stream_offset, sequence=min(sequences))

    def get_fragment_cursor(self, fragment: Fragment) -> PayloadCursor:
        return self.get_run_cursor((fragment.host, fragment.run), fragment.number, fragment.stored)

    def get_run_cursor(self, run_key: RunKey, payload_number: int, stored_count: int) -> PayloadCursor:
        """Return the cursor of `run_key`, or its initial cursor if it has none.

        That is the run's start for a reader that reads from the start. For any other it is `payload_number`,
        after the `stored_count` items that the server had stored before it.
        """
        if cursor := self.stream_offset.cursors.get(run_key):
            return cursor
        if self.stream_offset.is_from_start:
            return PayloadCursor(payload_number=0, total_count=0)
        return PayloadCursor(payload_number=payload_number, total_count=stored_count)

    def add_fragment(self, fragment: Fragment, sequence: int, timestamp_ns: int) -> bytes | None:
        """Return the payload that `fragment` completes, or None if it is incomplete or a duplicate."""
        run_key = (fragment.host, fragment.run)
        self._last_joined = None
        self._evict_partial_payloads(timestamp_ns)
        if fragment.number < self.get_fragment_cursor(fragment).payload_number:
            return None
        is_complete = len(fragment.data) == fragment.size
        if partial := self._partial_payloads.get(run_key):
            if partial.payload_number > fragment.number:
                return None
            if partial.payload_number < fragment.number or is_complete:
                self._remove_partial_payload(run_key)
        if is_complete:
            return fragment.data
        if run_key not in self._partial_payloads:
            self._partial_payloads[run_key] = _PartialPayload(
                payload_number=fragment.number,
                first_sequence=sequence,
                first_timestamp_ns=timestamp_ns,
                data=bytearray(),
            )
        return self._append_fragment(run_key, fragment)

    def _append_fragment(self, run_key: RunKey, fragment: Fragment) -> bytes | None:
        partial = self._partial_payloads[run_key]
        # Fragments can overlap: a bridge that reconnects resends the payload, and may split it differently.
        if fragment.offset <= len(partial.data):
            new_bytes = fragment.data[len(partial.data) - fragment.offset :]
            partial.data.extend(new_bytes)
            self._partial_payload_bytes += len(new_bytes)
        if not partial.data:  # The first fragment is missing.
            self._remove_partial_payload(run_key)
            return None
        if len(partial.data) < fragment.size:
            return None
        self._last_joined = _JoinedPayload(
            run_key=run_key, payload_number=fragment.number, first_sequence=partial.first_sequence
        )
        self._remove_partial_payload(run_key)
        return bytes(partial.data)

    def find_gap_before(self, fragment: Fragment) -> Gap | None:
        """Return a gap for the items between the run's cursor and the payload of `fragment`, if any."""
        cursor = self.get_fragment_cursor(fragment)
        lost_count = fragment.before - cursor.total_count
        if lost_count <= 0:
            return None
        was_stored = fragment.stored > cursor.total_count
        return Gap(
            channel=RUN_CHANNEL,
            device=None,
            stage="stream" if was_stored else "bridge",
            reason="no longer in it" if was_stored else "its buffer was full",
            count=lost_count,
            unit=self._stream_kind,
            host=fragment.host,
            run=fragment.run,
        )

    def set_cursor(self, run_key: RunKey, cursor: PayloadCursor) -> None:
        cursors = self.stream_offset.cursors
        cursors.pop(run_key, None)  # So that the run becomes the newest.
        cursors[run_key] = cursor
        self._ended_runs.pop(run_key, None)
        # The decoder evicts at `MAX_TRACKED_RUNS`. This limit applies to runs that send no summaries.
        if len(cursors) > 2 * MAX_TRACKED_RUNS:
            self.evict_run(next(iter(cursors)))

    def evict_run(self, run_key: RunKey) -> None:
        """Delete the cursor of `run_key`, to stay within `MAX_TRACKED_RUNS` or `MAX_ENDED_RUNS`."""
        self._ended_runs.pop(run_key, None)
        cursor = self.stream_offset.cursors.pop(run_key, None)
        if cursor and not cursor.has_ended:
            # Otherwise the run's next payload would report all that was already delivered as a gap.
            self.stream_offset.is_from_start = False

    def mark_run_ended(self, run_key: RunKey) -> None:
        if cursor := self.stream_offset.cursors.get(run_key):
            self.set_cursor(run_key, msgspec.structs.replace(cursor, has_ended=True))
            self._ended_runs[run_key] = None
            if len(self._ended_runs) > MAX_ENDED_RUNS:
                self.evict_run(next(iter(self._ended_runs)))

    def _evict_partial_payloads(self, timestamp_ns: int) -> None:
        while self._partial_payloads:
            run_key, oldest = next(iter(self._partial_payloads.items()))
            is_recent = timestamp_ns - oldest.first_timestamp_ns < REASSEMBLY_TIMEOUT_NS
            if is_recent and self._partial_payload_bytes < MAX_PARTIAL_PAYLOAD_BYTES:
                return
            self._remove_partial_payload(run_key)

    def _remove_partial_payload(self, run_key: RunKey) -> None:
        self._partial_payload_bytes -= len(self._partial_payloads.pop(run_key).data)
