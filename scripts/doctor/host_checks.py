"""Doctor checks of memory, the compiled-code cache and other profilers."""

import errno
import math
import os
from collections.abc import Iterator
from pathlib import Path

lazy import psutil

from tasktap.schemas.limits import MIB
from tasktap.vendors.common.doctor_finding import DoctorFinding
from tasktap.vendors.registry import list_vendors
lazy from tasktap.jit.compiler import get_cache_status
lazy from tasktap.shm.memory import create_shared_memory_file
lazy from tasktap.util.available_memory import get_available_memory_bytes

LOW_MEMORY_BYTES = 512 * MIB
_MAX_LISTED_PROFILERS = 16
_SHARED_MEMORY_ADVICE_BY_ERRNO = {
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
    errno.ENFILE: "raise the system's limit on open files (fs.file-max)",
    errno.ENOMEM: "free memory, or raise the container's memory limit",
    errno.EFBIG: "raise the limit on file size (ulimit -f)",
}
_DEFAULT_SHARED_MEMORY_ADVICE = "use glibc 2.27 or later, and allow memfd_create in any seccomp profile"


def check_memory(run_directory: Path) -> Iterator[DoctorFinding]:
    try:
        os.close(create_shared_memory_file("doctor", MIB))
    except Exception as error:  # A C library without memfd_create causes an AttributeError.
        detail = f"cannot create shared memory: {error}"
        advice = _SHARED_MEMORY_ADVICE_BY_ERRNO.get(getattr(error, "errno", 0), _DEFAULT_SHARED_MEMORY_ADVICE)
        yield DoctorFinding(subject="memory", state="problem", detail=detail, advice=advice)
        return
    free_bytes = get_available_memory_bytes()
    detail = "shared memory works" if math.isinf(free_bytes) else f"{int(free_bytes) // MIB:,} MiB free"
    if free_bytes < LOW_MEMORY_BYTES:
        advice = "free memory, raise the memory limit or lower --history-mb"
        yield DoctorFinding(subject="memory", state="warning", detail=detail, advice=advice)
    else:
        yield DoctorFinding(subject="memory", state="ok", detail=detail)


def check_compiled_code(run_directory: Path) -> Iterator[DoctorFinding]:
    subject = "compiled code"
    # This module imports the kernels of both the producer and the assembler.
    match get_cache_status("tasktap.workers.kernel_warmup"):
        case None:
            advice = "set NUMBA_CACHE_DIR to a writable directory"
            yield DoctorFinding(
                subject=subject, state="problem", detail="no cache directory is writable", advice=advice
            )
        case cache_directory, True:
            yield DoctorFinding(subject=subject, state="ok", detail=f"cached in {cache_directory}")
        case cache_directory, _:
            advice = "the first run compiles it; `tasktap demo --seconds 1` does that now"
            yield DoctorFinding(
                subject=subject, state="absent", detail=f"not yet in {cache_directory}", advice=advice
            )


def check_profilers(run_directory: Path) -> Iterator[DoctorFinding]:
    process_names = [name for vendor in list_vendors() for name in vendor.profiler_process_names]
    profilers = [
        f"{process.info['name']} (pid {process.pid})"
        for process in psutil.process_iter(["name"])
        if process.info["name"] in process_names
    ]
    if profilers:
        detail = ", ".join(profilers[:_MAX_LISTED_PROFILERS])
        advice = "a device allows one profiler at a time; `tasktap pause` releases Ascend devices"
        yield DoctorFinding(subject="profilers", state="busy", detail=detail, advice=advice)
    else:
        detail = f"none of {', '.join(process_names)} is running"
        yield DoctorFinding(subject="profilers", state="ok", detail=detail)
