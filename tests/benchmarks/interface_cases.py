"""The cases that interface_performance.py runs."""

import asyncio
import functools
import importlib
import os
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from interface_harness import measure_block, measure_command, start_run, start_run_awaiting_subscriber
from trace_writer import format_kernel_only_task, format_training_task, write_trace

import tasktap
from tasktap.net.curve_keys import generate_key_files
from tasktap.sources.synthetic.capture_writer import write_synthetic_capture
from tasktap.sources.synthetic.options import parse_workload

from support.cli_processes import TASKTAP_EXECUTABLE, find_free_port_pair, wait_until
from support.paths import REPOSITORY_ROOT

LAUNCHER_PATH = REPOSITORY_ROOT / "scripts/tasktap"
CALLBACK_COUNT = 1000
FEED_START_NS = 1_700_000_000 * 10**9
FEED_TASK_INTERVAL_NS = 10
FEED_TASK_DURATION_NS = 8
FEED_BATCH_SIZE = 10_000

# Maps (group, case name) to a function that takes a `CaseContext` and returns a measurement.
CASES = {}


def register_case(group, case_name, *arguments):
    """Return a decorator that adds a case, which calls the function with a context and `arguments`."""

    def add_to_registry(function):
        CASES[group, case_name] = lambda context: function(context, *arguments)
        return function

    return add_to_registry


@register_case("start", "import", sys.executable, "-c", "import tasktap")
@register_case("start", "import-subscribe", sys.executable, "-c", "from tasktap import subscribe")
@register_case("start", "import-Feed", sys.executable, "-c", "from tasktap import Feed")
@register_case("start", "--help", TASKTAP_EXECUTABLE, "--help")
@register_case("start", "launcher---help", LAUNCHER_PATH, "--help")
@register_case("start", "status", TASKTAP_EXECUTABLE, "status")
@register_case("start", "launcher-status", LAUNCHER_PATH, "status")
@register_case("start", "status---json", TASKTAP_EXECUTABLE, "status", "--json")
@register_case("start", "scale", TASKTAP_EXECUTABLE, "scale", "1")
@register_case("start", "team", TASKTAP_EXECUTABLE, "team", "list")
@register_case("start", "expect-pause", TASKTAP_EXECUTABLE, "expect-pause", "--seconds=0")
@register_case("start", "exec", TASKTAP_EXECUTABLE, "exec", "true")
@register_case("start", "exec-o", TASKTAP_EXECUTABLE, "exec", "-o", "{output_directory}/a.csv", "true")
@register_case("start", "doctor", TASKTAP_EXECUTABLE, "doctor")
@register_case("start", "keygen", TASKTAP_EXECUTABLE, "keygen", "{output_directory}/key")
@register_case("start", "synth", TASKTAP_EXECUTABLE, "synth", "{output_directory}", "tasks=1")
@register_case("start", "dump", TASKTAP_EXECUTABLE, "dump", "-o", "-")
@register_case("start", "tail", "sh", "-c", f"{TASKTAP_EXECUTABLE} tail --recent 100 | head -2")
@register_case("start", "top", TASKTAP_EXECUTABLE, "top", "--seconds=0.1")
@register_case("start", "run", TASKTAP_EXECUTABLE, "run", "synthetic:tasks=1", "--dir={output_directory}")
@register_case("start", "export-csv", TASKTAP_EXECUTABLE, "export", "{capture}", "-o", "-")
@register_case(
    "start", "export-parquet", TASKTAP_EXECUTABLE, "export", "{capture}", "-o", "{output_directory}/a.parquet"
)
@register_case(
    "start", "export-pftrace", TASKTAP_EXECUTABLE, "export", "{capture}", "-o", "{output_directory}/a.pftrace"
)
@register_case("start", "report", TASKTAP_EXECUTABLE, "report", "{capture}")
def measure_startup(context, *command_template):
    """Measure a command that has almost no work to do, while a run with eight devices is active."""
    capture = write_synthetic_capture(context.output_directory, parse_workload("tasks=100"))
    command = [
        str(argument).format(output_directory=context.output_directory, capture=capture)
        for argument in command_template
    ]

    def has_last_channel_published():
        channels = context.get_run_status().channels
        return bool(channels) and channels[-1].tasks > 0

    with start_run(context, "feed", "synthetic:devices=8,rate=1000"):
        wait_until(has_last_channel_published)
        return measure_command(*command, env=os.environ | {"TASKTAP_DIR": str(context.run_directory)})


