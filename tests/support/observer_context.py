"""Contexts for running a built-in observer in the test's own process."""

import mmap
from pathlib import Path

from tasktap.schemas.control import SubscriberPosition
from tasktap.workers.observers.built_in import ObserverContext


def make_observer_context(settings, **fields):
    default_fields = {
        "run_directory": Path(),
        "persistent_state": memoryview(mmap.mmap(-1, 1 << 20)),
        "send_heartbeat": lambda: None,
        "get_position": lambda: SubscriberPosition.from_run_start("run"),
        "find_history": lambda channel: None,
    }
    return ObserverContext(settings=settings, **default_fields | fields)
