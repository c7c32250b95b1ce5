"""Adding and removing endpoints, and a real veth link."""

import contextlib
import os
import shutil
import signal
import subprocess

import psutil
import pytest
from fakes.health import FakeHost, write_file_atomically

import tasktap

from support.cli_processes import (
    TASKTAP_EXECUTABLE,
    get_process_status,
    run_tasktap,
    signal_child,
    wait_until,
)
from support.monitor_harness import observe_run, start_monitored_run


def test_monitor_starts_and_stops_with_its_endpoints(tmp_path, run_directory):
    host = FakeHost(tmp_path, 1, ["dcmi"])
    host.set_value("is_950", 0, 1)
    with start_monitored_run(host, run_directory, "", "--no-discover-endpoints") as run:
        assert run.get_monitor_names() == set()
        assert (
            run_tasktap("endpoint", "add", "net:eth0", "--device=0", "--dir", run_directory).returncode == 0
        )
        tasktap.add_endpoint("dcmi:0", directory=run_directory)
        run.wait_for_state("dcmi:0", "ok")
        wait_until(lambda: host.count_calls(0, "dcmi_get_device_health"))

        assert tasktap.remove_endpoints("dcmi:0", directory=run_directory) == ["dcmi:0"]
        call_count = host.count_calls(0, "dcmi_get_device_health")
        for errors in (1, 2):  # Counter reads are ten polls apart.
            write_file_atomically(host.sysfs / "class/net/eth0/statistics/rx_errors", errors)
            wait_until(lambda errors=errors: run.get_statuses()["net:eth0"].errors == errors)
        assert host.count_calls(0, "dcmi_get_device_health") == call_count

        tasktap.add_endpoint("dcmi:0", directory=run_directory)
        run.wait_for_state("dcmi:0", "ok")
        host.emit_events("faults", 0, "7 1 2")
        run.wait_for_event("dcmi:0", "fault", "0x00000007")
        host.set_value("dcmi_get_device_health", 0, "hang")
        call_count = host.count_calls(0, "dcmi_get_device_health")
        wait_until(
            lambda: (
                run.get_statuses()["dcmi:0"].state == "unknown"
                or host.count_calls(0, "dcmi_get_device_health") > call_count
            )
        )
        tasktap.remove_endpoints("dcmi:0", directory=run_directory)

        for call, arguments, expected_error in [
            (tasktap.add_endpoint, ("net:../../x", 0), "is not an endpoint"),
            (tasktap.add_endpoint, ("net:eth1", None), "needs a device"),
            (tasktap.add_endpoint, ("nvml:1", 2), "belongs to device 1"),
            (tasktap.add_endpoint, ("net:eth0", 1), "remove it first"),
            (tasktap.remove_endpoints, ("net:eth1", None), "is not being watched"),
        ]:
            with pytest.raises(tasktap.TasktapError, match=expected_error):
                call(*arguments, run_directory)
        for index in range(63):
            tasktap.add_endpoint(f"net:absent{index}", 0, run_directory)
        with pytest.raises(tasktap.TasktapError, match="64 endpoints already"):
            tasktap.add_endpoint("net:more", 0, run_directory)
        assert run.wait_for_event("net:absent62", "link_down").detail == "there is no such device"

        pid = get_process_status(run_directory, "monitor-0").pid
        assert run_tasktap("endpoint", "remove", "--device=0", "--dir", run_directory).returncode == 0
        assert (run.get_monitor_names(), run.get_statuses()) == (set(), {})
        wait_until(lambda: not psutil.pid_exists(pid))
        tasktap.add_endpoint("net:eth0", 0, run_directory)
        run.wait_for_state("net:eth0", "up")


def test_network_probe_follows_a_veth_link_down_and_up(run_directory):
    setup_script = "mount -t sysfs sysfs /sys && ip link add name near type veth peer name far"
    setup_script += " && ip link set near up && ip link set far up"
    unshare_prefix = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("unshare, nsenter or ip is not installed")
    trial_result = subprocess.run([*unshare_prefix, setup_script], capture_output=True, text=True)
    if trial_result.returncode:
        pytest.skip(f"cannot make a veth link in a network namespace: {trial_result.stderr.strip()}")
    command = [
        TASKTAP_EXECUTABLE,
        "run",
        "--dir",
        run_directory,
        "--endpoint-poll-ms=20",
        "--no-discover-endpoints",
    ]
    with (
        subprocess.Popen(
            [*unshare_prefix, f'{setup_script} && exec "$@"', "sh", *command],
            stderr=subprocess.PIPE,
            text=True,
        ) as process,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(process.kill)
        run = stack.enter_context(observe_run(run_directory, process))

        def set_links(*changes):
            nsenter_prefix = [
                "nsenter",
                f"--target={process.pid}",
                "--user",
                "--net",
                "--preserve-credentials",
            ]
            script = "".join(f"link set {change}\n" for change in changes)
            subprocess.run([*nsenter_prefix, "ip", "-batch", "-"], input=script, text=True, check=True)

        tasktap.add_endpoint("net:near", 0, run_directory)
        initial_flap_count = run.wait_for_state("net:near", "up").flaps
        set_links("far down")
        assert run.wait_for_state("net:near", "down").detail == "no carrier"
        set_links("far up")
        run.wait_for_state("net:near", "up")
        set_links("near down")
        wait_until(lambda: run.get_statuses()["net:near"].detail == "switched off")
        set_links("near up")
        assert run.wait_for_state("net:near", "up").flaps == initial_flap_count + 2

        pid = signal_child(run_directory, "monitor-0", signal.SIGSTOP)
        set_links(*["far down", "far up"] * 5)  # All between two polls.
        os.kill(pid, signal.SIGCONT)
        run.wait_for_event("net:near", "link_flapping")
        run.wait_for_status("net:near", state="up", flaps=initial_flap_count + 7)
    changes = run.get_events("net:near", "link_down", "link_up")
    assert [event.kind for event in changes[:4]] == ["link_down", "link_up"] * 2
    assert changes[-1].kind == "link_up"
