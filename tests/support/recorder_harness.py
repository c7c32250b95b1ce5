"""Drives a recorder in the test's own process, and reads recordings back."""

import mmap
import random

import duckdb
import polars

import tasktap
from tasktap.schemas.control import ChannelCursor, SubscriberPosition
from tasktap.schemas.events import Job
from tasktap.schemas.settings import Settings
from tasktap.schemas.shared_memory import PERSISTENT_STATE_BYTES
from tasktap.workers.observers.recorder.observer import RecorderObserver

from support.observer_context import make_observer_context
from support.pipeline_harness import read_in_steps
from support.rows import make_batch_from_rows, make_row

SAMPLE_JOB = Job(pid=4242, rank=3, name="pod-é")
SAMPLE_GAP = tasktap.Gap(channel=1, device=5, stage="ring", reason="ring full", count=7, unit="records")
# Every form of row. tests/fixtures/recording-v1 contains these, so they must never change.
ROWS_BEFORE_GAP = [
    make_row(10, 90, stream=2**32 - 1, task=2**32 - 1, name='say "hi"\n算子', kernel="k", type="AI_CORE"),
    make_row(20, None, task=1, name="hangs", kind=3),
    make_row(None, 30, task=1),
    make_row(40, 40, task=1, name="empty", kernel="empty", kind=4),
    make_row(50, 60, task=2, name="sum", type="NCCL", kind=1, detail_values=(10**18 - 1, 0, 1, 8, "tp")),
    make_row(60, 70, task=2, name="copy", kind=2, detail_values=(64,)),
]
ROWS_AFTER_GAP = [
    make_row(100, 200, task=3, name="mixed", type="MIX"),
    make_row(110, 150, task=3, subtask=0, name="mixed", type="AIC"),
    make_row(120, None, task=3, subtask=65535, name="mixed", type="AIV", detail_values=(None, 2)),
    make_row(None, 115, task=3, subtask=65535, name="mixed"),
    make_row(160, 170, task=3, subtask=0, name="mixed", type="AIC"),
    make_row(None, None, task=4),
    make_row(300, 310, task=4, subtask=1, type="AIC"),
]


def make_numbered_rows(first_task, count):
    """Return `count` tasks numbered from `first_task`, with random times so that they do not compress."""
    get_random_bits = random.Random(first_task).getrandbits
    return [
        make_row(get_random_bits(50), 2**51 + get_random_bits(50), task=task)
        for task in range(first_task, first_task + count)
    ]


def get_task_numbers(events):
    return [getattr(event, "task", event) for event in events]


class RecorderHarness:
    def __init__(self, directory, run="a1", persistent_state=None, **settings):
        """To simulate a restart, pass the `persistent_state` of a killed recorder of the same run."""
        self.run = run
        self.published_events = []
        context = make_observer_context(
            Settings(record=str(directory), **settings),
            persistent_state=persistent_state or memoryview(mmap.mmap(-1, PERSISTENT_STATE_BYTES)),
            send_to_supervisor=self.published_events.append,
            get_position=lambda: SubscriberPosition(run=run, newest=9, cursors=list(self.cursors.values())),
        )
        self.recorder = RecorderObserver(context)
        position = self.recorder.restore_state(run)
        self.cursors = {cursor.channel: cursor for cursor in position.cursors} if position else {}

    def add_tasks(self, rows, channel=1, device=5, **header_fields):
        cursor = self.cursors.setdefault(channel, ChannelCursor(channel, device))
        batch = make_batch_from_rows(
            rows, run=self.run, channel=channel, device=device, first=cursor.first, **header_fields
        )
        self.add_batch(batch)

    def add_batch(self, batch):
        cursor = self.cursors.setdefault(batch.channel, ChannelCursor(batch.channel, batch.device))
        cursor.first += len(batch)
        self.recorder.on_tasks(batch)

    def rotate_segment(self):
        self.recorder._rotate_segment()

    def simulate_kill(self):
        self.recorder._store.close()

    def end_run(self):
        while self.cursors:
            channel, cursor = self.cursors.popitem()
            self.recorder.on_event(
                tasktap.ChannelClosed(
                    channel=channel, device=cursor.device, source="test", tasks=cursor.first, ledgers=()
                )
            )
        self.recorder.on_end()


def record_sample(directory):
    harness = RecorderHarness(directory)
    harness.recorder.on_event(tasktap.ChannelOpened(channel=1, device=5, source="test", job=SAMPLE_JOB))
    harness.add_tasks(ROWS_BEFORE_GAP[:2], job=SAMPLE_JOB)
    harness.add_tasks(ROWS_AFTER_GAP, channel=2, device=0, source="other")
    harness.rotate_segment()
    harness.add_tasks(ROWS_BEFORE_GAP[2:], job=SAMPLE_JOB)
    harness.recorder.on_event(SAMPLE_GAP)
    harness.add_tasks(ROWS_AFTER_GAP, job=SAMPLE_JOB)
    harness.recorder.on_event(tasktap.ScaleUp(group="workers", delta=1, time_ns=123))
    harness.end_run()


def query_recording(directory, table, *columns):
    """Return `columns` of `table`, and check that DuckDB and Polars read the same rows."""
    column_list = ", ".join(f'"{name}"' for name in columns)
    rows = duckdb.sql(f"select {column_list} from '{directory}/{table}/*.parquet'").fetchall()
    assert polars.scan_parquet(directory / table).select(columns).collect().rows() == rows
    return rows


def replay_recording(directory, channel=0, **options):
    """Return the tasks of `channel` in order, with each gap as its reason and count."""
    items = []
    for event in read_in_steps(directory, device=channel, **options):
        if isinstance(event, tasktap.Gap):
            items.append((event.reason, event.count))
        elif isinstance(event, tasktap.TaskBatch):
            items += event
    return items
