"""Tracks the order of one stream's device records, and counts the missing records where the order breaks.

A stream runs one task at a time, in the order of its ids: a begin, its subtask records, and an end. Real logs
also break that order without any loss: a task may log no end, ids may be unused, and a graph may branch. So
a break is either *conclusive*, or counts only together with other breaks (see `hole_detection`).

`order["code"]` is 2 * id while the stream's last task is open, and 2 * id + 1 after its end. Its high half
is the XOR of the `subtask_word` of that task's subtask records, which is 0 when they all pair up.
"""

from tasktap.jit.compiler import StructElement, inline, int64, uint32
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.decode.decoder_state import INFINITY, DecoderContext
from tasktap.sources.ascend.decode.launched_ids import count_launched_tasks
from tasktap.sources.ascend.decode.stream_epochs import (
    HALF_ID_RANGE,
    TASK_ID_COUNT,
    TASK_ID_MASK,
    UNSET,
    WRAP_MARGIN_IDS,
    pack_task_position,
)

RECORDS_PER_TASK = 2  # A begin and an end.


@inline
def is_next_record(order: StructElement, record: StructElement) -> bool:
    """Return whether `record` is the one that `order` predicts."""
    code = order["code"] if record["subtask_word"] == 0 else int64(uint32(order["code"]))
    return code == record["expected_order_code"]  # type: ignore[no-any-return]


@inline
def apply_next_record(order: StructElement, record: StructElement) -> None:
    """Advance `order` past a `record` for which `is_next_record` is true."""
    # Both expressions compile to conditional moves: across streams, subtask records are unpredictable.
    is_subtask = record["subtask_word"] != 0
    order["code"] = order["code"] ^ record["subtask_word"] if is_subtask else order["code"] + 1
    order["time_ns"] = order["time_ns"] if is_subtask else record["time_ns"]


@inline
def get_last_id(order: StructElement) -> int:
    return order["code"] >> 1 & TASK_ID_MASK  # type: ignore[no-any-return]


@inline
def has_open_task(order: StructElement) -> bool:
    return order["epoch"] != UNSET and order["code"] & 1 == 0  # type: ignore[no-any-return]


@inline
def is_begin(record: StructElement) -> bool:
    return int64(record["function_and_type"]) & formats.FUNCTION_MASK == formats.TASK_BEGIN


@inline
def is_open_task_continuation(order: StructElement, record: StructElement) -> bool:
    """Return whether `record` is the end or a subtask record of the stream's open task."""
    return has_open_task(order) and not is_begin(record) and record["task"] == get_last_id(order)


@inline
def _belongs_to_overlapped_task(order: StructElement, record: StructElement) -> bool:
    """Return whether `record` may belong to an earlier task whose end has not been seen."""
    id_distance = (get_last_id(order) - record["task"]) & TASK_ID_MASK
    return order["overlapped_task_count"] > 0 and not is_begin(record) and 0 < id_distance <= WRAP_MARGIN_IDS


@inline
def get_next_position(order: StructElement) -> int:
    """Return the position after the highest one that the stream has reached."""
    if order["epoch"] == UNSET:
        return 0
    return pack_task_position(order["epoch"], max(order["max_id"], get_last_id(order))) + 1


@inline
def _has_aging_launch(stream: StructElement, epoch: int, task: int) -> bool:
    position = pack_task_position(epoch, task)
    is_known = stream["known_from_position"] <= position <= stream["last_launch_position"]
    return is_known and epoch != stream["graph_epoch"]  # type: ignore[no-any-return]


@inline
def _count_skipped_graph_tasks(
    context: DecoderContext, stream: StructElement, order: StructElement, task: int
) -> int:
    """Return how many tasks the stream's graph must have run between its last task and `task`."""
    config = context.config[0]
    previous_id = get_last_id(order)
    if task > previous_id:
        skipped_count = min(task, stream["graph_max_id"] + 1) - previous_id - 1
    else:
        replay_last_id = order["previous_replay_last_id"]
        replay_start_ticks = (order["replay_start_ns"] - config["wall_ns"]) * config["host_ticks_per_ns"]
        last_launch_ticks = stream["last_launch_timestamp"] - config["host_ticks"]
        if replay_last_id == UNSET and last_launch_ticks <= replay_start_ticks:
            replay_last_id = stream["graph_max_id"]  # All of the graph was loaded before this first replay.
        skipped_count = max(replay_last_id - previous_id, 0) + max(task - order["replay_first_id"], 0)
    return max(skipped_count - stream["graph_optional_id_count"], 0)


