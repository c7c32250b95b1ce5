"""One-line descriptions of events and of channel health, for operators. Any text field may be empty."""

from typing import Literal, NamedTuple, assert_never

from tasktap.schemas import events
from tasktap.schemas.control import ChannelHealth
from tasktap.util.formatting import describe_gap, describe_job, format_count, format_duration

SHORT_RUN_ID_LENGTH = 6
_MAX_SECONDS_WITH_DECIMALS = 1000
_MAX_SECONDS_IN_MINUTES = 36_000
_MAX_SECONDS_IN_HOURS = 1_000_000

type EventLevel = events.Severity | Literal["resolved"]

_CONDITION_TEXTS: dict[events.DeviceCondition, str] = {
    "starting": "starting",
    "reading": "reading",
    "partial": "reading only jobs that enabled profiling",
    "busy": "busy",
    "paused": "paused",
    "yielded": "released to a job's profiler",
    "failed": "reading failed",
}
OUTCOME_TEXTS: dict[events.DiagnosisOutcome, str] = {
    "recovered": "recovered",
    "closed": "the source ended",
    "unknown": "outcome unknown",
}
_HOST_STATE_TEXTS: dict[events.HostState, str] = {
    "live": "is live",
    "silent": "has stopped reporting",
    "ended": "has ended",
    "replaced": "was replaced by a newer run",
}


class EventText(NamedTuple):
    text: str
    level: EventLevel


def join_nonempty(*parts: str | None, separator: str = ": ") -> str:
    return separator.join(part for part in parts if part)


def format_short_duration(duration_ns: int) -> str:
    """Like `format_duration`, but with minutes, hours and days, so that the result fits 9 columns."""
    seconds = duration_ns / 1e9
    if seconds < _MAX_SECONDS_WITH_DECIMALS:
        return format_duration(duration_ns)
    if seconds < _MAX_SECONDS_IN_MINUTES:
        return f"{seconds / 60:.0f} min"
    if seconds < _MAX_SECONDS_IN_HOURS:
        return f"{seconds / 3600:.0f} h"
    return f"{seconds / 86400:.0f} d"


def describe_devices(devices: tuple[int, ...] | list[int]) -> str:
    noun = "device" if len(devices) == 1 else "devices"
    return f"{noun} {', '.join(map(str, devices))}"


def describe_slowdown(slowdown: float) -> str:
    return f"{slowdown - 1:.0%} slow"


def describe_health(health: ChannelHealth | None) -> str:
    if health is None:
        return ""
    activity: str = health.activity
    if activity == "stalled" and not health.is_suspect:
        activity = "stalled, waiting"
    return f"{activity}, {describe_slowdown(health.slowdown)}" if health.slowdown else activity


def describe_event(event: events.EventMessage, device_label: str | None = None) -> EventText:
    """`device_label` replaces the device number. The text starts with the host if the event has one."""
    # Gaps and findings already name their host.
    if isinstance(event, events.Gap):
        return EventText(describe_gap(event, device_label=device_label).removesuffix(" ()"), "error")
    if isinstance(event, events.Stall | events.Straggler):
        finding = "stall" if isinstance(event, events.Stall) else "straggler"
        message = event.message or join_nonempty(f"device {event.device}", event.host, separator=" on ")
        return EventText(f"{finding}: {message}", "critical")
    text, level = _describe_without_subject(event)
    device = getattr(event, "device", None)
    subject = None if device is None else f"device {device_label or device}"
    return EventText(join_nonempty(event.host, subject, text), level)


def _describe_without_subject(event: events.EventMessage) -> EventText:
    """Describe `event` without its host and device. mypy reports an event type that has no case here."""
    match event:
        case events.ChannelOpened():
            return EventText(f"reading {event.source or 'started'}", "info")
        case events.ChannelRefused():
            writer = join_nonempty(event.source, *describe_job(event.job), separator=", ")
            summary = f"not monitored ({writer})" if writer else "not monitored"
            return EventText(join_nonempty(summary, event.reason), "error")
        case events.ChannelCondition():
            text = join_nonempty(_CONDITION_TEXTS[event.condition], event.detail)
            return EventText(text, "info" if event.condition in ("starting", "reading") else "warning")
        case events.ChannelClosed(error=None):
            return EventText(f"ended after {format_count(event.tasks, 'tasks')}", "info")
        case events.ChannelClosed():
            return EventText(event.error or "ended with an error", "error")
        case events.EndpointEvent():
            return EventText(_describe_endpoint_event(event), event.severity)
        case events.StallResolved() | events.StragglerResolved():
            finding = "stall" if isinstance(event, events.StallResolved) else "straggler"
            duration = format_short_duration(event.duration_ns)
            text = f"{finding} ended after {duration} ({OUTCOME_TEXTS[event.outcome]})"
            return EventText(text, "resolved" if event.outcome == "recovered" else "info")
        case events.PauseExpected():
            return EventText(_describe_expected_pause(event), "info")
        case events.TeamChanged(team=team):
            members = describe_devices(team.devices) if team.devices else "destroyed"
            return EventText(f"team {team.name}: {members}", "info")
        case events.NewRun(previous_ended=True):
            return EventText("a new run has started", "info")
        case events.NewRun():
            return EventText("a new run has started; the previous run's last tasks may be missing", "warning")
        case events.ProcessRestarted():
            return EventText(join_nonempty(f"restarted {event.process}", event.reason), "warning")
        case events.ProcessFailed():
            return EventText(join_nonempty(f"{event.process} is in a crash loop", event.reason), "error")
        case events.ObserverFailed():
            summary = f"observer {event.observer} had {format_count(event.count, 'errors')}"
            return EventText(join_nonempty(summary, event.error), "warning")
        case events.ScaleUp():
            return EventText(f"adding {format_count(event.delta, 'members')} to {event.group}", "info")
        case events.ScaleDown():
            return EventText(f"removing {event.member or 'a member'} from {event.group}", "info")
        case events.ScaleUpFailed():
            cause = event.error or event.reason
            return EventText(join_nonempty(f"cannot add to {event.group}", cause), "warning")
        case events.ScaleDownFailed():
            return EventText(join_nonempty(f"cannot remove from {event.group}", event.reason), "warning")
        case events.BridgeChanged(is_connected=True):
            return EventText(f"sending to {event.detail or 'the fleet'}", "info")
        case events.BridgeChanged():
            return EventText(join_nonempty("cannot send to the fleet", event.detail), "warning")
        case events.HostChanged():
            state = _HOST_STATE_TEXTS[event.state]
            text = join_nonempty("run", event.run[:SHORT_RUN_ID_LENGTH], state, separator=" ")
            return EventText(text, "critical" if event.state == "silent" else "info")
        case events.Gap() | events.Stall() | events.Straggler():
            return describe_event(event)
        case _:
            assert_never(event)


def _describe_endpoint_event(event: events.EndpointEvent) -> str:
    summary = f"{event.endpoint} {event.kind.replace('_', ' ')}"
    if event.count > 1:
        summary += f" ({event.count:,})"
    # A 0.1.0 host sends ", after 1 s" if its driver reported no link state.
    detail = event.detail.strip(", ")
    if event.code not in detail:
        detail = join_nonempty(event.code, detail, separator=" ")
    return join_nonempty(summary, detail, separator=" " if detail.startswith("after ") else ": ")


def _describe_expected_pause(event: events.PauseExpected) -> str:
    devices = describe_devices(event.devices) if event.devices else "all devices"
    if not event.seconds:
        return f"the expected pause on {devices} has ended"
    return join_nonempty(f"a pause of up to {event.seconds:g} s is expected on {devices}", event.reason)
