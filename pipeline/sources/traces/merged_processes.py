"""Identifies the processes of a merged trace.

The metadata describes only the first process, so the merging tool labels each event with its process.
SGLang prefixes each `pid` with a label, as in "[TP01-PP00] 3". TraceLens adds `rank` and `pid_raw` arguments.
"""

import functools
import re

import numpy as np

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import Job
from tasktap.sources.traces.collectives import parse_count
from tasktap.sources.traces.columns import TraceColumn
from tasktap.sources.traces.events import JsonScalar, TraceEvent

MAX_PROCESSES = 65_535
_LABELED_PID_PATTERN = re.compile(r"\[([\w -]{1,100})\] (.*)")
_LABEL_PART_PATTERN = re.compile(r"(TP|PP|rank )([0-9]{1,9})")
_MAX_LABEL_CHARACTERS = 100


class MergedProcessTable:
    """Numbers the labels of a trace from 1. Process 0 has the events with no label."""

    def __init__(self) -> None:
        self._number_by_label = {"": 0}
        self._pid_by_number: dict[int, int | None] = {}

    def extract_process_numbers(self, events: list[TraceEvent], *, is_host: bool) -> TraceColumn:
        """Return the process number of each event, and restore the `pid` that it had before the merge."""
        # A merge labels every event, so this avoids a loop over the events of any other trace.
        if not (_split_label(events[0])[0] or _split_label(events[-1])[0]):
            return np.zeros(len(events), np.uint16)
        numbers = []
        for event in events:
            label, event.pid = _split_label(event)
            number = self._number_by_label.setdefault(label, len(self._number_by_label))
            numbers.append(number)
            if is_host and number not in self._pid_by_number:
                self._pid_by_number[number] = parse_count(event.pid)
        if len(self._number_by_label) - 1 > MAX_PROCESSES:
            raise TasktapError(f"a merged trace may have at most {MAX_PROCESSES:,} processes")
        return np.array(numbers, np.uint16)

    def build_jobs(self, unlabeled_job: Job, world_size: int | None) -> list[Job]:
        """Return the job of each process number. No job has a host, which is recorded only for the first."""
        labels = list(self._number_by_label)[1:]
        ranks = _compute_ranks(labels, world_size)
        # Data-parallel replicas are separate jobs, each with its own rank 0.
        needs_names = None in ranks or len(set(ranks)) < len(ranks)
        jobs = [unlabeled_job]
        for number, (label, rank) in enumerate(zip(labels, ranks, strict=True), 1):
            name = label if needs_names else None
            jobs.append(
                Job(pid=self._pid_by_number.get(number), rank=rank, name=name, has_local_device_number=True)
            )
        return jobs


def _split_label(event: TraceEvent) -> tuple[str, JsonScalar]:
    if isinstance(event.pid, str):
        return _split_pid(event.pid)
    if event.args.rank is not None and event.args.pid_raw is not None:
        return f"rank {event.args.rank}"[:_MAX_LABEL_CHARACTERS], event.args.pid_raw
    return "", event.pid


@functools.lru_cache(maxsize=1024)
def _split_pid(pid: str) -> tuple[str, str]:
    match = _LABELED_PID_PATTERN.fullmatch(pid)
    return (match[1], match[2]) if match else ("", pid)


def _compute_ranks(labels: list[str], world_size: int | None) -> list[int | None]:
    """SGLang's world rank is PP * tensor-parallel size + TP. Its EP and attention DP ranks divide TP."""
    parsed_labels = [
        {key: int(value) for key, value in _LABEL_PART_PATTERN.findall(label)} for label in labels
    ]
    stage_count = 1 + max((parts.get("PP", 0) for parts in parsed_labels), default=0)
    stage_size = 1 + max((parts.get("TP", 0) for parts in parsed_labels), default=0)
    if world_size and world_size % stage_count == 0:
        stage_size = max(stage_size, world_size // stage_count)
    return [
        parts.get("PP", 0) * stage_size + parts["TP"] if "TP" in parts else parts.get("rank ")
        for parts in parsed_labels
    ]
