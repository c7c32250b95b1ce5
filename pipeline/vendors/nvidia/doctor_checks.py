"""Doctor checks of the NVIDIA driver and CUPTI."""

import contextlib
import ctypes
from collections.abc import Iterator, Mapping
from pathlib import Path

lazy import pynvml

from tasktap.vendors.common.doctor_finding import DoctorFinding
from tasktap.vendors.nvidia.devices import list_gpu_pci_addresses
lazy from tasktap.vendors.nvidia.probes import NVML_INSTALL_ADVICE

CUPTI_LIBRARY_NAMES = ("libcupti.so.13", "libcupti.so.12", "libcupti.so")  # The same list as in tap/cupti.c.
_DRIVER_SUBJECT = "NVIDIA driver"
_NVIDIA_SMI_ADVICE = "see `nvidia-smi`"


def check_nvidia_driver(run_directory: Path) -> Iterator[DoctorFinding]:
    try:
        pynvml.nvmlInit()
        gpu_count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        yield _describe_driver_error(error)
        return
    if not gpu_count:
        advice = "in a container, pass the GPUs in"
        yield DoctorFinding(subject=_DRIVER_SUBJECT, state="warning", detail="it lists no GPU", advice=advice)
        return
    detail = f"GPUs {', '.join(map(str, range(gpu_count)))}"
    advice = "`tasktap exec -- COMMAND` taps a job on them"
    yield DoctorFinding(subject=_DRIVER_SUBJECT, state="ok", detail=detail, advice=advice)
    for index in range(gpu_count):
        yield _check_gpu(index)


def _describe_driver_error(error: pynvml.NVMLError) -> DoctorFinding:
    if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        return DoctorFinding(
            subject=_DRIVER_SUBJECT,
            state="warning" if list_gpu_pci_addresses() else "absent",
            # nvidia-ml-py raises its error while it handles the dynamic linker's, which has the cause.
            detail=str(error.__context__ or error),
            advice=f"for NVIDIA GPUs, {NVML_INSTALL_ADVICE}",
        )
    if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        detail = "its kernel module is not loaded"
        return DoctorFinding(
            subject=_DRIVER_SUBJECT, state="absent", detail=detail, advice=_NVIDIA_SMI_ADVICE
        )
    return _describe_nvml_problem(_DRIVER_SUBJECT, error)


def _check_gpu(index: int) -> DoctorFinding:
    subject = f"GPU {index}"
    try:
        model = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        return _describe_nvml_problem(subject, error)
    return DoctorFinding(subject=subject, state="ok", detail=model)


def _describe_nvml_problem(subject: str, error: pynvml.NVMLError) -> DoctorFinding:
    detail = f"NVML returned {error.value} ({error})"
    return DoctorFinding(subject=subject, state="problem", detail=detail, advice=_NVIDIA_SMI_ADVICE)


def check_cupti_library(job_environment: Mapping[str, str]) -> DoctorFinding:
    """Load CUPTI from the linker's search path, or from the TASKTAP_LIBRARY_PATH of `job_environment`."""
    candidates = list(CUPTI_LIBRARY_NAMES)
    for directory in filter(None, job_environment.get("TASKTAP_LIBRARY_PATH", "").split(":")):
        candidates += [f"{directory}/{name}" for name in CUPTI_LIBRARY_NAMES]
    for candidate in candidates:
        with contextlib.suppress(OSError):
            ctypes.CDLL(candidate)
            return DoctorFinding(subject="CUPTI", state="ok", detail=candidate)
    advice = "PyTorch includes it; for other CUDA jobs, add its directory to TASKTAP_LIBRARY_PATH"
    return DoctorFinding(
        subject="CUPTI", state="absent", detail="no libcupti.so can be loaded", advice=advice
    )
