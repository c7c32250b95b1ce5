"""Initializes the forkserver, as a side effect of being imported. No other process may import it."""

import contextlib
import ctypes
import gc
import importlib
import mmap
import re
import sys
from pathlib import Path
from types import TracebackType

from tasktap.process.bootstrap import kill_on_pipe_close
from tasktap.shm.memory import trim_heap
from tasktap.supervisor.processes import child_entry

PRELOAD_MODULE = "tasktap.workers.preload"
# The second argument in the forkserver's command line is a pipe that closes when the supervisor exits.
_PARENT_DEATH_PIPE_PATTERN = re.compile(r"forkserver import main; main\(\d+, (?P<fd>\d+),")
_MAPPING_SEPARATOR_PATTERN = re.compile(rb"\n(?=[0-9a-f]+-)")
_READ_ONLY_LIBRARY_PATTERN = re.compile(rb"(?P<start>\w+)-(?P<end>\w+) r-.p .* /.*\.so[.\d]*\n")
_NO_ANONYMOUS_PAGES_PATTERN = re.compile(rb"\nAnonymous: +0 kB")
_NO_SWAPPED_PAGES_PATTERN = re.compile(rb"\nSwap: +0 kB")


def _exit_with_supervisor() -> None:
    """The library would check the pipe only after the preload, and never while the process is stopped."""
    if match := _PARENT_DEATH_PIPE_PATTERN.search(" ".join(sys.orig_argv)):
        kill_on_pipe_close(int(match["fd"]))


def _preload_kernels() -> str | None:
    """Return an error message on failure. The forkserver continues, because only a child can report it."""
    try:
        importlib.import_module(PRELOAD_MODULE)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"cannot load the kernels: {type(error).__name__}: {first_line}"
    return None


def _release_unused_memory() -> None:
    """Release the free heap, and the compiler's pages, which are most of the resident memory."""
    trim_heap()
    libc = ctypes.CDLL(None)
    with contextlib.suppress(OSError):
        # Not psutil, which would parse every field of every mapping while the first children wait.
        for mapping in _MAPPING_SEPARATOR_PATTERN.split(Path("/proc/self/smaps").read_bytes()):
            library = _READ_ONLY_LIBRARY_PATTERN.match(mapping)
            # Pages that were never modified are read from the file again on demand.
            if (
                library
                and _NO_ANONYMOUS_PAGES_PATTERN.search(mapping)
                and _NO_SWAPPED_PAGES_PATTERN.search(mapping)
            ):
                start_address = int(library["start"], 16)
                size_bytes = int(library["end"], 16) - start_address
                libc.madvise(ctypes.c_void_p(start_address), ctypes.c_size_t(size_bytes), mmap.MADV_DONTNEED)


def _suppress_start_errors(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Print no traceback for a truncated request or a failed fork, because the supervisor reports those."""
    if not isinstance(error, EOFError | OSError):
        sys.__excepthook__(error_type, error, traceback)


_exit_with_supervisor()
gc.disable()  # The preload allocates many objects and little garbage.
child_entry.preload_error = _preload_kernels()
gc.freeze()  # Otherwise each child's collector would write to, and so copy, every page of these objects.
gc.enable()
_release_unused_memory()
sys.excepthook = _suppress_start_errors
