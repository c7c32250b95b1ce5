"""The `resume` command."""

import tasktap
from tasktap.scripts import signals
from tasktap.scripts.commands.options import DevicesOption, RunDirectoryOption
from tasktap.scripts.commands.pause import print_affected_devices


def resume_devices(devices: DevicesOption = None, directory: RunDirectoryOption = None) -> None:
    """Resume reading paused Ascend devices."""
    with signals.allow_interrupts():
        print_affected_devices(tasktap.resume(devices or None, directory), "resumed")
