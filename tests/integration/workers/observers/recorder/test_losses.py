"""Unclean ends, full disks and several hosts, as readers and subscribers see them."""

import json
import os
import shutil
import signal
import time

import numpy as np
import pyarrow.parquet
import pytest

import tasktap
from tasktap.client.sequencer import HISTORY_OVERWRITTEN_REASON
from tasktap.recording.run_markers import lock_run_marker
from tasktap.schemas.recording import UNCLEAN_END_GAP
from tasktap.sources.planner import plan_source
from tasktap.sources.recordings.host_assignment import assign_recording_hosts
from tasktap.workers.observers.recorder import observer

from support.cli_processes import find_free_port_pair, run_tasktap, signal_child, start_supervisor, wait_until
from support.full_disk import limit_file_size, mount_small_disk
from support.metrics_client import http_get, scrape_metrics
from support.paths import FIXTURES_DIRECTORY
from support.recorder_harness import (
    RecorderHarness,
    get_task_numbers,
    make_numbered_rows,
    query_recording,
    replay_recording,
)

VERSION_1_RECORDING = FIXTURES_DIRECTORY / "recording-v1"
UNCLEAN_END_ROW = UNCLEAN_END_GAP.reason, 0, True


def query_gaps(directory):
    rows = query_recording(directory, "events", "type", "reason", "count", "lower_bound")
    return [row[1:] for row in rows if row[0] == "gap"]


def list_source_gaps(directory):
    return [(gap.reason, gap.count, gap.lower_bound) for gap in plan_source(str(directory)).gaps]


def add_tasks(feed, count):
    starts_ns = time.time_ns() + np.random.default_rng(0).integers(10, 1000, count).cumsum()
    feed.add(1, np.arange(count), "step", starts_ns, starts_ns + 5)


def test_run_killed_before_its_first_segment_is_a_gap_for_every_reader(run_directory, tmp_path):
    directory = tmp_path / "recording"
    with start_supervisor(run_directory, "feed", "--record", directory) as process:
        wait_until(lambda: tasktap.status(run_directory).state == "running")
        killed_run = tasktap.status(run_directory).run
        signal_child(run_directory, "recorder", signal.SIGSTOP)  # So that it cannot write the job.
        with tasktap.Feed(0, directory=run_directory, block=True) as feed:
            add_tasks(feed, 3)
        os.killpg(process.pid, signal.SIGKILL)
    assert wait_until(lambda: query_gaps(directory)) == [UNCLEAN_END_ROW]

    export = run_tasktap("export", directory, "--device=3", "-o", tmp_path / "tasks.csv")
    assert export.returncode == 0
    assert f"lost an unknown number of tasks at the source ({UNCLEAN_END_GAP.reason})" in export.stderr
    (loss,) = json.loads(run_tasktap("report", directory, "--json").stdout)["losses"]
    assert (loss["reason"], loss["count"], loss["lower_bound"]) == UNCLEAN_END_ROW
    assert UNCLEAN_END_GAP.reason in run_tasktap("report", directory).stdout

    next_run = RecorderHarness(directory, "b2")
    next_run.add_tasks(make_numbered_rows(0, 5))
    next_run.end_run()
    assert query_gaps(directory) == list_source_gaps(directory) == [UNCLEAN_END_ROW]
    assert (killed_run, "gap") in query_recording(directory, "events", "run", "type")
    with (
        start_supervisor(run_directory, directory, "--wait-for=1"),
        tasktap.subscribe(run_directory) as events,
    ):
        assert [event.reason for event in events if isinstance(event, tasktap.Gap)] == [
            UNCLEAN_END_GAP.reason
        ]


def test_live_run_and_clean_end_have_no_gap_even_while_the_recorder_is_dead(run_directory, tmp_path):
    directory = tmp_path / "recording"
    with start_supervisor(run_directory, "feed", "--record", directory) as process:
        wait_until(lambda: tasktap.status(run_directory).state == "running")
        with tasktap.Feed(0, directory=run_directory, block=True) as feed:
            add_tasks(feed, 3)
            wait_until(lambda: query_recording(directory, "tasks", "task"))
            recorder_pid = signal_child(run_directory, "recorder", signal.SIGSTOP)
            process.send_signal(signal.SIGSTOP)  # So that it cannot restart the recorder.
            os.kill(recorder_pid, signal.SIGKILL)
            export = run_tasktap("export", directory, "-o", "-")
            assert export.returncode == 0
            assert export.stderr == ""
            assert export.stdout.count("step") == 3
            assert query_gaps(directory) == []
            process.send_signal(signal.SIGCONT)
        wait_until(
            lambda: any(
                child.restarts and child.state == "running"
                for child in tasktap.status(run_directory).processes
            )
        )
        process.terminate()
        assert process.wait() == 0
    assert query_gaps(directory) == list_source_gaps(directory) == []
    assert {path.name for path in directory.iterdir()} == {
        ".lock",
        ".reserve",
        "events",
        "tasks",
        "tasktap-recording.json",
    }
    assert list_source_gaps(VERSION_1_RECORDING) == []


