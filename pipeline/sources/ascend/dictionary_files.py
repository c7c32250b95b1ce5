"""Reads the text of a capture's hash_dic and type_info_dic series."""

import codecs
from pathlib import Path

from tasktap.schemas.attributes import FIELD_SEPARATOR
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.limits import MIB
from tasktap.sources.ascend.slice_files import SliceListing
from tasktap.sources.base import SourceLoss

MAX_DICTIONARY_BYTES = 512 * MIB


def read_dictionary_text(listing: SliceListing, series_name: str, losses: list[SourceLoss]) -> bytes:
    """Return the sanitized text of a finished series, and append its holes to `losses`."""
    slices = listing.list_slices(series_name)
    check_dictionary_size(listing.directory / series_name, sum(file.size_bytes for file in slices))
    segments: list[list[bytes]] = [[]]  # A hole starts a new segment.
    for slice_file in slices:
        if slice_file.preceding_deleted_count:
            losses.append(make_dictionary_loss(series_name, slice_file.preceding_deleted_count))
            segments.append([])
        text = Path(slice_file.path).read_bytes() if slice_file.path else b""
        segments[-1].append(text)
        if _is_truncated(text, slice_file.read_closed_size()):
            losses.append(make_dictionary_loss(series_name, deleted_slice_count=0))
            segments.append([])
    *texts_before_holes, last_text = (b"".join(segment) for segment in segments)
    return sanitize_dictionary_text(b"".join([*map(strip_partial_line, texts_before_holes), last_text]))


def make_dictionary_loss(series_name: str, deleted_slice_count: int) -> SourceLoss:
    """Return the loss of `deleted_slice_count` slices or, if that is 0, of the end of one slice."""
    cause = "slices deleted" if deleted_slice_count else "incomplete slice"
    return SourceLoss(
        reason=f"{cause} in {series_name}", count=deleted_slice_count or 1, unit="names", lower_bound=True
    )


def strip_partial_line(text: bytes) -> bytes:
    """Remove whatever follows the last newline, because a truncated name would be a wrong name."""
    return text[: text.rfind(b"\n") + 1]


def check_dictionary_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_DICTIONARY_BYTES:
        raise TasktapError(f"{path}: a dictionary may be at most {MAX_DICTIONARY_BYTES // MIB} MiB")


def sanitize_dictionary_text(lines: bytes) -> bytes:
    """Remove a byte-order mark, and replace invalid UTF-8 and FIELD_SEPARATOR with U+FFFD."""
    text = lines.removeprefix(codecs.BOM_UTF8).decode(errors="replace")
    return text.replace(FIELD_SEPARATOR, "\N{REPLACEMENT CHARACTER}").encode()


def _is_truncated(text: bytes, closed_size_bytes: int) -> bool:
    """Return whether `text` is shorter than the size in its `.done` file.

    An editor may have added a byte-order mark and carriage returns, and removed the last newline.
    """
    if len(text) == closed_size_bytes:
        return False
    original_size_bytes = len(text.removeprefix(codecs.BOM_UTF8)) - text.count(b"\r\n")
    if not text.endswith(b"\n"):
        original_size_bytes += 1
    return original_size_bytes < closed_size_bytes
