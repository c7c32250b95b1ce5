"""Wrong or skewed task times must not corrupt or freeze the figures of other tasks."""

import numpy as np
import pytest

from tasktap import NO_SUBTASK, NO_VALUE, Snapshot
from tasktap.scripts.top.host_model import HostTopModel
from tasktap.workers.observers.watcher.summarizer import ChannelSummarizer
from tasktap.workers.stats.clock_skew import (
    MAX_BACKLOG_NS,
    MAX_LEAD_NS,
    ClockSkewCorrector,
    get_observation_start_ns,
)
from tasktap.workers.stats.row_counts import RowCounts
from tasktap.workers.stats.timeline import BusyTimeline

from support.batches import EPOCH_NS, make_live_batch, make_rows, make_task_batch
from support.snapshots import make_channel_snapshot, make_open_tasks

SECOND_NS = 10**9
HOUR_NS = 3600 * SECOND_NS
WRONG_TIMES = {
    "end an hour ahead": (0, HOUR_NS),
    "start and end an hour ahead": (HOUR_NS, HOUR_NS + 1000),
    "start in 1970": (1 - EPOCH_NS, 0),
}
with_wrong_times = pytest.mark.parametrize(("start_ns", "end_ns"), WRONG_TIMES.values(), ids=WRONG_TIMES)


def make_steady_batches(seconds, skew_ns=0, channel=1, duration_ns=250_000):
    """Return 10 batches a second, with a task each millisecond."""
    return [
        make_live_batch(
            make_rows(starts_ns + skew_ns, starts_ns + skew_ns + duration_ns),
            starts_ns[-1] + 10**6,
            channel=channel,
        )
        for starts_ns in np.split(np.arange(1000 * seconds) * 10**6, 10 * seconds)
    ]


def measure_busy_ns(batches):
    corrector = ClockSkewCorrector()
    timeline = BusyTimeline()
    for batch in map(corrector.align_batch, batches):
        assert batch.to_numpy()["end_ns"].max() <= batch.published_ns + MAX_LEAD_NS
        timeline.add_rows(batch.to_numpy(), get_observation_start_ns(batch))
    return timeline.busy_ns


@with_wrong_times
def test_one_wrong_task_is_invalid_and_adds_no_busy_time(start_ns, end_ns):
    wrong_batch = make_live_batch(make_rows([start_ns], [end_ns]), 0)
    assert RowCounts.from_rows(ClockSkewCorrector().align_batch(wrong_batch).to_numpy()).invalid_count == 1
    assert measure_busy_ns([wrong_batch, *make_steady_batches(4)]) == SECOND_NS


