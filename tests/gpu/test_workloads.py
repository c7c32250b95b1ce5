"""The tap against torch.profiler, on the same seeded workloads."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.gpu_jobs import make_job_command, run_job, run_tapped_job

# Inductor chooses launch dimensions by timing, so two runs may differ.
AUTOTUNED_WORKLOADS = ("compiled",)


def read_trace_tasks(path):
    trace = json.loads(path.read_text())
    tasks = []
    for event in trace["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            start_ns = trace["baseTimeNanoseconds"] + round(event["ts"] * 1000)
            end_ns = start_ns + round(event["dur"] * 1000)
            attributes = {name: event["args"].get(name) for name in ("bytes", "grid", "block")}
            tasks.append({"name": event["name"], "start_ns": start_ns, "end_ns": end_ns, **attributes})
    return tasks


def count_tasks(tasks, interval, *, includes_dimensions):
    selected = [task for task in tasks if interval["start_ns"] < task["start_ns"] < interval["end_ns"]]
    counts = Counter()
    for task in selected:
        dimensions = (*(task["grid"] or ()), *(task["block"] or ())) if includes_dimensions else ()
        counts[task["name"], task["bytes"], dimensions] += 1
    total_ns = sum(task["end_ns"] - task["start_ns"] for task in selected)
    print(f"{len(selected)} tasks, {len({name for name, *_ in counts})} names, {total_ns / 1e6:.3f} ms")
    return counts


@pytest.mark.parametrize("name", ["training", "compiled", "loader", "jax", "triton", "threads", "capture"])
def test_tap_and_profiler_report_the_same_tasks(name, tmp_path):
    trace_path = tmp_path / "trace.json"
    with ThreadPoolExecutor() as executor:
        profiled = executor.submit(run_job, make_job_command("workloads.py", name, trace_path))
        tapped = run_tapped_job(make_job_command("workloads.py", name), tmp_path)
    interval, _ = profiled.result()
    includes_dimensions = name not in AUTOTUNED_WORKLOADS
    expected = count_tasks(read_trace_tasks(trace_path), interval, includes_dimensions=includes_dimensions)
    assert expected
    assert count_tasks(tapped.tasks, tapped.report, includes_dimensions=includes_dimensions) == expected
    assert tapped.gaps == []
