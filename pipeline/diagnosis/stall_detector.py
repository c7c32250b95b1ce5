"""Tracks open stalls: it reports each candidate from `stalls` once, and reports when the stall ends."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import msgspec

from tasktap.diagnosis.detection_pass import DetectionPass
from tasktap.diagnosis.finding_events import build_stall_event
from tasktap.diagnosis.inverted_index import InvertedIndex
from tasktap.diagnosis.job_grouping import JobGroup
from tasktap.diagnosis.stalls import StallCandidate, find_stall_candidates
from tasktap.schemas.events import (
    DiagnosisEvent,
    DiagnosisOutcome,
    EndpointEvent,
    RelatedLinkEvent,
    Stall,
    StallResolved,
)
from tasktap.schemas.summaries import SECOND_NS, ChannelKey, ComparisonGroup, TaskRef, Thresholds
from tasktap.schemas.teams import WORLD_TEAM_NAME

MIN_RETAINED_LINK_EVENTS = 256  # With more channels than this, one event per channel is retained.
MAX_LISTED_LINK_EVENTS = 8
LINK_EVENT_LOOKBACK_NS = 60 * SECOND_NS  # A transport retries for some time before the job stops.

type _ReceivedLinkEvent = tuple[int, RelatedLinkEvent]  # The time of receipt, and the event.


class _OpenStall(msgspec.Struct, array_like=True):
    event: Stall
    start_ns: int
    reported_ns: int
    # The stall ends when `tracked_task` ends. With no task, it ends when the channel completes any task.
    tracked_channel: ChannelKey
    tracked_task: TaskRef | None
    involved_channels: set[ChannelKey]


class StallDetector(msgspec.Struct, array_like=True):
    open_stalls: list[_OpenStall] = []
    link_events: list[_ReceivedLinkEvent] = []

    def add_endpoint_event(self, event: EndpointEvent, now_ns: int, *, channel_count: int) -> None:
        """Retain `event`, unless it is informational, so that a later stall can list it."""
        if event.severity == "info":
            return
        link_event = RelatedLinkEvent(
            endpoint=event.endpoint,
            device=event.device,
            kind=event.kind,
            severity=event.severity,
            code=event.code,
            time_ns=event.time_ns,
            host=event.host,
        )
        self.link_events.append((now_ns, link_event))
        del self.link_events[: -max(MIN_RETAINED_LINK_EVENTS, channel_count)]

    def get_stalls_by_channel(self) -> dict[ChannelKey, Stall]:
        return {
            channel_key: stall.event for stall in self.open_stalls for channel_key in stall.involved_channels
        }

    def detect_stalls(self, detection: DetectionPass, job_groups: Sequence[JobGroup]) -> list[DiagnosisEvent]:
        """Return an event for each stall that has ended, then one for each that has begun."""
        findings: list[DiagnosisEvent] = list(self._resolve_stalls(detection))
        indexes = _StallIndexes(self, detection.comparison_groups)
        for job_group in job_groups:
            _propagate_pauses(job_group, detection.now_ns, detection.thresholds)
            for candidate in find_stall_candidates(job_group, detection.now_ns, detection.thresholds):
                if event := self._open_stall(candidate, indexes, detection):
                    findings.append(event)
        for stall in self.open_stalls:
            for channel_key in stall.involved_channels & detection.channel_states.keys():
                detection.channel_states[channel_key].last_stalled_ns = detection.now_ns
        return findings

    def _open_stall(
        self, candidate: StallCandidate, indexes: _StallIndexes, detection: DetectionPass
    ) -> Stall | None:
        """Return the event for `candidate`, or None if it was merged into an open stall."""
        involved_channels = {
            state.summary.channel_key for state in candidate.suspects + candidate.waiting_channels
        }
        suspect_key = candidate.suspects[0].summary.channel_key
        for stall in indexes.stalls_by_channel.find_items(involved_channels):
            # Two stuck tasks are two stalls, even if the same ranks wait for both.
            are_both_stuck_tasks = candidate.cause == stall.event.cause == "stuck_task"
            if not are_both_stuck_tasks or stall.tracked_channel == suspect_key:
                stall.involved_channels |= involved_channels
                indexes.stalls_by_channel.add_keys(stall, involved_channels)
                return None

        start_ns = detection.now_ns - candidate.age_ns
        event = build_stall_event(
            finding_id=detection.allocate_finding_id(),
            candidate=candidate,
            team=indexes.find_team_name(suspect_key, involved_channels),
            links=indexes.find_link_events(involved_channels, start_ns),
            unix_ns=detection.unix_ns,
        )
        stall = _OpenStall(
            event=event,
            start_ns=start_ns,
            reported_ns=detection.now_ns,
            tracked_channel=suspect_key,
            tracked_task=None,
            involved_channels=involved_channels,
        )
        if candidate.tracked_task:
            tracked_state, tracked_task = candidate.tracked_task
            stall.tracked_channel = tracked_state.summary.channel_key
            stall.tracked_task = tracked_task.ref
        self.open_stalls.append(stall)
        indexes.stalls_by_channel.add_keys(stall, involved_channels)
        return event

    def _resolve_stalls(self, detection: DetectionPass) -> Iterator[StallResolved]:
        unresolved_stalls = []
        for stall in self.open_stalls:
            outcome = _get_stall_outcome(stall, detection)
            if outcome is None:
                unresolved_stalls.append(stall)
                continue
            for channel_key in stall.involved_channels & detection.channel_states.keys():
                detection.channel_states[channel_key].last_stall_resolved_ns = detection.now_ns
            yield stall.event.make_resolved_event(
                outcome, detection.now_ns - stall.start_ns, detection.unix_ns
            )
        self.open_stalls = unresolved_stalls


class _StallIndexes:
    """Lookups for the stall candidates of one detection pass. Each index is built on first use."""

    def __init__(self, detector: StallDetector, comparison_groups: Sequence[ComparisonGroup]) -> None:
        self._detector = detector
        self._comparison_groups = comparison_groups

    @cached_property
    def stalls_by_channel(self) -> InvertedIndex[_OpenStall]:
        return InvertedIndex((stall, stall.involved_channels) for stall in self._detector.open_stalls)

    @cached_property
    def _groups_by_channel(self) -> InvertedIndex[tuple[ComparisonGroup, set[ChannelKey]]]:
        return InvertedIndex(
            ((group, set(group.channel_keys)), group.channel_keys) for group in self._comparison_groups
        )

    @cached_property
    def _link_events_by_host(self) -> InvertedIndex[_ReceivedLinkEvent]:
        return InvertedIndex((entry, [entry[1].host]) for entry in self._detector.link_events)

    def find_team_name(self, suspect_key: ChannelKey, involved_channels: set[ChannelKey]) -> str:
        """Return the smallest team of the suspect and another involved channel. Communicators come first."""
        shared_groups = [
            group
            for group, member_keys in self._groups_by_channel.find_items([suspect_key])
            if len(involved_channels & member_keys) > 1
        ]
        if not shared_groups:
            return WORLD_TEAM_NAME
        return min(shared_groups, key=lambda group: (group.size is None, len(group.channel_keys))).name

    def find_link_events(self, involved_channels: set[ChannelKey], start_ns: int) -> list[RelatedLinkEvent]:
        """Return the link events on the hosts of `involved_channels`, nearest to `start_ns` first."""
        hosts = {channel_key.host for channel_key in involved_channels}
        entries = [
            (received_ns, link_event)
            for received_ns, link_event in self._link_events_by_host.find_items(hosts)
            if received_ns >= start_ns - LINK_EVENT_LOOKBACK_NS
        ]
        entries.sort(key=lambda entry: abs(entry[0] - start_ns))
        return [link_event for _, link_event in entries[:MAX_LISTED_LINK_EVENTS]]


def _propagate_pauses(job_group: JobGroup, now_ns: int, thresholds: Thresholds) -> None:
    """Apply one rank's declared pause to the other ranks of its job, which have to wait for it."""
    paused_states = [
        state
        for state in job_group.channel_states
        if state.summary.is_pause_expected and state.is_summary_fresh(now_ns, thresholds)
    ]
    if not paused_states:
        return
    for state in job_group.channel_states:
        is_known_member = job_group.is_confirmed or state.summary.job.name is not None
        if is_known_member or any(
            state.last_communication_ns - paused_state.last_communication_ns <= thresholds.tolerance_ns
            for paused_state in paused_states
        ):
            state.last_pause_ns = now_ns


def _get_stall_outcome(stall: _OpenStall, detection: DetectionPass) -> DiagnosisOutcome | None:
    """Return how `stall` ended, or None if it is still open. Missing data does not end a stall."""
    state = detection.channel_states.get(stall.tracked_channel)
    if state is None or state.summary.is_last:
        return "closed"
    has_completed_task = state.last_completion_ns > stall.reported_ns
    if stall.tracked_task is None:
        return "recovered" if has_completed_task else None
    if state.summary.incomplete_reason or not state.is_summary_fresh(detection.now_ns, detection.thresholds):
        return None
    open_task = next((task for task in state.summary.open_tasks if task.ref == stall.tracked_task), None)
    if open_task:
        # If other tasks completed after a loss, the end record of an uncertain task was probably lost.
        has_completed_after_loss = state.last_completion_ns > state.last_loss_ns > stall.reported_ns
        if not (open_task.is_uncertain and has_completed_after_loss):
            return None
    if has_completed_task or state.last_loss_ns < stall.reported_ns:
        return "recovered"
    return "unknown"
