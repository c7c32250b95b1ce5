"""One device of the fake driver, read step by step in simulated time."""

import ctypes
import itertools

import numpy as np
import pytest
from fakes.ascend_hal import BEGIN, END, NS_PER_TICK, RECORD_MAGIC, FakeHal, get_fake_hal_path

import tasktap
from tasktap.schemas.process_messages import AttachChannel
from tasktap.schemas.settings import Settings
from tasktap.schemas.shared_memory import RELEASE_REQUEST_CONDITIONS, RELEASE_REQUEST_CURSOR
from tasktap.schemas.source_plans import AscendDriverPlan, ChannelPlan
from tasktap.sources.ascend.driver import clock, device_thread
from tasktap.util.backoff import Backoff
from tasktap.vendors.ascend import hal
from tasktap.workers.assembler.channel_assembler import ChannelAssembler
from tasktap.workers.producer import ChannelProducer

from support.captures import get_shared_capture_path
from support.pipeline_harness import PublishedEventList, assert_ledgers_balanced, create_test_channel

SECOND_NS = 10**9
HOUR_NS = 3600 * SECOND_NS
MAX_CLOCK_ERROR_NS = 250_000  # docs/reference/driver.md states this bound.


class DriverHarness:
    """One device, its producer and its assembler. The clocks and the counter advance only on request."""

    def __init__(self, fake, channel):
        self.fake = fake
        self.channel = channel
        self.published = PublishedEventList()
        self.now_ns = SECOND_NS
        self.wall_offset_ns = 1_800_000_000 * SECOND_NS
        self.drift_ppm = 0
        self.counter = ctypes.c_int64.in_dll(ctypes.CDLL(get_fake_hal_path()), "fake_ticks")
        self.counter.value = 10**12

    def start(self):
        plan = ChannelPlan(
            device=0,
            source="ascend",
            reader=AscendDriverPlan(None),
            expected_record_count=None,
            is_live=True,
            can_wait=False,
        )
        command = AttachChannel(self.channel.identity, self.channel.capacity, plan, 0, 0)
        self.producer = ChannelProducer(self.channel, command, Settings())
        self.assembler = ChannelAssembler(self.channel, self.published.add_message)
        self.reader_thread = self.producer._reader.reader_thread
        self.reader_thread.run_iteration()

    def advance_time(self, duration_ns):
        self.now_ns += duration_ns
        self.counter.value += round(duration_ns / NS_PER_TICK * (1 + self.drift_ppm / 1e6))

    def log_record(self, function, task, stream=1):
        """Append one record to the log, and return its true Unix time."""
        self.fake.append_log(0, self.fake.make_record(0, function, stream, task, self.counter.value))
        return self.now_ns + self.wall_offset_ns

    def make_burst(self, task_count, first_task=0):
        """Return consecutive tasks on one stream at 250,000 records per second, and advance the time."""
        words = np.zeros((2 * task_count, 8), np.uint64)
        record_indexes = np.arange(2 * first_task, 2 * (first_task + task_count), dtype=np.uint64)
        heads = (record_indexes & 1) | (record_indexes % 16) << 6
        task_ids = record_indexes // 2 % 65536
        stream = 1
        words[:, 0] = heads | RECORD_MAGIC << 16 | stream << 32 | task_ids << 48
        words[:, 1] = self.counter.value + 200 * np.arange(2 * task_count)
        self.advance_time(8000 * task_count)
        return words.tobytes()

    def run_step(self):
        self.reader_thread.run_iteration()
        while self.producer.run_step() | self.assembler.run_step():
            pass
        assert_ledgers_balanced(self.channel.read_ledgers())

    @property
    def losses(self):
        return [(gap.reason, gap.count) for gap in self.published.gaps]

    @property
    def rows(self):
        batches = self.published.get_events_of_type(tasktap.TaskBatch)
        return np.concatenate([batch.to_numpy() for batch in batches])


@pytest.fixture
def harness(tmp_path, monkeypatch, request):
    """An indirect parameter selects the chip."""
    fake = FakeHal(tmp_path, {0: getattr(request, "param", 5)})
    monkeypatch.setenv("FAKE_HAL", str(fake.state_directory))
    monkeypatch.setattr(device_thread, "FIRST_START_DELAY_SECONDS", 0)
    monkeypatch.setattr(device_thread, "RETRY_BACKOFF_SECONDS", Backoff(initial_delay=0, max_delay=0))
    monkeypatch.setattr(device_thread.DeviceReaderThread, "start", lambda self: None)
    with create_test_channel() as channel:
        harness = DriverHarness(fake, channel)
        monkeypatch.setattr(clock, "get_monotonic_ns", lambda: harness.now_ns)
        monkeypatch.setattr(clock, "get_wall_ns", lambda: harness.now_ns + harness.wall_offset_ns)
        harness.start()
        yield harness
        hal.load_hal().stop_log(0)


