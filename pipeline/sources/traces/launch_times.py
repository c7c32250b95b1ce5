"""Finds each task's launch: the runtime or driver API call that has the task's correlation id."""

import numpy as np

from tasktap.schemas.attributes import NO_VALUE
from tasktap.schemas.wire import NO_TIME
from tasktap.sources.traces.columns import (
    TraceColumn,
    convert_to_ids,
    convert_to_nanoseconds,
    look_up_unique_keys,
)
from tasktap.sources.traces.events import TraceEvent

MAX_TRACE_API_CALLS = 1 << 25


class ApiCallTable:
    """The start times of a trace's API calls, by process number and correlation id."""

    def __init__(self) -> None:
        self._call_count = 0
        self._key_chunks: list[TraceColumn] = []
        self._time_chunks: list[TraceColumn] = []

    def add_calls(self, calls: list[TraceEvent], processes: TraceColumn) -> None:
        self._call_count += len(calls)
        if self._call_count > MAX_TRACE_API_CALLS:
            # A subset of the calls could not show whether an id is unique.
            self._key_chunks.clear()
            self._time_chunks.clear()
            return
        correlations = convert_to_ids([call.args.correlation for call in calls])
        times_ns = convert_to_nanoseconds([call.ts for call in calls])
        # Kineto writes `ts` 0 for any time before its base.
        is_known = (correlations != 0) & (times_ns != 0) & (times_ns != NO_TIME)
        self._key_chunks.append(processes.astype(np.int64) << 32 | correlations)
        self._time_chunks.append(np.where(is_known, times_ns, NO_VALUE))

    def pop_launch_times(
        self, processes: TraceColumn, correlations: TraceColumn, base_ns: int
    ) -> TraceColumn | None:
        """Return each task's Unix launch time or NO_VALUE, and empty the table. None if it has no calls."""
        if not self._key_chunks:
            return None
        keys = np.concatenate(self._key_chunks)
        self._key_chunks.clear()
        times_ns = np.concatenate(self._time_chunks)
        self._time_chunks.clear()
        np.add(times_ns, base_ns, out=times_ns, where=times_ns != NO_VALUE)
        task_keys = processes.astype(np.int64) << 32 | correlations
        return look_up_unique_keys(keys, times_ns, task_keys, default=NO_VALUE)
