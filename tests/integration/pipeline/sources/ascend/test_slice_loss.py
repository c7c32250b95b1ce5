"""After random slices are deleted or truncated, no task gets a wrong name, and few lose theirs needlessly."""

import os
import random
import shutil
from collections import Counter
from typing import NamedTuple

import pytest

from support.captures import (
    AGING_TRACKS_PATH,
    AIVEC,
    DESTROY_FLIP_NUMBER,
    DEVICE_LOG_PATH,
    FLIP,
    RECORD_BYTES,
    SYNC_WALL_TIME_NS,
    TASK_BEGIN,
    TASK_DURATION_US,
    TASK_END,
    CaptureBuilder,
    close_slices,
    get_slice_number,
    write_slices,
)
from support.pipeline_harness import read_in_steps
from support.record_removal import make_random_restart_predicate

FLIP_LOG_PATH = "device_0/data/ts_track.data.0"
TASK_PERIOD_US = 20
MAX_NEEDLESSLY_UNNAMED_TASKS = 100


class ExpectedTask(NamedTuple):
    name: str
    launch_us: int | None  # None for a graph's task.


class Launch(NamedTuple):
    time_us: int
    stream: int
    task: int
    name: str | None = None
    runtime_type: int = AIVEC
    flip_number: int = 0
    is_persistent: bool = False


class RandomWorkload:
    """Three streams that are destroyed and recreated. Each generation replays a graph or launches tasks.

    Every launch has a unique name. If `long_task_count` is set, stream 1 starts with that many tasks.
    """

    def __init__(self, rng, long_task_count=0, has_host_destroys=True, has_device_destroys=True):
        self.expected_by_begin_us = {}
        self._rng = rng
        self._launches = []
        self._device_flips = []
        self._device_records = []
        for stream in (1, 2, 3):
            stream_long_count = long_task_count if stream == 1 else 0
            time_us = 1000 + stream
            generation = 0
            while time_us < 60_000 + TASK_PERIOD_US * stream_long_count:
                generation += 1
                time_us = self._add_generation(stream, generation, time_us + 400, stream_long_count) + 40
                if has_device_destroys:
                    self._device_flips.append((time_us, stream, DESTROY_FLIP_NUMBER))
                if has_host_destroys:
                    self._add_host_flip(time_us, stream, task=0xFFFF, flip_number=DESTROY_FLIP_NUMBER)
        self._launches.sort(key=lambda launch: launch.time_us)
        self.aging_launch_times_us = [launch.time_us for launch in self._launches if not launch.is_persistent]
        self.capture = self._build_capture()

    def _add_generation(self, stream, generation, time_us, long_task_count):
        """Add one generation of `stream` from `time_us` on, and return the time of its last begin."""
        rng = self._rng
        launch_lead_us = rng.choice([-20, 10, 300])
        is_long = long_task_count > 0 and generation == 1
        if rng.random() < 0.35 and not is_long:
            return self._add_graph(stream, generation, time_us)
        first_id = rng.choice([0, 65_000]) if generation == 1 else 0
        if is_long:
            unwrapped_ids = range(64_000, 64_000 + long_task_count)
        else:
            unwrapped_ids = range(first_id, first_id + rng.randint(1, 900))
        for unwrapped_id in unwrapped_ids:
            time_us += TASK_PERIOD_US
            launch_us = time_us - launch_lead_us
            flip_number, task = divmod(unwrapped_id, 65535)
            if flip_number and task == 0:
                self._device_flips.append((time_us - 1, stream, flip_number))
                self._add_host_flip(launch_us - 1, stream, task=0, flip_number=flip_number)
            name = f"task {time_us}"
            self._launches.append(Launch(launch_us, stream, task + 1, name=name, flip_number=flip_number))
            self._add_task(time_us, stream, task + 1, ExpectedTask(name, launch_us))
        return time_us

    def _add_graph(self, stream, generation, time_us):
        tasks = range(1, self._rng.randint(3, 30) + 1)
        names = {task: f"graph {stream}.{generation}.{task}" for task in tasks}
        for task in tasks:
            self._launches.append(Launch(time_us + task, stream, task, name=names[task], is_persistent=True))
        time_us += 100
        for task in [*tasks] * self._rng.randint(2, 60):
            time_us += TASK_PERIOD_US
            self._add_task(time_us, stream, task, ExpectedTask(names[task], launch_us=None))
        return time_us

    def _add_host_flip(self, time_us, stream, task, flip_number):
        self._launches.append(Launch(time_us, stream, task, runtime_type=FLIP, flip_number=flip_number))

    def _add_task(self, begin_us, stream, task, expected_task):
        self.expected_by_begin_us[begin_us] = expected_task
        self._device_records.append((begin_us, TASK_BEGIN, stream, task))
        self._device_records.append((begin_us + TASK_DURATION_US, TASK_END, stream, task))

    def _build_capture(self):
        capture = CaptureBuilder()
        for launch in self._launches:
            capture.add_launch(
                launch.stream,
                launch.task,
                launch.time_us,
                launch.name,
                runtime_type=launch.runtime_type,
                is_persistent=launch.is_persistent,
                flip_number=launch.flip_number,
            )
        for time_us, stream, flip_number in sorted(self._device_flips):
            capture.add_flip(stream, flip_number, device_us=time_us)
        for time_us, function, stream, task in sorted(self._device_records):
            capture.add_device_record(function, stream, task, time_us)
        return capture

    def get_expected_task(self, task):
        """Return the begin time in microseconds and the `ExpectedTask` of a published `task`."""
        if task.start_ns:
            begin_us = (task.start_ns - SYNC_WALL_TIME_NS) // 1000
        else:
            begin_us = (task.end_ns - SYNC_WALL_TIME_NS) // 1000 - TASK_DURATION_US
        return begin_us, self.expected_by_begin_us[begin_us]


