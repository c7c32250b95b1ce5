"""Hashing and comparison of byte arrays."""

import numpy as np
import pytest

from tasktap.jit.byte_strings import are_bytes_equal, hash_bytes
from tasktap.jit.compiler import INT64_TYPE, kernel, make_array_type

BYTES_TYPE = make_array_type("u1")


@kernel(BYTES_TYPE, INT64_TYPE)
def call_hash_bytes(text, seed):
    return hash_bytes(text, seed)


@kernel(BYTES_TYPE, BYTES_TYPE)
def call_are_bytes_equal(left, right):
    return are_bytes_equal(left, right)


@pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 16, 23])
def test_hash_and_equality_depend_on_length_and_every_byte_but_not_on_adjacent_memory(length):
    text = np.zeros(length, np.uint8)
    unaligned_copy = np.pad(text, 9, constant_values=255)[9:-9]
    assert call_are_bytes_equal(text, unaligned_copy)
    assert call_hash_bytes(text, 0) == call_hash_bytes(unaligned_copy, 0) != call_hash_bytes(text, 1)
    for other_text in [np.zeros(length + 1, np.uint8), *np.eye(length, dtype=np.uint8)]:
        assert not call_are_bytes_equal(text, other_text)
        assert call_hash_bytes(text, 0) != call_hash_bytes(other_text, 0)


@pytest.mark.parametrize("pattern", ["{}", "kernel_{:05}", "{:05}_with_a_long_common_suffix"])
def test_hash_bytes_spreads_similar_names_over_low_bits(pattern):
    names = [np.frombuffer(bytearray(pattern.format(index).encode()), np.uint8) for index in range(4096)]
    slots = {call_hash_bytes(name, 0) & 4095 for name in names}
    assert len(slots) > 2500  # A random function fills 2,589 on average.
