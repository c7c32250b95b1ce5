"""The `endpoint` subcommands. `tasktap status` lists the endpoints."""

from typing import Annotated

import typer
from typer import Argument, Option

import tasktap
from tasktap.scripts import signals
from tasktap.scripts.commands.options import RunDirectoryOption

app = typer.Typer(help="Add or remove monitored links and devices.", no_args_is_help=True)

_NAME_HELP = "net:INTERFACE, rdma:ADAPTER/PORT, verbs:ADAPTER, nvml:N, nvlink:N, dcmi:N or dcmi-net:N."


@app.command("add")
def add_endpoint(
    name: Annotated[str, Argument(metavar="ENDPOINT", help=_NAME_HELP)],
    device: Annotated[int | None, Option(metavar="N", help="The device that the endpoint serves.")] = None,
    directory: RunDirectoryOption = None,
) -> None:
    """Monitor an endpoint. A device's first endpoint starts its monitor process."""
    with signals.allow_interrupts():
        tasktap.add_endpoint(name, device, directory)


@app.command("remove")
def remove_endpoints(
    name: Annotated[str | None, Argument(metavar="[ENDPOINT]", help=_NAME_HELP)] = None,
    device: Annotated[int | None, Option(metavar="N", help="Remove all endpoints of this device.")] = None,
    directory: RunDirectoryOption = None,
) -> None:
    """Stop monitoring an endpoint. Removing a device's last one stops its monitor process."""
    with signals.allow_interrupts():
        tasktap.remove_endpoints(name, device, directory)
