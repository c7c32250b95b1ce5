"""Seeded scenarios for the detector: jobs with one fault, and healthy jobs that resemble a fault."""

import functools
from dataclasses import dataclass

import numpy as np

from tasktap import NO_SUBTASK, Kind, Status, TaskBatch

from support.pipeline_harness import read_in_steps
from support.simulation import (
    FOREVER_SECONDS,
    STEP_DTYPE,
    SimulatedHost,
    SimulatedTrainingJob,
    make_random_step,
)


@dataclass
class DiagnosisScenario:
    ranks: list
    seconds: float
    expected: str | None = None  # A stall's cause, or "straggler".
    device: int | None = None
    fault_start_seconds: float = 0  # When the fault first became visible.
    run_start_seconds: float = 0

    def simulate(self, watcher_restart_seconds=FOREVER_SECONDS):
        return SimulatedHost(self.ranks, self.run_start_seconds).simulate(
            self.seconds, watcher_restart_seconds
        )


@functools.cache
def load_step_from_capture(path):
    """Return a capture's tasks as one sequential step of at least a second, with at least one collective."""
    names = {}
    tasks = []
    last_ns = None
    for batch in read_in_steps(path).get_events_of_type(TaskBatch):
        rows = batch.to_numpy()
        for task in batch.build_tasks(
            np.flatnonzero((rows["subtask"] == NO_SUBTASK) & (rows["status"] == Status.OK))
        ):
            gap_ns = min(max(task.start_ns - (last_ns or task.start_ns), 0), 10**6)
            name = names.setdefault(task.name or task.type, len(names) + 1)
            last_ns = task.end_ns
            tasks.append((name, Kind[task.kind.upper()], task.stream, gap_ns / 1e9, task.duration_ns / 1e9))
    if not any(task[1] == Kind.COMMUNICATION for task in tasks):
        tasks.insert(-5, (names.setdefault("all_reduce", len(names) + 1), Kind.COMMUNICATION, 99, 0, 0.002))
    step = np.array(tasks, STEP_DTYPE)
    step["gap_seconds"][0] += max(1 - step["gap_seconds"].sum() - step["duration_seconds"].sum(), 0)
    return step, list(names)


