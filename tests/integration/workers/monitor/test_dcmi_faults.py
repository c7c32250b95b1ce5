"""DCMI faults, and queries that fail, hang or crash. The tests share one run, and use different devices."""

import os
import signal

import pytest
from fakes.health import FakeHost

from support.cli_processes import get_process_status, signal_child, wait_until
from support.monitor_harness import start_monitored_run


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    host = FakeHost(tmp_path_factory.mktemp("host"), 3, ["dcmi"])
    host.set_value("dcmi_subscribe_fault_event", 1, -8002)
    return host


@pytest.fixture(scope="module")
def run(host, tmp_path_factory):
    with start_monitored_run(host, tmp_path_factory.mktemp("run") / "run", "", "--hang-seconds=2") as run:
        yield run


def test_failing_hanging_and_crashing_queries_affect_no_other_endpoint(host, run):
    wait_until(lambda: {"dcmi:1", "dcmi-net:1", "net:eth1"} <= run.get_statuses().keys())
    assert run.get_statuses()["rdma:mlx5_1/1"].device == 1
    assert run.wait_for_state("dcmi:1", "ok").detail.startswith("no fault events")
    for name, state in [("dcmi:0", "ok"), ("dcmi-net:0", "up"), ("rdma:mlx5_0/1", "up")]:
        run.wait_for_state(name, state)

    host.emit_events("faults", 0, "0x80E01801 3 1", "0x80E01801 3 0")
    fault = run.wait_for_event("dcmi:0", "fault")
    assert (fault.severity, fault.detail) == ("critical", "0x80E01801 HBM")
    assert bytes.fromhex(fault.context["raw"])[8:12] == (0x80E01801).to_bytes(4, "little")
    run.wait_for_event("dcmi:0", "fault_cleared", "0x80E01801")
    host.set_value("code", 0, "0x80E01801")
    host.set_value("health", 0, 2)
    assert run.wait_for_event("dcmi:0", "unhealthy").detail == "major alarm 0x80E01801"

    host.set_value("dcmi_get_device_health", 1, -8006)
    assert run.wait_for_event("dcmi:1", "query_failed").detail == "dcmi_get_device_health returned -8006"
    host.set_value("dcmi_get_device_health", 1, 0)
    run.wait_for_state("dcmi:1", "ok")

    host.set_value("dcmi_get_device_network_health", 0, "hang")
    run.wait_for_event("dcmi-net:0", "query_hung")
    host.write_port_files(0, state="1: DOWN")
    run.wait_for_event("rdma:mlx5_0/1", "link_down")
    host.set_value("network", 0, 3)
    host.set_value("dcmi_get_device_network_health", 0, 0)
    assert run.wait_for_event("dcmi-net:0", "link_down").detail == "unreachable"
    assert get_process_status(run.directory, "monitor-0").restarts == 0

    host.set_value("dcmi_get_device_health", 0, "crash")
    run.wait_for_event("dcmi:0", "query_crashed")
    host.write_port_files(0, state="4: ACTIVE")
    run.wait_for_event("rdma:mlx5_0/1", "link_up")
    host.set_value("dcmi_get_device_health", 0, 0)
    run.wait_for_state("dcmi:0", "faulty")

    signal_child(run.directory, "monitor-0", signal.SIGSTOP)
    host.write_port_files(0, **{"counters/symbol_error": 4})  # No monitor is polling now.
    os.kill(get_process_status(run.directory, "monitor-0").pid, signal.SIGKILL)
    assert run.wait_for_event("rdma:mlx5_0/1", "errors").count == 4
    assert len(run.get_events("dcmi:0", "unhealthy")) == len(run.get_events("dcmi-net:0", "link_down")) == 1
    assert get_process_status(run.directory, "monitor-1").restarts == 0


def test_network_probe_matches_the_vendor_exporter(host, run):
    run.wait_for_state("dcmi-net:2", "up")
    for result, expected_state in [(7, "down"), (6, "up"), (8, "down"), (0, "up"), (9, "down")]:
        host.set_value("network", 2, result)
        run.wait_for_state("dcmi-net:2", expected_state)
