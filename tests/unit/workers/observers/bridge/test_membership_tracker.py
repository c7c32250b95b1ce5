"""A bridge's memberships, from team events, snapshots and batches."""

from tasktap import Job, Team
from tasktap.schemas.fleet import TeamMembership
from tasktap.schemas.teams import GroupMembership
from tasktap.workers.observers.bridge.membership_tracker import MembershipTracker

from support.batches import make_rows, make_task_batch


def test_apply_snapshot_older_than_team_keeps_team():
    memberships = MembershipTracker()
    memberships.update_team(Team(name="left", origin="user", devices=(0,), ranks=(0,), size=1), time_ns=20)
    memberships.apply_snapshot([], time_ns=10)
    assert memberships.get_team_names(channel=1, device=0) == ("left",)
    memberships.apply_snapshot([], time_ns=30)
    assert memberships.get_team_names(channel=1, device=0) == ()


def test_register_batch_groups_names_teams_after_cross_host_id():
    job = Job(rank=5, size=8, name="pod-1", rendezvous="node-0:29500")
    groups = (GroupMembership(group="tp", rank=1, size=4),)
    memberships = MembershipTracker()
    memberships.register_batch_groups(make_task_batch(make_rows([0], [1]), job=job, groups=groups))
    assert memberships.get_memberships(channel=1, device=0) == (
        TeamMembership(team="job:node-0:29500", origin="job", rank=5, size=8),
        TeamMembership(team="job:node-0:29500/tp", origin="group", rank=1, size=4),
    )
