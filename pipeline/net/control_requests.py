"""Receives and classifies control requests, for the supervisor's control server and for the gateway."""

import zmq

from tasktap.schemas import control

# The requests that are valid only after `Subscribe`, and the type of the reply to each, if it has one.
REPLY_TYPE_BY_SUBSCRIBER_REQUEST: dict[type, type | None] = {
    control.Ack: None,
    control.Fetch: control.Fetched,
    control.GetReport: control.Report,
    control.GetChannelTeams: control.ChannelTeams,
}


def requires_subscription(request: control.ControlRequest) -> bool:
    return type(request) in REPLY_TYPE_BY_SUBSCRIBER_REQUEST


def receive_request(
    router: zmq.Socket[bytes],
) -> tuple[bytes, control.ControlRequest | control.Refused, zmq.Frame]:
    """Return the peer, its request (or a refusal, if that is malformed) and the request's frame.

    Raise `zmq.Again` if no request is queued.
    """
    peer = router.recv(zmq.DONTWAIT)
    frame = router.recv(copy=False)
    if not frame.more:
        return peer, control.parse_request(frame.bytes), frame
    while router.recv(copy=False).more:  # Discard the remaining frames.
        pass
    return peer, control.Refused("a request is one frame"), frame
