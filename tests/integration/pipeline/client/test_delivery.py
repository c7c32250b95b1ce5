"""Delivery to a subscriber that is late, slow or stopped, and after the supervisor exits."""

import os
import signal

import pytest
import zmq

import tasktap
from tasktap.client.session import SubscriberSession
from tasktap.schemas import control, wire

from support.cli_processes import get_process_status, start_supervisor, wait_until
from support.peers import (
    LARGE_WORKLOAD,
    LARGE_WORKLOAD_TASK_COUNT,
    LOW_RATE_SOURCE,
    DeliveryCounter,
    connect_zmq_socket,
    count_published_tasks,
    encode_control_request,
    encode_subscribe_request,
    get_control_address,
    get_peak_rss_kb,
    read_subscriber_counts,
    read_until_channel_closes,
    send_and_receive_reply,
    start_subscriber_process,
    suspend_process,
)

# The delivered, lost and published task counts.
LOSSLESS_COUNTS = (LARGE_WORKLOAD_TASK_COUNT, 0, LARGE_WORKLOAD_TASK_COUNT)


def receive_first(event_type, events):
    return next(event for event in events if isinstance(event, event_type))


def test_stopped_subscriber_gets_exact_gap_and_does_not_affect_others(run_directory, get_synthetic_capture):
    arguments = [get_synthetic_capture(LARGE_WORKLOAD), LOW_RATE_SOURCE, "--wait-for=1", "--history-mb=4"]
    with start_supervisor(run_directory, *arguments), tasktap.subscribe(run_directory) as events:
        wait_until(
            lambda: [channel.tasks > 0 for channel in tasktap.status(run_directory).channels] == [True, True]
        )
        with start_subscriber_process(run_directory) as stopped_process:
            suspend_process(stopped_process.pid)
            worker_pid = get_process_status(run_directory, "worker-0").pid
            initial_peak_kb = get_peak_rss_kb(worker_pid)
            assert read_until_channel_closes(events) == LOSSLESS_COUNTS
            assert get_peak_rss_kb(worker_pid) - initial_peak_kb < 50_000  # Half of what it published.
            stopped_process.send_signal(signal.SIGCONT)
            delivered_count, lost_count, published_count = read_subscriber_counts(stopped_process)
    assert delivered_count > 0
    assert lost_count > 0
    assert delivered_count + lost_count == published_count == LARGE_WORKLOAD_TASK_COUNT


def test_stopped_subscriber_catches_up_from_history(run_directory, get_synthetic_capture):
    arguments = [get_synthetic_capture(LARGE_WORKLOAD), LOW_RATE_SOURCE, "--wait-for=1", "--history-mb=600"]
    with (
        start_supervisor(run_directory, *arguments),
        tasktap.subscribe(run_directory) as events,
        start_subscriber_process(run_directory) as stopped_process,
    ):
        suspend_process(stopped_process.pid)
        assert read_until_channel_closes(events) == LOSSLESS_COUNTS
        stopped_process.send_signal(signal.SIGCONT)
        assert read_subscriber_counts(stopped_process) == LOSSLESS_COUNTS


def test_subscriber_reading_after_supervisor_exit_gets_exact_gap(run_directory, get_synthetic_capture):
    with (
        start_supervisor(run_directory, get_synthetic_capture(LARGE_WORKLOAD), "--wait-for=1") as supervisor,
        tasktap.subscribe(run_directory) as events,
    ):
        with tasktap.subscribe(run_directory, recent_seconds=3600) as slow_events:
            assert DeliveryCounter(events).delivered == {1: LARGE_WORKLOAD_TASK_COUNT}
            assert supervisor.wait() == 0
            counter = DeliveryCounter(slow_events)
        assert counter.lost[1] > 0
        assert counter.delivered[1] + counter.lost[1] == LARGE_WORKLOAD_TASK_COUNT


def test_late_subscriber_starts_now_or_at_recent_seconds(run_directory):
    with start_supervisor(run_directory, LOW_RATE_SOURCE):
        initial_count = wait_until(lambda: count_published_tasks(run_directory))
        wait_until(lambda: count_published_tasks(run_directory) > initial_count + 200)
        with tasktap.subscribe(run_directory) as events:
            batch = receive_first(tasktap.TaskBatch, events)
        assert batch.first > initial_count
        assert all(task.name for task in batch)
        with tasktap.subscribe(run_directory, recent_seconds=3600) as events:
            assert next(events) == tasktap.ChannelOpened(channel=1, device=0, source="synthetic")
            counter = DeliveryCounter()
            counter.read_until(events, lambda: counter.delivered[1] > batch.first)
        assert (counter.first_task_indexes, counter.lost.total()) == ({1: 0}, 0)


def test_subscriber_misses_nothing_published_after_subscribing(run_directory):
    with start_supervisor(run_directory, "synthetic:rate=20000", "--batch-ms=1"):
        wait_until(lambda: count_published_tasks(run_directory))
        for _ in range(200):
            with tasktap.subscribe(run_directory) as events:
                published_count = count_published_tasks(run_directory)
                assert receive_first(tasktap.TaskBatch, events).first <= published_count
        # Each failure is a single event, so no later message can reveal that it is missing.
        for worker_count in range(0, -20, -1):
            with tasktap.subscribe(run_directory) as events:
                with pytest.raises(tasktap.TasktapError):
                    tasktap.scale(worker_count, run_directory)
                assert receive_first(tasktap.ScaleDownFailed, events).reason.endswith(f"not {worker_count}")


