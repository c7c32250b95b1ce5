"""Computes the shared memory size of a channel, and checks that the host has that much available."""

from collections.abc import Sequence

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.limits import MIB
from tasktap.schemas.records import RECORD_DTYPE
from tasktap.schemas.shared_memory import ChannelCapacity
from tasktap.schemas.source_plans import ChannelPlan
from tasktap.util.available_memory import get_available_memory_bytes

RING_BUFFER_SECONDS = 2  # A ring buffers this much input, within the next two limits.
MIN_RING_CAPACITY_RECORDS = 1 << 18
MAX_RING_CAPACITY_RECORDS = 1 << 22
RING_RECORDS_PER_DEVICE_RECORD = 1.5  # Registrations add half as many records again.
# For a small capture, the page faults of a larger ring would cost more than waiting for the worker.
SMALL_CAPTURE_THRESHOLD_RECORDS = 2 * MIN_RING_CAPACITY_RECORDS
SMALL_RING_CAPACITY_RECORDS = 1 << 16
MAX_RESERVED_BYTES_PER_RECORD = 64  # In the ring, and again in the history.


def compute_channel_capacity(plan: ChannelPlan, history_bytes: int) -> ChannelCapacity:
    record_count = plan.expected_record_count
    is_small = record_count is not None and record_count < SMALL_CAPTURE_THRESHOLD_RECORDS
    if is_small and plan.can_wait and not plan.is_live:
        return ChannelCapacity(SMALL_RING_CAPACITY_RECORDS, history_bytes)
    required_records = int(RING_BUFFER_SECONDS * RING_RECORDS_PER_DEVICE_RECORD * plan.records_per_second)
    next_power_of_two = 1 << required_records.bit_length()
    ring_records = min(max(next_power_of_two, MIN_RING_CAPACITY_RECORDS), MAX_RING_CAPACITY_RECORDS)
    return ChannelCapacity(ring_records, history_bytes)


def require_available_memory(plans: Sequence[ChannelPlan], history_bytes: int) -> None:
    """Raise `TasktapError` if the channels of `plans` would not fit in the available memory.

    An excessive reservation would not fail. It would invoke the OOM killer, which may choose a user's job.
    """
    required_bytes = sum(_estimate_reserved_bytes(plan, history_bytes) for plan in plans)
    available_bytes = get_available_memory_bytes()
    if required_bytes > available_bytes:
        raise TasktapError(
            f"cannot reserve {required_bytes // MIB:,} MiB of shared memory for {len(plans)} channels: "
            f"{int(available_bytes) // MIB:,} MiB are free; free some, raise the limit or lower --history-mb"
        )


def _estimate_reserved_bytes(plan: ChannelPlan, history_bytes: int) -> int:
    ring_bytes = compute_channel_capacity(plan, history_bytes).ring_records * RECORD_DTYPE.itemsize
    if plan.expected_record_count is None:
        return ring_bytes + history_bytes
    max_region_bytes = MAX_RESERVED_BYTES_PER_RECORD * plan.expected_record_count
    return min(ring_bytes, max_region_bytes) + min(history_bytes, max_region_bytes)
