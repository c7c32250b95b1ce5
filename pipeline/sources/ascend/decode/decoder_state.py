"""The layouts of the decoder's configuration and state, which `device_records` and `registrations` share."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tasktap.jit.compiler import Array, inline, make_array_type, make_tuple_type, uint32, uint64
from tasktap.schemas.records import make_dtype
from tasktap.sources.ascend.decode import stream_epochs

# Launches are read in steps of this many. Threads may log their launches out of order by up to one step.
LAUNCHES_PER_STEP = 1 << 10
# A search for a task's launch reads at most this many steps whose timestamps are after the task's begin.
MAX_SEARCH_STEPS = 16
TAIL_CACHE_ENTRIES = 1 << 14  # One for each value of a record's `function_and_type`.
MAX_CLOCK_ERROR_NS = 100_000  # In real captures, a launch's timestamp is up to 57 us after its task's begin.
INFINITY = 2**62
MAX_UNLAUNCHED_RANGES = 256
WRITE_PREFETCH_RECORDS = 64  # How far the hot loops prefetch ahead in the ring.

# A device record after `preprocessor`. It has the layout of a ring record without the epoch and last word.
PREPROCESSED_RECORD_DTYPE = make_dtype(
    32,
    time_ns=("i8", 0),
    key=("i8", 8),  # `stream` and `task` as one word.
    stream=("u4", 8),
    task=("u4", 12),
    subtask_word=("i8", 16),  # 0 for a task's own records, else (1 << 16 | subtask id) << 32.
    function_and_type=("u2", 24),  # The function, and from bit 6 the hardware type or subtask type.
    counter=("u1", 26),  # The rolling counter, plus `preprocessor.FOLLOWS_LOSS_FLAG`.
    # The `code` that the stream's order has if this record is the next in it; or COUNTER_SKIP_CODE.
    expected_order_code=("i4", 28),
)
COUNTER_SKIP_CODE = -2  # The record's counter may not be that of the previous record plus 1.
NO_RECORDS = np.empty(0, PREPROCESSED_RECORD_DTYPE)

# The evidence for one hole in the device log, which lies after `from_ns` and at or before `until_ns`.
HOLE_EVIDENCE_DTYPE = np.dtype(
    [("from_ns", "i8"), ("until_ns", "i8"), ("record_count", "i8"), ("is_confirmed", "i8")]
)
HOST_HISTORY_DTYPE = np.dtype(
    [
        ("step_timestamps", "i8", MAX_SEARCH_STEPS),  # Circular: the host timestamp at each recent step.
        # Circular: (stream id, start position, end position) of task ids that were not launched.
        ("unlaunched_ranges", "i8", (MAX_UNLAUNCHED_RANGES, 3)),
    ]
)
DEVICE_FLIP_DTYPE = np.dtype([("time_ns", "i8"), ("stream", "i4"), ("is_destroy", "i4")])

DECODER_CONFIG_DTYPE = np.dtype(
    [
        # The fields of `CaptureClock`.
        ("wall_ns", "i8"),
        ("device_ticks", "i8"),
        ("device_hz", "i8"),
        ("host_ticks", "i8"),
        ("has_wide_ids", "i8"),
        ("is_growing", "i8"),  # The collector is still writing the capture.
        ("has_wrap_flips", "i8"),  # The device's flip log has a flip for a task id wraparound.
        ("has_destroy_flips", "i8"),  # The device's flip log has a flip for a destroyed stream.
        ("is_hwts", "i8"),
        # The period of a device tick: an integer part, and a 64-bit binary fraction in two halves.
        ("integer_ns_per_tick", "u4"),
        ("fraction_high", "u4"),
        ("fraction_low", "u4"),
        ("host_ticks_per_ns", "f8"),
        ("ns_per_host_tick", "f8"),
    ]
)
_DECODER_STATE_INTEGER_FIELDS = (
    "record_index",  # The index of the next device record in the current chunk.
    "launch_index",  # The index of the next launch in the current chunk.
    "flip_index",  # The index of the next device flip.
    "has_host_ended",  # The launch log has no further chunk.
    # Only in a growing capture.
    "is_host_paused",  # No more launches are available yet.
    "is_overdue",  # The current chunk of device records may wait for launches no longer.
    "late_launch_count",  # Tasks that therefore began without a launch.
    # General state.
    "stream_count",
    "first_epoch",  # The epoch in which a new stream starts.
    "expected_counter",  # The rolling counter of the next record, or UNSET.
    "now_ns",  # The time of the latest device record reached.
    "tail_cache_generation",  # The generation of the ring's name table for which `tail_cache` is valid.
    # The current record: one that has an epoch, and waits for launches or for ring capacity.
    "has_current_record",
    "epoch",
    "demand",  # Which launches must be read before it is written: one of the DEMAND_ constants.
    "previous_epoch",  # The device's epoch and last task id on its stream, before it.
    "previous_task",
    "is_order_checked",
    # The launch log.
    "launch_count",  # Launches read so far.
    "last_step_launch_count",  # The value of `launch_count` at the last step.
    "remaining_demand_steps",  # Steps that DEMAND_UNTIL_COVERED may still read regardless of timestamps.
    "host_hole_count",
    "resync_count",  # Losses after which the host's and the device's epochs may differ.
    "host_destroy_count",
    "last_launch_ns",
    "is_at_host_hole",  # The launch log has a hole right after the last launch read.
    "host_hole_end_ns",  # The end of the last hole passed.
    # Epoch recovery.
    "flip_gap_start_ns",  # Device flips may be missing between these two times.
    "flip_gap_end_ns",
    "is_recovering",  # Epochs are assigned by `epoch_recovery`.
    # Hole detection.
    "unlaunched_range_count",  # Ranges ever added to `unlaunched_ranges`.
    "last_loss_ns",  # A record up to this time may precede a counted loss, or the start of the log.
    "lookahead_until_ns",  # The next three fields are valid for records up to this time.
    "suspect_from_ns",  # Every hole that `lookahead` found lies between these two times.
    "suspect_until_ns",
    "suspect_first_until_ns",  # The first of those holes lies before this time.
    # Counts of device records, for the ledger.
    "read_count",
    "written_count",
    "filtered_count",
    "counter_skip_count",  # Missing according to the rolling counter.
    "inferred_loss_count",  # Missing from their streams' order, although the counter did not skip.
)
DECODER_STATE_DTYPE = np.dtype(
    [*((name, "i8") for name in _DECODER_STATE_INTEGER_FIELDS), ("hole_evidence", HOLE_EVIDENCE_DTYPE)]
)

DEMAND_NONE = 0  # The task's launch has been read already.
DEMAND_UNTIL_COVERED = 1  # Read launches until the stream's `covered_position` reaches the task.
DEMAND_SEARCH = 2  # Read all launches up to the task's time, and MAX_SEARCH_STEPS steps after it.


class DecoderStatus(IntEnum):
    """What the decoder needs before it can continue."""

    READY = 0
    NEEDS_CAPACITY = 1
    NEEDS_RECORDS = 2
    NEEDS_LAUNCHES = 3
    TIME_LIMIT_REACHED = 4
    NEEDS_LOOKAHEAD = 5


class DecoderContext(NamedTuple):
    """The decoder's arrays. `config`, `state` and `host_history` have one element each."""

    config: Array
    state: Array
    streams: Array
    slot_by_stream_id: Array  # The index in `streams`. Slot 0, for unseen ids, matches no record.
    host_history: Array
    tail_cache: Array  # For each `function_and_type`, the last word of its ring record; 0 if not cached.
    flips: Array


