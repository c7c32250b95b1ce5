"""The `ascend` source in real processes, with a fake libascend_hal.so."""

import contextlib
import csv
import ctypes
import gzip
import os
import signal
import socket
import sys
import threading
import time

import numpy as np
import pytest
import zmq
from fakes.ascend_hal import BEGIN, END, FakeHal, get_current_ticks, get_fake_hal_path

import tasktap
from tasktap import TasktapError
from tasktap.run_directory import connect_to_feed
from tasktap.schemas import control, wire
from tasktap.sources.ascend.driver.discovery import DriverDiscovery
from tasktap.supervisor.snapshot_collector import SNAPSHOT_STALE_TIMEOUT_NS

from support.captures import get_shared_capture_path
from support.cli_processes import (
    find_free_port_pair,
    get_process_status,
    run_tasktap,
    signal_child,
    start_supervisor,
    strip_log,
    wait_until,
)
from support.metrics_client import scrape_metrics
from support.pipeline_harness import PublishedEventList, assert_ledgers_balanced
from support.tap_jobs import build_fake_libraries, make_job_environment, start_tapped_job, wait_for_job_marker


class DriverRun:
    """The status of a run with an `ascend` source, and the events that its subscriber has received."""

    def __init__(self, directory):
        self.directory = directory
        self.events = PublishedEventList()

    def get_conditions(self):
        channels = tasktap.status(self.directory).channels
        return {channel.device: channel.condition for channel in channels if channel.source == "ascend"}

    def get_tasks(self, device):
        batches = self.events.get_events_of_type(tasktap.TaskBatch)
        return [task for batch in batches if batch.device == device for task in batch]

    def get_task_statuses(self, device):
        return [(task.task, task.status) for task in self.get_tasks(device)]

    def get_gap_reasons(self, device):
        return [gap.reason for gap in self.events.gaps if gap.device == device]

    def get_condition_history(self, device):
        events = self.events.get_events_of_type(tasktap.ChannelCondition)
        return [event.condition for event in events if event.device == device]

    def wait_for_conditions(self, *expected_conditions):
        wait_until(lambda: tuple(self.get_conditions().values()) == expected_conditions)

    def wait_for_restart(self, expected_reason):
        def has_restarted():
            restarts = self.events.get_events_of_type(tasktap.ProcessRestarted)
            return any(expected_reason in restart.reason for restart in restarts)

        wait_until(has_restarted)

    def wait_for_assembled_records(self, device, expected_count):
        def get_assembler_ledger():
            channels = tasktap.status(self.directory).channels
            return next(channel for channel in channels if channel.device == device).ledgers[2]

        wait_until(lambda: get_assembler_ledger().in_ == expected_count)


@contextlib.contextmanager
def start_driver_run(directory, fake, *arguments):
    """Yield a DriverRun. On exit, stop it, receive its remaining events, and check its ledgers."""
    run = DriverRun(directory)

    def collect_events():
        with tasktap.subscribe(directory) as events:
            for event in events:
                run.events.append(event)

    with start_supervisor(directory, *arguments, "--wait-for=1", env=fake.env) as process:
        subscriber_thread = threading.Thread(target=collect_events, daemon=True)
        subscriber_thread.start()
        yield run
        process.terminate()
        assert (process.wait(), strip_log(process.stderr.read())) == (0, "")
        subscriber_thread.join()
    for closed_event in run.events.get_events_of_type(tasktap.ChannelClosed):
        assert_ledgers_balanced(closed_event.ledgers)


@pytest.fixture(scope="module")
def tap_library_directory(tmp_path_factory):
    return build_fake_libraries(tmp_path_factory.mktemp("libraries")) / "ascend"


def load_rebased_log(capture):
    """Return the device log of `capture`, with its ticks shifted to start at the current time."""
    slice_paths = get_shared_capture_path(f"ascend/{capture}").rglob("stars_soc.data.*.slice_0")
    words = np.frombuffer(bytearray(next(slice_paths).read_bytes()), np.int64)
    words[1::8] += get_current_ticks() - words[1]
    return words.tobytes()


