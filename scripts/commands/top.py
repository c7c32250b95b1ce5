"""The `top` command."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tasktap.schemas.errors import TasktapError
from tasktap.scripts.commands.options import (
    MAX_DISPLAY_SECONDS,
    MIN_DISPLAY_SECONDS,
    NatsUrlOption,
    RunDirectoryOption,
    SecretKeyOption,
    ServerKeyOption,
    TeamOption,
    resolve_fleet_url,
)
lazy from tasktap.schemas.settings import Settings
lazy from tasktap.scripts.config import read_settings, read_team_and_kind_settings
lazy from tasktap.scripts.top.runner import show_top_for_fleet, show_top_for_run, show_top_for_sources
lazy from tasktap.supervisor.processes.forkserver import start_forkserver


def show_top(
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="[SOURCE]...", help="Sources, or a gateway's tcp://HOST:PORT. [default: the local run]"
        ),
    ] = None,
    directory: RunDirectoryOption = None,
    speed: Annotated[
        float | None, Option(metavar="X", help="Replay captures at X times real time. [default: unpaced]")
    ] = None,
    seconds: Annotated[
        float | None,
        Option(metavar="N", min=MIN_DISPLAY_SECONDS, max=MAX_DISPLAY_SECONDS, help="Exit after this long."),
    ] = None,
    team: TeamOption = None,
    config_path: Annotated[
        Path | None,
        Option("--config", metavar="FILE", help="Read teams, kernel_kinds or NATS settings from this file."),
    ] = None,
    key: SecretKeyOption = None,
    server_key: ServerKeyOption = None,
    nats_url: NatsUrlOption = None,
    host: Annotated[str | None, Option(metavar="NAME", help="With --nats, open this host's page.")] = None,
) -> None:
    """Show each device's load, its running task and the top kernels; plain text when piped."""
    if seconds is not None and math.isnan(seconds):  # NaN passes the range check.
        raise TasktapError("--seconds must be a number")
    sources = sources or []
    if not nats_url:
        nats_url = None if sources else read_settings(config_path).nats
    fleet_url = resolve_fleet_url(
        nats_url,
        sources,
        local_only_values=(directory, speed, key, server_key),
        fleet_only_options={"--host": host},
    )
    if fleet_url:
        login = read_settings(config_path).nats_login
        show_top_for_fleet(fleet_url, seconds=seconds, team=team, host=host, login=login)
    elif sources and not any(source.startswith("tcp://") for source in sources):
        if key or server_key:
            raise TasktapError("--key and --server-key require a gateway's tcp://HOST:PORT")
        start_forkserver()  # It loads the Numba kernels while this process imports the screen.
        settings = Settings(
            directory=directory, speed=speed, watch=True, **read_team_and_kind_settings(config_path)
        )
        show_top_for_sources(sources, settings, seconds=seconds, team=team)
    elif speed is not None or config_path or len(sources) > 1:
        raise TasktapError("--speed, --config and other sources cannot be used with an existing run")
    else:
        address = sources[0] if sources else directory
        show_top_for_run(address, seconds=seconds, team=team, key=key, server_key=server_key)
