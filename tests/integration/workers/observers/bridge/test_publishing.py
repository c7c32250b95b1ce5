"""What a run sends to the fleet, and what a reader receives."""

import asyncio
import csv
import io
import itertools
import json
import random
import string
import subprocess

import msgspec
import numpy as np
import pytest

import tasktap

from support.cli_processes import (
    SubscriptionDigest,
    run_tasktap,
    start_supervisor,
    start_tasktap,
    strip_log,
    wait_until,
)
from support.fleet import FleetEventCollector, LossyTcpProxy, NatsServerProcess

WORKLOAD = "synthetic:devices=2,tasks=20000,rate=200000,subtasks=2,subtask_every=7,graph=50"


def publish_run(server, run_directory, source, *options):
    result = run_tasktap("run", source, "--dir", run_directory, "--nats", server.url, *options)
    assert (result.returncode, strip_log(result.stderr)) == (0, "")


def sort_events(events):
    """`BridgeChanged` is omitted, because it can be published after a local subscriber has left."""
    return sorted(repr(event) for event in events if not isinstance(event, tasktap.BridgeChanged))


@pytest.fixture(scope="module")
def pod_run(tmp_path_factory):
    """A server after a run on node "node-7" that sent no tasks, and what a live reader received from it."""
    directory = tmp_path_factory.mktemp("pod")
    with NatsServerProcess(directory) as server:
        with pytest.MonkeyPatch.context() as monkeypatch, tasktap.subscribe(server.url) as subscription:
            monkeypatch.setenv("NODE_NAME", "node-7")
            publish_run(server, directory / "run", "synthetic:tasks=50,names=2")
            collector = FleetEventCollector().read_until_runs_end(subscription)
        yield server, collector


@pytest.fixture(scope="module", params=["a.b *.> c", "=ñ%2E,\"'"])
def special_host_run(request, tmp_path_factory):
    """A server after a run that sent three tasks, and the run's host name, which has special characters."""
    directory = tmp_path_factory.mktemp("special-host")
    with NatsServerProcess(directory) as server:
        publish_run(
            server, directory / "run", "synthetic:tasks=3", "--nats-tasks", "--nats-host", request.param
        )
        yield server, request.param


def test_two_runs_on_one_host_arrive_complete_and_separate(nats_server, tmp_path):
    local_digests = {}
    options = [WORKLOAD, "--wait-for=1", "--nats", nats_server.url, "--nats-tasks"]
    with tasktap.subscribe(nats_server.url) as subscription:
        with start_supervisor(tmp_path / "a", *options), start_supervisor(tmp_path / "b", *options):
            for directory in (tmp_path / "a", tmp_path / "b"):
                run = tasktap.status(directory).run
                with tasktap.subscribe(directory) as events:
                    local_digests[run] = SubscriptionDigest(events)
            collector = FleetEventCollector().read_until_runs_end(subscription, run_count=2)
    assert len(set(collector.hosts.values())) == 1
    assert not collector.gaps
    for run, local_digest in local_digests.items():
        fleet_digest = collector.digests[run]
        assert fleet_digest.channel_digests == local_digest.channel_digests
        fleet_events = [
            msgspec.structs.replace(event, host="", run="") for event in fleet_digest.other_events
        ]
        assert sort_events(fleet_events) == sort_events(local_digest.other_events)


def test_merged_summary_histograms_match_the_tasks(nats_server, run_directory):
    source = "synthetic:devices=2,seconds=1,names=30"
    with tasktap.subscribe(nats_server.url) as subscription:
        publish_run(nats_server, run_directory, source, "--nats-tasks", "--stall-seconds=1")
        events = list(itertools.takewhile(lambda event: getattr(event, "state", "") != "ended", subscription))
    tasks = [task for event in events if isinstance(event, tasktap.TaskBatch) for task in event]
    summaries = [event for event in events if isinstance(event, tasktap.HostSummary)]
    kernels = tasktap.KernelSummary.merge(kernel for summary in summaries for kernel in summary.kernels())
    assert len(summaries) > 2
    assert sum(kernel.tasks for kernel in kernels) == len(tasks) > 0
    for kernel in kernels:
        durations_ns = [
            task.duration_ns for task in tasks if (task.name, task.kind) == (kernel.name, kernel.kind)
        ]
        expected = np.bincount(kernel.BOUNDS_NS.searchsorted(durations_ns), minlength=len(kernel.histogram))
        assert kernel.total_ns == sum(durations_ns)
        assert kernel.histogram.tolist() == expected.tolist()
        median_ns = np.quantile(durations_ns, 0.5, method="lower")
        assert kernel.quantile_ns(0.5) == pytest.approx(median_ns, rel=0.13)


