"""A report of a job's team in one pass, which must equal a report of only the team's channels."""

from tasktap import ChannelClosed, Gap, Team, TeamChanged
from tasktap.schemas.summaries import Thresholds
from tasktap.schemas.teams import GroupMembership
from tasktap.schemas.wire import NO_TIME, Status
from tasktap.scripts.report import offline_diagnosis
from tasktap.scripts.report.builder import ReportBuilder
from tasktap.scripts.report.job_team_pruner import JobTeamPruner

from support.batches import make_rows, make_task_batch
from support.report_builders import build_report

TEAM_GROUPS = (GroupMembership(group="g"),)


def make_channel_events(channel, *, device, groups):
    """Return a completed and an unfinished task that precede `groups`, a later task, a gap and the end."""
    first_rows = make_rows([channel, 50 - channel], [10 * channel, 0], name=1)
    first_rows["end_ns"][1] = NO_TIME
    first_rows["status"][1] = Status.UNFINISHED
    last_rows = make_rows([100 * channel], [110 * channel], name=1)
    return [
        make_task_batch(first_rows, [f"kernel {channel}"], device, channel, groups=()),
        make_task_batch(last_rows, ["shared"], device, channel, groups=groups),
        Gap(channel=channel, device=device, stage="source", reason="dropped", count=channel, unit="records"),
        ChannelClosed(channel=channel, device=device, source="test", tasks=3, ledgers=(), error=None),
    ]


def make_team_event(name, channel):
    team = Team(name=name, origin="job", devices=(0,), ranks=(0,), size=1, channels=(channel,))
    return TeamChanged(team, time_ns=0)


def test_pruned_report_equals_report_of_member_channels():
    member_events = [
        *make_channel_events(2, device=0, groups=TEAM_GROUPS),
        *make_channel_events(5, device=0, groups=TEAM_GROUPS),
    ]
    team_events = [make_team_event("job:g", 2), make_team_event("job:g#2", 3), make_team_event("job:g", 5)]
    events = [
        *make_channel_events(1, device=0, groups=()),
        *member_events,
        *make_channel_events(3, device=0, groups=TEAM_GROUPS),
        *make_channel_events(4, device=1, groups=()),
        *team_events,
    ]
    shared_devices = {member_events[0].device_id}
    with ReportBuilder(10, shared_devices, can_remove_channels=True) as builder:
        pruner = JobTeamPruner("job:g", builder.remove_channel)
        for event in events:
            builder.add_event(event)
            pruner.add_event(event)
        pruner.remove_non_members()
        report = builder.build_report(["test"], "job:g")
    assert report == build_report(member_events + team_events, team="job:g", shared_devices=shared_devices)
    (device,) = report.devices
    assert (device.tasks, device.busy_ns) == (6, 48 + 20 + 50)
    assert [task.name for task in device.unfinished_tasks] == ["kernel 5", "kernel 2"]
    assert [loss.count for loss in report.losses] == [2, 5]
    assert [team.name for team in report.teams] == ["job:g"]


def test_pruner_removes_channel_without_group_as_soon_as_it_closes():
    removed_channels = []
    pruner = JobTeamPruner("job:g", removed_channels.append)
    for channel, groups in ((1, TEAM_GROUPS), (2, ())):
        for event in make_channel_events(channel, device=0, groups=groups):
            pruner.add_event(event)
    assert removed_channels == [2]
    pruner.remove_non_members()
    assert removed_channels == [2, 1]


def test_removed_channel_does_not_count_towards_diagnosis_limits(monkeypatch):
    monkeypatch.setattr(offline_diagnosis, "MAX_SUMMARIES", 3)
    diagnosis = offline_diagnosis.OfflineDiagnosis(Thresholds())
    starts_ns = [index * Thresholds().summary_period_ns for index in range(6)]
    rows = make_rows(starts_ns, [start_ns + 1 for start_ns in starts_ns])
    diagnosis.add_event(make_task_batch(rows, channel=1))
    assert diagnosis.is_partial
    diagnosis.remove_channel(1)
    diagnosis.add_event(make_task_batch(rows[:3], channel=2))
    assert not diagnosis.is_partial