class ScenarioFactory:
    """Each public method returns one kind of scenario."""

    def __init__(self, seed, capture=None, labels=None):
        rng = np.random.default_rng(seed)
        self._rng = rng
        self._step, self._names = load_step_from_capture(capture) if capture else make_random_step(rng)
        self._rank_count = 4 if capture else int(rng.choice([2, 4, 8]))
        self._event_seconds = rng.uniform(15, 40)
        self._labels = [{"group": "0", "name": "a"}, {"name": "a"}, {"has_ranks": False}][rng.integers(3)]
        self._labels = labels or self._labels

    def _make_job(self, seconds, size=None, step=None):
        step = self._step if step is None else step
        job = SimulatedTrainingJob(self._rng, step, self._names, size or self._rank_count, seconds)
        return job, int(self._rng.integers(job.size))

    def _choose_task_index(self, job, kind):
        return job.get_task_index(
            self._event_seconds, int(self._rng.choice(np.flatnonzero(job.step["kind"] == kind)))
        )

    def _add_second_job(self, ranks, seconds):
        """With probability 0.5, add another job to the host, which may finish early."""
        if self._rng.random() < 0.5:
            return ranks
        second_job = SimulatedTrainingJob(
            self._rng, *make_random_step(self._rng, model="b"), 2, self._rng.uniform(5, seconds)
        )
        labels = {key: "b" if isinstance(value, str) else value for key, value in self._labels.items()}
        return ranks + second_job.make_ranks(len(ranks), **labels)

    def _make_stall_scenario(self, ranks, cause, device, fault_start_seconds):
        return DiagnosisScenario(
            ranks=self._add_second_job(ranks, fault_start_seconds + 45),
            seconds=fault_start_seconds + 45,
            expected=cause,
            device=device,
            fault_start_seconds=fault_start_seconds,
        )

    def _get_wait_start_seconds(self, job, index):
        """Return when the first rank entered the collective that the task at `index` blocks."""
        return job.compute_task_times()[0][:, index + np.argmax(job.is_collective[index:])].min()

    # Faults

    def make_stuck_kernel(self):
        job, rank = self._make_job(45)
        index = self._choose_task_index(job, Kind.COMPUTE)
        job.durations[rank, index] = FOREVER_SECONDS
        return self._make_stall_scenario(
            job.make_ranks(**self._labels), "stuck_task", rank, job.compute_task_times()[0][rank, index]
        )

    def make_absent_rank(self):
        job, rank = self._make_job(45)
        index = self._choose_task_index(job, Kind.COMPUTE)
        job.gaps[rank, index] = FOREVER_SECONDS
        return self._make_stall_scenario(
            job.make_ranks(**self._labels), "never_entered", rank, self._get_wait_start_seconds(job, index)
        )

    def make_dead_rank(self):
        scenario = self.make_absent_rank()
        scenario.ranks[scenario.device].close_time_seconds = scenario.fault_start_seconds + 1
        scenario.expected = "exited"
        return scenario

    def make_wrong_collective(self):
        job, rank = self._make_job(45, max(self._rank_count, 4))
        index = self._choose_task_index(job, Kind.COMMUNICATION)
        job.durations[:, index] = FOREVER_SECONDS
        ranks = job.make_ranks(**self._labels)
        ranks[rank].names = [*ranks[rank].names, "all_gather_of_another"]
        ranks[rank].rows["name"][index] = len(ranks[rank].names)
        return self._make_stall_scenario(
            ranks, "other_collective", rank, self._get_wait_start_seconds(job, index)
        )

    def make_stuck_kernel_without_open_tasks(self):
        """The source reports only completed tasks, as CUPTI does."""
        job, rank = self._make_job(45, max(self._rank_count, 4))
        index = self._choose_task_index(job, Kind.COMPUTE)
        job.durations[rank, index] = FOREVER_SECONDS
        ranks = job.make_ranks(**self._labels, shows_open_tasks=False)
        return self._make_stall_scenario(ranks, "fell_behind", rank, self._get_wait_start_seconds(job, index))

    def make_slow_device(self):
        job, rank = self._make_job(110)
        index = job.get_task_index(self._event_seconds)
        job.durations[rank, index:] *= np.where(job.is_compute[index:], 1.3, 1)
        fault_start_seconds = job.compute_task_times()[0][rank, index]
        shows_open_tasks = self._rng.random() < 0.5
        ranks = self._add_second_job(job.make_ranks(**self._labels, shows_open_tasks=shows_open_tasks), 100)
        return DiagnosisScenario(
            ranks=ranks,
            seconds=fault_start_seconds + 65,
            expected="straggler",
            device=rank,
            fault_start_seconds=fault_start_seconds,
        )

    # No fault

    def make_steady_job(self):
        return DiagnosisScenario(self._make_job(90)[0].make_ranks(**self._labels), 90)

    def make_idle_server(self):
        """Bursts of requests, a resident kernel, a stream that waits, and ranks that wait to receive."""
        job, _ = self._make_job(60)
        for pause_seconds in self._rng.uniform(10, 50, 2):
            job.gaps[:, job.get_task_index(pause_seconds)] += self._rng.uniform(20, 60)
        ranks = job.make_ranks(**self._labels)
        for rank in ranks:
            end = rank.ends.max()
            rank.add_task("proxy_loop", Kind.COMPUTE, 200, 0.5, FOREVER_SECONDS)
            rank.add_task("event_wait", Kind.SYNC, 201, end, FOREVER_SECONDS)
            if rank.device:
                rank.add_task("ncclDevKernel_Broadcast", Kind.COMMUNICATION, 1, end + 0.01, FOREVER_SECONDS)
        return DiagnosisScenario(ranks, end + 320)

    def make_idle_server_without_open_tasks(self):
        """The source reports only completed tasks, and rank 0 runs one extra task before all ranks stop."""
        ranks = self._make_job(self._event_seconds, max(self._rank_count, 4))[0].make_ranks(
            **self._labels, shows_open_tasks=False
        )
        end = ranks[0].ends.max()
        ranks[0].add_task("sample", Kind.COMPUTE, 0, end, end + 0.01)
        return DiagnosisScenario(ranks, end + 70)

    def make_slow_startup(self):
        """One rank compiles for minutes in each of the first two steps, while the rest wait."""
        job, rank = self._make_job(40)
        job.gaps[rank, [1, len(job.step) + 1]] = self._rng.uniform(40, 200, 2)
        return DiagnosisScenario(
            job.make_ranks(**self._labels), job.gaps[rank, [1, len(job.step) + 1]].sum() + 40
        )

    def make_pipeline_stages(self):
        """The last stage has kernels of its own, which take most of its time."""
        job, _ = self._make_job(70)
        is_last_stage_kernel = job.is_compute & (job.tasks["name"] % 2 == 0)
        job.durations[-1, is_last_stage_kernel] *= self._rng.uniform(1.5, 3)
        ranks = job.make_ranks(**self._labels)
        ranks[-1].names = [
            f"head_{name}" if index % 2 and "kernel_" in name else name
            for index, name in enumerate(ranks[-1].names)
        ]
        return DiagnosisScenario(ranks, ranks[0].ends.max() + 40)

    def make_hot_expert(self):
        job, rank = self._make_job(70)
        heaviest_kernels = np.argsort(
            -np.bincount(job.step["name"], job.step["duration_seconds"] * (job.step["kind"] == 0))
        )[:2]
        job.durations[rank, np.isin(job.tasks["name"], heaviest_kernels)] *= self._rng.uniform(1.5, 3)
        return DiagnosisScenario(job.make_ranks(**self._labels), 90)

    def make_uneven_batches(self):
        job, _ = self._make_job(180)
        sizes = self._rng.lognormal(0, 0.25, (job.size, len(job.tasks) // len(job.step)))
        job.durations *= np.where(job.is_compute, np.repeat(sizes, len(job.step), axis=1), 1)
        return DiagnosisScenario(job.make_ranks(**self._labels), 180)

    def make_single_rank_evaluation(self):
        job, rank = self._make_job(60)
        index = job.get_task_index(self._event_seconds)
        job.gaps[rank, index] = 120
        ranks = job.make_ranks(**self._labels)
        start = job.compute_task_times()[1][rank, index - 1]
        for offset_seconds in np.arange(0, 119, 2):
            ranks[rank].add_task(
                "evaluate", Kind.COMPUTE, 0, start + offset_seconds, start + offset_seconds + 1
            )
        return DiagnosisScenario(ranks, 190)

    def make_long_kernels(self):
        step, names = make_random_step(self._rng, 1)
        step["duration_seconds"][0] = self._rng.uniform(35, 60)
        return DiagnosisScenario(
            SimulatedTrainingJob(self._rng, step, names, 2, 400).make_ranks(**self._labels), 400
        )

    def make_unrelated_jobs(self):
        """The same model with a larger batch, on fewer devices."""
        larger_step = self._step.copy()
        scale = self._rng.uniform(1.3, 2)
        larger_step["duration_seconds"] = larger_step["duration_seconds"] * scale
        larger_step["gap_seconds"] = larger_step["gap_seconds"] * scale
        labels = {key: "b" if isinstance(value, str) else value for key, value in self._labels.items()}
        ranks = self._make_job(60, 4)[0].make_ranks(**self._labels) + self._make_job(110, 2, larger_step)[
            0
        ].make_ranks(4, **labels)
        return DiagnosisScenario(ranks, 110)

    def make_tasktap_restart(self):
        """The run restarts just before or during a checkpoint, whose declared pause it has therefore lost."""
        job, rank = self._make_job(60)
        index = job.get_task_index(self._event_seconds)
        job.gaps[rank, index] = 100
        run_start_seconds = job.compute_task_times()[1][rank, index - 1] + self._rng.uniform(-2, 4)
        return DiagnosisScenario(job.make_ranks(**self._labels), 170, run_start_seconds=run_start_seconds)

    def make_declared_checkpoint(self):
        job, rank = self._make_job(60)
        index = job.get_task_index(self._event_seconds)
        job.gaps[rank, index] = 600
        ranks = job.make_ranks(**self._labels)
        start = job.compute_task_times()[1][rank, index - 1]
        ranks[rank].declared_pauses = [(start, start + 600)]
        return DiagnosisScenario(ranks, 660)

    def make_lost_end_record(self):
        """The last task's end record is lost, so no later task on its stream shows that it completed."""
        ranks = self._make_job(self._event_seconds)[0].make_ranks(**self._labels)
        rank = ranks[self._rng.integers(len(ranks))]
        last_index = np.flatnonzero(rank.rows["kind"] <= Kind.COMMUNICATION)[-1]
        rank.losses = [(rank.ends[last_index], rank.ends[last_index] + 1e-6)]
        rank.ends[last_index] = FOREVER_SECONDS
        return DiagnosisScenario(ranks, self._event_seconds + 320)

    def make_stale_source(self):
        ranks = self._make_job(120)[0].make_ranks(**self._labels)
        for rank in ranks[: self._rng.integers(1, len(ranks) + 1)]:
            rank.silent_intervals = [(self._event_seconds, self._event_seconds + 70)]
        return DiagnosisScenario(ranks, 120)

    def make_paused_driver(self):
        ranks = self._make_job(120)[0].make_ranks(**self._labels)
        for rank in ranks[: self._rng.integers(1, len(ranks) + 1)]:
            rank.driver_pauses = [(self._event_seconds, self._event_seconds + 70)]
        return DiagnosisScenario(ranks, 120)

    def make_clock_step(self):
        ranks = self._make_job(90)[0].make_ranks(**self._labels)
        step_ns = int(self._rng.choice([-3600e9, 3600e9]))
        for rank in ranks:
            rank.rows["start_ns"][rank.starts > self._event_seconds] += step_ns
            rank.rows["end_ns"][rank.ends > self._event_seconds] += step_ns
        return DiagnosisScenario(ranks, 90)


_SCENARIO_NAMES = [name for name in vars(ScenarioFactory) if not name.startswith("_")]
_FIRST_HEALTHY_INDEX = _SCENARIO_NAMES.index("make_steady_job")
FAULT_SCENARIOS = _SCENARIO_NAMES[:_FIRST_HEALTHY_INDEX]
HEALTHY_SCENARIOS = _SCENARIO_NAMES[_FIRST_HEALTHY_INDEX:]