def test_busy_host_with_long_random_names_stays_within_size_limit_and_sends_no_tasks(
    nats_server, run_directory
):
    device_count = 8
    generator = random.Random(1)
    names = ["".join(generator.choices(string.ascii_letters, k=300)) for _ in range(device_count * 150)]
    ends_ns = 10**18 + np.random.default_rng(1).lognormal(12, 3, 30_000).astype(np.int64)
    task_count = device_count * len(ends_ns)
    collector = FleetEventCollector()

    def count_summarized_tasks():
        return sum(channel.tasks for summary in collector.all_summaries for channel in summary.channels)

    with (
        LossyTcpProxy(nats_server) as proxy,
        tasktap.subscribe(nats_server.url) as subscription,
        start_supervisor(run_directory, "--nats", proxy.url),
    ):
        for device in range(device_count):
            with tasktap.Feed(device, directory=run_directory, block=True) as feed:
                feed.add(0, np.arange(len(ends_ns)), names[device::device_count] * 200, 10**18, ends_ns)
        collector.read_until(subscription, lambda: count_summarized_tasks() == task_count)
    summaries = collector.all_summaries
    assert sum(kernel.tasks for summary in summaries for kernel in summary.kernels()) == task_count
    messages = [nats_server.get_message("summaries", index + 1) for index in range(len(summaries))]
    assert max(len(message.data) for message in messages) < 19_000
    assert collector.task_count == 0


def test_bridge_and_reader_filters_select_tasks_by_team_device_and_host(nats_server, tmp_path):
    config = tmp_path / "host.toml"
    config.write_text(f'nats = "{nats_server.url}"\nnats-teams = ["left"]\n[teams]\nleft = [0, 1]')
    publish_run(
        nats_server, tmp_path / "a", "synthetic:devices=3,tasks=100", "--config", config, "--nats-host=a"
    )
    publish_run(
        nats_server, tmp_path / "b", "synthetic:tasks=100,job=x", "--nats-host=b", "--nats-team=job:x"
    )

    def read_task_counts(run_count=2, **filters):
        with tasktap.subscribe(nats_server.url, recent_seconds=600, **filters) as subscription:
            collector = FleetEventCollector().read_until_runs_end(subscription, run_count)
        return {
            (collector.hosts[run], channel, task_count)
            for run, digest in collector.digests.items()
            for channel, task_count in digest.task_counts.items()
        }

    assert read_task_counts() == {("a", 1, 100), ("a", 2, 100), ("b", 1, 100)}
    assert read_task_counts(team="left", devices=[1, 2]) == {("a", 2, 100)}
    assert read_task_counts(team="job:x") == {("b", 1, 100)}
    assert read_task_counts(run_count=1, hosts=["b"]) == {("b", 1, 100)}
    assert read_task_counts(tasks=False) == set()


def test_payloads_above_small_max_payload_are_fragmented(tmp_path, run_directory):
    with (
        NatsServerProcess(tmp_path, "max_payload: 2048") as server,
        tasktap.subscribe(server.url) as subscription,
    ):
        options = ["--wait-for=1", "--nats", server.url, "--nats-tasks"]
        with (
            start_supervisor(run_directory, f"{WORKLOAD},name_bytes=5000", *options),
            tasktap.subscribe(run_directory) as events,
        ):
            local_digest = SubscriptionDigest(events)
            collector = FleetEventCollector().read_until_runs_end(subscription)
        assert server.get_last_sequence("tasks") > 20
    assert [digest.channel_digests for digest in collector.digests.values()] == [local_digest.channel_digests]
    assert not collector.gaps


