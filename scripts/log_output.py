"""Non-blocking output of the log of `tasktap run` to standard error."""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator

from tasktap.scripts.terminal import escape_unprintable

MAX_QUEUED_LOG_RECORDS = 4096
DRAIN_TIMEOUT_SECONDS = 0.5
_STDERR_FD = 2


class _BackgroundHandler(logging.Handler):
    """Formats records in the caller's thread and writes them in another. A full queue drops and counts them.

    `QueueListener` with a `StreamHandler` would hold the locks of the handler and of `sys.stderr` during a
    blocked write, and the interpreter needs both to exit.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(MAX_QUEUED_LOG_RECORDS)
        self._dropped_count = 0
        self._writer_thread = threading.Thread(target=self._write_lines, name="tasktap-log", daemon=True)
        self._writer_thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        line = escape_unprintable(self.format(record)) + "\n"
        if self._dropped_count:
            line = f"{self._dropped_count:,} log records were dropped: standard error was blocked\n{line}"
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self._dropped_count += 1
        else:
            self._dropped_count = 0

    def drain_queue(self) -> None:
        self._lines.shutdown()
        self._writer_thread.join(DRAIN_TIMEOUT_SECONDS)

    def _write_lines(self) -> None:
        with contextlib.suppress(queue.ShutDown):
            while True:
                line = self._lines.get()
                with contextlib.suppress(OSError):
                    os.write(_STDERR_FD, line.encode())


@contextlib.contextmanager
def log_to_stderr(level: str) -> Iterator[None]:
    handler = _BackgroundHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("tasktap")
    logger.setLevel(level.upper())
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.drain_queue()