@inline
def _count_skipped_launches(
    context: DecoderContext, stream: StructElement, order: StructElement, record: StructElement, epoch: int
) -> int:
    """Return how many tasks the host launched between the stream's last task and that of `record`."""
    task = int64(record["task"])
    if epoch == stream["graph_epoch"]:
        if epoch != order["epoch"]:
            return 0
        return _count_skipped_graph_tasks(context, stream, order, task)
    is_recovering = context.state[0]["is_recovering"]
    start = get_next_position(order)
    end = pack_task_position(epoch, task)
    if epoch != order["epoch"]:
        if end > stream["last_launch_position"] or (is_recovering and order["epoch"] != UNSET):
            return 0  # The host and the device may disagree on the epoch.
    elif end < start and is_begin(record) and not context.config[0]["has_wrap_flips"]:
        is_same_generation = stream["host"]["generation"] == stream["device"]["generation"]
        if is_same_generation and end + TASK_ID_COUNT <= stream["last_launch_position"] and not is_recovering:
            end += TASK_ID_COUNT  # The ids wrapped around inside the hole.
    return count_launched_tasks(context, stream, start, end)


@inline
def count_missing_records(
    context: DecoderContext, stream: StructElement, order: StructElement, record: StructElement, epoch: int
) -> tuple[int, bool]:
    """Return a lower bound on the stream's missing records before `record`, and whether it is conclusive."""
    state = context.state[0]
    task = int64(record["task"])
    is_subtask = record["subtask_word"] != 0
    unpaired_count = 1 if order["code"] >> 32 and has_open_task(order) else 0
    if is_open_task_continuation(order, record) and (epoch == order["epoch"] or state["is_recovering"]):
        return (0, False) if is_subtask else (unpaired_count, unpaired_count > 0)
    precedes_first_launch = order["epoch"] == UNSET and record["time_ns"] < order["time_ns"]
    if precedes_first_launch or _belongs_to_overlapped_task(order, record):
        return 0, False

    missing_count = unpaired_count
    is_conclusive = unpaired_count > 0
    has_aging_launch = _has_aging_launch(stream, epoch, task)
    if not is_begin(record):
        missing_count += 2 if has_open_task(order) else 1  # This task's begin, and the open task's end.
        is_conclusive |= has_open_task(order) or is_subtask or not has_aging_launch
    if context.config[0]["is_hwts"]:  # An HWTS log omits AI CPU tasks, and the ends of branch tasks.
        return missing_count, is_conclusive
    is_linear_graph = epoch == stream["graph_epoch"] and stream["graph_optional_id_count"] < TASK_ID_COUNT
    if is_begin(record) and has_open_task(order) and (has_aging_launch or is_linear_graph):
        missing_count += 1
    skipped_count = _count_skipped_launches(context, stream, order, record, epoch)
    if skipped_count:
        return missing_count + RECORDS_PER_TASK * skipped_count, True
    if state["launch_count"] == 0 and epoch == order["epoch"]:  # Without launches, only the ids show a skip.
        skipped_count = pack_task_position(epoch, task) - get_next_position(order)
        if 0 < skipped_count < HALF_ID_RANGE:
            missing_count += RECORDS_PER_TASK * skipped_count
    return missing_count, is_conclusive


@inline
def _update_duration_limit(
    stream: StructElement, order: StructElement, record: StructElement, epoch: int
) -> None:
    """Keep `duration_limit_ns` below the duration of one replay. Only a longer task can hide a replay."""
    task = int64(record["task"])
    limit_ns = order["duration_limit_ns"]
    half_replay_ns = (order["time_ns"] - order["replay_start_ns"]) // 2
    if _has_aging_launch(stream, epoch, task):
        order["duration_limit_ns"] = INFINITY  # The task runs only once.
    elif epoch != order["epoch"] or limit_ns == INFINITY:
        order["duration_limit_ns"] = 0
        order["replay_start_ns"] = record["time_ns"]
        order["replay_first_id"] = task
        order["previous_replay_last_id"] = UNSET
    elif task <= get_last_id(order) and not is_open_task_continuation(order, record):
        if order["previous_replay_last_id"] != UNSET:  # One slow replay raises the limit by at most 25%.
            half_replay_ns = min(half_replay_ns, limit_ns + limit_ns // 4 + 1)
        order["duration_limit_ns"] = half_replay_ns
        order["replay_start_ns"] = record["time_ns"]
        order["replay_first_id"] = task
        order["previous_replay_last_id"] = get_last_id(order)
    elif task > order["previous_replay_last_id"]:
        order["duration_limit_ns"] = max(limit_ns, half_replay_ns)


@inline
def apply_record(stream: StructElement, order: StructElement, record: StructElement, epoch: int) -> None:
    """Advance `order` past `record`, whether or not it is the predicted one."""
    if _belongs_to_overlapped_task(order, record):
        if record["subtask_word"] == 0:
            order["overlapped_task_count"] -= 1
        return
    task = int64(record["task"])
    _update_duration_limit(stream, order, record, epoch)
    if is_begin(record) and has_open_task(order):
        order["overlapped_task_count"] += 1
    order["max_id"] = max(order["max_id"], get_last_id(order)) if epoch == order["epoch"] else task
    subtask_parity = order["code"] >> 32 << 32 if is_open_task_continuation(order, record) else 0
    if record["subtask_word"] != 0:
        order["code"] = subtask_parity ^ record["subtask_word"] | 2 * task
    else:
        order["code"] = 2 * task if is_begin(record) else 2 * task + 1
        order["time_ns"] = record["time_ns"]
    order["epoch"] = epoch
