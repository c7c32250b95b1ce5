"""The examples of docs/reference/python.md, and the imports of a subscriber."""

import os
import re
import subprocess
import sys

import pytest

from support.cli_processes import start_supervisor
from support.paths import REFERENCE_DOCS_DIRECTORY

MANUAL = (REFERENCE_DOCS_DIRECTORY / "python.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
BASIC_SUBSCRIBER = """
import tasktap

with tasktap.subscribe(devices=[0]) as events:   # waits for the supervisor; ends when the run does
    for event in events:
        match event:
            case tasktap.TaskBatch():            # len(event) tasks; iterate them, or take NumPy or Arrow
                print(len(event), event.to_arrow())
            case tasktap.Gap():
                print("lost", event.count, event.unit, "at", event.stage)
"""


def run_program(source_code, run_directory):
    environment = os.environ | {"TASKTAP_DIR": str(run_directory)}
    command = [sys.executable, "-c", source_code]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_import_of_public_api_loads_neither_numba_nor_pyarrow(run_directory):
    program = "from tasktap import *; import sys; print({'numba', 'pyarrow'} & sys.modules.keys())"
    assert run_program(program, run_directory) == "set()\n"


def test_basic_subscriber_prints_every_task_of_its_device(run_directory):
    with start_supervisor(run_directory, "synthetic:devices=2,tasks=3000", "--wait-for=1"):
        output = run_program(BASIC_SUBSCRIBER, run_directory)
    assert sum(map(int, re.findall(r"^(\d+) pyarrow.RecordBatch", output, re.MULTILINE))) == 3000


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_manual_example_runs_and_prints(run_directory, example):
    source = re.search(r"tasktap run (synthetic:\S+)", MANUAL)[1]
    with start_supervisor(run_directory, source, "--wait-for=1"):
        assert run_program(example, run_directory)
