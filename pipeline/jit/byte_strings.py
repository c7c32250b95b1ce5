"""Hashing and comparison of byte arrays, one 64-bit word at a time. Only kernels can call these."""

from tasktap.jit.compiler import Array, inline, int64, uint64
from tasktap.jit.intrinsics import load_word

_WORD_BYTES = 8
_HASH_MULTIPLIER = 0x1E3779B97F4A7C15


@inline
def _mix_word(state: int, word: int) -> int:
    product = (state ^ word) * _HASH_MULTIPLIER
    return product ^ int64(uint64(product) >> uint64(32))


@inline
def hash_bytes(text: Array, seed: int) -> int:
    """Return a 32-bit hash of `text` and `seed`, whose low bits can index a power-of-two table.

    The value may change between releases, so it must not be stored in a file or sent.
    """
    state = (seed + (len(text) << 32)) * _HASH_MULTIPLIER
    last_word = 0
    if len(text) >= _WORD_BYTES:
        for offset in range(0, len(text) - _WORD_BYTES, _WORD_BYTES):
            state = _mix_word(state, load_word(text, offset))
        last_word = load_word(text, len(text) - _WORD_BYTES)  # It may overlap the previous word.
    else:
        for offset in range(len(text)):
            last_word = last_word << 8 | int64(text[uint64(offset)])
    return _mix_word(state, last_word) * _HASH_MULTIPLIER >> 32 & 0xFFFFFFFF


@inline
def are_bytes_equal(left: Array, right: Array) -> bool:
    if len(left) != len(right):
        return False
    difference = 0
    aligned_bytes = len(left) & -_WORD_BYTES
    for offset in range(0, aligned_bytes, _WORD_BYTES):
        difference |= load_word(left, offset) ^ load_word(right, offset)
    for offset in range(aligned_bytes, len(left)):
        difference |= int64(left[uint64(offset)] ^ right[uint64(offset)])
    return difference == 0