@pytest.mark.parametrize("has_pending_gap", [True, False])
def test_power_failure_gap_is_stored_once_by_next_run_and_evicted_by_size_limit(tmp_path, has_pending_gap):
    harness = RecorderHarness(tmp_path)
    lock_run_marker(tmp_path, harness.run).close()
    harness.simulate_kill()
    if not has_pending_gap:  # The disk was full.
        (tmp_path / ".a1.gap").unlink()
    assert list_source_gaps(tmp_path) == [UNCLEAN_END_ROW]
    for run in ("b2", "c3"):
        RecorderHarness(tmp_path, run).end_run()
        assert query_gaps(tmp_path) == list_source_gaps(tmp_path) == [UNCLEAN_END_ROW]
    harness = RecorderHarness(tmp_path, "d4", record_mb=1)
    for first_task in range(0, 75_000, 5000):
        harness.add_tasks(make_numbered_rows(first_task, 5000))
        harness.rotate_segment()
    harness.end_run()
    assert query_gaps(tmp_path) == list_source_gaps(tmp_path) == []


def test_run_whose_last_segment_cannot_be_written_leaves_a_gap(tmp_path):
    harness = RecorderHarness(tmp_path)
    harness.add_tasks(make_numbered_rows(0, 2))
    with limit_file_size(100):
        harness.end_run()
    assert list_source_gaps(tmp_path) == [UNCLEAN_END_ROW]


def test_full_disk_shows_in_gaps_metrics_and_health_and_each_task_counts_once(run_directory, tmp_path):
    port = find_free_port_pair()
    with (
        mount_small_disk(tmp_path / "disk", 1 << 20) as disk,
        start_supervisor(
            run_directory, "feed", "--record", disk.path / "recording", "--metrics", port
        ) as process,
        tasktap.subscribe(run_directory) as events,
    ):
        directory = disk.path / "recording"
        # A full disk during the recorder's startup would end the run.
        wait_until(lambda: tasktap.status(run_directory).state == "running")
        page = scrape_metrics(
            port, lambda page: page("healthy") and page("observer_up", observer="recorder") is not None
        )
        assert page("observer_up", observer="recorder") == 1
        assert page("gaps_total", stage="recorder") == 0
        disk.fill()
        with tasktap.Feed(0, directory=run_directory, block=True) as feed:
            add_tasks(feed, 1000)
            page = scrape_metrics(port, lambda page: page("tasks_lost_total", stage="recorder") == 1000)
            assert page("observer_up", observer="recorder") == 0
            assert page("healthy") == 0
            status, body = http_get(port, "/health")
            assert status == 503
            assert f"recorder: cannot write to {directory}: No space left on device" in body.decode()
            gap = next(event for event in events if isinstance(event, tasktap.Gap))
            reason = "the recording could not be written: No space left on device"
            assert gap == tasktap.Gap(
                channel=0, device=None, stage="recorder", reason=reason, count=1000, unit="tasks"
            )

            signal_child(run_directory, "recorder", signal.SIGKILL)
            scrape_metrics(port, lambda page: page("restarts_total", role="observer"))
            disk.free()
            add_tasks(feed, 7)
        page = scrape_metrics(port, lambda page: page("tasks_total") == 1007)
        assert page("tasks_lost_total") == 1000
        events.close()
        process.terminate()
        assert process.wait() == 0
        copied_directory = tmp_path / "copy"
        shutil.copytree(directory, copied_directory)
    assert query_gaps(copied_directory) == [(reason, 1000, False)]
    assert get_task_numbers(replay_recording(copied_directory)) == [(reason, 1000), *range(7)]
    assert list_source_gaps(copied_directory) == []


