"""The tap in a plain CUDA program: resets, bursts, failures, exit, and delivery while the job runs."""

import os
import re
import subprocess
import time
from collections import Counter

import numpy as np
import pytest

import tasktap

from support.cli_processes import TASKTAP_EXECUTABLE, start_supervisor, wait_until
from support.gpu_jobs import JOBS_DIRECTORY, run_tapped_job

SHORT_KERNEL = "short_kernel()"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "program"
    subprocess.run(["nvcc", "-arch=native", "-o", path, JOBS_DIRECTORY / "program.cu"], check=True)
    return path


@pytest.fixture(params=os.environ.get("CUPTI_LIBRARIES", "").split(":"))
def make_command(program, request):
    """The tap uses a preloaded CUPTI. With an empty path, it searches for one."""
    return lambda scenario: ["env", f"LD_PRELOAD={request.param}", program, scenario]


def count_names(run):
    return Counter(task["name"] for task in run.tasks)


def count_lost_tasks(run):
    return sum(int(re.match(r"lost ([\d,]+) records", gap)[1].replace(",", "")) for gap in run.gaps) / 2


def test_kernels_arrive_across_a_device_reset(make_command, tmp_path):
    run = run_tapped_job(make_command("reset"), tmp_path)
    assert (run.report["error"], count_names(run), run.gaps) == ("cudaSuccess", {SHORT_KERNEL: 2000}, [])


def test_a_million_graph_nodes_arrive(make_command, tmp_path):
    run = run_tapped_job(make_command("burst"), tmp_path)
    assert (run.report["error"], count_names(run), run.gaps) == ("cudaSuccess", {SHORT_KERNEL: 10**6}, [])


def test_kernels_that_are_unfinished_at_exit_are_counted(make_command, tmp_path):
    run = run_tapped_job(make_command("unfinished"), tmp_path)
    assert (count_names(run), count_lost_tasks(run)) == ({SHORT_KERNEL: 10}, 6)


def test_a_failed_kernel_is_delivered_or_counted(make_command, tmp_path):
    run = run_tapped_job(make_command("assertion"), tmp_path)
    assert (run.report["error"], count_names(run)[SHORT_KERNEL]) == ("cudaErrorAssert", 10)
    assert len(run.tasks) + count_lost_tasks(run) == 11


def test_kernels_arrive_while_the_job_is_idle(make_command, run_directory):
    command = [TASKTAP_EXECUTABLE, "exec", "--dir", run_directory, "--", *make_command("idle")]
    with start_supervisor(run_directory), subprocess.Popen(command, stdin=subprocess.PIPE):
        wait_until(
            lambda: sum(channel.tasks for channel in tasktap.status(run_directory).channels) == 10,
            timeout_seconds=15,
        )


@pytest.mark.parametrize(("scenario", "task_count"), [("busy", 500), ("steps", 20000)])
def test_kernels_arrive_before_the_last_one_ends(make_command, run_directory, scenario, task_count):
    end_times = []
    arrival_times = []
    command = [TASKTAP_EXECUTABLE, "exec", "--dir", run_directory, "--", *make_command(scenario)]
    with (
        start_supervisor(run_directory),
        tasktap.subscribe(run_directory) as events,
        subprocess.Popen(command),
    ):
        for event in events:
            if isinstance(event, tasktap.TaskBatch):
                end_times += event.to_numpy()["end_ns"].tolist()
                arrival_times += [time.time_ns()] * len(event)
            elif isinstance(event, tasktap.ChannelClosed):
                break
    delays_ms = np.subtract(arrival_times, end_times) / 1e6
    print("delay in ms (minimum, median, 99%, maximum):", np.percentile(delays_ms, [0, 50, 99, 100]).round())
    assert len(end_times) == task_count
    assert np.median(arrival_times) < max(end_times)
