"""The quarantine of a device on which producers die inside driver calls."""

import time

import pytest

from tasktap.sources.ascend.driver.quarantine import DeviceQuarantine


def crash_and_restart(state_region):
    DeviceQuarantine(state_region).mark_call_started()
    quarantine = DeviceQuarantine(state_region)
    quarantine.check_previous_producer()
    return quarantine


@pytest.mark.parametrize(
    ("crash_count", "expected_seconds"), [(2, 10), (3, 40), (4, 160), (5, 600), (99, 600)]
)
def test_quarantine_duration_grows_with_crash_count(monkeypatch, crash_count, expected_seconds):
    monkeypatch.setattr(time, "monotonic_ns", lambda: 0)
    state_region = memoryview(bytearray(64))
    for _ in range(crash_count):
        quarantine = crash_and_restart(state_region)
    monkeypatch.setattr(time, "monotonic_ns", lambda: expected_seconds * 10**9 - 1)
    assert quarantine.is_active
    monkeypatch.setattr(time, "monotonic_ns", lambda: expected_seconds * 10**9)
    assert not quarantine.is_active


def test_quarantine_is_inactive_after_first_crash_since_reset():
    state_region = memoryview(bytearray(64))
    crash_and_restart(state_region).reset_failure_count()
    assert not crash_and_restart(state_region).is_active
