"""Signals and closed pipes.

Each command's working, temporary and run directories are in one directory, so that leftover files are found.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tasktap

from support.cli_processes import list_session_pids, start_supervisor, start_tasktap, strip_log, wait_until

LONG_SOURCE = "synthetic:seconds=600"


@contextlib.contextmanager
def start_in_directory(directory, *arguments):
    environment = os.environ | {"TMPDIR": str(directory), "TASKTAP_DIR": str(directory / "run")}
    with start_tasktap(*arguments, cwd=directory, env=environment, stdout=subprocess.PIPE) as process:
        yield process


def assert_clean_exit(process, directory, *expected_statuses):
    assert process.wait() in expected_statuses
    assert (list_session_pids(process), strip_log(process.stderr.read()), list(directory.iterdir())) == (
        [],
        "",
        [],
    )


def is_importing(process, directory):
    """Return whether the signal handlers are installed. Before that, the interpreter handles Ctrl-C."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("SigCgt:")[2].split()[0], 16) >> signal.SIGTERM - 1 & 1


def has_forkserver(process, directory):
    return len(list_session_pids(process)) > 1


def has_created_file(process, directory):
    return any(directory.iterdir())


def has_sockets(process, directory):
    return any(directory.glob("*/tasktap.sockets"))


def has_children(process, directory):
    return len(list_session_pids(process)) >= 4  # With the forkserver, a producer and a worker.


def is_writing(process, directory):
    return any(path.stat().st_size > 1000 for path in directory.glob(".tasktap-*"))


def has_written_slice(process, directory):
    return any(directory.rglob("*.slice_0"))


def has_printed(process, directory):
    return process.stdout.readline()


EXPORT_ARGUMENTS = ("export", LONG_SOURCE, "-o", "a.csv")


@pytest.mark.parametrize(
    ("arguments", "is_ready"),
    [
        *(
            (EXPORT_ARGUMENTS, is_ready)
            for is_ready in (is_importing, has_forkserver, has_created_file, has_sockets)
        ),
        *((EXPORT_ARGUMENTS, is_ready) for is_ready in (has_children, is_writing)),
        (("export", LONG_SOURCE, "-o", "-"), has_printed),  # The pipe then fills up.
        (("demo", "--seconds=600"), has_children),
        (("run", LONG_SOURCE), is_importing),
        (("run", LONG_SOURCE, "--wait-for=1"), has_children),
        (("tail",), is_importing),
        (("synth", ".", "tasks=10000000"), has_written_slice),
        (("bench", "--scale=0.001", "--passes=1000"), has_sockets),
    ],
    ids=lambda value: getattr(value, "__name__", None) or value[0],
)
def test_ctrl_c_at_any_stage_leaves_no_process_and_no_file(tmp_path, arguments, is_ready):
    with start_in_directory(tmp_path, *arguments) as process:
        wait_until(lambda: is_ready(process, tmp_path))
        os.killpg(process.pid, signal.SIGINT)
        # For a supervisor that has started, a signal is the normal end.
        assert_clean_exit(process, tmp_path, *((0, 130) if arguments[0] == "run" else (130,)))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_repeated_signals_do_not_interrupt_the_cleanup(tmp_path, signal_number):
    with start_in_directory(tmp_path, *EXPORT_ARGUMENTS) as process:
        wait_until(lambda: is_writing(process, tmp_path))
        wait_until(lambda: process.send_signal(signal_number) or process.poll() is not None)
        assert_clean_exit(process, tmp_path, 128 + signal_number, -signal_number)


def test_run_stops_when_any_thread_receives_the_signal(run_directory):
    with start_supervisor(run_directory, LONG_SOURCE) as process:
        wait_until(lambda: tasktap.status(run_directory).channels)
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            if int(thread.name) != process.pid:
                ctypes.CDLL(None).tgkill(process.pid, int(thread.name), signal.SIGTERM)
        assert process.wait() == 0


@pytest.mark.parametrize("arguments", [("export", LONG_SOURCE, "-o", "-"), ("demo", "--seconds=600")])
def test_command_with_closed_pipe_exits_without_a_message(tmp_path, arguments):
    with start_in_directory(tmp_path, *arguments) as process:
        process.stdout.readline()
        process.stdout.close()
        assert_clean_exit(process, tmp_path, 1)


def test_idle_tail_with_closed_pipe_exits(tmp_path, run_directory):
    (directory := tmp_path / "tail").mkdir()
    with (
        start_supervisor(run_directory, LONG_SOURCE, "--wait-for=1"),
        start_in_directory(directory, "tail", "--events", "--dir", run_directory) as process,
    ):
        assert "channel_opened" in process.stdout.readline()
        process.stdout.close()
        assert_clean_exit(process, directory, 1)
        wait_until(lambda: tasktap.status(run_directory).subscribers == 0)


def test_interrupt_suppressed_by_a_library_still_ends_the_command():
    code = """
import contextlib, signal, threading
from tasktap.scripts import exit_handling, signals

def command():
    with signals.allow_interrupts():
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        threading.Event().wait()

signals.install_handlers()
exit_handling.run_with_exit_handling(command)
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 128 + signal.SIGTERM
