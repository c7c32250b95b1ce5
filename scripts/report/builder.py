"""Aggregation of a run's events into a report. docs/reference/report.md defines each figure."""

import heapq
import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

from tasktap.client.batch import TaskBatch
from tasktap.client.event_types import Event
from tasktap.schemas.devices import DeviceId, identify_device
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import ChannelOpened, Gap, Job, TeamChanged
from tasktap.schemas.report import (
    DeviceReport,
    IdleGap,
    KernelReport,
    ProfileReport,
    ReportedLoss,
    TeamReport,
    UnfinishedTask,
)
from tasktap.schemas.teams import WORLD_TEAM_NAME
from tasktap.schemas.wire import NO_SUBTASK, Kind, Status
from tasktap.util.gap_totals import GapTotals
from tasktap.workers.stats.busy_time import BusyTimeTracker
from tasktap.workers.stats.durations import DurationStats, DurationSummary
from tasktap.workers.stats.interval_spool import IntervalSpool
from tasktap.workers.stats.row_counts import RowCounts
from tasktap.workers.stats.timeline import MAX_EXACT_INTERVALS, BusyTimeline

MAX_REPORT_KERNEL_NAMES = 1 << 16
_MAX_TEAMS_IN_ERROR = 10


class _ChannelOrigin(NamedTuple):
    device_id: DeviceId
    source: str
    job: Job


class _DeviceAccumulator:
    def __init__(self, *, is_shared: bool) -> None:
        self.busy_tracker = BusyTimeTracker(MAX_EXACT_INTERVALS)
        self.durations = DurationStats(MAX_REPORT_KERNEL_NAMES)
        # Only for removable channels of a shared device. `build_report` merges them into `durations`.
        self.durations_by_channel: dict[int, DurationStats] = {}
        self.counts_by_channel: dict[int, RowCounts] = {}
        self.unfinished_tasks_by_channel: dict[int, list[UnfinishedTask]] = {}
        # Several captures of one device are read concurrently at different rates, so their rows arrive far
        # out of time order. The spool sorts them for `busy_tracker`.
        self.spool = IntervalSpool() if is_shared else None


