"""Reads a plain or gzipped trace file in blocks, and enforces the limit on its decompressed size."""

import io
import os
from collections.abc import Callable, Iterator

from isal import igzip, isal_zlib

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.limits import MIB

MAX_TRACE_BYTES = 8 * 1024 * MIB
READ_BLOCK_BYTES = 2 * MIB
TRACE_TRUNCATED_MESSAGE = "the trace is cut short; was it copied in full, and has its writer finished?"
_GZIP_MAGIC = b"\x1f\x8b"


def read_decompressed_blocks(
    file: io.BufferedReader, advance_progress: Callable[[float], None]
) -> Iterator[bytes]:
    """Yield the text of `file`. After each block, call `advance_progress` with the file bytes consumed."""
    file_bytes = os.fstat(file.fileno()).st_size
    is_compressed = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
    read_block = igzip.GzipFile(fileobj=file).read if is_compressed else file.read
    consumed_bytes = 0
    decompressed_bytes = 0
    is_total_size_checked = False
    try:
        while block := read_block(READ_BLOCK_BYTES):
            # The size is checked after the yield, so that a large file that is not a trace is reported as
            # such, and not as too large.
            yield block
            advance_progress(file.tell() - consumed_bytes)
            consumed_bytes = file.tell()
            decompressed_bytes += len(block)
            _check_trace_size(max(file_bytes, decompressed_bytes))
            # Gzip stores only 32 bits of the size, so the total is extrapolated from the ratio so far.
            # Decompressing without parsing then reaches the limit many times faster.
            may_exceed_limit = decompressed_bytes * file_bytes > MAX_TRACE_BYTES * consumed_bytes
            if is_compressed and may_exceed_limit and not is_total_size_checked:
                _check_decompressed_size(file)
                is_total_size_checked = True
    except EOFError:
        raise TasktapError(TRACE_TRUNCATED_MESSAGE) from None
    except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise TasktapError(f"its gzip data is damaged ({error})") from None


def _check_decompressed_size(file: io.BufferedReader) -> None:
    """Decompress all of `file` to check its size, and then restore its position."""
    original_position = file.tell()
    file.seek(0)
    gzip_file = igzip.GzipFile(fileobj=file)
    buffer = bytearray(READ_BLOCK_BYTES)
    decompressed_bytes = 0
    while block_bytes := gzip_file.readinto(buffer):
        decompressed_bytes += block_bytes
        _check_trace_size(decompressed_bytes)
    file.seek(original_position)


def _check_trace_size(size_bytes: int) -> None:
    if size_bytes > MAX_TRACE_BYTES:
        raise TasktapError(
            f"a trace may be at most {MAX_TRACE_BYTES >> 30} GiB uncompressed; profile fewer steps"
        )
