"""Flushes CUPTI while a long kernel runs between ten short kernels and five more.

usage: long_kernel.py PROBE_LIBRARY eager|graph RECORDS_PER_BUFFER

A record is reported as `s` (short) or `L` (long), then `+` (both times), `>` (only a start) or `?` (neither).
"""

import json
import sys
import time

import torch
from cupti_probe import CuptiProbe

LONG_KERNEL_CYCLES = 6 * 10**9  # About 3 s.


def describe_record(record):
    name = "L" if b"spin_kernel" in record.name else "s"
    if record.end_ns:
        return f"{name}+"
    return f"{name}>" if record.start_ns else f"{name}?"


def main(library_path, mode, records_per_buffer):
    probe = CuptiProbe(library_path, records_per_buffer=int(records_per_buffer))
    probe.start_tracing()
    values = torch.zeros(1024, device="cuda")

    def launch_kernels(cycle_count=LONG_KERNEL_CYCLES):
        for _ in range(10):
            values.add_(1)
        torch.cuda._sleep(cycle_count)
        for _ in range(5):
            values.add_(1)

    launch_kernels(1)  # Loading a kernel can synchronize.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch_kernels()
    launch = graph.replay if mode == "graph" else launch_kernels
    torch.cuda.synchronize()
    probe.flush_records(is_forced=True)
    report = {}

    def flush_and_report(phase, *, is_forced):
        duration_ms, records = probe.flush_records(is_forced=is_forced)
        report[phase] = {
            "records": "".join(map(describe_record, records)),
            "duration_ms": round(duration_ms, 2),
            "is_running": not torch.cuda.current_stream().query(),
            "held_buffers": probe.get_variable("requested_count").value
            - probe.get_variable("completed_count").value,
            "invalid_buffers": probe.get_variable("invalid_count").value,
        }

    first_index = probe.get_variable("record_count").value
    launch()
    time.sleep(0.7)
    flush_and_report("plain", is_forced=False)
    flush_and_report("forced", is_forced=True)
    indexes = range(first_index, probe.get_variable("record_count").value)
    end_times = [probe.library.get_current_end_ns(index) for index in indexes]
    torch.cuda.synchronize()
    flush_and_report("finished", is_forced=True)
    launch()
    torch.cuda.synchronize()
    flush_and_report("repeated", is_forced=False)
    report["wrote_returned_buffer"] = end_times != [probe.library.get_current_end_ns(i) for i in indexes]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
