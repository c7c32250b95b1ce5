"""The Arrow form of a batch."""

import random

import pytest

from tasktap import Job, TaskBatch
from tasktap.schemas.attributes import TYPE_ATTRIBUTE_NAMES, decode_type_with_details

from support.batches import make_batch_message, make_rows, make_task_batch


@pytest.mark.parametrize(
    ("job_host", "fleet_host", "expected_host"),
    [(None, "", None), ("traced", "", "traced"), (None, "sender", "sender"), ("traced", "sender", "traced")],
)
def test_to_arrow_host_column_matches_device_id(job_host, fleet_host, expected_host):
    header, body = make_batch_message(make_rows([0], [1]), job=Job(host=job_host))
    batch = TaskBatch(header, body, fleet_host)
    (row,) = batch.to_arrow().to_pylist()
    assert row["host"] == expected_host
    assert batch.device_id.host == (expected_host or "")
    assert ("run" in row) == bool(fleet_host)


@pytest.mark.parametrize("entry_count", [3, 3000])
@pytest.mark.parametrize("seed", range(2))
def test_to_arrow_type_attributes_equal_decode_type_with_details(seed, entry_count):
    fields = [
        "",
        "",
        "0",
        "7",
        "007",
        "4096",
        "9" * 18,
        "1" * 19,
        "-1",
        "+1",
        " 1",
        "1/",
        ":",
        "0x1",
        "٣",
        "é",
    ]
    generator = random.Random(seed)
    entries = ["\0".join(generator.choices(fields, k=generator.randint(1, 8))) for _ in range(entry_count)]
    type_indexes = generator.choices(range(1, entry_count + 1), k=2 * entry_count)
    times_ns = range(len(type_indexes))
    record_batch = make_task_batch(make_rows(times_ns, times_ns, type=type_indexes), entries).to_arrow()
    record_batch.validate(full=True)
    expected = []
    for type_index in type_indexes:
        type_name, details = decode_type_with_details(entries[type_index - 1])
        expected.append(
            {"type": type_name or None, **{name: getattr(details, name) for name in TYPE_ATTRIBUTE_NAMES}}
        )
    assert record_batch.select(["type", *TYPE_ATTRIBUTE_NAMES]).to_pylist() == expected


@pytest.mark.parametrize("entry", ["copy\0" + "64", "sum\0\0\0\0\0tp", "\0"])
def test_to_arrow_with_large_name_table_and_at_most_one_attribute(entry):
    names = [entry, *(f"kernel {number}" for number in range(200))]
    rows = make_task_batch(make_rows([0, 1], [1, 2], type=[1, 2]), names).to_arrow().to_pylist()
    for row, text in zip(rows, names, strict=False):
        type_name, details = decode_type_with_details(text)
        assert row.items() >= {"type": type_name or None, **details._asdict()}.items()


def test_to_arrow_unknown_type_is_null_in_a_task_with_attributes():
    batch = make_task_batch(make_rows([0, 0], [1, 1], type=[1, 2]), ["\0" + "4", "copy\0" + "8"])
    assert [(row["type"], row["bytes"]) for row in batch.to_arrow().to_pylist()] == [(None, 4), ("copy", 8)]
