"""A plain Python reference model of the assembler, and a driver that runs the real one on the same input."""

import itertools
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

import tasktap
from tasktap.schemas.attributes import COLUMN_ATTRIBUTES, pack_dimensions
from tasktap.schemas.records import MAX_RECORD_ATTRIBUTES, RECORD_DTYPE, RECORD_TEXT_BYTES, RecordOp
from tasktap.schemas.wire import KIND_NAMES
from tasktap.shm.ring import RingWriter
from tasktap.workers.assembler.channel_assembler import ChannelAssembler

from support.pipeline_harness import PublishedEventList, create_test_channel

# Copying records with their own dtype would go field by field, and its fields overlap.
RAW_RECORD_DTYPE = np.dtype(f"V{RECORD_DTYPE.itemsize}")
MAX_WEIGHT_BY_OP = {
    RecordOp.BEGIN: 10,
    RecordOp.END: 10,
    RecordOp.SUBTASK_BEGIN: 20,
    RecordOp.SUBTASK_END: 20,
    RecordOp.REGISTER: 10,
    RecordOp.REGISTER_PERSISTENT: 1,
    RecordOp.LOSS: 1,
    RecordOp.RESET_NAMES: 0.3,
}


class TaskKey(NamedTuple):
    stream: int
    task: int
    epoch: int


@dataclass(frozen=True, kw_only=True)
class TaskNames:
    stream: int
    name: str
    kernel: str
    type: str
    kind: int
    details: tasktap.Details = field(default_factory=tasktap.Details)  # Only column attributes.


class Operation(NamedTuple):
    """One record, with strings in place of name ids."""

    op: RecordOp
    key: TaskKey
    names: TaskNames
    time_ns: int = 0
    subtask: int = 0


@dataclass(kw_only=True)
class _OpenSubtask:
    subtask: int
    type: str
    start_ns: int | None = None
    end_ns: int | None = None


@dataclass(kw_only=True)
class _ModelOpenTask:
    names: TaskNames
    start_ns: int | None
    is_one_shot: bool
    was_open_at_loss: bool = False
    subtasks: list[_OpenSubtask] = field(default_factory=list)


class _AssemblerModel:
    def __init__(self):
        self.completed_tasks = []
        self.open_tasks = {}
        self._one_shot_registrations = defaultdict(deque)
        self._persistent_registrations = {}
        self._uncertain_keys = (
            set()
        )  # Keys that were registered or open at a loss, and have not opened since.

    def apply_operation(self, operation):
        match operation.op:
            case RecordOp.LOSS:
                self._uncertain_keys.update(self.open_tasks)
                self._uncertain_keys.update(
                    key for key, queue in self._one_shot_registrations.items() if queue
                )
                for task in self.open_tasks.values():
                    task.was_open_at_loss = True
            case RecordOp.REGISTER:
                self._one_shot_registrations[operation.key].append(operation.names)
            case RecordOp.REGISTER_PERSISTENT:
                self._persistent_registrations[operation.key] = operation.names
            case RecordOp.RESET_NAMES:
                pass
            case _:
                self._apply_device_record(operation)

    def complete_task(self, key, end_ns):
        task = self.open_tasks.pop(key)
        if not self._one_shot_registrations[key]:
            self._uncertain_keys.discard(key)
        subtasks = tuple(
            tasktap.Subtask(
                subtask=subtask.subtask,
                type=subtask.type,
                start_ns=subtask.start_ns,
                end_ns=subtask.end_ns,
                status=_get_status(subtask.start_ns, subtask.end_ns),
            )
            for subtask in task.subtasks
        )
        self.completed_tasks.append(
            tasktap.Task(
                device=0,
                stream=task.names.stream,
                task=key.task,
                name=task.names.name,
                kernel=task.names.kernel,
                type=task.names.type,
                start_ns=task.start_ns,
                end_ns=end_ns,
                status=_get_status(task.start_ns, end_ns),
                kind=KIND_NAMES[task.names.kind],
                subtasks=subtasks,
                details=task.names.details,
            )
        )

    def _apply_device_record(self, operation):
        key = operation.key
        if key in self.open_tasks and self._is_stale(self.open_tasks[key], operation):
            self.complete_task(key, None)
        if key not in self.open_tasks:
            self._open_task(operation)
        task = self.open_tasks[key]
        if operation.op == RecordOp.END:
            task.names = replace(task.names, type=task.names.type or operation.names.type)
            self.complete_task(key, operation.time_ns)
        elif operation.op != RecordOp.BEGIN:
            _add_subtask_record(task, operation)

    def _is_stale(self, task, operation):
        """Return whether `operation` belongs, or may belong, to a later execution than the open `task`."""
        if operation.op == RecordOp.BEGIN:
            return True
        if operation.op == RecordOp.END and task.start_ns is not None and operation.time_ns < task.start_ns:
            return True
        may_run_again = bool(self._one_shot_registrations[operation.key]) or not task.is_one_shot
        return task.was_open_at_loss and may_run_again

    def _open_task(self, operation):
        key = operation.key
        registrations = self._one_shot_registrations[key]
        if key in self._uncertain_keys and len(registrations) > 1:
            registrations.clear()
        self._uncertain_keys.discard(key)
        is_one_shot = bool(registrations)
        if is_one_shot:
            names = registrations.popleft()
        elif key in self._persistent_registrations:
            names = self._persistent_registrations[key]
        else:
            type_name = operation.names.type if operation.op in (RecordOp.BEGIN, RecordOp.END) else ""
            names = TaskNames(
                stream=key.stream, name="", kernel="", type=type_name, kind=operation.names.kind
            )
        start_ns = operation.time_ns if operation.op == RecordOp.BEGIN else None
        self.open_tasks[key] = _ModelOpenTask(names=names, start_ns=start_ns, is_one_shot=is_one_shot)


