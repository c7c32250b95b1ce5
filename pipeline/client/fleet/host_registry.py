"""A reader's model of the fleet: its runs, its teams, and the detector's findings about them.

The only clock is the server's, taken from the timestamps of messages. So the clocks of hosts need not agree,
and a reader that is catching up reaches the same findings as one that read the messages live.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from tasktap.client.fleet.snapshot import FleetChannel, FleetHost, FleetSnapshot
from tasktap.client.fleet.teams import FleetTeam, build_fleet_teams
from tasktap.diagnosis.channel_state import BASELINE_RETENTION_NS
from tasktap.diagnosis.detector import AnomalyDetector
from tasktap.diagnosis.job_grouping import MAX_GROUP_PEERS
from tasktap.schemas.events import EventMessage, HostChanged, HostState
from tasktap.schemas.fleet import ChannelSummary, HostSummaryMessage, RunKey
from tasktap.schemas.summaries import ActivitySummary, ChannelBaseline, ComparisonGroup, Thresholds

HOST_SILENCE_TIMEOUT_NS = Thresholds().stale_timeout_ns
MIN_OUTAGE_NS = HOST_SILENCE_TIMEOUT_NS // 2
MAX_TIMESTAMP_REORDER_NS = HOST_SILENCE_TIMEOUT_NS // 5  # A larger step back is a change of clock.
MAX_BACKLOG_NS = 3 * 10**9  # With more unread summaries than this time produces, a snapshot `is_behind`.
# Busy shares and task rates are averaged over this many summaries, because a task counts only when it ends.
LOAD_WINDOW_SUMMARY_COUNT = 3
_BASELINE_DECODER = msgspec.msgpack.Decoder(ChannelBaseline)


class _ChannelLoad(NamedTuple):
    busy_share: float | None
    tasks_per_second: float | None


@dataclass(kw_only=True)
class _TrackedRun:
    last_summary: HostSummaryMessage
    last_summary_ns: int = 0
    started_ns: int = 0
    state: HostState = "live"
    # The values of `last_summary` that teams are built from. A change invalidates the teams.
    team_inputs: list[object] = field(default_factory=list)
    # For each recent summary, (span_ns, busy_ns, task_count) by channel.
    load_samples: deque[dict[int, tuple[int, int, int]]] = field(
        default_factory=lambda: deque(maxlen=LOAD_WINDOW_SUMMARY_COUNT)
    )


class HostRegistry:
    def __init__(self) -> None:
        self.detector = AnomalyDetector()
        self.now_ns = 0  # The server's latest timestamp plus `clock_offset_ns`. It never decreases.
        self.clock_offset_ns = 0
        self._runs: dict[RunKey, _TrackedRun] = {}
        self._teams: dict[str, FleetTeam] = {}
        self._comparison_groups: list[ComparisonGroup] = []
        self._are_teams_stale = False
        self._last_evaluation_ns = 0
        self._last_outage_end_ns = 0
        self._detection_start_ns = 0
        self._pending_events: list[EventMessage] = []

    def add_summary(self, key: RunKey, message: HostSummaryMessage, timestamp_ns: int, age_ns: int) -> None:
        """Add a summary that the server stored at `timestamp_ns`, after it waited `age_ns` in its bridge."""
        self._set_clock(timestamp_ns)
        if key not in self._runs:
            self._runs[key] = _TrackedRun(last_summary=message)
        run = self._runs[key]
        created_ns = max(self.now_ns - age_ns, run.last_summary_ns)
        run.last_summary_ns = created_ns
        run.started_ns = created_ns - message.uptime_ns if message.uptime_ns else 0
        self._update_detector(message, created_ns)
        load_sample = {
            channel.channel: (channel.span_ns, channel.busy_ns, channel.tasks) for channel in message.channels
        }
        run.load_samples.append(load_sample)
        self._close_channels(
            [channel for channel in run.last_summary.channels if channel.channel not in load_sample]
        )
        run.last_summary = message
        team_inputs: list[object] = [
            (channel.channel, channel.memberships, channel.collectives > 0)
            for channel in message.channels
            if not channel.summary.is_last
        ]
        if team_inputs != run.team_inputs:
            run.team_inputs = team_inputs
            self._are_teams_stale = True
        if run.state == "silent" and age_ns < HOST_SILENCE_TIMEOUT_NS:
            self._set_run_state(key, "live")

    def remove_run(self, key: RunKey) -> None:
        if run := self._runs.pop(key, None):
            self._close_channels(run.last_summary.channels)
            self._are_teams_stale = True

    def advance_clock(self, timestamp_ns: int, *, may_end_outage: bool = True) -> list[EventMessage]:
        """Return the events found up to `timestamp_ns`.

        With `may_end_outage`, a long jump of the clock gives hosts `HOST_SILENCE_TIMEOUT_NS` to reconnect.
        """
        self._set_clock(timestamp_ns)
        elapsed_ns = self.now_ns - self._last_evaluation_ns
        if elapsed_ns >= self.detector.thresholds.summary_period_ns:
            if not self._last_evaluation_ns:  # Not every host has sent a summary yet.
                self._detection_start_ns = self.now_ns + self.detector.thresholds.tolerance_ns
            elif may_end_outage and elapsed_ns > MIN_OUTAGE_NS:
                self._last_outage_end_ns = self.now_ns
                self._detection_start_ns = self.now_ns + HOST_SILENCE_TIMEOUT_NS
            self._last_evaluation_ns = self.now_ns
            self._check_host_timeouts()
            if threshold_counts := Counter(run.last_summary.thresholds for run in self._runs.values()):
                self.detector.thresholds, _ = threshold_counts.most_common(1)[0]
            if self.now_ns >= self._detection_start_ns:
                self._rebuild_stale_teams()
                self._pending_events += self.detector.detect_findings(
                    self._comparison_groups, self.now_ns, timestamp_ns
                )
        events = self._pending_events
        self._pending_events = []
        return events

    def get_channel_teams(self, key: RunKey, channel: int) -> tuple[str, ...] | None:
        """Return None if no summary lists `channel`, so that its teams are unknown."""
        if run := self._runs.get(key):
            for summary in (*run.last_summary.channels, *run.last_summary.closed_channels):
                if summary.channel == channel:
                    return summary.teams
        return None

    def build_snapshot(self, unread_count: int, connection_error: str) -> FleetSnapshot:
        health_by_channel = self.detector.get_health_by_channel(self.now_ns)
        hosts = []
        for (host, run_id), run in self._runs.items():
            channels = []
            for channel in run.last_summary.channels:
                if health := health_by_channel.get(channel.summary.channel_key):
                    load = _compute_channel_load(run, channel)
                    channels.append(
                        FleetChannel(
                            host=host,
                            run=run_id,
                            latest=channel,
                            verdict=health,
                            busy=load.busy_share,
                            tasks_per_s=load.tasks_per_second,
                        )
                    )
            hosts.append(
                FleetHost(
                    host=host,
                    run=run_id,
                    state=run.state,
                    silent_ns=self.now_ns - run.last_summary_ns,
                    channels=channels,
                    faults=run.last_summary.faults,
                )
            )
        self._rebuild_stale_teams()
        max_unread_count = (len(hosts) + 1) * MAX_BACKLOG_NS // self.detector.thresholds.summary_period_ns
        return FleetSnapshot(
            time_ns=self.now_ns - self.clock_offset_ns,
            hosts=hosts,
            teams=list(self._teams.values()),
            is_behind=unread_count > max_unread_count,
            trouble=connection_error,
        )

    def _set_clock(self, timestamp_ns: int) -> None:
        """Advance `now_ns`. `clock_offset_ns` absorbs a step back, such as to a new leader's clock."""
        if timestamp_ns + self.clock_offset_ns < self.now_ns - MAX_TIMESTAMP_REORDER_NS:
            self.clock_offset_ns = self.now_ns - timestamp_ns
        self.now_ns = max(self.now_ns, timestamp_ns + self.clock_offset_ns)

    def _update_detector(self, message: HostSummaryMessage, created_ns: int) -> None:
        channel_states = self.detector.channel_states
        for channel in message.closed_channels:
            if channel.summary.channel_key not in channel_states:
                self.detector.add_summary(channel.summary, created_ns - channel.age_ns)
                self._restore_baseline(channel)
                self._are_teams_stale = True
        for channel in message.channels:
            state = channel_states.get(channel.summary.channel_key)
            if channel.summary.is_last and not state:  # It was too brief for any peer to have waited for it.
                continue
            has_missed_summaries = not state or created_ns - state.last_received_ns > HOST_SILENCE_TIMEOUT_NS
            self.detector.add_summary(channel.summary, created_ns)
            if has_missed_summaries:
                self._restore_baseline(channel)

    def _restore_baseline(self, channel: ChannelSummary) -> None:
        state = self.detector.channel_states[channel.summary.channel_key]
        state.restore_baseline(_BASELINE_DECODER.decode(channel.baseline))

    def _check_host_timeouts(self) -> None:
        newest_live_start_ns: dict[str, int] = {}  # By host.
        for (host, _), run in self._runs.items():
            if run.state == "live":
                newest_live_start_ns[host] = max(newest_live_start_ns.get(host, 0), run.started_ns)
        for key, run in list(self._runs.items()):
            if self.now_ns - max(run.last_summary_ns, self._last_outage_end_ns) <= HOST_SILENCE_TIMEOUT_NS:
                continue
            host, _ = key
            if newest_live_start_ns.get(host, 0) > run.last_summary_ns:
                self._set_run_state(key, "replaced")
                self.remove_run(key)
            elif self.now_ns - run.last_summary_ns > BASELINE_RETENTION_NS:
                self.remove_run(key)
            elif run.state == "live":
                self._set_run_state(key, "silent")

    def _set_run_state(self, key: RunKey, state: HostState) -> None:
        self._runs[key].state = state
        self._are_teams_stale = True
        host, run = key
        time_ns = self.now_ns - self.clock_offset_ns
        self._pending_events.append(HostChanged(state=state, time_ns=time_ns, host=host, run=run))

    def _close_channels(self, channels: list[ChannelSummary]) -> None:
        """Give the detector a final summary for each of `channels` whose own never arrived."""
        for channel in channels:
            summary = channel.summary
            if not summary.is_last:
                final_summary = ActivitySummary(
                    channel_key=summary.channel_key,
                    device=summary.device,
                    source=summary.source,
                    job=summary.job,
                    span_ns=0,
                    is_last=True,
                )
                self.detector.add_summary(final_summary, self.now_ns)

    def _rebuild_stale_teams(self) -> None:
        if not self._are_teams_stale:
            return
        open_channels = (
            (channel, run.state == "silent")
            for run in self._runs.values()
            for channel in run.last_summary.channels
            if not channel.summary.is_last
        )
        closed_channels = [
            channel for run in self._runs.values() for channel in run.last_summary.closed_channels
        ]
        min_sizes = {name: team.size for name, team in self._teams.items()}
        for channel in closed_channels:
            for membership in channel.memberships:
                implied_size = 1 + (membership.rank or 0)
                min_sizes[membership.team] = max(min_sizes.get(membership.team, 0), implied_size)
        self._teams = build_fleet_teams(open_channels, min_sizes)
        groups_by_name = {name: team.comparison_group for name, team in self._teams.items()}
        self._comparison_groups = list(groups_by_name.values())
        self._are_teams_stale = False
        # A channel that closed before this reader started was never in a group that the detector saw.
        for channel in closed_channels:
            state = self.detector.channel_states.get(channel.summary.channel_key)
            if state and not state.group_peers:
                groups = [groups_by_name[name] for name in channel.teams if name in groups_by_name]
                state.group_peers = tuple(
                    key for group in groups if group.size for key in group.channel_keys[:MAX_GROUP_PEERS]
                )


def _compute_channel_load(run: _TrackedRun, channel: ChannelSummary) -> _ChannelLoad:
    channel_number = channel.channel
    total_span_ns = 0
    total_busy_ns = 0
    total_task_count = 0
    for sample in run.load_samples:
        span_ns, busy_ns, task_count = sample.get(channel_number, (0, 0, 0))
        if span_ns:
            total_span_ns += span_ns
            total_busy_ns += busy_ns
            total_task_count += task_count
    if run.state != "live" or not total_span_ns:
        return _ChannelLoad(None, None)
    oldest_task = channel.oldest if channel.summary.open_tasks else None
    if oldest_task and oldest_task.role != "wait":
        total_busy_ns += oldest_task.age_ns
    return _ChannelLoad(min(total_busy_ns / total_span_ns, 1), total_task_count * 1e9 / total_span_ns)
