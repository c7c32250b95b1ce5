"""The states of runs in a reader's host registry."""

from tasktap.client.fleet.host_registry import HostRegistry
from tasktap.schemas.fleet import HostSummaryMessage
from tasktap.schemas.summaries import Thresholds

SECOND_NS = 10**9


def add_summary(registry, run, *, uptime_seconds, now_seconds):
    message = HostSummaryMessage(thresholds=Thresholds(), uptime_ns=uptime_seconds * SECOND_NS)
    registry.add_summary(("a", run), message, timestamp_ns=now_seconds * SECOND_NS, age_ns=0)


def test_silent_run_is_not_replaced_by_older_run_on_same_host():
    registry = HostRegistry()
    add_summary(registry, "younger", uptime_seconds=5, now_seconds=100)
    for now_seconds in range(101, 110):
        add_summary(registry, "older", uptime_seconds=now_seconds - 50, now_seconds=now_seconds)
        registry.advance_clock(now_seconds * SECOND_NS)
    states = [(host.run, host.state) for host in registry.build_snapshot(0, "").hosts]
    assert states == [("younger", "silent"), ("older", "live")]