def write_closed_capture(workload, output_directory):
    """Write `workload` with many slices in each series, and with `.done` files."""
    path = workload.capture.write(output_directory, slice_bytes=len(workload.expected_by_begin_us) * 4 + 3)
    for slice_path in path.glob(f"{FLIP_LOG_PATH}.*"):
        slice_path.unlink()
    flip_log_path = path / FLIP_LOG_PATH
    write_slices(flip_log_path.parent, flip_log_path.name, workload.capture.flip_logs[0], slice_bytes=80)
    return close_slices(path)


def remove_random_slices(rng, capture_path, series_path):
    """Delete first or middle slices, and maybe truncate one. Return the byte ranges that are missing."""
    slice_paths = sorted(capture_path.glob(f"{series_path}.slice_*[0-9]"), key=get_slice_number)
    slice_count = len(slice_paths)
    if slice_count < 2:
        return []
    slice_bytes = slice_paths[0].stat().st_size
    missing_ranges = []
    for _ in range(rng.choice([0, 1, 1, 2])):
        start = rng.choice([0, rng.randrange(slice_count - 1)])
        end = min(start + rng.randint(1, 1 + slice_count // 3), slice_count - 1)
        for path in slice_paths[start:end]:
            path.unlink(missing_ok=True)
            path.with_name(f"{path.name}.done").unlink(missing_ok=True)
        missing_ranges.append((start * slice_bytes, end * slice_bytes))
    if rng.random() < 0.3:
        number = rng.randrange(slice_count)
        if slice_paths[number].exists():
            remaining_bytes = rng.randrange(slice_paths[number].stat().st_size)
            os.truncate(slice_paths[number], remaining_bytes)
            missing_ranges.append((number * slice_bytes + remaining_bytes, (number + 1) * slice_bytes))
    return missing_ranges


def check_names_after_random_loss(workload, capture_path, rng):
    """Remove random slices of three series, check the names of the remaining tasks, and return the tasks."""
    missing_track_ranges = remove_random_slices(rng, capture_path, AGING_TRACKS_PATH)
    remove_random_slices(rng, capture_path, DEVICE_LOG_PATH)
    missing_flip_ranges = remove_random_slices(rng, capture_path, FLIP_LOG_PATH)
    has_complete_flip_log = bool(workload.capture.flip_logs[0]) and not missing_flip_ranges
    times_us = [0, *workload.aging_launch_times_us, 10**9]
    lost_intervals_us = [
        (times_us[start // RECORD_BYTES], times_us[min(end // RECORD_BYTES + 2, len(times_us) - 1)])
        for start, end in missing_track_ranges
    ]
    tasks = read_in_steps(capture_path).tasks
    needlessly_unnamed_count = 0
    for task in tasks:
        begin_us, expected = workload.get_expected_task(task)
        assert task.name in ("", expected.name), task
        assert task.duration_ns in (None, 9000), task
        if task.name:
            continue
        is_in_hole = any(start <= (expected.launch_us or begin_us) <= end for start, end in lost_intervals_us)
        # In a hole, only the flip log can show that a graph's stream was not reused.
        if not is_in_hole or (expected.launch_us is None and has_complete_flip_log):
            needlessly_unnamed_count += 1
    assert needlessly_unnamed_count <= MAX_NEEDLESSLY_UNNAMED_TASKS
    return tasks


@pytest.mark.parametrize("seed", range(30))
def test_random_slice_loss_moves_no_name_and_retains_nearly_all(tmp_path, seed):
    rng = random.Random(seed)
    workload = RandomWorkload(rng)
    path = write_closed_capture(workload, tmp_path)
    tasks = check_names_after_random_loss(workload, path, rng)
    if seed % 4 == 0:
        assert read_in_steps(path, make_random_restart_predicate()).tasks == tasks


def test_random_slice_loss_with_wraparounds_and_restarts_moves_no_name(tmp_path):
    workload = RandomWorkload(random.Random(0), long_task_count=100_000)
    complete_path = write_closed_capture(workload, tmp_path / "complete")
    for seed in range(4):
        path = shutil.copytree(complete_path, tmp_path / str(seed))
        tasks = check_names_after_random_loss(workload, path, random.Random(seed))
        if seed == 1:
            assert read_in_steps(path, make_random_restart_predicate()).tasks == tasks
        shutil.rmtree(path)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("logging_side", ["device", "host"])
def test_destroys_logged_by_only_one_side_move_no_name(tmp_path, logging_side, seed):
    workload = RandomWorkload(
        random.Random(seed),
        has_host_destroys=logging_side == "host",
        has_device_destroys=logging_side == "device",
    )
    counts = Counter()
    for task in read_in_steps(workload.capture.write(tmp_path)).tasks:
        _, expected = workload.get_expected_task(task)
        if not task.name:
            counts["unnamed"] += 1
        elif task.name != expected.name:
            counts["misnamed"] += 1
    assert counts["misnamed"] == 0
    assert counts["unnamed"] <= MAX_NEEDLESSLY_UNNAMED_TASKS
