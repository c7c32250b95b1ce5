"""A client written from docs/reference/wire-format.md alone reads the rows that an export writes."""

import json
import shutil
import subprocess

import pytest

from support.attribute_batches import EXPECTED_ROW_ATTRIBUTES, make_attribute_batch
from support.captures import CaptureBuilder, require_dependency
from support.cli_processes import COMPARED_COLUMNS, export_rows, start_supervisor
from support.paths import TESTS_DIRECTORY
from support.recorder_harness import RecorderHarness


@pytest.fixture
def node_script(tmp_path):
    require_dependency(shutil.which("node") and shutil.which("npm"), "Node.js and npm")
    for name in ("package.json", "read_rows.mjs"):
        shutil.copy(TESTS_DIRECTORY / "node" / name, tmp_path)
    command = ["npm", "install", "--no-package-lock", "--no-audit", "--no-fund", "--prefer-offline"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    require_dependency(result.returncode == 0, f"the npm packages in tests/node: {result.stderr[-500:]}")
    return tmp_path / "read_rows.mjs"


def test_node_client_reads_the_rows_of_an_export(node_script, run_directory, tmp_path, get_synthetic_capture):
    edge_cases = CaptureBuilder()
    edge_cases.add_launch(1, 1, 1, "矩阵乘")
    edge_cases.add_task_records(1, 1, 10, subtasks=[0])
    edge_cases.add_device_record(1, 3, 6, 50)
    edge_cases.add_device_record(0, 4, 7, 80)
    large_capture = get_synthetic_capture(
        "devices=3,tasks=6000,subtasks=2,subtask_every=7,graph=50,names=4000,name_bytes=700"
    )
    harness = RecorderHarness(tmp_path / "recording")
    harness.add_batch(make_attribute_batch(run=harness.run, device=9))
    harness.end_run()
    sources = [edge_cases.write(tmp_path / "edge-cases"), large_capture, tmp_path / "recording"]
    with start_supervisor(run_directory, *sources, "--wait-for=1", "--workers=2") as supervisor:
        result = subprocess.run(["node", node_script, run_directory], capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        assert supervisor.wait() == 0
    objects = list(map(json.loads, result.stdout.splitlines()))
    rows = [
        tuple("" if row[column] is None else str(row[column]) for column in COMPARED_COLUMNS)
        for row in objects
    ]
    assert len(rows) > 18000
    assert sorted(rows) == export_rows(*sources)
    # The client prints each int64 as a string.
    expected_attributes = [
        {name: str(value) if isinstance(value, int) else value for name, value in row.items()}
        for row in EXPECTED_ROW_ATTRIBUTES
    ]
    actual_attributes = [
        {name: row.get(name) for name in expected_attributes[0]} for row in objects if row["device"] == 9
    ]
    assert actual_attributes == expected_attributes
