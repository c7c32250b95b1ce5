"""Times the steps of a workload file in one mode of overhead.py, on request.

usage: timed_steps.py WORKLOAD_FILE MODE PROBE_LIBRARY

It prints the workloads' names. Then, for each name on standard input, it prints that workload's timings.
"""

import contextlib
import json
import runpy
import sys
import threading
import time

import torch
from cupti_probe import GRAPH_KIND, KERNEL_KIND, CuptiProbe

SAMPLE_SECONDS = 0.5
SAMPLED_FRACTION = 0.05
STEPS_PER_SYNCHRONIZATION = 3


@contextlib.contextmanager
def trace_fraction(probe, report):
    def toggle_tracing():
        time.sleep(SAMPLE_SECONDS / 4)
        report["enable_ms"] = probe.call_cupti("Enable", KERNEL_KIND)
        time.sleep(SAMPLE_SECONDS * SAMPLED_FRACTION)
        report["disable_ms"] = probe.call_cupti("Disable", KERNEL_KIND)

    thread = threading.Thread(target=toggle_tracing)
    thread.start()
    yield
    thread.join()


def measure_step_ms(run_step):
    step_count = 0
    start_time = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start_time) < SAMPLE_SECONDS:
        for _ in range(STEPS_PER_SYNCHRONIZATION):
            run_step()
        torch.cuda.synchronize()
        step_count += STEPS_PER_SYNCHRONIZATION
    return elapsed_seconds / step_count * 1e3


def main(workload_path, mode, library_path):
    probe = CuptiProbe(library_path, stores_records=False)
    if mode in ("cupti", "graphs", "sampled", "disabled"):
        probe.start_tracing()
    if mode == "graphs":
        probe.call_cupti("Enable", GRAPH_KIND)
    steps = runpy.run_path(workload_path)["build_steps"]()
    if mode in ("sampled", "disabled"):
        probe.call_cupti("Disable", KERNEL_KIND)
    torch.cuda.empty_cache()
    print(json.dumps(list(steps)), flush=True)
    for line in sys.stdin:
        run_step = steps[line.strip()]
        report = {}
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        with profiler if mode == "profiler" else contextlib.nullcontext():
            for _ in range(2):
                run_step()
            torch.cuda.synchronize()
            with trace_fraction(probe, report) if mode == "sampled" else contextlib.nullcontext():
                report["step_ms"] = measure_step_ms(run_step)
        if mode in ("cupti", "graphs", "sampled", "disabled"):
            probe.call_cupti("FlushAll", 0)
            for name in ("record_count", "graph_count"):
                report[name] = probe.get_variable(name).value
                probe.get_variable(name).value = 0
        torch.cuda.empty_cache()  # The other modes' processes share the GPU's memory.
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
