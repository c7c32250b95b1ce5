"""Removes a range of records from a device log, and compares the rows with the complete capture's."""

import gzip
import random
import shutil
from typing import NamedTuple

from support.captures import RECORD_BYTES, CaptureBuilder, get_shared_capture_path, get_slice_number
from support.pipeline_harness import read_in_steps


class RecordRemovalResult(NamedTuple):
    false_rows: set  # Rows with status `ok` that the complete capture does not have.
    lost_row_count: int  # The complete capture's `ok` rows that are no longer `ok`.
    gaps: list


def make_random_restart_predicate(probability=0.5, seed=0):
    """Return a seeded `should_restart` for `read_in_steps`."""
    rng = random.Random(seed)
    return lambda: rng.random() < probability


def get_ok_rows(events):
    rows = set()
    for task in events.tasks:
        for row in (task, *task.subtasks):
            if row.status == "ok":
                subtask = None if row is task else row.subtask
                rows.add((task.stream, task.task, subtask, row.start_ns, row.end_ns, task.name, task.kernel))
    return rows


def read_real_hwts_log():
    return gzip.decompress((get_shared_capture_path("ascend-hwts") / "hwts.log.gz").read_bytes())


def write_hwts_capture(output_directory, slice_bytes=1 << 21):
    """Write a 910A capture whose only records are those of the real HWTS log."""
    capture = CaptureBuilder(chip=1, frequency_mhz="100")
    capture.device_logs[1] = [read_real_hwts_log()]
    return capture.write(output_directory, slice_bytes)


class RecordRemovalCapture:
    """A copy of a one-device capture, with its device log in one slice that has no `.done` file."""

    def __init__(self, source_path, output_directory):
        self.path = shutil.copytree(source_path, output_directory / "edited", copy_function=shutil.copyfile)
        log_paths = [*self.path.rglob("stars_soc.data.*"), *self.path.rglob("hwts.data.*")]
        slice_paths = [path for path in log_paths if path.suffix.startswith(".slice_")]
        slice_paths.sort(key=get_slice_number)
        self.log = b"".join(path.read_bytes() for path in slice_paths)
        self.record_count = len(self.log) // RECORD_BYTES
        self._log_path = slice_paths[0]
        self._log_path.parent.chmod(0o755)  # The shared captures are read-only.
        for path in log_paths:
            path.unlink()
        self._log_path.write_bytes(self.log)
        events = read_in_steps(self.path)
        self.baseline_gaps = events.gaps
        self._baseline_rows = get_ok_rows(events)

    def write_without_records(self, start_index, record_count):
        start = start_index * RECORD_BYTES
        end = start + record_count * RECORD_BYTES
        self._log_path.write_bytes(self.log[:start] + self.log[end:])

    def read_without_records(self, start_index, record_count, should_restart=lambda: False):
        self.write_without_records(start_index, record_count)
        return self.compare_rows(read_in_steps(self.path, should_restart))

    def compare_rows(self, events):
        rows = get_ok_rows(events)
        return RecordRemovalResult(
            false_rows=rows - self._baseline_rows,
            lost_row_count=len(self._baseline_rows - rows),
            gaps=events.gaps,
        )
