"""Enumeration of the host's NVIDIA GPUs."""

from pathlib import Path

from tasktap.vendors.common.sysfs import DEFAULT_SYSFS_PATH


def list_gpu_pci_addresses(sysfs: Path = DEFAULT_SYSFS_PATH) -> list[str]:
    """Return the GPUs' PCI addresses in bus order. An address's index is the host's device number."""
    return sorted(path.name for path in (sysfs / "bus/pci/drivers/nvidia").glob("*:*"))