DECODER_CONTEXT_TYPE = make_tuple_type(
    DecoderContext,
    make_array_type(DECODER_CONFIG_DTYPE),
    make_array_type(DECODER_STATE_DTYPE),
    make_array_type(stream_epochs.STREAM_STATE_DTYPE),
    make_array_type("u4"),
    make_array_type(HOST_HISTORY_DTYPE),
    make_array_type("i8"),
    make_array_type(DEVICE_FLIP_DTYPE),
)


@inline
def request_epoch_resync(context: DecoderContext) -> None:
    """Count a loss that may hide a wraparound, so that each stream's epoch is checked at its next record."""
    context.state[0]["resync_count"] += 1
    for stream in context.streams[1 : context.state[0]["stream_count"] + 1]:
        stream_epochs.force_slow_path(stream)


@inline
def get_or_create_stream_slot(context: DecoderContext, stream_id: int) -> int:
    """Return the index of `stream_id` in `context.streams`."""
    index = uint64(stream_id)
    if not context.slot_by_stream_id[index]:
        state = context.state[0]
        state["stream_count"] += 1
        stream = context.streams[state["stream_count"]]
        stream_epochs.initialize_stream(stream, stream_id, state["first_epoch"])
        context.slot_by_stream_id[index] = state["stream_count"]
    return uint32(context.slot_by_stream_id[index])