@register_case("command", "report", "report")
@register_case(
    "command",
    "record",
    "run",
    "--record={output_directory}",
    "--record-mb=100000",
    "--dir={output_directory}/run",
)
@register_case("command", "pftrace", "export", "-o", "{output_directory}/a.pftrace")
@register_case("command", "jsonl", "export", "-o", "{output_directory}/a.jsonl")
@register_case("command", "csv", "export", "-o", "{output_directory}/a.csv")
@register_case("command", "parquet", "export", "-o", "{output_directory}/a.parquet")
def measure_capture_command(context, *argument_templates):
    if argument_templates[-1].endswith((".csv", ".jsonl")):
        context = context.text_output_context
    arguments = [
        template.format(output_directory=context.output_directory) for template in argument_templates
    ]
    return measure_command(TASKTAP_EXECUTABLE, *arguments, context.capture, task_count=context.task_count)


@register_case("command", "tail")
def measure_tail(context):
    context = context.text_output_context
    shell_command = f"{TASKTAP_EXECUTABLE} tail --dir {context.run_directory} | cat"
    with start_run_awaiting_subscriber(context, context.capture):
        return measure_command("sh", "-c", shell_command, task_count=context.task_count)


@register_case("command", "dump")
def measure_dump(context):
    output_path = context.output_directory / "a.parquet"
    command = [TASKTAP_EXECUTABLE, "dump", "--dir", context.run_directory, "-o", output_path]
    with start_run(context, context.capture, "feed", "--history-mb=4000"):
        wait_until(
            lambda: sum(channel.tasks for channel in context.get_run_status().channels) == context.task_count
        )
        history_task_count = sum(channel.history_tasks for channel in context.get_run_status().channels)
        return measure_command(*command, task_count=history_task_count)


def filter_batches(events):
    return (event for event in events if isinstance(event, tasktap.TaskBatch))


def count_with_batches(events):
    return sum(map(len, filter_batches(events)))


def count_with_numpy(events):
    """Also sum the durations by name, as the manual's example does."""
    task_count = 0
    for batch in filter_batches(events):
        rows = batch.to_numpy()
        total_ns_by_name = np.bincount(rows["name"], rows["end_ns"] - rows["start_ns"], len(batch.names))
        if total_ns_by_name.any():
            task_count += len(batch)
    return task_count


def count_with_arrow(events):
    return sum(batch.to_arrow()["subtask"].null_count for batch in filter_batches(events))


def count_with_objects(events):
    return sum(1 for batch in filter_batches(events) for _ in batch)


def count_with_callbacks(events):
    """Keep `CALLBACK_COUNT` callbacks registered throughout."""
    completed_tasks = []
    for task_id in range(1, CALLBACK_COUNT + 1):
        events.on_complete(0, task_id % 16, task_id, completed_tasks.append, once=False)
    task_count = count_with_batches(events)
    assert completed_tasks, "no on_complete callback was called"
    return task_count


def count_with_asyncio(events):
    async def count_tasks():
        return sum([len(event) async for event in events if isinstance(event, tasktap.TaskBatch)])

    return asyncio.run(count_tasks())


@register_case("client", "asyncio", count_with_asyncio)
@register_case("client", "callbacks", count_with_callbacks)
@register_case("client", "objects", count_with_objects)
@register_case("client", "arrow", count_with_arrow)
@register_case("client", "numpy", count_with_numpy)
@register_case("client", "batches", count_with_batches)
def measure_client(context, count_tasks):
    # The import must precede the timed block. At module level, it would share pyarrow's pages with the
    # commands of earlier cases and lower their PSS.
    importlib.import_module("tasktap.client.arrow")
    with (
        start_run_awaiting_subscriber(context, context.capture),
        measure_block(context.task_count) as measurement,
        tasktap.subscribe(context.run_directory) as events,
    ):
        assert count_tasks(events) == context.task_count
    return measurement


