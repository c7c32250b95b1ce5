"""Injects faults into a real run, and checks that its subscribers receive the same tasks as without them."""

import contextlib
import functools
import json
import os
import signal
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import msgspec
import numpy as np
import psutil

import tasktap
from tasktap.schemas.process_messages import AttachChannel
from tasktap.schemas.settings import Settings
from tasktap.sources.planner import plan_source
from tasktap.workers.assembler.channel_assembler import ChannelAssembler
from tasktap.workers.producer import ChannelProducer

from support.cli_processes import (
    SubscriptionDigest,
    get_process_status,
    run_baseline,
    signal_child,
    start_supervisor,
    strip_log,
    wait_until,
)
from support.observers import LOG_DIRECTORY_VARIABLE
from support.paths import TESTS_DIRECTORY
from support.pipeline_harness import PublishedEventList, assert_ledgers_balanced, create_test_channel

ALL_FEATURES_OPTIONS = "subtasks=2,subtask_every=7,graph=50,operators=true,first_task=65000"


def make_live_source(devices, rate, options=ALL_FEATURES_OPTIONS):
    return f"synthetic:devices={devices},rate={rate},{options}"


class SubscriberThread(threading.Thread):
    """A subscriber that reads in the background, and checks that no task is skipped or duplicated."""

    def __init__(self, directory, *, keeps_batches=False):
        super().__init__(daemon=True)
        self.digest = SubscriptionDigest()
        self.batches = []
        self.error = None
        self.latest_end_ns_by_channel = {}
        self._directory = directory
        self._keeps_batches = keeps_batches
        self._next_task_index_by_channel = Counter()
        self._lock = threading.Lock()
        self.start()

    def run(self):
        try:
            with tasktap.subscribe(self._directory, timeout=60) as events:
                for event in events:
                    with self._lock:
                        self._process_event(event)
        except BaseException as error:
            self.error = error

    def get_channel_digests(self):
        with self._lock:
            return self.digest.channel_digests

    def get_events_of_type(self, event_type):
        with self._lock:
            return self.digest.get_events_of_type(event_type)

    def has_tasks_after(self, time_ns, channels):
        """Return whether each of `channels` has delivered a task that ended after `time_ns`."""
        assert self.error is None, self.error
        return all(self.latest_end_ns_by_channel.get(channel, 0) > time_ns for channel in channels)

    def wait_for_new_tasks(self, channels):
        now_ns = time.time_ns()
        wait_until(lambda: self.has_tasks_after(now_ns, channels))

    def wait_for_digest(self):
        self.join(60)
        assert (self.is_alive(), self.error) == (False, None)
        return self.digest

    def _process_event(self, event):
        self.digest.add_event(event)
        if isinstance(event, tasktap.TaskBatch):
            assert event.first == self._next_task_index_by_channel[event.channel], (
                "a task was skipped or repeated"
            )
            self._next_task_index_by_channel[event.channel] += len(event)
            self.latest_end_ns_by_channel[event.channel] = int(event.to_numpy()["end_ns"].max())
            if self._keeps_batches:
                self.batches.append(event)
        elif isinstance(event, tasktap.Gap) and (event.stage, event.unit) == ("subscriber", "tasks"):
            self._next_task_index_by_channel[event.channel] += event.count


@contextlib.contextmanager
def start_run_with_subscriber(directory, *arguments, keeps_batches=False, **options):
    """Yield a supervisor process and a subscriber from its start, once the first batch has arrived."""
    with start_supervisor(directory, *arguments, "--wait-for=1", **options) as process:
        subscriber = SubscriberThread(directory, keeps_batches=keeps_batches)
        wait_until(lambda: subscriber.latest_end_ns_by_channel or subscriber.error)
        yield process, subscriber


def stop_run_and_get_digest(process, subscriber):
    """Stop the run with SIGTERM, check that it exits cleanly, and return the subscriber's digest."""
    process.terminate()
    assert (process.wait(60), strip_log(process.stderr.read())) == (0, "")
    return subscriber.wait_for_digest()


def force_child_restart(directory, name, signal_number=signal.SIGKILL):
    """Signal the child `name`, wait until it has been restarted, and return its previous pid."""
    pid = signal_child(directory, name, signal_number)

    def has_restarted():
        child = get_process_status(directory, name)
        return child.state == "running" and child.pid != pid

    wait_until(has_restarted)
    return pid


def suspend_child(directory, name):
    """Send SIGSTOP to the child `name`, wait until it is suspended, and return its pid."""
    pid = signal_child(directory, name, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return pid


def kill_until_failed(directory, name):
    """Kill the child `name` after each restart. It must have no work, or progress resets its score."""

    def has_failed():
        child = get_process_status(directory, name)
        if child.pid and child.state != "failed":
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)
        return child.state == "failed"

    wait_until(has_failed)


def make_preload_hook_environment(directory, statement):
    """Return an environment in which the forkserver executes `statement` before it loads the kernels."""
    hook_source = f"""
import os, sys
class Hook:
    def find_spec(self, name, *_):
        if name == "tasktap.workers.preload":
            {statement}
sys.meta_path.insert(0, Hook())
"""
    (directory / "sitecustomize.py").write_text(hook_source)
    return os.environ | {"PYTHONPATH": str(directory)}


@functools.cache
def get_capture_baseline(capture_path):
    """Return the digest of a fault-free run of `capture_path`. Tests share it, and must not modify it."""
    with tempfile.TemporaryDirectory() as parent_directory:
        return run_baseline(Path(parent_directory) / "run", capture_path)


