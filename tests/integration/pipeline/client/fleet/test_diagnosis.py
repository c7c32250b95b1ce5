"""Stalls and stragglers across hosts, in simulated time, with a different clock offset on every host."""

import dataclasses
import itertools
from collections import defaultdict
from typing import NamedTuple

import msgspec
import numpy as np
import pytest

import tasktap
from tasktap import HostChanged, Job, Stall, StallResolved, Straggler
from tasktap.client.fleet.consumer import StreamMessage
from tasktap.client.fleet.decoder import FleetMessageDecoder
from tasktap.client.fleet.event_filter import FleetEventFilter
from tasktap.client.fleet.host_registry import HostRegistry
from tasktap.nats.codec import PayloadCodec
from tasktap.schemas.fleet import HostSummaryMessage
from tasktap.schemas.summaries import Thresholds
from tasktap.sources.feed.handshake import plan_feed_connection
from tasktap.workers.observers.bridge.membership_tracker import MembershipTracker
from tasktap.workers.observers.bridge.summary_builder import HostSummaryBuilder, SummaryBuilderState

from support.cli_processes import start_supervisor
from support.fleet import FleetEventCollector
from support.fleet_messages import RUN_ID, make_message
from support.scenarios import FAULT_SCENARIOS, HEALTHY_SCENARIOS, ScenarioFactory
from support.simulation import FOREVER_SECONDS, SimulatedHost, SimulatedTrainingJob, make_random_step

SERVER_EPOCH_NS = 10**18
SERVER_CLOCK_STEP_SECONDS = 100
CODEC = PayloadCodec()


class BridgedHost(SimulatedHost):
    """A host with one rank, whose batches go to a bridge's summary builder."""

    def __init__(self, rank, name, generator, start_seconds):
        self._clock_offset_ns = int(generator.integers(0, 10**15))
        rows = rank.rows.copy()
        for column in ("start_ns", "end_ns"):
            rows[column] += self._clock_offset_ns
        super().__init__([dataclasses.replace(rank, rows=rows)], start_seconds)
        self.name = name
        self.now_seconds = start_seconds + generator.uniform(0, 1)
        self.summarizer = self
        self._builder = HostSummaryBuilder(name, RUN_ID, Thresholds(), SummaryBuilderState())
        self._memberships = MembershipTracker()

    def add_batch(self, batch):
        self._memberships.register_batch_groups(batch)
        self._builder.add_batch(batch)

    def add_gap(self, gap):
        self._builder.add_gap(gap)

    def build_next_summary(self):
        snapshot = self.advance_to_next_snapshot()
        now_ns = int(self.now_seconds * 1e9) + self._clock_offset_ns
        payload = self._builder.build_payload(
            snapshot, lambda _: not snapshot.channels, self._memberships, now_ns
        )
        return CODEC.decode_payload(payload, HostSummaryMessage)


class Outage(NamedTuple):
    """A period in which the summaries of `host` wait in its bridge."""

    host: str
    start_seconds: float
    end_seconds: float = FOREVER_SECONDS


class SimulationResult(NamedTuple):
    events: list
    event_times_seconds: list
    registry: HostRegistry


def iter_next_host(ranks, end_seconds, start_seconds=0.0):
    """Create a host for each rank, and repeatedly yield the one whose clock is earliest."""
    generator = np.random.default_rng(0)
    hosts = [BridgedHost(rank, f"host-{index}", generator, start_seconds) for index, rank in enumerate(ranks)]
    while (next_host := min(hosts, key=lambda host: host.now_seconds)).now_seconds < end_seconds:
        yield next_host


def simulate_fleet(
    ranks,
    end_seconds,
    *,
    start_seconds=0.0,
    reader_start_seconds=0.0,
    outage=None,
    clock_step_seconds=FOREVER_SECONDS,
):
    """At `clock_step_seconds`, the server's clock steps back."""
    result = SimulationResult(events=[], event_times_seconds=[], registry=HostRegistry())
    unsent_summaries = defaultdict(list)
    for host in iter_next_host(ranks, end_seconds, start_seconds):
        unsent_summaries[host.name].append((host.build_next_summary(), host.now_seconds))
        if (
            outage
            and host.name == outage.host
            and outage.start_seconds < host.now_seconds < outage.end_seconds
        ):
            continue
        server_seconds = (
            host.now_seconds - SERVER_CLOCK_STEP_SECONDS
            if host.now_seconds > clock_step_seconds
            else host.now_seconds
        )
        timestamp_ns = SERVER_EPOCH_NS + int(server_seconds * 1e9)
        for summary, created_seconds in unsent_summaries.pop(host.name):
            if host.now_seconds >= reader_start_seconds:
                age_ns = int((host.now_seconds - created_seconds) * 1e9)
                result.registry.add_summary((host.name, RUN_ID), summary, timestamp_ns, age_ns)
                for event in result.registry.advance_clock(timestamp_ns):
                    result.events.append(event)
                    result.event_times_seconds.append(host.now_seconds)
    return result


