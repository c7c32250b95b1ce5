"""The `dump` command."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Annotated
lazy import secrets

from typer import Argument, Option

import tasktap
from tasktap.schemas.errors import TasktapError, check_range
from tasktap.schemas.limits import MIB
from tasktap.scripts import signals
from tasktap.scripts.commands.options import (
    GATEWAY_HELP,
    DevicesOption,
    FromTimeOption,
    OutputFileOption,
    RunDirectoryOption,
    SecretKeyOption,
    ServerKeyOption,
    ToTimeOption,
    check_address,
)
from tasktap.scripts.terminal import print_message
lazy from tasktap.client.batch import TaskBatch
lazy from tasktap.client.connection import resolve_target
lazy from tasktap.client.event_types import Event
lazy from tasktap.client.history_reader import HistoryReader
lazy from tasktap.client.session import SubscriberSession
lazy from tasktap.schemas.control import HistoryTruncation
lazy from tasktap.scripts.output_file import TaskOutputFile
lazy from tasktap.scripts.task_selection import TaskSelection, parse_selection
lazy from tasktap.util.formatting import describe_job, format_count, format_duration

# The run keeps overwriting its history while the file is written, so fetching runs this far ahead.
MAX_PREFETCH_BYTES = 512 * MIB
CONNECT_TIMEOUT_SECONDS = 10.0
MAX_LISTED_TRUNCATIONS = 16
MIN_DUMP_SECONDS = 0.001
MAX_DUMP_SECONDS = 1e9


def dump_history(
    output_name: OutputFileOption,
    address: Annotated[str | None, Argument(metavar="[tcp://HOST:PORT]", help=GATEWAY_HELP)] = None,
    seconds: Annotated[
        float | None, Option(metavar="S", help="Only the last S seconds. [default: the whole history]")
    ] = None,
    devices: DevicesOption = None,
    from_time: FromTimeOption = None,
    to_time: ToTimeOption = None,
    directory: RunDirectoryOption = None,
    key: SecretKeyOption = None,
    server_key: ServerKeyOption = None,
) -> None:
    """Write the task history of a running supervisor to a file."""
    check_address(address)
    if seconds is not None:
        check_range("--seconds", seconds, MIN_DUMP_SECONDS, MAX_DUMP_SECONDS)
    selection = parse_selection(devices, from_time, to_time)
    output = TaskOutputFile(output_name, selection)
    location = address or directory
    target = resolve_target(location, key, server_key)
    with output.open_for_writing(), signals.allow_interrupts():
        if "://" not in (location or ""):
            _check_local_run(location, selection)
        session = SubscriberSession(
            target,
            secrets.token_hex(8),
            selection.devices,
            recent_seconds=math.inf if seconds is None else seconds,
            reconnect=False,
            timeout_seconds=CONNECT_TIMEOUT_SECONDS,
            snapshot_seconds=math.inf,
        )
        history = HistoryReader(session)
        for event in _prefetch_events(history.read_events()):
            output.add_event(event)
        for batch in history.long_running_batches:
            output.add_event(batch)
    output.print_summary(None if history.has_tasks else "the history has no task in that time range")
    _print_truncations(
        [truncation for truncation in history.truncations.values() if selection.has_device(truncation.device)]
    )


def _check_local_run(directory: str | None, selection: TaskSelection) -> None:
    status = tasktap.status(directory)
    # The dump's subscription would count towards `--wait-for`, and start the run too early.
    if status.state == "waiting":
        raise TasktapError("the run has read nothing yet: it is starting, or waiting for subscribers")
    world_team = status.teams[0]
    selection.validate_devices([*world_team.devices, *(channel.device for channel in status.channels)])


def _print_truncations(truncations: list[HistoryTruncation]) -> None:
    if not truncations:
        return
    for truncation in truncations[:MAX_LISTED_TRUNCATIONS]:
        print_message(_describe_truncation(truncation))
    if unlisted_truncations := truncations[MAX_LISTED_TRUNCATIONS:]:
        tasks_text = format_count(sum(truncation.tasks for truncation in unlisted_truncations), "tasks")
        channels_text = format_count(len(unlisted_truncations), "more channels")
        print_message(f"history no longer holds {tasks_text} of {channels_text}")
    print_message("`run --history-mb` keeps more history, and `run --record` keeps it on disk")


def _describe_truncation(truncation: HistoryTruncation) -> str:
    tasks_text = format_count(truncation.tasks, "tasks")
    if truncation.device is None:
        return f"history no longer holds {tasks_text} of the oldest closed channels"
    details = ", ".join([f"channel {truncation.channel}", *describe_job(truncation.job)])
    text = f"device {truncation.device} ({details}): history no longer holds its first {tasks_text}"
    if truncation.history_age_ns is None:
        return text
    return f"{text}, and reaches back {format_duration(truncation.history_age_ns)}"


def _prefetch_events(events: Iterator[Event]) -> Iterator[Event]:
    """Yield `events`, reading up to `MAX_PREFETCH_BYTES` of batches ahead of the consumer."""
    buffered_events: deque[Event] = deque()
    buffered_bytes = 0
    for event in events:
        buffered_events.append(event)
        buffered_bytes += _get_batch_bytes(event)
        while buffered_bytes > MAX_PREFETCH_BYTES:
            oldest_event = buffered_events.popleft()
            buffered_bytes -= _get_batch_bytes(oldest_event)
            yield oldest_event
    while buffered_events:
        yield buffered_events.popleft()


def _get_batch_bytes(event: Event) -> int:
    return event.nbytes if isinstance(event, TaskBatch) else 0
