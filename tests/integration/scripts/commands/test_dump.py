"""`tasktap dump`."""

import threading

import pyarrow.parquet

import tasktap

from support.cli_processes import (
    SubscriptionDigest,
    find_free_port_pair,
    parse_sorted_csv_rows,
    run_tasktap,
    start_supervisor,
    wait_until,
)
from support.in_process_cli import run_tasktap_in_process
from support.pftrace import read_slices


def test_dump_writes_contiguous_history_without_affecting_a_subscriber(run_directory, tmp_path):
    address = f"tcp://127.0.0.1:{find_free_port_pair()}"
    source = "synthetic:devices=2,streams=1,rate=4000"
    with start_supervisor(run_directory, source, "--wait-for=1", "--listen", address) as process:
        early_dump = run_tasktap_in_process("dump", "--dir", run_directory, "-o", "-")
        assert (early_dump.returncode, early_dump.stdout, "waiting for subscribers" in early_dump.stderr) == (
            1,
            "",
            True,
        )
        with tasktap.subscribe(run_directory) as events:
            digest = SubscriptionDigest()
            reader_thread = threading.Thread(target=lambda: list(map(digest.add_event, events)))
            reader_thread.start()
            wait_until(lambda: min(digest.task_counts[1], digest.task_counts[2]) > 500)
            full_dump = run_tasktap("dump", "--dir", run_directory, "-o", tmp_path / "all.parquet")
            recent_dump = run_tasktap(
                "dump", address, "--seconds=1", "--device=1", "-o", tmp_path / "one.pftrace"
            )
            process.terminate()
            reader_thread.join()
    assert [(result.returncode, result.stderr) for result in (full_dump, recent_dump)] == [(0, "")] * 2
    assert digest.get_events_of_type(tasktap.Gap) == []
    rows = pyarrow.parquet.read_table(tmp_path / "all.parquet").to_pylist()
    for device in (0, 1):
        tasks = [row["task"] for row in rows if row["device"] == device]
        assert (tasks, len(tasks) > 500) == (list(range(1, len(tasks) + 1)), True)
    slices = read_slices((tmp_path / "one.pftrace").read_bytes())
    tasks = [trace_slice.arguments["task"] for trace_slice in slices]
    assert {trace_slice.track[1] for trace_slice in slices} == {"device 1 (synthetic)"}
    assert (tasks, tasks[0] > 1) == (list(range(tasks[0], tasks[-1] + 1)), True)


def test_dump_without_supervisor_fails_and_leaves_no_file(tmp_path):
    result = run_tasktap_in_process("dump", "--dir", tmp_path / "run", "-o", tmp_path / "a.csv")
    assert (result.returncode, "no supervisor is running" in result.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == []


def test_dump_includes_a_hung_task_and_keeps_the_file_for_an_unknown_device(run_directory, tmp_path):
    def dump_unfinished_devices():
        run_tasktap_in_process("dump", "--dir", run_directory, "--seconds=0.5", "-o", path)
        return path.exists() and [
            row[0] for row in parse_sorted_csv_rows(path.read_text()) if row[-1] == "unfinished"
        ]

    path = tmp_path / "hung.csv"
    with start_supervisor(run_directory, "synthetic:devices=2,rate=2000,hang=1,fault_after=0.1"):
        assert set(wait_until(dump_unfinished_devices)) == {"1"}
        original_text = path.read_text()
        for arguments in ("dump", "--dir", run_directory), ("export", "synthetic:devices=2,tasks=1"):
            result = run_tasktap(*arguments, "--device=9", "-o", path)
            assert (result.returncode, result.stderr) == (
                1,
                "tasktap: there is no device 9; the devices are 0, 1\n",
            )
    assert path.read_text() == original_text
