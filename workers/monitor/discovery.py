"""The process that finds a host's endpoints. It runs until every vendor has listed all of its devices.

An accelerator in sysfs gets its endpoints even if its library is unusable, so that they report the cause.
"""

import itertools
import select
import time
from collections.abc import Iterable
from pathlib import Path

from tasktap.process.connection import SupervisorConnection
from tasktap.schemas.endpoints import Endpoint, EndpointDiscovered
from tasktap.schemas.process_messages import ChildConfig
from tasktap.vendors.base import Vendor
from tasktap.vendors.registry import list_vendors
from tasktap.workers.monitor import topology
from tasktap.workers.monitor.main import RETRY_BACKOFF_POLLS


def main(connection: SupervisorConnection, config: ChildConfig) -> None:
    connection.receive_command()
    sysfs = Path(config.settings.sysfs)
    # These are sent before any vendor library is called, so they are watched even if it hangs or crashes.
    sent_endpoints = []
    for vendor in list_vendors():
        sent_endpoints += _list_device_endpoints(vendor, vendor.list_devices(sysfs))
    for endpoint in sent_endpoints:
        connection.send(EndpointDiscovered(endpoint))
    for retry_index in itertools.count():
        endpoints, is_complete = discover_endpoints(sysfs)
        for endpoint in endpoints:
            if endpoint not in sent_endpoints:
                connection.send(EndpointDiscovered(endpoint))
        if is_complete:
            break
        sent_endpoints = endpoints
        delay_ms = RETRY_BACKOFF_POLLS.get_delay(retry_index) * config.settings.endpoint_poll_ms
        _answer_pings(connection, duration_seconds=delay_ms / 1000)
    connection.send(EndpointDiscovered(None))
    while True:
        connection.receive_command()


def discover_endpoints(sysfs: Path) -> tuple[list[Endpoint], bool]:
    """Return the endpoints, and False if a vendor's query failed in a way that a retry may resolve.

    A host with no accelerator has none, since no adapter there has a nearest device.
    """
    endpoints = []
    device_locations = {}
    is_complete = True
    for vendor in list_vendors():
        result = vendor.query_devices(sysfs)
        is_complete = is_complete and result.is_complete
        endpoints += _list_device_endpoints(vendor, result.pci_addresses)
        for device, address in result.pci_addresses.items():
            device_locations[device] = _locate_device(address, sysfs)
    endpoints += topology.assign_adapters_to_devices(topology.find_network_adapters(sysfs), device_locations)
    return endpoints, is_complete


def _list_device_endpoints(vendor: Vendor, devices: Iterable[int]) -> list[Endpoint]:
    return [Endpoint(f"{scheme}:{device}") for device in devices for scheme in vendor.endpoint_schemes]


def _locate_device(pci_address: str | None, sysfs: Path) -> topology.PciLocation:
    if pci_address is None:
        return topology.UNKNOWN_PCI_LOCATION
    return topology.get_pci_location(sysfs / "bus/pci/devices" / pci_address)


def _answer_pings(connection: SupervisorConnection, duration_seconds: float) -> None:
    deadline = time.monotonic() + duration_seconds
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    while poller.poll(1000 * max(deadline - time.monotonic(), 0)):
        connection.receive_command()
