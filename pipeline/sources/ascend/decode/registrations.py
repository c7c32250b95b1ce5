"""Converts the host's launches to ring registrations, on demand of `device_records`.

Launches are read only as far as is needed to register the task that the device begins. That keeps the
assembler's table small, even if the host and device clocks disagree. If the task's position does not show
where its launch is, a search reads up to MAX_SEARCH_STEPS steps past the task's time.
"""

from tasktap.jit.compiler import (
    INT64_TYPE,
    Array,
    StructElement,
    inline,
    int64,
    make_array_type,
    subroutine,
    uint64,
)
from tasktap.jit.intrinsics import prefetch, prefetch_for_write, unlikely
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_NAMES
from tasktap.schemas.records import RecordOp
from tasktap.shm.record_writer import (
    RECORD_WRITER_TYPE,
    RecordWriter,
    SourceNames,
    append_attribute,
    append_record,
    get_writable_range,
    is_full,
    is_name_sent,
    pack_type_op_kind,
    send_name,
    send_names,
)
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.decode import epoch_recovery, launched_ids, stream_epochs
from tasktap.sources.ascend.decode.decoder_state import (
    DECODER_CONTEXT_TYPE,
    DEMAND_UNTIL_COVERED,
    LAUNCHES_PER_STEP,
    MAX_CLOCK_ERROR_NS,
    MAX_SEARCH_STEPS,
    WRITE_PREFETCH_RECORDS,
    DecoderContext,
    DecoderStatus,
    get_or_create_stream_slot,
)
from tasktap.sources.ascend.decode.stream_epochs import TASK_ID_BITS, UNSET, pack_task_position
from tasktap.sources.ascend.dictionary import (
    CAPTURE_DICTIONARY_TYPE,
    PREFETCH_DISTANCE,
    CaptureDictionary,
    is_larger_than_cpu_cache,
)
from tasktap.sources.ascend.host.task_tracks import (
    FLAG_FLIP,
    FLAG_FOLLOWS_HOLE,
    FLAG_HAS_DETAILS,
    FLAG_HAS_HIGH_STREAM_BITS,
    FLAG_PERSISTENT,
    FLAG_PERSISTENT_HOLE,
    FLAG_POSSIBLE_GRAPH_UPDATE,
    FLAG_REACHES_HOLE,
    LAUNCH_DTYPE,
)

_LAUNCH_NS_INDEX = COLUMN_ATTRIBUTE_NAMES.index("launch_ns")
_GRID_INDEX = COLUMN_ATTRIBUTE_NAMES.index("grid")
_PACKED_ATTRIBUTE_INDEXES = _LAUNCH_NS_INDEX | _GRID_INDEX << 8
_GRID_WITHOUT_X = 1 << 32 | 1 << 48  # The dimensions (0, 1, 1), as in `PACKED_DIMENSIONS_DTYPE`.
_RECORDS_PER_LAUNCH = 2  # In the hot loop: a registration and its attributes.


@inline
def _get_launch_wall_ns(config: StructElement, launch: StructElement) -> int:
    elapsed_ns = int64((launch["timestamp"] - config["host_ticks"]) * config["ns_per_host_tick"])
    return config["wall_ns"] + elapsed_ns  # type: ignore[no-any-return]


@inline
def _write_attributes(ring_record: StructElement, launch_ns: int, block_count: int) -> None:
    """Write an ATTRIBUTES record in three word stores. It has no grid if `block_count` is 0."""
    attribute_count = 2 if block_count else 1
    ring_record["attribute_values"][0] = launch_ns
    ring_record["attribute_values"][1] = _GRID_WITHOUT_X | block_count
    ring_record["type_op_kind_word"] = pack_type_op_kind(
        _PACKED_ATTRIBUTE_INDEXES, RecordOp.ATTRIBUTES.value, attribute_count
    )


