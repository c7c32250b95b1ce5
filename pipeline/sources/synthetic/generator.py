"""Generates a workload's records in blocks. Each block is independent of the blocks before it.

Time is divided into rounds, and every stream runs one task per round. The task with index i runs on stream
i % streams in round i // streams, and the host launches it during the previous round. With the `graph`
option, the last stream instead replays a fixed sequence of tasks that are registered once.
"""

import math

import numpy as np
import numpy.typing as npt

from tasktap.schemas.source_plans import CaptureClock, SyntheticWorkload
from tasktap.sources.ascend import formats
from tasktap.sources.synthetic import training
from tasktap.sources.synthetic.dictionaries import (
    HASH_MULTIPLIER,
    TRACK_RECORD_TYPE,
    compute_name_hashes,
    is_collective_name,
)
from tasktap.sources.synthetic.options import (
    MAX_TASK_ID,
    compute_records_per_task,
    compute_round_seconds,
    count_device_records,
    count_tasks_per_device,
)

SYNTHETIC_CHIP_ID = 5
DEVICE_CLOCK_HZ = 50_000_000
HOST_CLOCK_HZ = 1_000_000_000
INITIAL_TICKS = 10**15  # The value of both counters at time 0. The first launches have smaller timestamps.
RECORDS_PER_BLOCK = 8192
INJECTED_LOSS_RECORD_COUNT = 7  # For the `lose` option. The rolling counter can reveal up to 15 lost records.
HOST_THREAD_ID = 1

# The runtime's task types.
_TASK_TYPE_AI_CORE = 0
_TASK_TYPE_AI_VECTOR = 66
_TASK_TYPE_MIX_AIC = 108

# Fields of device and host records.
_DEVICE_RECORD_BYTES = 64
_SUBTASK_TYPE_MIX_AIC = 6
_SUBTASK_FFTS_TYPE = 4 << 13
_SWAPPED_IDS_FLAG = 0x8000
_COUNTER_MASK = 15
_COUNTER_SHIFT = 6
_TRACK_PAYLOAD_BYTES = 24

# Offsets between host timestamps.
_FLIP_LEAD_TICKS = 3
_LAUNCH_SPAN_MARGIN_TICKS = 2
_GRAPH_LAUNCH_INTERVAL_TICKS = 10

_MIN_START_DELAY_ROUNDS = 0.05
_HANG_CANDIDATE_COUNT = 64

type IntegerArray = npt.NDArray[np.int64]
type FloatArray = npt.NDArray[np.float64]
type BooleanArray = npt.NDArray[np.bool_]
type RecordArray = npt.NDArray[np.void]


def make_capture_clock(wall_ns: int) -> CaptureClock:
    return CaptureClock(
        wall_ns=wall_ns,
        device_ticks=INITIAL_TICKS,
        device_hz=DEVICE_CLOCK_HZ,
        host_ticks=INITIAL_TICKS,
        host_hz=HOST_CLOCK_HZ,
    )


def make_host_records(
    dtype: np.dtype[np.void], level: int, record_type: int, timestamps: IntegerArray
) -> RecordArray:
    records = np.zeros(len(timestamps), dtype)
    records["magic"] = formats.HOST_MAGIC
    records["level"] = level
    records["record_type"] = record_type
    records["thread"] = HOST_THREAD_ID
    records["timestamp"] = timestamps
    return records


