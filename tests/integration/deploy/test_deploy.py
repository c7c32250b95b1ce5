"""The files in deploy/, as far as they can be checked without a service manager, Docker engine or cluster."""

import json
import os
import re
import socket
import subprocess

import kubernetes_validate
import pytest
import typer
import yaml

import tasktap
from tasktap.run_directory import FEED_DIRECTORY_NAME
from tasktap.scripts.cli import app
from tasktap.scripts.config import read_config
from tasktap.supervisor.systemd import SystemdNotifier

from support.cli_processes import TASKTAP_EXECUTABLE, start_tasktap, strip_log
from support.metrics_client import DEPLOY_DIRECTORY, find_executable

PATCH_NAMES = ["ascend", "nvidia", "rdma"]
# Check any addition against `exec_needs_mount_namespace` and `unit_patch_contexts` in systemd's source.
SETTINGS_WITHOUT_MOUNT_NAMESPACE = {
    *("Type", "ExecStart", "Environment", "EnvironmentFile", "User", "Group"),
    *("TimeoutStartSec", "TimeoutStopSec", "WatchdogSec", "Restart", "RestartSec", "KillMode"),
    *("RuntimeDirectory", "RuntimeDirectoryPreserve", "CacheDirectory", "StateDirectory"),
    *("CPUQuota", "MemoryMax", "OOMScoreAdjust", "OOMPolicy"),
    *("CapabilityBoundingSet", "NoNewPrivileges", "LockPersonality"),
    *("SystemCallArchitectures", "SystemCallFilter", "SystemCallErrorNumber"),
    *("RestrictNamespaces", "RestrictRealtime", "RestrictSUIDSGID"),
}
GATED_OBSERVER = """
import tasktap

class Gated(tasktap.Observer):
    def __init__(self):
        open("gate").close()
"""


def parse_run_arguments(arguments):
    assert arguments[0] == "run"
    return typer.main.get_command(app).commands["run"].make_context("run", arguments[1:]).params


def receive_queued_messages(manager):
    messages = []
    while True:
        try:
            messages.append(manager.recv(100, socket.MSG_DONTWAIT).decode())
        except BlockingIOError:
            return messages


