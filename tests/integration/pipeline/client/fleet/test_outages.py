"""After any failure between a run and a reader, each item is delivered once or counted in a gap."""

import contextlib
import shutil
import signal
import threading

import pytest

import tasktap

from support.cli_processes import (
    SubscriptionDigest,
    run_tasktap,
    signal_child,
    start_supervisor,
    strip_log,
    wait_until,
)
from support.fleet import FleetEventCollector, LossyTcpProxy, start_nats_cluster


@contextlib.contextmanager
def start_verified_run(run_directory, reader_url, bridge_url):
    """Yield a function that waits for a condition, and then for more tasks and summaries.

    On exit, assert that the fleet reader received exactly what a local subscriber did.
    """
    options = ["--wait-for=1", "--nats", bridge_url, "--nats-tasks", "--stall-seconds=2"]
    collector = FleetEventCollector()
    local_digest = SubscriptionDigest()

    def wait_for_progress(until=lambda: True):
        collector.read_until(subscription, until)
        task_count = collector.task_count
        summary_count = len(collector.all_summaries)
        collector.read_until(
            subscription,
            lambda: collector.task_count > task_count and len(collector.all_summaries) > summary_count + 1,
        )

    def read_local_events():
        with tasktap.subscribe(run_directory) as events:
            for event in events:
                local_digest.add_event(event)

    with (
        tasktap.subscribe(reader_url) as subscription,
        start_supervisor(run_directory, "synthetic:devices=2,rate=20000", *options) as supervisor,
    ):
        local_reader = threading.Thread(target=read_local_events)
        local_reader.start()
        wait_for_progress(until=lambda: tasktap.status(run_directory).bridge)
        yield wait_for_progress
        wait_for_progress(until=lambda: tasktap.status(run_directory).bridge.is_connected)
        supervisor.terminate()
        collector.read_until_runs_end(subscription)
        local_reader.join()
    (fleet_digest,) = collector.digests.values()
    assert fleet_digest.channel_digests == local_digest.channel_digests
    assert collector.gaps == []
    assert local_digest.get_events_of_type(tasktap.Gap) == []
    restart_count = len(local_digest.get_events_of_type(tasktap.ProcessRestarted))
    assert len(fleet_digest.get_events_of_type(tasktap.ProcessRestarted)) == restart_count
    summarized_count = sum(
        kernel.tasks for summary in collector.all_summaries for kernel in summary.kernels()
    )
    assert summarized_count == collector.task_count - collector.unfinished_count


def test_bridge_restarts_cause_no_loss_or_duplicate(nats_server, run_directory):
    with start_verified_run(run_directory, nats_server.url, nats_server.url) as wait_for_progress:
        for _ in range(6):
            pid = signal_child(run_directory, "bridge", signal.SIGKILL)
            wait_for_progress(
                until=lambda pid=pid: (
                    pid not in [process.pid for process in tasktap.status(run_directory).processes]
                )
            )
            last_sequence = nats_server.get_last_sequence("summaries")
            wait_for_progress(
                until=lambda last_sequence=last_sequence: (
                    nats_server.get_last_sequence("summaries") > last_sequence + 1
                )
            )


def test_server_restart_causes_no_loss_or_duplicate(nats_server, run_directory):
    with start_verified_run(run_directory, nats_server.url, nats_server.url) as wait_for_progress:
        nats_server.kill()
        wait_until(lambda: not tasktap.status(run_directory).bridge.is_connected)
        nats_server.start()
        wait_for_progress()


