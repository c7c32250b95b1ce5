"""Detects overruns of the driver's buffer, the one loss that the records' rolling counter cannot reveal.

Over PCIe, the driver writes to its circular buffer without checking for free space. When it overtakes the
reader, exactly one buffer of records is lost. That count is a multiple of 16, the counter's period.
"""

from tasktap.jit.compiler import Array
from tasktap.vendors.ascend.hal import DRIVER_BUFFER_BYTES

_MIN_RECORDS_FOR_RATE = 64  # Fewer records give an unreliable rate.
_WORD_BYTES = 8
_TICKS_WORD_INDEX = 1


class OverrunDetector:
    def __init__(self, *, record_bytes: int, frequency_hz: int, now_ns: int) -> None:
        self._words_per_record = record_bytes // _WORD_BYTES
        self._capacity_records = DRIVER_BUFFER_BYTES // record_bytes
        self._frequency_hz = frequency_hz
        self._last_read_ns = now_ns
        self._last_record_ticks = 0
        self._records_per_second = 0.0

    def detect_overrun(self, record_words: Array, now_ns: int, waited_ns: int) -> bool:
        """Return whether an overrun may precede the records in `record_words`.

        That requires an interval in which the reader was not reading and the log shows no record, and which
        is long enough to fill half the buffer at the recent rate. `waited_ns` is the time since the previous
        read during which a record would have woken the reader.
        """
        read_interval_seconds = (now_ns - self._last_read_ns) / 1e9
        self._last_read_ns = now_ns
        previous_rate = self._records_per_second
        self._records_per_second = 0.0
        ticks = record_words[_TICKS_WORD_INDEX :: self._words_per_record]
        if not len(ticks):
            return False
        first_ticks = int(ticks[0])
        last_ticks = int(ticks[-1])
        span_seconds = (last_ticks - first_ticks) / self._frequency_hz
        log_gap_seconds = (first_ticks - self._last_record_ticks) / self._frequency_hz
        self._last_record_ticks = last_ticks
        if len(ticks) >= _MIN_RECORDS_FOR_RATE and span_seconds > 0:
            self._records_per_second = len(ticks) / span_seconds
        unobserved_seconds = min(read_interval_seconds - max(waited_ns / 1e9, span_seconds), log_gap_seconds)
        return unobserved_seconds * max(previous_rate, self._records_per_second) >= self._capacity_records / 2
