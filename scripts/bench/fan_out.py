"""The `subscribers` benchmark: data loss with many subscriber processes.

Each subscriber runs this module as its main program.
"""

import contextlib
import sys

import msgspec

from tasktap.client.batch import TaskBatch
from tasktap.client.subscription import subscribe
from tasktap.schemas.events import Gap
from tasktap.scripts.bench import processes
from tasktap.sources.synthetic.options import count_tasks_per_device, parse_workload


class FanOutResult(msgspec.Struct, frozen=True, kw_only=True):
    """The field names are the keys of `bench --json`."""

    subscribers: int
    tasks: int  # Expected by each subscriber.
    lost: int  # Summed over all subscribers, as is `gaps`.
    gaps: int

    def __str__(self) -> str:
        load = f"{self.subscribers} subscribers, {self.tasks:,} tasks each"
        return f"{load}: {self.lost:,} lost, {self.gaps:,} gaps"


def measure_fan_out(
    *, subscriber_count: int, device_count: int, records_per_second: float, seconds: float
) -> FanOutResult:
    workload = f"devices={device_count},rate={records_per_second},seconds={seconds}"
    expected_task_count = device_count * (count_tasks_per_device(parse_workload(workload)) or 0)
    lost_task_count = 0
    total_gap_count = 0
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(
            processes.start_supervisor(f"synthetic:{workload}", wait_for=subscriber_count)
        )
        command = (*processes.PYTHON_COMMAND, "-m", __name__, directory)
        subscribers = [
            stack.enter_context(processes.start_process(*command)) for _ in range(subscriber_count)
        ]
        for subscriber in subscribers:
            task_count, gap_count = map(int, processes.wait_for_output(subscriber).split())
            lost_task_count += expected_task_count - task_count
            total_gap_count += gap_count
    return FanOutResult(
        subscribers=subscriber_count, tasks=expected_task_count, lost=lost_task_count, gaps=total_gap_count
    )


def _print_received_counts(directory: str) -> None:
    task_count = 0
    gap_count = 0
    with subscribe(directory, timeout=processes.STARTUP_TIMEOUT_SECONDS) as subscription:
        for event in subscription:
            if isinstance(event, TaskBatch):
                task_count += len(event)
            elif isinstance(event, Gap):
                gap_count += 1
    print(task_count, gap_count)


if __name__ == "__main__":
    _print_received_counts(sys.argv[1])
