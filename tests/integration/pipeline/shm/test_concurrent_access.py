"""Shared memory structures, read by one process while another writes them."""

import os
import signal

import multiprocess
import numpy as np
import pytest

from tasktap.schemas import wire
from tasktap.shm.double_buffer import DoubleBuffer
from tasktap.shm.ring import RingReader, RingWriter

from support.pipeline_harness import create_test_channel

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def start_forked_process(function):
    process = multiprocess.get_context("fork").Process(target=function, daemon=True)
    process.start()
    return process


def test_ring_reader_sees_only_complete_records():
    """This can detect a missing memory barrier only on a weakly ordered CPU, such as aarch64."""
    record_count = 1 << 23
    batch_records = 1 << 9

    def make_batch_words(position):
        return np.arange(4 * position, 4 * (position + batch_records)) * 0x9E3779B1

    with create_test_channel(ring_records=1 << 16) as channel:
        ring_batches = channel.records.view(np.int64).reshape(-1, 4 * batch_records)

        def write_records():
            writer = RingWriter(channel)
            for position in range(0, record_count, batch_records):
                while writer.get_write_limit() < position + batch_records:
                    os.sched_yield()
                ring_batches[position // batch_records % len(ring_batches)] = make_batch_words(position)
                writer.publish_records(position + batch_records)

        writer = start_forked_process(write_records)
        reader = RingReader(channel)
        for position in range(0, record_count, batch_records):
            while reader.get_written_position() <= position:
                os.sched_yield()
            assert np.array_equal(
                ring_batches[position // batch_records % len(ring_batches)], make_batch_words(position)
            )
            reader.release_records(position + batch_records)
        writer.join()


def test_double_buffer_read_is_consistent_during_commits_and_after_writer_kill():
    with create_test_channel() as channel:
        double_buffer = DoubleBuffer(channel.assembler_checkpoint_region, [1 << 18, 1 << 18])

        def commit_forever():
            while True:
                double_buffer.commit([bytes([(double_buffer.generation + 1) % 256]) * (1 << 18)] * 2)

        for _ in range(20):
            target_generation = double_buffer.generation + 30
            writer = start_forked_process(commit_forever)
            while double_buffer.generation < target_generation:
                assert len({byte for part in double_buffer.read() or [b"0"] for byte in part[::4096]}) == 1
            os.kill(writer.pid, signal.SIGKILL)
            writer.join()
            assert double_buffer.read() == [bytes([double_buffer.generation % 256]) * (1 << 18)] * 2


def test_history_read_returns_only_intact_messages_during_overwrite():
    with create_test_channel() as channel:
        history = channel.history

        def append_messages():
            for number in range(3000):
                history.append([bytes([number % 256]) * (100_000 + number * 7919 % 900_000)], task_count=2)

        writer = start_forked_process(append_messages)
        while history.message_count < 3000:
            for message in history.read(0, 1):
                header = wire.decode_header(message.header)
                assert (header.first, set(message.body[::512])) == (2 * header.number, {header.number % 256})
        writer.join()
        assert history.oldest_message_number > 2900
        assert history.make_private_copy().read(0, 1 << 30) == history.read(0, 1 << 30)
