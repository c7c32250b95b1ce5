"""Validates a run's sources and settings, and runs its event loop in a thread during a `with` block."""

import contextlib
import os
import threading
from collections.abc import Sequence
from typing import Self

import msgspec

from tasktap.net import curve_keys
from tasktap.net.gateway_address import GatewayAddress
from tasktap.run_directory import RunDirectory, resolve_run_directory
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import EventMessage
from tasktap.schemas.nats import check_team_name, is_nats_url
from tasktap.schemas.settings import Settings
from tasktap.sources.planner import plan_sources, resolve_sources
from tasktap.sources.progress_reporter import ProgressReporter, ignore_progress
from tasktap.sources.recordings.host_assignment import assign_recording_hosts
from tasktap.supervisor.event_loop import IterationCallback, SupervisorEventLoop
from tasktap.supervisor.run_log import logger
from tasktap.util.host_name import get_host_name
from tasktap.vendors.registry import check_endpoints
lazy from tasktap.nats.auth import build_connect_options

READY_POLL_INTERVAL_SECONDS = 0.05


class SupervisorRunner:
    def __init__(
        self, sources: Sequence[str], settings: Settings, progress: ProgressReporter = ignore_progress
    ) -> None:
        """Check the sources and settings. Nothing starts until the `with` block."""
        _validate_gateway_settings(settings)
        check_endpoints(settings.endpoints)
        if any(map(is_nats_url, sources)):
            raise TasktapError("the fleet is not a source; give its URL with --nats, to run, tail or top")
        sources = resolve_sources(sources)
        self._sources_description = (
            f"the source {sources[0]}" if len(sources) == 1 else f"{len(sources)} sources"
        )
        self.sources = assign_recording_hosts(plan_sources(sources, settings, progress))
        self.directory = resolve_run_directory(settings.directory)
        self._settings = _resolve_fleet_settings(settings)
        self.on_iteration: IterationCallback = lambda state, all_children_ready: None
        self._expected_subscribers: list[str] = []
        self._event_loop_error: BaseException | None = None
        self._finished_event = threading.Event()

    @property
    def expected_record_count(self) -> int | None:
        """The total record count of the sources, or None if it is unknown or unbounded."""
        if any(source.is_open_ended for source in self.sources):
            return None
        record_counts = [plan.expected_record_count for source in self.sources for plan in source.channels]
        if None in record_counts:
            return None
        return sum(count for count in record_counts if count is not None)

    def add_expected_subscriber(self, subscriber_name: str) -> None:
        """Make `subscriber_name` a waited-for subscriber. Call this before the `with` block."""
        self._expected_subscribers.append(subscriber_name)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            directory = stack.enter_context(RunDirectory.acquire_lock(self.directory, self._settings.group))
            self._event_loop = SupervisorEventLoop(
                self.sources, self._settings, directory, self._expected_subscribers
            )
            stack.callback(self._event_loop.close)
            logger.info(
                "run %s started in %s (pid %d) with %s",
                self._event_loop.run_id,
                self.directory,
                os.getpid(),
                self._sources_description,
            )
            resources = stack.pop_all()  # The thread releases them when the loop returns.
            threading.Thread(
                target=self._run_event_loop, args=(resources,), name="tasktap-supervisor"
            ).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._event_loop.request_abort()
        self._finished_event.wait()

    def stop(self) -> None:
        """Stop reading, publish what has been read, and end the run. This is safe in a signal handler."""
        self._event_loop.request_stop()

    def publish_event(self, event: EventMessage) -> None:
        self._event_loop.enqueue_event(event)

    def wait_until_children_ready(self) -> None:
        """Block until every essential child has started or the run has ended. Raise if the run failed."""
        while not (self._event_loop.children_ready_event.wait(READY_POLL_INTERVAL_SECONDS) or self.wait(0)):
            pass

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the run to end, and raise if it failed. Return False after `timeout` seconds."""
        if not self._finished_event.wait(timeout):
            return False
        if self._event_loop_error:
            raise self._event_loop_error
        errors = self._event_loop.list_errors()
        if len(errors) > 1:
            raise TasktapError(f"{errors[0]} (and {len(errors) - 1} more errors)")
        if errors:
            raise TasktapError(errors[0])
        return True

    def _run_event_loop(self, resources: contextlib.ExitStack) -> None:
        try:
            with resources:
                self._event_loop.run(self.on_iteration)
        except BaseException as error:
            self._event_loop_error = error
        finally:
            self._finished_event.set()


def _resolve_fleet_settings(settings: Settings) -> Settings:
    """Validate the NATS settings, and return `settings` with the default login and host name filled in."""
    if settings.nats is None:
        if settings.nats_tasks or settings.nats_teams or settings.nats_host:
            raise TasktapError("--nats-tasks, --nats-team and --nats-host go with --nats")
        return settings
    login = settings.nats_login.fill_from_environment()
    build_connect_options(login, settings.nats)  # This raises if the login is invalid.
    for team in settings.nats_teams:
        check_team_name("--nats-team", team)
    return msgspec.structs.replace(
        settings, nats_login=login, nats_host=settings.nats_host or get_host_name()
    )


def _validate_gateway_settings(settings: Settings) -> None:
    if settings.listen is None:
        if settings.key or settings.allow:
            raise TasktapError("--key and --allow require --listen")
        return
    is_loopback = GatewayAddress.parse(settings.listen).is_loopback
    if settings.key and settings.allow:
        curve_keys.load_key_pair(settings.key)
        curve_keys.load_allowed_keys(settings.allow)
    elif settings.key or settings.allow or not is_loopback:
        raise TasktapError(
            f"listening on {settings.listen} needs both --key and --allow; see `tasktap keygen --help`"
        )
