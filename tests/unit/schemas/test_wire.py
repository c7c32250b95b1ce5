"""The layout of a task row."""

from tasktap.schemas.wire import ROW_DTYPE


def test_row_dtype_matches_documented_offsets():
    assert ROW_DTYPE.itemsize == 36
    assert [(name, ROW_DTYPE.fields[name][1]) for name in ROW_DTYPE.names] == [
        ("start_ns", 0),
        ("end_ns", 8),
        ("stream", 16),
        ("task", 20),
        ("subtask", 24),
        ("name", 28),
        ("kernel", 30),
        ("type", 32),
        ("kind", 34),
        ("status", 35),
    ]
