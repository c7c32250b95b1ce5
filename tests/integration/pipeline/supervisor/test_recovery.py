"""A run recovers from kills, hangs and crash loops of its child processes."""

import contextlib
import os
import random

import pytest

import tasktap

from support.captures import CaptureBuilder
from support.cli_processes import (
    SubscriptionDigest,
    get_process_status,
    list_session_pids,
    run_baseline,
    run_tasktap,
    start_supervisor,
    strip_log,
    wait_until,
)
from support.fault_injection import (
    SubscriberThread,
    assert_losses_accounted,
    assert_matches_baseline,
    count_logged_tasks,
    force_child_restart,
    get_capture_baseline,
    kill_until_failed,
    list_restarts,
    make_live_source,
    make_observer_arguments,
    make_preload_hook_environment,
    read_observer_log,
    start_run_with_subscriber,
    stop_run_and_get_digest,
    suspend_child,
)

LIVE_SOURCE = make_live_source(devices=2, rate=20_000)
CHANNELS = (1, 2)


def write_small_capture(directory, devices=1):
    capture = CaptureBuilder()
    for device in range(devices):
        for task in range(1, 301):
            capture.add_launch(1, task, 10 * task, f"kernel_{task}", device=device)
            capture.add_task_records(1, task, 10 * task + 1, device=device)
    return capture.write(directory, slice_bytes=12_800)


@contextlib.contextmanager
def block_capture_slice(capture):
    """Replace one of device 0's slice files with a FIFO, so that opening it blocks."""
    path = next(capture.glob("device_0/data/stars_soc.data.0.slice_1"))
    original_path = path.rename(capture / "original_slice")
    path.with_name(f"{path.name}.done").unlink(missing_ok=True)  # Otherwise it is skipped as truncated.
    os.mkfifo(path)
    yield
    original_path.replace(path)


@pytest.mark.parametrize("speed_arguments", [[], ["--speed=1", "--batch-ms=10"]], ids=["unpaced", "paced"])
def test_capture_with_killed_children_matches_baseline(
    run_directory, mixed_workload_capture, tmp_path, speed_arguments
):
    expected = get_capture_baseline(mixed_workload_capture)
    assert dict(expected.task_counts) == dict.fromkeys((1, 2, 3, 4), 150_000)
    processes_to_kill = ["producer-0", "worker-0", "worker-1", "observer-0"] * 4
    random.Random(len(speed_arguments)).shuffle(processes_to_kill)
    observer_arguments, options = make_observer_arguments(tmp_path, "LoggingObserver")
    arguments = [mixed_workload_capture, "--wait-for=1", "--workers=2", *observer_arguments, *speed_arguments]
    digest = SubscriptionDigest()
    with start_supervisor(run_directory, *arguments, **options) as process:
        with tasktap.subscribe(run_directory) as events:
            for event in events:
                digest.add_event(event)
                if isinstance(event, tasktap.TaskBatch) and processes_to_kill:
                    force_child_restart(run_directory, processes_to_kill.pop())
        assert (process.wait(60), strip_log(process.stderr.read())) == (0, "")
    assert processes_to_kill == []
    assert digest.channel_digests == expected.channel_digests
    assert digest.get_events_of_type(tasktap.Gap) == []
    assert_losses_accounted(digest)
    assert count_logged_tasks(read_observer_log(tmp_path / "LoggingObserver")) == expected.task_counts
    assert read_observer_log(tmp_path / "LoggingObserver")[-1] == {"type": "end"}


