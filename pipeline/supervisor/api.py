"""`tasktap.Supervisor`, the public API that runs a supervisor inside a program's `with` block."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from tasktap.client.observer import Observer, ObserverList
from tasktap.client.subscription import Subscription, subscribe
from tasktap.schemas.settings import make_settings
from tasktap.supervisor.runner import SupervisorRunner

SUBSCRIBE_TIMEOUT_SECONDS = 30


class Supervisor:
    """Reads `sources` for the duration of the `with` block. Leaving the block stops the run gracefully.

    observers: an instance runs in a thread of this process, and a MODULE:CLASS string in a child process.
    directory: the run directory. The default is a private temporary directory.
    settings: the other options of `tasktap run`, with underscores.
    """

    def __init__(
        self,
        *sources: str | os.PathLike[str],
        observers: Iterable[Observer | str] = (),
        directory: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        observers = list(observers)
        observer_instances = [observer for observer in observers if not isinstance(observer, str)]
        observer_targets = [observer for observer in observers if isinstance(observer, str)]
        self.observers = ObserverList(observer_instances, lambda event: self._runner.publish_event(event))
        self._sources = [os.fspath(source) for source in sources] or ["feed"]
        self._settings = {**settings, "observers": observer_targets}
        self._directory = directory
        self._observer_error: BaseException | None = None
        self._observer_thread: threading.Thread | None = None

    @property
    def directory(self) -> Path:
        """The run directory, which `subscribe`, `status`, `scale` and `Feed` take."""
        return self._runner.directory

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            directory = self._directory or stack.enter_context(tempfile.TemporaryDirectory(prefix="tasktap-"))
            settings = make_settings({**self._settings, "directory": os.fspath(directory)})
            self._runner = SupervisorRunner(self._sources, settings)
            subscription = None
            if list(self.observers):
                subscription = subscribe(
                    directory,
                    snapshot_seconds=self.observers.snapshot_seconds,
                    timeout=SUBSCRIBE_TIMEOUT_SECONDS,
                )
                self._runner.add_expected_subscriber(subscription.name)
            stack.callback(self._join_observer_thread)
            stack.enter_context(self._runner)
            if subscription:
                self._observer_thread = threading.Thread(
                    target=self._run_observers, args=(subscription.__enter__(),), name="tasktap-observers"
                )
                self._observer_thread.start()
            self._runner.wait_until_children_ready()
            self._resources = stack.pop_all()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._resources:
            if error_type is None:
                self.stop()
                self.wait()

    def stop(self) -> None:
        """Stop reading, publish what has been read, and end the run. This does not block."""
        self._runner.stop()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the run to end, and raise `TasktapError` if it failed. Return False after `timeout`."""
        if not self._runner.wait(timeout):
            return False
        self._join_observer_thread()
        if self._observer_error:
            raise self._observer_error
        return True

    def _run_observers(self, subscription: Subscription) -> None:
        try:
            with subscription:
                self.observers.follow(subscription)
        except BaseException as error:
            self._observer_error = error

    def _join_observer_thread(self) -> None:
        if self._observer_thread:
            self._observer_thread.join()
