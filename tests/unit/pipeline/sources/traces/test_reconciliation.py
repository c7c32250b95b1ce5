"""The identity of processes across separate and merged traces, and the removal of duplicate tasks."""

import json

import pytest

from tasktap import Job
from tasktap.schemas.devices import identify_device
from tasktap.schemas.settings import Settings
from tasktap.sources.planner import plan_source, plan_sources

from support.pipeline_harness import read_in_steps
from support.traces import (
    BASE_NS,
    make_operator_event,
    make_process_label_event,
    make_task_event,
    make_trace_json,
    write_trace_file,
)


def plan_jobs(path):
    return [channel.job for channel in plan_source(str(path)).channels]


def count_devices(sources):
    channels = [channel for source in sources for channel in source.channels]
    return len({identify_device(channel.device, channel.job) for channel in channels})


def build_rank_events(rank):
    collective = {"Collective name": "allreduce", "Process Group Ranks": "[0, 1]"}
    return [
        make_operator_event(f"aten::op{rank}", 5) | {"pid": 100 + rank},
        make_task_event("gemm", ts=10 + rank, **{"External id": 5}),
        make_task_event("ncclDevKernel_Generic", ts=20 + rank, **collective),
        make_task_event("Memcpy PtoP", ts=30 + rank, cat="gpu_memcpy")
        | {"args": {"inDevice": 0, "stream": 9}},
    ]


def build_rank_trace(rank):
    return make_trace_json(
        *build_rank_events(rank), distributedInfo={"rank": rank}, baseTimeNanoseconds=BASE_NS
    )


def merge_like_sglang(labels=("TP00", "TP01")):
    events = [
        event | {"pid": f"[{label}] {event['pid']}"}
        for rank, label in enumerate(labels)
        for event in build_rank_events(rank)
    ]
    return make_trace_json(
        *events, distributedInfo={"rank": 0}, host_name="first", baseTimeNanoseconds=BASE_NS
    )


def merge_like_tracelens(event_filter=lambda event: True):
    events = [
        event
        | {
            "pid": event["pid"] + 10_000 * rank,
            "args": event["args"] | {"rank": rank, "pid_raw": event["pid"]},
        }
        for rank in (0, 1)
        for event in filter(event_filter, build_rank_events(rank))
    ]
    return make_trace_json(*events)


def test_repeated_profiles_of_one_process_have_equal_jobs(tmp_path):
    for step in (1, 2):
        write_trace_file(
            tmp_path / f"step{step}.json",
            make_trace_json(make_process_label_event(77), make_task_event(ts=100 * step)),
        )
    assert plan_jobs(tmp_path) == [Job(pid=77, has_local_device_number=True)] * 2


@pytest.mark.parametrize(
    ("pids", "ranks", "paths"),
    [
        ((None, None), (None, None), ("a.json", "b.json")),
        ((None, None), (None, None), ("a/trace.json", "b/trace.json")),
        ((None, None), (0, 1), ("a.json", "b.json")),
        ((5, 6), (None, None), ("a.json", "b.json")),
        ((1, 1), (None, None), ("a.json", "b.json")),
        ((5, 6), (0, 0), ("a.json", "b.json")),
        ((1, 1), (0, 0), ("a/trace.json", "b/trace.json")),
    ],
)
def test_concurrent_processes_with_one_device_number_have_distinct_devices(tmp_path, pids, ranks, paths):
    for index, (pid, rank, path) in enumerate(zip(pids, ranks, paths, strict=True)):
        events = [make_task_event(ts=10 + index, dur=50), make_process_label_event(pid)]
        write_trace_file(tmp_path / path, make_trace_json(*events, distributedInfo={"rank": rank}))
    assert count_devices([plan_source(str(tmp_path))]) == 2
    assert count_devices(plan_sources([str(tmp_path / path) for path in paths], Settings())) == 2