@register_case("gateway", "curve", True)
@register_case("gateway", "plain", False)
def measure_gateway(context, is_encrypted):
    address = f"tcp://127.0.0.1:{find_free_port_pair()}"
    # A remote subscriber applies no backpressure, so the history must be large enough for it to catch up.
    run_options = ["--history-mb=4000", "--listen", address]
    subscribe_options = {}
    if is_encrypted:
        server_public_key, server_secret_key = generate_key_files(context.output_directory / "gateway")
        _, client_secret_key = generate_key_files(context.output_directory / "client")
        run_options += ["--key", server_secret_key, "--allow", context.output_directory]
        subscribe_options = {"key": client_secret_key, "server_key": server_public_key}

    received_count = 0
    lost_count = 0
    with (
        start_run_awaiting_subscriber(context, context.capture, "feed", *run_options),
        measure_block(0) as measurement,
        tasktap.subscribe(address, **subscribe_options) as events,
    ):
        while received_count + lost_count < context.task_count:
            event = next(events)
            if isinstance(event, tasktap.TaskBatch):
                received_count += len(event)
            elif isinstance(event, tasktap.Gap):
                lost_count += event.count
    return measurement | {"tasks": received_count, "lost": lost_count}


def add_single_tasks(feed, context, task_count):
    names = context.task_names
    stream_count = context.workload.streams
    for task_id in range(task_count):
        start_ns = FEED_START_NS + FEED_TASK_INTERVAL_NS * task_id
        end_ns = start_ns + FEED_TASK_DURATION_NS
        feed.add(task_id % stream_count, task_id, names[task_id % len(names)], start_ns, end_ns)


def begin_and_end_tasks(feed, context, task_count):
    names = context.task_names
    stream_count = context.workload.streams
    for task_id in range(task_count):
        stream = task_id % stream_count
        feed.register(stream, task_id, names[task_id % len(names)])
        feed.begin(stream, task_id)
        feed.end(stream, task_id)


def generate_task_batches(task_count, batch_size):
    """Yield arrays of task ids, start times and end times."""
    for first_task_id in range(0, task_count, batch_size):
        task_ids = np.arange(first_task_id, min(first_task_id + batch_size, task_count))
        start_ns = FEED_START_NS + FEED_TASK_INTERVAL_NS * task_ids
        yield task_ids, start_ns, start_ns + FEED_TASK_DURATION_NS


def add_task_batches(feed, context, task_count, batch_size=FEED_BATCH_SIZE):
    names = np.array(context.task_names, object)
    for task_ids, start_ns, end_ns in generate_task_batches(task_count, batch_size):
        feed.add(
            task_ids % context.workload.streams, task_ids, names[task_ids % len(names)], start_ns, end_ns
        )


def add_copy_batches(feed, context, task_count):
    for task_ids, start_ns, end_ns in generate_task_batches(task_count, FEED_BATCH_SIZE):
        feed.add(1, task_ids, "copy", start_ns, end_ns, kind="copy", bytes=1024 << task_ids % 16)


@register_case("feed", "bulk-with-bytes", add_copy_batches, 1 / 4)
@register_case("feed", "bulk-of-100", functools.partial(add_task_batches, batch_size=100), 1 / 4)
@register_case("feed", "bulk", add_task_batches, 1)
@register_case("feed", "register-begin-end", begin_and_end_tasks, 1 / 30)
@register_case("feed", "add", add_single_tasks, 1 / 10)
def measure_feed(context, write_tasks, task_fraction):
    """Measure from the first write until the run has published the last task."""
    task_count = max(int(context.task_count * task_fraction), 1)
    assert context.task_names  # This fills the cached property before the timed block.
    with start_run(context), tasktap.Feed(directory=context.run_directory, block=True) as feed:
        wait_until(lambda: context.get_run_status().state == "running")
        with measure_block(task_count) as measurement:
            write_tasks(feed, context, task_count)
            feed.flush()
            wait_until(lambda: context.get_run_status().channels[0].tasks == task_count)
    return measurement


@register_case("source", "recording")
def measure_recording_source(context):
    run_command = [TASKTAP_EXECUTABLE, "run", "--dir", context.run_directory]
    # The first run only creates the recording, so its measurement is discarded.
    measure_command(*run_command, context.capture, "--record", context.output_directory, "--record-mb=100000")
    return measure_command(*run_command, context.output_directory, task_count=context.task_count)


@register_case("source", "trace-of-kernels", format_kernel_only_task, 30)
@register_case("source", "trace-of-training", format_training_task, 50)
def measure_trace_source(context, format_task, bytes_per_requested_task):
    trace_path = context.output_directory / "trace.json"
    task_count = write_trace(trace_path, format_task, bytes_per_requested_task * context.task_count)
    return measure_command(
        TASKTAP_EXECUTABLE, "run", trace_path, "--dir", context.run_directory, task_count=task_count
    )
