"""The filter that restricts a subscription to one team, whose membership can change."""

import dataclasses
from collections import deque

from tasktap.client.batch import TaskBatch
from tasktap.client.event_types import LocalRunEvent
from tasktap.client.snapshot import Snapshot
from tasktap.schemas.control import ChannelTeams
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import ChannelClosed, Gap, TeamChanged
from tasktap.schemas.teams import (
    WORLD_TEAM_NAME,
    Team,
    has_team_group,
    is_job_team_name,
)
from tasktap.schemas.wire import RUN_CHANNEL

MEMBERSHIP_UNKNOWN_REASON = "the supervisor exited before it reported the channel's teams"
_MAX_TEAM_NAMES_IN_ERROR = 10


class TeamFilter:
    """`TeamChanged` is unordered with a channel's events, and can be late or lost.

    A batch lists its channel's groups, but only the supervisor knows which of several teams of one name has
    the channel. So where a channel may have joined a job team, the filter sets `unresolved_channel` and
    queues the event. Its owner then stops reading, sends `GetChannelTeams`, and passes the reply to
    `resolve_membership`.
    """

    def __init__(self, team_name: str) -> None:
        self._team_name = team_name
        self._is_job_team = is_job_team_name(team_name)
        self._member_devices: set[int] = set()
        # A channel is a member until its own last event, which the report of its removal can overtake.
        self._member_channels: set[int] = set()
        # The channels that are not members. The value is True if that is final, because the supervisor
        # answered for a batch that had the team's group.
        self._non_members: dict[int, bool] = {}
        self._queue: deque[LocalRunEvent] = deque()
        self._has_started = False
        self.unresolved_channel: int | None = None

    def start_run(self, teams: list[Team]) -> None:
        """Reset the membership from the `teams` of a new run.

        The team must exist in the first run, unless it is a job's team, which can be created later.
        """
        self._member_devices = set()
        self._member_channels = set()
        self._non_members = {}
        names = [team.name for team in teams]
        if not (self._team_name in names or self._has_started or self._is_job_team):
            listed_names = ", ".join(names[:_MAX_TEAM_NAMES_IN_ERROR])
            raise TasktapError(
                f"there is no team called {self._team_name!r}; the first teams are {listed_names}"
            )
        self._has_started = True
        for team in teams:
            self._update_members(team)

    def process_event(self, event: LocalRunEvent) -> list[LocalRunEvent]:
        """Return the events to deliver, now that `event` has arrived."""
        self._queue.append(event)
        return self._drain_queue()

    def resolve_membership(self, reply: ChannelTeams) -> list[LocalRunEvent]:
        """Apply the `reply` for `unresolved_channel`, and return the queued events to deliver."""
        self.unresolved_channel = None
        event = self._queue.popleft()
        if self._team_name in reply.teams:
            self._member_channels.add(reply.channel)
        else:
            self._non_members[reply.channel] = self._has_team_group(event)
        return self._filter_event(event) + self._drain_queue()

    def cancel_query(self) -> list[LocalRunEvent]:
        """Stop waiting for `unresolved_channel`. Tasks that may belong to the team become a gap."""
        self.unresolved_channel = None
        event = self._queue.popleft()
        gaps: list[LocalRunEvent] = []
        if isinstance(event, Gap):
            gaps.append(event)
        elif isinstance(event, TaskBatch):
            gaps.append(
                Gap(
                    channel=event.channel,
                    device=event.device,
                    stage="subscriber",
                    reason=MEMBERSHIP_UNKNOWN_REASON,
                    count=len(event),
                    unit="tasks",
                )
            )
        return gaps + self._drain_queue()

    def _drain_queue(self) -> list[LocalRunEvent]:
        delivered: list[LocalRunEvent] = []
        while self._queue and self.unresolved_channel is None:
            self.unresolved_channel = self._find_unresolved_channel(self._queue[0])
            if self.unresolved_channel is None:
                delivered += self._filter_event(self._queue.popleft())
        return delivered

    def _find_unresolved_channel(self, event: LocalRunEvent) -> int | None:
        if not (self._is_job_team and isinstance(event, TaskBatch | Gap | ChannelClosed)):
            return None
        channel = event.channel
        if channel == RUN_CHANNEL or channel in self._member_channels or self._non_members.get(channel):
            return None
        if isinstance(event, TaskBatch):
            if event.groups is None or self._has_team_group(event):
                return channel
            self._non_members[channel] = False
            return None
        # The batch that made it a member may precede the subscription, or be part of a gap.
        is_first_event = channel not in self._non_members
        has_skipped_batches = isinstance(event, Gap) and event.stage == "subscriber"
        return channel if is_first_event or has_skipped_batches else None

    def _has_team_group(self, event: LocalRunEvent) -> bool:
        return isinstance(event, TaskBatch) and has_team_group(
            self._team_name, event.job.name, event.groups or ()
        )

    def _filter_event(self, event: LocalRunEvent) -> list[LocalRunEvent]:
        if isinstance(event, TeamChanged):
            self._update_members(event.team)
        if isinstance(event, Snapshot):
            channels = [
                channel
                for channel in event.channels
                if self._is_member(channel.status.device, channel.status.channel)
            ]
            return [dataclasses.replace(event, channels=channels)]
        device = getattr(event, "device", None)
        is_selected = device is None or self._is_member(device, getattr(event, "channel", RUN_CHANNEL))
        if isinstance(event, ChannelClosed):
            self._member_channels.discard(event.channel)
            self._non_members.pop(event.channel, None)
        return [event] if is_selected else []

    def _is_member(self, device: int, channel: int) -> bool:
        return (
            self._team_name == WORLD_TEAM_NAME
            or device in self._member_devices
            or channel in self._member_channels
        )

    def _update_members(self, team: Team) -> None:
        if team.name != self._team_name:
            return
        self._member_channels.update(team.channels)
        # Teams are destroyed at the end of a run, and that event can overtake their last tasks.
        if team.origin != "job" and team.devices:
            self._member_devices = set(team.devices)
