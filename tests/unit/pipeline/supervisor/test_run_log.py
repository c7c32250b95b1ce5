"""Rate limiting of a run's log records."""

import logging
import math

import tasktap
from tasktap.supervisor.run_log import MAX_KEYS_PER_WINDOW, RATE_LIMIT_WINDOW_SECONDS, RunLog


def test_repeated_gaps_are_summed_once_per_window(caplog):
    run_log = RunLog()
    gap = tasktap.Gap(channel=1, device=0, stage="ring", reason="ring full", count=10, unit="records")
    for step in range(1000):
        run_log.log_event(gap, step / 10)
        run_log.flush_summaries(step / 10)
    run_log.flush_summaries(math.inf)
    assert len(caplog.messages) == 1 + math.ceil(100 / RATE_LIMIT_WINDOW_SECONDS)
    lost_counts = [int(message.split()[3].replace(",", "")) for message in caplog.messages]
    assert (lost_counts[0], sum(lost_counts)) == (10, 10_000)


def test_gaps_with_distinct_reasons_are_rate_limited(caplog):
    run_log = RunLog()
    for index in range(1000):
        gap = tasktap.Gap(
            channel=1, device=0, stage="source", reason=f"reason {index}", count=1, unit="records"
        )
        run_log.log_event(gap, now=0)
    run_log.flush_summaries(math.inf)
    assert len(caplog.messages) == MAX_KEYS_PER_WINDOW + 1
    assert caplog.record_tuples[-1][1:] == (logging.WARNING, "968 events of other kinds were not logged")
