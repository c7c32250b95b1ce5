"""The `tasktap` command inside the test process, for commands that start no child process."""

import contextlib
import gc
import io
import subprocess
import sys

import pytest

from tasktap.scripts import exit_handling, signals
from tasktap.scripts.cli import app
from tasktap.supervisor.processes import forkserver


def run_tasktap_in_process(*arguments):
    """Return a `CompletedProcess`, like `run_tasktap`. Changes to the whole process at exit are disabled."""
    arguments = list(map(str, arguments))
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    stderr = io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        patch.setattr(exit_handling, "_exit_without_flush", sys.exit)
        patch.setattr(signals, "ignore_signals", lambda: None)
        patch.setattr(forkserver, "shut_down_forkserver", lambda: None)
        patch.setattr(gc, "freeze", lambda: None)
        with pytest.raises(SystemExit) as exit_info:
            exit_handling.run_with_exit_handling(lambda: app(arguments, prog_name="tasktap"))
    stdout_text = stdout.buffer.getvalue().decode(errors="surrogateescape")
    return subprocess.CompletedProcess(arguments, exit_info.value.code, stdout_text, stderr.getvalue())
