"""The inputs that stall detection and straggler detection share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tasktap.diagnosis.channel_state import ChannelState
from tasktap.schemas.summaries import ChannelKey, ComparisonGroup, Thresholds


class DetectionPass(NamedTuple):
    """One evaluation of all channels at `now_ns`."""

    channel_states: dict[ChannelKey, ChannelState]
    comparison_groups: Sequence[ComparisonGroup]
    thresholds: Thresholds
    now_ns: int  # On the detector's clock.
    unix_ns: int  # Used only as the `time_ns` of events.
    allocate_finding_id: Callable[[], int]  # Stalls and stragglers share one sequence of ids.
