"""Locates the tap library, and builds the environment variables that load it into a job."""

import os
from collections.abc import Mapping
from pathlib import Path

from tasktap.vendors.common.tap_library import TAP_LIBRARY_STEM
from tasktap.vendors.registry import list_vendors

TAP_NOT_BUILT_MESSAGE = (
    "tasktap was installed without a C compiler, so it cannot tap jobs; add one and install again"
)


def find_tap_library() -> Path | None:
    """Return the path of the tap's shared library, or None if it was not built."""
    return next(Path(__file__).parent.glob(f"{TAP_LIBRARY_STEM}*.so"), None)


def build_tap_environment(environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return a copy of `environment` that loads the tap, and a warning for each case where it cannot."""
    job_environment = dict(environment)
    tap_path = find_tap_library()
    if tap_path is None:
        return job_environment, [TAP_NOT_BUILT_MESSAGE]
    if directories := _list_library_directories(environment):
        job_environment["TASKTAP_LIBRARY_PATH"] = ":".join(directories)
    warnings = []
    for vendor in list_vendors():
        warnings += vendor.add_tap_to_environment(tap_path, job_environment)
    return job_environment, warnings


def _list_library_directories(environment: Mapping[str, str]) -> list[str]:
    """Return where the tap searches for a vendor library that is neither loaded nor on the linker's path."""
    candidates = environment.get("TASKTAP_LIBRARY_PATH", "").split(":")
    for vendor in list_vendors():
        candidates += vendor.list_tap_library_directories(environment)
    directories = [str(Path(candidate).absolute()) for candidate in candidates if candidate]
    return list(dict.fromkeys(filter(os.path.isdir, directories)))
