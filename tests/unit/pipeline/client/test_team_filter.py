"""The team filter's queue of events whose channel's membership is unknown."""

import tasktap
from tasktap.client.team_filter import MEMBERSHIP_UNKNOWN_REASON, TeamFilter
from tasktap.schemas.control import ChannelTeams
from tasktap.schemas.teams import GroupMembership

from support.rows import make_batch_from_rows, make_row

TEAM_GROUPS = (GroupMembership(group="other"), GroupMembership(group="g"))


def make_batch(channel, *, groups):
    """Return a batch of 3 tasks that have no details."""
    return make_batch_from_rows([make_row(1, 2)] * 3, channel=channel, groups=groups)


def test_team_filter_queues_batch_until_reply_and_returns_gap_if_cancelled():
    batches = [make_batch(channel, groups=TEAM_GROUPS) for channel in (1, 2, 3)]
    team_filter = TeamFilter("job:g")
    team_filter.start_run([])
    assert [team_filter.process_event(batch) for batch in batches] == [[], [], []]
    assert team_filter.resolve_membership(ChannelTeams(channel=1, teams=["job:g"])) == batches[:1]
    assert team_filter.resolve_membership(ChannelTeams(channel=2, teams=["job:g#2"])) == []
    assert team_filter.unresolved_channel == 3
    assert team_filter.cancel_query() == [
        tasktap.Gap(
            channel=3, device=0, stage="subscriber", reason=MEMBERSHIP_UNKNOWN_REASON, count=3, unit="tasks"
        )
    ]
    assert [team_filter.process_event(batch) for batch in batches[:2]] == [batches[:1], []]


def test_team_filter_sends_no_query_until_batch_lists_group_of_team():
    team_filter = TeamFilter("job:g#2")
    team_filter.start_run([])
    for groups in ((), TEAM_GROUPS[:1]):
        assert team_filter.process_event(make_batch(1, groups=groups)) == []
        assert team_filter.unresolved_channel is None
    batch = make_batch(1, groups=TEAM_GROUPS)
    assert team_filter.process_event(batch) == []
    assert team_filter.resolve_membership(ChannelTeams(channel=1, teams=["job:other", "job:g#2"])) == [batch]


def test_team_filter_queries_for_each_batch_whose_header_omits_groups():
    batch = make_batch(1, groups=None)
    team_filter = TeamFilter("job:g")
    team_filter.start_run([])
    for teams, expected in (([], []), ([], []), (["job:g"], [batch])):
        assert team_filter.process_event(batch) == []
        assert team_filter.unresolved_channel == 1
        assert team_filter.resolve_membership(ChannelTeams(channel=1, teams=teams)) == expected
