"""The line of every event type in `top`, `tail` and `status`, with filled and with empty optional fields."""

import json
import re
import typing

import msgspec
import pytest
from msgspec.structs import replace

from tasktap.schemas import events
from tasktap.schemas.control import ChannelHealth, ChannelStatus, ProcessStatus, RunStatus
from tasktap.schemas.endpoints import EndpointStatus
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.teams import Team
from tasktap.scripts.status_tables import print_status
from tasktap.scripts.tail_output import print_json_lines, print_tasks
from tasktap.scripts.top.event_log import EventLog, LossCounters
from tasktap.scripts.top.text_tables import render_event_line, render_loss_summary
from tasktap.util.event_text import describe_event

SECOND_NS = 10**9
BROKEN_TEXT_PATTERN = re.compile(
    r"None|\(\)|\(,|, \)|[:,] *[:,]|[:,]\s*$|^\W|  |at least 0|\b1 \w+s\b|_|\b(to|of|on|from|reading)$"
)
# The fields that a producer of events can leave empty.
EMPTY_VALUES = {
    **dict.fromkeys(("source", "detail", "reason", "error", "code", "message", "member"), ""),
    "job": events.Job(),
    "pid": None,
    "devices": None,
}

JOB = events.Job(pid=7, rank=1, name="llm")
FINDING_FIELDS = {"id": 1, "device": 0, "channel": 1, "host": "", "time_ns": 1}
RAISED_FIELDS = FINDING_FIELDS | {"source": "feed", "job": JOB, "team": "world"}
GAP = events.Gap(1, 0, "ring", "it was full", 3, "records")
LINK_UP = events.EndpointEvent(0, "net:eth0", "link_up", "info", "", "UP, after 1 s", {}, 1, 1, 1)
PAUSE = events.PauseExpected((0, 1), 60, "checkpoint", 7, 1)
CLOSED = events.ChannelClosed(1, 0, "feed", 1, ())
STALL = events.Stall(
    **RAISED_FIELDS,
    message="device 0 is stuck in mm",
    cause="stuck_task",
    stream=0,
    task=1,
    name="mm",
    kernel="mm",
    age_ns=1,
    collective="",
    suspects=(),
    waiting=(),
    waiting_count=0,
    links=(),
)
EXPECTED_LINES = [
    (GAP, "device 0: lost 3 records at the ring (it was full)"),
    (
        replace(GAP, count=0, unit="tasks", lower_bound=True),
        "device 0: lost an unknown number of tasks at the ring (it was full)",
    ),
    (events.ChannelOpened(1, 0, "feed"), "device 0: reading feed"),
    (events.ChannelCondition(1, 0, "ascend", "failed", "code 5", 1), "device 0: reading failed: code 5"),
    (
        events.ChannelRefused(0, "feed", JOB, "too many channels", 1),
        "device 0: not monitored (feed, job llm, rank 1, pid 7): too many channels",
    ),
    (CLOSED, "device 0: ended after 1 task"),
    (replace(CLOSED, error="read failed"), "device 0: read failed"),
    (events.NewRun("b", "a", previous_ended=True), "a new run has started"),
    (
        events.NewRun("b", "a", previous_ended=False),
        "a new run has started; the previous run's last tasks may be missing",
    ),
    (events.ProcessRestarted("worker-0", "worker", "exit status 3", 1), "restarted worker-0: exit status 3"),
    (events.ProcessFailed("worker-0", "worker", "killed", 1), "worker-0 is in a crash loop: killed"),
    (events.ObserverFailed("Counter", "KeyError", 1, 1), "observer Counter had 1 error: KeyError"),
    (LINK_UP, "device 0: net:eth0 link up: UP, after 1 s"),
    (replace(LINK_UP, detail=", after 1 s"), "device 0: net:eth0 link up after 1 s"),
    (
        replace(LINK_UP, kind="fault", code="Xid 13", detail="", count=2),
        "device 0: net:eth0 fault (2): Xid 13",
    ),
    (events.TeamChanged(Team("left", "user", (0, 1), (0, 1), 2), 1), "team left: devices 0, 1"),
    (events.TeamChanged(Team("left", "user", (), (), 0), 1), "team left: destroyed"),
    (events.ScaleUp("workers", 1, 1), "adding 1 member to workers"),
    (events.ScaleDown("workers", "worker-1", 1, 1), "removing worker-1 from workers"),
    (
        events.ScaleUpFailed("left", "refused", "too many teams", "", "", 1),
        "cannot add to left: too many teams",
    ),
    (events.ScaleDownFailed("workers", "timed out", 1), "cannot remove from workers: timed out"),
    (STALL, "stall: device 0 is stuck in mm"),
    (
        events.Straggler(**RAISED_FIELDS, message="device 0 is slow", slowdown=1.3, kernels=1, peers=1),
        "straggler: device 0 is slow",
    ),
    (
        events.StallResolved(**FINDING_FIELDS, outcome="recovered", duration_ns=SECOND_NS),
        "device 0: stall ended after 1.00 s (recovered)",
    ),
    (
        events.StragglerResolved(**FINDING_FIELDS, outcome="closed", duration_ns=3600 * SECOND_NS),
        "device 0: straggler ended after 60 min (the source ended)",
    ),
    (PAUSE, "a pause of up to 60 s is expected on devices 0, 1: checkpoint"),
    (replace(PAUSE, seconds=0, devices=None), "the expected pause on all devices has ended"),
    (events.BridgeChanged(True, "nats://a:1", 1), "sending to nats://a:1"),
    (events.BridgeChanged(False, "refused", 1), "cannot send to the fleet: refused"),
    (events.HostChanged("silent", 1, host="a", run="0123456789"), "a: run 012345 has stopped reporting"),
]
SAMPLE_EVENTS = [event for event, _ in EXPECTED_LINES]


