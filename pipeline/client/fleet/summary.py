"""The public form of a host's periodic summary, with the duration histograms of its kernels."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from tasktap.schemas.fleet import (
    HISTOGRAM_BOUNDS_NS,
    HISTOGRAM_BUCKET_DTYPE,
    KERNEL_HISTOGRAM_DTYPE,
    ChannelSummary,
)
from tasktap.schemas.wire import KIND_NAMES

_BUCKET_MIDPOINTS_NS = (np.append(1, HISTOGRAM_BOUNDS_NS[:-1]) + HISTOGRAM_BOUNDS_NS) / 2


@dataclass(frozen=True, eq=False)
class KernelSummary:
    name: str
    kind: str
    total_ns: int
    histogram: npt.NDArray[np.int64] = field(repr=False)  # A task count for each of `BOUNDS_NS`.

    BOUNDS_NS = HISTOGRAM_BOUNDS_NS

    @property
    def tasks(self) -> int:
        return int(self.histogram.sum())

    def quantile_ns(self, share: float) -> int:
        """Return the duration at quantile `share`, from 0 to 1, with an error of at most 13%."""
        cumulative_counts = self.histogram.cumsum()
        task_rank = max(share * cumulative_counts[-1], 1)
        return int(_BUCKET_MIDPOINTS_NS[cumulative_counts.searchsorted(task_rank)])

    @staticmethod
    def merge(kernels: Iterable[KernelSummary]) -> list[KernelSummary]:
        """Sum `kernels` of any devices, hosts and times by name and kind, largest `total_ns` first."""
        totals: dict[tuple[str, str], KernelSummary] = {}
        for kernel in kernels:
            key = (kernel.name, kernel.kind)
            if previous := totals.get(key):
                kernel = KernelSummary(
                    name=kernel.name,
                    kind=kernel.kind,
                    total_ns=previous.total_ns + kernel.total_ns,
                    histogram=previous.histogram + kernel.histogram,
                )
            totals[key] = kernel
        return sorted(totals.values(), key=lambda kernel: -kernel.total_ns)


@dataclass(frozen=True)
class HostSummary:
    """The activity of one run during one summary period, about a second."""

    host: str
    run: str
    time_ns: int  # When the bridge created it, by the server's clock.
    channels: list[ChannelSummary] = field(repr=False)
    _names: list[str] = field(repr=False)

    def kernels(self, channel: int | None = None) -> list[KernelSummary]:
        """Return the kernels of `channel`, or by default those of all channels merged."""
        summaries = (summary for summary in self.channels if channel in (None, summary.channel))
        return KernelSummary.merge(
            kernel for summary in summaries for kernel in self._decode_kernels(summary)
        )

    def to_builtins(self) -> dict[str, Any]:
        """Return the summary in a form that msgspec can encode as JSON."""
        return {
            "type": "host_summary",
            "host": self.host,
            "run": self.run,
            "time_ns": self.time_ns,
            "channels": [self._convert_channel(channel) for channel in self.channels],
        }

    def _convert_channel(self, channel: ChannelSummary) -> dict[str, Any]:
        oldest_task = None
        if task := channel.oldest:
            oldest_task = {"name": task.ref.name, "stream": task.ref.stream, "age_ns": task.age_ns}
        kernels = [
            {
                "name": kernel.name,
                "kind": kernel.kind,
                "tasks": kernel.tasks,
                "total_ns": kernel.total_ns,
                "p50_ns": kernel.quantile_ns(0.5),
                "p99_ns": kernel.quantile_ns(0.99),
            }
            for kernel in self._decode_kernels(channel)
        ]
        return {
            "channel": channel.channel,
            "device": channel.device,
            "job": channel.job,
            "teams": channel.teams,
            "span_ns": channel.span_ns,
            "tasks": channel.tasks,
            "busy_ns": channel.busy_ns,
            "compute_ns": channel.compute_ns,
            "collectives": channel.collectives,
            "lost": channel.lost,
            "oldest": oldest_task,
            "kernels": kernels,
        }

    def _decode_kernels(self, channel: ChannelSummary) -> list[KernelSummary]:
        kernels = np.frombuffer(channel.kernels, KERNEL_HISTOGRAM_DTYPE)
        buckets = np.frombuffer(channel.buckets, HISTOGRAM_BUCKET_DTYPE)
        kernel_index_by_bucket = np.arange(len(kernels)).repeat(kernels["buckets"])
        histograms = np.zeros((len(kernels), len(HISTOGRAM_BOUNDS_NS)), np.int64)
        histograms[kernel_index_by_bucket, buckets["bucket"]] = buckets["count"]
        return [
            KernelSummary(
                name=self._names[name_index], kind=KIND_NAMES[kind], total_ns=total_ns, histogram=histogram
            )
            for (name_index, kind, _, total_ns), histogram in zip(kernels.tolist(), histograms, strict=True)
        ]
