"""Converts external text to a label value."""

import hashlib

MAX_LABEL_CHARACTERS = 200


def sanitize_label(text: str) -> str:
    """Escape and truncate `text`. A truncated label ends in a hash, so that distinct texts stay distinct."""
    label = text[: MAX_LABEL_CHARACTERS + 1]
    if not label.isprintable():
        label = "".join(
            character if character.isprintable() else repr(character)[1:-1] for character in label
        )
    if len(label) <= MAX_LABEL_CHARACTERS:
        return label
    digest = hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
    return f"{label[: MAX_LABEL_CHARACTERS - len(digest) - 1]}~{digest}"
