"""The `pause` command."""

from typing import Annotated, cast

from typer import Option

import tasktap
from tasktap.scripts import signals
from tasktap.scripts.commands.options import DevicesOption, LazyDefault, RunDirectoryOption
from tasktap.scripts.terminal import print_message
lazy from tasktap.schemas.control import DEFAULT_PAUSE_SECONDS
lazy from tasktap.util.event_text import describe_devices

PAUSE_SECONDS_DEFAULT = cast(float, LazyDefault(lambda: DEFAULT_PAUSE_SECONDS))


def pause_devices(
    seconds: Annotated[
        float, Option(metavar="S", help="Resume reading after this long.")
    ] = PAUSE_SECONDS_DEFAULT,
    devices: DevicesOption = None,
    directory: RunDirectoryOption = None,
) -> None:
    """Release the Ascend devices to another profiler. Returns once they are released."""
    with signals.allow_interrupts():
        paused_devices = tasktap.pause(seconds, devices or None, directory)
        print_affected_devices(paused_devices, f"paused for {seconds:g} s")


def print_affected_devices(devices: list[int], new_state: str) -> None:
    if devices:
        print_message(f"{describe_devices(devices)} {new_state}")
    else:
        print_message("this run is not reading any device from the Ascend driver yet")
