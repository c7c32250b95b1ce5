"""The live synthetic source, which passes generated blocks through the capture decoder in real time."""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from tasktap.schemas.source_plans import AscendCapturePlan, SyntheticWorkload
from tasktap.shm.record_writer import RecordWriter
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.capture.reader import AscendLogReader
from tasktap.sources.ascend.dictionary import CaptureDictionary, build_dictionary
from tasktap.sources.ascend.record_series import RecordChunk, RecordSeries, SeriesLossLog
from tasktap.sources.base import FillResult, SourceLoss
from tasktap.sources.kernel_classifier import KernelClassifier
from tasktap.sources.synthetic import dictionaries, generator
from tasktap.sources.synthetic.options import count_device_records, count_tasks_per_device

# Like a real device, a synthetic one buffers a limited amount of its log for a reader that is behind.
DEVICE_BUFFER_DURATION_NS = 2 * 10**9
_BLOCK_INDEX_PAST_END = 2**62

type _BlockFunction = Callable[[int], generator.RecordArray | None]


class _GeneratedSeries:
    """A record series whose positions are block indexes."""

    def __init__(self, generate_block: _BlockFunction) -> None:
        self._generate_block = generate_block

    def read(self, position: int) -> RecordChunk | None:
        records = self._generate_block(position)
        return None if records is None else RecordChunk(records, position + 1)


class SyntheticReader(AscendLogReader):
    def __init__(
        self,
        workload: SyntheticWorkload,
        device: int,
        wall_ns: int,
        saved_state: Sequence[bytes] | None,
        classifier: KernelClassifier,
    ) -> None:
        self._workload = workload
        self._origin_ns = wall_ns
        self._generator = generator.create_workload_generator(workload, device)
        device_log_format = formats.get_device_log_format(device, generator.SYNTHETIC_CHIP_ID)
        # The flip log is omitted: it may be endless, so it cannot be read ahead, and the task ids already
        # reveal every wraparound.
        block_function_by_format = {
            device_log_format: self._generator.generate_device_log,
            formats.AGING_TRACK_SERIES: self._generator.generate_aging_tracks,
            formats.PERSISTENT_TRACK_SERIES: self._generator.generate_persistent_tracks,
            formats.API_EVENT_SERIES[0]: self._generator.generate_launch_spans,
        }

        def open_series(series_format: formats.SeriesFormat, _: SeriesLossLog) -> RecordSeries:
            generate_block = block_function_by_format.get(series_format, lambda block_index: None)
            return _GeneratedSeries(functools.partial(self._generate_timed_block, generate_block))

        plan = AscendCapturePlan(
            device_data_directory=b"",
            host_data_directory=b"",
            device=device,
            chip=generator.SYNTHETIC_CHIP_ID,
            clock=generator.make_capture_clock(wall_ns),
            expand_ids=True,
            has_node_names=False,
            origin_ns=wall_ns,
        )
        # All channels share the dictionary, except for `ring_ids`, which is specific to one ring.
        dictionary = _build_shared_dictionary(workload, classifier)
        names = dictionary.names._replace(ring_ids=np.zeros_like(dictionary.names.ring_ids))
        super().__init__(plan, dictionary._replace(names=names), open_series, saved_state)

    def get_idle_until_ns(self) -> int:
        return self.last_record_time_ns - self._origin_ns

    def fill_ring(self, writer: RecordWriter, elapsed_ns: int | None, losses: list[SourceLoss]) -> FillResult:
        if elapsed_ns is None:
            return super().fill_ring(writer, elapsed_ns, losses)
        lag_ns = elapsed_ns - max(self.last_record_time_ns - self._origin_ns, 0)
        if lag_ns > DEVICE_BUFFER_DURATION_NS:
            self._simulate_buffer_overflow(writer, elapsed_ns, losses)
        result = super().fill_ring(writer, elapsed_ns, losses)
        if result == FillResult.DONE and self._generator.has_injected_hang:
            # A hung device has no more records, but its channel stays open until the workload's end.
            task_count = count_tasks_per_device(self._workload)
            if task_count is None or elapsed_ns < self._generator.get_duration_seconds(task_count) * 1e9:
                return FillResult.NOT_DUE
        return result

    def _simulate_buffer_overflow(
        self, writer: RecordWriter, elapsed_ns: int, losses: list[SourceLoss]
    ) -> None:
        """Skip to half a buffer before `elapsed_ns`, and report the skipped records as lost."""
        block_index = self._generator.get_block_index((elapsed_ns - DEVICE_BUFFER_DURATION_NS / 2) / 1e9)
        if self._generator.has_injected_hang:
            # The last block is never skipped, because it has fewer records than its task count implies.
            last_task_index = self._generator.count_tasks_before_block(_BLOCK_INDEX_PAST_END) - 1
            block_index = min(block_index, last_task_index // self._generator.tasks_per_block)
        task_count = self._generator.count_tasks_before_block(block_index)
        ledger = self.get_ledger()
        lost_count = count_device_records(self._workload, task_count) - ledger.in_ + ledger.pending
        if lost_count > 0:
            self.skip_to_position(writer, block_index, lost_count)
            reason = "the device's buffer overflowed"
            losses.append(SourceLoss(reason=reason, count=lost_count, unit="records", lower_bound=False))

    def _generate_timed_block(
        self, generate_block: _BlockFunction, block_index: int
    ) -> generator.RecordArray | None:
        start_cpu_ns = time.thread_time_ns()
        records = generate_block(block_index)
        self.generator_cpu_ns += time.thread_time_ns() - start_cpu_ns
        return records


@functools.lru_cache(maxsize=1)
def _build_shared_dictionary(workload: SyntheticWorkload, classifier: KernelClassifier) -> CaptureDictionary:
    return build_dictionary(
        dictionaries.generate_hash_dictionary(workload),
        dictionaries.generate_type_dictionary(),
        has_wide_ids=False,
        classifier=classifier,
    )
