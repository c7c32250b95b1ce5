"""A packed list of names, used for all names of a channel and for the names of one message."""

from typing import NamedTuple

import numpy as np

from tasktap.jit.compiler import Array, inline, kernel, make_array_type, make_tuple_type
from tasktap.jit.intrinsics import move_bytes
from tasktap.schemas import limits
from tasktap.shm.memory import allocate_sparse_array

NAME_LIST_CAPACITY = 1 + limits.MAX_RETAINED_NAMES + limits.MAX_GENERATION_NAMES
NAME_LIST_CAPACITY_BYTES = (
    limits.MAX_RETAINED_NAME_BYTES + limits.MAX_GENERATION_BYTES + limits.MAX_NAME_BYTES
)

NAME_COUNTS_DTYPE = np.dtype([("name_count", "i8"), ("text_bytes", "i8"), ("retained_count", "i8")])


class NameList(NamedTuple):
    """Name n is `text[offsets[n]:offsets[n + 1]]`. Name 0 is empty, and is included in `name_count`."""

    text: Array
    offsets: Array
    counts: Array


NAME_LIST_TYPE = make_tuple_type(
    NameList, make_array_type("u1"), make_array_type("u4"), make_array_type(NAME_COUNTS_DTYPE)
)


def create_name_list(name_capacity: int, text_bytes: int) -> NameList:
    counts = np.zeros(1, NAME_COUNTS_DTYPE)
    counts["name_count"] = 1
    return NameList(
        text=allocate_sparse_array(text_bytes, np.uint8),
        offsets=allocate_sparse_array(name_capacity + 1, np.uint32),
        counts=counts,
    )


def get_used_names(names: NameList) -> tuple[Array, Array]:
    """Return views of the used parts of `names.offsets` and `names.text`."""
    name_count, text_bytes, _ = names.counts.item()
    return names.offsets[: name_count + 1], names.text[:text_bytes]


@inline
def add_text(names: NameList, text: Array) -> None:
    counts = names.counts[0]
    move_bytes(names.text, counts["text_bytes"], text)
    counts["text_bytes"] += len(text)


@inline
def finish_name(names: NameList) -> int:
    """Make the text that was added since the last name into a new name, and return its index."""
    counts = names.counts[0]
    counts["name_count"] += 1
    names.offsets[counts["name_count"]] = counts["text_bytes"]
    return counts["name_count"] - 1  # type: ignore[no-any-return]


@inline
def get_name_index(names: NameList, name_id: int) -> int:
    """Return the list index of `name_id`.

    Names retained from earlier generations come first in the list, and have ids above MAX_GENERATION_NAMES.
    """
    if name_id > limits.MAX_GENERATION_NAMES:
        return name_id - limits.MAX_GENERATION_NAMES
    return name_id + names.counts[0]["retained_count"] if name_id else 0


@kernel(NAME_LIST_TYPE, make_array_type("u4"))
def _compact_names(names: NameList, new_ids: Array) -> int:
    """Retain the names whose element of `new_ids` is nonzero, and store their new ids there.

    Returns the number of those names that were dropped because of the retention limits.
    """
    counts = names.counts[0]
    previous_name_count = counts["name_count"]
    retained_count = counts["retained_count"]
    counts["name_count"] = 1
    counts["text_bytes"] = 0
    new_ids[0] = 0
    lost_count = 0
    end = 0
    for name_index in range(1, previous_name_count):
        name_id = (
            limits.MAX_GENERATION_NAMES + name_index
            if name_index <= retained_count
            else name_index - retained_count
        )
        start = end
        end = names.offsets[name_index + 1]
        if not new_ids[name_id]:
            continue
        if (
            counts["name_count"] > limits.MAX_RETAINED_NAMES
            or counts["text_bytes"] + end - start > limits.MAX_RETAINED_NAME_BYTES
        ):
            new_ids[name_id] = 0
            lost_count += 1
        else:
            add_text(names, names.text[start:end])
            new_ids[name_id] = limits.MAX_GENERATION_NAMES + finish_name(names)
    counts["retained_count"] = counts["name_count"] - 1
    return lost_count


def remove_unused_names(names: NameList, name_id_columns: list[Array]) -> int:
    """Remove the names that no array in `name_id_columns` refers to, and renumber the ids in place.

    Returns the number of referenced names that were dropped because of the retention limits.
    """
    new_ids = allocate_sparse_array(NAME_LIST_CAPACITY, np.uint32)
    for column in name_id_columns:
        new_ids[column] = 1
    lost_count = _compact_names(names, new_ids)
    for column in name_id_columns:
        column[:] = new_ids[column]
    return lost_count
