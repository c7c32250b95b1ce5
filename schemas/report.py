"""The output format of `tasktap report --json`. See docs/reference/report.md."""

from typing import Annotated, Literal

import msgspec

from tasktap.schemas.devices import DeviceId
from tasktap.schemas.events import Stall, Straggler

type PositiveInt64 = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
type NonNegativeInt64 = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
type Nanoseconds = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
type KernelChangeKind = Literal["slower", "faster", "same", "new", "gone"]


class KernelReport(msgspec.Struct, frozen=True):
    name: str
    kind: str
    count: PositiveInt64
    total_ns: NonNegativeInt64
    min_ns: Nanoseconds
    p50_ns: Nanoseconds
    p99_ns: Nanoseconds
    max_ns: Nanoseconds

    @property
    def mean_ns(self) -> float:
        return self.total_ns / self.count


class IdleGap(msgspec.Struct, frozen=True):
    start_ns: Nanoseconds
    duration_ns: Nanoseconds


class UnfinishedTask(msgspec.Struct, frozen=True, order=True):
    start_ns: Nanoseconds
    stream: int
    task: int
    name: str
    kind: str


class DeviceReport(msgspec.Struct, frozen=True, kw_only=True):
    device: int
    host: str | None = None
    # Each of these three is None unless all of the device's channels have the same value.
    rank: int | None = None
    job: str | None = None
    pid: int | None = None
    tasks: int
    start_ns: int | None
    end_ns: int | None
    observed_ns: NonNegativeInt64
    busy_share: float | None
    busy_ns: NonNegativeInt64
    idle_ns: Nanoseconds
    compute_ns: Nanoseconds
    communication_ns: Nanoseconds
    hidden_communication_ns: Nanoseconds
    exposed_communication_ns: Nanoseconds
    copy_ns: Nanoseconds
    other_ns: Nanoseconds
    uncertain_ns: Nanoseconds
    unfinished: int
    no_start: int
    invalid: int
    top_kernels: list[KernelReport]
    idle_gaps: list[IdleGap]
    unfinished_tasks: list[UnfinishedTask]

    @property
    def display_id(self) -> DeviceId:
        """The id to use in labels.

        Unlike the device's identity, it has a rank even if the number is physical.
        """
        pid = self.pid if self.rank is None else None
        return DeviceId(host=self.host or "", number=self.device, job=self.job, rank=self.rank, pid=pid)


class ReportedLoss(msgspec.Struct, frozen=True):
    device: int | None
    source: str | None
    stage: str
    reason: str
    count: int
    unit: str
    lower_bound: bool
    host: str | None = None
    rank: int | None = None


class KernelChange(msgspec.Struct, frozen=True):
    name: str
    kind: str
    verdict: KernelChangeKind
    before_count: int
    after_count: int
    before_mean_ns: float | None
    after_mean_ns: float | None
    # The total time that the change adds at the current execution count. Negative if it saves time.
    added_ns: int


class ReportComparison(msgspec.Struct, frozen=True):
    sources: list[str]
    devices: list[DeviceReport]
    losses: list[ReportedLoss]
    changes: list[KernelChange]


class TeamReport(msgspec.Struct, frozen=True):
    name: str
    devices: list[int]
    tasks: int
    least_busy_share: float | None
    mean_busy_share: float | None
    most_busy_share: float | None


class ProfileReport(msgspec.Struct, frozen=True, kw_only=True):
    # The format version. It is the first key, which distinguishes a report file from a trace.
    tasktap_report: Literal[1] = 1
    sources: list[str]
    devices: list[DeviceReport]
    kernels: list[KernelReport]
    losses: list[ReportedLoss]
    teams: list[TeamReport] = msgspec.field(default_factory=list)
    findings: list[Stall | Straggler] = []
    findings_are_partial: bool = False
    against: ReportComparison | None = None
