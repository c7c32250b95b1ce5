"""A job team's subscription loses no task, however late or absent `TeamChanged` is."""

import signal
import time

import numpy as np
import pytest

import tasktap

from support.cli_processes import find_free_port_pair, start_supervisor, wait_until
from support.pipeline_harness import PublishedEventList


def add_task(feed, task, **details):
    now_ns = time.time_ns()
    feed.add(0, task, "kernel", now_ns, now_ns + 1, **details)
    assert feed.flush()


def wait_for_task(subscription, task):
    for event in subscription:
        if isinstance(event, tasktap.TaskBatch) and task in event.to_numpy()["task"]:
            return


def read_until_closed(subscription):
    received_events = PublishedEventList()
    while not received_events.get_events_of_type(tasktap.ChannelClosed):
        received_events.append(next(subscription))
    return received_events


def test_team_subscriber_loses_no_task_while_supervisor_is_stopped(run_directory):
    with (
        start_supervisor(run_directory, "--batch-ms=1") as supervisor,
        tasktap.subscribe(run_directory, team="job:g") as team_events,
        tasktap.subscribe(run_directory) as all_events,
        tasktap.Feed(directory=run_directory) as feed,
    ):
        add_task(feed, 1000)
        wait_for_task(all_events, 1000)
        # The team's subscriber classifies the channel as a non-member, and then the supervisor stops.
        assert not isinstance(team_events.receive(0.2), tasktap.TaskBatch)
        supervisor.send_signal(signal.SIGSTOP)
        received_events = PublishedEventList()
        for task in range(100):
            add_task(feed, task, group="g")
            wait_for_task(all_events, task)  # So that each task is a message of its own.
            if event := team_events.receive(0):
                received_events.append(event)
        supervisor.send_signal(signal.SIGCONT)
        for task in range(100, 110):
            add_task(feed, task, group="g")
        feed.close()
        received_events += read_until_closed(team_events)
    assert [task.task for task in received_events.tasks if task.task != 1000] == list(range(110))
    assert received_events.gaps == []


@pytest.mark.parametrize("is_remote", [False, True])
def test_late_team_subscriber_gets_member_whose_collectives_were_overwritten(run_directory, is_remote):
    address = f"tcp://127.0.0.1:{find_free_port_pair()}"
    with start_supervisor(run_directory, "--listen", address, "--history-mb=4"):
        with (
            tasktap.Feed(1, directory=run_directory) as other_feed,
            tasktap.Feed(directory=run_directory) as member_feed,
        ):
            add_task(other_feed, 0)
            add_task(member_feed, 0, group="g")
            add_task(member_feed, np.arange(1, 200_000))
        wait_until(
            lambda: [channel.state for channel in tasktap.status(run_directory).channels] == ["closed"] * 2
        )
        channels = tasktap.status(run_directory).channels
        retained_count = sum(channel.history_tasks for channel in channels if channel.device == 0)
        target = address if is_remote else run_directory
        with tasktap.subscribe(target, team="job:g", recent_seconds=1e6) as events:
            batches = read_until_closed(events).get_events_of_type(tasktap.TaskBatch)
    assert {batch.device for batch in batches} == {0}
    assert 0 < sum(map(len, batches)) == retained_count < 200_000
