"""The device, operator, job and times of the tasks in a trace."""

import pytest

from tasktap import Job
from tasktap.sources.planner import plan_source

from support.pipeline_harness import read_in_steps
from support.traces import (
    BASE_NS,
    count_lost_tasks,
    make_operator_event,
    make_process_label_event,
    make_task_event,
    make_trace_json,
    read_trace_events,
    read_trace_tasks,
    write_trace_file,
)


def plan_jobs(path):
    return [channel.job for channel in plan_source(str(path)).channels]


def test_collector_counts_untimed_tasks_as_lost(tmp_path):
    events = (
        make_task_event(ts=0, dur=0),
        make_task_event(dur=-1),
        make_task_event(ts=None),
        make_task_event("timed", dur=0),
    )
    published = read_in_steps(
        write_trace_file(tmp_path / "t.json", make_trace_json(*events, baseTimeNanoseconds=BASE_NS))
    )
    assert [task.name for task in published.tasks] == ["timed"]
    assert [(gap.count, gap.unit) for gap in published.gaps] == [(6, "records")]


@pytest.mark.parametrize(
    ("base_ns", "ts", "expected_names"),
    [
        (BASE_NS, 1296000001000, ["timed"]),
        (BASE_NS, 50, ["timed"]),
        (None, 1695835572943613, ["timed"]),
        (None, 50, ["zero", "timed"]),
    ],
)
def test_collector_counts_start_clamped_to_zero_as_lost(tmp_path, base_ns, ts, expected_names):
    text = make_trace_json(
        make_task_event("zero", ts=0, dur=12), make_task_event("timed", ts=ts), baseTimeNanoseconds=base_ns
    )
    published = read_trace_events(tmp_path, text)
    assert [task.name for task in published.tasks] == expected_names
    assert count_lost_tasks(published) == 2 - len(expected_names)


def test_collector_creates_channel_per_device_including_peer_copies(tmp_path):
    copy = make_task_event("Memcpy PtoP", cat="gpu_memcpy") | {
        "pid": 3,
        "args": {"inDevice": 3, "stream": 9, "bytes": 0},
    }
    non_task_events = (
        make_task_event("step", cat="gpu_user_annotation"),
        make_task_event("Stream Sync", cat="cuda_sync"),
    )
    launched_tasks = make_task_event(**{"External id": 5}), make_task_event("ambiguous", **{"External id": 6})
    operators = (
        make_operator_event("aten::mm", 5),
        make_operator_event("aten::add", 6),
        make_operator_event("aten::mul", 6),
    )
    path = write_trace_file(
        tmp_path / "t.json",
        make_trace_json(copy, *non_task_events, *launched_tasks, *operators, distributedInfo={"rank": 2}),
    )
    plans = plan_source(str(path)).channels
    assert [(plan.device, plan.expected_record_count, plan.job) for plan in plans] == [
        (0, 4, Job(pid=4321, rank=2, has_local_device_number=True)),
        (3, 2, Job(pid=4321, rank=2, has_local_device_number=True)),
    ]
    assert [task.name for task in read_in_steps(path).tasks] == ["aten::mm", "ambiguous"]
    (task,) = read_in_steps(path, device=1).tasks
    assert (task.stream, task.kind, task.details.bytes) == (9, "copy", 0)


def test_collector_finds_host_and_pid_without_host_events(tmp_path):
    text = make_trace_json(
        make_process_label_event(77), make_task_event(), host_name="node-b", distributedInfo={"rank": 8}
    )
    assert plan_jobs(write_trace_file(tmp_path / "trace.json", text)) == [
        Job(pid=77, rank=8, host="node-b", has_local_device_number=True)
    ]


def test_collector_converts_mtia_events_to_tasks(tmp_path):
    arguments = {"dma_request": {"size": 64}, "pe_exe": {"stream": 2}, "event_wait": {"stream": 2}}
    events = [
        make_task_event(name, ts=10 + index, cat="mtia_ccp_events") | {"pid": 3, "tid": 901, "args": args}
        for index, (name, args) in enumerate(arguments.items())
    ]
    tasks = read_trace_tasks(tmp_path, make_trace_json(*events))
    assert [(task.name, task.stream, task.type, task.kind) for task in tasks] == [
        ("dma_request", 901, "memcpy", "copy"),
        ("pe_exe", 2, "kernel", "compute"),
        ("event_wait", 2, "event", "sync"),
    ]
    assert tasks[0].details.bytes == 64
    assert plan_source(str(tmp_path)).channels[0].device == 3