def test_real_logs_are_complete_when_last_records_arrive_at_stop(tmp_path, run_directory):
    captures = {0: "910b-qwen-llm", 2: "910b-pypto-ffts", 3: "310b-lpnorm-unfinished", 5: "910b-eye-2025"}
    fake = FakeHal(tmp_path, {0: 5, 1: 5, 2: 5, 3: 7, 5: 5})
    with start_driver_run(run_directory, fake, "ascend:0,2,3", "ascend:5,ids=classic") as run:
        run.wait_for_conditions(*["reading"] * 4)
        for device, capture in captures.items():
            data = load_rebased_log(capture)
            fake.append_log(device, data[:-100])
            fake.append_log(device, data[-100:], file_suffix="last")
    assert sorted(fake.get_calls()) == [
        f"{call} {device}" for call in ("start", "stop") for device in captures
    ]
    # A reader that is starved of CPU may report a possible overflow, but loses no record.
    assert not [gap for gap in run.events.gaps if gap.count]
    for device, capture in captures.items():
        with gzip.open(get_shared_capture_path(f"ascend/{capture}/expected.csv.gz"), "rt") as file:
            rows = sorted(csv.DictReader(file), key=lambda row: int(row["start_ns"]))
        expected_tasks = sorted(
            (
                int(row["stream"]),
                int(row["task"]),
                row["status"],
                int(row["start_ns"]),
                int(row["end_ns"] or 0),
            )
            for row in rows
            if not row["subtask"]
        )
        tasks = sorted(run.get_tasks(device), key=lambda task: (task.stream, task.task, task.start_ns))
        assert [(task.stream, task.task, task.status) for task in tasks] == [
            row[:3] for row in expected_tasks
        ]
        assert sum(len(task.subtasks) for task in tasks) == len(rows) - len(expected_tasks)
        for task, (*_, start_ns, end_ns) in zip(tasks, expected_tasks, strict=True):
            if end_ns:
                assert task.end_ns - task.start_ns == pytest.approx(end_ns - start_ns, rel=1e-3, abs=2)


def test_device_is_shared_with_profilers_pauses_and_jobs(tmp_path, run_directory):
    fake = FakeHal(tmp_path, {0: 5, 1: 5})
    port = find_free_port_pair()
    with contextlib.ExitStack() as other_profiler:
        other_profiler.enter_context(fake.hold_channel(1))
        with start_driver_run(run_directory, fake, "ascend", f"--listen=tcp://127.0.0.1:{port}") as run:
            run.wait_for_conditions("reading", "busy")
            assert (
                "busy: the Ascend driver's prof_drv_start returned 7"
                in run_tasktap("status", "--dir", run_directory).stdout
            )
            wait_until(lambda: fake.get_calls().count("start 1") > 1)
            assert "stop 1" not in fake.get_calls()
            other_profiler.close()
            run.wait_for_conditions("reading", "reading")

            fake.append_log(0, fake.make_task_records(0, 1, 1) + fake.make_record(0, BEGIN, 1, 2))
            pause_result = run_tasktap("pause", "--device=0", "--dir", run_directory)
            assert (pause_result.returncode, pause_result.stderr) == (
                0,
                "tasktap: device 0 paused for 600 s\n",
            )
            assert (fake.is_free(0), fake.is_free(1)) == (True, False)
            # The open task is closed, so that it does not appear to hang.
            wait_until(lambda: run.get_task_statuses(0) == [(1, "ok"), (2, "unfinished")])
            wait_until(lambda: run.get_gap_reasons(0) == ["paused"])
            assert tasktap.pause(0.1, [0], run_directory) == [0]  # This must not shorten the pause.

            fake.append_log(1, fake.make_record(1, BEGIN, 1, 7))
            run.wait_for_assembled_records(1, 1)
            pid = signal_child(run_directory, "producer-0", signal.SIGKILL)
            wait_until(lambda: get_process_status(run_directory, "producer-0").pid != pid)
            run.wait_for_conditions("paused", "reading")
            assert fake.get_calls().count("start 0") == 1
            fake.append_log(1, fake.make_record(1, END, 1, 7) + fake.make_task_records(1, 1, 8))
            wait_until(lambda: run.get_task_statuses(1) == [(7, "unfinished"), (7, "no_start"), (8, "ok")])

            assert run_tasktap("resume", "--dir", run_directory).stderr == "tasktap: devices 0, 1 resumed\n"
            assert not fake.is_free(0)
            assert tasktap.pause(0.5, directory=run_directory) == [0, 1]
            run.wait_for_conditions("reading", "reading")

            with connect_to_feed(run_directory) as job_socket:
                job_socket.setblocking(True)
                job_socket.send(b"tasktap-feed=1\0device=1\0source=mspti")
                assert job_socket.recv(100).startswith(b"channel=")
                with fake.hold_channel(1):
                    assert run.get_conditions() == {0: "reading", 1: "yielded"}
                    with pytest.raises(
                        tasktap.TasktapError, match=r"job \(pid \d+\) has device 1.*paused: 0$"
                    ):
                        tasktap.pause(directory=run_directory)
                    assert run.get_conditions() == {0: "paused", 1: "yielded"}
                    tasktap.resume(directory=run_directory)
                    assert run.get_conditions()[1] == "yielded"
                job_socket.shutdown(socket.SHUT_RDWR)
            run.wait_for_conditions("reading", "reading")

            with pytest.raises(tasktap.TasktapError, match="does not read device 4"):
                tasktap.pause(devices=[4], directory=run_directory)
            with pytest.raises(tasktap.TasktapError, match="--seconds must be from"):
                tasktap.pause(float("nan"), directory=run_directory)
            with zmq.Context() as context, context.socket(zmq.DEALER) as remote:
                remote.connect(f"tcp://127.0.0.1:{port + 1}")
                remote.send(wire.encode(control.Pause()))
                assert control.decode_reply(remote.recv()) == control.Refused(
                    "remote clients can only subscribe"
                )
    assert run.get_condition_history(1) == [
        "busy",
        "reading",
        "failed",
        "reading",
        "paused",
        "reading",
        "yielded",
        "reading",
    ]
    assert [reason for reason in run.get_gap_reasons(1) if "writer" not in reason][:4] == [
        "another profiler has the device",
        "the producer was restarted",
        "paused",
        "an exec job has the device",
    ]
    assert all(map(fake.is_free, (0, 1)))


