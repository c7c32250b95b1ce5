"""Builds small PyTorch traces, and reads them through the in-process pipeline."""

import csv
import io
import json

from support.pipeline_harness import read_in_steps

BASE_NS = 1711964646000000001
OPERATOR_PID = 4321


def make_task_event(name="gemm", ts=10, dur=2, cat="kernel", **args):
    """The parameters have the names of Kineto's keys. `ts` and `dur` are in microseconds."""
    args = {"device": 0, "stream": 7, "correlation": 1} | args
    return {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": 7, "ts": ts, "dur": dur, "args": args}


def make_operator_event(name, external_id):
    return make_task_event(name, cat="cpu_op") | {"pid": OPERATOR_PID, "args": {"External id": external_id}}


def make_process_label_event(pid):
    return {"ph": "M", "name": "process_labels", "pid": pid, "tid": 0, "args": {"labels": "CPU"}}


def make_trace_json(*events, **metadata):
    return json.dumps({"traceEvents": events, **metadata}, indent=1)


def make_long_trace_json(task_count):
    """Return a trace whose tasks overlap, repeat their names and ids, and are in reverse order."""
    events = [
        make_task_event(f"k{index % 999}", ts=index + 1, dur=index % 5, correlation=index // 20)
        for index in range(task_count)
    ]
    return json.dumps({"traceEvents": events[::-1]})


def write_trace_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_partly_readable_traces(directory):
    """Write a valid trace, a truncated trace and a trace without GPU tasks. Return `directory`."""
    write_trace_file(directory / "rank0.json", make_trace_json(make_task_event()))
    write_trace_file(directory / "rank1.json", make_trace_json(make_task_event())[:-9])
    write_trace_file(directory / "cpu.json", make_trace_json(make_operator_event("aten::mm", 1)))
    return directory


def read_trace_events(directory, content):
    """Write `content` as a trace in `directory`, and return the events that its first channel publishes."""
    return read_in_steps(write_trace_file(directory / "trace.json", content))


def read_trace_tasks(directory, content):
    return read_trace_events(directory, content).tasks


def count_lost_tasks(published_events):
    """Gaps count records, of which each task has two."""
    return sum(gap.count for gap in published_events.gaps) // 2


def parse_csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))
