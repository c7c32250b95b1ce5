"""Starting, restarting and hang detection of child processes."""

from unittest import mock

import pytest

import tasktap
from tasktap.schemas.process_messages import FatalErrorMessage
from tasktap.supervisor.processes.child import KILL_GRACE_SECONDS, MIN_STABLE_UPTIME_SECONDS
from tasktap.supervisor.processes.restart_policy import RestartPolicy

HANG_TIMEOUT_SECONDS = 5


class NonEssentialPolicy(RestartPolicy):
    is_essential = False


class ChildDriver:
    """Adds one child to `process_manager`, and steps it through starts and exits."""

    def __init__(self, process_manager, fake_processes, clock):
        self.policy = RestartPolicy(HANG_TIMEOUT_SECONDS)
        self.child = process_manager.add_child("worker-0", role="worker", policy=self.policy)
        self._process_manager = process_manager
        self._fake_processes = fake_processes
        self._clock = clock

    @property
    def process(self):
        return self._fake_processes[self.child.name]

    def receive_messages(self):
        self._process_manager.receive_messages(self.child, mock.Mock())

    def start_child(self):
        self._clock.advance_seconds(self.child.restart_deadline - self._clock.monotonic() + 1e-6)
        self._process_manager.start_due_children()
        self.process.answer_ping()
        self.receive_messages()

    def start_and_crash_child(self):
        """Return the delay of the next restart, in seconds."""
        self.start_child()
        self.process.exit()
        self.receive_messages()
        return self.child.restart_deadline - self._clock.monotonic()

    def check_liveness_after(self, seconds):
        self._clock.advance_seconds(seconds)
        self._process_manager.check_liveness(seconds)


@pytest.fixture
def driver(process_manager, fake_processes, clock):
    return ChildDriver(process_manager, fake_processes, clock)


def test_restart_delay_is_zero_three_times_then_doubles_up_to_limit(driver):
    delays = [driver.start_and_crash_child() for _ in range(15)]
    assert delays == pytest.approx([0, 0, 0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30])


def test_child_is_not_restarted_before_its_deadline(driver, process_manager, clock):
    for _ in range(4):
        driver.start_and_crash_child()
    clock.advance_seconds(0.04)
    process_manager.start_due_children()
    assert driver.child.connection is None
    clock.advance_seconds(0.02)
    process_manager.start_due_children()
    assert driver.child.connection is not None


def test_crash_loop_is_published_once_at_eighth_exit(driver, published_events):
    for _ in range(7):
        driver.start_and_crash_child()
    assert driver.child.get_status().state == "starting"
    for _ in range(2):
        driver.start_and_crash_child()
        assert driver.child.get_status().state == "failed"
    failures = [event for event in published_events if isinstance(event, tasktap.ProcessFailed)]
    assert [(event.process, event.reason) for event in failures] == [("worker-0", "exit status 1")]
    assert driver.child.restart_count == 8


def test_progress_before_exit_resets_backoff(driver):
    for _ in range(8):
        driver.start_and_crash_child()
    driver.policy.has_progressed = lambda child: True
    assert driver.start_and_crash_child() == 0


def test_stable_uptime_ends_crash_loop(driver):
    for _ in range(8):
        driver.start_and_crash_child()
    driver.start_child()
    driver.check_liveness_after(0.1)
    assert driver.child.is_crash_looping
    driver.check_liveness_after(MIN_STABLE_UPTIME_SECONDS)
    assert not driver.child.is_crash_looping


def test_unanswered_ping_kills_child_and_grace_period_records_exit(driver):
    driver.start_child()
    driver.check_liveness_after(2)  # This sends the ping.
    driver.check_liveness_after(HANG_TIMEOUT_SECONDS - 1)
    assert not driver.process.is_killed
    driver.check_liveness_after(1)
    assert driver.process.is_killed
    assert driver.child.last_failure is None
    driver.check_liveness_after(KILL_GRACE_SECONDS + 0.1)
    assert driver.child.last_failure == "no answer for 5 s"


def test_fatal_error_at_first_start_of_essential_child_raises(driver, process_manager):
    process_manager.start_due_children()
    driver.process.send_message(FatalErrorMessage("bad option"))
    driver.process.exit()
    with pytest.raises(tasktap.TasktapError, match="worker-0 could not start: bad option"):
        driver.receive_messages()


def test_non_essential_child_starts_last_and_cannot_fail_run(driver, process_manager, fake_processes):
    monitor = process_manager.add_child(
        "monitor-0", role="monitor", policy=NonEssentialPolicy(HANG_TIMEOUT_SECONDS)
    )
    driver.start_child()
    assert monitor.connection is None
    process_manager.start_due_children()
    assert process_manager.children_ready_event.is_set()
    fake_processes["monitor-0"].send_message(FatalErrorMessage("bad option"))
    fake_processes["monitor-0"].exit()
    process_manager.receive_messages(monitor, mock.Mock())
    assert monitor.last_failure == "bad option"


def test_child_removed_by_policy_is_not_restarted(driver, process_manager):
    driver.policy.try_remove_child = lambda child: True
    driver.start_and_crash_child()
    assert process_manager.list_active_children() == []
