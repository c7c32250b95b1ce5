"""The record layouts, series names and type numbers of the vendor's capture files.

A *series* is one log, stored as numbered *slice* files. An `aging` record describes one launch. An `unaging`
(persistent) record describes something that lasts, such as a graph's task, and is never deleted.
"""

from typing import NamedTuple

import numpy as np

from tasktap.schemas.records import make_dtype
from tasktap.vendors.ascend.chips import HWTS_CHIP_MODELS

NS_PER_SECOND = 10**9

WIDE_ID_CHIPS = (15, 16)  # These log 32-byte records with one 32-bit task id and no stream id.
UNKNOWN_STREAM = 65535

DEVICE_MAGIC = 0x6BD3
HOST_MAGIC = 0x5A5A

# A device record's head starts with the function, which is followed by a 4-bit rolling counter.
FUNCTION_BITS = 6
FUNCTION_MASK = (1 << FUNCTION_BITS) - 1
COUNTER_MASK = 15
# The functions that belong to tasks.
TASK_BEGIN = 0
TASK_END = 1
SUBTASK_BEGIN = 34
SUBTASK_END = 35

STREAM_DESTROYED_FLIP = 65535  # The flip number that means: the stream is destroyed, and its id is free.
FLIP_TAG = 14  # The tag of a flip in ts_track.

# Runtime types of task_track records.
MAINTENANCE_TYPE = 6
FLIP_TYPE = 98
# A graph may skip tasks after these: stream and label switches, gotos, exits and conditions.
BRANCH_TYPES = (18, 21, 22, 71, 75, 77, 81, 133, 140, 141)

# Levels of host records.
RUNTIME_LEVEL = 5000
HCCL_LEVEL = 5500
NODE_LEVEL = 10000
LAUNCH_TYPE = 5  # The record type of a launch span, at NODE_LEVEL.
POINT_EVENT_END = -1  # The `end` of an api_event that is not a span.
MIN_LENGTH_WITH_KERNEL_HASH = 24  # A task_track with a smaller `length` has no `kernel_hash`.


def make_stars_record_dtype(itemsize: int) -> np.dtype[np.void]:
    """Return the layout of a stars_soc record of `itemsize` bytes. Bytes from 24 on are padding."""
    return make_dtype(
        itemsize,
        head=("<u2", 0),  # The function in bits 0-5, the counter in 6-9, and the hardware type in 10-15.
        magic=("<u2", 2),
        stream=("<u2", 4),
        task=("<u2", 6),
        ticks=("<i8", 8),
        subtask_type=("u1", 16),
        subtask=("<u2", 18),
        ffts_type=("<u2", 20),
    )


_HOST_HEADER_FIELDS = {
    "magic": ("<u2", 0),
    "level": ("<u2", 2),
    "record_type": ("<u4", 4),
    "thread": ("<u4", 8),
    "length": ("<u4", 12),
    "timestamp": ("<i8", 16),  # In host ticks.
}
TASK_TRACK_DTYPE = make_dtype(
    64,
    **_HOST_HEADER_FIELDS,
    device=("<u2", 24),
    stream=("<u2", 26),
    task=("<u2", 28),
    flip_number=("<u2", 30),  # The flip number; with wide ids, the high half of the task id.
    ids=("<i8", 24),  # The previous four fields as one word.
    type=("<u8", 32),
    kernel_hash=("<u8", 40),
)
# `kernel_hash` has the same offset as in TASK_TRACK_DTYPE.
TASK_TRACK_V2_DTYPE = make_dtype(
    64, **_HOST_HEADER_FIELDS, device=("<u2", 24), stream=("<u4", 28), task=("<u4", 32), type=("<u4", 36)
)
# In the three rank fields and in `subtask`, all ones means none.
HCCL_INFO_DTYPE = make_dtype(
    256,
    **_HOST_HEADER_FIELDS,
    group_hash=("<u8", 40),
    rank=("<u4", 48),
    peer_rank=("<u4", 52),
    rank_count=("<u4", 56),
    subtask=("<i4", 68),
    size_bytes=("<i8", 112),
)
HCCL_OP_INFO_DTYPE = make_dtype(
    64, **_HOST_HEADER_FIELDS, data_type=("u1", 25), element_count=("<i8", 34), group_hash=("<u8", 42)
)
# The size of one element, by HCCL data type.
HCCL_ELEMENT_BYTES = dict(enumerate((1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2, 16))) | {14: 1, 15: 1, 16: 1, 17: 1}
# `block_count` is the vendor's "block dim".
NODE_INFO_DTYPE = make_dtype(64, **_HOST_HEADER_FIELDS, name_hash=("<u8", 24), block_count=("<u2", 44))
EXPAND_SPEC_DTYPE = make_dtype(64, **_HOST_HEADER_FIELDS, expand=("u1", 24))
API_EVENT_DTYPE = make_dtype(40, **_HOST_HEADER_FIELDS, end=("<i8", 24), name_hash=("<u8", 32))
TS_TRACK_DTYPE = make_dtype(
    40,
    mode=("u1", 0),
    tag=("u1", 1),
    length=("<u2", 2),
    ticks=("<i8", 8),
    stream=("<u2", 16),
    flip_number=("<u2", 18),
    type=("<u2", 20),
    task=("<u2", 22),
)


class SeriesFormat(NamedTuple):
    """The name and record layout of a series. Every valid record has `magic` as a u16 at `magic_offset`."""

    name: str
    dtype: np.dtype[np.void]
    magic_offset: int = 0
    magic: int = HOST_MAGIC


