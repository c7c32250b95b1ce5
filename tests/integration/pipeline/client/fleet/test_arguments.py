"""The arguments of `subscribe`, for the fleet."""

import itertools

import pytest

import tasktap

from support.fleet_messages import make_event_messages, receive_events


@pytest.mark.parametrize("snapshot_seconds", [0, 1e-9])
def test_subscribe_with_minimal_snapshot_interval_yields_snapshots_and_events(nats_server, snapshot_seconds):
    nats_server.add_stream("events")
    with tasktap.subscribe(nats_server.url, snapshot_seconds=snapshot_seconds) as events:
        assert [type(event) for event in receive_events(events, 2)] == [tasktap.FleetSnapshot] * 2
        nats_server.publish_messages(make_event_messages([0]))
        assert any(isinstance(event, tasktap.ChannelOpened) for event in itertools.islice(events, 1000))


@pytest.mark.parametrize("team", ["", "llm/g"])
def test_subscribe_with_invalid_team_name_raises(nats_server, team):
    with (
        pytest.raises(tasktap.TasktapError, match="cannot be a team"),
        tasktap.subscribe(nats_server.url, team=team),
    ):
        pass
