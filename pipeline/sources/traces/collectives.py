"""Derives a task's type and details from the values that Kineto copies into its `args`."""

import contextlib
import itertools
import operator
import re
from typing import Any, NamedTuple

import msgspec

from tasktap.schemas import attributes
from tasktap.sources.traces.events import TASK_TYPE_BY_CATEGORY, JsonScalar, TraceEvent

# The keys are c10::ScalarType names without suffixes, of which Float8 and Float4 (two per byte) have many.
_ELEMENT_BYTES_BY_DTYPE = {
    name: element_bytes
    for element_bytes, names in {
        1: "Bool Byte Char QInt8 QUInt8 Bits8 Float8 Float4",
        2: "Short UInt16 Half BFloat16 Bits16",
        4: "Int UInt32 Float QInt32 ComplexHalf",
        8: "Long UInt64 Double ComplexFloat",
        16: "ComplexDouble",
    }.items()
    for name in names.split()
}
_RANK_PATTERN = re.compile(r"[0-9]{1,9}")
# PyTorch numbers these with a separate counter, so their `Seq` is not a collective's number in its group.
POINT_TO_POINT_OPERATIONS = frozenset({"send", "recv"})
_COUNT_LIMIT = 10**18


class TaskDescriptor(NamedTuple):
    """The event fields that determine a task's type and details."""

    category: str
    bytes: JsonScalar
    collective: JsonScalar = None
    dtype: JsonScalar = None
    elements_in: JsonScalar = None
    elements_out: JsonScalar = None
    group: JsonScalar = None
    group_size: JsonScalar = None
    ranks: str | tuple[int, ...] | None = None
    source_rank: JsonScalar = None
    target_rank: JsonScalar = None


_get_collective_key = operator.attrgetter("cat", *(f"args.{field}" for field in TaskDescriptor._fields[1:]))


def get_descriptor_keys(tasks: list[TraceEvent]) -> list[tuple[Any, ...]]:
    """Return the fields of each task's TaskDescriptor.

    Only collectives, which are rare, get all the fields, because a short key is faster to look up.
    """
    return [
        _get_collective_key(task) if task.args.collective else (task.cat, task.args.bytes) for task in tasks
    ]


def parse_count(value: Any) -> int | None:
    """Return `value` as a non-negative integer, or None. Integral floats and strings are accepted."""
    with contextlib.suppress(msgspec.ValidationError):
        count = msgspec.convert(value if isinstance(value, int) else str(value), int | None, strict=False)
        return count if count is not None and 0 <= count < _COUNT_LIMIT else None
    return None


class DistributedInfo:
    """A trace's `distributedInfo`. Any part of it may be absent."""

    def __init__(self, info: Any) -> None:
        info = info if isinstance(info, dict) else {}
        self.rank = parse_count(info.get("rank"))
        self.world_size = parse_count(info.get("world_size"))
        groups = info.get("pg_config")
        self._rank_list_by_group = {
            str(group.get("pg_name")): _RankList(group.get("ranks"))
            for group in (groups if isinstance(groups, list) else ())
            if isinstance(group, dict)
        }
        self._rank_list_by_argument: dict[Any, _RankList] = {}

    def encode_task_type(self, descriptor: TaskDescriptor, rank: int | None) -> str:
        """Return the type and details of a task that `rank` ran."""
        if not descriptor.collective:
            return attributes.encode_type_with_details(
                TASK_TYPE_BY_CATEGORY[descriptor.category], parse_count(descriptor.bytes)
            )
        peer = parse_count(
            descriptor.source_rank if descriptor.target_rank is None else descriptor.target_rank
        )
        group = None if descriptor.group is None else str(descriptor.group)
        return attributes.encode_type_with_details(
            TASK_TYPE_BY_CATEGORY[descriptor.category],
            _compute_collective_bytes(descriptor),
            self._find_group_rank(peer, descriptor),
            self._find_group_rank(rank, descriptor),
            parse_count(descriptor.group_size),
            group,
        )

    def _find_group_rank(self, rank: int | None, descriptor: TaskDescriptor) -> int | None:
        """Convert the world rank `rank` to an index in the task's group. Return None if that is unknown."""
        if rank is None:
            return None
        group_size = parse_count(descriptor.group_size)
        if descriptor.ranks not in self._rank_list_by_argument:
            self._rank_list_by_argument[descriptor.ranks] = _RankList(descriptor.ranks)
        argument_list = self._rank_list_by_argument[descriptor.ranks]
        configured_list = self._rank_list_by_group.get(str(descriptor.group))
        for rank_list in filter(None, (argument_list, configured_list)):
            index = rank_list.find_index(rank, group_size, self.world_size)
            if index is not None:
                return index
        return None


class _RankList:
    """The world ranks of a group's members. A long list has `...` instead of most of them."""

    def __init__(self, ranks: Any) -> None:
        self._is_present = ranks is not None
        head_text, ellipsis, tail_text = str(ranks).partition("...")
        members = [int(rank) for rank in _RANK_PATTERN.findall(head_text)]
        self._index_by_rank = {rank: index for index, rank in enumerate(members)}
        self._last_rank = next(map(int, reversed(_RANK_PATTERN.findall(tail_text))), None)
        self._may_be_world = members == list(range(len(members))) and bool(ellipsis or not members)
        self._first_rank = members[0] if members else 0
        strides = {second - first for first, second in itertools.pairwise(members)}
        self._stride = strides.pop() if len(strides) == 1 else 0

    def find_index(self, rank: int, group_size: int | None, world_size: int | None) -> int | None:
        """Return the index of `rank` in the group, or None unless it is certain."""
        if not self._is_present:
            return None
        if group_size and group_size == world_size and self._may_be_world:
            return rank if rank < group_size else None
        if group_size and self._stride:
            members = range(self._first_rank, self._first_rank + self._stride * group_size, self._stride)
            if members[-1] == self._last_rank and rank in members:
                return members.index(rank)
        return self._index_by_rank.get(rank)


def _compute_collective_bytes(descriptor: TaskDescriptor) -> int | None:
    """Return the larger of the input and output sizes, which is the full buffer of a gather or scatter."""
    counts = [
        count
        for count in map(parse_count, (descriptor.elements_in, descriptor.elements_out))
        if count is not None
    ]
    element_bytes = _ELEMENT_BYTES_BY_DTYPE.get(str(descriptor.dtype).partition("_")[0])
    return max(counts) * element_bytes if counts and element_bytes else None
