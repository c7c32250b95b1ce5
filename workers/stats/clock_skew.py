"""Checks a live channel's task times against the clock of its supervisor.

A task cannot end after it was published. Views keep watermarks and unions per device, so one task or one job
with times in the future would otherwise hide the work of all others until the clock caught up.
"""

import statistics
from dataclasses import dataclass

import numpy as np

from tasktap import TaskBatch
from tasktap.jit.compiler import Array
from tasktap.schemas.attributes import TIME_ATTRIBUTE_NAMES
from tasktap.schemas.wire import NO_SUBTASK, Status
from tasktap.workers.stats.row_counts import find_time_range

MAX_LEAD_NS = 10**9  # A device's clock may lead the host's by this much without correction.
MAX_LAG_NS = 2 * 10**9  # If corrected times lag by more than this, the offset is reduced.
MAX_BACKLOG_NS = 5 * 10**9  # A job may run tasks for this long before its channel opens.
MAX_UNOBSERVED_DURATION_NS = 86_400 * 10**9  # Of a task that began before its channel opened.
LAG_TEST_DURATION_NS = 10**9  # A lag that is constant for this long indicates clock skew.
MIN_SKEWED_TASK_COUNT = 3  # This many consecutive tasks that start in the future indicate clock skew.


def get_observation_start_ns(batch: TaskBatch) -> int:
    """Return the time from which the channel of `batch` counts as observed, or 0 if it is not live."""
    if not batch.opened_ns:
        return 0
    return min(batch.opened_ns, batch.published_ns) - MAX_BACKLOG_NS  # The host's clock may step back.


@dataclass
class _ClockSkew:
    offset_ns: int = 0
    future_task_count: int = 0  # Consecutive tasks, up to the latest, that started in the future.


@dataclass
class _ClockLag:
    published_ns: int
    lead_ns: int  # Negative: the last task's end minus `published_ns`.
    skew: _ClockSkew | None = None  # Set once the lag has proved constant. Until then it may be a backlog.


class ClockSkewCorrector:
    """Tracks how far each live channel's clock is ahead of the host's, or behind it."""

    def __init__(self) -> None:
        self._skews: dict[int, _ClockSkew] = {}  # By channel, only for those that have had wrong times.
        # By channel, only for those with tasks from before they opened.
        self._lags: dict[int, _ClockLag] = {}

    def get_offset_ns(self, channel: int) -> int:
        """Return what `align_batch` subtracts from the times of `channel`. It is negative for a lag."""
        lag = self._lags.get(channel)
        skew = lag.skew if lag and lag.skew else self._skews.get(channel)
        return skew.offset_ns if skew else 0

    def remove_channel(self, channel: int) -> None:
        self._skews.pop(channel, None)
        self._lags.pop(channel, None)

    def align_batch(self, batch: TaskBatch) -> TaskBatch:
        """Return `batch` on the host's clock, without a copy if its times are plausible.

        The times of a skewed channel are shifted, including `launch_ns`, so that `start_ns - launch_ns` does
        not change. Any other task with impossible times gets `end_ns=0`, so that it is counted as invalid.
        """
        if not batch.published_ns:
            return batch
        first_ns, last_ns = find_time_range(batch.to_numpy())
        if not last_ns:
            return batch
        if lag_skew := self._update_lag(batch, last_ns):
            return _correct_batch(batch, lag_skew)
        skew = self._skews.pop(batch.channel, None) or _ClockSkew()
        lead_ns = last_ns - batch.published_ns
        if lead_ns < skew.offset_ns - MAX_LAG_NS:
            skew.offset_ns = max(lead_ns, 0)
        may_be_too_long = last_ns - first_ns > MAX_UNOBSERVED_DURATION_NS
        if not skew.offset_ns and lead_ns <= MAX_LEAD_NS and not may_be_too_long:
            return batch
        self._skews[batch.channel] = skew
        return _correct_batch(batch, skew)

    def _update_lag(self, batch: TaskBatch, last_ns: int) -> _ClockSkew | None:
        """Return the skew, with a negative offset, if the clock of the channel of `batch` is behind.

        A backlog drains much faster than real time. A clock that is behind keeps a constant distance.
        """
        lead_ns = last_ns - batch.published_ns
        lag = self._lags.get(batch.channel)
        if lead_ns > -MAX_LAG_NS or (lag is None and last_ns >= get_observation_start_ns(batch)):
            self._lags.pop(batch.channel, None)
            return None
        if lag and lag.skew:
            # The smallest lag has the least delivery latency in it. A larger step is a wrong task or a clock
            # step, which `_correct_skew` distinguishes.
            if lag.skew.offset_ns < lead_ns <= lag.skew.offset_ns + MAX_LEAD_NS:
                lag.skew.offset_ns = lead_ns
            return lag.skew
        skew = None
        if lag:
            elapsed_ns = batch.published_ns - lag.published_ns
            if elapsed_ns < LAG_TEST_DURATION_NS:
                return None
            if abs(lead_ns - lag.lead_ns) < elapsed_ns / 2:
                skew = _ClockSkew(offset_ns=lead_ns)
        self._lags[batch.channel] = _ClockLag(published_ns=batch.published_ns, lead_ns=lead_ns, skew=skew)
        return skew


