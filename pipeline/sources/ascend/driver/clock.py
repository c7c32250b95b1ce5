"""Converts a device's tick counter to Unix time, correcting for drift during a run.

Each clock sample starts a new linear mapping that continues from the previous one and converges on the host's
clock. Time is therefore continuous and monotonic, and a correction changes a duration by parts per million.
The mapping is discontinuous only when the host's wall clock has been stepped.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tasktap.schemas.errors import TasktapError

SYNC_INTERVAL_NS = 10**9
CLOCK_STEP_THRESHOLD_NS = 1_000_000  # A larger error is a step of the wall clock, and not drift.
_READINGS_PER_SAMPLE = 5
_MAX_RETAINED_SAMPLES = 256
# The largest relative error that the uncertainty of two samples may cause in a frequency measurement.
_MAX_FREQUENCY_ERROR = 2e-5
_MIN_FREQUENCY_HZ = 1e3


class ClockSample(NamedTuple):
    """One instant on the device's counter and on both host clocks."""

    ticks: int
    wall_ns: int
    monotonic_ns: int
    uncertainty_ns: int  # Half the time that reading the counter took.


class ClockMapping(NamedTuple):
    """A linear conversion to Unix time, which applies to counter values from `ticks` on."""

    ticks: int
    wall_ns: int
    frequency_hz: int
    is_step: bool = False  # It does not continue from the previous mapping.

    def convert_ticks(self, ticks: int) -> int:
        return self.wall_ns + (ticks - self.ticks) * 10**9 // self.frequency_hz


def get_monotonic_ns() -> int:
    """Read the clock that NTP slews together with the wall clock, but never steps."""
    return time.monotonic_ns()


def get_wall_ns() -> int:
    return time.time_ns()


def sample_clocks(read_ticks: Callable[[], int]) -> ClockSample:
    """Read the clocks several times, and return the sample with the least uncertainty."""
    samples = []
    for _ in range(_READINGS_PER_SAMPLE):
        start_ns = get_monotonic_ns()
        wall_ns = get_wall_ns()
        ticks = read_ticks()
        half_duration_ns = (get_monotonic_ns() - start_ns) // 2
        samples.append(
            ClockSample(
                ticks=ticks,
                wall_ns=wall_ns + half_duration_ns,
                monotonic_ns=start_ns + half_duration_ns,
                uncertainty_ns=half_duration_ns,
            )
        )
    return min(samples, key=lambda sample: sample.uncertainty_ns)


class DeviceClock:
    """Maintains the ClockMapping of one device."""

    def __init__(self, nominal_hz: int, first_sample: ClockSample) -> None:
        self.mapping = ClockMapping(
            ticks=first_sample.ticks, wall_ns=first_sample.wall_ns, frequency_hz=nominal_hz
        )
        self._measured_hz = float(nominal_hz)
        self._samples = deque([first_sample], maxlen=_MAX_RETAINED_SAMPLES)
        # The error that the mapping may have inherited from earlier samples.
        self._mapping_uncertainty_ns = first_sample.uncertainty_ns

    def update_mapping(self, sample: ClockSample) -> ClockMapping:
        """Start a new mapping at `sample`. Raises TasktapError if the counter has not advanced."""
        previous_sample = self._samples[-1]
        if sample.ticks <= previous_sample.ticks:
            raise TasktapError(
                f"the device was reset: its counter went from {previous_sample.ticks} to {sample.ticks}"
            )
        self._measure_frequency(sample)
        expected_ns = self.mapping.convert_ticks(sample.ticks)
        error_ns = sample.wall_ns - expected_ns
        min_error_ns = max(abs(error_ns) - sample.uncertainty_ns, 0)
        if min_error_ns > CLOCK_STEP_THRESHOLD_NS + self._mapping_uncertainty_ns:
            self.mapping = ClockMapping(
                ticks=sample.ticks,
                wall_ns=sample.wall_ns,
                frequency_hz=round(self._measured_hz),
                is_step=True,
            )
        else:
            # Adjust the frequency so that the error would reach zero after `horizon_ns`.
            interval_ns = sample.monotonic_ns - previous_sample.monotonic_ns
            horizon_ns = 2 * max(interval_ns, SYNC_INTERVAL_NS, min_error_ns)
            correction_ns = min_error_ns if error_ns > 0 else -min_error_ns
            frequency_hz = round(self._measured_hz * horizon_ns / (horizon_ns + correction_ns))
            self.mapping = ClockMapping(ticks=sample.ticks, wall_ns=expected_ns, frequency_hz=frequency_hz)
        # The influence of an earlier sample decays by a quarter with each update.
        self._mapping_uncertainty_ns = max(sample.uncertainty_ns, self._mapping_uncertainty_ns * 3 // 4)
        return self.mapping

    def _measure_frequency(self, sample: ClockSample) -> None:
        """Measure over the shortest sufficiently accurate interval, to track NTP and temperature changes."""
        for earlier_sample in reversed(self._samples):
            interval_ns = sample.monotonic_ns - earlier_sample.monotonic_ns
            if sample.uncertainty_ns + earlier_sample.uncertainty_ns < _MAX_FREQUENCY_ERROR * interval_ns:
                frequency_hz = (sample.ticks - earlier_sample.ticks) * 1e9 / interval_ns
                self._measured_hz = max(frequency_hz, _MIN_FREQUENCY_HZ)
                break
        self._samples.append(sample)
