"""The text form of a report."""

import re

from rich.cells import cell_len

from tasktap.scripts.report.text_renderer import render_report_lines

from support.in_process_cli import run_tasktap_in_process
from support.report_builders import build_report, make_rank_batch


def test_saved_report_without_hosts_and_ranks_is_rendered(tmp_path):
    path = tmp_path / "report.json"
    path.write_text(
        """{"tasktap_report":1,"sources":["old"],"devices":[{"device":3,"tasks":1,"start_ns":1,"end_ns":101,
        "observed_ns":100,"busy_share":0.4,"busy_ns":40,"idle_ns":60,"compute_ns":40,"communication_ns":0,
        "hidden_communication_ns":0,"exposed_communication_ns":0,"copy_ns":0,"other_ns":0,"uncertain_ns":0,
        "unfinished":0,"no_start":0,"invalid":0,"top_kernels":[],"idle_gaps":[],"unfinished_tasks":[]}],
        "kernels":[],"losses":[{"device":3,"source":"old","stage":"ring","reason":"full","count":2,
        "unit":"records","lower_bound":false}],"teams":[],"findings":[],"findings_are_partial":false,
        "against":null}"""
    )
    text = run_tasktap_in_process("report", path, "--against", path).stdout
    assert re.search(r"(?m)^ +3 +1 +100 ns +40.0% ", text)
    assert text.count("device 3 of old: lost 2 records at the ring (full)") == 2


def test_table_with_wide_characters_is_aligned():
    batches = [make_rank_batch(rank, 20, host=host) for rank, host in enumerate(["节点一", "node-b"])]
    lines = list(render_report_lines(build_report(batches), 10))
    heading_index = lines.index("Where the time went") + 1
    table = lines[heading_index : heading_index + 3]
    assert "节点一" in "".join(table)
    assert len(set(map(cell_len, table))) == 1
