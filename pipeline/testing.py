"""A pytest plugin for testing observers."""

from collections.abc import Callable
from pathlib import Path

import pytest

# Lazy, because pytest loads this plugin in every session, including those that do not use the fixture.
lazy from tasktap.client.observer import Observer
lazy from tasktap.sources.synthetic.capture_writer import write_synthetic_capture
lazy from tasktap.sources.synthetic.options import parse_workload
lazy from tasktap.supervisor.api import Supervisor


@pytest.fixture
def tasktap_play(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., None]:
    """Return `play(*observers, workload="tasks=1000")`, which delivers every task through a real pipeline.

    `workload` is the options of a `synthetic:` source, or the `Path` of a capture. `play` re-raises the
    first exception that an observer raised.
    """

    def play_workload(*observers: Observer, workload: str | Path = "tasks=1000") -> None:
        if isinstance(workload, str):
            # A capture waits for a slow observer, whereas a live source would drop tasks.
            workload = write_synthetic_capture(tmp_path_factory.mktemp("tasktap"), parse_workload(workload))
        with Supervisor(workload, observers=observers, plugins=False) as supervisor:
            supervisor.wait()
        if supervisor.observers.errors:
            raise supervisor.observers.errors[0]

    return play_workload
