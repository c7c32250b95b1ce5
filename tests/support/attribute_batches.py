"""A batch with every column attribute, and the values that each of its rows must have in an output."""

import numpy as np

from tasktap import NO_SUBTASK, NO_VALUE, TaskBatch
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_NAMES, pack_dimensions

from support.batches import EPOCH_NS, make_batch_message, make_rows

NO_ATTRIBUTES = dict.fromkeys(COLUMN_ATTRIBUTE_NAMES)
EXPECTED_ROW_ATTRIBUTES = [
    NO_ATTRIBUTES | {"launch_ns": EPOCH_NS + 1, "grid": [4, 2, 1], "block": [256, 1, 1]},
    NO_ATTRIBUTES,  # A subtask.
    NO_ATTRIBUTES | {"sequence": 0},
    NO_ATTRIBUTES,
    NO_ATTRIBUTES | {"launch_ns": -5, "sequence": 2**63 - 1, "grid": [2**32 - 1, 65535, 65535]},
]


def make_attribute_batch(host="", **header_fields):
    """Return four tasks. The first has a subtask, and the last is unfinished."""
    rows = make_rows(
        [10, 11, 30, 50, 70],
        [20, 12, 40, 60, 0],
        task=[1, 1, 2, 3, 4],
        subtask=[NO_SUBTASK, 0, NO_SUBTASK, NO_SUBTASK, NO_SUBTASK],
        status=[0, 0, 0, 0, 1],
        name=1,
    )
    rows["end_ns"][-1] = NO_VALUE
    unknown = (0, 0, 0)
    attribute_columns = {
        "launch_ns": [EPOCH_NS + 1, NO_VALUE, NO_VALUE, -5],
        "sequence": [NO_VALUE, 0, NO_VALUE, 2**63 - 1],
        "added_by_a_later_release": [1, 2, 3, 4],
        "grid": pack_dimensions(np.array([(4, 2, 1), unknown, unknown, (2**32 - 1, 65535, 65535)])),
        "block": pack_dimensions(np.array([(256, 1, 1), unknown, unknown, unknown])),
    }
    header, body = make_batch_message(rows, ["odd"], attribute_columns=attribute_columns, **header_fields)
    return TaskBatch(header, body, host)


def select_attributes(rows):
    return [{name: row[name] for name in COLUMN_ATTRIBUTE_NAMES} for row in rows]
