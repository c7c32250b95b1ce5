"""The files that distinguish a live run from one that ended uncleanly.

    RUN.open                          Empty. It exists from before the run's first channel until its last
                                      segment is written. The supervisor and the recorder hold read locks.
    .RUN.gap                          An events file with the gap of an unclean end, written in advance.
    events/RUN-unclean.parquet        That file, once the supervisor's guard process has published it.
    events/NUMBER-RUN-unclean.parquet The same, once a later run has given it a segment number.

The locks are open file description locks, because a reader can test one without acquiring it.
"""

import contextlib
import fcntl
import os
import re
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tasktap.schemas.recording import EVENTS_TABLE

_MARKER_NAME_PATTERN = re.compile(r"([0-9a-f]+)\.open")
_UNCLEAN_NAME_PATTERN = re.compile(r"(?:([0-9]{10})-)?([0-9a-f]+)-unclean\.parquet")
_FLOCK_STRUCT = struct.Struct("hhqqi4x")  # struct flock: l_type, l_whence, l_start, l_len, l_pid.
_WHOLE_FILE_READ_LOCK = _FLOCK_STRUCT.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
_WHOLE_FILE_WRITE_LOCK = _FLOCK_STRUCT.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


class RecordedRunStates(NamedTuple):
    live_runs: set[str]
    unclean_runs: set[str]


def get_marker_path(directory: Path, run: str) -> Path:
    return directory / f"{run}.open"


def get_pending_gap_path(directory: Path, run: str) -> Path:
    return directory / f".{run}.gap"


def get_unclean_path(directory: Path, run: str, segment_number: int | None = None) -> Path:
    prefix = "" if segment_number is None else f"{segment_number:010}-"
    return directory / EVENTS_TABLE / f"{prefix}{run}-unclean.parquet"


def lock_run_marker(directory: Path, run: str) -> BinaryIO:
    """Create the marker of `run` if it is missing. The run is live until the returned file is closed."""
    marker_path = get_marker_path(directory, run)
    # A new marker is locked under a hidden name, so that no reader sees it unlocked.
    path = marker_path if marker_path.exists() else directory / f".{marker_path.name}"
    with contextlib.ExitStack() as error_cleanup:
        file = error_cleanup.enter_context(path.open("a+b"))
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, _WHOLE_FILE_READ_LOCK)
        with contextlib.suppress(FileNotFoundError):  # The run's other process renamed it first.
            path.rename(marker_path)
        os.fsync(file.fileno())
        error_cleanup.pop_all()
    return file


def list_unclean_files(directory: Path) -> dict[str, int | None]:
    """Return the segment number of each run with a published gap, or None if it has no number yet."""
    matches = map(_UNCLEAN_NAME_PATTERN.fullmatch, os.listdir(directory / EVENTS_TABLE))  # noqa: PTH208
    return {match[2]: int(match[1]) if match[1] else None for match in matches if match}


def read_run_states(directory: Path) -> RecordedRunStates:
    """Return the live and the unclean runs. A run in neither set ended cleanly, or predates markers."""
    states = RecordedRunStates(live_runs=set(), unclean_runs=set())
    matches = map(_MARKER_NAME_PATTERN.fullmatch, os.listdir(directory))  # noqa: PTH208
    for run in (match[1] for match in matches if match):
        path = get_marker_path(directory, run)
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            lock = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE_WRITE_LOCK)
            if _FLOCK_STRUCT.unpack(lock)[0] != fcntl.F_UNLCK:
                states.live_runs.add(run)
            elif path.exists():  # A clean end removes the marker before it releases the lock.
                states.unclean_runs.add(run)
    # These files are listed after the markers, because a gap is published before its marker is removed.
    with contextlib.suppress(FileNotFoundError):  # A copy of only the tasks is still readable.
        states.unclean_runs.update(list_unclean_files(directory))
    return states
