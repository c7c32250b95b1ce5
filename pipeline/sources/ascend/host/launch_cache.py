"""Lets the devices of one capture share the work of reading their common launch log.

The first device to read a chunk stores the launches of the devices that are behind it. This is only a cache:
a device gets the same launches with the same chunk boundaries, whatever the cache contains.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tasktap.jit.compiler import Array
from tasktap.schemas.limits import MIB
from tasktap.schemas.source_plans import AscendCapturePlan
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.dictionary import CaptureDictionary
from tasktap.sources.ascend.host.launch_log import LaunchLog, LaunchLogPosition
from tasktap.sources.ascend.host.task_tracks import ANY_DEVICE, LAUNCH_DTYPE, NO_TRACKS, OPAQUE_LAUNCH_DTYPE
from tasktap.sources.ascend.record_series import RECORDS_PER_CHUNK, RecordChunk, RecordSeries, SeriesOpener
from tasktap.sources.ascend.slice_files import SliceListing

MAX_LAUNCH_CACHE_BYTES = 64 * MIB
MAX_JOINED_CHUNKS = 16  # The most chunks that one read concatenates.
_ENTRY_OVERHEAD_BYTES = 512  # An estimate for the Python objects of one cache entry.
_CLOSED_POSITION = 2**63


class DeviceLaunches(NamedTuple):
    """One device's launches in one chunk of the log."""

    next_position: int
    launches: Array


class LaunchCache:
    """Launches by device and chunk position, for a log with `total_launch_count` launches."""

    def __init__(self, total_launch_count: int) -> None:
        self._total_launch_count = total_launch_count
        self._used_bytes = 0
        self._entries_by_device = defaultdict[int, dict[int, DeviceLaunches]](dict)
        self._position_by_device: dict[int, int] = {}  # Only for devices that have started to read.

    def pop_launches(self, device: int, position: int) -> DeviceLaunches | None:
        """Record that `device` has reached `position`, and remove and return its entry there, if any."""
        self._position_by_device[device] = position
        entry = self._entries_by_device[device].pop(position, None)
        if entry:
            self._used_bytes -= entry.launches.nbytes + _ENTRY_OVERHEAD_BYTES
        return entry

    def find_consumer_devices(self, plan: AscendCapturePlan, position: int) -> list[int]:
        """Return the devices for which `plan.device` should cache the chunk at `position`.

        They are the devices that are behind `position`: all that are being read, and of those that come
        after `plan.device`, as many as fit in the cache with all of their launches.
        """
        if self._used_bytes + RECORDS_PER_CHUNK * LAUNCH_DTYPE.itemsize > MAX_LAUNCH_CACHE_BYTES:
            return []
        lagging_devices = [
            device for device in plan.devices if self._is_behind(device, plan.device, position)
        ]
        bytes_per_device = self._total_launch_count * LAUNCH_DTYPE.itemsize // len(plan.devices) + 1
        max_device_count = max(MAX_LAUNCH_CACHE_BYTES // bytes_per_device, 1)
        consumers = {*lagging_devices[:max_device_count], *self._position_by_device.keys() & lagging_devices}
        return [device for device in sorted(consumers) if position not in self._entries_by_device[device]]

    def add_launches(self, device: int, position: int, entry: DeviceLaunches) -> None:
        self._entries_by_device[device][position] = entry
        self._used_bytes += entry.launches.nbytes + _ENTRY_OVERHEAD_BYTES

    def remove_device(self, device: int) -> None:
        for position in list(self._entries_by_device[device]):
            self.pop_launches(device, position)
        self._position_by_device[device] = _CLOSED_POSITION

    def _is_behind(self, device: int, reading_device: int, position: int) -> bool:
        if device in self._position_by_device:
            return self._position_by_device[device] < position
        return (
            device > reading_device
        )  # An earlier device that never started here belongs to another process.


_cache_by_log_key: dict[Hashable, LaunchCache] = {}


def get_launch_cache(
    plan: AscendCapturePlan, host_listing: SliceListing, dictionary_texts: tuple[bytes, ...]
) -> LaunchCache | None:
    """Return the capture's cache, or None if it cannot use one. A process retains only the latest cache.

    `dictionary_texts` are part of the key, because launches refer to dictionary entries.
    """
    # Joined chunks would load too many HCCL records, and v2 deduplication needs the original tracks.
    uncacheable_series = formats.HCCL_INFO_SERIES + formats.TRACK_V2_SERIES
    if len(plan.devices) < 2 or any(host_listing.list_files(series.name) for series in uncacheable_series):
        return None
    log_format = formats.AGING_TRACK_SERIES
    file_versions = [
        (file.path, file.stat().st_ctime_ns) for file in host_listing.list_files(log_format.name)
    ]
    key = (hash(dictionary_texts), *file_versions)
    if key not in _cache_by_log_key:
        _cache_by_log_key.clear()
        launch_count = host_listing.get_series_bytes(log_format.name) // log_format.dtype.itemsize
        _cache_by_log_key[key] = LaunchCache(launch_count)
    return _cache_by_log_key[key]


class CachedLaunchLog(LaunchLog):
    """A `LaunchLog` that exchanges aging launches with other devices through `cache`."""

    def __init__(
        self,
        open_series: SeriesOpener,
        dictionary: CaptureDictionary,
        plan: AscendCapturePlan,
        position: LaunchLogPosition,
        cache: LaunchCache,
    ) -> None:
        super().__init__(open_series, dictionary, plan, position)
        self._plan = plan
        self._cache = cache

    def close(self) -> None:
        self._cache.remove_device(self._device)

    def _read_aging_launches(self, series: RecordSeries, position: int) -> tuple[RecordChunk | None, Array]:
        launch_arrays: list[Array] = []
        launch_count = 0
        while launch_count < RECORDS_PER_CHUNK // 2 and len(launch_arrays) < MAX_JOINED_CHUNKS:
            entry = self._cache.pop_launches(self._device, position) or self._read_and_cache_chunk(
                series, position
            )
            if entry is None:
                break
            position = entry.next_position
            launch_count += len(entry.launches)
            launch_arrays.append(entry.launches)
        if not launch_arrays:
            return super()._read_aging_launches(series, position)
        return RecordChunk(NO_TRACKS, position), np.concatenate(launch_arrays).view(LAUNCH_DTYPE)

    def _read_and_cache_chunk(self, series: RecordSeries, position: int) -> DeviceLaunches | None:
        """Cache the other devices' launches in the chunk at `position`, and return this device's.

        Returns None at the end of the log, and for a chunk with a loss, which each device must count itself.
        """
        chunk = series.read(position)
        if chunk is None or chunk.follows_hole or chunk.is_damaged or chunk.has_losses:
            return None
        consumers = self._cache.find_consumer_devices(self._plan, position)
        launches = self._convert_tracks(chunk.records, ANY_DEVICE if consumers else self._device)
        opaque_launches = launches.view(OPAQUE_LAUNCH_DTYPE)
        sort_order = launches["device"].argsort(kind="stable")
        sorted_devices = launches["device"].take(sort_order)
        selected_devices = np.array([*consumers, self._device], np.uint16)
        starts = sorted_devices.searchsorted(selected_devices)
        ends = sorted_devices.searchsorted(selected_devices, "right")
        *consumer_entries, local_entry = (
            DeviceLaunches(chunk.next_position, opaque_launches.take(sort_order[start:end]))
            for start, end in zip(starts, ends, strict=True)
        )
        for device, entry in zip(consumers, consumer_entries, strict=True):
            self._cache.add_launches(device, position, entry)
        return local_entry
