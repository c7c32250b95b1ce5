"""A run that is stopped or killed publishes what it has read, and leaves no process or file."""

import signal
from collections import Counter
from pathlib import Path

import pytest

import tasktap

from support.cli_processes import (
    get_process_status,
    list_session_pids,
    run_baseline,
    run_tasktap,
    signal_child,
    start_supervisor,
    start_tasktap,
    strip_log,
    wait_until,
)
from support.fault_injection import (
    assert_losses_accounted,
    count_logged_tasks,
    force_child_restart,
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


@pytest.mark.parametrize("suspended_child", [None, "producer-0", "worker-0", "observer-0"])
def test_sigterm_with_suspended_child_publishes_all_read_tasks(run_directory, tmp_path, suspended_child):
    observer_arguments, options = make_observer_arguments(tmp_path, "LoggingObserver")
    with start_run_with_subscriber(
        run_directory, LIVE_SOURCE, "--hang-seconds=3600", *observer_arguments, **options
    ) as (process, subscriber):
        if suspended_child:
            suspend_child(run_directory, suspended_child)
        digest = stop_run_and_get_digest(process, subscriber)
        wait_until(lambda: not list_session_pids(process))
    assert_losses_accounted(digest)
    assert (digest.get_events_of_type(tasktap.Gap), run_directory.exists()) == ([], False)
    if suspended_child != "observer-0":
        logged_counts = count_logged_tasks(read_observer_log(tmp_path / "LoggingObserver"))
        assert Counter(logged_counts) == Counter(digest.task_counts)


def test_sigterm_ends_capture_despite_subscriber_backpressure(run_directory, mixed_workload_capture):
    with (
        start_supervisor(run_directory, mixed_workload_capture, "--wait-for=1") as process,
        tasktap.subscribe(run_directory),
    ):
        wait_until(lambda: any(channel.tasks for channel in tasktap.status(run_directory).channels))
        process.terminate()
        assert (process.wait(60), strip_log(process.stderr.read())) == (0, "")


def test_undrained_channel_at_stop_reports_gap_and_error(run_directory, tmp_path):
    flag_path = tmp_path / "flag"
    environment = make_preload_hook_environment(
        tmp_path, f"os.path.exists({str(flag_path)!r}) and __import__('signal').pause()"
    )
    with start_run_with_subscriber(run_directory, LIVE_SOURCE, "--hang-seconds=3600", env=environment) as (
        process,
        subscriber,
    ):
        flag_path.touch()
        force_child_restart(run_directory, "forkserver")
        suspend_child(run_directory, "worker-0")
        wait_until(
            lambda: all(channel.ledgers[1].pending for channel in tasktap.status(run_directory).channels)
        )
        process.terminate()
        assert process.wait(60) == 1
        assert "the channel did not drain within 3 s of the stop request" in process.stderr.read()
    digest = subscriber.wait_for_digest()
    assert_losses_accounted(digest)
    ring_gaps = [gap for gap in digest.get_events_of_type(tasktap.Gap) if gap.stage == "ring"]
    assert {gap.channel for gap in ring_gaps} == set(CHANNELS)


def test_sigkill_of_supervisor_leaves_no_process_or_file(run_directory, tmp_path):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    observer_arguments, options = make_observer_arguments(tmp_path, "LoggingObserver")
    options["env"]["TMPDIR"] = str(temporary_directory)
    with start_run_with_subscriber(run_directory, LIVE_SOURCE, *observer_arguments, **options) as (
        process,
        subscriber,
    ):
        memory_maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in list_session_pids(process))
        assert "/memfd:tasktap-channel-1" in memory_maps  # A memfd is freed when its last process exits.
        assert "/dev/shm" not in memory_maps
        for name in ("producer-0", "worker-0", "forkserver"):
            suspend_child(run_directory, name)
        process.kill()
        wait_until(lambda: not list_session_pids(process))
        assert strip_log(process.stderr.read()) == ""
    assert isinstance(wait_until(lambda: subscriber.error), tasktap.RunLost)
    assert list(temporary_directory.iterdir()) == []
    assert run_baseline(run_directory, "synthetic:tasks=100").task_counts == {1: 100}


def test_sigkill_of_supervisor_ends_loading_forkserver(run_directory, tmp_path):
    flag_path = tmp_path / "flag"
    environment = make_preload_hook_environment(
        tmp_path, f"open({str(flag_path)!r}, 'w'); __import__('signal').pause()"
    )
    with start_supervisor(run_directory, LIVE_SOURCE, "--hang-seconds=3600", env=environment) as process:
        wait_until(flag_path.exists)
        process.kill()
        wait_until(lambda: not list_session_pids(process))


@pytest.mark.parametrize("process_count", [2, 3, 5])
def test_sigkill_of_supervisor_during_startup_leaves_no_process(run_directory, process_count):
    with start_tasktap("run", LIVE_SOURCE, "--dir", run_directory, "--workers=4") as process:
        wait_until(lambda: len(list_session_pids(process)) >= process_count)
        process.kill()
        wait_until(lambda: not list_session_pids(process))


def test_second_supervisor_is_refused_without_affecting_first(run_directory):
    with start_run_with_subscriber(run_directory, LIVE_SOURCE) as (process, subscriber):
        result = run_tasktap("run", LIVE_SOURCE, "--dir", run_directory)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert f"a supervisor is already running in {run_directory}" in result.stderr
        assert get_process_status(run_directory, "supervisor").pid == process.pid
        # A service manager signals every process, but only the supervisor may react.
        signal_child(run_directory, "worker-0", signal.SIGTERM)
        subscriber.wait_for_new_tasks(CHANNELS)
        assert list_restarts(stop_run_and_get_digest(process, subscriber)) == []
