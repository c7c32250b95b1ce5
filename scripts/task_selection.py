"""Filtering of tasks by the options `--device`, `--from` and `--to`."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from tasktap.client.batch import TaskBatch
from tasktap.schemas.devices import matches_device_filter
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.wire import NO_SUBTASK, NO_TIME
from tasktap.util.formatting import describe_unknown_devices

_MAX_TIME_NS = 2**63 - 1
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIX_NANOSECONDS_PATTERN = re.compile(r"[0-9]{19}")
_UNIX_SECONDS_PATTERN = re.compile(r"[0-9]{10}(\.[0-9]{1,9})?")


class TaskSelection(NamedTuple):
    devices: frozenset[int] | None = None  # None selects all.
    from_ns: int = NO_TIME
    to_ns: int = _MAX_TIME_NS

    def has_device(self, device: int | None) -> bool:
        return matches_device_filter(device, self.devices)

    def validate_devices(self, devices: Iterable[int]) -> None:
        """Raise if none of `devices` is selected, so that a typo cannot replace a file with an empty one."""
        known_devices = sorted(set(devices))
        if known_devices and self.devices and self.devices.isdisjoint(known_devices):
            raise TasktapError(describe_unknown_devices(self.devices, known_devices))

    def filter_batch(self, batch: TaskBatch) -> TaskBatch | None:
        """Return the tasks that overlap the time range, with all their subtasks, or None if none does."""
        if not self.has_device(batch.device):
            return None
        if self.from_ns == NO_TIME and self.to_ns == _MAX_TIME_NS:
            return batch
        rows = batch.to_numpy()
        last_ns = np.maximum(rows["start_ns"], rows["end_ns"])
        first_ns = np.where(rows["start_ns"] == NO_TIME, last_ns, rows["start_ns"])
        is_row_in_range = (last_ns != NO_TIME) & (last_ns >= self.from_ns) & (first_ns <= self.to_ns)
        task_indexes = np.flatnonzero(rows["subtask"] == NO_SUBTASK)
        is_task_selected = np.logical_or.reduceat(is_row_in_range, task_indexes)
        if not is_task_selected.any():
            return None
        rows_per_task = np.diff(task_indexes, append=len(rows))
        return batch.filter_rows(is_task_selected.repeat(rows_per_task))


def parse_selection(devices: list[int] | None, from_time: str | None, to_time: str | None) -> TaskSelection:
    from_ns = NO_TIME if from_time is None else _parse_time("--from", from_time)
    to_ns = _MAX_TIME_NS if to_time is None else _parse_time("--to", to_time)
    if from_ns > to_ns:
        raise TasktapError(f"--from {from_time} is after --to {to_time}")
    return TaskSelection(devices=frozenset(devices) if devices else None, from_ns=from_ns, to_ns=to_ns)


def _parse_time(option_name: str, text: str) -> int:
    """Return Unix nanoseconds for ISO 8601, Unix seconds or Unix nanoseconds.

    Other numbers, such as milliseconds or an offset into a capture, are rejected: they would silently select
    no task or every task.
    """
    if _UNIX_NANOSECONDS_PATTERN.fullmatch(text):
        return min(int(text), _MAX_TIME_NS)
    if _UNIX_SECONDS_PATTERN.fullmatch(text):
        return min(int(Decimal(text) * 10**9), _MAX_TIME_NS)
    try:
        if "-" not in text:  # `fromisoformat` would read an 8-digit number as a date.
            raise ValueError
        since_epoch = datetime.fromisoformat(text).astimezone(UTC) - _UNIX_EPOCH
    except ValueError, OverflowError:
        raise TasktapError(
            f"{option_name} {text!r} is not a time: "
            "give 2027-01-31T12:00:00.25, Unix seconds or Unix nanoseconds"
        ) from None
    time_ns = since_epoch // timedelta(microseconds=1) * 1000
    return min(max(time_ns, NO_TIME), _MAX_TIME_NS)
