"""NVML faults and NVLink states. The tests share one run, and use different GPUs."""

import pynvml
import pytest
from fakes.health import FakeHost

from support.monitor_harness import start_monitored_run


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    host = FakeHost(tmp_path_factory.mktemp("host"), 4, ["nvml"])
    host.set_value("nvmlDeviceGetHandleByPciBusId_v2", 1, pynvml.NVML_ERROR_GPU_IS_LOST)
    host.set_value("field_error", 2, pynvml.NVML_ERROR_RESET_REQUIRED)
    host.set_value("inactive_link_state", 3, pynvml.NVML_NVLINK_STATE_SLEEP)
    host.set_value("links_down", 3, 0b100)
    return host


@pytest.fixture(scope="module")
def run(host, tmp_path_factory):
    with start_monitored_run(host, tmp_path_factory.mktemp("run") / "run") as run:
        yield run


def test_gpu_probe_reports_faults_from_field_errors_and_at_startup(host, run):
    assert run.wait_for_state("nvml:1", "faulty").detail == "the GPU is lost"
    assert run.wait_for_state("nvml:2", "faulty").detail == "the GPU requires a reset"
    assert run.wait_for_event("nvml:1", "unhealthy").severity == "critical"
    run.wait_for_state("nvlink:2", "unknown")  # Not "unused", which would mean that it has no NVLink.

    host.set_value("nvmlDeviceGetHandleByPciBusId_v2", 1, 0)
    run.wait_for_event("nvml:1", "healthy")
    host.emit_events("nvml", 1, "8 48")
    run.wait_for_event("nvml:1", "fault", "Xid 48")

    for setting, value, expected_state, expected_detail in [
        ("field_error", pynvml.NVML_ERROR_GPU_IS_LOST, "faulty", "the GPU is lost"),
        ("field_error", pynvml.NVML_ERROR_UNKNOWN, "unknown", "NVML: Unknown Error"),
        ("recovery_action", 2, "faulty", "the GPU requires a reboot of the node"),
    ]:
        run.wait_for_state("nvml:0", "ok")
        host.set_value(setting, 0, value)
        assert run.wait_for_state("nvml:0", expected_state).detail == expected_detail
        host.set_value(setting, 0, 0)


def test_nvlink_probe_reports_a_sleeping_link_as_up_and_a_disabled_link_as_down(host, run):
    assert run.wait_for_state("nvlink:3", "up").detail == "18 of 18 links"
    host.set_value("inactive_link_state", 3, pynvml.NVML_NVLINK_STATE_ACTIVE_TRAFFIC_DISABLED)
    assert run.wait_for_event("nvlink:3", "link_down").detail == "links down: 2"
