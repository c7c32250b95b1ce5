"""The `training=true` workload: data-parallel training of a small transformer, with invented durations.

STEP_TASKS lists the tasks of one step in launch order. `get_step_start_seconds` gives the start of each step,
and `compute_step_schedule` the times of each task on each device. Devices wait for each other in every
all-reduce, as real ones do, so one slow device delays all. A step must end before the next one starts.
"""

import functools

import numpy as np
import numpy.typing as npt

from tasktap.schemas.source_plans import SyntheticWorkload

type FloatArray = npt.NDArray[np.float64]

LAYER_COUNT = 24
LAYERS_PER_BUCKET = 2
STEP_SECONDS = 0.25
STEPS_PER_CHECKPOINT = 32
CHECKPOINT_SECONDS = 1.25  # Every device is idle while the host saves the model.
# The effects of the `slow` and `hang` options on a duration. Workloads without `training` use these too.
SLOWDOWN_FACTOR = 1.3
HUNG_TASK_DURATION = 1e9
COMPUTE_STREAM = 0
COMMUNICATION_STREAM = 1
COPY_STREAM = 2
NO_NAME_INDEX = -1

# The runtime's task types.
_TASK_TYPE_AI_CORE = 0
_TASK_TYPE_EVENT_WAIT = 3
_TASK_TYPE_MEMCPY = 5
_TASK_TYPE_AI_VECTOR = 66

_STEP_TASK_DTYPE = np.dtype(
    [
        ("stream", "i8"),
        ("name_index", "i8"),  # An index into KERNEL_NAMES, or NO_NAME_INDEX.
        ("type", "i8"),
        ("duration_seconds", "f8"),
        ("launch_index", "i8"),  # The position among the step's tasks on this stream.
        ("stream_task_count", "i8"),  # The number of the step's tasks on this stream.
    ]
)
_INTER_TASK_SECONDS = 3e-6
_INPUT_COPY_SECONDS = 0.0031
_MATMUL = "aclnnMatmul_MatMulV3"
_ADD = "aclnnAdd_Add"
_ALL_REDUCE = "hcom_allReduce"
_HUNG_KERNEL_NAME = "aclnnFlashAttentionScoreGrad"

# Each kernel is a name and a duration in microseconds.
_FORWARD_KERNELS = [
    ("aclnnRmsNorm_RmsNorm", 24),
    (_MATMUL, 410),
    ("aclnnRotaryPositionEmbedding", 36),
    ("aclnnFlashAttentionScore", 520),
    (_MATMUL, 140),
    (_ADD, 17),
    ("aclnnRmsNorm_RmsNorm", 24),
    (_MATMUL, 760),
    ("aclnnSwiGlu_SwiGlu", 74),
    (_MATMUL, 380),
    (_ADD, 17),
]
_BACKWARD_KERNELS = [
    *[(_MATMUL, 385)] * 2,
    ("aclnnSwiGluGrad_SwiGluGrad", 118),
    *[(_MATMUL, 770)] * 2,
    ("aclnnRmsNormGrad_RmsNormGrad", 52),
    (_ADD, 17),
    *[(_MATMUL, 145)] * 2,
    ("aclnnFlashAttentionScoreGrad", 1310),
    ("aclnnRotaryPositionEmbeddingGrad", 44),
    *[(_MATMUL, 415)] * 2,
    ("aclnnRmsNormGrad_RmsNormGrad", 52),
    (_ADD, 17),
    ("aclnnInplaceCopy_Cast", 61),
]
_LOSS_KERNELS = [
    (_MATMUL, 2100),
    ("aclnnCrossEntropyLoss", 880),
    ("aclnnCrossEntropyLossGrad", 940),
    (_MATMUL, 4150),
]
_OPTIMIZER_KERNELS = [("aclnnNorm_LpNormV2", 48)] * LAYER_COUNT + [("aclnnApplyAdamWV2", 345)] * LAYER_COUNT


