"""The restriction of a report to a job's team, whose channels are known only after they have been read."""

from collections.abc import Callable

from tasktap.client.batch import TaskBatch
from tasktap.client.event_types import Event
from tasktap.schemas.events import ChannelClosed, TeamChanged
from tasktap.schemas.teams import has_team_group
from tasktap.schemas.wire import RUN_CHANNEL


class JobTeamPruner:
    """Calls `remove_channel` for each channel that is not in the team `team_name`.

    A channel without the team's group is removed when it closes, which frees its totals. The others are
    decided at the end of the run, because `TeamChanged` is unordered with a channel's events.
    """

    def __init__(self, team_name: str, remove_channel: Callable[[int], None]) -> None:
        self._team_name = team_name
        self._remove_channel = remove_channel
        self._retained_channels: set[int] = set()
        self._channels_with_group: set[int] = set()
        self._member_channels: set[int] = set()

    def add_event(self, event: Event) -> None:
        channel = getattr(event, "channel", RUN_CHANNEL)
        if channel != RUN_CHANNEL:
            self._retained_channels.add(channel)
        match event:
            case TaskBatch() if has_team_group(self._team_name, event.job.name, event.groups or ()):
                self._channels_with_group.add(channel)
            case TeamChanged() if event.team.name == self._team_name:
                self._member_channels.update(event.team.channels)
            case ChannelClosed() if channel not in self._channels_with_group:
                self._retained_channels.remove(channel)
                self._remove_channel(channel)

    def remove_non_members(self) -> None:
        """Call this after the last event of the run."""
        for channel in self._retained_channels - self._member_channels:
            self._remove_channel(channel)
