"""Construction of the small payload that summarizes a run once in each summary period."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from tasktap import Gap, Snapshot, TaskBatch
from tasktap.diagnosis.channel_state import ChannelState
from tasktap.nats.codec import PayloadCodec
from tasktap.schemas import wire
from tasktap.schemas.fleet import ChannelSummary, HostSummaryMessage
from tasktap.schemas.summaries import ActivitySummary, CompletedTaskStats, Thresholds
from tasktap.workers.observers.bridge.kernel_histograms import (
    ChannelStats,
    KernelHistograms,
    encode_kernel_histograms,
)
from tasktap.workers.observers.bridge.membership_tracker import MembershipTracker
from tasktap.workers.observers.watcher.summarizer import ChannelSummarizer, SummarizerState

MAX_NAMED_KERNELS = 64  # For each channel. The other kernels are summed by kind.
MAX_CHANNEL_SUMMARY_BYTES = 2300  # After compression. If a payload exceeds this, fewer kernels are named.
MIN_BUDGET_CHANNEL_COUNT = 8  # A run with fewer channels has the size limit of this many.
MAX_FAULTS = 32
MAX_CLOSED_CHANNELS_PER_SUMMARY = 16
CLOSED_CHANNEL_RETENTION_NS = 3600 * 10**9


class SummaryBuilderState(msgspec.Struct, array_like=True):
    """The part of the builder's state that survives a restart. The dictionaries are keyed by channel."""

    summarizer_states: dict[int, SummarizerState] = {}
    channel_states: dict[int, ChannelState] = {}
    collective_counts: dict[int, int] = {}
    closed_channels: list[tuple[int, ChannelSummary]] = []  # Each with the time at which it closed.
    started_ns: int | None = None


