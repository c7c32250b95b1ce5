"""The built-in observer that runs the anomaly detector on a live run.

It saves its state, including new findings, before it sends those. A restarted process sends them again, and
the supervisor drops duplicates by id, so each finding is published once whenever the process is killed.
"""

import time

import msgspec

from tasktap import ChannelClosed, Gap, Snapshot, TaskBatch
from tasktap.diagnosis.detector import AnomalyDetector
from tasktap.schemas.control import ChannelHealth, SubscriberPosition
from tasktap.schemas.events import DiagnosisEvent, EndpointEvent, Stall
from tasktap.schemas.process_messages import ChannelHealthUpdate
from tasktap.schemas.summaries import ChannelKey, Thresholds
from tasktap.workers.observers.built_in import BuiltInObserver, ObserverContext
from tasktap.workers.observers.checkpoint import Checkpoint
from tasktap.workers.observers.watcher.stall_trace import StallTraceWriter
from tasktap.workers.observers.watcher.summarizer import (
    ChannelSummarizer,
    SummarizerState,
    build_comparison_groups,
)


class _WatcherState(msgspec.Struct, array_like=True):
    position: SubscriberPosition
    detector: AnomalyDetector
    summarizer_states: dict[int, SummarizerState]
    unsent_findings: list[DiagnosisEvent]


class Watcher(BuiltInObserver):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        settings = context.settings
        self._settings = settings
        self._detector = AnomalyDetector(Thresholds.from_settings(settings))
        self._summarizer = ChannelSummarizer()
        self._unsent_findings: list[DiagnosisEvent] = []
        self.snapshot_seconds = self._detector.thresholds.summary_period_ns / 1e9

    def restore_state(self, run: str) -> SubscriberPosition | None:
        self._checkpoint = Checkpoint(self.context.persistent_state, _WatcherState)
        self._trace_writer = StallTraceWriter(
            self.context.run_directory, run, self._settings, self.context.send_heartbeat
        )
        state = self._checkpoint.load()
        if state is None:
            return None
        self._detector = state.detector
        self._summarizer = ChannelSummarizer(state.summarizer_states)
        self._unsent_findings = state.unsent_findings
        return state.position

    def on_tasks(self, batch: TaskBatch) -> None:
        self._summarizer.add_batch(batch)

    def on_gap(self, gap: Gap) -> None:
        self._summarizer.add_gap(gap)

    def on_endpoint_event(self, event: EndpointEvent) -> None:
        self._detector.add_endpoint_event(event, time.monotonic_ns())

    def on_channel_closed(self, event: ChannelClosed) -> None:
        for summary in self._summarizer.close_channel(event.channel):
            self._detector.add_summary(summary, time.monotonic_ns())

    def on_snapshot(self, snapshot: Snapshot) -> None:
        detector = self._detector
        now_ns = time.monotonic_ns()
        for summary in self._summarizer.summarize_snapshot(snapshot, now_ns):
            detector.add_summary(summary, now_ns)
        self._unsent_findings += detector.detect_findings(
            build_comparison_groups(snapshot), now_ns, snapshot.time_ns
        )
        self._checkpoint.save(
            _WatcherState(
                position=self.context.get_position(),
                detector=detector,
                summarizer_states=self._summarizer.state_by_channel,
                unsent_findings=self._unsent_findings,
            )
        )
        # Health is sent first, so that the run's status already shows a stall when its event arrives.
        health_by_channel = detector.get_health_by_channel(now_ns)
        self.context.send_to_supervisor(
            ChannelHealthUpdate(
                {channel_key.channel: health for channel_key, health in health_by_channel.items()}
            )
        )
        self._update_snapshot_interval(health_by_channel, now_ns)
        self._send_findings(snapshot)

    def _update_snapshot_interval(
        self, health_by_channel: dict[ChannelKey, ChannelHealth], now_ns: int
    ) -> None:
        """Double the interval while all channels are idle. It is safe: `tolerance_ns` is 2.5 periods."""
        thresholds = self._detector.thresholds
        is_host_idle = all(
            health.activity == "idle"
            and now_ns - self._detector.channel_states[channel_key].last_active_ns
            > thresholds.extended_timeout_ns
            for channel_key, health in health_by_channel.items()
        )
        period_seconds = thresholds.summary_period_ns / 1e9
        self.snapshot_seconds = 2 * period_seconds if is_host_idle else period_seconds

    def _send_findings(self, snapshot: Snapshot) -> None:
        findings = self._unsent_findings
        self._unsent_findings = []
        stalls = [finding for finding in findings if isinstance(finding, Stall)]
        trace_fields = {}
        try:
            if stalls:
                trace_fields = self._trace_writer.save_trace(stalls, snapshot, self.context.find_history)
        finally:  # An unexpected error in the trace must not suppress the findings.
            for finding in findings:
                if isinstance(finding, Stall):
                    finding = msgspec.structs.replace(finding, **trace_fields)
                self.context.send_to_supervisor(finding)
