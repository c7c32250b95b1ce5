"""Stalls and stragglers in live runs and in synthetic captures."""

import contextlib
import json
import signal
import time
from pathlib import Path

import pytest

import tasktap
from tasktap.feed.writer import Feed

from support.capture_diagnosis import diagnose_capture
from support.cli_processes import (
    find_free_port_pair,
    get_process_status,
    run_tasktap,
    signal_child,
    start_supervisor,
    strip_log,
    wait_until,
)
from support.metrics_client import scrape_metrics


def get_channel_health(directory):
    return [channel.verdict for channel in tasktap.status(directory).channels]


def read_next_event(events, *event_types):
    return next(event for event in events if isinstance(event, event_types))


def test_stall_is_reported_and_resolved_once_across_kills_and_not_during_declared_pause(run_directory):
    finding_types = tasktap.Stall, tasktap.StallResolved, tasktap.Straggler
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(
            start_supervisor(run_directory, "--stall-seconds=0.5", "--stall-trace-mb=0.1")
        )
        events = stack.enter_context(tasktap.subscribe(run_directory))
        feeds = [
            stack.enter_context(Feed(rank, directory=run_directory, rank=rank, block=True))
            for rank in range(3)
        ]
        group = {"kind": "communication", "group": "0", "group_size": 3}

        def run_step(task, entering_feeds=feeds):
            for feed in feeds:
                feed.add(0, task, "matmul", time.time_ns() - 1000, time.time_ns())
            for feed in entering_feeds:
                feed.register(1, task, "all_reduce", group_rank=feeds.index(feed), **group)
                feed.begin(1, task)
            if entering_feeds is feeds:
                for feed in feeds:
                    feed.end(1, task)
            for feed in feeds:
                feed.flush()

        with tasktap.subscribe(run_directory, snapshot_seconds=0.05) as snapshots:
            for task in range(12):
                run_step(task)
                read_next_event(snapshots, tasktap.Snapshot)
        assert feeds[1].expect_pause(600, "checkpoint")
        pause_event = read_next_event(events, tasktap.PauseExpected)
        assert pause_event.devices == (1,)
        assert pause_event.seconds == 600
        assert pause_event.reason == "checkpoint"
        run_step(12, [feeds[0], feeds[2]])
        wait_until(
            lambda: (
                {health.detail for health in get_channel_health(run_directory)} == {"a pause was declared"}
            )
        )
        assert run_tasktap("expect-pause", "--device=2", "--dir", run_directory).returncode == 0
        feeds[1].expect_pause(0)
        tasktap.expect_pause(0, directory=run_directory)
        pause_events = [read_next_event(events, tasktap.PauseExpected, *finding_types) for _ in range(3)]
        assert sorted(event.seconds for event in pause_events) == [0, 0, 600]

        stall = read_next_event(events, *finding_types)
        assert stall.cause == "never_entered"
        assert stall.device == 1
        assert stall.task == 12
        assert stall.name == "matmul"
        assert [peer.rank for peer in stall.waiting] == [0, 2]
        trace = Path(stall.trace)
        assert trace.parent == run_directory / "stalls"
        assert trace.stat().st_mode & 0o777 == 0o600
        assert b"matmul" in trace.read_bytes()

        killed_pid = signal_child(run_directory, "watcher", signal.SIGKILL)
        wait_until(lambda: get_process_status(run_directory, "watcher").pid not in (killed_pid, None))
        wait_until(
            lambda: [health.activity for health in get_channel_health(run_directory)] == ["stalled"] * 3
        )
        wait_until(lambda: stall.message in run_tasktap("status", "--dir", run_directory).stdout)
        signal_child(run_directory, "watcher", signal.SIGKILL)
        feeds[0].end(1, 12)
        feeds[2].end(1, 12)
        resolution = read_next_event(events, *finding_types)
        assert type(resolution) is tasktap.StallResolved
        assert resolution.id == stall.id

        feeds[0].register(0, 13, "matmul")
        feeds[0].begin(0, 13)
        second_stall = read_next_event(events, *finding_types)
        assert second_stall.cause == "stuck_task"
        assert second_stall.device == 0
        assert second_stall.task == 13
        assert second_stall.id == stall.id + 1
        run.terminate()
        assert [(event.id, event.outcome) for event in events if isinstance(event, finding_types)] == [
            (second_stall.id, "closed")
        ]
        assert run.wait() == 0
        assert strip_log(run.stderr.read()) == ""


