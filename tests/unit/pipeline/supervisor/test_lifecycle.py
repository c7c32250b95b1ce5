"""The transitions and timeouts of a run, with a real state machine and mock components."""

from unittest import mock

import pytest

from tasktap.supervisor.lifecycle import RunLifecycle
from tasktap.supervisor.run_state import (
    LINGER_SECONDS,
    STOP_DRAIN_TIMEOUT_SECONDS,
    STOP_SUBSCRIBER_TIMEOUT_SECONDS,
    STOP_TIMEOUT_SECONDS,
    RunStateMachine,
)


@pytest.fixture
def components(clock):
    """A run with ready children, one open channel and one subscriber that is not waited for."""
    components = mock.MagicMock(state_machine=RunStateMachine(clock), source_gaps=[])
    components.process_manager.all_children_ready = True
    components.worker_pool.advance_scaling.return_value = []
    components.channel_manager.open_channels = {1: mock.Mock()}
    components.channel_manager.pending_channels.is_exhausted = True
    components.channel_manager.pending_channels.allows_backpressure = True
    components.control_server.missing_subscriber_count = 0
    components.control_server.has_waited_for_subscriber = False
    components.control_server.__len__.return_value = 1
    return components


@pytest.fixture
def lifecycle(components):
    return RunLifecycle(components, status_reporter=mock.Mock())


def end_run(lifecycle, components):
    components.channel_manager.open_channels.clear()
    lifecycle.advance_run(is_stop_requested=False)
    assert components.state_machine.state == "ended"


@pytest.mark.parametrize(
    ("all_children_ready", "missing_subscriber_count", "expected_state"),
    [(False, 0, "waiting"), (True, 1, "waiting"), (True, 0, "running")],
)
def test_reading_starts_after_children_and_subscribers(
    lifecycle, components, all_children_ready, missing_subscriber_count, expected_state
):
    components.process_manager.all_children_ready = all_children_ready
    components.control_server.missing_subscriber_count = missing_subscriber_count
    lifecycle.advance_run(is_stop_requested=False)
    assert components.state_machine.state == expected_state
    assert components.channel_manager.open_pending_channels.called == (expected_state == "running")


def test_stop_ends_backpressure_and_then_aborts_channels(lifecycle, components, clock):
    lifecycle.advance_run(is_stop_requested=True)
    assert components.state_machine.state == "stopping"
    components.control_server.stop_waiting_for_subscribers.assert_not_called()
    clock.advance_seconds(STOP_SUBSCRIBER_TIMEOUT_SECONDS + 0.1)
    lifecycle.advance_run(is_stop_requested=True)
    components.control_server.stop_waiting_for_subscribers.assert_called()
    components.channel_manager.abort_all_channels.assert_not_called()
    clock.advance_seconds(STOP_DRAIN_TIMEOUT_SECONDS - STOP_SUBSCRIBER_TIMEOUT_SECONDS)
    lifecycle.advance_run(is_stop_requested=True)
    components.channel_manager.abort_all_channels.assert_called_once()
    components.channel_manager.stop_reading.assert_called_once()


def test_run_without_subscribers_exits_only_after_its_end(lifecycle, components):
    components.control_server.__len__.return_value = 0
    lifecycle.advance_run(is_stop_requested=False)
    assert not lifecycle.should_exit()
    end_run(lifecycle, components)
    assert lifecycle.should_exit()


def test_ended_run_lingers_for_connected_subscriber(lifecycle, components, clock):
    end_run(lifecycle, components)
    clock.advance_seconds(LINGER_SECONDS)
    assert not lifecycle.should_exit()
    clock.advance_seconds(0.1)
    assert lifecycle.should_exit()


def test_waited_for_subscriber_delays_exit_until_stop_timeout(lifecycle, components, clock):
    components.control_server.has_waited_for_subscriber = True
    end_run(lifecycle, components)
    clock.advance_seconds(3600)
    lifecycle.advance_run(is_stop_requested=True)
    assert components.state_machine.state == "ended"
    assert not lifecycle.should_exit()
    clock.advance_seconds(STOP_TIMEOUT_SECONDS + 0.1)
    assert lifecycle.should_exit()
