"""Helpers that run the installed `tasktap` command in child processes, and inspect those processes."""

import contextlib
import csv
import hashlib
import io
import os
import re
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil

import tasktap

TASKTAP_EXECUTABLE = str(Path(sys.executable).with_name("tasktap"))
POLL_INTERVAL_SECONDS = 0.005
LOG_RECORD_PATTERN = re.compile(r"^\d{4}-\d\d-\d\d [\d:,]+ ([A-Z]+) (.*)\n", re.MULTILINE)
COMPARED_COLUMNS = (
    "device",
    "stream",
    "task",
    "subtask",
    "name",
    "kernel",
    "type",
    "start_ns",
    "end_ns",
    "status",
)


def run_tasktap(*arguments, **options):
    return subprocess.run(
        [TASKTAP_EXECUTABLE, *map(str, arguments)], capture_output=True, text=True, **options
    )


def strip_log(stderr):
    """Return what `tasktap run` wrote to standard error besides its log records."""
    return LOG_RECORD_PATTERN.sub("", stderr)


def parse_sorted_csv_rows(text):
    rows = csv.DictReader(io.StringIO(text))
    return sorted(tuple(row[column] for column in COMPARED_COLUMNS) for row in rows)


def export_rows(*sources):
    result = run_tasktap("export", *sources, "-o", "-")
    assert (result.returncode, result.stderr) == (0, "")
    return parse_sorted_csv_rows(result.stdout)


def wait_until(condition, timeout_seconds=40):
    """Call `condition` until it returns a true value, and return that value.

    A `TasktapError` counts as false, because the supervisor may not be listening yet. After
    `timeout_seconds`, raise an `AssertionError` that reports the last value and the last exception.
    """
    deadline = time.monotonic() + timeout_seconds
    last_value_text = "none returned"
    last_exception = None
    while True:
        try:
            value = condition()
        except tasktap.TasktapError as error:
            last_exception = error
        else:
            if value:
                return value
            last_value_text = repr(value)
        if time.monotonic() >= deadline:
            raise AssertionError(
                f"the condition was not true within {timeout_seconds:g} s; "
                f"last value: {last_value_text}; last exception: {last_exception!r}"
            ) from last_exception
        time.sleep(POLL_INTERVAL_SECONDS)


@contextlib.contextmanager
def start_tasktap(*arguments, **options):
    """Start the command in a new session, so that `list_session_pids` finds its descendants.

    The process is killed when the `with` block ends.
    """
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True} | options
    with subprocess.Popen([TASKTAP_EXECUTABLE, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def start_supervisor(directory, *arguments, **options):
    """Start `tasktap run` in `directory`, and wait until it answers a status request."""
    with start_tasktap("run", *arguments, "--dir", directory, **options) as process:
        wait_until(lambda: process.poll() is not None or tasktap.status(directory))
        assert process.returncode is None, process.stderr.read()
        yield process


def list_session_pids(process):
    """Return the pids in the session that `process` leads, except those of zombies."""
    session_pids = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == process.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                session_pids.append(pid)
    return session_pids


def get_process_status(directory, name):
    return next(process for process in tasktap.status(directory).processes if process.name == name)


def signal_child(directory, name, signal_number):
    """Wait until the child `name` is running, send it `signal_number`, and return its pid."""

    def get_running_pid():
        child = get_process_status(directory, name)
        return child.pid if child.state == "running" else None

    pid = wait_until(get_running_pid)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal_number)
    return pid


def get_pss_kb(pid):
    """Return the proportional set size of `pid`. Raise `OSError` if the process has exited."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def find_free_port_pair():
    """Return the first of two consecutive free loopback ports.

    The search stays below the ephemeral range. Its start depends on the pid, so that concurrent test
    processes choose different ports.
    """
    first_port = 20000 + os.getpid() % 1000 * 10
    for port in range(first_port, 32000, 2):
        with (
            contextlib.suppress(OSError),
            socket.socket() as publisher_socket,
            socket.socket() as control_socket,
        ):
            publisher_socket.bind(("127.0.0.1", port))
            control_socket.bind(("127.0.0.1", port + 1))
            return port
    raise AssertionError(f"no two consecutive ports are free from {first_port} to 32000")


class SubscriptionDigest:
    """A hash of each channel's tasks, independent of batch boundaries and of the run's start time."""

    def __init__(self, events=()):
        self.hashes = defaultdict(hashlib.blake2b)
        self.task_counts = defaultdict(int)
        self.other_events = []
        self._origin_ns_by_channel = {}
        for event in events:
            self.add_event(event)

    def add_event(self, event):
        if not isinstance(event, tasktap.TaskBatch):
            self.other_events.append(event)
            return
        rows = event.to_numpy()
        origin_ns = self._origin_ns_by_channel.setdefault(event.channel, rows["start_ns"][0])
        name_hashes = np.array([hash(name) for name in event.names])
        columns = [rows[field] for field in ("stream", "task", "subtask", "kind", "status")]
        columns += [name_hashes[rows[field]] for field in ("name", "kernel", "type")]
        for field in ("start_ns", "end_ns"):
            columns.append(np.where(rows[field] == tasktap.NO_TIME, -1, rows[field] - origin_ns))
        self.hashes[event.channel].update(np.column_stack(columns).astype(np.int64).tobytes())
        self.task_counts[event.channel] += len(event)

    @property
    def channel_digests(self):
        return {
            channel: (self.task_counts[channel], channel_hash.hexdigest())
            for channel, channel_hash in self.hashes.items()
        }

    def get_events_of_type(self, event_type):
        return [event for event in self.other_events if isinstance(event, event_type)]


def run_baseline(directory, *arguments):
    """Run to the end without faults, and return the digest that a faulted run must reproduce."""
    with start_supervisor(directory, *arguments, "--wait-for=1"), tasktap.subscribe(directory) as events:
        return SubscriptionDigest(events)