def test_subscriber_without_published_messages_fetches_after_heartbeat(run_directory, get_synthetic_capture):
    with (
        start_supervisor(run_directory, get_synthetic_capture(LARGE_WORKLOAD), "--wait-for=1"),
        tasktap.subscribe(run_directory),
    ):
        wait_until(lambda: count_published_tasks(run_directory))
        # With the worker stopped, no published message reaches a new subscriber.
        suspend_process(get_process_status(run_directory, "worker-0").pid)
        published_count = count_published_tasks(run_directory)
        counter = DeliveryCounter()
        with tasktap.subscribe(run_directory, recent_seconds=3600) as events:
            counter.read_until(events, lambda: counter.delivered[1] >= published_count)
        assert (counter.first_task_indexes, counter.lost.total()) == ({1: 0}, 0)


@pytest.mark.parametrize("history_mb", [4, 64])
def test_session_resuming_after_last_message_of_channel_gets_no_gap(run_directory, history_mb):
    with start_supervisor(run_directory, "synthetic:tasks=10", LOW_RATE_SOURCE, f"--history-mb={history_mb}"):
        wait_until(
            lambda: any(channel.state == "closed" for channel in tasktap.status(run_directory).channels)
        )
        with connect_zmq_socket(zmq.DEALER, get_control_address(run_directory)) as peer:
            run = send_and_receive_reply(peer, encode_subscribe_request())["position"]["run"]
            peer.send(encode_control_request("fetch", channel=1, number=0))
            last_header = wire.decode_header(wait_until(lambda: peer.recv_multipart()[1:])[-2])
        cursor = control.ChannelCursor(channel=1, device=0, number=last_header.number + 1, first=10)
        position = control.SubscriberPosition(run=run, newest=2, cursors=[cursor])
        session = SubscriberSession(
            run_directory,
            "",
            None,
            recent_seconds=0,
            reconnect=False,
            timeout_seconds=None,
            position=position,
        )
        poll_results = []

        def has_finished_channel():
            poll_results.append(session.poll())
            return not session.sequencer.position.cursors

        wait_until(has_finished_channel)
        session.close()
    assert set(poll_results) == {None}


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_reconnecting_subscriber_gets_new_run_from_its_start(run_directory, signal_number):
    with (
        start_supervisor(run_directory, LOW_RATE_SOURCE) as first_supervisor,
        tasktap.subscribe(run_directory, reconnect=True) as events,
    ):
        old_run = receive_first(tasktap.TaskBatch, events).run
        published_count = count_published_tasks(run_directory)
        # Let unread heartbeats accumulate.
        wait_until(lambda: count_published_tasks(run_directory) > published_count + 5000)
        first_supervisor.send_signal(signal_number)
        if signal_number == signal.SIGKILL:
            first_supervisor.wait()
        else:
            wait_until(lambda: not events.receive(0) and first_supervisor.poll() == 0)
        with start_supervisor(run_directory, LOW_RATE_SOURCE):
            # The new run publishes many tasks before the subscriber polls again.
            wait_until(lambda: count_published_tasks(run_directory) > 15000)
            new_run = tasktap.status(run_directory).run
            assert receive_first(tasktap.NewRun, events) == tasktap.NewRun(
                run=new_run, previous=old_run, previous_ended=signal_number == signal.SIGTERM
            )
            assert next(events) == tasktap.ChannelOpened(channel=1, device=0, source="synthetic")
            batch = next(events)
            assert (batch.run, batch.first) == (new_run, 0)


def test_subscriber_without_reconnect_raises_when_supervisor_is_killed(run_directory):
    with (
        start_supervisor(run_directory, LOW_RATE_SOURCE) as supervisor,
        tasktap.subscribe(run_directory) as events,
    ):
        receive_first(tasktap.TaskBatch, events)
        supervisor.kill()
        with pytest.raises(
            tasktap.RunLost, match=f"the supervisor in {run_directory} went away before its run ended"
        ):
            list(events)


def test_run_continues_when_waited_for_subscriber_is_killed(run_directory, get_synthetic_capture):
    with (
        start_supervisor(run_directory, get_synthetic_capture(LARGE_WORKLOAD), "--wait-for=2") as supervisor,
        start_subscriber_process(run_directory) as stopped_process,
    ):
        suspend_process(stopped_process.pid)
        with tasktap.subscribe(run_directory) as events:
            counter = DeliveryCounter([receive_first(tasktap.TaskBatch, events)])
            assert count_published_tasks(run_directory) < LARGE_WORKLOAD_TASK_COUNT
            os.kill(stopped_process.pid, signal.SIGKILL)
            counter.read_until(events, lambda: counter.published)
        assert counter.delivered == {1: LARGE_WORKLOAD_TASK_COUNT}
        assert supervisor.wait() == 0


@pytest.mark.parametrize("final_requests", [[], [encode_control_request("leave")]])
def test_run_continues_when_unnamed_waited_for_subscriber_leaves(
    run_directory, get_synthetic_capture, final_requests
):
    with start_supervisor(run_directory, get_synthetic_capture(LARGE_WORKLOAD), "--wait-for=1") as supervisor:
        with connect_zmq_socket(zmq.DEALER, get_control_address(run_directory), linger=5000) as peer:
            assert send_and_receive_reply(peer, encode_subscribe_request(""))["waited_for"]
            for message in final_requests:
                peer.send(message)
        assert supervisor.wait() == 0
