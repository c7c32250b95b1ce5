"""A capture's `Job` identifies its host, which distinguishes equal device numbers of different hosts."""

import json

import pytest

from tasktap import Job
from tasktap.sources.planner import plan_source
from tasktap.sources.reader_factory import create_channel_discovery

from support.captures import CaptureBuilder, get_shared_capture_path


@pytest.mark.parametrize(
    ("info_fields", "expected_host"),
    [
        ({"hostname": "node-7"}, "node-7"),
        ({"hostname": "n" * 100_000}, "n" * 255),
        ({}, None),
        ({"hostname": ""}, None),
        ({"hostname": "NA"}, None),
        ({"hostname": "localhost.localdomain"}, None),
        ({"hostname": ["node-7"]}, None),
    ],
    ids=["name", "long", "absent", "empty", "placeholder", "default", "not a string"],
)
def test_job_has_the_recorded_host_or_a_local_device_number(tmp_path, info_fields, expected_host):
    capture = CaptureBuilder()
    capture.add_task_records(1, 0, 10)
    path = capture.write(tmp_path)
    info_path = path / "device_0" / "info.json.0"
    info_path.write_text(
        json.dumps(json.loads(info_path.read_text()) | {"pid": "42", "rank_id": 8} | info_fields)
    )
    expected_job = Job(pid=42, rank=8, host=expected_host, has_local_device_number=expected_host is None)

    assert [plan.job for plan in plan_source(str(path)).channels] == [expected_job]
    discovery = create_channel_discovery(plan_source(str(path), follow=True).discovery_spec)
    assert [channel.plan.job for channel in discovery.discover_channels()] == [expected_job]


def test_job_of_real_capture_has_its_host():
    jobs = [plan.job for plan in plan_source(str(get_shared_capture_path("ascend"))).channels]
    assert {(job.host, job.has_local_device_number) for job in jobs} == {("host-a", False)}
