"""Conversion of the timestamps in a trace."""

import pytest

from support.traces import (
    BASE_NS,
    count_lost_tasks,
    make_task_event,
    make_trace_json,
    read_trace_events,
    read_trace_tasks,
)


@pytest.mark.parametrize(
    ("ts", "start_ns"),
    [
        ("1695835572943613.001", 1695835572943613001),
        ("1.695835572943613999e15", 1695835572943613999),
        ("4458676983543.1826171875", 4458676983543183),
        ("0.30000000000000004", 300),
        ("1e-3", 1),
        ("-0.5", -500),
    ],
)
def test_time_conversion_is_exact_for_any_number_format(tmp_path, ts, start_ns):
    text = make_trace_json(make_task_event(ts="TS", dur=0.007), baseTimeNanoseconds=BASE_NS).replace(
        '"TS"', ts
    )
    (task,) = read_trace_tasks(tmp_path, text)
    assert (task.start_ns, task.end_ns) == (BASE_NS + start_ns, BASE_NS + start_ns + 7)


@pytest.mark.parametrize(
    "value", ["inf", "nan", "Infinity", '"inf"', '"soon"', "1e999", "1e30", "[1]", '"1,2"']
)
@pytest.mark.parametrize("field", ["ts", "dur"])
def test_invalid_time_is_counted_in_a_gap(tmp_path, field, value):
    text = make_trace_json(
        make_task_event(**{field: "VALUE"}),
        make_task_event("valid", ts=1.0005),
        make_task_event(**{field: "VALUE"}),
    )
    published = read_trace_events(tmp_path, text.replace('"VALUE"', value))
    assert [(task.name, task.start_ns) for task in published.tasks] == [("valid", 1000)]
    assert count_lost_tasks(published) == 2
