"""Collects each channel's running tasks for `GetReport`. Only a snapshot can show a task that hangs."""

import math
from collections.abc import Callable, Iterable, Mapping

import msgspec

from tasktap.schemas.control import ChannelReport, ChannelStatus
from tasktap.schemas.shared_memory import (
    CONSUMED_CURSOR,
    LAST_POLL_NS_CURSOR,
    SNAPSHOT_REPLY_CURSOR,
    SNAPSHOT_REQUEST_CURSOR,
    WRITTEN_CURSOR,
)
from tasktap.shm.channel import signal_eventfd
from tasktap.supervisor.channels.open_channel import OpenChannel
from tasktap.supervisor.clock import Clock

WORKER_REPLY_TIMEOUT_SECONDS = 0.02  # After this, the report has whatever the workers last wrote.
SNAPSHOT_STALE_TIMEOUT_NS = 3 * 10**9

# Takes the requesting peers, the snapshot's Unix time in nanoseconds, and each channel's report.
type SendReportCallback = Callable[[Iterable[bytes], int, list[ChannelReport]], None]


class SnapshotCollector:
    """All requests that arrive before `reply_deadline` share one snapshot."""

    def __init__(
        self,
        open_channels: Mapping[int, OpenChannel],
        *,
        annotate_status: Callable[[ChannelStatus], ChannelStatus],
        send_report: SendReportCallback,
        clock: Clock,
    ) -> None:
        self.reply_deadline = math.inf  # Infinite unless a request is pending.
        self._open_channels = open_channels
        self._annotate_status = annotate_status
        self._send_report = send_report
        self._clock = clock
        self._requesting_peers: set[bytes] = set()

    def request_snapshot(self, peer: bytes) -> None:
        self._requesting_peers.add(peer)
        if self.reply_deadline < math.inf:
            return
        self.reply_deadline = self._clock.monotonic() + WORKER_REPLY_TIMEOUT_SECONDS
        for channel in self._open_channels.values():
            cursors = channel.memory.cursors
            # An unanswered request keeps its timestamp, which shows how long the worker has been silent.
            if cursors[SNAPSHOT_REPLY_CURSOR] == cursors[SNAPSHOT_REQUEST_CURSOR]:
                cursors[SNAPSHOT_REQUEST_CURSOR] = self._clock.monotonic_ns()
                signal_eventfd(channel.memory.worker_wakeup_fd)

    def send_due_reports(self) -> None:
        if self._clock.monotonic() < self.reply_deadline:
            return
        time_ns = self._clock.time_ns()
        channel_reports = [self._make_channel_report(channel) for channel in self._open_channels.values()]
        self._send_report(self._requesting_peers, time_ns, channel_reports)
        self._requesting_peers = set()
        self.reply_deadline = math.inf

    def _make_channel_report(self, channel: OpenChannel) -> ChannelReport:
        memory = channel.memory
        cursors = memory.cursors
        stale_before_ns = self._clock.monotonic_ns() - SNAPSHOT_STALE_TIMEOUT_NS
        request_ns = int(cursors[SNAPSHOT_REQUEST_CURSOR])  # 0 if the channel opened after the request.
        last_poll_ns = int(cursors[LAST_POLL_NS_CURSOR]) or channel.attach_command.opened_ns
        is_worker_up = request_ns == 0 or request_ns > stale_before_ns
        is_producer_up = last_poll_ns > stale_before_ns

        running_tasks = None
        uncertain_count = 0
        has_recent_reply = cursors[SNAPSHOT_REPLY_CURSOR] > max(stale_before_ns, 0)
        if has_recent_reply and (snapshot_parts := memory.running_tasks.read()):
            encoded_uncertain_count, header, *body_parts = snapshot_parts
            uncertain_count = msgspec.msgpack.decode(encoded_uncertain_count)
            running_tasks = (header, b"".join(body_parts))

        unconsumed_record_count = int(cursors[WRITTEN_CURSOR] - cursors[CONSUMED_CURSOR])
        return ChannelReport(
            status=self._annotate_status(channel.get_status()),
            is_up=is_worker_up and is_producer_up,
            ring_fill=min(max(unconsumed_record_count / len(memory.records), 0), 1),
            running=running_tasks,
            doubted=uncertain_count,
        )
