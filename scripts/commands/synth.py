"""The `synth` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument
lazy import msgspec

from tasktap.scripts import signals
from tasktap.scripts.terminal import print_path, show_progress_bar
lazy from tasktap.sources.synthetic.capture_writer import write_synthetic_capture
lazy from tasktap.sources.synthetic.options import count_tasks_per_device, parse_workload

DEFAULT_WORKLOAD_SECONDS = 1


def write_capture(
    output_directory: Annotated[Path, Argument(metavar="DIR", help="The capture's parent directory.")],
    workload_options: Annotated[
        str,
        Argument(metavar="WORKLOAD", help="Options of `synthetic:`, such as devices=2,tasks=50000."),
    ] = "",
) -> None:
    """Write a synthetic Ascend capture, and print its path."""
    workload = parse_workload(workload_options.removeprefix("synthetic:"))
    if count_tasks_per_device(workload) is None:
        workload = msgspec.structs.replace(workload, seconds=DEFAULT_WORKLOAD_SECONDS)
    with show_progress_bar("Writing", total=1) as advance_progress, signals.allow_interrupts():
        capture_path = write_synthetic_capture(output_directory, workload, advance_progress)
    print_path(capture_path)
