"""The decoder's main loop: converts device records to ring records, each after its task's registration.

Nearly every record is the next one in its stream's order, and is written by the hot loop. Any other record
ends the hot loop. The slow path then resolves its epoch, reads launches, checks for a hole, and resumes.
"""

from tasktap.jit.compiler import (
    INT64_TYPE,
    Array,
    StructElement,
    inline,
    int64,
    kernel,
    make_array_type,
    subroutine,
    uint64,
)
from tasktap.jit.intrinsics import prefetch_for_write, unlikely
from tasktap.schemas.records import RecordOp
from tasktap.shm.record_writer import (
    RECORD_WRITER_TYPE,
    RecordWriter,
    append_record,
    get_writable_range,
    is_full,
    pack_type_op_kind,
    send_names,
)
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.decode import epoch_recovery, hole_detection, stream_epochs, stream_order
from tasktap.sources.ascend.decode.decoder_state import (
    COUNTER_SKIP_CODE,
    DECODER_CONTEXT_TYPE,
    DEMAND_NONE,
    DEMAND_SEARCH,
    DEMAND_UNTIL_COVERED,
    INFINITY,
    LAUNCHES_PER_STEP,
    PREPROCESSED_RECORD_DTYPE,
    WRITE_PREFETCH_RECORDS,
    DecoderContext,
    DecoderStatus,
    get_or_create_stream_slot,
    request_epoch_resync,
)
from tasktap.sources.ascend.decode.preprocessor import FOLLOWS_LOSS_FLAG
from tasktap.sources.ascend.decode.registrations import register_required_launches
from tasktap.sources.ascend.decode.stream_epochs import SLOW_PATH_FLAG, UNSET, pack_task_position
from tasktap.sources.ascend.dictionary import (
    CAPTURE_DICTIONARY_TYPE,
    FIRST_HARDWARE_TYPE_ENTRY,
    FIRST_SUBTASK_TYPE_ENTRY,
    CaptureDictionary,
)
from tasktap.sources.ascend.formats import COUNTER_MASK
from tasktap.sources.ascend.host.task_tracks import LAUNCH_DTYPE

IGNORED_OP = -1


@inline
def _get_op_and_type_entry(record: StructElement) -> tuple[int, int]:
    """Return the `RecordOp` value of `record`, or IGNORED_OP, and the dictionary entry of its type."""
    function = int64(record["function_and_type"]) & formats.FUNCTION_MASK
    type_number = int64(record["function_and_type"]) >> formats.FUNCTION_BITS
    if function <= formats.TASK_END:
        return function, FIRST_HARDWARE_TYPE_ENTRY + type_number
    if formats.SUBTASK_BEGIN <= function <= formats.SUBTASK_END:
        op = RecordOp.SUBTASK_BEGIN.value + function - formats.SUBTASK_BEGIN
        return op, FIRST_SUBTASK_TYPE_ENTRY + type_number
    return IGNORED_OP, 0


@inline
def _check_counter(writer: RecordWriter, context: DecoderContext, record: StructElement) -> None:
    """Count `record` as read, and write a LOSS marker if its rolling counter or flag shows a loss."""
    state = context.state[0]
    counter = record["counter"] & COUNTER_MASK
    follows_loss = record["counter"] & FOLLOWS_LOSS_FLAG
    if follows_loss or counter != state["expected_counter"]:
        state["last_loss_ns"] = record["time_ns"] if state["read_count"] else record["time_ns"] - 1
    if follows_loss or (counter != state["expected_counter"] and state["expected_counter"] != UNSET):
        if not follows_loss:  # `RecordValidator` has counted a flagged loss, and more exactly.
            state["counter_skip_count"] += (counter - state["expected_counter"]) & COUNTER_MASK
        # With a complete flip log, the loss cannot hide a wraparound.
        if state["is_recovering"] or not context.config[0]["has_wrap_flips"]:
            request_epoch_resync(context)
        append_record(writer, RecordOp.LOSS.value)
    state["expected_counter"] = (counter + 1) & COUNTER_MASK
    state["read_count"] += 1


