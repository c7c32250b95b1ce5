"""Closed channels retain their newest history, and `dump` reports the part that was discarded."""

import contextlib
import csv
import io
import re
import time
from collections import Counter

import numpy as np

import tasktap

from support.cli_processes import run_tasktap, start_supervisor, wait_until
from support.pipeline_harness import PublishedEventList


def write_tasks(feed, task_count):
    now_ns = time.time_ns()
    feed.add(0, np.arange(task_count), "kernel", now_ns, now_ns + 1)
    assert feed.flush()


def wait_until_closed(run_directory, channel):
    wait_until(
        lambda: any(
            status.channel == channel and status.state == "closed"
            for status in tasktap.status(run_directory).channels
        )
    )


def dump_rows(run_directory):
    result = run_tasktap("dump", "--dir", run_directory, "-o", "-")
    assert result.returncode == 0
    return list(csv.DictReader(io.StringIO(result.stdout))), result.stderr


def test_closed_rank_stays_in_history_beside_fifteen_open_ranks(run_directory):
    with start_supervisor(run_directory), contextlib.ExitStack() as stack:
        feeds = [
            stack.enter_context(tasktap.Feed(rank, directory=run_directory, rank=rank)) for rank in range(16)
        ]
        for feed in feeds:
            write_tasks(feed, 1000)
        wait_until(lambda: sum(channel.tasks for channel in tasktap.status(run_directory).channels) == 16_000)
        channel = feeds[5].channel
        feeds[5].close()
        wait_until_closed(run_directory, channel)
        rows, stderr = dump_rows(run_directory)
    assert Counter(row["rank"] for row in rows) == {str(rank): 1000 for rank in range(16)}
    assert stderr == ""


def test_three_hundred_short_jobs_reach_dump_and_lagging_subscriber(run_directory):
    with (
        start_supervisor(run_directory, "--no-watch") as process,
        tasktap.subscribe(run_directory) as subscription,
    ):
        for rank in range(300):
            with tasktap.Feed(directory=run_directory, rank=rank, block=True) as feed:
                write_tasks(feed, 10)
        wait_until(
            lambda: all(channel.state == "closed" for channel in tasktap.status(run_directory).channels)
        )
        rows, stderr = dump_rows(run_directory)
        received_events = PublishedEventList()
        while len(received_events.get_events_of_type(tasktap.ChannelClosed)) < 300:
            received_events.append(next(subscription))
        process.terminate()
    assert Counter(row["rank"] for row in rows) == {str(rank): 10 for rank in range(300)}
    assert (stderr, received_events.gaps, len(received_events.tasks)) == ("", [], 3000)


def test_dump_reports_count_of_discarded_tasks(run_directory):
    task_count = 100_000  # 3.6 MB for each closed rank, against a budget of 4 MiB.
    with start_supervisor(run_directory, "--history-mb=4"):
        for rank in range(3):
            with tasktap.Feed(rank, directory=run_directory, rank=rank, block=True) as feed:
                write_tasks(feed, task_count)
            wait_until_closed(run_directory, rank + 1)
        with tasktap.Feed(3, directory=run_directory, rank=3) as feed:
            write_tasks(feed, 2 * task_count)
            wait_until(lambda: tasktap.status(run_directory).channels[-1].tasks == 2 * task_count)
            rows, stderr = dump_rows(run_directory)
    dumped_counts = Counter(int(row["rank"]) for row in rows)
    reported_discards = re.findall(
        r"rank (\d), pid \d+\): history no longer holds its first ([\d,]+) tasks", stderr
    )
    discarded_counts = Counter({int(rank): int(count.replace(",", "")) for rank, count in reported_discards})
    assert dumped_counts + discarded_counts == {
        0: task_count,
        1: task_count,
        2: task_count,
        3: 2 * task_count,
    }
    assert (dumped_counts[0], dumped_counts[2], sorted(discarded_counts)) == (0, task_count, [0, 1, 3])
