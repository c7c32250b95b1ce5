"""The summarizer and the detector, on simulated jobs and real captures."""

import msgspec
import numpy as np
import pytest

from tasktap import Kind, Stall, StallResolved, Straggler, StragglerResolved
from tasktap.diagnosis.detector import AnomalyDetector
from tasktap.schemas.events import EndpointEvent, RelatedLinkEvent
from tasktap.schemas.summaries import ActivitySummary, ChannelKey, ComparisonGroup

from support.capture_diagnosis import diagnose_capture
from support.captures import get_shared_capture_path
from support.scenarios import FAULT_SCENARIOS, HEALTHY_SCENARIOS, ScenarioFactory
from support.simulation import FOREVER_SECONDS, SimulatedHost, SimulatedTrainingJob, make_random_step


def make_training_job(size=4, seconds=60):
    rng = np.random.default_rng(1)
    return SimulatedTrainingJob(rng, *make_random_step(rng, 0.5), size, seconds)


@pytest.mark.parametrize("scenario_name", FAULT_SCENARIOS)
def test_detector_with_watcher_restart_reports_fault_once_and_in_time(scenario_name):
    scenario = getattr(ScenarioFactory(11), scenario_name)()
    [(reported_seconds, event)] = scenario.simulate(
        watcher_restart_seconds=scenario.fault_start_seconds + 20
    ).timed_findings
    assert getattr(event, "cause", "straggler") == scenario.expected
    assert event.device == scenario.device
    assert reported_seconds - scenario.fault_start_seconds <= (60 if isinstance(event, Straggler) else 35)
    assert isinstance(event, Straggler) or reported_seconds - scenario.fault_start_seconds >= 29


@pytest.mark.parametrize("scenario_name", HEALTHY_SCENARIOS)
def test_detector_on_healthy_scenario_reports_nothing(scenario_name):
    assert getattr(ScenarioFactory(11), scenario_name)().simulate().timed_findings == []


def test_stall_with_absent_rank_names_its_last_task_and_waiters_then_resolves():
    job = make_training_job()
    index = job.get_task_index(20, 3)
    job.gaps[2, index] = 50
    host = SimulatedHost(job.make_ranks(group="0", name="llm")).simulate(15)
    assert host.get_activities() == ["progressing"] * 4
    link = RelatedLinkEvent(
        endpoint="net:eth0", device=2, kind="link_down", severity="error", code="", time_ns=1
    )
    host.detector.add_endpoint_event(
        EndpointEvent(
            device=2,
            endpoint="net:eth0",
            kind="link_down",
            severity="error",
            code="",
            detail="",
            context={},
            count=1,
            first_ns=1,
            time_ns=1,
        ),
        15 * 10**9,
    )
    host.simulate(60)
    [(_, stall)] = host.timed_findings
    assert stall.device == 2
    assert stall.stream == 0
    assert stall.task == index - 1
    assert stall.kernel == "kernel_2"
    assert stall.collective == "all_reduce"
    assert stall.team == "job:0"
    assert stall.links == (link,)
    assert stall.job.rank == 2
    assert [peer.device for peer in stall.waiting] == [0, 1, 3]
    assert host.get_activities() == ["stalled"] * 4
    _, (_, resolution) = host.simulate(160).timed_findings
    assert type(resolution) is StallResolved
    assert resolution.id == stall.id
    assert resolution.outcome == "recovered"
    assert resolution.duration_ns / 1e9 == pytest.approx(50, abs=2)
    assert host.get_activities() == ["idle"] * 4


@pytest.mark.parametrize(("group_size", "cause"), [(4, "collective"), (16, "unseen_peer")])
def test_stall_with_all_ranks_entered_suspects_fabric_or_remote_rank(group_size, cause):
    job = make_training_job()
    job.durations[:, job.get_task_index(20, np.argmax(job.is_collective))] = FOREVER_SECONDS
    ranks = job.make_ranks(group="0")
    for rank in ranks:
        rank.group_size = group_size
    assert [event.cause for _, event in SimulatedHost(ranks).simulate(400).timed_findings] == [cause]


def test_stall_with_missing_data_is_unknown_and_neither_resolves_nor_repeats():
    job = make_training_job(size=1)
    job.durations[0, job.get_task_index(10)] = FOREVER_SECONDS
    [rank] = job.make_ranks()
    rank.silent_intervals = [(50, 60)]
    rank.losses = [(80, 80.1)]
    rank.close_time_seconds = 100
    host = SimulatedHost([rank])
    assert [host.simulate(end_seconds).get_activities()[0] for end_seconds in (45, 58, 70, 95)] == [
        "stalled",
        "unknown",
    ] * 2
    stall, resolution = (event for _, event in host.simulate(105).timed_findings)
    assert stall.cause == "stuck_task"
    assert resolution.outcome == "closed"


def test_stall_after_declared_pause_is_timed_from_end_of_pause():
    job = make_training_job()
    job.gaps[1, job.get_task_index(10)] = FOREVER_SECONDS
    ranks = job.make_ranks(group="0")
    ranks[1].declared_pauses = [(9, 100)]
    host = SimulatedHost(ranks).simulate(90)
    assert host.get_activities() == ["unknown"] * 4
    [(reported_seconds, stall)] = host.simulate(140).timed_findings
    assert stall.device == 1
    assert reported_seconds == pytest.approx(130, abs=2)