def test_cluster_leader_failure_causes_no_loss_or_duplicate(tmp_path, run_directory):
    with (
        start_nats_cluster(tmp_path) as servers,
        start_verified_run(run_directory, servers[0].url, servers[1].url) as wait_for_progress,
    ):
        wait_until(lambda: servers[0].get_last_sequence("events"))
        stream = wait_until(lambda: servers[0].get_stream_info("tasks"))
        assert stream.config.num_replicas == 3
        (leader,) = (server for server in servers if f"n{server.port}" == stream.cluster.leader)
        leader.kill()
        survivor = next(server for server in servers if server is not leader)
        for stream_kind in ("tasks", "summaries", "events"):  # Each stream has its own election.
            wait_until(
                lambda stream_kind=stream_kind: (
                    (info := survivor.get_stream_info(stream_kind))
                    and info.cluster.leader not in (None, f"n{leader.port}")
                )
            )
        for stream_kind in ("tasks", "summaries"):
            last_sequence = wait_until(
                lambda stream_kind=stream_kind: survivor.get_last_sequence(stream_kind)
            )
            wait_for_progress(
                until=lambda stream_kind=stream_kind, last_sequence=last_sequence: (
                    survivor.get_last_sequence(stream_kind) > last_sequence + 2
                )
            )


def test_outage_longer_than_duplicate_window_stores_duplicates_but_delivers_none(nats_server, run_directory):
    nats_server.add_stream("tasks", duplicate_window=0.1)
    with (
        LossyTcpProxy(nats_server) as proxy,
        start_verified_run(run_directory, nats_server.url, proxy.url) as wait_for_progress,
    ):
        proxy.drops_replies = True
        wait_until(lambda: not tasktap.status(run_directory).bridge.is_connected)
        proxy.restore_traffic()
        wait_for_progress(until=lambda: tasktap.status(run_directory).bridge.is_connected)
    last_sequence = nats_server.get_last_sequence("tasks")
    messages = [nats_server.get_message("tasks", sequence) for sequence in range(1, last_sequence + 1)]
    message_ids = [message.headers["Nats-Msg-Id"] for message in messages]
    assert len(set(message_ids)) < len(message_ids)


def test_disconnected_reader_resumes_at_its_offset(nats_server, run_directory):
    with (
        LossyTcpProxy(nats_server) as proxy,
        start_verified_run(run_directory, proxy.url, nats_server.url) as wait_for_progress,
    ):
        proxy.drops_replies = True
        last_sequence = nats_server.get_last_sequence("tasks")
        wait_until(lambda: nats_server.get_last_sequence("tasks") > last_sequence + 2)
        proxy.restore_traffic()
        wait_for_progress()


def test_durable_reader_resumes_at_next_event_or_at_event_that_raised(nats_server, run_directory):
    def subscribe_durable():
        return tasktap.subscribe(nats_server.url, durable="a.b *")

    with subscribe_durable():
        pass
    run_tasktap(
        "run",
        "synthetic:devices=3,seconds=0.5",
        "--dir",
        run_directory,
        "--nats",
        nats_server.url,
        "--nats-tasks",
    )
    with tasktap.subscribe(nats_server.url, recent_seconds=600) as subscription:
        expected = FleetEventCollector().read_until_runs_end(subscription)
    collector = FleetEventCollector()
    while not collector.states:
        with contextlib.suppress(ZeroDivisionError), subscribe_durable() as subscription:
            next(subscription)
            raise ZeroDivisionError
        with subscribe_durable() as subscription:
            for _ in range(9):
                if not collector.states:
                    collector.add_event(next(subscription))
    ((run, digest),) = collector.digests.items()
    assert digest.channel_digests == expected.digests[run].channel_digests
    assert digest.other_events == expected.digests[run].other_events
    assert collector.gaps == []
    assert len(collector.summaries[run]) == len(expected.summaries[run])


def test_durable_reader_resumes_inside_fragmented_payload(nats_server, run_directory):
    nats_server.add_stream("tasks", max_msg_size=500)
    options = ["--dir", run_directory, "--nats", nats_server.url, "--nats-tasks"]
    assert strip_log(run_tasktap("run", "synthetic:devices=3,tasks=50", *options).stderr) == ""
    collector = FleetEventCollector()
    with tasktap.subscribe(nats_server.url, durable="x") as subscription:
        collector.read_until(subscription, lambda: collector.task_count)
    with tasktap.subscribe(nats_server.url, durable="x") as subscription:
        collector.read_until_runs_end(subscription)
    assert (collector.task_count, collector.gaps) == (150, [])


