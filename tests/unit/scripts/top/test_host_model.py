"""`HostTopModel`."""

import numpy as np
import pytest

from tasktap import ChannelOpened, Gap, Kind, NewRun, Snapshot, Status
from tasktap.client.snapshot import ChannelSnapshot
from tasktap.schemas.control import ChannelStatus
from tasktap.scripts.top import text_tables
from tasktap.scripts.top.host_model import HostTopModel
from tasktap.workers.stats.open_task_ages import SOURCE_LATENCY_NS

from support.batches import EPOCH_NS, make_live_batch, make_rows, make_task_batch
from support.snapshots import make_channel_snapshot, make_open_tasks

SECOND_NS = 10**9
MILLISECOND_NS = 10**6


def add_snapshots(model, seconds, running=None, is_up=True, **status):
    """Add three snapshots: for the backlog, for a trusted time, and to apply that time. Return the view."""
    status = ChannelStatus(1, 0, "test", "open", None, 0, (), 0, 0, EPOCH_NS, **status)
    for _ in range(3):
        model.add_event(
            Snapshot(
                EPOCH_NS + int(seconds * SECOND_NS), [], [ChannelSnapshot(status, is_up, 0, running)], []
            )
        )
    return model.build_device_view(model.device_ids[0], 4)


def add_steady_tasks(model, first_second, seconds):
    """Add 1,000 tasks per second, with a busy share of 25%."""
    for starts in np.split(np.arange(1000 * seconds) * 10**6 + first_second * SECOND_NS, 20 * seconds):
        model.add_event(make_task_batch(make_rows(starts, starts + 250_000, name=1), ["step"]))


def get_open_task_ages(model, time_ns, channel):
    model.add_event(Snapshot(EPOCH_NS + time_ns, [], [channel], []))
    return [running.age_ns for running in model.build_device_view(model.device_ids[0], 0).running_tasks]


def test_device_view_follows_busy_idle_hung_and_down_states():
    model = HostTopModel()
    add_steady_tasks(model, 0, 4)
    view = add_snapshots(model, 4)
    assert (view.busy_share, view.tasks_per_second) == pytest.approx((0.25, 1000), rel=0.01)
    assert view.busy_history == [None, 0.25, 0.25, 0.25]

    view = add_snapshots(model, 8)
    assert (view.busy_share, view.tasks_per_second, view.busy_history) == (0, 0, [0.25, 0.25, 0, 0])

    hung = make_rows([9 * SECOND_NS], [0], name=1, kind=Kind.COMMUNICATION, status=Status.UNFINISHED)
    add_snapshots(model, 10, make_task_batch(hung, ["reduce"]))
    view = add_snapshots(model, 13, make_task_batch(hung, ["reduce"]))
    assert (view.busy_share, view.compute_share, view.communication_share, view.busy_history) == (
        1,
        0,
        1,
        [0, 0, 1, 1],
    )
    assert [(running.task.name, running.age_ns) for running in view.running_tasks] == [
        ("reduce", 4 * SECOND_NS - SOURCE_LATENCY_NS)
    ]

    view = add_snapshots(model, 20, is_up=False)
    assert (view.state, view.busy_share, view.tasks_per_second, view.running_tasks) == (
        "down",
        None,
        None,
        [],
    )


def test_paused_time_is_unobserved_and_not_idle():
    model = HostTopModel()
    add_steady_tasks(model, 0, 2)
    assert add_snapshots(model, 4, condition="paused").busy_share is None
    add_steady_tasks(model, 4, 2)
    assert add_snapshots(model, 6, condition="reading").busy_history == pytest.approx(
        [0.25, None, None, 0.25], abs=0.01
    )


def test_replay_uses_its_own_clock():
    model = HostTopModel()
    now_seconds = 10**6
    add_snapshots(model, now_seconds + 5, is_live=False)
    add_steady_tasks(model, 0, 3)
    running = make_task_batch(
        make_rows([2 * SECOND_NS], [0], kind=Kind.SYNC, status=Status.UNFINISHED), first=3000
    )
    view = add_snapshots(model, now_seconds + 8, running, is_live=False)
    assert (view.busy_share, view.running_tasks[0].age_ns) == pytest.approx((0.25, SECOND_NS), rel=0.01)


