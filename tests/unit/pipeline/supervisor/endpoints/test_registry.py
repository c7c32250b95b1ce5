"""How the endpoint registry handles crashed and unresponsive monitors."""

import pytest

from tasktap.schemas.endpoints import (
    Endpoint,
    EndpointsChanged,
    EndpointUnwatched,
    RemoveEndpoints,
    WatchEndpoint,
)
from tasktap.schemas.settings import Settings
from tasktap.supervisor.endpoints.registry import REMOVAL_TIMEOUT_SECONDS, EndpointRegistry

MONITOR_NAME = "monitor-0"
WATCH_FIRST = WatchEndpoint(endpoint_id=1, name="net:first")
WATCH_SECOND = WatchEndpoint(endpoint_id=2, name="net:second")


@pytest.fixture
def registry(process_manager, fake_processes, published_events, clock):
    """A registry whose one monitor has started, and watches two endpoints."""
    endpoints = (Endpoint(name="net:first", device=0), Endpoint(name="net:second", device=0))
    registry = EndpointRegistry(
        Settings(endpoints=endpoints),
        process_manager=process_manager,
        publish_event=published_events.append,
        clock=clock,
        is_live=False,
    )
    process_manager.start_due_children()
    assert fake_processes[MONITOR_NAME].receive_commands() == [WATCH_FIRST, WATCH_SECOND]
    return registry


def receive_monitor_messages(process_manager, registry):
    (monitor,) = process_manager.list_active_children()
    process_manager.receive_messages(monitor, registry.handle_child_message)


def test_crash_during_query_quarantines_only_that_endpoint(
    registry, process_manager, fake_processes, published_events, clock
):
    fake_processes[MONITOR_NAME].set_progress_marker(WATCH_FIRST.endpoint_id)
    fake_processes[MONITOR_NAME].exit()
    receive_monitor_messages(process_manager, registry)
    assert [(event.endpoint, event.kind) for event in published_events] == [("net:first", "query_crashed")]
    process_manager.start_due_children()
    clock.advance_seconds(0.9)
    registry.process_deadlines()
    assert fake_processes[MONITOR_NAME].receive_commands() == [WATCH_SECOND]
    clock.advance_seconds(0.2)
    registry.process_deadlines()
    assert fake_processes[MONITOR_NAME].receive_commands() == [WATCH_FIRST]


def test_crash_loop_outside_queries_marks_every_endpoint_unknown(
    registry, process_manager, fake_processes, clock
):
    for _ in range(8):
        assert {status.state for status in registry.list_endpoint_statuses()} == {"starting"}
        fake_processes[MONITOR_NAME].exit()
        receive_monitor_messages(process_manager, registry)
        clock.advance_seconds(1)
        process_manager.start_due_children()
    assert {status.state for status in registry.list_endpoint_statuses()} == {"unknown"}


def test_removal_is_answered_after_monitor_confirms(registry, process_manager, fake_processes):
    replies = []
    registry.handle_request(RemoveEndpoints(name="net:first"), replies.append)
    assert replies == []
    fake_processes[MONITOR_NAME].send_message(EndpointUnwatched(WATCH_FIRST.endpoint_id))
    receive_monitor_messages(process_manager, registry)
    assert replies == [EndpointsChanged(["net:first"])]


def test_unconfirmed_removal_kills_monitor_and_is_answered_at_its_exit(
    registry, process_manager, fake_processes, clock
):
    replies = []
    registry.handle_request(RemoveEndpoints(name="net:first"), replies.append)
    clock.advance_seconds(REMOVAL_TIMEOUT_SECONDS)
    registry.process_deadlines()
    assert fake_processes[MONITOR_NAME].is_killed
    assert replies == []
    fake_processes[MONITOR_NAME].exit()
    receive_monitor_messages(process_manager, registry)
    assert replies == [EndpointsChanged(["net:first"])]
