"""The `status` command."""

lazy import msgspec

import tasktap
from tasktap.scripts import signals
from tasktap.scripts.commands.options import JsonOption, RunDirectoryOption
lazy from tasktap.scripts.status_tables import print_status


def show_status(directory: RunDirectoryOption = None, as_json: JsonOption = False) -> None:
    """Show the processes, channels and record counts of a run."""
    with signals.allow_interrupts():
        status = tasktap.status(directory)
        if as_json:
            print(msgspec.json.encode(status).decode(), flush=True)
        else:
            print_status(status)
