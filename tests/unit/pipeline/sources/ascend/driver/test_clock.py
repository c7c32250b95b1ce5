"""The conversion of device ticks to Unix time."""

import random

from tasktap.sources.ascend.driver import clock

SECOND_NS = 10**9
MAX_CLOCK_ERROR_NS = 250_000  # docs/reference/driver.md states this bound.


def test_device_clock_stays_continuous_and_accurate_with_uncertain_samples():
    rng = random.Random(1)

    def make_sample(second):
        uncertainty_ns = 8_000_000 if second % 97 == 0 else 50_000
        measured_ns = second * SECOND_NS + rng.randint(-uncertainty_ns, uncertainty_ns)
        return clock.ClockSample(
            ticks=second * 50_005_000,
            wall_ns=measured_ns,
            monotonic_ns=measured_ns,
            uncertainty_ns=uncertainty_ns,
        )

    device_clock = clock.DeviceClock(50_000_000, make_sample(0))
    for second in range(1, 86400):
        previous_mapping = device_clock.mapping
        mapping = device_clock.update_mapping(make_sample(second))
        assert not mapping.is_step
        assert mapping.wall_ns == previous_mapping.convert_ticks(mapping.ticks)
        assert second < 30 or abs(mapping.wall_ns - second * SECOND_NS) <= MAX_CLOCK_ERROR_NS + 50_000
