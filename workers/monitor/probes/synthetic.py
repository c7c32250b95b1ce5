"""`synthetic:DEVICE/SECONDS`: a simulated link that starts to flap SECONDS after its first poll."""

import time
from pathlib import Path

from tasktap.schemas.endpoints import CounterReading, EndpointReading
from tasktap.vendors.common.probe import EndpointProbe, ProbeEventBuffer

OUTAGE_COUNT = 3
OUTAGE_SECONDS = 1.2
CYCLE_SECONDS = 2.4


class FlappingLinkProbe(EndpointProbe):
    def __init__(self, address: str, sysfs: Path, event_buffer: ProbeEventBuffer) -> None:
        self._first_outage_time = time.monotonic() + int(address.partition("/")[2])

    def read(self, read_counters: bool) -> EndpointReading:
        cycle_index, cycle_offset_seconds = divmod(time.monotonic() - self._first_outage_time, CYCLE_SECONDS)
        is_down = 0 <= cycle_index < OUTAGE_COUNT and cycle_offset_seconds < OUTAGE_SECONDS
        down_count = min(max(int(cycle_index) + 1, 0), OUTAGE_COUNT)
        return EndpointReading(is_up=not is_down, link_down_counter=CounterReading(down_count))
