"""Gauges and health, with an injected clock."""

import dataclasses

import msgspec
import pytest

from tasktap.schemas.control import ProcessStatus
from tasktap.schemas.events import (
    BridgeChanged,
    ChannelClosed,
    Gap,
    ObserverFailed,
    Stall,
)
from tasktap.schemas.summaries import SECOND_NS
from tasktap.schemas.wire import Kind
from tasktap.workers.observers.metrics.counters import (
    CounterTotals,
    MetricCounters,
)
from tasktap.workers.observers.metrics.gauges import UNHEALTHY_DURATION_SECONDS, GaugeState, MetricGauges
from tasktap.workers.observers.metrics.server import PAGE_STALE_TIMEOUT_SECONDS, MetricsPage

from support.metrics_client import ScrapedMetrics
from support.metrics_inputs import compute_gauges, make_channel


def get_observer_health(gauges, seconds):
    """Return the built-in observers that are down, and the lines of /health."""
    processes = [
        ProcessStatus(name=name, role="observer", pid=1, state="running")
        for name in ("recorder", "bridge", "watcher")
    ]
    gauge_values = compute_gauges(gauges, seconds, processes=processes)
    samples = ScrapedMetrics(MetricsPage(CounterTotals(), gauge_values, 0).render_body()).select_samples(
        "observer_up"
    )
    assert len(samples) == len(processes)
    return [sample.labels["observer"] for sample in samples if not sample.value], gauge_values.health_errors


def test_open_task_age_is_a_proven_lower_bound():
    gauges = MetricGauges(GaugeState())
    live = make_channel(running=[(2 * SECOND_NS, Kind.COPY), (SECOND_NS, Kind.COPY), (0, Kind.SYNC)])
    replayed = make_channel(2, 1, running=[(-(10**6) * SECOND_NS, Kind.COMPUTE)])

    def get_nonzero_ages(seconds, *channels):
        return {
            key: age
            for key, age in compute_gauges(gauges, seconds, *channels).open_task_age_seconds.items()
            if age
        }

    assert get_nonzero_ages(9, live, replayed) == {}  # Their end records may still be in transit.
    assert get_nonzero_ages(10, live, replayed) == {
        ("0", Kind.COPY): 8.5,
        ("0", Kind.SYNC): 9.5,
        ("1", Kind.COMPUTE): 0.5,
    }
    assert get_nonzero_ages(13, replayed) == {("1", Kind.COMPUTE): 3.5}
    assert get_nonzero_ages(14, live) == {}
    assert compute_gauges(gauges, 15, dataclasses.replace(live, doubted=3)).open_task_age_seconds.keys() == {
        ("0", kind) for kind in (0, 1, 4)
    }
    after_loss = make_channel(running=[(0, Kind.COPY), (16 * SECOND_NS, Kind.COPY)], doubted=1)
    get_nonzero_ages(19, after_loss)
    assert get_nonzero_ages(20, after_loss) == {("0", Kind.COPY): 3.5}


@pytest.mark.parametrize(
    ("condition", "is_up", "is_healthy"),
    [("reading", 1, 1), ("paused", 0, 1), ("yielded", 0, 1), ("busy", 0, 0), ("failed", 0, 0)],
)
def test_source_not_reading_is_down_and_unhealthy_unless_paused(condition, is_up, is_healthy):
    gauge_values = compute_gauges(
        MetricGauges(GaugeState()), 1, make_channel(condition=condition, condition_detail="code 9")
    )
    page = ScrapedMetrics(MetricsPage(CounterTotals(), gauge_values, 0).render_body())
    assert page("source_up") == is_up
    assert page("source_paused") == is_healthy - is_up
    assert page("oldest_open_task_age_seconds") == (0 if is_up else None)
    assert gauge_values.health_errors == (
        [] if is_healthy else ["device 0 of feed is not being read: code 9"]
    )


