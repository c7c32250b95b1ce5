"""Attaches HCCL's attributes to launches: the group, ranks and bytes of a task and of its subtasks.

HCCL's records have no task id, so they are joined to launches through spans. A *step* is a span at
HCCL_LEVEL. It encloses the launches of one task, and an hccl_info record for that task or for each of its
subtasks. A collective's launch span encloses its steps and one hccl_op_info record. A launch with any of
these records gets an entry in `dictionary.details`, which is its type name followed by the attributes.
"""

from typing import NamedTuple

import numpy as np

from tasktap.jit.byte_strings import are_bytes_equal, hash_bytes
from tasktap.jit.compiler import Array, StructElement, inline, int64, kernel, make_array_type, uint64
from tasktap.schemas.limits import MAX_NAME_BYTES
from tasktap.schemas.wire import Kind
from tasktap.shm import attribute_table
from tasktap.shm.attribute_table import UNKNOWN_VALUE
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.dictionary import CAPTURE_DICTIONARY_TYPE, CaptureDictionary, find_entry
from tasktap.sources.ascend.host import span_lookup
from tasktap.sources.ascend.host.span_lookup import NO_INDEX, SPAN_INDEX_TYPE, SpanIndex
from tasktap.sources.ascend.host.span_window import SPAN_DTYPE, SpanFilter, SpanWindow, copy_matching_spans
from tasktap.sources.ascend.host.task_tracks import FLAG_HAS_DETAILS, LAUNCH_DTYPE
from tasktap.sources.ascend.record_series import SeriesOpener

MAX_GROUP_NAME_BYTES = 512
# An hccl_info or hccl_op_info record as a span of zero length, whose `name_hash` is that of the group.
HCCL_SPAN_DTYPE = np.dtype(
    [
        *SPAN_DTYPE.descr,
        ("size_bytes", "i8"),
        ("peer_rank", "i4"),
        ("rank", "i4"),
        ("rank_count", "i4"),
        ("subtask", "i4"),
    ]
)
# How much of `dictionary.details` is in use, and how many records the current call has dropped.
_DETAIL_USAGE_DTYPE = np.dtype([("entry_count", "i8"), ("used_bytes", "i8"), ("dropped_record_count", "i8")])
_DETAIL_HASH_SLOTS = 1 << 16
_MAX_ELEMENT_COUNT = 1 << 54  # The size in bytes must not overflow.
_ELEMENT_BYTES_BY_DATA_TYPE = np.array(
    [formats.HCCL_ELEMENT_BYTES.get(data_type, 0) for data_type in range(256)], np.int64
)
_INDEX_ARRAY_TYPE = make_array_type("i8")
_HCCL_SPAN_ARRAY_TYPE = make_array_type(HCCL_SPAN_DTYPE)


class HcclRecords(NamedTuple):
    steps: Array
    task_infos: Array  # From hccl_info.
    op_infos: Array  # From hccl_op_info.


