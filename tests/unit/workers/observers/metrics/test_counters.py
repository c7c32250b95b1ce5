"""Counters by device."""

import msgspec

from tasktap.schemas.control import ChannelCursor, SubscriberPosition
from tasktap.schemas.devices import DeviceId
from tasktap.schemas.events import (
    ChannelOpened,
    Gap,
    Job,
)
from tasktap.util.host_name import get_host_name
from tasktap.workers.observers.metrics.counters import (
    MAX_METRIC_DEVICES,
    CounterTotals,
    MetricCounters,
)
from tasktap.workers.observers.metrics.gauges import GaugeState, MetricGauges
from tasktap.workers.observers.metrics.server import MetricsPage

from support.batches import make_rows, make_task_batch
from support.metrics_client import ScrapedMetrics
from support.metrics_inputs import compute_gauges, make_channel


def test_counters_with_many_devices_and_huge_counts_stay_bounded_and_serializable():
    counters = MetricCounters(0, CounterTotals())
    for device in range(1, 10 * MAX_METRIC_DEVICES):
        counters.register_device(DeviceId(number=0))
        counters.add_event(
            Gap(channel=1, device=device, stage="source", reason="dropped", count=2**64 - 1, unit="records")
        )
        counters.add_event(
            Gap(channel=1, device=0, stage="source", reason="dropped", count=2**64 - 1, unit="records")
        )
    totals = counters.get_totals(0)
    assert len(totals.devices) == MAX_METRIC_DEVICES
    assert totals.devices["0"].losses.gap_counts == {"source": 10 * MAX_METRIC_DEVICES - 1}
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(totals), type=CounterTotals) == totals


def test_counters_separate_distinct_devices_with_same_number():
    jobs = {
        1: Job(pid=7, rank=0),
        2: Job(pid=8, host=get_host_name()),
        3: Job(rank=8, host="node-b", has_local_device_number=True),
        4: Job(host="node-c"),
    }
    counters = MetricCounters(10, CounterTotals())
    for number, job in jobs.items():
        counters.add_event(ChannelOpened(channel=number, device=0, source="feed", job=job))
        batch = make_task_batch(make_rows([0], [100 * number]), channel=number, device=0)
        batch.job = job
        counters.add_batch(batch)
    # A restarted process attributes a gap to the device of its channel.
    counters.remove_closed_channels(SubscriberPosition(run="run", newest=4, cursors=[ChannelCursor(3)]))
    saved = msgspec.msgpack.decode(msgspec.msgpack.encode(counters.get_totals(0)), type=CounterTotals)
    assert list(saved.channel_devices) == [3]
    counters = MetricCounters(10, saved)
    counters.add_event(Gap(channel=3, device=0, stage="ring", reason="ring full", count=6, unit="records"))
    gauge_values = compute_gauges(
        MetricGauges(GaugeState()), 1, *(make_channel(number, job=job) for number, job in jobs.items())
    )
    page = ScrapedMetrics(MetricsPage(counters.get_totals(0), gauge_values, 0).render_body())

    def get_values(metric):
        return {sample.labels["device"]: sample.value for sample in page.select_samples(metric)}

    expected_busy_seconds = {"0": 200e-9, "0 (node-b, rank 8)": 300e-9, "0 (node-c)": 400e-9}
    assert get_values("device_busy_seconds_total") == expected_busy_seconds
    assert get_values("source_up") == dict.fromkeys(expected_busy_seconds, 1)
    assert get_values("records_lost_total") == {"0 (node-b, rank 8)": 6}
    assert [
        (sample.labels["gpu"], sample.labels["Hostname"]) for sample in page.select_samples("device_info")
    ] == [
        ("0", get_host_name()),
        ("", "node-b"),
        ("0", "node-c"),
    ]
