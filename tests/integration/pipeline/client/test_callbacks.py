"""Callbacks that `Subscription.on_complete` registers."""

import asyncio
from collections import deque

import pytest

import tasktap

from support.captures import CaptureBuilder, to_unix_ns
from support.cli_processes import start_supervisor
from support.peers import DeliveryCounter


class ReplayBackend:
    """A subscription backend that returns recorded events."""

    def __init__(self, events):
        self._events = deque(events)

    @property
    def is_finished(self):
        return not self._events

    def poll(self):
        return self._events.popleft() if self._events else None


def write_graph_capture(directory, name, replay_count):
    """Tasks 1 to 3 of stream 7, registered once and replayed every 100 us. Task 2 has two subtasks."""
    capture = CaptureBuilder()
    for task in (1, 2, 3):
        capture.add_launch(7, task, task, f"{name}{task}", is_persistent=True)
    for replay in range(1, replay_count + 1):
        for task in (1, 2, 3):
            capture.add_task_records(7, task, 100 * replay + 10 * task, subtasks=[0, 1] if task == 2 else [])
    return capture.write(directory / name)


@pytest.fixture(scope="module")
def graph_events(tmp_path_factory):
    directory = tmp_path_factory.mktemp("callbacks")
    capture = write_graph_capture(directory, "graph", replay_count=5)
    with (
        start_supervisor(directory / "run", capture, "--wait-for=1"),
        tasktap.subscribe(directory / "run") as events,
    ):
        return list(events)


@pytest.fixture
def subscription(graph_events):
    return tasktap.Subscription(lambda _: ReplayBackend(graph_events))


def test_callback_runs_once_or_at_every_replay_until_cancelled(subscription):
    single_calls = []
    repeated_calls = []
    calls_until_cancel = []
    unexpected_calls = []

    def cancel_after_second_call(task):
        calls_until_cancel.append(task)
        if len(calls_until_cancel) == 2:
            watch.cancel()

    subscription.on_complete(0, 7, 2, single_calls.append)
    subscription.on_complete(0, 7, 2, repeated_calls.append, once=False)
    watch = subscription.on_complete(0, 7, 2, cancel_after_second_call, once=False)
    subscription.on_complete(0, 7, 2, unexpected_calls.append).cancel()
    for device, stream, task in [(1, 7, 2), (0, 2, 7), (0, 7, 4)]:
        subscription.on_complete(device, stream, task, unexpected_calls.append)
    assert subscription.wait() is False
    expected_starts_ns = [to_unix_ns(100 * replay + 20) for replay in range(1, 6)]
    assert [task.start_ns for task in repeated_calls] == expected_starts_ns
    assert {(task.name, len(task.subtasks)) for task in repeated_calls} == {("graph2", 2)}
    assert single_calls == repeated_calls[:1]
    assert calls_until_cancel == repeated_calls[:2]
    assert unexpected_calls == []


def test_callback_registered_by_callback_matches_later_task_of_same_batch(subscription):
    starts_ns = []
    next_tasks = iter([2, 2, 1, 3])

    def watch_next_task(task):
        starts_ns.append(task.start_ns)
        if next_task := next(next_tasks, None):
            subscription.on_complete(0, 7, next_task, watch_next_task)

    subscription.on_complete(0, 7, 3, watch_next_task)
    assert subscription.wait() is True
    assert starts_ns == [to_unix_ns(start_us) for start_us in (130, 220, 320, 410, 430)]


def test_callback_that_raises_loses_neither_batch_nor_other_callbacks(subscription):
    other_calls = []
    subscription.on_complete(0, 7, 1, lambda task: 1 / 0)
    subscription.on_complete(0, 7, 1, other_calls.append, once=False)
    with pytest.raises(ZeroDivisionError):
        list(subscription)
    assert DeliveryCounter(subscription).delivered == {1: 15}
    assert len(other_calls) == 5


def test_callback_with_channel_selects_one_of_two_jobs_on_device(run_directory, tmp_path):
    captures = [
        write_graph_capture(tmp_path, "first", replay_count=2),
        write_graph_capture(tmp_path, "second", replay_count=3),
    ]
    second_job_tasks = []
    all_tasks = []
    with (
        start_supervisor(run_directory, *captures, "--wait-for=1"),
        tasktap.subscribe(run_directory) as events,
    ):
        events.on_complete(0, 7, 1, second_job_tasks.append, once=False, channel=2)
        events.on_complete(0, 7, 1, all_tasks.append, once=False)
        asyncio.run(events.wait_async())
    assert [task.name for task in second_job_tasks] == ["second1"] * 3
    assert sorted(task.name for task in all_tasks) == ["first1"] * 2 + ["second1"] * 3
