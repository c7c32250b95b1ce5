"""Snapshots of running tasks."""

import os
import signal

import tasktap

from support.cli_processes import find_free_port_pair, signal_child, start_supervisor
from support.rows import PAST_NS


def wait_for_channel(events, condition):
    snapshots = (event for event in events if isinstance(event, tasktap.Snapshot))
    return next(channel for snapshot in snapshots for channel in snapshot.channels if condition(channel))


def list_running_tasks(channel):
    return [(task.stream, task.task, task.name, task.start_ns - PAST_NS) for task in channel.running or ()]


def test_snapshot_local_or_remote_lists_oldest_open_task_of_each_stream(run_directory):
    gateway_address = f"tcp://127.0.0.1:{find_free_port_pair()}"
    with (
        start_supervisor(run_directory, "--listen", gateway_address, "--hang-seconds=60"),
        tasktap.Feed(4, directory=run_directory) as feed,
    ):
        feed.register([2, 2, 1, 3], [1, 2, 1, 1], ["stalled", "queued", "other", "only registered"])
        feed.begin([2, 2, 1], [1, 2, 1], [PAST_NS + 10, PAST_NS + 20, PAST_NS + 30])
        for target in (gateway_address, run_directory):
            with tasktap.subscribe(target, snapshot_seconds=0.05) as events:
                channel = wait_for_channel(events, lambda channel: channel.running and channel.is_up)
                assert list_running_tasks(channel) == [(2, 1, "stalled", 10), (1, 1, "other", 30)]
                assert channel.status.device == 4
                assert channel.status.ledgers[-1].pending == 3

        with tasktap.subscribe(run_directory, snapshot_seconds=0.05) as events:
            feed.end(2, 1, PAST_NS + 40)
            signal_child(run_directory, "worker-0", signal.SIGKILL)
            expected_tasks = [(2, 2, "queued", 20), (1, 1, "other", 30)]
            wait_for_channel(events, lambda channel: list_running_tasks(channel) == expected_tasks)
            for process_name in ("producer-0", "worker-0"):
                pid = signal_child(run_directory, process_name, signal.SIGSTOP)
                channel = wait_for_channel(events, lambda channel: not channel.is_up)
                assert (channel.running is None) == (process_name == "worker-0")
                os.kill(pid, signal.SIGCONT)
                wait_for_channel(events, lambda channel: channel.is_up)
