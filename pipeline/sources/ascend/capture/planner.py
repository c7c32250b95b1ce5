"""Finds the captures under a path, and plans one channel for each of their devices."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from tasktap.schemas.errors import SourceNotFoundError, TasktapError
from tasktap.schemas.events import Job
from tasktap.schemas.source_plans import AscendCapturePlan, ChannelPlan, SourcePlan
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.capture.control_files import (
    CaptureControlFile,
    read_capture_chip,
    read_capture_clock,
    read_capture_end_ns,
    read_capture_job,
)
from tasktap.sources.ascend.slice_files import SliceListing, read_done_file_size
from tasktap.util.text import sanitize_path
from tasktap.vendors.ascend.chips import CHIP_MODELS

ASCEND_RESOURCE = "huawei.com/Ascend"
MAX_LAUNCH_CACHE_DEVICES = 64  # Each channel's plan lists them, and must fit in one message.
_MAX_LABEL_BYTES = 500
_ASCEND_310_CHIP = 0
_DEVICE_DIRECTORY_PATTERN = re.compile(r"device_(0|[1-9][0-9]{0,3})")
# Hidden directories contain snapshots and temporary copies, which are duplicate or partial captures.
_SKIPPED_DIRECTORY_PATTERN = re.compile(r"\.|lost\+found$|__MACOSX$")


class _PlannedDevice(NamedTuple):
    reader_plan: AscendCapturePlan
    job: Job
    record_count: int
    first_record_ns: int | None  # None unless the device log starts with a valid record.
    end_ns: int  # The time at which the collector stopped, or 0 if it did not record that.


def plan_captures(source: str, on_error: Callable[[OSError], None] | None = None) -> SourcePlan:
    """Plan every device of every capture at or below `source`, in path order.

    If `on_error` is given, it receives the error for each unreadable directory, which is then skipped.
    """
    try:
        if Path(source).is_file():
            raise TasktapError(f"{source}: this is a file; give a capture's directory, or any above it")
        devices_by_capture = {
            directory: devices
            for directory, devices in walk_capture_directories(Path(source), on_error)
            if devices
        }
        if not devices_by_capture:
            raise SourceNotFoundError(
                f"{source}: no Ascend capture here (a directory that contains device_<number>)"
            )
        labels = _make_unique_labels(list(devices_by_capture))
        channel_plans = []
        for capture_directory, devices in devices_by_capture.items():
            channel_plans += plan_capture(capture_directory, devices, labels[capture_directory])
    except OSError as error:
        raise TasktapError(f"{error.filename or source}: {error.strerror}") from None
    models = {
        CHIP_MODELS[plan.reader.chip] for plan in channel_plans if isinstance(plan.reader, AscendCapturePlan)
    }
    return SourcePlan(channel_plans, resource=ASCEND_RESOURCE, resource_type=",".join(sorted(models)))


def walk_capture_directories(
    root: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[int]]]:
    """Yield each directory from `root` down to the captures, with its device numbers if it is a capture.

    If `root` is a device directory, this yields only its capture, with that one device.
    """
    root_device = _get_device_number(root.absolute())
    if root_device is not None:
        yield root.absolute().parent, [root_device]
        return
    visited_directories = set()  # Symbolic links may form a cycle, or lead to one capture twice.
    pending_directories = [root]
    while pending_directories:
        directory = pending_directories.pop()
        resolved_directory = directory.resolve()
        if resolved_directory in visited_directories:
            continue
        visited_directories.add(resolved_directory)
        try:
            with os.scandir(directory) as entries:
                children = sorted(Path(entry) for entry in entries if _is_directory(entry))
            devices = sorted(device for device in map(_get_device_number, children) if device is not None)
        except OSError as error:
            if on_error is None:
                raise
            on_error(error)
            continue
        yield directory, devices
        if not devices:
            pending_directories += (
                child for child in reversed(children) if not _SKIPPED_DIRECTORY_PATTERN.match(child.name)
            )


def make_capture_label(path: str | Path) -> str:
    return sanitize_path(path, _MAX_LABEL_BYTES)


def plan_capture(
    capture_directory: Path, devices: list[int], label: str, *, is_complete: bool = True
) -> list[ChannelPlan]:
    """Plan one channel for each of `devices`. Unless `is_complete`, the device logs are not inspected."""
    host_data_directory = capture_directory.absolute() / "host" / "data"
    expand_ids = read_expand_ids(host_data_directory, is_complete=is_complete)
    planned_devices = [
        _plan_device(
            capture_directory, device, host_data_directory, expand_ids=expand_ids, is_complete=is_complete
        )
        for device in devices
    ]
    first_record_times_ns = [
        planned.first_record_ns for planned in planned_devices if planned.first_record_ns is not None
    ]
    channel_plans = []
    for planned in planned_devices:
        reader_plan = planned.reader_plan
        if first_record_times_ns:
            reader_plan = msgspec.structs.replace(
                reader_plan,
                origin_ns=min(first_record_times_ns),
                devices=tuple(devices[:MAX_LAUNCH_CACHE_DEVICES]),
            )
        channel_plan = ChannelPlan(
            device=reader_plan.device,
            source=label,
            reader=reader_plan,
            expected_record_count=planned.record_count,
            job=planned.job,
            shared_read_channel_count=max(len(reader_plan.devices), 1),
            capture_end_ns=planned.end_ns,
        )
        channel_plans.append(channel_plan)
    return channel_plans


def read_expand_ids(host_data_directory: Path, *, is_complete: bool) -> bool:
    """Return whether the capture's ids are in expand mode. Older collectors write no expand_stream_spec.

    If `is_complete` and the file was written but is lost, this raises, because a guess could give wrong ids.
    """
    path = host_data_directory / formats.EXPAND_SPEC_FILE_NAME
    record = _read_first_record(path, formats.EXPAND_SPEC_DTYPE)
    was_written = read_done_file_size(f"{path}.done") > 0
    if is_complete and was_written and record["magic"] != formats.HOST_MAGIC:
        raise TasktapError(
            f"{path}: this file is missing or damaged, and task ids cannot be decoded without it"
        )
    return int(record["expand"]) == 1


def _plan_device(
    capture_directory: Path, device: int, host_data_directory: Path, *, expand_ids: bool, is_complete: bool
) -> _PlannedDevice:
    device_directory = capture_directory / f"device_{device}"
    info_file = CaptureControlFile(device_directory / f"info.json.{device}")
    chip = read_capture_chip(info_file)
    clock = read_capture_clock(device_directory, device, info_file)
    sample_values = CaptureControlFile(device_directory / "sample.json").values
    profiling_level = sample_values.get("prof_level", sample_values.get("profLevel"))

    log_format = formats.get_device_log_format(device, chip)
    listing = SliceListing(device_directory / "data")
    log_files = listing.list_files(log_format.name) if is_complete else []
    has_flip_log = bool(listing.list_files(formats.get_flip_log_format(device).name))
    if chip == _ASCEND_310_CHIP and is_complete and not log_files and has_flip_log:
        raise TasktapError(
            f"{device_directory}: this 310 logged its tasks only in ts_track, which is not supported"
        )
    record_count = sum(file.stat().st_size for file in log_files) // log_format.dtype.itemsize
    first_record_ns = None
    if log_files:
        first_record = _read_first_record(log_files[0], log_format.dtype)
        if first_record["magic"] == log_format.magic:
            elapsed_ticks = int(first_record["ticks"]) - clock.device_ticks
            first_record_ns = clock.wall_ns + elapsed_ticks * formats.NS_PER_SECOND // clock.device_hz

    reader_plan = AscendCapturePlan(
        device_data_directory=os.fsencode(device_directory.absolute() / "data"),
        host_data_directory=os.fsencode(host_data_directory),
        device=device,
        chip=chip,
        clock=clock,
        expand_ids=expand_ids,
        has_node_names=profiling_level not in ("l0", "level0"),
        origin_ns=clock.wall_ns,
    )
    return _PlannedDevice(
        reader_plan=reader_plan,
        job=read_capture_job(info_file),
        record_count=record_count,
        first_record_ns=first_record_ns,
        end_ns=read_capture_end_ns(device_directory, device),
    )


def _is_directory(entry: os.DirEntry[str]) -> bool:
    # Unlike `entry.is_dir`, `os.path.isdir` does not raise for a link that loops or cannot be followed.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def _get_device_number(directory: Path) -> int | None:
    """Return the number of a capture's device directory, or None for any other `directory`."""
    match = _DEVICE_DIRECTORY_PATTERN.fullmatch(directory.name)
    if match and ((directory / "data").is_dir() or (directory / f"info.json.{match[1]}").exists()):
        return int(match[1])
    return None


def _make_unique_labels(capture_directories: list[Path]) -> dict[Path, str]:
    """Label each capture with its directory's name, or with the end of its path if the name is not unique."""
    names = {directory: directory.resolve().name for directory in capture_directories}
    name_counts = Counter(names.values())
    return {
        directory: make_capture_label(name if name_counts[name] == 1 else directory)
        for directory, name in names.items()
    }


def _read_first_record(path: Path | os.DirEntry[str], dtype: np.dtype[np.void]) -> np.void:
    """Return the file's first record, or a zero-filled one if the file is missing or too short."""
    records = np.fromfile(path, dtype, count=1) if path.is_file() else np.empty(0, dtype)
    record: np.void = records[0] if len(records) else np.zeros(1, dtype)[0]
    return record
