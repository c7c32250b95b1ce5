"""Compares all traces of a run, so that each task is planned once and each process has a distinct Job."""

import bisect
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from msgspec.structs import replace

from tasktap.schemas.devices import DeviceId, identify_device
from tasktap.schemas.events import Job
from tasktap.schemas.feed import FEED_ENTRY_DTYPE
from tasktap.schemas.source_plans import ChannelPlan, SkippedPath, SourcePlan, TraceDevicePlan
from tasktap.schemas.wire import NO_TIME

_HASH_MULTIPLIER = 0x1E3779B97F4A7C15


@dataclass(eq=False)
class _TraceChannel:
    plan: ChannelPlan
    spool_file: Any  # The source's attachment.
    original: _TraceChannel | None = None  # Another channel that has all of this one's tasks.

    @property
    def reader(self) -> TraceDevicePlan:
        return get_trace_device_plan(self.plan)

    def read_entries(self, start_index: int, stop_index: int) -> np.ndarray[Any, np.dtype[Any]]:
        offset = self.reader.entries_offset + start_index * FEED_ENTRY_DTYPE.itemsize
        return np.frombuffer(
            os.pread(
                self.spool_file.fileno(), (stop_index - start_index) * FEED_ENTRY_DTYPE.itemsize, offset
            ),
            FEED_ENTRY_DTYPE,
        )

    def read_relative_end_ns(self, index: int) -> int:
        return int(self.read_entries(index, index + 1)["end_ns"][0]) - self.reader.base_ns


def get_trace_device_plan(plan: ChannelPlan) -> TraceDevicePlan:
    assert isinstance(plan.reader, TraceDevicePlan)
    return plan.reader


def reconcile_traces(sources: list[SourcePlan]) -> list[SourcePlan]:
    """Return `sources` without duplicate channels. A source that has only duplicates is left out."""
    trace_channels_by_source = [
        {
            index: _TraceChannel(plan=plan, spool_file=source.attachment)
            for index, plan in enumerate(source.channels)
            if isinstance(plan.reader, TraceDevicePlan)
        }
        for source in sources
    ]
    channels = [channel for by_index in trace_channels_by_source for channel in by_index.values()]
    if not channels:
        return sources
    _mark_copies(channels)
    _mark_merged_duplicates([channel for channel in channels if channel.original is None])
    _name_jobs([channel for channel in channels if channel.original is None])

    reconciled_sources = []
    emptied_sources = []
    for source, trace_channels in zip(sources, trace_channels_by_source, strict=True):
        plans = [
            trace_channels[index].plan if index in trace_channels else plan
            for index, plan in enumerate(source.channels)
            if index not in trace_channels or trace_channels[index].original is None
        ]
        skipped = source.skipped + _describe_duplicates(list(trace_channels.values()))
        if trace_channels and not plans:
            source.attachment.close()
            emptied_sources.append(replace(source, skipped=skipped))
        else:
            reconciled_sources.append(replace(source, channels=plans, skipped=skipped))
    # The first remaining source reports the skipped paths and gaps of the sources that were removed.
    reconciled_sources[0] = replace(
        reconciled_sources[0],
        skipped=reconciled_sources[0].skipped
        + tuple(path for source in emptied_sources for path in source.skipped),
        gaps=reconciled_sources[0].gaps + tuple(gap for source in emptied_sources for gap in source.gaps),
    )
    return reconciled_sources


def _is_anonymous(job: Job) -> bool:
    return job.pid is None and job.rank is None and job.name is None


def _mark_copies(channels: list[_TraceChannel]) -> None:
    """Set `original` in each channel that has the same process, device and content as an earlier one."""
    originals: dict[tuple[object, ...], _TraceChannel] = {}
    for channel in channels:
        job = channel.plan.job
        process = channel.reader.path.removesuffix(".gz") if _is_anonymous(job) else job
        key = process, channel.plan.device, channel.reader.digest, channel.reader.is_merged
        original = originals.setdefault(key, channel)
        if original is not channel:
            channel.original = original


def _mark_merged_duplicates(channels: list[_TraceChannel]) -> None:
    """Prefer a process's own trace to its part of a merged one, which lacks metadata and may be filtered."""
    channels_by_device = defaultdict(list)
    channels_by_rank = defaultdict(list)
    for channel in channels:
        if not channel.reader.is_merged:
            channels_by_device[channel.plan.device].append(channel)
            channels_by_rank[channel.plan.device, channel.plan.job.rank].append(channel)
    matched_pairs = set()
    for channel in channels:
        if not channel.reader.is_merged:
            continue
        device = channel.plan.device
        # A merge can renumber the ranks, so the others are compared too.
        for candidate in (*channels_by_rank[device, channel.plan.job.rank], *channels_by_device[device]):
            if (channel.reader.path, candidate) not in matched_pairs and _contains_tasks(candidate, channel):
                matched_pairs.add((channel.reader.path, candidate))
                channel.original = candidate
                break


