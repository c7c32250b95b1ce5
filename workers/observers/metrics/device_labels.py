"""The value of the `device` label. It is the number alone only for a physical device of this host."""

import functools
import socket

import msgspec

from tasktap.schemas.devices import DeviceId, identify_device
from tasktap.schemas.events import Job
from tasktap.schemas.limits import MAX_OPEN_CHANNELS
from tasktap.util.host_name import get_host_name
from tasktap.workers.observers.metrics.labels import sanitize_label


@functools.lru_cache(maxsize=2 * MAX_OPEN_CHANNELS)
def identify_metric_device(number: int, job: Job) -> DeviceId:
    """Return the identity without the local host's name, so that captures and live sources share series."""
    device = identify_device(number, job)
    if device.host in (get_host_name(), socket.gethostname()):
        return msgspec.structs.replace(device, host="")
    return device


@functools.lru_cache(maxsize=2 * MAX_OPEN_CHANNELS)
def get_device_label(device: DeviceId) -> str:
    return sanitize_label(device.label)
