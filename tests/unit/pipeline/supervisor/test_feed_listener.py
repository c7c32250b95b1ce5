"""The supervisor's handling of a feed handshake."""

import contextlib
import socket
from unittest import mock

from tasktap.supervisor.feed_listener import FeedListener


def test_feed_listener_resolves_pci_address_under_its_sysfs(tmp_path, clock, published_events):
    for address in ("0000:18:00.0", "0000:ca:00.0"):
        (tmp_path / "bus/pci/drivers/nvidia" / address).mkdir(parents=True)
    writer_socket, accepted_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listening_socket = mock.Mock()
    listening_socket.accept.side_effect = [(accepted_socket, ""), BlockingIOError]
    open_feed_channel = mock.Mock()
    listener = FeedListener(
        listening_socket,
        open_feed_channel=open_feed_channel,
        expect_pause=mock.Mock(),
        publish_event=published_events.append,
        clock=clock,
        sysfs=tmp_path,
    )
    with writer_socket, accepted_socket, contextlib.closing(listener):
        writer_socket.send(b"tasktap-feed=1\0device=7\0pci=0000:ca:00.0")
        listener.accept_connections()
    plan, _, _ = open_feed_channel.call_args.args
    assert plan.device == 1
