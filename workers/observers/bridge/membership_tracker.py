"""Tracking of the fleet teams that each channel of a run belongs to.

Each batch lists the groups of its channel. A team's event reaches the bridge before any later task, but it
can overtake earlier ones. So a device joins a user's team at the event, and leaves only at a snapshot, which
follows every task that was published before it.
"""

from collections.abc import Callable

import msgspec

from tasktap import Job, TaskBatch, Team
from tasktap.schemas.fleet import TeamMembership
from tasktap.schemas.teams import make_job_team_name, strip_host_suffix, strip_number_suffix


class MembershipTracker(msgspec.Struct, array_like=True):
    user_team_devices: dict[str, tuple[int, ...]] = {}
    job_memberships: dict[int, dict[str, TeamMembership]] = {}  # By channel, then by team name.
    # The time of the last change of each user team, until a snapshot is newer.
    team_changed_ns: dict[str, int] = {}

    def update_team(self, team: Team, time_ns: int) -> None:
        """If `team` is a user's, add the members that it had at `time_ns`, and remove none."""
        if team.origin == "user":
            previous_devices = self.user_team_devices.get(team.name, ())
            self.user_team_devices[team.name] = tuple(dict.fromkeys((*team.devices, *previous_devices)))
            self.team_changed_ns[team.name] = time_ns

    def apply_snapshot(self, teams: list[Team], time_ns: int) -> None:
        """Replace the users' teams with those of a snapshot, except any that changed after its `time_ns`."""
        self.team_changed_ns = {
            name: changed_ns for name, changed_ns in self.team_changed_ns.items() if changed_ns >= time_ns
        }
        newer_teams = {name: self.user_team_devices[name] for name in self.team_changed_ns}
        snapshot_teams = {team.name: team.devices for team in teams if team.origin == "user"}
        self.user_team_devices = snapshot_teams | newer_teams

    def register_job(self, channel: int, job: Job) -> None:
        """If `channel` is new, add it to the team of `job`."""
        if channel in self.job_memberships:
            return
        self.job_memberships[channel] = {}
        if job.cross_host_id:
            name = make_job_team_name(job.cross_host_id)
            self.job_memberships[channel][name] = TeamMembership(
                team=name, origin="job", rank=job.rank, size=job.size
            )

    def register_batch_groups(self, batch: TaskBatch) -> None:
        """Add the channel of `batch` to the team of each of its communicator groups."""
        self.register_job(batch.channel, batch.job)
        for membership in batch.groups or ():
            name = make_job_team_name(batch.job.cross_host_id or batch.job.name, membership.group)
            self.job_memberships[batch.channel][name] = TeamMembership(
                team=name, origin="group", rank=membership.rank, size=membership.size
            )

    def remove_closed_channels(self, is_closed: Callable[[int], bool]) -> None:
        for channel in list(filter(is_closed, self.job_memberships)):
            del self.job_memberships[channel]

    def get_memberships(self, channel: int, device: int) -> tuple[TeamMembership, ...]:
        user_memberships = (
            TeamMembership(team=name, origin="user", rank=devices.index(device))
            for name, devices in self.user_team_devices.items()
            if device in devices
        )
        return (*self.job_memberships.get(channel, {}).values(), *user_memberships)

    def get_team_names(self, channel: int, device: int) -> tuple[str, ...]:
        return tuple(membership.team for membership in self.get_memberships(channel, device))


def resolve_team_names(names: frozenset[str], host: str, job: Job) -> set[str]:
    """Return `names`, and the fleet's name of each that a view shows differently for a channel of `job`.

    `top --nats` appends `@HOST` to a team that it has split. A host names a group after `job.name`, and
    appends `#2` to tell two groups apart, both of which then match.
    """
    local_prefix = make_job_team_name(job.name, "")
    resolved_names = set(names)
    for name in names:
        base_name = strip_number_suffix(strip_host_suffix(name, host))
        resolved_names.add(base_name)
        if job.cross_host_id and base_name.startswith(local_prefix):
            resolved_names.add(make_job_team_name(job.cross_host_id, base_name.removeprefix(local_prefix)))
    return resolved_names