@pytest.mark.parametrize("is_live", [True, False])
def test_age_ignores_batches_newer_than_the_snapshot(is_live):
    model = HostTopModel()
    model.add_event(make_task_batch(make_rows([0], [10_000])))
    model.add_event(
        make_task_batch(make_rows([0, 79 * MILLISECOND_NS], [58_000, 80 * MILLISECOND_NS]), first=1)
    )
    channel = make_channel_snapshot(make_open_tasks([0], published_tasks=1), is_live=is_live)
    assert get_open_task_ages(model, 80 * MILLISECOND_NS, channel) == [10_000]


def test_first_task_after_idle_time_is_new():
    model = HostTopModel()
    for time_ns in (8 * SECOND_NS, 9 * SECOND_NS):
        get_open_task_ages(model, time_ns, make_channel_snapshot(make_open_tasks([])))
    channel = make_channel_snapshot(make_open_tasks([10 * SECOND_NS]))
    assert get_open_task_ages(model, 10 * SECOND_NS + 80 * MILLISECOND_NS, channel) == [0]


def test_unread_records_add_neither_age_nor_idle_time():
    model = HostTopModel()
    model.add_event(make_live_batch(make_rows([0], [SECOND_NS]), SECOND_NS))
    running = make_open_tasks([SECOND_NS], published_tasks=1)
    for second in range(1, 8):
        channel = make_channel_snapshot(running, taken_records=second, pending_records=100)
        assert get_open_task_ages(model, second * SECOND_NS, channel) == [0]
    assert model.build_device_view(model.device_ids[0], 0).busy_share == 1
    channel = make_channel_snapshot(running, taken_records=107)
    assert get_open_task_ages(model, 8 * SECOND_NS, channel) == [7 * SECOND_NS - SOURCE_LATENCY_NS]


@pytest.mark.parametrize(
    ("is_live", "expected_age_ns"), [(True, 3 * SECOND_NS - SOURCE_LATENCY_NS), (False, 0)]
)
@pytest.mark.parametrize("start_ns", [-3600 * SECOND_NS, 3600 * SECOND_NS])
def test_age_is_not_measured_against_another_clock(start_ns, is_live, expected_age_ns):
    model = HostTopModel()
    channel = make_channel_snapshot(make_open_tasks([start_ns]), is_live=is_live)
    assert get_open_task_ages(model, 0, channel) == [0]
    assert get_open_task_ages(model, 3 * SECOND_NS, channel) == [expected_age_ns]


def test_replay_events_have_replay_times():
    model = HostTopModel()
    model.add_event(ChannelOpened(1, 0, "test"))
    model.add_event(make_task_batch(make_rows([0], [2 * SECOND_NS])))
    model.add_event(Gap(1, 0, "source", "slices deleted", 5, "records"))
    assert [unix_seconds for unix_seconds, _ in model.event_log] == [None, EPOCH_NS / SECOND_NS + 2]
    assert text_tables.render_event_line(*model.event_log[0], 80).plain == "--:--:-- device 0: reading test"


def test_cumulative_history_skips_the_time_between_captures():
    model = HostTopModel(is_cumulative=True)
    model.add_event(make_task_batch(make_rows([0], [200])))
    model.add_event(
        make_task_batch(make_rows([10**15, 10**15 + 150], [10**15 + 50, 10**15 + 200]), channel=2)
    )
    for _ in range(3):
        model.add_event(Gap(2, 0, "source", "slices deleted", 5, "records"))
    view = model.build_device_view(model.device_ids[0], 4)
    assert (view.busy_share, view.busy_history, view.has_losses) == (0.75, [1, 1, 0.5, 0.5], True)
    assert text_tables.render_loss_summary(model.losses).plain == "lost 15 records in 3 gaps"
    assert [event.count for _, event in model.event_log] == [15]


def test_new_run_after_an_unclean_end_reports_unseen_tasks():
    model = HostTopModel()
    add_steady_tasks(model, 0, 1)
    model.add_event(NewRun("b", "a", previous_ended=True))
    assert (
        model.device_ids,
        model.get_kernel_summaries(None),
        text_tables.render_loss_summary(model.losses).plain,
    ) == (
        [],
        [],
        "nothing lost",
    )
    model.add_event(NewRun("c", "b", previous_ended=False))
    assert text_tables.render_loss_summary(model.losses).plain == "some tasks unseen"
