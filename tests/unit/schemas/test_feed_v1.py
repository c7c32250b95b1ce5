"""`Feed` writes, and the feed reader accepts, the bytes that docs/reference/feed.md specifies.

`frames.json` has one connection's frames in hex, packed from the tables of that page. Never regenerate it.
`attribute-frames.json` is the same for a connection with attribute values.
"""

import json
import socket

import tasktap
from tasktap.schemas import feed as feed_schema
from tasktap.sources.feed.handshake import plan_feed_connection

from support.feed_protocol import accept_feed_connection, bind_feed_socket, read_frames
from support.paths import FIXTURES_DIRECTORY
from support.pipeline_harness import assert_ledgers_balanced

FIXTURE_PATH = FIXTURES_DIRECTORY / "feed-v1/frames.json"
FRAMES = {name: bytes.fromhex(text) for name, text in json.loads(FIXTURE_PATH.read_text()).items()}
ATTRIBUTE_FRAMES = [
    bytes.fromhex(text)
    for text in json.loads(FIXTURE_PATH.with_name("attribute-frames.json").read_text()).values()
]
HANDSHAKE = b"\0".join([b"tasktap-feed=1", b"device=3", b"source=simulator", b"RANK=5", b"TASKTAP_JOB=train"])
BASE_NS = 1_700_000_000 * 10**9
DETAILS = tasktap.Details(bytes=4096, peer=1, group_rank=0, group_size=2, group="tp")
TIMEOUT_SECONDS = 30


def test_fixture_has_every_entry_type():
    entry_type_offset = 48 + 38  # The frame header's size, plus the field's offset in an entry.
    entry_types = {frame[entry_type_offset] for name, frame in FRAMES.items() if name != "last"}
    assert entry_types == set(feed_schema.EntryType)


def test_feed_writes_golden_handshake_and_frames(run_directory):
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        tasktap.Feed(3, directory=run_directory, source="simulator", rank=5, job="train") as feed,
    ):
        bind_feed_socket(listener, run_directory)
        listener.listen()
        listener.settimeout(TIMEOUT_SECONDS)
        feed.register(1, 7, "matmul", kernel="gemm", type="K")
        with listener.accept()[0] as connection:
            connection.settimeout(TIMEOUT_SECONDS)
            handshake_fields = connection.recv(8192).split(b"\0")
            assert handshake_fields[0] == b"tasktap-feed=1"
            assert set(HANDSHAKE.split(b"\0")) <= set(handshake_fields)
            connection.send(b"channel=9")

            def assert_next_frame(name):
                assert feed.flush(TIMEOUT_SECONDS)
                assert connection.recv(1 << 17).hex() == FRAMES[name].hex()

            assert_next_frame("registration")
            assert feed.channel == 9
            feed.begin(1, 7, BASE_NS + 10)
            assert_next_frame("begin")
            feed.begin(1, 7, BASE_NS + 11, subtask=5, type="AIV")
            assert_next_frame("subtask_begin")
            feed.end(1, 7, BASE_NS + 12, subtask=5)
            assert_next_frame("subtask_end")
            feed.end(1, 7, BASE_NS + 20)
            assert_next_frame("end")
            feed.register(2, 8, "graph", kind="copy", lasting=True)
            assert_next_frame("lasting_registration")
            feed.begin(2, 8, BASE_NS + 30)
            assert_next_frame("replay_begin")
            feed.end(2, 8, BASE_NS + 40)
            assert_next_frame("replay_end")
            details = {"bytes": 4096, "peer": 1, "group_rank": 0, "group_size": 2, "group": "tp"}
            feed.add(3, 9, "send", BASE_NS + 50, BASE_NS + 60, type="P2P", kind="communication", **details)
            assert_next_frame("whole_task")
            feed.close()
            assert connection.recv(1 << 17) == FRAMES["last"]


def test_reader_accepts_golden_handshake_and_frames():
    plan = plan_feed_connection(HANDSHAKE, 42)
    assert (plan.device, plan.source) == (3, "simulator")
    assert plan.job == tasktap.Job(pid=42, rank=5, name="train")
    published_events = read_frames(FRAMES.values(), plan=plan)
    assert published_events.gaps == []
    assert_ledgers_balanced(published_events[-1].ledgers)
    tasks = published_events.tasks
    assert [(task.stream, task.task, task.name, task.kernel, task.type, task.kind) for task in tasks] == [
        (1, 7, "matmul", "gemm", "K", "compute"),
        (2, 8, "graph", "", "", "copy"),
        (3, 9, "send", "", "P2P", "communication"),
    ]
    assert [(task.start_ns - BASE_NS, task.end_ns - BASE_NS) for task in tasks] == [
        (10, 20),
        (30, 40),
        (50, 60),
    ]
    assert tasks[0].subtasks == (
        tasktap.Subtask(subtask=5, type="AIV", start_ns=BASE_NS + 11, end_ns=BASE_NS + 12, status="ok"),
    )
    assert tasks[2].details == DETAILS


def test_feed_writes_golden_attribute_frames(run_directory):
    with (
        tasktap.Feed(directory=run_directory) as feed,
        accept_feed_connection(feed, run_directory) as connection,
    ):
        feed.add(
            1,
            [7, 8],
            "gemm",
            BASE_NS + 10,
            BASE_NS + 20,
            launch_ns=[BASE_NS + 1, BASE_NS + 2],
            sequence=[0, None],
            grid=[(2**32 - 1, 2, 65535), None],
            block=256,
        )
        assert feed.flush(TIMEOUT_SECONDS)
        feed.register(2, 9, "graph", lasting=True, sequence=41, block=(32, 4))
        assert feed.flush(TIMEOUT_SECONDS)
        feed.begin(2, 9, BASE_NS + 30)
        assert feed.flush(TIMEOUT_SECONDS)
        feed.end(2, 9, BASE_NS + 40)
        assert feed.flush(TIMEOUT_SECONDS)
        feed.close()
        assert [connection.recv(1 << 17) for _ in ATTRIBUTE_FRAMES] == ATTRIBUTE_FRAMES


def test_reader_accepts_golden_attribute_frames():
    published_events = read_frames(ATTRIBUTE_FRAMES)
    assert published_events.gaps == []
    assert [(task.task, task.name, task.details) for task in published_events.tasks] == [
        (
            7,
            "gemm",
            tasktap.Details(launch_ns=BASE_NS + 1, sequence=0, grid=(2**32 - 1, 2, 65535), block=(256, 1, 1)),
        ),
        (8, "gemm", tasktap.Details(launch_ns=BASE_NS + 2, block=(256, 1, 1))),
        (9, "graph", tasktap.Details(sequence=41, block=(32, 4, 1))),
    ]
