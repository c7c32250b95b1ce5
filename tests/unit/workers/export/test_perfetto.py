"""The Perfetto writer, checked with Perfetto's own protobuf classes."""

import io
import random

from tasktap.schemas.events import Job
from tasktap.workers.export import perfetto, perfetto_encoder

from support.attribute_batches import make_attribute_batch
from support.batches import EPOCH_NS
from support.pftrace import PerfettoSlice, read_slices
from support.rows import NOW_NS, make_batch_from_rows, make_row


def write_traces(*batches, **options):
    files = [io.BytesIO()]

    def open_next_file():
        files.append(io.BytesIO())
        return files[-1]

    writer = perfetto.PerfettoWriter(files[0], open_next_file, **options)
    for batch in batches:
        writer.write(batch)
    writer.close()
    return [file.getvalue() for file in files]


def get_relative_times(slices):
    return [
        (trace_slice.start_ns - NOW_NS, trace_slice.end_ns and trace_slice.end_ns - NOW_NS)
        for trace_slice in slices
    ]


def make_overlapping_rows(seed, task_count=3000):
    """Return unsorted rows with equal times, empty tasks, overlaps, and subtasks outside their tasks."""
    get_random_below = random.Random(seed).randrange
    rows = []
    for task in range(task_count):
        start = task + get_random_below(60)
        task_fields = {"stream": get_random_below(3), "task": task, "name": f"task {task}"}
        rows.append(make_row(start, start + get_random_below(4) * get_random_below(30), **task_fields))
        for subtask in range(get_random_below(4)):
            subtask_start = start - 2 + get_random_below(12)
            rows.append(
                make_row(
                    subtask_start,
                    subtask_start + get_random_below(6),
                    subtask=subtask,
                    type="part",
                    **task_fields,
                )
            )
    return rows


def test_slice_has_all_fields_of_its_task():
    name = 'say "hi"\n\x1b[2J 算子' + "x" * 20_000
    max_detail = 10**18 - 1
    task_fields = {"stream": 2**32 - 1, "task": 2**32 - 1, "kind": 1, "name": name, "kernel": "ring"}
    rows = [
        make_row(
            10, 90, type="NCCL", detail_values=(max_detail, max_detail, 0, max_detail, "tp"), **task_fields
        ),
        make_row(10, 40, subtask=0, type="send", **task_fields),
        make_row(40, 90, subtask=65535, detail_values=(8,), **task_fields),
        make_row(100, None, type="AI_CORE"),
        make_row(None, 200, name="late", kernel="late"),
        make_row(None, None, task=1),
        make_row(300, 310, task=1, subtask=2),
    ]
    (data,) = write_traces(make_batch_from_rows(rows, device=3, job=Job(pid=42, rank=0, name="pod")))
    device = "devices", "device 3 (test, pod, rank 0, pid 42)"
    max_stream_track = (*device, "stream 4294967295")
    first_stream_track = (*device, "stream 0")
    task_arguments = {"task": 2**32 - 1}
    details = {
        "bytes": max_detail,
        "peer": max_detail,
        "group_rank": 0,
        "group_size": max_detail,
        "group": "tp",
    }
    expected = [
        (
            max_stream_track,
            name,
            "communication",
            10,
            90,
            None,
            task_arguments | details | {"kernel": "ring", "type": "NCCL"},
        ),
        (
            max_stream_track,
            "send",
            "communication",
            10,
            40,
            name,
            task_arguments | {"subtask": 0, "type": "send"},
        ),
        (
            max_stream_track,
            "subtask",
            "communication",
            40,
            90,
            name,
            task_arguments | {"subtask": 65535, "bytes": 8},
        ),
        (
            first_stream_track,
            "AI_CORE",
            "compute",
            100,
            None,
            None,
            {"task": 0, "type": "AI_CORE", "status": "unfinished"},
        ),
        (first_stream_track, "late", "compute", 200, None, None, {"task": 0, "status": "no_start"}),
        (first_stream_track, "task", "compute", 300, None, None, {"task": 1, "status": "unfinished"}),
        (first_stream_track, "subtask", "compute", 300, 310, None, {"task": 1, "subtask": 2}),
    ]
    assert read_slices(data) == [
        PerfettoSlice(
            track=track,
            name=slice_name,
            category=category,
            start_ns=NOW_NS + start_ns,
            end_ns=end_ns and NOW_NS + end_ns,
            parent=parent,
            arguments=arguments,
        )
        for track, slice_name, category, start_ns, end_ns, parent, arguments in expected
    ]


