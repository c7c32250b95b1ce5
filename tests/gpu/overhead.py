"""Measures how much the tap, torch.profiler and several uses of CUPTI slow a job on a GPU.

WORKLOAD_FILE defines build_steps(), which returns a dictionary from a name to a function that runs one step.
Each mode has its own process, and the processes take turns in random order. Each generation starts new ones.

  bare      no tracing
  tap       `tasktap exec`, with a supervisor
  profiler  torch.profiler, with only CUDA activities
  cupti     kernel records, which are counted and discarded: a lower bound for the tap
  graphs    the same, with one record for each graph launch
  sampled   kernel records for 5% of the time
  disabled  kernel records were enabled while the workloads were built, and then disabled
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import tasktap

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from support.cli_processes import TASKTAP_EXECUTABLE, start_supervisor
from support.gpu_jobs import build_library, make_job_command

MODES = ["bare", "tap", "profiler", "cupti", "graphs", "sampled", "disabled"]


def measure_generation(options, library, run_directory):
    """Yield a sample for each round, workload and mode."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for mode in options.modes:
            command = make_job_command("timed_steps.py", options.workload_file, mode, library)
            if mode == "tap":
                command = [TASKTAP_EXECUTABLE, "exec", "--dir", run_directory, "--", *command]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes[mode] = stack.enter_context(process)
        for process in processes.values():
            names = json.loads(process.stdout.readline())
        for _ in range(options.rounds):
            for name in names:
                for mode in random.sample(options.modes, len(options.modes)):
                    print(name, file=processes[mode].stdin, flush=True)
                    yield {"workload": name, "mode": mode} | json.loads(processes[mode].stdout.readline())
        for channel in tasktap.status(run_directory).channels:
            lost_count = sum(ledger.lost for ledger in channel.ledgers)
            print(f"tap: {channel.tasks} tasks, {lost_count} lost records", file=sys.stderr)
        for process in processes.values():
            process.stdin.close()


def print_summary(step_times):
    for (name, mode), times_ms in sorted(step_times.items()):
        bare_ms = statistics.median(step_times[name, "bare"])
        low, median, high = (100 * (value / bare_ms - 1) for value in statistics.quantiles(times_ms))
        print(
            f"{name:8}{mode:10}{statistics.median(times_ms):8.3f} ms {median:+7.1f}% "
            f"(quartiles {low:+.1f}% to {high:+.1f}%, {len(times_ms)} samples)"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload_file", metavar="WORKLOAD_FILE")
    parser.add_argument("--generations", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    options = parser.parse_args()
    step_times = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        library = build_library("cupti_probe.c", Path(directory))
        run_directory = Path(directory, "run")
        with start_supervisor(run_directory):
            for generation in range(options.generations):
                for sample in measure_generation(options, library, run_directory):
                    print(json.dumps({"generation": generation} | sample), file=sys.stderr, flush=True)
                    step_times[sample["workload"], sample["mode"]].append(sample["step_ms"])
    print_summary(step_times)


if __name__ == "__main__":
    main()
