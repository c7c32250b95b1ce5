"""The order of a channel's messages, and the size of gaps."""

import pytest

from tasktap.client.sequencer import HISTORY_OVERWRITTEN_REASON, MessageSequencer, SequenceCheck
from tasktap.schemas import wire
from tasktap.schemas.control import ChannelCursor, ChannelHead, Progress, SubscriberPosition

TASKS_PER_MESSAGE = 10


def make_sequencer(devices=None):
    return MessageSequencer(SubscriberPosition.from_run_start("run"), devices)


def make_header(number, *, channel=1, device=0, run="run"):
    return wire.MessageHeader(
        version=wire.WIRE_FORMAT_VERSION,
        run=run,
        channel=channel,
        device=device,
        source="test",
        number=number,
        first=number * TASKS_PER_MESSAGE,
        body="tasks",
        tasks=TASKS_PER_MESSAGE,
    )


def make_head(message_count, *, channel=1, device=0):
    task_count = message_count * TASKS_PER_MESSAGE
    return ChannelHead(channel=channel, device=device, messages=message_count, tasks=task_count)


def make_progress(*open_heads, **fields):
    return Progress(endpoints=[], newest=1, open=list(open_heads), **fields)


def deliver_message(sequencer, header, *, message_count=1, closes_channel=False):
    assert sequencer.check_sequence(header) is SequenceCheck.IN_ORDER
    sequencer.advance_cursor(header, message_count, closes_channel=closes_channel)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (make_header(0), SequenceCheck.DISCARD),
        (make_header(1), SequenceCheck.IN_ORDER),
        (make_header(2), SequenceCheck.OUT_OF_ORDER),
        (make_header(1, run="other"), SequenceCheck.DISCARD),
    ],
    ids=["duplicate", "next", "early", "other-run"],
)
def test_check_sequence_after_first_message_classifies_header(header, expected):
    sequencer = make_sequencer()
    deliver_message(sequencer, make_header(0))
    assert sequencer.check_sequence(header) is expected


def test_check_sequence_for_new_channel_adds_all_lower_channels():
    sequencer = make_sequencer()
    sequencer.check_sequence(make_header(0, channel=3))
    assert [cursor.channel for cursor in sequencer.position.cursors] == [wire.RUN_CHANNEL, 1, 2, 3]
    assert sequencer.position.newest == 3


def test_check_sequence_for_unselected_device_removes_channel():
    sequencer = make_sequencer(devices=frozenset([1]))
    assert sequencer.check_sequence(make_header(0, device=0)) is SequenceCheck.DISCARD
    assert not sequencer.is_channel_selected(1)
    assert sequencer.is_channel_selected(2)
    deliver_message(sequencer, make_header(0, channel=wire.RUN_CHANNEL, device=None))


def test_advance_cursor_with_merged_messages_counts_each():
    sequencer = make_sequencer()
    deliver_message(sequencer, make_header(0), message_count=3)
    assert sequencer.get_cursor(1) == ChannelCursor(channel=1, device=0, number=3, first=TASKS_PER_MESSAGE)


def test_advance_cursor_at_channel_close_discards_later_duplicates():
    sequencer = make_sequencer()
    deliver_message(sequencer, make_header(0), closes_channel=True)
    assert sequencer.check_sequence(make_header(0)) is SequenceCheck.DISCARD
    sequencer.update_progress(make_progress(ended=True))
    assert sequencer.find_lagging_cursor() is None
    assert sequencer.has_ended


def test_position_passed_to_new_sequencer_resumes_at_next_message():
    sequencer = make_sequencer()
    deliver_message(sequencer, make_header(0))
    deliver_message(MessageSequencer(sequencer.position, None), make_header(1))


@pytest.mark.parametrize(("task_count", "expected"), [(25, (25, "tasks")), (0, (3, "events"))])
def test_skip_to_message_counts_tasks_or_else_events(task_count, expected):
    sequencer = make_sequencer()
    sequencer.check_sequence(make_header(3, device=5))
    gap = sequencer.skip_to_message(1, 3, task_count)
    assert (gap.count, gap.unit) == expected
    assert (gap.channel, gap.device, gap.stage) == (1, 5, "subscriber")
    assert gap.reason == HISTORY_OVERWRITTEN_REASON
    assert not gap.lower_bound
    assert sequencer.check_sequence(make_header(3)) is SequenceCheck.IN_ORDER


def test_find_lagging_cursor_behind_head_returns_it_until_caught_up():
    sequencer = make_sequencer()
    sequencer.update_progress(make_progress(make_head(1)))
    assert sequencer.find_lagging_cursor().channel == 1
    deliver_message(sequencer, make_header(0))
    assert sequencer.find_lagging_cursor() is None
    sequencer.update_head(make_head(2))
    assert sequencer.find_lagging_cursor().number == 1


def test_find_lagging_cursor_ignores_unselected_device_and_channel_newer_than_heartbeat():
    sequencer = make_sequencer(devices=frozenset([1]))
    deliver_message(sequencer, make_header(0, channel=2, device=1))
    sequencer.update_progress(make_progress(make_head(5, device=0)))
    assert sequencer.find_lagging_cursor() is None


def test_skip_missing_messages_with_known_head_returns_exact_gap():
    sequencer = make_sequencer()
    deliver_message(sequencer, make_header(0))
    sequencer.update_progress(make_progress(closed=(make_head(4),)))
    gap = sequencer.skip_missing_messages(1)
    assert (gap.count, gap.lower_bound) == (3 * TASKS_PER_MESSAGE, False)
    assert sequencer.find_lagging_cursor() is None


def test_skip_missing_messages_without_head_returns_lower_bound_and_removes_channel():
    sequencer = make_sequencer()
    sequencer.update_progress(make_progress())
    assert sequencer.find_lagging_cursor().channel == 1
    gap = sequencer.skip_missing_messages(1)
    assert (gap.count, gap.unit, gap.lower_bound) == (0, "tasks", True)
    assert sequencer.get_cursor(1) is None
