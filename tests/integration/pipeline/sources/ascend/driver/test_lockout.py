"""The Ascend libraries are not loaded where the driver would lock other containers out.

The namespaces and capabilities are real. The device nodes are empty files, and the libraries log each load.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fakes.ascend_hal import FakeHal, get_fake_hal_path
from fakes.health import FakeHost

import tasktap

from support.cli_processes import (
    TASKTAP_EXECUTABLE,
    strip_log,
    wait_until,
)

DROP_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
NEW_MOUNT_NAMESPACE = ["unshare", "--mount"]
NEW_USER_AND_MOUNT_NAMESPACES = ["unshare", "--map-root-user", "--mount"]
LOAD_LIBRARY_SCRIPT = """
import pathlib, sys
from tasktap.vendors.ascend import libraries
libraries.DEVICE_DIRECTORY = pathlib.Path(sys.argv[1])
if "--trust-user-namespace" in sys.argv:
    libraries._INITIAL_USER_NAMESPACE_INODE = pathlib.Path("/proc/self/ns/user").stat().st_ino
try:
    libraries.load_ascend_library("libascend_hal.so")
except libraries.DeviceLockoutError as error:
    print(error)
"""


def can_run_prefix(prefix):
    if not (shutil.which("unshare") and shutil.which("setpriv")):
        return False
    return subprocess.run([*prefix, "true"], capture_output=True).returncode == 0


def require_prefix(*alternatives):
    """Return the first command prefix that this host permits, or skip the test."""
    return next(filter(can_run_prefix, alternatives), None) or pytest.skip(
        f"cannot run {' '.join(alternatives[0])}"
    )


def is_in_host_mount_namespace():
    """Check, independently of tasktap, that kthreadd is visible and that the mounts equal those of init."""
    with contextlib.suppress(OSError):
        if Path("/proc/2/comm").read_text() == "kthreadd\n":
            return Path("/proc/1/mountinfo").read_bytes() == Path("/proc/self/mountinfo").read_bytes()
    return False


class AscendHost:
    def __init__(self, directory):
        self.hal = FakeHal(directory, {0: 5, 1: 5})
        self.health = FakeHost(directory, 2, ["dcmi"])
        library_path = f"{get_fake_hal_path().parent}:{self.health.state_directory}"
        self.env = self.hal.env | self.health.env | {"LD_LIBRARY_PATH": library_path}
        self.device_directory = directory / "dev"
        self.device_directory.mkdir()
        for name in ("davinci0", "davinci1", "davinci_manager"):
            (self.device_directory / name).touch()

    def build_sandbox_prefix(self):
        """Return a command prefix that runs without capabilities in a mount namespace with the fake /dev."""
        unshare = require_prefix(NEW_MOUNT_NAMESPACE, NEW_USER_AND_MOUNT_NAMESPACES)
        real_devices = self.device_directory.with_name("real-dev")
        real_devices.mkdir()
        for name in ("null", "zero", "urandom", "shm"):
            (self.device_directory / name).symlink_to(real_devices / name)
        script = 'mount --rbind /dev "$1" && mount --bind "$2" /dev && shift 2 && exec "$@"'
        return require_prefix(
            [
                *unshare,
                "sh",
                "-c",
                script,
                "sh",
                str(real_devices),
                str(self.device_directory),
                *DROP_CAPABILITIES,
            ]
        )

    def load_library(self, prefix, *options):
        """Return the error message, or an empty string if the library was loaded."""
        load_command = [*prefix, sys.executable, "-c", LOAD_LIBRARY_SCRIPT, self.device_directory, *options]
        error_message = subprocess.check_output(load_command, env=self.env, text=True)
        assert self.hal.was_loaded() == (error_message == "")
        return error_message


@pytest.fixture
def host(tmp_path):
    return AscendHost(tmp_path)


@pytest.mark.parametrize("source", ["ascend", "ascend:0"])
def test_run_in_sandbox_fails_with_one_line_without_loading_library(host, run_directory, source):
    run_command = [*host.build_sandbox_prefix(), TASKTAP_EXECUTABLE, "run", source, "--dir", run_directory]
    result = subprocess.run(run_command, env=host.env, capture_output=True, text=True, timeout=120)
    assert (result.returncode, strip_log(result.stderr).count("\n")) == (1, 1)
    assert "not loading libascend_hal.so, which would lock other containers out" in result.stderr
    assert not host.hal.was_loaded()
    assert not host.health.was_loaded("dcmi")


def test_discovery_and_monitors_report_unwatched_devices_without_loading_dcmi(host, tmp_path, run_directory):
    config = tmp_path / "run.toml"
    config.write_text('sysfs = "sys"\nendpoint_poll_ms = 20\nendpoints = [{name = "dcmi:1"}]')
    expected_states = dict.fromkeys(["dcmi:0", "dcmi:1", "dcmi-net:0", "dcmi-net:1"], "unknown")
    expected_states["net:eth0"] = "up"

    def get_settled_endpoints():
        endpoints = {endpoint.name: endpoint for endpoint in tasktap.status(run_directory).endpoints}
        states = {name: endpoint.state for name, endpoint in endpoints.items()}
        return expected_states.items() <= states.items() and endpoints

    run_command = [
        *host.build_sandbox_prefix(),
        TASKTAP_EXECUTABLE,
        "run",
        "feed",
        "--config",
        config,
        "--dir",
        run_directory,
    ]
    with subprocess.Popen(run_command, env=host.env) as process:
        try:
            endpoints = wait_until(get_settled_endpoints)
        finally:
            process.terminate()
    assert endpoints["dcmi:0"].detail.startswith("not loading libdcmi.so")
    assert endpoints["dcmi:0"].detail.endswith("as root with --privileged")
    assert not host.health.was_loaded("dcmi")


def test_doctor_explains_the_refusal_without_loading_either_library(host, run_directory):
    doctor_command = [
        *host.build_sandbox_prefix(),
        TASKTAP_EXECUTABLE,
        "doctor",
        "--json",
        "--hang-seconds=100",
    ]
    result = subprocess.run([*doctor_command, "--dir", run_directory], env=host.env, capture_output=True)
    findings = {finding["subject"]: finding for finding in json.loads(result.stdout)["findings"]}
    for subject in ("Ascend driver", "DCMI"):
        assert findings[subject]["state"] == "warning"
        assert "lock other containers out" in findings[subject]["detail"]
        assert "--privileged" in findings[subject]["advice"]
    assert not host.hal.was_loaded()
    assert not host.health.was_loaded("dcmi")


def test_container_without_device_nodes_loads_both_libraries(host, run_directory):
    for node in host.device_directory.glob("davinci*"):
        node.unlink()
    doctor_command = [
        *host.build_sandbox_prefix(),
        TASKTAP_EXECUTABLE,
        "doctor",
        "--hang-seconds=100",
        "--dir",
        run_directory,
    ]
    subprocess.run(doctor_command, env=host.env, capture_output=True)
    assert host.hal.was_loaded()
    assert host.health.was_loaded("dcmi")


@pytest.mark.skipif(
    not is_in_host_mount_namespace(), reason="the tests run outside the host's mount namespace"
)
def test_host_mount_namespace_needs_no_capabilities(host):
    assert host.load_library(require_prefix(DROP_CAPABILITIES) if os.geteuid() == 0 else []) == ""


def test_full_capabilities_in_a_user_namespace_are_not_privileged(host):
    assert "is in a user namespace" in host.load_library(require_prefix(NEW_USER_AND_MOUNT_NAMESPACES))


@pytest.mark.parametrize(
    ("dropped_capability", "cgroup_mode", "expected_reason"),
    [
        (None, "rw", None),
        ("perfmon", "rw", None),  # Capability 38, the first that the driver does not require.
        ("audit_read", "rw", "lacks capabilities"),
        ("chown", "rw", "lacks capabilities"),
        (None, "ro", "/sys/fs/cgroup/memory read-only"),
    ],
)
def test_privilege_check_matches_driver_rule(host, dropped_capability, cgroup_mode, expected_reason):
    """A user namespace substitutes for the initial one, where the tests may lack some capabilities."""
    script = (
        "mount -t tmpfs tmpfs /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory && "
        f'mount -t tmpfs -o {cgroup_mode} tmpfs /sys/fs/cgroup/memory && exec "$@"'
    )
    prefix = [*NEW_USER_AND_MOUNT_NAMESPACES, "sh", "-c", script, "sh"]
    if dropped_capability:
        prefix += ["setpriv", f"--bounding-set=-{dropped_capability}"]
    error_message = host.load_library(require_prefix(prefix), "--trust-user-namespace")
    if expected_reason:
        assert expected_reason in error_message
    else:
        assert error_message == ""
