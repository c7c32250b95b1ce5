"""The `scale` command."""

from typing import Annotated

from typer import Argument

import tasktap
from tasktap.scripts import signals
from tasktap.scripts.commands.options import RunDirectoryOption


def scale_workers(
    worker_count: Annotated[int, Argument(metavar="N")], directory: RunDirectoryOption = None
) -> None:
    """Set the number of workers. No task is lost or duplicated."""
    with signals.allow_interrupts():
        tasktap.scale(worker_count, directory)