@inline
def _write_registration(
    ring_record: StructElement,
    names: SourceNames,
    launch: StructElement,
    op: int,
    epoch: int,
    has_wide_ids: bool,
) -> None:
    # Loading every field first lets LLVM merge the stores, although the two records could alias.
    name_id = names.ring_ids[launch["name"]]
    kernel_id = names.ring_ids[launch["kernel"]]
    type_id = names.ring_ids[launch["type"]]
    stream = launch["stream"]
    task = launch["task"]
    high_task_bits = launch["flip_number"]
    kind = launch["kind"]
    ring_record["name"] = name_id
    ring_record["kernel"] = kernel_id
    ring_record["type"] = type_id
    ring_record["stream"] = formats.UNKNOWN_STREAM if has_wide_ids else int64(stream)
    ring_record["task"] = int64(high_task_bits) << TASK_ID_BITS | task if has_wide_ids else int64(task)
    ring_record["epoch"] = epoch
    ring_record["display_stream"] = stream
    ring_record["op"] = op
    ring_record["kind"] = kind


@inline
def _register_in_order_launches(
    ring_records: Array,
    launches: Array,
    names: SourceNames,
    context: DecoderContext,
    min_ring_id: int,
    has_wide_ids: bool,
) -> int:
    """The hot loop. Register `launches` up to the first that needs the slow path, and return their count.

    A name whose ring id is below `min_ring_id` has not been sent in the name table's current generation.
    """
    host_hole_count = context.state[0]["host_hole_count"]
    epoch = context.state[0]["first_epoch"]
    ring_ids = names.ring_ids
    for index in range(len(launches)):
        launch = launches[index]
        if is_larger_than_cpu_cache(names):
            later_launch = launches[uint64(min(index + PREFETCH_DISTANCE, len(launches) - 1))]
            prefetch(ring_ids, int64(later_launch["kernel"]))
        if unlikely(launch["flags"] != 0):
            return index
        oldest_ring_id = min(ring_ids[launch["name"]], ring_ids[launch["kernel"]], ring_ids[launch["type"]])
        if unlikely(oldest_ring_id < min_ring_id):
            return index
        stream = context.streams[context.slot_by_stream_id[launch["stream"]]]
        task = int64(launch["task"])
        flip_number = launch["flip_number"]
        timestamp = launch["timestamp"]
        if not has_wide_ids:
            epoch = int64(stream["host"]["epoch"])
            if unlikely(pack_task_position(epoch, task) != stream["last_launch_position"] + 1):
                return index
            if unlikely(stream["host_hole_count"] != host_hole_count):
                return index
        launch_ns = _get_launch_wall_ns(context.config[0], launch)
        block_count = launch["block_count"]
        record_index = index * _RECORDS_PER_LAUNCH
        prefetch_for_write(ring_records, record_index + WRITE_PREFETCH_RECORDS)
        _write_registration(
            ring_records[uint64(record_index)], names, launch, RecordOp.REGISTER.value, epoch, has_wide_ids
        )
        _write_attributes(ring_records[uint64(record_index + 1)], launch_ns, block_count)
        if not has_wide_ids:
            stream["host"]["last_id"] = task
            stream["flip_number"] = flip_number
            stream["last_launch_position"] = pack_task_position(epoch, task)
            stream["last_launch_timestamp"] = timestamp
    return len(launches)


