"""An in-process writer and reader of a growing capture, which the test steps in simulated time."""

import contextlib
import shutil
from collections import defaultdict

from tasktap.schemas.process_messages import AttachChannel
from tasktap.schemas.settings import Settings
from tasktap.sources.planner import plan_source
from tasktap.sources.reader_factory import create_channel_discovery
from tasktap.workers.assembler.channel_assembler import ChannelAssembler
from tasktap.workers.producer import ChannelProducer

from support.captures import get_slice_number
from support.pipeline_harness import PublishedEventList, assert_ledgers_balanced, create_test_channel

_STEPS_PER_SECOND = 10
_DISCOVERY_ADVANCE_NS = 100 * 10**9  # Longer than any interval between two directory walks.


class FakeClock:
    """A replacement for `time.monotonic_ns` that returns `ns`."""

    def __init__(self):
        self.ns = 10**12

    def __call__(self):
        return self.ns


class IncrementalCaptureWriter:
    """Imitates the collector, by copying a finished capture to `path` a fraction of each series at a time."""

    def __init__(self, finished_path, output_directory):
        self.source_capture = next(finished_path.rglob("host")).parent
        self.path = output_directory / "growing" / "PROF_1"
        ignore = shutil.ignore_patterns("*.slice_*", "end_info*")
        shutil.copytree(self.source_capture, self.path, ignore=ignore, copy_function=shutil.copyfile)
        for directory in (self.path, *self.path.rglob("*/")):
            directory.chmod(0o755)  # The shared captures are read-only.
        self.slices_by_series = defaultdict(list)
        self._copied_bytes = defaultdict(int)
        slice_paths = [path for path in self.source_capture.rglob("*.slice_*") if path.suffix != ".done"]
        for path in sorted(slice_paths, key=get_slice_number):
            self.slices_by_series[path.stem].append(path)

    def get_target_path(self, source_path):
        return self.path / source_path.relative_to(self.source_capture)

    def write(self, fraction, *include, exclude=()):
        """Copy up to `fraction` of each series. `include` and `exclude` are substrings of series names."""
        for series_name, paths in self.slices_by_series.items():
            is_included = not include or any(substring in series_name for substring in include)
            if is_included and not any(substring in series_name for substring in exclude):
                self._copy_series_prefix(paths, fraction)

    def write_done_files(self):
        self._copy_matching_files("*.done")

    def write_end_info(self):
        self._copy_matching_files("end_info*")

    def _copy_series_prefix(self, paths, fraction):
        sizes_bytes = [path.stat().st_size for path in paths]
        remaining_bytes = int(fraction * sum(sizes_bytes))
        for path, size_bytes in zip(paths, sizes_bytes, strict=True):
            start = self._copied_bytes[path]
            end = min(size_bytes, remaining_bytes)
            if end > start:
                with self.get_target_path(path).open("ab") as file:
                    file.write(path.read_bytes()[start:end])
                self._copied_bytes[path] = end
            remaining_bytes -= size_bytes

    def _copy_matching_files(self, pattern):
        for path in self.source_capture.rglob(pattern):
            shutil.copyfile(path, self.get_target_path(path))


def open_follow_discovery(path):
    return create_channel_discovery(plan_source(str(path), follow=True).discovery_spec)


def discover_channel_plans(discovery, clock):
    """Advance `clock` until a walk is due, and return the plans of the channels that the walk finds."""
    clock.ns += _DISCOVERY_ADVANCE_NS
    return [discovered.plan for discovered in discovery.discover_channels()]


class FollowHarness(contextlib.ExitStack):
    """The producer and assembler for the only device of the growing capture at `path`."""

    def __init__(self, path, clock):
        super().__init__()
        (plan,) = discover_channel_plans(open_follow_discovery(path), clock)
        self.clock = clock
        self.published_events = PublishedEventList()
        self._channel = self.enter_context(create_test_channel())
        self._attach_command = AttachChannel(
            identity=self._channel.identity,
            capacity=self._channel.capacity,
            plan=plan,
            opened_ns=0,
            opened_wall_ns=0,
        )
        self.assembler = ChannelAssembler(self._channel, self.published_events.add_message)
        self.restart_producer()

    def restart_producer(self):
        self.producer = ChannelProducer(self._channel, self._attach_command, Settings())

    def run_for(self, seconds):
        for _ in range(round(_STEPS_PER_SECOND * seconds)):
            self.clock.ns += 10**9 // _STEPS_PER_SECOND
            while not self.producer.is_closed and self.producer.run_step():
                self._drain_ring()
            self._drain_ring()

    def run_to_end(self, seconds=7):
        """Run for `seconds`, assert that the channel closed with balanced ledgers, and return its events."""
        self.run_for(seconds)
        assert self.assembler.is_closed
        assert_ledgers_balanced(self.published_events[-1].ledgers)
        return self.published_events

    def _drain_ring(self):
        if self.producer.is_closed:
            self.assembler.seal_ring(None)
        while self.assembler.run_step():
            pass
