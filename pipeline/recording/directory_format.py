"""Lists, opens and version-checks the files of a recording."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
lazy import pyarrow.parquet

from tasktap.schemas import recording
from tasktap.schemas.errors import TasktapError

_SEGMENT_NAME_PATTERN = re.compile(r"([0-9]{10})-([0-9a-f]+)\.parquet")
_MAX_MARKER_BYTES = 4096
_MAX_ERROR_CHARACTERS = 200


class RecordingSegment(NamedTuple):
    """The files of one rotation: tasks, and optionally events. `number` keeps increasing across runs."""

    number: int
    run: str

    def get_path(self, directory: Path, table: str = recording.TASKS_TABLE) -> Path:
        return directory / table / f"{self.number:010}-{self.run}.parquet"


def is_recording_directory(directory: Path) -> bool:
    return os.path.isfile(directory / recording.RECORDING_MARKER_FILE_NAME)  # noqa: PTH113


def check_recording_version(directory: Path) -> None:
    marker_path = directory / recording.RECORDING_MARKER_FILE_NAME
    with translate_read_errors(marker_path), marker_path.open("rb") as file:
        _check_format_version(directory, file.read(_MAX_MARKER_BYTES).decode("utf-8-sig").encode())


def list_segments(directory: Path, table: str = recording.TASKS_TABLE) -> list[RecordingSegment]:
    matches = map(_SEGMENT_NAME_PATTERN.fullmatch, os.listdir(directory / table))  # noqa: PTH208
    return sorted(RecordingSegment(int(match[1]), match[2]) for match in matches if match)


@contextlib.contextmanager
def open_segment(path: Path, **options: Any) -> Iterator[tuple[Any, recording.SegmentManifest]]:
    """Yield the `ParquetFile` at `path`, opened with `options`, and its manifest.

    Raises FileNotFoundError if a recorder has deleted the segment to stay within its limits.
    """
    with path.open("rb") as file, parse_segment(file, path, **options) as segment:
        yield segment


@contextlib.contextmanager
def parse_segment(
    file: BinaryIO, path: Path, **options: Any
) -> Iterator[tuple[Any, recording.SegmentManifest]]:
    """Like `open_segment`, for a `file` that is already open. Errors name `path`."""
    with translate_read_errors(path):
        parquet = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True, **options)
        manifest_json = (parquet.metadata.metadata or {}).get(recording.MANIFEST_METADATA_KEY)
        if not manifest_json:
            raise ValueError("it has no manifest")
        _check_format_version(path, manifest_json)
        yield parquet, msgspec.json.decode(manifest_json, type=recording.SegmentManifest)


@contextlib.contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert I/O and decoding errors to a TasktapError that names `path`."""
    try:
        yield
    except (OSError, ValueError, KeyError, msgspec.DecodeError) as error:
        if cause := getattr(error, "strerror", None):
            raise TasktapError(f"{path}: {cause}") from None
        detail = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
        raise TasktapError(f"{path}: this file is damaged ({detail})") from None


def _check_format_version(path: Path, json_text: bytes) -> None:
    version = msgspec.json.decode(json_text, type=recording.RecordingVersion).version
    if version > recording.RECORDING_FORMAT_VERSION:
        raise TasktapError(
            f"{path}: this recording has format version {version}, and this tasktap knows only up to "
            f"{recording.RECORDING_FORMAT_VERSION}; upgrade tasktap"
        )
