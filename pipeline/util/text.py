"""Conversion of external text and paths to strings that can be encoded as UTF-8."""

import os


def sanitize_text(text: str, max_characters: int | None = None) -> str:
    """Truncate `text` to `max_characters`, and replace each lone surrogate with "?"."""
    return text[:max_characters].encode(errors="replace").decode()


def sanitize_path(path: str | os.PathLike[str], max_bytes: int | None = None) -> str:
    """Return the last `max_bytes` of `path`, with U+FFFD for each byte that is not valid UTF-8."""
    encoded_path = os.fsencode(path)
    if max_bytes is not None:
        encoded_path = encoded_path[-max_bytes:]
    return encoded_path.decode(errors="replace")
