"""The messages that subscribers receive: a topic, a header and a body. See docs/reference/wire-format.md."""

from enum import IntEnum
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from tasktap.schemas.events import Job
from tasktap.schemas.teams import GroupMembership

WIRE_FORMAT_VERSION = 1
RUN_CHANNEL = 0  # Carries the events that belong to no device.
RUN_TOPIC = b"run/"
NO_TIME = -(2**63)
NO_SUBTASK = -1


class Kind(IntEnum):
    """The vendor-neutral category of a task."""

    COMPUTE = 0
    COMMUNICATION = 1
    COPY = 2
    SYNC = 3
    OTHER = 4


class Status(IntEnum):
    """Whether both the begin record and the end record of a task were seen."""

    OK = 0
    UNFINISHED = 1
    NO_START = 2


KIND_NAMES = tuple(kind.name.lower() for kind in Kind)
STATUS_NAMES = tuple(status.name.lower() for status in Status)

# A task's row is followed by the rows of its subtasks. `name`, `kernel` and `type` are indexes into the
# message's name list, in which index 0 is the empty name.
ROW_DTYPE = np.dtype(
    [
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("stream", "<u4"),
        ("task", "<u4"),
        ("subtask", "<i4"),
        ("name", "<u2"),
        ("kernel", "<u2"),
        ("type", "<u2"),
        ("kind", "u1"),
        ("status", "u1"),
    ]
)


class MessageHeader(msgspec.Struct, frozen=True):
    version: int
    run: str
    channel: int
    device: int | None
    source: str
    number: int  # The message's number in its channel. Numbers are consecutive.
    first: int  # The number of tasks that the channel published before this message.
    body: Literal["tasks", "event"]
    tasks: int = 0
    rows: int = 0
    names: int = 0
    job: Job = Job()
    # Unix times on the supervisor's host, for validating task times. Both are 0 unless the channel is live.
    opened_ns: int = 0
    published_ns: int = 0
    # The column attributes that follow the name text, in order. Each has one int64 for each task.
    attributes: tuple[str, ...] = ()
    # The groups that the channel has used in this message or any earlier one. None if they are not stated.
    groups: tuple[GroupMembership, ...] | None = None


class WireMessage(NamedTuple):
    topic: bytes
    header: bytes
    body: bytes | memoryview


def make_device_topic(device: int) -> bytes:
    """Return the topic prefix of `device`. The trailing slash keeps device 1 from matching device 10."""
    return b"device/%d/" % device


def make_topic(device: int | None, body: str) -> bytes:
    return (RUN_TOPIC if device is None else make_device_topic(device)) + body.encode()


encode = msgspec.msgpack.Encoder().encode
decode_header = msgspec.msgpack.Decoder(MessageHeader).decode