def test_timestamps_stay_accurate_through_drift_idle_hours_and_clock_steps(harness):
    """The counter starts 100 ppm fast and ends 100 ppm slow. Each task spans a clock sample."""
    harness.drift_ppm = 100
    true_times_by_task = {}
    task_ids = itertools.count()
    clock_step_ns_by_hour = {6: -HOUR_NS, 18: 3 * SECOND_NS}
    for hour in range(24):
        for second in range(60):
            task = next(task_ids)
            start_ns = harness.log_record(BEGIN, task)
            harness.advance_time(SECOND_NS)
            if second == 30:
                harness.wall_offset_ns += clock_step_ns_by_hour.get(hour, 0)
            harness.reader_thread.run_iteration()
            harness.advance_time(1000)
            true_times_by_task[task] = start_ns, harness.log_record(END, task)
            harness.advance_time(1000)
            if second % 7 == 0:
                harness.run_step()
        for _ in range(354):
            harness.drift_ppm -= 200 / 24 / 354
            harness.advance_time(10 * SECOND_NS)
            harness.reader_thread.run_iteration()
        harness.run_step()
    assert harness.now_ns > 24 * HOUR_NS
    assert harness.losses == [("the clock was stepped", 0)] * 2
    interrupted_tasks = [(task.task, task.status) for task in harness.published.tasks if task.status != "ok"]
    assert interrupted_tasks == [
        (60 * hour + 30, status) for hour in clock_step_ns_by_hour for status in ("unfinished", "no_start")
    ]
    assert len(harness.published.tasks) == len(true_times_by_task) + 2
    for task in harness.published.tasks:
        for measured_ns, true_ns in zip(
            (task.start_ns, task.end_ns), true_times_by_task[task.task], strict=True
        ):
            assert measured_ns is None or abs(measured_ns - true_ns) <= MAX_CLOCK_ERROR_NS
        if task.status == "ok":
            assert task.end_ns - task.start_ns == pytest.approx(SECOND_NS + 1000, rel=2e-4)


def test_loss_of_16_records_is_a_gap_and_joins_no_two_replays(harness):
    """Stream 1 replays a graph of 2 tasks, and stream 2 runs one task beside each of them."""
    records = []
    for index in range(40):
        for function, stream, task in (
            (BEGIN, 1, index % 2),
            (END, 1, index % 2),
            (BEGIN, 2, index),
            (END, 2, index),
        ):
            records.append(harness.fake.make_record(0, function, stream, task, harness.counter.value))
            harness.advance_time(1000)
    harness.fake.append_log(0, b"".join(records[:81] + records[81 + 16 :]))
    harness.run_step()
    assert harness.losses == [("records are missing from a stream's order", 8)]
    durations = [task.duration_ns for task in harness.published.tasks if task.status == "ok"]
    assert durations == [pytest.approx(1000, abs=20)] * (80 - 9)


def test_device_reset_restarts_log_with_new_clock(harness):
    harness.log_record(BEGIN, 1)
    harness.run_step()
    harness.fake.end_session(0, is_closed_by_device=False)
    harness.counter.value = 1
    harness.advance_time(SECOND_NS)
    harness.run_step()
    harness.run_step()
    assert harness.losses == [("the driver failed", 0)]
    start_ns = harness.log_record(BEGIN, 2)
    harness.log_record(END, 2)
    harness.run_step()
    assert [(task.task, task.status) for task in harness.published.tasks] == [(1, "unfinished"), (2, "ok")]
    assert harness.published.tasks[1].start_ns == start_ns


@pytest.mark.parametrize("flush_result", [0, hal.ERROR_NOT_SUPPORTED])
def test_failed_flush_restarts_log(harness, flush_result):
    harness.fake.inject_fault(0, f"flush {flush_result}")
    for _ in range(3):
        harness.advance_time(SECOND_NS)
        harness.run_step()
    assert harness.losses == []
    harness.fake.end_session(0, is_closed_by_device=False)
    harness.advance_time(SECOND_NS)
    harness.run_step()
    assert harness.losses == [("the driver failed", 0)]
    harness.run_step()
    harness.log_record(BEGIN, 1)
    harness.log_record(END, 1)
    harness.run_step()
    assert [(task.task, task.status) for task in harness.published.tasks] == [(1, "ok")]


