"""The output of `tasktap tail`: a task table on a terminal, CSV in a pipe, or JSON lines."""

import errno
import math
import select
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Literal

import msgspec

from tasktap.client.batch import Task, TaskBatch
from tasktap.client.event_types import Event
from tasktap.client.fleet.summary import HostSummary
from tasktap.client.subscription import Subscription
from tasktap.schemas.devices import DeviceId, identify_device
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import ChannelClosed, ChannelOpened, EventMessage, Gap, HostChanged
from tasktap.schemas.feed import BAD_FRAME_ERROR_PREFIX
from tasktap.scripts import signals
from tasktap.scripts.connection_hints import HINT_DELAY_SECONDS, POLL_INTERVAL_SECONDS, open_subscription
from tasktap.scripts.terminal import escape_unprintable, print_message
from tasktap.util.event_text import describe_event, join_nonempty
from tasktap.util.formatting import format_duration
lazy from tasktap.schemas.tables import ARROW_FLEET_TASK_SCHEMA, ARROW_TASK_SCHEMA
lazy from tasktap.workers.export.csv_jsonl import CsvWriter

TASK_TABLE_HEADING = f"{'start':15} {'dev':>3} {'stream':>6} {'task':>5} {'duration':>10}  {'type':14} name"
MAX_NAME_LENGTH = 200
HOST_COLUMN_WIDTH = 16
_NO_FLEET_TASKS_HINT = (
    "hosts send tasks only with --nats-tasks or --nats-team; try --events, --summaries or top"
)

type TailContent = Literal["tasks", "events", "summaries"]


def print_subscription(subscription: Subscription, content: TailContent, *, is_fleet: bool) -> None:
    with signals.allow_interrupts(), open_subscription(subscription, is_fleet=is_fleet):
        events = _receive_while_stdout_is_open(subscription, is_fleet=is_fleet)
        if content == "tasks":
            print_tasks(events, is_fleet=is_fleet)
        else:
            print_json_lines(events, content)


def print_json_lines(events: Iterable[Event], content: TailContent) -> None:
    for event in events:
        if isinstance(event, HostSummary) and content == "summaries":
            sys.stdout.buffer.write(msgspec.json.encode(event.to_builtins()) + b"\n")
        elif isinstance(event, EventMessage):
            may_affect_summaries = isinstance(event, Gap) and event.unit in ("summaries", "messages")
            if content == "events" or may_affect_summaries:
                sys.stdout.buffer.write(msgspec.json.encode(event) + b"\n")


def print_tasks(events: Iterable[Event], *, is_fleet: bool) -> None:
    """Print tasks on standard output, and data loss on standard error. Raise if a local channel failed."""
    write_batch = _start_task_table(is_fleet) if sys.stdout.isatty() else _start_csv_output(is_fleet)
    channel_error = None
    hint_deadline = time.monotonic() + HINT_DELAY_SECONDS
    # The key is the run, which is empty outside the fleet, and the number of an open channel.
    device_labels: dict[tuple[str, int], str] = {}
    for event in events:
        if isinstance(event, TaskBatch | ChannelOpened):
            run = event.run if is_fleet else ""
            device_labels[run, event.channel] = identify_device(event.device, event.job).label
        elif isinstance(event, ChannelClosed):
            device_labels.pop((event.run, event.channel), None)
        match event:
            case TaskBatch():
                write_batch(event)
                hint_deadline = math.inf
            case HostSummary() if time.monotonic() > hint_deadline:
                if any(channel.tasks for channel in event.channels):
                    hint_deadline = math.inf
                    print_message(_NO_FLEET_TASKS_HINT)
            case HostChanged(state="silent"):
                print_message(describe_event(event).text)
            case Gap():
                print_message(describe_event(event, device_labels.get((event.run, event.channel))).text)
            case ChannelClosed(error=str(error)):
                device = join_nonempty(f"device {event.device}", event.source, separator=" of ")
                message = join_nonempty(event.host, device, error or "ended with an error")
                # The failure of one fleet host or one job does not make the command fail.
                if is_fleet or error.startswith(BAD_FRAME_ERROR_PREFIX):
                    print_message(message)
                else:
                    channel_error = message
    if channel_error:
        raise TasktapError(channel_error)


def _receive_while_stdout_is_open(subscription: Subscription, *, is_fleet: bool) -> Iterator[Event]:
    """Yield events until the run ends, and raise `BrokenPipeError` when the reader closes standard output.

    A write would detect that too, but there may never be another event to write.
    """
    stdout_poller = select.poll()
    stdout_poller.register(sys.stdout, 0)  # POLLERR and POLLHUP are reported with any mask.
    last_connected_time = time.monotonic()
    is_outage_reported = False
    while True:
        sys.stdout.flush()
        if not (is_fleet and subscription.trouble):
            last_connected_time = time.monotonic()
            is_outage_reported = False
        elif not is_outage_reported and time.monotonic() > last_connected_time + HINT_DELAY_SECONDS:
            print_message(f"waiting for the fleet: {subscription.trouble}")
            is_outage_reported = True
        if stdout_poller.poll(0):
            raise BrokenPipeError(errno.EPIPE, "the output was closed")
        event = subscription.receive(POLL_INTERVAL_SECONDS)
        if event is not None:
            yield event
        elif subscription.has_ended:
            return


def _start_csv_output(is_fleet: bool) -> Callable[[TaskBatch], None]:
    writer = CsvWriter(sys.stdout.buffer, ARROW_FLEET_TASK_SCHEMA if is_fleet else ARROW_TASK_SCHEMA)

    def write_batch(batch: TaskBatch) -> None:
        writer.write(batch)
        writer.flush()

    return write_batch


def _start_task_table(is_fleet: bool) -> Callable[[TaskBatch], None]:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    print(f"{'host':{HOST_COLUMN_WIDTH}} {TASK_TABLE_HEADING}" if is_fleet else TASK_TABLE_HEADING)
    return _print_table_rows


def _print_table_rows(batch: TaskBatch) -> None:
    # The fleet's host has a column. Any other part of the device's identity follows the name.
    device_id = identify_device(batch.device, batch.job)
    suffix = ""
    if device_id != DeviceId(number=batch.device):
        suffix = f"  [device {escape_unprintable(device_id.label)}]"
    print("\n".join(_format_task(task) + suffix for task in batch))


def _format_task(task: Task) -> str:
    host = f"{escape_unprintable(task.host):{HOST_COLUMN_WIDTH}} " if task.host else ""
    start = "" if task.start_ns is None else f"{datetime.fromtimestamp(task.start_ns / 1e9):%H:%M:%S.%f}"
    ids = f"{task.device:3} {task.stream:6} {task.task:5}"
    duration = task.status if task.duration_ns is None else format_duration(task.duration_ns)
    name = escape_unprintable(task.name[:MAX_NAME_LENGTH])
    if task.subtasks:
        name += f" +{len(task.subtasks)}"
    return f"{host}{start:15} {ids} {duration:>10}  {escape_unprintable(task.type):14} {name}"
