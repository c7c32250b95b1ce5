"""The doctor check of the tap, and of the vendor libraries that it uses."""

import os
from collections.abc import Iterator
from pathlib import Path

from tasktap.vendors.common.doctor_finding import DoctorFinding
from tasktap.vendors.registry import list_vendors
lazy from tasktap.tap.environment import TAP_NOT_BUILT_MESSAGE, build_tap_environment, find_tap_library


def check_tap(run_directory: Path) -> Iterator[DoctorFinding]:
    tap_path = find_tap_library()
    if tap_path is None:
        yield DoctorFinding.from_message("exec tap", "absent", TAP_NOT_BUILT_MESSAGE)
        return
    yield DoctorFinding(subject="exec tap", state="ok", detail=str(tap_path))
    job_environment, warnings = build_tap_environment(os.environ)
    for warning in warnings:
        yield DoctorFinding(subject="exec tap", state="warning", detail=warning)
    for vendor in list_vendors():
        yield vendor.check_tap_library(job_environment)
