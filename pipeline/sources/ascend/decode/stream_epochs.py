"""Per-stream state, and the epochs that distinguish repeated uses of one stream id and task id.

Task ids have 16 bits, and stream ids are reused. The host and the device each log a *flip* when a stream's
task ids wrap around or the stream is destroyed. Each side counts its own flips, so both compute the same
epoch for a task. A decrease of more than half the id range also counts as a wraparound: a flip can be logged
a few tasks late, and the oldest collectors log none. Where flips may be lost, `epoch_recovery` takes over.

A *position* is `epoch << 16 | task id`. A *generation* is one use of a stream id, from creation to destroy.
"""

import numpy as np

from tasktap.jit.compiler import StructElement, inline, int64

TASK_ID_BITS = 16
TASK_ID_COUNT = 1 << TASK_ID_BITS
TASK_ID_MASK = TASK_ID_COUNT - 1
HALF_ID_RANGE = TASK_ID_COUNT // 2
WRAP_MARGIN_IDS = 1 << 10  # An id this close to a wraparound may be logged on the wrong side of it.
UNSET = -1
_FLIP_NUMBER_MASK = 0xFFFF

# One side's (host's or device's) count of a stream's flips.
EPOCH_COUNTER_DTYPE = np.dtype(
    [
        ("epoch", "i4"),
        ("last_id", "i4"),  # The last task id since the last flip, or UNSET.
        ("generation", "i4"),  # How often the stream was destroyed.
        ("last_id_before_destroy", "i4"),  # UNSET unless the last flip destroyed the stream.
        ("is_flip_pending", "i4"),  # A wraparound was inferred from the ids, and its flip has not come yet.
    ]
)
# What the device has logged of a stream so far. `stream_order` maintains it, and explains `code`.
STREAM_ORDER_DTYPE = np.dtype(
    [
        ("code", "i8"),
        ("time_ns", "i8"),  # The time of the last begin or end; before any, that of the first aging launch.
        ("duration_limit_ns", "i8"),  # A longer task may be two graph replays that a hole has joined.
        ("replay_start_ns", "i8"),
        ("epoch", "i4"),  # The epoch of the last record, or UNSET.
        ("max_id", "i4"),  # The highest task id in that epoch, before the last task.
        ("replay_first_id", "i4"),
        ("previous_replay_last_id", "i4"),  # UNSET during the first replay.
        ("overlapped_task_count", "i8"),  # Tasks that were still open when the next one began.
    ]
)
SLOW_PATH_FLAG = 1 << 20  # An order whose `code` has this flag matches no record.
STREAM_STATE_DTYPE = np.dtype(
    [
        ("order", STREAM_ORDER_DTYPE),
        ("host", EPOCH_COUNTER_DTYPE),
        ("device", EPOCH_COUNTER_DTYPE),
        ("id", "i4"),
        ("flip_number", "i4"),  # The flip number in the host's last record.
        ("graph_epoch", "i4"),  # The epoch in which it has a graph, whose ids repeat each replay; or UNSET.
        # Holes in the launch log before its last launch. UNSET if the next launch starts a new segment.
        ("host_hole_count", "i4"),
        ("aligned_resync_count", "i4"),  # `resync_count` when the device's epoch was last checked.
        ("last_record_resync_count", "i4"),  # In recovery: `resync_count` at the device's last record.
        ("covered_id", "i8"),  # For the hot loop: at most `covered_position`, in the device's epoch.
        ("last_launch_position", "i8"),  # UNSET before the first launch.
        ("step_position", "i8"),  # `last_launch_position` at the last step of reading launches.
        ("covered_position", "i8"),  # The same one step earlier. Every launch up to here has been read.
        # For `launched_ids`.
        ("last_launch_timestamp", "i8"),
        ("known_from_position", "i8"),  # From here on, it is known which ids have an aging launch.
        ("graph_max_id", "i4"),
        ("graph_optional_id_count", "i4"),  # How many ids a replay may skip.
        # For a growing capture. It has only the host's flips, and the device may be far behind those.
        ("is_pending_destroy", "i4"),  # The host destroyed it, but the device may still run queued tasks.
        ("ended_generation", "i4"),  # The last device generation that the host was seen to end, or UNSET.
        ("generation_end_position", "i8"),  # The host's position at that destroy.
        # For `epoch_recovery`: the host's current segment.
        ("segment_start_position", "i8"),
        ("segment_start_ns", "i8"),
        ("confirmed_ns", "i8"),  # When the stream was last known to be in the segment's generation.
        ("previous_segment_end_position", "i8"),  # The device may still be running tasks up to here.
        # For `epoch_recovery`: the device.
        ("destroyed_ns", "i8"),
        ("last_begin_ns", "i8"),  # The time of the last begin whose epoch was resolved.
        ("previous_device_epoch", "i4"),  # The epoch of the tasks that began before `epoch_start_id`.
        ("epoch_start_id", "i4"),
    ]
)


@inline
def initialize_stream(stream: StructElement, stream_id: int, epoch: int) -> None:
    """Initialize the zero-filled `stream`, with both sides in `epoch`."""
    stream["id"] = stream_id
    stream["graph_epoch"] = UNSET
    stream["ended_generation"] = UNSET
    stream["host_hole_count"] = UNSET
    stream["last_launch_position"] = UNSET
    stream["step_position"] = UNSET
    stream["covered_position"] = UNSET
    stream["previous_segment_end_position"] = UNSET
    stream["order"]["epoch"] = UNSET
    stream["order"]["code"] = SLOW_PATH_FLAG
    stream["order"]["previous_replay_last_id"] = UNSET
    for side in (stream["host"], stream["device"]):
        side["epoch"] = epoch
        side["last_id"] = UNSET
        side["last_id_before_destroy"] = UNSET