@inline
def _apply_device_flip(context: DecoderContext, stream: StructElement, flip: StructElement) -> None:
    is_recovering = context.state[0]["is_recovering"]
    is_destroy = flip["is_destroy"] != 0
    stream_epochs.force_slow_path(stream)
    if not context.config[0]["is_growing"]:
        if is_destroy:
            stream["destroyed_ns"] = flip["time_ns"]
        if not is_recovering:
            stream_epochs.count_flip(stream, stream["device"], is_destroy)
        elif is_destroy:
            epoch_recovery.handle_device_stream_destroy(stream)
    elif not is_recovering:
        # In a growing capture this is the host's destroy, which the device may not have reached yet.
        if stream["is_pending_destroy"]:
            stream_epochs.count_flip(stream, stream["device"], is_destroy)
        stream["is_pending_destroy"] = 1
        stream["covered_position"] = UNSET  # This sends the stream's begins to the slow path.


@inline
def _resolve_epoch_and_demand(
    context: DecoderContext, stream: StructElement, task: int, is_begin: bool
) -> None:
    """Set the current record's `epoch`, and the `demand` for launches that may hold its registration."""
    state = context.state[0]
    if context.config[0]["has_wide_ids"]:
        state["epoch"] = state["first_epoch"]
        state["demand"] = DEMAND_SEARCH
        return
    stream_epochs.force_slow_path(stream)
    # A flip with the same time as the record precedes a begin, and follows any other record.
    flips_before_ns = state["now_ns"] + 1 if is_begin else state["now_ns"]
    while (
        state["flip_index"] < len(context.flips)
        and context.flips[uint64(state["flip_index"])]["time_ns"] < flips_before_ns
    ):
        flip = context.flips[state["flip_index"]]
        _apply_device_flip(context, context.streams[get_or_create_stream_slot(context, flip["stream"])], flip)
        state["flip_index"] += 1
    if state["is_recovering"]:
        epoch_recovery.reset_epoch_after_loss(state, stream)
        if not is_begin:
            state["epoch"] = epoch_recovery.get_continuation_epoch(stream, task)
            state["demand"] = DEMAND_NONE
            return

    device = stream["device"]
    previous_position = pack_task_position(device["epoch"], device["last_id"])
    state["previous_epoch"] = device["epoch"]
    state["previous_task"] = device["last_id"]
    if is_begin:
        state["epoch"] = stream_epochs.advance_to_task(stream, device, task)
    else:
        state["epoch"] = stream_epochs.resolve_continuation_epoch(stream, task)
    position = pack_task_position(state["epoch"], task)
    if state["is_recovering"] and task <= state["previous_task"]:
        stream["aligned_resync_count"] = UNSET
    may_reuse_id = is_begin and (position <= previous_position or stream["is_pending_destroy"])
    if may_reuse_id or stream["aligned_resync_count"] != state["resync_count"]:
        state["demand"] = DEMAND_SEARCH
    elif position > stream["covered_position"]:
        state["demand"] = DEMAND_UNTIL_COVERED
    else:
        state["demand"] = DEMAND_NONE


@inline
def _realign_epoch(state: StructElement, stream: StructElement, task: int) -> None:
    """After a resync request outside recovery, take the current record's epoch from the host's position."""
    if stream["last_launch_position"] == UNSET:
        return
    stream["aligned_resync_count"] = state["resync_count"]
    is_same_generation = stream["host"]["generation"] == stream["device"]["generation"]
    if is_same_generation and stream["graph_epoch"] != stream["host"]["epoch"]:
        state["epoch"] = stream_epochs.align_epoch_with_host(stream, task)


@inline
def _correct_epoch_from_host(state: StructElement, stream: StructElement, task: int) -> None:
    """Correct a begin's epoch in a growing capture, which has no device flips and may lack the launch."""
    epoch = stream_epochs.infer_epoch_from_host(stream, state["previous_epoch"], state["previous_task"], task)
    if epoch != state["epoch"]:
        state["epoch"] = epoch
        state["demand"] = DEMAND_SEARCH
        state["previous_epoch"] = epoch
        state["previous_task"] = UNSET
    else:
        _count_late_launch(state, stream, task)


@inline
def _count_late_launch(state: StructElement, stream: StructElement, task: int) -> None:
    """Count `task` if it begins while the collector has not yet written its launch."""
    if state["is_host_paused"] and stream["last_launch_position"] < pack_task_position(state["epoch"], task):
        state["late_launch_count"] += 1


