"""A third vendor, added as one module, takes effect everywhere."""

import sys
from pathlib import Path
from unittest import mock

import pytest
from fakes.health import FakeHost

from tasktap import Kind, TasktapError, vendors
from tasktap.schemas.endpoints import Endpoint
from tasktap.schemas.settings import Settings
from tasktap.scripts.doctor import tap_checks
from tasktap.scripts.doctor.checks import get_checks_by_subject
from tasktap.sources.feed.handshake import plan_feed, plan_feed_connection
from tasktap.sources.kernel_classifier import DEFAULT_KERNEL_CLASSIFIER
from tasktap.supervisor.accelerator_resource import AcceleratorResource
from tasktap.supervisor.team_registry import create_team_registry
from tasktap.tap import environment
from tasktap.vendors.ascend import devices as ascend_devices
from tasktap.vendors.common.probe import LibraryMissingError, ProbeEventBuffer
from tasktap.vendors.nvidia import doctor_checks as nvidia_checks
from tasktap.vendors.registry import check_endpoints, list_device_schemes, list_vendors
from tasktap.workers.monitor.discovery import discover_endpoints
from tasktap.workers.monitor.main import get_probe_class

TAP_PATH = Path("/opt/libtasktap.so")
VENDOR_SOURCE = """
from tasktap.schemas.endpoints import EndpointReading
from tasktap.vendors.base import Vendor
from tasktap.vendors.common.doctor_finding import DoctorFinding
from tasktap.vendors.common.probe import EndpointProbe


class ExampleProbe(EndpointProbe):
    def __init__(self, address, sysfs, event_buffer):
        self._address = address

    def read(self, read_counters):
        return EndpointReading(detail=f"device {self._address} is healthy")


def check_example_driver(run_directory):
    yield DoctorFinding(subject="Example driver", state="ok", detail="version 1")


class ExampleVendor(Vendor):
    tap_source = "example-tracer"
    platform = "example"
    endpoint_schemes = ("example-smi",)
    profiler_process_names = ("example-prof",)

    def list_devices(self, sysfs):
        return dict(enumerate(sorted(path.name for path in sysfs.glob("bus/pci/drivers/example/*:*"))))

    def get_probe_class(self, scheme):
        return ExampleProbe

    def list_tap_library_directories(self, environment):
        return [environment.get("EXAMPLE_HOME", "/opt/example")]

    def add_tap_to_environment(self, tap_path, job_environment):
        job_environment["EXAMPLE_TOOL_LIBRARY"] = str(tap_path)
        return ["example warning"]

    def check_tap_library(self, job_environment):
        detail = job_environment["EXAMPLE_TOOL_LIBRARY"]
        return DoctorFinding(subject="Example tracer", state="ok", detail=detail)

    def get_doctor_checks(self):
        return {"Example driver": check_example_driver}

    def is_communication_kernel(self, name):
        return name.startswith("exccl_")


VENDOR = ExampleVendor()
"""


@pytest.fixture(autouse=True)
def add_example_vendor(tmp_path, monkeypatch):
    module_directory = tmp_path / "vendors"
    module_directory.mkdir()
    (module_directory / "example.py").write_text(VENDOR_SOURCE)
    monkeypatch.setattr(vendors, "__path__", [*vendors.__path__, str(module_directory)])
    for module in (environment, tap_checks):
        monkeypatch.setattr(module, "find_tap_library", lambda: TAP_PATH)
    # Hide this host's real devices and libraries.
    monkeypatch.setattr(ascend_devices, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(ascend_devices, "load_dcmi_library", mock.Mock(side_effect=LibraryMissingError))
    monkeypatch.setattr(nvidia_checks, "CUPTI_LIBRARY_NAMES", ())
    list_vendors.cache_clear()
    yield
    list_vendors.cache_clear()
    sys.modules.pop("tasktap.vendors.example", None)
    vars(vendors).pop("example", None)


@pytest.fixture
def sysfs(tmp_path):
    """A sysfs tree with two of the vendor's devices, each next to a network adapter."""
    host = FakeHost(tmp_path, 2, [])
    for address in ("0000:13:00.0", "0000:23:00.0"):
        host.add_symlink(f"bus/pci/drivers/example/{address}", host.sysfs / "bus/pci/devices" / address)
    return host.sysfs


def test_new_vendor_sets_tap_environment(tmp_path):
    job_environment, warnings = environment.build_tap_environment({"EXAMPLE_HOME": str(tmp_path)})
    assert job_environment["EXAMPLE_TOOL_LIBRARY"] == str(TAP_PATH)
    assert job_environment["CUDA_INJECTION64_PATH"] == str(TAP_PATH)
    assert str(tmp_path) in job_environment["TASKTAP_LIBRARY_PATH"].split(":")
    assert warnings == ["example warning"]


def test_new_vendor_endpoints_are_discovered_and_probed(sysfs):
    endpoints, is_complete = discover_endpoints(sysfs)
    device_by_name = {endpoint.name: endpoint.resolve_device(list_device_schemes()) for endpoint in endpoints}
    assert is_complete
    assert device_by_name == {
        name: device
        for device in (0, 1)
        for name in (
            f"example-smi:{device}",
            f"net:eth{device}",
            f"rdma:mlx5_{device}/1",
            f"verbs:mlx5_{device}",
        )
    }
    probe = get_probe_class("example-smi")("1", sysfs, ProbeEventBuffer())
    assert probe.read(read_counters=True).detail == "device 1 is healthy"


@pytest.mark.parametrize("name", ["example-smi:first", "example-smi:01", "example-smi", "other-smi:0"])
def test_invalid_endpoint_error_lists_new_vendor_scheme(name):
    with pytest.raises(TasktapError, match=r"dcmi-net:N, example-smi:N, nvml:N or nvlink:N$"):
        check_endpoints([Endpoint(name)])


def test_new_vendor_has_doctor_findings(tmp_path):
    checks = get_checks_by_subject()
    detail_by_subject = {
        finding.subject: finding.detail
        for subject in ("Example driver", "exec tap")
        for finding in checks[subject](tmp_path)
    }
    assert detail_by_subject["Example driver"] == "version 1"
    assert detail_by_subject["Example tracer"] == str(TAP_PATH)


@pytest.mark.parametrize(
    ("source", "kernel_name", "expected_kind"),
    [
        (b"example-tracer", "exccl_ring", Kind.COMMUNICATION),
        (b"example-tracer", "ncclDevKernel_Generic", Kind.COMPUTE),
        (b"cupti", "exccl_ring", Kind.COMPUTE),
    ],
)
def test_new_vendor_classifies_only_its_own_kernels(source, kernel_name, expected_kind):
    plan = plan_feed_connection(b"tasktap-feed=1\0device=0\0source=" + source, 1)
    assert DEFAULT_KERNEL_CLASSIFIER.classify_kernel(kernel_name, plan.reader.platform) is expected_kind


def test_new_vendor_numbers_feed_device_by_pci_address(sysfs):
    handshake = b"tasktap-feed=1\0device=0\0source=example-tracer\0pci=0000:23:00.0"
    assert plan_feed_connection(handshake, 1, sysfs=sysfs).device == 1


def test_new_vendor_devices_under_sysfs_setting_form_world_team(sysfs):
    registry = create_team_registry(
        [plan_feed()], Settings(sysfs=str(sysfs)), lambda event: None, AcceleratorResource("feed", "feed")
    )
    (world_team,) = registry.list_teams()
    assert world_team.devices == (0, 1)
