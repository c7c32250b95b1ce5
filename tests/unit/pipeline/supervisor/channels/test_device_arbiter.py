"""Pausing devices, and releasing them to jobs."""

from unittest import mock

import pytest

from tasktap.schemas import control
from tasktap.schemas.process_messages import DeviceConditionUpdate
from tasktap.schemas.shared_memory import RELEASE_REQUEST_CONDITIONS, RELEASE_REQUEST_CURSOR
from tasktap.schemas.source_plans import AscendDriverPlan
from tasktap.supervisor.channels.device_arbiter import (
    RELEASE_KILL_TIMEOUT_SECONDS,
    RELEASE_REPLY_TIMEOUT_SECONDS,
    DeviceArbiter,
)


@pytest.fixture
def arbiter(open_channels, published_events, clock):
    return DeviceArbiter(open_channels, published_events.append, clock)


@pytest.fixture
def channel(add_open_channel):
    return add_open_channel(device=0, source="ascend", reader=AscendDriverPlan(None), can_release_device=True)


def get_requested_condition(channel):
    request_word = channel.memory.cursors[RELEASE_REQUEST_CURSOR]
    return RELEASE_REQUEST_CONDITIONS[request_word % len(RELEASE_REQUEST_CONDITIONS)]


def acknowledge_request(arbiter, channel):
    update = DeviceConditionUpdate(
        channel=channel.number,
        condition=get_requested_condition(channel) or "reading",
        detail="",
        acknowledged_request=int(channel.memory.cursors[RELEASE_REQUEST_CURSOR]),
    )
    arbiter.handle_condition_update(channel, update)
    arbiter.process_pending_requests()


def send_request(arbiter, request):
    """Return the list to which the arbiter appends its reply."""
    replies = []
    arbiter.handle_request(request, [], replies.append)
    return replies


def test_pause_is_answered_after_acknowledgement_and_expires(arbiter, channel, clock):
    replies = send_request(arbiter, control.Pause(seconds=10))
    assert (get_requested_condition(channel), replies) == ("paused", [])
    acknowledge_request(arbiter, channel)
    assert replies == [control.PauseReply([0])]
    assert not arbiter.is_idle
    clock.advance_seconds(10)
    arbiter.process_pending_requests()
    assert get_requested_condition(channel) is None


def test_short_pause_does_not_shorten_long_one_but_resume_ends_it(arbiter, channel, clock):
    send_request(arbiter, control.Pause(seconds=100))
    send_request(arbiter, control.Pause(seconds=1, devices=[0]))
    clock.advance_seconds(99)
    arbiter.process_pending_requests()
    assert get_requested_condition(channel) == "paused"
    send_request(arbiter, control.Resume())
    assert get_requested_condition(channel) is None


def test_pause_of_all_devices_applies_to_channel_opened_later(arbiter, add_open_channel):
    send_request(arbiter, control.Pause(seconds=100))
    channel = add_open_channel(
        device=3, source="ascend", reader=AscendDriverPlan(None), can_release_device=True
    )
    arbiter.update_release_request(channel)
    assert get_requested_condition(channel) == "paused"


def test_unacknowledged_pause_kills_producer_and_is_then_refused(arbiter, channel, clock):
    replies = send_request(arbiter, control.Pause(seconds=100))
    clock.advance_seconds(RELEASE_KILL_TIMEOUT_SECONDS)
    arbiter.process_pending_requests()
    channel.producer.kill.assert_not_called()
    clock.advance_seconds(0.1)
    arbiter.process_pending_requests()
    channel.producer.kill.assert_called_once()
    assert replies == []
    clock.advance_seconds(RELEASE_REPLY_TIMEOUT_SECONDS)
    arbiter.process_pending_requests()
    assert replies == [control.Refused("the Ascend driver has not released device 0 yet")]


def test_producer_exit_acknowledges_pause(arbiter, channel):
    replies = send_request(arbiter, control.Pause(seconds=100))
    arbiter.handle_producer_exit(channel, "killed")
    arbiter.process_pending_requests()
    assert replies == [control.PauseReply([0])]


def test_exclusive_job_waits_for_release_and_blocks_pause(arbiter, channel, add_open_channel):
    job_channel = add_open_channel(device=0, source="mspti", needs_exclusive_device=True)
    on_released = mock.Mock()
    arbiter.call_when_device_released(job_channel.plan, on_released)
    assert get_requested_condition(channel) == "yielded"
    on_released.assert_not_called()
    acknowledge_request(arbiter, channel)
    on_released.assert_called_once()
    (refusal,) = send_request(arbiter, control.Pause(seconds=100))
    assert "which a pause cannot free" in refusal.reason
    job_channel.producer = None
    arbiter.process_pending_requests()
    assert get_requested_condition(channel) is None


def test_pause_of_unknown_device_is_refused(arbiter, channel):
    replies = send_request(arbiter, control.Pause(seconds=1, devices=[0, 5]))
    assert replies == [control.Refused("this run does not read device 5 from the Ascend driver")]
    assert get_requested_condition(channel) is None
