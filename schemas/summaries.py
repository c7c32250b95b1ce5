"""Activity summaries, the input of stall and straggler detection: about 1 KB per channel per second.

Summaries contain durations instead of timestamps, so the host's clock need not agree with the detector's.
"""

from typing import Literal, NamedTuple

import msgspec
import numpy as np

from tasktap.schemas.events import Job
from tasktap.schemas.settings import Settings

SECOND_NS = 10**9
STRAGGLER_WINDOW_COUNT = 6  # The number of windows in the period over which devices are compared.
MAX_SUMMARY_KERNELS = 64  # A summary includes the kernels with the largest total duration.
KERNEL_TOTAL_DTYPE = np.dtype([("name_hash", "<u4"), ("count", "<u4"), ("total_ns", "<f4")])
MAX_SUMMARY_NAME_CHARACTERS = 200

# Receives, broadcasts and waits do not have the role "collective", because an idle server can block in them
# indefinitely.
type TaskRole = Literal["work", "collective", "receive", "wait"]


class Thresholds(msgspec.Struct, frozen=True, gc=False):
    """The thresholds of stall and straggler detection."""

    stall_ns: int = 30 * SECOND_NS
    straggler_ns: int = 30 * SECOND_NS
    slowdown: float = 1.2

    @classmethod
    def from_settings(cls, settings: Settings) -> Thresholds:
        return cls(
            stall_ns=int(settings.stall_seconds * 1e9),
            straggler_ns=int(settings.straggler_seconds * 1e9),
            slowdown=1 + settings.straggler_percent / 100,
        )

    @property
    def summary_period_ns(self) -> int:
        """The interval between two summaries of a channel."""
        return min(SECOND_NS, self.stall_ns // 10, self.straggler_ns // (2 * STRAGGLER_WINDOW_COUNT))

    @property
    def extended_timeout_ns(self) -> int:
        """The timeout that replaces `stall_ns` during start-up, and for a rank that is still busy."""
        return 10 * self.stall_ns

    @property
    def tolerance_ns(self) -> int:
        """Two observations that are received within this interval may have been simultaneous."""
        return 5 * self.summary_period_ns // 2

    @property
    def stale_timeout_ns(self) -> int:
        return 5 * SECOND_NS


class ChannelKey(NamedTuple):
    """Identifies a channel in the fleet. `host` and `run` are empty for the detector's local run."""

    host: str
    channel: int
    run: str = ""


class TaskRef(msgspec.Struct, frozen=True, array_like=True, gc=False):
    stream: int
    task: int
    name: str
    kernel: str
    start_ns: int  # Used only to distinguish executions of the same task.
    is_copy: bool = False


class OpenTask(msgspec.Struct, frozen=True, array_like=True, gc=False):
    ref: TaskRef
    role: TaskRole
    age_ns: int
    is_uncertain: bool = False  # Records were lost after the task began, possibly including its end record.
    group: str | None = None


class CompletedTaskStats(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Statistics of the tasks that completed during one summary period."""

    task_count: int = 0  # Excludes waits.
    compute_count: int = 0
    communication_count: int = 0
    # The compute tasks since the channel's last communication task, which may be in an earlier period.
    compute_count_since_communication: int = 0
    longest_work_ns: int = 0
    longest_wait_ns: int = 0  # Communication counts as waiting.
    last_task: TaskRef | None = None
    kernels: bytes = b""  # A KERNEL_TOTAL_DTYPE array for the compute tasks that have names.


class ActivitySummary(msgspec.Struct, frozen=True, array_like=True, gc=False):
    channel_key: ChannelKey
    device: int
    source: str
    job: Job
    span_ns: int  # The time since the previous summary.
    completed: CompletedTaskStats = CompletedTaskStats()
    open_tasks: tuple[OpenTask, ...] = ()  # The oldest task of each combination of `role` and `is_uncertain`.
    incomplete_reason: str = ""  # Why the summary may be incomplete. Empty if it is complete.
    is_pause_expected: bool = False
    is_last: bool = False  # The channel has closed.


class ComparisonGroup(msgspec.Struct, frozen=True, array_like=True):
    """A team whose channels the detector compares with each other."""

    name: str
    channel_keys: tuple[ChannelKey, ...]
    size: int | None = None  # For a communicator group, its number of ranks, including unobserved ones.
    # True for a job in which no communication was observed, so its ranks may be unrelated processes.
    is_unconfirmed: bool = False


WARMUP_ITERATIONS = 5
TASK_TIMEOUT_FACTOR = 5  # A task's timeout is at least this multiple of the longest healthy duration.


class DurationBaseline(msgspec.Struct, array_like=True, gc=False):
    """The longest durations of one category of task during healthy execution."""

    iteration_count: int = 0
    max_duration_ns: int = 0
    previous_max_duration_ns: int = 0

    def get_timeout_ns(self, thresholds: Thresholds) -> int:
        if self.iteration_count >= WARMUP_ITERATIONS:
            min_timeout_ns = thresholds.stall_ns
        else:
            min_timeout_ns = thresholds.extended_timeout_ns
        return max(
            min_timeout_ns,
            TASK_TIMEOUT_FACTOR * self.max_duration_ns,
            TASK_TIMEOUT_FACTOR * self.previous_max_duration_ns,
        )


class ChannelBaseline(msgspec.Struct, array_like=True):
    """The learned part of a `ChannelState`, so that a detector which starts during a hang can diagnose it."""

    # The age of each serialized timestamp of `ChannelState`, or -1 if it is unset.
    timestamp_ages_ns: list[int]
    work_baseline: DurationBaseline
    wait_baseline: DurationBaseline
    last_task: TaskRef | None
    recent_kernel_totals: bytes  # Set only after the channel has become inactive.
