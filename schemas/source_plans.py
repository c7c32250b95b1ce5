"""Plans: the description of a source and its channels that the supervisor passes to a producer."""

from typing import Any, Literal

import msgspec

from tasktap.schemas.events import Gap, Job, TaggedStruct


class CaptureClock(msgspec.Struct, frozen=True):
    """One instant in Unix time and on an Ascend capture's two counters, and the counters' frequencies."""

    wall_ns: int
    device_ticks: int
    device_hz: int
    host_ticks: int
    host_hz: int


class AscendCapturePlan(TaggedStruct, frozen=True):
    """One device of a capture. Paths are bytes because they need not be valid text."""

    device_data_directory: bytes
    host_data_directory: bytes
    device: int
    chip: int
    clock: CaptureClock
    expand_ids: bool
    has_node_names: bool  # Above level 0, operator names come from node_basic_info.
    origin_ns: int  # The time of the capture's first record on any device. Replay pacing starts there.
    devices: tuple[int, ...] = ()  # All devices of the capture that the run reads.


class LiveCapturePlan(TaggedStruct, frozen=True):
    """One device of a capture that the collector may still be writing."""

    capture: AscendCapturePlan
    # The collector's pid and start time, if it was seen running on this host.
    collector: tuple[int, int] | None


class UnreadableChannelPlan(TaggedStruct, frozen=True):
    """A channel discovered during the run that planning would have rejected. It fails with `error`."""

    error: str


class SyntheticWorkload(TaggedStruct, frozen=True, forbid_unknown_fields=True):
    """The options of a `synthetic:` source. docs/reference/sources.md describes each."""

    devices: int = 1
    rate: float = 100_000
    seconds: float | None = None
    tasks: int | None = None
    streams: int = 16
    names: int = 200
    name_bytes: int = 0
    subtasks: int = 0
    subtask_every: int = 1
    graph: int = 0
    operators: bool = False
    first_task: int = 1
    seed: int = 0
    training: bool = False
    job: str | None = None  # If set, each device is a rank of this job.
    first_rank: int = 0
    # Injected faults: the device that each one affects, and the delays in seconds before they start.
    hang: int | None = None
    slow: int | None = None
    lose: int | None = None
    flap: int | None = None
    fault_after: float = 10
    hang_after: float | None = None

    @property
    def hang_seconds(self) -> float:
        return self.fault_after if self.hang_after is None else self.hang_after


class FeedConnectionPlan(TaggedStruct, frozen=True):
    is_mangled: bool  # Names may be mangled C++ symbols.
    platform: str | None = None  # The `Vendor.platform` whose kernel name patterns apply.


class TraceDevicePlan(TaggedStruct, frozen=True):
    """One device of a PyTorch trace. The offsets refer to the file `SourcePlan.attachment`."""

    names_offset: int
    name_count: int
    entries_offset: int
    task_count: int
    attributes_offset: int = 0  # Each task has one int64 for each set bit of `attribute_mask`.
    attribute_mask: int = 0
    origin_ns: int = 0  # The time at which replay pacing starts.
    lost_task_count: int = 0  # The unreadable tasks of the whole file, all assigned to its first channel.
    may_have_lost_tasks: bool = False
    # The planner compares the following fields to detect duplicate tasks and distinct processes.
    path: str = ""
    digest: bytes = b""
    is_merged: bool = False
    base_ns: int = 0
    first_ns: int = 0
    last_ns: int = 0


class AscendDriverPlan(TaggedStruct, frozen=True):
    """A device that is read through the driver. If `id_mode` is None, the chip's default applies."""

    id_mode: Literal["expand", "classic"] | None


class RecordedChannelPlan(TaggedStruct, frozen=True):
    """One channel of one run in a recording."""

    directory: bytes
    run: str
    channel: int
    first_segment: int
    last_segment: int
    origin_ns: int  # The time at which replay pacing starts.
    host: str = ""  # The host that recorded it.
    is_run_live: bool = False  # The run is still being recorded, so an unclosed channel is not a loss.


class ChannelPlan(msgspec.Struct, frozen=True):
    device: int
    source: str
    reader: (
        AscendCapturePlan
        | LiveCapturePlan
        | UnreadableChannelPlan
        | AscendDriverPlan
        | SyntheticWorkload
        | FeedConnectionPlan
        | TraceDevicePlan
        | RecordedChannelPlan
    )
    expected_record_count: int | None  # The expected number of device records, or None if unknown.
    records_per_second: float = 0  # The device record rate, used to size the ring. 0 if unknown.
    is_live: bool = False  # A live channel opens immediately or is refused, and is never paced or abandoned.
    can_wait: bool = True  # If False, records that do not fit in the ring are dropped and reported.
    job: Job = Job()
    # The producer holds the device's task log, and releases it for a pause or for an exclusive job.
    can_release_device: bool = False
    needs_exclusive_device: bool = False  # The job's tap needs the device's task log.
    # The number of channels, including this one, that share one pass over a file if they are open together.
    shared_read_channel_count: int = 1
    # The time at which the collector stopped, or 0 if it did not record that. None if the source never does.
    capture_end_ns: int | None = None


class SkippedPath(msgspec.Struct, frozen=True, kw_only=True):
    """A file or directory under a source's path that is not read."""

    path: str
    cause: str
    is_loss: bool  # The path may contain tasks that no other file has.


class SourcePlan(msgspec.Struct, frozen=True):
    channels: list[ChannelPlan]
    resource: str
    resource_type: str
    is_feed: bool = False
    discovery_spec: str | None = None  # Tells the producer where to discover more channels.
    attachment: Any = None  # An open file whose descriptor is passed to each channel's reader.
    # Losses that belong to no channel. The supervisor publishes them when reading starts.
    gaps: tuple[Gap, ...] = ()
    skipped: tuple[SkippedPath, ...] = ()

    @property
    def is_open_ended(self) -> bool:
        return self.is_feed or self.discovery_spec is not None

    @property
    def is_live(self) -> bool:
        return self.is_open_ended or any(channel.is_live for channel in self.channels)
