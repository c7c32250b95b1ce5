"""`Feed` while its supervisor is killed, replaced, stopped or inaccessible."""

import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tasktap
from tasktap.util.formatting import describe_gap

from support.cli_processes import signal_child, start_supervisor, wait_until
from support.feed_protocol import connect_raw_writer, read_until, read_until_closed, start_feed_run
from support.pipeline_harness import PublishedEventList
from support.rows import PAST_NS

NOW_NS = time.time_ns()


@pytest.fixture
def feed_run(run_directory):
    with start_feed_run(run_directory) as process_and_events:
        yield process_and_events


def test_feed_with_several_name_generations_keeps_names_through_kills(run_directory, feed_run):
    _, events = feed_run
    task_count = 400_000
    random_generator = random.Random(1)
    names = [f"{index % 150_000:060}" for index in range(task_count)]

    def write_tasks():
        with tasktap.Feed(directory=run_directory, block=True, buffer_mb=1) as feed:
            for start_index in range(0, task_count, 10_000):
                tasks = np.arange(start_index, start_index + 10_000)
                feed.add(
                    tasks % 4,
                    tasks,
                    names[start_index : start_index + 10_000],
                    PAST_NS + tasks,
                    PAST_NS + tasks + 1,
                    bytes=tasks % 3,
                )

    writer = threading.Thread(target=write_tasks)
    writer.start()
    received = PublishedEventList()
    next_kill_row = 0
    while not received.get_events_of_type(tasktap.ChannelClosed):
        event = next(events)
        received.append(event)
        if isinstance(event, tasktap.TaskBatch) and event.first >= next_kill_row:
            next_kill_row = event.first + random_generator.randrange(60_000)
            signal_child(
                run_directory,
                random_generator.choice(["producer-0", "producer-0", "worker-0"]),
                signal.SIGKILL,
            )
    writer.join()
    assert [(task.task, task.name, task.details.bytes) for task in received.tasks] == [
        (index, names[index], index % 3) for index in range(task_count)
    ]
    assert received.gaps == []


def test_feed_resends_graphs_and_queued_frames_to_each_new_supervisor(run_directory):
    with tasktap.Feed(directory=run_directory, block=True) as feed:
        feed.register(0, [1, 2], ["a", "b"], lasting=True)
        for _ in range(2):
            feed.begin(0, 2, PAST_NS + 10)
            feed.end(0, 2, PAST_NS + 20)
            feed.add(0, 3, "", PAST_NS + 1, PAST_NS + 2, kernel="c")
            assert not feed.flush(timeout=0)
            with (
                start_supervisor(run_directory, "--wait-for=1") as process,
                tasktap.subscribe(run_directory) as events,
            ):
                assert feed.flush()
                process.terminate()
                assert [task.name for task in PublishedEventList(events).tasks] == ["b", "c"]
                process.wait()
    with pytest.raises(ValueError, match="closed"):
        feed.flush()


def test_close_reaches_the_next_supervisor_and_reports_unread_frames(run_directory):
    with start_supervisor(run_directory) as first_process:
        feeds = [tasktap.Feed(device, directory=run_directory) for device in (0, 1)]
        assert all(feed.flush() for feed in feeds)
        signal_child(run_directory, "producer-0", signal.SIGSTOP)
        feeds[1].add(0, 0, "unread", PAST_NS + 1, PAST_NS + 2)
        assert feeds[1].flush()
        os.killpg(first_process.pid, signal.SIGKILL)
    with start_feed_run(run_directory) as (second_process, events):
        for feed in feeds:
            feed.add(0, 1, "waited", PAST_NS + 1, PAST_NS + 2)
            feed.close()
        received = read_until_closed(events, 2)
        with connect_raw_writer(run_directory):
            second_process.terminate()
            assert [gap.reason for gap in PublishedEventList(events).gaps] == [
                "the run was stopped before its writer had finished"
            ]
    assert [task.name for task in received.tasks] == ["waited"] * 2
    assert [describe_gap(gap) for gap in received.gaps] == [
        "device 1: lost an unknown number of records at the source (an earlier run ended with frames unread)"
    ]


def test_two_hundred_simultaneous_writers_are_each_served_or_refused(run_directory):
    def write_task(rank):
        with tasktap.Feed(directory=run_directory, rank=rank) as feed:
            feed.add(0, 0, "kernel", NOW_NS, NOW_NS + 1)

    def list_ranks(received):
        return {
            event.job.rank
            for event in received.get_events_of_type(tasktap.ChannelOpened | tasktap.ChannelRefused)
        }

    with (
        start_supervisor(run_directory, "--history-mb=4") as process,
        tasktap.subscribe(run_directory) as subscription,
    ):
        wait_until(lambda: tasktap.status(run_directory).state == "running")
        process.send_signal(signal.SIGSTOP)  # All 200 then wait in the listen backlog together.
        writers = [threading.Thread(target=write_task, args=(rank,)) for rank in range(200)]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        process.send_signal(signal.SIGCONT)
        received = read_until(subscription, lambda received: len(list_ranks(received)) == 200)
        while len(received.get_events_of_type(tasktap.ChannelClosed)) < len(
            received.get_events_of_type(tasktap.ChannelOpened)
        ):
            received.append(next(subscription))
    refused_ranks = {event.job.rank for event in received.get_events_of_type(tasktap.ChannelRefused)}
    served_ranks = {batch.job.rank for batch in received.get_events_of_type(tasktap.TaskBatch)}
    assert (refused_ranks | served_ranks, received.gaps) == (set(range(200)), [])
    assert len(served_ranks) >= 128


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the user needs root")
def test_feed_of_another_user_prints_advice_about_feed_group(run_directory):
    program = f"""
import os, tasktap
feed = tasktap.Feed(directory="/proc/self/cwd")
os.setuid(65534)
feed.add(0, 0, "kernel", {NOW_NS}, {NOW_NS + 1})
"""
    with start_supervisor(run_directory):
        result = subprocess.run(
            [sys.executable, "-c", program], cwd=run_directory, capture_output=True, text=True
        )
    assert (result.returncode, result.stderr.count("\n")) == (0, 1)
    assert "Permission denied for uid 65534" in result.stderr
    assert "tasktap run --feed-group GROUP" in result.stderr
