"""NVIDIA GPUs: CUPTI for the tap, and NVML for health."""

import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import override

from tasktap.vendors.base import PciAddresses, Vendor
from tasktap.vendors.common.tap_library import TAP_LIBRARY_STEM
lazy from tasktap.vendors.common.doctor_finding import DoctorCheck, DoctorFinding
lazy from tasktap.vendors.common.probe import EndpointProbe
lazy from tasktap.vendors.nvidia.devices import list_gpu_pci_addresses
lazy from tasktap.vendors.nvidia.doctor_checks import check_cupti_library, check_nvidia_driver
lazy from tasktap.vendors.nvidia.kernel_names import is_gpu_communication_kernel
lazy from tasktap.vendors.nvidia.probes import GpuHealthProbe, NvLinkProbe

_INJECTION_VARIABLE = "CUDA_INJECTION64_PATH"


class NvidiaVendor(Vendor):
    tap_source = "cupti"
    platform = "gpu"
    endpoint_schemes = ("nvml", "nvlink")
    profiler_process_names = ("nsys", "ncu", "nvprof")

    @override
    def list_devices(self, sysfs: Path) -> PciAddresses:
        return dict(enumerate(list_gpu_pci_addresses(sysfs)))

    @override
    def get_probe_class(self, scheme: str) -> type[EndpointProbe]:
        return {"nvml": GpuHealthProbe, "nvlink": NvLinkProbe}[scheme]

    @override
    def list_tap_library_directories(self, environment: Mapping[str, str]) -> list[str]:
        cuda_home = environment.get("CUDA_HOME") or "/usr/local/cuda"
        wheel_directory = f"{sysconfig.get_path('platlib')}/nvidia"
        return [
            f"{cuda_home}/extras/CUPTI/lib64",
            f"{cuda_home}/lib64",
            f"{wheel_directory}/cu13/lib",
            f"{wheel_directory}/cuda_cupti/lib",
        ]

    @override
    def add_tap_to_environment(self, tap_path: Path, job_environment: dict[str, str]) -> list[str]:
        injected_library = job_environment.get(_INJECTION_VARIABLE, "")
        if injected_library not in ("", "none") and TAP_LIBRARY_STEM not in injected_library:
            return [f"{_INJECTION_VARIABLE} already names {injected_library}, so CUDA work is not tapped"]
        job_environment[_INJECTION_VARIABLE] = str(tap_path)
        return []

    @override
    def check_tap_library(self, job_environment: Mapping[str, str]) -> DoctorFinding:
        return check_cupti_library(job_environment)

    @override
    def get_doctor_checks(self) -> dict[str, DoctorCheck]:
        return {"NVIDIA driver": check_nvidia_driver}

    @override
    def is_communication_kernel(self, name: str) -> bool:
        return is_gpu_communication_kernel(name)


VENDOR = NvidiaVendor()
