"""Allocates and initializes the `DecoderContext` of one device."""

import numpy as np

from tasktap.jit.compiler import Array
from tasktap.schemas.source_plans import AscendCapturePlan, CaptureClock
from tasktap.shm.memory import allocate_sparse_array
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.decode import decoder_state, stream_epochs
from tasktap.sources.ascend.decode.decoder_state import INFINITY, DecoderContext
from tasktap.sources.ascend.formats import NS_PER_SECOND
from tasktap.sources.ascend.record_series import RecordSeries, iterate_chunks
from tasktap.vendors.ascend.chips import HWTS_CHIP_MODELS

STREAM_ID_COUNT = 1 << 16
# The fields of the decoder state that count lost records, and the `Gap.reason` of each.
LOSS_REASON_BY_COUNTER = {
    "counter_skip_count": "the device's record counter skipped",
    "inferred_loss_count": "records are missing from a stream's order",
}


def create_decoder_context(plan: AscendCapturePlan, flip_log: RecordSeries) -> DecoderContext:
    """Read all of `flip_log`, and return a context that is positioned at the start of the device log."""
    flip_records, flip_gap_ticks = _read_flip_log(flip_log)
    flips = _convert_flip_records(flip_records, plan.clock)
    has_wide_ids = plan.chip in formats.WIDE_ID_CHIPS

    config = np.zeros(1, decoder_state.DECODER_CONFIG_DTYPE)
    configure_clock(config, plan.clock)
    config["has_wide_ids"] = has_wide_ids
    config["is_hwts"] = plan.chip in HWTS_CHIP_MODELS
    config["has_wrap_flips"] = not flips["is_destroy"].all()
    config["has_destroy_flips"] = flips["is_destroy"].any()

    state = np.zeros(1, decoder_state.DECODER_STATE_DTYPE)
    state["expected_counter"] = stream_epochs.UNSET
    state["remaining_demand_steps"] = decoder_state.MAX_SEARCH_STEPS
    if flip_gap_ticks and not has_wide_ids:
        start_ticks, end_ticks = flip_gap_ticks
        state["flip_gap_start_ns"] = _convert_to_clamped_wall_ns(start_ticks, plan.clock)
        state["flip_gap_end_ns"] = _convert_to_clamped_wall_ns(end_ticks, plan.clock)
        state["is_recovering"] = 1

    # Every unseen stream id maps to slot 0, whose values make both hot loops exit to the slow path.
    streams = allocate_sparse_array(STREAM_ID_COUNT + 1, stream_epochs.STREAM_STATE_DTYPE)
    streams["order"]["code"][0] = stream_epochs.SLOW_PATH_FLAG
    streams["aligned_resync_count"][0] = stream_epochs.UNSET
    streams["host_hole_count"][0] = stream_epochs.UNSET
    return DecoderContext(
        config=config,
        state=state,
        streams=streams,
        slot_by_stream_id=allocate_sparse_array(STREAM_ID_COUNT, np.uint32),
        host_history=np.zeros(1, decoder_state.HOST_HISTORY_DTYPE),
        tail_cache=allocate_sparse_array(decoder_state.TAIL_CACHE_ENTRIES, np.int64),
        flips=flips,
    )


def configure_clock(config: Array, clock: CaptureClock) -> None:
    """Store `clock` in `config`, with the tick period as a fixed-point number that is rounded up."""
    config["wall_ns"] = clock.wall_ns
    config["device_ticks"] = clock.device_ticks
    config["device_hz"] = clock.device_hz
    config["host_ticks"] = clock.host_ticks
    config["host_ticks_per_ns"] = clock.host_hz / NS_PER_SECOND
    config["ns_per_host_tick"] = NS_PER_SECOND / clock.host_hz
    config["integer_ns_per_tick"], remainder = divmod(NS_PER_SECOND, clock.device_hz)
    fraction = -(-(remainder << 64) // clock.device_hz)
    config["fraction_high"], config["fraction_low"] = divmod(fraction, 2**32)


def _read_flip_log(flip_log: RecordSeries) -> tuple[Array, tuple[int, int] | None]:
    """Return the flip records, and the range of device ticks that spans the log's holes, if it has any."""
    flip_chunks = []
    last_ticks = -INFINITY
    gap_ticks: tuple[int, int] | None = None
    for chunk in iterate_chunks(flip_log):
        flip_chunks.append(chunk.records[chunk.records["tag"] == formats.FLIP_TAG])
        if chunk.follows_hole or chunk.is_damaged:
            ticks = np.concatenate([[last_ticks], chunk.records["ticks"], [INFINITY]])
            # `length` is this series' magic field, so it is 0 in a record that follows a hole.
            hole_indexes = np.flatnonzero(np.append(chunk.records["length"] == 0, chunk.ends_in_damage))
            # A hole at the end of a chunk gets its end time from the next chunk, if there is one.
            if len(hole_indexes):
                start_ticks = gap_ticks[0] if gap_ticks else int(ticks[hole_indexes[0]])
                gap_ticks = (start_ticks, int(ticks[hole_indexes[-1] + 1]))
        if len(chunk.records):
            last_ticks = chunk.records["ticks"][-1]
    if not flip_chunks:
        return np.empty(0, formats.TS_TRACK_DTYPE), gap_ticks
    return np.concatenate(flip_chunks), gap_ticks


def _convert_flip_records(records: Array, clock: CaptureClock) -> Array:
    """Return ts_track `records` as `DEVICE_FLIP_DTYPE`, sorted by time."""
    flips = np.zeros(len(records), decoder_state.DEVICE_FLIP_DTYPE)
    if len(records):
        records = records[records["ticks"].argsort(kind="stable")]
        seconds, ticks = np.divmod(records["ticks"] - clock.device_ticks, clock.device_hz)
        flips["time_ns"] = clock.wall_ns + seconds * NS_PER_SECOND + ticks * NS_PER_SECOND // clock.device_hz
        flips["stream"] = records["stream"]
        flips["is_destroy"] = records["flip_number"] == formats.STREAM_DESTROYED_FLIP
    return flips


def _convert_to_clamped_wall_ns(device_ticks: int, clock: CaptureClock) -> int:
    wall_ns = clock.wall_ns + (device_ticks - clock.device_ticks) * NS_PER_SECOND // clock.device_hz
    return min(max(wall_ns, 0), INFINITY)