def test_reader_handles_id_wraparound_and_reads_that_end_inside_records(harness):
    incomplete_record = b""
    for first_task in range(0, 140_000, 20_000):
        data = incomplete_record + harness.make_burst(20_000, first_task)
        harness.fake.append_log(0, data[:-37])
        incomplete_record = data[-37:]
        harness.run_step()
    harness.fake.append_log(0, incomplete_record)
    harness.run_step()
    assert harness.losses == []
    assert np.array_equal(harness.rows["task"], np.arange(140_000) % 65536)
    assert set(harness.rows["end_ns"] - harness.rows["start_ns"]) == {4000}


def test_records_read_before_a_failed_read_are_kept(harness, monkeypatch):
    def read_until_stopped(driver, device, buffer):
        if read_bytes := original_read(driver, device, buffer):
            return read_bytes
        raise hal.DriverError("prof_channel_read", -1)

    original_read = hal.AscendHal.read_log
    harness.fake.append_log(0, harness.make_burst(10))
    monkeypatch.setattr(hal.AscendHal, "read_log", read_until_stopped)
    harness.run_step()
    assert harness.rows["task"].tolist() == list(range(10))


def test_skipped_and_damaged_records_are_counted(harness):
    data = harness.make_burst(100)
    harness.fake.append_log(0, data[: 64 * 20] + data[64 * 26 : 64 * 100] + bytes(128) + data[64 * 102 :])
    harness.run_step()
    assert sorted(harness.losses) == [("damaged stretch", 2), ("the device's record counter skipped", 6)]
    assert list(harness.rows["task"]) == [task for task in range(100) if task not in (10, 11, 12, 50)]
    assert harness.channel.read_ledgers()[0].in_ == 200


def test_overflow_invisible_to_rolling_counter_is_a_gap(harness):
    harness.advance_time(5 * SECOND_NS)
    harness.reader_thread.waited_ns = 5 * SECOND_NS
    harness.reader_thread.run_iteration()
    harness.fake.append_log(
        0, harness.make_burst(30_000)
    )  # This almost fills the buffer, after an idle period.
    harness.run_step()
    assert harness.losses == []
    harness.fake.append_log(0, harness.make_burst(40_000, 30_000))
    harness.run_step()
    assert harness.losses == [("the driver's buffer may have overflowed", 0)]
    assert harness.published.gaps[0].lower_bound
    assert len(harness.rows) == 70_000 - hal.DRIVER_BUFFER_BYTES // 128


def test_burst_at_pause_after_idle_period_is_not_an_overflow(harness):
    harness.advance_time(SECOND_NS)
    harness.reader_thread.waited_ns = SECOND_NS
    harness.fake.append_log(0, harness.make_burst(1000))
    harness.channel.cursors[RELEASE_REQUEST_CURSOR] = RELEASE_REQUEST_CONDITIONS.index("paused")
    harness.run_step()
    assert (len(harness.rows), harness.losses) == (1000, [("paused", 0)])


def test_records_dropped_by_slow_producer_or_assembler_are_counted_exactly(harness):
    for first_task in range(0, 300_000, 25_000):
        harness.fake.append_log(0, harness.make_burst(25_000, first_task))
        harness.reader_thread.run_iteration()
    while harness.producer.run_step():
        pass
    harness.run_step()
    harness.run_step()
    assert {reason for reason, _ in harness.losses} == {"the producer fell behind", "ring full"}
    timed_record_count = sum(
        int((harness.rows[column] != tasktap.NO_TIME).sum()) for column in ("start_ns", "end_ns")
    )
    assert (
        timed_record_count
        + sum(count for _, count in harness.losses)
        + harness.channel.read_ledgers()[2].pending
        == 600_000
    )


@pytest.mark.parametrize("harness", [15], indirect=True)
def test_reader_decodes_chip_with_32_byte_records(harness):
    data = next(
        get_shared_capture_path("ascend-edited/chip15").rglob("stars_soc.data.*.slice_0")
    ).read_bytes()
    harness.fake.append_log(0, data, is_job_profiled=True)
    harness.run_step()
    words = np.frombuffer(data, np.uint32).reshape(-1, 8)
    assert list(harness.rows["task"]) == list(words[words[:, 0] & 63 == END, 1]) != []
    assert set(harness.rows["status"]) == {tasktap.Status.OK}
