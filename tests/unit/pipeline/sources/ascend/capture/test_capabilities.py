"""The capability fields of a capture's channel plans."""

import json

from tasktap.schemas.source_plans import SyntheticWorkload
from tasktap.sources.planner import plan_source
from tasktap.sources.synthetic.capture_writer import write_synthetic_capture


def test_capture_channels_share_one_read_and_have_their_collector_end_time(tmp_path):
    path = write_synthetic_capture(tmp_path, SyntheticWorkload(devices=2, tasks=10))
    for device, end_us in enumerate((1_000, 2_000)):
        end_info = json.dumps({"collectionTimeEnd": str(end_us)})
        (path / f"device_{device}/end_info.{device}").write_text(end_info)
    plans = plan_source(str(path)).channels
    assert [plan.shared_read_channel_count for plan in plans] == [2, 2]
    assert [plan.capture_end_ns for plan in plans] == [1_000_000, 2_000_000]
    assert not any(plan.can_release_device or plan.needs_exclusive_device for plan in plans)
