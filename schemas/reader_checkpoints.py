"""The state that source readers save in producer commits, from which a restarted producer resumes."""

import msgspec
import numpy as np

# `entry_index` counts source entries. The other two fields count device records.
ENTRY_WRITER_STATE_DTYPE = np.dtype(
    [(name, "i8") for name in ("entry_index", "written_record_count", "invalid_record_count")]
)


class FeedReaderCheckpoint(msgspec.Struct, array_like=True):
    frame_sequence: int = 0  # The sequence number of the last frame whose names and losses were processed.
    is_last_frame: bool = False
    name_generation: int = 0
    name_count: int = 0
    total_name_bytes: int = 0  # As counted by the feed client.
    lost_record_count: int = 0


class RecordingReaderCheckpoint(msgspec.Struct, array_like=True):
    segment_number: int
    step_index: int = 0
    entry_index: int = 0
    # The following fields cover only the segments before `segment_number`.
    task_count: int = 0
    is_closed: bool = False
    written_record_count: int = 0
