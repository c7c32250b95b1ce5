"""A run that exists for one command. The run waits for that command's subscription, and so loses nothing."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence

import msgspec

from tasktap.client.event_types import Event
from tasktap.client.subscription import Subscription, subscribe
from tasktap.schemas.errors import RunLost, TasktapError
from tasktap.schemas.events import ChannelClosed, ProcessFailed
from tasktap.schemas.settings import Settings
from tasktap.scripts import signals
from tasktap.scripts.skipped_paths import print_skipped_paths
from tasktap.scripts.terminal import show_progress_bar
from tasktap.supervisor.runner import SupervisorRunner

SUBSCRIBE_TIMEOUT_SECONDS = 30
SUPERVISOR_EXIT_TIMEOUT_SECONDS = 5
RECORDS_PER_ROW = 2  # A start record and an end record.


@contextlib.contextmanager
def start_temporary_run(
    sources: Sequence[str], settings: Settings, snapshot_seconds: float | None = None, team: str | None = None
) -> Iterator[tuple[SupervisorRunner, Subscription]]:
    """Start a run and subscribe to it. Without `settings.directory`, it uses a temporary run directory."""
    with contextlib.ExitStack() as stack:
        directory = settings.directory or stack.enter_context(tempfile.TemporaryDirectory(prefix="tasktap-"))
        with signals.allow_interrupts():
            supervisor = SupervisorRunner(
                sources, msgspec.structs.replace(settings, directory=directory), show_progress_bar
            )
        print_skipped_paths(supervisor.sources)
        subscription = subscribe(
            directory, timeout=SUBSCRIBE_TIMEOUT_SECONDS, snapshot_seconds=snapshot_seconds, team=team
        )
        supervisor.add_expected_subscriber(subscription.name)
        stack.enter_context(supervisor)
        try:
            with subscription:
                yield supervisor, subscription
        except TasktapError as error:
            # If the supervisor has failed, `wait` raises its error, which is the root cause.
            supervisor.wait(SUPERVISOR_EXIT_TIMEOUT_SECONDS if isinstance(error, RunLost) else 0)
            raise
        with handle_run_signals(supervisor, settings):
            signals.wait_interruptibly(supervisor.wait)


def handle_run_signals(
    supervisor: SupervisorRunner, settings: Settings
) -> contextlib.AbstractContextManager[None]:
    """Make a signal stop a `--follow` run cleanly, which is its normal end, and abort any other run."""
    return signals.call_on_signal(supervisor.stop) if settings.follow else signals.allow_interrupts()


def raise_on_failure_event(event: Event) -> None:
    """Raise if `event` means that the run cannot deliver all tasks of its sources."""
    match event:
        case ChannelClosed(error=str()):
            raise TasktapError(f"device {event.device} of {event.source}: {event.error}")
        case ProcessFailed():
            raise TasktapError(f"{event.process} is in a crash loop: {event.reason}")
