"""End-to-end accounting: ledgers balance, every loss is reported as a gap, and memory use is bounded."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import tasktap
from tasktap.schemas.limits import MIB
from tasktap.util.available_memory import get_available_memory_bytes

from support.captures import CaptureBuilder
from support.cli_processes import (
    SubscriptionDigest,
    get_process_status,
    run_tasktap,
    signal_child,
    start_supervisor,
    wait_until,
)
from support.fault_injection import (
    assert_losses_accounted,
    count_file_descriptors,
    generate_baseline_batches,
    make_live_source,
    start_run_with_subscriber,
    stop_run_and_get_digest,
    suspend_child,
)
from support.pipeline_harness import assert_ledgers_balanced

# Registrations precede their tasks, so a loss also affects the names of tasks for a short time afterwards.
RECOVERY_DELAY_NS = 500_000_000
# Column indexes in the result of `make_task_array`.
START_COLUMN = 0
END_COLUMN = 1
STREAM_COLUMN = 2
NAME_COLUMN = 4


def get_checked_ledgers(directory, channel=1):
    """Assert that all channels' ledgers balance, and return the (source, ring, assembler) of `channel`."""
    channel_statuses = tasktap.status(directory).channels
    for channel_status in channel_statuses:
        assert_ledgers_balanced(channel_status.ledgers)
    return channel_statuses[channel - 1].ledgers


def measure_private_mib(directory, name):
    """Return RssAnon + RssShmem of a process. Unlike PSS, other users of its libraries do not affect this."""
    # psutil does not report RssShmem.
    lines = Path(f"/proc/{get_process_status(directory, name).pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem"))) / 1024


def make_task_array(batch):
    """Return one row per task: start, end, stream, task id, name hash and kernel hash."""
    rows = batch.to_numpy()
    rows = rows[rows["subtask"] == tasktap.NO_SUBTASK]
    name_hashes = np.array([hash(name) for name in batch.names])
    numeric_columns = [rows[field] for field in ("start_ns", "end_ns", "stream", "task")]
    return np.column_stack([*numeric_columns, name_hashes[rows["name"]], name_hashes[rows["kernel"]]])


def assert_tasks_match_baseline(source, batches):
    """Assert that each known field of the tasks of channel 1 equals that of a fault-free run.

    Returns the tasks in the format of `make_task_array`.
    """
    time_columns = [START_COLUMN, END_COLUMN]
    actual = np.concatenate([make_task_array(batch) for batch in batches if batch.channel == 1])
    last_time_ns = actual[:, time_columns].max()
    baseline_arrays = []
    for batch in generate_baseline_batches(source, 0):
        baseline_arrays.append(make_task_array(batch))
        origin_ns = actual[0, START_COLUMN] - baseline_arrays[0][0, START_COLUMN]
        if baseline_arrays[-1][:, START_COLUMN].min() + origin_ns > last_time_ns:
            break
    baseline = np.concatenate(baseline_arrays)
    baseline[:, time_columns] += origin_ns

    def make_lookup_keys(tasks, time_column):
        return (tasks[:, time_column] - origin_ns) * 4096 + tasks[:, STREAM_COLUMN]

    for time_column in time_columns:
        timed_tasks = actual[actual[:, time_column] != tasktap.NO_TIME]
        baseline_keys = make_lookup_keys(baseline, time_column)
        order = baseline_keys.argsort()
        expected = baseline[
            order[np.searchsorted(baseline_keys[order], make_lookup_keys(timed_tasks, time_column))]
        ]
        assert ((timed_tasks == expected) | np.isin(timed_tasks, [tasktap.NO_TIME, hash("")])).all()
    return actual


def test_ledgers_balance_at_every_poll_under_load_and_kills(run_directory):
    source = make_live_source(devices=4, rate=200_000)
    with start_run_with_subscriber(
        run_directory, source, "--workers=2", "--batch-ms=5", "--kinds=compute"
    ) as (process, subscriber):
        for name in ["producer-0", "worker-0", "worker-1"] * 3:
            signal_child(run_directory, name, signal.SIGKILL)
            killed_ns = time.time_ns()
            wait_until(
                lambda killed_ns=killed_ns: (
                    get_checked_ledgers(run_directory) and subscriber.has_tasks_after(killed_ns, (1, 2, 3, 4))
                )
            )
        digest = stop_run_and_get_digest(process, subscriber)
    assert_losses_accounted(digest)
    assert all(
        closed_event.ledgers[2].filtered for closed_event in digest.get_events_of_type(tasktap.ChannelClosed)
    )