def test_slice_has_the_known_column_attributes_of_its_task():
    batch = make_attribute_batch()
    expected = [
        {"task": 1, "launch_ns": EPOCH_NS + 1, "grid": "[4,2,1]", "block": "[256,1,1]"},
        {"task": 1, "subtask": 0},
        {"task": 2, "sequence": 0},
        {"task": 3},
        {
            "task": 4,
            "status": "unfinished",
            "launch_ns": -5,
            "sequence": 2**63 - 1,
            "grid": "[4294967295,65535,65535]",
        },
    ]
    slices = read_slices(*write_traces(batch, batch.slice_rows(2, 5)))
    assert [trace_slice.arguments for trace_slice in slices] == [*expected, *expected[2:]]


def test_slices_with_distinct_type_attributes_keep_their_own_values():
    groups = [f"group {task % 7}" if task % 3 else None for task in range(300)]
    rows = [
        make_row(task, task + 1, task=task, detail_values=(task, None, None, None, group))
        for task, group in enumerate(groups)
    ]
    slices = read_slices(*write_traces(make_batch_from_rows(rows)))
    actual = [(trace_slice.arguments["bytes"], trace_slice.arguments.get("group")) for trace_slice in slices]
    assert actual == list(enumerate(groups))


def test_adjacent_tasks_keep_their_times_on_one_track():
    times = [(20 * number, 20 * number + 10 + number % 2 * 10) for number in range(1000)]
    (data,) = write_traces(make_batch_from_rows([make_row(start, end, name="k") for start, end in times]))
    slices = read_slices(data)
    assert get_relative_times(slices) == times
    assert {trace_slice.parent for trace_slice in slices} == {None}
    assert data.count(b"stream 0") == 1
    assert len(data) < 70 * len(times)


def test_overlapping_tasks_are_all_written_and_nest_only_their_subtasks():
    rows = make_overlapping_rows(1) + [make_row(-number, 10**6, task=number) for number in range(100)]
    slices = read_slices(*write_traces(make_batch_from_rows(rows)))
    assert [(trace_slice.start_ns, trace_slice.end_ns) for trace_slice in slices] == [row[:2] for row in rows]
    nested = [trace_slice for trace_slice in slices if trace_slice.parent]
    assert len(nested) > 500
    assert all(
        (trace_slice.name, trace_slice.parent) == ("part", f"task {trace_slice.arguments['task']}")
        for trace_slice in nested
    )


def test_streams_and_names_beyond_table_limits_are_all_written(monkeypatch):
    monkeypatch.setattr(perfetto, "MAX_INTERNED_STRINGS", 1000)
    stream_numbers = [*range(perfetto_encoder.MAX_TRACKED_STREAMS + 100), *range(50)]
    rows = [
        make_row(index, index + 1, stream=number, name=f"k{number}")
        for index, number in enumerate(stream_numbers)
    ]
    slices = read_slices(
        *write_traces(
            *(make_batch_from_rows(rows[index : index + 700]) for index in range(0, len(rows), 700))
        )
    )
    assert [(trace_slice.track[-1], trace_slice.name) for trace_slice in slices] == [
        (f"stream {number}", f"k{number}") for number in stream_numbers
    ]


def test_large_trace_splits_between_tasks_into_self_contained_files():
    batches = [
        make_batch_from_rows(make_overlapping_rows(number, 1000), channel=number, device=number)
        for number in (1, 2, 1)
    ]
    files = write_traces(*batches, max_file_bytes=perfetto_encoder.MAX_OVERRUN_BYTES + 100_000)
    assert len(files) > 4
    assert max(map(len, files)) < 101_000
    slices_by_file = list(map(read_slices, files))
    assert all("subtask" not in file_slices[0].arguments for file_slices in slices_by_file)
    assert [trace_slice for file_slices in slices_by_file for trace_slice in file_slices] == read_slices(
        *write_traces(*batches)
    )
