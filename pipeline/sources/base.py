"""The interfaces through which a producer reads a source."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Literal, NamedTuple

from tasktap.schemas.events import Ledger
from tasktap.schemas.process_messages import ChannelDiscovered, DeviceConditionUpdate
from tasktap.shm.memory import BytesLike
from tasktap.shm.record_writer import RecordWriter


class FillResult(Enum):
    """Tells the producer when to call `SourceReader.fill_ring` again."""

    HAS_MORE = "call again as soon as the ring has free capacity"
    NOT_DUE = "no further record is due yet"
    WAIT_FOR_WAKEUP = "call again when `wakeup_fd` is readable"
    IDLE = "call again when `wakeup_fd` is readable; there is no change to commit"
    DONE = "the source has ended"


class SourceLoss(NamedTuple):
    """Data that was lost before the reader could read it.

    `reason` becomes a metric label, so it must come from a small, fixed set.
    """

    reason: str
    count: int  # type: ignore[assignment]
    unit: Literal["records", "host records", "registrations", "names"]
    lower_bound: bool


class SourceReader:
    """Reads one channel of a source, from its start or from the state that `serialize_state` returned."""

    wakeup_fd: int | None = None
    generator_cpu_ns = 0  # CPU time spent generating synthetic records, a cost that real sources do not have.

    def fill_ring(self, writer: RecordWriter, elapsed_ns: int | None, losses: list[SourceLoss]) -> FillResult:
        """Write records until `writer` is full, and append any losses to `losses`.

        Unless `elapsed_ns` is None, stop at that offset from the source's time origin. The producer commits
        the records, together with the result of `serialize_state`, before the next call.
        """
        raise NotImplementedError

    def set_batch_period(self, period_ns: int) -> None:
        """While records arrive, `fill_ring` is called at each multiple of `period_ns` of monotonic time."""

    def get_idle_until_ns(self) -> int | None:
        """Return the offset from the source's time origin before which no record is due.

        None means that `wakeup_fd` becomes readable when a record is available.
        """
        return 0 if self.wakeup_fd is None else None

    def poll_condition_changes(self, hang_timeout_seconds: float) -> Iterable[DeviceConditionUpdate]:
        """Return the updates to send to the supervisor immediately.

        Raises RestartRequiredError if a vendor call has blocked for longer than `hang_timeout_seconds`.
        """
        return ()

    def begin_drain(self) -> bool:
        """Prepare for the run to stop. Return True if records remain and `fill_ring` soon returns DONE."""
        return False

    def get_ledger(self) -> Ledger:
        raise NotImplementedError

    def serialize_state(self) -> Sequence[BytesLike]:
        """Return the state from which a new reader resumes. It must fit in the producer's checkpoint."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class ChannelDiscovery:
    """Finds a source's channels while it runs. After a restart, it may report the same channels again."""

    is_exhausted = False

    def discover_channels(self) -> Iterable[ChannelDiscovered]:
        """Return new channels. This is called once per batch period, so an empty result must be cheap."""
        raise NotImplementedError
