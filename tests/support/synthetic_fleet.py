"""Hosts without supervisors: the bridge's summaries of synthetic tasks, relabelled for many hosts."""

import numpy as np
from msgspec.structs import replace

from tasktap import ChannelSnapshot, Job, Kind, Ledger, Snapshot
from tasktap.nats.codec import PayloadCodec
from tasktap.schemas import fleet, summaries
from tasktap.schemas.control import ChannelStatus
from tasktap.workers.observers.bridge.membership_tracker import MembershipTracker
from tasktap.workers.observers.bridge.summary_builder import HostSummaryBuilder, SummaryBuilderState

from support.batches import make_rows, make_task_batch
from support.fleet_messages import make_message

DEVICES_PER_HOST = 8
BUSY_SHARE = 0.8
KERNELS_PER_COLLECTIVE = 25
STRAGGLER_SLOWDOWN = 1.3
TEMPLATE_SUMMARY_COUNT = 8


def generate_host_summaries(thresholds, summary_count, task_count=20_000, kernel_count=150, seed=0):
    """Yield the summaries of one training host, whose kernel names are as long as CUDA's."""
    generator = np.random.default_rng(seed)
    codec = PayloadCodec()
    names = [
        f"void kernel_{generator.integers(2**40):x}<float, {index}, Tile<128, 64, {index % 7}>>(Params, int)"
        for index in range(kernel_count)
    ]
    mean_durations_ns = generator.lognormal(0, 1.5, kernel_count)
    mean_durations_ns *= BUSY_SHARE * thresholds.summary_period_ns / task_count / mean_durations_ns.mean()
    kernel_indexes = np.arange(task_count) % kernel_count
    kinds = np.where(kernel_indexes % KERNELS_PER_COLLECTIVE == 0, Kind.COMMUNICATION, Kind.COMPUTE)
    builder = HostSummaryBuilder("", "", thresholds, SummaryBuilderState())
    memberships = MembershipTracker()
    channels = [_make_idle_channel(device) for device in range(DEVICES_PER_HOST)]
    snapshot = Snapshot(time_ns=0, processes=[], channels=channels, teams=[])
    for summary_index in range(summary_count):
        now_ns = summary_index * thresholds.summary_period_ns
        for device in range(DEVICES_PER_HOST):
            noise = generator.lognormal(0, 0.1, task_count)
            durations_ns = (mean_durations_ns[kernel_indexes] * noise).astype(np.int64)
            ends_ns = now_ns + durations_ns.cumsum()
            rows = make_rows(ends_ns - durations_ns, ends_ns, name=kernel_indexes + 1, kind=kinds)
            builder.add_batch(make_task_batch(rows, names, device=device, channel=device + 1))
        payload = builder.build_payload(snapshot, lambda _: False, memberships, now_ns)
        yield codec.decode_payload(payload, fleet.HostSummaryMessage)


def _make_idle_channel(device):
    status = ChannelStatus(
        channel=device + 1,
        device=device,
        source="cupti",
        state="open",
        worker="worker-0",
        tasks=0,
        ledgers=(Ledger("source"), Ledger("ring"), Ledger("assembler")),
        history_tasks=0,
        history_seconds=0,
        started_ns=0,
    )
    return ChannelSnapshot(status=status, is_up=True, ring_fill=0, running=make_task_batch(make_rows([], [])))


class SyntheticFleet:
    """One job on all hosts, with a group on each host and a group for each device number."""

    def __init__(self, hosts, thresholds=None, seed=0, **workload):
        self.hosts = hosts
        self.slow_host_and_device = None  # An index in `hosts`, and a device number.
        host_summaries = generate_host_summaries(
            thresholds or summaries.Thresholds(), 1 + TEMPLATE_SUMMARY_COUNT, seed=seed, **workload
        )
        self._template_summaries = list(host_summaries)[1:]  # The first covers no time.
        self._generator = np.random.default_rng(seed)
        self._codec = PayloadCodec()
        self._next_payload_numbers = [0] * len(hosts)
        self._duration_factors = self._generator.uniform(0.98, 1.02, (len(hosts), DEVICES_PER_HOST))

    def make_next_message(self, host_index):
        """Return the subject and data of the next summary of one host."""
        run = f"{host_index:016x}"
        template = self._template_summaries[self._generator.integers(len(self._template_summaries))]
        channels = [self._relabel_channel(channel, host_index, run) for channel in template.channels]
        payload = self._codec.encode_payload(replace(template, channels=channels))
        payload_number = self._next_payload_numbers[host_index]
        self._next_payload_numbers[host_index] += 1
        return make_message("summaries", self.hosts[host_index], payload_number, payload, run=run)

    def _relabel_channel(self, channel, host_index, run):
        device = channel.device
        rank = host_index * DEVICES_PER_HOST + device
        job_size = len(self.hosts) * DEVICES_PER_HOST
        duration_factor = self._duration_factors[host_index, device]
        if (host_index, device) == self.slow_host_and_device:
            duration_factor *= STRAGGLER_SLOWDOWN
        kernels = np.frombuffer(channel.summary.completed.kernels, summaries.KERNEL_TOTAL_DTYPE).copy()
        kernels["total_ns"] *= duration_factor
        summary = replace(
            channel.summary,
            channel_key=summaries.ChannelKey(host=self.hosts[host_index], channel=channel.channel, run=run),
            job=Job(pid=1000 + device, rank=rank, name="llm", size=job_size),
            completed=replace(channel.summary.completed, kernels=kernels.tobytes()),
        )
        memberships = (
            fleet.TeamMembership("job:llm", origin="job", rank=rank, size=job_size),
            fleet.TeamMembership(
                f"job:llm/tensor-{host_index}", origin="group", rank=device, size=DEVICES_PER_HOST
            ),
            fleet.TeamMembership(
                f"job:llm/data-{device}", origin="group", rank=host_index, size=len(self.hosts)
            ),
        )
        return replace(channel, summary=summary, memberships=memberships)
