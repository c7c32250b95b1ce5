"""Teams across hosts, built from the memberships in the summaries of channels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from tasktap.schemas.events import PeerDevice
from tasktap.schemas.fleet import ChannelSummary, TeamMembership
from tasktap.schemas.summaries import ChannelKey, ComparisonGroup
from tasktap.schemas.teams import add_host_suffix


class FleetTeam(msgspec.Struct, frozen=True):
    name: str
    origin: str  # "user", "job" or "group".
    size: int  # It can exceed the number of `members`.
    members: tuple[PeerDevice, ...]  # Sorted by rank. Those of a user's team are sorted by host first.
    communicates: bool

    @property
    def comparison_group(self) -> ComparisonGroup:
        return ComparisonGroup(
            name=self.name,
            channel_keys=tuple(
                ChannelKey(host=member.host, channel=member.channel, run=member.run)
                for member in self.members
            ),
            size=None if self.origin == "user" else self.size,
            is_unconfirmed=not self.communicates,
        )


class _TeamMember(NamedTuple):
    channel: ChannelSummary
    membership: TeamMembership
    is_host_silent: bool

    @property
    def host(self) -> str:
        return self.channel.summary.channel_key.host

    @property
    def run(self) -> str:
        return self.channel.summary.channel_key.run

    @property
    def rank_priority(self) -> tuple[bool, bool]:
        """Of the members with one rank, those with the highest priority are kept.

        A child process of a rank, such as a data loader, inherits that rank but runs no collective.
        """
        return not self.is_host_silent, self.channel.collectives > 0


def build_fleet_teams(
    channels: Iterable[tuple[ChannelSummary, bool]], min_sizes: Mapping[str, int]
) -> dict[str, FleetTeam]:
    """Return the teams by name. Each of `channels` is paired with whether its host is silent.

    `min_sizes` holds earlier sizes by team name, because a job does not shrink when its ranks die.
    """
    members_by_team: dict[str, list[_TeamMember]] = defaultdict(list)
    for channel, is_host_silent in channels:
        for membership in channel.memberships:
            member = _TeamMember(channel=channel, membership=membership, is_host_silent=is_host_silent)
            members_by_team[membership.team].append(member)
    teams = {}
    for name, members in members_by_team.items():
        if members[0].membership.origin == "user":
            teams[name] = _build_team(name, members, min_sizes.get(name, 0))
            continue
        for job_name, job_members in _split_conflicting_jobs(name, members):
            teams[job_name] = _build_team(job_name, job_members, min_sizes.get(job_name, 0))
    return teams


def _split_conflicting_jobs(name: str, members: list[_TeamMember]) -> Iterator[tuple[str, list[_TeamMember]]]:
    """Yield the team, or one team named `NAME@HOST` for each host if `members` are of several jobs.

    In that case only the ranks of one host are known to belong together.
    """
    max_priority_by_rank: dict[int | None, tuple[bool, bool]] = {}
    for member in members:
        rank = member.membership.rank
        priority = member.rank_priority
        max_priority_by_rank[rank] = max(priority, max_priority_by_rank.get(rank, priority))
    members = [
        member
        for member in members
        if member.membership.rank is None
        or member.rank_priority == max_priority_by_rank[member.membership.rank]
    ]
    if not _has_rank_or_size_conflict(members):
        yield name, members
        return
    members_by_host: dict[str, list[_TeamMember]] = defaultdict(list)
    for member in members:
        members_by_host[member.host].append(member)
    for host, host_members in members_by_host.items():
        if not _has_rank_or_size_conflict(host_members):
            yield add_host_suffix(name, host), host_members


def _has_rank_or_size_conflict(members: list[_TeamMember]) -> bool:
    """Return True if two processes have the same rank, or state different team sizes."""
    ranked_processes = {
        (member.membership.rank, member.host, member.run, member.channel.job.pid)
        for member in members
        if member.membership.rank is not None
    }
    ranks = {rank for rank, _, _, _ in ranked_processes}
    sizes = {member.membership.size for member in members if member.membership.size}
    return len(ranked_processes) > len(ranks) or len(sizes) > 1


def _build_team(name: str, members: list[_TeamMember], min_size: int) -> FleetTeam:
    origin = members[0].membership.origin
    if origin == "user":
        members.sort(key=lambda member: (member.host, member.membership.rank or 0))
        size = len(members)
    else:
        members.sort(key=lambda member: member.membership.rank or 0)
        stated_size = max(member.membership.size or 0 for member in members)
        max_rank = members[-1].membership.rank or 0
        size = stated_size or max(min_size, max_rank + 1, len(members))
    peers = tuple(
        PeerDevice(
            device=member.channel.device,
            channel=member.channel.channel,
            rank=member.membership.rank,
            host=member.host,
            run=member.run,
        )
        for member in members
    )
    communicates = any(member.channel.collectives for member in members)
    return FleetTeam(name=name, origin=origin, size=size, members=peers, communicates=communicates)
