"""Assigns epochs when flips may be missing, so that the host and the device cannot agree by counting them.

In recovery, the host's launches on a stream are divided into *segments*. A segment has no hole, lies within
one generation of the stream, and has its own epochs. A launch that may start a segment is not read before
its timestamp, so the current segment never belongs to a generation that the device has not reached. The
device adopts a segment's epoch only on evidence. Otherwise it uses UNKNOWN_EPOCH, which has no registrations.
"""

from tasktap.jit.compiler import StructElement, inline, int64
from tasktap.sources.ascend.decode import stream_epochs
from tasktap.sources.ascend.decode.decoder_state import INFINITY, MAX_CLOCK_ERROR_NS, DecoderContext
from tasktap.sources.ascend.decode.stream_epochs import (
    TASK_ID_BITS,
    TASK_ID_COUNT,
    UNSET,
    WRAP_MARGIN_IDS,
    pack_task_position,
)
from tasktap.sources.ascend.host.task_tracks import FLAG_PERSISTENT

UNKNOWN_EPOCH = 1 << 30
# A new segment skips epochs, because the device may be one wraparound past the host's last launch.
_SEGMENT_EPOCH_INCREMENT = 3


@inline
def start_recovery(context: DecoderContext) -> None:
    """Enter recovery. All epochs so far must be correct, and the device must have reached the last launch."""
    state = context.state[0]
    state["is_recovering"] = 1
    if context.config[0]["is_growing"]:
        mark_flips_missing(state)
    for stream in context.streams[1 : state["stream_count"] + 1]:
        stream["last_record_resync_count"] = stream["aligned_resync_count"]
        stream["aligned_resync_count"] = UNSET
        stream["is_pending_destroy"] = 0
        stream["previous_device_epoch"] = stream["device"]["epoch"]
        stream_epochs.force_slow_path(stream)


@inline
def mark_flips_missing(state: StructElement) -> None:
    """Record that the device logs no destroyed streams at any time."""
    state["flip_gap_start_ns"] = 0
    state["flip_gap_end_ns"] = INFINITY


@inline
def _has_graph(stream: StructElement) -> bool:
    return stream["graph_epoch"] == stream["host"]["epoch"]  # type: ignore[no-any-return]


@inline
def _is_segment_undestroyed(stream: StructElement) -> bool:
    """Return whether the device has logged no destroy of `stream` since its segment started."""
    return stream["destroyed_ns"] <= stream["segment_start_ns"]  # type: ignore[no-any-return]


@inline
def _get_unlogged_until_ns(state: StructElement, stream: StructElement) -> int:
    """Return the latest time at which the stream's ids could have been reused without a surviving record."""
    is_in_hole = state["is_at_host_hole"] and state["now_ns"] + MAX_CLOCK_ERROR_NS > state["last_launch_ns"]
    until_ns = INFINITY if is_in_hole else int64(state["host_hole_end_ns"])
    if _has_graph(stream):  # A graph's ids never wrap around, so either side's log is sufficient.
        return min(until_ns, state["flip_gap_end_ns"] if state["now_ns"] > state["flip_gap_start_ns"] else 0)
    return until_ns


@inline
def _is_segment_current(state: StructElement, stream: StructElement) -> bool:
    """Return whether `stream` is known to be still in the generation of its segment."""
    is_alive = stream["last_launch_position"] != UNSET and _is_segment_undestroyed(stream)
    return is_alive and _get_unlogged_until_ns(state, stream) <= stream["confirmed_ns"]


@inline
def is_possible_segment_start(state: StructElement, stream: StructElement, launch: StructElement) -> bool:
    """Return whether `launch` may start a segment, so that it must not be read before its timestamp."""
    last_id = stream["host"]["last_id"]
    task = launch["task"]
    if launch["flags"] & FLAG_PERSISTENT:
        return stream["host_hole_count"] == UNSET or not _has_graph(stream) or task <= last_id
    is_wrap = (
        last_id >= TASK_ID_COUNT - WRAP_MARGIN_IDS
        and task < WRAP_MARGIN_IDS
        and _is_segment_undestroyed(stream)
    )
    return stream["host_hole_count"] != state["host_hole_count"] or (task <= last_id and not is_wrap)


@inline
def is_segment_start(state: StructElement, stream: StructElement, launch: StructElement) -> bool:
    if not is_possible_segment_start(state, stream, launch):
        return False
    if stream["host_hole_count"] == UNSET or not _is_segment_current(state, stream):
        return True
    if _has_graph(stream) or launch["flags"] & FLAG_PERSISTENT:
        return not _has_graph(stream)
    # A small decrease of the id only means that two threads logged out of order.
    is_small_decrease = stream["host"]["last_id"] - launch["task"] <= WRAP_MARGIN_IDS
    position = pack_task_position(stream["host"]["epoch"], launch["task"])
    return not is_small_decrease or position <= stream["segment_start_position"]


