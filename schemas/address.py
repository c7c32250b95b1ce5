"""Parsing of `PORT` and `HOST:PORT` listen addresses."""

import re

from tasktap.schemas.errors import TasktapError

LOOPBACK_ADDRESS = "127.0.0.1"
MAX_PORT = 65535
HOST_PATTERN = (
    r"\[(?P<ipv6>[0-9A-Fa-f:.]{2,45}(?:%[\w.-]{1,15})?)\]|(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63}){0,20}\.?)"
)


def split_address(option: str, address: str) -> tuple[str, int]:
    """Return the host and port of `address`. `option` names the setting in the error message.

    A bare port means the loopback address. `:PORT` is rejected, because other tools read it as all
    interfaces.
    """
    match = re.fullmatch(rf"(?:(?:{HOST_PATTERN}):)?(?P<port>\d{{1,5}})", address, re.ASCII)
    if not match or not 0 < int(match["port"]) <= MAX_PORT:
        raise TasktapError(
            f"{option} must be PORT or HOST:PORT, such as 19464 for this host or 0.0.0.0:19464 for all, "
            f"with a port from 1 to 65535, not {address[:100]!r}"
        )
    return match["ipv6"] or match["name"] or LOOPBACK_ADDRESS, int(match["port"])
