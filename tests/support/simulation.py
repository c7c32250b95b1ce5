"""Simulates jobs, and produces the batches and snapshots that a run would give to its watcher."""

from dataclasses import dataclass, field

import msgspec
import numpy as np

from tasktap import ChannelSnapshot, Gap, Job, Kind, Ledger, Snapshot, Status, TaskBatch, Team
from tasktap.diagnosis.detector import AnomalyDetector
from tasktap.schemas import attributes
from tasktap.schemas.control import ChannelStatus
from tasktap.schemas.teams import GroupMembership
from tasktap.schemas.wire import NO_TIME
from tasktap.workers.observers.watcher.summarizer import (
    ChannelSummarizer,
    SummarizerState,
    build_comparison_groups,
)

from support.batches import EPOCH_NS, make_batch_message, make_rows

FOREVER_SECONDS = 1e6  # Times in this module are in seconds, unless a name ends in `_ns`.
SNAPSHOT_INTERVAL_SECONDS = 1.02  # A real run's period of 1 s, plus the wait for its workers' replies.
STEP_DTYPE = np.dtype(
    [("name", "u2"), ("kind", "u1"), ("stream", "u4"), ("gap_seconds", "f8"), ("duration_seconds", "f8")]
)


@dataclass
class SimulatedRank:
    """One channel. `starts` and `ends` are the true task times; a scenario may falsify those in `rows`."""

    device: int
    job: Job
    names: list
    rows: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    group: str | None = None
    group_size: int = 0
    memberships: tuple[GroupMembership, ...] = ()
    shows_open_tasks: bool = True
    close_time_seconds: float = FOREVER_SECONDS
    losses: list = field(default_factory=list)  # This and the fields below are lists of (start, end).
    silent_intervals: list = field(default_factory=list)
    driver_pauses: list = field(default_factory=list)
    declared_pauses: list = field(default_factory=list)

    def add_task(self, name, kind, stream, start, end):
        self.names = [*self.names, name]
        row = make_rows([int(start * 1e9)], [int(end * 1e9)], name=len(self.names), kind=kind, stream=stream)
        self.rows = np.append(self.rows, row)
        self.starts = np.append(self.starts, start)
        self.ends = np.append(self.ends, end)

    def make_batch(self, channel, rows):
        header, body = make_batch_message(rows, self.names, self.device, channel)
        return TaskBatch(msgspec.structs.replace(header, job=self.job, groups=self.memberships), body)


class SimulatedTrainingJob:
    """Ranks that repeat a step and leave each collective together. Scenarios edit `gaps` and `durations`."""

    def __init__(self, rng, step, names, size, seconds, noise=0.03):
        self.names = names
        self.step = step
        self.size = size
        self.step_seconds = step["gap_seconds"].sum() + step["duration_seconds"].sum()
        self.tasks = np.tile(step, int(seconds / self.step_seconds) + 2)
        self.is_compute = self.tasks["kind"] == Kind.COMPUTE
        self.is_collective = self.tasks["kind"] == Kind.COMMUNICATION
        self.gaps = np.tile(self.tasks["gap_seconds"], (size, 1))
        noise_factors = np.exp(noise * rng.standard_normal((size, len(self.tasks)), np.float32))
        self.durations = self.tasks["duration_seconds"] * noise_factors * rng.uniform(0.98, 1.02, (size, 1))

    def get_task_index(self, seconds, index_in_step=None):
        """Return the index of task `index_in_step` (default 0) of the step that runs at `seconds`."""
        return int(seconds / self.step_seconds) * len(self.step) + (index_in_step or 0)

    def compute_task_times(self):
        """Return the start and end times, by rank and task."""
        collective_indexes = np.flatnonzero(self.is_collective)
        segment_indexes = np.cumsum(self.is_collective) - self.is_collective
        segment_elapsed = np.cumsum(self.gaps + self.durations, axis=1)
        segment_elapsed -= np.pad(segment_elapsed[:, collective_indexes], ((0, 0), (1, 0)))[
            :, segment_indexes
        ]
        segment_starts = np.append(0, np.cumsum(segment_elapsed[:, collective_indexes].max(axis=0)))
        ends = segment_starts[segment_indexes] + segment_elapsed
        starts = ends - self.durations
        ends[:, collective_indexes] = segment_starts[1:]
        return starts, ends

    def make_ranks(self, first_device=0, name=None, group=None, has_ranks=True, **options):
        ranks = []
        for rank, (starts, ends) in enumerate(zip(*self.compute_task_times(), strict=True)):
            columns = {column: self.tasks[column] for column in ("name", "kind", "stream")}
            times_ns = ((seconds * 1e9).astype(np.int64) for seconds in (starts, ends))
            rows = make_rows(*times_ns, task=np.arange(len(starts)), kernel=columns["name"], **columns)
            names = [
                *self.names,
                attributes.encode_type_with_details("kernel", None, None, rank, self.size, group),
            ]
            rows["type"][self.is_collective] = len(names) if group else 0
            job = Job(pid=1000 + first_device + rank, rank=rank, name=name) if has_ranks else Job()
            ranks.append(
                SimulatedRank(
                    device=first_device + rank,
                    job=job,
                    names=names,
                    rows=rows,
                    starts=starts,
                    ends=ends,
                    group=group,
                    group_size=self.size,
                    memberships=(GroupMembership(group=group, rank=rank, size=self.size),) if group else (),
                    **options,
                )
            )
        return ranks