def _build_step_tasks() -> tuple[list[str], npt.NDArray[np.void]]:
    kernel_names: list[str] = []
    rows: list[tuple[int, int, int, float, int, int]] = []

    def add_task(*, stream: int, task_type: int, seconds: float, name_index: int = NO_NAME_INDEX) -> None:
        rows.append((stream, name_index, task_type, seconds, 0, 0))

    def add_kernels(kernels: list[tuple[str, int]], stream: int = COMPUTE_STREAM) -> None:
        for name, microseconds in kernels:
            if name not in kernel_names:
                kernel_names.append(name)
            task_type = _TASK_TYPE_AI_CORE if name == _MATMUL or "Attention" in name else _TASK_TYPE_AI_VECTOR
            name_index = kernel_names.index(name)
            add_task(stream=stream, task_type=task_type, seconds=microseconds / 1e6, name_index=name_index)

    add_task(stream=COPY_STREAM, task_type=_TASK_TYPE_MEMCPY, seconds=_INPUT_COPY_SECONDS)
    add_kernels([("aclnnEmbedding_GatherV2", 190), *_FORWARD_KERNELS * LAYER_COUNT, *_LOSS_KERNELS])
    for _ in range(LAYER_COUNT // LAYERS_PER_BUCKET):
        add_kernels(_BACKWARD_KERNELS * LAYERS_PER_BUCKET)
        add_kernels([(_ALL_REDUCE, 4700)], COMMUNICATION_STREAM)
    add_kernels([("aclnnEmbeddingDenseBackward", 1150)])
    add_kernels([(_ALL_REDUCE, 9600)], COMMUNICATION_STREAM)
    # The optimizer waits for the last all-reduce.
    add_task(stream=COMPUTE_STREAM, task_type=_TASK_TYPE_EVENT_WAIT, seconds=0)
    add_kernels(_OPTIMIZER_KERNELS)

    tasks = np.array(rows, _STEP_TASK_DTYPE)
    for stream in np.unique(tasks["stream"]):
        task_indexes = np.flatnonzero(tasks["stream"] == stream)
        tasks["launch_index"][task_indexes] = np.arange(len(task_indexes))
        tasks["stream_task_count"][task_indexes] = len(task_indexes)
    return kernel_names, tasks


KERNEL_NAMES, STEP_TASKS = _build_step_tasks()
RECORDS_PER_SECOND = 2 * len(STEP_TASKS) / STEP_SECONDS
_CHECKPOINT_PERIOD_SECONDS = STEPS_PER_CHECKPOINT * STEP_SECONDS + CHECKPOINT_SECONDS


def get_step_start_seconds(workload: SyntheticWorkload, step_index: int) -> float:
    nominal_seconds = step_index * STEP_SECONDS + step_index // STEPS_PER_CHECKPOINT * CHECKPOINT_SECONDS
    return nominal_seconds + _get_seconds_since_slowdown(workload, nominal_seconds) * (SLOWDOWN_FACTOR - 1)


def get_step_index(workload: SyntheticWorkload, seconds: float) -> int:
    """Return the last step that has started at time `seconds`."""
    nominal_seconds = seconds - _get_seconds_since_slowdown(workload, seconds) * (1 - 1 / SLOWDOWN_FACTOR)
    checkpoint_count, remaining_seconds = divmod(nominal_seconds, _CHECKPOINT_PERIOD_SECONDS)
    steps_since_checkpoint = min(int(remaining_seconds / STEP_SECONDS), STEPS_PER_CHECKPOINT - 1)
    return int(checkpoint_count) * STEPS_PER_CHECKPOINT + steps_since_checkpoint


def count_steps_before(workload: SyntheticWorkload, seconds: float) -> int:
    """Return the number of steps that start before time `seconds`."""
    step_index = get_step_index(workload, seconds)
    if get_step_start_seconds(workload, step_index) < seconds:
        return step_index + 1
    return step_index


def _get_seconds_since_slowdown(workload: SyntheticWorkload, seconds: float) -> float:
    """Return the part of `seconds` with a slow device, in which all steps are further apart."""
    return 0 if workload.slow is None else max(seconds - workload.fault_after, 0)


def _compute_durations(workload: SyntheticWorkload, step_index: int) -> FloatArray:
    """Return seconds, indexed by [device, task]. They vary slightly by device, by step and by task."""
    device_factors = np.random.default_rng([workload.seed]).uniform(0.99, 1.01, (workload.devices, 1))
    step_rng = np.random.default_rng([workload.seed, step_index + 1])
    step_factor = step_rng.uniform(0.93, 1.02)
    task_factors = step_rng.uniform(0.97, 1.03, (workload.devices, len(STEP_TASKS)))
    durations: FloatArray = STEP_TASKS["duration_seconds"] * device_factors * step_factor * task_factors
    if workload.slow is not None and get_step_start_seconds(workload, step_index) >= workload.fault_after:
        durations[workload.slow, STEP_TASKS["stream"] == COMPUTE_STREAM] *= SLOWDOWN_FACTOR
    if workload.hang is not None and step_index == count_steps_before(workload, workload.hang_seconds):
        hung_task_index = np.argmax(STEP_TASKS["name_index"] == KERNEL_NAMES.index(_HUNG_KERNEL_NAME))
        durations[workload.hang, hung_task_index] = HUNG_TASK_DURATION
    return durations


@functools.lru_cache(maxsize=4)
def compute_step_schedule(workload: SyntheticWorkload, step_index: int) -> FloatArray:
    """Return the start and end times of a step's tasks in seconds, with shape (2, devices, tasks)."""
    durations = _compute_durations(workload, step_index)
    # Each rank's data loader has a different delay.
    loader_rng = np.random.default_rng([workload.seed, step_index + 1, 1])
    loader_delays = loader_rng.uniform(0.002, 0.004, (workload.devices, 1))
    # Collectives overlap with the other tasks, which run one after another.
    is_sequential = STEP_TASKS["stream"] != COMMUNICATION_STREAM
    sequential_offsets = np.cumsum(np.where(is_sequential, durations + _INTER_TASK_SECONDS, 0), axis=1)
    sequential_ends = get_step_start_seconds(workload, step_index) + loader_delays + sequential_offsets
    times = np.stack([sequential_ends - durations, sequential_ends])
    starts, ends = times

    collective_end = 0.0
    for task_index in np.flatnonzero(~is_sequential):
        ready_times = np.maximum(sequential_ends[:, task_index], collective_end)
        starts[:, task_index] = ready_times + _INTER_TASK_SECONDS
        collective_end = starts[:, task_index].max() + durations[0, task_index]
        ends[:, task_index] = collective_end
    (wait_index,) = np.flatnonzero(STEP_TASKS["type"] == _TASK_TYPE_EVENT_WAIT)
    times[:, :, wait_index + 1 :] += (collective_end - ends[:, wait_index])[:, None]
    ends[:, wait_index] = collective_end
    return times
