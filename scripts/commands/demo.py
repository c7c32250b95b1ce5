"""The `demo` command: `top` on eight synthetic devices that train a model."""

import math
import shlex
import shutil
import sys
from typing import Annotated

from typer import Option
lazy import msgspec

from tasktap.scripts import signals
from tasktap.scripts.commands.options import (
    MAX_DISPLAY_SECONDS,
    MIN_DISPLAY_SECONDS,
    TemporaryRunDirectoryOption,
)
from tasktap.scripts.terminal import escape_unprintable
lazy from tasktap.schemas.settings import Settings
lazy from tasktap.scripts.top.runner import is_interactive_terminal, print_final_frame, show_top_for_sources

DEMO_WORKLOAD = "training=true,devices=8"
DEMO_TITLE = "demo: 8 synthetic devices training a model"
NON_INTERACTIVE_SECONDS = 10  # Without a terminal the demo cannot be quit with a key.

# Faults are spread over the demo's duration, up to the maximum. A demo below the minimum has none.
MIN_FAULT_SCHEDULE_SECONDS = 8
MAX_FAULT_SCHEDULE_SECONDS = 40
# Fractions of the schedule. The thresholds are short enough that each fault is detected before the end.
_FAULT_START_FRACTION = 0.2
_HANG_START_FRACTION = 0.6
_STALL_TIMEOUT_FRACTION = 0.15
_STRAGGLER_WINDOW_FRACTION = 0.2


def run_demo(
    seconds: Annotated[
        float | None,
        Option(
            metavar="N",
            min=MIN_DISPLAY_SECONDS,
            max=MAX_DISPLAY_SECONDS,
            help=f"The duration. [default: until q; in a pipe, {NON_INTERACTIVE_SECONDS}]",
        ),
    ] = None,
    directory: TemporaryRunDirectoryOption = None,
) -> None:
    """Show top for eight synthetic devices that train a model."""
    if not is_interactive_terminal():
        seconds = seconds or NON_INTERACTIVE_SECONDS
        print(f"tasktap {DEMO_TITLE}, for {seconds:g} s\n", flush=True)
    title = DEMO_TITLE
    source = f"synthetic:{DEMO_WORKLOAD}"
    settings = Settings(directory=directory, watch=True)
    schedule_seconds = min(seconds or math.inf, MAX_FAULT_SCHEDULE_SECONDS)
    if schedule_seconds >= MIN_FAULT_SCHEDULE_SECONDS:
        title += ", with faults injected"
        source += f",slow=5,lose=1,flap=3,fault_after={_FAULT_START_FRACTION * schedule_seconds}"
        source += f",hang=3,hang_after={_HANG_START_FRACTION * schedule_seconds}"
        settings = msgspec.structs.replace(
            settings,
            stall_seconds=_STALL_TIMEOUT_FRACTION * schedule_seconds,
            straggler_seconds=_STRAGGLER_WINDOW_FRACTION * schedule_seconds,
        )
    if seconds:
        source += f",seconds={seconds}"
    model = show_top_for_sources([source], settings, title=title, exit_on_run_end=True)
    if is_interactive_terminal():
        program = "tasktap" if shutil.which("tasktap") else escape_unprintable(shlex.quote(sys.argv[0]))
        with signals.allow_interrupts():
            print_final_frame(model)
            print(f"\nNext, see where its time goes:\n  {program} synth capture {DEMO_WORKLOAD},seconds=10")
            print(f"  {program} report capture")
