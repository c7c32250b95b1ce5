"""The module that the forkserver imports, so that every child inherits the loaded kernels.

If the kernel cache is cold, a helper process compiles in parallel.
"""

import contextlib
import importlib
import os
from collections.abc import Iterator, Sequence

from tasktap.jit.compiler import import_if_cached
from tasktap.process.bootstrap import kill_on_pipe_close

# Lazy, because importing it would compile kernels before `_load_kernels` starts the helper.
lazy from tasktap.workers.kernel_warmup import warm_up_kernels

# The forkserver imports these in order and the helper in reverse, so the slowest to compile are at the two
# ends.
KERNEL_MODULES = (
    "tasktap.sources.ascend.decode.device_records",
    "tasktap.sources.ascend.host.span_lookup",
    "tasktap.sources.ascend.host.launch_log",
    "tasktap.sources.ascend.decode.lookahead",
    "tasktap.sources.feed.reader",
    "tasktap.sources.recordings.reader",
    "tasktap.workers.observers.message_merger",
    "tasktap.workers.stats.timeline",
    "tasktap.workers.stats.durations",
    "tasktap.workers.observers.watcher.observer",
    "tasktap.workers.assembler.main",
)


def _load_kernels() -> None:
    if all(map(import_if_cached, KERNEL_MODULES)):
        return
    with _compile_in_helper_process(KERNEL_MODULES[::-1]):
        for module in KERNEL_MODULES:
            importlib.import_module(module)


@contextlib.contextmanager
def _compile_in_helper_process(modules: Sequence[str]) -> Iterator[None]:
    """Import `modules` in a forked process until the context exits, if there is more than one CPU.

    The helper only fills the cache. The caller compiles any module that the helper fails on or does not
    reach.
    """
    parent_death_pipe, pipe_write_fd = os.pipe()
    helper_pid = None
    with contextlib.suppress(OSError):
        if len(os.sched_getaffinity(0)) > 1:
            helper_pid = os.fork()
    if helper_pid == 0:
        try:
            os.close(pipe_write_fd)
            kill_on_pipe_close(parent_death_pipe)
            for module in modules:
                importlib.import_module(module)
        finally:
            os._exit(0)
    os.close(parent_death_pipe)
    try:
        yield
    finally:
        os.close(pipe_write_fd)  # This kills the helper.
        if helper_pid:
            with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
                os.waitpid(helper_pid, 0)


_load_kernels()
warm_up_kernels()
