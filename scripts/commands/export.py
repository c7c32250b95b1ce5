"""The `export` command."""

import sys
from collections.abc import Sequence

from tasktap.schemas.errors import TasktapError
from tasktap.scripts import signals
from tasktap.scripts.commands.options import (
    DEFAULTS,
    DevicesOption,
    FollowOption,
    FromTimeOption,
    HangSecondsOption,
    KernelKindsConfigOption,
    KindsOption,
    OutputFileOption,
    SourcesArgument,
    TemporaryRunDirectoryOption,
    ToTimeOption,
    WorkerCountOption,
    parse_kinds,
)
from tasktap.scripts.terminal import STARTUP_MESSAGE, print_message, show_progress_bar
lazy from tasktap.client.batch import TaskBatch
lazy from tasktap.schemas.events import ChannelClosed, ChannelOpened, ProcessFailed
lazy from tasktap.schemas.settings import Settings
lazy from tasktap.schemas.wire import KIND_NAMES
lazy from tasktap.scripts.config import read_kernel_patterns
lazy from tasktap.scripts.output_file import TaskOutputFile
lazy from tasktap.scripts.task_selection import parse_selection
lazy from tasktap.scripts.temporary_run import (
    RECORDS_PER_ROW,
    handle_run_signals,
    raise_on_failure_event,
    start_temporary_run,
)

_NO_RECORDS_MESSAGE = "there are no device records to export; a capture has them only if task timing was on"


def export_tasks(
    sources: SourcesArgument,
    output_name: OutputFileOption,
    devices: DevicesOption = None,
    from_time: FromTimeOption = None,
    to_time: ToTimeOption = None,
    kinds: KindsOption = None,
    config_path: KernelKindsConfigOption = None,
    worker_count: WorkerCountOption = DEFAULTS.workers,
    hang_seconds: HangSecondsOption = DEFAULTS.hang_seconds,
    directory: TemporaryRunDirectoryOption = None,
    follow: FollowOption = False,
) -> None:
    """Write every task of the sources to a file."""
    settings = Settings(
        directory=directory,
        workers=worker_count,
        hang_seconds=hang_seconds,
        follow=follow,
        kinds=KIND_NAMES if kinds is None else parse_kinds(kinds),
        kernel_kinds=read_kernel_patterns(config_path),
    )
    output = TaskOutputFile(output_name, parse_selection(devices, from_time, to_time))
    if follow:
        _export_until_signal(sources, output, settings)
    else:
        _export_finite_sources(sources, output, settings)


def _export_finite_sources(sources: Sequence[str], output: TaskOutputFile, settings: Settings) -> None:
    with output.open_for_writing(), start_temporary_run(sources, settings) as (supervisor, subscription):
        if supervisor.expected_record_count is None:
            raise TasktapError(
                "an export needs an end: give synthetic seconds or tasks, or use `run` for a live source"
            )
        output.selection.validate_devices(
            plan.device for source in supervisor.sources for plan in source.channels
        )
        expected_row_count = None  # It is unknown if `--kinds` filters rows out.
        if set(settings.kinds) == set(KIND_NAMES):
            expected_row_count = supervisor.expected_record_count / RECORDS_PER_ROW
        with (
            show_progress_bar(
                "Exporting",
                expected_row_count,
                initial_description=STARTUP_MESSAGE,
                is_visible=not output.is_terminal,
            ) as advance_progress,
            signals.allow_interrupts(),
        ):
            for event in subscription:
                output.add_event(event)
                raise_on_failure_event(event)
                if isinstance(event, TaskBatch):
                    advance_progress(len(event.to_numpy()))
                elif isinstance(event, ChannelOpened):
                    advance_progress(0)  # Replaces the startup message.
    output.print_summary(None if supervisor.expected_record_count else _NO_RECORDS_MESSAGE)


def _export_until_signal(sources: Sequence[str], output: TaskOutputFile, settings: Settings) -> None:
    """Export with `--follow`. The rows can take hours to collect, so they are saved if a channel fails."""
    run_error = None
    with output.open_for_writing():
        has_read_all_events = False
        try:
            with (
                start_temporary_run(sources, settings) as (supervisor, subscription),
                handle_run_signals(supervisor, settings),
            ):
                if sys.stderr.isatty() and not output.is_terminal:
                    print_message("following; Ctrl-C stops and keeps what has been read")
                for event in subscription:
                    output.add_event(event)
                    output.flush_stdout()
                    if isinstance(event, ChannelClosed) and event.error:
                        print_message(
                            f"device {event.device} of {event.source} is no longer exported: {event.error}"
                        )
                    elif isinstance(event, ProcessFailed):
                        print_message(f"{event.process} is in a crash loop: {event.reason}")
                has_read_all_events = True
        except TasktapError as error:
            if not has_read_all_events:
                raise
            run_error = error
    output.print_summary()
    if run_error:
        raise run_error
