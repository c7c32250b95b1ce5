"""Parses and plans the source `ascend[:DEVICE,...][,ids=MODE]`, without loading the driver."""

import itertools
from collections.abc import Iterable
from typing import Literal, NamedTuple

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.source_plans import SourcePlan

DRIVER_SOURCE_SCHEME = "ascend"
type TaskIdMode = Literal["expand", "classic"]
_MAX_DEVICE_DIGITS = 9
_MAX_QUOTED_CHARACTERS = 40
_ID_MODE_BY_OPTION: dict[str, TaskIdMode] = {"ids=expand": "expand", "ids=classic": "classic"}


class DriverOptions(NamedTuple):
    devices: frozenset[int]  # An empty set selects all devices.
    id_mode: TaskIdMode | None


def is_driver_source(source: str) -> bool:
    return source.partition(":")[0] == DRIVER_SOURCE_SCHEME


def parse_driver_options(options_text: str) -> DriverOptions:
    devices = set()
    id_mode = None
    options = options_text.split(",") if options_text else []
    for option in map(str.strip, options):
        if option.isascii() and option.isdigit() and len(option) <= _MAX_DEVICE_DIGITS:
            devices.add(int(option))
        elif option in _ID_MODE_BY_OPTION and id_mode is None:
            id_mode = _ID_MODE_BY_OPTION[option]
        else:
            raise TasktapError(
                f"ascend takes device numbers and one of {' or '.join(_ID_MODE_BY_OPTION)}, "
                f"not {option[:_MAX_QUOTED_CHARACTERS]!r}"
            )
    return DriverOptions(frozenset(devices), id_mode)


def plan_driver_source(options_text: str) -> SourcePlan:
    """Validate `options_text`. The plan has no channels, because the producer discovers the devices."""
    parse_driver_options(options_text)
    return SourcePlan(
        channels=[],
        resource="huawei.com/Ascend",
        resource_type="Ascend",
        discovery_spec=f"{DRIVER_SOURCE_SCHEME}:{options_text}",
    )


def check_disjoint_devices(sources: Iterable[str]) -> None:
    """Raise TasktapError if two of `sources` select one device, whose log can have only one reader."""
    device_sets = [
        parse_driver_options(source.partition(":")[2]).devices
        for source in sources
        if is_driver_source(source)
    ]
    for first_devices, second_devices in itertools.combinations(device_sets, 2):
        if not first_devices or not second_devices or first_devices & second_devices:
            raise TasktapError("two ascend sources name the same device")