def test_stall_detection_ignores_overtaken_task_and_reports_known_kernel_on_busy_device():
    [rank] = make_training_job(size=1, seconds=90).make_ranks()
    rank.add_task("passed", Kind.COMPUTE, 0, 10, FOREVER_SECONDS)
    rank.add_task("copy", Kind.COPY, 7, 5, 6)
    rank.add_task("copy", Kind.COPY, 7, 20, FOREVER_SECONDS)
    rank.rows["name"][-1] = rank.rows["name"][-2]
    assert [(event.name, event.stream) for _, event in SimulatedHost([rank]).simulate(80).timed_findings] == [
        ("copy", 7)
    ]


def test_stall_does_not_suspect_finished_job():
    finished_job = make_training_job(size=2)
    hung_job = make_training_job(size=4)
    hung_job.gaps[2, hung_job.get_task_index(15)] = FOREVER_SECONDS
    host = SimulatedHost(finished_job.make_ranks() + hung_job.make_ranks())
    detector = AnomalyDetector()
    findings = []
    finished_keys, hung_keys = (
        tuple(ChannelKey("", channel) for channel in channels) for channels in ((1, 2), (3, 4, 5, 6))
    )
    for now_seconds in range(50):
        for summary in host.summarizer.summarize_snapshot(
            host.advance_to_next_snapshot(), now_seconds * 10**9
        ):
            if summary.channel_key in hung_keys or now_seconds <= 15:
                is_last = summary.channel_key in finished_keys and now_seconds == 15
                detector.add_summary(msgspec.structs.replace(summary, is_last=is_last), now_seconds * 10**9)
        groups = [ComparisonGroup(name="b", channel_keys=hung_keys, size=4)]
        if now_seconds < 15:
            groups.append(ComparisonGroup(name="a", channel_keys=finished_keys, size=2))
        findings += detector.detect_findings(groups, now_seconds * 10**9, 0)
    assert [(finding.cause, finding.channel) for finding in findings] == [("never_entered", 5)]


def test_straggler_reports_slowdown_then_recovers():
    job = make_training_job(seconds=150)
    slow_tasks = slice(job.get_task_index(10), job.get_task_index(60))
    job.durations[3, slow_tasks] *= np.where(job.is_compute[slow_tasks], 1.5, 1)
    straggler, resolution = (
        event for _, event in SimulatedHost(job.make_ranks(group="0")).simulate(140).timed_findings
    )
    assert straggler.device == 3
    assert straggler.peers == 3
    assert straggler.slowdown == pytest.approx(1.5, abs=0.08)
    assert type(resolution) is StragglerResolved
    assert resolution.id == straggler.id
    assert resolution.outcome == "recovered"


def test_detector_with_skewed_host_clock_names_remote_rank():
    job = make_training_job(size=8)
    job.gaps[6, job.get_task_index(15)] = FOREVER_SECONDS
    ranks = job.make_ranks()
    detector = AnomalyDetector()
    findings = []
    summary_sizes = []
    hosts = {0: SimulatedHost(ranks[:4], name="a"), 10**17: SimulatedHost(ranks[4:], name="b")}
    group = ComparisonGroup(
        name="job",
        channel_keys=tuple(ChannelKey(name, channel) for name in "ab" for channel in range(1, 5)),
        size=8,
    )
    for second in range(50):
        for offset_ns, host in hosts.items():
            for summary in host.summarizer.summarize_snapshot(
                host.advance_to_next_snapshot(), offset_ns + second * 10**9
            ):
                encoded_summary = msgspec.msgpack.encode(summary)
                summary_sizes.append(len(encoded_summary))
                detector.add_summary(
                    msgspec.msgpack.decode(encoded_summary, type=ActivitySummary), second * 10**9
                )
        findings += detector.detect_findings([group], second * 10**9, 0)
    assert [(type(finding), finding.host, finding.device, finding.waiting_count) for finding in findings] == [
        (Stall, "b", 6, 7)
    ]
    assert max(summary_sizes) < 1200


def test_detector_on_real_captures_reports_nothing():
    captures = [*get_shared_capture_path().glob("ascend/*"), *get_shared_capture_path().glob("kineto/*")]
    assert len(captures) >= 13
    assert [finding for path in captures for finding in diagnose_capture(path)] == []


def test_stragglers_in_their_own_team_are_reported():
    job = make_training_job(8)
    job.durations[6:, job.is_compute] *= 1.5
    host = SimulatedHost(job.make_ranks(name="a"))
    slow_team = ComparisonGroup("suspects", (ChannelKey("", 7), ChannelKey("", 8)))
    findings = []
    while host.now_seconds < 60:
        snapshot = host.advance_to_next_snapshot()
        now_ns = int(host.now_seconds * 1e9)
        for summary in host.summarizer.summarize_snapshot(snapshot, now_ns):
            host.detector.add_summary(summary, now_ns)
        findings += host.detector.detect_findings([slow_team], now_ns, now_ns)
    assert [(type(finding), finding.device) for finding in findings] == [(Straggler, 6), (Straggler, 7)]
