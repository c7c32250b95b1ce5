"""Builds Ascend captures record by record. The layouts are deliberately independent of the product's."""

import json
import os
import struct
from collections import defaultdict
from pathlib import Path

import pytest

from support.paths import REPOSITORY_ROOT

SHARED_CAPTURES_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "captures"
# The synchronization point, as Unix time and on the two counters.
SYNC_WALL_TIME_NS = 1_800_000_000_000_000_000
SYNC_DEVICE_TICKS = 5 * 10**11
SYNC_HOST_TICKS = 10**12
SYNC_MONOTONIC_NS = 7000
TICKS_PER_US = 50
TASK_DURATION_US = 9

# The functions of device records.
TASK_BEGIN = 0
TASK_END = 1
SUBTASK_BEGIN = 34
SUBTASK_END = 35
# Runtime types.
EVENT_RECORD = 2
MEMCPY = 5
FFTS_PLUS = 52
AIVEC = 66
FLIP = 98
# Subtask types.
MIX_AIC = 6
SDMA = 8

HWTS_CHIPS = (0, 1, 4)
WIDE_ID_CHIP = 15
NO_SUBTASK_ID = 0xFFFFFFFF
DESTROY_FLIP_NUMBER = 65535
RECORD_BYTES = 64
# Paths in a capture, without the slice suffix.
DEVICE_LOG_PATH = "device_0/data/stars_soc.data.0"
AGING_TRACKS_PATH = "host/data/aging.compact.task_track"

_DEVICE_MAGIC = 0x6BD3
_HOST_MAGIC = 0x5A5A
_ADDITIONAL_RECORD_BYTES = 256
_TS_TRACK_RECORD_BYTES = 40
_FLIP_TAG = 14
_FP16_DATA_TYPE = 3
# The level and record type of each kind of host record.
_TASK_TRACK = (5000, 802)
_TASK_TRACK_V2 = (5000, 808)
_HCCL_STEP = (5500, 65537)
_CONTEXT_ID_INFO = (5500, 4)
_NODE_BASIC_INFO = (10000, 0)
_LAUNCH_SPAN = (10000, 5)
_HCCL_OP_INFO = (10000, 10)
_TYPE_DICTIONARY_LINES = """5000_1:KERNEL_AICPU 5000_2:EVENT_RECORD 5000_5:MEMCPY_ASYNC 5000_52:FFTS_PLUS
    5000_66:KERNEL_AIVEC 5000_98:FLIP_TASK 5000_802:task_track 5500_65537:master 5500_65538:slave
    5500_4:context_id_info 10000_0:node_basic_info 10000_5:launch 10000_10:hccl_op_info"""


def require_dependency(is_present, description):
    """Unless `is_present`, skip the test, or fail it in CI."""
    if is_present:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"needs {description}")
    pytest.skip(f"needs {description}")


def get_shared_capture_path(name=""):
    require_dependency(SHARED_CAPTURES_DIRECTORY.is_dir(), "the real captures in ../shared")
    return SHARED_CAPTURES_DIRECTORY / name


def to_unix_ns(time_us):
    """Return the Unix time of a `time_us` that was given to a `CaptureBuilder`."""
    return SYNC_WALL_TIME_NS + time_us * 1000