def test_exec_job_acquires_and_releases_its_device(tmp_path, run_directory, tap_library_directory):
    fake = FakeHal(tmp_path, {0: 5, 1: 5})
    job_script = f"""
import ctypes, fcntl
ctypes.CDLL("libruntime.so").fake_set_device(1)
fcntl.flock(open("{fake.state_directory}/1.lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
ctypes.CDLL("libmspti.so").fake_step(1, 0)
"""
    environment = make_job_environment(tap_library_directory, run_directory)
    with start_driver_run(run_directory, fake, "ascend") as run:
        run.wait_for_conditions("reading", "reading")
        result = run_tasktap("exec", "--", sys.executable, "-S", "-c", job_script, env=environment)
        assert (result.returncode, result.stderr) == (0, "")
        wait_until(lambda: run.get_condition_history(1) == ["reading", "yielded", "reading"])
    assert (run.get_condition_history(0), run.get_tasks(1)[0].name) == (["reading"], "Add")


def test_new_run_does_not_start_device_of_running_job(tmp_path, run_directory, tap_library_directory):
    fake = FakeHal(tmp_path, {0: 5, 1: 5})
    code = "import ctypes, sys; ctypes.CDLL('libruntime.so').fake_set_device(1); print('ready', flush=True)"
    job_command = [sys.executable, "-S", "-c", f"{code}; sys.stdin.read()"]
    with start_tapped_job(job_command, make_job_environment(tap_library_directory, run_directory)) as process:
        wait_for_job_marker(process)
        with start_driver_run(run_directory, fake, "ascend") as run:
            run.wait_for_conditions("reading", "yielded")
    assert fake.get_calls() == ["start 0", "stop 0"]


def test_driver_error_hang_or_crash_on_one_device_does_not_stop_others(tmp_path, run_directory):
    fake = FakeHal(tmp_path, {0: 5, 1: 5, 2: 5, 3: 5})
    fake.inject_fault(3, "start 65534")

    with start_driver_run(run_directory, fake, "ascend", "--hang-seconds=2") as run:
        run.wait_for_conditions("reading", "reading", "reading", "failed")
        fake.inject_fault(1, "read -1")
        wait_until(lambda: "the driver failed" in run.get_gap_reasons(1))
        fake.inject_fault(1, "read hang")
        run.wait_for_restart("the Ascend driver hung reading device 1")
        fake.inject_fault(1, "start crash")
        wait_until(
            lambda: "keeps hanging or crashing" in tasktap.status(run_directory).channels[1].condition_detail
        )
        run.wait_for_conditions("reading", "failed", "reading", "failed")

        fake.inject_fault(2, "stop hang")
        assert tasktap.pause(devices=[2], directory=run_directory) == [2]
        assert fake.is_free(2)
        run.wait_for_restart("did not release device 2")
        wait_until(lambda: run.get_conditions()[0] == "reading")
        fake.append_log(
            0, fake.make_task_records(0, 1, 1), file_suffix="buffered"
        )  # Only a flush delivers it.
        wait_until(lambda: run.get_task_statuses(0) == [(1, "ok")])


