"""Three NCCL ranks on one GPU, of which rank 1 is twice late."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.gpu_jobs import build_library, make_job_command, run_job, run_tapped_job

RANK_COUNT = 3
COLLECTIVE_EVENTS = 2
KERNEL_CHANNEL_EVENTS = 64


def run_ranks(run_rank):
    with ThreadPoolExecutor(RANK_COUNT) as executor:
        return list(executor.map(run_rank, range(RANK_COUNT)))


def select_calls(calls, name):
    return [call for call in calls if call["call"] == name]


def test_tap_reports_each_collective_of_each_rank(tmp_path):
    def run_rank(rank):
        (output_directory := tmp_path / str(rank)).mkdir()
        command = make_job_command("collectives.py", tmp_path / "store")
        return run_tapped_job(command, output_directory, RANK=str(rank))

    for rank, run in enumerate(run_ranks(run_rank)):
        collectives = [task for task in run.tasks if task["kind"] == "communication"]
        collectives.sort(key=lambda task: task["start_ns"])
        print(rank, [(task["name"], task["end_ns"] - task["start_ns"]) for task in collectives])
        assert ([task["rank"] for task in collectives], run.gaps) == ([rank] * 8, [])
        waits = [index for index, task in enumerate(collectives) if task["end_ns"] - task["start_ns"] > 10**9]
        assert waits == ([] if rank == 1 else [2, 6])


@pytest.mark.parametrize("event_mask", [COLLECTIVE_EVENTS, COLLECTIVE_EVENTS | KERNEL_CHANNEL_EVENTS])
def test_plugin_and_nvtx_calls(event_mask, tmp_path):
    library = str(build_library("nccl_probe.c", tmp_path))

    def run_rank(rank):
        log_path = tmp_path / f"{rank}.jsonl"
        phase_times, _ = run_job(
            make_job_command("collectives.py", tmp_path / "store"),
            RANK=str(rank),
            NCCL_PROFILER_PLUGIN=library,
            NVTX_INJECTION64_PATH=library,
            PROBE_LOG=str(log_path),
            PROBE_EVENT_MASK=str(event_mask),
        )
        calls = list(map(json.loads, log_path.read_text().splitlines()))
        return {
            phase: [
                call | {"time_ns": call["time_ns"] - start_ns}
                for call in calls
                if start_ns <= call["time_ns"] < end_ns
            ]
            for (phase, start_ns), (_, end_ns) in itertools.pairwise(phase_times.items())
        }

    rank_phases = run_ranks(run_rank)
    for rank, phases in enumerate(rank_phases):
        for phase, calls in phases.items():
            print(rank, phase, [tuple(call.values()) for call in calls])
    for rank, phases in enumerate(rank_phases):
        (collective,) = select_calls(phases["late"], "collective")
        assert (collective["sequence"], collective["time_ns"] > 10**9) == (2, rank == 1)
        (nvtx_range,) = select_calls(phases["late"], "range")
        (communicator,) = select_calls(phases["eager"], "init")
        assert (nvtx_range["hash"], nvtx_range["bytes"]) == (communicator["hash"], 4096)
        assert select_calls(phases["replay"], "range") == []
        if event_mask & KERNEL_CHANNEL_EVENTS:
            assert select_calls(phases["late"], "kernel_stop")[0]["time_ns"] > 10**9
