"""The offline diagnosis of jobs that have a task with wrong times."""

import numpy as np
import pytest

from tasktap import Job, Kind, Stall
from tasktap.schemas.summaries import Thresholds
from tasktap.scripts.report.offline_diagnosis import OfflineDiagnosis

from support.batches import make_rows, make_task_batch

SECOND_NS = 10**9
HOUR_NS = 3600 * SECOND_NS


def diagnose_ranks(rank_rows):
    diagnosis = OfflineDiagnosis(Thresholds())
    for rank, rows in enumerate(rank_rows):
        job = Job(rank=rank, host=f"node-{rank}", has_local_device_number=True)
        for first in range(0, len(rows), 500):
            diagnosis.add_event(
                make_task_batch(rows[first : first + 500], ["mm", "all_reduce"], channel=rank + 1, job=job)
            )
    return diagnosis.detect_findings()


def make_training_rows(seconds):
    """Return steps of 100 ms: a kernel on stream 0, then a collective on stream 1."""
    starts_ns = np.arange(20 * seconds) * SECOND_NS // 20
    is_collective = np.arange(len(starts_ns)) % 2
    kinds = np.where(is_collective, Kind.COMMUNICATION, Kind.COMPUTE)
    return make_rows(
        starts_ns, starts_ns + SECOND_NS // 25, name=1 + is_collective, kind=kinds, stream=is_collective
    )


@pytest.mark.parametrize("index", [0, 200, 498])
@pytest.mark.parametrize("fields", [["end_ns"], ["start_ns", "end_ns"]])
def test_report_finds_nothing_in_a_healthy_job_with_one_wrong_task(fields, index):
    rank_rows = [make_training_rows(120) for _ in range(3)]
    for field in fields:
        rank_rows[0][field][index] += HOUR_NS
    assert diagnose_ranks(rank_rows) == []


@pytest.mark.parametrize("error_ns", [0, HOUR_NS])
def test_report_finds_a_stall_after_a_wrong_task_and_names_each_host(error_ns):
    rank_rows = [make_training_rows(60) for _ in range(3)]
    rank_rows[1]["end_ns"][100] += error_ns
    for rank, rows in enumerate(rank_rows):  # At 30 s, rank 1 is stuck for 100 s and the others wait for it.
        hung_index = 600 if rank == 1 else 601
        rows["end_ns"][hung_index:] += 100 * SECOND_NS
        rows["start_ns"][hung_index + 1 :] += 100 * SECOND_NS
    (stall,) = (finding for finding in diagnose_ranks(rank_rows) if isinstance(finding, Stall))
    assert stall.cause == "stuck_task"
    assert stall.host == "node-1"
    assert stall.scope == "host"
    assert stall.age_ns == pytest.approx(100 * SECOND_NS, abs=2 * SECOND_NS)
    assert [peer.host for peer in stall.waiting] == ["node-0", "node-2"]
    assert stall.message.endswith("waiting: devices 0 on node-0 (rank 0), 0 on node-2 (rank 2)")
