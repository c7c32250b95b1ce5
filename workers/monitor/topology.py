"""Finds the host's network adapters, and assigns each to the nearest accelerator on the PCI bus."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tasktap.schemas.endpoints import Endpoint
from tasktap.vendors.common.sysfs import read_sysfs_attribute

_PCI_ADDRESS_PATTERN = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class PciLocation(NamedTuple):
    path: tuple[str, ...]  # The components of its sysfs path, which include each bridge above it.
    numa_node: int  # -1 if unknown.


UNKNOWN_PCI_LOCATION = PciLocation(path=(), numa_node=-1)


def get_pci_location(device_path: Path) -> PciLocation:
    """Return the location of the PCI function of `device_path`, or UNKNOWN_PCI_LOCATION if it has none."""
    path = device_path.resolve()
    function_path = next(
        (ancestor for ancestor in (path, *path.parents) if _PCI_ADDRESS_PATTERN.fullmatch(ancestor.name)),
        None,
    )
    if not (function_path and device_path.exists()):
        return UNKNOWN_PCI_LOCATION
    try:
        return PciLocation(function_path.parts, int(read_sysfs_attribute(function_path / "numa_node")))
    except OSError, ValueError:
        return PciLocation(function_path.parts, -1)


def find_network_adapters(sysfs: Path) -> dict[PciLocation, list[str]]:
    """Return the endpoint names of each PCI function.

    Virtual interfaces are omitted, and so are SR-IOV virtual functions whose physical function is listed.
    """
    names_by_location: dict[PciLocation, list[str]] = {}
    for adapter in _list_directory(sysfs / "class/infiniband"):
        names = [f"rdma:{adapter.name}/{port.name}" for port in _list_directory(adapter / "ports")]
        names.append(f"verbs:{adapter.name}")
        names_by_location.setdefault(get_pci_location(adapter / "device"), []).extend(names)
    for interface in _list_directory(sysfs / "class/net"):
        location = get_pci_location(interface / "device")
        names_by_location.setdefault(location, []).append(f"net:{interface.name}")
    names_by_location.pop(UNKNOWN_PCI_LOCATION, None)
    return {
        location: names
        for location, names in names_by_location.items()
        if get_pci_location(Path(*location.path, "physfn")) not in names_by_location
    }


def assign_adapters_to_devices(
    endpoint_names_by_location: dict[PciLocation, list[str]], device_locations: dict[int, PciLocation]
) -> Iterator[Endpoint]:
    """Prefer the device with the most bridges in common, then the same NUMA node, then fewest adapters."""
    if not device_locations:
        return
    adapter_counts: Counter[int] = Counter()
    for adapter_location, names in sorted(endpoint_names_by_location.items()):
        *_, nearest_device = min(
            (
                -_count_common_ancestors(adapter_location, device_location),
                adapter_location.numa_node != device_location.numa_node,
                adapter_counts[device],
                device,
            )
            for device, device_location in device_locations.items()
        )
        adapter_counts[nearest_device] += 1
        yield from (Endpoint(name, nearest_device) for name in names)


def _count_common_ancestors(first: PciLocation, second: PciLocation) -> int:
    return sum(first.path[:depth] == second.path[:depth] for depth in range(1, len(first.path)))


def _list_directory(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError:
        return []
