"""Alternates torch.profiler with another CUPTI client, and prints how many kernels each received.

usage: profilers.py tap idle|busy|running          the client is the tap that this runs under
       profilers.py probe HANDOVER PROBE_LIBRARY   the client is the probe, which resumes after each profile
"""

import ctypes
import json
import sys
import time

import torch
from cupti_probe import KERNEL_KIND, CuptiProbe

KERNEL_COUNT = 200


def launch_kernels(values):
    for _ in range(KERNEL_COUNT):
        values.add_(1)
    torch.cuda.synchronize()


def profile_kernels(values):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        launch_kernels(values)
    events = profiler.hold_channel.kineto_results.events()
    durations_ns = sorted(event.duration_ns() for event in events if "elementwise" in event.name())
    return {
        "count": len(durations_ns),
        "median_ns": durations_ns[len(durations_ns) // 2] if durations_ns else 0,
    }


def run_with_tap(state):
    values = torch.empty(1024, device="cuda")
    report = {"profiles": []}
    for _ in range(2):
        launch_kernels(values)
        if state == "idle":
            time.sleep(0.5)
        elif state == "running":
            torch.cuda._sleep(10**9)
        report["profiles"].append(profile_kernels(values))
    time.sleep(0.2)
    return report


def run_with_probe(handover, library_path):
    """`handover` lists what the probe does: flush and disable before a profile, and set its clock after."""
    probe = CuptiProbe(library_path)
    report = {"profiles": [], "probe": []}
    probe.start_tracing()
    values = torch.empty(1024, device="cuda")
    for _ in range(3):
        start_ns = time.time_ns()
        launch_kernels(values)
        _, records = probe.flush_records(is_forced=False)
        cupti_time = ctypes.c_uint64()
        probe.cupti.cuptiGetTimestamp(ctypes.byref(cupti_time))
        durations_ns = sorted(record.end_ns - record.start_ns for record in records)
        report["probe"].append(
            {
                "count": len(records),
                "unix_time_count": sum(abs(record.start_ns - start_ns) < 10**10 for record in records),
                "median_ns": durations_ns[len(records) // 2] if records else 0,
                "has_unix_clock": abs(cupti_time.value - time.time_ns()) < 10**9,
            }
        )
        if "flush" not in handover:
            launch_kernels(values)
        if "disable" in handover:
            probe.call_cupti("Disable", KERNEL_KIND)
        report["profiles"].append(profile_kernels(values))
        if "clock" in handover:
            probe.call_cupti("RegisterTimestampCallback", probe.library.get_unix_time_ns)
        probe.start_tracing()
    return report


if __name__ == "__main__":
    print(json.dumps(globals()[f"run_with_{sys.argv[1]}"](*sys.argv[2:])))
