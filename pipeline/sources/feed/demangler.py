"""Demangles C++ names in the reader, so that the job does not spend CPU time on it.

Back-references let a name of 300 bytes expand to gigabytes, and `__cxa_demangle` cannot be interrupted.
It therefore runs in a helper process, which executes this file. SIGPROF terminates the helper when a batch
exceeds its CPU time limit.
"""

import contextlib
import ctypes
import functools
import marshal
import signal
import subprocess
import sys
from collections.abc import Iterator

# A batch's CPU time limit is the first of these, plus the second for each name.
CPU_SECONDS_PER_BATCH = 0.05
CPU_SECONDS_PER_NAME = 20e-6
MAX_ATTEMPTS_PER_BATCH = 2  # After this many timeouts, the rest of a batch stays mangled.


def demangle_names(names: list[bytes], max_name_bytes: int) -> list[bytes]:
    """Return `names` demangled. A name that is not a C++ symbol, or that times out, is unchanged."""
    result = list(names)
    pending_indexes = [index for index, name in enumerate(names) if name.startswith(b"_Z")]
    for _ in range(MAX_ATTEMPTS_PER_BATCH):
        if not pending_indexes:
            break
        demangled_names = list(
            _request_demangled_names([names[index] for index in pending_indexes], max_name_bytes)
        )
        for index, demangled_name in zip(pending_indexes, demangled_names, strict=False):
            result[index] = demangled_name
        pending_indexes = pending_indexes[len(demangled_names) + 1 :]  # Skip the name that timed out.
    return result


@functools.cache
def _get_helper_process() -> subprocess.Popen[bytes]:
    """Start the helper on first use. It exits when this process closes the pipe."""
    return subprocess.Popen(
        [sys.executable, "-I", "-S", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )


def _request_demangled_names(names: list[bytes], max_name_bytes: int) -> Iterator[bytes]:
    """Yield a result for each of `names`, and stop early at a name that terminates the helper."""
    with contextlib.suppress(OSError):
        helper = _get_helper_process()
        assert helper.stdin
        assert helper.stdout
        try:
            marshal.dump((names, max_name_bytes), helper.stdin)
            helper.stdin.flush()
            for _ in names:
                yield marshal.load(helper.stdout)
        except EOFError, OSError:
            _get_helper_process.cache_clear()
            with helper:
                helper.kill()


def _serve_requests() -> None:
    library = ctypes.CDLL("libstdc++.so.6")  # It is installed, because NumPy depends on it.
    demangle = library["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    free = library["free"]
    free.argtypes = [ctypes.c_void_p]
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    while True:
        names, max_name_bytes = marshal.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_BATCH + CPU_SECONDS_PER_NAME * len(names))
        for name in names:
            address = demangle(name, None, None, None)
            marshal.dump(ctypes.string_at(address)[:max_name_bytes] if address else name, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            free(address)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    _serve_requests()