def test_health_reports_crash_loop_while_it_lasts_and_error_until_expiry():
    gauges = MetricGauges(GaugeState())
    crash_looping = ProcessStatus(
        name="worker-0", role="worker", pid=None, state="failed", restarts=8, last_failure="exit status 3"
    )
    assert compute_gauges(gauges, 0, processes=[crash_looping]).health_errors == [
        "worker-0 is in a crash loop: exit status 3"
    ]
    gauges.add_event(
        Gap(
            channel=1,
            device=0,
            stage="source",
            reason="the job was killed",
            count=0,
            unit="records",
            lower_bound=True,
        ),
        0,
    )
    assert compute_gauges(gauges, 1).health_errors == []
    gauges.add_event(
        ChannelClosed(channel=1, device=0, source="feed", tasks=0, ledgers=(), error="bad\nframe"), 1
    )
    assert compute_gauges(gauges, 2).health_errors == ["device 0 of feed failed: bad\\nframe"]
    assert compute_gauges(gauges, 1 + UNHEALTHY_DURATION_SECONDS).health_errors == []


def test_stale_page_omits_gauges_and_is_unhealthy():
    page = MetricsPage(
        CounterTotals(), compute_gauges(MetricGauges(GaugeState()), 1, make_channel()), sampled_at_seconds=1
    )
    assert ScrapedMetrics(page.get_page_at(2).render_body())("ring_fill_ratio") == 0.25
    stale = ScrapedMetrics(page.get_page_at(1 + PAGE_STALE_TIMEOUT_SECONDS).render_body())
    assert stale("source_up") == 0
    assert stale("healthy") == 0
    assert stale("ring_fill_ratio") is stale("oldest_open_task_age_seconds") is None
    assert stale("failed_processes") is None


def test_recorder_is_down_until_its_failures_stop():
    gauges = MetricGauges(GaugeState())
    assert get_observer_health(gauges, 0) == ([], [])
    for seconds in range(0, 101, 10):
        gauges.add_event(ObserverFailed(observer="recorder", error="disk full", count=1, time_ns=0), seconds)
        assert get_observer_health(gauges, seconds + 9) == (["recorder"], ["recorder: disk full"])
    assert get_observer_health(gauges, 100 + UNHEALTHY_DURATION_SECONDS) == ([], [])


def test_bridge_is_down_until_it_reconnects():
    gauges = MetricGauges(GaugeState())
    gauges.add_event(BridgeChanged(is_connected=False, detail="refused", time_ns=0), 0)
    gauges.add_event(
        ObserverFailed(
            observer="tasktap.workers.observers.bridge.observer:BridgeObserver",
            error="ValueError",
            count=1,
            time_ns=0,
        ),
        1,
    )
    assert get_observer_health(gauges, 3600) == (["bridge"], ["bridge: cannot send to the fleet: refused"])
    gauges.add_event(BridgeChanged(is_connected=True, detail="", time_ns=0), 3601)
    assert get_observer_health(gauges, 3601) == ([], [])


def test_unsaved_stall_trace_counts_as_a_watcher_loss():
    required_fields = {field.name: None for field in msgspec.structs.fields(Stall) if field.required}
    gauges = MetricGauges(GaugeState())
    counters = MetricCounters(0, CounterTotals())
    for stall in (Stall(**required_fields, trace="a"), Stall(**required_fields, trace_error="disk full")):
        gauges.add_event(stall, 0)
        counters.add_event(stall)
    assert get_observer_health(gauges, 1) == (["watcher"], ["watcher: disk full"])
    assert (
        ScrapedMetrics(MetricsPage(counters.get_totals(0), compute_gauges(gauges, 1), 0).render_body())(
            "gaps_total", stage="watcher"
        )
        == 1
    )
    assert get_observer_health(gauges, UNHEALTHY_DURATION_SECONDS) == ([], [])


def test_observer_up_while_starting_is_omitted_unless_it_failed():
    gauges = MetricGauges(GaugeState())
    processes = [ProcessStatus(name="recorder", role="observer", pid=1, state="starting")]
    assert compute_gauges(gauges, 0, processes=processes).is_observer_up == {}
    gauges.add_event(ObserverFailed(observer="recorder", error="disk full", count=1, time_ns=0), 1)
    assert compute_gauges(gauges, 2, processes=processes).is_observer_up == {"recorder": False}
