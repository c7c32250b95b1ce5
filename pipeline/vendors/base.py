"""The interface between tasktap and an accelerator vendor.

`tasktap exec` imports every vendor before it starts the job. A vendor's top-level module therefore imports
its probes, doctor checks and libraries lazily.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

lazy from tasktap.vendors.common.doctor_finding import DoctorCheck, DoctorFinding
lazy from tasktap.vendors.common.probe import EndpointProbe

# By the host's device number. An address is in the format of sysfs, or None if it is unknown.
type PciAddresses = dict[int, str | None]


class DeviceQueryResult(NamedTuple):
    pci_addresses: PciAddresses
    is_complete: bool  # False if the query failed in a way that a retry may resolve.


class Vendor(Protocol):
    """A vendor's module subclasses this, and assigns an instance to its `VENDOR` attribute."""

    tap_source: str  # The `source` field in the handshake of the vendor's tap: `vendor.source` in its C file.
    # If True, the tap needs the device's task log, so a channel that reads it from the driver releases it.
    needs_exclusive_device: bool = False
    # `is_communication_kernel` applies to every source of this platform, including the vendor's tap.
    # A PyTorch trace has the platform "gpu", which several vendors may share.
    platform: str
    # If a task's only subtask has one of these types, statistics use the duration of the subtask.
    mixed_kernel_types: tuple[str, ...] = ()
    endpoint_schemes: tuple[str, ...]  # Device N has the endpoint `SCHEME:N` for each of these.
    profiler_process_names: tuple[str, ...] = ()  # `doctor` reports running processes with these names.

    def list_devices(self, sysfs: Path) -> PciAddresses:
        """Return the host's devices. The supervisor calls this, so it must not load a vendor library."""

    def list_visible_devices(self, sysfs: Path) -> list[int]:
        """Return the devices that a feed's world team starts with. This must not load a vendor library."""
        return list(self.list_devices(sysfs))

    def query_devices(self, sysfs: Path) -> DeviceQueryResult:
        """Return the devices for endpoint discovery. It runs in a child process, and may hang or crash."""
        return DeviceQueryResult(pci_addresses=self.list_devices(sysfs), is_complete=True)

    def get_probe_class(self, scheme: str) -> type[EndpointProbe]:
        """Return the probe of `scheme`, which is one of `endpoint_schemes`."""

    def list_tap_library_directories(self, environment: Mapping[str, str]) -> list[str]:
        """Return the directories that may contain the vendor's tracing library. They need not exist."""

    def add_tap_to_environment(self, tap_path: Path, job_environment: dict[str, str]) -> list[str]:
        """Modify `job_environment` so that the job loads `tap_path`. Return warnings if it cannot.

        TASKTAP_LIBRARY_PATH already has the existing directories of `list_tap_library_directories`.
        """

    def check_tap_library(self, job_environment: Mapping[str, str]) -> DoctorFinding:
        """Report whether the tap would find the vendor's tracing library in `job_environment`."""

    def get_doctor_checks(self) -> dict[str, DoctorCheck]:
        """Return the vendor's other checks by subject. Each runs in its own process."""

    def is_communication_kernel(self, name: str) -> bool:
        """Return whether the kernel `name` belongs to a collective or to a communication library."""
