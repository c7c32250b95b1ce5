"""Scaling the worker pool under load, and the four events that report it."""

import os
import resource
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import tasktap

from support.cli_processes import (
    SubscriptionDigest,
    get_process_status,
    run_tasktap,
    start_supervisor,
    wait_until,
)
from support.fault_injection import (
    assert_losses_accounted,
    assert_matches_baseline,
    count_file_descriptors,
    get_capture_baseline,
    make_live_source,
    make_observer_arguments,
    read_observer_log,
    start_run_with_subscriber,
    stop_run_and_get_digest,
    suspend_child,
)

LIVE_SOURCE = make_live_source(devices=4, rate=40_000)
CHANNELS = (1, 2, 3, 4)


def list_worker_loads(directory):
    """Return each worker's number of open channels, in ascending order."""
    status = tasktap.status(directory)
    channel_count_by_worker = Counter(
        channel.worker for channel in status.channels if channel.state == "open"
    )
    return sorted(
        channel_count_by_worker[process.name] for process in status.processes if process.role == "worker"
    )


def test_scale_balances_live_channels_and_matches_baseline(run_directory):
    with start_run_with_subscriber(run_directory, LIVE_SOURCE) as (process, subscriber):
        assert run_tasktap("scale", 2, "--dir", run_directory).returncode == 0
        for worker_count, expected_loads in [
            (2, [2, 2]),
            (3, [1, 1, 2]),
            (1, [4]),
            (5, [0, 1, 1, 1, 1]),
            (2, [2, 2]),
        ]:
            tasktap.scale(worker_count, run_directory)
            assert list_worker_loads(run_directory) == expected_loads
            subscriber.wait_for_new_tasks(CHANNELS)
        channel_digests = subscriber.get_channel_digests()
        digest = stop_run_and_get_digest(process, subscriber)
    assert_matches_baseline(LIVE_SOURCE, channel_digests, digest)
    assert [event.delta for event in digest.get_events_of_type(tasktap.ScaleUp)] == [1, 1, 4]
    assert len(digest.get_events_of_type(tasktap.ScaleDown)) == 5
    assert digest.get_events_of_type(tasktap.ProcessRestarted) == []


def test_scale_during_capture_matches_baseline(run_directory, mixed_workload_capture):
    expected = get_capture_baseline(mixed_workload_capture)
    worker_counts = [3, 1, 4, 2, 1, 3]
    digest = SubscriptionDigest()
    with (
        start_supervisor(run_directory, mixed_workload_capture, "--wait-for=1"),
        tasktap.subscribe(run_directory) as events,
    ):
        for event in events:
            digest.add_event(event)
            if (
                isinstance(event, tasktap.TaskBatch)
                and worker_counts
                and tasktap.status(run_directory).state == "running"
            ):
                try:
                    tasktap.scale(worker_counts.pop(), run_directory)
                except tasktap.TasktapError as error:
                    worker_counts.clear()
                    digest.other_events.append(error)
    assert digest.channel_digests == expected.channel_digests
    assert {str(error) for error in digest.get_events_of_type(tasktap.TasktapError)} <= {"the run is ending"}
    assert_losses_accounted(digest)


@pytest.mark.parametrize(
    "killed_process", ["worker-0", "worker-1", "producer-0"], ids=["target", "source", "producer"]
)
def test_kill_during_migration_matches_baseline(run_directory, killed_process):
    arguments = [LIVE_SOURCE, "--workers=2", "--hang-seconds=3600"]
    with (
        start_run_with_subscriber(run_directory, *arguments) as (process, subscriber),
        ThreadPoolExecutor(1) as executor,
    ):
        source_worker_pid = suspend_child(run_directory, "worker-1")  # This blocks the migration.
        scale_future = executor.submit(tasktap.scale, 1, run_directory)
        wait_until(lambda: get_process_status(run_directory, "worker-1").state == "stopping")
        with pytest.raises(tasktap.TasktapError, match="the previous scale request has not finished"):
            tasktap.scale(3, run_directory)
        os.kill(get_process_status(run_directory, killed_process).pid, signal.SIGKILL)
        if killed_process != "worker-1":
            os.kill(source_worker_pid, signal.SIGCONT)
        assert (scale_future.exception() is not None) == (killed_process == "worker-1")
        assert list_worker_loads(run_directory) == [4]
        subscriber.wait_for_new_tasks(CHANNELS)
        channel_digests = subscriber.get_channel_digests()
        assert_matches_baseline(LIVE_SOURCE, channel_digests, stop_run_and_get_digest(process, subscriber))


