"""A team's tasks reach the fleet, or are counted in a gap, however late the bridge reads the run."""

import contextlib
import os
import signal
import time

import numpy as np
import pytest

import tasktap

from support.cli_processes import signal_child, start_supervisor, wait_until
from support.fleet import FleetEventCollector
from support.peers import count_published_tasks


@contextlib.contextmanager
def suspend_bridge(run_directory, resume_signal=signal.SIGCONT):
    wait_until(lambda: tasktap.status(run_directory).bridge)
    pid = signal_child(run_directory, "bridge", signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, resume_signal)


def write_tasks(feed, run_directory, task_count, **attributes):
    """Write `task_count` tasks, and wait until the run has published them."""
    first_task = count_published_tasks(run_directory)
    tasks = np.arange(first_task, first_task + task_count)
    start_ns = time.time_ns() - 10**9 + tasks
    feed.add(0, tasks, "kernel", start_ns, start_ns + 1, **attributes)
    feed.flush()
    wait_until(lambda: count_published_tasks(run_directory) == first_task + task_count)


def stop_and_collect_events(supervisor, events):
    supervisor.terminate()
    return FleetEventCollector().read_until_runs_end(events)


@pytest.mark.parametrize("resume_signal", [signal.SIGCONT, signal.SIGKILL], ids=["delayed", "restarted"])
def test_late_bridge_sends_tasks_of_device_that_has_since_left_team(
    nats_server, run_directory, resume_signal
):
    with (
        tasktap.subscribe(nats_server.url, team="left") as events,
        start_supervisor(run_directory, "feed", "--nats", nats_server.url, "--nats-team=left") as supervisor,
        tasktap.Feed(0, directory=run_directory, block=True) as feed,
    ):
        with suspend_bridge(run_directory, resume_signal):
            tasktap.create_team("left", [0, 1], run_directory)
            write_tasks(feed, run_directory, 100)
            tasktap.remove_from_team("left", [0], run_directory)
        collector = stop_and_collect_events(supervisor, events)
    assert (collector.task_count, collector.gaps) == (100, [])


def test_bridge_stops_sending_tasks_of_device_that_left_team(nats_server, run_directory):
    with (
        tasktap.subscribe(nats_server.url) as events,
        start_supervisor(run_directory, "feed", "--nats", nats_server.url, "--nats-team=left") as supervisor,
        tasktap.Feed(0, directory=run_directory, block=True) as feed,
    ):
        tasktap.create_team("left", [0], run_directory)
        write_tasks(feed, run_directory, 100)
        next(event for event in events if isinstance(event, tasktap.TaskBatch))
        tasktap.destroy_team("left", run_directory)
        summaries = (event for event in events if isinstance(event, tasktap.HostSummary))
        next(summary for summary in summaries if summary.channels and not summary.channels[0].teams)
        write_tasks(feed, run_directory, 10)
        assert stop_and_collect_events(supervisor, events).task_count == 0


@pytest.mark.parametrize("team", ["job:llm", "job:llm/g"])
def test_bridge_that_missed_start_of_channel_accounts_for_every_task(nats_server, run_directory, team):
    options = ["--nats", nats_server.url, "--nats-team", team, "--history-mb=4"]
    with (
        tasktap.subscribe(nats_server.url, team=team) as events,
        start_supervisor(run_directory, "feed", *options) as supervisor,
        contextlib.ExitStack() as stack,
    ):
        with suspend_bridge(run_directory):
            feed = stack.enter_context(
                tasktap.Feed(0, directory=run_directory, rank=0, job="llm", block=True)
            )
            write_tasks(feed, run_directory, 1, kind="communication", group="g")
            write_tasks(feed, run_directory, 200_000)
        collector = stop_and_collect_events(supervisor, events)
    assert 0 < collector.get_lost_count("tasks") == 200_001 - collector.task_count
    assert collector.task_count > 0


@pytest.mark.parametrize("team", ["job:pod-1/g", "job:pod-1/g#2", "job:node-0:29500/g@a"])
def test_nats_team_option_accepts_each_displayed_name_of_group(nats_server, run_directory, team, monkeypatch):
    for name, value in {"POD_NAME": "pod-1", "MASTER_ADDR": "node-0", "MASTER_PORT": "29500"}.items():
        monkeypatch.setenv(name, value)
    with (
        tasktap.subscribe(nats_server.url, team="job:node-0:29500/g") as events,
        start_supervisor(
            run_directory, "feed", "--nats", nats_server.url, "--nats-host=a", "--nats-team", team
        ) as supervisor,
        tasktap.Feed(0, directory=run_directory, rank=0, block=True) as feed,
    ):
        write_tasks(feed, run_directory, 10, kind="communication", group="g")
        wait_until(lambda: "job:pod-1/g" in tasktap.teams(run_directory))
        assert stop_and_collect_events(supervisor, events).task_count == 10
