"""The optional attributes of a task. `Details` is their only declaration.

To add an attribute, append an optional `int`, `UnixTimeNs` or `Dimensions` field to `Details`. Ring records,
messages, Arrow columns, exports, Perfetto arguments and `Feed` keywords are derived from the fields.

An attribute has one of two encodings:

- The first five fields are *type attributes*. Wire format version 1 specifies them as text after the name of
  the task's type, so each distinct combination is stored once per message.
- All later fields are *column attributes*: one int64 per task, in a column that exists only if a task of the
  message has a value. Their index in `COLUMN_ATTRIBUTES` is part of the feed protocol, so never reorder them.
"""

from typing import NamedTuple, get_args

import numpy as np
import numpy.typing as npt

type UnixTimeNs = int
type Dimensions = tuple[int, int, int]

FIELD_SEPARATOR = "\0"
NO_VALUE = -(2**63)  # In an attribute column, marks a task that has no value.
_TYPE_ATTRIBUTE_COUNT = 5
MAX_DIGITS = 18  # Any such number fits in an int64.


class Details(NamedTuple):
    """Optional attributes of a task or subtask. A value that the source does not have is None."""

    bytes: int | None = None
    peer: int | None = None  # The group rank of the other side of the transfer.
    group_rank: int | None = None
    group_size: int | None = None
    group: str | None = None
    launch_ns: UnixTimeNs | None = None  # The time at which the host launched the task.
    sequence: int | None = None  # A collective's number in its group.
    grid: Dimensions | None = None  # A kernel's number of blocks, as (x, y, z).
    block: Dimensions | None = None  # The number of threads in each block, as (x, y, z).


class ColumnAttribute(NamedTuple):
    name: str
    is_dimensions: bool  # The int64 is a `PACKED_DIMENSIONS_DTYPE` value, rather than a number.


TYPE_ATTRIBUTE_NAMES = Details._fields[:_TYPE_ATTRIBUTE_COUNT]
TEXT_ATTRIBUTE_NAMES = tuple(
    name for name in TYPE_ATTRIBUTE_NAMES if str in get_args(Details.__annotations__[name])
)
COLUMN_ATTRIBUTES = tuple(
    ColumnAttribute(name=name, is_dimensions=Dimensions in get_args(Details.__annotations__[name]))
    for name in Details._fields[_TYPE_ATTRIBUTE_COUNT:]
)
COLUMN_ATTRIBUTE_NAMES = tuple(attribute.name for attribute in COLUMN_ATTRIBUTES)
COLUMN_ATTRIBUTE_COUNT = len(COLUMN_ATTRIBUTES)
# These are range-checked, and corrected for clock skew, like a task's start and end.
TIME_ATTRIBUTE_NAMES = tuple(
    name for name in COLUMN_ATTRIBUTE_NAMES if UnixTimeNs in get_args(Details.__annotations__[name])
)

# The field widths cover CUDA's limits for a grid: 2^31 - 1 in x, and 65,535 in y and z.
PACKED_DIMENSIONS_DTYPE = np.dtype([("x", "<u4"), ("y", "<u2"), ("z", "<u2")])
MAX_DIMENSIONS = (2**32 - 1, 2**16 - 1, 2**16 - 1)


def list_masked_attributes(attribute_mask: int) -> tuple[str, ...]:
    """Return the names of the column attributes whose index is a set bit of `attribute_mask`."""
    return tuple(name for index, name in enumerate(COLUMN_ATTRIBUTE_NAMES) if attribute_mask >> index & 1)


def pack_dimensions(dimensions: npt.NDArray[np.integer]) -> npt.NDArray[np.int64]:
    """Pack an array of shape (n, 3) into n values. A row outside 1 to `MAX_DIMENSIONS` becomes NO_VALUE."""
    x, y, z = dimensions.astype(np.int64).T
    is_valid = ((dimensions >= 1) & (dimensions <= MAX_DIMENSIONS)).all(axis=1)
    return np.where(is_valid, x | y << 32 | z << 48, NO_VALUE)


def unpack_dimensions(values: npt.NDArray[np.int64]) -> npt.NDArray[np.uint32]:
    """Return an array of shape (n, 3). The rows of values that are NO_VALUE are meaningless."""
    packed = np.ascontiguousarray(values).view(PACKED_DIMENSIONS_DTYPE)
    return np.stack([packed["x"], packed["y"], packed["z"]], axis=1, dtype=np.uint32)


def encode_type_with_details(type_name: str, *values: int | str | None) -> str:
    """Join `type_name` and `values`, which are in the order of `TYPE_ATTRIBUTE_NAMES`."""
    texts = ("" if value is None else str(value) for value in (type_name, *values))
    return FIELD_SEPARATOR.join(text.replace(FIELD_SEPARATOR, "") for text in texts).rstrip(FIELD_SEPARATOR)


def decode_type_with_details(text: str) -> tuple[str, Details]:
    """Split `text` into the type name and its type attributes.

    An empty or omitted field decodes as None. So does an invalid number, which a feed client can send.
    """
    type_name, *fields = text.split(FIELD_SEPARATOR, _TYPE_ATTRIBUTE_COUNT)
    fields += [""] * (_TYPE_ATTRIBUTE_COUNT - len(fields))
    *number_fields, group = fields
    byte_count, peer, group_rank, group_size = map(_parse_number, number_fields)
    return type_name, Details(
        bytes=byte_count, peer=peer, group_rank=group_rank, group_size=group_size, group=group or None
    )


def _parse_number(text: str) -> int | None:
    if text.isascii() and text.isdigit() and len(text) <= MAX_DIGITS:
        return int(text)
    return None
