"""Tracking of runs whose last event has been read, while other streams may still hold their payloads.

A run is checked only when a message could have completed it, so a message costs the same for any number of
pending runs.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from tasktap.schemas.fleet import RunEndRecord, RunKey, StreamKind, StreamOffsets

# A stream has no more payloads of a run after this many idle pulls, or this long after the run's last event.
MAX_IDLE_PULLS = 2
STREAM_DRAIN_TIMEOUT_NS = 60 * 10**9


class RunEndTracker:
    def __init__(self, stream_kinds: Sequence[StreamKind], offsets: StreamOffsets) -> None:
        self._offsets = offsets
        self._end_records = offsets["events"].end_records  # A durable reader stores these with its offsets.
        self._idle_pull_counts = dict.fromkeys(stream_kinds, 0)
        # For each stream, the runs that it may hold payloads of, oldest first, with the value of
        # `_idle_pull_counts` at which each expires.
        self._pending_runs: dict[StreamKind, OrderedDict[RunKey, int]] = {
            stream_kind: OrderedDict() for stream_kind in stream_kinds
        }
        self._changed_runs: OrderedDict[RunKey, None] = OrderedDict()
        for run_key, end_record in list(self._end_records.items()):
            self.add_run(run_key, end_record)

    def add_run(self, run_key: RunKey, end_record: RunEndRecord) -> None:
        self._end_records[run_key] = end_record
        self._changed_runs[run_key] = None
        for stream_kind, pending_runs in self._pending_runs.items():
            pending_runs.setdefault(run_key, self._idle_pull_counts[stream_kind] + MAX_IDLE_PULLS)

    def remove_run(self, run_key: RunKey) -> None:
        del self._end_records[run_key]
        for pending_runs in self._pending_runs.values():
            pending_runs.pop(run_key, None)

    def record_payload(self, run_key: RunKey) -> None:
        if run_key in self._end_records:
            self._changed_runs[run_key] = None

    def record_idle_pull(self, stream_kind: StreamKind) -> None:
        self._idle_pull_counts[stream_kind] += 1

    def is_stream_pending(self, run_key: RunKey, stream_kind: StreamKind) -> bool:
        """Return True if `stream_kind` may still deliver payloads of `run_key`."""
        return run_key in self._pending_runs[stream_kind]

    def pop_changed_runs(self) -> Iterator[tuple[RunKey, RunEndRecord]]:
        """Yield each run that was added, had a payload or expired in a stream since the last call."""
        for stream_kind in self._pending_runs:
            self._expire_runs(stream_kind)
        while self._changed_runs:
            run_key, _ = self._changed_runs.popitem(last=False)
            yield run_key, self._end_records[run_key]

    def _expire_runs(self, stream_kind: StreamKind) -> None:
        pending_runs = self._pending_runs[stream_kind]
        while pending_runs:
            run_key, idle_pull_limit = next(iter(pending_runs.items()))
            elapsed_ns = self._offsets[stream_kind].timestamp_ns - self._end_records[run_key].timestamp_ns
            if self._idle_pull_counts[stream_kind] < idle_pull_limit and elapsed_ns < STREAM_DRAIN_TIMEOUT_NS:
                return
            del pending_runs[run_key]
            self._changed_runs[run_key] = None