@inline
def start_segment(stream: StructElement) -> None:
    host = stream["host"]
    first_epoch = stream["segment_start_position"] >> TASK_ID_BITS
    if first_epoch <= stream["device"]["epoch"] <= host["epoch"] and _is_segment_undestroyed(stream):
        stream["previous_segment_end_position"] = stream["last_launch_position"]
    host["epoch"] += _SEGMENT_EPOCH_INCREMENT
    host["last_id"] = UNSET
    host["is_flip_pending"] = 0
    stream["aligned_resync_count"] = UNSET
    stream_epochs.force_slow_path(stream)


@inline
def handle_host_flip(stream: StructElement, is_destroy: bool) -> None:
    """End the segment at a destroy, or at a wraparound that the segment's ids do not show.

    The flip never increments the epoch, because the ids around it may lie in a hole.
    """
    host = stream["host"]
    is_wrap_expected = host["is_flip_pending"] or host["last_id"] >= TASK_ID_COUNT - WRAP_MARGIN_IDS
    if is_destroy or not (is_wrap_expected or _has_graph(stream)):
        stream["host_hole_count"] = UNSET
    host["is_flip_pending"] = 0


@inline
def handle_device_stream_destroy(stream: StructElement) -> None:
    stream["aligned_resync_count"] = UNSET
    stream["previous_segment_end_position"] = UNSET
    stream["host_hole_count"] = UNSET


@inline
def reset_epoch_after_loss(state: StructElement, stream: StructElement) -> None:
    """Move the device's side to UNKNOWN_EPOCH, if records were lost since the stream's last record."""
    if stream["last_record_resync_count"] != state["resync_count"]:
        stream["last_record_resync_count"] = state["resync_count"]
        stream["aligned_resync_count"] = UNSET
        stream["previous_device_epoch"] = UNKNOWN_EPOCH
        stream["device"]["epoch"] = UNKNOWN_EPOCH
        stream["device"]["last_id"] = UNSET


@inline
def get_continuation_epoch(stream: StructElement, task: int) -> int:
    """Return the epoch of an end or subtask record of `task`."""
    if stream["epoch_start_id"] <= task <= stream["device"]["last_id"]:
        return stream["device"]["epoch"]  # type: ignore[no-any-return]
    return stream["previous_device_epoch"]  # type: ignore[no-any-return]


@inline
def resolve_begin_epoch(state: StructElement, stream: StructElement, task: int) -> None:
    """Set the final epoch of the current record, a begin. Every launch up to its time must have been read."""
    previous_epoch = state["previous_epoch"]
    position = pack_task_position(state["epoch"], task)
    last_launch_position = stream["last_launch_position"]
    segment_start_position = stream["segment_start_position"]
    has_id_decreased = state["epoch"] == previous_epoch and task <= state["previous_task"]
    if (
        has_id_decreased
        and _has_graph(stream)
        and stream["last_begin_ns"] > _get_unlogged_until_ns(state, stream)
    ):
        # Only a graph repeats its ids, so the stream still had this graph at its previous begin.
        stream["confirmed_ns"] = max(stream["confirmed_ns"], stream["last_begin_ns"])

    # Tasks that were launched after the device's last task run before any later generation can.
    is_next_task = not has_id_decreased and stream["last_record_resync_count"] == state["resync_count"]
    is_in_segment = (
        previous_epoch >= segment_start_position >> TASK_ID_BITS and position <= last_launch_position
    )
    nearest_epoch = stream_epochs.find_nearest_epoch(stream, task)
    epoch = UNKNOWN_EPOCH
    is_aligned = False
    if is_next_task and position <= stream["previous_segment_end_position"]:
        epoch = state["epoch"]
    elif is_next_task and is_in_segment and _is_segment_undestroyed(stream):
        epoch = state["epoch"]
        is_aligned = True
    elif _is_segment_current(state, stream):
        if _has_graph(stream):
            epoch = stream["graph_epoch"]
            is_aligned = True
        elif segment_start_position <= pack_task_position(nearest_epoch, task) <= last_launch_position:
            epoch = nearest_epoch
            is_aligned = True

    if epoch != previous_epoch or has_id_decreased:
        stream["previous_device_epoch"] = previous_epoch
        stream["epoch_start_id"] = task
    state["epoch"] = epoch
    stream["device"]["epoch"] = epoch
    stream["device"]["last_id"] = task
    stream["last_begin_ns"] = state["now_ns"]
    stream["aligned_resync_count"] = state["resync_count"] if is_aligned else UNSET
    stream["last_record_resync_count"] = state["resync_count"]
