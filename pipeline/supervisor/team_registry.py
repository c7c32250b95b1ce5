"""The teams of a run: the world team, the users' teams, and the teams of jobs' communicator groups."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from tasktap.schemas import control, events, limits
from tasktap.schemas.devices import DeviceId, identify_device
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.process_messages import ChannelIdentity
from tasktap.schemas.settings import Settings
from tasktap.schemas.source_plans import SourcePlan
from tasktap.schemas.teams import (
    MAX_TEAM_DEVICES,
    TEAM_NAME_PATTERN,
    WORLD_TEAM_NAME,
    GroupMembership,
    Team,
    TeamSplit,
    add_number_suffix,
    make_job_team_name,
    strip_number_suffix,
)
from tasktap.supervisor.accelerator_resource import AcceleratorResource
from tasktap.util.formatting import describe_unknown_devices
from tasktap.vendors.registry import list_vendors

# A name from a request is truncated to these lengths in replies and events.
MAX_QUOTED_NAME_CHARACTERS = 300
MAX_QUOTED_INVALID_NAME_CHARACTERS = 80


class _JobTeamMember(NamedTuple):
    rank: int | None
    device: int
    channel: int


def create_team_registry(
    sources: list[SourcePlan],
    settings: Settings,
    publish_event: Callable[[events.EventMessage], None],
    resource: AcceleratorResource,
) -> TeamRegistry:
    """Return a registry with the world team of `sources`, and the teams of `settings`."""
    allows_new_devices = any(source.is_open_ended for source in sources)
    devices = [plan.device for source in sources for plan in source.channels]
    if allows_new_devices:
        for vendor in list_vendors():
            devices += vendor.list_visible_devices(Path(settings.sysfs))
    registry = TeamRegistry(
        devices,
        max_teams=settings.max_teams,
        publish_event=publish_event,
        resource=resource,
        allows_new_devices=allows_new_devices,
    )
    for name, members in settings.teams.items():
        try:
            registry.create_team(name, members)
        except TasktapError as error:
            raise TasktapError(f"teams.{name}: {error}") from None
    return registry


class TeamRegistry:
    def __init__(
        self,
        devices: Iterable[int],
        *,
        max_teams: int,
        publish_event: Callable[[events.EventMessage], None],
        resource: AcceleratorResource,
        allows_new_devices: bool,
    ) -> None:
        """If `allows_new_devices`, a user's team may list a device that is not in the world team yet."""
        self._max_teams = max_teams
        self._publish_event = publish_event
        self._resource = resource
        self._allows_new_devices = allows_new_devices
        world_team = _make_device_team(WORLD_TEAM_NAME, sorted(set(devices)))
        self._team_by_name = {WORLD_TEAM_NAME: world_team}  # In order of creation.
        # A closed channel's entry is retained for subscribers that are still reading it.
        self._job_teams_by_channel: dict[int, list[str]] = {}
        self._closed_channels: deque[int] = deque()
        self._device_id_by_channel: dict[int, DeviceId] = {}  # Only for members of job teams.

    @property
    def _world_devices(self) -> tuple[int, ...]:
        return self._team_by_name[WORLD_TEAM_NAME].devices

    def list_teams(self) -> list[Team]:
        return list(self._team_by_name.values())

    def get_channel_teams(self, channel: int) -> control.ChannelTeams:
        return control.ChannelTeams(channel=channel, teams=self._job_teams_by_channel.get(channel, []))

    def refuse_unknown_devices(self, devices: Iterable[int]) -> control.Refused | None:
        """Return a refusal if the world team lacks any of `devices`."""
        if unknown_devices := set(devices).difference(self._world_devices):
            return control.Refused(describe_unknown_devices(unknown_devices, self._world_devices))
        return None

    def handle_request(self, request: control.TeamRequest) -> control.Teams | control.Refused:
        try:
            match request:
                case control.CreateTeam():
                    self.create_team(request.name, request.members)
                case control.JoinTeam():
                    self._add_devices(request.name, request.devices)
                case control.LeaveTeam():
                    self._remove_devices(request.name, request.devices)
        except TasktapError as error:
            name = request.name[:MAX_QUOTED_NAME_CHARACTERS]
            if isinstance(request, control.LeaveTeam):
                self._publish_event(
                    events.ScaleDownFailed(group=name, reason=str(error), time_ns=time.time_ns())
                )
            else:
                self._publish_scale_up_failure(name, reason="refused", error=str(error))
            return control.Refused(str(error))
        return control.Teams(self.list_teams())

    def create_team(self, name: str, members: list[int] | TeamSplit) -> None:
        if not TEAM_NAME_PATTERN.fullmatch(name):
            raise TasktapError(
                f"{name[:MAX_QUOTED_INVALID_NAME_CHARACTERS]!r} cannot name a team: "
                "use a letter, then up to 63 letters, digits, _, . or -"
            )
        if name in self._team_by_name:
            raise TasktapError(f"there is a team called {name} already")
        if len(self._team_by_name) - self._count_job_teams() >= self._max_teams:
            raise TasktapError(f"there can be {self._max_teams} teams, the world included; raise --max-teams")
        devices = self._resolve_split(members) if isinstance(members, TeamSplit) else members
        self._validate_devices(name, devices)
        self._store_team(_make_device_team(name, devices))

    def add_world_devices(self, devices: Iterable[int]) -> None:
        new_devices = set(devices).difference(self._world_devices)
        if new_devices and len(self._world_devices) + len(new_devices) <= MAX_TEAM_DEVICES:
            self._store_team(_make_device_team(WORLD_TEAM_NAME, sorted([*self._world_devices, *new_devices])))

    def add_group_member(self, identity: ChannelIdentity, membership: GroupMembership) -> None:
        """Add the channel of `identity` to the job team of its communicator group.

        Two jobs may give their groups the same name. A duplicate rank or device, or a different group size,
        reveals that, and creates another team with a suffix such as "#2".
        """
        assert identity.device is not None
        base_name = make_job_team_name(identity.job.name, membership.group)
        same_name_teams = [
            team
            for team in self._team_by_name.values()
            if base_name in (team.name, strip_number_suffix(team.name))
        ]
        if any(identity.channel in team.channels for team in same_name_teams):
            return
        device_id = identify_device(identity.device, identity.job)
        self._device_id_by_channel[identity.channel] = device_id
        team = next((team for team in same_name_teams if self._can_join(team, device_id, membership)), None)
        if team is None:
            if self._count_job_teams() >= limits.MAX_JOB_TEAMS:
                error = f"there are {limits.MAX_JOB_TEAMS:,} job teams already"
                self._publish_scale_up_failure(base_name, reason="limit reached", error=error)
                return
            name = self._find_unused_name(base_name)
            team = Team(name=name, origin="job", devices=(), ranks=(), size=membership.size or 0)
        self._job_teams_by_channel.setdefault(identity.channel, []).append(team.name)
        members = _list_members(team)
        members.append(_JobTeamMember(rank=membership.rank, device=identity.device, channel=identity.channel))
        members.sort(key=lambda member: (member.rank or 0, member.device))
        self._store_team(_replace_members(team, members))

    def remove_channel(self, channel: int) -> None:
        self._closed_channels.append(channel)
        if len(self._closed_channels) > limits.MAX_CLOSED_CHANNELS:
            self._job_teams_by_channel.pop(self._closed_channels.popleft(), None)
        for team in self.list_teams():
            if channel in team.channels:
                remaining_members = [member for member in _list_members(team) if member.channel != channel]
                self._store_team(_replace_members(team, remaining_members))
        self._device_id_by_channel.pop(channel, None)

    def destroy_all_teams(self) -> None:
        """Destroy every team except the first, which is the world team. The newest is destroyed first."""
        for team in reversed(self.list_teams()[1:]):
            self._store_team(_replace_members(team, []))

    def _count_job_teams(self) -> int:
        return sum(team.origin == "job" for team in self._team_by_name.values())

    def _find_unused_name(self, base_name: str) -> str:
        names = (add_number_suffix(base_name, number) for number in itertools.count(1))
        return next(name for name in names if name not in self._team_by_name)

    def _can_join(self, team: Team, device_id: DeviceId, membership: GroupMembership) -> bool:
        if device_id in map(self._device_id_by_channel.get, team.channels):
            return False
        is_rank_free = membership.rank is None or membership.rank not in team.ranks
        return is_rank_free and membership.size in (None, team.size)

    def _resolve_split(self, split: TeamSplit) -> list[int]:
        parent = self._get_team(split.parent)
        if split.size < 1 or split.stride < 1 or split.start < 0:
            raise TasktapError("a split needs a size and a stride of at least 1, and a start of at least 0")
        last_rank = split.start + split.stride * (split.size - 1)
        if last_rank >= len(parent.devices):
            raise TasktapError(
                f"that split ends at rank {last_rank}, but {parent.name} has {len(parent.devices)} devices"
            )
        return list(parent.devices[split.start : last_rank + 1 : split.stride])

    def _add_devices(self, name: str, added_devices: list[int]) -> None:
        devices = [*self._get_user_team(name).devices, *added_devices]
        self._validate_devices(name, devices)
        self._store_team(_make_device_team(name, devices))

    def _remove_devices(self, name: str, removed_devices: list[int] | None) -> None:
        """If `removed_devices` is None, remove all of them, which destroys the team."""
        team = self._get_user_team(name)
        if removed_devices is None:
            removed_devices = list(team.devices)
        if unknown_devices := set(removed_devices).difference(team.devices):
            raise TasktapError(f"device {min(unknown_devices)} is not in the team {name}")
        remaining_devices = [device for device in team.devices if device not in removed_devices]
        self._store_team(_make_device_team(name, remaining_devices))

    def _validate_devices(self, name: str, devices: list[int]) -> None:
        if not 0 < len(devices) <= MAX_TEAM_DEVICES or len(set(devices)) < len(devices):
            raise TasktapError(f"the team {name} needs 1 to {MAX_TEAM_DEVICES} devices, each only once")
        unknown_devices = set(devices).difference(self._world_devices)
        if unknown_devices and not self._allows_new_devices:
            raise TasktapError(f"this run has no device {min(unknown_devices)}")

    def _get_team(self, name: str) -> Team:
        if name not in self._team_by_name:
            raise TasktapError(f"there is no team called {name[:MAX_QUOTED_NAME_CHARACTERS]!r}")
        return self._team_by_name[name]

    def _get_user_team(self, name: str) -> Team:
        team = self._get_team(name)
        if team.origin != "user":
            raise TasktapError(f"the team {name} is not user-defined, so it cannot be changed or destroyed")
        return team

    def _store_team(self, team: Team) -> None:
        """Store `team`, or destroy it if it has no devices, and publish the change."""
        previous_team = self._team_by_name.get(team.name)
        previous_devices = previous_team.devices if previous_team else ()
        now_ns = time.time_ns()
        if team.devices:
            self._team_by_name[team.name] = team
        else:
            self._team_by_name.pop(team.name, None)
        self._publish_event(events.TeamChanged(team, now_ns))
        added_count = len(team.devices) - len(previous_devices)
        if added_count > 0:
            self._publish_event(events.ScaleUp(group=team.name, delta=added_count, time_ns=now_ns))
        # This is a multiset difference, because several ranks may have the same device number.
        for device in (Counter(previous_devices) - Counter(team.devices)).elements():
            event = events.ScaleDown(
                group=team.name, member=f"device-{device}", time_ns=now_ns, expected_removal_ns=now_ns
            )
            self._publish_event(event)

    def _publish_scale_up_failure(self, name: str, *, reason: str, error: str) -> None:
        event = events.ScaleUpFailed(
            group=name,
            reason=reason,
            error=error,
            resource=self._resource.name,
            resource_type=self._resource.model,
            time_ns=time.time_ns(),
        )
        self._publish_event(event)


def _make_device_team(name: str, devices: list[int]) -> Team:
    """Return the world team or a user's team. A device's rank is its index in `devices`."""
    return Team(
        name=name,
        origin="world" if name == WORLD_TEAM_NAME else "user",
        devices=tuple(devices),
        ranks=tuple(range(len(devices))),
        size=len(devices),
    )


def _list_members(team: Team) -> list[_JobTeamMember]:
    return [
        _JobTeamMember(rank=rank, device=device, channel=channel)
        for rank, device, channel in zip(team.ranks, team.devices, team.channels, strict=True)
    ]


def _replace_members(team: Team, members: list[_JobTeamMember]) -> Team:
    return Team(
        name=team.name,
        origin=team.origin,
        devices=tuple(member.device for member in members),
        ranks=tuple(member.rank for member in members),
        size=max(team.size, len(members)) if members else 0,
        channels=tuple(member.channel for member in members),
    )
