"""`tasktap doctor` with fake vendor libraries."""

import errno
import json
import os
import subprocess
import sys

import pytest
from fakes.ascend_hal import FakeHal
from fakes.health import FakeHost

import tasktap
from tasktap.tap.environment import find_tap_library

from support.cli_processes import run_tasktap, start_supervisor, wait_until

FAKE_NVML_SOURCE = """
#include <stdio.h>
#include <stdlib.h>
int nvmlInitWithFlags(unsigned flags) {
    puts("noise");
    fflush(stdout);
    if (getenv("NVML_CRASHES"))
        abort();
    return 0;
}
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = "H100\\033";
    return index == 0 ? 0 : 15; /* NVML_ERROR_GPU_IS_LOST */
}
int nvmlDeviceGetName(char *handle, char *name, unsigned size) { return !sprintf(name, "%s", handle); }
"""


def run_doctor(directory, env, *options):
    result = run_tasktap("doctor", "--json", "--dir", directory, *options, env=env)
    report = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (int(not report["ok"]), "")
    return [(finding["subject"], finding["state"], finding["detail"]) for finding in report["findings"]]


def add_fake_nvml(directory, env):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", directory / "libnvidia-ml.so.1"],
        input=FAKE_NVML_SOURCE.encode(),
        check=True,
    )
    return env | {"LD_LIBRARY_PATH": f"{directory}:{env['LD_LIBRARY_PATH']}"}


def test_doctor_without_an_accelerator_prints_advice(tmp_path, run_directory):
    env = os.environ | {"LD_LIBRARY_PATH": "", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    result = run_tasktap("doctor", "--dir", run_directory, "--hang-seconds=60", env=env)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert (result.returncode, result.stderr) == (0, "")
    assert lines[:3] == [
        f"ok run directory {run_directory}",
        "absent supervisor none is running there",
        "-> start one with `tasktap run`",
    ]
    assert f"absent compiled code not yet in {tmp_path / 'cache'}" in "\n".join(lines)
    assert "absent Ascend driver cannot load the Ascend driver" in "\n".join(lines)
    assert not run_directory.exists()


def test_doctor_reports_devices_and_their_users_without_starting_a_log(tmp_path, run_directory):
    fake_hal = FakeHal(tmp_path, {0: 5, 1: 7, 2: 1, 3: 5, 4: 15})
    fake_hal.inject_fault(3, "version 17")
    toolkit = tmp_path / "toolkit"
    toolkit.mkdir()
    env = add_fake_nvml(tmp_path, fake_hal.env) | {"TASKTAP_LIBRARY_PATH": str(toolkit)}
    for name in ("libmspti.so", "libcupti.so.13"):
        (toolkit / name).symlink_to(tmp_path / "libnvidia-ml.so.1")  # Any library that loads.
    with fake_hal.hold_channel(0), start_supervisor(run_directory, "ascend:0", env=fake_hal.env):
        wait_until(
            lambda: [channel.condition for channel in tasktap.status(run_directory).channels] == ["busy"]
        )
        findings = run_doctor(run_directory, env, "--hang-seconds=60")
    assert {
        ("exec tap", "ok", str(find_tap_library())),
        ("mspti", "ok", str(toolkit / "libmspti.so")),
    } < set(findings)
    states = {subject: state for subject, state, _ in findings}
    subjects = ("supervisor", "compiled code", "device 0", "Ascend 2", "Ascend 3", "GPU 1", "CUPTI")
    assert states["Ascend 4"] == "warning"
    assert " ".join(map(states.get, subjects)) == "ok ok busy warning problem problem ok"
    assert {("Ascend 0", "ok", "910B"), ("Ascend 1", "ok", "310B"), ("GPU 0", "ok", "H100\033")} < set(
        findings
    )
    assert ("GPU 1", "problem", "NVML returned 15 (GPU is lost)") in findings
    assert set(fake_hal.get_calls()) == {"start 0"}  # These are the run's own attempts.


def test_doctor_reports_libraries_that_hang_or_crash(tmp_path):
    fake_hal = FakeHal(tmp_path, {0: 5, 1: 5})
    fake_hal.inject_fault(1, "version hang")
    (tmp_path / "file").touch()
    findings = run_doctor(
        tmp_path / "file" / "run", add_fake_nvml(tmp_path, fake_hal.env) | {"NVML_CRASHES": "1"}
    )
    assert {
        ("Ascend 0", "ok", "910B"),
        ("Ascend driver", "problem", "the check did not finish"),
        ("NVIDIA driver", "problem", "the check crashed (Aborted)"),
    } < set(findings)
    assert findings[0][:2] == ("run directory", "problem")


@pytest.mark.parametrize(
    ("setup", "expected_detail", "expected_advice"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))", "File too large", "ulimit -f"),
        (
            f"memory._libc.memfd_create = lambda *_: (ctypes.set_errno({errno.EPERM}), -1)[1]",
            "Operation not permitted",
            "seccomp",
        ),
        ("memory._libc = object()", "memfd_create", "glibc 2.27"),
    ],
)
def test_memory_check_gives_advice_for_each_shared_memory_failure(setup, expected_detail, expected_advice):
    code = f"""
import ctypes, resource
from tasktap.shm import memory
from tasktap.scripts.doctor import runner
{setup}
runner._run_check("memory", ".", "60")
"""
    finding = json.loads(subprocess.check_output([sys.executable, "-B", "-c", code]))
    assert finding["state"] == "problem"
    assert expected_detail in finding["detail"]
    assert expected_advice in finding["advice"]


def test_library_checks_report_dcmi_and_libibverbs(tmp_path):
    host = FakeHost(tmp_path, 2, ["dcmi"])
    (host.state_directory / "libibverbs.so.1").write_text("not a library")
    for subject, expected in [("DCMI", ("DCMI", "ok")), ("RDMA", ("libibverbs", "absent"))]:
        check_command = [sys.executable, "-P", "-m", "tasktap.scripts.doctor.runner", subject, tmp_path, "30"]
        last_finding = json.loads(subprocess.check_output(check_command, env=host.env).splitlines()[-1])
        assert (last_finding["subject"], last_finding["state"]) == expected