def list_literal_values(annotation):
    annotation = getattr(annotation, "__value__", annotation)  # A `type` alias wraps its value.
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()


def list_variants(event):
    """Return `event` with each enumerated value and with empty fields, on one host and in the fleet."""
    variants = [event]
    empty_fields = {}
    for field in msgspec.structs.fields(event):
        variants += [replace(event, **{field.name: value}) for value in list_literal_values(field.type)]
        if field.name in EMPTY_VALUES:
            empty_fields[field.name] = EMPTY_VALUES[field.name]
            variants.append(replace(event, **{field.name: EMPTY_VALUES[field.name]}))
    variants += [replace(variant, **empty_fields) for variant in variants]
    return variants + [replace(variant, host="node-a") for variant in variants]


def assert_well_formed(text):
    is_reading_condition = text.endswith("device 0: reading")
    assert text
    assert is_reading_condition or not BROKEN_TEXT_PATTERN.search(text), text


def test_samples_cover_every_event_type():
    event_types = typing.get_args(getattr(events.EventMessage, "__value__", events.EventMessage))
    assert set(map(type, SAMPLE_EVENTS)) == set(event_types)


@pytest.mark.parametrize(("event", "expected_text"), EXPECTED_LINES, ids=[text for _, text in EXPECTED_LINES])
def test_top_line_has_the_expected_text(event, expected_text):
    assert render_event_line(None, event, 200).plain == f"--:--:-- {expected_text}"


def test_top_line_with_empty_fields_is_well_formed():
    for event in SAMPLE_EVENTS:
        for variant in list_variants(event):
            assert_well_formed(describe_event(variant).text)


@pytest.mark.parametrize("is_fleet", [False, True])
def test_tail_messages_with_empty_fields_are_well_formed(is_fleet, capsys):
    messages = []
    for event in SAMPLE_EVENTS:
        for variant in list_variants(event):
            try:
                print_tasks([variant], is_fleet=is_fleet)
            except TasktapError as error:
                messages.append(str(error))
    messages += [line.removeprefix("tasktap: ") for line in capsys.readouterr().err.splitlines()]
    assert {"device 0 of feed: read failed", "a: run 012345 has stopped reporting"} <= set(messages)
    for message in messages:
        assert_well_formed(message)


def test_tail_events_prints_a_json_line_for_every_event(capsys):
    print_json_lines(SAMPLE_EVENTS, "events")
    printed_types = [json.loads(line)["type"] for line in capsys.readouterr().out.splitlines()]
    assert printed_types == [event.__struct_config__.tag for event in SAMPLE_EVENTS]


@pytest.mark.parametrize(
    ("is_connected", "detail", "expected_line"),
    [
        (True, "nats://a:1", "fleet: sending to nats://a:1"),
        (True, "", "fleet: sending"),
        (False, "refused", "fleet: not sending: refused"),
        (False, "", "fleet: not sending"),
    ],
)
def test_status_with_empty_fields_is_well_formed(is_connected, detail, expected_line, capsys):
    health = ChannelHealth("stalled", is_suspect=True)
    status = RunStatus(
        run="abc",
        state="running",
        uptime_seconds=1,
        subscribers=1,
        processes=[ProcessStatus("worker-0", "worker", None, "starting")],
        channels=[
            ChannelStatus(1, 0, "", "open", None, 0, (), 0, 0, 0, condition="paused", verdict=health),
            ChannelStatus(2, 1, "", "closed", None, 0, (), 0, 0, 0, error="bad frame"),
        ],
        queued_channels=1,
        teams=[],
        endpoints=[EndpointStatus("net:eth0", 0, "user", "up", "", 0, 0, False, 0)],
        bridge=events.BridgeChanged(is_connected, detail, 1),
    )
    print_status(status)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "run abc: running, up 1 s, 1 subscriber, 1 channel queued",
        "worker-0 starting 0",
        expected_line,
        "net:eth0 0 up 0 0",
        "1 0 paused stalled 0 0.0 s",
        "2 1 closed 0 0.0 s",
        "channel 2 failed: bad frame",
        "stall: device 0",
    } <= set(lines)


@pytest.mark.parametrize(
    ("count", "is_lower_bound", "expected_text"),
    [
        (0, True, "lost some records in 1 gap"),
        (1, False, "lost 1 record in 1 gap"),
        (20_000, True, "lost at least 20.0k records in 1 gap"),
    ],
)
def test_loss_summary_distinguishes_exact_and_unknown_counts(count, is_lower_bound, expected_text):
    losses = LossCounters()
    losses.add_event(replace(GAP, count=count, lower_bound=is_lower_bound))
    assert render_loss_summary(losses).plain == expected_text


def test_event_log_merges_gaps_only_within_a_host():
    event_log = EventLog(max_entries=10)
    for host in ("a", "b", "a"):
        event_log.add_event(replace(GAP, host=host), SECOND_NS)
    assert [(gap.host, gap.count) for _, gap in event_log] == [("b", 3), ("a", 6)]