def test_session_closed_by_device_is_reported_and_reopened(tmp_path, run_directory):
    fake = FakeHal(tmp_path, {0: 5, 1: 5})
    with start_driver_run(run_directory, fake, "ascend") as run:
        run.wait_for_conditions("reading", "reading")
        fake.end_session(0, is_closed_by_device=True)
        wait_until(lambda: run.get_condition_history(0) == ["reading", "failed", "reading"])
        assert run.get_gap_reasons(0)[0] == "the driver failed"
        (restart,) = run.events.get_events_of_type(tasktap.ProcessRestarted)
        assert "cannot restart the task log" in restart.reason
        fake.append_log(0, fake.make_task_records(0, 1, 1))
        wait_until(lambda: run.get_task_statuses(0) == [(1, "ok")])
        run.wait_for_conditions("reading", "reading")
        fake.end_session(1, is_closed_by_device=True)
    assert run.get_gap_reasons(1)[-1] == "the driver failed"  # The run's last flush detects it.


def test_source_is_down_for_partial_log_and_up_for_silent_log(tmp_path, run_directory):
    fake = FakeHal(tmp_path, {0: 5, 1: 15, 2: 16})
    port = find_free_port_pair()
    with start_driver_run(run_directory, fake, "ascend", f"--metrics=127.0.0.1:{port}") as run:
        run.wait_for_conditions("reading", "partial", "partial")
        stale_ns = time.time_ns() + SNAPSHOT_STALE_TIMEOUT_NS
        wait_until(lambda: run.get_gap_reasons(1) == ["the chip does not log unprofiled jobs"])
        assert "run jobs under `tasktap exec`" in run_tasktap("status", "--dir", run_directory).stdout
        expected_series = {
            b'tasktap_source_up{device="0",source="ascend"} 1.0',
            b'tasktap_source_up{device="1",source="ascend"} 0.0',
        }
        scrape_metrics(port, lambda page: expected_series <= set(page.body.splitlines()))
        assert tasktap.pause(0.1, [1], run_directory) == [1]
        wait_until(lambda: run.get_condition_history(1) == ["partial", "paused", "partial"])

        # Device 0 has logged nothing, which must not make its channel stale.
        with tasktap.subscribe(run_directory, snapshot_seconds=0.1) as events:
            snapshots = (event for event in events if isinstance(event, tasktap.Snapshot))
            snapshot = next(snapshot for snapshot in snapshots if snapshot.time_ns > stale_ns)
        assert snapshot.channels[0].is_up
        fake.append_log(0, fake.make_task_records(0, 1, 1))
        wait_until(lambda: run.get_task_statuses(0) == [(1, "ok")])
    assert run.get_gap_reasons(0) == []


def test_buffer_overflow_and_hung_stop_are_reported_as_gaps(tmp_path, run_directory):
    fake = FakeHal(tmp_path, {0: 5})
    with start_driver_run(run_directory, fake, "ascend", "--hang-seconds=60") as run:
        run.wait_for_conditions("reading")
        pid = signal_child(run_directory, "producer-0", signal.SIGSTOP)
        first_ticks = get_current_ticks()
        fake.append_log(
            0,
            b"".join(fake.make_task_records(0, 1, task, first_ticks + 400 * task) for task in range(40_000)),
        )
        time.sleep(0.32)  # This is the time that those tasks span on the device.
        os.kill(pid, signal.SIGCONT)
        wait_until(lambda: run.get_gap_reasons(0) == ["the driver's buffer may have overflowed"])
        fake.inject_fault(0, "stop hang")
    assert run.get_gap_reasons(0)[1:] == ["the driver did not stop in time"]


@pytest.mark.parametrize(
    ("chips", "expected_message"),
    [
        (None, "cannot load the Ascend driver (libascend_hal.so: cannot open"),
        ({}, "the Ascend driver sees no device"),
    ],
)
def test_run_without_driver_or_devices_fails_with_one_line(tmp_path, run_directory, chips, expected_message):
    env = FakeHal(tmp_path, chips or {}).env
    if chips is None:
        env["LD_LIBRARY_PATH"] = ""
    result = run_tasktap("run", "ascend", "--dir", run_directory, env=env)
    assert (result.returncode, strip_log(result.stderr).count("\n")) == (1, 1)
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    ("chips", "options_text", "expected_message"),
    [
        ({0: 5, 1: 5}, "1,2", "there is no Ascend device 2; the driver has 0, 1"),
        ({0: 1}, "", "Ascend device 0 is a 910A, which tasktap cannot read live"),
    ],
)
def test_discovery_rejects_missing_or_unsupported_device(
    tmp_path, monkeypatch, chips, options_text, expected_message
):
    monkeypatch.setenv("FAKE_HAL", str(FakeHal(tmp_path, chips).state_directory))
    ctypes.CDLL(get_fake_hal_path())  # A later load by soname finds this library.
    with pytest.raises(TasktapError) as error:
        DriverDiscovery(options_text)
    assert str(error.value) == expected_message
