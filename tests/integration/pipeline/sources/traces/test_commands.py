"""PyTorch traces as the source of commands, in real processes."""

import gzip
import json
import os
import signal
import time
from decimal import Decimal

import psutil

import tasktap
from tasktap.sources.planner import plan_source

from support.captures import CaptureBuilder, get_shared_capture_path
from support.cli_processes import run_tasktap, start_supervisor, start_tasktap, wait_until
from support.traces import (
    make_operator_event,
    make_task_event,
    make_trace_json,
    parse_csv_rows,
    write_trace_file,
)

TYPE_BY_CATEGORY = {"kernel": "kernel", "gpu_memcpy": "memcpy", "gpu_memset": "memset"}
ELEMENT_BYTES_BY_DTYPE = {"Float": 4, "BFloat16": 2, "Long": 8}


def build_expected_rows(text):
    """Build the CSV rows of a trace independently of tasktap, with `json` and `Decimal`."""
    trace = json.loads(text, parse_float=Decimal)
    events = trace["traceEvents"]
    operator_by_id = {
        event["args"].get("External id"): event["name"] for event in events if event.get("cat") == "cpu_op"
    }
    rows = [
        build_expected_row(trace, event, operator_by_id)
        for event in events
        if event.get("cat") in TYPE_BY_CATEGORY
    ]
    return sorted(rows, key=lambda row: int(row["end_ns"]))


def build_expected_row(trace, event, operator_by_id):
    args = event["args"]
    kernel = event["name"]
    rank = trace["distributedInfo"]["rank"]
    start_ns = trace.get("baseTimeNanoseconds", 0) + int(event["ts"] * 1000)
    external_id = args.get("External id", args["correlation"])
    name = operator_by_id.get(external_id, kernel)
    if external_id == args["correlation"] or name == "record_param_comms":
        name = kernel
    if kernel.startswith("nccl") or "multimem_all_reduce" in kernel:
        kind = "communication"
    elif event["cat"] == "kernel":
        kind = "compute"
    else:
        kind = "copy"
    row = {
        "device": args["device"],
        "stream": args["stream"],
        "task": args["correlation"],
        "rank": rank,
        "name": name,
        "kernel": kernel,
        "type": TYPE_BY_CATEGORY[event["cat"]],
        "kind": kind,
        "status": "ok",
        "start_ns": start_ns,
        "end_ns": start_ns + int(event["dur"] * 1000),
        "bytes": args.get("bytes", ""),
    }
    row |= dict.fromkeys(("group", "group_rank", "group_size", "peer"), "")
    if "Collective name" in args:
        row["name"] = args["Collective name"]
        row["bytes"] = args["Out msg nelems"] * ELEMENT_BYTES_BY_DTYPE[args["dtype"]]
        row["group"] = args["Process Group Name"]
        row["group_size"] = args["Group size"]
        row["group_rank"] = json.loads(args["Process Group Ranks"]).index(rank)
    return {key: str(value) for key, value in row.items()}


def test_export_of_real_traces_matches_an_independent_parser():
    result = run_tasktap("export", get_shared_capture_path("kineto"), "-o", "-")
    assert (result.returncode, result.stderr) == (0, "")
    rows = parse_csv_rows(result.stdout)
    assert len(rows) == 7593
    for path in get_shared_capture_path("kineto").glob("*/*.json.gz"):
        expected = build_expected_rows(gzip.decompress(path.read_bytes()))
        assert [
            {key: row[key] for key in expected[0]} for row in rows if row["source"] == path.name
        ] == expected


def test_export_of_a_directory_reads_each_capture_and_trace_once(tmp_path):
    capture = CaptureBuilder()
    capture.add_task_records(1, 1, 0)
    capture.write(tmp_path / "ascend")
    for rank in (10, 2):
        write_trace_file(
            tmp_path / f"ranks/rank{rank}.json",
            make_trace_json(make_task_event(), distributedInfo={"rank": rank}),
        )
    write_trace_file(
        tmp_path / "ranks/rank2.json.gz", gzip.compress((tmp_path / "ranks/rank2.json").read_bytes())
    )
    (tmp_path / "ranks/same.json").symlink_to("rank10.json")
    (tmp_path / "ranks/up").symlink_to("..")
    os.mkfifo(tmp_path / "pipe.json")
    other_files = {
        "config.json": '{"hidden_size": 8}',
        "list.json": "[1, 2",
        "cpu.json": make_trace_json(make_operator_event("aten::mm", 1)),
        "._rank2.json": make_trace_json(make_task_event()),
        "ASCEND_PROFILER_OUTPUT/trace_view.json": '[{"ph": "X", ',
    }
    for name, content in other_files.items():
        write_trace_file(tmp_path / name, content)
    result = run_tasktap("export", tmp_path, "-o", "-")
    assert result.returncode == 0
    rows = parse_csv_rows(result.stdout)
    assert len(rows) == 3
    assert {row["rank"] for row in rows if row["name"] == "gemm"} == {"2", "10"}
    assert [plan.source for plan in plan_source(str(tmp_path)).channels[1:]] == ["rank2.json", "rank10.json"]


def test_export_interrupted_while_parsing_exits_cleanly(tmp_path):
    events = gzip.compress(((json.dumps(make_task_event()) + ",") * 50_000).encode())
    path = write_trace_file(tmp_path / "long.json.gz", gzip.compress(b'{"traceEvents": [') + events * 500)

    with start_tasktap("export", path, "-o", tmp_path / "long.csv") as process:
        wait_until(lambda: str(path) in [file.path for file in psutil.Process(process.pid).open_files()])
        process.send_signal(signal.SIGINT)
        assert process.wait() in (130, -signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert list(tmp_path.iterdir()) == [path]


def test_run_with_speed_paces_overlapping_traces_together_and_starts_others_immediately(
    tmp_path, run_directory
):
    for name, start_times_us in {"rank0": (1, 2e6), "rank1": (1e6,), "later": (1e12,)}.items():
        write_trace_file(
            tmp_path / f"traces/{name}.json",
            make_trace_json(*(make_task_event(name, ts=ts) for ts in start_times_us)),
        )
    with start_supervisor(run_directory, tmp_path / "traces", "--speed=4", "--wait-for=1"):
        start_seconds = time.monotonic()
        with tasktap.subscribe(run_directory) as events:
            batches = (event for event in events if isinstance(event, tasktap.TaskBatch))
            delay_by_start_ns = {
                task.start_ns: time.monotonic() - start_seconds for batch in batches for task in batch
            }
    assert len(delay_by_start_ns) == 4
    assert delay_by_start_ns[10**9] >= 0.25 - 1e-3
    assert delay_by_start_ns[2 * 10**9] >= 0.5 - 1e-3
