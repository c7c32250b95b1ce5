"""Assignment and migration of channels between workers."""

from unittest import mock

from tasktap.schemas.process_messages import DetachChannel
from tasktap.supervisor.channels.load_balancer import LoadBalancer


def create_mock_worker(*, is_ready=True):
    return mock.Mock(role="worker", is_ready=is_ready)


def test_new_channels_alternate_between_ready_workers(open_channels, add_open_channel):
    channels = [add_open_channel() for _ in range(4)]
    ready_workers = [create_mock_worker(), create_mock_worker()]
    balancer = LoadBalancer(open_channels, abort_channel=mock.Mock())
    balancer.balance_channels([create_mock_worker(is_ready=False), *ready_workers])
    assert [channel.worker for channel in channels] == ready_workers * 2


def test_added_worker_receives_one_channel_at_a_time(open_channels, add_open_channel):
    channels = [add_open_channel() for _ in range(4)]
    first_worker = create_mock_worker()
    added_worker = create_mock_worker()
    balancer = LoadBalancer(open_channels, abort_channel=mock.Mock())
    balancer.balance_channels([first_worker])
    for channel in (channels[3], channels[2]):
        balancer.balance_channels([first_worker, added_worker])
        assert [other for other in channels if other.is_migrating] == [channel]
        first_worker.send.assert_called_with(DetachChannel(channel.number))
        channel.unassign_worker()
    balancer.balance_channels([first_worker, added_worker])
    assert [channel.worker for channel in channels] == [first_worker] * 2 + [added_worker] * 2
    assert not balancer.is_migrating
