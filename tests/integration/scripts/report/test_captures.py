"""Reports of whole captures."""

import csv
import json
from collections import defaultdict
from decimal import Decimal

import numpy as np
import pytest

from tasktap.schemas.devices import DeviceId

from support.batches import make_rows, make_task_batch
from support.captures import get_shared_capture_path
from support.cli_processes import run_tasktap
from support.in_process_cli import run_tasktap_in_process
from support.pipeline_harness import read_in_steps
from support.report_builders import build_report


@pytest.mark.parametrize(
    "name",
    ["310b-spence", "910b-eye-2025", "910b-pypto-ffts", "910b-qwen-llm", "910b-spmm-ffts", "910b-torch-mul"],
)
def test_operator_totals_match_the_vendor_summary(name):
    capture_path = get_shared_capture_path("ascend") / name
    (path,) = [*capture_path.rglob("op_summary_*.csv"), *capture_path.rglob("kernel_details.csv")]
    vendor_durations_ns = defaultdict(list)
    for row in csv.DictReader(path.read_text().splitlines()):
        microseconds = row.get("Task Duration(us)") or row["Duration(us)"]
        vendor_durations_ns[row.get("Op Name") or row["Name"]].append(
            int(Decimal(microseconds.strip()) * 1000)
        )
    kernels = {kernel.name: kernel for kernel in build_report(read_in_steps(capture_path)).kernels}
    assert vendor_durations_ns
    for operator, durations in vendor_durations_ns.items():
        assert kernels[operator].count == len(durations)
        assert abs(kernels[operator].total_ns - sum(durations)) <= len(durations)


def test_captures_of_one_device_sum_exactly_and_exclude_the_time_between():
    starts = np.arange(400_000) * 10  # More than `MAX_EXACT_INTERVALS`.
    concurrent_rows = make_rows(starts, starts + 4), make_rows(starts + 3, starts + 7)
    next_day = make_rows([10**14, 10**14 + 6], [10**14 + 1, 10**14 + 7])
    batches = (
        make_task_batch(rows[first : first + 30_000], channel=channel)
        for channel, rows in enumerate([next_day, *concurrent_rows], 1)
        for first in range(0, len(rows), 30_000)
    )
    (device,) = build_report(batches, shared_devices={DeviceId(number=0)}).devices
    assert (device.observed_ns, device.busy_ns, device.uncertain_ns) == (3_999_997 + 7, 2_800_000 + 2, 0)
    assert [gap.duration_ns for gap in device.idle_gaps[:2]] == [5, 3]


def test_report_json_is_a_baseline_for_against(get_synthetic_capture, tmp_path):
    result = run_tasktap("report", get_synthetic_capture("training=true,devices=2,seconds=1"), "--json")
    assert (result.returncode, result.stderr) == (0, "")
    saved = json.loads(result.stdout)
    for device in saved["devices"]:
        assert 0.75 < device["busy_share"] < 0.95
        assert 0.6 < device["hidden_communication_ns"] / device["communication_ns"] < 0.95
    (kernel,) = (entry for entry in saved["kernels"] if entry["name"] == "hcom_allReduce")
    assert (kernel["kind"], kernel["count"]) == ("communication", 2 * 4 * 13)

    (after := tmp_path / "after.json").write_text(result.stdout)
    kernel["total_ns"] //= 2
    (before := tmp_path / "before.json").write_text(json.dumps(saved, indent=2, sort_keys=True), "utf-8-sig")
    lines = run_tasktap_in_process("report", after, "--against", before).stdout.splitlines()
    assert lines[-3] == "Slower kernels (1), by mean duration"
    assert (lines[-1].split()[0], lines[-1].split()[-1]) == ("+100.0%", "hcom_allReduce")

    before.write_text(result.stdout[:500])
    result = run_tasktap_in_process("report", after, "--against", before)
    assert result.returncode == 1
    assert result.stderr == f"tasktap: {before}: this report cannot be read: Input data was truncated\n"
