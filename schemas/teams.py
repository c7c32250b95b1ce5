"""Teams: named, ordered groups of devices."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from tasktap.schemas.errors import TasktapError

WORLD_TEAM_NAME = "world"
JOB_TEAM_PREFIX = "job:"  # TEAM_NAME_PATTERN excludes ":", so a user's team cannot have this prefix.
MAX_TEAM_DEVICES = 4096
MAX_GROUP_NAME_CHARACTERS = 200
TEAM_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")  # For teams that users create.

TeamDeviceList = Annotated[
    list[Annotated[int, msgspec.Meta(ge=0, lt=10**9)]], msgspec.Meta(max_length=MAX_TEAM_DEVICES)
]


class TeamSplit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A subset of the team `parent`: rank i of the new team is rank `start + i * stride` of `parent`."""

    size: int
    start: int = 0
    stride: int = 1
    parent: str = WORLD_TEAM_NAME


class GroupMembership(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A channel's membership of a communicator group. The field order is part of the wire format."""

    group: str  # At most MAX_GROUP_NAME_CHARACTERS long.
    rank: int | None = None
    size: int | None = None


class Team(msgspec.Struct, frozen=True):
    """A named, ordered group of devices.

    A job's team lists only its members on this host, so `ranks` may be non-consecutive and `size` may exceed
    `len(devices)`.
    """

    name: str
    origin: Literal["world", "user", "job"]
    devices: tuple[int, ...]
    ranks: tuple[int | None, ...]  # The rank of each element of `devices`.
    size: int
    channels: tuple[int, ...] = ()  # In a job's team, the channel of each element of `devices`.

    def has_member(self, device: int, channel: int) -> bool:
        return channel in self.channels if self.origin == "job" else device in self.devices

    def translate(self, rank: int, other: Team) -> int | None:
        """Return the rank in `other` of the device that has `rank` in this team, or None if it has none."""
        if rank not in self.ranks:
            raise TasktapError(f"the team {self.name} has no rank {rank} on this host")
        index = self.ranks.index(rank)
        if self.origin == other.origin == "job" and self.channels[index] in other.channels:
            return other.ranks[other.channels.index(self.channels[index])]  # Ranks may share a device number.
        device = self.devices[index]
        if self.devices.count(device) > 1 and other.origin == "job":
            return None
        return other.ranks[other.devices.index(device)] if device in other.devices else None


def make_job_team_name(job: str | None, group: str | None = None) -> str:
    """Return the name of the team of the communicator `group` of `job`, or of all its ranks if None.

    A host passes `Job.name` as `job`. The fleet passes `Job.cross_host_id` if there is one.
    """
    if group is None:
        return f"{JOB_TEAM_PREFIX}{job}"
    return f"{JOB_TEAM_PREFIX}{job}/{group}" if job else f"{JOB_TEAM_PREFIX}{group}"


def is_job_team_name(name: str) -> bool:
    return name.startswith(JOB_TEAM_PREFIX)


def add_number_suffix(name: str, number: int) -> str:
    """Return the name that a host gives to its `number`th job team called `name`, counting from 1."""
    return name if number == 1 else f"{name}#{number}"


def strip_number_suffix(name: str) -> str:
    return re.sub(r"#[0-9]+$", "", name)


def add_host_suffix(name: str, host: str) -> str:
    """Return the name that the fleet gives to the part on `host` of a team that it has split."""
    return f"{name}@{host}"


def strip_host_suffix(name: str, host: str) -> str:
    return name.removesuffix(add_host_suffix("", host))


def has_team_group(team_name: str, job: str | None, groups: Iterable[GroupMembership]) -> bool:
    """Return whether one of `groups` of `job` gives `team_name`, with or without its number suffix.

    That is necessary for membership, but not sufficient, because the supervisor assigns the suffix.
    """
    matching_names = (team_name, strip_number_suffix(team_name))
    return any(make_job_team_name(job, membership.group) in matching_names for membership in groups)
