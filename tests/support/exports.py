"""Export of one run to several files."""

import contextlib

import tasktap
from tasktap.scripts.output_file import TaskOutputFile

from support.cli_processes import start_supervisor


def export_from_one_run(source, run_directory, output_paths):
    """Write all of `output_paths` as `export` does, but from a single run."""
    outputs = [TaskOutputFile(str(path)) for path in output_paths]
    with contextlib.ExitStack() as stack:
        stack.enter_context(start_supervisor(run_directory, source, "--wait-for=1"))
        for output in outputs:
            stack.enter_context(output.open_for_writing())
        for event in stack.enter_context(tasktap.subscribe(run_directory)):
            for output in outputs:
                output.add_event(event)
    for output in outputs:
        output.print_summary()
