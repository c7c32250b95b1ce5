"""Attribute values in `FeedReader`."""

import pytest

import tasktap
from tasktap.schemas.feed import FLAG_LAST_FRAME, MAX_TIME_NS, MIN_TIME_NS
from tasktap.workers import producer

from support.feed_protocol import pack_entry, pack_frame, read_frames
from support.pipeline_harness import assert_ledgers_balanced

FLAG_LAUNCH_NS = 1 << 16
FLAG_SEQUENCE = 1 << 17


@pytest.mark.parametrize("restarts_producer", [False, True])
def test_reader_keeps_attributes_aligned_and_reports_invalid_launch_times_once(
    monkeypatch, restarts_producer
):
    monkeypatch.setattr(producer, "MAX_BATCH_RECORDS", 10)  # Each batch ends in the middle of the frame.
    launch_times = [MIN_TIME_NS, MIN_TIME_NS - 1, tasktap.NO_VALUE, MAX_TIME_NS - 1, MAX_TIME_NS, 0] * 10
    entries = [pack_entry(task) for task in range(len(launch_times))]
    values = [value for task, launch_ns in enumerate(launch_times) for value in (launch_ns, task)]
    # This task is lost, so its launch time is not counted as well.
    entries.insert(0, pack_entry(99, start_ns=1, end_ns=2))
    values[:0] = (0, 99)
    flags = FLAG_LAUNCH_NS | FLAG_SEQUENCE | FLAG_LAST_FRAME
    frame = pack_frame(1, entries, flags=flags, attribute_values=values)

    events = read_frames([frame], restarts_producer=restarts_producer)

    expected_times = [MIN_TIME_NS, None, None, MAX_TIME_NS - 1, None, None] * 10
    assert [(task.task, task.details) for task in events.tasks] == [
        (task, tasktap.Details(launch_ns=launch_ns, sequence=task))
        for task, launch_ns in enumerate(expected_times)
    ]
    assert [(gap.count, gap.unit, gap.reason.partition(" must be Unix")[0]) for gap in events.gaps] == [
        (2, "records", "times"),
        (30, "host records", "launch_ns"),
    ]
    assert_ledgers_balanced(events[-1].ledgers)
