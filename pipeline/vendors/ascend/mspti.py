"""Locates mspti, the tracing library that the tap uses in an Ascend job."""

import os
from collections.abc import Mapping
from pathlib import Path

from tasktap.vendors.common.tap_library import list_preloaded_libraries

MSPTI_LIBRARY_NAME = "libmspti.so"


def find_mspti_library(job_environment: Mapping[str, str]) -> Path | None:
    directories = [
        *job_environment.get("LD_LIBRARY_PATH", "").split(":"),
        *job_environment.get("TASKTAP_LIBRARY_PATH", "").split(":"),
    ]
    paths = [Path(directory, MSPTI_LIBRARY_NAME) for directory in directories if directory]
    paths += [
        Path(entry) for entry in list_preloaded_libraries(job_environment) if MSPTI_LIBRARY_NAME in entry
    ]
    return next(filter(os.path.exists, paths), None)
