"""The base class of observers, and the list that dispatches a run's events to them."""

import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterable, Iterator

from tasktap.client.batch import TaskBatch
from tasktap.client.event_types import Event
from tasktap.client.snapshot import Snapshot
from tasktap.schemas import events
from tasktap.schemas.errors import TasktapError
from tasktap.util.text import sanitize_text

FAILURE_REPORT_INTERVAL_SECONDS = 10.0  # The minimum time between `ObserverFailed` events of one observer.
MAX_ERROR_CHARACTERS = 1000

logger = logging.getLogger("tasktap")


class Observer:
    """An event is passed to the method `on_<type>`, or to `on_event` if the class has no such method."""

    snapshot_seconds: float | None = None  # Set this to have `on_snapshot` called.

    def on_tasks(self, batch: TaskBatch) -> None:
        """Called with each batch of completed tasks."""

    def on_snapshot(self, snapshot: Snapshot) -> None:
        """Called every `snapshot_seconds` with the open channels and their running tasks."""

    def on_gap(self, gap: events.Gap) -> None:
        self.on_event(gap)

    def on_scale_up(self, event: events.ScaleUp) -> None:
        self.on_event(event)

    def on_scale_down(self, event: events.ScaleDown) -> None:
        self.on_event(event)

    def on_scale_up_failed(self, event: events.ScaleUpFailed) -> None:
        self.on_event(event)

    def on_scale_down_failed(self, event: events.ScaleDownFailed) -> None:
        self.on_event(event)

    def on_event(self, event: events.EventMessage) -> None:
        """Called with each event that has no method of its own."""

    def on_end(self) -> None:
        """Called when the run has ended and every event has been delivered."""


@functools.cache
def _get_callback_name(event_type: type) -> str:
    """Return `on_` plus the wire tag. Snapshots and summaries have no tag, and use their exported name."""
    if issubclass(event_type, TaskBatch):
        return "on_tasks"
    if issubclass(event_type, events.TaggedStruct):
        return f"on_{event_type.__struct_config__.tag}"
    return f"on_{events.to_snake_case(event_type.__name__)}"


class _RegisteredObserver:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.name = f"{type(observer).__module__}:{type(observer).__qualname__}"
        self.first_error: BaseException | None = None
        self.last_error_text = ""
        self.unreported_error_count = 0
        self.next_report_seconds = 0.0  # On the monotonic clock.


class ObserverList:
    """Calls its observers in order of registration, one event at a time, and isolates their exceptions."""

    def __init__(
        self,
        observers: Iterable[Observer] = (),
        on_failure: Callable[[events.ObserverFailed], None] = lambda _: None,
    ) -> None:
        self._entries: list[_RegisteredObserver] = []
        self._on_failure = on_failure
        for observer in observers:
            self.register(observer)

    def __iter__(self) -> Iterator[Observer]:
        return (entry.observer for entry in self._entries)

    @property
    def errors(self) -> list[BaseException]:
        """The first exception of each observer that has raised one."""
        return [entry.first_error for entry in self._entries if entry.first_error]

    @property
    def snapshot_seconds(self) -> float | None:
        """The shortest snapshot interval of any observer, to pass to `subscribe`."""
        intervals = (observer.snapshot_seconds for observer in self)
        return min((seconds for seconds in intervals if seconds is not None), default=None)

    def register(self, observer: Observer) -> None:
        if not isinstance(observer, Observer):
            raise TypeError(f"{observer!r} is not an instance of tasktap.Observer")
        for name in dir(type(observer)):
            if name.startswith("on_") and inspect.iscoroutinefunction(getattr(observer, name)):
                raise TasktapError(f"{type(observer).__name__}.{name} is async, and would never run")
        # The list is replaced, so that an observer registered by a callback starts at the next event.
        self._entries = [*self._entries, _RegisteredObserver(observer)]

    def dispatch_event(self, event: Event) -> None:
        event_type: type = type(event)
        callback_name = _get_callback_name(event_type)
        for entry in self._entries:
            self._run_callback(entry, getattr(entry.observer, callback_name, entry.observer.on_event), event)

    def end(self) -> None:
        for entry in self._entries:
            entry.next_report_seconds = 0  # This is the last opportunity to report errors.
            self._run_callback(entry, entry.observer.on_end)

    def follow(self, subscription: Iterable[Event]) -> None:
        """Dispatch every event of `subscription`, and then call `on_end`."""
        for event in subscription:
            self.dispatch_event(event)
        self.end()

    def _run_callback(
        self, entry: _RegisteredObserver, callback: Callable[..., None], *arguments: Event
    ) -> None:
        try:
            callback(*arguments)
        except (Exception, SystemExit) as error:
            if entry.first_error is None:
                entry.first_error = error
                logger.exception("tasktap: the observer %s raised; it will be called again", entry.name)
            entry.last_error_text = f"{type(error).__name__}: {error}"
            entry.unreported_error_count += 1
        if entry.unreported_error_count and time.monotonic() >= entry.next_report_seconds:
            self._report_errors(entry)

    def _report_errors(self, entry: _RegisteredObserver) -> None:
        failure = events.ObserverFailed(
            observer=entry.name,
            error=sanitize_text(entry.last_error_text, MAX_ERROR_CHARACTERS),
            count=entry.unreported_error_count,
            time_ns=time.time_ns(),
        )
        self._on_failure(failure)
        entry.unreported_error_count = 0
        entry.next_report_seconds = time.monotonic() + FAILURE_REPORT_INTERVAL_SECONDS