class ReportBuilder:
    def __init__(
        self,
        max_listed_items: int,
        shared_devices: Collection[DeviceId] = (),
        *,
        can_remove_channels: bool = False,
    ) -> None:
        """`shared_devices` are those that will have more than one channel.

        `can_remove_channels` enables `remove_channel`, and costs a table of durations for each channel.
        """
        self._can_remove_channels = can_remove_channels
        self._removed_channels: set[int] = set()
        self._max_listed_items = max_listed_items
        self._shared_devices = shared_devices
        self._devices: dict[DeviceId, _DeviceAccumulator] = {}
        self._channels: dict[int, _ChannelOrigin] = {}
        # These hold everything that has ever been a member. Only a job's team has channels.
        self._device_numbers_by_team: dict[str, set[int]] = {}
        self._channels_by_team: dict[str, set[int]] = {}
        self._gap_totals = GapTotals()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for device in self._devices.values():
            if device.spool:
                device.spool.close()

    def add_event(self, event: Event) -> None:
        match event:
            case TaskBatch():
                self._add_batch(event)
            case ChannelOpened():
                self._register_channel(event)
            case TeamChanged(team=team):
                self._device_numbers_by_team.setdefault(team.name, set()).update(team.devices)
                self._channels_by_team.setdefault(team.name, set()).update(team.channels)
            case Gap():
                self._gap_totals.add_gap(event)

    def remove_channel(self, channel: int) -> None:
        """Discard all events of `channel`, and its device if that has no other channel."""
        assert self._can_remove_channels
        self._removed_channels.add(channel)
        origin = self._channels.pop(channel, None)
        if origin is None:
            return
        device = self._devices[origin.device_id]
        del device.counts_by_channel[channel]
        device.durations_by_channel.pop(channel, None)
        device.unfinished_tasks_by_channel.pop(channel, None)
        if device.spool:
            device.spool.remove_channel(channel)
        if not device.counts_by_channel:
            del self._devices[origin.device_id]
            if device.spool:
                device.spool.close()

    def build_report(self, sources: list[str], team: str | None = None) -> ProfileReport:
        members_by_team = {name: self._find_members(name) for name in self._device_numbers_by_team}
        members_by_team[WORLD_TEAM_NAME] = set(self._devices)
        selected_ids = members_by_team.get(team or WORLD_TEAM_NAME)
        if selected_ids is None:
            team_names = ", ".join(list(members_by_team)[:_MAX_TEAMS_IN_ERROR])
            raise TasktapError(f"there is no team called {team!r}; the first teams are {team_names}")
        device_reports = {
            device_id: self._build_device_report(device_id)
            for device_id in sorted(selected_ids, key=lambda device_id: device_id.sort_key)
        }
        durations = DurationStats(MAX_REPORT_KERNEL_NAMES)
        for device_id in device_reports:
            durations.merge_stats(self._devices[device_id].durations)
        gaps = [gap for gap in self._gap_totals if gap.channel not in self._removed_channels]
        gaps.sort(key=lambda gap: (gap.channel, gap.stage, gap.reason, gap.unit))
        losses = [
            self._build_loss(gap) for gap in gaps if team is None or self._affects_devices(gap, selected_ids)
        ]
        team_reports = []
        for name, member_ids in members_by_team.items():
            if name != WORLD_TEAM_NAME and member_ids <= selected_ids and self._has_all_members(name):
                member_reports = {key: value for key, value in device_reports.items() if key in member_ids}
                team_reports.append(self._build_team_report(name, member_reports))
        return ProfileReport(
            sources=sources,
            devices=list(device_reports.values()),
            kernels=_build_kernel_reports(durations.get_summaries()),
            losses=losses,
            teams=team_reports,
        )

    def _find_members(self, team: str) -> set[DeviceId]:
        """A job's team lists channels. A user's team lists device numbers, which match on every host."""
        if channels := self._channels_by_team[team]:
            return {self._channels[channel].device_id for channel in channels & self._channels.keys()}
        device_numbers = self._device_numbers_by_team[team]
        return {device_id for device_id in self._devices if device_id.number in device_numbers}

    def _has_all_members(self, team: str) -> bool:
        """Return False if the events of a member of `team` were filtered out."""
        device_numbers = {device_id.number for device_id in self._devices}
        return (
            self._device_numbers_by_team[team] <= device_numbers
            and self._channels_by_team[team] <= self._channels.keys()
        )

    def _affects_devices(self, gap: Gap, device_ids: set[DeviceId]) -> bool:
        if origin := self._channels.get(gap.channel):
            return origin.device_id in device_ids
        return gap.device is None or any(device_id.number == gap.device for device_id in device_ids)

    def _build_loss(self, gap: Gap) -> ReportedLoss:
        origin = self._channels.get(gap.channel)
        return ReportedLoss(
            device=gap.device,
            source=origin.source if origin else None,
            stage=gap.stage,
            reason=gap.reason,
            count=gap.count,
            unit=gap.unit,
            lower_bound=gap.lower_bound,
            host=(origin.device_id.host or None) if origin else None,
            rank=origin.job.rank if origin else None,
        )

    def _build_team_report(self, name: str, member_reports: dict[DeviceId, DeviceReport]) -> TeamReport:
        team_channels = self._channels_by_team[name]
        task_count = sum(
            counts.task_count
            for device_id in member_reports
            for channel, counts in self._devices[device_id].counts_by_channel.items()
            if channel in team_channels or not team_channels
        )
        shares = [device.busy_share for device in member_reports.values() if device.busy_share is not None]
        return TeamReport(
            name=name,
            devices=[device_id.number for device_id in member_reports],
            tasks=task_count,
            least_busy_share=min(shares, default=None),
            mean_busy_share=sum(shares) / len(shares) if shares else None,
            most_busy_share=max(shares, default=None),
        )

    def _register_channel(self, event: ChannelOpened | TaskBatch) -> _DeviceAccumulator:
        """Return the totals of the device of `event`, and add its channel and device if they are new."""
        if event.channel not in self._channels:
            device_id = identify_device(event.device, event.job, event.host)
            self._channels[event.channel] = _ChannelOrigin(
                device_id=device_id, source=event.source, job=event.job
            )
            if device_id not in self._devices:
                self._devices[device_id] = _DeviceAccumulator(is_shared=device_id in self._shared_devices)
            device = self._devices[device_id]
            device.counts_by_channel[event.channel] = RowCounts()
            if self._can_remove_channels and device_id in self._shared_devices:
                device.durations_by_channel[event.channel] = DurationStats(MAX_REPORT_KERNEL_NAMES)
        return self._devices[self._channels[event.channel].device_id]

    def _add_batch(self, batch: TaskBatch) -> None:
        device = self._register_channel(batch)
        rows = batch.to_numpy()
        counts = RowCounts.from_rows(rows)
        device.counts_by_channel[batch.channel].add_counts(counts)
        if device.spool:
            device.spool.add_rows(rows, batch.channel)
        else:
            device.busy_tracker.add_rows(rows)
        device.durations_by_channel.get(batch.channel, device.durations).add_batch(batch)
        if not counts.unfinished_count:
            return
        is_unfinished = (rows["status"] == Status.UNFINISHED) & (rows["subtask"] == NO_SUBTASK)
        (unfinished_indexes,) = is_unfinished.nonzero()
        start_order = rows["start_ns"][unfinished_indexes].argsort(kind="stable")
        unfinished_tasks = device.unfinished_tasks_by_channel.setdefault(batch.channel, [])
        unfinished_tasks += (
            UnfinishedTask(
                start_ns=task.start_ns or 0,
                stream=task.stream,
                task=task.task,
                name=task.name or task.type,
                kind=task.kind,
            )
            for task in batch.build_tasks(unfinished_indexes[start_order[: self._max_listed_items]])
        )
        unfinished_tasks.sort()
        del unfinished_tasks[self._max_listed_items :]

    def _build_device_report(self, device_id: DeviceId) -> DeviceReport:
        device = self._devices[device_id]
        if device.spool:
            for rows in device.spool.read_sorted_chunks():
                device.busy_tracker.add_rows(rows)
        for channel in sorted(device.durations_by_channel):
            device.durations.merge_stats(device.durations_by_channel.pop(channel))
        unfinished_tasks = itertools.chain.from_iterable(device.unfinished_tasks_by_channel.values())
        counts = RowCounts()
        observed_timeline = BusyTimeline()
        for channel_counts in device.counts_by_channel.values():
            counts.add_counts(channel_counts)
            observed_timeline.add_interval(channel_counts.first_start_ns, channel_counts.last_end_ns)
        busy_timeline = device.busy_tracker.busy_timeline
        idle_gaps = (
            IdleGap(start_ns=gap_start_ns, duration_ns=duration_ns)
            for start_ns, end_ns in observed_timeline.get_intervals()
            for gap_start_ns, duration_ns in busy_timeline.find_longest_gaps(
                self._max_listed_items, start_ns, end_ns
            )
        )
        breakdown = device.busy_tracker.get_breakdown()
        observed_ns = observed_timeline.busy_ns
        has_timed_tasks = any(counts.timed_counts)
        jobs = [self._channels[channel].job for channel in device.counts_by_channel]
        top_kernels = device.durations.get_summaries(self._max_listed_items, excluded_kind=Kind.SYNC)
        return DeviceReport(
            device=device_id.number,
            host=device_id.host or None,
            rank=_get_common_value(job.rank for job in jobs),
            job=_get_common_value(job.name for job in jobs),
            pid=_get_common_value(job.pid for job in jobs),
            tasks=counts.task_count,
            start_ns=counts.first_start_ns if has_timed_tasks else None,
            end_ns=counts.last_end_ns if has_timed_tasks else None,
            observed_ns=observed_ns,
            busy_share=breakdown.busy_ns / observed_ns if observed_ns else None,
            idle_ns=observed_ns - breakdown.busy_ns,
            exposed_communication_ns=breakdown.communication_ns - breakdown.hidden_communication_ns,
            **breakdown._asdict(),
            unfinished=counts.unfinished_count,
            no_start=counts.no_start_count,
            invalid=counts.invalid_count,
            top_kernels=_build_kernel_reports(top_kernels),
            idle_gaps=heapq.nlargest(self._max_listed_items, idle_gaps, key=lambda gap: gap.duration_ns),
            unfinished_tasks=heapq.nsmallest(self._max_listed_items, unfinished_tasks),
        )


def _get_common_value[Value](values: Iterable[Value]) -> Value | None:
    distinct_values = set(values)
    return distinct_values.pop() if len(distinct_values) == 1 else None


def _build_kernel_reports(summaries: list[DurationSummary]) -> list[KernelReport]:
    return [
        KernelReport(
            name=summary.name,
            kind=summary.kind.name.lower(),
            count=summary.task_count,
            total_ns=summary.total_ns,
            min_ns=summary.min_ns,
            p50_ns=summary.p50_ns,
            p99_ns=summary.p99_ns,
            max_ns=summary.max_ns,
        )
        for summary in summaries
    ]
