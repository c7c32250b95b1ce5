"""The `tasktap` command line."""

import sys

# Lazy, so that `main` installs the signal handlers before any slow import.
lazy from tasktap.scripts.cli import app
lazy from tasktap.scripts.exit_handling import run_with_exit_handling
lazy from tasktap.scripts.signals import install_handlers
lazy from tasktap.supervisor.processes.forkserver import start_forkserver

_COMMANDS_THAT_START_A_RUN = ("demo", "export", "report", "run")


def main() -> None:
    install_handlers()
    run_with_exit_handling(_run_command)


def _run_command() -> None:
    command_name = sys.argv[1] if len(sys.argv) > 1 else None
    is_help_requested = "-h" in sys.argv or "--help" in sys.argv
    if command_name in _COMMANDS_THAT_START_A_RUN and not is_help_requested:
        # The forkserver loads the Numba kernels while this process imports the command.
        start_forkserver()
    app(prog_name="tasktap")
