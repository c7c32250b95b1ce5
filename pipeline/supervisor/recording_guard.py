"""Marks a recorded run as live, and publishes a gap if the run ends before its recording is complete.

The supervisor locks the marker, because it outlives each restart of the recorder. A SQL query cannot test
the marker's lock, so a shell process waits for the supervisor's exit and then moves the gap into `events`.
"""

import contextlib
import logging
import subprocess
from pathlib import Path

from tasktap.recording import run_markers

EXIT_TIMEOUT_SECONDS = 2.0
# `read` returns when the supervisor closes the pipe or exits. $1 is the marker, which a clean end removes.
# $2 is the pending gap file, and $3 is its destination.
_GUARD_SCRIPT = 'trap "" HUP INT TERM; read -r _; [ -e "$1" ] && mv "$2" "$3" && rm -f "$1"'

logger = logging.getLogger("tasktap")


class RecordingGuard:
    def __init__(self, directory: str | None, run_id: str) -> None:
        """`directory` is that of `--record`. If it is None, the guard does nothing."""
        self._directory = directory
        self._run_id = run_id
        self._resources = contextlib.ExitStack()

    def start(self) -> None:
        """Call this after the recorder has validated the directory, and before any channel opens."""
        if not self._directory:
            return
        directory = Path(self._directory).absolute()
        script_arguments = [
            run_markers.get_marker_path(directory, self._run_id),
            run_markers.get_pending_gap_path(directory, self._run_id),
            run_markers.get_unclean_path(directory, self._run_id),
        ]
        try:
            self._resources.enter_context(run_markers.lock_run_marker(directory, self._run_id))
            process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD_SCRIPT, "tasktap-recording-guard", *script_arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # It must survive a SIGKILL to the supervisor's process group.
            )
        except OSError as error:  # The recorder retries the marker at each segment, and reports failures.
            logger.warning("cannot guard the recording in %s: %s", directory, error.strerror)
            return
        self._resources.callback(_stop_guard_process, process)

    def close(self) -> None:
        """Call this after the recorder has exited."""
        self._resources.close()


def _stop_guard_process(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):  # The file system may hang.
        process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
