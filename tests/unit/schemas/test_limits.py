"""Consistency of the message size limits."""

from tasktap.schemas import limits
from tasktap.schemas.wire import ROW_DTYPE

MAX_HEADER_BYTES = 4096  # Without `groups`.
MAX_GROUP_OVERHEAD_BYTES = 1 + 3 + 9 + 9  # In MessagePack: the array, the length of its name, rank and size.
NAME_OFFSET_BYTES = 4


def test_largest_message_fits_max_message_bytes():
    body_bytes = (
        limits.MAX_MESSAGE_ROWS * ROW_DTYPE.itemsize
        + limits.MAX_MESSAGE_NAMES * NAME_OFFSET_BYTES
        + limits.MAX_MESSAGE_TEXT_BYTES
    )
    group_bytes = limits.MAX_GROUP_TEXT_BYTES + limits.MAX_GROUPS_PER_CHANNEL * MAX_GROUP_OVERHEAD_BYTES
    assert body_bytes + group_bytes + MAX_HEADER_BYTES <= limits.MAX_MESSAGE_BYTES


def test_max_message_names_fits_16_bit_indexes():
    assert limits.MAX_MESSAGE_NAMES <= 2**16