def test_live_run_with_every_process_killed_matches_baseline(run_directory, tmp_path):
    observer_arguments, options = make_observer_arguments(tmp_path, "LoggingObserver")
    processes_to_kill = [
        "producer-0",
        "worker-0",
        "observer-0",
        "forkserver",
        "worker-0",
        "observer-0",
        "producer-0",
    ]
    with start_run_with_subscriber(run_directory, LIVE_SOURCE, *observer_arguments, **options) as (
        process,
        subscriber,
    ):
        for name in processes_to_kill:
            force_child_restart(run_directory, name)
            subscriber.wait_for_new_tasks(CHANNELS)
        channel_digests = subscriber.get_channel_digests()
        digest = stop_run_and_get_digest(process, subscriber)
    assert_matches_baseline(LIVE_SOURCE, channel_digests, digest)
    assert [name for name, _ in list_restarts(digest)] == [
        name for name in processes_to_kill if name != "forkserver"
    ]
    assert list_restarts(digest)[0] == ("producer-0", "killed by signal 9")
    assert count_logged_tasks(read_observer_log(tmp_path / "LoggingObserver")) == digest.task_counts


def test_restart_succeeds_after_working_and_temporary_directories_are_deleted(run_directory, tmp_path):
    directory = tmp_path / ("long" * 30)
    directory.mkdir()
    options = {"cwd": directory, "env": os.environ | {"TMPDIR": str(directory)}}
    with start_run_with_subscriber(run_directory, LIVE_SOURCE, **options) as (process, subscriber):
        directory.rmdir()
        force_child_restart(run_directory, "worker-0")
        subscriber.wait_for_new_tasks(CHANNELS)
        assert_losses_accounted(stop_run_and_get_digest(process, subscriber))


def test_suspended_children_are_restarted_even_with_suspended_forkserver(run_directory, tmp_path):
    observer_arguments, options = make_observer_arguments(tmp_path, "LoggingObserver")
    names = ["producer-0", "worker-0", "observer-0"]
    with start_run_with_subscriber(
        run_directory, LIVE_SOURCE, "--hang-seconds=1", *observer_arguments, **options
    ) as (process, subscriber):
        suspended_pids = [suspend_child(run_directory, name) for name in names]
        wait_until(lambda: {(name, "no answer for 1 s") for name in names} <= set(list_restarts(subscriber)))
        subscriber.wait_for_new_tasks(CHANNELS)
        suspended_pids += [
            suspend_child(run_directory, "forkserver"),
            force_child_restart(run_directory, "worker-0"),
        ]
        subscriber.wait_for_new_tasks(CHANNELS)
        assert not set(suspended_pids) & set(list_session_pids(process))
        channel_digests = subscriber.get_channel_digests()
        digest = stop_run_and_get_digest(process, subscriber)
    assert_matches_baseline(LIVE_SOURCE, channel_digests, digest)
    assert count_logged_tasks(read_observer_log(tmp_path / "LoggingObserver")) == digest.task_counts


def test_producer_blocked_in_read_is_restarted_without_loss(run_directory, tmp_path):
    capture = write_small_capture(tmp_path)
    expected = run_baseline(run_directory, capture)
    with start_supervisor(run_directory, capture, "--wait-for=1", "--hang-seconds=2") as process:
        with block_capture_slice(capture):
            subscriber = SubscriberThread(run_directory)
            wait_until(lambda: list_restarts(subscriber))
        digest = subscriber.wait_for_digest()
        assert process.wait(60) == 0
    assert list_restarts(digest)[0] == ("producer-0", "no answer for 2 s")
    assert (digest.task_counts, digest.channel_digests) == ({1: 300}, expected.channel_digests)


def test_capture_device_that_always_blocks_fails_without_affecting_others(run_directory, tmp_path):
    capture = write_small_capture(tmp_path, devices=3)
    with (
        start_supervisor(run_directory, capture, "--wait-for=1", "--hang-seconds=1") as process,
        block_capture_slice(capture),
    ):
        digest = SubscriberThread(run_directory).wait_for_digest()
        assert process.wait(60) == 1
        error = "producer-0 is in a crash loop: no answer for 1 s"
        assert strip_log(process.stderr.read()) == f"tasktap: device 0 of {capture.name}: {error}\n"
    outcome_by_device = {
        event.device: (event.tasks, event.error) for event in digest.get_events_of_type(tasktap.ChannelClosed)
    }
    assert outcome_by_device == {0: (0, error), 1: (300, None), 2: (300, None)}


