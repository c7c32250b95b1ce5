"""The filter of a fleet reader's snapshots."""

import tasktap
from tasktap.client.fleet.event_filter import FleetEventFilter
from tasktap.client.fleet.snapshot import FleetChannel, FleetHost
from tasktap.schemas.control import ChannelHealth
from tasktap.schemas.endpoints import EndpointStatus
from tasktap.schemas.summaries import Thresholds

from support.synthetic_fleet import generate_host_summaries


def test_filter_snapshot_with_devices_filters_endpoint_faults():
    summary = next(generate_host_summaries(Thresholds(), 1, task_count=10, kernel_count=2)).channels[0]
    channel = FleetChannel(
        host="a", run="run", latest=summary, verdict=ChannelHealth("idle"), busy=None, tasks_per_s=None
    )
    state = {"origin": "user", "state": "down", "detail": "", "since_ns": 0, "flaps": 0, "errors": 0}
    faults = [EndpointStatus(name="link", device=device, is_flapping=False, **state) for device in (0, 1)]
    host = FleetHost(host="a", run="run", state="live", silent_ns=0, channels=[channel], faults=faults)
    snapshot = tasktap.FleetSnapshot(time_ns=0, hosts=[host], teams=[], is_behind=False, trouble="")
    (host,) = FleetEventFilter(devices=frozenset([0])).filter_snapshot(snapshot).hosts
    assert [fault.device for fault in host.faults] == [0]