class HostSummaryBuilder:
    def __init__(self, host: str, run: str, thresholds: Thresholds, state: SummaryBuilderState) -> None:
        """`state` is updated in place."""
        self._state = state
        self._thresholds = thresholds
        self._codec = PayloadCodec()
        self._summarizer = ChannelSummarizer(state.summarizer_states, host, run)
        state.summarizer_states = self._summarizer.state_by_channel
        self._stats_by_channel: dict[int, ChannelStats] = {}

    def add_batch(self, batch: TaskBatch) -> None:
        batch = self._summarizer.add_batch(batch)
        if batch.channel not in self._stats_by_channel:
            self._stats_by_channel[batch.channel] = ChannelStats()
        self._stats_by_channel[batch.channel].add_batch(batch)

    def add_gap(self, gap: Gap) -> None:
        self._summarizer.add_gap(gap)

    def build_payload(
        self,
        snapshot: Snapshot,
        is_closed: Callable[[int], bool],
        memberships: MembershipTracker,
        now_ns: int,
    ) -> bytes:
        """Return an encoded `HostSummaryMessage` of the activity since the last call.

        `snapshot` can precede or follow a channel's last tasks, so only `is_closed` marks the closed ones.
        """
        state = self._state
        if state.started_ns is None:
            state.started_ns = now_ns
        activities: list[ActivitySummary] = []
        for closed_channel in list(filter(is_closed, self._summarizer.state_by_channel)):
            activities += self._summarizer.pop_final_summary(closed_channel)
        lost_record_counts = {}
        for channel_snapshot in snapshot.channels:
            status = channel_snapshot.status
            if not is_closed(status.channel):
                activities.append(self._summarizer.summarize_channel(channel_snapshot, now_ns))
                lost_record_counts[status.channel] = sum(ledger.lost for ledger in status.ledgers)
        channels = []
        kernels_by_channel = {}
        for activity in activities:
            channel = activity.channel_key.channel
            lost_record_count = lost_record_counts.get(channel, 0)
            channels.append(self._build_channel_summary(activity, memberships, lost_record_count, now_ns))
            if stats := self._stats_by_channel.get(channel):
                kernels_by_channel[channel] = stats.pop_kernel_histograms()
        for values_by_channel in (self._stats_by_channel, state.channel_states, state.collective_counts):
            for closed_channel in list(filter(is_closed, values_by_channel)):
                del values_by_channel[closed_channel]
        faults = [
            endpoint
            for endpoint in snapshot.endpoints
            if endpoint.state in ("down", "faulty") or endpoint.is_flapping
        ]
        message = HostSummaryMessage(
            thresholds=self._thresholds,
            uptime_ns=now_ns - state.started_ns,
            channels=channels,
            closed_channels=self._update_closed_channels(channels, now_ns),
            faults=faults[:MAX_FAULTS],
        )
        return self._encode_within_limit(message, kernels_by_channel)

    def _build_channel_summary(
        self, activity: ActivitySummary, memberships: MembershipTracker, lost_record_count: int, now_ns: int
    ) -> ChannelSummary:
        """Return a summary with empty `kernels` and `buckets`, which depend on the payload's size."""
        channel = activity.channel_key.channel
        stats = self._stats_by_channel.get(channel)
        memberships.register_job(channel, activity.job)
        collective_counts = self._state.collective_counts
        collective_counts[channel] = (
            collective_counts.get(channel, 0) + activity.completed.communication_count
        )
        return ChannelSummary(
            summary=activity,
            memberships=memberships.get_memberships(channel, activity.device),
            busy_ns=stats.pop_busy_ns() if stats else 0,
            compute_ns=stats.pop_compute_ns() if stats else 0,
            collectives=collective_counts[channel],
            lost=lost_record_count,
            kernels=b"",
            buckets=b"",
            baseline=self._update_baseline(activity, now_ns),
        )

    def _update_baseline(self, activity: ActivitySummary, now_ns: int) -> bytes:
        """Add `activity` to its channel's state, and return the encoded baseline."""
        channel_state = self._state.channel_states.setdefault(
            activity.channel_key.channel, ChannelState(activity, now_ns, now_ns)
        )
        channel_state.add_summary(activity, now_ns, self._thresholds)
        channel_state.windows[-1].kernel_totals = b""  # Only a detector uses these, so they are not saved.
        return wire.encode(channel_state.export_baseline())

    def _update_closed_channels(self, channels: list[ChannelSummary], now_ns: int) -> list[ChannelSummary]:
        """Retain the ranks among `channels` that have just closed, and return those that closed earlier."""
        earlier_channels = [
            (closed_ns, channel)
            for closed_ns, channel in self._state.closed_channels
            if now_ns - closed_ns < CLOSED_CHANNEL_RETENTION_NS
        ]
        closed_channels = earlier_channels.copy()
        for channel in channels:
            if channel.summary.is_last and channel.collectives and channel.memberships:
                empty_activity = replace(channel.summary, completed=CompletedTaskStats())
                closed_channels.append((now_ns, replace(channel, summary=empty_activity)))
        self._state.closed_channels = closed_channels[-MAX_CLOSED_CHANNELS_PER_SUMMARY:]
        return [replace(channel, age_ns=now_ns - closed_ns) for closed_ns, channel in earlier_channels]

    def _encode_within_limit(
        self, message: HostSummaryMessage, kernels_by_channel: dict[int, KernelHistograms]
    ) -> bytes:
        """Encode `message` with its kernels, naming a third fewer each time that it is too large."""
        max_payload_bytes = MAX_CHANNEL_SUMMARY_BYTES * max(len(message.channels), MIN_BUDGET_CHANNEL_COUNT)
        max_named_count = MAX_NAMED_KERNELS
        while True:
            name_indexes: dict[str, int] = {}
            channels = []
            for channel in message.channels:
                if kernels := kernels_by_channel.get(channel.channel):
                    kernel_bytes, bucket_bytes = encode_kernel_histograms(
                        kernels, max_named_count, name_indexes
                    )
                    channel = replace(channel, kernels=kernel_bytes, buckets=bucket_bytes)
                channels.append(channel)
            payload = self._codec.encode_payload(
                replace(message, names=list(name_indexes), channels=channels)
            )
            if len(payload) <= max_payload_bytes or max_named_count == 0:
                return payload
            max_named_count = max_named_count * 2 // 3
