"""The `keygen` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tasktap.scripts.terminal import print_path
lazy from tasktap.net.curve_keys import generate_key_files


def generate_keys(
    name: Annotated[Path, Argument(metavar="NAME", help="Writes NAME.key and NAME.key_secret.")],
) -> None:
    """Generate a key pair for a gateway or a subscriber.

    The gateway needs its own pair (--key) and a directory with each subscriber's .key file (--allow).
    A subscriber needs its own pair (--key) and the gateway's .key file (--server-key).
    """
    for path in generate_key_files(name):
        print_path(path)
