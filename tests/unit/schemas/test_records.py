"""The layout of a ring record."""

from tasktap.schemas.records import RECORD_DTYPE


def get_offsets(*field_names):
    return [RECORD_DTYPE.fields[name][1] for name in field_names]


def test_record_dtype_words_overlap_their_fields():
    assert RECORD_DTYPE.itemsize == 32
    assert get_offsets("names", "key", "epoch_subtask_word", "type_op_kind_word") == [0, 8, 16, 24]
    field_names = ("name", "kernel", "stream", "task", "epoch", "subtask", "type", "op", "kind")
    assert get_offsets(*field_names) == [0, 4, 8, 12, 16, 20, 24, 28, 29]