@pytest.mark.parametrize("hosts", [None, ["a"]])
def test_tasks_deleted_by_retention_before_reading_are_exact_gap(nats_server, run_directory, hosts):
    nats_server.add_stream("tasks", max_msgs=4)
    options = ["--nats", nats_server.url, "--nats-tasks", "--nats-host=a"]
    collector = FleetEventCollector()
    with start_supervisor(run_directory, "synthetic:rate=20000", "--wait-for=1", *options) as supervisor:
        with tasktap.subscribe(nats_server.url, durable="x", hosts=hosts) as subscription:
            with tasktap.subscribe(run_directory):
                collector.read_until(subscription, lambda: collector.task_count)
        last_sequence = nats_server.get_last_sequence("tasks")
        wait_until(lambda: nats_server.get_last_sequence("tasks") > last_sequence + 6)
        supervisor.terminate()
        supervisor.wait()
    with tasktap.subscribe(nats_server.url, durable="x", hosts=hosts) as subscription:
        collector.read_until_runs_end(subscription)
    ((closed_event,),) = (
        digest.get_events_of_type(tasktap.ChannelClosed) for digest in collector.digests.values()
    )
    assert 0 < collector.get_lost_count("tasks") == closed_event.tasks - collector.task_count
    assert [gap.lower_bound for gap in collector.gaps if gap.unit == "messages"] == [bool(hosts)]


def test_server_that_restarts_empty_causes_gap_and_reading_continues(nats_server, run_directory):
    collector = FleetEventCollector()
    with (
        tasktap.subscribe(nats_server.url) as subscription,
        start_supervisor(
            run_directory, "synthetic:rate=20000", "--nats", nats_server.url, "--nats-tasks"
        ) as supervisor,
    ):
        collector.read_until(subscription, lambda: collector.task_count)
        nats_server.kill()
        shutil.rmtree(nats_server.store_directory)
        nats_server.start()
        collector.read_until(
            subscription,
            lambda: any(gap.lower_bound for gap in collector.gaps) and nats_server.get_last_sequence("tasks"),
        )
        supervisor.terminate()
        collector.read_until_runs_end(subscription)
    ((closed_event,),) = (
        digest.get_events_of_type(tasktap.ChannelClosed) for digest in collector.digests.values()
    )
    assert collector.task_count + collector.get_lost_count("tasks") == closed_event.tasks


def send_tasks(server, run_directory, host="a"):
    options = ["--dir", run_directory, "--nats", server.url, "--nats-tasks", "--nats-host", host]
    assert strip_log(run_tasktap("run", "synthetic:tasks=100", *options).stderr) == ""


def test_durable_reader_without_offset_starts_at_beginning_and_keeps_offsets_of_skipped_streams(
    nats_server, run_directory
):
    send_tasks(nats_server, run_directory)
    with tasktap.subscribe(nats_server.url, durable="x") as subscription:
        assert FleetEventCollector().read_until_runs_end(subscription).task_count == 100
    with tasktap.subscribe(nats_server.url, durable="x", tasks=False):
        send_tasks(nats_server, run_directory)
    with tasktap.subscribe(nats_server.url, durable="x") as subscription:
        collector = FleetEventCollector().read_until_runs_end(subscription)
    assert (collector.task_count, collector.gaps) == (100, [])


def test_run_whose_last_tasks_were_purged_ends_with_exact_gap(nats_server, run_directory):
    send_tasks(nats_server, run_directory)
    nats_server.call_jetstream(lambda jetstream: jetstream.purge_stream("TASKTAP_TASKS"))
    with tasktap.subscribe(nats_server.url, durable="x") as subscription:
        collector = FleetEventCollector().read_until_runs_end(subscription)
    assert (collector.task_count, collector.get_lost_count("tasks")) == (0, 100)


def test_tasks_that_server_never_accepted_are_gap_at_end(nats_server, run_directory):
    nats_server.add_stream("tasks", max_msg_size=100)
    with tasktap.subscribe(nats_server.url) as subscription:
        result = run_tasktap(
            "run", "synthetic:tasks=100", "--dir", run_directory, "--nats", nats_server.url, "--nats-tasks"
        )
        assert "never got the last 100 tasks" in result.stderr
        assert FleetEventCollector().read_until_runs_end(subscription).get_lost_count("tasks") == 100
