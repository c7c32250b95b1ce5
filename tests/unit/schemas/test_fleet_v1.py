"""The field order of the fleet's array-encoded structs, which is their format.

Every field has a distinct value and is passed by keyword, so a rename passes and a reordering fails.
"""

import msgspec
import pytest

from tasktap.schemas.fleet import ChannelSummary, EventBatchItem, PayloadCursor, TeamMembership
from tasktap.schemas.summaries import (
    ActivitySummary,
    ChannelBaseline,
    ChannelKey,
    CompletedTaskStats,
    DurationBaseline,
    OpenTask,
    TaskRef,
)

# Constructors do not validate types, so each value is the field's expected index.
MESSAGES = [
    EventBatchItem(count=0, teams=1, body=2, header=3),
    TeamMembership(team=0, origin=1, rank=2, size=3),
    ChannelSummary(
        summary=0,
        memberships=1,
        busy_ns=2,
        compute_ns=3,
        collectives=4,
        lost=5,
        kernels=6,
        buckets=7,
        baseline=8,
        age_ns=9,
    ),
    ActivitySummary(
        channel_key=0,
        device=1,
        source=2,
        job=3,
        span_ns=4,
        completed=5,
        open_tasks=6,
        incomplete_reason=7,
        is_pause_expected=8,
        is_last=9,
    ),
    ChannelKey(host=0, channel=1, run=2),
    CompletedTaskStats(
        task_count=0,
        compute_count=1,
        communication_count=2,
        compute_count_since_communication=3,
        longest_work_ns=4,
        longest_wait_ns=5,
        last_task=6,
        kernels=7,
    ),
    TaskRef(stream=0, task=1, name=2, kernel=3, start_ns=4, is_copy=5),
    OpenTask(ref=0, role=1, age_ns=2, is_uncertain=3, group=4),
    ChannelBaseline(
        timestamp_ages_ns=0, work_baseline=1, wait_baseline=2, last_task=3, recent_kernel_totals=4
    ),
    DurationBaseline(iteration_count=0, max_duration_ns=1, previous_max_duration_ns=2),
    PayloadCursor(payload_number=0, total_count=1, delivered_item_count=2, has_ended=3),
]


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_fields_are_encoded_in_version_1_order(message):
    values = msgspec.msgpack.decode(msgspec.msgpack.encode(message))
    assert values == list(range(len(values)))
