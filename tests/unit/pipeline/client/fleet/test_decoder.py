"""Many runs that end at once, with their streams read in either order."""

import pytest

import tasktap
from tasktap.client.fleet.consumer import StreamMessage, StreamProgress
from tasktap.client.fleet.decoder import FleetMessageDecoder
from tasktap.client.fleet.event_filter import FleetEventFilter
from tasktap.client.fleet.reassembler import MAX_ENDED_RUNS, MAX_TRACKED_RUNS
from tasktap.schemas.fleet import StreamOffset

from support.batches import EPOCH_NS
from support.fleet_messages import make_final_message, make_summary_message

STREAM_KINDS = ("events", "summaries")


def make_decoder(offsets=None):
    return FleetMessageDecoder(
        FleetEventFilter(),
        STREAM_KINDS,
        offsets or {stream_kind: StreamOffset(is_from_start=True) for stream_kind in STREAM_KINDS},
    )


def deliver_messages(decoder, stream_kind, messages):
    events = []
    for sequence, (subject, data) in enumerate(messages, 1):
        message = StreamMessage(
            stream_kind, sequence=sequence, timestamp_ns=EPOCH_NS, subject=subject, data=data
        )
        events += decoder.decode_update(message)
    return events


def describe_events(events):
    return [(type(event), event.host) for event in events]


def test_run_ends_just_after_its_last_summary_and_ended_cursors_are_bounded():
    hosts = [f"host-{index}" for index in range(2 * MAX_ENDED_RUNS)]
    decoder = make_decoder()
    assert deliver_messages(decoder, "events", [make_final_message(host, 1) for host in hosts]) == []
    hosts.reverse()
    summaries = [make_summary_message(host, 0, is_last=True) for host in hosts]
    expected = [
        (event_type, host) for host in hosts for event_type in (tasktap.HostSummary, tasktap.HostChanged)
    ]
    assert describe_events(deliver_messages(decoder, "summaries", summaries)) == expected
    for offset in decoder.get_resume_offsets().values():
        assert [host for host, _ in offset.cursors] == hosts[MAX_ENDED_RUNS:]
        assert offset.end_records == {}


@pytest.mark.parametrize(
    "progress",
    [
        [StreamProgress("summaries", sequence=0, timestamp_ns=EPOCH_NS, is_idle=True)] * 2,
        [
            StreamProgress("summaries", sequence=0, timestamp_ns=EPOCH_NS + seconds * 10**9)
            for seconds in (59, 60)
        ],
    ],
    ids=["idle", "timeout"],
)
def test_restored_decoder_ends_runs_whose_summaries_never_arrive(progress):
    decoder = make_decoder()
    deliver_messages(decoder, "events", [make_final_message(host, 3) for host in "ab"])
    decoder = make_decoder(decoder.get_resume_offsets())
    assert list(decoder.decode_update(progress[0])) == []
    events = list(decoder.decode_update(progress[1]))
    assert describe_events(events) == [
        (event_type, host) for host in "ab" for event_type in (tasktap.Gap, tasktap.HostChanged)
    ]
    assert (events[0].count, events[0].unit) == (3, "summaries")


def test_decoder_with_more_runs_than_cursor_limit_reports_no_false_gap():
    hosts = [f"host-{index}" for index in range(MAX_TRACKED_RUNS + 1)]
    summaries = [make_summary_message(host, 0) for host in hosts] + [make_summary_message(hosts[0], 1)]
    events = deliver_messages(make_decoder(), "summaries", summaries)
    assert describe_events(events) == [(tasktap.HostSummary, host) for host in [*hosts, hosts[0]]]
