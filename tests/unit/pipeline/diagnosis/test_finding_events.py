"""The messages of findings."""

import numpy as np
import pytest

from tasktap.diagnosis.channel_state import ChannelState
from tasktap.diagnosis.finding_events import build_straggler_event
from tasktap.diagnosis.stragglers import StragglerScore
from tasktap.schemas.devices import identify_device
from tasktap.schemas.events import Job
from tasktap.schemas.summaries import ActivitySummary, ChannelKey


@pytest.mark.parametrize(("job", "expected_host"), [(Job(host="node-b"), "node-b"), (Job(), "node-a")])
def test_message_of_fleet_finding_names_same_host_as_device_identity(job, expected_host):
    summary = ActivitySummary(
        channel_key=ChannelKey("node-a", 1), device=0, source="trace", job=job, span_ns=0
    )
    state = ChannelState(summary=summary, last_received_ns=0, baseline_rotated_ns=0)
    score = StragglerScore(slowdown=1.5, is_slow=True, kernel_count=3, cohort_indexes=np.arange(2))
    event = build_straggler_event(finding_id=1, channel_state=state, score=score, team="world", unix_ns=0)
    assert event.host == "node-a"
    assert identify_device(event.device, event.job, event.host).host == expected_host
    assert (
        event.message
        == f"device 0 on {expected_host} takes 50% longer than 1 peer over the same 3 compute kernels"
    )
