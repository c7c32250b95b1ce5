"""The `team` subcommands."""

from typing import Annotated

import typer
from typer import Argument, Option
lazy import msgspec

import tasktap
from tasktap.schemas.errors import TasktapError
from tasktap.scripts import signals
from tasktap.scripts.commands.options import JsonOption, RunDirectoryOption
lazy from tasktap.scripts.status_tables import print_teams

app = typer.Typer(help="List, create and modify named groups of devices.", no_args_is_help=True)

TeamNameArgument = Annotated[str, Argument(metavar="NAME")]
DevicesArgument = Annotated[
    list[str], Argument(metavar="DEVICE...", help="Device numbers, separated by spaces or commas.")
]


@app.command("list")
def list_teams(directory: RunDirectoryOption = None, as_json: JsonOption = False) -> None:
    """Show every team, oldest first."""
    with signals.allow_interrupts():
        teams = list(tasktap.teams(directory).values())
        if as_json:
            print(msgspec.json.encode(teams).decode(), flush=True)
        else:
            print_teams(teams)


@app.command("create")
def create_team(
    name: TeamNameArgument, devices: DevicesArgument, directory: RunDirectoryOption = None
) -> None:
    """Create a team of these devices, ranked in this order."""
    with signals.allow_interrupts():
        tasktap.create_team(name, _parse_device_numbers(devices), directory)


@app.command("split")
def split_team(
    name: TeamNameArgument,
    size: Annotated[int, Option(metavar="N", help="The number of devices.")],
    parent: Annotated[str, Option(metavar="TEAM", help="The team to select devices from.")] = "world",
    start: Annotated[int, Option(metavar="RANK", help="The first rank in the parent team.")] = 0,
    stride: Annotated[int, Option(metavar="N", help="The step between ranks.")] = 1,
    directory: RunDirectoryOption = None,
) -> None:
    """Create a team from evenly spaced ranks of another."""
    with signals.allow_interrupts():
        tasktap.split_team(name, parent, start=start, stride=stride, size=size, directory=directory)


@app.command("add")
def add_devices(
    name: TeamNameArgument, devices: DevicesArgument, directory: RunDirectoryOption = None
) -> None:
    """Add devices to a team, as its last ranks."""
    with signals.allow_interrupts():
        tasktap.add_to_team(name, _parse_device_numbers(devices), directory)


@app.command("remove")
def remove_devices(
    name: TeamNameArgument, devices: DevicesArgument, directory: RunDirectoryOption = None
) -> None:
    """Remove devices from a team. Higher ranks are renumbered."""
    with signals.allow_interrupts():
        tasktap.remove_from_team(name, _parse_device_numbers(devices), directory)


@app.command("destroy")
def destroy_team(name: TeamNameArgument, directory: RunDirectoryOption = None) -> None:
    """Destroy a team. Teams that were split from it remain."""
    with signals.allow_interrupts():
        tasktap.destroy_team(name, directory)


@app.command("translate")
def translate_rank(
    source_team: Annotated[str, Argument(metavar="FROM")],
    rank: Annotated[int, Argument(metavar="RANK")],
    target_team: Annotated[str, Argument(metavar="TO")],
    directory: RunDirectoryOption = None,
) -> None:
    """Print the rank in team TO of the device that has RANK in team FROM."""
    with signals.allow_interrupts():
        teams = tasktap.teams(directory)
    for name in (source_team, target_team):
        if name not in teams:
            raise TasktapError(f"there is no team called {name!r}")
    target_rank = teams[source_team].translate(rank, teams[target_team])
    if target_rank is None:
        raise TasktapError(f"rank {rank} of {source_team} is not in {target_team}")
    print(target_rank)


def _parse_device_numbers(arguments: list[str]) -> list[int]:
    try:
        return [int(number) for number in " ".join(arguments).replace(",", " ").split()]
    except ValueError:
        raise TasktapError(f"devices must be numbers, not {' '.join(arguments)!r}") from None