def test_lagging_recorder_reports_its_gaps_once_and_replays_them_as_source_gaps(tmp_path):
    harness = RecorderHarness(tmp_path)
    harness.add_tasks(make_numbered_rows(0, 2))
    harness.cursors[1].first += 40
    harness.recorder.on_gap(
        tasktap.Gap(
            channel=1, device=5, stage="subscriber", reason=HISTORY_OVERWRITTEN_REASON, count=40, unit="tasks"
        )
    )
    harness.recorder.on_gap(
        tasktap.Gap(
            channel=2,
            device=None,
            stage="subscriber",
            reason=HISTORY_OVERWRITTEN_REASON,
            count=0,
            unit="tasks",
            lower_bound=True,
        )
    )
    harness.recorder.on_gap(
        tasktap.Gap(channel=1, device=5, stage="ring", reason="ring full", count=6, unit="records")
    )
    harness.rotate_segment()
    harness.simulate_kill()
    restarted_harness = RecorderHarness(tmp_path, persistent_state=harness.recorder.context.persistent_state)
    restarted_harness.recorder.run_periodic_tasks()
    (report,) = restarted_harness.published_events
    assert report == tasktap.Gap(
        channel=0,
        device=None,
        stage="recorder",
        reason=HISTORY_OVERWRITTEN_REASON,
        count=40,
        unit="tasks",
        lower_bound=True,
    )
    restarted_harness.recorder.on_gap(report)
    restarted_harness.end_run()
    assert restarted_harness.published_events == [report]
    assert query_gaps(tmp_path) == [
        (HISTORY_OVERWRITTEN_REASON, 40, False),
        (HISTORY_OVERWRITTEN_REASON, 0, True),
        ("ring full", 6, False),
    ]
    assert plan_source(str(tmp_path)).gaps == (
        tasktap.Gap(
            channel=0,
            device=None,
            stage="source",
            reason=HISTORY_OVERWRITTEN_REASON,
            count=0,
            unit="tasks",
            lower_bound=True,
        ),
    )


def test_lost_tasks_beyond_retained_channel_limit_replay_as_gaps(tmp_path, monkeypatch):
    max_channels = 32
    monkeypatch.setattr(observer, "MAX_RETAINED_WHILE_FAILING", max_channels)
    harness = RecorderHarness(tmp_path)
    with limit_file_size(100):
        for channel in range(1, max_channels + 6):
            harness.add_tasks(make_numbered_rows(0, 1), channel=channel)
        harness.rotate_segment()
    harness.rotate_segment()
    source = plan_source(str(tmp_path))
    assert len(source.channels) == max_channels
    assert [gap.count for gap in source.gaps] == [5]
    harness.simulate_kill()


def test_recordings_of_several_hosts_have_distinct_devices(tmp_path, monkeypatch):
    traced_job = tasktap.Job(rank=8, size=16, rendezvous="r", host="node-c", has_local_device_number=True)
    for host in ("node-a", "node-b"):
        monkeypatch.setenv("NODE_NAME", host)
        harness = RecorderHarness(tmp_path / host)
        harness.add_tasks(make_numbered_rows(0, 1))
        harness.add_tasks(make_numbered_rows(0, 1), channel=2, job=traced_job)
        harness.end_run()

    def list_jobs(*directories):
        sources = assign_recording_hosts([plan_source(str(directory)) for directory in directories])
        return [plan.job for source in sources for plan in source.channels]

    assert list_jobs(tmp_path / "node-a") == [tasktap.Job(), traced_job]
    directories = tmp_path / "node-a", tmp_path / "node-b", VERSION_1_RECORDING
    expected_hosts = ["node-a", "node-c", "node-b", "node-c", *[str(VERSION_1_RECORDING)] * 2]
    assert [job.host for job in list_jobs(*directories)] == expected_hosts
    devices = json.loads(run_tasktap("report", *directories[:2], "--json").stdout)["devices"]
    assert [(device["host"], device["device"]) for device in devices] == [
        ("node-a", 5),
        ("node-b", 5),
        ("node-c", 5),
    ]


def test_directory_with_segments_of_both_releases_is_one_table(tmp_path):
    directory = tmp_path / "mixed"
    shutil.copytree(VERSION_1_RECORDING, directory)
    harness = RecorderHarness(directory, "b2")
    harness.add_tasks(make_numbered_rows(0, 4))
    harness.end_run()
    row_count = len(query_recording(VERSION_1_RECORDING, "tasks", "task")) + 4
    assert len(query_recording(directory, "tasks", "run", "task")) == row_count
    assert len(pyarrow.parquet.read_table(directory / "tasks")) == row_count
    for table in ("tasks", "events"):
        paths = (directory / table).iterdir()
        assert len({pyarrow.parquet.read_schema(path).remove_metadata() for path in paths}) == 1
