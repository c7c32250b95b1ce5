"""The number of series under many names and jobs."""

from tasktap.schemas.events import (
    Gap,
    Job,
)
from tasktap.schemas.wire import Kind
from tasktap.workers.observers.metrics.counters import (
    MAX_LOSS_REASONS,
    CounterTotals,
    MetricCounters,
)
from tasktap.workers.observers.metrics.gauges import GaugeState, MetricGauges
from tasktap.workers.observers.metrics.server import MetricsPage

from support.metrics_client import ScrapedMetrics
from support.metrics_inputs import compute_gauges, make_channel, make_one_task_per_name


def test_page_with_100000_names_and_1000_jobs_has_few_series_and_exact_totals():
    counters = MetricCounters(500, CounterTotals())
    gauges = MetricGauges(GaugeState())
    for job in range(1000):
        device = job % 8
        number = job + 1
        counters.add_batch(
            make_one_task_per_name(
                [f"kernel_{job}_{index}" for index in range(100)], device=device, channel=number
            )
        )
        counters.add_event(
            Gap(
                channel=number, device=device, stage="source", reason=f"reason {job}", count=2, unit="records"
            )
        )
        gauge_values = compute_gauges(
            gauges, job, make_channel(number, device, job=Job(pid=job, rank=job, name=f"pod-{job}"))
        )
        if job % 20 == 19:
            totals = counters.get_totals(job / 2)
    page = ScrapedMetrics(MetricsPage(totals, gauge_values, 0).render_body())
    assert len(page.samples) < 2000
    assert max(len(sample.labels) for sample in page.samples) <= 4
    assert len(page.select_samples("kernel_tasks_total")) == 500 + len(Kind)
    assert len(page.select_samples("records_lost_total", device=0)) == MAX_LOSS_REASONS + 1
    assert page("tasks_total") == page("kernel_tasks_total") == 100_000
    assert page("records_lost_total") == 2000
    assert page("gaps_total") == 1000
    assert page("job_info") == 1
