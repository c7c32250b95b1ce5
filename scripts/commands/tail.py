"""The `tail` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tasktap
from tasktap.schemas.errors import TasktapError
from tasktap.scripts.commands.options import (
    GATEWAY_HELP,
    DevicesOption,
    NatsUrlOption,
    RunDirectoryOption,
    SecretKeyOption,
    ServerKeyOption,
    TeamOption,
    check_address,
    resolve_fleet_url,
)
lazy from tasktap.scripts.config import read_settings
lazy from tasktap.scripts.tail_output import TailContent, print_subscription


def tail_events(
    address: Annotated[str | None, Argument(metavar="tcp://HOST:PORT", help=GATEWAY_HELP)] = None,
    directory: RunDirectoryOption = None,
    devices: DevicesOption = None,
    team: TeamOption = None,
    show_events: Annotated[
        bool, Option("--events", help="Print events instead of tasks, as JSON lines.")
    ] = False,
    recent_seconds: Annotated[
        float, Option("--recent", metavar="S", min=0, help="Start S seconds back in the history.")
    ] = 0,
    reconnect: Annotated[
        bool, Option("--reconnect", help="Continue with the next run when this one ends.")
    ] = False,
    key: SecretKeyOption = None,
    server_key: ServerKeyOption = None,
    nats_url: NatsUrlOption = None,
    hosts: Annotated[
        list[str] | None, Option("--host", metavar="NAME", help="With --nats, only this host. Repeatable.")
    ] = None,
    show_summaries: Annotated[
        bool, Option("--summaries", help="With --nats, print each host's summaries, as JSON lines.")
    ] = False,
    durable_name: Annotated[
        str | None, Option("--durable", metavar="NAME", help="With --nats, resume this durable reader.")
    ] = None,
    config_path: Annotated[
        Path | None, Option("--config", metavar="FILE", help="Read the NATS URL and login from this file.")
    ] = None,
) -> None:
    """Print tasks as they complete; CSV when piped. Waits for a supervisor."""
    if not nats_url:
        nats_url = None if address else read_settings(config_path).nats
    fleet_url = resolve_fleet_url(
        nats_url,
        [address] if address else [],
        local_only_values=(directory, key, server_key),
        fleet_only_options={
            "--host": hosts,
            "--summaries": show_summaries,
            "--durable": durable_name,
            "--config": config_path,
        },
    )
    check_address(address)
    if show_events and show_summaries:
        raise TasktapError("give --events or --summaries, not both")
    content: TailContent = "tasks"
    if show_events:
        content = "events"
    elif show_summaries:
        content = "summaries"
    subscription = tasktap.subscribe(
        fleet_url or address or directory,
        devices=devices or None,
        team=team,
        recent_seconds=recent_seconds,
        reconnect=reconnect,
        key=key,
        server_key=server_key,
        hosts=hosts or None,
        tasks=not fleet_url or content == "tasks",
        durable=durable_name,
        login=read_settings(config_path).nats_login if fleet_url else None,
    )
    print_subscription(subscription, content, is_fleet=bool(fleet_url))
