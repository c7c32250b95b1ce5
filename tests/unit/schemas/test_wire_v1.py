"""Each message of wire version 1 still decodes, and keeps its tag, keys and values when encoded again.

The fixtures are the released version's encoding of one instance of each type, with every field set.
A type that was added later has a line in the same form. `task-message.json` has a message's three frames in
hex, packed from the tables of docs/reference/wire-format.md.
"""

import inspect
import json
from typing import get_args

import msgspec
import pytest

import tasktap
from tasktap.schemas import control, events, wire

from support.paths import FIXTURES_DIRECTORY

WIRE_FIXTURES_DIRECTORY = FIXTURES_DIRECTORY / "wire-v1"
MESSAGE_TYPES = {
    "events": events.EventMessage,
    "requests": control.ControlRequest,
    "replies": control.ControlReply,
    "header": wire.MessageHeader,
}
GOLDEN_MESSAGE_CASES = [
    pytest.param(message_type, line, id=f"{name}-{json.loads(line).get('type', 'tasks')}")
    for name, message_type in MESSAGE_TYPES.items()
    for line in (WIRE_FIXTURES_DIRECTORY / f"{name}.jsonl").read_text().splitlines()
]


def drop_new_keys(actual, expected):
    """Return `actual` without the map keys that `expected` lacks, which a version 1 client ignores."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: drop_new_keys(value, expected[key]) for key, value in actual.items() if key in expected}
    if isinstance(actual, list) and isinstance(expected, list):
        return list(map(drop_new_keys, actual, expected, strict=True))
    return actual


@pytest.mark.parametrize(("message_type", "line"), GOLDEN_MESSAGE_CASES)
def test_released_message_round_trips(message_type, line):
    message = msgspec.json.decode(line, type=message_type)
    decoded = msgspec.msgpack.decode(wire.encode(message), type=message_type)
    expected = json.loads(line)
    assert drop_new_keys(json.loads(msgspec.json.encode(decoded)), expected) == expected


@pytest.mark.parametrize("name", ["events", "requests", "replies"])
def test_every_public_type_has_an_explicit_tag_and_a_golden_line(name):
    golden_tags = {
        json.loads(line)["type"]
        for line in (WIRE_FIXTURES_DIRECTORY / f"{name}.jsonl").read_text().splitlines()
    }
    struct_types = get_args(MESSAGE_TYPES[name])
    assert {struct_type.__struct_config__.tag for struct_type in struct_types} == golden_tags
    for struct_type in struct_types:
        assert f'tag="{struct_type.__struct_config__.tag}"' in inspect.getsource(struct_type)


def test_observer_callback_is_named_after_the_tag():
    class RenamedEvent(events.EventBase, frozen=True, tag="original_event"):
        pass

    received_events = []

    class RecordingObserver(tasktap.Observer):
        def on_original_event(self, event):
            received_events.append(event)

    tasktap.ObserverList([RecordingObserver()]).dispatch_event(RenamedEvent())
    assert received_events == [RenamedEvent()]


def test_golden_task_message_decodes_with_details_and_subtasks():
    hex_frames = json.loads((WIRE_FIXTURES_DIRECTORY / "task-message.json").read_text())
    frames = {name: bytes.fromhex(text) for name, text in hex_frames.items()}
    header = wire.decode_header(frames["header"])
    assert wire.make_topic(header.device, header.body) == frames["topic"]
    batch = tasktap.TaskBatch(header, frames["body"])
    assert (batch.run, batch.channel, batch.source, batch.first, len(batch)) == ("run", 2, "feed", 40, 2)
    assert batch.job == tasktap.Job(pid=11, rank=0, name="train", size=2)
    base_ns = 1_700_000_000 * 10**9
    subtasks = (
        tasktap.Subtask(
            subtask=0,
            type="SDMA",
            start_ns=base_ns + 2,
            end_ns=base_ns + 4,
            status="ok",
            details=tasktap.Details(bytes=512),
        ),
        tasktap.Subtask(subtask=1, type="", start_ns=base_ns + 5, end_ns=None, status="unfinished"),
    )
    details = tasktap.Details(bytes=4096, peer=1, group_rank=0, group_size=2, group="tp")
    assert list(batch) == [
        tasktap.Task(
            device=5,
            stream=3,
            task=9,
            name="send",
            kernel="nccl_send",
            type="P2P",
            start_ns=base_ns + 1,
            end_ns=base_ns + 9,
            status="ok",
            kind="communication",
            subtasks=subtasks,
            details=details,
        ),
        tasktap.Task(
            device=5,
            stream=4,
            task=10,
            name="größe",
            kernel="",
            type="",
            start_ns=None,
            end_ns=base_ns + 20,
            status="no_start",
            kind="copy",
        ),
    ]
