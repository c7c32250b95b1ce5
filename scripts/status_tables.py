"""The text output of `tasktap status` and `tasktap team list`."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tasktap.schemas.control import ChannelStatus, ProcessStatus, RunStatus
from tasktap.schemas.devices import identify_device
from tasktap.schemas.endpoints import EndpointStatus
from tasktap.schemas.events import BridgeChanged
from tasktap.schemas.teams import Team
from tasktap.scripts.terminal import escape_unprintable
from tasktap.util.event_text import describe_health, join_nonempty
from tasktap.util.formatting import format_count

PIPE_WIDTH = 1000  # Wide enough that no cell wraps in redirected output.
_RIGHT_ALIGN_PREFIX = ">"


def print_teams(teams: list[Team]) -> None:
    _create_console().print(_build_team_table(teams))


def print_status(status: RunStatus) -> None:
    console = _create_console()
    console.print(f"{_describe_run(status)}\n")
    console.print(_build_process_table(status.processes))
    if status.bridge:
        console.print(f"\nfleet: {escape_unprintable(_describe_bridge(status.bridge))}")
    if len(status.teams) > 1:  # The team `world` always exists.
        console.print("", _build_team_table(status.teams))
    if status.endpoints:
        console.print("", _build_endpoint_table(status.endpoints))
    if status.channels:
        console.print("", _build_channel_table(status.channels), "", _build_ledger_table(status.channels))
    for channel in status.channels:
        if channel.error:  # An error can be long, and would widen every row of the table.
            console.print(f"\nchannel {channel.channel} failed: {escape_unprintable(channel.error)}")
    stall_details = [
        channel.verdict.detail or f"device {channel.device}"
        for channel in status.channels
        if channel.verdict and channel.verdict.is_suspect
    ]
    for detail in dict.fromkeys(stall_details):
        console.print(f"\nstall: {escape_unprintable(detail)}")


def _create_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    return console


def _describe_run(status: RunStatus) -> str:
    text = f"run {status.run}: {status.state}, up {status.uptime_seconds:,.0f} s"
    text += f", {format_count(status.subscribers, 'subscribers')}"
    if status.queued_channels:
        text += f", {format_count(status.queued_channels, 'channels')} queued"
    return text


def _describe_bridge(bridge: BridgeChanged) -> str:
    if bridge.is_connected:
        return join_nonempty("sending", bridge.detail, separator=" to ")
    return join_nonempty("not sending", bridge.detail)


def _build_process_table(processes: list[ProcessStatus]) -> Table:
    table = _create_table("process", ">pid", "state", ">restarts", "last failure")
    for process in processes:
        pid_text = str(process.pid or "")  # As text, so that it gets no thousands separator.
        _add_row(table, process.name, pid_text, process.state, process.restarts, process.last_failure)
    return table


def _build_team_table(teams: list[Team]) -> Table:
    table = _create_table("team", "origin", ">size", "devices")
    for team in teams:
        _add_row(table, team.name, team.origin, team.size, ",".join(map(str, team.devices)))
    return table


def _build_endpoint_table(endpoints: list[EndpointStatus]) -> Table:
    table = _create_table("endpoint", ">device", "state", ">flaps", ">errors", "detail")
    for endpoint in endpoints:
        state = f"{endpoint.state}, flapping" if endpoint.is_flapping else endpoint.state
        _add_row(
            table, endpoint.name, endpoint.device, state, endpoint.flaps, endpoint.errors, endpoint.detail
        )
    return table


def _build_channel_table(channels: list[ChannelStatus]) -> Table:
    table = _create_table(
        ">channel", ">device", "state", "activity", "worker", ">tasks", ">history", "source"
    )
    for channel in channels:
        state = channel.state if channel.error else channel.condition or channel.state
        _add_row(
            table,
            channel.channel,
            identify_device(channel.device, channel.job).label,
            join_nonempty(state, channel.condition_detail),
            describe_health(channel.verdict),
            channel.worker,
            channel.tasks,
            f"{channel.history_seconds:.1f} s",
            channel.source,
        )
    return table


def _build_ledger_table(channels: list[ChannelStatus]) -> Table:
    table = _create_table(">channel", "records at", ">in", ">out", ">pending", ">filtered", ">lost")
    for channel in channels:
        for ledger in channel.ledgers:
            counts = (ledger.in_, ledger.out, ledger.pending, ledger.filtered, ledger.lost)
            _add_row(table, channel.channel, ledger.stage, *counts)
    return table


def _create_table(*headings: str) -> Table:
    """A column is right-aligned if its heading starts with `_RIGHT_ALIGN_PREFIX`."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(
            heading.removeprefix(_RIGHT_ALIGN_PREFIX),
            justify="right" if heading.startswith(_RIGHT_ALIGN_PREFIX) else "left",
            overflow="fold",
        )
    return table


def _add_row(table: Table, *cells: int | str | None) -> None:
    texts = [f"{cell:,}" if isinstance(cell, int) else escape_unprintable(cell or "") for cell in cells]
    table.add_row(*map(Text, texts))
