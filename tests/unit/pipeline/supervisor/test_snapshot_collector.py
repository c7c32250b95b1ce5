"""The timing of snapshots, and the detection of unresponsive producers and workers."""

import msgspec
import pytest

from tasktap.schemas.shared_memory import LAST_POLL_NS_CURSOR, SNAPSHOT_REPLY_CURSOR, SNAPSHOT_REQUEST_CURSOR
from tasktap.supervisor.snapshot_collector import (
    SNAPSHOT_STALE_TIMEOUT_NS,
    WORKER_REPLY_TIMEOUT_SECONDS,
    SnapshotCollector,
)


@pytest.fixture
def sent_reports():
    """A (peers, channel reports) pair for each report."""
    return []


@pytest.fixture
def collector(open_channels, sent_reports, clock):
    return SnapshotCollector(
        open_channels,
        annotate_status=lambda status: status,
        send_report=lambda peers, time_ns, reports: sent_reports.append((set(peers), reports)),
        clock=clock,
    )


def answer_snapshot_request(channel):
    memory = channel.memory
    memory.running_tasks.commit([msgspec.msgpack.encode(2), b"header", b"rows", b"names"])
    memory.cursors[SNAPSHOT_REPLY_CURSOR] = memory.cursors[SNAPSHOT_REQUEST_CURSOR]


def test_requests_before_deadline_share_one_report(collector, sent_reports, clock):
    collector.request_snapshot(b"first")
    clock.advance_seconds(0.75 * WORKER_REPLY_TIMEOUT_SECONDS)
    collector.request_snapshot(b"second")
    collector.send_due_reports()
    assert sent_reports == []
    for _ in range(2):
        clock.advance_seconds(0.75 * WORKER_REPLY_TIMEOUT_SECONDS)
        collector.send_due_reports()
        assert sent_reports == [({b"first", b"second"}, [])]


@pytest.mark.parametrize("silent_role", [None, "producer", "worker"])
def test_channel_is_down_once_producer_or_worker_is_stale(
    collector, add_open_channel, sent_reports, clock, silent_role
):
    channel = add_open_channel()
    collector.request_snapshot(b"peer")
    answer_snapshot_request(channel)
    for delay_seconds in (1, 1, SNAPSHOT_STALE_TIMEOUT_NS / 1e9):
        clock.advance_seconds(delay_seconds)
        collector.send_due_reports()
        collector.request_snapshot(b"peer")
        if silent_role != "worker":
            answer_snapshot_request(channel)
    if silent_role != "producer":
        channel.memory.cursors[LAST_POLL_NS_CURSOR] = clock.monotonic_ns()
    clock.advance_seconds(2 * WORKER_REPLY_TIMEOUT_SECONDS)
    collector.send_due_reports()

    _, (first_report,) = sent_reports[0]
    assert (first_report.is_up, first_report.doubted) == (True, 2)
    assert first_report.running == (b"header", b"rowsnames")
    _, (last_report,) = sent_reports[-1]
    assert last_report.is_up == (silent_role is None)
    assert (last_report.running is None) == (silent_role == "worker")
