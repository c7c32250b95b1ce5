"""Measure the CPU time, memory and traffic of a fleet, with a real nats-server on loopback.

fleet_overhead.py view [HOSTS]    one `top --nats` pinned to one core, with a straggler among the hosts
fleet_overhead.py bridge [RATE]   a bridge with and without `--nats-tasks`, at RATE tasks per second
"""

import asyncio
import os
import pty
import re
import sys
import tempfile
import termios
import time
from dataclasses import dataclass
from pathlib import Path

import nats

sys.path.insert(0, str(Path(__file__).parents[1]))
import tasktap
from tasktap.scripts.bench.processes import get_cpu_seconds

from support.cli_processes import get_process_status, get_pss_kb, start_supervisor, start_tasktap
from support.fleet import FleetEventCollector, LossyTcpProxy, NatsServerProcess
from support.synthetic_fleet import SyntheticFleet

VIEW_WARM_UP_SECONDS = 10
STRAGGLER_START_SECONDS = 35
MAX_VIEW_SECONDS = 100
STRAGGLER_DEVICE = 5
MESSAGES_PER_SCREEN_READ = 10
SCREEN_OVERLAP_CHARACTERS = 200  # Retained from the previous read, because a match can span two reads.
ANSI_ESCAPE_PATTERN = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
STRAGGLER_PATTERN = re.compile(r"straggler: device (\d+) on (\S+) ")

BRIDGE_SECONDS = 15
# A run sends one summary a second. The bridge is sampled at these counts, to exclude startup and shutdown.
SAMPLED_SUMMARY_COUNTS = (3, BRIDGE_SECONDS - 1)


@dataclass(frozen=True, kw_only=True)
class BridgeSample:
    """Cumulative counters and the bridge's memory at one instant."""

    monotonic_seconds: float
    bridge_cpu_seconds: float
    reader_cpu_seconds: float
    sent_bytes: int
    task_count: int
    bridge_pss_mb: int


def read_terminal_text(master_fd):
    """Return the pending output of the non-blocking `master_fd`, without escape sequences."""
    try:
        output = os.read(master_fd, 1 << 20)
    except BlockingIOError:
        return ""
    return ANSI_ESCAPE_PATTERN.sub("", output.decode(errors="replace"))


async def publish_until_straggler_shown(server, top_pid, master_fd, host_count):
    """Publish one summary per host per second until `top` shows the straggler, then print the results."""
    fleet = SyntheticFleet([f"node-{index:05}" for index in range(host_count)])
    straggler_host_index = host_count * 2 // 3
    warm_up_message_count = VIEW_WARM_UP_SECONDS * host_count
    screen_text = ""
    sent_bytes = 0
    start_time = time.monotonic()
    async with await nats.connect(server.url) as client:
        for message_index in range(MAX_VIEW_SECONDS * host_count):
            if message_index == warm_up_message_count:
                measurement_start_time = time.monotonic()
                top_start_cpu_seconds = get_cpu_seconds(top_pid)
                server_start_cpu_seconds = get_cpu_seconds(server.process.pid)
                sent_bytes = 0
            if message_index == STRAGGLER_START_SECONDS * host_count:
                fleet.slow_host_and_device = (straggler_host_index, STRAGGLER_DEVICE)
            subject, payload = fleet.make_next_message(message_index % host_count)
            await client.publish(subject, payload)
            sent_bytes += len(payload)
            if message_index % MESSAGES_PER_SCREEN_READ == 0:
                await asyncio.sleep(max(start_time + message_index / host_count - time.monotonic(), 0))
                screen_text = screen_text[-SCREEN_OVERLAP_CHARACTERS:] + read_terminal_text(master_fd)
                if message_index >= warm_up_message_count:
                    assert "catching up" not in screen_text, "top lags behind the stream"
                straggler_match = STRAGGLER_PATTERN.search(screen_text)
                if straggler_match:
                    break

    seconds = time.monotonic() - measurement_start_time
    assert straggler_match, f"top showed no straggler within {MAX_VIEW_SECONDS} s"
    expected_straggler = (str(STRAGGLER_DEVICE), fleet.hosts[straggler_host_index])
    assert straggler_match.groups() == expected_straggler, straggler_match[0]

    summary_rate = (message_index - warm_up_message_count) / seconds
    host_kb_per_second = sent_bytes / seconds / host_count / 1e3
    top_cpu_fraction = (get_cpu_seconds(top_pid) - top_start_cpu_seconds) / seconds
    server_cpu_fraction = (get_cpu_seconds(server.process.pid) - server_start_cpu_seconds) / seconds
    detection_seconds = time.monotonic() - start_time - STRAGGLER_START_SECONDS
    print(f"{host_count:,} hosts, sent at {summary_rate:,.0f} summaries/s", end=" ")
    print(f"and {host_kb_per_second:.1f} kB/s each")
    print(f"view: {top_cpu_fraction:.0%} of a core, {get_pss_kb(top_pid) // 1000} MB")
    print(f"server: {server_cpu_fraction:.0%} of a core")
    print(f"{straggler_match[0]}was shown {detection_seconds:.0f} s after it slowed")