def _correct_batch(batch: TaskBatch, skew: _ClockSkew) -> TaskBatch:
    """Return a copy of `batch` without `skew`, in which each task with impossible times has `end_ns=0`."""
    rows = batch.to_numpy().copy()
    time_attributes = {
        name: values.copy()
        for name, values in batch.attribute_columns.items()
        if name in TIME_ATTRIBUTE_NAMES
    }
    time_columns = [rows["start_ns"], rows["end_ns"], *time_attributes.values()]
    _correct_skew(rows, time_columns, skew, batch.published_ns)
    for name, values in time_attributes.items():
        batch = batch.replace_attribute(name, values)
    ends_in_future = rows["end_ns"] > batch.published_ns + MAX_LEAD_NS
    starts_unobserved = rows["start_ns"] < get_observation_start_ns(batch)
    is_too_long = starts_unobserved & (rows["end_ns"] - rows["start_ns"] > MAX_UNOBSERVED_DURATION_NS)
    rows["end_ns"][(ends_in_future | is_too_long) & (rows["status"] == Status.OK)] = 0
    return batch.replace_rows(rows)


def _correct_skew(rows: Array, time_columns: list[Array], skew: _ClockSkew, published_ns: int) -> None:
    """Subtract `skew.offset_ns`, and increase it if the last tasks of `rows` still start in the future.

    `time_columns` are modified. They have one time for each row, and include views of the times in `rows`.
    """
    _subtract_offset(time_columns, skew.offset_ns)
    is_timed = (rows["status"] == Status.OK) & (rows["start_ns"] > 0) & (rows["end_ns"] >= rows["start_ns"])
    task_indexes = np.flatnonzero(is_timed & (rows["subtask"] == NO_SUBTASK))
    non_future_positions = np.flatnonzero(rows["start_ns"][task_indexes] <= published_ns + MAX_LEAD_NS)
    if len(non_future_positions):
        skew.future_task_count = 0
        task_indexes = task_indexes[non_future_positions[-1] + 1 :]
    skew.future_task_count += len(task_indexes)
    if len(task_indexes) and skew.future_task_count >= MIN_SKEWED_TASK_COUNT:
        last_ends_ns = rows["end_ns"][task_indexes[-MIN_SKEWED_TASK_COUNT:]].tolist()
        increase_ns = statistics.median_low(last_ends_ns) - published_ns
        _subtract_offset([column[task_indexes[0] :] for column in time_columns], increase_ns)
        skew.offset_ns += increase_ns
        skew.future_task_count = 0


def _subtract_offset(time_columns: list[Array], offset_ns: int) -> None:
    for times_ns in time_columns:
        np.subtract(times_ns, offset_ns, out=times_ns, where=times_ns > 0)