def test_export_with_crash_looping_producer_fails_and_writes_nothing(tmp_path):
    capture = write_small_capture(tmp_path)
    output_path = tmp_path / "out" / "tasks.csv"
    output_path.parent.mkdir()
    with block_capture_slice(capture):
        result = run_tasktap("export", capture, "-o", output_path, "--hang-seconds=1")
    assert (result.returncode, result.stderr.count("\n"), list(output_path.parent.iterdir())) == (1, 1, [])
    assert "producer-0 is in a crash loop: no answer for 1 s" in result.stderr


def test_crash_looping_worker_is_marked_failed_and_loses_its_channel(run_directory):
    idle_source = make_live_source(devices=1, rate=1, options="streams=2048")  # Its first task takes minutes.
    with start_run_with_subscriber(
        run_directory, make_live_source(1, 10_000), idle_source, "--workers=2"
    ) as (process, subscriber):
        wait_until(lambda: len(subscriber.get_events_of_type(tasktap.ChannelOpened)) == 2)
        name = tasktap.status(run_directory).channels[1].worker
        kill_until_failed(run_directory, name)
        (failure,) = wait_until(lambda: subscriber.get_events_of_type(tasktap.ProcessFailed))
        assert (failure.process, failure.role) == (name, "worker")
        assert name not in {channel.worker for channel in tasktap.status(run_directory).channels}
        subscriber.wait_for_new_tasks([1])
        assert_losses_accounted(stop_run_and_get_digest(process, subscriber))


def test_crash_looping_observer_backs_off_and_fails_while_run_continues(run_directory, tmp_path):
    observer_arguments, options = make_observer_arguments(tmp_path, "CrashingObserver")
    with start_run_with_subscriber(run_directory, LIVE_SOURCE, *observer_arguments, **options) as (
        process,
        subscriber,
    ):
        failure = wait_until(lambda: subscriber.get_events_of_type(tasktap.ProcessFailed))[0]
        observer_status = get_process_status(run_directory, "observer-0")
        assert (observer_status.state, observer_status.last_failure) == ("failed", "exit status 3")
        subscriber.wait_for_new_tasks(CHANNELS)
        channel_digests = subscriber.get_channel_digests()
        process.terminate()
        assert process.wait(60) == 1
        assert strip_log(process.stderr.read()) == "tasktap: observer-0 is in a crash loop: exit status 3\n"
    assert_matches_baseline(LIVE_SOURCE, channel_digests, subscriber.wait_for_digest())
    restart_times_ns = [
        event.time_ns
        for event in subscriber.get_events_of_type(tasktap.ProcessRestarted)
        if event.time_ns < failure.time_ns
    ]
    assert restart_times_ns[-1] - restart_times_ns[-2] >= 400_000_000  # CPU load can only lengthen the delay.


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("raise MemoryError('out of memory')", "cannot load the kernels: MemoryError: out of memory"),
        ("raise ImportError('no llvmlite')", "cannot load the kernels: ImportError: no llvmlite"),
        ("os._exit(1)", "the forkserver died"),
    ],
)
def test_forkserver_preload_failure_prints_one_error_line(run_directory, tmp_path, statement, reason):
    result = run_tasktap(
        "run", LIVE_SOURCE, "--dir", run_directory, env=make_preload_hook_environment(tmp_path, statement)
    )
    assert result.returncode == 1
    assert strip_log(result.stderr) in [
        f"tasktap: {name} could not start: {reason}\n" for name in ("producer-0", "worker-0", "watcher")
    ]


def test_observer_import_failure_prints_one_error_line(run_directory):
    result = run_tasktap("run", LIVE_SOURCE, "--dir", run_directory, "--observer=nowhere:Nothing")
    reason = "cannot load nowhere:Nothing: No module named 'nowhere'"
    assert (result.returncode, strip_log(result.stderr)) == (
        1,
        f"tasktap: observer-0 could not start: {reason}\n",
    )