@subroutine(RECORD_WRITER_TYPE, CAPTURE_DICTIONARY_TYPE, DECODER_CONTEXT_TYPE, make_array_type(LAUNCH_DTYPE))
def _register_following_launches(
    writer: RecordWriter, dictionary: CaptureDictionary, context: DecoderContext, launches: Array
) -> None:
    """Run the hot loop on the next launches, at most up to the end of the current step."""
    state = context.state[0]
    min_ring_id = writer.state[0]["generation"] << 32
    remaining_in_step = state["last_step_launch_count"] + LAUNCHES_PER_STEP - state["launch_count"]
    start, end = get_writable_range(writer)
    ring_records = writer.records[start:end]
    max_launch_count = min(len(ring_records) // _RECORDS_PER_LAUNCH, remaining_in_step)
    following_launches = launches[state["launch_index"] : state["launch_index"] + max_launch_count]
    if context.config[0]["has_wide_ids"]:  # A constant argument gives each case its own compiled loop.
        registered_count = _register_in_order_launches(
            ring_records, following_launches, dictionary.names, context, min_ring_id, True
        )
    else:
        registered_count = _register_in_order_launches(
            ring_records, following_launches, dictionary.names, context, min_ring_id, False
        )
    writer.state[0]["write_position"] += registered_count * _RECORDS_PER_LAUNCH
    state["launch_index"] += registered_count
    state["launch_count"] += registered_count


@inline
def _send_launch_names(writer: RecordWriter, dictionary: CaptureDictionary, launch: StructElement) -> None:
    has_details = launch["flags"] & FLAG_HAS_DETAILS
    type_entry = 0 if has_details else int64(launch["type"])
    send_names(writer, dictionary.names, int64(launch["name"]), int64(launch["kernel"]), type_entry)
    if has_details and not is_name_sent(
        dictionary.details.ring_ids[launch["details"]], writer.state[0]["generation"]
    ):
        # This uses the capacity that `send_names` reserved for the type name.
        send_name(writer, dictionary.details, int64(launch["details"]))


@inline
def _apply_host_flip(state: StructElement, stream: StructElement, launch: StructElement) -> None:
    host = stream["host"]
    is_destroy = launch["flip_number"] == formats.STREAM_DESTROYED_FLIP
    stream["flip_number"] = 0 if is_destroy else launch["flip_number"]
    if state["is_recovering"]:
        epoch_recovery.handle_host_flip(stream, is_destroy)
        return
    if is_destroy:
        state["host_destroy_count"] += 1
        stream["host_hole_count"] = UNSET
        if host["generation"] == stream["device"]["generation"]:
            stream["ended_generation"] = host["generation"] if host["last_id"] != UNSET else UNSET
            stream["generation_end_position"] = pack_task_position(host["epoch"], host["last_id"])
    stream_epochs.count_flip(stream, host, is_destroy)


@inline
def _process_next_launch(
    writer: RecordWriter, dictionary: CaptureDictionary, context: DecoderContext, launches: Array
) -> None:
    """The slow path. Consume one launch, flip or hole marker, and after a launch resume the hot loop."""
    state = context.state[0]
    config = context.config[0]
    launch = launches[state["launch_index"]]
    state["launch_index"] += 1
    if launch["flags"] & FLAG_PERSISTENT_HOLE:
        append_record(writer, RecordOp.PERSISTENT_REGISTRATIONS_LOST.value)
        return
    stream = context.streams[get_or_create_stream_slot(context, launch["stream"])]
    task = int64(launch["task"])
    time_ns = _get_launch_wall_ns(config, launch)
    if launch["flags"] & FLAG_FOLLOWS_HOLE:
        state["host_hole_count"] += 1
        state["is_at_host_hole"] = 0
        state["host_hole_end_ns"] = time_ns
    if launch["flags"] & FLAG_FLIP:
        _apply_host_flip(state, stream, launch)
        return

    if state["is_recovering"]:
        starts_segment = epoch_recovery.is_segment_start(state, stream, launch)
        if starts_segment:
            epoch_recovery.start_segment(stream)
    else:
        starts_segment = stream["host_hole_count"] == UNSET
    if starts_segment:
        stream["segment_start_position"] = pack_task_position(stream["host"]["epoch"], task)
        stream["segment_start_ns"] = time_ns
        stream["confirmed_ns"] = max(time_ns, state["host_hole_end_ns"])
    op = RecordOp.REGISTER.value
    if launch["flags"] & FLAG_PERSISTENT:
        op = RecordOp.REGISTER_PERSISTENT.value
        launched_ids.record_graph_task(stream, launch)
        stream["graph_epoch"] = stream["host"]["epoch"]
    if config["has_wide_ids"]:
        epoch = state["first_epoch"]
    else:
        epoch = stream_epochs.resolve_launch_epoch(stream, task, launch["flip_number"])
    launched_ids.record_launch(context, stream, launch, epoch, time_ns)

    _send_launch_names(writer, dictionary, launch)
    ring_record = append_record(writer, op)
    _write_registration(ring_record, dictionary.names, launch, op, epoch, config["has_wide_ids"] != 0)
    if launch["flags"] & FLAG_HAS_DETAILS:
        ring_record["type"] = dictionary.details.ring_ids[launch["details"]]
    if launch["flags"] & FLAG_HAS_HIGH_STREAM_BITS:
        ring_record["display_stream"] += int64(launch["high_stream_bits"]) << 16
    if op == RecordOp.REGISTER.value:
        _write_attributes(append_record(writer, RecordOp.ATTRIBUTES.value), time_ns, launch["block_count"])
    elif launch["block_count"]:  # A graph's timestamp is that of its capture, so it has no `launch_ns`.
        append_attribute(writer, _GRID_INDEX, _GRID_WITHOUT_X | launch["block_count"])
    stream["last_launch_position"] = pack_task_position(epoch, task)
    stream["host_hole_count"] = state["host_hole_count"]
    state["launch_count"] += 1
    _register_following_launches(writer, dictionary, context, launches)


@inline
def _start_step(context: DecoderContext, timestamp: int) -> None:
    """Start a step at the host `timestamp`, and advance each stream's covered position by one step."""
    state = context.state[0]
    state["last_step_launch_count"] = state["launch_count"]
    state["remaining_demand_steps"] -= 1
    step_number = state["launch_count"] // LAUNCHES_PER_STEP
    context.host_history[0]["step_timestamps"][step_number % MAX_SEARCH_STEPS] = timestamp
    for stream in context.streams[1 : state["stream_count"] + 1]:
        stream["covered_position"] = UNSET if stream["is_pending_destroy"] else stream["step_position"]
        stream["step_position"] = stream["last_launch_position"]
        stream_epochs.update_covered_id(stream)


@inline
def _may_rename_earlier_task(stream: StructElement, launch: StructElement) -> bool:
    """Return whether reading `launch` before its timestamp could give its names to an earlier task."""
    if launch["flags"] & (FLAG_FOLLOWS_HOLE | FLAG_PERSISTENT_HOLE | FLAG_POSSIBLE_GRAPH_UPDATE):
        return True
    is_graph_task = launch["flags"] & FLAG_PERSISTENT and stream["graph_epoch"] == stream["host"]["epoch"]
    return is_graph_task and launch["task"] <= stream["graph_max_id"]  # type: ignore[no-any-return]


@inline
def _is_stream_destroyed_by_time(context: DecoderContext, stream: StructElement, time_ns: int) -> bool:
    """Return whether the device logs a destroy of `stream` between its segment's start and `time_ns`."""
    segment_start_ns = stream["segment_start_ns"]
    for flip in context.flips[context.state[0]["flip_index"] :]:
        if flip["time_ns"] > time_ns:
            break
        if flip["is_destroy"] and flip["stream"] == stream["id"] and flip["time_ns"] > segment_start_ns:
            return True
    return stream["destroyed_ns"] > segment_start_ns  # type: ignore[no-any-return]


@inline
def _must_defer_launch(
    context: DecoderContext, stream: StructElement, launch: StructElement, is_current_task: bool
) -> bool:
    """Return whether epoch recovery requires `launch` to wait until the device has reached a later time.

    If `launch` shows that flips may be missing, this starts recovery once the device has reached the
    previous launch. `is_current_task` means that `launch` has the ids of the current device record.
    """
    state = context.state[0]
    config = context.config[0]
    is_flip = launch["flags"] & FLAG_FLIP != 0
    is_destroy = is_flip and launch["flip_number"] == formats.STREAM_DESTROYED_FLIP
    has_id_decreased = not is_flip and launch["task"] <= stream["host"]["last_id"]
    if launch["flags"] & FLAG_REACHES_HOLE:
        state["is_at_host_hole"] = 1
    if not state["is_recovering"]:
        lacks_device_flip = is_destroy and not (config["has_destroy_flips"] or config["is_growing"])
        lacks_host_flip = (
            has_id_decreased
            and not (state["host_destroy_count"] or config["is_growing"])
            and _is_stream_destroyed_by_time(context, stream, _get_launch_wall_ns(config, launch))
        )
        if not (state["is_at_host_hole"] or lacks_device_flip or lacks_host_flip):
            return False
        if state["now_ns"] + MAX_CLOCK_ERROR_NS < state["last_launch_ns"]:
            return True
        epoch_recovery.start_recovery(context)
    if is_flip:
        if is_destroy and not config["has_destroy_flips"]:
            epoch_recovery.mark_flips_missing(state)
        return False
    launch_ns = _get_launch_wall_ns(config, launch)
    may_start_segment = (
        # The first launch after a hole starts a segment, but `host_hole_count` does not include the hole yet.
        launch["flags"] & FLAG_FOLLOWS_HOLE != 0
        or epoch_recovery.is_possible_segment_start(state, stream, launch)
        # A generation that ends just below a wraparound would otherwise pass for one.
        or (has_id_decreased and _is_stream_destroyed_by_time(context, stream, launch_ns))
    )
    tolerance_ns = MAX_CLOCK_ERROR_NS if is_current_task else 0
    return may_start_segment and launch_ns > state["now_ns"] + tolerance_ns


@subroutine(
    RECORD_WRITER_TYPE,
    CAPTURE_DICTIONARY_TYPE,
    DECODER_CONTEXT_TYPE,
    make_array_type(LAUNCH_DTYPE),
    INT64_TYPE,
    INT64_TYPE,
)
def register_required_launches(
    writer: RecordWriter,
    dictionary: CaptureDictionary,
    context: DecoderContext,
    launches: Array,
    slot: int,
    task: int,
) -> int:
    """Meet the demand of the current device record, which is of `task` on the stream in `slot`.

    Returns a `DecoderStatus` value, which is READY once no more launches should be read for the record.
    """
    state = context.state[0]
    config = context.config[0]
    stream = context.streams[slot]
    position = pack_task_position(state["epoch"], task)
    tolerance_ns = 0 if stream["graph_epoch"] == state["epoch"] else MAX_CLOCK_ERROR_NS
    elapsed_ns = state["now_ns"] + tolerance_ns - config["wall_ns"]
    now_timestamp = config["host_ticks"] + int64(elapsed_ns * config["host_ticks_per_ns"])
    while state["demand"] != DEMAND_UNTIL_COVERED or stream["covered_position"] < position:
        if state["launch_index"] == len(launches):
            may_continue = (
                state["is_overdue"] or config["has_wide_ids"] or stream["last_launch_position"] >= position
            )
            if state["has_host_ended"] or (state["is_host_paused"] and may_continue):
                return DecoderStatus.READY.value
            return DecoderStatus.NEEDS_LAUNCHES.value
        launch = launches[uint64(state["launch_index"])]
        if state["launch_count"] - state["last_step_launch_count"] == LAUNCHES_PER_STEP:
            _start_step(context, launch["timestamp"])
            continue
        launch_stream = context.streams[get_or_create_stream_slot(context, launch["stream"])]
        is_current_task = (
            launch_stream["id"] == stream["id"]
            and launch["task"] == task
            and not launch["flags"] & FLAG_PERSISTENT
        )
        if not config["has_wide_ids"] and _must_defer_launch(context, launch_stream, launch, is_current_task):
            return DecoderStatus.READY.value
        if launch["timestamp"] > now_timestamp:
            oldest_step_index = (state["last_step_launch_count"] // LAUNCHES_PER_STEP + 1) % MAX_SEARCH_STEPS
            is_search_over = context.host_history[0]["step_timestamps"][oldest_step_index] > now_timestamp
            has_demand_steps = state["demand"] == DEMAND_UNTIL_COVERED and state["remaining_demand_steps"] > 0
            if (is_search_over and not has_demand_steps) or _may_rename_earlier_task(launch_stream, launch):
                return DecoderStatus.READY.value
        if is_full(writer):
            return DecoderStatus.NEEDS_CAPACITY.value
        _process_next_launch(writer, dictionary, context, launches)
        state["last_launch_ns"] = _get_launch_wall_ns(config, launches[state["launch_index"] - 1])
    state["remaining_demand_steps"] = MAX_SEARCH_STEPS
    return DecoderStatus.READY.value