def make_random_step(rng, seconds=None, model=""):
    """Return a step and its names: identical layers, each ending in a collective, then an optimiser."""
    kernel_count = int(rng.integers(6, 30))
    layer_count = int(rng.integers(1, 5))
    names = [f"{model}kernel_{index}" for index in range(kernel_count)] + ["all_reduce", f"{model}optimiser"]
    layer = np.zeros(kernel_count + 1, STEP_DTYPE)
    layer["name"] = np.arange(kernel_count + 1) + 1
    layer["duration_seconds"] = rng.lognormal(0, 1, kernel_count + 1)
    layer["kind"][-1] = Kind.COMMUNICATION
    layer["stream"][-1] = 1
    step = np.concatenate(
        [*[layer] * layer_count, np.array([(kernel_count + 2, Kind.COMPUTE, 0, 0, 1)], STEP_DTYPE)]
    )
    step["gap_seconds"] = 0.05
    scale = (seconds or rng.uniform(0.1, 2)) / (step["duration_seconds"].sum() + step["gap_seconds"].sum())
    step["gap_seconds"] = step["gap_seconds"] * scale
    step["duration_seconds"] = step["duration_seconds"] * scale
    return step, names


def _overlaps_any(intervals, start, end):
    return any(interval_start < end and start < interval_end for interval_start, interval_end in intervals)