def _contains_tasks(superset: _TraceChannel, subset: _TraceChannel) -> bool:
    """Return whether `superset` has every task of `subset`.

    Times are relative to each file's base, because a merge can drop `baseTimeNanoseconds`.
    """
    task_count = superset.reader.task_count
    if subset.reader.task_count > task_count or subset.reader.last_ns == NO_TIME:
        return False
    last_ns = subset.reader.last_ns - subset.reader.base_ns
    index = bisect.bisect_left(range(task_count), last_ns, key=superset.read_relative_end_ns)
    if index == task_count or superset.read_relative_end_ns(index) != last_ns:
        return False
    return bool(np.isin(_hash_tasks(subset), _hash_tasks(superset)).all())


def _hash_tasks(channel: _TraceChannel) -> np.ndarray[Any, np.dtype[Any]]:
    entries = channel.read_entries(0, channel.reader.task_count)
    entries = entries[entries["start_ns"] != NO_TIME]
    hashes: np.ndarray[Any, np.dtype[Any]] = entries["start_ns"] - channel.reader.base_ns
    for column in (entries["end_ns"] - entries["start_ns"], entries["stream"]):
        hashes = hashes * _HASH_MULTIPLIER + column
    return hashes


def _describe_duplicates(channels: list[_TraceChannel]) -> tuple[SkippedPath, ...]:
    channel_counts = Counter(channel.reader.path for channel in channels)
    originals = defaultdict(list)
    for channel in channels:
        if channel.original:
            originals[channel.reader.path].append(channel.original.reader.path)
    skipped = []
    for path, original_paths in originals.items():
        other_count = len(set(original_paths)) - 1
        cause = f"its tasks are also in {original_paths[0]}"
        if other_count:
            cause += f" and {other_count:,} more"
        if len(original_paths) < channel_counts[path]:
            cause = f"for {len(original_paths):,} of its {channel_counts[path]:,} devices, {cause}"
        skipped.append(SkippedPath(path=path, cause=cause, is_loss=False))
    return tuple(skipped)


def _name_jobs(channels: list[_TraceChannel]) -> None:
    """Name the jobs of processes that would otherwise have equal device identities."""
    paths = {channel.reader.path for channel in channels}
    has_unique_file_names = len({PurePath(path).name for path in paths}) == len(paths)

    def get_file_label(channel: _TraceChannel) -> str:
        return PurePath(channel.reader.path).name if has_unique_file_names else channel.reader.path

    anonymous_channels = [channel for channel in channels if _is_anonymous(channel.plan.job)]
    if len({channel.reader.path for channel in anonymous_channels}) > 1:
        _apply_jobs(_build_named_jobs(anonymous_channels, get_file_label))

    conflicts = _find_conflicts({channel: channel.plan.job for channel in channels})
    if not conflicts:
        return
    conflicting_channels = [
        channel for channel in channels if identify_device(0, channel.plan.job) in conflicts
    ]
    # One directory for each job is the usual layout, and that name keeps a job's ranks together.
    for jobs in (
        _build_named_jobs(channels, lambda channel: str(PurePath(channel.reader.path).parent)),
        _build_named_jobs(conflicting_channels, lambda channel: f"pid {channel.plan.job.pid}"),
        _build_named_jobs(conflicting_channels, get_file_label),
    ):
        if not _find_conflicts(jobs):
            break
    _apply_jobs(jobs)


def _build_named_jobs(
    channels: list[_TraceChannel], get_name: Callable[[_TraceChannel], str]
) -> dict[_TraceChannel, Job]:
    return {
        channel: replace(
            channel.plan.job, name=" ".join(filter(None, [get_name(channel), channel.plan.job.name]))
        )
        for channel in channels
    }


def _apply_jobs(jobs: dict[_TraceChannel, Job]) -> None:
    for channel, job in jobs.items():
        channel.plan = replace(channel.plan, job=job)


def _find_conflicts(jobs: dict[_TraceChannel, Job]) -> set[DeviceId]:
    """Return the processes with two traces at one time, which the profiler does not allow in one process.

    A process is represented by the identity of its device 0.
    """
    conflicts = set()
    end_ns_by_device: dict[DeviceId, int] = {}
    for channel in sorted(jobs, key=lambda channel: channel.reader.first_ns):
        device = identify_device(channel.plan.device, jobs[channel])
        end_ns = end_ns_by_device.get(device, NO_TIME)
        if channel.reader.first_ns < end_ns:
            conflicts.add(identify_device(0, jobs[channel]))
        end_ns_by_device[device] = max(end_ns, channel.reader.last_ns)
    return conflicts
