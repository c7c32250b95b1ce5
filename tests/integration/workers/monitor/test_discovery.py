"""Endpoint discovery on fake hosts, including hosts whose libraries fail."""

import contextlib
import ctypes

import pytest
from fakes.health import LIBRARY_FILE_NAMES, FakeHost

from tasktap.scripts.top.text_tables import render_event_line

from support.cli_processes import (
    find_free_port_pair,
    run_tasktap,
    wait_until,
)
from support.metrics_client import scrape_metrics
from support.monitor_harness import start_monitored_run


def test_discovered_gpu_host_reports_through_every_probe(tmp_path, run_directory):
    host = FakeHost(tmp_path, 3, ["nvml", "verbs"])
    host.add_interface("docker0")
    host.write_port_files(1, state="1: DOWN", phys_state="2: Polling")
    host.write_port_files(0, **{"counters/port_rcv_errors": "N/A (no PMA)", "counters/symbol_error": 900})
    host.set_value("nvmlDeviceGetHandleByPciBusId_v2", 2, 6)  # Not passed into this container.
    config = 'ignore_endpoints = ["*:eth2", "*:mlx5_2*"]\nendpoints = [{name = "net:eth1", device = 0}]'
    metrics_port = find_free_port_pair()
    with start_monitored_run(host, run_directory, config, f"--metrics=127.0.0.1:{metrics_port}") as run:
        run.wait_for_started_endpoints(12)
        assert {name: (status.device, status.state) for name, status in run.get_statuses().items()} == {
            **{f"nvml:{index}": (index, "ok") for index in (0, 1)},
            **{f"nvlink:{index}": (index, "up") for index in (0, 1)},
            **{f"verbs:mlx5_{index}": (index, "ok") for index in (0, 1)},
            "nvml:2": (2, "unused"),
            "nvlink:2": (2, "unused"),
            "rdma:mlx5_0/1": (0, "up"),
            "rdma:mlx5_1/1": (1, "unused"),
            "net:eth0": (0, "up"),
            "net:eth1": (0, "up"),
        }
        assert run.get_monitor_names() == {"monitor-0", "monitor-1", "monitor-2"}

        port = "rdma:mlx5_0/1"
        host.write_port_files(0, **{"counters/symbol_error": 907})
        assert run.wait_for_event(port, "errors").count == 7
        assert len(run.events) == 1  # Earlier errors and unused ports cause no event.
        host.write_port_files(0, phys_state="2: Polling", state="1: DOWN", **{"counters/link_downed": 1})
        down_event = run.wait_for_event(port, "link_down")
        assert (down_event.device, down_event.severity, down_event.context["state"]) == (
            0,
            "error",
            "1: DOWN",
        )
        host.write_port_files(
            0, rate="100 Gb/sec (1X NDR)", state="4: ACTIVE", **{"counters/symbol_error": 3}
        )
        assert run.wait_for_event(port, "speed_changed").detail == "from 400 to 100 Gb/s"
        assert run.wait_for_event(port, "counter_reset").context == {"before": 907, "symbol_error": 3}
        host.write_port_files(0, **{"counters/link_error_recovery": 255})
        assert run.wait_for_event(port, "counter_saturated").code == "link_error_recovery"
        assert (run.get_statuses()[port].flaps, run.get_statuses()[port].errors) == (1, 7 + 255)

        host.emit_events("verbs", 1, "10 1", "8 0")
        assert run.wait_for_event("verbs:mlx5_1", "fault", "PORT_ERR on port 1").severity == "error"
        assert run.wait_for_event("verbs:mlx5_1", "fault", "DEVICE_FATAL").severity == "critical"
        run.wait_for_event("verbs:mlx5_1", "query_recovered")

        host.set_value("double_bit", 0, 1)
        host.emit_events("nvml", 0, "2 0", "8 79", *["8 13"] * 10000)
        xid_event = run.wait_for_event("nvml:0", "fault", "Xid 79")
        assert (xid_event.severity, xid_event.context["eventData"]) == ("critical", 79)
        assert run.wait_for_event("nvml:0", "errors", "ecc_double_bit").severity == "critical"
        wait_until(lambda: run.get_statuses()["nvml:0"].errors == 10002)
        host.set_value("nvmlEventSetWait_v2", 1, 15)
        assert run.wait_for_event("nvml:1", "unhealthy").detail == "the GPU is lost"
        host.set_value("crc", 0, 5)
        assert run.wait_for_event("nvlink:0", "errors", "link2_crc_errors").count == 5
        for device in (0, 1):  # The fake's device 1 lacks the link state field.
            host.set_value("links_down", device, 0b1000)
            assert run.wait_for_event(f"nvlink:{device}", "link_down").detail == "links down: 3"

        wait_until(
            lambda: run.snapshot and sum(status.state == "down" for status in run.snapshot.endpoints) == 2
        )
        lines = [line.split() for line in run_tasktap("status", "--dir", run_directory).stdout.splitlines()]
        assert ["nvlink:1", "1", "down", "1", "0", "links", "down:", "3"] in lines
        expected_series = {
            'tasktap_link_up{device="0",endpoint="rdma:mlx5_0/1"} 1.0',
            'tasktap_link_up{device="1",endpoint="nvlink:1"} 0.0',
            'tasktap_link_flaps_total{device="0",endpoint="rdma:mlx5_0/1"} 1.0',
            'tasktap_endpoint_faulty{device="1",endpoint="nvml:1"} 1.0',
            'tasktap_endpoint_events_total{device="0",severity="critical"} 2.0',
        }
        page = scrape_metrics(
            metrics_port, lambda page: expected_series <= set(page.body.decode().splitlines())
        )
        assert b"rdma:mlx5_1/1" not in page.body
    assert render_event_line(0, down_event, 100).plain.endswith(
        "device 0: rdma:mlx5_0/1 link down: DOWN, Polling"
    )
    repeated_xids = [event for event in run.get_events("nvml:0") if event.code == "Xid 13"]
    assert sum(event.count for event in repeated_xids) == 10000
    assert len(repeated_xids) <= 7