def test_stall_trace_has_tasks_of_exited_rank_and_of_waiting_rank(run_directory):
    with (
        start_supervisor(run_directory, "--stall-seconds=0.5"),
        tasktap.subscribe(run_directory, snapshot_seconds=0.05) as events,
        Feed(0, directory=run_directory, rank=0, block=True) as waiting_feed,
    ):
        group = {"kind": "communication", "group": "0", "group_size": 2}
        with Feed(1, directory=run_directory, rank=1, block=True) as exiting_feed:
            for task in range(12):
                for rank, feed in enumerate([waiting_feed, exiting_feed]):
                    feed.add(0, task, f"matmul_of_rank_{rank}", time.time_ns() - 1000, time.time_ns())
                    feed.register(1, task, "all_reduce", group_rank=rank, **group)
                    feed.begin(1, task)
                    feed.end(1, task)
                    feed.flush()
                read_next_event(events, tasktap.Snapshot)
        waiting_feed.register(1, 12, "all_reduce", group_rank=0, **group)
        waiting_feed.begin(1, 12)
        waiting_feed.flush()
        stall = read_next_event(events, tasktap.Stall)
        assert (stall.cause, stall.device) == ("exited", 1)
        trace = Path(stall.trace).read_bytes()
        assert b"matmul_of_rank_0" in trace
        assert b"matmul_of_rank_1" in trace


def test_synthetic_faults_reach_subscribers_metrics_and_top(run_directory):
    source = "synthetic:training=true,devices=4,slow=2,lose=1,flap=3,fault_after=0.5,hang=3,hang_after=5"
    threshold_options = ("--stall-seconds=1", "--straggler-seconds=2")
    port = find_free_port_pair()
    with (
        start_supervisor(run_directory, source, *threshold_options, "--wait-for=1", "--metrics", port),
        tasktap.subscribe(run_directory) as events,
    ):
        assert read_next_event(events, tasktap.Gap).device == 1
        stall = read_next_event(events, tasktap.Stall)
        assert stall.cause == "stuck_task"
        assert stall.device == 3
        assert stall.name == "aclnnFlashAttentionScoreGrad"
        assert stall.collective == "hcom_allReduce"
        assert stall.waiting_count == 3
        assert "link_down" in {link.kind for link in stall.links}
        page = scrape_metrics(port, lambda page: page("device_state", state="stalled") == 4)
        assert page("device_stall_suspect") == 1
        assert page("device_stall_suspect", device=3) == 1

        def read_stalled_screen():
            screen_text = run_tasktap("top", "--seconds=1", "--dir", run_directory).stdout
            return screen_text if "[stalled]" in screen_text else None

        assert "[waiting" in wait_until(read_stalled_screen)


def test_report_finds_a_hang_and_a_slow_device_in_a_capture(get_synthetic_capture):
    capture = get_synthetic_capture(
        "training=true,devices=3,seconds=60,slow=1,fault_after=0,hang=2,hang_after=12"
    )
    findings = json.loads(run_tasktap("report", capture, "--json").stdout)["findings"]
    stall, straggler = sorted(findings, key=lambda finding: finding["type"])
    assert stall["device"] == 2
    assert stall["name"] == "aclnnFlashAttentionScoreGrad"
    assert stall["waiting_count"] == 2
    assert stall["age_ns"] / 1e9 == pytest.approx(48, abs=1.5)
    assert straggler["device"] == 1
    assert straggler["slowdown"] == pytest.approx(1.3, abs=0.03)
    assert (
        diagnose_capture(get_synthetic_capture("training=true,devices=3,seconds=8,lose=1,fault_after=2"))
        == []
    )


def test_diagnosis_finds_same_faults_in_non_training_workload(get_synthetic_capture):
    options = (
        "devices=3,rate=6000,seconds=50,subtasks=1,subtask_every=3,slow=0,fault_after=0,hang=1,hang_after=10"
    )
    faults = {(type(event), event.device) for event in diagnose_capture(get_synthetic_capture(options))}
    assert faults == {(tasktap.Straggler, 0), (tasktap.Stall, 1)}
