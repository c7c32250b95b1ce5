"""Finds the files under a path that may be traces."""

import os
import re
import stat
from pathlib import Path

from tasktap.schemas.recording import RECORDING_MARKER_FILE_NAME
from tasktap.schemas.source_plans import SkippedPath

NO_GPU_TASKS_MESSAGE = (
    "this trace has no GPU tasks; profile with ProfilerActivity.CUDA, "
    "or for Ascend give the capture directory"
)
_TRACE_FILE_PATTERN = re.compile(r".+\.(?:json|json\.gz|trace\.gz)", re.IGNORECASE | re.DOTALL)
# Kineto renames this file when the trace is complete.
_UNFINISHED_FILE_PATTERN = re.compile(r".+\.json\.tmp", re.DOTALL)
_ARCHIVED_FILE_PATTERN = re.compile(r".+\.json\.(?:zst|xz|bz2|lz4|zip)", re.IGNORECASE | re.DOTALL)
# Ascend's tools export captures to the last two directories, as large Chrome traces without GPU tasks.
_IGNORED_NAME_PATTERN = re.compile(
    r"\.|(?:lost\+found|__MACOSX|ASCEND_PROFILER_OUTPUT|mindstudio_profiler_output)$"
)
_CAPTURE_CONTROL_FILE_PATTERN = re.compile(
    r"(?:device_[0-9]+|host)/(?:info|sample|incompatible_features)\.json"
    r"|[^/]*/profiler_(?:info(?:_[0-9]+)?|metadata)\.json"
)


def find_trace_files(root: Path) -> tuple[dict[Path, int], list[SkippedPath]]:
    """Return the size of each candidate, in path order (rank 2 before rank 10), and the skipped paths."""
    size_by_path = {}
    skipped_paths = []
    visited_file_ids = set()
    pending_paths = [root]

    def skip_path(path: Path, cause: str, *, is_loss: bool) -> None:
        skipped_paths.append(SkippedPath(path=str(path), cause=cause, is_loss=is_loss))

    while pending_paths:
        path = pending_paths.pop()
        try:
            file_status = path.stat()
            is_directory = stat.S_ISDIR(file_status.st_mode)
            if not (is_directory or path == root or _is_candidate_name(path.name)):
                continue
            file_id = (file_status.st_dev, file_status.st_ino)
            if file_id in visited_file_ids:  # Links may form a cycle, or refer to one trace twice.
                continue
            visited_file_ids.add(file_id)
            child_names = _list_directory(path) if is_directory else []
        except OSError as error:
            cause = str(error.strerror)
            is_loss = True
            if isinstance(error, FileNotFoundError) and os.path.islink(path):  # noqa: PTH114
                cause = "the target of the symbolic link does not exist"
                # A name without a suffix may have been a directory.
                is_loss = _is_candidate_name(path.name) or not path.suffix
            skip_path(path, cause, is_loss=is_loss)
            continue
        if RECORDING_MARKER_FILE_NAME in child_names and path != root:
            skip_path(path, "a recording is read only if its own directory is the source", is_loss=False)
        elif is_directory:
            pending_paths += (path / name for name in sorted(child_names, key=_pad_numbers, reverse=True))
        elif not stat.S_ISREG(file_status.st_mode):
            skip_path(path, "not a regular file", is_loss=False)
        elif path != root and _UNFINISHED_FILE_PATTERN.fullmatch(path.name):
            skip_path(path, "the profiler has not finished writing this file", is_loss=True)
        elif path != root and _ARCHIVED_FILE_PATTERN.fullmatch(path.name):
            skip_path(path, "unsupported compression; decompress it, or use gzip", is_loss=True)
        elif path == root or not _is_capture_control_file(path):
            size_by_path[path] = file_status.st_size
    return size_by_path, skipped_paths


def _list_directory(directory: Path) -> list[str]:
    with os.scandir(directory) as entries:
        return [
            entry.name
            for entry in entries
            if not _IGNORED_NAME_PATTERN.match(entry.name)
            and (entry.is_symlink() or entry.is_dir() or _is_candidate_name(entry.name))
        ]


def _is_candidate_name(name: str) -> bool:
    return any(
        pattern.fullmatch(name)
        for pattern in (_TRACE_FILE_PATTERN, _UNFINISHED_FILE_PATTERN, _ARCHIVED_FILE_PATTERN)
    )


def _is_capture_control_file(path: Path) -> bool:
    return _CAPTURE_CONTROL_FILE_PATTERN.fullmatch(f"{path.absolute().parent.name}/{path.name}") is not None


def _pad_numbers(name: str) -> str:
    """Return a sort key that orders the numbers in `name` by value."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)