def test_systemd_unit_and_its_command_and_config_are_valid(tmp_path):
    unit = (DEPLOY_DIRECTORY / "tasktap.service").read_text()
    program, *arguments = re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1].split()
    assert str(parse_run_arguments(arguments)["config"]) == "/etc/tasktap/tasktap.toml"
    assert read_config(DEPLOY_DIRECTORY / "tasktap.toml")[0] == ["feed"]
    (copy := tmp_path / "tasktap.service").write_text(unit.replace(program, TASKTAP_EXECUTABLE))
    result = subprocess.run(
        [find_executable("systemd-analyze"), "verify", copy], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "tasktap" not in result.stderr  # An unknown key is only a warning.


def test_readiness_waits_for_every_child_while_watchdog_pings_continue(tmp_path, run_directory):
    (tmp_path / "gated.py").write_text(GATED_OBSERVER)
    os.mkfifo(tmp_path / "gate")
    name = f"tasktap-test-{os.getpid()}"
    environment = os.environ | {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "400000"}
    arguments = "run", "--dir", run_directory, "--observer=gated:Gated", "--hang-seconds=100"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{name}")
        manager.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        with start_tasktap(*arguments, env=environment, cwd=tmp_path) as process:

            def receive_messages_before(expected_message):
                earlier_messages = set()
                while True:
                    message, ((_, _, sender),), _, _ = manager.recvmsg(100, 100)
                    assert memoryview(sender).cast("i")[0] == process.pid  # systemd ignores other senders.
                    if message == expected_message:
                        return earlier_messages
                    earlier_messages.add(message)

            def list_starting_processes():
                return [
                    child.name
                    for child in tasktap.status(run_directory).processes
                    if child.state != "running"
                ]

            assert receive_messages_before(b"WATCHDOG=1") == {b"STATUS=waiting"}
            while list_starting_processes() != ["observer-0"]:
                assert not receive_messages_before(b"WATCHDOG=1")
            assert not receive_messages_before(b"WATCHDOG=1") | receive_messages_before(b"WATCHDOG=1")
            (tmp_path / "gate").write_text("")
            receive_messages_before(b"READY=1")
            assert list_starting_processes() == []
            assert receive_messages_before(b"WATCHDOG=1") == {b"STATUS=running"}
            process.terminate()
            receive_messages_before(b"STOPPING=1")
            assert (process.wait(), strip_log(process.stderr.read())) == (0, "")


def test_notifier_with_absent_or_full_socket_does_not_block_and_retries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY_SOCKET", path := "/proc/self/cwd/notify")
    monkeypatch.setenv("WATCHDOG_USEC", "0")
    notify = SystemdNotifier()
    notify("waiting", False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(path)
        for _ in range(2000):
            notify("waiting", False)
        notify("running", True)
        assert "READY=1" not in receive_queued_messages(manager)
        notify("running", True)
        assert receive_queued_messages(manager) == ["READY=1", "STATUS=running", "WATCHDOG=1"]
        monkeypatch.setenv("WATCHDOG_PID", "1")
        SystemdNotifier()("waiting", False)
        assert receive_queued_messages(manager) == ["STATUS=waiting"]


def apply_patch(base, patch):
    """Apply a Kubernetes strategic merge patch. Lists are keyed by `name`, and null deletes a key."""
    if isinstance(patch, dict):
        merged = base | {
            key: apply_patch(base[key], value) if key in base else value for key, value in patch.items()
        }
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(patch, list) and isinstance(patch[0], dict):
        return list(apply_patch(*({item["name"]: item for item in side} for side in (base, patch))).values())
    return patch


def load_manifests(patch_names):
    config, daemonset = yaml.safe_load_all((DEPLOY_DIRECTORY / "daemonset.yaml").read_text())
    for name in patch_names:
        daemonset = apply_patch(
            daemonset, yaml.safe_load((DEPLOY_DIRECTORY / f"daemonset-{name}.patch.yaml").read_text())
        )
    return config, daemonset


def get_environment(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def test_systemd_unit_has_no_setting_that_creates_a_mount_namespace():
    _, _, service = (DEPLOY_DIRECTORY / "tasktap.service").read_text().partition("[Service]")
    settings = set(re.findall(r"^(\w+)=", service.partition("[Install]")[0], re.MULTILINE))
    assert settings - SETTINGS_WITHOUT_MOUNT_NAMESPACE == set()
    assert not re.search(r"^\w+Directory=.*:", service, re.MULTILINE)  # The flag `:ro` needs one too.


def test_daemonset_patches_meet_each_vendor_library_requirement():
    pods = {name: load_manifests([name])[1]["spec"]["template"]["spec"] for name in PATCH_NAMES}
    ascend = pods["ascend"]["containers"][0]["securityContext"]
    assert (ascend["privileged"], ascend["runAsUser"], ascend.get("capabilities")) == (True, 0, None)
    assert pods["nvidia"]["runtimeClassName"] == "nvidia"
    assert get_environment(pods["nvidia"]["containers"][0])["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert pods["rdma"]["containers"][0]["securityContext"]["privileged"]
    assert re.search(
        "apt-get install .*libibverbs1 ibverbs-providers", (DEPLOY_DIRECTORY / "Dockerfile").read_text()
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="chown to another user needs root")
@pytest.mark.parametrize("patch_names", [[], ["ascend"]])
def test_init_container_creates_the_feed_directory_before_a_job_pod(tmp_path, patch_names):
    pod = load_manifests(patch_names)[1]["spec"]["template"]["spec"]
    (init_container,) = pod["initContainers"]
    init_command = [
        argument.replace("/run/tasktap", str(tmp_path / "run")) for argument in init_container["command"]
    ]
    (tmp_path / "run").mkdir()
    feed_directory = tmp_path / "run" / FEED_DIRECTORY_NAME
    expected_uid = (pod["securityContext"] | pod["containers"][0]["securityContext"])["runAsUser"]
    for _ in range(2):  # After a reboot, and after a rollout.
        subprocess.run(init_command, env=os.environ | get_environment(init_container), check=True)
        feed_directory.mkdir(exist_ok=True)  # The kubelet's DirectoryOrCreate, for a job's pod.
        assert (feed_directory.stat().st_uid, feed_directory.stat().st_gid) == (expected_uid, 19464)


@pytest.mark.parametrize("patch_names", [[], *([name] for name in PATCH_NAMES), PATCH_NAMES], ids="+".join)
def test_daemonset_matches_the_kubernetes_schema_the_image_and_the_command(tmp_path, patch_names):
    config, daemonset = load_manifests(patch_names)
    for resource in config, daemonset:
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)

    pod = daemonset["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert mounts.keys() == {volume["name"] for volume in pod["volumes"]}
    ((name, text),) = config["data"].items()
    assert str(parse_run_arguments(container["args"])["config"]) == f"{mounts['config']}/{name}"
    (tmp_path / name).write_text(text)
    settings = read_config(tmp_path / name)[1]
    assert settings["metrics"] == f"0.0.0.0:{container['ports'][0]['containerPort']}"

    image = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
    assert f"TASKTAP_DIR={mounts['run']} NUMBA_CACHE_DIR={mounts['cache']}" in image
    assert f"groupadd --gid {pod['securityContext']['runAsGroup']} {settings['feed_group']}" in image
    defaults = parse_run_arguments(json.loads(re.search("^CMD (.*)", image, re.MULTILINE)[1]))
    assert defaults["metrics"] == settings["metrics"]
