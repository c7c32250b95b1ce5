"""The `expect-pause` command."""

from typing import Annotated

from typer import Option

import tasktap
from tasktap.scripts import signals
from tasktap.scripts.commands.options import DevicesOption, RunDirectoryOption
from tasktap.scripts.commands.pause import PAUSE_SECONDS_DEFAULT


def declare_pause(
    seconds: Annotated[
        float, Option(metavar="S", help="The duration of the pause. 0 cancels it.")
    ] = PAUSE_SECONDS_DEFAULT,
    devices: DevicesOption = None,
    reason: Annotated[str, Option(metavar="TEXT", help="A label for subscribers, such as checkpoint.")] = "",
    directory: RunDirectoryOption = None,
) -> None:
    """Suppress stall reports during a planned pause. Tasks are still read."""
    with signals.allow_interrupts():
        tasktap.expect_pause(seconds, devices or None, directory, reason=reason)