def make_scenario(factory_method, labels=None):
    return getattr(ScenarioFactory(11, labels=labels or {"name": "a"}), factory_method)()


@pytest.mark.parametrize("labels", [{"name": "a"}, {"group": "0"}], ids=["ranks", "group"])
@pytest.mark.parametrize("factory_method", FAULT_SCENARIOS)
def test_fault_is_reported_once_in_time_with_its_host(factory_method, labels):
    scenario = make_scenario(factory_method, labels)
    result = simulate_fleet(
        scenario.ranks, scenario.seconds, clock_step_seconds=scenario.fault_start_seconds + 10
    )
    (event,) = result.events
    assert getattr(event, "cause", "straggler") == scenario.expected
    assert event.scope == "fleet"
    assert (event.host, event.device) == (f"host-{scenario.device}", scenario.device)
    assert f"on host-{scenario.device}" in event.message
    delay_seconds = result.event_times_seconds[0] - scenario.fault_start_seconds
    assert delay_seconds <= (60 if isinstance(event, Straggler) else 37)


@pytest.mark.parametrize("factory_method", HEALTHY_SCENARIOS)
def test_healthy_scenario_has_no_finding(factory_method):
    scenario = make_scenario(factory_method)
    assert (
        simulate_fleet(scenario.ranks, scenario.seconds, start_seconds=scenario.run_start_seconds).events
        == []
    )


@pytest.mark.parametrize(
    "factory_method",
    ["make_absent_rank", "make_dead_rank", "make_stuck_kernel", "make_stuck_kernel_without_open_tasks"],
)
def test_reader_starting_long_after_stall_reports_it_immediately(factory_method):
    scenario = make_scenario(factory_method)
    start_seconds = scenario.fault_start_seconds + 120
    (stall,) = simulate_fleet(scenario.ranks, start_seconds + 5, reader_start_seconds=start_seconds).events
    assert (stall.cause, stall.host) == (scenario.expected, f"host-{scenario.device}")


def test_dead_host_is_silent_and_is_cause_of_stall():
    scenario = make_scenario("make_absent_rank")
    dead_host = f"host-{scenario.device}"
    result = simulate_fleet(
        scenario.ranks, scenario.seconds, outage=Outage(dead_host, scenario.fault_start_seconds)
    )
    assert [(type(event), event.host) for event in result.events] == [
        (HostChanged, dead_host),
        (Stall, dead_host),
    ]
    host_changed, stall = result.events
    assert (host_changed.state, stall.cause) == ("silent", "silent")
    hosts = result.registry.build_snapshot(0, "").hosts
    assert [host.host for host in hosts if host.state == "silent"] == [dead_host]


def test_host_that_lost_only_its_bridge_causes_no_stall():
    scenario = make_scenario("make_steady_job")
    result = simulate_fleet(scenario.ranks, scenario.seconds, outage=Outage("host-0", 20))
    assert [type(event) for event in result.events] == [HostChanged]


def test_summaries_delayed_by_outage_count_at_their_creation_time():
    scenario = make_scenario("make_absent_rank")
    outage = Outage(
        host=f"host-{scenario.device}",
        start_seconds=scenario.fault_start_seconds - 10,
        end_seconds=scenario.fault_start_seconds + 15,
    )
    events = simulate_fleet(scenario.ranks, scenario.seconds, outage=outage).events
    assert [getattr(event, "state", None) or event.cause for event in events] == [
        "silent",
        "live",
        "never_entered",
    ]


