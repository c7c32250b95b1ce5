"""The duration of an endpoint's quarantine."""

from tasktap.supervisor.endpoints.quarantine import CRASH_COUNT_RESET_SECONDS, Quarantine


def test_duration_doubles_up_to_limit_and_resets_after_quiet_period():
    quarantine = Quarantine()
    durations = []
    now = 0
    for _ in range(11):
        quarantine.record_crash(now)
        durations.append(quarantine.release_deadline - now)
        now = quarantine.release_deadline
    assert durations == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    now += CRASH_COUNT_RESET_SECONDS
    quarantine.record_crash(now)
    assert quarantine.release_deadline == now + 1
