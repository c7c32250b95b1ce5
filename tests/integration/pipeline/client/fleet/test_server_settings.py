"""Limits and edits that an operator can give a server or its streams."""

import contextlib

import pytest
from nats.js import api

import tasktap

from support.cli_processes import run_tasktap, strip_log
from support.fleet import FleetEventCollector, NatsServerProcess, require_server_version
from support.fleet_messages import make_event_messages, receive_events


def receive_channels(subscription, event_count):
    """Return the channel of each ChannelOpened, and any other event as it is."""
    events = receive_events(subscription, event_count)
    return [event.channel if isinstance(event, tasktap.ChannelOpened) else event for event in events]


def edit_stream_between_restarts(server):
    """Before 2.15, this moves the stream's `created` time past its messages."""
    server.restart()
    config = server.get_stream_info("events").config
    server.call_jetstream(lambda jetstream: jetstream.update_stream(config, max_msgs=10**6))
    server.restart()


@pytest.mark.parametrize("options", [{"recent_seconds": 600}, {"durable": "new"}], ids=["recent", "durable"])
def test_new_reader_reads_edited_stream_once_without_gap(nats_server, options):
    nats_server.add_stream("events")
    nats_server.publish_messages(make_event_messages(range(600)))  # More than one pull.
    edit_stream_between_restarts(nats_server)
    with tasktap.subscribe(nats_server.url, **options) as events:
        assert receive_channels(events, 600) == list(range(600))
        nats_server.publish_messages(make_event_messages([600]))
        assert receive_channels(events, 1) == [600]


def test_durable_reader_resumes_in_edited_stream_without_gap(nats_server):
    nats_server.add_stream("events")
    nats_server.publish_messages(make_event_messages(range(10)))
    with tasktap.subscribe(nats_server.url, durable="x") as events:
        assert receive_channels(events, 4) == [0, 1, 2, 3]
    edit_stream_between_restarts(nats_server)
    with tasktap.subscribe(nats_server.url, durable="x") as events:
        assert receive_channels(events, 6) == [4, 5, 6, 7, 8, 9]


def test_recreated_stream_is_one_gap_that_failed_reader_gets_again(nats_server):
    nats_server.add_stream("events")
    nats_server.publish_messages(make_event_messages(range(3)))
    with tasktap.subscribe(nats_server.url, durable="x") as events:
        assert receive_channels(events, 3) == [0, 1, 2]
    nats_server.call_jetstream(lambda jetstream: jetstream.delete_stream("TASKTAP_EVENTS"))
    nats_server.add_stream("events")
    nats_server.publish_messages(make_event_messages(range(3, 8)))
    with contextlib.suppress(ZeroDivisionError), tasktap.subscribe(nats_server.url, durable="x") as events:
        first_gap = next(events)
        raise ZeroDivisionError
    with tasktap.subscribe(nats_server.url, durable="x") as events:
        assert receive_channels(events, 6) == [first_gap, 3, 4, 5, 6, 7]
    assert (first_gap.stage, first_gap.unit, first_gap.lower_bound) == ("stream", "messages", True)


def test_durable_reader_stopping_after_retention_gap_does_not_get_it_again(nats_server):
    nats_server.add_stream("events", max_msgs=2)
    nats_server.publish_messages(make_event_messages(range(5)))
    with tasktap.subscribe(nats_server.url, durable="x") as events:
        gap = next(events)
    assert (gap.count, gap.unit) == (3, "messages")
    with tasktap.subscribe(nats_server.url, durable="x") as events:
        gap, *channels = receive_channels(events, 3)
    assert (gap.count, gap.unit, channels) == (3, "events", [3, 4])


def test_server_with_low_jetstream_limits_carries_run(tmp_path, run_directory):
    with NatsServerProcess(
        tmp_path, jetstream_config='limits { max_request_batch: 2, duplicate_window: "10s" }'
    ) as server:
        result = run_tasktap(
            "run", "synthetic:tasks=100", "--dir", run_directory, "--nats", server.url, "--nats-tasks"
        )
        assert strip_log(result.stderr) == ""
        with tasktap.subscribe(server.url, recent_seconds=600) as events:
            collector = FleetEventCollector().read_until_runs_end(events)
    assert (collector.task_count, collector.gaps) == (100, [])


def test_stream_with_consumer_inactivity_limit_is_readable(nats_server):
    require_server_version(2, 10)
    nats_server.add_stream("events", consumer_limits=api.StreamConsumerLimits(inactive_threshold=5))
    with tasktap.subscribe(nats_server.url, timeout=10) as events:
        nats_server.publish_messages(make_event_messages(range(3)))
        assert receive_channels(events, 3) == [0, 1, 2]
