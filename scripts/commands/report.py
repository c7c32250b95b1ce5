"""The `report` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tasktap.scripts.commands.options import (
    DEFAULTS,
    SourcesArgument,
    StallSecondsOption,
    StragglerPercentOption,
    TeamOption,
    TemporaryRunDirectoryOption,
    WorkerCountOption,
)
lazy from tasktap.schemas.settings import Settings
lazy from tasktap.scripts.config import read_team_and_kind_settings
lazy from tasktap.scripts.report.runner import print_report

MAX_LIST_ROWS = 256  # `BusyTimeline` retains no more idle gaps than this.


def show_report(
    sources: SourcesArgument,
    baseline_source: Annotated[
        str | None,
        Option("--against", metavar="BEFORE", help="Compare kernels with this source or saved report."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every kernel.")] = False,
    max_rows: Annotated[
        int, Option("--top", metavar="N", min=1, max=MAX_LIST_ROWS, help="The number of rows in each list.")
    ] = 10,
    team: TeamOption = None,
    config_path: Annotated[
        Path | None, Option("--config", metavar="FILE", help="Read teams and kernel_kinds from this file.")
    ] = None,
    stall_seconds: StallSecondsOption = DEFAULTS.stall_seconds,
    straggler_percent: StragglerPercentOption = DEFAULTS.straggler_percent,
    worker_count: WorkerCountOption = DEFAULTS.workers,
    directory: TemporaryRunDirectoryOption = None,
) -> None:
    """Summarize device time: busy shares, top kernels, idle gaps, stalls and stragglers."""
    settings = Settings(
        directory=directory,
        workers=worker_count,
        stall_seconds=stall_seconds,
        straggler_percent=straggler_percent,
        **read_team_and_kind_settings(config_path),
    )
    print_report(
        sources,
        baseline_source=baseline_source,
        max_rows=max_rows,
        as_json=as_json,
        settings=settings,
        team=team,
    )
