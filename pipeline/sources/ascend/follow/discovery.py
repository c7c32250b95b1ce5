"""Discovers the captures and devices that appear under a directory."""

import os
import re
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.limits import MAX_OPEN_CHANNELS
from tasktap.schemas.process_messages import ChannelDiscovered
from tasktap.schemas.source_plans import (
    AscendCapturePlan,
    ChannelPlan,
    LiveCapturePlan,
    UnreadableChannelPlan,
)
from tasktap.sources.ascend.capture import completion, planner
from tasktap.sources.ascend.capture.completion import FILE_WAIT_TIMEOUT_NS
from tasktap.sources.ascend.capture.control_files import MAX_CONTROL_FILE_BYTES, find_capture_collector
from tasktap.sources.base import ChannelDiscovery
from tasktap.util.text import sanitize_path

MIN_WALK_INTERVAL_NS = 250_000_000
MAX_WALK_INTERVAL_NS = 12 * FILE_WAIT_TIMEOUT_NS
WALK_INTERVAL_CPU_FACTOR = 100  # The interval is this many times a walk's CPU time, to use 1% of a core.
MAX_WALK_STEP_NS = 20_000_000  # A walk pauses after this time, because the same process serves channels.
# How long an invalid control file must be unchanged to count as an error, if the capture has no end_info.
_CONTROL_FILE_TIMEOUT_NS = 12 * FILE_WAIT_TIMEOUT_NS
# At most this many devices that already have end_info are opened immediately within one window.
_MAX_ENDED_DEVICES_PER_WINDOW = MAX_OPEN_CHANNELS // 4
_ENDED_OPEN_WINDOW_NS = 4 * FILE_WAIT_TIMEOUT_NS
_MAX_ERROR_BYTES = 1000
_LAST_LINE_PATTERN_BY_LOG = {
    "host_start": re.compile(rb"cntvct_diff:.*\n"),
    "dev_start": re.compile(rb"cntvct:.*\n"),
}


class _DeviceKey(NamedTuple):
    """Identifies a device directory. One that is recreated under the same name gets a new key."""

    directory: Path
    info_ctime_ns: int  # The ctime of its info.json, or 0.