@pytest.mark.parametrize("failing_call", ["dcmi_init", "dcmiv2_init", "dcmi_get_device_id_in_card"])
def test_discovery_reports_a_dcmi_error_and_recovers(tmp_path, run_directory, failing_call):
    host = FakeHost(tmp_path, 2, ["dcmi"])
    if failing_call == "dcmiv2_init":
        host.set_value("is_950", 0, 1)
    host.set_value(failing_call, 0, -8020)
    with start_monitored_run(host, run_directory) as run:
        assert run.wait_for_event("dcmi:0", "query_failed").detail == f"{failing_call} returned -8020"
        run.wait_for_state("rdma:mlx5_0/1", "up")
        host.set_value(failing_call, 0, 0)
        run.wait_for_state("dcmi:0", "ok")
        run.wait_for_state("dcmi:1", "ok")


def test_hung_dcmi_initialization_is_reported_on_its_devices(tmp_path, run_directory):
    host = FakeHost(tmp_path, 1, ["dcmi"])
    host.set_value("dcmi_init", 0, "hang")
    with start_monitored_run(host, run_directory, "", "--hang-seconds=2") as run:
        run.wait_for_event("dcmi:0", "query_hung")
        host.set_value("dcmi_init", 0, 0)
        run.wait_for_state("dcmi:0", "ok")
        run.wait_for_state("net:eth0", "up")


def test_adapters_move_to_the_nearest_device_once_dcmi_starts(tmp_path, run_directory):
    host = FakeHost(tmp_path, 2, ["dcmi"])
    for name in ("near", "fixed"):  # Both are behind the PCI switch of device 1.
        address = f"0000:25:0{len(name)}.0"
        host.add_interface(name, host.add_pci_function(f"pci0000:00/0000:00:02.0/0000:21:00.0/{address}"))
    host.set_value("dcmi_init", 0, -8020)
    with start_monitored_run(host, run_directory, 'endpoints = [{name = "net:fixed", device = 0}]') as run:
        assert run.wait_for_state("net:near", "up").device == 0
        host.set_value("dcmi_init", 0, 0)
        run.wait_for_status("net:near", device=1, state="up")
        assert run.get_statuses()["net:fixed"].device == 0


@pytest.mark.parametrize(
    ("library", "expected_advice"), [("nvml", "NVIDIA_VISIBLE_DEVICES"), ("dcmi", "LD_LIBRARY_PATH")]
)
def test_accelerator_without_its_library_reports_the_cause(tmp_path, run_directory, library, expected_advice):
    with contextlib.suppress(OSError):
        ctypes.CDLL(LIBRARY_FILE_NAMES[library])
        pytest.skip(f"{LIBRARY_FILE_NAMES[library]} is installed on this host")
    host = FakeHost(tmp_path, 1, [library])
    (host.state_directory / LIBRARY_FILE_NAMES[library]).unlink()
    (host.state_directory / LIBRARY_FILE_NAMES["verbs"]).write_text("not a library")
    with start_monitored_run(host, run_directory) as run:
        assert expected_advice in run.wait_for_event(f"{library}:0", "query_failed").detail
        assert "install rdma-core" in run.wait_for_state("verbs:mlx5_0", "unused").detail
        run.wait_for_state("net:eth0", "up")