@inline
def _complete_demand(context: DecoderContext, stream: StructElement, task: int, is_begin: bool) -> None:
    """Clear the demand that was just met, or replace it with DEMAND_SEARCH if a begin needs more launches."""
    state = context.state[0]
    config = context.config[0]
    has_searched = state["demand"] == DEMAND_SEARCH
    state["demand"] = DEMAND_NONE
    if config["has_wide_ids"] or not is_begin:
        return
    if not has_searched and state["previous_task"] == UNSET and stream["graph_epoch"] == state["epoch"]:
        state["demand"] = DEMAND_SEARCH  # A graph may have been updated before its first replay.
        return
    if not state["is_recovering"]:
        lacks_host_flips = stream["device"]["generation"] and not state["host_destroy_count"]
        if config["is_growing"]:
            _correct_epoch_from_host(state, stream, task)
        elif lacks_host_flips or (state["is_at_host_hole"] and state["now_ns"] > state["last_launch_ns"]):
            epoch_recovery.start_recovery(context)
            state["demand"] = DEMAND_SEARCH
        return
    if stream["aligned_resync_count"] != state["resync_count"]:
        if not has_searched:
            state["demand"] = DEMAND_SEARCH
            return
        epoch_recovery.resolve_begin_epoch(state, stream, task)
    _count_late_launch(state, stream, task)


@inline
def _prepare_hot_loop(state: StructElement, stream: StructElement, are_all_launches_read: bool) -> None:
    """Update the fields of `stream` that the hot loop checks."""
    stream["order"]["code"] &= ~SLOW_PATH_FLAG
    is_order_current = stream_order.get_last_id(stream["order"]) == stream["device"]["last_id"]
    if not is_order_current or stream["aligned_resync_count"] != state["resync_count"]:
        stream["order"]["code"] |= SLOW_PATH_FLAG
    stream_epochs.update_covered_id(stream)
    if are_all_launches_read:
        stream["covered_id"] = INFINITY


@inline
def _write_ring_record(ring_record: StructElement, record: StructElement, epoch: int, last_word: int) -> None:
    # Loading both words first lets LLVM merge the copies, although the two records could alias.
    time_ns = record["time_ns"]
    key = record["key"]
    ring_record["time_ns"] = time_ns
    ring_record["key"] = key
    ring_record["epoch_subtask_word"] = record["subtask_word"] | epoch
    ring_record["type_op_kind_word"] = last_word


@inline
def _write_in_order_records(
    ring_records: Array, records: Array, context: DecoderContext, until_ns: int, has_wide_ids: bool
) -> int:
    """The hot loop. Write `records` up to the first that needs the slow path, and return their count."""
    epoch = context.state[0]["epoch"]
    for index in range(len(records)):
        record = records[index]
        last_word = context.tail_cache[record["function_and_type"]]
        # With 16-bit ids, `is_next_record` rejects COUNTER_SKIP_CODE.
        if has_wide_ids and unlikely(record["expected_order_code"] == COUNTER_SKIP_CODE):
            return index
        if unlikely(last_word == 0) or unlikely(record["time_ns"] > until_ns):
            return index
        if not has_wide_ids:
            stream = context.streams[context.slot_by_stream_id[record["stream"]]]
            epoch = int64(stream["device"]["epoch"])
            order = stream["order"]
            # Nothing branches on begin or end, because across streams their order is unpredictable.
            if unlikely(not stream_order.is_next_record(order, record)):
                return index
            if unlikely(record["time_ns"] - order["time_ns"] > order["duration_limit_ns"]):
                return index
            if unlikely(record["task"] > stream["covered_id"]) and stream_order.is_begin(record):
                return index
            stream_order.apply_next_record(order, record)
        # These cache lines were last used by the assembler's core.
        prefetch_for_write(ring_records, index + WRITE_PREFETCH_RECORDS)
        _write_ring_record(ring_records[index], record, epoch, last_word)
    return len(records)


@subroutine(
    RECORD_WRITER_TYPE,
    DECODER_CONTEXT_TYPE,
    make_array_type(PREPROCESSED_RECORD_DTYPE),
    INT64_TYPE,
    INT64_TYPE,
)
def _write_current_and_following_records(
    writer: RecordWriter, context: DecoderContext, records: Array, until_ns: int, are_all_launches_read: int
) -> None:
    """Write the current record, and then run the hot loop on the records after it."""
    state = context.state[0]
    current_index = state["record_index"]
    last_word = context.tail_cache[records[current_index]["function_and_type"]]
    _write_ring_record(append_record(writer, 0), records[current_index], state["epoch"], last_word)
    start, end = get_writable_range(writer)
    ring_records = writer.records[start:end]
    following_records = records[current_index + 1 : current_index + 1 + len(ring_records)]
    if state["flip_index"] < len(context.flips):
        until_ns = min(until_ns, context.flips[state["flip_index"]]["time_ns"] - 1)
    if context.config[0]["has_wide_ids"]:
        # Wide ids have no covered position, so the slow path must search for launches once per step.
        if not are_all_launches_read:
            following_records = following_records[:LAUNCHES_PER_STEP]
        written_count = _write_in_order_records(ring_records, following_records, context, until_ns, True)
    else:
        written_count = _write_in_order_records(ring_records, following_records, context, until_ns, False)
    writer.state[0]["write_position"] += written_count
    state["record_index"] = current_index + 1 + written_count
    state["expected_counter"] = (state["expected_counter"] + written_count) & COUNTER_MASK
    state["now_ns"] = records[current_index + written_count]["time_ns"]
    state["read_count"] += written_count
    state["written_count"] += 1 + written_count


