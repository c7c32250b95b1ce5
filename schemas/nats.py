"""NATS server URLs, credentials, and validation of the names used in the fleet."""

import os
import re
from typing import Self

import msgspec

from tasktap.schemas.address import HOST_PATTERN, MAX_PORT
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.teams import JOB_TEAM_PREFIX, TEAM_NAME_PATTERN

NATS_URL_SCHEMES = ("nats://", "tls://")
LOGIN_FILE_FIELDS = ("creds", "ca", "cert", "key")
MAX_HOST_NAME_CHARACTERS = 100


class Login(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """NATS credentials. Each unset field defaults to an environment variable, such as TASKTAP_NATS_USER."""

    user: str | None = None
    password: str | None = None
    token: str | None = None
    creds: str | None = None
    ca: str | None = None
    cert: str | None = None
    key: str | None = None

    def __repr__(self) -> str:
        return "Login(...)"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return []

    def fill_from_environment(self) -> Self:
        fields = msgspec.structs.asdict(self).items()
        return type(self)(
            **{
                name: value or os.environ.get(f"TASKTAP_NATS_{name.upper()}") or None
                for name, value in fields
            }
        )


def is_nats_url(address: object) -> bool:
    return isinstance(address, str) and address.lstrip().lower().startswith(NATS_URL_SCHEMES)


def parse_server_urls(urls: str) -> list[str]:
    """Split and validate comma-separated `urls`.

    Errors never quote them, because they may contain a password.
    """
    if "@" in urls:
        raise TasktapError(
            "a NATS URL cannot hold credentials, which process lists would show; set TASKTAP_NATS_USER and"
            " TASKTAP_NATS_PASSWORD, or TASKTAP_NATS_TOKEN"
        )
    servers = [url.strip().lower().removesuffix("/") for url in urls.split(",")]
    for server in servers:
        match = re.fullmatch(rf"(?:nats|tls)://(?:{HOST_PATTERN})(?::(?P<port>\d{{1,5}}))?", server, re.ASCII)
        if not match or not 0 < int(match["port"] or 1) <= MAX_PORT:
            raise TasktapError("a NATS URL is nats://HOST:PORT or tls://HOST:PORT, or several with commas")
    return servers


def check_team_name(option: str, name: str) -> None:
    """Check only the syntax of `name`, because any host can create the team later."""
    if not (name.startswith(JOB_TEAM_PREFIX) or TEAM_NAME_PATTERN.fullmatch(name)):
        raise TasktapError(f"{option} {name[:80]!r} cannot be a team's name")


def check_printable_name(option: str, name: str) -> None:
    if not (0 < len(name) <= MAX_HOST_NAME_CHARACTERS and name.isprintable()):
        raise TasktapError(
            f"{option} must be 1 to {MAX_HOST_NAME_CHARACTERS} printable characters, not {name[:120]!r}"
        )
