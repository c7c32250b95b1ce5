"""Conversion of a `Login` to options of the NATS client. No error message contains a secret."""

import re
import ssl
from collections import UserString
from pathlib import Path
from typing import Any

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.nats import LOGIN_FILE_FIELDS, Login

MAX_CREDS_FILE_BYTES = 1 << 16
_CREDS_PATTERN = re.compile(
    rb"BEGIN NATS USER JWT-+\s+([\w.-]+)\s.*?BEGIN USER NKEY SEED-+\s+(SU[A-Z2-7]{56})\s", re.S
)


def build_connect_options(login: Login, urls: str) -> dict[str, Any]:
    if bool(login.user) != bool(login.password):
        raise TasktapError("NATS needs both a user and a password, or neither")
    if sum(map(bool, (login.user, login.token, login.creds))) > 1:
        raise TasktapError("give NATS only one of a user, a token and a creds file")
    if login.key and not login.cert:
        raise TasktapError("the NATS key needs its cert")
    for name in LOGIN_FILE_FIELDS:
        try:
            if path := getattr(login, name):
                Path(path).open("rb").close()
        except OSError as error:  # The secret itself may have been given instead of its path.
            raise TasktapError(f"cannot read the NATS {name} file: {error.strerror}") from None
    uses_tls = login.ca or login.cert or "tls://" in urls.lower()
    return {
        "user": login.user,
        "password": login.password,
        "token": login.token,
        "user_credentials": _read_creds_file(login.creds) if login.creds else None,
        "tls": _create_tls_context(login) if uses_tls else None,
    }


def _read_creds_file(path: str) -> UserString:
    """Return the JWT and seed of the file `path` in a normalized form.

    The library loops forever on a file with another format, and treats a carriage return as part of the seed.
    """
    with Path(path).open("rb") as file:
        creds_match = _CREDS_PATTERN.search(file.read(MAX_CREDS_FILE_BYTES))
    if not creds_match:
        raise TasktapError(f"{path} is not a NATS creds file: it needs a user's JWT and seed")
    jwt, seed = creds_match.groups()
    return UserString(f"BEGIN NATS USER JWT\n{jwt.decode()}\nBEGIN USER NKEY SEED\n{seed.decode()}\n")


def _create_tls_context(login: Login) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=login.ca)
    except ssl.SSLError:
        raise TasktapError(f"{login.ca} holds no PEM certificate") from None
    try:
        if login.cert:
            # Without `password`, OpenSSL would prompt for a passphrase on the terminal.
            context.load_cert_chain(login.cert, login.key, password="")
    except ssl.SSLError:
        raise TasktapError(f"{login.cert} and its key must be PEM, match, and have no passphrase") from None
    return context
