"""The layout of a launch, and its conversion from the runtime's task_track records."""

import numpy as np

from tasktap.jit.compiler import INT64_TYPE, Array, int64, kernel, make_array_type, uint64
from tasktap.jit.intrinsics import unlikely
from tasktap.schemas.records import make_dtype
from tasktap.schemas.wire import Kind
from tasktap.shm.record_writer import pack_uint32_pair
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.dictionary import (
    CAPTURE_DICTIONARY_TYPE,
    FIRST_RUNTIME_TYPE_ENTRY,
    MAX_RUNTIME_TYPES,
    PREFETCH_DISTANCE,
    CaptureDictionary,
    find_entry,
    is_larger_than_cpu_cache,
    prefetch_entry,
)

LAUNCH_DTYPE = make_dtype(
    40,
    timestamp=("i8", 0),  # In host ticks.
    # `name`, `kernel` and `type` are dictionary entries.
    name=("u4", 8),
    kernel=("u4", 12),
    type=("u2", 16),
    stream=("u2", 18),
    task=("u2", 20),
    flip_number=("u2", 22),  # The flip number; with wide ids, the high half of the task id.
    thread=("u4", 24),
    details=("u4", 24),  # With FLAG_HAS_DETAILS, the entry in `dictionary.details` that replaces `type`.
    kind=("u1", 28),
    flags=("u1", 29),
    device=("u2", 30),
    high_stream_bits=("u2", 30),  # With FLAG_HAS_HIGH_STREAM_BITS, this replaces `device`.
    block_count=("i8", 32),  # 0 if it is unknown.
    # Overlays, to write several fields as one word.
    name_and_kernel=("i8", 8),
    type_and_ids=("i8", 16),
)
# NumPy copies a structured dtype field by field, which is much slower.
OPAQUE_LAUNCH_DTYPE = np.dtype((np.void, LAUNCH_DTYPE.itemsize))

FLAG_PERSISTENT = 1  # A graph's task, which names every replay.
FLAG_FLIP = 2
FLAG_FOLLOWS_HOLE = 4  # The first aging launch after a hole in the aging tracks.
FLAG_HAS_DETAILS = 8
FLAG_HAS_HIGH_STREAM_BITS = 16
FLAG_REACHES_HOLE = 32  # The first launch, aging or persistent, whose timestamp may lie in such a hole.
# Marks a hole in the persistent tracks, which may hide graph updates. FLAG_FLIP is set too, as it is no task.
FLAG_PERSISTENT_HOLE = 64
# A persistent track after such a hole. The hole may contain the track that this one replaces.
FLAG_POSSIBLE_GRAPH_UPDATE = 128

NO_LAUNCHES = np.empty(0, LAUNCH_DTYPE)
NO_TRACKS = np.empty(0, formats.TASK_TRACK_DTYPE)
ANY_DEVICE = -1


def get_launch_mask(tracks: Array, device: int) -> Array:
    """Return which of `tracks` become launches of `device`."""
    mask: Array = (tracks["device"] == device) & (tracks["type"] != formats.MAINTENANCE_TYPE)
    return mask


def count_preceding_launches(tracks: Array, device: int) -> Array:
    """Return how many launches of `device` precede each of `tracks`, followed by their total."""
    return np.append(0, get_launch_mask(tracks, device).cumsum())


@kernel(
    make_array_type(formats.TASK_TRACK_DTYPE),
    INT64_TYPE,
    CAPTURE_DICTIONARY_TYPE,
    make_array_type(LAUNCH_DTYPE),
)
def convert_tracks_to_launches(
    tracks: Array, device: int, dictionary: CaptureDictionary, launches: Array
) -> int:
    """Write the launches of `device`, which may be ANY_DEVICE, to `launches`, and return their count."""
    launch_count = 0
    for index in range(len(tracks)):
        track = tracks[index]
        runtime_type = track["type"]
        ids = track["ids"]
        track_device = ids & 0xFFFF
        is_other_device = track_device != device and device != ANY_DEVICE
        if is_other_device or unlikely(runtime_type == formats.MAINTENANCE_TYPE):
            continue
        if is_larger_than_cpu_cache(dictionary.names):
            later_track = tracks[uint64(min(index + PREFETCH_DISTANCE, len(tracks) - 1))]
            prefetch_entry(dictionary, later_track["kernel_hash"])
        type_entry = (
            0
            if unlikely(runtime_type >= MAX_RUNTIME_TYPES)
            else FIRST_RUNTIME_TYPE_ENTRY + int64(runtime_type)
        )
        has_kernel_hash = track["length"] >= formats.MIN_LENGTH_WITH_KERNEL_HASH
        name_entry = find_entry(dictionary, track["kernel_hash"] if has_kernel_hash else uint64(0))
        name_kind = dictionary.kinds[name_entry]
        type_kind = dictionary.kinds[uint64(type_entry)]
        launch = launches[uint64(launch_count)]
        launch_count += 1
        launch["timestamp"] = track["timestamp"]
        launch["thread"] = track["thread"]
        launch["device"] = track_device
        launch["name_and_kernel"] = pack_uint32_pair(name_entry, name_entry)
        launch["type_and_ids"] = ids - track_device + type_entry  # The type replaces the device.
        launch["kind"] = name_kind if name_kind == Kind.COMMUNICATION.value else type_kind
        launch["flags"] = 0
        launch["block_count"] = 0
        if unlikely(runtime_type == formats.FLIP_TYPE):
            launch["flags"] = FLAG_FLIP
    return launch_count
