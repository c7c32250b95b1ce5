"""Measure how a fleet reader's CPU time grows with the number of hosts. No NATS server is used.

fleet_scaling.py [HOSTS]...    by default 2000 and 20000
"""

import contextlib
import gc
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tasktap import HostChanged, Job, Stall, StallResolved
from tasktap.client.fleet.consumer import StreamMessage, StreamProgress
from tasktap.client.fleet.decoder import FleetMessageDecoder
from tasktap.client.fleet.event_filter import FleetEventFilter
from tasktap.diagnosis.channel_state import ChannelState
from tasktap.nats.codec import PayloadCodec
from tasktap.schemas import wire
from tasktap.schemas.fleet import ChannelSummary, HostSummaryMessage, TeamMembership
from tasktap.schemas.summaries import (
    SECOND_NS,
    ActivitySummary,
    ChannelKey,
    CompletedTaskStats,
    OpenTask,
    TaskRef,
    Thresholds,
)
from tasktap.scripts.top.fleet_model import FleetTopModel
from tasktap.scripts.top.fleet_tables import render_plain_frame

from support.batches import EPOCH_NS
from support.fleet_messages import RUN_ID, make_final_message, make_message, make_summary_message

HOSTS_PER_JOB = 4  # Each host has one device.
STALL_SECOND = 5
EXIT_SECOND = 8
END_SECOND = 11


def make_host_summary(host_index, second):
    """Return a host's summary. Rank 0 of each job hangs at `STALL_SECOND` and exits at `EXIT_SECOND`."""
    job = Job(
        pid=1, rank=host_index % HOSTS_PER_JOB, name=f"job-{host_index // HOSTS_PER_JOB}", size=HOSTS_PER_JOB
    )
    if job.rank == 0 and second >= EXIT_SECOND:
        return HostSummaryMessage(thresholds=Thresholds(), uptime_ns=0)
    open_tasks = ()
    if job.rank == 0 and second >= STALL_SECOND:
        task_ref = TaskRef(stream=0, task=0, name="kernel", kernel="", start_ns=0)
        open_tasks = (OpenTask(ref=task_ref, role="work", age_ns=1000 * SECOND_NS),)
    channel_key = ChannelKey(host=f"host-{host_index}", channel=1, run=RUN_ID)
    summary = ActivitySummary(
        channel_key=channel_key,
        device=0,
        source="test",
        job=job,
        span_ns=SECOND_NS,
        completed=CompletedTaskStats(task_count=1),
        open_tasks=open_tasks,
    )
    channel_state = ChannelState(summary=summary, last_received_ns=0, baseline_rotated_ns=0)
    channel = ChannelSummary(
        summary=summary,
        memberships=(
            TeamMembership(team=f"job:{job.name}", origin="job", rank=job.rank, size=HOSTS_PER_JOB),
        ),
        busy_ns=0,
        compute_ns=0,
        collectives=1,
        lost=0,
        kernels=b"",
        buckets=b"",
        baseline=wire.encode(channel_state.export_baseline()),
    )
    return HostSummaryMessage(thresholds=Thresholds(), uptime_ns=0, channels=[channel])


@contextlib.contextmanager
def measure_cpu_time(label, host_count):
    gc.collect()
    start_cpu_seconds = time.process_time()
    yield
    seconds = time.process_time() - start_cpu_seconds
    print(f"{host_count:>7,} hosts, {label}: {seconds:.2f} s, {seconds / host_count * 1e6:.0f} us a host")


def measure_reader(host_count):
    decoder = FleetMessageDecoder(FleetEventFilter(), ["events", "summaries"], {})
    codec = PayloadCodec()
    hosts = [f"host-{host_index}" for host_index in range(host_count)]

    def make_stream_messages(stream_kind, second, messages):
        return [
            StreamMessage(
                stream_kind=stream_kind,
                sequence=1,
                timestamp_ns=EPOCH_NS + second * SECOND_NS,
                subject=subject,
                data=data,
            )
            for subject, data in messages
        ]

    def generate_summary_updates(seconds):
        for second in seconds:
            messages = (
                make_message(
                    "summaries", host, second, codec.encode_payload(make_host_summary(host_index, second))
                )
                for host_index, host in enumerate(hosts)
            )
            yield from make_stream_messages("summaries", second, messages)
        yield StreamProgress(
            stream_kind="summaries", sequence=1, timestamp_ns=EPOCH_NS + seconds.stop * SECOND_NS
        )

    def decode_and_count_events(label, updates, event_type):
        """Time the decoding of `updates`, and return the number of `event_type` events produced."""
        updates = list(updates)  # Generate the messages before the measurement starts.
        with measure_cpu_time(label, host_count):
            return sum(
                isinstance(event, event_type) for update in updates for event in decoder.decode_update(update)
            )

    job_count = host_count // HOSTS_PER_JOB
    assert (
        decode_and_count_events("5 s of summaries", generate_summary_updates(range(STALL_SECOND)), Stall) == 0
    )
    assert (
        decode_and_count_events(
            "every job stalls", generate_summary_updates(range(STALL_SECOND, EXIT_SECOND)), Stall
        )
        == job_count
    )
    with measure_cpu_time("a frame of top", host_count):
        top_model = FleetTopModel()
        top_model.add_event(decoder.host_registry.build_snapshot(0, ""))
        render_plain_frame(top_model)
    summaries = generate_summary_updates(range(EXIT_SECOND, END_SECOND))
    assert decode_and_count_events("a rank of every job exits", summaries, StallResolved) == job_count
    final_updates = make_stream_messages(
        "events", END_SECOND, (make_final_message(host, END_SECOND + 1) for host in hosts)
    )
    last_summaries = (make_summary_message(host, END_SECOND, is_last=True) for host in hosts)
    final_updates += make_stream_messages("summaries", END_SECOND, last_summaries)
    assert decode_and_count_events("every run ends", final_updates, HostChanged) == host_count


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["2000", "20000"]:
        measure_reader(int(argument))
