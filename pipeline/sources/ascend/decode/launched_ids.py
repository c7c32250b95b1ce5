"""Tracks which task ids the host has launched, so that a skip in the device's ids can be counted as a loss.

A stream's ids are consecutive with few exceptions (wraparounds, destroyed streams, holes in the launch log),
so only the exceptions are stored. Every count is a lower bound: an unknown id counts as not launched.
"""

from tasktap.jit.compiler import StructElement, inline
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.decode.decoder_state import (
    MAX_CLOCK_ERROR_NS,
    MAX_UNLAUNCHED_RANGES,
    DecoderContext,
)
from tasktap.sources.ascend.decode.stream_epochs import TASK_ID_COUNT, UNSET, pack_task_position
from tasktap.sources.ascend.dictionary import FIRST_RUNTIME_TYPE_ENTRY
from tasktap.sources.ascend.host.task_tracks import FLAG_PERSISTENT

# The columns of `unlaunched_ranges`.
_RANGE_STREAM_ID = 0
_RANGE_START = 1
_RANGE_END = 2


@inline
def record_launch(
    context: DecoderContext, stream: StructElement, launch: StructElement, epoch: int, time_ns: int
) -> None:
    """Record the ids that `launch` skips. Call before `stream["last_launch_position"]` is updated."""
    position = pack_task_position(epoch, launch["task"])
    if launch["flags"] & FLAG_PERSISTENT:
        stream["known_from_position"] = max(stream["known_from_position"], position + 1)
    elif stream["last_launch_position"] == UNSET:
        stream["known_from_position"] = position
        if stream["order"]["epoch"] == UNSET:
            stream["order"]["time_ns"] = time_ns - MAX_CLOCK_ERROR_NS
    elif position > stream["last_launch_position"] + 1:
        _add_unlaunched_range(context, stream, stream["last_launch_position"] + 1, position)
    stream["last_launch_timestamp"] = launch["timestamp"]


@inline
def record_graph_task(stream: StructElement, launch: StructElement) -> None:
    """Add the persistent `launch` to the stream's graph. Call before `stream["graph_epoch"]` is updated."""
    task = launch["task"]
    order = stream["order"]
    if stream["graph_epoch"] != stream["host"]["epoch"]:
        stream["graph_max_id"] = task
        stream["graph_optional_id_count"] = 0
    elif task > stream["graph_max_id"]:
        stream["graph_optional_id_count"] += task - stream["graph_max_id"] - 1
        stream["graph_max_id"] = task
    elif task <= order["replay_first_id"]:
        # The graph may have been replaced by a shorter one.
        order["previous_replay_last_id"] = min(order["previous_replay_last_id"], 0)
    if launch["type"] - FIRST_RUNTIME_TYPE_ENTRY in formats.BRANCH_TYPES:
        stream["graph_optional_id_count"] = TASK_ID_COUNT


@inline
def _add_unlaunched_range(context: DecoderContext, stream: StructElement, start: int, end: int) -> None:
    """Store the positions [start, end) over the oldest range, whose stream becomes unknown up to its end."""
    state = context.state[0]
    range_index = state["unlaunched_range_count"] % MAX_UNLAUNCHED_RANGES
    id_range = context.host_history[0]["unlaunched_ranges"][range_index]
    if state["unlaunched_range_count"] >= MAX_UNLAUNCHED_RANGES:
        owner = context.streams[context.slot_by_stream_id[id_range[_RANGE_STREAM_ID]]]
        owner["known_from_position"] = max(owner["known_from_position"], id_range[_RANGE_END])
    id_range[_RANGE_STREAM_ID] = stream["id"]
    id_range[_RANGE_START] = start
    id_range[_RANGE_END] = end
    state["unlaunched_range_count"] += 1


@inline
def count_launched_tasks(context: DecoderContext, stream: StructElement, start: int, end: int) -> int:
    """Return how many positions in [start, end) are known to have an aging launch."""
    start = max(start, stream["known_from_position"])
    end = min(end, stream["last_launch_position"] + 1)
    task_count = end - start
    for index in range(min(context.state[0]["unlaunched_range_count"], MAX_UNLAUNCHED_RANGES)):
        if task_count <= 0:
            break
        id_range = context.host_history[0]["unlaunched_ranges"][index]
        if id_range[_RANGE_STREAM_ID] == stream["id"]:
            task_count -= max(min(end, id_range[_RANGE_END]) - max(start, id_range[_RANGE_START]), 0)
    return max(task_count, 0)
