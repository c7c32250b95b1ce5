"""The model of `top` for one host: device states, kernel statistics and events, built from a subscription."""

import time
from collections import deque

from tasktap.client.batch import TaskBatch
from tasktap.client.event_types import Event
from tasktap.client.snapshot import Snapshot
from tasktap.schemas.devices import DeviceId, identify_device, label_devices
from tasktap.schemas.events import ChannelClosed, ChannelOpened, EventMessage, Gap, Job, NewRun
from tasktap.schemas.limits import MAX_CLOSED_CHANNELS, MAX_OPEN_CHANNELS
from tasktap.schemas.wire import RUN_CHANNEL, Kind
from tasktap.scripts.top.device_state import DeviceView, RotatingKernelStats, TopChannelState, TopDeviceState
from tasktap.scripts.top.event_log import EventLog, LossCounters
from tasktap.workers.stats.clock_skew import ClockSkewCorrector
from tasktap.workers.stats.durations import DurationSummary

HOST_SNAPSHOT_INTERVAL_SECONDS = 0.5
SNAPSHOT_STALE_TIMEOUT_SECONDS = 3
KERNEL_WINDOW_SECONDS = 60  # The kernel table covers between one and two windows.
MAX_EVENT_LOG_ENTRIES = 200
MAX_DISPLAYED_DEVICES = 256