@pytest.mark.parametrize("merge", [merge_like_sglang, merge_like_tracelens])
def test_merged_trace_has_channel_per_rank(tmp_path, merge):
    path = write_trace_file(tmp_path / "merged.json", merge())
    assert plan_jobs(path) == [
        Job(pid=100 + rank, rank=rank, has_local_device_number=True) for rank in (0, 1)
    ]
    for rank in (0, 1):
        tasks = read_in_steps(path, device=rank).tasks
        assert [task.name for task in tasks] == [f"aten::op{rank}", "allreduce", "Memcpy PtoP"]
        assert tasks[1].details.group_rank == rank


@pytest.mark.parametrize(
    ("labels", "expected_ranks"),
    [
        (["TP00-PP00", "TP01-PP00", "TP00-PP01", "TP01-PP01"], [0, 1, 2, 3]),
        (["TP00-DP00-EP00", "TP01-DP01-EP01"], [0, 1]),
        (["TP00-DP00", "TP00-DP01"], [0, 0]),
        (["Unknown", "TP01"], [None, 1]),
    ],
)
def test_merged_trace_labels_give_ranks_and_distinct_devices(tmp_path, labels, expected_ranks):
    plan = plan_source(str(write_trace_file(tmp_path / "merged.json", merge_like_sglang(labels))))
    assert [channel.job.rank for channel in plan.channels] == expected_ranks
    assert count_devices([plan]) == len(labels)


@pytest.mark.parametrize(
    "merged_text",
    [
        merge_like_sglang(),
        merge_like_tracelens(),
        merge_like_tracelens(lambda event: "nccl" in event["name"]),
    ],
    ids=["sglang", "tracelens", "filtered"],
)
def test_merged_trace_is_skipped_if_all_ranks_have_own_traces(tmp_path, merged_text):
    paths = [write_trace_file(tmp_path / "merged.json", merged_text)]
    paths += [write_trace_file(tmp_path / f"rank{rank}.json", build_rank_trace(rank)) for rank in (0, 1)]
    for sources in ([tmp_path], paths):
        plans = plan_sources(list(map(str, sources)), Settings())
        assert [channel.source for plan in plans for channel in plan.channels] == ["rank0.json", "rank1.json"]
        (skipped,) = [skipped for plan in plans for skipped in plan.skipped]
        assert (skipped.path, skipped.is_loss) == (str(paths[0]), False)
        assert skipped.cause == f"its tasks are also in {paths[1]} and 1 more"


def test_rank_trace_without_host_events_is_preferred_to_merged_trace(tmp_path):
    write_trace_file(tmp_path / "merged.json", make_trace_json(make_task_event() | {"pid": "[TP00] 0"}))
    write_trace_file(tmp_path / "rank0.json", make_trace_json(make_task_event(), distributedInfo={"rank": 0}))
    assert [channel.source for channel in plan_source(str(tmp_path)).channels] == ["rank0.json"]


def test_merged_trace_supplies_ranks_missing_from_other_files(tmp_path):
    write_trace_file(tmp_path / "merged.json", merge_like_sglang())
    write_trace_file(tmp_path / "rank0.json", build_rank_trace(0))
    # This has rank 1's last task, but not its first.
    write_trace_file(tmp_path / "other.json", build_rank_trace(1).replace('"ts": 11', '"ts": 12'))
    plan = plan_source(str(tmp_path))
    assert [(channel.source, channel.job.rank) for channel in plan.channels] == [
        ("merged.json", 1),
        ("other.json", 1),
        ("rank0.json", 0),
    ]
    assert plan.skipped[0].cause.startswith("for 1 of its 2 devices, its tasks are also in")


def test_duplicate_trace_is_skipped(tmp_path):
    write_trace_file(tmp_path / "a.json", build_rank_trace(0))
    write_trace_file(tmp_path / "b.json", json.dumps(json.loads(build_rank_trace(0))))
    plan = plan_source(str(tmp_path))
    assert [channel.source for channel in plan.channels] == ["a.json"]
    assert [skipped.path for skipped in plan.skipped] == [str(tmp_path / "b.json")]
