"""Creating, changing and destroying teams."""

import pytest

import tasktap
from tasktap.client.team_filter import TeamFilter
from tasktap.schemas import control, limits
from tasktap.schemas.process_messages import ChannelIdentity
from tasktap.schemas.teams import GroupMembership, TeamSplit
from tasktap.supervisor.accelerator_resource import AcceleratorResource
from tasktap.supervisor.team_registry import TeamRegistry

from support.pipeline_harness import PublishedEventList


def create_registry():
    """Return a registry of devices 0 to 7, and the list of the events that it publishes."""
    published_events = PublishedEventList()
    registry = TeamRegistry(
        range(8),
        max_teams=40,
        publish_event=published_events.append,
        resource=AcceleratorResource("npu", "910B"),
        allows_new_devices=False,
    )
    return registry, published_events


def join_group(registry, *, channel, device, group, rank, size, job=None):
    identity = ChannelIdentity(run="", channel=channel, device=device, source="", job=job or tasktap.Job())
    registry.add_group_member(identity, GroupMembership(group=group, rank=rank, size=size))


def test_nested_split_resolves_through_parent_and_outlives_it():
    registry, _ = create_registry()
    registry.create_team("odd", TeamSplit(4, 1, 2))
    registry.create_team("nested", TeamSplit(2, 1, 2, "odd"))
    world, odd, nested = registry.list_teams()
    assert nested.devices == (3, 7)
    assert nested.translate(1, odd) == 3
    assert nested.translate(0, world) == 3
    assert odd.translate(0, nested) is None
    with pytest.raises(tasktap.TasktapError, match="no rank 2"):
        nested.translate(2, world)
    assert registry.handle_request(control.LeaveTeam("odd", None)).teams == [world, nested]


@pytest.mark.parametrize(
    ("team_request", "reason"),
    [
        (control.CreateTeam("a", TeamSplit(5, 0, 2)), "ends at rank 8, but world has 8"),
        (control.CreateTeam("a", TeamSplit(3, 0, 1, "pair")), "ends at rank 2, but pair has 2"),
        (control.CreateTeam("a", TeamSplit(0)), "at least 1"),
        (control.CreateTeam("a", TeamSplit(1, -1)), "at least 0"),
        (control.CreateTeam("a", TeamSplit(1, parent="b")), "no team called 'b'"),
        (control.CreateTeam("a", [1, 1]), "only once"),
        (control.CreateTeam("a", [8]), "no device 8"),
        (control.CreateTeam("job:a", [1]), "cannot name a team"),
        (control.CreateTeam("world", [1]), "already"),
        (control.JoinTeam("pair", [0]), "only once"),
        (control.LeaveTeam("pair", [5]), "not in the team"),
        (control.LeaveTeam("world", None), "cannot be changed or destroyed"),
    ],
)
def test_invalid_request_is_refused_published_and_changes_nothing(team_request, reason):
    registry, published_events = create_registry()
    registry.create_team("pair", [0, 1])
    previous_teams = registry.list_teams()
    expected_event_type = (
        tasktap.ScaleDownFailed if isinstance(team_request, control.LeaveTeam) else tasktap.ScaleUpFailed
    )
    assert reason in registry.handle_request(team_request).reason
    assert (registry.list_teams(), type(published_events[-1]), published_events[-1].group) == (
        previous_teams,
        expected_event_type,
        team_request.name,
    )


def test_team_limit_excludes_job_teams_and_destruction_is_newest_first():
    registry, published_events = create_registry()
    for index in range(limits.MAX_JOB_TEAMS + 5):
        join_group(registry, channel=1, device=0, group=f"g{index}", rank=0, size=2)
    for index in range(39):
        registry.create_team(f"t{index}", [0])
    assert "40 teams, the world included" in registry.handle_request(control.CreateTeam("more", [0])).reason
    names = [team.name for team in registry.list_teams()]
    assert len(names) == 40 + limits.MAX_JOB_TEAMS
    published_events.clear()
    registry.destroy_all_teams()
    assert [event.group for event in published_events.get_events_of_type(tasktap.ScaleDown)] == names[:0:-1]


def test_same_group_name_in_two_jobs_creates_two_teams():
    registry, _ = create_registry()
    for channel, (device, rank) in enumerate([(1, 1), (0, 0), (4, 0), (5, 1)], 1):
        for _ in range(2):
            join_group(registry, channel=channel, device=device, group="0", rank=rank, size=2)
    assert [(team.name, team.devices, team.channels) for team in registry.list_teams()[1:]] == [
        ("job:0", (0, 1), (2, 1)),
        ("job:0#2", (4, 5), (3, 4)),
    ]


def test_ranks_with_same_device_number_form_one_team():
    registry, published_events = create_registry()
    for rank in range(3):
        job = tasktap.Job(rank=rank, has_local_device_number=True)
        join_group(registry, channel=rank + 1, device=0, group="all", rank=rank, size=3, job=job)
        if rank > 0:
            join_group(registry, channel=rank + 1, device=0, group="pair", rank=rank - 1, size=2, job=job)
    _, full_team, pair = registry.list_teams()
    assert (full_team.name, full_team.devices, full_team.ranks) == ("job:all", (0, 0, 0), (0, 1, 2))
    assert [full_team.translate(rank, pair) for rank in range(3)] == [None, 0, 1]
    registry.remove_channel(1)
    assert [event.group for event in published_events.get_events_of_type(tasktap.ScaleDown)] == ["job:all"]


def test_team_destruction_does_not_filter_out_earlier_events():
    registry, published_events = create_registry()
    registry.create_team("pair", [0, 1])
    team_filter = TeamFilter("pair")
    team_filter.start_run(registry.list_teams())
    registry.destroy_all_teams()
    team_filter.process_event(published_events.get_events_of_type(tasktap.TeamChanged)[-1])
    gaps = [tasktap.Gap(1, device, "ring", "", 1, "records") for device in (1, 2)]
    assert [team_filter.process_event(gap) for gap in gaps] == [gaps[:1], []]
