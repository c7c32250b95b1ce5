"""The decoder's handling of lost and unknown device records."""

from support.captures import TASK_BEGIN, TASK_END, CaptureBuilder
from support.pipeline_harness import read_in_steps

PERIODIC_SAMPLE_FUNCTION = 24


def test_decoder_after_lost_end_does_not_join_two_replays(tmp_path):
    capture = CaptureBuilder()
    capture.add_launch(1, 0, 0, "a", is_persistent=True)
    for replay in range(3):
        capture.add_task_records(1, 0, 100 * replay)
    del capture.device_logs[0][1:3]
    tasks = read_in_steps(capture.write(tmp_path)).tasks
    assert [task.name for task in tasks] == ["a"] * 3
    assert [task.status for task in tasks] == ["unfinished", "no_start", "ok"]


def test_decoder_counts_other_functions_as_filtered(tmp_path):
    capture = CaptureBuilder()
    capture.add_device_record(TASK_BEGIN, 1, 1, 0)
    capture.add_device_record(PERIODIC_SAMPLE_FUNCTION, 1, 1, 1)
    capture.add_device_record(TASK_END, 1, 1, 2, hardware_type=11)
    events = read_in_steps(capture.write(tmp_path))
    assert [task.status for task in events.tasks] == ["ok"]
    assert events.gaps == []
    assert events[-1].ledgers[0].filtered == 1