class HcclAnnotator:
    """Reads the HCCL series. `positions` has the position of each of `windows`, or is empty to start at 0."""

    def __init__(self, open_series: SeriesOpener, positions: tuple[int, ...]) -> None:
        remaining_positions = iter(positions)
        self.step_windows = [
            SpanWindow(open_series(series), span_lookup.extract_hccl_steps, next(remaining_positions, 0))
            for series in formats.API_EVENT_SERIES
        ]
        self.task_info_windows = [
            SpanWindow(
                open_series(series), _extract_task_infos, next(remaining_positions, 0), HCCL_SPAN_DTYPE
            )
            for series in formats.HCCL_INFO_SERIES
        ]
        self.op_info_windows = [
            SpanWindow(open_series(series), _extract_op_infos, next(remaining_positions, 0), HCCL_SPAN_DTYPE)
            for series in formats.HCCL_OP_INFO_SERIES
        ]
        self.windows = [*self.step_windows, *self.task_info_windows, *self.op_info_windows]
        self._detail_usage = np.zeros(1, _DETAIL_USAGE_DTYPE)
        self._detail_hash_table = np.zeros(_DETAIL_HASH_SLOTS, np.uint32)

    def copy_matching_records(self, span_filter: SpanFilter) -> HcclRecords:
        return HcclRecords(
            steps=copy_matching_spans(span_filter, self.step_windows),
            task_infos=copy_matching_spans(span_filter, self.task_info_windows),
            op_infos=copy_matching_spans(span_filter, self.op_info_windows),
        )

    def annotate_launches(
        self, launches: Array, operator_index: SpanIndex, records: HcclRecords, dictionary: CaptureDictionary
    ) -> int:
        """Attach the attributes in `records` to `launches`. Return how many records a size limit dropped.

        This overwrites `launches["thread"]`, which shares storage with `details`, and may invalidate the
        detail entries of earlier calls.
        """
        usage = self._detail_usage[0]
        details = dictionary.details
        # Start again early, so that most of the storage is free for the launches of one call.
        if usage["entry_count"] > len(details.ring_ids) // 4 or usage["used_bytes"] > len(details.text) // 16:
            usage["entry_count"] = 0
            usage["used_bytes"] = 0
        usage["dropped_record_count"] = 0

        step_index = span_lookup.build_span_index(records.steps)
        first_info_by_step, next_info_indexes = _group_records_by_span(step_index, records.task_infos)
        step_by_launch = span_lookup.find_enclosing_spans(step_index, launches)

        # An AI CPU collective's span encloses other launch spans, so only spans with an op record count.
        first_op_by_operator, _ = _group_records_by_span(operator_index, records.op_infos)
        collective_indexes = np.flatnonzero(first_op_by_operator != NO_INDEX)
        collective_span_index = span_lookup.build_span_index(operator_index.spans.take(collective_indexes))
        collective_by_launch = span_lookup.find_enclosing_spans(collective_span_index, launches)
        op_by_launch = np.append(first_op_by_operator[collective_indexes], NO_INDEX)[collective_by_launch]

        launches["kind"][(step_by_launch != NO_INDEX) | (op_by_launch != NO_INDEX)] = Kind.COMMUNICATION
        _write_launch_details(
            launches,
            first_info_by_step[step_by_launch],
            next_info_indexes,
            records.task_infos,
            op_by_launch,
            records.op_infos,
            dictionary,
            self._detail_usage,
            self._detail_hash_table,
        )
        return int(usage["dropped_record_count"])


def _group_records_by_span(span_index: SpanIndex, records: Array) -> tuple[Array, Array]:
    """Return each span's `records` as a linked list, newest first: the list heads, and each record's next.

    The heads have one extra element, so that indexing them with NO_INDEX gives NO_INDEX.
    """
    head_indexes = np.full(len(span_index.spans) + 1, NO_INDEX)
    next_indexes = np.empty(len(records), np.int64)
    _link_records(span_index, records, head_indexes, next_indexes)
    return head_indexes, next_indexes


@kernel(SPAN_INDEX_TYPE, _HCCL_SPAN_ARRAY_TYPE, _INDEX_ARRAY_TYPE, _INDEX_ARRAY_TYPE)
def _link_records(span_index: SpanIndex, records: Array, head_indexes: Array, next_indexes: Array) -> None:
    for index in range(len(records)):
        thread = records[index]["thread"]
        timestamp = records[index]["begin"]
        enclosing_index = span_lookup.find_innermost_span(span_index, thread, timestamp)
        if enclosing_index == NO_INDEX:  # Unlike a launch, an HCCL record also counts at a span's begin.
            enclosing_index = span_lookup.find_innermost_span(span_index, thread, timestamp + 1)
        next_indexes[index] = NO_INDEX
        if enclosing_index != NO_INDEX:
            next_indexes[index] = head_indexes[uint64(enclosing_index)]
            head_indexes[uint64(enclosing_index)] = index


@inline
def _validate_rank(rank: int) -> int:
    return int64(rank) if rank < attribute_table.MAX_RANKS else UNKNOWN_VALUE


