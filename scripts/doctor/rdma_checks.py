"""The doctor check of RDMA ports and libibverbs."""

from collections.abc import Iterator
from pathlib import Path

from tasktap.schemas.errors import TasktapError
from tasktap.vendors.common.doctor_finding import DoctorFinding
from tasktap.vendors.common.sysfs import DEFAULT_SYSFS_PATH
lazy from tasktap.workers.monitor.probes.verbs import load_verbs_library


def check_rdma(run_directory: Path) -> Iterator[DoctorFinding]:
    port_paths = sorted(DEFAULT_SYSFS_PATH.glob("class/infiniband/*/ports/*"))
    if port_paths:
        port_names = ", ".join(f"{path.parents[1].name}/{path.name}" for path in port_paths)
        yield DoctorFinding(subject="RDMA", state="ok", detail=f"ports {port_names}")
    else:
        yield DoctorFinding(subject="RDMA", state="absent", detail="this host has no RDMA port")
    try:
        load_verbs_library()
    except TasktapError as error:
        yield DoctorFinding.from_message("libibverbs", "absent", error)
    else:
        yield DoctorFinding(subject="libibverbs", state="ok", detail="adapter events can be monitored")
