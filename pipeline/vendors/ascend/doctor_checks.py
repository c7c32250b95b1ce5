"""Doctor checks of the Ascend driver, DCMI and mspti."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from tasktap.schemas.errors import TasktapError
from tasktap.vendors.common.doctor_finding import DoctorFinding, FindingState
from tasktap.vendors.common.sysfs import DEFAULT_SYSFS_PATH
lazy from tasktap.vendors.ascend import hal
lazy from tasktap.vendors.ascend.chips import PARTIAL_LOG_CHIPS, PARTIAL_LOG_DETAIL, check_chip_support
lazy from tasktap.vendors.ascend.devices import list_registered_devices
lazy from tasktap.vendors.ascend.libraries import (
    CONTAINER_ADVICE,
    DeviceLockoutError,
    has_device_nodes,
)
lazy from tasktap.vendors.ascend.mspti import find_mspti_library
lazy from tasktap.vendors.ascend.probes import load_dcmi_library
lazy from tasktap.vendors.common.probe import LibraryMissingError

_NPU_SMI_ADVICE = "see `npu-smi info`"


def check_ascend_driver(run_directory: Path) -> Iterator[DoctorFinding]:
    subject = "Ascend driver"
    try:
        driver = hal.load_hal()
    except DeviceLockoutError as error:  # Only a warning, because `tasktap exec` works in a job's container.
        yield DoctorFinding.from_message(subject, "warning", error)
        return
    except TasktapError as error:
        yield DoctorFinding.from_message(subject, "problem" if has_device_nodes() else "absent", error)
        return
    devices = driver.list_devices()
    if not devices:
        yield DoctorFinding(
            subject=subject, state="warning", detail="it lists no device", advice=CONTAINER_ADVICE
        )
        return
    detail = f"devices {', '.join(map(str, devices))}"
    advice = "`tasktap run ascend` reads them; only a run can detect that a profiler is using one"
    yield DoctorFinding(subject=subject, state="ok", detail=detail, advice=advice)
    for device in devices:
        yield _check_chip(driver, device)


def _check_chip(driver: hal.AscendHal, device: int) -> DoctorFinding:
    subject = f"Ascend {device}"
    try:
        chip = driver.get_chip(device)
        model = check_chip_support(device, chip)
    except hal.DriverError as error:
        return DoctorFinding(subject=subject, state="problem", detail=str(error), advice=_NPU_SMI_ADVICE)
    except TasktapError as error:
        advice = "profile with msprof, and read its capture"
        return DoctorFinding(subject=subject, state="warning", detail=str(error), advice=advice)
    if chip in PARTIAL_LOG_CHIPS:
        return DoctorFinding.from_message(subject, "warning", f"{model}: {PARTIAL_LOG_DETAIL}")
    return DoctorFinding(subject=subject, state="ok", detail=model)


def check_dcmi(run_directory: Path) -> Iterator[DoctorFinding]:
    try:
        devices, card_error = load_dcmi_library().list_devices()
        device_list = ", ".join(map(str, devices)) or "none"
        yield DoctorFinding(subject="DCMI", state="ok", detail=f"devices {device_list}")
        if card_error:
            raise card_error
    except DeviceLockoutError as error:
        yield DoctorFinding.from_message("DCMI", "warning", error)
    except LibraryMissingError as error:
        state: FindingState = "warning" if list_registered_devices(DEFAULT_SYSFS_PATH) else "absent"
        yield DoctorFinding.from_message("DCMI", state, error)
    except TasktapError as error:
        yield DoctorFinding(subject="DCMI", state="warning", detail=str(error), advice=_NPU_SMI_ADVICE)


def check_mspti_library(job_environment: Mapping[str, str]) -> DoctorFinding:
    """Locate libmspti.so without loading it, because it initializes itself when it is loaded."""
    if library_path := find_mspti_library(job_environment):
        return DoctorFinding(subject="mspti", state="ok", detail=str(library_path))
    advice = "for Ascend jobs, source CANN's set_env.sh or add its directory to TASKTAP_LIBRARY_PATH"
    return DoctorFinding(subject="mspti", state="absent", detail="there is no libmspti.so", advice=advice)
