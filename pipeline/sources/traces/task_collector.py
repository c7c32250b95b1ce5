"""Collects the device tasks of one trace into columns, from which entries are built in order of end time."""

import itertools
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_NAMES, NO_VALUE, list_masked_attributes
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import Job
from tasktap.schemas.feed import FEED_ENTRY_DTYPE, EntryType
from tasktap.schemas.wire import NO_TIME, Kind
from tasktap.sources.kernel_classifier import KernelClassifier
from tasktap.sources.traces.collectives import (
    POINT_TO_POINT_OPERATIONS,
    DistributedInfo,
    TaskDescriptor,
    get_descriptor_keys,
    parse_count,
)
from tasktap.sources.traces.columns import (
    INVALID_INTEGER,
    TraceColumn,
    ValueInterner,
    convert_to_counts,
    convert_to_dimensions,
    convert_to_ids,
    convert_to_integers,
    convert_to_nanoseconds,
    look_up_unique_keys,
    parse_base_time_ns,
)
from tasktap.sources.traces.events import (
    IGNORED_PHASES,
    LAUNCH_CATEGORIES,
    MTIA_CATEGORY,
    MTIA_SYNC_CATEGORY,
    OPERATOR_CATEGORIES,
    TASK_TYPE_BY_CATEGORY,
    TraceEvent,
)
from tasktap.sources.traces.launch_times import ApiCallTable
from tasktap.sources.traces.merged_processes import MergedProcessTable
from tasktap.sources.traces.parser import TraceParser
from tasktap.util.text import sanitize_text

MAX_TRACE_TASKS = 1 << 25  # The same limit applies to operators.
MAX_TRACE_DEVICES = 1024
_BATCH_EVENT_COUNT = 4096
_MAX_WINDOWS_PER_BATCH = 64  # Each event holds a reference to the text of its window.
_CHUNK_TASK_COUNT = 1 << 16
_MAX_HOST_CHARACTERS = 255
_MAX_TIME_NS = 2**63 - 1
_CLAMPED_TIME_DISTANCE_NS = 3600 * 10**9
_HOST_CATEGORIES = OPERATOR_CATEGORIES | LAUNCH_CATEGORIES
_SELECTED_CATEGORIES = frozenset({*TASK_TYPE_BY_CATEGORY, *_HOST_CATEGORIES})
_UNINFORMATIVE_OPERATOR = "record_param_comms"
_NON_TASK_PHASES = IGNORED_PHASES | {"M"}
_KIND_BY_TASK_TYPE = {"kernel": Kind.COMPUTE, "memcpy": Kind.COPY, "memset": Kind.COPY, "event": Kind.SYNC}


class ParsedTrace(NamedTuple):
    jobs: list[Job]  # Indexed by process number.
    names: list[str]
    columns: dict[str, TraceColumn]  # The fields of an entry.
    attribute_columns: dict[str, TraceColumn]  # The column attributes that at least one task has.
    channel_keys: TraceColumn  # For each task, process number * MAX_TRACE_DEVICES + device.
    base_ns: int
    lost_task_count: int
    has_unidentified_text: bool

    @property
    def attribute_mask(self) -> int:
        return sum(1 << COLUMN_ATTRIBUTE_NAMES.index(name) for name in self.attribute_columns)

    def split_channels(self) -> Iterator[tuple[int, int, TraceColumn]]:
        """Yield each process number and device, with the indexes of its tasks in order of end time."""
        keys, counts = np.unique(self.channel_keys, return_counts=True)
        order = np.argsort(self.channel_keys, kind="stable")
        for key, indexes in zip(keys.tolist(), np.split(order, counts.cumsum()[:-1]), strict=True):
            indexes[:] = indexes[np.argsort(self.columns["end_ns"][indexes], kind="stable")]
            yield key // MAX_TRACE_DEVICES, key % MAX_TRACE_DEVICES, indexes

    def iter_entry_chunks(self, indexes: TraceColumn) -> Iterator[TraceColumn]:
        for start in range(0, len(indexes), _CHUNK_TASK_COUNT):
            chunk_indexes = indexes[start : start + _CHUNK_TASK_COUNT]
            entries = np.zeros(len(chunk_indexes), FEED_ENTRY_DTYPE)
            entries["entry_type"] = EntryType.COMPLETE_TASK
            for field, column in self.columns.items():
                entries[field] = column[chunk_indexes]
            yield entries

    def iter_attribute_chunks(self, indexes: TraceColumn) -> Iterator[TraceColumn]:
        """Yield the attribute values of the tasks at `indexes`, in the layout that `write_entries` reads."""
        columns = [self.attribute_columns[name] for name in list_masked_attributes(self.attribute_mask)]
        if not columns:
            return
        for start in range(0, len(indexes), _CHUNK_TASK_COUNT):
            chunk_indexes = indexes[start : start + _CHUNK_TASK_COUNT]
            yield np.stack([column[chunk_indexes] for column in columns], axis=1).ravel()


