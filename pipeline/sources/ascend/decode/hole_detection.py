"""Detects holes of a multiple of 16 records, which the records' 4-bit rolling counter cannot show.

Each break in a stream's order is evidence of a hole between that stream's two records. Evidence with
overlapping time intervals belongs to one hole. Conclusive evidence confirms the hole, and so does a total of
MIN_CONFIRMING_RECORDS missing records.

A hole that spans complete replays of a graph leaves that stream in order, and joins a begin to the end of a
later replay. Other streams may show the hole only later, so `lookahead` checks the following records whenever
a task lasts longer than its stream's `duration_limit_ns`.
"""

from tasktap.jit.compiler import INT64_TYPE, Array, StructElement, inline, kernel, make_array_type, subroutine
from tasktap.schemas.records import RecordOp
from tasktap.shm.record_writer import RECORD_WRITER_TYPE, RecordWriter, append_record
from tasktap.sources.ascend.decode import stream_order
from tasktap.sources.ascend.decode.decoder_state import (
    DECODER_CONTEXT_TYPE,
    DEMAND_SEARCH,
    INFINITY,
    PREPROCESSED_RECORD_DTYPE,
    DecoderContext,
    DecoderStatus,
    request_epoch_resync,
)
from tasktap.sources.ascend.decode.launched_ids import count_launched_tasks
from tasktap.sources.ascend.decode.stream_order import RECORDS_PER_TASK

MIN_CONFIRMING_RECORDS = 8  # Among mixed kernels, a hole of 16 records has 8 that are not subtask records.
START_TIMEOUT_NS = 1_000_000  # On an idle device, a launched task begins well within this time.


@inline
def add_evidence(
    evidence: StructElement, from_ns: int, until_ns: int, record_count: int, is_conclusive: bool
) -> None:
    """Add `record_count` records that one stream lacks between `from_ns` and `until_ns`."""
    if from_ns >= evidence["until_ns"]:  # The intervals do not overlap, so this is a new hole.
        evidence["from_ns"] = from_ns
        evidence["until_ns"] = until_ns
        evidence["record_count"] = 0
        evidence["is_confirmed"] = 0
    evidence["from_ns"] = max(evidence["from_ns"], from_ns)
    evidence["record_count"] += record_count
    if is_conclusive or evidence["record_count"] >= MIN_CONFIRMING_RECORDS:
        evidence["is_confirmed"] = 1


@inline
def is_after_known_loss(state: StructElement, order: StructElement) -> bool:
    """Return whether an already reported loss, or the start of the log, explains a break in `order`."""
    return order["time_ns"] <= state["last_loss_ns"]  # type: ignore[no-any-return]


@inline
def _may_hide_replay(state: StructElement, order: StructElement, record: StructElement) -> bool:
    exceeds_limit = record["time_ns"] - order["time_ns"] > order["duration_limit_ns"]
    return (
        exceeds_limit
        and stream_order.is_open_task_continuation(order, record)
        and not is_after_known_loss(state, order)
    )


@inline
def needs_lookahead(state: StructElement, order: StructElement, record: StructElement) -> bool:
    return record["time_ns"] > state["lookahead_until_ns"] and _may_hide_replay(state, order, record)


@subroutine(RECORD_WRITER_TYPE, DECODER_CONTEXT_TYPE, make_array_type(PREPROCESSED_RECORD_DTYPE), INT64_TYPE)
def check_record_order(writer: RecordWriter, context: DecoderContext, records: Array, slot: int) -> int:
    """Write a LOSS marker if a hole precedes the current record, and return a `DecoderStatus` value.

    `slot` is the record's stream. The launches that the record needs must have been read.
    """
    state = context.state[0]
    stream = context.streams[slot]
    order = stream["order"]
    record = records[state["record_index"]]
    evidence = state["hole_evidence"]
    if needs_lookahead(state, order, record):
        return DecoderStatus.NEEDS_LOOKAHEAD.value
    is_suspect = state["suspect_from_ns"] < record["time_ns"] and order["time_ns"] < state["suspect_until_ns"]
    if is_suspect and _may_hide_replay(state, order, record):
        append_record(writer, RecordOp.LOSS.value)

    state["is_order_checked"] = 1
    if is_after_known_loss(state, order):
        return DecoderStatus.READY.value
    missing_count, is_conclusive = stream_order.count_missing_records(
        context, stream, order, record, state["epoch"]
    )
    if missing_count == 0:
        return DecoderStatus.READY.value
    reported_count = 0
    if evidence["is_confirmed"] and order["time_ns"] < evidence["until_ns"]:
        reported_count = evidence["record_count"]
    add_evidence(evidence, order["time_ns"], record["time_ns"], missing_count, is_conclusive)
    if evidence["is_confirmed"]:
        state["inferred_loss_count"] += evidence["record_count"] - reported_count
        if reported_count == 0:
            append_record(writer, RecordOp.LOSS.value)
            if state["is_recovering"] or not context.config[0]["has_wrap_flips"]:  # It may hide a wraparound.
                request_epoch_resync(context)
                state["demand"] = DEMAND_SEARCH
    return DecoderStatus.READY.value


@inline
def apply_checked_record(state: StructElement, stream: StructElement, record: StructElement) -> None:
    """Advance the stream's order past the current record, whose epoch must be final."""
    order = stream["order"]
    evidence = state["hole_evidence"]
    follows_hole = evidence["is_confirmed"] and order["time_ns"] < evidence["until_ns"]
    has_lost_ends = follows_hole or is_after_known_loss(state, order)
    stream_order.apply_record(stream, order, record, state["epoch"])
    if has_lost_ends:
        order["overlapped_task_count"] = 0  # Otherwise a later end would pass for an overlapped task's.


@kernel(DECODER_CONTEXT_TYPE)
def check_end_of_log(context: DecoderContext) -> None:
    """Count the records of launched tasks that never began, unless an open task may have blocked them."""
    state = context.state[0]
    config = context.config[0]
    if config["has_wide_ids"] or config["is_hwts"] or state["is_recovering"]:
        return
    deadline_ns = state["now_ns"] - START_TIMEOUT_NS
    deadline_ticks = (deadline_ns - config["wall_ns"]) * config["host_ticks_per_ns"]
    missing_count = 0
    for stream in context.streams[1 : state["stream_count"] + 1]:
        order = stream["order"]
        if stream_order.has_open_task(order):
            return
        is_overdue = stream["last_launch_timestamp"] - config["host_ticks"] < deadline_ticks
        if is_overdue and order["time_ns"] < deadline_ns and not is_after_known_loss(state, order):
            next_position = stream_order.get_next_position(order)
            missing_count += RECORDS_PER_TASK * count_launched_tasks(context, stream, next_position, INFINITY)
    if missing_count >= MIN_CONFIRMING_RECORDS:
        state["inferred_loss_count"] += missing_count
