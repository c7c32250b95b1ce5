"""Rejects feed entries whose times cannot be Unix nanoseconds, such as those of a monotonic clock."""

from tasktap.jit.compiler import Array, inline, kernel, make_array_type
from tasktap.schemas.attributes import NO_VALUE
from tasktap.schemas.feed import FEED_ENTRY_DTYPE, MAX_TIME_NS, MIN_TIME_NS, EntryType
from tasktap.sources.entry_writer import ENTRY_TYPE_SKIP, ENTRY_TYPE_SKIP_AND_MARK_LOSS, has_invalid_times

# A literal, because gap reasons are metric labels and a test searches the source for their text.
NOT_UNIX_TIME_REASON = "times must be Unix nanoseconds from the years 2000 to 2099, as time.time_ns() returns"


@inline
def _is_unix_time(time_ns: int) -> bool:
    return MIN_TIME_NS <= time_ns < MAX_TIME_NS


@kernel(make_array_type(FEED_ENTRY_DTYPE))
def skip_non_unix_entries(entries: Array) -> int:
    """Mark the entries with out-of-range times for `write_entries` to skip. Return their record count."""
    skipped_record_count = 0
    for entry in entries:
        entry_type = entry["entry_type"]
        if entry_type == EntryType.COMPLETE_TASK.value:
            has_unix_times = _is_unix_time(entry["start_ns"]) and _is_unix_time(entry["end_ns"])
            # `write_entries` counts a task with invalid times under a different reason.
            if not has_unix_times and not has_invalid_times(entry):
                entry["entry_type"] = ENTRY_TYPE_SKIP
                skipped_record_count += 2
        elif entry_type < EntryType.REGISTER.value:
            is_end = entry_type == EntryType.END.value or entry_type == EntryType.SUBTASK_END.value
            if not _is_unix_time(entry["end_ns"] if is_end else entry["start_ns"]):
                entry["entry_type"] = ENTRY_TYPE_SKIP_AND_MARK_LOSS
                skipped_record_count += 1
    return skipped_record_count


def clear_non_unix_times(entries: Array, times_ns: Array) -> int:
    """Replace each out-of-range value of the attribute column `times_ns` by NO_VALUE. Return their count.

    Only the entries that `write_entries` takes attributes from are counted, so call this after skipping.
    """
    is_invalid = ((times_ns < MIN_TIME_NS) | (times_ns >= MAX_TIME_NS)) & (times_ns != NO_VALUE)
    times_ns[is_invalid] = NO_VALUE
    entry_types = entries["entry_type"][is_invalid]
    return int(((entry_types >= EntryType.REGISTER.value) & (entry_types < ENTRY_TYPE_SKIP)).sum())
