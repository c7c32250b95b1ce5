"""Invalid hellos and frames, refusals, and a run that stops while a writer is connected."""

import contextlib
import os
import random
import signal
import socket

import numpy as np
import pytest

import tasktap
from tasktap.schemas import limits
from tasktap.schemas.feed import EntryType

from support.cli_processes import run_tasktap, signal_child, start_supervisor, wait_until
from support.feed_protocol import (
    connect_raw_writer,
    pack_entry,
    pack_frame,
    read_until_closed,
    start_feed_run,
)
from support.pipeline_harness import PublishedEventList


@pytest.fixture
def feed_run(run_directory):
    with start_feed_run(run_directory) as process_and_events:
        yield process_and_events


def test_reader_closes_only_the_channel_with_an_invalid_frame_or_a_disconnect(run_directory, feed_run):
    supervisor, events = feed_run
    invalid_frames = [
        pack_frame(2, [pack_entry(9)])[:-7],
        pack_frame(3, [pack_entry(9)]),
        pack_frame(1, [pack_entry(9)]),
        pack_frame(2, [pack_entry(9, name=1)]),
        pack_frame(2, [pack_entry(9, entry_type=7)]),
        pack_frame(2, [pack_entry(9, kind=5)]),
        pack_frame(2, [], [b"x" * 40_000]),
        pack_frame(2, [pack_entry(9)] * 4000),
        b"x",
        random.Random(0).randbytes(5000),
    ]
    with tasktap.Feed(directory=run_directory, block=True) as feed:
        for task, message in enumerate(invalid_frames):
            with connect_raw_writer(run_directory) as (connection, _):
                connection.send(pack_frame(1, [pack_entry(1)]))
                connection.send(message)
                received = read_until_closed(events)
                with contextlib.suppress(ConnectionResetError):  # The reader left the invalid frame unread.
                    connection.recv(1, socket.MSG_PEEK)
                assert connection.recv(1000).startswith(b"refused=")
            assert "bad frame after number 1" in received[-1].error
            assert received[-1].tasks == 1
            feed.register(0, task, "steady")
        with connect_raw_writer(run_directory) as (connection, _):
            connection.send(pack_frame(1, [pack_entry(1, entry_type=EntryType.BEGIN)]))
        received = read_until_closed(events)
        assert ([task.status for task in received.tasks], received.gaps[0].lower_bound) == (
            ["unfinished"],
            True,
        )
        feed.begin(0, np.arange(len(invalid_frames)))
    assert [task.name for task in read_until_closed(events).tasks] == ["steady"] * len(invalid_frames)
    supervisor.terminate()
    assert (list(events), supervisor.wait()) == ([], 0)


def test_listener_refuses_an_invalid_hello_and_an_excess_writer_with_a_reason(run_directory, feed_run):
    _, events = feed_run
    for hello, reason in ((b"hi", "starts with"), (b"tasktap-feed=1\0device=-1", "needs a device")):
        with connect_raw_writer(run_directory, hello) as (_, reply):
            assert reply.startswith("refused=")
            assert reason in reply
    with contextlib.ExitStack() as stack:
        replies = [
            stack.enter_context(connect_raw_writer(run_directory))[1]
            for _ in range(limits.MAX_OPEN_CHANNELS + 1)
        ]
        assert replies[-2:] == ["channel=128", "refused=128 channels are open already"]
        assert next(event for event in events if isinstance(event, tasktap.ChannelRefused)).device == 2


def test_stopping_the_run_publishes_frames_that_were_already_sent(run_directory, feed_run):
    supervisor, events = feed_run
    with connect_raw_writer(run_directory) as (connection, _):
        pid = signal_child(run_directory, "producer-0", signal.SIGSTOP)
        connection.send(pack_frame(1, [pack_entry(1), pack_entry(2, entry_type=EntryType.BEGIN)]))
        supervisor.terminate()
        wait_until(lambda: tasktap.status(run_directory).state != "running")
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
        assert [task.status for task in PublishedEventList(events).tasks] == ["ok", "unfinished"]
    assert supervisor.wait() == 0


def test_export_of_the_feed_source_is_refused(tmp_path):
    result = run_tasktap("export", "feed", "-o", tmp_path / "tasks.csv")
    assert (result.returncode, "needs an end" in result.stderr, list(tmp_path.iterdir())) == (1, True, [])


def test_expect_pause_refuses_an_unknown_device(run_directory):
    with start_supervisor(run_directory, "synthetic:devices=2,rate=100"):
        results = [
            run_tasktap("expect-pause", "--dir", run_directory, "--device=1", *extra)
            for extra in ([], ["--device=99"])
        ]
    assert [(result.returncode, result.stderr) for result in results] == [
        (0, ""),
        (1, "tasktap: there is no device 99; the devices are 0, 1\n"),
    ]