def _make_series_pair(kind: str, dtype: np.dtype[np.void]) -> tuple[SeriesFormat, SeriesFormat]:
    """Return the aging and the persistent series of the host records of one `kind`."""
    return SeriesFormat(f"aging.{kind}", dtype), SeriesFormat(f"unaging.{kind}", dtype)


AGING_TRACK_SERIES, PERSISTENT_TRACK_SERIES = _make_series_pair("compact.task_track", TASK_TRACK_DTYPE)
TRACK_V2_SERIES = _make_series_pair("compact.task_track_v2", TASK_TRACK_V2_DTYPE)
AGING_TRACK_V2_SERIES, PERSISTENT_TRACK_V2_SERIES = TRACK_V2_SERIES
API_EVENT_SERIES = _make_series_pair("api_event.data", API_EVENT_DTYPE)
NODE_INFO_SERIES = _make_series_pair("compact.node_basic_info", NODE_INFO_DTYPE)
HCCL_INFO_SERIES = _make_series_pair("additional.hccl_info", HCCL_INFO_DTYPE)
HCCL_OP_INFO_SERIES = _make_series_pair("compact.hccl_op_info", HCCL_OP_INFO_DTYPE)
ALL_HCCL_SERIES = HCCL_INFO_SERIES + HCCL_OP_INFO_SERIES
HASH_DICTIONARY_SERIES_NAME = "unaging.additional.hash_dic"
TYPE_DICTIONARY_SERIES_NAME = "unaging.additional.type_info_dic"
EXPAND_SPEC_SERIES = SeriesFormat("unaging.compact.expand_stream_spec", EXPAND_SPEC_DTYPE)
EXPAND_SPEC_FILE_NAME = f"{EXPAND_SPEC_SERIES.name}.slice_0"


def get_device_log_format(device: int, chip: int) -> SeriesFormat:
    prefix = "hwts" if chip in HWTS_CHIP_MODELS else "stars_soc"
    dtype = make_stars_record_dtype(32 if chip in WIDE_ID_CHIPS else 64)
    return SeriesFormat(name=f"{prefix}.data.{device}", dtype=dtype, magic_offset=2, magic=DEVICE_MAGIC)


def get_flip_log_format(device: int) -> SeriesFormat:
    """Return the format of ts_track. Its records have no magic, so their constant `length` serves as one."""
    return SeriesFormat(
        name=f"ts_track.data.{device}", dtype=TS_TRACK_DTYPE, magic_offset=2, magic=TS_TRACK_DTYPE.itemsize
    )


def _enumerate_names(names: str) -> dict[int, str]:
    return dict(enumerate(names.split()))


HARDWARE_TYPE_NAMES = _enumerate_names(
    "AI_CORE AI_CPU AIV_SQE PLACE_HOLDER_SQE EVENT_RECORD_SQE EVENT_WAIT_SQE NOTIFY_RECORD_SQE "
    "NOTIFY_WAIT_SQE WRITE_VALUE_SQE VQ6_SQE TOF_SQE SDMA_SQE VPC_SQE JPEGE_SQE JPEGD_SQE DSA_SQE "
    "ROCCE_SQE PCIE_DMA_SQE HOST_CPU_SQE CDQM_SQE C_CORE_SQE"
)
# A 910A logs hardware type 0 for every task, waits included, so its tasks get a placeholder type.
UNTYPED_CHIP = 1
UNTYPED_HARDWARE_TYPE = 63
HWTS_HARDWARE_TYPE_NAMES = {number: HARDWARE_TYPE_NAMES[number] for number in range(9)} | {
    9: "SDMA_SQE",
    UNTYPED_HARDWARE_TYPE: "Other",
}
WIDE_ID_HARDWARE_TYPE_NAMES = _enumerate_names(
    "AI_CORE AIV_SQE FUSION PLACE_HOLDER_SQE AICPU_H AICPU_D NOTIFY_RECORD_SQE NOTIFY_WAIT_SQE "
    "WRITE_VALUE_SQE UBDMA ASYNCDMA SDMA_SQE VPC_SQE JPEGE_SQE JPEGD_SQE CMO_SQE CCU_SQE"
) | {20: "CONDITION_SQE", 21: "END_SQE"}
SUBTASK_TYPE_NAMES = {
    0: "AIC",
    1: "AIV",
    3: "Notify Wait",
    4: "Notify Record",
    5: "Write Value",
    6: "MIX_AIC",
    7: "MIX_AIV",
    8: "SDMA",
    9: "Data Context",
    10: "Invalidate Data Context",
    11: "Writeback Data Context",
    12: "AI_CPU",
    13: "Load Context",
    15: "DSA",
}
# Defaults, which the capture's type_info_dic overrides.
RUNTIME_TYPE_NAMES = {
    0: "KERNEL_AICORE",
    1: "KERNEL_AICPU",
    2: "EVENT_RECORD",
    3: "EVENT_WAIT",
    5: "MEMCPY_ASYNC",
    50: "STARS_COMMON",
    52: "FFTS_PLUS",
    64: "PROFILING_ENABLE",
    65: "PROFILING_DISABLE",
    66: "KERNEL_AIVEC",
    83: "DEVICE_RINGBUFFER_CONTROL",
    86: "TASK_TIMEOUT_SET",
    FLIP_TYPE: "FLIP_TASK",
    108: "KERNEL_MIX_AIC",
    109: "KERNEL_MIX_AIV",
}


def get_device_record_bytes(chip: int) -> int:
    return get_device_log_format(0, chip).dtype.itemsize
