"""The `launch_ns`, `sequence`, `grid` and `block` of the tasks in a trace."""

import gzip
import itertools
import json
from collections import Counter
from decimal import Decimal

import pytest

from tasktap.sources.traces import launch_times

from support.captures import get_shared_capture_path
from support.pipeline_harness import read_in_steps
from support.traces import BASE_NS, make_task_event, make_trace_json, read_trace_tasks, write_trace_file


def make_call_event(correlation, ts, cat="cuda_runtime", pid=4321):
    return make_task_event("launch", ts=ts, cat=cat) | {"pid": pid, "args": {"correlation": correlation}}


def get_attributes(task):
    return task.details.launch_ns, task.details.sequence, task.details.grid, task.details.block


@pytest.mark.parametrize(
    ("name", "grid_count"),
    [
        ("a100-alexnet/benchmark_result_2869224_1695835535_trace", 79),
        ("a100-nccl-ddp/nccl_data", 2700),
        ("b200-eager/eager_trace", 768),
        ("nccl-2rank-sampled/sampled_rank-0", 1154),
        ("vllm-decode-graph/graph_execution", 4),
    ],
)
def test_real_trace_has_the_attributes_of_its_json(name, grid_count):
    path = get_shared_capture_path(f"kineto/{name}.json.gz")
    trace = json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)

    def get_start_ns(event):
        return trace.get("baseTimeNanoseconds", 0) + round(event["ts"] * 1000)

    launch_ns_by_correlation = {
        event["args"]["correlation"]: get_start_ns(event)
        for event in trace["traceEvents"]
        if event.get("cat") in ("cuda_runtime", "cuda_driver")
    }
    expected_rows = Counter()
    for event in trace["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            args = event["args"]
            grid, block = (tuple(args[key]) if key in args else None for key in ("grid", "block"))
            launch_ns = launch_ns_by_correlation[args["correlation"]]
            expected_rows[get_start_ns(event), launch_ns, None, grid, block] += 1

    tasks = read_in_steps(path).tasks
    assert Counter((task.start_ns, *get_attributes(task)) for task in tasks) == expected_rows
    assert all(task.details.launch_ns <= task.start_ns for task in tasks)
    assert sum(task.details.grid is not None for task in tasks) == grid_count


def test_launch_time_needs_exactly_one_timed_call_with_the_correlation_id(tmp_path):
    calls = [
        make_call_event(1, ts=1.001),
        make_call_event(2, ts=2, cat="cuda_driver"),
        make_call_event(3, ts=3),
        make_call_event(3, ts=4),
        make_call_event(4, ts=0),
        make_call_event(5, ts="N/A"),
        make_call_event(0, ts=5),
    ]
    correlations = [1, 1, 2, 3, 4, 5, 0, 6]
    events = [make_task_event(ts=10 + index, correlation=value) for index, value in enumerate(correlations)]
    tasks = read_trace_tasks(tmp_path, make_trace_json(*events, *calls, baseTimeNanoseconds=BASE_NS))
    expected_times_ns = [BASE_NS + 1001, BASE_NS + 1001, BASE_NS + 2000, None, None, None, None, None]
    assert [task.details.launch_ns for task in tasks] == expected_times_ns


def test_launch_time_comes_from_the_same_process_of_a_merged_trace(tmp_path):
    events = []
    for rank in range(2):
        events.append(make_call_event(1, ts=rank + 1, pid=f"[TP0{rank}] 99"))
        events.append(make_task_event(ts=10 + rank) | {"pid": f"[TP0{rank}] 0"})
    path = write_trace_file(tmp_path / "merged.json", make_trace_json(*events))
    tasks = [task for index in range(2) for task in read_in_steps(path, device=index).tasks]
    assert [(task.start_ns, task.details.launch_ns) for task in tasks] == [(10_000, 1000), (11_000, 2000)]


def test_trace_with_too_many_calls_has_tasks_without_launch_times(tmp_path, monkeypatch):
    monkeypatch.setattr(launch_times, "MAX_TRACE_API_CALLS", 1)
    text = make_trace_json(make_call_event(1, ts=1), make_call_event(2, ts=2), make_task_event())
    assert [task.details.launch_ns for task in read_trace_tasks(tmp_path, text)] == [None]


def test_sequence_is_set_for_collectives_but_not_for_point_to_point_operations(tmp_path):
    events = [
        make_task_event(ts=10 + index, Seq=sequence, **{"Collective name": name})
        for index, (name, sequence) in enumerate(
            [("allreduce", 0), ("send", 1), ("recv", 2), ("gather", "7")]
        )
    ]
    tasks = read_trace_tasks(tmp_path, make_trace_json(*events))
    assert [task.details.sequence for task in tasks] == [0, None, None, 7]


def test_malformed_attribute_is_unknown_and_affects_nothing_else(tmp_path):
    values = [None, True, -1, 1.5, 2**70, "x", "\0", {"x": 1}, [], [1, 2], [1, 2, 3, 4], [[1, 2, 3]]]
    values += [
        [0, 1, 1],
        [-1, 1, 1],
        [1.5, 1, 1],
        [2**32, 1, 1],
        [1, 2**16, 1],
        [1, 1, 2**70],
        ["1", 1, None],
    ]
    events = [
        make_task_event(ts=10 + index, Seq=value, grid=value, block=[index + 1, 2, 3])
        for index, value in enumerate(values)
    ]
    tasks = read_trace_tasks(tmp_path, make_trace_json(*events))
    assert list(map(get_attributes, tasks)) == [
        (None, None, None, (index + 1, 2, 3)) for index in range(len(values))
    ]


def test_event_with_invalid_json_keeps_its_valid_attributes(tmp_path):
    event = make_task_event(Seq=5, grid=[2**31 - 1, 65535, 65535], block="INVALID")
    text = make_trace_json(make_call_event(1, ts=3), event).replace('"INVALID"', "[N/A, 1, 1]")
    (task,) = read_trace_tasks(tmp_path, text)
    assert get_attributes(task) == (3000, 5, (2**31 - 1, 65535, 65535), None)


def test_attributes_stay_with_their_tasks_across_chunks_and_restarts(tmp_path):
    numbers = range(1, 35_000)
    events = []
    for number in reversed(numbers):
        events.append(make_call_event(number, ts=number))
        events.append(make_task_event(ts=number + 5, correlation=number, Seq=number, grid=[number, 1, 2]))
    path = write_trace_file(tmp_path / "trace.json", json.dumps({"traceEvents": events}))
    restart_schedule = itertools.cycle([False, False, True])
    tasks = read_in_steps(path, should_restart=restart_schedule.__next__).tasks
    assert list(map(get_attributes, tasks)) == [
        (1000 * number, number, (number, 1, 2), None) for number in numbers
    ]
