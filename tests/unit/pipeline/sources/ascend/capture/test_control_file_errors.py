"""Errors for the missing or invalid control files of an Ascend capture."""

import pytest

from tasktap import TasktapError
from tasktap.sources.planner import plan_source

from support.captures import CaptureBuilder

CONTROL_FILES = ("info.json.0", "start_info.0", "sample.json", "host_start.log.0", "dev_start.log.0")


def write_capture(directory, **options):
    capture = CaptureBuilder(**options)
    capture.add_task_records(1, 1, 0)
    return capture.write(directory)


@pytest.mark.parametrize("name", CONTROL_FILES)
def test_plan_source_with_missing_control_file_names_it(tmp_path, name):
    (write_capture(tmp_path) / "device_0" / name).unlink()
    with pytest.raises(TasktapError, match=f"{name}: this control file is missing"):
        plan_source(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("info.json.0", b"", "not a UTF-8 JSON object"),
        ("info.json.0", "{}".encode("utf-16"), "not a UTF-8 JSON object"),
        ("info.json.0", b"{}", "platform_version is missing"),
        ("info.json.0", b'{"platform_version": "2"}', "unknown chip 2; platform_version must be"),
        ("info.json.0", b'{"platform_version": "5", "DeviceInfo": []}', "hwts_frequency is missing"),
        ("sample.json", b"[]", "not a UTF-8 JSON object"),
        ("dev_start.log.0", b"cntvct: soon", "cntvct is 'soon', which is not a valid number"),
        ("host_start.log.0", b"", "clock_monotonic_raw is missing"),
    ],
)
def test_plan_source_with_invalid_control_file_names_the_cause(tmp_path, name, content, cause):
    (write_capture(tmp_path) / "device_0" / name).write_bytes(content)
    with pytest.raises(TasktapError, match=f"{name}: .*{cause}"):
        plan_source(str(tmp_path))


@pytest.mark.parametrize("megahertz", ["0", "-50", "nan", "inf", "", "49,9"])
def test_plan_source_with_invalid_frequency_raises(tmp_path, megahertz):
    with pytest.raises(TasktapError, match=f"hwts_frequency is '{megahertz}'"):
        plan_source(str(write_capture(tmp_path, frequency_mhz=megahertz)))