def generate_baseline_batches(source, device):
    """Yield the batches of a synthetic `device` without faults, generated on demand in this process."""
    plan = msgspec.structs.replace(plan_source(source).channels[device], is_live=False, can_wait=True)
    published_events = PublishedEventList()
    with create_test_channel(channel_number=device + 1) as channel:
        attach_command = AttachChannel(
            identity=channel.identity, capacity=channel.capacity, plan=plan, opened_ns=0, opened_wall_ns=0
        )
        producer = ChannelProducer(channel, attach_command, Settings())
        assembler = ChannelAssembler(channel, published_events.add_message)
        while not assembler.is_closed:
            if producer.is_closed:
                assembler.seal_ring(None)
            else:
                producer.run_step()
            while assembler.run_step():
                pass
            yield from published_events.get_events_of_type(tasktap.TaskBatch)
            published_events.clear()


class _BatchPrefix(tasktap.TaskBatch):
    """The first `task_count` tasks of `batch`, with only the members that `SubscriptionDigest` uses."""

    def __init__(self, batch, task_count):
        self.channel = batch.channel
        self.names = batch.names
        self._task_count = task_count
        rows = batch.to_numpy()
        task_row_indexes = np.flatnonzero(rows["subtask"] == tasktap.NO_SUBTASK)
        self._prefix_rows = rows[: task_row_indexes[task_count]]

    def __len__(self):
        return self._task_count

    def to_numpy(self):
        return self._prefix_rows


def compute_baseline_digests(source, channel_digests):
    """Return the digests of a fault-free run of a live `source`, at the task counts of `channel_digests`."""
    digest = SubscriptionDigest()
    for channel, (task_count, _) in channel_digests.items():
        for batch in generate_baseline_batches(source, channel - 1):
            remaining_count = task_count - digest.task_counts[channel]
            digest.add_event(batch if len(batch) <= remaining_count else _BatchPrefix(batch, remaining_count))
            if len(batch) >= remaining_count:
                break
    return digest.channel_digests


def assert_matches_baseline(source, channel_digests, digest):
    """Compare with a fault-free run, except in channels whose device buffer overflowed on a busy host."""
    assert_losses_accounted(digest)
    gaps = digest.get_events_of_type(tasktap.Gap)
    assert {gap.stage for gap in gaps} <= {"source"}
    lossless_channels = channel_digests.keys() - {gap.channel for gap in gaps}
    lossless_digests = {channel: channel_digests[channel] for channel in lossless_channels}
    assert lossless_digests == compute_baseline_digests(source, lossless_digests)


def assert_losses_accounted(digest, *, may_fall_behind=False):
    """Check that every channel closed with nothing pending, and that its gaps equal its ledgers' losses.

    With `may_fall_behind`, a channel on which the subscriber had a gap may lack other stages' gap events,
    because they were among the overwritten messages.
    """
    closed_events = digest.get_events_of_type(tasktap.ChannelClosed)
    opened_channels = [event.channel for event in digest.get_events_of_type(tasktap.ChannelOpened)]
    assert sorted(closed_event.channel for closed_event in closed_events) == sorted(opened_channels)
    gap_totals = Counter()
    for gap in digest.get_events_of_type(tasktap.Gap):
        is_eviction = (gap.reason, gap.unit) == ("table full", "tasks")  # This loses one begin record.
        gap_totals[gap.channel, gap.stage, "records" if is_eviction else gap.unit] += gap.count
    for closed_event in closed_events:
        assert_ledgers_balanced(closed_event.ledgers)
        channel = closed_event.channel
        assert digest.task_counts[channel] + gap_totals[channel, "subscriber", "tasks"] == closed_event.tasks
        for ledger in closed_event.ledgers:
            reported_count = gap_totals[channel, ledger.stage, "records"]
            assert ledger.pending == 0, ledger
            if may_fall_behind and gap_totals[channel, "subscriber", "tasks"]:
                assert reported_count <= ledger.lost, ledger
            else:
                assert reported_count == ledger.lost, ledger


def make_observer_arguments(log_directory, *class_names):
    """Return the CLI arguments and `Popen` options that run `class_names` of `support.observers`."""
    arguments = ["--isolate-observers", *(f"--observer=support.observers:{name}" for name in class_names)]
    environment = os.environ | {
        LOG_DIRECTORY_VARIABLE: str(log_directory),
        "PYTHONPATH": str(TESTS_DIRECTORY),
    }
    return arguments, {"env": environment}


def read_observer_log(path):
    """Return a `LoggingObserver`'s entries, without the repeat of a call that a kill interrupted."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    entries = []
    last_entry_by_channel = {}
    for entry in map(json.loads, lines):
        channel = entry.get("channel")
        if entry != last_entry_by_channel.get(channel):
            entries.append(entry)
        last_entry_by_channel[channel] = entry
    return entries


def count_logged_tasks(entries):
    """Return the task count of each channel in `entries`, and check that the batches are contiguous."""
    task_counts = defaultdict(int)
    for entry in entries:
        if entry["type"] == "tasks":
            assert entry["first"] == task_counts[entry["channel"]], entry
            task_counts[entry["channel"]] += entry["tasks"]
    return task_counts


def count_file_descriptors(pid):
    return psutil.Process(pid).num_fds()


def list_restarts(digest):
    return [(event.process, event.reason) for event in digest.get_events_of_type(tasktap.ProcessRestarted)]
