"""Writes a synthetic workload as a capture, in the directory layout of the vendor's collector."""

import itertools
import math
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.limits import MIB
from tasktap.schemas.source_plans import SyntheticWorkload
from tasktap.shm.memory import BytesLike, view_as_bytes
from tasktap.sources.ascend import formats
from tasktap.sources.synthetic import dictionaries, generator
from tasktap.sources.synthetic.generator import INITIAL_TICKS, RecordArray, create_workload_generator
from tasktap.sources.synthetic.options import count_tasks_per_device

TARGET_SLICE_BYTES = 2 * MIB
# The approximate fractions of the work, for progress reports.
_DEVICE_LOG_WORK_FRACTION = 0.7
_HOST_LOG_WORK_FRACTION = 0.3


def write_synthetic_capture(
    parent_directory: Path, workload: SyntheticWorkload, on_progress: Callable[[float], None] = lambda _: None
) -> Path:
    """Atomically create a PROF directory in `parent_directory`, and return its path.

    `on_progress` receives each completed fraction of the work. The fractions add up to 1.
    """
    if count_tasks_per_device(workload) is None:
        raise TasktapError("synthetic: a capture needs an end; give seconds or tasks")
    wall_us = time.time_ns() // 1000
    temporary_directory = parent_directory / f".synth-{secrets.token_hex(4)}"
    try:
        temporary_directory.mkdir(parents=True)
        timestamp_text = _format_date(wall_us, "%Y%m%d%H%M%S%f")[:-3]  # It has millisecond precision.
        capture_path = temporary_directory / f"PROF_000001_{timestamp_text}_SYNTHETIC"
        _write_series_files(capture_path, workload, on_progress)
        for device in (None, *range(workload.devices)):
            _write_control_files(capture_path, workload, device, wall_us)
        return capture_path.rename(parent_directory / capture_path.name)
    except OSError as error:
        raise TasktapError(f"cannot write a capture in {parent_directory}: {error.strerror}") from None
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _write_series_files(
    capture_path: Path, workload: SyntheticWorkload, on_progress: Callable[[float], None]
) -> None:
    generators = [create_workload_generator(workload, device) for device in range(workload.devices)]
    block_count = math.ceil((count_tasks_per_device(workload) or 0) / generators[0].tasks_per_block)

    def report_progress(blocks: Iterator[BytesLike], work_fraction: float) -> Iterator[BytesLike]:
        for block in blocks:
            on_progress(work_fraction / block_count)
            yield block

    for device, device_generator in enumerate(generators):
        directory = capture_path / f"device_{device}" / "data"
        log_name = formats.get_device_log_format(device, generator.SYNTHETIC_CHIP_ID).name
        log_blocks = _generate_blocks([device_generator.generate_device_log])
        work_fraction = _DEVICE_LOG_WORK_FRACTION / len(generators)
        _write_slices(directory, log_name, report_progress(log_blocks, work_fraction))
        flip_blocks = _generate_blocks([device_generator.generate_flip_log])
        _write_slices(directory, formats.get_flip_log_format(device).name, flip_blocks)

    aging_functions = [device_generator.generate_aging_tracks for device_generator in generators]
    persistent_functions = [device_generator.generate_persistent_tracks for device_generator in generators]
    span_functions = [device_generator.generate_launch_spans for device_generator in generators]
    aging_blocks = report_progress(_generate_blocks(aging_functions), _HOST_LOG_WORK_FRACTION)
    blocks_by_series: dict[str, Iterable[BytesLike]] = {
        formats.AGING_TRACK_SERIES.name: aging_blocks,
        formats.PERSISTENT_TRACK_SERIES.name: _generate_blocks(persistent_functions),
        formats.API_EVENT_SERIES[0].name: _generate_blocks(span_functions),
        formats.HASH_DICTIONARY_SERIES_NAME: [dictionaries.generate_hash_dictionary(workload)],
        formats.TYPE_DICTIONARY_SERIES_NAME: [dictionaries.generate_type_dictionary()],
    }
    directory = capture_path / "host" / "data"
    for series_name, blocks in blocks_by_series.items():
        _write_slices(directory, series_name, blocks)
    expand_spec = generator.make_host_records(
        formats.EXPAND_SPEC_DTYPE,
        formats.RUNTIME_LEVEL,
        dictionaries.EXPAND_RECORD_TYPE,
        np.array([INITIAL_TICKS]),
    )
    expand_spec["expand"] = 1
    _write_completed_file(directory / formats.EXPAND_SPEC_FILE_NAME, view_as_bytes(expand_spec))