def measure_view(server, host_count=1000):
    server.add_stream("summaries", max_bytes=2**30)
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (50, 160))
    os.set_blocking(master_fd, False)
    cpu_affinity = {max(os.sched_getaffinity(0))}
    with start_tasktap(
        "top",
        "--nats",
        server.url,
        stdin=slave_fd,
        stdout=slave_fd,
        stderr=slave_fd,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: os.sched_setaffinity(0, cpu_affinity),
    ) as top_process:
        asyncio.run(publish_until_straggler_shown(server, top_process.pid, master_fd, host_count))


def sample_bridge(run_directory, proxy, task_count):
    bridge_pid = get_process_status(run_directory, "bridge").pid
    return BridgeSample(
        monotonic_seconds=time.monotonic(),
        bridge_cpu_seconds=get_cpu_seconds(bridge_pid),
        reader_cpu_seconds=time.process_time(),
        sent_bytes=proxy.bytes_sent,
        task_count=task_count,
        bridge_pss_mb=get_pss_kb(bridge_pid) // 1000,
    )


def measure_bridge_run(server, run_directory, source, run_options):
    collector = FleetEventCollector()
    task_count = 0
    samples = []
    with (
        LossyTcpProxy(server) as proxy,
        tasktap.subscribe(server.url) as events,
        start_supervisor(run_directory, source, "--nats", proxy.url, *run_options),
    ):
        for event in events:
            if isinstance(event, tasktap.TaskBatch):
                task_count += len(event)
                continue
            collector.add_event(event)
            if (
                isinstance(event, tasktap.HostSummary)
                and len(collector.summaries[event.run]) in SAMPLED_SUMMARY_COUNTS
            ):
                samples.append(sample_bridge(run_directory, proxy, task_count))
            if collector.states:
                break

    first, last = samples
    seconds = last.monotonic_seconds - first.monotonic_seconds
    bridge_cpu_fraction = (last.bridge_cpu_seconds - first.bridge_cpu_seconds) / seconds
    reader_cpu_fraction = (last.reader_cpu_seconds - first.reader_cpu_seconds) / seconds
    bytes_per_second = (last.sent_bytes - first.sent_bytes) / seconds
    tasks_per_second = (last.task_count - first.task_count) / seconds
    print(
        f"{run_options}: {bytes_per_second / 1e3:,.1f} kB/s, "
        f"bridge {bridge_cpu_fraction:.1%} of a core and {last.bridge_pss_mb} MB; "
        f"{tasks_per_second / 1e6:.2f} M tasks/s read on {reader_cpu_fraction:.0%} of a core; "
        f"{task_count:,} tasks, {len(collector.gaps)} gaps",
        flush=True,
    )


def measure_bridge(server, run_directory, tasks_per_second=1_000_000):
    source = f"synthetic:devices=8,rate={2 * tasks_per_second},seconds={BRIDGE_SECONDS}"
    for run_options in ([], ["--nats-tasks"]):
        measure_bridge_run(server, run_directory, source, run_options)


def main():
    with tempfile.TemporaryDirectory() as directory, NatsServerProcess(Path(directory)) as server:
        match sys.argv[1:]:
            case ["view", *arguments]:
                measure_view(server, *map(int, arguments))
            case ["bridge", *arguments]:
                measure_bridge(server, Path(directory, "run"), *map(int, arguments))
            case _:
                sys.exit(__doc__)


if __name__ == "__main__":
    main()
