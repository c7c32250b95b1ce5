"""Publishes the events of the run channel, which belong to no device's channel."""

import zmq

from tasktap.schemas import limits, wire
from tasktap.schemas.events import BridgeChanged, EventMessage
from tasktap.schemas.process_messages import ChannelIdentity
from tasktap.shm.history import HISTORY_OVERHEAD_BYTES, ChannelHistory
from tasktap.shm.memory import allocate_private_bytes
from tasktap.supervisor.clock import Clock
from tasktap.supervisor.run_log import RunLog

RUN_CHANNEL_HISTORY_BYTES = 4 * limits.MIB


class EventPublisher:
    """Appends each event to `history`, sends it to the subscribers, and logs it."""

    def __init__(self, socket: zmq.Socket[bytes], *, run_id: str, run_log: RunLog, clock: Clock) -> None:
        identity = ChannelIdentity(
            run=run_id, channel=wire.RUN_CHANNEL, device=None, source="", opened_ns=clock.time_ns()
        )
        history_memory = allocate_private_bytes(HISTORY_OVERHEAD_BYTES + RUN_CHANNEL_HISTORY_BYTES)
        self.history = ChannelHistory(history_memory, identity)
        self.last_bridge_event: BridgeChanged | None = None
        self._socket = socket
        self._run_log = run_log
        self._clock = clock

    def publish_event(self, event: EventMessage) -> None:
        self._socket.send_multipart(self.history.append_event(event))
        self._run_log.log_event(event, self._clock.monotonic())
        if isinstance(event, BridgeChanged):
            self.last_bridge_event = event