@kernel(make_array_type(formats.HCCL_INFO_DTYPE), _HCCL_SPAN_ARRAY_TYPE)
def _extract_task_infos(records: Array, infos: Array) -> tuple[int, int]:
    """The `SpanExtractor` for hccl_info records."""
    max_timestamp = 0
    for index, record in enumerate(records):
        timestamp = record["timestamp"]
        info = infos[index]
        info["begin"] = timestamp
        info["end"] = timestamp
        info["thread"] = record["thread"]
        info["name_hash"] = record["group_hash"]
        # A notify task transfers no data.
        info["size_bytes"] = record["size_bytes"] if record["size_bytes"] > 0 else UNKNOWN_VALUE
        info["peer_rank"] = _validate_rank(record["peer_rank"])
        info["rank"] = _validate_rank(record["rank"])
        info["rank_count"] = _validate_rank(record["rank_count"]) if record["rank_count"] else UNKNOWN_VALUE
        info["subtask"] = max(record["subtask"], NO_INDEX)
        max_timestamp = max(max_timestamp, timestamp)
    return len(records), max_timestamp


@kernel(make_array_type(formats.HCCL_OP_INFO_DTYPE), _HCCL_SPAN_ARRAY_TYPE)
def _extract_op_infos(records: Array, infos: Array) -> tuple[int, int]:
    """The `SpanExtractor` for hccl_op_info records."""
    max_timestamp = 0
    for index, record in enumerate(records):
        timestamp = record["timestamp"]
        element_bytes = _ELEMENT_BYTES_BY_DATA_TYPE[record["data_type"]]
        is_size_known = element_bytes and 0 < record["element_count"] < _MAX_ELEMENT_COUNT
        info = infos[index]
        info["begin"] = timestamp
        info["end"] = timestamp
        info["thread"] = record["thread"]
        info["name_hash"] = record["group_hash"]
        info["size_bytes"] = record["element_count"] * element_bytes if is_size_known else UNKNOWN_VALUE
        info["peer_rank"] = UNKNOWN_VALUE
        info["rank"] = UNKNOWN_VALUE
        info["rank_count"] = UNKNOWN_VALUE
        info["subtask"] = NO_INDEX
        max_timestamp = max(max_timestamp, timestamp)
    return len(records), max_timestamp


@inline
def _write_group_field(text: Array, offset: int, dictionary: CaptureDictionary, group_hash: int) -> int:
    """Write a separator and the group's name at `offset`, and return the end offset.

    A group that `dictionary` lacks is written as its decimal hash, as in the vendor's exports.
    """
    names = dictionary.names
    entry = find_entry(dictionary, group_hash)
    text[offset] = 0
    if not entry:
        return attribute_table.write_decimal(text, offset + 1, group_hash) if group_hash else offset + 1
    name_end = min(names.ends[entry], names.starts[entry] + MAX_GROUP_NAME_BYTES)
    while name_end < names.ends[entry] and names.text[name_end] & 0xC0 == 0x80:  # A UTF-8 continuation byte.
        name_end -= 1
    return attribute_table.write_text(text, offset + 1, names.text[names.starts[entry] : name_end])


@inline
def _write_subtask_table(
    text: Array,
    offset: int,
    task_infos: Array,
    next_info_indexes: Array,
    info_index: int,
    usage: StructElement,
) -> int:
    """Write one word per subtask of the list that starts at `info_index`, and return the end offset."""
    table = text[offset:]
    word_count = 0
    while info_index != NO_INDEX:
        info = task_infos[info_index]
        subtask = int64(info["subtask"])
        if subtask >= attribute_table.MAX_TABLE_SUBTASKS:
            usage["dropped_record_count"] += 1
        elif subtask != NO_INDEX:
            for skipped_subtask in range(word_count, subtask):
                attribute_table.write_subtask_entry(table, skipped_subtask, UNKNOWN_VALUE, UNKNOWN_VALUE)
            attribute_table.write_subtask_entry(table, subtask, info["size_bytes"], int64(info["peer_rank"]))
            word_count = max(word_count, subtask + 1)
        info_index = next_info_indexes[info_index]
    return offset + word_count * attribute_table.WORD_BYTES


