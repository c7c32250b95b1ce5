"""The forms of a batch, asyncio, and the device filter."""

import asyncio

import pytest

import tasktap

from support.captures import CaptureBuilder
from support.cli_processes import (
    COMPARED_COLUMNS,
    SubscriptionDigest,
    export_rows,
    run_baseline,
    start_supervisor,
    wait_until,
)
from support.peers import LOW_RATE_SOURCE, DeliveryCounter


def read_numpy_rows(batch):
    for row in batch.to_numpy():
        subtask = None if row["subtask"] == tasktap.NO_SUBTASK else row["subtask"]
        names = [batch.names[row[field]] for field in ("name", "kernel", "type")]
        times = [None if row[field] == tasktap.NO_TIME else row[field] for field in ("start_ns", "end_ns")]
        status = tasktap.Status(row["status"]).name.lower()
        yield batch.device, row["stream"], row["task"], subtask, *names, *times, status


def read_arrow_rows(batch):
    return [[row[column] for column in COMPARED_COLUMNS] for row in batch.to_arrow().to_pylist()]


def read_object_rows(batch):
    for task in batch:
        for row in (task, *task.subtasks):
            identity = (task.device, task.stream, task.task, getattr(row, "subtask", None))
            yield *identity, task.name, task.kernel, row.type, row.start_ns, row.end_ns, row.status


def test_batch_as_numpy_arrow_or_objects_matches_export(run_directory, tmp_path):
    capture = CaptureBuilder()
    capture.add_launch(1, 1, 1, "矩阵,乘")
    capture.add_task_records(1, 1, 10, subtasks=[0, 1])
    capture.add_task_records(2, 5, 30)  # No name.
    capture.add_device_record(1, 3, 6, 50)  # No start.
    capture.add_task_records(1, 2, 60, subtasks=[4])
    capture.add_device_record(0, 4, 7, 80)  # No end.
    capture_directory = capture.write(tmp_path)
    with (
        start_supervisor(run_directory, capture_directory, "--wait-for=1"),
        tasktap.subscribe(run_directory) as events,
    ):
        batches = [event for event in events if isinstance(event, tasktap.TaskBatch)]

    expected = export_rows(capture_directory)
    assert len(expected) == 8
    assert sum(map(len, batches)) == 5
    assert {row[-1] for row in expected} == {"ok", "no_start", "unfinished"}
    for read_rows in (read_numpy_rows, read_arrow_rows, read_object_rows):
        rows = [row for batch in batches for row in read_rows(batch)]
        assert sorted(tuple("" if value is None else str(value) for value in row) for row in rows) == expected
    durations_ns = {task.task: task.duration_ns for batch in batches for task in batch}
    assert durations_ns == {1: 9000, 5: 9000, 6: None, 2: 9000, 7: None}


def test_asyncio_iteration_with_cancellations_matches_blocking(run_directory, get_synthetic_capture):
    capture = get_synthetic_capture("devices=2,tasks=20000,subtasks=2,subtask_every=7")
    digest = SubscriptionDigest()
    loop_errors = []

    async def read_with_cancellations():
        cancellation_count = 0
        asyncio.get_running_loop().set_exception_handler(lambda _, context: loop_errors.append(context))
        async with tasktap.subscribe(run_directory) as events:
            while not events.has_ended:
                next_event = asyncio.ensure_future(anext(events, None))
                await asyncio.wait([next_event], timeout=0.002)
                if next_event.cancel():
                    cancellation_count += 1
                await asyncio.wait([next_event])
                if not next_event.cancelled():
                    digest.add_event(next_event.result())
        return cancellation_count

    with start_supervisor(run_directory, capture, "--wait-for=1", "--speed=1"):
        assert asyncio.run(read_with_cancellations()) > 0
    assert not loop_errors
    assert digest.task_counts == {1: 20000, 2: 20000}
    assert digest.channel_digests == run_baseline(run_directory, capture).channel_digests


@pytest.fixture(scope="module")
def waiting_run_directory(tmp_path_factory):
    """A run that publishes nothing, because it waits for more subscribers than its tests create."""
    run_directory = tmp_path_factory.mktemp("waiting") / "run"
    with start_supervisor(run_directory, LOW_RATE_SOURCE, "--wait-for=3"):
        yield run_directory


@pytest.mark.parametrize("method", ["cancel", "close"])
def test_waiting_asyncio_subscriber_ended_by_another_task_leaves_run(waiting_run_directory, method):
    def count_subscribers():
        return tasktap.status(waiting_run_directory).subscribers

    async def read_all(events):
        async with events:
            return [event async for event in events]

    async def end_reader():
        events = tasktap.subscribe(waiting_run_directory)
        reader = asyncio.create_task(read_all(events))
        await asyncio.to_thread(wait_until, count_subscribers)
        if method == "cancel":
            reader.cancel()
            await asyncio.wait([reader])
            assert reader.cancelled()
        else:
            events.close()
            assert await reader == []

    asyncio.run(end_reader())
    wait_until(lambda: count_subscribers() == 0)


def test_device_filter_for_device_1_excludes_device_10(run_directory):
    with (
        start_supervisor(run_directory, "synthetic:devices=12,tasks=500,rate=100000", "--wait-for=1"),
        tasktap.subscribe(run_directory, devices=[1]) as subscription,
    ):
        events = list(subscription)
    assert {event.device for event in events} == {1}
    counter = DeliveryCounter(events)
    assert counter.delivered == counter.published == {2: 500}


def test_device_filter_does_not_block_excluded_devices(run_directory, get_synthetic_capture):
    capture = get_synthetic_capture("devices=12,tasks=5000,names=4000,name_bytes=1000")
    with start_supervisor(run_directory, capture, "--wait-for=1") as supervisor:
        with tasktap.subscribe(run_directory, devices=[10, 99]) as subscription:
            events = list(subscription)
        assert supervisor.wait() == 0
    assert {event.device for event in events} == {10}
    assert DeliveryCounter(events).delivered.total() == 5000