def _add_subtask_record(task, operation):
    new_subtask = _OpenSubtask(subtask=operation.subtask, type=operation.names.type)
    if operation.op == RecordOp.SUBTASK_BEGIN:
        new_subtask.start_ns = operation.time_ns
    else:
        latest = next(
            (subtask for subtask in reversed(task.subtasks) if subtask.subtask == operation.subtask), None
        )
        if latest and latest.end_ns is None and operation.time_ns >= latest.start_ns:
            latest.end_ns = operation.time_ns
            return
        new_subtask.end_ns = operation.time_ns
    task.subtasks.append(new_subtask)


def _get_status(start_ns, end_ns):
    if end_ns is None:
        return "unfinished"
    return "no_start" if start_ns is None else "ok"


def compute_expected_tasks(operations):
    """Return the tasks that `operations` complete, in order, followed by those that remain open."""
    model = _AssemblerModel()
    for operation in operations:
        model.apply_operation(operation)
    for key in list(model.open_tasks):
        model.complete_task(key, None)
    return model.completed_tasks


def _generate_random_details(rng, probability):
    values = {}
    for name, is_dimensions in COLUMN_ATTRIBUTES:
        if rng.random() < probability:
            dimensions = (rng.randrange(1, 2**32), rng.randrange(1, 2**16), rng.randrange(1, 2**16))
            values[name] = dimensions if is_dimensions else rng.randrange(2**63)
    return tasktap.Details(**values)


def _encode_details(details):
    """Yield the index and the int64 value of each column attribute that `details` has."""
    for index, (name, is_dimensions) in enumerate(COLUMN_ATTRIBUTES):
        if (value := getattr(details, name)) is not None:
            yield index, pack_dimensions(np.array([value]))[0] if is_dimensions else value


def generate_random_operations(rng, operation_count):
    """Return random operations on a few keys, so that every ordering occurs, including invalid ones."""
    keys = [
        TaskKey(stream=rng.randrange(3), task=rng.choice([0, 1, 256, 2**32 - 1]), epoch=rng.randrange(2))
        for _ in range(rng.randint(1, 12))
    ]
    ops = list(MAX_WEIGHT_BY_OP)
    weights = [rng.random() * max_weight for max_weight in MAX_WEIGHT_BY_OP.values()]
    attribute_probability = rng.choice([0, 0.05, 0.8])
    operations = []
    for index in range(operation_count):
        name, kernel = (rng.choice(["", "é" * rng.randrange(40) + str(rng.randrange(20))]) for _ in range(2))
        names = TaskNames(
            stream=rng.randrange(3),
            name=name,
            kernel=kernel,
            type=rng.choice("ABC"),
            kind=rng.randrange(len(KIND_NAMES)),
            details=_generate_random_details(rng, attribute_probability),
        )
        time_ns = 10 * index - rng.choice([0] * 20 + [10, 500])
        op = rng.choices(ops, weights)[0]
        operations.append(
            Operation(op=op, key=rng.choice(keys), names=names, time_ns=time_ns, subtask=rng.randrange(3))
        )
    return operations


