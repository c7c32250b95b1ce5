"""A payload queue and a reader's reassembler together, under random failures."""

import random

import pytest

from tasktap.client.fleet.reassembler import PayloadReassembler
from tasktap.schemas.fleet import Fragment, PayloadCursor, StreamOffset
from tasktap.workers.observers.bridge.payload_queue import (
    MAX_QUEUED_PAYLOADS,
    QUEUE_OVERHEAD_BYTES,
    PayloadQueue,
    PayloadQueuePosition,
)


class SimulatedBridge:
    def __init__(self, generator):
        self.committed_position = PayloadQueuePosition()
        self.delivered_payloads = []
        self.lost_count = 0
        self._generator = generator
        self._memory = memoryview(bytearray(QUEUE_OVERHEAD_BYTES + 1000))
        self._queue = PayloadQueue(self._memory, self.committed_position)
        self._reassembler = PayloadReassembler("events", StreamOffset())
        self._data_by_number = {}

    def add_payload(self):
        data = self._generator.randbytes(self._generator.randint(1, 300))
        self._data_by_number[self._queue.write_position.next_payload_number] = data
        self._queue.add_payload(data, self._generator.randint(1, 9))

    def commit_position(self):
        self.committed_position = self._queue.write_position
        self._queue.mark_committed()

    def restart_process(self):
        self._queue = PayloadQueue(self._memory, self.committed_position)

    def send_payload(self):
        if payload := self._queue.peek_oldest_payload():
            self._send_fragments(payload, is_interrupted=False)
            self._queue.acknowledge_payload(payload)

    def fail_to_send_payload(self):
        if payload := self._queue.peek_oldest_payload():
            self._send_fragments(payload, is_interrupted=True)

    def _send_fragments(self, payload, *, is_interrupted):
        fragment_bytes = self._generator.randint(20, 400)
        offsets = range(0, len(payload.data), fragment_bytes)
        if is_interrupted:
            offsets = offsets[: self._generator.randint(0, len(offsets))]
        for offset in offsets:
            fragment = Fragment(
                version=1,
                host="host",
                run="run",
                number=payload.number,
                before=payload.preceding_count,
                stored=payload.stored_count,
                is_last=False,
                age_ns=0,
                size=len(payload.data),
                offset=offset,
                data=payload.data[offset : offset + fragment_bytes],
            )
            if data := self._reassembler.add_fragment(fragment, sequence=1, timestamp_ns=0):
                assert data == self._data_by_number[fragment.number]
                if gap := self._reassembler.find_gap_before(fragment):
                    self.lost_count += gap.count
                self.delivered_payloads.append(payload)
                cursor = PayloadCursor(fragment.number + 1, fragment.before + payload.item_count)
                self._reassembler.set_cursor(("host", "run"), cursor)


@pytest.mark.parametrize("seed", range(20))
def test_queue_with_restarts_overflows_and_resends_delivers_or_counts_each_item_once(seed):
    generator = random.Random(seed)
    bridge = SimulatedBridge(generator)
    actions = [
        bridge.add_payload,
        bridge.add_payload,
        bridge.commit_position,
        bridge.send_payload,
        bridge.fail_to_send_payload,
        bridge.restart_process,
    ]
    for _ in range(600):
        generator.choice(actions)()
    # A last payload reveals any gap before it.
    bridge.add_payload()
    bridge.commit_position()
    for _ in range(29):
        bridge.send_payload()
    payload_numbers = [payload.number for payload in bridge.delivered_payloads]
    assert payload_numbers == sorted(set(payload_numbers))
    delivered_count = sum(payload.item_count for payload in bridge.delivered_payloads)
    assert 0 < bridge.lost_count == bridge.committed_position.total_count - delivered_count


def make_queue(capacity_bytes):
    return PayloadQueue(memoryview(bytearray(QUEUE_OVERHEAD_BYTES + capacity_bytes)), PayloadQueuePosition())


def test_add_payload_with_full_index_drops_oldest_items_except_its_gaps():
    queue = make_queue(1 << 20)
    queue.add_payload(b"first", item_count=7, gap_count=2)
    for _ in range(MAX_QUEUED_PAYLOADS - 1):
        queue.add_payload(b"later", item_count=1)
    assert queue.pop_dropped_count() == 0
    queue.add_payload(b"last", item_count=100)
    assert queue.pop_dropped_count() == 5


def test_add_payload_larger_than_buffer_drops_it_and_all_earlier_payloads():
    queue = make_queue(100)
    queue.add_payload(b"first", item_count=1)
    queue.add_payload(bytes(101), item_count=10)
    assert queue.is_empty
    queue.add_payload(b"third", item_count=100)
    queue.mark_committed()
    assert queue.pop_dropped_count() == 11
    payload = queue.peek_oldest_payload()
    assert (payload.number, payload.preceding_count, payload.data) == (2, 11, b"third")
