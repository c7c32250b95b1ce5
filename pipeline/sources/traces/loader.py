"""Parses traces into channel plans, and spools their tasks to a temporary file.

Only one trace is in memory at a time. For each trace, the spool file has the offsets of its names, then the
text of the names, then the entries and the attribute values of each channel.
"""

import contextlib
import hashlib
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from msgspec.structs import replace

from tasktap.schemas.errors import SourceNotFoundError, TasktapError
from tasktap.schemas.events import Job
from tasktap.schemas.limits import MAX_NAME_BYTES
from tasktap.schemas.source_plans import ChannelPlan, SkippedPath, SourcePlan, TraceDevicePlan
from tasktap.schemas.wire import NO_TIME
from tasktap.shm.memory import view_as_bytes
from tasktap.sources.kernel_classifier import KernelClassifier
from tasktap.sources.traces.decompression import read_decompressed_blocks
from tasktap.sources.traces.discovery import NO_GPU_TASKS_MESSAGE
from tasktap.sources.traces.parser import TraceParser
from tasktap.sources.traces.reconciliation import get_trace_device_plan
from tasktap.sources.traces.task_collector import ParsedTrace, collect_trace_tasks
from tasktap.util.text import sanitize_path

_MAX_PATH_BYTES = 500
_DEFAULT_FILE_NAME_PATTERN = re.compile(r"(?P<host>[A-Za-z0-9.-]+)_(?P<pid>[0-9]+)\.[0-9]+\.pt\.trace\.")


def load_traces(
    paths: list[Path],
    advance_progress: Callable[[float], None],
    classifier: KernelClassifier,
    skipped_paths: list[SkippedPath],
) -> SourcePlan | None:
    """Plan the traces in `paths`, or return None if none has tasks. Append the others to `skipped_paths`."""
    with contextlib.ExitStack() as error_cleanup:
        with _translate_spool_errors():
            spool_file = error_cleanup.enter_context(tempfile.TemporaryFile(prefix="tasktap-", buffering=0))
        name_counts = Counter(path.name for path in paths)
        channels: list[ChannelPlan] = []
        for path in paths:
            trace = _parse_trace_file(path, advance_progress, classifier)
            if isinstance(trace, SkippedPath):
                skipped_paths.append(trace)
                continue
            label = sanitize_path(path.name if name_counts[path.name] == 1 else path, _MAX_PATH_BYTES)
            with _translate_spool_errors():
                channels += _spool_trace(path, label, trace, spool_file)
            del trace  # Free its memory before the next trace is parsed.
        if not channels:
            return None
        error_cleanup.pop_all()
    return SourcePlan(
        channels=_assign_origins(channels), resource="gpu", resource_type="trace", attachment=spool_file
    )


@contextlib.contextmanager
def _translate_spool_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TasktapError(
            f"cannot write the tasks to a temporary file: {error.strerror}; set TMPDIR to another directory"
        ) from None


def _parse_trace_file(
    path: Path, advance_progress: Callable[[float], None], classifier: KernelClassifier
) -> ParsedTrace | SkippedPath:
    try:
        with path.open("rb") as file:
            trace = collect_trace_tasks(
                TraceParser(read_decompressed_blocks(file, advance_progress)), classifier
            )
    except OSError as error:
        return SkippedPath(path=str(path), cause=str(error.strerror), is_loss=True)
    except TasktapError as error:
        # PyTorch puts ".pt.trace." in the names of its traces.
        is_trace = not isinstance(error, SourceNotFoundError) or ".pt.trace." in path.name
        return SkippedPath(path=str(path), cause=str(error), is_loss=is_trace)
    return trace or SkippedPath(path=str(path), cause=NO_GPU_TASKS_MESSAGE, is_loss=False)


def _append_to_spool(
    spool_file: IO[bytes], buffers: Iterable[memoryview], digest: hashlib._Hash | None = None
) -> int:
    """Write `buffers`, add them to `digest` if there is one, and return the offset of the first."""
    offset = spool_file.tell()
    for buffer in buffers:
        if digest is not None:
            digest.update(buffer)
        while buffer:
            buffer = buffer[spool_file.write(buffer) :]
    return offset


