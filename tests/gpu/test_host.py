"""doctor, endpoint discovery and device numbers, with the real driver."""

import subprocess
import urllib.request

import tasktap

from support.cli_processes import (
    TASKTAP_EXECUTABLE,
    find_free_port_pair,
    run_tasktap,
    start_supervisor,
    wait_until,
)
from support.gpu_jobs import JOB_PYTHON


def query_gpus(field):
    arguments = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.check_output(arguments, text=True).splitlines()


def test_doctor_names_each_gpu(run_directory):
    result = run_tasktap("doctor", "--dir", run_directory)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert all(name in result.stdout for name in query_gpus("name"))


def test_a_job_and_the_endpoints_of_its_gpu_have_one_device_number(run_directory):
    """The job sees only the last GPU, as its device 0."""
    uuids = query_gpus("uuid")
    device = len(uuids) - 1
    port = find_free_port_pair()
    code = "import sys, torch; torch.ones(1, device='cuda'); sys.stdin.read()"
    job = [
        TASKTAP_EXECUTABLE,
        "exec",
        "--dir",
        run_directory,
        "--",
        "env",
        f"CUDA_VISIBLE_DEVICES={uuids[-1]}",
        JOB_PYTHON,
        "-c",
        code,
    ]

    def get_endpoint_states():
        return {endpoint.name: endpoint.state for endpoint in tasktap.status(run_directory).endpoints}

    def get_metrics():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            return response.read().decode()

    with start_supervisor(run_directory, "--metrics", port), subprocess.Popen(job, stdin=subprocess.PIPE):
        channels = wait_until(
            lambda: [channel for channel in tasktap.status(run_directory).channels if channel.tasks]
        )
        print(run_tasktap("status", "--dir", run_directory).stdout)
        assert [channel.device for channel in channels] == [device]
        wait_until(lambda: get_endpoint_states().get(f"nvml:{device}") == "ok", timeout_seconds=15)
        wait_until(
            lambda: f'tasktap_tasks_total{{device="{device}",kind="compute"}} 1' in get_metrics(),
            timeout_seconds=15,
        )
        assert f'"nvml:{device}"' in get_metrics()
