"""Column attributes in a batch, and in the batches derived from it."""

import numpy as np
import pytest

from tasktap import NO_SUBTASK, NO_VALUE, Details
from tasktap.client.fleet.batch_codec import decode_event_batch, delta_encode_rows, encode_batch_item
from tasktap.schemas.attributes import pack_dimensions
from tasktap.schemas.fleet import EventBatch

from support.batches import make_rows, make_task_batch

EXPECTED_DETAILS = [
    Details(bytes=64, launch_ns=10, grid=(2**32 - 1, 2, 65535)),
    Details(bytes=64),
    Details(bytes=64, launch_ns=30, grid=(4, 1, 1)),
]


@pytest.fixture
def batch():
    """Three tasks, of which the first has two subtasks."""
    rows = make_rows(range(5), range(5), subtask=[NO_SUBTASK, 0, 1, NO_SUBTASK, NO_SUBTASK], type=1)
    columns = {
        "launch_ns": [10, NO_VALUE, 30],
        "added_by_a_later_release": [1, 2, 3],
        "grid": pack_dimensions(np.array([(2**32 - 1, 2, 65535), (1, 65536, 1), (4, 1, 1)])),
    }
    return make_task_batch(rows, ["copy\0" + "64"], attribute_columns=columns)


def list_details(tasks):
    return [task.details for task in tasks]


def test_tasks_have_type_attributes_and_column_attributes(batch):
    assert list_details(batch) == EXPECTED_DETAILS
    assert list_details(next(iter(batch)).subtasks) == [Details(bytes=64)] * 2
    assert batch.names == ["", "copy"]


def test_attribute_columns_have_one_value_for_each_row(batch):
    assert batch.attribute_columns["launch_ns"].tolist() == [10, NO_VALUE, NO_VALUE, NO_VALUE, 30]


def test_selected_rows_keep_their_attributes(batch):
    assert list_details(batch.slice_rows(3, 5)) == EXPECTED_DETAILS[1:]
    assert list_details(batch.filter_rows(np.arange(5) != 3)) == EXPECTED_DETAILS[::2]
    assert list_details(batch.build_tasks(np.array([4, 3]))) == EXPECTED_DETAILS[:0:-1]


def test_fleet_encoding_keeps_attributes(batch):
    event_batch = EventBatch(items=[encode_batch_item(batch, ())], rows=delta_encode_rows([batch.to_numpy()]))
    ((_, decoded_batch),) = decode_event_batch(event_batch, "host", "run")
    assert list_details(decoded_batch) == EXPECTED_DETAILS
