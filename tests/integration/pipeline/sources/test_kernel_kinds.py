"""The `[kernel_kinds]` settings, applied by commands in real processes."""

import json
import sys

from support.cli_processes import run_tasktap
from support.doc_examples import get_example
from support.traces import make_task_event, make_trace_json, parse_csv_rows, write_trace_file

CONFIG_TEXT = get_example("sources.md", "[kernel_kinds]").text
FEED_JOB_SCRIPT = """
import time, tasktap
for device, source in enumerate(["cupti", "mspti", "feed"]):
    with tasktap.Feed(device, source=source) as feed:
        for name in ("exchange_tokens", "ncclKernel_Sum", "allreduceAicpuKernel", "ncclKernel_local"):
            now_ns = time.time_ns()
            feed.add(0, 0, name, now_ns - 10, now_ns, kernel="" if source == "feed" else name)
"""


def test_metadata_precedes_patterns_and_patterns_precede_libraries(tmp_path):
    events = [
        make_task_event("exchange_tokens", ts=10),
        make_task_event("ncclKernel_local", ts=20),
        make_task_event("reduce_local", ts=30, **{"Collective name": "allreduce"}),
        make_task_event("exchange_buffer", ts=40, cat="gpu_memcpy"),
        make_task_event("void dpsk::ep::internode::combine<false>(int4*)", ts=50),
    ]
    trace_path = write_trace_file(tmp_path / "trace.json", make_trace_json(*events))
    config_path = write_trace_file(tmp_path / "tasktap.toml", CONFIG_TEXT)
    rows = parse_csv_rows(run_tasktap("export", trace_path, "--config", config_path, "-o", "-").stdout)
    assert [row["kind"] for row in rows] == [
        "communication",
        "compute",
        "communication",
        "copy",
        "communication",
    ]
    (device,) = json.loads(run_tasktap("report", trace_path, "--config", config_path, "--json").stdout)[
        "devices"
    ]
    assert (device["compute_ns"], device["communication_ns"]) == (2000, 6000)


def test_exec_classifies_each_feed_by_its_platform_and_the_config(tmp_path):
    config_path = write_trace_file(tmp_path / "tasktap.toml", CONFIG_TEXT)
    output_path = tmp_path / "tasks.csv"
    result = run_tasktap(
        "exec", "--config", config_path, "-o", output_path, "--", sys.executable, "-c", FEED_JOB_SCRIPT
    )
    assert result.returncode == 0, result.stderr
    rows = parse_csv_rows(output_path.read_text())
    assert len(rows) == 12
    assert {(row["source"], row["name"]) for row in rows if row["kind"] == "communication"} == {
        ("cupti", "exchange_tokens"),
        ("cupti", "ncclKernel_Sum"),
        ("cupti", "allreduceAicpuKernel"),
        ("mspti", "exchange_tokens"),
        ("mspti", "allreduceAicpuKernel"),
        ("feed", "exchange_tokens"),
    }
