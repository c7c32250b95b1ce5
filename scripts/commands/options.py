"""Options that several commands share, their defaults, and their parsing.

The aliases are plain assignments because Typer reads the `Annotated` metadata at run time.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from tasktap.schemas.errors import TasktapError
lazy from tasktap.schemas.nats import is_nats_url, parse_server_urls
lazy from tasktap.schemas.settings import Settings


class LazyDefault:
    """An option default that is computed only when its command runs or prints its help.

    Typer calls a callable default for its value, and shows `str(default)` in the help.
    """

    def __init__(self, get_value: Callable[[], object]) -> None:
        self._get_value = get_value

    def __call__(self) -> object:
        return self._get_value()

    def __str__(self) -> str:
        return str(self._get_value())


class _LazySettingDefaults:
    def __getattr__(self, name: str) -> LazyDefault:
        return LazyDefault(lambda: getattr(Settings(), name))


# `DEFAULTS.workers` is the default of `Settings.workers`. Importing `Settings` loads NumPy, which would
# double the startup time of `--help` and `status`.
DEFAULTS = cast("Settings", _LazySettingDefaults())

SOURCES_HELP = "A capture or a directory of them, a recording, ascend[:0,1], feed, or synthetic:devices=8,..."
GATEWAY_HELP = "A gateway's address. [default: the local run]"
MIN_DISPLAY_SECONDS = 0.1
MAX_DISPLAY_SECONDS = 1e6
_MAX_DEVICE_NUMBER = 2**31
_TIME_FORMATS = "2027-01-31T12:00:00.25, Unix seconds or Unix nanoseconds"

SourcesArgument = Annotated[list[str], Argument(metavar="SOURCE", help=SOURCES_HELP)]
RunDirectoryOption = Annotated[
    str | None,
    Option("--dir", metavar="DIR", help="The run directory. [default: $TASKTAP_DIR, else /tmp/tasktap-UID]"),
]
TemporaryRunDirectoryOption = Annotated[
    str | None,
    Option("--dir", metavar="DIR", help="A run directory, so that other commands can connect to this run."),
]
WorkerCountOption = Annotated[
    int, Option("--workers", metavar="N", help="The number of assembler processes. A channel uses one.")
]
KindsOption = Annotated[
    str | None,
    Option(metavar="LIST", help="Publish only these task kinds: compute,communication,copy,sync,other."),
]
FollowOption = Annotated[
    bool, Option("--follow", help="Read captures as they are written, and new ones as they appear.")
]
TeamOption = Annotated[str | None, Option("--team", metavar="NAME", help="Only this team.")]
KernelKindsConfigOption = Annotated[
    Path | None, Option("--config", metavar="FILE", help="Read kernel_kinds from this config file.")
]
HangSecondsOption = Annotated[
    float, Option(metavar="S", help="Restart a child process that is unresponsive for this long.")
]
StallSecondsOption = Annotated[
    float, Option(metavar="S", help="The minimum timeout after which a task is reported as a stall.")
]
StragglerPercentOption = Annotated[
    float, Option(metavar="P", help="Report a device whose kernels take P percent longer than its peers'.")
]
OutputFileOption = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="FILE",
        help="A .csv, .jsonl, .parquet or .pftrace file, or - for CSV on standard output.",
    ),
]
DevicesOption = Annotated[
    list[int] | None,
    Option("--device", metavar="N", min=0, max=_MAX_DEVICE_NUMBER, help="Only this device. Repeatable."),
]
FromTimeOption = Annotated[
    str | None, Option("--from", metavar="TIME", help=f"The start of the time range: {_TIME_FORMATS}.")
]
ToTimeOption = Annotated[str | None, Option("--to", metavar="TIME", help="The end of the time range.")]
SecretKeyOption = Annotated[str | None, Option(metavar="FILE", help="Your .key_secret file.")]
ServerKeyOption = Annotated[str | None, Option(metavar="FILE", help="The gateway's .key file.")]
NatsUrlOption = Annotated[
    str | None, Option("--nats", metavar="URL", help="Read the fleet, at nats://HOST:PORT.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


def check_address(address: str | None) -> None:
    if address and "://" not in address:
        raise TasktapError(f"{address!r} is not tcp://HOST:PORT; to read a capture, use `tasktap export`")


def parse_kinds(text: str) -> tuple[str, ...]:
    return tuple(kind.strip().lower() for kind in text.split(","))


def resolve_fleet_url(
    nats_url: str | None,
    arguments: list[str],
    *,
    local_only_values: Iterable[object],
    fleet_only_options: Mapping[str, Any],
) -> str | None:
    """Return the NATS URL from `nats_url` or the positional `arguments`, or None if there is none.

    With a URL, each of `local_only_values` must be None. Without one, no fleet-only option may be set.
    """
    if nats_url is None and not any(map(is_nats_url, arguments)):
        for option_name, value in fleet_only_options.items():
            if value:
                raise TasktapError(f"{option_name} goes with --nats URL")
        return None
    url, *other_sources = arguments if nats_url is None else [nats_url, *arguments]
    if other_sources or any(value is not None for value in local_only_values):
        raise TasktapError("the fleet is read alone, with no other source, and no --dir, --speed or keys")
    return ",".join(parse_server_urls(url))
