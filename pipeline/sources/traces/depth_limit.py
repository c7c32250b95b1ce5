"""Limits the nesting depth of a trace, which the JSON decoders limit only by the size of the C stack."""

import re
from typing import Any

import numpy as np

MAX_NESTING_DEPTH = 1000
_WORD_BITS = 64
_CHUNK_BYTES = 1 << 20
_BRACKET_TO_BRACE_BIT = 0x20  # Setting this bit turns "[" into "{", and "]" into "}".
# The closing quote is optional, so that an unterminated string is scanned only once.
JSON_STRING_PATTERN = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"?')
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[]{}"))


def exceeds_nesting_limit(text: bytes | memoryview) -> bool:
    """Return whether arrays and objects in `text` nest more than MAX_NESTING_DEPTH levels deep."""
    if len(text) <= MAX_NESTING_DEPTH or _estimate_depth(text) + _WORD_BITS <= MAX_NESTING_DEPTH:
        return False
    brackets = np.frombuffer(JSON_STRING_PATTERN.sub(b"", text).translate(None, _NON_BRACKET_BYTES), np.uint8)
    depth = 0
    for start in range(0, len(brackets), _CHUNK_BYTES):
        is_opening = brackets[start : start + _CHUNK_BYTES] | _BRACKET_TO_BRACE_BIT == ord("{")
        depths = depth + np.where(is_opening, 1, -1).cumsum()
        if depths.max() > MAX_NESTING_DEPTH:
            return True
        depth = int(depths[-1])
    return False


def _estimate_depth(text: bytes | memoryview) -> int:
    """Return the greatest rise in depth between multiples of 64 bytes, counting brackets in strings too."""
    characters = np.frombuffer(text, np.uint8, len(text) // _WORD_BITS * _WORD_BITS)
    scratch = np.empty_like(characters)  # Further temporary arrays cost more in page faults than the work.

    def count_braces_per_word(brace: str) -> np.ndarray[Any, np.dtype[np.uint8]]:
        np.bitwise_or(characters, _BRACKET_TO_BRACE_BIT, out=scratch)
        matches = np.equal(scratch, ord(brace), out=scratch.view(np.bool_))
        return np.bitwise_count(np.packbits(matches).view(np.uint64))

    depths = (count_braces_per_word("{") - count_braces_per_word("}")).view(np.int8).cumsum(dtype=np.int32)
    return max(int(depths.max()), 0) - min(int(depths.min()), 0)
