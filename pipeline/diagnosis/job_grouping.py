"""Groups channels into jobs, by their communicator groups or else by their labels."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tasktap.diagnosis.channel_state import ChannelState
from tasktap.diagnosis.inverted_index import InvertedIndex
from tasktap.schemas.summaries import ChannelKey, ComparisonGroup

MAX_GROUP_PEERS = 16  # Members of one job that are added to each `ChannelState.group_peers`.


class JobGroup(NamedTuple):
    """Channels that can block each other."""

    channel_states: list[ChannelState]
    is_confirmed: bool  # Communicator groups connect the channels. Otherwise they may be several jobs.
    has_all_ranks: bool  # Every rank of the job is in `channel_states`.


class _DisjointSets:
    """Union-find over channel keys, with path halving."""

    def __init__(self) -> None:
        self.parents: dict[ChannelKey, ChannelKey] = {}

    def find_root(self, channel_key: ChannelKey) -> ChannelKey:
        parents = self.parents
        while parents.setdefault(channel_key, channel_key) != channel_key:
            parents[channel_key] = parents[parents[channel_key]]
            channel_key = parents[channel_key]
        return channel_key

    def merge_keys(self, channel_keys: Sequence[ChannelKey]) -> None:
        for channel_key in channel_keys:
            root = self.find_root(channel_keys[0])
            self.parents[self.find_root(channel_key)] = root


def group_channels_by_job(
    channel_states: dict[ChannelKey, ChannelState],
    comparison_groups: Sequence[ComparisonGroup],
) -> list[JobGroup]:
    """Return the jobs, and add up to `MAX_GROUP_PEERS` members of a job to each member's `group_peers`.

    Communicator groups that share a channel form one job. Other channels are grouped by `job_key`.
    """
    connected_channels = _DisjointSets()
    incomplete_group_members = []  # One member of each communicator group that lacks a rank.
    for group in comparison_groups:
        if group.size and not group.is_unconfirmed:
            member_keys = [channel_key for channel_key in group.channel_keys if channel_key in channel_states]
            connected_channels.merge_keys(member_keys)
            if 0 < len(member_keys) < group.size:
                incomplete_group_members.append(member_keys[0])
    incomplete_roots = set(map(connected_channels.find_root, incomplete_group_members))

    states_by_root: dict[ChannelKey, list[ChannelState]] = defaultdict(list)
    states_by_job_key: dict[object, list[ChannelState]] = defaultdict(list)
    for channel_key, state in channel_states.items():
        if channel_key in connected_channels.parents:
            states_by_root[connected_channels.find_root(channel_key)].append(state)
        else:
            states_by_job_key[state.job_key].append(state)

    job_groups = [
        JobGroup(channel_states=states, is_confirmed=False, has_all_ranks=_has_all_ranks(states))
        for states in states_by_job_key.values()
    ]
    closed_channel_index = InvertedIndex(
        (state, state.group_peers or [state.job_key])
        for states in states_by_job_key.values()
        for state in states
        if state.summary.is_last
    )
    for root, states in states_by_root.items():
        member_keys = [state.summary.channel_key for state in states]
        _record_group_peers(states, tuple(member_keys[:MAX_GROUP_PEERS]), 2 * MAX_GROUP_PEERS)
        has_all_ranks = root not in incomplete_roots
        closed_states = []
        if not has_all_ranks:
            # A closed channel may be the missing rank, unless it was a member of another job's group.
            job_keys = {state.job_key for state in states}
            closed_states = closed_channel_index.find_items([*member_keys, *job_keys])
        job_groups.append(
            JobGroup(channel_states=states + closed_states, is_confirmed=True, has_all_ranks=has_all_ranks)
        )
    return job_groups


def _record_group_peers(states: list[ChannelState], peers: tuple[ChannelKey, ...], max_count: int) -> None:
    """Move `peers` to the front of each state's `group_peers`, and truncate that to `max_count`."""
    for state in states:
        if state.group_peers[: len(peers)] != peers:
            state.group_peers = tuple(dict.fromkeys((*peers, *state.group_peers)))[:max_count]


def _has_all_ranks(states: list[ChannelState]) -> bool:
    jobs = [state.summary.job for state in states]
    return len({job.rank for job in jobs}) >= min(job.size or 0 for job in jobs)
