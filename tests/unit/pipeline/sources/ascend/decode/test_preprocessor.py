"""The conversion of device ticks to Unix time, and of the older chips' HWTS records."""

import json
import random
from fractions import Fraction

import pytest

from support.captures import HWTS_CHIPS, SYNC_WALL_TIME_NS, TASK_BEGIN, TASK_END, TICKS_PER_US, CaptureBuilder
from support.pipeline_harness import read_in_steps

HWTS_SDMA_TYPE = 9
HWTS_IGNORED_FUNCTION = 2
HWTS_STREAM_FLAG_BITS = 0x3800  # These lie above the 11 bits of the stream id.


@pytest.mark.parametrize("frequency_mhz", ["50", "49.999001", "47.999001", "1000", "3.000001"])
def test_time_conversion_over_months_is_exact(tmp_path, frequency_mhz):
    capture = CaptureBuilder(frequency_mhz=frequency_mhz)
    rng = random.Random(1)
    times_us = sorted(rng.randrange(-(10**6), 10 ** rng.randint(3, 13)) for _ in range(500))
    for task, time_us in enumerate(times_us):
        capture.add_device_record(TASK_BEGIN, 1, task, time_us)
    expected_times_ns = [
        SYNC_WALL_TIME_NS + time_us * TICKS_PER_US * 1000 // Fraction(frequency_mhz) for time_us in times_us
    ]
    assert sorted(task.start_ns for task in read_in_steps(capture.write(tmp_path)).tasks) == expected_times_ns


@pytest.mark.parametrize("chip", HWTS_CHIPS)
@pytest.mark.parametrize(
    "file_name", ["hwts.data.0.slice_0", "hwts.log.data.45.0.0", "hwts.log.data.45.dev.tag.0.slice_0"]
)
def test_hwts_task_has_its_launch_name_or_else_the_hardware_type(tmp_path, chip, file_name):
    capture = CaptureBuilder(chip=chip)
    capture.add_launch(5, 40_000, 0, "named")
    capture.add_task_records(5 + HWTS_STREAM_FLAG_BITS, 40_000, 10)
    capture.add_device_record(HWTS_IGNORED_FUNCTION, 5, 7, 20)
    for function in (TASK_BEGIN, TASK_END, TASK_BEGIN, TASK_END):
        capture.add_device_record(function, 6, 1, 30, hardware_type=HWTS_SDMA_TYPE)
    del capture.device_logs[0][3:5]
    device_directory = capture.write(tmp_path) / "device_0"
    (device_directory / "data" / "hwts.data.0.slice_0").rename(device_directory / "data" / file_name)
    info_path = device_directory / "info.json.0"
    info_path.write_text(json.dumps(json.loads(info_path.read_text()) | {"CPU": [{"Id": 0}]}))

    events = read_in_steps(device_directory)
    assert [(task.stream, task.task, task.name, task.type, task.duration_ns) for task in events.tasks] == [
        (5, 40_000, "named", "KERNEL_AIVEC", 9000),
        (6, 1, "", "Other" if chip == 1 else "SDMA_SQE", 0),
    ]
    assert [gap.count for gap in events.gaps] == [2]
    assert events[-1].ledgers[0].filtered == 1