@pytest.mark.parametrize(
    ("team", "expected"), [("job:a", [Stall, StallResolved]), ("job:b", []), ("left", [])]
)
def test_team_reader_gets_findings_and_resolutions_of_its_team_only(team, expected):
    scenario = make_scenario("make_dead_rank")
    decoder = FleetMessageDecoder(FleetEventFilter(team=team), ["events", "summaries"], {})
    payload_numbers = defaultdict(itertools.count)
    finding_types = []
    for host in iter_next_host(scenario.ranks, scenario.seconds + 10):
        summary = host.build_next_summary()
        if host.now_seconds > scenario.seconds:  # The job is cancelled.
            summary = HostSummaryMessage(Thresholds(), summary.uptime_ns)
        payload_number = next(payload_numbers[host.name])
        subject, data = make_message("summaries", host.name, payload_number, CODEC.encode_payload(summary))
        timestamp_ns = SERVER_EPOCH_NS + int(host.now_seconds * 1e9)
        message = StreamMessage(
            "summaries", sequence=1, timestamp_ns=timestamp_ns, subject=subject, data=data
        )
        events = decoder.decode_update(message)
        finding_types += [type(event) for event in events if isinstance(event, Stall | StallResolved)]
    assert finding_types == expected


def test_child_process_of_rank_does_not_split_its_job():
    scenario = make_scenario("make_absent_rank")
    parent = scenario.ranks[0]
    first_task = {column: getattr(parent, column)[:1] for column in ("rows", "starts", "ends")}
    child = dataclasses.replace(parent, job=msgspec.structs.replace(parent.job, pid=7), **first_task)
    (stall,) = simulate_fleet([*scenario.ranks, child], scenario.seconds).events
    assert (stall.cause, stall.host, stall.team) == ("never_entered", f"host-{scenario.device}", "job:a")


def test_host_with_part_of_job_reports_unseen_peer():
    scenario = make_scenario("make_absent_rank")
    ranks = [rank for rank in scenario.ranks if rank.device != scenario.device][:2]
    for rank in ranks:
        rank.job = msgspec.structs.replace(rank.job, size=4)
    findings = SimulatedHost(ranks).simulate(scenario.seconds).timed_findings
    assert [stall.cause for _, stall in findings] == ["unseen_peer"]


def test_ranks_form_one_team_unless_two_processes_have_same_rank():
    generator = np.random.default_rng(1)
    job = SimulatedTrainingJob(generator, *make_random_step(generator, 0.5), 3, 10)
    ranks = job.make_ranks(name="a")[::-1]
    (team,) = simulate_fleet(ranks, 3).registry.build_snapshot(0, "").teams
    assert (team.name, team.size) == ("job:a", 3)
    assert [(member.rank, member.host) for member in team.members] == [
        (0, "host-2"),
        (1, "host-1"),
        (2, "host-0"),
    ]
    ranks[0].job = msgspec.structs.replace(ranks[0].job, rank=0)
    teams = simulate_fleet(ranks, 3).registry.build_snapshot(0, "").teams
    assert sorted(team.name for team in teams) == [f"job:a@host-{index}" for index in range(3)]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            "RANK=9 WORLD_SIZE=16 POD_NAME=w-1 MASTER_ADDR=w-0 MASTER_PORT=29500",
            Job(pid=1, rank=9, name="w-1", size=16, rendezvous="w-0:29500"),
        ),
        ("RANK=9 SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=7 MASTER_ADDR=n1", Job(pid=1, rank=9, name="7")),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", Job(pid=1, rank=0, size=2)),
    ],
)
def test_job_identity_across_hosts_comes_from_launcher_variables(variables, expected):
    handshake = f"tasktap-feed=1 device=0 {variables}".replace(" ", "\0").encode()
    assert plan_feed_connection(handshake, 1).job == expected


def test_reader_of_two_real_hosts_reports_hung_device_and_its_host(nats_server, tmp_path):
    def start_host(name, workload):
        source = f"synthetic:training=true,devices=2,job=llm,{workload}"
        options = ["--nats", nats_server.url, "--nats-host", name, "--stall-seconds=1"]
        return start_supervisor(tmp_path / name, source, *options)

    collector = FleetEventCollector()

    def find_stall():
        return next((finding for finding in collector.findings if isinstance(finding, Stall)), None)

    with tasktap.subscribe(nats_server.url, team="job:llm", snapshot_seconds=0.1) as subscription:
        with start_host("a", "first_rank=0"), start_host("b", "first_rank=2,hang=1,fault_after=2"):
            collector.read_until(subscription, find_stall)
    stall = find_stall()
    assert (stall.host, stall.device, stall.job.rank, stall.team) == ("b", 1, 3, "job:llm")
    members = [(member.host, member.device) for member in collector.snapshot.teams[0].members]
    assert members == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]
