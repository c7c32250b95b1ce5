"""The records of synthetic workloads, read back from captures."""

import itertools
import struct
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from tasktap.sources.synthetic.generator import INJECTED_LOSS_RECORD_COUNT, create_workload_generator
from tasktap.sources.synthetic.options import parse_workload

from support.pipeline_harness import (
    read_in_steps,
)

# Four streams of 300 tasks. The ids of three wrap around after 35 tasks. The last replays a graph of 5.
ALL_FEATURES_WORKLOAD = (
    "devices=2,tasks=1200,rate=20000,streams=4,first_task=65500,graph=5,"
    "subtasks=2,subtask_every=3,operators=true,names=20"
)


@pytest.mark.parametrize("device", [0, 1])
def test_generator_ids_names_and_subtasks_follow_options(get_synthetic_capture, device):
    tasks_by_stream = defaultdict(list)
    published = read_in_steps(get_synthetic_capture(ALL_FEATURES_WORKLOAD), device=device)
    for task in published.tasks:
        tasks_by_stream[task.stream].append(task)
        assert task.status == "ok"
        operator, _, name_index = task.kernel.rpartition("_")
        assert int(name_index) < 20
        assert task.name == (task.kernel if task.stream == 3 else f"{operator}_op{name_index}")
        assert task.kind == ("communication" if operator.startswith("hcom") else "compute")
        assert (task.type == "KERNEL_MIX_AIC") == bool(task.subtasks)
        assert all(
            task.start_ns < subtask.start_ns < subtask.end_ns < task.end_ns for subtask in task.subtasks
        )

    assert (sorted(tasks_by_stream), published.gaps) == ([0, 1, 2, 3], [])
    for stream, tasks in tasks_by_stream.items():
        expected_ids = [1, 2, 3, 4, 5] * 60 if stream == 3 else [*range(65500, 65535), *range(1, 266)]
        task_indexes = [
            4 * (round_index % 5 if stream == 3 else round_index) + stream for round_index in range(300)
        ]
        assert [task.task for task in tasks] == expected_ids
        assert [[subtask.subtask for subtask in task.subtasks] for task in tasks] == [
            [] if task_index % 3 else [0, 1] for task_index in task_indexes
        ]
        assert all(previous.end_ns < following.start_ns for previous, following in itertools.pairwise(tasks))
    assert [task.name for task in tasks_by_stream[3]] == [task.name for task in tasks_by_stream[3][:5]] * 60


def test_generator_rate_is_device_records_per_second_over_all_devices(get_synthetic_capture):
    capture = get_synthetic_capture("devices=2,rate=50000,seconds=2,subtasks=3,subtask_every=5")
    for device in (0, 1):
        slice_paths = sorted(capture.glob(f"device_{device}/data/stars_soc*[0-9]"))
        records = list(struct.iter_unpack("<HH4xq48x", b"".join(map(Path.read_bytes, slice_paths))))
        assert len(records) == 50_000
        assert [(head >> 6 & 15, magic) for head, magic, _ in records] == [
            (index % 16, 0x6BD3) for index in range(50_000)
        ]
        ticks = [record[2] for record in records]
        assert ticks == sorted(ticks)
        assert (ticks[-1] - ticks[0]) / 50e6 == pytest.approx(2, rel=0.01)


def test_generator_names_depend_only_on_seed(get_synthetic_capture):
    def read_names(options):
        return [
            task.name for task in read_in_steps(get_synthetic_capture(f"streams=1,tasks=50,{options}")).tasks
        ]

    assert read_names("seed=1") == read_names("seed=1,rate=1000") != read_names("seed=2")
    assert set(map(len, read_names("name_bytes=300"))) == {300}


def test_generator_with_injected_loss_preserves_all_bytes_of_other_records():
    def generate_log_bytes(options):
        generator = create_workload_generator(parse_workload(f"tasks=100,{options}"), 0)
        # Free some nonzero buffers, so that uninitialized memory is unlikely to be zero.
        nonzero_buffers = [np.full(200 * 64, 0xFF, np.uint8) for _ in range(20)]
        del nonzero_buffers
        return generator.generate_device_log(0).view(np.uint8).tobytes()

    complete_log = generate_log_bytes("")
    expected_log = complete_log[:64] + complete_log[64 * (1 + INJECTED_LOSS_RECORD_COUNT) :]
    assert generate_log_bytes("lose=0,fault_after=0") == expected_log
