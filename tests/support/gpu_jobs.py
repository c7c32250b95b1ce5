"""Builds and runs the programs in tests/gpu/jobs, with or without the tap."""

import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet

from support.cli_processes import TASKTAP_EXECUTABLE
from support.paths import TESTS_DIRECTORY

JOBS_DIRECTORY = TESTS_DIRECTORY / "gpu/jobs"
JOB_PYTHON = os.environ.get("JOB_PYTHON", "python3")
JOB_TIMEOUT_SECONDS = 100


@dataclass
class TappedRun:
    report: dict  # The last line of the job's standard output, as JSON.
    tasks: list[dict]
    gaps: list[str]
    stderr: str


def build_library(source_name, output_directory):
    library = output_directory / f"lib{Path(source_name).stem}.so"
    subprocess.run(
        ["nvcc", "-shared", "-Xcompiler=-fPIC", "-o", library, JOBS_DIRECTORY / source_name], check=True
    )
    return library


def make_job_command(script_name, *arguments):
    return [JOB_PYTHON, JOBS_DIRECTORY / script_name, *map(str, arguments)]


def run_job(command, **variables):
    """Return the job's report and its standard error."""
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=JOB_TIMEOUT_SECONDS
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


def run_tapped_job(command, output_directory, **variables):
    path = output_directory / "tasks.parquet"
    report, stderr = run_job([TASKTAP_EXECUTABLE, "exec", "-o", path, "--", *command], **variables)
    columns = ["device", "stream", "name", "type", "kind", "start_ns", "end_ns", "bytes", "pid", "rank"]
    columns += ["grid", "block"]
    tasks = pyarrow.parquet.read_table(path, columns=columns).to_pylist()
    return TappedRun(report=report, tasks=tasks, gaps=re.findall(r": (lost .*)", stderr), stderr=stderr)
