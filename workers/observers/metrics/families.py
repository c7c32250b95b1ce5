"""The name, labels and help text of every metric. docs/reference/metrics.md is the reference."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tasktap.process.roles import MODULE_BY_ROLE
from tasktap.schemas.devices import DeviceId
from tasktap.schemas.endpoints import EndpointStatus
from tasktap.schemas.events import SEVERITIES, ChannelActivity
from tasktap.schemas.wire import KIND_NAMES
from tasktap.util.host_name import get_host_name
from tasktap.workers.observers.metrics.counters import (
    BUSY_METRIC_KINDS,
    METRIC_BUCKET_BOUNDS_NS,
    CounterTotals,
)
from tasktap.workers.observers.metrics.gauges import GaugeValues
from tasktap.workers.observers.metrics.labels import sanitize_label

DEVICE_LOSS_STAGES = ("source", "ring", "assembler", "subscriber")
OBSERVER_LOSS_STAGES = ("recorder", "bridge", "watcher")  # Their losses have no device.
_BUCKET_BOUND_LABELS = [*(str(bound_ns / 1e9) for bound_ns in METRIC_BUCKET_BOUNDS_NS), "+Inf"]
_VERSION = version("tasktap")

type MetricSamples = Iterable[Sequence[Any]]  # Each sample is its label values, then its value.


class MetricFamilyCollector(Collector):
    def __init__(self, totals: CounterTotals, gauge_values: GaugeValues) -> None:
        self._totals = totals
        self._gauge_values = gauge_values
        self._devices = sorted(totals.devices.items(), key=lambda item: item[1].device_id.sort_key)

    def collect(self) -> Iterator[Metric]:
        return itertools.chain(
            self._collect_task_metrics(),
            self._collect_diagnosis_metrics(),
            self._collect_loss_metrics(),
            self._collect_source_metrics(),
            self._collect_endpoint_metrics(),
            self._collect_run_metrics(),
        )

    def _collect_task_metrics(self) -> Iterator[Metric]:
        devices = self._devices
        kernels = self._totals.kernels
        yield _make_counter(
            "tasks_total{device,kind}",
            "Tasks that began and ended.",
            (
                (label, kind, sum(device.duration_buckets[kind_index]))
                for label, device in devices
                for kind_index, kind in enumerate(KIND_NAMES)
            ),
        )
        yield _make_counter(
            "untimed_tasks_total{device,status}",
            "Tasks that lack a begin or an end, or whose times are impossible.",
            (
                (label, status, count)
                for label, device in devices
                for status, count in (
                    ("unfinished", device.unfinished_count),
                    ("no_start", device.no_start_count),
                    ("invalid", device.invalid_count),
                )
            ),
        )
        durations = HistogramMetricFamily(
            "tasktap_task_duration_seconds", "How long tasks took.", labels=["device", "kind"]
        )
        for label, device in devices:
            for kind, buckets, seconds in zip(
                KIND_NAMES, device.duration_buckets, device.task_seconds, strict=True
            ):
                if any(buckets):
                    cumulative_buckets = zip(_BUCKET_BOUND_LABELS, itertools.accumulate(buckets), strict=True)
                    durations.add_metric([label, kind], list(cumulative_buckets), seconds)
        yield durations
        yield _make_counter(
            "device_busy_seconds_total{device}",
            "Time in which any task but a wait was running.",
            ((label, device.busy_ns[0] / 1e9) for label, device in devices),
        )
        yield _make_counter(
            "kind_busy_seconds_total{device,kind}",
            "Time in which any task of this kind was running.",
            (
                (label, KIND_NAMES[kind_index], device.busy_ns[timeline_index] / 1e9)
                for label, device in devices
                for timeline_index, kind_index in enumerate(BUSY_METRIC_KINDS, 1)
            ),
        )
        yield _make_counter(
            "kernel_tasks_total{name,kind}",
            "Tasks of this name, on all devices.",
            ((kernel.label, KIND_NAMES[kernel.kind], kernel.task_count) for kernel in kernels),
        )
        yield _make_counter(
            "kernel_seconds_total{name,kind}",
            "The sum of the durations of tasks of this name, on all devices.",
            ((kernel.label, KIND_NAMES[kernel.kind], kernel.total_seconds) for kernel in kernels),
        )

    def _collect_diagnosis_metrics(self) -> Iterator[Metric]:
        device_health = sorted(self._gauge_values.device_health.items())
        yield _make_gauge(
            "device_state{device,state}",
            "1 for the device's current state: progressing, idle, stalled or unknown.",
            (
                (label, state, int(health.activity == state))
                for label, health in device_health
                for state in get_args(ChannelActivity)
            ),
        )
        yield _make_gauge(
            "device_stall_suspect{device}",
            "1 if the device is a suspect of a stall, rather than waiting for one.",
            ((label, int(health.is_suspect)) for label, health in device_health),
        )
        yield _make_gauge(
            "device_slowdown_ratio{device}",
            "For a straggler, how many times as long its kernels take as its peers'. Otherwise 1.",
            ((label, health.slowdown or 1) for label, health in device_health),
        )
        yield _make_gauge(
            "device_pause_expected{device}",
            "1 while a pause has been declared for the device, or for a job on it.",
            sorted(self._gauge_values.is_pause_expected.items()),
        )

    def _collect_loss_metrics(self) -> Iterator[Metric]:
        losses_by_device = [
            *((label, device.losses) for label, device in self._devices),
            ("", self._totals.losses),
        ]
        yield _make_counter(
            "gaps_total{device,stage}",
            "Gaps, each of which is one occurrence of data loss.",
            (
                (label, stage, loss_totals.gap_counts.get(stage, 0))
                for label, loss_totals in losses_by_device
                for stage in (DEVICE_LOSS_STAGES if label else DEVICE_LOSS_STAGES + OBSERVER_LOSS_STAGES)
            ),
        )
        lost_counts = [
            (key, label, count)
            for label, loss_totals in losses_by_device
            for key, count in loss_totals.lost_counts.items()
        ]
        for unit, subject in ("records", "Begins and ends"), ("tasks", "Tasks"):
            yield _make_counter(
                unit + "_lost_total{device,stage,reason}",
                f"{subject} that are known to have been lost.",
                ((label, *key[1:], count) for key, label, count in lost_counts if key[0] == unit),
            )

    def _collect_source_metrics(self) -> Iterator[Metric]:
        gauge_values = self._gauge_values
        for signature, help_text, values_by_labels in (
            ("source_up", "1 if this device is being read from this source.", gauge_values.is_up),
            ("source_paused", "1 if the device has been handed to another profiler.", gauge_values.is_paused),
            (
                "source_last_poll_timestamp_seconds",
                "When the source was last up.",
                gauge_values.last_up_seconds,
            ),
            (
                "ring_fill_ratio",
                "The share of the ring that is waiting for a worker.",
                gauge_values.ring_fill_ratios,
            ),
        ):
            yield _make_gauge(
                signature + "{device,source}",
                help_text,
                ((*labels, value) for labels, value in values_by_labels.items()),
            )
        yield _make_gauge(
            "oldest_open_task_age_seconds{device,kind}",
            "How long the oldest task that has begun and not ended has been running; 0 if there is none.",
            (
                (device, KIND_NAMES[kind], age_seconds)
                for (device, kind), age_seconds in gauge_values.open_task_age_seconds.items()
            ),
        )
        yield _make_gauge(
            "device_info{device,id,gpu,Hostname}",
            "The device's number under the labels of npu-exporter and dcgm-exporter.",
            ((label, *_get_exporter_labels(device.device_id), 1) for label, device in self._devices),
        )
        yield _make_gauge(
            "team_info{team,device}",
            "A team's member.",
            ((*member, 1) for member in gauge_values.team_members),
        )
        yield _make_gauge(
            "job_info{device,job_name,rank}",
            "A job that is using this device.",
            ((*job, 1) for job in sorted(gauge_values.jobs)),
        )

    def _collect_endpoint_metrics(self) -> Iterator[Metric]:
        used_endpoints = [
            endpoint
            for endpoint in self._gauge_values.endpoints
            if endpoint.state not in ("starting", "unused")
        ]
        known_endpoints = [endpoint for endpoint in used_endpoints if endpoint.state != "unknown"]
        links = [endpoint for endpoint in known_endpoints if endpoint.state in ("up", "down")]

        def make_samples(
            endpoints: list[EndpointStatus], get_value: Callable[[EndpointStatus], int]
        ) -> MetricSamples:
            return ((endpoint.device, endpoint.name, get_value(endpoint)) for endpoint in endpoints)

        for name, help_text, samples in (
            ("link_up", "1 if the link is up.", make_samples(links, lambda endpoint: endpoint.state == "up")),
            (
                "link_flapping",
                "1 while the link is flapping.",
                make_samples(links, lambda endpoint: endpoint.is_flapping),
            ),
            (
                "link_flaps_total",
                "Times that the link went down.",
                make_samples(links, lambda endpoint: endpoint.flaps),
            ),
            (
                "endpoint_faulty",
                "1 if the endpoint is unhealthy.",
                make_samples(known_endpoints, lambda endpoint: endpoint.state == "faulty"),
            ),
            (
                "endpoint_answering",
                "0 while the endpoint's query fails.",
                make_samples(used_endpoints, lambda endpoint: endpoint.state != "unknown"),
            ),
            (
                "endpoint_errors_total",
                "The endpoint's errors and faults.",
                make_samples(used_endpoints, lambda endpoint: endpoint.errors),
            ),
        ):
            make_metric = _make_counter if name.endswith("_total") else _make_gauge
            yield make_metric(name + "{device,endpoint}", help_text, samples)
        yield _make_counter(
            "endpoint_events_total{device,severity}",
            "Events of a device's endpoints, including the errors that jobs reported.",
            (
                (label, severity, device.endpoint_event_counts.get(severity, 0))
                for label, device in self._devices
                for severity in SEVERITIES[1:]
            ),
        )

    def _collect_run_metrics(self) -> Iterator[Metric]:
        totals = self._totals
        gauge_values = self._gauge_values
        yield _make_gauge("healthy{}", "1 if /health returns ok.", [[not gauge_values.health_errors]])
        yield _make_gauge(
            "start_time_seconds{}", "When the run began, as Unix time.", [[totals.start_time_seconds]]
        )
        yield _make_gauge("build_info{version}", "The release that is running.", [(_VERSION, 1)])
        yield _make_counter(
            "restarts_total{role}",
            "Processes that died or hung, and were replaced.",
            ((role, totals.restart_counts.get(role, 0)) for role in MODULE_BY_ROLE),
        )
        yield _make_gauge(
            "failed_processes{role}",
            "Processes that are in a crash loop.",
            (
                (role, gauge_values.failed_process_counts[role])
                for role in MODULE_BY_ROLE
                if gauge_values.is_current
            ),
        )
        yield _make_counter(
            "channel_errors_total{outcome}",
            "Devices and jobs that got no channel, or whose channel closed with an error.",
            [("refused", totals.refused_channel_count), ("failed", totals.failed_channel_count)],
        )
        yield _make_counter(
            "observer_errors_total{}", "Failures of observers.", [[totals.observer_error_count]]
        )
        yield _make_gauge(
            "observer_up{observer}",
            "0 while the recorder cannot write, the bridge cannot send, or the watcher cannot save a trace.",
            gauge_values.is_observer_up.items(),
        )


def _get_exporter_labels(device: DeviceId) -> tuple[str, str, str]:
    """Return `id`, `gpu` and `Hostname`. A process-local number is omitted, as it would join wrongly."""
    number = str(device.number)
    if device != DeviceId(host=device.host, number=device.number):
        number = ""
    return number, number, sanitize_label(device.host or get_host_name())


def _make_counter(signature: str, help_text: str, samples: MetricSamples) -> Metric:
    return _make_family(CounterMetricFamily, signature, help_text, samples)


def _make_gauge(signature: str, help_text: str, samples: MetricSamples) -> Metric:
    return _make_family(GaugeMetricFamily, signature, help_text, samples)


def _make_family(
    family_type: type[CounterMetricFamily | GaugeMetricFamily],
    signature: str,
    help_text: str,
    samples: MetricSamples,
) -> Metric:
    """Return a metric family. `signature` has the form "name{label,label}", without the prefix."""
    name, _, labels = signature.rstrip("}").partition("{")
    family = family_type(f"tasktap_{name}", help_text, labels=labels.split(",") if labels else [])
    for *label_values, value in samples:
        family.add_metric(list(map(str, label_values)), value)
    return family
