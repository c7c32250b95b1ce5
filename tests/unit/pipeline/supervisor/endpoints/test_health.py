"""The rules for link state, error counters and rate limiting, at times that the tests supply."""

import random

import pytest

from tasktap.schemas.endpoints import CounterReading, EndpointPolled, EndpointReading, ProbeEvent, QueryError
from tasktap.supervisor.endpoints.health import EndpointHealthTracker

UP = EndpointReading(is_up=True)
DOWN = EndpointReading(is_up=False)


class SimulatedLink:
    """A health tracker whose time and readings the test supplies."""

    def __init__(self, is_discovered=False):
        self.events = []
        self.health = EndpointHealthTracker(
            name="net:x", device=0, is_discovered=is_discovered, publish_event=self.events.append, time_ns=0
        )

    def advance_to(self, now, outcome=None, *probe_events):
        """Deliver `outcome` at `now` seconds, or only process deadlines. Return the new events' kinds."""
        previous_event_count = len(self.events)
        time_ns = int(now * 1e9)
        if outcome is None:
            self.health.process_deadlines(now, time_ns)
        else:
            poll_result = EndpointPolled(
                endpoint_id=1, time_ns=time_ns, outcome=outcome, probe_events=list(probe_events)
            )
            self.health.handle_poll_result(poll_result, now)
        return [event.kind for event in self.events[previous_event_count:]]


def test_link_up_without_link_detail_has_no_leading_comma():
    link = SimulatedLink()
    link.advance_to(0, DOWN)
    link.advance_to(1, UP)
    assert link.events[-1].detail == "after 1 s"


@pytest.mark.parametrize(
    ("interval_seconds", "outage_seconds", "stable_time"),
    [(100, 1, 101 + 600), (3600, 25, 3625 + 12 * 3600), (3600, 24, None)],
)
def test_flapping_needs_three_quick_recoveries_or_three_long_outages(
    interval_seconds, outage_seconds, stable_time
):
    link = SimulatedLink()
    link.advance_to(0, UP)
    for index in (1, 2, 3):
        assert not link.health.get_status().is_flapping
        assert link.advance_to(index * interval_seconds, DOWN) == ["link_down"]
        event_kinds = link.advance_to(index * interval_seconds + outage_seconds, UP)
    if stable_time is None:
        assert event_kinds == ["link_up"]
    else:
        assert event_kinds == ["link_up", "link_flapping"]
        assert (link.advance_to(stable_time - 1), link.advance_to(stable_time)) == ([], ["link_stable"])


def test_link_that_stays_down_is_reported_lost_once():
    link = SimulatedLink()
    assert link.advance_to(0, DOWN) == ["link_down"]
    assert link.advance_to(239) == []
    assert link.advance_to(240) == ["link_lost"]
    assert link.advance_to(9999) == []


def test_discovered_port_is_ignored_until_first_up():
    link = SimulatedLink(is_discovered=True)
    assert link.advance_to(0, EndpointReading(False, link_down_counter=CounterReading(1))) == []
    assert link.advance_to(999) == []
    assert link.advance_to(1000, EndpointReading(True, link_down_counter=CounterReading(3))) == []
    assert link.advance_to(1001, DOWN) == ["link_down"]


def test_link_down_counted_late_by_driver_is_counted_once():
    link = SimulatedLink()
    for second, (is_up, down_count) in enumerate(
        [(True, 5), (False, 5), (False, 6), (True, 6), (False, 7), (True, 7)]
    ):
        link.advance_to(second, EndpointReading(is_up, link_down_counter=CounterReading(down_count)))
    assert link.health.get_status().flaps == 2
    assert link.advance_to(100, EndpointReading(True, link_down_counter=CounterReading(0))) == [
        "counter_reset"
    ]
    assert link.health.get_status().flaps == 2


def test_counter_wraparound_adds_no_errors_and_saturation_is_reported_once():
    link = SimulatedLink()
    counter_readings = [
        CounterReading(2**32 - 3),
        CounterReading(2),
        CounterReading(255, is_saturated=True),
        CounterReading(255, is_saturated=True),
    ]
    event_kinds = [
        link.advance_to(100 * index, EndpointReading(True, counters={"c": count}))
        for index, count in enumerate(counter_readings)
    ]
    assert event_kinds == [[], ["counter_reset"], ["counter_saturated", "errors"], []]
    assert link.health.get_status().errors == 253


def test_query_failure_is_not_reported_as_link_down():
    link = SimulatedLink()
    link.advance_to(0, UP)
    assert link.advance_to(1, QueryError("query_failed", "a")) == ["query_failed"]
    assert link.advance_to(2, QueryError("query_failed", "b")) == []
    assert link.health.get_status().state == "unknown"
    assert link.advance_to(3, UP) == ["query_recovered"]


@pytest.mark.parametrize("seed", range(10))
def test_event_burst_is_summarized_with_exact_counts_and_final_state(seed):
    link = SimulatedLink()
    rng = random.Random(seed)
    now = 0
    change_count = 2000 + seed
    link.advance_to(0, UP)
    for index in range(change_count):
        now += rng.random() / 5
        fault = ProbeEvent(kind="fault", severity="error", code=str(rng.randrange(500)), detail="")
        link.advance_to(now, UP if index % 2 else DOWN, fault)
    link.health.close()
    link_events = [event for event in link.events if event.kind in ("link_up", "link_down")]
    fault_events = [event for event in link.events if event.kind == "fault"]
    assert (
        sum(event.count for event in link_events)
        == sum(event.count for event in fault_events)
        == change_count
    )
    assert len(link_events) <= 6 + 2 * 8
    assert len(fault_events) <= 8 * 50
    assert link_events[-1].kind == f"link_{link.health.get_status().state}"
