"""Enumeration of the host's Ascend devices."""

import contextlib
from pathlib import Path

from tasktap.schemas.errors import TasktapError
from tasktap.vendors.ascend.libraries import DEVICE_DIRECTORY, DeviceLockoutError
from tasktap.vendors.base import DeviceQueryResult, PciAddresses
lazy from tasktap.vendors.ascend.probes import load_dcmi_library
lazy from tasktap.vendors.common.probe import EndpointUnsupportedError, LibraryMissingError


def list_registered_devices(sysfs: Path) -> PciAddresses:
    """Return the devices that the driver has registered, by logical id. sysfs lacks their PCI addresses."""
    device_count = len(list((sysfs / "class/devdrv-class").glob("davinci[0-9]*")))
    return dict.fromkeys(range(device_count))


def list_device_node_numbers() -> list[int]:
    """Return N for each /dev/davinciN. A container has the nodes of its own devices only."""
    suffixes = (path.name.removeprefix("davinci") for path in DEVICE_DIRECTORY.glob("davinci*"))
    return [int(suffix) for suffix in suffixes if suffix.isdigit()]


def query_dcmi_devices(sysfs: Path) -> DeviceQueryResult:
    """Return the devices in `sysfs` and those that DCMI lists, with the PCI addresses that DCMI reports."""
    pci_addresses = list_registered_devices(sysfs)
    try:
        arguments_by_device, card_error = load_dcmi_library().list_devices()
    except DeviceLockoutError, LibraryMissingError, EndpointUnsupportedError:
        return DeviceQueryResult(pci_addresses=pci_addresses, is_complete=True)
    except TasktapError:
        return DeviceQueryResult(pci_addresses=pci_addresses, is_complete=False)
    for device, arguments in arguments_by_device.items():
        pci_addresses[device] = None
        with contextlib.suppress(TasktapError):
            pci_addresses[device] = load_dcmi_library().get_pci_address(arguments)
    return DeviceQueryResult(pci_addresses=pci_addresses, is_complete=card_error is None)