def _spool_trace(path: Path, label: str, trace: ParsedTrace, spool_file: IO[bytes]) -> list[ChannelPlan]:
    # The extra byte lets the ring's writer detect whether truncation splits a UTF-8 character.
    names = [name.encode()[: MAX_NAME_BYTES + 1] for name in trace.names]
    name_buffers = [view_as_bytes(np.cumsum([0, *map(len, names)])), memoryview(b"".join(names))]
    names_digest = hashlib.sha1(usedforsecurity=False)
    names_offset = _append_to_spool(spool_file, name_buffers, names_digest)
    channels: list[ChannelPlan] = []
    for process, device, task_indexes in trace.split_channels():
        digest = names_digest.copy()
        entry_buffers = map(view_as_bytes, trace.iter_entry_chunks(task_indexes))
        entries_offset = _append_to_spool(spool_file, entry_buffers, digest)
        attribute_buffers = map(view_as_bytes, trace.iter_attribute_chunks(task_indexes))
        attributes_offset = _append_to_spool(spool_file, attribute_buffers)
        start_times_ns = trace.columns["start_ns"][task_indexes]
        last_ns = int(trace.columns["end_ns"][task_indexes[-1]])
        # The device of an unreadable task is unknown, so every channel after the first may have lost it.
        may_have_lost_tasks = trace.has_unidentified_text or bool(channels and trace.lost_task_count)
        reader = TraceDevicePlan(
            names_offset=names_offset,
            name_count=len(names),
            entries_offset=entries_offset,
            task_count=len(task_indexes),
            attributes_offset=attributes_offset,
            attribute_mask=trace.attribute_mask,
            lost_task_count=0 if channels else trace.lost_task_count,
            may_have_lost_tasks=may_have_lost_tasks,
            path=sanitize_path(path, _MAX_PATH_BYTES),
            digest=digest.digest(),
            is_merged=process > 0,
            base_ns=trace.base_ns,
            first_ns=int(start_times_ns.min(where=start_times_ns != NO_TIME, initial=last_ns)),
            last_ns=last_ns,
        )
        job = _infer_host(trace.jobs[process], path)
        channels.append(
            ChannelPlan(
                device=device,
                source=label,
                reader=reader,
                expected_record_count=2 * reader.task_count,
                job=job,
            )
        )
    return channels


def _infer_host(job: Job, path: Path) -> Job:
    """Older traces have no `host_name`, but `tensorboard_trace_handler` names a file for its host and pid."""
    match = _DEFAULT_FILE_NAME_PATTERN.match(path.name)
    if job.host is None and match and match["pid"] == str(job.pid):
        return replace(job, host=match["host"])
    return job


def _assign_origins(channels: list[ChannelPlan]) -> list[ChannelPlan]:
    """Set `origin_ns`, from which a paced replay counts.

    Traces that overlap in time share an origin, which preserves their offsets. Others start immediately.
    """
    time_range_by_path: dict[str, tuple[int, int]] = {}
    for reader in map(get_trace_device_plan, channels):
        if reader.last_ns != NO_TIME:
            first_ns, last_ns = time_range_by_path.get(reader.path, (reader.first_ns, reader.last_ns))
            time_range_by_path[reader.path] = min(first_ns, reader.first_ns), max(last_ns, reader.last_ns)
    origin_ns_by_path = {}
    origin_ns = NO_TIME
    end_ns = NO_TIME
    for path, (first_ns, last_ns) in sorted(time_range_by_path.items(), key=lambda item: item[1]):
        if first_ns > end_ns:
            origin_ns = first_ns
        origin_ns_by_path[path] = origin_ns
        end_ns = max(end_ns, last_ns)
    return [
        replace(channel, reader=replace(reader, origin_ns=origin_ns_by_path.get(reader.path, 0)))
        for channel, reader in zip(channels, map(get_trace_device_plan, channels), strict=True)
    ]
