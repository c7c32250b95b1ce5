"""How long the reader of a growing capture waits for launches, names and HCCL records."""

import pytest

from support.captures import RECORD_BYTES, make_collectives_capture, make_operators_capture
from support.follow_harness import FollowHarness, IncrementalCaptureWriter

DEVICE_LOG = "stars_soc"
AGING_TRACKS = "aging.compact.task_track"
HASH_DICTIONARY = "hash_dic"


def add_classic_expand_spec(capture):
    """Without this record, the reader waits for the id mode until the first records are overdue."""
    capture.host_logs["unaging.compact.expand_stream_spec"] = [b"\x5a\x5a".ljust(RECORD_BYTES, b"\0")]


def get_published_names(harness):
    return [task.name for task in harness.published_events.tasks]


def test_reader_publishes_tasks_as_soon_as_their_late_names_arrive(tmp_path, fake_clock):
    capture = make_operators_capture(100)
    add_classic_expand_spec(capture)
    writer = IncrementalCaptureWriter(capture.write(tmp_path), tmp_path)
    with FollowHarness(writer.path, fake_clock) as harness:
        writer.write(1, exclude=[HASH_DICTIONARY])
        harness.run_for(2)
        assert get_published_names(harness) == []
        writer.write(1)
        harness.run_for(0.2)
        assert get_published_names(harness) == [f"op{task}" for task in range(99)]
        harness.run_for(3)  # The last task times out, because no later host record shows it to be complete.
        assert len(harness.published_events.tasks) == 100
        assert harness.published_events.gaps == []
        harness.run_for(60)
        assert not harness.producer.is_closed


@pytest.mark.parametrize(
    ("delayed_series", "late_item"), [(HASH_DICTIONARY, "name"), (AGING_TRACKS, "launch")]
)
def test_reader_after_five_seconds_publishes_tasks_unnamed_and_counts_them(
    tmp_path, fake_clock, delayed_series, late_item
):
    writer = IncrementalCaptureWriter(make_operators_capture(100).write(tmp_path), tmp_path)
    with FollowHarness(writer.path, fake_clock) as harness:
        writer.write(0.5, DEVICE_LOG, AGING_TRACKS, exclude=[delayed_series])
        writer.write(1, exclude=[delayed_series, DEVICE_LOG, AGING_TRACKS])
        harness.run_for(4.9)
        assert get_published_names(harness) == []
        harness.run_for(0.3)
        assert get_published_names(harness) == [""] * 50
        writer.write(1)
        writer.write_end_info()
        events = harness.run_to_end()
    assert [task.name for task in events.tasks[50:]] == [f"op{task}" for task in range(50, 100)]
    assert {(gap.reason, gap.unit) for gap in events.gaps} == {
        (f"a {late_item} was not logged in time", "names")
    }
    assert sum(gap.count for gap in events.gaps) == 50


@pytest.mark.parametrize("earlier_collective_count", [0, 1])
def test_reader_delays_a_collective_without_hccl_records_by_one_second(
    tmp_path, fake_clock, earlier_collective_count
):
    capture = make_collectives_capture(earlier_collective_count)
    add_classic_expand_spec(capture)
    for task, name in enumerate(["hcom_allReduce_", "matmul", "matmul"], start=1):
        time_us = 1_500_000 * task
        capture.add_launch(1, task, time_us, "kernel")
        capture.add_span(time_us - 1, time_us + 1, name)
        capture.add_task_records(1, task, time_us + 10)
    writer = IncrementalCaptureWriter(capture.write(tmp_path), tmp_path)
    with FollowHarness(writer.path, fake_clock) as harness:
        writer.write(1)
        harness.run_for(0.8)
        assert [task.name for task in harness.published_events.tasks if task.task > 0] == []
        harness.run_for(0.6)
        names = [task.name for task in harness.published_events.tasks if task.task > 0]
        assert names == ["hcom_allReduce_", "matmul"]