class CaptureDiscovery(ChannelDiscovery):
    """Repeatedly walks the directory whose hex-encoded path is `argument`."""

    def __init__(self, argument: str) -> None:
        self._root = Path(os.fsdecode(bytes.fromhex(argument)))
        self._current_walk: Iterator[ChannelDiscovered | None] | None = None
        self._next_walk_ns = 0
        self._walk_cpu_ns = 0
        self._is_root_one_capture = False
        # Every device that has been reported and still exists, and its collector if that is visible.
        self._collector_by_device: dict[_DeviceKey, completion.CollectorIdentity | None] = {}
        self._capture_by_name: dict[str, Path] = {}
        self._ended_open_times_ns: deque[int] = deque(maxlen=_MAX_ENDED_DEVICES_PER_WINDOW)

    def discover_channels(self) -> Iterator[ChannelDiscovered]:
        start_ns = time.monotonic_ns()
        start_cpu_ns = time.thread_time_ns()
        if start_ns < self._next_walk_ns:
            return
        self._current_walk = self._current_walk or self._walk_root()
        for discovered in self._current_walk:
            if discovered:
                yield discovered
            if time.monotonic_ns() - start_ns > MAX_WALK_STEP_NS:
                self._walk_cpu_ns += time.thread_time_ns() - start_cpu_ns
                return
        self._walk_cpu_ns += time.thread_time_ns() - start_cpu_ns
        interval_ns = max(MIN_WALK_INTERVAL_NS, WALK_INTERVAL_CPU_FACTOR * self._walk_cpu_ns)
        self._next_walk_ns = time.monotonic_ns() + min(interval_ns, MAX_WALK_INTERVAL_NS)
        self._current_walk = None
        self._walk_cpu_ns = 0

    def _walk_root(self) -> Iterator[ChannelDiscovered | None]:
        """Yield each new device, and None after each directory so that the caller can pause the walk."""
        previous_collectors = self._collector_by_device
        self._collector_by_device = {}
        errors: list[OSError] = []
        has_root_capture_ended = False
        for capture_directory, devices in planner.walk_capture_directories(self._root, errors.append):
            is_root_capture = bool(devices) and capture_directory in (self._root, self._root.parent)
            self._is_root_one_capture |= is_root_capture
            has_root_capture_ended = is_root_capture
            for device in devices:
                key = _make_device_key(capture_directory / f"device_{device}", device)
                if key in previous_collectors:
                    self._collector_by_device[key] = previous_collectors[key]
                elif discovered := self._plan_device(capture_directory, device, key):
                    self._walk_cpu_ns = 0  # Only the cost that every walk has should delay the next one.
                    yield discovered
                has_root_capture_ended = has_root_capture_ended and self._has_capture_ended(key, device)
            yield None
        for error in errors:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                yield _make_unreadable_channel(Path(error.filename), 0, f"{error.filename}: {error.strerror}")
        existing_captures = {key.directory.parent for key in self._collector_by_device}
        self._capture_by_name = {
            name: directory
            for name, directory in self._capture_by_name.items()
            if directory in existing_captures
        }
        self.is_exhausted = has_root_capture_ended or (self._is_root_one_capture and not self._root.exists())

    def _has_capture_ended(self, key: _DeviceKey, device: int) -> bool:
        """Return whether the files of `device` show that no further device will join its capture."""
        if key not in self._collector_by_device:
            return False
        host_directory = key.directory.parent / "host"
        is_host_running = (host_directory / "start_info").exists() and not (
            host_directory / "end_info"
        ).exists()
        has_stopped = completion.has_end_info(key.directory, device) and (
            key.directory == self._root or not is_host_running
        )
        if not (has_stopped or completion.has_collector_exited(self._collector_by_device[key])):
            return False
        return completion.is_capture_unmodified(key.directory)

    def _plan_device(self, capture_directory: Path, device: int, key: _DeviceKey) -> ChannelDiscovered | None:
        """Return the channel of a new device, or None while its control files may be incomplete."""
        device_directory = key.directory
        try:
            if not (
                _has_complete_start_logs(device_directory, device)
                or completion.is_unmodified(device_directory)
            ):
                return None
            has_end_info = completion.has_end_info(device_directory, device)
            is_complete = has_end_info and completion.is_capture_unmodified(device_directory)
            label = self._assign_label(capture_directory)
            (plan,) = planner.plan_capture(capture_directory, [device], label, is_complete=is_complete)
            collector = None if has_end_info else find_capture_collector(device_directory, device)
        except (TasktapError, OSError) as error:
            if _may_control_files_change(device_directory, device):
                return None
            self._collector_by_device[key] = None
            return _make_unreadable_channel(device_directory, device, str(error))
        self._collector_by_device[key] = collector
        assert isinstance(plan.reader, AscendCapturePlan)
        channel_key = os.fsencode(f"{device_directory}:{plan.reader.clock.wall_ns}")
        if not is_complete:
            plan = msgspec.structs.replace(
                plan,
                reader=LiveCapturePlan(plan.reader, collector),
                expected_record_count=None,
                is_live=not has_end_info or self._try_reserve_immediate_open(),
            )
        return ChannelDiscovered(channel_key, plan)

    def _try_reserve_immediate_open(self) -> bool:
        """Rate-limit live channels for ended captures, so that a bulk copy is queued instead of refused."""
        now_ns = time.monotonic_ns()
        open_times_ns = self._ended_open_times_ns
        if len(open_times_ns) == open_times_ns.maxlen and now_ns - open_times_ns[0] < _ENDED_OPEN_WINDOW_NS:
            return False
        open_times_ns.append(now_ns)
        return True

    def _assign_label(self, capture_directory: Path) -> str:
        """Return the directory's name if it is the first capture with that name, and otherwise its path."""
        first_with_name = self._capture_by_name.setdefault(capture_directory.name, capture_directory)
        is_first = first_with_name == capture_directory
        return planner.make_capture_label(capture_directory.name if is_first else capture_directory)


def _make_device_key(device_directory: Path, device: int) -> _DeviceKey:
    try:
        return _DeviceKey(device_directory, (device_directory / f"info.json.{device}").stat().st_ctime_ns)
    except OSError:
        return _DeviceKey(device_directory, 0)


def _has_complete_start_logs(device_directory: Path, device: int) -> bool:
    """Return whether both start logs are complete. Unlike JSON, a partial one parses, with wrong times."""
    for name, last_line_pattern in _LAST_LINE_PATTERN_BY_LOG.items():
        with (device_directory / f"{name}.log.{device}").open("rb") as file:
            text = file.read(MAX_CONTROL_FILE_BYTES)
        if not (last_line_pattern.search(text) and text.endswith(b"\n")):
            return False
    return True


def _may_control_files_change(device_directory: Path, device: int) -> bool:
    try:
        has_end_info = completion.has_end_info(device_directory, device)
        timeout_ns = FILE_WAIT_TIMEOUT_NS if has_end_info else _CONTROL_FILE_TIMEOUT_NS
        return not completion.is_unmodified(device_directory, duration_ns=timeout_ns)
    except OSError:  # The directory cannot be listed, so waiting would not help.
        return False


def _make_unreadable_channel(path: Path, device: int, error: str) -> ChannelDiscovered:
    plan = ChannelPlan(
        device=device,
        source=planner.make_capture_label(path),
        reader=UnreadableChannelPlan(sanitize_path(error, _MAX_ERROR_BYTES)),  # The error quotes a path.
        expected_record_count=0,
    )
    return ChannelDiscovered(os.fsencode(path), plan)
