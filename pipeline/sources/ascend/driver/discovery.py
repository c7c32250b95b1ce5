"""Lists the Ascend devices to read, without starting any task log."""

import contextlib
from collections.abc import Iterable

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.process_messages import ChannelDiscovered
from tasktap.schemas.source_plans import AscendDriverPlan, ChannelPlan
from tasktap.sources.ascend.driver.options import DRIVER_SOURCE_SCHEME, parse_driver_options
from tasktap.sources.base import ChannelDiscovery
from tasktap.vendors.ascend import hal
from tasktap.vendors.ascend.chips import check_chip_support
from tasktap.vendors.ascend.libraries import CONTAINER_ADVICE

# A ring sized for this rate holds 1.5 s of the busiest real capture, as a live log has no registrations.
_ESTIMATED_RECORDS_PER_SECOND = 150_000


class DriverDiscovery(ChannelDiscovery):
    is_exhausted = True

    def __init__(self, options_text: str) -> None:
        self._options = parse_driver_options(options_text)
        driver = hal.load_hal()
        available_devices = driver.list_devices()
        if not available_devices:
            raise TasktapError(f"the Ascend driver sees no device; {CONTAINER_ADVICE}")
        if missing_devices := self._options.devices.difference(available_devices):
            device_list = ", ".join(map(str, available_devices))
            raise TasktapError(
                f"there is no Ascend device {min(missing_devices)}; the driver has {device_list}"
            )
        self._devices = sorted(self._options.devices or available_devices)
        for device in self._devices:
            # A device that returns an error still gets a channel, which is reported as failed and retried.
            with contextlib.suppress(hal.DriverError):
                check_chip_support(device, driver.get_chip(device))

    def discover_channels(self) -> Iterable[ChannelDiscovered]:
        for device in self._devices:
            plan = ChannelPlan(
                device=device,
                source=DRIVER_SOURCE_SCHEME,
                reader=AscendDriverPlan(self._options.id_mode),
                expected_record_count=None,
                records_per_second=_ESTIMATED_RECORDS_PER_SECOND,
                is_live=True,
                can_wait=False,
                can_release_device=True,
            )
            yield ChannelDiscovered(str(device).encode(), plan)
