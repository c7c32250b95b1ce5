"""`tasktap status`."""

import json

import tasktap

from support.captures import CaptureBuilder
from support.cli_processes import (
    run_tasktap,
    start_supervisor,
    wait_until,
)
from support.in_process_cli import run_tasktap_in_process


def test_status_of_a_paced_capture_shows_its_progress(run_directory, tmp_path):
    capture = CaptureBuilder()
    for task, hours in enumerate([0, 1, 100_000], 1):  # Due immediately, after 0.1 s and after three hours.
        capture.add_task_records(1, task, hours * 3600 * 10**6)
    capture_path = capture.write(tmp_path)
    with start_supervisor(run_directory, capture_path, "--speed=36000") as supervisor:
        wait_until(lambda: [channel.tasks for channel in tasktap.status(run_directory).channels] == [2])
        status = json.loads(run_tasktap("status", "--json", "--dir", run_directory).stdout)
        table = [
            line.split()
            for line in run_tasktap_in_process("status", "--dir", run_directory).stdout.splitlines()
        ]

    pids = {process["role"]: process["pid"] for process in status["processes"]}
    assert pids["supervisor"] == supervisor.pid
    assert ["worker-0", str(pids["worker"]), "running", "0"] in table
    assert ["producer-0", str(pids["producer"]), "running", "0"] in table
    (channel,) = status["channels"]
    assert (channel["source"], channel["state"], channel["tasks"]) == (capture_path.name, "open", 2)
    ledger = {"stage": "assembler", "in": 4, "out": 4, "pending": 0, "filtered": 0, "lost": 0}
    assert channel["ledgers"][-1] == ledger
    assert ["1", *map(str, ledger.values())] in table
