"""The list of doctor checks. To add one, write a generator of findings and add it to `get_checks_by_subject`.

A check must not start a device's log or subscribe to a vendor's tracing, which a profiler may be using.
Each check runs in its own process, so the check modules import their dependencies lazily.
"""

from tasktap.scripts.doctor.host_checks import check_compiled_code, check_memory, check_profilers
from tasktap.scripts.doctor.rdma_checks import check_rdma
from tasktap.scripts.doctor.supervisor_checks import check_run_directory
from tasktap.scripts.doctor.tap_checks import check_tap
from tasktap.vendors.common.doctor_finding import DoctorCheck
from tasktap.vendors.registry import list_vendors


def get_checks_by_subject() -> dict[str, DoctorCheck]:
    """Return the checks in the order in which their findings are printed."""
    vendor_checks: dict[str, DoctorCheck] = {}
    for vendor in list_vendors():
        vendor_checks |= vendor.get_doctor_checks()
    return {
        "run directory": check_run_directory,
        "memory": check_memory,
        "compiled code": check_compiled_code,
        **vendor_checks,
        "exec tap": check_tap,
        "RDMA": check_rdma,
        "profilers": check_profilers,
    }
