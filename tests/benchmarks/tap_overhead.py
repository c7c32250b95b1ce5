"""Measure the tap's overhead in a job, and the latency from a task's end to its delivery.

The vendor library is the tests' fake, so the results exclude CUPTI's own cost. Each overhead is a fraction of
the time that the job spends launching tasks:

  launching thread  Time in the tap's code on that thread. It slows even a job that has an idle core.
  other threads     CPU time of the tap's thread and of its callbacks on the library's thread, including the
                    fake's flush and record iteration. It also slows a job that has no idle core.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import tasktap

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from support.cli_processes import start_supervisor
from support.tap_jobs import (
    build_fake_libraries,
    make_cuda_job_command,
    make_job_environment,
    start_tapped_job,
)

MEASUREMENT_NS = 3 * 10**9
TASK_DURATION_NS = 20_000_000  # In the latency job. It exceeds every launch interval: the GPU is never idle.

# This runs in the job, with the names of tests/fakes/cupti_job.py in scope.
OVERHEAD_JOB_TEMPLATE = """
def get_background_cpu_ns():
    (thread_path,) = list_tap_threads()
    thread_id = int(thread_path.rpartition("/")[2])
    clock_id = ~thread_id << 3 | 6  # The Linux encoding of a thread's CPU clock.
    return time.clock_gettime_ns(clock_id) + get_counter("worker_callback_ns").value

names = [f"_ZN2at6native{{index:0{name_bytes}}}" for index in range(300)]
init_cuda()
launch_tasks(*names)
wait_for_flush()
time.sleep(0.3)

start_cpu_ns = get_background_cpu_ns()
get_counter("request_ns").value = 0
for _ in range({task_count} // 1000):
    launch_tasks(*names, count=900, launch_ns={launch_interval_ns})
    launch_tasks(kind=ACTIVITY_MEMCPY, size=4096, count=100, launch_ns={launch_interval_ns})
if not {task_count}:
    time.sleep({measurement_seconds})
print(get_counter("request_ns").value, get_background_cpu_ns() - start_cpu_ns)
"""
LATENCY_JOB_TEMPLATE = """
init_cuda()
launch_tasks("a", count={task_count}, launch_ns={launch_interval_ns}, duration_ns={duration_ns})
"""


def measure_overhead(environment, launch_interval_ns, name_bytes=150):
    """Print the tap's overhead in one job. If `launch_interval_ns` is 0, the job is idle."""
    task_count = MEASUREMENT_NS // launch_interval_ns if launch_interval_ns else 0
    code = OVERHEAD_JOB_TEMPLATE.format(
        launch_interval_ns=launch_interval_ns,
        task_count=task_count,
        name_bytes=name_bytes,
        measurement_seconds=MEASUREMENT_NS / 1e9,
    )
    with start_tapped_job(make_cuda_job_command(code), environment) as job:
        launch_thread_ns, background_ns = map(float, job.stdout.read().split())

    label = "idle"
    per_task_text = ""
    if task_count:
        label = f"a launch every {launch_interval_ns / 1000:g} us, {name_bytes}-byte names"
        per_task_text = f"({(launch_thread_ns + background_ns) / task_count:.0f} ns a task)"
    print(
        f"{label:42}launching thread {launch_thread_ns / MEASUREMENT_NS:.3%}, "
        f"other threads {background_ns / MEASUREMENT_NS:.2%} {per_task_text}",
        flush=True,
    )


def measure_latency(environment, run_directory, launch_interval_ns):
    code = LATENCY_JOB_TEMPLATE.format(
        task_count=MEASUREMENT_NS // launch_interval_ns,
        launch_interval_ns=launch_interval_ns,
        duration_ns=TASK_DURATION_NS,
    )
    latencies_ms = []
    with (
        tasktap.subscribe(run_directory) as events,
        start_tapped_job(make_cuda_job_command(code), environment),
    ):
        for event in events:
            if isinstance(event, tasktap.TaskBatch):
                latencies_ms += ((time.time_ns() - event.to_numpy()["end_ns"]) / 1e6).tolist()
            elif isinstance(event, tasktap.ChannelClosed) and latencies_ms:
                break
    median_ms = statistics.median(latencies_ms)
    p99_ms = statistics.quantiles(latencies_ms, n=100)[-1]
    label = f"a launch every {launch_interval_ns / 1000:g} us"
    print(
        f"{label:42}shown after {median_ms:.0f} ms; 99% within {p99_ms:.0f} ms; "
        f"all within {max(latencies_ms):.0f} ms"
    )


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory, "run")
        library_directory = build_fake_libraries(Path(temporary_directory)) / "cuda"
        environment = make_job_environment(library_directory, run_directory)
        with start_supervisor(run_directory):
            for launch_interval_ns in (0, 50_000, 20_000, 10_000, 5_000):
                measure_overhead(environment, launch_interval_ns)
            measure_overhead(environment, 10_000, name_bytes=1500)
            for launch_interval_ns in (10_000, 1_000_000, 10_000_000):
                measure_latency(environment, run_directory, launch_interval_ns)


if __name__ == "__main__":
    main()
