"""Ascend NPUs: mspti for the tap, DCMI for health, and the driver's library for the source `ascend`."""

from collections.abc import Mapping
from pathlib import Path
from typing import override

from tasktap.vendors.ascend.mspti import MSPTI_LIBRARY_NAME, find_mspti_library
from tasktap.vendors.base import DeviceQueryResult, PciAddresses, Vendor
from tasktap.vendors.common.tap_library import add_tap_to_preload
lazy from tasktap.vendors.ascend.devices import (
    list_device_node_numbers,
    list_registered_devices,
    query_dcmi_devices,
)
lazy from tasktap.vendors.ascend.doctor_checks import check_ascend_driver, check_dcmi, check_mspti_library
lazy from tasktap.vendors.ascend.kernel_names import HCCL_PREFIXES
lazy from tasktap.vendors.ascend.probes import NpuHealthProbe, NpuNetworkProbe
lazy from tasktap.vendors.common.doctor_finding import DoctorCheck, DoctorFinding
lazy from tasktap.vendors.common.probe import EndpointProbe


class AscendVendor(Vendor):
    tap_source = "mspti"
    needs_exclusive_device = True
    platform = "ascend"
    mixed_kernel_types = ("MIX_AIC", "MIX_AIV")
    endpoint_schemes = ("dcmi", "dcmi-net")
    profiler_process_names = ("msprof", "msopprof")

    @override
    def list_devices(self, sysfs: Path) -> PciAddresses:
        return list_registered_devices(sysfs)

    @override
    def list_visible_devices(self, sysfs: Path) -> list[int]:
        return list_device_node_numbers()

    @override
    def query_devices(self, sysfs: Path) -> DeviceQueryResult:
        return query_dcmi_devices(sysfs)

    @override
    def get_probe_class(self, scheme: str) -> type[EndpointProbe]:
        return {"dcmi": NpuHealthProbe, "dcmi-net": NpuNetworkProbe}[scheme]

    @override
    def list_tap_library_directories(self, environment: Mapping[str, str]) -> list[str]:
        ascend_home = environment.get("ASCEND_HOME_PATH") or "/usr/local/Ascend/ascend-toolkit/latest"
        return [f"{ascend_home}/lib64", f"{ascend_home}/tools/mspti/lib64"]

    @override
    def add_tap_to_environment(self, tap_path: Path, job_environment: dict[str, str]) -> list[str]:
        # LD_PRELOAD affects every program that the job runs, so it is set only on Ascend hosts.
        if not find_mspti_library(job_environment):
            if "ASCEND_HOME_PATH" in job_environment:
                return ["there is no libmspti.so, so Ascend work is not tapped; see TASKTAP_LIBRARY_PATH"]
            return []
        if ":" in str(tap_path):
            return [f"LD_PRELOAD cannot contain the colon in {tap_path}, so Ascend work is not tapped"]
        # The tap interposes `msptiSubscribe`.
        add_tap_to_preload(tap_path, job_environment, interposed_library=MSPTI_LIBRARY_NAME)
        return []

    @override
    def check_tap_library(self, job_environment: Mapping[str, str]) -> DoctorFinding:
        return check_mspti_library(job_environment)

    @override
    def get_doctor_checks(self) -> dict[str, DoctorCheck]:
        return {"Ascend driver": check_ascend_driver, "DCMI": check_dcmi}

    @override
    def is_communication_kernel(self, name: str) -> bool:
        return name.lower().startswith(HCCL_PREFIXES)


VENDOR = AscendVendor()
