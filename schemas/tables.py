"""The Arrow schemas of task tables. Importing this module loads PyArrow."""

import pyarrow as pa

from tasktap.schemas.attributes import COLUMN_ATTRIBUTES, TEXT_ATTRIBUTE_NAMES, TYPE_ATTRIBUTE_NAMES

ARROW_TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())
ARROW_DIMENSIONS_TYPE = pa.list_(pa.uint32())  # Each list is [x, y, z].
_LEADING_FIELDS = pa.schema(
    {
        "device": pa.uint32(),
        "stream": pa.uint32(),
        "task": pa.uint32(),
        "subtask": pa.int32(),
        "name": ARROW_TEXT_TYPE,
        "kernel": ARROW_TEXT_TYPE,
        "type": ARROW_TEXT_TYPE,
        "start_ns": pa.int64(),
        "end_ns": pa.int64(),
        "status": ARROW_TEXT_TYPE,
        "kind": ARROW_TEXT_TYPE,
        "source": ARROW_TEXT_TYPE,
        "pid": pa.int64(),
        "rank": pa.int64(),
        "job": ARROW_TEXT_TYPE,
        **{
            name: ARROW_TEXT_TYPE if name in TEXT_ATTRIBUTE_NAMES else pa.int64()
            for name in TYPE_ATTRIBUTE_NAMES
        },
        "host": ARROW_TEXT_TYPE,
    }
)
# These come last in every table, so that a new attribute changes the position of no other column.
ARROW_ATTRIBUTE_SCHEMA = pa.schema(
    {
        name: ARROW_DIMENSIONS_TYPE if is_dimensions else pa.int64()
        for name, is_dimensions in COLUMN_ATTRIBUTES
    }
)
ARROW_TASK_SCHEMA = pa.schema([*_LEADING_FIELDS, *ARROW_ATTRIBUTE_SCHEMA])
ARROW_FLEET_TASK_SCHEMA = pa.schema([*_LEADING_FIELDS, ("run", ARROW_TEXT_TYPE), *ARROW_ATTRIBUTE_SCHEMA])
