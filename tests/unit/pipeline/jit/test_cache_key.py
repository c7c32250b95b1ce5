"""Cache keys change exactly when something that a kernel depends on changes."""

import collections
import enum

import numpy as np
import pytest

from tasktap.jit import compiler
from tasktap.jit.cache_key import compute_cache_key

SOURCE = """
LIMIT, UNUSED = 5, 6
TABLE = np.array([1, 2])
ENTRY = np.dtype([("a", "i4"), ("b", "i4")])
Op = enum.IntEnum("Op", "BEGIN END")

@jit.inline
def add_limit(number):
    return number + LIMIT

@jit.subroutine(jit.make_array_type(ENTRY))
def get_first_value(entries):
    return entries[0]["a"]

Pair = collections.namedtuple("Pair", "left right")

@jit.subroutine(jit.make_tuple_type(Pair, jit.INT64_TYPE, jit.INT64_TYPE))
def get_left(pair):
    return pair.left

def kernel(entries, pair):
    return get_left(pair) + add_limit(get_first_value(entries)) * TABLE[Op.BEGIN.value]
"""


def compute_kernel_key(source):
    namespace = {
        "__name__": "tasktap.example",
        "np": np,
        "enum": enum,
        "collections": collections,
        "jit": compiler,
    }
    exec(source, namespace)
    return compute_cache_key(namespace["kernel"])


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("= 5", "= 4"),
        ("[1, 2]", "[1, 3]"),
        ('"i4"), (', '"u4"), ('),
        ("BEGIN END", "END BEGIN"),
        ("number + ", "number - "),
        ("left right", "right left"),
    ],
)
def test_cache_key_changes_with_any_dependency(old_text, new_text):
    assert compute_kernel_key(SOURCE.replace(old_text, new_text)) != compute_kernel_key(SOURCE)


def test_cache_key_ignores_comments_and_unused_globals():
    changed_source = "\n# Moved down.\n" + SOURCE.replace("5, 6", "5, 7")
    assert compute_kernel_key(changed_source) == compute_kernel_key(SOURCE)


def test_cache_key_of_unsupported_global_raises_type_error():
    with pytest.raises(TypeError, match="object"):
        compute_kernel_key(SOURCE.replace("np.array([1, 2])", "object()"))
