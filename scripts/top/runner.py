"""The main loops of `top`: a full-screen view on a terminal, and one plain table per second in a pipe."""

import contextlib
import functools
import importlib
import math
import os
import sys
import time
from collections.abc import Sequence

from tasktap.client.fleet.snapshot import FleetSnapshot
from tasktap.client.subscription import Subscription, subscribe
from tasktap.run_directory import resolve_run_directory
from tasktap.schemas.events import ChannelClosed, ChannelOpened, EventMessage
from tasktap.schemas.nats import Login
from tasktap.schemas.settings import Settings
from tasktap.scripts import signals
from tasktap.scripts.connection_hints import open_subscription
from tasktap.scripts.temporary_run import start_temporary_run
from tasktap.scripts.terminal import STARTUP_MESSAGE, print_text, show_progress_bar
from tasktap.util.formatting import format_count

# These import Textual, which the output to a pipe does not need.
lazy from tasktap.scripts.top.base_screen import BaseTopScreen
lazy from tasktap.scripts.top.fleet_screen import FleetTopScreen
lazy from tasktap.scripts.top.host_screen import HostTopScreen

# The first import of these modules compiles Numba kernels.
with show_progress_bar(STARTUP_MESSAGE, None):
    from tasktap.scripts.top import fleet_model, fleet_tables, host_tables
    from tasktap.scripts.top.host_model import HOST_SNAPSHOT_INTERVAL_SECONDS, HostTopModel
    from tasktap.scripts.top.text_tables import render_event_line

INITIAL_HISTORY_SECONDS = 60  # Fills the history column from the first frame.
PRINT_INTERVAL_SECONDS = 1
PLAIN_EVENT_LINE_WIDTH = 1000
_STANDARD_STREAM_FDS = (0, 1, 2)


@functools.cache
def is_interactive_terminal() -> bool:
    return all(map(os.isatty, _STANDARD_STREAM_FDS)) and os.environ.get("TERM", "dumb") != "dumb"


def show_top_for_run(
    location: str | None, *, seconds: float | None, team: str | None, key: str | None, server_key: str | None
) -> None:
    """`location` is a run directory or a gateway address. The screen continues with the next run there."""
    subscription = subscribe(
        location,
        team=team,
        recent_seconds=INITIAL_HISTORY_SECONDS,
        snapshot_seconds=HOST_SNAPSHOT_INTERVAL_SECONDS,
        reconnect=is_interactive_terminal(),
        timeout=seconds,
        key=key,
        server_key=server_key,
    )
    title = location if location and "://" in location else str(resolve_run_directory(location))
    with contextlib.closing(subscription):
        _show_host(HostTopModel(), subscription, title=title, seconds=seconds, exit_on_run_end=False)


def show_top_for_sources(
    sources: Sequence[str],
    settings: Settings,
    *,
    seconds: float | None = None,
    team: str | None = None,
    title: str | None = None,
    exit_on_run_end: bool = False,
) -> HostTopModel:
    """Show a temporary run of `sources`, and return the final model."""
    with contextlib.ExitStack() as stack:
        if is_interactive_terminal():
            # A live source would produce tasks during this slow import, so it comes before the run starts.
            importlib.import_module("tasktap.scripts.top.host_screen")
        with show_progress_bar(STARTUP_MESSAGE, None):
            supervisor, subscription = stack.enter_context(
                start_temporary_run(sources, settings, HOST_SNAPSHOT_INTERVAL_SECONDS, team)
            )
        has_live_source = any(source.is_live for source in supervisor.sources)
        model = HostTopModel(is_cumulative=settings.speed is None and not has_live_source)
        title = title or " ".join(sources)
        _show_host(model, subscription, title=title, seconds=seconds, exit_on_run_end=exit_on_run_end)
        supervisor.stop()
    return model


def show_top_for_fleet(
    url: str, *, seconds: float | None, team: str | None, host: str | None, login: Login
) -> None:
    model = fleet_model.FleetTopModel(host)
    deadline = _compute_deadline(seconds)
    subscription = subscribe(
        url,
        team=team,
        tasks=False,
        recent_seconds=fleet_model.FLEET_LOOKBACK_SECONDS,
        snapshot_seconds=fleet_model.FLEET_SNAPSHOT_INTERVAL_SECONDS,
        timeout=seconds,
        login=login,
    )
    with signals.allow_interrupts(), open_subscription(subscription):
        if is_interactive_terminal():
            _run_screen(FleetTopScreen(model, subscription, url, deadline))
        else:
            _print_fleet_frames(model, subscription, deadline)


def print_final_frame(model: HostTopModel) -> None:
    tasks_text = format_count(model.task_count, "tasks")
    devices_text = format_count(len(model.device_ids), "devices")
    print_text(f"{host_tables.render_plain_frame(model)}\n")
    print_text(f"{tasks_text} from {devices_text}, {format_count(model.losses.gap_count, 'gaps')}")


def _compute_deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def _show_host(
    model: HostTopModel,
    subscription: Subscription,
    *,
    title: str,
    seconds: float | None,
    exit_on_run_end: bool,
) -> None:
    deadline = _compute_deadline(seconds)
    if is_interactive_terminal():
        screen = HostTopScreen(model, subscription, title, deadline=deadline, exit_on_run_end=exit_on_run_end)
        _run_screen(screen)
    else:
        with signals.allow_interrupts():
            _print_host_frames(model, subscription, deadline)


def _run_screen(screen: BaseTopScreen) -> None:
    with signals.call_on_signal(screen.request_exit):
        screen.run(mouse=False)  # Leaves the mouse to the terminal, for text selection.
    with signals.allow_interrupts():  # Raises on entry if a signal closed the screen.
        if screen.error:
            raise screen.error
        if screen.return_code:
            sys.exit(screen.return_code)


def _print_host_frames(model: HostTopModel, subscription: Subscription, deadline: float) -> None:
    next_print_time = time.monotonic() + PRINT_INTERVAL_SECONDS
    with subscription:
        while not subscription.has_ended and (now := time.monotonic()) < deadline:
            if now >= next_print_time:
                next_print_time = now + PRINT_INTERVAL_SECONDS
                if model.device_ids and not model.is_cumulative:
                    print_text(f"{host_tables.render_plain_frame(model)}\n")
            event = subscription.receive(min(next_print_time, deadline) - now)
            if event is None:
                continue
            model.add_event(event, subscription.published_ns)
            is_routine = isinstance(event, ChannelOpened) or (
                isinstance(event, ChannelClosed) and not event.error
            )
            if isinstance(event, EventMessage) and not is_routine:
                _print_event(model.event_log[-1].unix_seconds, event, model.get_device_label(event))
    print_final_frame(model)


def _print_fleet_frames(
    model: fleet_model.FleetTopModel, subscription: Subscription, deadline: float
) -> None:
    while (now := time.monotonic()) < deadline:
        event = subscription.receive(deadline - now)
        if event is None:
            continue
        model.add_event(event, subscription.published_ns)
        if isinstance(event, FleetSnapshot):
            print_text(f"{fleet_tables.render_plain_frame(model)}\n")
        elif isinstance(event, EventMessage) and fleet_model.is_notable_event(event):
            _print_event(model.event_log[-1].unix_seconds, event)


def _print_event(unix_seconds: float | None, event: EventMessage, device_label: str | None = None) -> None:
    print_text(render_event_line(unix_seconds, event, PLAIN_EVENT_LINE_WIDTH, device_label).plain)
