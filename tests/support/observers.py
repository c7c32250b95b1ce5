"""Observers that a real supervisor loads by name in the fault injection tests."""

import os
from pathlib import Path

import msgspec

import tasktap

LOG_DIRECTORY_VARIABLE = "TEST_OBSERVER_LOG_DIRECTORY"


class LoggingObserver(tasktap.Observer):
    """Appends one JSON line per call, in a single write, to a file that is named after the class."""

    def __init__(self):
        path = Path(os.environ[LOG_DIRECTORY_VARIABLE]) / type(self).__name__
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def on_tasks(self, batch):
        end_ns = int(batch.to_numpy()["end_ns"].max())
        self._write_entry(
            type="tasks", channel=batch.channel, first=batch.first, tasks=len(batch), end_ns=end_ns
        )

    def on_event(self, event):
        self._write_entry(**msgspec.to_builtins(event))

    def on_end(self):
        self._write_entry(type="end")

    def _write_entry(self, **entry):
        os.write(self._fd, msgspec.json.encode(entry) + b"\n")


class SecondLoggingObserver(LoggingObserver):
    """Logs to a second file."""


class CrashingObserver(tasktap.Observer):
    """Exits at each batch of device 1. Its progress on other devices must not mask the crash loop."""

    def on_tasks(self, batch):
        if batch.device == 1:
            os._exit(3)
