"""The identity of a device, and its label. Views group channels by `DeviceId`, never by number alone."""

from collections.abc import Collection

import msgspec

from tasktap.schemas.events import Job


class DeviceId(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    """A physical device on a host. Channels with equal identities share one device.

    `job`, `rank` and `pid` are set only if `number` is local to a process. They then identify that process.
    """

    host: str = ""  # Empty for the local host, and if the source records no host.
    number: int
    job: str | None = None
    rank: int | None = None
    pid: int | None = None  # Only if the process has no rank.

    @property
    def sort_key(self) -> tuple[str, int, str, int, int]:
        rank = -1 if self.rank is None else self.rank
        return self.host, self.number, self.job or "", rank, self.pid or 0

    @property
    def label(self) -> str:
        """For example `0`, `0 (rank 8)` or `0 (node-b, rank 8)`. It is not escaped for terminals."""
        qualifiers = [self.host] if self.host else []
        if self.job is not None:
            qualifiers.append(self.job)
        if self.rank is not None:
            qualifiers.append(f"rank {self.rank}")
        if self.pid is not None:
            qualifiers.append(f"pid {self.pid}")
        if not qualifiers:
            return str(self.number)
        return f"{self.number} ({', '.join(qualifiers)})"


def identify_device(number: int, job: Job, fleet_host: str = "") -> DeviceId:
    """Return the identity of device `number` in a channel of `job`.

    `fleet_host` is the `host` of a batch or event from the fleet. `job.host` takes precedence, because one
    host can replay what another ran.
    """
    host = job.host or fleet_host
    if not job.has_local_device_number:
        return DeviceId(host=host, number=number)
    if job.rank is not None:
        return DeviceId(host=host, number=number, job=job.name, rank=job.rank)
    return DeviceId(host=host, number=number, job=job.name, pid=job.pid)


def matches_device_filter(number: int | None, selected_numbers: Collection[int] | None) -> bool:
    """`selected_numbers=None` selects every device. `number=None` is no device, and passes every filter."""
    return number is None or selected_numbers is None or number in selected_numbers


def label_devices(devices: Collection[DeviceId]) -> dict[DeviceId, str]:
    """Return labels for devices that are shown together, without the fields that all of them share.

    If the devices are on one host and have distinct numbers, each label is just the number.
    """
    is_single_host = len({device.host for device in devices}) <= 1
    has_distinct_numbers = len({device.number for device in devices}) == len(devices)
    if is_single_host and has_distinct_numbers:
        return {device: str(device.number) for device in devices}
    defaults = {"host": "", "job": None, "rank": None, "pid": None}
    cleared_fields = {
        field: default
        for field, default in defaults.items()
        if len({getattr(device, field) for device in devices}) == 1
    }
    return {device: msgspec.structs.replace(device, **cleared_fields).label for device in devices}
