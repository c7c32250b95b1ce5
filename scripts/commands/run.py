"""The `run` command."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from tasktap.scripts import signals
from tasktap.scripts.commands.options import (
    DEFAULTS,
    SOURCES_HELP,
    FollowOption,
    HangSecondsOption,
    KindsOption,
    RunDirectoryOption,
    StallSecondsOption,
    StragglerPercentOption,
    WorkerCountOption,
    parse_kinds,
)
from tasktap.scripts.terminal import show_progress_bar
lazy from tasktap.schemas.settings import make_settings
lazy from tasktap.scripts.config import read_config
lazy from tasktap.scripts.log_output import log_to_stderr
lazy from tasktap.scripts.skipped_paths import print_skipped_paths
lazy from tasktap.supervisor.run_log import logger
lazy from tasktap.supervisor.runner import SupervisorRunner
lazy from tasktap.supervisor.systemd import SystemdNotifier
lazy from tasktap.util.formatting import format_count

# `Settings` disables these for temporary runs, so their defaults come from the signature below.
_FEATURE_FLAGS = ("plugins", "watch", "discover_endpoints")


# Each parameter after `config` has the name of a `Settings` field, and is read through `context`.
def run_supervisor(
    context: typer.Context,
    sources: Annotated[
        list[str] | None, Argument(metavar="[SOURCE]...", help=f"{SOURCES_HELP} [default: feed]")
    ] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="A TOML file of these settings. The command line overrides it."),
    ] = None,
    directory: RunDirectoryOption = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(help="The lowest level logged to standard error."),
    ] = DEFAULTS.log_level,
    workers: WorkerCountOption = DEFAULTS.workers,
    wait_for: Annotated[
        int,
        Option(
            metavar="N",
            help="Wait for N subscribers before reading, and read captures no faster than they do.",
        ),
    ] = DEFAULTS.wait_for,
    speed: Annotated[float | None, Option(metavar="X", help="Replay captures at X times real time.")] = None,
    follow: FollowOption = False,
    kinds: KindsOption = None,
    observers: Annotated[
        list[str] | None,
        Option(
            "--observer", metavar="MODULE:CLASS", help="Add a tasktap.Observer. Repeatable, in call order."
        ),
    ] = None,
    isolate_observers: Annotated[
        bool, Option("--isolate-observers", help="Run each observer in a separate process.")
    ] = False,
    plugins: Annotated[bool, Option(help="Load the observers of installed packages.")] = True,
    metrics: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT", help="Serve /metrics and /health. HOST defaults to 127.0.0.1."),
    ] = None,
    metrics_kernels: Annotated[
        int, Option(metavar="N", help="The maximum number of kernel names with their own series.")
    ] = DEFAULTS.metrics_kernels,
    record: Annotated[
        str | None, Option(metavar="DIR", help="Record all tasks and events in this directory, as Parquet.")
    ] = None,
    record_mb: Annotated[
        int, Option(metavar="MB", help="The recording's size limit. The oldest files are deleted first.")
    ] = DEFAULTS.record_mb,
    watch: Annotated[bool, Option(help="Detect stalls and stragglers on live sources.")] = True,
    stall_seconds: StallSecondsOption = DEFAULTS.stall_seconds,
    straggler_percent: StragglerPercentOption = DEFAULTS.straggler_percent,
    straggler_seconds: Annotated[
        float, Option(metavar="S", help="The time window of straggler detection.")
    ] = DEFAULTS.straggler_seconds,
    stall_traces: Annotated[
        str | None,
        Option(metavar="DIR", help="The directory for traces of stalls. [default: stalls in --dir]"),
    ] = None,
    stall_trace_mb: Annotated[
        float, Option(metavar="MB", help="The size limit of each stall trace. 0 disables them.")
    ] = DEFAULTS.stall_trace_mb,
    batch_ms: Annotated[
        float, Option(metavar="MS", help="The poll interval of live sources. Lower trades CPU for latency.")
    ] = DEFAULTS.batch_ms,
    history_mb: Annotated[
        int, Option(metavar="MB", help="The size of the history for slow and late subscribers.")
    ] = DEFAULTS.history_mb,
    hang_seconds: HangSecondsOption = DEFAULTS.hang_seconds,
    discover_endpoints: Annotated[
        bool, Option(help="With a live source, discover and monitor the devices' links and health.")
    ] = True,
    endpoint_poll_ms: Annotated[
        float, Option(metavar="MS", help="The poll interval of endpoints.")
    ] = DEFAULTS.endpoint_poll_ms,
    max_teams: Annotated[
        int, Option(metavar="N", help="The maximum number of teams, including `world`.")
    ] = DEFAULTS.max_teams,
    group: Annotated[
        str | None, Option(metavar="NAME", help="Allow this Unix group to subscribe to and control the run.")
    ] = None,
    feed_group: Annotated[
        str | None,
        Option(metavar="NAME", help="Allow this Unix group to write to the feed. [default: --group]"),
    ] = None,
    listen: Annotated[
        str | None, Option(metavar="tcp://HOST:PORT", help="Start a gateway on PORT and PORT+1.")
    ] = None,
    key: Annotated[str | None, Option(metavar="FILE", help="The gateway's .key_secret file.")] = None,
    allow: Annotated[
        str | None, Option(metavar="DIR", help="A directory with the .key files of authorized subscribers.")
    ] = None,
    nats: Annotated[
        str | None, Option(metavar="URL", help="Publish events and summaries to nats://HOST:PORT.")
    ] = None,
    nats_host: Annotated[
        str | None,
        Option(metavar="NAME", help="This host's name in the fleet. [default: $NODE_NAME, or its hostname]"),
    ] = None,
    nats_tasks: Annotated[bool, Option("--nats-tasks", help="Also publish all tasks.")] = False,
    nats_teams: Annotated[
        list[str] | None,
        Option("--nats-team", metavar="NAME", help="Also publish this team's tasks. Repeatable."),
    ] = None,
) -> None:
    """Run the supervisor until its sources end, or until a signal."""
    configured_sources, configured_values = read_config(config) if config else ([], {})
    if config:
        sys.path.append(str(config.absolute().parent))  # Observer modules may be in the same directory.
    flag_values = {name: context.params[name] for name in _FEATURE_FLAGS}
    settings = make_settings(flag_values | configured_values | _get_command_line_values(context))
    with signals.allow_interrupts():
        supervisor = SupervisorRunner(sources or configured_sources or ["feed"], settings, show_progress_bar)
    print_skipped_paths(supervisor.sources)
    supervisor.on_iteration = SystemdNotifier()
    with log_to_stderr(settings.log_level), supervisor, signals.call_on_signal(supervisor.stop):
        if settings.wait_for:
            logger.info("waiting for %s", format_count(settings.wait_for, "subscribers"))
        signals.wait_interruptibly(supervisor.wait)


def _get_command_line_values(context: typer.Context) -> dict[str, Any]:
    """Return the settings that were given explicitly. Only those override the config file."""
    values = {}
    for name, value in context.params.items():
        source = context.get_parameter_source(name)
        if name not in ("sources", "config") and source and source.name == "COMMANDLINE":
            values[name] = parse_kinds(value) if name == "kinds" else value
    return values
