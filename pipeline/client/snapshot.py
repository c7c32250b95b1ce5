"""The state of a run at one point in time."""

from dataclasses import dataclass, field

from tasktap.client.batch import TaskBatch
from tasktap.schemas import control, wire
from tasktap.schemas.devices import DeviceId, identify_device, matches_device_filter
from tasktap.schemas.endpoints import EndpointStatus
from tasktap.schemas.teams import Team


@dataclass(frozen=True)
class ChannelSnapshot:
    status: control.ChannelStatus
    is_up: bool  # Its producer and its worker have both responded in the last few seconds.
    ring_fill: float
    running: TaskBatch | None  # The oldest open task of each stream. None if those are unknown.
    # The number of leading tasks of `running` that were open when records were lost. A task whose end
    # record was lost is indistinguishable from one that hangs.
    doubted: int = 0

    @property
    def device_id(self) -> DeviceId:
        return identify_device(self.status.device, self.status.job)


@dataclass(frozen=True)
class Snapshot:
    time_ns: int
    processes: list[control.ProcessStatus]
    channels: list[ChannelSnapshot]  # Open channels only.
    teams: list[Team]
    endpoints: list[EndpointStatus] = field(default_factory=list)


def build_snapshot(report: control.Report, devices: frozenset[int] | None) -> Snapshot:
    """Decode `report`, keeping the channels and endpoints of `devices`, or all if that is None."""
    channels = []
    for channel in report.channels:
        if not matches_device_filter(channel.status.device, devices):
            continue
        running = None
        if channel.running:
            encoded_header, body = channel.running
            running = TaskBatch(wire.decode_header(encoded_header), body)
        channels.append(
            ChannelSnapshot(
                status=channel.status,
                is_up=channel.is_up,
                ring_fill=channel.ring_fill,
                running=running,
                doubted=channel.doubted,
            )
        )
    return Snapshot(
        time_ns=report.time_ns,
        processes=report.processes,
        channels=channels,
        teams=report.teams,
        endpoints=[
            endpoint for endpoint in report.endpoints if matches_device_filter(endpoint.device, devices)
        ],
    )
