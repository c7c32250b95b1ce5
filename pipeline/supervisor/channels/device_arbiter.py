"""Makes producers release their devices: for a pause, or for a job whose own tap needs the same device log.

A release request is a word in the channel's shared memory, so it survives a restart of the producer. The word
is a serial number times `len(RELEASE_REQUEST_CONDITIONS)`, plus the index of the requested condition. The
producer echoes the word in each `DeviceConditionUpdate`, which acknowledges exactly that request.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tasktap.schemas import control, limits
from tasktap.schemas.events import ChannelCondition, DeviceCondition, EventMessage
from tasktap.schemas.process_messages import DeviceConditionUpdate
from tasktap.schemas.shared_memory import RELEASE_REQUEST_CONDITIONS, RELEASE_REQUEST_CURSOR
from tasktap.schemas.source_plans import ChannelPlan
from tasktap.shm.channel import signal_eventfd
from tasktap.supervisor.channels.open_channel import OpenChannel
from tasktap.supervisor.clock import Clock

RELEASE_KILL_TIMEOUT_SECONDS = 1.5  # After this the producer is killed, which releases its devices.
RELEASE_REPLY_TIMEOUT_SECONDS = 3.0
_NOT_PAUSED = 0.0  # A pause deadline that has always passed.

type PauseReplyCallback = Callable[[control.ControlReply], object]
type _CompletionCallback = Callable[[list[int]], object]  # Takes the devices that have not acknowledged.


@dataclass(kw_only=True)
class _PendingRequest:
    channels: list[OpenChannel]
    on_complete: _CompletionCallback
    start_time: float


class DeviceArbiter:
    def __init__(
        self,
        open_channels: Mapping[int, OpenChannel],
        publish_event: Callable[[EventMessage], None],
        clock: Clock,
    ) -> None:
        self._open_channels = open_channels
        self._publish_event = publish_event
        self._clock = clock
        self._pause_deadline_by_device: dict[int, float] = {}
        self._default_pause_deadline = _NOT_PAUSED  # For other devices, such as those not yet discovered.
        self._pending_requests: list[_PendingRequest] = []

    @property
    def is_idle(self) -> bool:
        """Whether `process_pending_requests` has no timeout and no pause deadline to check."""
        is_any_paused = any(channel.condition == "paused" for channel in self._open_channels.values())
        return not (self._pending_requests or is_any_paused)

    def handle_request(
        self,
        request: control.Pause | control.Resume,
        pending_plans: Iterable[ChannelPlan],
        send_reply: PauseReplyCallback,
    ) -> None:
        """Reply once the producers acknowledge. `pending_plans` are the live channels not yet open."""
        driver_devices = {channel.plan.device for channel in self._list_driver_channels()}
        driver_devices.update(plan.device for plan in pending_plans if plan.can_release_device)
        if unknown_devices := set(request.devices or ()) - driver_devices:
            reason = f"this run does not read device {min(unknown_devices)} from the Ascend driver"
            send_reply(control.Refused(reason))
            return
        if len(self._pending_requests) >= limits.MAX_SUBSCRIBERS:
            send_reply(control.Refused(f"{limits.MAX_SUBSCRIBERS} pause or resume requests are in progress"))
            return
        devices = sorted(set(request.devices or driver_devices))
        if isinstance(request, control.Pause):
            self._pause_devices(request, devices, send_reply)
        else:
            self._resume_devices(request, devices, send_reply)

    def call_when_device_released(self, plan: ChannelPlan, callback: Callable[[], object]) -> None:
        """Call `callback` once the feed of `plan` may use its device. The feed's channel must be open."""
        devices = [plan.device] if plan.needs_exclusive_device else []
        self._call_when_acknowledged(devices, lambda _: callback())

    def update_release_request(self, channel: OpenChannel) -> None:
        """Write a new request to `channel` if its device's required condition has changed."""
        if not channel.plan.can_release_device:
            return
        channel.condition = channel.condition or "starting"
        required_index = RELEASE_REQUEST_CONDITIONS.index(self._get_required_condition(channel.plan.device))
        condition_count = len(RELEASE_REQUEST_CONDITIONS)
        serial_number, current_index = divmod(_read_release_request(channel), condition_count)
        if required_index != current_index:
            request_word = (serial_number + 1) * condition_count + required_index
            channel.memory.cursors[RELEASE_REQUEST_CURSOR] = request_word
            signal_eventfd(channel.memory.producer_wakeup_fd)

    def process_pending_requests(self) -> None:
        """End the expired pauses, and complete the requests that are acknowledged or have timed out."""
        for channel in self._list_driver_channels():
            self.update_release_request(channel)
        for request in list(self._pending_requests):
            unacknowledged_channels = [
                channel for channel in request.channels if not _is_acknowledged(channel)
            ]
            elapsed_seconds = self._clock.monotonic() - request.start_time
            if not unacknowledged_channels or elapsed_seconds > RELEASE_REPLY_TIMEOUT_SECONDS:
                self._pending_requests.remove(request)
                request.on_complete([channel.plan.device for channel in unacknowledged_channels])
            elif elapsed_seconds > RELEASE_KILL_TIMEOUT_SECONDS:
                for channel in unacknowledged_channels:
                    _force_release(channel)

    def handle_condition_update(self, channel: OpenChannel, update: DeviceConditionUpdate) -> None:
        channel.acknowledged_release_request = update.acknowledged_request
        self._set_condition(channel, update.condition, update.detail)

    def handle_producer_exit(self, channel: OpenChannel, reason: str) -> None:
        if not channel.condition:
            return
        if _is_release_requested(channel):
            # The exit has released the device, and the restarted producer reads the request before it starts.
            channel.acknowledged_release_request = _read_release_request(channel)
        else:
            channel.acknowledged_release_request = None
        self._set_condition(channel, "failed", reason)

    def _pause_devices(
        self, request: control.Pause, devices: list[int], send_reply: PauseReplyCallback
    ) -> None:
        deadline = self._clock.monotonic() + request.seconds
        paused_devices = []
        job_plans = []
        for device in devices:
            device_deadline = self._get_pause_deadline(device)
            if job_plan := self._find_exclusive_job(device):
                job_plans.append(job_plan)
            else:
                paused_devices.append(device)
                device_deadline = max(device_deadline, deadline)  # A short pause never shortens a longer one.
            self._pause_deadline_by_device[device] = device_deadline
        if not request.devices:
            self._default_pause_deadline = max(self._default_pause_deadline, deadline)
        make_reply = functools.partial(_make_pause_reply, paused_devices, job_plans)
        self._call_when_acknowledged(
            paused_devices, lambda unacknowledged_devices: send_reply(make_reply(unacknowledged_devices))
        )

    def _resume_devices(
        self, request: control.Resume, devices: list[int], send_reply: PauseReplyCallback
    ) -> None:
        for device in devices:
            self._pause_deadline_by_device[device] = _NOT_PAUSED
        if not request.devices:
            self._default_pause_deadline = _NOT_PAUSED
        self._call_when_acknowledged(devices, lambda _: send_reply(control.PauseReply(devices)))

    def _list_driver_channels(self) -> list[OpenChannel]:
        return [
            channel
            for channel in self._open_channels.values()
            if channel.producer and channel.plan.can_release_device
        ]

    def _find_exclusive_job(self, device: int) -> ChannelPlan | None:
        for channel in self._open_channels.values():
            if channel.producer and channel.plan.needs_exclusive_device and channel.plan.device == device:
                return channel.plan
        return None

    def _get_pause_deadline(self, device: int) -> float:
        return self._pause_deadline_by_device.get(device, self._default_pause_deadline)

    def _get_required_condition(self, device: int) -> DeviceCondition | None:
        """Return None if the producer should read `device`."""
        if self._clock.monotonic() < self._get_pause_deadline(device):
            return "paused"
        if self._find_exclusive_job(device):
            return "yielded"
        return None

    def _call_when_acknowledged(self, devices: list[int], on_complete: _CompletionCallback) -> None:
        channels = [channel for channel in self._list_driver_channels() if channel.plan.device in devices]
        self._pending_requests.append(
            _PendingRequest(channels=channels, on_complete=on_complete, start_time=self._clock.monotonic())
        )
        self.process_pending_requests()

    def _set_condition(self, channel: OpenChannel, condition: DeviceCondition, detail: str) -> None:
        has_changed = condition != channel.condition
        channel.condition = condition
        channel.condition_detail = detail
        if has_changed:
            event = ChannelCondition(
                channel=channel.number,
                device=channel.plan.device,
                source=channel.plan.source,
                condition=condition,
                detail=detail,
                time_ns=self._clock.time_ns(),
            )
            self._publish_event(event)


