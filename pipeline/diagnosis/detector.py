"""The anomaly detector: it takes summaries and timestamps, and returns findings and channel health.

It reads no clock and does no I/O. All of its state is in one struct, which msgspec can serialize.
"""

from collections.abc import Iterator, Sequence

import msgspec

from tasktap.diagnosis.channel_state import BASELINE_RETENTION_NS, ChannelState
from tasktap.diagnosis.detection_pass import DetectionPass
from tasktap.diagnosis.job_grouping import group_channels_by_job
from tasktap.diagnosis.kernel_window import KernelWindow
from tasktap.diagnosis.stall_detector import StallDetector
from tasktap.diagnosis.straggler_detector import StragglerDetector
from tasktap.schemas.control import ChannelHealth
from tasktap.schemas.events import ChannelActivity, DiagnosisEvent, EndpointEvent, Stall
from tasktap.schemas.summaries import ActivitySummary, ChannelKey, ComparisonGroup, Thresholds

# Closed channels are retained so that a stall can name one as the rank that exited.
MIN_RETAINED_CLOSED_CHANNELS = 128


class AnomalyDetector(msgspec.Struct, array_like=True):
    """Holds each channel's state, and runs the stall and straggler detectors on it."""

    thresholds: Thresholds = Thresholds()
    channel_states: dict[ChannelKey, ChannelState] = {}
    stall_detector: StallDetector = msgspec.field(default_factory=StallDetector)
    straggler_detector: StragglerDetector = msgspec.field(default_factory=StragglerDetector)
    finding_count: int = 0

    def add_summary(self, summary: ActivitySummary, now_ns: int) -> None:
        if summary.channel_key not in self.channel_states:
            self.channel_states[summary.channel_key] = ChannelState(
                summary=summary, last_received_ns=now_ns, baseline_rotated_ns=now_ns
            )
        self.channel_states[summary.channel_key].add_summary(summary, now_ns, self.thresholds)

    def add_endpoint_event(self, event: EndpointEvent, now_ns: int) -> None:
        self.stall_detector.add_endpoint_event(event, now_ns, channel_count=len(self.channel_states))

    def detect_findings(
        self, comparison_groups: Sequence[ComparisonGroup], now_ns: int, unix_ns: int
    ) -> list[DiagnosisEvent]:
        """Return the findings that began or ended since the last call, with `unix_ns` as their `time_ns`."""
        detection = self._make_detection_pass(comparison_groups, now_ns, unix_ns)
        job_groups = group_channels_by_job(self.channel_states, comparison_groups)
        findings = self.stall_detector.detect_stalls(detection, job_groups)
        if self.straggler_detector.is_window_complete(now_ns, self.thresholds):
            windows = self.straggler_detector.rotate_windows(detection)
            findings += self.straggler_detector.detect_stragglers(detection, windows)
            self._evict_channels(now_ns)
        return findings

    def detect_stragglers(
        self,
        windows: dict[ChannelKey, list[KernelWindow]],
        comparison_groups: Sequence[ComparisonGroup],
        now_ns: int,
        unix_ns: int,
    ) -> Iterator[DiagnosisEvent]:
        """Score the caller's `windows` instead of the detector's own, such as one window per capture."""
        detection = self._make_detection_pass(comparison_groups, now_ns, unix_ns)
        return self.straggler_detector.detect_stragglers(detection, windows)

    def get_health_by_channel(self, now_ns: int) -> dict[ChannelKey, ChannelHealth]:
        """Return the health of each open channel."""
        stalls_by_channel = self.stall_detector.get_stalls_by_channel()
        health_by_channel = {}
        for channel_key, state in self.channel_states.items():
            if state.summary.is_last:
                continue
            stall = stalls_by_channel.get(channel_key)
            activity, detail = self._classify_activity(state, stall, now_ns)
            health_by_channel[channel_key] = ChannelHealth(
                activity=activity,
                detail=detail,
                is_suspect=stall is not None and state.peer in stall.suspects,
                slowdown=self.straggler_detector.get_slowdown(channel_key),
                stall=stall.id if stall else None,
            )
        return health_by_channel

    def _make_detection_pass(
        self, comparison_groups: Sequence[ComparisonGroup], now_ns: int, unix_ns: int
    ) -> DetectionPass:
        return DetectionPass(
            channel_states=self.channel_states,
            comparison_groups=comparison_groups,
            thresholds=self.thresholds,
            now_ns=now_ns,
            unix_ns=unix_ns,
            allocate_finding_id=self._allocate_finding_id,
        )

    def _allocate_finding_id(self) -> int:
        self.finding_count += 1
        return self.finding_count

    def _classify_activity(
        self, state: ChannelState, stall: Stall | None, now_ns: int
    ) -> tuple[ChannelActivity, str]:
        """Return the channel's activity, and the reason if that is "unknown"."""
        if not state.is_summary_reliable(now_ns, self.thresholds):
            return "unknown", state.summary.incomplete_reason or "its recent data is missing or incomplete"
        is_completing_tasks = now_ns - state.last_completion_ns <= 2 * self.thresholds.tolerance_ns
        if state.has_uncertain_task() and not is_completing_tasks:
            return "unknown", "a task is open, but its end may have been lost"
        if stall:
            return "stalled", ""
        if is_completing_tasks:
            return "progressing", ""
        if now_ns - state.last_pause_ns <= self.thresholds.tolerance_ns:
            return "unknown", "a pause was declared"
        if state.find_oldest_open_task(["work", "collective"]):
            return "progressing", ""
        return "idle", ""

    def _evict_channels(self, now_ns: int) -> None:
        """Remove the oldest closed channels, and those with no summary for `BASELINE_RETENTION_NS`."""
        states = self.channel_states
        closed_keys = [channel_key for channel_key, state in states.items() if state.summary.is_last]
        closed_keys.sort(key=lambda channel_key: states[channel_key].last_received_ns)
        retained_count = max(MIN_RETAINED_CLOSED_CHANNELS, len(states) - len(closed_keys))
        expired_keys = [
            channel_key
            for channel_key, state in states.items()
            if now_ns - state.last_received_ns > BASELINE_RETENTION_NS
        ]
        for channel_key in closed_keys[:-retained_count] + expired_keys:
            states.pop(channel_key, None)
