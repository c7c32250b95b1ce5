"""Tracks open stragglers: it selects the channels that `stragglers` compares, and reports each change."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from tasktap.diagnosis.channel_state import ChannelState
from tasktap.diagnosis.detection_pass import DetectionPass
from tasktap.diagnosis.finding_events import build_straggler_event
from tasktap.diagnosis.kernel_window import KernelWindow, merge_kernel_totals
from tasktap.diagnosis.stragglers import StragglerScore, score_devices
from tasktap.schemas.events import DiagnosisEvent, DiagnosisOutcome, Straggler
from tasktap.schemas.summaries import STRAGGLER_WINDOW_COUNT, ChannelKey, ComparisonGroup, Thresholds
from tasktap.schemas.teams import WORLD_TEAM_NAME

# A straggler that cannot be scored for this many times `Thresholds.straggler_ns` ends as "unknown".
UNSCORED_TIMEOUT_FACTOR = 10

type WindowsByChannel = dict[ChannelKey, list[KernelWindow]]


class _OpenStraggler(msgspec.Struct, array_like=True):
    event: Straggler
    reported_ns: int
    slowdown: float
    last_scored_ns: int


class _TeamScore(NamedTuple):
    score: StragglerScore
    team_name: str


class StragglerDetector(msgspec.Struct, array_like=True):
    open_stragglers: dict[ChannelKey, _OpenStraggler] = {}
    window_start_ns: int | None = None  # The start of the window that is being filled.

    def get_slowdown(self, channel_key: ChannelKey) -> float | None:
        straggler = self.open_stragglers.get(channel_key)
        return straggler.slowdown if straggler else None

    def is_window_complete(self, now_ns: int, thresholds: Thresholds) -> bool:
        """Return whether the window ends within half a summary period. The first call starts a window."""
        if self.window_start_ns is None:
            self.window_start_ns = now_ns
        window_age_ns = now_ns - self.window_start_ns
        return window_age_ns + thresholds.summary_period_ns // 2 >= _get_window_duration_ns(thresholds)

    def rotate_windows(self, detection: DetectionPass) -> WindowsByChannel:
        """Start a new window, and return the complete windows of each open channel that has enough."""
        self.window_start_ns = detection.now_ns
        window_duration_ns = _get_window_duration_ns(detection.thresholds)
        complete_windows = {}
        for channel_key, state in detection.channel_states.items():
            window = state.windows[-1]
            if detection.now_ns - state.last_pause_ns <= window_duration_ns:
                window.kernel_totals = b""
            elif window.kernel_totals:
                window.kernel_totals = merge_kernel_totals(window.kernel_totals)
            if len(state.windows) >= STRAGGLER_WINDOW_COUNT and not state.summary.is_last:
                complete_windows[channel_key] = state.windows[-STRAGGLER_WINDOW_COUNT:]
            state.windows = [*state.windows[1 - STRAGGLER_WINDOW_COUNT :], KernelWindow()]
        return complete_windows

    def detect_stragglers(
        self, detection: DetectionPass, windows: WindowsByChannel
    ) -> Iterator[DiagnosisEvent]:
        """Yield an event for each straggler that has ended, then one for each that has begun."""
        scores = self._score_channels(detection, windows)
        yield from self._resolve_stragglers(detection, scores)
        for channel_key, (score, team_name) in scores.items():
            if score.is_slow and channel_key not in self.open_stragglers:
                event = build_straggler_event(
                    finding_id=detection.allocate_finding_id(),
                    channel_state=detection.channel_states[channel_key],
                    score=score,
                    team=team_name,
                    unix_ns=detection.unix_ns,
                )
                self.open_stragglers[channel_key] = _OpenStraggler(
                    event=event,
                    reported_ns=detection.now_ns,
                    slowdown=event.slowdown,
                    last_scored_ns=detection.now_ns,
                )
                yield event

    def _resolve_stragglers(
        self, detection: DetectionPass, scores: dict[ChannelKey, _TeamScore]
    ) -> Iterator[DiagnosisEvent]:
        now_ns = detection.now_ns
        thresholds = detection.thresholds
        outcome: DiagnosisOutcome
        for channel_key, straggler in list(self.open_stragglers.items()):
            state = detection.channel_states.get(channel_key)
            if channel_key in scores:
                slowdown = scores[channel_key].score.slowdown
                # Hysteresis: a straggler recovers only below the square root of the threshold.
                if slowdown**2 >= thresholds.slowdown:
                    straggler.slowdown = round(slowdown, 3)
                    straggler.last_scored_ns = now_ns
                    continue
                outcome = "recovered"
            elif state is None or state.summary.is_last:
                outcome = "closed"
            elif now_ns - straggler.last_scored_ns < UNSCORED_TIMEOUT_FACTOR * thresholds.straggler_ns:
                continue  # An idle period is not evidence of recovery.
            else:
                outcome = "unknown"
            del self.open_stragglers[channel_key]
            yield straggler.event.make_resolved_event(
                outcome, now_ns - straggler.reported_ns, detection.unix_ns
            )

    def _score_channels(
        self, detection: DetectionPass, windows: WindowsByChannel
    ) -> dict[ChannelKey, _TeamScore]:
        """Return each channel's score in its largest communicator that has one, or its worst in a team."""
        scores: dict[ChannelKey, _TeamScore] = {}
        final_keys: set[ChannelKey] = set()  # The channels that a communicator group has scored.
        world_group = ComparisonGroup(WORLD_TEAM_NAME, tuple(windows))
        sorted_groups = sorted(
            detection.comparison_groups, key=lambda group: (group.size is None, -len(group.channel_keys))
        )
        for group in [*sorted_groups, world_group]:
            is_team = group is not world_group and not group.is_unconfirmed
            for member_keys in _split_group_by_job(group, windows, detection.channel_states):
                if len(member_keys) < 2 or final_keys.issuperset(member_keys):
                    continue
                member_windows = [windows[channel_key] for channel_key in member_keys]
                member_scores = score_devices(member_windows, detection.thresholds.slowdown, is_team=is_team)
                for index, score in member_scores.items():
                    channel_key = member_keys[index]
                    if channel_key in final_keys:
                        continue
                    if self._is_worse_score(channel_key, score, scores.get(channel_key)):
                        scores[channel_key] = _TeamScore(score, group.name)
                    if group.size:
                        final_keys.add(channel_key)
        return scores

    def _is_worse_score(
        self, channel_key: ChannelKey, score: StragglerScore, previous: _TeamScore | None
    ) -> bool:
        """Return whether `score` replaces `previous`. A team of equally slow devices must not hide them."""
        if previous is None:
            return True
        if previous.score.is_slow:
            return False
        return score.is_slow or (
            channel_key in self.open_stragglers and score.slowdown > previous.score.slowdown
        )


