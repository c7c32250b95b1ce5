"""The supervisor's part of diagnosis: it publishes the watcher's findings, and stores expected pauses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from tasktap.schemas import control, limits
from tasktap.schemas.events import DiagnosisEvent, EventMessage, PauseExpected, Stall, Straggler
from tasktap.schemas.process_messages import ChannelHealthUpdate
from tasktap.supervisor.clock import Clock

HEALTH_STALE_TIMEOUT_SECONDS = 5.0
MAX_EXPECTED_PAUSES = 4 * limits.MAX_OPEN_CHANNELS
_UNREPORTED_HEALTH = control.ChannelHealth("unknown", "the watcher has not reported on this channel")


class _OpenFinding(NamedTuple):
    event: Stall | Straggler
    start_ns: int  # On the monotonic clock.


class _PauseKey(NamedTuple):
    """The key includes the requester, so that one job cannot end another job's pause."""

    device: int | None  # None stands for all devices.
    pid: int | None  # None stands for any operator.

    def applies_to(self, status: control.ChannelStatus) -> bool:
        is_same_job = not self.pid or status.job.pid in (None, self.pid)
        return is_same_job and self.device in (None, status.device)


class DiagnosisState:
    def __init__(
        self, publish_event: Callable[[EventMessage], None], clock: Clock, *, is_watcher_enabled: bool
    ) -> None:
        self._publish_event = publish_event
        self._clock = clock
        self._is_watcher_enabled = is_watcher_enabled
        self._health_by_channel: dict[int, control.ChannelHealth] = {}
        self._last_health_update_time = 0.0
        self._open_finding_by_id: dict[int, _OpenFinding] = {}
        self._last_finding_id = 0
        self._has_run_ended = False
        self._pause_deadlines: dict[_PauseKey, float] = {}

    def handle_watcher_message(self, message: ChannelHealthUpdate | DiagnosisEvent) -> None:
        """Publish each finding and each resolution once, although a restarted watcher may repeat them."""
        if isinstance(message, ChannelHealthUpdate):
            self._health_by_channel = message.health_by_channel
            self._last_health_update_time = self._clock.monotonic()
        elif isinstance(message, Stall | Straggler):
            if message.id > self._last_finding_id and not self._has_run_ended:
                age_ns = message.age_ns if isinstance(message, Stall) else 0
                start_ns = self._clock.monotonic_ns() - age_ns
                self._last_finding_id = message.id
                self._open_finding_by_id[message.id] = _OpenFinding(message, start_ns)
                self._publish_event(message)
        elif self._open_finding_by_id.pop(message.id, None):
            self._publish_event(message)

    def resolve_open_findings(self) -> None:
        """Call this when the run ends, so that subscribers get a resolution for every finding."""
        self._has_run_ended = True
        for finding in self._open_finding_by_id.values():
            duration_ns = self._clock.monotonic_ns() - finding.start_ns
            self._publish_event(
                finding.event.make_resolved_event("closed", duration_ns, self._clock.time_ns())
            )
        self._open_finding_by_id.clear()

    def expect_pause(self, request: control.ExpectPause, pid: int | None = None) -> control.ControlReply:
        """Store `request`. `pid` is that of the requesting job, or None for an operator."""
        now = self._clock.monotonic()
        deadlines = {key: deadline for key, deadline in self._pause_deadlines.items() if deadline > now}
        if not (request.seconds or request.devices):  # This cancels all of the requester's pauses.
            deadlines = {key: deadline for key, deadline in deadlines.items() if key.pid != pid}
        selected_devices: Sequence[int | None] = request.devices or [None]
        for device in selected_devices:
            deadlines[_PauseKey(device, pid)] = now + request.seconds
        if len(deadlines) > MAX_EXPECTED_PAUSES:
            return control.Refused(f"at most {MAX_EXPECTED_PAUSES} device pauses can be expected at once")
        self._pause_deadlines = deadlines
        devices = sorted(set(request.devices or ()))
        event = PauseExpected(
            devices=tuple(devices) or None,
            seconds=request.seconds,
            reason=request.reason,
            pid=pid,
            time_ns=self._clock.time_ns(),
        )
        self._publish_event(event)
        return control.PauseReply(devices)

    def annotate_status(self, status: control.ChannelStatus) -> control.ChannelStatus:
        """Return `status` with its channel's health and remaining expected pause, if the channel is open."""
        if status.state != "open":
            return status
        now = self._clock.monotonic()
        deadlines = [deadline for key, deadline in self._pause_deadlines.items() if key.applies_to(status)]
        return msgspec.structs.replace(
            status,
            verdict=self._get_channel_health(status.channel, now),
            expected_pause_seconds=max([now, *deadlines]) - now,
        )

    def _get_channel_health(self, channel: int, now: float) -> control.ChannelHealth | None:
        if not self._is_watcher_enabled:
            return None
        health = self._health_by_channel.get(channel)
        if health is None or now - self._last_health_update_time >= HEALTH_STALE_TIMEOUT_SECONDS:
            return _UNREPORTED_HEALTH
        if health.stall in self._open_finding_by_id:
            # A copy of the stall's message for each channel would not fit in `ChannelHealthUpdate`.
            return msgspec.structs.replace(
                health, detail=self._open_finding_by_id[health.stall].event.message
            )
        return health
