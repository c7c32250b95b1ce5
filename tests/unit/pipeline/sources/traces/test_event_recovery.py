"""Recovery of events and metadata that are not valid JSON."""

import pytest

from tasktap.sources.planner import plan_source

from support.traces import (
    BASE_NS,
    make_task_event,
    make_trace_json,
    read_trace_events,
    read_trace_tasks,
    write_trace_file,
)


def format_kineto_event(category, name, args):
    return (
        f'\n  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": 0, "tid": "stream 7",\n'
        f'    "ts": 5, "dur": 1,\n    "args": {{\n      {args}\n    }}\n  }},'
    )


def test_recovery_keeps_all_tasks_in_invalid_kineto_json(tmp_path):
    ids = '"device": 0, "stream": 7, "correlation": 1'
    events = [
        ("python_function", '<eval {"device": "cpu"}>(1): forward', '"Python id": 1'),
        ("python_function", r"C:\Users\x.py(3): f", '"Python id": 2'),
        ("cpu_op", 'say "hi"', ', "External id": 9'),
        ("cpu_op", "aten::add", '"Concrete Inputs": ["a"b"], "device": [0]'),
        ("kernel", "launched", f'"External id": 9, {ids}'),
        ("Memcpy", "unquoted", f'{ids}, "bytes": 8, "memory bandwidth (GB/s)": N/A'),
        ("Kernel", "infinite", f'{ids}, "blocks per SM": inf, "warps per SM": -nan'),
        ("kernel", "empty", f'{ids}, "Process Group Description": ,"In split size": "[, }}"'),
        ("Memset", "comma", f"{ids},"),
        ("kernel", "tab\there, BYTE", ids),
        ("kernel", 'quote"d', ids),
        ("kernel", "nested }, {", f'{ids}, "parts": [{{"ph": "X"}}, {{"cat": "kernel"}}, {{"a": NaN}}]'),
    ]
    text = '{"note": "a "b"", "traceEvents": [' + "".join(format_kineto_event(*event) for event in events)
    text += (
        '\n{"ph": "i"}\n],"WARNING": ["no "x" here"],\n"baseTimeNanoseconds": 3, "traceName": "C:\\t.json"}'
    )
    tasks = read_trace_tasks(tmp_path, text.encode().replace(b"BYTE", b"\xff"))
    assert [task.kernel for task in tasks] == [name.replace("BYTE", "\ufffd") for _, name, _ in events[4:]]
    assert (tasks[0].name, tasks[1].type, tasks[1].details.bytes) == ('say "hi"', "memcpy", 8)
    assert {task.start_ns for task in tasks} == {5003}


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    "value", ['"a"b"', '"[1, "x"]"', "[[", "]", "}", "inf", "-nan", "[inf, 1]", "\udcff7", ""]
)
def test_recovery_ignores_invalid_unused_argument(tmp_path, value, is_last):
    collective = {"Collective name": "allreduce", "Process Group Description": "VALUE", "In msg nelems": 4}
    events = [make_task_event("reduce", ts=20, **collective, dtype="Float", stream=9), make_task_event()]
    valid_text = make_trace_json(*(events[::-1] if is_last else events), baseTimeNanoseconds=BASE_NS)
    published = read_trace_events(
        tmp_path, valid_text.replace('"VALUE"', value).encode(errors="surrogateescape")
    )
    assert published.tasks == read_trace_tasks(tmp_path, valid_text)
    assert (published.tasks[1].details.bytes, published.gaps) == (16, [])


def test_recovery_reports_gap_of_unknown_size_for_unreadable_category(tmp_path):
    published = read_trace_events(
        tmp_path,
        make_trace_json(make_task_event(cat="CAT"), make_task_event("valid")).replace("CAT", 'ker"nel'),
    )
    assert [task.name for task in published.tasks] == ["valid"]
    assert [(gap.count, gap.lower_bound) for gap in published.gaps] == [(0, True)]


def test_recovery_keeps_rank_despite_invalid_group_description(tmp_path):
    info = {"rank": 5, "world_size": 8, "pg_config": [{"pg_desc": "VALUE"}]}
    text = make_trace_json(make_task_event(), distributedInfo=info).replace("VALUE", 'a "b"')
    assert plan_source(str(write_trace_file(tmp_path / "trace.json", text))).channels[0].job.rank == 5