@inline
def _intern_detail_text(
    dictionary: CaptureDictionary, usage: StructElement, hash_table: Array, end: int
) -> int:
    """Return an entry for the text from `usage["used_bytes"]` to `end`. A recent equal entry is reused."""
    details = dictionary.details
    start = usage["used_bytes"]
    slot = hash_bytes(details.text[start:end], 0) & (len(hash_table) - 1)
    entry = int64(hash_table[slot])
    if not 0 < entry <= usage["entry_count"] or not are_bytes_equal(
        details.text[start:end], details.text[details.starts[entry] : details.ends[entry]]
    ):
        usage["entry_count"] += 1
        usage["used_bytes"] = end
        entry = usage["entry_count"]
        hash_table[slot] = entry
        details.starts[entry] = start
        details.ends[entry] = end
        details.ring_ids[entry] = 0
    return entry


@kernel(
    make_array_type(LAUNCH_DTYPE),
    _INDEX_ARRAY_TYPE,
    _INDEX_ARRAY_TYPE,
    _HCCL_SPAN_ARRAY_TYPE,
    _INDEX_ARRAY_TYPE,
    _HCCL_SPAN_ARRAY_TYPE,
    CAPTURE_DICTIONARY_TYPE,
    make_array_type(_DETAIL_USAGE_DTYPE),
    make_array_type("u4"),
)
def _write_launch_details(
    launches: Array,
    first_info_by_launch: Array,
    next_info_indexes: Array,
    task_infos: Array,
    op_by_launch: Array,
    op_infos: Array,
    dictionary: CaptureDictionary,
    usage_array: Array,
    hash_table: Array,
) -> None:
    """Give each launch that has an HCCL record a detail entry, in the format of `attribute_table`."""
    names = dictionary.names
    text = dictionary.details.text
    max_entry_count = len(dictionary.details.ring_ids) - 1
    usage = usage_array[0]
    for index, launch in enumerate(launches):
        first_info_index = first_info_by_launch[index]
        op_index = op_by_launch[index]
        if first_info_index == NO_INDEX and op_index == NO_INDEX:
            continue
        if usage["used_bytes"] + MAX_NAME_BYTES > len(text) or usage["entry_count"] == max_entry_count:
            usage["dropped_record_count"] += 1
            continue
        is_kernel = dictionary.kinds[launch["type"]] == Kind.COMPUTE.value
        size_bytes = op_infos[op_index]["size_bytes"] if is_kernel and op_index != NO_INDEX else UNKNOWN_VALUE
        peer_rank = UNKNOWN_VALUE
        has_subtasks = False
        info_index = first_info_index
        while info_index != NO_INDEX:
            task_info = task_infos[info_index]
            if task_info["subtask"] == NO_INDEX:
                if task_info["size_bytes"] != UNKNOWN_VALUE:
                    size_bytes = task_info["size_bytes"]
                peer_rank = int64(task_info["peer_rank"])
            elif is_kernel:
                has_subtasks = True
            info_index = next_info_indexes[info_index]

        info = op_infos[op_index] if first_info_index == NO_INDEX else task_infos[first_info_index]
        start = usage["used_bytes"] + (attribute_table.TABLE_HEADER_BYTES if has_subtasks else 0)
        type_name = names.text[names.starts[launch["type"]] : names.ends[launch["type"]]]
        end = attribute_table.write_text(text, start, type_name)
        end = attribute_table.write_field(text, end, size_bytes)
        shared_start = attribute_table.write_field(text, end, peer_rank)  # Subtasks share the next two.
        end = attribute_table.write_field(text, shared_start, int64(info["rank"]))
        shared_end = attribute_table.write_field(text, end, int64(info["rank_count"]))
        end = _write_group_field(text, shared_end, dictionary, uint64(info["name_hash"]))
        if has_subtasks:
            attribute_table.write_table_header(
                text, usage["used_bytes"], end - start, shared_end - shared_start
            )
            end = attribute_table.write_text(text, end, text[shared_start:shared_end])
            end = _write_subtask_table(text, end, task_infos, next_info_indexes, first_info_index, usage)
        launch["details"] = _intern_detail_text(dictionary, usage, hash_table, end)
        launch["flags"] |= FLAG_HAS_DETAILS