def collect_trace_tasks(trace_parser: TraceParser, classifier: KernelClassifier) -> ParsedTrace | None:
    """Read all events from `trace_parser`. Return None if the trace has no device tasks."""
    collector = _TaskCollector()
    batch: list[TraceEvent] = []
    for window_count, window_events in enumerate(trace_parser.iter_event_windows(), 1):
        collector.find_pid(window_events)
        batch += [event for event in window_events if event.cat in _SELECTED_CATEGORIES]
        if len(batch) >= _BATCH_EVENT_COUNT or window_count % _MAX_WINDOWS_PER_BATCH == 0:
            collector.add_events(batch)
            batch = []
    collector.add_events(batch)
    return collector.build_trace(trace_parser, classifier)


def _fill_invalid_values(column: TraceColumn, tasks: list[TraceEvent], field: str) -> None:
    """Replace each INVALID_INTEGER in `column` with that task's `field`."""
    indexes = np.flatnonzero(column == INVALID_INTEGER)
    if len(indexes):
        get_field = attrgetter(field)
        column[indexes] = convert_to_integers([get_field(tasks[index]) for index in indexes.tolist()])


def _count_tasks_with_invalid_phase(events: list[TraceEvent]) -> int:
    return sum(
        1
        for event in events
        if event.ph != "X" and event.cat in TASK_TYPE_BY_CATEGORY and event.ph not in _NON_TASK_PHASES
    )


def _convert_mtia_task(task: TraceEvent) -> None:
    """Set the category of `task` from its name, because MTIA has one category for all device events."""
    if task.name == "dma_request":
        task.cat = "gpu_memcpy"
        task.args = replace(task.args, bytes=task.args.size)
    elif task.name in ("event_record", "event_wait"):
        task.cat = MTIA_SYNC_CATEGORY