def test_full_ring_reports_exact_gap_and_affects_no_other_task_or_device(run_directory):
    fast_source = make_live_source(1, 300_000, "streams=2,graph=50,operators=true")
    slow_source = make_live_source(1, 10_000)
    arguments = [fast_source, slow_source, "--workers=2", "--hang-seconds=3600", "--history-mb=256"]
    with start_run_with_subscriber(run_directory, *arguments, keeps_batches=True) as (process, subscriber):
        wait_until(lambda: subscriber.has_tasks_after(0, (1, 2)))
        worker_pid = suspend_child(run_directory, tasktap.status(run_directory).channels[0].worker)
        # More than one wraparound of the task ids.
        wait_until(lambda: get_checked_ledgers(run_directory)[1].lost > 300_000)
        # The restarted producer must still report the dropped records.
        signal_child(run_directory, "producer-0", signal.SIGKILL)
        os.kill(worker_pid, signal.SIGCONT)
        resumed_ns = time.time_ns() + RECOVERY_DELAY_NS
        wait_until(
            lambda: get_checked_ledgers(run_directory) and subscriber.has_tasks_after(resumed_ns, (1, 2))
        )
        digest = stop_run_and_get_digest(process, subscriber)
    assert_losses_accounted(digest)
    ring_gaps = [gap for gap in digest.get_events_of_type(tasktap.Gap) if gap.stage == "ring"]
    assert {(gap.channel, gap.reason, gap.lower_bound) for gap in ring_gaps} == {(1, "ring full", False)}
    assert sum(gap.count for gap in ring_gaps) > 300_000
    tasks = assert_tasks_match_baseline(fast_source, subscriber.batches)
    assert hash("") not in tasks[-1000:, NAME_COLUMN]  # Names have recovered, including those of the graph.


def test_dropped_records_are_reported_when_producer_never_resumes(run_directory):
    source = make_live_source(1, 600_000, "streams=2")
    with start_run_with_subscriber(run_directory, source, "--hang-seconds=3600", "--history-mb=256") as (
        process,
        subscriber,
    ):
        worker_pid = suspend_child(run_directory, "worker-0")
        wait_until(lambda: get_checked_ledgers(run_directory)[1].lost)
        suspend_child(run_directory, "producer-0")
        os.kill(worker_pid, signal.SIGCONT)
        wait_until(lambda: not get_checked_ledgers(run_directory)[1].pending)
        digest = stop_run_and_get_digest(process, subscriber)
    assert_losses_accounted(digest)
    assert "ring full" in {gap.reason for gap in digest.get_events_of_type(tasktap.Gap)}


def test_device_buffer_overflow_reports_exact_gap_and_affects_no_other_task(run_directory):
    source = make_live_source(1, 100_000, "streams=2,graph=50,operators=true,subtasks=2,subtask_every=7")
    with start_run_with_subscriber(run_directory, source, "--hang-seconds=2.5", keeps_batches=True) as (
        process,
        subscriber,
    ):
        suspend_child(run_directory, "producer-0")  # For longer than the device's buffer lasts.
        (gap, *_) = wait_until(lambda: subscriber.get_events_of_type(tasktap.Gap))
        resumed_ns = time.time_ns() + RECOVERY_DELAY_NS
        wait_until(lambda: get_checked_ledgers(run_directory) and subscriber.has_tasks_after(resumed_ns, [1]))
        digest = stop_run_and_get_digest(process, subscriber)
    assert (gap.stage, gap.reason, gap.lower_bound) == ("source", "the device's buffer overflowed", False)
    assert_losses_accounted(digest)
    assert hash("") not in assert_tasks_match_baseline(source, subscriber.batches)[-1000:, NAME_COLUMN]


