"""The `doctor` command."""

from typing import Annotated

import typer
from typer import Option

from tasktap.scripts import signals
from tasktap.scripts.commands.options import JsonOption, RunDirectoryOption
lazy from tasktap.scripts.doctor.runner import run_doctor


def check_host(
    directory: RunDirectoryOption = None,
    as_json: JsonOption = False,
    hang_seconds: Annotated[
        float, Option(metavar="S", min=0.5, max=3600, help="The timeout of each check.")
    ] = 10,
) -> None:
    """Check this host's drivers, devices and resources. No running profiler is affected."""
    with signals.allow_interrupts():
        if not run_doctor(directory, hang_seconds, as_json=as_json):
            raise typer.Exit(1)
