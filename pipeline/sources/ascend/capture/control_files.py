"""Parses the control files in a capture's device directory: its chip, clock, job and end time."""

import functools
import math
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import msgspec

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import Job
from tasktap.schemas.limits import MIB
from tasktap.schemas.source_plans import CaptureClock
from tasktap.sources.ascend.capture import completion
from tasktap.sources.ascend.formats import NS_PER_SECOND
from tasktap.vendors.ascend.chips import CHIP_MODELS

MAX_CONTROL_FILE_BYTES = 4 * MIB
MAX_HOST_NAME_LENGTH = 255
# The collector's placeholder, and the default names that unrelated hosts share.
_PLACEHOLDER_HOST_NAMES = frozenset({"", "NA", "localhost", "localhost.localdomain"})
_MAX_TIME_NS = 2**62
_NS_PER_MICROSECOND = 1000
_MIN_MEGAHERTZ = 0.001
_MAX_DEVICE_MEGAHERTZ = 4000
_MAX_HOST_MEGAHERTZ = 10**6
_MAX_QUOTED_CHARACTERS = 40


class CaptureControlFile:
    """The values of one control file. A `*.log.*` file has `key: value` lines, and any other has JSON."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise TasktapError(f"{path}: this control file is missing")
        if path.stat().st_size > MAX_CONTROL_FILE_BYTES:
            raise TasktapError(f"{path}: a control file may be at most {MAX_CONTROL_FILE_BYTES // MIB} MiB")
        text = path.read_text("utf-8-sig", errors="replace")
        self.values: dict[str, Any]
        if ".log." in path.name:
            split_lines = (line.partition(":") for line in text.splitlines())
            self.values = {key.strip(): value for key, _, value in split_lines}
            return
        try:
            self.values = msgspec.json.decode(text, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise TasktapError(f"{path}: this control file is not a UTF-8 JSON object: {error}") from None

    def get_optional_int(self, key: str) -> int | None:
        """Return the value of `key`, or None if it is absent or unknown (the collector writes -1 or NA)."""
        text = str(self.values.get(key)).strip()
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None

    def parse_value[Value](
        self, parse: Callable[[str], Value], *keys: str | int, default: str | None = None
    ) -> Value:
        """Return `parse` of the text at the nested `keys`, or of `default` if they are absent.

        Raises `TasktapError` if they are absent and `default` is None, or if `parse` raises `ValueError`.
        """
        value: Any = self.values
        try:
            for key in keys:
                value = value[key]
            return parse(str(value).strip())
        except LookupError, TypeError:
            if default is not None:
                return parse(default)
            raise TasktapError(f"{self.path}: {keys[-1]} is missing") from None
        except ValueError:
            text = str(value).strip()[:_MAX_QUOTED_CHARACTERS]
            raise TasktapError(f"{self.path}: {keys[-1]} is {text!r}, which is not a valid number") from None


def find_capture_collector(device_directory: Path, device: int) -> completion.CollectorIdentity | None:
    info_file = CaptureControlFile(device_directory / f"info.json.{device}")
    return completion.find_collector_process(
        hostname=info_file.values.get("hostname"),
        pid=info_file.get_optional_int("pid"),
        program=info_file.values.get("pid_name"),
    )


def read_capture_job(info_file: CaptureControlFile) -> Job:
    """Return the profiled job. Without a host name, its device number may also be another host's."""
    host = info_file.values.get("hostname")
    if isinstance(host, str) and host.strip() not in _PLACEHOLDER_HOST_NAMES:
        host = host.strip()[:MAX_HOST_NAME_LENGTH]
    else:
        host = None
    return Job(
        pid=info_file.get_optional_int("pid"),
        rank=info_file.get_optional_int("rank_id"),
        host=host,
        has_local_device_number=host is None,
    )


def read_capture_chip(info_file: CaptureControlFile) -> int:
    chip = info_file.parse_value(int, "platform_version")
    if chip not in CHIP_MODELS:
        known_chips = ", ".join(map(str, CHIP_MODELS))
        raise TasktapError(
            f"{info_file.path}: unknown chip {chip}; platform_version must be one of {known_chips}"
        )
    return chip


def read_capture_clock(device_directory: Path, device: int, info_file: CaptureControlFile) -> CaptureClock:
    """Return the capture's single synchronization point, as Unix time and in device and host ticks."""
    start_info = CaptureControlFile(device_directory / f"start_info.{device}")
    host_start = CaptureControlFile(device_directory / f"host_start.log.{device}")
    device_start = CaptureControlFile(device_directory / f"dev_start.log.{device}")
    device_ticks = device_start.parse_value(_parse_counter, "cntvct")
    parse_device_hz = functools.partial(_parse_hz, max_megahertz=_MAX_DEVICE_MEGAHERTZ)
    device_hz = info_file.parse_value(parse_device_hz, "DeviceInfo", 0, "hwts_frequency")
    # Without a host frequency, host timestamps are nanoseconds of the monotonic clock.
    host_counter_hz = info_file.parse_value(_parse_optional_host_hz, "CPU", 0, "Frequency", default="")
    host_hz = host_counter_hz or NS_PER_SECOND

    correction_ticks = host_start.parse_value(int, "cntvct_diff", default="0")
    monotonic_ns = host_start.parse_value(_parse_counter, "clock_monotonic_raw")
    monotonic_ns += correction_ticks * NS_PER_SECOND // host_hz
    start_wall_ns = start_info.parse_value(_parse_counter, "collectionTimeBegin") * _NS_PER_MICROSECOND
    wall_ns = start_wall_ns + monotonic_ns - start_info.parse_value(_parse_counter, "clockMonotonicRaw")
    if abs(wall_ns) >= _MAX_TIME_NS:
        raise TasktapError(f"{start_info.path}: collectionTimeBegin is not a time in microseconds")
    return CaptureClock(
        wall_ns=wall_ns,
        device_ticks=device_ticks,
        device_hz=device_hz,
        host_ticks=host_start.parse_value(_parse_counter, "cntvct") if host_counter_hz else monotonic_ns,
        host_hz=host_hz,
    )


def read_capture_end_ns(device_directory: Path, device: int) -> int:
    """Return the Unix time at which the collector stopped, or 0 if end_info is missing or invalid."""
    try:
        end_info = CaptureControlFile(device_directory / f"end_info.{device}")
        end_us = end_info.parse_value(_parse_counter, "collectionTimeEnd")
    except TasktapError:
        return 0
    return min(end_us * _NS_PER_MICROSECOND, _MAX_TIME_NS)


def _parse_counter(text: str) -> int:
    value = int(text)
    if not 0 <= value < 2**63:
        raise ValueError(f"counter {value} is negative or exceeds 63 bits")
    return value


def _parse_optional_host_hz(megahertz: str) -> int | None:
    return _parse_hz(megahertz, _MAX_HOST_MEGAHERTZ) if megahertz and float(megahertz) else None


def _parse_hz(megahertz: str, max_megahertz: int) -> int:
    """Convert the decimal text `megahertz` to the nearest Hz, without floating-point error."""
    if not _MIN_MEGAHERTZ <= float(megahertz) <= max_megahertz:
        raise ValueError(f"frequency {megahertz} MHz is outside {_MIN_MEGAHERTZ} to {max_megahertz}")
    return math.floor(Fraction(megahertz) * 10**6 + Fraction(1, 2))