def _get_window_duration_ns(thresholds: Thresholds) -> int:
    return thresholds.straggler_ns // STRAGGLER_WINDOW_COUNT


def _split_group_by_job(
    group: ComparisonGroup, windows: WindowsByChannel, channel_states: dict[ChannelKey, ChannelState]
) -> list[list[ChannelKey]]:
    """Return the members of `group` that ran kernels, with one list per job. A communicator is one job."""
    active_keys = [
        channel_key
        for channel_key in group.channel_keys
        if any(window.kernel_totals for window in windows.get(channel_key, ()))
    ]
    if group.size:
        return [active_keys]
    keys_by_job: dict[object, list[ChannelKey]] = defaultdict(list)
    for channel_key in active_keys:
        keys_by_job[channel_states[channel_key].job_key].append(channel_key)
    return [
        job_keys for job_keys in keys_by_job.values() if not _has_duplicate_rank(job_keys, channel_states)
    ]


def _has_duplicate_rank(
    channel_keys: list[ChannelKey], channel_states: dict[ChannelKey, ChannelState]
) -> bool:
    """Return whether two processes have one rank. They are then two jobs, whose ranks cannot be separated."""
    pids_by_rank: dict[int, set[int | None]] = defaultdict(set)
    for channel_key in channel_keys:
        job = channel_states[channel_key].summary.job
        if job.rank is not None:
            pids_by_rank[job.rank].add(job.pid)
    return any(len(pids) > 1 for pids in pids_by_rank.values())
