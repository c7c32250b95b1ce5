"""Messages in the format that a bridge sends, built without a run."""

import msgspec

import tasktap
from tasktap.nats.codec import PayloadCodec
from tasktap.schemas import fleet, wire
from tasktap.schemas.events import ChannelOpened
from tasktap.schemas.summaries import Thresholds

RUN_ID = "run"
_CODEC = PayloadCodec()


def make_message(stream_kind, host, number, data, *, is_last=False, run=RUN_ID):
    """Return the subject and message data of payload `number`. Each earlier payload held one item."""
    fragment = fleet.Fragment(
        version=1,
        host=host,
        run=run,
        number=number,
        before=number,
        stored=number,
        is_last=is_last,
        age_ns=0,
        size=len(data),
        data=data,
    )
    return fleet.make_subject(stream_kind, host, run), wire.encode(fragment)


def encode_event_payload(channel):
    event = ChannelOpened(channel=channel, device=0, source="test")
    return _CODEC.encode_payload(
        fleet.EventBatch(items=[fleet.EventBatchItem(count=1, teams=(), body=wire.encode(event))])
    )


def make_event_messages(numbers, host="a"):
    """Payload N holds one ChannelOpened with channel=N."""
    return [make_message("events", host, number, encode_event_payload(number)) for number in numbers]


def make_summary_message(host, number, *, is_last=False):
    data = _CODEC.encode_payload(fleet.HostSummaryMessage(thresholds=Thresholds(), uptime_ns=0))
    return make_message("summaries", host, number, data, is_last=is_last)


def make_final_message(host, summary_count):
    data = _CODEC.encode_payload(fleet.EventBatch(items=[], totals={"summaries": (summary_count,) * 3}))
    return make_message("events", host, 0, data, is_last=True)


def receive_events(subscription, event_count):
    return [subscription.receive(30) for _ in range(event_count)]


def describe_event(event):
    """Return `event` as JSON values, without the times that come from the server's clock."""
    match event:
        case tasktap.TaskBatch():
            description = {"type": "tasks", "job": event.job, "tasks": event.to_arrow().to_pylist()}
        case tasktap.HostSummary():
            description = event.to_builtins() | {"time_ns": None}
        case tasktap.HostChanged():
            description = msgspec.structs.replace(event, time_ns=0)
        case _:
            description = event
    return msgspec.json.decode(msgspec.json.encode(description))