@pytest.mark.parametrize("skew_ns", [SECOND_NS // 2, 3 * SECOND_NS, HOUR_NS])
def test_job_whose_clock_is_ahead_keeps_its_busy_time(skew_ns):
    assert measure_busy_ns(make_steady_batches(4, skew_ns)) == SECOND_NS


def test_job_whose_clock_is_behind_keeps_its_busy_time_after_the_first_second():
    assert measure_busy_ns(make_steady_batches(10, -HOUR_NS)) == pytest.approx(0.25 * 9 * SECOND_NS, rel=0.02)


def test_wrong_task_of_job_whose_clock_is_behind_is_invalid_and_keeps_the_offset():
    for start_ns, end_ns in [
        (3 * SECOND_NS - HOUR_NS, -HOUR_NS // 2),
        (1 - EPOCH_NS, 3 * SECOND_NS - HOUR_NS),
    ]:
        corrector = ClockSkewCorrector()
        batches = make_steady_batches(4, -HOUR_NS)
        for batch in batches[:30]:
            corrector.align_batch(batch)
        wrong_batch = make_live_batch(make_rows([start_ns], [end_ns]), 3 * SECOND_NS)
        assert RowCounts.from_rows(corrector.align_batch(wrong_batch).to_numpy()).invalid_count == 1
        next_batch = corrector.align_batch(batches[30])
        assert 0 <= next_batch.published_ns - next_batch.to_numpy()["end_ns"].max() < 10**6


def test_job_whose_lagging_clock_steps_forward_keeps_its_busy_time():
    batches = make_steady_batches(10, -HOUR_NS)[:50] + make_steady_batches(10, -HOUR_NS // 2)[50:]
    assert measure_busy_ns(batches) == pytest.approx(0.25 * 9 * SECOND_NS, rel=0.02)


def test_backlog_from_before_the_channel_opened_is_not_shifted():
    starts_ns = np.arange(100) * 30 * SECOND_NS - HOUR_NS
    batches = [
        make_live_batch(make_rows([start], [start + SECOND_NS]), index * 10**8)
        for index, start in enumerate(starts_ns)
    ]
    assert measure_busy_ns(batches) == 0


def test_job_whose_clock_is_corrected_keeps_its_busy_time():
    batches = make_steady_batches(4, HOUR_NS)[:20] + make_steady_batches(4)[20:]
    assert measure_busy_ns(batches) == pytest.approx(SECOND_NS, rel=0.001)


def test_busy_time_stays_within_elapsed_time():
    # Each second, a simulator publishes a fully busy minute.
    starts_ns = np.arange(600) * SECOND_NS // 10
    batches = [
        make_live_batch(
            make_rows(starts_ns + shift_ns, starts_ns + shift_ns + SECOND_NS // 10), second * SECOND_NS
        )
        for second, shift_ns in enumerate(range(-HOUR_NS, HOUR_NS, 60 * SECOND_NS))
    ]
    assert 59 * SECOND_NS < measure_busy_ns(batches) <= len(batches) * SECOND_NS + MAX_BACKLOG_NS


def test_replayed_times_are_not_checked():
    batch = make_task_batch(make_rows([0], [HOUR_NS]))
    assert ClockSkewCorrector().align_batch(batch) is batch
    assert get_observation_start_ns(batch) == 0


@pytest.mark.parametrize(
    "first_job",
    [
        *([make_live_batch(make_rows([start], [end]), 0)] for start, end in WRONG_TIMES.values()),
        make_steady_batches(1, HOUR_NS, duration_ns=900_000),
        make_steady_batches(1, HOUR_NS - EPOCH_NS, duration_ns=900_000),
    ],
    ids=[*WRONG_TIMES, "clock an hour ahead", "clock in 1970"],
)
def test_top_shows_a_later_job_after_wrong_times(first_job):
    top = HostTopModel()
    for batch in [*first_job, *make_steady_batches(8, channel=2)[40:]]:
        top.add_event(batch)
    channels = [make_channel_snapshot(channel=1), make_channel_snapshot(channel=2)]
    for _ in range(3):
        top.add_event(Snapshot(time_ns=EPOCH_NS + 8 * SECOND_NS, processes=[], channels=channels, teams=[]))
    view = top.build_device_view(top.device_ids[0], 20)
    assert (view.busy_share, view.tasks_per_second) == pytest.approx((0.25, 1000), rel=0.01)
    assert view.busy_history[:10] == [None] * 10


@with_wrong_times
def test_summarizer_reports_open_task_after_a_wrong_task(start_ns, end_ns):
    summarizer = ChannelSummarizer()
    summarizer.add_batch(make_live_batch(make_rows([0, start_ns], [1000, end_ns], name=1), 0, ["mm"]))
    channel = make_channel_snapshot(make_open_tasks([2000]))
    first, second = (summarizer.summarize_channel(channel, now_ns) for now_ns in (0, SECOND_NS))
    assert first.completed.longest_work_ns == 1000
    assert [task.age_ns for task in second.open_tasks] == [SECOND_NS]


def test_summarizer_reports_open_task_of_job_whose_clock_is_behind():
    summarizer = ChannelSummarizer()
    for batch in make_steady_batches(3, -HOUR_NS):
        summarizer.add_batch(batch)
    channel = make_channel_snapshot(make_open_tasks([3 * SECOND_NS - HOUR_NS]))
    summarizer.summarize_channel(channel, 0)
    assert [task.age_ns for task in summarizer.summarize_channel(channel, SECOND_NS).open_tasks] == [
        SECOND_NS
    ]


def test_align_batch_shifts_launch_ns_with_its_task():
    corrector = ClockSkewCorrector()
    # The clock steps ahead after the first task. In the second batch, the offset is already known.
    for starts_ns in (np.array([0, *[HOUR_NS] * 4]), np.full(5, HOUR_NS)):
        rows = make_rows(
            starts_ns, starts_ns + 10, subtask=[NO_SUBTASK, NO_SUBTASK, 0, NO_SUBTASK, NO_SUBTASK]
        )
        launch_times_ns = rows["start_ns"][rows["subtask"] == NO_SUBTASK] - [1, 2, 3, 4]
        launch_times_ns[2] = NO_VALUE
        batch = make_live_batch(
            rows, 100, attribute_columns={"launch_ns": launch_times_ns, "sequence": [5, 6, 7, 8]}
        )
        tasks = list(corrector.align_batch(batch))
        assert all(task.end_ns <= EPOCH_NS + 100 for task in tasks)
        assert [task.details.launch_ns and task.start_ns - task.details.launch_ns for task in tasks] == [
            1,
            2,
            None,
            4,
        ]
        assert [task.details.sequence for task in tasks] == [5, 6, 7, 8]
        assert batch.get_encoded_attributes()["launch_ns"].tolist() == launch_times_ns.tolist()