@inline
def pack_task_position(epoch: int, task: int) -> int:
    return int64(epoch) << TASK_ID_BITS | task


@inline
def force_slow_path(stream: StructElement) -> None:
    """Send the stream's next record to the slow path. Call at a flip, and when its alignment becomes stale.

    The hot loop updates only the stream's order, so this also copies the last task id to the device's side.
    """
    if not stream["order"]["code"] & SLOW_PATH_FLAG:
        stream["device"]["last_id"] = stream["order"]["code"] >> 1 & TASK_ID_MASK
    stream["order"]["code"] |= SLOW_PATH_FLAG


@inline
def update_covered_id(stream: StructElement) -> None:
    stream["covered_id"] = stream["covered_position"] - pack_task_position(stream["device"]["epoch"], 0)


@inline
def count_flip(stream: StructElement, side: StructElement, is_destroy: bool) -> None:
    """Start a new epoch on `side`, except for a wraparound that is already counted or is a graph's."""
    is_counted = side["is_flip_pending"] and side["last_id"] < HALF_ID_RANGE
    side["is_flip_pending"] = 0
    if is_destroy or not (is_counted or side["epoch"] == stream["graph_epoch"]):
        side["epoch"] += 1
        if is_destroy:
            side["generation"] += 1
        side["last_id_before_destroy"] = side["last_id"] if is_destroy else UNSET
        side["last_id"] = UNSET


@inline
def advance_to_task(stream: StructElement, side: StructElement, task: int) -> int:
    """Make `task` the last one that `side` has launched or begun, and return its epoch."""
    if side["last_id"] - task > HALF_ID_RANGE and side["epoch"] != stream["graph_epoch"]:
        side["epoch"] += 1
        side["is_flip_pending"] = 1
    side["last_id"] = task
    return side["epoch"]  # type: ignore[no-any-return]


@inline
def is_across_wrap(side: StructElement, task: int) -> bool:
    """Return whether `task` is just below a wraparound that `side` has only just passed."""
    return task >= TASK_ID_COUNT - WRAP_MARGIN_IDS and side["last_id"] < WRAP_MARGIN_IDS and side["epoch"] > 0


@inline
def resolve_launch_epoch(stream: StructElement, task: int, flip_number: int) -> int:
    """Return the epoch of the launch of `task`, and advance the host's side to it."""
    host = stream["host"]
    # One thread can log its launch after another has wrapped the ids. It then has the previous flip number.
    if is_across_wrap(host, task) and flip_number == (stream["flip_number"] - 1) & _FLIP_NUMBER_MASK:
        return host["epoch"] - 1  # type: ignore[no-any-return]
    stream["flip_number"] = flip_number
    return advance_to_task(stream, host, task)


@inline
def resolve_continuation_epoch(stream: StructElement, task: int) -> int:
    """Return the epoch of an end or subtask record. It is that of the task's begin, which may be lost."""
    device = stream["device"]
    if task == device["last_id"]:
        return device["epoch"]  # type: ignore[no-any-return]
    if device["last_id"] == UNSET and task == device["last_id_before_destroy"]:
        return device["epoch"] - 1  # type: ignore[no-any-return]
    if is_across_wrap(device, task) and device["epoch"] != stream["graph_epoch"]:
        return device["epoch"] - 1  # type: ignore[no-any-return]
    if 0 < device["last_id"] - task <= HALF_ID_RANGE:
        return device["epoch"]  # type: ignore[no-any-return]
    return advance_to_task(stream, device, task)


@inline
def infer_epoch_from_host(stream: StructElement, previous_epoch: int, previous_task: int, task: int) -> int:
    """Return the epoch of a begin when the device logs no flips. Call after `advance_to_task`.

    `previous_epoch` and `previous_task` are the device's position before that call.
    """
    host = stream["host"]
    device = stream["device"]
    is_end_known = stream["ended_generation"] == device["generation"]
    if is_end_known:
        last_epoch = stream["generation_end_position"] >> TASK_ID_BITS
    elif stream["is_pending_destroy"]:
        last_epoch = previous_epoch
    else:
        last_epoch = int64(host["epoch"])
    has_id_decreased = device["epoch"] == previous_epoch and 2 * task < previous_task
    is_generation_known = is_end_known or host["generation"] == device["generation"]
    may_wrap = is_generation_known and device["epoch"] != stream["graph_epoch"]
    if has_id_decreased and may_wrap and device["epoch"] < last_epoch:
        device["epoch"] += 1  # The ids wrapped around from less than half the range.
    previous_position = pack_task_position(previous_epoch, 0) + previous_task
    position = pack_task_position(device["epoch"], task)
    is_in_generation = is_end_known and previous_position < position <= stream["generation_end_position"]
    if stream["is_pending_destroy"] and not is_in_generation:
        stream["is_pending_destroy"] = 0
        device["epoch"] = last_epoch + 1
        device["is_flip_pending"] = 0
        device["generation"] += 1
    return device["epoch"]  # type: ignore[no-any-return]


@inline
def find_nearest_epoch(stream: StructElement, task: int) -> int:
    """Return the epoch that puts `task` nearest to the stream's last launch.

    That is the task's true epoch, because a stream's queue is far shorter than half the id range.
    """
    return (stream["last_launch_position"] - task + HALF_ID_RANGE) >> TASK_ID_BITS  # type: ignore[no-any-return]


@inline
def align_epoch_with_host(stream: StructElement, task: int) -> int:
    """Set and return the device's epoch for `task`, after a loss that may have hidden wraparounds."""
    device = stream["device"]
    device["epoch"] = max(find_nearest_epoch(stream, task), 0)
    device["last_id"] = task
    return device["epoch"]  # type: ignore[no-any-return]
