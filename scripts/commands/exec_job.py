"""The `exec` command."""

from typing import Annotated

from typer import Argument, Option

from tasktap.schemas.errors import TasktapError
from tasktap.scripts.commands.options import KernelKindsConfigOption, RunDirectoryOption
lazy from tasktap.scripts.exec.launcher import run_job


def trace_job(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The job and its arguments.")],
    output_name: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the job's tasks to this file, using a temporary supervisor.",
        ),
    ] = None,
    config_path: KernelKindsConfigOption = None,
    directory: RunDirectoryOption = None,
) -> None:
    """Run a CUDA or Ascend job, and stream its tasks to the running supervisor."""
    if config_path is not None and output_name is None:
        raise TasktapError("exec --config requires -o; without -o, give the config file to `tasktap run`")
    run_job(command, output_name, directory, config_path)
