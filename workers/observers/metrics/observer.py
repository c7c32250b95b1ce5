"""The observer behind `--metrics`.

Counters are saved together with their position in the event stream, and only saved values are served. After a
restart no counter decreases, and each later event is counted once.
"""

import time
from collections import Counter

import msgspec

from tasktap import TaskBatch
from tasktap.client.snapshot import Snapshot
from tasktap.schemas import events
from tasktap.schemas.control import SubscriberPosition
from tasktap.workers.observers.built_in import BuiltInObserver, ObserverContext
from tasktap.workers.observers.checkpoint import Checkpoint
from tasktap.workers.observers.metrics.counters import CounterTotals, MetricCounters
from tasktap.workers.observers.metrics.gauges import GaugeState, MetricGauges
from tasktap.workers.observers.metrics.server import MetricsPage, MetricsServer

MAX_UNSAVED_ROWS = 1 << 16  # Per channel. It is half of what the smallest history can replay after a restart.


class _MetricsState(msgspec.Struct):
    position: SubscriberPosition | None = None
    totals: CounterTotals = msgspec.field(default_factory=CounterTotals)
    gauges: GaugeState = msgspec.field(default_factory=GaugeState)


class MetricsObserver(BuiltInObserver):
    snapshot_seconds = 1.0

    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        settings = context.settings
        assert settings.metrics
        self._server = MetricsServer(settings.metrics)
        self._max_kernels = settings.metrics_kernels
        self._unsaved_row_counts = Counter[int]()

    def restore_state(self, run: str) -> SubscriberPosition | None:
        self._checkpoint = Checkpoint(self.context.persistent_state, _MetricsState)
        state = self._checkpoint.load() or _MetricsState()
        self._counters = MetricCounters(self._max_kernels, state.totals)
        self._gauges = MetricGauges(state.gauges)
        return state.position

    def on_tasks(self, batch: TaskBatch) -> None:
        batch = self._gauges.skew_corrector.align_batch(batch)
        self._gauges.add_batch(batch)
        self._counters.add_batch(batch)
        self._unsaved_row_counts[batch.channel] += len(batch.to_numpy())
        if self._unsaved_row_counts[batch.channel] >= MAX_UNSAVED_ROWS:
            self._save_checkpoint()

    def on_event(self, event: events.EventMessage) -> None:
        self._counters.add_event(event)
        self._gauges.add_event(event, time.monotonic())

    def on_snapshot(self, snapshot: Snapshot) -> None:
        for channel in snapshot.channels:
            status = channel.status
            self._counters.register_channel(status.channel, status.device, status.job)
        now = time.monotonic()
        gauge_values = self._gauges.compute_values(snapshot, now)
        self._server.publish_page(MetricsPage(self._save_checkpoint(), gauge_values, now))

    def _save_checkpoint(self) -> CounterTotals:
        self._counters.remove_closed_channels(self.context.get_position())
        totals = self._counters.get_totals(time.monotonic())
        self._checkpoint.save(
            _MetricsState(position=self.context.get_position(), totals=totals, gauges=self._gauges.state)
        )
        self._unsaved_row_counts.clear()
        return totals
