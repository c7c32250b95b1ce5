"""Messages and a durable reader's offset that release 0.1.0 stored, and payloads that cannot be decoded.

That release wrote everything in `fixtures/fleet-v1`, compressing with the `zstandard` package. The JSON files
hold what its own reader yielded before and after it stored the offset. Never regenerate them.
"""

from compression import zstd

import msgspec
import pytest

import tasktap
from tasktap.schemas.fleet import MAX_PAYLOAD_BYTES, STREAM_KINDS

from support.fleet_messages import (
    describe_event,
    encode_event_payload,
    make_event_messages,
    make_message,
    receive_events,
)
from support.paths import FIXTURES_DIRECTORY

FLEET_V1_DIRECTORY = FIXTURES_DIRECTORY / "fleet-v1"


@pytest.fixture
def restored_server(nats_server):
    for stream in (*STREAM_KINDS, "readers"):
        nats_server.add_stream(stream)
    nats_server.publish_messages(
        msgspec.msgpack.decode((FLEET_V1_DIRECTORY / "messages.msgpack").read_bytes())
    )
    return nats_server


def load_events(*names):
    decoder = msgspec.json.Decoder()
    return [
        event for name in names for event in decoder.decode_lines((FLEET_V1_DIRECTORY / name).read_bytes())
    ]


def drop_new_fields(actual, expected):
    """Return `actual` without the keys that `expected` lacks, which later releases have added."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: drop_new_fields(actual[key], value) for key, value in expected.items()}
    if isinstance(actual, list) and isinstance(expected, list):
        return [drop_new_fields(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


def read_until_end(subscription):
    events = []
    while not (events and isinstance(events[-1], tasktap.HostChanged)):
        events += receive_events(subscription, 1)
        assert events[-1] is not None, subscription.trouble
    return events


def assert_same_events(events, expected):
    """Streams are not ordered relative to each other, so this compares the events of each type in order."""
    actual = sorted(map(describe_event, events), key=lambda event: event["type"])
    expected = sorted(expected, key=lambda event: event["type"])
    assert drop_new_fields(actual, expected) == expected


def test_reader_decodes_all_version_1_messages(restored_server):
    with tasktap.subscribe(restored_server.url, recent_seconds=600) as subscription:
        events = read_until_end(subscription)
    assert_same_events(events, load_events("events-before-offset.jsonl", "events-after-offset.jsonl"))


def test_durable_reader_with_version_1_offset_resumes_at_next_event(restored_server):
    with tasktap.subscribe(restored_server.url, durable="pager") as subscription:
        events = read_until_end(subscription)
    # The streams are newer than the offset, which the reader reports as an unknown number of messages.
    events = [event for event in events if not (isinstance(event, tasktap.Gap) and event.unit == "messages")]
    assert_same_events(events, load_events("events-after-offset.jsonl"))


def compress_without_size(data):
    compressor = zstd.ZstdCompressor()
    return compressor.compress(data) + compressor.flush()


@pytest.mark.parametrize(
    ("make_payload", "reason"),
    [
        (lambda: encode_event_payload(1)[:-10], "truncated"),
        (lambda: encode_event_payload(1)[:-1], "truncated"),
        (lambda: encode_event_payload(1)[:3], "frame"),
        (lambda: encode_event_payload(1)[:-4] + bytes(4), "checksum"),
        (lambda: zstd.compress(bytes(MAX_PAYLOAD_BYTES + 1)), f"expected at most {MAX_PAYLOAD_BYTES} bytes"),
        (
            lambda: compress_without_size(bytes(MAX_PAYLOAD_BYTES + 1)),
            f"expected at most {MAX_PAYLOAD_BYTES} bytes",
        ),
    ],
    ids=["truncated-block", "truncated-checksum", "truncated-header", "corrupt", "oversized", "no-size"],
)
def test_undecodable_payload_becomes_gap_and_next_is_read(nats_server, make_payload, reason):
    nats_server.add_stream("events")
    first, last = make_event_messages([0, 2])
    nats_server.publish_messages([first, make_message("events", "a", 1, make_payload()), last])
    with tasktap.subscribe(nats_server.url, recent_seconds=600) as subscription:
        first_event, message_gap, event_gap, last_event = receive_events(subscription, 4)
    assert reason in message_gap.reason
    assert [(gap.count, gap.unit) for gap in (message_gap, event_gap)] == [(1, "messages"), (1, "events")]
    assert (first_event.channel, last_event.channel) == (0, 2)