def test_scale_events_reach_every_observer_in_order(run_directory, tmp_path):
    observer_arguments, options = make_observer_arguments(
        tmp_path, "LoggingObserver", "SecondLoggingObserver"
    )
    start_ns = time.time_ns()
    with start_run_with_subscriber(
        run_directory, LIVE_SOURCE, "--hang-seconds=2", *observer_arguments, **options
    ) as (process, subscriber):
        tasktap.scale(3, run_directory)
        tasktap.scale(2, run_directory)

        suspend_child(run_directory, "worker-1")
        with pytest.raises(tasktap.TasktapError, match="worker-1 did not hand over its channels"):
            tasktap.scale(1, run_directory)

        # Leave enough descriptors for a request, but too few for 39 workers.
        _, hard_limit = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(
            process.pid, resource.RLIMIT_NOFILE, (count_file_descriptors(process.pid) + 8, hard_limit)
        )
        with pytest.raises(tasktap.TasktapError, match="could not start: Too many open files"):
            tasktap.scale(40, run_directory)
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

        subscriber.wait_for_new_tasks(CHANNELS)
        channel_digests = subscriber.get_channel_digests()
        digest = stop_run_and_get_digest(process, subscriber)
    assert_matches_baseline(LIVE_SOURCE, channel_digests, digest)

    entries, second_entries = (
        [entry for entry in read_observer_log(tmp_path / name) if entry["type"].startswith("scale")]
        for name in ("LoggingObserver", "SecondLoggingObserver")
    )
    assert entries == second_entries
    times_ns = [entry.pop("time_ns") for entry in entries]
    assert [start_ns, *times_ns] == sorted([start_ns, *times_ns])
    assert times_ns == [
        event.time_ns for event in digest.other_events if type(event).__name__.startswith("Scale")
    ]
    assert {tuple(map(entry.pop, ("group", "host", "run"))) for entry in entries} == {("workers", "", "")}
    assert entries == [
        {"type": "scale_up", "delta": 2},
        {"type": "scale_down", "member": "worker-2", "expected_removal_ns": times_ns[1] + 2 * 10**9},
        {"type": "scale_down", "member": "worker-1", "expected_removal_ns": times_ns[2] + 2 * 10**9},
        {
            "type": "scale_down_failed",
            "reason": "worker-1 did not hand over its channels (no answer for 2 s)",
        },
        {"type": "scale_up", "delta": 39},
        {
            "type": "scale_up_failed",
            "reason": "could not start",
            "error": "a new worker could not start: Too many open files",
            "resource": "synthetic",
            "resource_type": "synthetic",
        },
    ]


def test_scale_out_of_range_is_refused_with_event(run_directory):
    with start_run_with_subscriber(run_directory, LIVE_SOURCE) as (process, subscriber):
        for worker_count, reason in [
            (0, "there must be at least 1 worker, not 0"),
            (65, "there can be at most 64 workers, not 65"),
        ]:
            result = run_tasktap("scale", worker_count, "--dir", run_directory)
            assert (result.returncode, result.stderr) == (1, f"tasktap: {reason}\n")
        assert list_worker_loads(run_directory) == [4]
        digest = stop_run_and_get_digest(process, subscriber)
    assert [event.reason for event in digest.get_events_of_type(tasktap.ScaleUpFailed)] == ["limit reached"]
    assert len(digest.get_events_of_type(tasktap.ScaleDownFailed)) == 1