def test_host_name_with_special_characters_is_one_subject_token_and_printed_as_text(special_host_run):
    server, host = special_host_run
    assert len(server.get_message("tasks", 1).subject.split(".")) == 4
    with start_tasktap(
        "tail", "--nats", server.url, "--recent=600", "--host", host, stdout=subprocess.PIPE
    ) as tail:
        rows = list(csv.DictReader(io.StringIO("".join(itertools.islice(tail.stdout, 4)))))
    assert [row["host"].removeprefix("'") for row in rows] == [host] * 3


def test_batch_read_with_asyncio_has_host_in_arrow_and_objects(special_host_run):
    server, host = special_host_run

    async def read_first_batch():
        async with tasktap.subscribe(server.url, recent_seconds=600) as subscription:
            return await anext(event async for event in subscription if isinstance(event, tasktap.TaskBatch))

    batch = asyncio.run(read_first_batch())
    assert batch.to_arrow().select(["host", "run"]).to_pylist()[0] == {"host": host, "run": batch.run}
    assert {task.host for task in batch} == {host}


def test_host_in_pod_is_named_after_its_node(pod_run):
    _, collector = pod_run
    assert set(collector.hosts.values()) == {"node-7"}


def test_run_that_sends_no_tasks_creates_no_task_stream(pod_run):
    server, _ = pod_run
    assert server.get_stream_info("tasks") is None


def test_tail_prints_events_and_summaries_with_their_host(pod_run):
    server, _ = pod_run

    def find_line(option, condition):
        with start_tasktap("tail", server.url, option, "--recent=600", stdout=subprocess.PIPE) as tail:
            return next(filter(condition, map(json.loads, tail.stdout)))

    event = find_line("--events", lambda line: line["type"] == "channel_closed")
    assert (event["host"], event["tasks"]) == ("node-7", 50)
    summary = find_line("--summaries", lambda line: any(channel["kernels"] for channel in line["channels"]))
    assert summary["host"] == "node-7"
    assert summary["channels"][0]["kernels"][0]["tasks"] > 0


def test_invalid_or_misaddressed_message_becomes_gap(pod_run, nats_server):
    source_server, _ = pod_run
    valid_data = source_server.get_message("events", 1).data
    nats_server.add_stream("events")
    with tasktap.subscribe(nats_server.url) as subscription:
        nats_server.publish_messages([("tasktap.events.b.c", data) for data in (b"hello", valid_data)])
        collector = FleetEventCollector()
        collector.read_until(subscription, lambda: collector.get_lost_count("messages") == 2)
    assert "another host" in collector.gaps[1].reason
    assert not collector.digests


def test_run_without_server_continues_and_reports_error(tmp_path, run_directory):
    server = NatsServerProcess(tmp_path)  # It is never started.
    with start_supervisor(run_directory, "synthetic:rate=1000", "--nats", server.url) as supervisor:
        assert "refused" in wait_until(lambda: tasktap.status(run_directory).bridge).detail
        assert "not sending" in run_tasktap("status", "--dir", run_directory).stdout
        wait_until(lambda: tasktap.status(run_directory).channels[0].tasks)
        supervisor.terminate()
        assert supervisor.wait() == 0
        assert "the fleet never got the last" in supervisor.stderr.read()
    with start_tasktap("tail", "--events", "--nats", server.url) as tail:
        assert any("Connection refused" in line for line in tail.stderr)
    with pytest.raises(tasktap.TasktapError, match="refused"), tasktap.subscribe(server.url, timeout=2):
        pass


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("run --nats 127.0.0.1:4222", "a NATS URL is"),
        ("run --nats nats://127.0.0.1:99999", "a NATS URL is"),
        ("run --nats-tasks", "go with --nats"),
        ("run --nats nats://127.0.0.1:1 --nats-team a/b", "cannot be a team"),
        ("tail u:secret@127.0.0.1:1", "'...@127.0.0.1:1' is not"),
        ("run nats://u:secret@127.0.0.1:1", "not a source"),
        ("tail --durable x", "goes with --nats"),
        ("top --nats nats://127.0.0.1:1 capture", "read alone"),
    ],
)
def test_command_with_invalid_nats_option_prints_one_error(command_line, expected_message, run_directory):
    arguments = command_line.split()
    if arguments[0] == "run":
        arguments += ["--dir", run_directory]
    result = run_tasktap(*arguments)
    assert result.returncode == 1
    assert expected_message in result.stderr
    assert result.stderr.count("\n") == 1
