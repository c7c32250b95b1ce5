"""The column attributes of registrations and open tasks.

They are in `TaskTable.attributes`, a sparse array parallel to the table's entries. An element is valid only
if its entry has FLAG_HAS_ATTRIBUTES, so a source without attributes never touches the array.
"""

from tasktap.jit.compiler import StructElement, inline, uint64
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_COUNT, NO_VALUE
from tasktap.workers.assembler.task_table import FLAG_HAS_ATTRIBUTES, TaskTable


@inline
def store_attributes(table: TaskTable, index: int, record: StructElement) -> None:
    """Store the values of an ATTRIBUTES record for the entry at `index`."""
    entry = table.entries[index]
    values = table.attributes[index]["values"]
    if not entry["flags"] & FLAG_HAS_ATTRIBUTES:
        entry["flags"] |= FLAG_HAS_ATTRIBUTES
        for attribute_index in range(COLUMN_ATTRIBUTE_COUNT):
            values[attribute_index] = NO_VALUE
    for slot in range(record["attribute_count"]):
        values[record["attribute_indexes"][uint64(slot)]] = record["attribute_values"][uint64(slot)]


@inline
def copy_attributes(table: TaskTable, target_index: int, source_index: int) -> int:
    """Copy an entry's attributes, and return the flag that the target needs: FLAG_HAS_ATTRIBUTES or 0."""
    if not table.entries[source_index]["flags"] & FLAG_HAS_ATTRIBUTES:
        return 0
    table.attributes[target_index] = table.attributes[source_index]
    return FLAG_HAS_ATTRIBUTES
