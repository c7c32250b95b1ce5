"""Captures that planning refuses, because their tasks cannot be decoded."""

import pytest

from tasktap import TasktapError
from tasktap.schemas.source_plans import SyntheticWorkload
from tasktap.sources.synthetic.capture_writer import write_synthetic_capture

from support.captures import CaptureBuilder
from support.pipeline_harness import read_in_steps


def test_capture_with_lost_expand_spec_is_refused(tmp_path):
    path = write_synthetic_capture(tmp_path, SyntheticWorkload(tasks=10, subtasks=1))
    (path / "host/data/unaging.compact.expand_stream_spec.slice_0").unlink()
    with pytest.raises(TasktapError, match=r"expand_stream_spec\.slice_0: this file is missing"):
        read_in_steps(path)


def test_310_capture_without_hwts_log_is_refused(tmp_path):
    capture = CaptureBuilder(chip=0)
    capture.device_logs[0] = []
    capture.add_flip(1, 1, device_us=0)
    with pytest.raises(TasktapError, match="only in ts_track"):
        read_in_steps(capture.write(tmp_path))