class WorkloadGenerator:
    """Generates one device's record series. Each `generate_*` method returns None past the last block."""

    def __init__(self, workload: SyntheticWorkload, device: int) -> None:
        self._workload = workload
        self._device = device
        self._task_count = count_tasks_per_device(workload)
        records_per_round = workload.streams * compute_records_per_task(workload)
        self.round_seconds = compute_round_seconds(workload)
        self.rounds_per_block = max(1, int(RECORDS_PER_BLOCK / records_per_round))
        self.tasks_per_block = self.rounds_per_block * workload.streams
        self.launch_lead_seconds = self.round_seconds  # The time by which a launch precedes its task.
        self._last_index_before_hang = self._find_last_task_before_hang()
        if self._last_index_before_hang is not None:
            launched_count = self._last_index_before_hang + 1
            if self._task_count is None or launched_count < self._task_count:
                self._task_count = launched_count

    @property
    def has_injected_hang(self) -> bool:
        return self._last_index_before_hang is not None

    def count_tasks_before_block(self, block_index: int) -> int:
        task_count = block_index * self.tasks_per_block
        return task_count if self._task_count is None else min(task_count, self._task_count)

    def get_block_index(self, seconds: float) -> int:
        return int(seconds / self.round_seconds / self.rounds_per_block)

    def get_duration_seconds(self, task_count: int) -> float:
        return task_count / self._workload.streams * self.round_seconds

    def generate_device_log(self, block_index: int) -> RecordArray | None:
        workload = self._workload
        task_indexes = self._get_task_indexes(block_index)
        if task_indexes is None:
            return None
        has_subtasks = self._has_subtasks(task_indexes)
        starts, durations = self._compute_task_times(task_indexes)

        # A task's records are evenly spaced: its begin, a pair for each subtask, and its end.
        # For each record, `owners` has its task's position in this block, and `ordinals` its own position
        # within that task.
        record_counts = np.where(has_subtasks, 2 + 2 * workload.subtasks, 2)
        owners = np.repeat(np.arange(len(task_indexes)), record_counts)
        ordinals = np.arange(len(owners)) - (np.cumsum(record_counts) - record_counts)[owners]
        times = starts[owners] + (durations / (record_counts - 1))[owners] * ordinals
        if self.has_injected_hang:
            # Remove every record that follows a hung task's begin.
            is_reached = times < starts.min() + training.HUNG_TASK_DURATION / (4 * workload.subtasks + 4)
            owners = owners[is_reached]
            ordinals = ordinals[is_reached]
            times = times[is_reached]
        ticks = self._convert_to_device_ticks(times)
        order = _argsort_stable(ticks)
        owners = owners[order]
        ordinals = ordinals[order]
        is_subtask = (ordinals > 0) & (ordinals < record_counts[owners] - 1)

        streams = self._get_streams(task_indexes)
        task_ids = self._get_task_ids(task_indexes)
        records = np.zeros(len(owners), formats.make_stars_record_dtype(_DEVICE_RECORD_BYTES))
        # The hardware swaps the stream and task ids of a mixed kernel.
        records["stream"] = np.where(has_subtasks, task_ids | _SWAPPED_IDS_FLAG, streams)[owners]
        records["task"] = np.where(has_subtasks, streams | (task_ids & _SWAPPED_IDS_FLAG), task_ids)[owners]
        counters = count_device_records(workload, int(task_indexes[0])) + np.arange(len(owners))
        # The function code is 0 for a task's begin and 1 for its end. Odd ordinals are subtask begins.
        functions = np.where(is_subtask, formats.SUBTASK_END - (ordinals & 1), ordinals > 0)
        records["head"] = functions | (counters & _COUNTER_MASK) << _COUNTER_SHIFT
        records["magic"] = formats.DEVICE_MAGIC
        records["ticks"] = ticks[order]
        if workload.subtasks:
            # Multiplying by the mask is faster than `np.where`.
            records["subtask"] = is_subtask * ((ordinals - 1) >> 1)
            records["ffts_type"] = is_subtask * _SUBTASK_FFTS_TYPE
            records["subtask_type"] = is_subtask * _SUBTASK_TYPE_MIX_AIC
        if workload.lose == self._device and block_index == self.get_block_index(workload.fault_after):
            return self._inject_record_loss(records)
        return records

    def generate_flip_log(self, block_index: int) -> RecordArray | None:
        task_indexes = self._get_task_indexes(block_index)
        if task_indexes is None:
            return None
        task_indexes = task_indexes[self._is_first_after_wraparound(task_indexes)]
        flips = np.zeros(len(task_indexes), formats.TS_TRACK_DTYPE)
        flips["mode"] = 1
        flips["tag"] = formats.FLIP_TAG
        flips["length"] = formats.TS_TRACK_DTYPE.itemsize
        flips["ticks"] = self._convert_to_device_ticks(self._compute_flip_times(task_indexes))
        flips["stream"] = self._get_streams(task_indexes)
        flips["flip_number"] = self._count_wraparounds(task_indexes)
        flips["type"] = formats.FLIP_TYPE
        return flips

    def generate_aging_tracks(self, block_index: int) -> RecordArray | None:
        task_indexes = self._get_launched_task_indexes(block_index)
        if task_indexes is None:
            return None
        tracks = self._make_tracks(task_indexes, self._compute_launch_ticks(task_indexes))
        flip_positions = np.flatnonzero(self._is_first_after_wraparound(task_indexes))
        if not len(flip_positions):
            return tracks
        flips = tracks[flip_positions]
        flips["type"] = formats.FLIP_TYPE
        flips["task"] = 0
        flips["kernel_hash"] = 0
        flips["timestamp"] -= _FLIP_LEAD_TICKS
        # The opaque view makes NumPy copy the padding between fields too.
        opaque_dtype = np.dtype(f"V{tracks.itemsize}")
        tracks = np.insert(tracks.view(opaque_dtype), flip_positions, flips.view(opaque_dtype))
        return tracks.view(formats.TASK_TRACK_DTYPE)

    def generate_persistent_tracks(self, block_index: int) -> RecordArray | None:
        """Return the registrations of the graph's tasks, which are all in block 0."""
        graph_task_count = self._workload.graph
        if block_index or not graph_task_count:
            return None
        stream_count = self._workload.streams
        lead_ticks = _GRAPH_LAUNCH_INTERVAL_TICKS * np.arange(graph_task_count, 0, -1)
        timestamps = self._compute_launch_ticks(np.array([0])) - lead_ticks
        return self._make_tracks(np.arange(graph_task_count) * stream_count + stream_count - 1, timestamps)

    def generate_launch_spans(self, block_index: int) -> RecordArray | None:
        if not self._workload.operators:
            return None
        task_indexes = self._get_launched_task_indexes(block_index)
        if task_indexes is None:
            return None
        launch_ticks = self._compute_launch_ticks(task_indexes)
        start_ticks = launch_ticks - _LAUNCH_SPAN_MARGIN_TICKS
        spans = make_host_records(
            formats.API_EVENT_DTYPE, formats.NODE_LEVEL, formats.LAUNCH_TYPE, start_ticks
        )
        spans["end"] = launch_ticks + _LAUNCH_SPAN_MARGIN_TICKS
        spans["name_hash"] = compute_name_hashes(self._get_name_indexes(task_indexes), is_operator=True)
        spans["thread"] += self._device
        return spans

    def _find_last_task_before_hang(self) -> int | None:
        """Return the index of the last task that is launched, or None without an injected hang.

        In this workload that task is the one that hangs, and it is never a collective.
        """
        workload = self._workload
        if workload.hang != self._device:
            return None
        first_index = math.ceil(workload.hang_seconds / self.round_seconds) * workload.streams
        candidates = first_index + np.arange(_HANG_CANDIDATE_COUNT)
        return int(candidates[np.argmax(~is_collective_name(self._get_name_indexes(candidates)))])

    def _inject_record_loss(self, records: RecordArray) -> RecordArray:
        """Remove consecutive records at `fault_after`, but never the first or last of `records`."""
        fault_ticks = INITIAL_TICKS + self._workload.fault_after * DEVICE_CLOCK_HZ
        start_index = int(np.searchsorted(records["ticks"], fault_ticks))
        start_index = max(min(start_index, len(records) - INJECTED_LOSS_RECORD_COUNT - 1), 1)
        lost_range = np.s_[start_index : start_index + INJECTED_LOSS_RECORD_COUNT]
        # Without the opaque view, NumPy would leave the padding between fields uninitialized.
        return np.delete(records.view(f"V{records.itemsize}"), lost_range).view(records.dtype)

    def _make_tracks(self, task_indexes: IntegerArray, timestamps: IntegerArray) -> RecordArray:
        tracks = make_host_records(
            formats.TASK_TRACK_DTYPE, formats.RUNTIME_LEVEL, TRACK_RECORD_TYPE, timestamps
        )
        name_indexes = self._get_name_indexes(task_indexes)
        tracks["thread"] += self._device
        tracks["length"] = _TRACK_PAYLOAD_BYTES
        tracks["device"] = self._device
        tracks["stream"] = self._get_streams(task_indexes)
        tracks["task"] = self._get_task_ids(task_indexes)
        tracks["flip_number"] = self._count_wraparounds(task_indexes)
        tracks["kernel_hash"] = compute_name_hashes(name_indexes, is_operator=False)
        # One name in four runs on the AI core.
        unmixed_types = np.where(name_indexes & 3, _TASK_TYPE_AI_VECTOR, _TASK_TYPE_AI_CORE)
        tracks["type"] = np.where(self._has_subtasks(task_indexes), _TASK_TYPE_MIX_AIC, unmixed_types)
        return tracks

    def _compute_task_times(self, task_indexes: IntegerArray) -> tuple[FloatArray, FloatArray]:
        """Return the start time and the duration of each task, in rounds."""
        delays = _MIN_START_DELAY_ROUNDS + 0.2 * self._hash_to_fractions(task_indexes, salt=1 + self._device)
        # A duration depends mostly on the task's name, and is below 0.7 rounds.
        name_fractions = self._hash_to_fractions(self._get_name_indexes(task_indexes), salt=0)
        durations = 0.2 + 0.45 * name_fractions + 0.05 * self._hash_to_fractions(task_indexes, salt=999)
        round_indexes = task_indexes // self._workload.streams
        if self._workload.slow == self._device:
            is_slow = round_indexes * self.round_seconds >= self._workload.fault_after
            delays[is_slow] /= 4  # A slow task starts earlier, so that it still ends within its round.
            durations[is_slow] *= training.SLOWDOWN_FACTOR
        if self.has_injected_hang:
            durations[task_indexes == self._last_index_before_hang] = training.HUNG_TASK_DURATION
        return round_indexes + delays, durations

    def _compute_flip_times(self, task_indexes: IntegerArray) -> FloatArray:
        return (task_indexes // self._workload.streams).astype(np.float64) + _MIN_START_DELAY_ROUNDS

    def _compute_launch_ticks(self, task_indexes: IntegerArray) -> IntegerArray:
        rounds = task_indexes / self._workload.streams - 1
        return INITIAL_TICKS + (rounds * (self.round_seconds * HOST_CLOCK_HZ)).astype(np.int64)

    def _convert_to_device_ticks(self, rounds: FloatArray) -> IntegerArray:
        return INITIAL_TICKS + (rounds * (self.round_seconds * DEVICE_CLOCK_HZ)).astype(np.int64)

    def _get_streams(self, task_indexes: IntegerArray) -> IntegerArray:
        return _compute_remainders(task_indexes, self._workload.streams)

    def _get_task_indexes(self, block_index: int) -> IntegerArray | None:
        start_index = self.count_tasks_before_block(block_index)
        end_index = self.count_tasks_before_block(block_index + 1)
        return np.arange(start_index, end_index) if end_index > start_index else None

    def _get_launched_task_indexes(self, block_index: int) -> IntegerArray | None:
        """Return the block's tasks without graph replays, which have no launch."""
        task_indexes = self._get_task_indexes(block_index)
        if task_indexes is None or (self._workload.graph and self._workload.streams == 1):
            return None
        return task_indexes[~self._is_graph_replay(task_indexes)]

    def _has_subtasks(self, task_indexes: IntegerArray) -> BooleanArray:
        workload = self._workload
        if not workload.subtasks:
            return np.zeros(len(task_indexes), np.bool_)
        if workload.graph:
            first_replay_indexes = task_indexes % (workload.graph * workload.streams)
            task_indexes = np.where(self._is_graph_replay(task_indexes), first_replay_indexes, task_indexes)
        has_subtasks: BooleanArray = _compute_remainders(task_indexes, workload.subtask_every) == 0
        return has_subtasks

    def _is_graph_replay(self, task_indexes: IntegerArray) -> BooleanArray:
        if not self._workload.graph:
            return np.zeros(len(task_indexes), np.bool_)
        stream_count = self._workload.streams
        is_on_last_stream: BooleanArray = _compute_remainders(task_indexes, stream_count) == stream_count - 1
        return is_on_last_stream

    def _get_launch_indexes(self, task_indexes: IntegerArray) -> IntegerArray:
        """Return the zero-based position of each task among the launches on its stream."""
        workload = self._workload
        round_indexes = task_indexes // workload.streams
        launch_indexes = round_indexes + (workload.first_task - 1)
        if workload.graph:
            return np.where(
                self._is_graph_replay(task_indexes), round_indexes % workload.graph, launch_indexes
            )
        return launch_indexes

    def _get_task_ids(self, task_indexes: IntegerArray) -> IntegerArray:
        return _compute_remainders(self._get_launch_indexes(task_indexes), MAX_TASK_ID) + 1

    def _count_wraparounds(self, task_indexes: IntegerArray) -> IntegerArray:
        return self._get_launch_indexes(task_indexes) // MAX_TASK_ID

    def _is_first_after_wraparound(self, task_indexes: IntegerArray) -> BooleanArray:
        launch_indexes = self._get_launch_indexes(task_indexes)
        has_first_id: BooleanArray = _compute_remainders(launch_indexes, MAX_TASK_ID) == 0
        return has_first_id & (launch_indexes > 0)

    def _get_name_indexes(self, task_indexes: IntegerArray) -> IntegerArray:
        stream_count = self._workload.streams
        launch_indexes = self._get_launch_indexes(task_indexes)
        launch_keys = launch_indexes * stream_count + _compute_remainders(task_indexes, stream_count)
        return (self._hash_to_fractions(launch_keys, salt=0) * self._workload.names).astype(np.int64)

    def _hash_to_fractions(self, values: IntegerArray, *, salt: int) -> FloatArray:
        """Map each value to a pseudo-random number in [0, 1) that depends on the seed and on `salt`."""
        offset = np.uint64((self._workload.seed * 1009 + salt + 1) << 20)
        hashes = (values.view(np.uint64) + offset) * HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        # The top 53 bits fill the significand of a float.
        return (hashes * HASH_MULTIPLIER >> np.uint64(11)).view(np.int64) / 2**53


class TrainingWorkloadGenerator(WorkloadGenerator):
    """Generates one step of `training` per block. A round is 1 s here, so times in rounds are in seconds."""

    _LAUNCH_INTERVAL_SECONDS = 1e-6

    def __init__(self, workload: SyntheticWorkload, device: int) -> None:
        super().__init__(workload, device)
        self.round_seconds = 1
        self.launch_lead_seconds = 0.002
        self.tasks_per_block = len(training.STEP_TASKS)

    def get_block_index(self, seconds: float) -> int:
        return training.get_step_index(self._workload, seconds)

    def get_duration_seconds(self, task_count: int) -> float:
        return training.get_step_start_seconds(self._workload, math.ceil(task_count / self.tasks_per_block))

    def _find_last_task_before_hang(self) -> int | None:
        """Return the last task of the step that hangs, because no device completes that step."""
        if self._workload.hang is None:
            return None
        step_count = training.count_steps_before(self._workload, self._workload.hang_seconds) + 1
        return step_count * len(training.STEP_TASKS) - 1

    def _make_tracks(self, task_indexes: IntegerArray, timestamps: IntegerArray) -> RecordArray:
        tracks = super()._make_tracks(task_indexes, timestamps)
        step_tasks = self._get_step_tasks(task_indexes)
        tracks["type"] = step_tasks["type"]
        tracks["kernel_hash"][step_tasks["name_index"] == training.NO_NAME_INDEX] = 0
        return tracks

    def _get_step_tasks(self, task_indexes: IntegerArray) -> RecordArray:
        return training.STEP_TASKS[task_indexes % self.tasks_per_block]

    def _compute_task_times(self, task_indexes: IntegerArray) -> tuple[FloatArray, FloatArray]:
        step_index = int(task_indexes[0]) // self.tasks_per_block if len(task_indexes) else 0
        schedule = training.compute_step_schedule(self._workload, step_index)
        starts, ends = schedule[:, self._device, task_indexes % self.tasks_per_block]
        return starts, ends - starts

    def _compute_flip_times(self, task_indexes: IntegerArray) -> FloatArray:
        return self._compute_task_times(task_indexes)[0]

    def _compute_launch_ticks(self, task_indexes: IntegerArray) -> IntegerArray:
        """The host launches all tasks of a step just before the step starts."""
        step_indexes, indexes_in_step = np.divmod(task_indexes, self.tasks_per_block)
        step_start_seconds = training.get_step_start_seconds(self._workload, int(step_indexes[0]))
        first_launch_seconds = step_start_seconds - self.launch_lead_seconds
        launch_seconds = first_launch_seconds + indexes_in_step * self._LAUNCH_INTERVAL_SECONDS
        return INITIAL_TICKS + (launch_seconds * HOST_CLOCK_HZ).astype(np.int64)

    def _get_streams(self, task_indexes: IntegerArray) -> IntegerArray:
        return self._get_step_tasks(task_indexes)["stream"]

    def _get_launch_indexes(self, task_indexes: IntegerArray) -> IntegerArray:
        step_tasks = self._get_step_tasks(task_indexes)
        step_indexes = task_indexes // self.tasks_per_block
        indexes: IntegerArray = step_indexes * step_tasks["stream_task_count"] + step_tasks["launch_index"]
        return indexes

    def _get_name_indexes(self, task_indexes: IntegerArray) -> IntegerArray:
        return self._get_step_tasks(task_indexes)["name_index"]


def create_workload_generator(workload: SyntheticWorkload, device: int) -> WorkloadGenerator:
    if workload.training:
        return TrainingWorkloadGenerator(workload, device)
    return WorkloadGenerator(workload, device)


def _compute_remainders(values: IntegerArray, divisor: int) -> IntegerArray:
    """Return `values % divisor`. NumPy optimizes division by a scalar, but not the remainder."""
    return values - values // divisor * divisor


def _argsort_stable(values: IntegerArray) -> IntegerArray:
    """Return a stable argsort. With its index in the low bits, each value can use NumPy's vectorized sort."""
    index_bits = len(values).bit_length()
    if not len(values) or int(np.ptp(values)).bit_length() + index_bits > 63:
        return values.argsort(kind="stable")
    keys: IntegerArray = ((values - values.min()) << index_bits) | np.arange(len(values))
    return np.sort(keys) & ((1 << index_bits) - 1)
