"""Discovery of the devices that appear under a followed directory."""

import shutil
import time

import pytest

from tasktap.schemas.source_plans import LiveCapturePlan, UnreadableChannelPlan
from tasktap.sources.planner import plan_source

from support.captures import make_operators_capture
from support.follow_harness import discover_channel_plans, open_follow_discovery

CONTROL_FILE_PREFIXES = ("info.json", "sample", "start_info", "dev_start", "host_start")


@pytest.fixture
def finished_capture(tmp_path):
    capture = make_operators_capture(1)
    capture.add_task_records(1, 1, 0, device=3)
    return capture.write(tmp_path / "finished")


@pytest.fixture
def followed_directory(tmp_path):
    directory = tmp_path / "followed"
    directory.mkdir()
    return directory


def test_discovery_reports_a_device_once_its_control_files_are_complete(
    finished_capture, followed_directory, fake_clock
):
    discovery = open_follow_discovery(followed_directory)
    plans = []
    for device_name in ("device_0", "device_3"):
        device_directory = followed_directory / "job" / "PROF_1" / device_name
        (device_directory / "data").mkdir(parents=True)
        for prefix in CONTROL_FILE_PREFIXES:
            source_path = next((finished_capture / device_name).glob(f"{prefix}*"))
            for end_index in (0, 10, -3, -1, None):
                assert discover_channel_plans(discovery, fake_clock) == []
                (device_directory / source_path.name).write_bytes(source_path.read_bytes()[:end_index])
        plans += discover_channel_plans(discovery, fake_clock)
    expected_clocks = [plan.reader.clock for plan in plan_source(str(finished_capture)).channels]
    assert [plan.reader.capture.clock for plan in plans] == expected_clocks
    assert [(plan.device, plan.is_live) for plan in plans] == [(0, True), (3, True)]
    assert discover_channel_plans(discovery, fake_clock) == []


def test_discovery_of_a_bulk_copy_queues_the_excess_and_reports_an_invalid_device_later(
    finished_capture, followed_directory, fake_clock, monkeypatch
):
    discovery = open_follow_discovery(followed_directory)
    for name in [*(f"copy_{index}" for index in range(40)), "invalid"]:
        shutil.copytree(finished_capture / "device_0", followed_directory / name / "device_0")
    (followed_directory / "invalid" / "device_0" / "sample.json").write_text("[")
    plans = discover_channel_plans(discovery, fake_clock)
    assert all(isinstance(plan.reader, LiveCapturePlan) for plan in plans)
    assert [plan.is_live for plan in plans] == [True] * 32 + [False] * 8

    get_real_time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: get_real_time_ns() + 6 * 10**9)
    (invalid_plan,) = discover_channel_plans(discovery, fake_clock)
    assert isinstance(invalid_plan.reader, UnreadableChannelPlan)
    assert "sample.json" in invalid_plan.reader.error
    assert discover_channel_plans(discovery, fake_clock) == []
    assert not discovery.is_exhausted
