"""Parses the options of a `synthetic:` source, and derives its task counts and its plan."""

import math

import msgspec

from tasktap.schemas import limits
from tasktap.schemas.endpoints import Endpoint
from tasktap.schemas.errors import TasktapError, check_range
from tasktap.schemas.events import Job
from tasktap.schemas.source_plans import ChannelPlan, SourcePlan, SyntheticWorkload
from tasktap.sources.synthetic import training

MAX_TASK_ID = 65534  # Task ids start at 1. A flip has id 0, and 65535 marks a destroyed stream.
MAX_TOTAL_NAME_BYTES = 200 * limits.MIB
# A launch precedes its task by one round, and its timestamp must not be negative.
MAX_ROUND_SECONDS = 86400
_MAX_JOB_NAME_CHARACTERS = 200
_FAULT_OPTIONS = ("hang", "slow", "lose", "flap")
_TRAINING_OPTIONS = {
    "training",
    "devices",
    "seconds",
    "tasks",
    "seed",
    "job",
    "first_rank",
    "fault_after",
    "hang_after",
    *_FAULT_OPTIONS,
}
_RANGE_BY_OPTION = {
    "devices": (1, limits.MAX_OPEN_CHANNELS),
    "rate": (1, 1e8),
    "seconds": (0, 1e8),
    "tasks": (0, 1e14),
    "streams": (1, 2048),
    "names": (1, 2_000_000),
    "name_bytes": (0, limits.MAX_NAME_BYTES),
    "subtasks": (0, 1024),
    "subtask_every": (1, 1e9),
    "graph": (0, MAX_TASK_ID),
    "first_task": (1, MAX_TASK_ID),
    "first_rank": (0, 1e8),
    "seed": (0, 2**32),
    "fault_after": (0, 1e6),
    "hang_after": (0, 1e6),
}


def parse_workload(options: str) -> SyntheticWorkload:
    """Parse and validate `options`, such as `devices=8,rate=1000000,seconds=10`."""
    values = {}
    for option in filter(str.strip, options.split(",")):
        key, _, value = (part.strip() for part in option.partition("="))
        if key not in SyntheticWorkload.__struct_fields__:
            known_options = ", ".join(SyntheticWorkload.__struct_fields__)
            raise TasktapError(f"synthetic: unknown option {key!r}; the options are {known_options}")
        if key in values:
            raise TasktapError(f"synthetic: {key} is given twice")
        values[key] = value if key == "job" else value.replace("_", "")
    try:
        workload = msgspec.convert(values, SyntheticWorkload, strict=False)
    except msgspec.ValidationError as error:
        key = str(error).rpartition("$.")[2].strip("`")
        raise TasktapError(f"synthetic: {values[key]!r} is not a valid value for {key}") from None
    for key, (minimum, maximum) in _RANGE_BY_OPTION.items():
        if getattr(workload, key) is not None:
            check_range(f"synthetic: {key}", getattr(workload, key), minimum, maximum)
    for fault in _FAULT_OPTIONS:
        if (device := getattr(workload, fault)) is not None:
            check_range(f"synthetic: the device number in {fault}", device, 0, workload.devices - 1)
    if workload.training and (unsupported_options := values.keys() - _TRAINING_OPTIONS):
        raise TasktapError(
            f"synthetic: training has fixed tasks and timing, so {min(unsupported_options)} cannot be given"
        )
    if workload.seconds is not None and workload.tasks is not None:
        raise TasktapError("synthetic: give seconds or tasks, not both")
    if workload.names * workload.name_bytes > MAX_TOTAL_NAME_BYTES:
        raise TasktapError(f"synthetic: names times name_bytes may be at most {MAX_TOTAL_NAME_BYTES}")
    if compute_round_seconds(workload) > MAX_ROUND_SECONDS:
        raise TasktapError(
            "synthetic: at this rate one task on each stream would take over a day; increase rate"
        )
    return workload


def compute_records_per_task(workload: SyntheticWorkload) -> float:
    period_task_count = workload.subtask_every * workload.streams * (workload.graph or 1)
    return count_device_records(workload, period_task_count) / period_task_count


def compute_round_seconds(workload: SyntheticWorkload) -> float:
    """Return the time in which every stream of every device runs one task."""
    return workload.streams * compute_records_per_task(workload) * workload.devices / workload.rate


def count_tasks_per_device(workload: SyntheticWorkload) -> int | None:
    """Return the number of tasks on each device, or None if the workload is endless."""
    if workload.seconds is None:
        return workload.tasks
    if workload.training:
        return training.count_steps_before(workload, workload.seconds) * len(training.STEP_TASKS)
    return round(workload.seconds * workload.rate / workload.devices / compute_records_per_task(workload))


def count_device_records(workload: SyntheticWorkload, task_count: int) -> int:
    """Return the number of device records in the first `task_count` tasks of one device."""
    parent_count = -(-task_count // workload.subtask_every)  # The tasks that have subtasks.
    if workload.graph:
        # In every replay, the same tasks have subtasks as in the first one.
        round_count = task_count // workload.streams
        replay_count, remaining_round_count = divmod(round_count, workload.graph)
        parent_count -= _count_last_stream_parents(workload, round_count)
        parent_count += replay_count * _count_last_stream_parents(workload, workload.graph)
        parent_count += _count_last_stream_parents(workload, remaining_round_count)
    return 2 * task_count + 2 * workload.subtasks * parent_count


def _count_last_stream_parents(workload: SyntheticWorkload, round_count: int) -> int:
    """Count the last stream's first `round_count` tasks whose index is a multiple of `subtask_every`."""
    period = workload.subtask_every
    stream_count = workload.streams
    if math.gcd(period, stream_count) > 1:
        return 0
    # This solves round * stream_count + stream_count - 1 = 0 (mod period).
    first_round = (1 - stream_count) * pow(stream_count, -1, period) % period
    return -((first_round - round_count) // period)


def plan_synthetic(options: str) -> SourcePlan:
    workload = parse_workload(options)
    task_count = count_tasks_per_device(workload)
    record_count = None if task_count is None else count_device_records(workload, task_count)
    records_per_second = (
        training.RECORDS_PER_SECOND if workload.training else workload.rate / workload.devices
    )
    channels = [
        ChannelPlan(
            device=device,
            source="synthetic",
            reader=workload,
            expected_record_count=record_count,
            records_per_second=records_per_second,
            is_live=True,
            can_wait=False,
            job=_make_job(workload, device),
        )
        for device in range(workload.devices)
    ]
    return SourcePlan(channels=channels, resource="synthetic", resource_type="synthetic")


def _make_job(workload: SyntheticWorkload, device: int) -> Job:
    if not workload.job:
        return Job()
    return Job(rank=workload.first_rank + device, name=workload.job[:_MAX_JOB_NAME_CHARACTERS])


def get_flapping_endpoints(sources: list[SourcePlan]) -> list[Endpoint]:
    """Return an endpoint for each `flap` option. That fault is reported by a monitor, and is in no log."""
    faults = {
        (plan.reader.flap, math.ceil(plan.reader.fault_after))
        for source in sources
        for plan in source.channels
        if isinstance(plan.reader, SyntheticWorkload) and plan.reader.flap is not None
    }
    return [Endpoint(f"synthetic:{device}/{delay_seconds}", device) for device, delay_seconds in faults]
