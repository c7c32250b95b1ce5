"""Fixtures that unit and integration tests share."""

import time

import pytest

from tasktap.sources.synthetic.capture_writer import write_synthetic_capture
from tasktap.sources.synthetic.options import parse_workload

pytest.register_assert_rewrite("support")

# Lazy, so that pytest rewrites their assertions.
lazy from support.fleet import NatsServerProcess  # noqa: E402
lazy from support.follow_harness import FakeClock  # noqa: E402


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def fake_clock(monkeypatch):
    """Replace `time.monotonic_ns` with a clock that only the test advances."""
    monkeypatch.setattr(time, "monotonic_ns", FakeClock())
    return time.monotonic_ns


@pytest.fixture
def nats_server(tmp_path):
    with NatsServerProcess(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def get_synthetic_capture(tmp_path_factory):
    """A function that returns the capture path for a string of workload options, and caches it."""
    capture_paths = {}

    def get_capture(options):
        if options not in capture_paths:
            output_directory = tmp_path_factory.mktemp("synthetic")
            capture_paths[options] = write_synthetic_capture(output_directory, parse_workload(options))
        return capture_paths[options]

    return get_capture


@pytest.fixture
def mixed_workload_capture(get_synthetic_capture):
    """A capture of four devices with subtasks, a graph, operator names and a task id wraparound."""
    return get_synthetic_capture(
        "devices=4,tasks=150000,rate=1000000,subtasks=2,subtask_every=7,graph=50,operators=true,first_task=60000"
    )