class SimulatedHost:
    """Feeds simulated ranks to the real summarizer and detector."""

    def __init__(self, ranks, run_start_seconds=0.0, detector=None, name=""):
        """The run receives no task that started before `run_start_seconds`."""
        self.ranks = ranks
        self.now_seconds = run_start_seconds
        self._run_start_seconds = run_start_seconds
        self.detector = detector or AnomalyDetector()
        self.summarizer = ChannelSummarizer(host=name)
        self._name = name
        self.timed_findings = []  # Each is (time, finding).
        self._lost_counts = [0] * len(ranks)
        self._completed_counts = [0] * len(ranks)
        self._end_orders = [np.argsort(rank.ends, kind="stable") for rank in ranks]
        self._sorted_ends = [
            rank.ends[end_order] for rank, end_order in zip(ranks, self._end_orders, strict=True)
        ]
        # By position in end order: the earliest start of the remaining tasks. It bounds the search for open
        # tasks.
        self._earliest_remaining_starts = [
            np.minimum.accumulate(rank.starts[end_order][::-1])[::-1]
            for rank, end_order in zip(ranks, self._end_orders, strict=True)
        ]

    def simulate(self, end_seconds, watcher_restart_seconds=FOREVER_SECONDS):
        while self.now_seconds < end_seconds:
            snapshot = self.advance_to_next_snapshot()
            now_ns = int(self.now_seconds * 1e9)
            for summary in self.summarizer.summarize_snapshot(snapshot, now_ns):
                self.detector.add_summary(summary, now_ns)
            self.timed_findings += [
                (self.now_seconds, finding)
                for finding in self.detector.detect_findings(
                    build_comparison_groups(snapshot), now_ns, now_ns
                )
            ]
            if self.now_seconds >= watcher_restart_seconds:
                checkpoint = msgspec.msgpack.encode((self.detector, self.summarizer.state_by_channel))
                self.detector, summarizer_states = msgspec.msgpack.decode(
                    checkpoint, type=tuple[AnomalyDetector, dict[int, SummarizerState]]
                )
                self.summarizer = ChannelSummarizer(summarizer_states, self._name)
                watcher_restart_seconds = FOREVER_SECONDS
        return self

    def advance_to_next_snapshot(self):
        previous_seconds = self.now_seconds
        self.now_seconds += SNAPSHOT_INTERVAL_SECONDS
        open_ranks = [
            (rank_index + 1, rank)
            for rank_index, rank in enumerate(self.ranks)
            if rank.close_time_seconds > previous_seconds
        ]
        channels = [self._advance_channel(channel, rank, previous_seconds) for channel, rank in open_ranks]
        teams = []
        for group in {rank.group for _, rank in open_ranks} - {None}:
            members = [(channel, rank) for channel, rank in open_ranks if rank.group == group]
            devices, member_channels = zip(
                *((rank.device, channel) for channel, rank in members), strict=True
            )
            teams.append(
                Team(
                    name=f"job:{group}",
                    origin="job",
                    devices=devices,
                    ranks=devices,
                    size=members[0][1].group_size,
                    channels=member_channels,
                )
            )
        return Snapshot(
            time_ns=EPOCH_NS + int(self.now_seconds * 1e9), processes=[], channels=channels, teams=teams
        )

    def get_activities(self):
        health_by_channel = self.detector.get_health_by_channel(int(self.now_seconds * 1e9))
        return [health.activity for _, health in sorted(health_by_channel.items())]

    def _advance_channel(self, channel, rank, previous_seconds):
        rank_index = channel - 1
        freeze_times = [
            interval_start
            for interval_start, interval_end in rank.silent_intervals + rank.driver_pauses
            if interval_start < self.now_seconds < interval_end
        ]
        rank_now_seconds = min([self.now_seconds, rank.close_time_seconds, *freeze_times])
        end_order = self._end_orders[rank_index]
        completed_count = np.searchsorted(self._sorted_ends[rank_index], rank_now_seconds)
        completed_indexes = end_order[self._completed_counts[rank_index] : completed_count]
        self._completed_counts[rank_index] = completed_count
        completed_indexes = completed_indexes[rank.starts[completed_indexes] >= self._run_start_seconds]
        for interval_start, interval_end in rank.losses + rank.driver_pauses:
            completed_indexes = completed_indexes[
                (rank.ends[completed_indexes] < interval_start)
                | (rank.ends[completed_indexes] > interval_end)
            ]
        if len(completed_indexes):
            self.summarizer.add_batch(rank.make_batch(channel, rank.rows[completed_indexes]))
        if _overlaps_any(rank.losses, previous_seconds, self.now_seconds):
            self._lost_counts[rank_index] += 1
            self.summarizer.add_gap(
                Gap(
                    channel=channel,
                    device=rank.device,
                    stage="ring",
                    reason="it was full",
                    count=1,
                    unit="records",
                )
            )

        open_indexes = end_order[
            completed_count : np.searchsorted(self._earliest_remaining_starts[rank_index], rank_now_seconds)
        ]
        open_indexes = open_indexes[
            (rank.starts[open_indexes] < rank_now_seconds)
            & (rank.starts[open_indexes] >= self._run_start_seconds)
        ]
        open_indexes = (
            open_indexes[np.argsort(rank.starts[open_indexes])] if rank.shows_open_tasks else open_indexes[:0]
        )
        visible_indexes = open_indexes[
            np.sort(np.unique(rank.rows["stream"][open_indexes], return_index=True)[1])
        ]
        loss_end_times = [
            min(interval_end, rank_now_seconds)
            for interval_start, interval_end in rank.losses + rank.driver_pauses
            if interval_start < rank_now_seconds
        ]
        running = rank.rows[visible_indexes]
        uncertain_count = int(np.sum(rank.starts[visible_indexes] < max(loss_end_times, default=-1)))
        running["end_ns"] = NO_TIME
        running["status"] = Status.UNFINISHED
        ledgers = (
            Ledger("source"),
            Ledger("ring", lost=self._lost_counts[rank_index]),
            Ledger("assembler", int(completed_count)),
        )
        status = ChannelStatus(
            channel=channel,
            device=rank.device,
            source="test",
            state="open",
            worker="worker-0",
            tasks=int(completed_count),
            ledgers=ledgers,
            history_tasks=0,
            history_seconds=0,
            started_ns=0,
            job=rank.job,
            condition="paused"
            if _overlaps_any(rank.driver_pauses, self.now_seconds, self.now_seconds)
            else None,
            expected_pause_seconds=float(
                _overlaps_any(rank.declared_pauses, self.now_seconds, self.now_seconds)
            ),
        )
        is_up = not any(
            interval_start + 3 < self.now_seconds < interval_end
            for interval_start, interval_end in rank.silent_intervals
        )
        return ChannelSnapshot(
            status=status,
            is_up=is_up,
            ring_fill=0,
            running=rank.make_batch(channel, running),
            doubted=uncertain_count,
        )
