"""Saves the tasks that preceded a stall as a Perfetto trace of bounded size."""

import io
import math
import secrets
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tasktap import Snapshot, TaskBatch
from tasktap.client.history_reader import HistoryReader
from tasktap.client.session import SubscriberSession
from tasktap.schemas import wire
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import Stall
from tasktap.schemas.limits import MIB
from tasktap.schemas.settings import Settings
from tasktap.shm.history import ChannelHistory
from tasktap.util.atomic_file import write_file_atomically
from tasktap.util.text import sanitize_text
from tasktap.workers.export.perfetto import PerfettoWriter

STALL_TRACE_DIRECTORY_NAME = "stalls"
MAX_RETAINED_TRACES = 8
TRACE_LOOKBACK_SECONDS = 30.0
FETCH_TIMEOUT_SECONDS = 2.0  # For closed channels. The stall event is delayed until its trace is saved.
_ESTIMATED_TRACE_BYTES_PER_ROW = 64
_UNLIMITED_FILE_BYTES = 2**62
_RETRY_SIZE_FRACTION = 0.9  # After an oversized trace, the next attempt aims at this fraction of the limit.


class StallTraceWriter:
    def __init__(
        self, run_directory: Path, run_id: str, settings: Settings, send_heartbeat: Callable[[], None]
    ) -> None:
        self._run_directory = run_directory
        self._run_id = run_id
        self._group = settings.group
        self._send_heartbeat = send_heartbeat
        self._output_directory = (
            Path(settings.stall_traces or run_directory / STALL_TRACE_DIRECTORY_NAME).expanduser().absolute()
        )
        self._max_bytes = int(settings.stall_trace_mb * MIB)

    def save_trace(
        self, stalls: list[Stall], snapshot: Snapshot, find_history: Callable[[int], ChannelHistory | None]
    ) -> dict[str, str]:
        """Save one trace for all of `stalls`. Return their `trace` or `trace_error` field; {} if disabled."""
        if not self._max_bytes:
            return {}
        device_by_channel = {
            peer.channel: peer.device for stall in stalls for peer in (*stall.suspects, *stall.waiting)
        }
        lookback_seconds = max(stall.age_ns for stall in stalls) / 1e9 + TRACE_LOOKBACK_SECONDS
        channel_snapshots = [
            channel for channel in snapshot.channels if channel.status.channel in device_by_channel
        ]
        path = self._output_directory / f"stall-{self._run_id}-{stalls[0].id}.pftrace"
        try:
            batches_by_channel = self._collect_recent_batches(
                device_by_channel, lookback_seconds, find_history
            )
            running_batches = [channel.running for channel in channel_snapshots if channel.running]
            self._write_trace(
                path,
                encode_bounded_trace(
                    batches_by_channel, running_batches, self._max_bytes, self._send_heartbeat
                ),
            )
        except (OSError, TasktapError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            return {
                "trace_error": sanitize_text(f"cannot save a trace in {self._output_directory}: {reason}")
            }
        return {"trace": sanitize_text(str(path))}

    def _collect_recent_batches(
        self,
        device_by_channel: dict[int, int],
        lookback_seconds: float,
        find_history: Callable[[int], ChannelHistory | None],
    ) -> list[list[TaskBatch]]:
        """Return the newest batches of each channel that has any, about `_max_bytes` in total."""
        max_channel_bytes = self._max_bytes // max(len(device_by_channel), 1)
        start_ns = time.monotonic_ns() - int(lookback_seconds * 1e9)
        batches_by_channel = []
        device_by_closed_channel = {}
        for channel, device in device_by_channel.items():
            history = find_history(channel)
            if history is None:
                device_by_closed_channel[channel] = device
            elif batches := read_recent_batches(history, start_ns, max_channel_bytes):
                batches_by_channel.append(batches)
            self._send_heartbeat()
        if device_by_closed_channel:
            batches_by_channel += self._fetch_archived_batches(
                device_by_closed_channel, lookback_seconds, max_channel_bytes
            )
        return batches_by_channel

    def _fetch_archived_batches(
        self, device_by_channel: dict[int, int], lookback_seconds: float, max_channel_bytes: int
    ) -> list[list[TaskBatch]]:
        """Return the newest batches of closed channels, whose histories only the supervisor holds."""
        session = SubscriberSession(
            self._run_directory,
            secrets.token_hex(8),
            frozenset(device_by_channel.values()),
            recent_seconds=lookback_seconds,
            reconnect=False,
            timeout_seconds=FETCH_TIMEOUT_SECONDS,
            snapshot_seconds=math.inf,
        )
        batches_by_channel: dict[int, deque[TaskBatch]] = defaultdict(deque)
        bytes_by_channel: dict[int, int] = defaultdict(int)
        for event in HistoryReader(session, time.monotonic() + FETCH_TIMEOUT_SECONDS).read_events():
            self._send_heartbeat()
            if isinstance(event, TaskBatch) and event.channel in device_by_channel:
                batches = batches_by_channel[event.channel]
                batches.append(event)
                bytes_by_channel[event.channel] += event.nbytes
                while bytes_by_channel[event.channel] - batches[0].nbytes > max_channel_bytes:
                    bytes_by_channel[event.channel] -= batches.popleft().nbytes
        return list(map(list, batches_by_channel.values()))

    def _write_trace(self, path: Path, content: bytes) -> None:
        """Write `path` so that all users who may subscribe can read it, and delete the oldest traces."""
        if not self._output_directory.is_dir():
            self._output_directory.mkdir(0o700, parents=True)
            self._grant_group_access(self._output_directory, 0o750)
        trace_paths = sorted(
            self._output_directory.glob("stall-*-*.pftrace"),
            key=lambda trace_path: trace_path.lstat().st_mtime_ns,
        )
        for old_path in trace_paths[: 1 - MAX_RETAINED_TRACES]:
            old_path.unlink()
        write_file_atomically(
            path,
            content,
            temporary_path=path.with_name(f".{path.name}"),
            fsync=False,
            mode=0o600,
            before_rename=lambda temporary_path: self._grant_group_access(temporary_path, 0o640),
        )

    def _grant_group_access(self, path: Path, mode: int) -> None:
        if self._group:
            shutil.chown(path, group=self._group)
            path.chmod(mode)


def read_recent_batches(history: ChannelHistory, start_ns: int, max_bytes: int) -> list[TaskBatch]:
    """Return the newest batches published since the monotonic `start_ns`, oldest first.

    The oldest batch is the one that takes the total size beyond `max_bytes`.
    """
    first_number, _ = history.find_first_message_since(start_ns)
    batches = []
    total_bytes = 0
    for number in reversed(range(first_number, history.message_count)):
        messages = history.read(number, max_bytes=1)
        if number < history.oldest_message_number or total_bytes > max_bytes:
            break
        header = wire.decode_header(messages[0].header)
        if header.body == "tasks":
            batches.append(TaskBatch(header, messages[0].body))
            total_bytes += len(messages[0].body)
    return batches[::-1]


def encode_bounded_trace(
    batches_by_channel: list[list[TaskBatch]],
    running_batches: list[TaskBatch],
    max_bytes: int,
    send_heartbeat: Callable[[], None],
) -> bytes:
    """Return a trace of `running_batches` and each channel's newest tasks, within `max_bytes`."""
    max_rows = max_bytes // _ESTIMATED_TRACE_BYTES_PER_ROW // max(len(batches_by_channel), 1)
    while True:
        file = io.BytesIO()
        writer = PerfettoWriter(file, _reject_file_split, _UNLIMITED_FILE_BYTES)
        for batch in [
            *(batch for batches in batches_by_channel for batch in _select_newest_rows(batches, max_rows)),
            *running_batches,
        ]:
            writer.write(batch)
            send_heartbeat()
        if file.tell() <= max_bytes:
            return file.getvalue()
        if not max_rows:
            raise TasktapError("--stall-trace-mb is too small for the names of the open tasks")
        max_rows = min(
            max_rows,
            max(sum(len(batch.to_numpy()) for batch in batches) for batches in batches_by_channel or [[]]),
        )
        max_rows = int(max_rows * _RETRY_SIZE_FRACTION * max_bytes / file.tell())


def _select_newest_rows(batches: list[TaskBatch], max_rows: int) -> list[TaskBatch]:
    """Return at most the last `max_rows` rows of `batches`, starting at a task and not at a subtask."""
    selected_batches = []
    for batch in reversed(batches):
        is_task = batch.to_numpy()["subtask"] == wire.NO_SUBTASK
        if len(is_task) > max_rows:
            is_task[: len(is_task) - max_rows] = False
            selected_batches.append(batch.filter_rows(np.logical_or.accumulate(is_task)))
            break
        selected_batches.append(batch)
        max_rows -= len(is_task)
    return selected_batches[::-1]


def _reject_file_split() -> BinaryIO:
    raise AssertionError("a stall trace is one file, so PerfettoWriter must not split it")