def _read_release_request(channel: OpenChannel) -> int:
    return int(channel.memory.cursors[RELEASE_REQUEST_CURSOR])


def _is_release_requested(channel: OpenChannel) -> bool:
    condition_index = _read_release_request(channel) % len(RELEASE_REQUEST_CONDITIONS)
    return RELEASE_REQUEST_CONDITIONS[condition_index] is not None


def _is_acknowledged(channel: OpenChannel) -> bool:
    if channel.producer is None or channel.producer.connection is None:  # No process has the device open.
        return True
    return channel.acknowledged_release_request == _read_release_request(channel)


def _force_release(channel: OpenChannel) -> None:
    producer = channel.producer
    if _is_release_requested(channel) and producer and producer.is_ready:
        producer.fatal_error = f"it did not release device {channel.plan.device}"
        producer.kill()


def _make_pause_reply(
    paused_devices: list[int], job_plans: list[ChannelPlan], unacknowledged_devices: list[int]
) -> control.PauseReply | control.Refused:
    if unacknowledged_devices:
        return control.Refused(f"the Ascend driver has not released device {unacknowledged_devices[0]} yet")
    if not job_plans:
        return control.PauseReply(paused_devices)
    causes = ", ".join(f"an exec job (pid {plan.job.pid}) has device {plan.device}" for plan in job_plans)
    reason = f"{causes}, which a pause cannot free"
    if paused_devices:
        reason += f"; paused: {', '.join(map(str, paused_devices))}"
    return control.Refused(reason)
