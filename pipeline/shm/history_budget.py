"""The division of `--history-mb` among a run's channels."""

from tasktap.schemas.limits import MIB

DEFAULT_CHANNEL_COUNT_ESTIMATE = 8  # For a source whose channel count is not known in advance.
MIN_HISTORY_BYTES = 4 * MIB
_MIN_SHARE_COUNT = 4  # A channel's share is at most a quarter of the budget.


def compute_channel_history_bytes(history_mb: int, channel_count: int) -> int:
    return max(history_mb // max(channel_count, _MIN_SHARE_COUNT) * MIB, MIN_HISTORY_BYTES)
