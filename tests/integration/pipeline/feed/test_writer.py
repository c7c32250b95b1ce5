"""`Feed` and raw writers against one shared run. Each test reads the events of every channel it opens."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import tasktap
from tasktap.run_directory import connect_to_feed
from tasktap.schemas.feed import FLAG_LAST_FRAME, FLAG_RESET_NAMES

from support.cli_processes import signal_child, start_supervisor, strip_log, wait_until
from support.feed_protocol import connect_raw_writer, pack_entry, pack_frame, read_until, read_until_closed
from support.pipeline_harness import PublishedEventList, assert_ledgers_balanced
from support.rows import PAST_NS

NOW_NS = time.time_ns()


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("feed") / "run"
    with start_supervisor(directory) as process:
        wait_until(lambda: tasktap.status(directory).state == "running")
        yield directory
        process.terminate()
        assert (process.wait(), strip_log(process.stderr.read())) == (0, "")


@pytest.fixture
def events(run_directory):
    with tasktap.subscribe(run_directory) as subscription:
        yield subscription


@pytest.fixture
def next_channel(run_directory):
    return len(tasktap.status(run_directory).channels) + 1


def count_rows(received):
    return sum(len(batch.to_numpy()) for batch in received.get_events_of_type(tasktap.TaskBatch))


def make_task(**fields):
    defaults = {"device": 3, "kernel": "", "type": "", "status": "ok", "kind": "compute"}
    return tasktap.Task(**defaults | fields)


def test_feed_delivers_tasks_subtasks_and_graph_replays_unchanged(run_directory, events, next_channel):
    with tasktap.Feed(3, directory=run_directory, source="simulator", rank=5, job="train") as feed:
        feed.register(1, 7, "matmul", kernel="gemm", type="K")
        feed.register(2, 0, "graph", lasting=True, kind="copy", bytes=4096)
        feed.begin(1, 7, PAST_NS + 100)
        feed.begin(1, 7, PAST_NS + 110, subtask=4, type="half")
        feed.end(1, 7, PAST_NS + 120, subtask=4)
        feed.end(1, 7, PAST_NS + 130)
        for start_ns in (PAST_NS + 200, PAST_NS + 300):
            feed.begin(2, 0, start_ns)
            feed.end(2, 0, start_ns + 1)
        feed.add(
            1,
            8,
            "sum",
            PAST_NS + 400,
            PAST_NS + 500,
            kind="communication",
            group="g\n0",
            group_rank=1,
            group_size=8,
        )
        feed.begin(1, 9, PAST_NS + 600)
    received = read_until_closed(events)
    subtask = tasktap.Subtask(
        subtask=4, type="half", start_ns=PAST_NS + 110, end_ns=PAST_NS + 120, status="ok"
    )
    graph_fields = {
        "stream": 2,
        "task": 0,
        "name": "graph",
        "kind": "copy",
        "details": tasktap.Details(bytes=4096),
    }
    sum_details = tasktap.Details(group_rank=1, group_size=8, group="g\n0")
    assert received.tasks == [
        make_task(
            stream=1,
            task=7,
            name="matmul",
            kernel="gemm",
            type="K",
            start_ns=PAST_NS + 100,
            end_ns=PAST_NS + 130,
            subtasks=(subtask,),
        ),
        make_task(start_ns=PAST_NS + 200, end_ns=PAST_NS + 201, **graph_fields),
        make_task(start_ns=PAST_NS + 300, end_ns=PAST_NS + 301, **graph_fields),
        make_task(
            stream=1,
            task=8,
            name="sum",
            start_ns=PAST_NS + 400,
            end_ns=PAST_NS + 500,
            kind="communication",
            details=sum_details,
        ),
        make_task(stream=1, task=9, name="", start_ns=PAST_NS + 600, end_ns=None, status="unfinished"),
    ]
    job = tasktap.Job(pid=os.getpid(), rank=5, name="train")
    assert received[0] == tasktap.ChannelOpened(channel=next_channel, device=3, source="simulator", job=job)
    rows = [
        row
        for batch in received.get_events_of_type(tasktap.TaskBatch)
        for row in batch.to_arrow().to_pylist()
    ]
    assert [(row["bytes"], row["group"]) for row in rows[1:5]] == [
        (None, None),
        (4096, None),
        (4096, None),
        (None, "g\n0"),
    ]
    assert {(row["pid"], row["rank"], row["job"]) for row in rows} == {(os.getpid(), 5, "train")}
    assert received.gaps == []


def test_feed_without_flush_delivers_a_task(run_directory, events):
    with tasktap.Feed(directory=run_directory) as feed:
        feed.add(0, 1, "a", PAST_NS + 1, PAST_NS + 2)
        batch = next(event for event in events if isinstance(event, tasktap.TaskBatch))
        assert ([task.name for task in batch], feed.channel) == (["a"], batch.channel)
    read_until_closed(events)


def test_feed_with_stopped_producer_does_not_block_and_counts_every_drop(run_directory, events):
    tasks = np.arange(1000)
    with tasktap.Feed(directory=run_directory, buffer_mb=1) as feed:
        assert feed.flush()
        pid = signal_child(run_directory, "producer-0", signal.SIGSTOP)
        for _ in range(500):
            feed.add(0, tasks, "a", PAST_NS + 1, PAST_NS + 2)
            feed.add(0, 0, "b", PAST_NS + 1, PAST_NS + 2)
        os.kill(pid, signal.SIGCONT)
        assert feed.flush()
    received = read_until_closed(events)
    assert {(gap.stage, gap.unit, gap.lower_bound) for gap in received.gaps} == {("source", "records", False)}
    assert 2 * count_rows(received) + sum(gap.count for gap in received.gaps) == 2 * 500_500


def test_feed_overflow_leaves_no_stale_name_on_a_later_run(run_directory, events):
    with tasktap.Feed(directory=run_directory, buffer_mb=0.5) as feed:
        feed.register(1, 1, "old graph", lasting=True)
        feed.register(2, 1, "first")
        assert feed.flush()
        pid = signal_child(run_directory, "producer-0", signal.SIGSTOP)
        feed.add(0, np.arange(400_000), "filler", PAST_NS + 1, PAST_NS + 2)
        feed.begin(2, 1, PAST_NS + 1)
        feed.end(2, 1, PAST_NS + 2)
        feed.register(2, 1, "second")
        feed.register([1, 3], 1, "new graph", lasting=True)
        os.kill(pid, signal.SIGCONT)
        received = PublishedEventList(
            itertools.takewhile(lambda event: not isinstance(event, tasktap.Gap), events)
        )
        feed.begin([1, 2, 3], 1, PAST_NS + 3)
        feed.end([1, 2, 3], 1, PAST_NS + 4)
    assert count_rows(received) == 400_000
    assert [task.name for task in read_until_closed(events).tasks] == ["new graph", "", "new graph"]


def test_feed_in_forked_child_opens_its_own_channel(run_directory, events):
    program = (
        "import multiprocessing, sys, tasktap\n"
        "feed = tasktap.Feed(directory=sys.argv[1])\n"
        "feed.register(0, 0, 'graph', lasting=True, grid=(4, 2))\n"
        "feed.add(0, 0, 'before', 10**18, 10**18)\n"
        "multiprocessing.get_context('fork').Process(target=lambda: feed.end(0, 0)).start()\n"
        "feed.add(0, 0, 'parent', 10**18, 10**18)\n"
    )
    subprocess.run([sys.executable, "-c", program, run_directory], check=True)
    names_by_pid = {}
    received = read_until_closed(events, 2)
    for batch in received.get_events_of_type(tasktap.TaskBatch):
        names_by_pid.setdefault(batch.job.pid, []).extend(task.name for task in batch)
    assert sorted(names_by_pid.values()) == [["before", "parent"], ["graph"]]
    assert [task.details.grid for task in received.tasks if task.name == "graph"] == [(4, 2, 1)]


def test_feed_called_from_signal_handler_defers_the_calls(run_directory, events):
    program = """