class CaptureBuilder:
    """Collects the records of a capture. Times are integer microseconds after the synchronization point.

    Both counters tick at 50 MHz. `frequency_mhz` is only what info.json states for the device's counter.
    With `is_persistent`, a host record goes to the persistent (unaging) series.
    """

    def __init__(self, chip=5, level="level0", frequency_mhz="50"):
        self.chip = chip
        self.level = level
        self.frequency_mhz = frequency_mhz
        self.device_logs = defaultdict(list)  # By device.
        self.flip_logs = defaultdict(list)  # By device.
        self.host_logs = defaultdict(list)  # By series name.
        self.hash_by_name = {}

    def add_device_record(
        self, function, stream, task, time_us, subtask=0, hardware_type=0, device=0, subtask_type=MIX_AIC
    ):
        log = self.device_logs[device]
        counter = len(log) % 16
        ticks = SYNC_DEVICE_TICKS + time_us * TICKS_PER_US
        if self.chip in HWTS_CHIPS:
            head = function | counter << 4
            record = struct.pack("<BBH2xHqI44x", head, hardware_type, _DEVICE_MAGIC, task, ticks, stream)
        else:
            head = function | counter << 6 | hardware_type << 10
            if self.chip == WIDE_ID_CHIP:
                record = struct.pack("<2HIqBxH12x", head, _DEVICE_MAGIC, task, ticks, subtask_type, subtask)
            else:
                record = struct.pack(
                    "<4HqBxH44x", head, _DEVICE_MAGIC, stream, task, ticks, subtask_type, subtask
                )
        log.append(record)

    def add_task_records(self, stream, task, time_us, subtasks=(), device=0, subtask_type=MIX_AIC):
        """Add a task that lasts TASK_DURATION_US, with a subtask of 1 us for each id in `subtasks`."""
        self.add_device_record(TASK_BEGIN, stream, task, time_us, device=device)
        for index, subtask in enumerate(subtasks):
            for function, offset_us in ((SUBTASK_BEGIN, 2 * index + 1), (SUBTASK_END, 2 * index + 2)):
                self.add_device_record(
                    function,
                    stream,
                    task,
                    time_us + offset_us,
                    subtask,
                    device=device,
                    subtask_type=subtask_type,
                )
        self.add_device_record(TASK_END, stream, task, time_us + TASK_DURATION_US, device=device)

    def add_launch(
        self,
        stream,
        task,
        time_us,
        name=None,
        runtime_type=AIVEC,
        is_persistent=False,
        thread=1,
        flip_number=0,
        device=0,
    ):
        """Add a task_track record, with the given `runtime_type` and `flip_number`."""
        if self.chip == WIDE_ID_CHIP:
            flip_number = task >> 16
        record = _pack_host_header(_TASK_TRACK, thread, time_us, length=24)
        record += struct.pack(
            "<4HQQ16x", device, stream, task & 0xFFFF, flip_number, runtime_type, self._assign_hash(name)
        )
        self._get_host_log("compact.task_track", is_persistent).append(record)

    def add_launch_v2(self, stream, task, time_us, name=None, runtime_type=AIVEC, is_persistent=False):
        record = _pack_host_header(_TASK_TRACK_V2, 1, time_us, length=40)
        record += struct.pack("<H2x3IQ16x", 0, stream, task, runtime_type, self._assign_hash(name))
        self._get_host_log("compact.task_track_v2", is_persistent).append(record)

    def add_hccl_step(
        self, begin_us, end_us, group, rank, rank_count, transfers, thread=1, is_persistent=False
    ):
        """Add one step. `transfers` maps a subtask id, or NO_SUBTASK_ID for the task, to (bytes, peer)."""
        name_hash = self._assign_hash("Memcpy")
        span = _pack_span(_HCCL_STEP, thread, begin_us, end_us, name_hash)
        self._get_host_log("api_event.data", is_persistent).append(span)
        for subtask, (size_bytes, peer_rank) in transfers.items():
            record = _pack_host_header(_HCCL_STEP, thread, end_us, length=120)
            record += struct.pack("<Q8xQ", name_hash, self._assign_hash(group))
            record += struct.pack("<3I8xI40xQ", rank, peer_rank, rank_count, subtask, size_bytes)
            record = record.ljust(_ADDITIONAL_RECORD_BYTES, b"\0")
            self._get_host_log("additional.hccl_info", is_persistent).append(record)
        if NO_SUBTASK_ID not in transfers:
            record = _pack_host_header(_CONTEXT_ID_INFO, thread, end_us)
            record += struct.pack("<Q3I", name_hash, 2, 0, max(transfers))  # An inclusive range of ids.
            record = record.ljust(_ADDITIONAL_RECORD_BYTES, b"\0")
            self._get_host_log("additional.context_id_info", is_persistent).append(record)

    def add_collective(self, begin_us, end_us, name, group, element_count, thread=1, is_persistent=False):
        """Add the launch span and hccl_op_info record of a collective over `element_count` FP16 values."""
        self.add_span(begin_us, end_us, name, thread, is_persistent)
        record = _pack_host_header(_HCCL_OP_INFO, thread, begin_us + 1)
        record += struct.pack(
            "<xBQQQ", _FP16_DATA_TYPE, self._assign_hash("RING"), element_count, self._assign_hash(group)
        )
        self._get_host_log("compact.hccl_op_info", is_persistent).append(record.ljust(RECORD_BYTES, b"\0"))

    def add_flip(self, stream, flip_number, host_us=None, device_us=None):
        """Add a flip to the log of each side whose time is given."""
        task = 65535 if flip_number == DESTROY_FLIP_NUMBER else 0
        if host_us is not None:
            self.add_launch(stream, task, host_us, runtime_type=FLIP, flip_number=flip_number)
        if device_us is not None:
            ticks = SYNC_DEVICE_TICKS + device_us * TICKS_PER_US
            record = struct.pack(
                "<BBH4xq4H16x", 1, _FLIP_TAG, _TS_TRACK_RECORD_BYTES, ticks, stream, flip_number, FLIP, task
            )
            self.flip_logs[0].append(record)

    def add_span(self, begin_us, end_us, name, thread=1, is_persistent=False):
        span = _pack_span(_LAUNCH_SPAN, thread, begin_us, end_us, self._assign_hash(name))
        self._get_host_log("api_event.data", is_persistent).append(span)

    def add_node(self, time_us, name, thread=1, block_dim=0, is_persistent=False):
        record = _pack_host_header(_NODE_BASIC_INFO, thread, time_us)
        record += struct.pack("<Q12xI16x", self._assign_hash(name), block_dim)
        self._get_host_log("compact.node_basic_info", is_persistent).append(record)

    def write(self, output_directory, slice_bytes=1 << 21):
        """Write the capture, without `.done` files, and return its `PROF_*` directory."""
        capture_path = Path(output_directory) / "PROF_000001_20270101000000000_TEST"
        dictionaries = {
            "unaging.additional.hash_dic": [
                f"{name_hash}:{name}\n".encode() for name, name_hash in self.hash_by_name.items()
            ],
            "unaging.additional.type_info_dic": [
                f"{line}\n".encode() for line in _TYPE_DICTIONARY_LINES.split()
            ],
        }
        for series_name, records in (self.host_logs | dictionaries).items():
            write_slices(capture_path / "host" / "data", series_name, records, slice_bytes)
        log_prefix = "hwts" if self.chip in HWTS_CHIPS else "stars_soc"
        for device, records in self.device_logs.items():
            data_directory = capture_path / f"device_{device}" / "data"
            write_slices(data_directory, f"{log_prefix}.data.{device}", records, slice_bytes)
            write_slices(data_directory, f"ts_track.data.{device}", self.flip_logs[device], slice_bytes)
            self._write_control_files(data_directory.parent, device)
        return capture_path

    def _write_control_files(self, device_directory, device):
        start_us = SYNC_WALL_TIME_NS // 1000
        duration_us = 10**9
        json_files = {
            f"end_info.{device}": {
                "collectionTimeEnd": str(start_us + duration_us),
                "clockMonotonicRaw": str(SYNC_MONOTONIC_NS + 1000 * duration_us),
            },
            f"info.json.{device}": {
                "platform_version": str(self.chip),
                "CPU": [{"Frequency": str(TICKS_PER_US)}],
                "DeviceInfo": [{"hwts_frequency": self.frequency_mhz}],
            },
            f"start_info.{device}": {
                "collectionTimeBegin": str(start_us),
                "clockMonotonicRaw": str(SYNC_MONOTONIC_NS),
            },
            "sample.json": {"prof_level": self.level},
        }
        for file_name, values in json_files.items():
            (device_directory / file_name).write_text(json.dumps(values))
        (device_directory / f"host_start.log.{device}").write_text(
            "[Device0]\n"
            f"clock_monotonic_raw: {SYNC_MONOTONIC_NS}\ncntvct: {SYNC_HOST_TICKS}\ncntvct_diff: 0\n"
        )
        (device_directory / f"dev_start.log.{device}").write_text(f"cntvct: {SYNC_DEVICE_TICKS}\n")

    def _assign_hash(self, name):
        return self.hash_by_name.setdefault(name, 2**63 + len(self.hash_by_name)) if name else 0

    def _get_host_log(self, record_kind, is_persistent):
        return self.host_logs[("unaging." if is_persistent else "aging.") + record_kind]


