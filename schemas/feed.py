"""The frames that a job writes to the feed socket. See docs/reference/feed.md."""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_COUNT
from tasktap.schemas.limits import MIB

VERSION_FIELD = b"tasktap-feed=1"
MAX_HANDSHAKE_BYTES = 8 * 1024
MAX_FRAME_BYTES = 128 * 1024  # Smaller than the default socket buffer.
# A client sets FLAG_RESET_NAMES before it would exceed either of these limits.
MAX_FEED_NAMES = 1 << 16
MAX_FEED_NAME_TEXT_BYTES = 8 * MIB
# 2000-01-01 and 2100-01-01. Monotonic times, and Unix times in a coarser unit, are far below MIN_TIME_NS.
MIN_TIME_NS = 946_684_800 * 10**9
MAX_TIME_NS = 4_102_444_800 * 10**9
UNIX_TIME_RANGE = "Unix nanoseconds from the years 2000 to 2099"

# The prefix of `ChannelClosed.error` when the client sent an invalid frame.
BAD_FRAME_ERROR_PREFIX = "bad frame"

FRAME_MAGIC = b"TTF1"
FLAG_RESET_NAMES = 1  # Name indexes restart at 1 with this frame.
FLAG_LAST_FRAME = 2  # The client will send no more frames.
FLAG_COVERAGE_GAP = 4  # The client cannot observe some tasks. The frame's last name is the reason.
FLAG_ERROR_REPORT = 8  # The frame contains one `JobErrorReport` instead of entries and names.
FLAG_UNREAD_FRAMES = 16  # The client's previous connection closed with unread frames.
# Bit ATTRIBUTE_MASK_SHIFT + i of the u32 flags is set if the frame has values of `COLUMN_ATTRIBUTES[i]`.
ATTRIBUTE_MASK_SHIFT = 16
assert ATTRIBUTE_MASK_SHIFT + COLUMN_ATTRIBUTE_COUNT <= 32
ATTRIBUTE_VALUE_DTYPE = np.dtype("<i8")
FRAME_HEADER_STRUCT = struct.Struct("<4sIQIIQQQ")


class FrameHeader(NamedTuple):
    """The header of a frame.

    It is followed by the entries, one i64 per entry and set bit of `attribute_mask` (entry by entry), one u32
    length per name, and the names' text.
    """

    magic: bytes
    flags: int
    sequence: int  # Starts at 1. A restarted producer uses it to skip frames that it has processed.
    entry_count: int
    name_count: int
    # Counts of the losses immediately before this frame.
    dropped_record_count: int = 0
    dropped_registration_count: int = 0
    vendor_dropped_record_count: int = 0

    @property
    def attribute_mask(self) -> int:
        return self.flags >> ATTRIBUTE_MASK_SHIFT


class EntryType(IntEnum):
    """The type of a feed entry. Values 0 to 5 equal those of `RecordOp`."""

    BEGIN = 0
    END = 1
    SUBTASK_BEGIN = 2
    SUBTASK_END = 3
    REGISTER = 4
    REGISTER_PERSISTENT = 5
    COMPLETE_TASK = 6


# The number of device records that the ledger counts for each `EntryType`.
RECORD_COUNT_BY_ENTRY_TYPE = (1, 1, 1, 1, 0, 0, 2)

FEED_ENTRY_DTYPE = np.dtype(
    [
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("stream", "<u4"),
        ("task", "<u4"),
        # `name`, `kernel` and `type` are 1-based indexes of the client's names. 0 is no name.
        ("name", "<u4"),
        ("kernel", "<u4"),
        ("type", "<u4"),
        ("subtask", "<u2"),
        ("entry_type", "u1"),
        ("kind", "u1"),
    ]
)
FEED_ENTRY_STRUCT = struct.Struct("<qqIIIIIHBB")

# Environment variables that a client forwards in its handshake, in order of precedence.
RANK_VARIABLES = ("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
# Each corresponds to the variable at the same index of RANK_VARIABLES.
WORLD_SIZE_VARIABLES = (
    "WORLD_SIZE",
    "RANK_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_NTASKS",
)
JOB_VARIABLES = ("TASKTAP_JOB", "POD_NAME", "SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST", "HOSTNAME")
VISIBLE_DEVICES_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES",
    # Has the host's device numbers, even if a device cgroup renumbers the other lists from 0.
    "SLURM_STEP_GPUS",
)
HANDSHAKE_VARIABLES = (
    *RANK_VARIABLES,
    *WORLD_SIZE_VARIABLES,
    *JOB_VARIABLES,
    *VISIBLE_DEVICES_VARIABLES,
    "MASTER_ADDR",
    "MASTER_PORT",
)