def test_full_task_table_publishes_evicted_tasks_and_reports_gap(run_directory, tmp_path):
    capture = CaptureBuilder()
    for number in range(150_000):
        capture.add_device_record(0, 1 + number % 10, 1 + number // 10, number)
    with (
        start_supervisor(run_directory, capture.write(tmp_path), "--wait-for=1"),
        tasktap.subscribe(run_directory) as events,
    ):
        received_events = list(events)
    assert_losses_accounted(digest := SubscriptionDigest(received_events))
    rows = np.concatenate(
        [event.to_numpy() for event in received_events if isinstance(event, tasktap.TaskBatch)]
    )
    assert (rows["status"] == tasktap.Status.UNFINISHED).all()
    assert ((rows["start_ns"] - rows["start_ns"][0]) // 1000 == np.arange(150_000)).all()
    assert (rows["task"] == 1 + np.arange(150_000) // 10).all()
    gaps = digest.get_events_of_type(tasktap.Gap)
    assert {(gap.stage, gap.reason, gap.unit) for gap in gaps} == {("assembler", "table full", "tasks")}
    assert 150_000 - 65_536 <= sum(gap.count for gap in gaps) < 150_000


def test_worker_memory_is_bounded_with_million_distinct_names(run_directory):
    source = make_live_source(1, 800_000, "names=2000000")
    with start_run_with_subscriber(
        run_directory, source, "--history-mb=16", "--hang-seconds=60", keeps_batches=True
    ) as (process, subscriber):
        name_hashes = set()
        memory_samples_mib = []

        def has_received_names(name_count):
            while subscriber.batches:
                name_hashes.update(map(hash, subscriber.batches.pop().names))
            return len(name_hashes) > name_count

        for name_count in (600_000, 1_000_000):
            wait_until(lambda: has_received_names(name_count), timeout_seconds=100)  # noqa: B023
            memory_samples_mib.append(measure_private_mib(run_directory, "worker-0"))
        # The history holds less than a second, so a busy host can overrun the subscriber.
        assert_losses_accounted(stop_run_and_get_digest(process, subscriber), may_fall_behind=True)
    assert memory_samples_mib[1] - memory_samples_mib[0] < 16, memory_samples_mib


def test_memory_and_descriptors_are_bounded_with_thousand_channels(run_directory, tmp_path):
    capture = CaptureBuilder()
    for task in range(1, 6):
        capture.add_launch(1, task, 10 * task, "kernel")
        capture.add_task_records(1, task, 10 * task + 1)
    capture_path = capture.write(tmp_path)
    digest = SubscriptionDigest()
    samples = []
    process_names = ("supervisor", "producer-0", "worker-0")
    with (
        start_supervisor(run_directory, *[capture_path] * 1000, "--wait-for=1"),
        tasktap.subscribe(run_directory) as events,
    ):
        for event in events:
            digest.add_event(event)
            if isinstance(event, tasktap.ChannelClosed) and event.channel in (400, 1000):
                pids = [get_process_status(run_directory, name).pid for name in process_names]
                samples.append(
                    [
                        [measure_private_mib(run_directory, name) for name in process_names],
                        list(map(count_file_descriptors, pids)),
                    ]
                )
    assert_losses_accounted(digest)
    assert digest.task_counts == dict.fromkeys(range(1, 1001), 5)
    memory_growth_mib, fd_growth = np.subtract(samples[1], samples[0])
    assert memory_growth_mib.max() < 8, samples
    assert fd_growth.max() < 10, samples


def test_run_with_insufficient_memory_fails_with_required_and_free_sizes(run_directory):
    if get_available_memory_bytes() > 64 * 1024 * MIB:
        pytest.skip("this host has enough memory for the maximum --history-mb")
    result = run_tasktap("run", "synthetic:devices=4", "--history-mb=65536", "--dir", run_directory)
    assert (result.returncode, result.stderr.count("\n"), run_directory.exists()) == (1, 1, False)
    assert "cannot reserve 65,568 MiB of shared memory for 4 channels: " in result.stderr
    assert " MiB are free; free some, raise the limit or lower --history-mb" in result.stderr