def _pack_host_header(level_and_type, thread, time_us, length=0):
    level, record_type = level_and_type
    ticks = SYNC_HOST_TICKS + time_us * TICKS_PER_US
    return struct.pack("<2H3Iq", _HOST_MAGIC, level, record_type, thread, length, ticks)


def _pack_span(level_and_type, thread, begin_us, end_us, name_hash):
    end_ticks = SYNC_HOST_TICKS + end_us * TICKS_PER_US
    return _pack_host_header(level_and_type, thread, begin_us) + struct.pack("<qQ", end_ticks, name_hash)


def write_slices(data_directory, series_name, records, slice_bytes):
    data_directory.mkdir(parents=True, exist_ok=True)
    data = b"".join(records)
    for number, start in enumerate(range(0, len(data), slice_bytes)):
        (data_directory / f"{series_name}.slice_{number}").write_bytes(data[start : start + slice_bytes])


def close_slices(capture_path):
    """Write the `.done` file of every slice, and return `capture_path`."""
    for path in list(capture_path.rglob("*.slice_*")):
        path.with_name(f"{path.name}.done").write_text(f"filesize:{path.stat().st_size}\nstarttime:0\n")
    return capture_path


def get_slice_number(path):
    return int(path.name.rpartition("_")[2])


def make_collective_transfers(collective_index):
    """Return the (bytes, peer) of each subtask of one collective of `make_collectives_capture`."""
    subtask_count = 1 + collective_index % 3
    return {subtask: (1000 * collective_index + subtask + 1, subtask) for subtask in range(subtask_count)}


def make_collectives_capture(collective_count):
    """Return a builder with collectives of one task each, whose attributes all differ."""
    capture = CaptureBuilder()
    for index in range(collective_count):
        time_us = 20 * index
        group = f"group {index % 3}"
        transfers = make_collective_transfers(index)
        capture.add_launch(1, index, time_us + 3, runtime_type=FFTS_PLUS)
        capture.add_hccl_step(time_us + 2, time_us + 4, group, rank=1, rank_count=8, transfers=transfers)
        capture.add_collective(time_us, time_us + 5, "hcom_allReduce_", group, element_count=index + 1)
        capture.add_task_records(1, index, time_us + 10, transfers, subtask_type=SDMA)
    return capture


def make_operators_capture(task_count):
    """Return a builder in which task i begins after i ms, with the kernel `k<i>` and the operator `op<i>`."""
    capture = CaptureBuilder()
    for task in range(task_count):
        time_us = 1000 * task
        capture.add_launch(1, task, time_us, f"k{task}")
        capture.add_span(time_us - 1, time_us + 1, f"op{task}")
        capture.add_task_records(1, task, time_us + 10)
    return capture
