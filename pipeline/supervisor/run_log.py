"""A run's log: one record for each event that an operator needs, with repeats rate-limited."""

import logging
import math
from collections.abc import Hashable
from dataclasses import dataclass

from tasktap.schemas import events
from tasktap.schemas.control import ChannelStatus
from tasktap.util.event_text import OUTCOME_TEXTS, describe_event
from tasktap.util.formatting import describe_gap, describe_job, format_count, format_duration

RATE_LIMIT_WINDOW_SECONDS = 30.0
MAX_KEYS_PER_WINDOW = 32  # Further kinds of repeated event share one summary.
_LEVEL_BY_NAME = logging.getLevelNamesMapping()
_OVERFLOW_KEY = "overflow"  # The key of that shared summary.
_NORMAL_CONDITIONS = ("starting", "reading", "paused", "yielded")

logger = logging.getLogger("tasktap.run")
# Without a handler, `logging` would print warnings in commands that report their own losses.
logger.addHandler(logging.NullHandler())


@dataclass(kw_only=True)
class _SuppressedEvents:
    """The events of one kind that were suppressed in the current window. Gaps are merged into one."""

    latest_event: events.EventMessage
    device_label: str | None
    count: int = 0


class RunLog:
    """Logs the first event of each kind at once, and a summary of its repeats after each window."""

    def __init__(self) -> None:
        self._repeats_by_key: dict[Hashable, _SuppressedEvents] = {}
        self._window_deadline = math.inf

    def log_event(self, event: events.EventMessage, now: float, device_label: str | None = None) -> None:
        """`device_label` identifies the device of a gap, as ranks may share its number."""
        key = _get_repeat_key(event, device_label)
        if key is None:
            _write_event(event)
            return
        self._window_deadline = min(self._window_deadline, now + RATE_LIMIT_WINDOW_SECONDS)
        if key not in self._repeats_by_key and len(self._repeats_by_key) < MAX_KEYS_PER_WINDOW:
            self._repeats_by_key[key] = _SuppressedEvents(latest_event=event, device_label=device_label)
            _write_event(event, device_label)
            return
        repeats = self._repeats_by_key.get(key)
        if repeats is None:
            repeats = self._repeats_by_key.setdefault(
                _OVERFLOW_KEY, _SuppressedEvents(latest_event=event, device_label=None)
            )
        elif repeats.count and isinstance(event, events.Gap):
            assert isinstance(repeats.latest_event, events.Gap)
            event = event.merge_with(repeats.latest_event)
        repeats.latest_event = event
        repeats.count += 1

    def flush_summaries(self, now: float) -> None:
        """Log the summaries that are due at `now`. A kind that still repeats stays rate-limited."""
        if now < self._window_deadline:
            return
        self._repeats_by_key = {
            key: repeats for key, repeats in self._repeats_by_key.items() if repeats.count
        }
        for key, repeats in self._repeats_by_key.items():
            if key == _OVERFLOW_KEY:
                logger.warning("%s of other kinds were not logged", format_count(repeats.count, "events"))
            else:
                suffix = f" [summary of {format_count(repeats.count, 'more events')}]"
                _write_event(repeats.latest_event, repeats.device_label, suffix)
            repeats.count = 0
        self._window_deadline = now + RATE_LIMIT_WINDOW_SECONDS if self._repeats_by_key else math.inf


def log_channel_closed(status: ChannelStatus) -> None:
    description = _describe_channel(status.channel, status.device, status.source, status.job)
    task_count_text = format_count(status.tasks, "tasks")
    if status.error:
        logger.error("%s failed after %s: %s", description, task_count_text, status.error)
    else:
        logger.info("%s closed after %s", description, task_count_text)


def _get_repeat_key(event: events.EventMessage, device_label: str | None) -> Hashable | None:
    """Return what an event's repeats have in common, or None if it is not rate-limited."""
    match event:
        case events.Gap():
            return "gap", device_label or event.device, event.stage, event.reason, event.unit
        case events.ChannelRefused():
            return "refused", event.reason
        case events.ObserverFailed():
            return "observer", event.observer
        case events.EndpointEvent(kind="job_error"):  # `EndpointHealthTracker` limits the other kinds.
            return "job_error", event.device, event.endpoint, event.code
    return None


def _write_event(event: events.EventMessage, device_label: str | None = None, suffix: str = "") -> None:
    level, message = _make_log_entry(event, device_label)
    logger.log(level, "%s%s", message, suffix)


def _describe_writer(device: int, source: str, job: events.Job) -> str:
    return ", ".join([f"device {device} of {source}", *describe_job(job)])


def _describe_channel(channel: int, device: int, source: str, job: events.Job) -> str:
    return f"channel {channel} ({_describe_writer(device, source, job)})"


def _make_log_entry(event: events.EventMessage, device_label: str | None) -> tuple[int, str]:
    """Return the log level and the message for `event`."""
    match event:
        case events.Gap():
            return logging.WARNING, describe_gap(event, device_label=device_label)
        case events.ChannelOpened():
            description = _describe_channel(event.channel, event.device, event.source, event.job)
            return logging.INFO, f"{description} opened"
        case events.ChannelRefused():
            writer = _describe_writer(event.device, event.source, event.job)
            return logging.WARNING, f"refused a channel ({writer}): {event.reason}"
        case events.ChannelCondition():
            level = logging.INFO if event.condition in _NORMAL_CONDITIONS else logging.WARNING
            state = f"device {event.device} of {event.source} is {event.condition}"
            return level, f"{state}: {event.detail}" if event.detail else state
        case events.ProcessRestarted() | events.ScaleUpFailed() | events.ScaleDownFailed():
            return logging.WARNING, describe_event(event).text
        case events.ProcessFailed() | events.ObserverFailed():
            return logging.ERROR, describe_event(event).text
        case events.Stall():
            trace = f"; trace saved to {event.trace}" if event.trace else ""
            return logging.ERROR, f"stall {event.id}: {event.message}{trace}"
        case events.Straggler():
            return logging.WARNING, f"straggler {event.id}: {event.message}"
        case events.StallResolved() | events.StragglerResolved():
            finding = "stall" if isinstance(event, events.StallResolved) else "straggler"
            duration = format_duration(event.duration_ns)
            outcome = OUTCOME_TEXTS[event.outcome]
            return logging.WARNING, f"{finding} {event.id} ended after {duration} ({outcome})"
        case events.EndpointEvent() | events.BridgeChanged() | events.PauseExpected():
            text, level_name = describe_event(event)
            return _LEVEL_BY_NAME[level_name.upper()], text
    return logging.DEBUG, repr(event)