def encode_operations(operations):
    """Return the ring records for `operations`, including the records that define their names."""
    records = []
    id_by_name = {"": 0}

    def append_record(op, **fields):
        record = np.zeros(1, RECORD_DTYPE)
        record["op"] = op
        for field_name, value in fields.items():
            record[field_name] = value
        records.append(record)

    def intern_name(name):
        if name not in id_by_name:
            id_by_name[name] = len(id_by_name)
            text = name.encode()
            for offset in range(0, len(text), RECORD_TEXT_BYTES):
                fragment = text[offset : offset + RECORD_TEXT_BYTES]
                op = RecordOp.NAME if offset + RECORD_TEXT_BYTES >= len(text) else RecordOp.TEXT
                append_record(
                    op, text=list(fragment.ljust(RECORD_TEXT_BYTES, b"\0")), text_bytes=len(fragment)
                )
        return id_by_name[name]

    for op, key, names, time_ns, subtask in operations:
        common_fields = key._asdict() | {"kind": names.kind}
        if op in (RecordOp.REGISTER, RecordOp.REGISTER_PERSISTENT):
            append_record(
                op,
                name=intern_name(names.name),
                kernel=intern_name(names.kernel),
                type=intern_name(names.type),
                display_stream=names.stream,
                **common_fields,
            )
            for pairs in itertools.batched(
                _encode_details(names.details), MAX_RECORD_ATTRIBUTES, strict=False
            ):
                append_record(RecordOp.ATTRIBUTES, attribute_count=len(pairs))
                for slot, (attribute_index, value) in enumerate(pairs):
                    records[-1]["attribute_indexes"][0, slot] = attribute_index
                    records[-1]["attribute_values"][0, slot] = value
        elif op == RecordOp.LOSS:
            append_record(op)
        elif op == RecordOp.RESET_NAMES:
            append_record(op)
            id_by_name = {"": 0}
        else:
            append_record(op, time_ns=time_ns, subtask=subtask, type=intern_name(names.type), **common_fields)
    return np.concatenate([record.view(RAW_RECORD_DTYPE) for record in records]).view(RECORD_DTYPE)


def make_unnamed_records(ops, task_ids):
    records = np.zeros(len(task_ids), RECORD_DTYPE)
    records["op"] = ops
    records["task"] = task_ids
    return records


def run_assembler(records, rng=None, ring_records=1 << 18, **assembler_options):
    """Pass `records` through a `ChannelAssembler`, check its ledger, and return what it published.

    With `rng`, the batch sizes are random, and the assembler is replaced at random steps, either after
    a checkpoint (a hand-over) or without one (a crash).
    """
    published_events = PublishedEventList()
    raw_records = records.view(RAW_RECORD_DTYPE)
    written_position = 0
    with create_test_channel(ring_records) as channel:
        ring = RingWriter(channel)
        assembler = ChannelAssembler(channel, published_events.add_message, **assembler_options)
        while not assembler.is_closed:
            batch_records = rng.randrange(30) if rng else ring_records
            end_position = min(len(records), ring.get_write_limit(), written_position + batch_records)
            ring_indexes = np.arange(written_position, end_position) % ring_records
            channel.records.view(RAW_RECORD_DTYPE)[ring_indexes] = raw_records[written_position:end_position]
            written_position = end_position
            ring.publish_records(written_position)
            if written_position == len(records):
                assembler.seal_ring(None)
            assembler.run_step()
            if rng and rng.random() < 0.1:
                if rng.random() < 0.5:
                    assembler.save_checkpoint()
                assembler = ChannelAssembler(channel, published_events.add_message, **assembler_options)
    ledger = published_events[-1].ledgers[-1]
    assert ledger.in_ == np.count_nonzero(records["op"] <= RecordOp.SUBTASK_END)
    assert (ledger.in_, ledger.pending) == (ledger.out + ledger.filtered + ledger.lost, 0)
    return published_events
