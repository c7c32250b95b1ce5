"""Reports and multi-rank batches, built without a run."""

from tasktap import Job
from tasktap.scripts.report.builder import ReportBuilder

from support.batches import make_rows, make_task_batch


def build_report(events, *, team=None, shared_devices=()):
    with ReportBuilder(10, shared_devices) as builder:
        for event in events:
            builder.add_event(event)
        return builder.build_report(["test"], team)


def make_rank_batch(rank, busy_ns, **job_fields):
    """Return a batch of device 0 that spans 100 ns, and is busy for the first `busy_ns`."""
    job = Job(pid=100 + rank, rank=rank, **job_fields)
    return make_task_batch(make_rows([0, 100], [busy_ns, 100]), channel=rank + 1, job=job)