class HostTopModel:
    def __init__(self, *, is_cumulative: bool = False) -> None:
        """With `is_cumulative`, for unpaced captures, figures cover all time instead of a recent window."""
        self.is_cumulative = is_cumulative
        self.task_count = 0
        self.losses = LossCounters()
        self.event_log = EventLog(MAX_EVENT_LOG_ENTRIES)
        self.has_rotated_kernel_window = False
        self._devices: dict[DeviceId, TopDeviceState] = {}
        self._device_ids_by_channel: dict[int, DeviceId] = {}  # Includes recently closed channels.
        self._replay_channels: set[int] = set()  # The open channels that are not live.
        self._recently_closed_channels: deque[int] = deque(maxlen=MAX_OPEN_CHANNELS)
        self._skew_corrector = ClockSkewCorrector()
        self._kernel_stats = RotatingKernelStats()
        self._kernel_window_start_time = time.monotonic()
        self._last_snapshot_time: float | None = None

    @property
    def device_ids(self) -> list[DeviceId]:
        return sorted(self._devices, key=lambda device_id: device_id.sort_key)

    @property
    def device_labels(self) -> dict[DeviceId, str]:
        return label_devices(self._devices)

    @property
    def is_connected(self) -> bool:
        return (
            self._last_snapshot_time is not None
            and time.monotonic() < self._last_snapshot_time + SNAPSHOT_STALE_TIMEOUT_SECONDS
        )

    def add_event(self, event: Event, published_ns: int = 0) -> None:
        """`published_ns` is `Subscription.published_ns` just after `event` was received."""
        if isinstance(event, EventMessage):
            self.event_log.add_event(event, self._get_event_time_ns(event, published_ns))
            self.losses.add_event(event)
        match event:
            case TaskBatch():
                self._add_batch(event)
            case Snapshot():
                self._add_snapshot(event)
            case ChannelOpened():
                self._register_channel(event.device, event.channel, event.job)
                if not published_ns:
                    self._replay_channels.add(event.channel)
            case ChannelClosed():
                self._close_channel(event.channel)
            case NewRun():
                self._clear_run_state()
            case Gap():
                self._mark_device_loss(event)

    def get_device_label(self, event: EventMessage) -> str | None:
        """Return the label of the device of `event`, or None if it names no known channel."""
        device_id = self._device_ids_by_channel.get(getattr(event, "channel", RUN_CHANNEL))
        return self.device_labels.get(device_id) if device_id else None

    def reset_kernel_stats(self) -> None:
        self._kernel_stats = RotatingKernelStats()
        self._kernel_window_start_time = time.monotonic()
        self.has_rotated_kernel_window = False
        for device in self._devices.values():
            device.kernel_stats = RotatingKernelStats()

    def get_kernel_summaries(self, device_id: DeviceId | None) -> list[DurationSummary]:
        """Return the kernels of `device_id`, or of all devices, by descending total time, without waits."""
        device = self._devices.get(device_id) if device_id else None
        kernel_stats = device.kernel_stats if device else self._kernel_stats
        durations = kernel_stats.merge_windows() if self.has_rotated_kernel_window else kernel_stats.current
        return durations.get_summaries(excluded_kind=Kind.SYNC)

    def build_device_view(self, device_id: DeviceId, history_column_count: int) -> DeviceView:
        is_stale = self._last_snapshot_time is not None and not self.is_connected
        return self._devices[device_id].build_view(
            history_column_count, is_cumulative=self.is_cumulative, is_stale=is_stale
        )

    def _register_channel(
        self, device_number: int, channel_number: int, job: Job
    ) -> tuple[TopDeviceState, TopChannelState]:
        """Return the states of a device and its channel, and create those that do not exist."""
        device_id = identify_device(device_number, job)
        self._device_ids_by_channel[channel_number] = device_id
        if len(self._device_ids_by_channel) > MAX_CLOSED_CHANNELS:
            self._remove_closed_channels()
            self._device_ids_by_channel[channel_number] = device_id
        if device_id not in self._devices:
            if len(self._devices) >= MAX_DISPLAYED_DEVICES:
                self._evict_device()
            self._devices[device_id] = TopDeviceState()
        device = self._devices[device_id]
        if channel_number not in device.channels:
            device.channels[channel_number] = TopChannelState(job)
        return device, device.channels[channel_number]

    def _evict_device(self) -> None:
        """Remove the oldest device that has ended, or else the oldest device."""
        ended_ids = (device_id for device_id, device in self._devices.items() if not device.channels)
        oldest_id = next(iter(self._devices))
        del self._devices[next(ended_ids, oldest_id)]

    def _remove_closed_channels(self) -> None:
        self._device_ids_by_channel = {
            channel: device_id for device_id, device in self._devices.items() for channel in device.channels
        }

    def _find_device(self, channel_number: int) -> TopDeviceState | None:
        device_id = self._device_ids_by_channel.get(channel_number)
        return None if device_id is None else self._devices.get(device_id)

    def _close_channel(self, channel_number: int) -> None:
        self._recently_closed_channels.append(channel_number)
        self._replay_channels.discard(channel_number)
        self._skew_corrector.remove_channel(channel_number)
        if device := self._find_device(channel_number):
            device.close_channel(channel_number)

    def _clear_run_state(self) -> None:
        self._recently_closed_channels.clear()
        self._devices.clear()
        self._device_ids_by_channel.clear()
        self._replay_channels.clear()
        self._skew_corrector = ClockSkewCorrector()
        self.reset_kernel_stats()

    def _mark_device_loss(self, gap: Gap) -> None:
        if device := self._find_device(gap.channel):
            device.has_losses = True
            if channel := device.channels.get(gap.channel):
                channel.next_task_index = None
            return
        for device_id, device in self._devices.items():
            if device_id.number == gap.device:
                device.has_losses = True

    def _add_batch(self, batch: TaskBatch) -> None:
        batch = self._skew_corrector.align_batch(batch)
        device, channel = self._register_channel(batch.device, batch.channel, batch.job)
        device.add_batch(channel, batch, is_cumulative=self.is_cumulative)
        self._kernel_stats.current.add_batch(batch)
        self.task_count += len(batch)

    def _add_snapshot(self, snapshot: Snapshot) -> None:
        now = time.monotonic()
        self._last_snapshot_time = now
        if self.is_cumulative:
            return
        for channel_snapshot in snapshot.channels:
            status = channel_snapshot.status
            if status.channel in self._recently_closed_channels:
                continue  # The snapshot is older than the channel's `ChannelClosed`.
            device, channel = self._register_channel(status.device, status.channel, status.job)
            clock_offset_ns = self._skew_corrector.get_offset_ns(status.channel)
            device.add_snapshot(
                channel, channel_snapshot, now_ns=snapshot.time_ns, clock_offset_ns=clock_offset_ns
            )
        if now > self._kernel_window_start_time + KERNEL_WINDOW_SECONDS and snapshot.channels:
            self._kernel_window_start_time = now
            self.has_rotated_kernel_window = True
            self._kernel_stats.rotate_windows()
            for device in self._devices.values():
                device.kernel_stats.rotate_windows()

    def _get_event_time_ns(self, event: EventMessage, published_ns: int) -> int | None:
        """Return when `event` happened, which for history and replays is not when it was received."""
        if time_ns := getattr(event, "time_ns", published_ns):
            return time_ns
        if isinstance(event, ChannelOpened):
            return None  # A replay has no clock before its first task.
        channel_number = getattr(event, "channel", RUN_CHANNEL)
        if channel_number not in self._replay_channels:
            return time.time_ns()  # The subscription itself has just created the event.
        device = self._find_device(channel_number)
        channel = device.channels.get(channel_number) if device else None
        if channel is None:
            return None
        return channel.counts.last_end_ns or None
