"""Applies a task's subtask attribute table (`tasktap.shm.attribute_table`) to the rows of its subtasks."""

from tasktap.jit.byte_strings import are_bytes_equal, hash_bytes
from tasktap.jit.compiler import INT64_TYPE, int64, subroutine
from tasktap.schemas import limits
from tasktap.shm import attribute_table
from tasktap.workers.assembler.message_builder import MESSAGE_BUILDER_TYPE, MessageBuilder, finish_if_full
from tasktap.workers.assembler.name_list import NAME_LIST_TYPE, NameList, finish_name, get_name_index

_MAX_ATTRIBUTED_TYPE_BYTES = limits.MAX_NAME_BYTES + limits.MAX_TYPE_BYTES
_CACHE_HASH_MULTIPLIER = 61


@subroutine(MESSAGE_BUILDER_TYPE, NAME_LIST_TYPE, INT64_TYPE, INT64_TYPE)
def add_subtask_attributes(builder: MessageBuilder, names: NameList, type_id: int, task_row: int) -> None:
    """Append attributes to the type of each row after `task_row`, if the task's `type_id` has a table.

    Rows whose resulting types are equal share one name in the message.
    """
    type_index = get_name_index(names, type_id)
    encoded_table = names.text[names.offsets[type_index] : names.offsets[type_index + 1]]
    if not attribute_table.has_table(encoded_table):
        return
    _, shared_fields, table = attribute_table.parse_table(encoded_table)
    text = builder.names.text
    offsets = builder.names.offsets
    name_counts = builder.names.counts[0]
    for row in builder.rows[task_row + 1 : builder.counts[0]["row_count"]]:
        cache_key = type_id << 32 | int64(row["subtask"]) << 16 | int64(row["type"])
        cache_hash = type_id * _CACHE_HASH_MULTIPLIER + int64(row["subtask"])
        cache_entry = builder.subtask_type_cache[cache_hash & (len(builder.subtask_type_cache) - 1)]
        if (
            cache_entry["key"] == cache_key
            and cache_entry["message_generation"] == builder.counts[0]["message_generation"]
        ):
            row["type"] = cache_entry["name_index"]
            continue
        if name_counts["name_count"] == limits.MAX_MESSAGE_NAMES or name_counts[
            "text_bytes"
        ] + _MAX_ATTRIBUTED_TYPE_BYTES > len(text):
            break  # A bounds guard. The sources' tables have too few and too short types to reach it.
        byte_count, peer = attribute_table.read_subtask_entry(table, int64(row["subtask"]))
        start = name_counts["text_bytes"]
        end = attribute_table.write_text(text, start, text[offsets[row["type"]] : offsets[row["type"] + 1]])
        end = attribute_table.write_field(text, end, byte_count)
        end = attribute_table.write_field(text, end, peer)
        end = attribute_table.write_text(text, end, shared_fields)
        slot = hash_bytes(text[start:end], 0) & (len(builder.type_cache) - 1)
        name_index = int64(builder.type_cache[slot])
        if name_index >= name_counts["name_count"] or not are_bytes_equal(
            text[start:end], text[offsets[name_index] : offsets[name_index + 1]]
        ):
            name_counts["text_bytes"] = end
            name_index = finish_name(builder.names)
            builder.type_cache[slot] = name_index
            builder.name_id_by_index[name_index] = type_id
        row["type"] = name_index
        cache_entry["name_index"] = name_index
        cache_entry["key"] = cache_key
        cache_entry["message_generation"] = builder.counts[0]["message_generation"]
    finish_if_full(builder)
