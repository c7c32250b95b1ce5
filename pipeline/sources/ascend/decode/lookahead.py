"""Checks the order of the records ahead of the decoder, when a long task may hide a hole.

Each record is checked at most twice in this way, however many long tasks there are.
"""

import numpy as np

from tasktap.jit.compiler import Array, StructElement, inline, int64, kernel, make_array_type
from tasktap.shm.memory import allocate_sparse_array
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.decode import hole_detection, stream_epochs, stream_order
from tasktap.sources.ascend.decode.decoder_state import (
    DECODER_CONTEXT_TYPE,
    HOLE_EVIDENCE_DTYPE,
    INFINITY,
    PREPROCESSED_RECORD_DTYPE,
    DecoderContext,
    get_or_create_stream_slot,
)
from tasktap.sources.ascend.decode.stream_epochs import HALF_ID_RANGE, UNSET

_DESTROYED_EPOCH = -2  # In a copy of an order: the stream's later records are not checked.


def find_suspect_interval(context: DecoderContext, records: Array, upcoming_records: Array) -> None:
    """Set the suspect interval, which spans the holes in the rest of `records` and `upcoming_records`.

    The result is valid up to the end of `records`, or up to the next loss that the rolling counter shows.
    """
    orders = allocate_sparse_array(len(context.streams), stream_epochs.STREAM_ORDER_DTYPE)
    evidence_copy = np.array(context.state["hole_evidence"])
    _check_records(context, orders, evidence_copy, records, upcoming_records)


@inline
def _is_task_record(record: StructElement) -> bool:
    function = int64(record["function_and_type"]) & formats.FUNCTION_MASK
    return function <= formats.TASK_END or formats.SUBTASK_BEGIN <= function <= formats.SUBTASK_END


@inline
def _may_be_destroyed_by(context: DecoderContext, stream: StructElement, time_ns: int) -> bool:
    """Return whether the stream's id may have been reused by `time_ns`, without a flip in `context.flips`."""
    state = context.state[0]
    if context.config[0]["has_destroy_flips"] and not state["is_recovering"]:
        return False
    is_host_read = state["last_launch_ns"] >= time_ns or state["has_host_ended"] or state["is_host_paused"]
    is_same_generation = (
        stream["host_hole_count"] != UNSET and stream["host"]["epoch"] == stream["device"]["epoch"]
    )
    return not (is_host_read and is_same_generation)


@inline
def _check_unexpected_record(
    context: DecoderContext,
    stream: StructElement,
    order: StructElement,
    evidence: StructElement,
    record: StructElement,
) -> None:
    """Add the evidence of a `record` that is not the next in `order`, and widen the suspect interval."""
    state = context.state[0]
    epoch = int64(order["epoch"])
    last_id = stream_order.get_last_id(order)
    if epoch == UNSET:
        epoch = int64(stream["device"]["epoch"])
    elif last_id - record["task"] > HALF_ID_RANGE and epoch != stream["graph_epoch"]:
        epoch += 1
    missing_count, is_conclusive = stream_order.count_missing_records(context, stream, order, record, epoch)
    has_id_decreased = stream_order.is_begin(record) and record["task"] <= last_id
    if missing_count and has_id_decreased and _may_be_destroyed_by(context, stream, record["time_ns"]):
        order["epoch"] = _DESTROYED_EPOCH
        return
    if missing_count and not hole_detection.is_after_known_loss(state, order):
        hole_detection.add_evidence(
            evidence, order["time_ns"], record["time_ns"], missing_count, is_conclusive
        )
        if evidence["is_confirmed"] and evidence["until_ns"] >= state["now_ns"]:
            if state["suspect_from_ns"] == INFINITY or evidence["from_ns"] < state["suspect_first_until_ns"]:
                state["suspect_from_ns"] = evidence["from_ns"]
                state["suspect_first_until_ns"] = evidence["until_ns"]
            state["suspect_until_ns"] = evidence["until_ns"]
    stream_order.apply_record(stream, order, record, epoch)


@kernel(
    DECODER_CONTEXT_TYPE,
    make_array_type(stream_epochs.STREAM_ORDER_DTYPE),
    make_array_type(HOLE_EVIDENCE_DTYPE),
    make_array_type(PREPROCESSED_RECORD_DTYPE),
    make_array_type(PREPROCESSED_RECORD_DTYPE),
)
def _check_records(
    context: DecoderContext, orders: Array, evidence_copy: Array, records: Array, upcoming_records: Array
) -> None:
    """Apply the records to `evidence_copy` and to `orders`, which receives a copy of each stream's order."""
    state = context.state[0]
    flips = context.flips
    flip_index = state["flip_index"]
    copied_count = 0
    state["suspect_from_ns"] = INFINITY
    state["suspect_until_ns"] = 0
    state["lookahead_until_ns"] = max(records[-1]["time_ns"], state["now_ns"])
    expected_counter = records[state["record_index"]]["counter"]
    for index in range(state["record_index"], len(records) + len(upcoming_records)):
        record = records[index] if index < len(records) else upcoming_records[index - len(records)]
        if record["counter"] != expected_counter:
            valid_until_ns = min(state["lookahead_until_ns"], record["time_ns"])
            state["lookahead_until_ns"] = max(valid_until_ns, state["now_ns"])
            return
        expected_counter = (expected_counter + 1) & formats.COUNTER_MASK
        if not _is_task_record(record):
            continue
        slot = get_or_create_stream_slot(context, record["stream"])
        while copied_count < state["stream_count"]:
            copied_count += 1
            orders[copied_count] = context.streams[copied_count]["order"]
        while flip_index < len(flips) and flips[flip_index]["time_ns"] < record["time_ns"]:
            if flips[flip_index]["is_destroy"]:
                orders[context.slot_by_stream_id[flips[flip_index]["stream"]]]["epoch"] = _DESTROYED_EPOCH
            flip_index += 1
        if orders[slot]["epoch"] == _DESTROYED_EPOCH:
            continue
        if stream_order.is_next_record(orders[slot], record):
            stream_order.apply_next_record(orders[slot], record)
        else:
            _check_unexpected_record(context, context.streams[slot], orders[slot], evidence_copy[0], record)