import signal, sys, tasktap
feed = tasktap.Feed(directory=sys.argv[1])
def handle(*_):
    feed.add(0, 2, "handler", 10**18, 10**18)
    assert not feed.flush()
    feed.close()
    sys.exit(7)
class Interrupting(str):
    def __hash__(self):
        signal.raise_signal(signal.SIGTERM)
signal.signal(signal.SIGTERM, handle)
feed.add(0, 0, "before", 10**18, 10**18)
feed.add(0, 1, Interrupting(), 1, 2)
"""
    result = subprocess.run([sys.executable, "-c", program, run_directory], timeout=30, check=False)
    assert result.returncode == 7
    received = read_until_closed(events)
    assert ([task.name for task in received.tasks], received.gaps) == (["before", "handler"], [])


def test_feed_strips_nul_from_text_and_creates_no_details(run_directory, events):
    text = "a\x007\x001\x001\x002\x00g"
    with tasktap.Feed(directory=run_directory, block=True) as feed:
        feed.add(0, 0, text, NOW_NS, NOW_NS + 1, kernel=text, type=text)
        feed.add(0, [1], [text], NOW_NS, NOW_NS + 1, kernel=np.array([text]), type=(text,))
        feed.register(0, 2, text, kernel=text, type=text)
        feed.begin(0, 2, NOW_NS)
        feed.begin(0, 2, NOW_NS, subtask=0, type=text)
        feed.end(0, 2, NOW_NS + 1, subtask=0)
        feed.end(0, 2, NOW_NS + 1)
        feed.add(0, 3, text, NOW_NS, NOW_NS + 1, kernel=text, type=text, group="d\0p")
    received = read_until_closed(events)
    assert {(task.name, task.kernel, task.type) for task in received.tasks} == {("a7112g",) * 3}
    assert [task.details for task in received.tasks] == [tasktap.Details()] * 3 + [
        tasktap.Details(group="dp")
    ]
    assert received.tasks[2].subtasks == (
        tasktap.Subtask(subtask=0, type="a7112g", start_ns=NOW_NS, end_ns=NOW_NS + 1, status="ok"),
    )


def test_reader_reports_non_unix_times_as_a_gap(run_directory, events):
    wrong_times = [time.monotonic_ns(), NOW_NS // 1000, NOW_NS // 10**9, -NOW_NS, 2**63 - 2]
    with tasktap.Feed(directory=run_directory, block=True) as feed:
        for time_ns in wrong_times:
            feed.add(0, 0, "wrong", time_ns, time_ns + 1)
        feed.add(0, 0, "wrong start", 1, NOW_NS)
        feed.add(0, 1, "right", NOW_NS, NOW_NS + 1)
        feed.register(1, 2, "graph", lasting=True)
        # Without a loss marker, the first begin would pair with the second end.
        feed.begin(1, 2, NOW_NS)
        feed.end(1, 2, 5)
        feed.begin(1, 2, 6)
        feed.end(1, 2, NOW_NS + 100)
    received = read_until_closed(events)
    assert [(task.name, task.start_ns, task.end_ns, task.status) for task in received.tasks] == [
        ("right", NOW_NS, NOW_NS + 1, "ok"),
        ("graph", NOW_NS, None, "unfinished"),
        ("graph", None, NOW_NS + 100, "no_start"),
    ]
    assert all("must be Unix nanoseconds" in gap.reason for gap in received.gaps)
    assert sum(gap.count for gap in received.gaps) == 14
    assert_ledgers_balanced(received.get_events_of_type(tasktap.ChannelClosed)[0].ledgers)


def test_reader_demangles_names_and_reports_each_kind_of_drop(run_directory, events, next_channel):
    hello = b"tasktap-feed=1\0device=2\0mangled=1\0SLURM_PROCID=4\0SLURM_JOB_ID=77"
    with connect_raw_writer(run_directory, hello) as (connection, reply):
        connection.send(
            pack_frame(1, [pack_entry(1, name=1), pack_entry(2, name=2)], [b"_Z3addPfi", b"caf\xe9"])
        )
        entries = [pack_entry(3, name=1), pack_entry(4, 0, 0), pack_entry(5, PAST_NS + 9, PAST_NS + 5)]
        connection.send(
            pack_frame(2, entries, [b"_Znot"], FLAG_RESET_NAMES | FLAG_LAST_FRAME, dropped=(10, 3, 20))
        )
    received = read_until_closed(events)
    assert (reply, received[0].job) == (
        f"channel={next_channel}",
        tasktap.Job(pid=os.getpid(), rank=4, name="77"),
    )
    assert [task.name for task in received.tasks] == ["add(float*, int)", "caf\ufffd", "_Znot"]
    assert sorted((gap.count, gap.unit) for gap in received.gaps) == [
        (3, "registrations"),
        (4, "records"),
        (10, "records"),
        (20, "records"),
    ]
    assert received[-1].ledgers[0] == tasktap.Ledger(stage="source", in_=40, out=6, lost=34)


def test_listener_reports_an_invalid_hello_as_a_gap_of_the_run(run_directory, events):
    connect_to_feed(run_directory).close()  # This is how `exec` checks for a supervisor.
    with connect_to_feed(run_directory) as connection:
        connection.send(b"tasktap-feed=1\0device=gpu0", socket.MSG_NOSIGNAL)
        (gap,) = read_until(events, lambda received: received.gaps).gaps
    assert (gap.device, gap.lower_bound) == (None, True)
    assert gap.reason.startswith("a writer was refused: a hello needs a device")


def test_report_error_delivers_rate_limited_events_among_the_tasks(run_directory, events, next_channel):
    with tasktap.Feed(3, directory=run_directory, block=True) as feed:
        feed.report_error("jetty 9", 4, "x" * 9000, severity="critical", context=b"\x01\xff")
        for _ in range(10000):
            feed.report_error("qp 17", "IBV_EVENT_QP_FATAL")
        for index in range(1000):
            feed.report_error(f"qp {100 + index}", index)
        feed.add(1, 1, "after", PAST_NS, PAST_NS + 1)
        with pytest.raises(ValueError, match="severity"):
            feed.report_error("qp", 1, severity="bad")
    reports = read_until_closed(events).get_events_of_type(tasktap.EndpointEvent)
    assert sum(report.count for report in reports) == 11001

    def list_new_channels():
        channels = tasktap.status(run_directory).channels
        return [(channel.state, channel.tasks) for channel in channels if channel.channel >= next_channel]

    wait_until(lambda: list_new_channels() == [("closed", 1)])
    first_report = reports[0]
    assert (first_report.device, first_report.channel) == (3, next_channel)
    assert (first_report.kind, first_report.severity) == ("job_error", "critical")
    assert (first_report.code, first_report.context, len(first_report.detail)) == ("4", {"raw": "01ff"}, 500)
    assert [report.count for report in reports if report.endpoint == "qp 17"] == [1] * 6 + [9994]
    assert len(reports) < 50
