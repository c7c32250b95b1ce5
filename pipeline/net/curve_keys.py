"""Generates and loads the CURVE key files that authenticate a gateway and its remote subscribers."""

import os
import struct
from pathlib import Path

import zmq
import zmq.auth
from zmq.utils import z85

from tasktap.schemas.errors import TasktapError

KEY_BYTES = 32


def generate_key_files(stem: Path) -> tuple[Path, Path]:
    """Write and return STEM.key, which is public, and STEM.key_secret, which only its owner can read."""
    if stem.is_dir():
        raise TasktapError(f"{stem} is a directory; give a name for the keys, such as {stem / 'gateway'}")
    public_path = stem.with_name(f"{stem.name}.key")
    secret_path = stem.with_name(f"{stem.name}.key_secret")
    for path in (public_path, secret_path):
        if os.path.lexists(path):
            raise TasktapError(f"{path} exists already")
    stem.parent.mkdir(parents=True, exist_ok=True)
    secret_path.touch(0o600, exist_ok=False)  # Set the mode before the key is written.
    zmq.auth.create_certificates(stem.parent, stem.name)
    public_path.chmod(0o644)
    return public_path, secret_path


def load_public_key(path: str | os.PathLike[str]) -> bytes:
    public_key, _ = _load_key_file(path)
    return public_key


def load_key_pair(path: str | os.PathLike[str]) -> tuple[bytes, bytes]:
    """Return the public key and the secret key of a .key_secret file."""
    public_key, secret_key = _load_key_file(path)
    if secret_key is None:
        raise TasktapError(f"{path} contains no secret key; give the .key_secret file")
    if zmq.curve_public(secret_key) != public_key:
        raise TasktapError(f"{path} is corrupt: its two keys are not a pair")
    return public_key, secret_key


def load_allowed_keys(directory: str) -> set[bytes]:
    public_keys = {load_public_key(path) for path in Path(directory).glob("*.key")}
    if not public_keys:
        raise TasktapError(f"{directory}: --allow needs a directory that contains subscribers' .key files")
    return public_keys


def _load_key_file(path: str | os.PathLike[str]) -> tuple[bytes, bytes | None]:
    invalid_file_message = f"{path} is not a key file; create one with `tasktap keygen`"
    try:
        public_key, secret_key = zmq.auth.load_certificate(path)
    except OSError as error:
        raise TasktapError(f"{path}: {error.strerror or 'no such key file'}") from None
    except ValueError, IndexError:
        raise TasktapError(invalid_file_message) from None
    if not _is_valid_key(public_key) or (secret_key is not None and not _is_valid_key(secret_key)):
        raise TasktapError(invalid_file_message)
    return public_key, secret_key


def _is_valid_key(encoded_key: bytes) -> bool:
    try:
        return len(z85.decode(encoded_key)) == KEY_BYTES
    except KeyError, ValueError, struct.error:
        return False