class _TaskCollector:
    def __init__(self) -> None:
        self._pid: int | None = None
        self._processes = MergedProcessTable()
        self._api_calls = ApiCallTable()
        self._names = ValueInterner({"": 0})
        self._descriptor_keys = ValueInterner()
        self._column_chunks: dict[str, list[TraceColumn]] = {}
        self._task_count = 0
        self._operator_count = 0
        self._lost_task_count = 0

    def find_pid(self, events: list[TraceEvent]) -> None:
        """Store the pid of the profiled process, from the first host event of the trace."""
        if self._pid is not None:
            return
        for event in events:
            if event.cat in _HOST_CATEGORIES or (event.ph == "M" and event.args.labels == "CPU"):
                self._pid = parse_count(event.pid)
                return

    def add_events(self, events: list[TraceEvent]) -> None:
        tasks = [event for event in events if event.cat in TASK_TYPE_BY_CATEGORY and event.ph == "X"]
        if tasks:
            self._add_tasks(tasks)
        # The length comparisons avoid further passes over a batch that is fully accounted for.
        if len(tasks) < len(events):
            operators = [
                event
                for event in events
                if event.cat in OPERATOR_CATEGORIES and event.name != _UNINFORMATIVE_OPERATOR
            ]
            self._add_operators(operators)
            calls = [event for event in events if event.cat in LAUNCH_CATEGORIES]
            if calls:
                self._api_calls.add_calls(
                    calls, self._processes.extract_process_numbers(calls, is_host=False)
                )
            if len(tasks) + len(operators) + len(calls) < len(events):
                self._lost_task_count += _count_tasks_with_invalid_phase(events)
        if max(self._task_count, self._operator_count) > MAX_TRACE_TASKS:
            raise TasktapError(f"a trace may have at most {MAX_TRACE_TASKS:,} tasks, and as many operators")

    def _add_operators(self, operators: list[TraceEvent]) -> None:
        if not operators:
            return
        self._operator_count += len(operators)
        self._append_columns(
            operator_process=self._processes.extract_process_numbers(operators, is_host=True),
            operator_id=convert_to_ids([operator.args.external_id for operator in operators]),
            operator=self._names.intern_values([operator.name for operator in operators]),
        )

    def _add_tasks(self, tasks: list[TraceEvent]) -> None:
        processes = self._processes.extract_process_numbers(tasks, is_host=False)
        devices = convert_to_integers([task.args.device for task in tasks])
        streams = convert_to_integers([task.args.stream for task in tasks])
        # Peer copies, MTIA and early ROCm traces lack these arguments.
        _fill_invalid_values(devices, tasks, "args.peer_copy_device")
        _fill_invalid_values(devices, tasks, "pid")
        _fill_invalid_values(streams, tasks, "tid")
        is_valid = (devices >= 0) & (devices < MAX_TRACE_DEVICES) & (streams != INVALID_INTEGER)
        if not is_valid.all():
            self._lost_task_count += len(tasks) - int(is_valid.sum())
            tasks = list(itertools.compress(tasks, is_valid.tolist()))
            processes = processes[is_valid]
            devices = devices[is_valid]
            streams = streams[is_valid]
        if not tasks:
            return
        self._task_count += len(tasks)
        start_ns = convert_to_nanoseconds([task.ts for task in tasks])
        duration_ns = convert_to_nanoseconds([task.dur for task in tasks])
        # A task that the vendor's library did not time is written with zeroes.
        is_timed = (start_ns != NO_TIME) & (duration_ns >= 0) & (start_ns | duration_ns != 0)
        external_ids = convert_to_ids([task.args.external_id for task in tasks])
        if not external_ids.any():
            external_ids = convert_to_ids([task.args.old_external_id for task in tasks])
        descriptor_indexes = self._descriptor_keys.intern_values(get_descriptor_keys(tasks))
        if (MTIA_CATEGORY, None) in self._descriptor_keys:
            for task in tasks:
                if task.cat == MTIA_CATEGORY:
                    _convert_mtia_task(task)
            descriptor_indexes = self._descriptor_keys.intern_values(get_descriptor_keys(tasks))
        self._append_columns(
            start_ns=np.where(is_timed, start_ns, NO_TIME),
            end_ns=np.where(is_timed, start_ns + duration_ns, NO_TIME),
            process=processes,
            device=devices.astype(np.uint16),
            stream=streams.astype(np.uint32),
            task=convert_to_ids([task.args.correlation for task in tasks]),
            external_id=external_ids,
            kernel=self._names.intern_values([task.name for task in tasks]),
            descriptor=descriptor_indexes,
            sequence=convert_to_counts([task.args.sequence for task in tasks]),
            grid=convert_to_dimensions([task.args.grid for task in tasks]),
            block=convert_to_dimensions([task.args.block for task in tasks]),
        )

    def _append_columns(self, **columns: TraceColumn) -> None:
        for field, column in columns.items():
            self._column_chunks.setdefault(field, []).append(column)

    def _pop_column(self, field: str) -> TraceColumn:
        return np.concatenate(self._column_chunks.pop(field, [np.zeros(0, np.uint32)]))

    def _pop_attribute_column(self, name: str) -> TraceColumn | None:
        """Return the column of the attribute `name`, or None if no task has a value."""
        chunks = self._column_chunks.pop(name)
        return np.concatenate(chunks) if any(chunk.max() != NO_VALUE for chunk in chunks) else None

    def _build_attribute_columns(
        self, launch_ns: TraceColumn | None, collective_names: TraceColumn
    ) -> dict[str, TraceColumn]:
        sequences = self._pop_attribute_column("sequence")
        if sequences is not None:
            name_indexes = [self._names[name] for name in POINT_TO_POINT_OPERATIONS if name in self._names]
            sequences[np.isin(collective_names, name_indexes)] = NO_VALUE
        columns = {
            "launch_ns": launch_ns,
            "sequence": sequences,
            "grid": self._pop_attribute_column("grid"),
            "block": self._pop_attribute_column("block"),
        }
        return {name: column for name, column in columns.items() if column is not None}

    def build_trace(self, trace_parser: TraceParser, classifier: KernelClassifier) -> ParsedTrace | None:
        lost_task_count = self._lost_task_count + trace_parser.lost_task_count
        if not self._task_count:
            if lost_task_count or trace_parser.has_unidentified_text:
                raise TasktapError(
                    "no task is readable: each needs valid JSON, phase X, an integer stream "
                    f"and a device from 0 to {MAX_TRACE_DEVICES - 1}"
                )
            return None
        base_ns = parse_base_time_ns(trace_parser.get_metadata("baseTimeNanoseconds"))
        distributed_info = DistributedInfo(trace_parser.get_metadata("distributedInfo"))
        jobs = self._processes.build_jobs(
            self._build_job(trace_parser, distributed_info), distributed_info.world_size
        )

        columns = {
            field: self._pop_column(field) for field in ("stream", "task", "kernel", "start_ns", "end_ns")
        }
        _convert_to_unix_time(columns["start_ns"], columns["end_ns"], base_ns)
        processes = self._pop_column("process")
        launch_ns = self._api_calls.pop_launch_times(processes, columns["task"], base_ns)
        kernels = columns["kernel"]
        name_kinds = np.array([classifier.classify_kernel(name, "gpu") for name in self._names], np.uint8)
        operators = self._find_operators(processes, columns["task"])
        columns["type"], collectives, metadata_kinds = self._describe_tasks(processes, jobs, distributed_info)
        columns["kind"] = np.where(
            metadata_kinds == Kind.COMPUTE, name_kinds[kernels], metadata_kinds.astype(np.uint8)
        )
        columns["name"] = np.where(collectives, collectives, np.where(operators, operators, kernels))
        return ParsedTrace(
            jobs=jobs,
            names=list(self._names),
            columns=columns,
            attribute_columns=self._build_attribute_columns(launch_ns, collectives),
            channel_keys=processes.astype(np.uint32) * MAX_TRACE_DEVICES + self._pop_column("device"),
            base_ns=base_ns,
            lost_task_count=lost_task_count,
            has_unidentified_text=trace_parser.has_unidentified_text,
        )

    def _build_job(self, trace_parser: TraceParser, distributed_info: DistributedInfo) -> Job:
        host = trace_parser.get_metadata("host_name")
        host = sanitize_text(host, _MAX_HOST_CHARACTERS) if isinstance(host, str) and host else None
        return Job(pid=self._pid, rank=distributed_info.rank, host=host, has_local_device_number=True)

    def _describe_tasks(
        self, processes: TraceColumn, jobs: list[Job], distributed_info: DistributedInfo
    ) -> list[TraceColumn]:
        """Return three columns: the type, the collective's name, and the kind according to the metadata."""
        indexes = self._pop_column("descriptor")
        descriptors = list(itertools.starmap(TaskDescriptor, self._descriptor_keys))
        keys = list(range(len(descriptors)))
        if len(jobs) > 1:  # A collective's details depend on the rank that ran it.
            unique_keys, indexes = np.unique(
                processes.astype(np.int64) * len(descriptors) + indexes, return_inverse=True
            )
            keys = unique_keys.tolist()
        descriptor_columns = np.zeros((3, len(keys)), np.uint32)
        for index, key in enumerate(keys):
            descriptor = descriptors[key % len(descriptors)]
            rank = jobs[key // len(descriptors)].rank
            if descriptor.collective:
                kind = Kind.COMMUNICATION
            else:
                kind = _KIND_BY_TASK_TYPE[TASK_TYPE_BY_CATEGORY[descriptor.category]]
            type_index = self._names[distributed_info.encode_task_type(descriptor, rank)]
            collective_index = self._names[str(descriptor.collective or "")]
            descriptor_columns[:, index] = (type_index, collective_index, kind)
        return [column[indexes] for column in descriptor_columns]

    def _find_operators(self, processes: TraceColumn, correlations: TraceColumn) -> TraceColumn:
        """Return the name of the operator that launched each task, or 0."""
        task_ids = self._pop_column("external_id")
        operator_ids = self._pop_column("operator_id")
        names = np.where(operator_ids != 0, self._pop_column("operator"), 0)
        operator_processes = self._pop_column("operator_process")
        # In 2023 a task's external id only repeated its correlation, and matched operators by chance.
        if not len(operator_ids) or np.all((task_ids == correlations) | (task_ids == 0)):
            return np.zeros_like(correlations)
        if processes.any():
            task_ids = processes.astype(np.int64) << 32 | task_ids
            operator_ids = operator_processes.astype(np.int64) << 32 | operator_ids
        return look_up_unique_keys(operator_ids, names, task_ids, default=0)


def _convert_to_unix_time(start_ns: TraceColumn, end_ns: TraceColumn, base_ns: int) -> None:
    """Add `base_ns` in place. Kineto writes `ts` 0 for any time before its base, so that start is unknown."""
    is_zero = start_ns == 0
    if is_zero.any():
        next_start_ns = int(start_ns.min(where=start_ns > 0, initial=_MAX_TIME_NS))
        # With no base, 0 is a valid time unless the other tasks show that `ts` has a distant origin.
        if base_ns or _CLAMPED_TIME_DISTANCE_NS < next_start_ns < _MAX_TIME_NS:
            start_ns[is_zero] = NO_TIME
            end_ns[is_zero] = NO_TIME
    if int(end_ns.max()) + base_ns > _MAX_TIME_NS:
        raise TasktapError("a task's time is past the year 2262")
    for times in (start_ns, end_ns):
        np.add(times, base_ns, out=times, where=times != NO_TIME)