@inline
def _update_tail_cache(
    writer: RecordWriter, dictionary: CaptureDictionary, context: DecoderContext, record: StructElement
) -> None:
    """Send the type name of `record` if the ring lacks it, and cache the last word of its ring record."""
    op, type_entry = _get_op_and_type_entry(record)
    send_names(writer, dictionary.names, type_entry, 0, 0)
    if context.state[0]["tail_cache_generation"] != writer.state[0]["generation"]:
        context.state[0]["tail_cache_generation"] = writer.state[0]["generation"]
        for index in range(len(context.tail_cache)):
            if context.tail_cache[index]:  # The array is sparse, and a write would allocate the page.
                context.tail_cache[index] = 0
    context.tail_cache[record["function_and_type"]] = pack_type_op_kind(
        dictionary.names.ring_ids[type_entry], op, dictionary.kinds[type_entry]
    )


@kernel(
    RECORD_WRITER_TYPE,
    CAPTURE_DICTIONARY_TYPE,
    DECODER_CONTEXT_TYPE,
    make_array_type(PREPROCESSED_RECORD_DTYPE),
    make_array_type(LAUNCH_DTYPE),
    INT64_TYPE,
)
def decode_records(
    writer: RecordWriter,
    dictionary: CaptureDictionary,
    context: DecoderContext,
    records: Array,
    launches: Array,
    until_ns: int,
) -> int:
    """Write `records` up to `until_ns`, and return a `DecoderStatus` value other than READY.

    All progress is stored in `context`, so the next call resumes at the same point.
    """
    state = context.state[0]
    config = context.config[0]
    while state["record_index"] < len(records):
        if is_full(writer):
            return DecoderStatus.NEEDS_CAPACITY.value
        record = records[state["record_index"]]
        op, _ = _get_op_and_type_entry(record)
        if op == IGNORED_OP:
            _check_counter(writer, context, record)
            state["filtered_count"] += 1
            state["record_index"] += 1
            continue
        state["now_ns"] = record["time_ns"]
        if state["now_ns"] > until_ns:
            return DecoderStatus.TIME_LIMIT_REACHED.value
        slot = get_or_create_stream_slot(context, record["stream"])
        stream = context.streams[slot]
        task = int64(record["task"])
        is_begin = op == RecordOp.BEGIN.value
        if not state["has_current_record"]:
            _check_counter(writer, context, record)
            _resolve_epoch_and_demand(context, stream, task, is_begin)
            state["has_current_record"] = 1
            state["is_order_checked"] = config["has_wide_ids"]  # Wide ids have no stream, and so no order.
            if hole_detection.needs_lookahead(state, stream["order"], record):
                state["demand"] = DEMAND_SEARCH  # Only their launches identify the tasks in a hole.
        if state["demand"] != DEMAND_NONE:
            status = register_required_launches(writer, dictionary, context, launches, int64(slot), task)
            if status != DecoderStatus.READY.value:
                return status
            _complete_demand(context, stream, task, is_begin)
            continue
        if not state["is_order_checked"]:
            status = hole_detection.check_record_order(writer, context, records, int64(slot))
            if status != DecoderStatus.READY.value:
                return status
            continue
        are_all_launches_read = state["has_host_ended"] != 0 and state["launch_index"] == len(launches)
        if not config["has_wide_ids"]:
            if stream["aligned_resync_count"] != state["resync_count"] and not state["is_recovering"]:
                _realign_epoch(state, stream, task)
            hole_detection.apply_checked_record(state, stream, record)
            _prepare_hot_loop(state, stream, are_all_launches_read)
        state["has_current_record"] = 0
        _update_tail_cache(writer, dictionary, context, record)
        _write_current_and_following_records(writer, context, records, until_ns, int64(are_all_launches_read))
    return DecoderStatus.NEEDS_RECORDS.value