def _generate_blocks(block_functions: Sequence[Callable[[int], RecordArray | None]]) -> Iterator[BytesLike]:
    """Yield the blocks of one series. In a host series, the records of all devices are merged by time."""
    for block_index in itertools.count():
        results = [generate_block(block_index) for generate_block in block_functions]
        blocks = [block for block in results if block is not None]
        if not blocks:
            return
        if len(blocks) == 1:
            yield view_as_bytes(blocks[0])
        else:
            order = np.concatenate([block["timestamp"] for block in blocks]).argsort(kind="stable")
            # The opaque view makes NumPy copy the padding between fields too.
            yield view_as_bytes(np.concatenate([block.view(f"V{block.itemsize}") for block in blocks])[order])


def _write_slices(directory: Path, series_name: str, blocks: Iterable[BytesLike]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    slice_paths = (directory / f"{series_name}.slice_{index}" for index in itertools.count())
    buffer = bytearray()
    for block in blocks:
        buffer += block
        if len(buffer) >= TARGET_SLICE_BYTES:
            _write_completed_file(next(slice_paths), bytes(buffer))
            buffer.clear()
    if buffer:
        _write_completed_file(next(slice_paths), bytes(buffer))


def _write_completed_file(path: Path, content: BytesLike) -> None:
    """Write `path`, and the `.done` file with which the collector marks it as complete."""
    path.write_bytes(content)
    path.with_name(f"{path.name}.done").write_text(f"filesize:{len(content)}\n")


def _format_date(wall_us: int, date_format: str = "%Y-%m-%d %H:%M:%S.%f") -> str:
    return datetime.fromtimestamp(wall_us / 1e6).strftime(date_format)


def _write_control_files(
    capture_path: Path, workload: SyntheticWorkload, device: int | None, wall_us: int
) -> None:
    """Write the metadata of `device`, or of the host if it is None.

    In these files, the monotonic clock has the same value as the host counter.
    """
    directory = capture_path / ("host" if device is None else f"device_{device}")
    suffix = "" if device is None else f".{device}"
    workload_generator = create_workload_generator(workload, 0)
    margin_us = int(workload_generator.launch_lead_seconds * 1e6) + 1000
    duration_seconds = workload_generator.get_duration_seconds(count_tasks_per_device(workload) or 0)

    def make_time_info(key_suffix: str, offset_us: int) -> dict[str, str]:
        return {
            f"collectionDate{key_suffix}": _format_date(wall_us + offset_us),
            f"collectionTime{key_suffix}": str(wall_us + offset_us),
            "clockMonotonicRaw": str(INITIAL_TICKS + offset_us * 1000),
        }

    device_info = {
        "id": device,
        "hwts_frequency": str(generator.DEVICE_CLOCK_HZ // 10**6),
        "ai_core_num": 20,
        "aiv_num": 40,
        "aic_frequency": "1650",
        "aiv_frequency": "1650",
    }
    document_by_file_name: dict[str, Any] = {
        f"start_info{suffix}": make_time_info("Begin", -margin_us),
        f"end_info{suffix}": make_time_info("End", int(duration_seconds * 1e6) + margin_us),
        "sample.json": {"prof_level": "level0", "devices": "64" if device is None else str(device)},
        f"info.json{suffix}": {
            "version": "1.0",
            "jobInfo": "NA",
            "platform_version": str(generator.SYNTHETIC_CHIP_ID),
            "drvVersion": 467992,
            "devices": "" if device is None else str(device),
            "DeviceInfo": [] if device is None else [device_info],
            "CPU": [{"Id": 0, "Frequency": str(generator.HOST_CLOCK_HZ // 10**6)}],
            "hostname": "synthetic",
            "pid": "1",
            "pid_name": "synthetic",
            "rank_id": -1,
        },
    }
    for file_name, document in document_by_file_name.items():
        _write_completed_file(directory / file_name, msgspec.json.encode(document))
    sync_point = f"clock_monotonic_raw: {INITIAL_TICKS}\ncntvct: {INITIAL_TICKS}\n"
    heading = "[Host]" if device is None else f"[Device{device}]"
    _write_completed_file(
        directory / f"host_start.log{suffix}", f"{heading}\n{sync_point}cntvct_diff: 0\n".encode()
    )
    if device is not None:
        _write_completed_file(directory / f"dev_start.log{suffix}", sync_point.encode())
