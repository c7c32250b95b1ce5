"""Builds `Stall` and `Straggler` events, including their one-sentence messages for operators."""

from collections.abc import Sequence
from typing import Any

from tasktap.diagnosis.channel_state import ChannelState
from tasktap.diagnosis.stalls import StallCandidate
from tasktap.diagnosis.stragglers import StragglerScore
from tasktap.schemas.devices import identify_device
from tasktap.schemas.events import RelatedLinkEvent, Stall, Straggler
from tasktap.schemas.summaries import ActivitySummary

MAX_LISTED_PEERS = 32  # In each of `Stall.suspects` and `Stall.waiting`.
MAX_MESSAGE_DEVICES = 8  # In each list of devices in a message.
_MESSAGE_BY_CAUSE = {
    "stuck_task": "has been running {task} for {age}",
    "never_entered": "has not entered {collective} in {age}; its last task was {task}",
    "exited": "has exited, and left {collective} waiting for {age}; its last task was {task}",
    "silent": "has stopped reporting, and has left {collective} waiting for {age}; suspect its host",
    "other_collective": "is in {task} instead of {collective}, for {age}",
    "collective": "and all its peers have been in {task} for {age}; suspect the fabric",
    "unseen_peer": "has been in {task} for {age}, waiting for a rank that is not seen from here",
    "fell_behind": "stopped {age} ago after {task}, short of where its peers stopped",
}


def build_stall_event(
    finding_id: int, candidate: StallCandidate, team: str, links: Sequence[RelatedLinkEvent], unix_ns: int
) -> Stall:
    task = candidate.task
    collective = _find_collective_name(candidate)
    return Stall(
        id=finding_id,
        cause=candidate.cause,
        message=_format_stall_message(candidate, collective, links),
        **_get_identity_fields(candidate.suspects[0].summary),
        team=team,
        stream=task.stream if task else None,
        task=task.task if task else None,
        name=task.name if task else "",
        kernel=task.kernel if task else "",
        age_ns=candidate.age_ns,
        collective=collective,
        suspects=tuple(state.peer for state in candidate.suspects[:MAX_LISTED_PEERS]),
        waiting=tuple(state.peer for state in candidate.waiting_channels[:MAX_LISTED_PEERS]),
        waiting_count=len(candidate.waiting_channels),
        links=tuple(links),
        time_ns=unix_ns,
    )


def build_straggler_event(
    finding_id: int, channel_state: ChannelState, score: StragglerScore, team: str, unix_ns: int
) -> Straggler:
    peer_count = len(score.cohort_indexes) - 1
    message = (
        f"{_format_devices([channel_state])} takes {score.slowdown - 1:.0%} longer"
        f" than {peer_count} {_pluralize_noun('peer', peer_count)}"
        f" over the same {score.kernel_count} compute {_pluralize_noun('kernel', score.kernel_count)}"
    )
    return Straggler(
        id=finding_id,
        message=message,
        **_get_identity_fields(channel_state.summary),
        team=team,
        slowdown=round(score.slowdown, 3),
        kernels=score.kernel_count,
        peers=peer_count,
        time_ns=unix_ns,
    )


def _find_collective_name(candidate: StallCandidate) -> str:
    """Return the collective that a waiting channel, or else the first suspect, is in; "" if none is."""
    for state in [*candidate.waiting_channels, candidate.suspects[0]]:
        if task := state.find_oldest_open_task(["collective", "receive"]):
            return task.ref.name
    return ""


def _format_stall_message(
    candidate: StallCandidate, collective: str, links: Sequence[RelatedLinkEvent]
) -> str:
    task = candidate.task
    task_text = f"{task.name or 'a task'} (stream {task.stream}, task {task.task})" if task else "not seen"
    cause_text = _MESSAGE_BY_CAUSE[candidate.cause].format(
        task=task_text, age=f"{candidate.age_ns / 1e9:.0f} s", collective=collective or "a collective"
    )
    message = f"{_format_devices(candidate.suspects[:1])} {cause_text}"
    if other_suspects := candidate.suspects[1:]:
        message += f"; the same goes for {_format_devices(other_suspects)}"
    if candidate.waiting_channels:
        message += f"; waiting: {_format_devices(candidate.waiting_channels)}"
    if links:
        message += f"; near that time: {links[0].endpoint} {links[0].kind.replace('_', ' ')}"
        if links[0].host:
            message += f" on {links[0].host}"
    return message


def _get_identity_fields(summary: ActivitySummary) -> dict[str, Any]:
    """Return the fields of a finding that identify the channel of `summary`."""
    channel_key = summary.channel_key
    return {
        "device": summary.device,
        "source": summary.source,
        "job": summary.job,
        "host": channel_key.host,
        "channel": channel_key.channel,
        "run": channel_key.run,
        "scope": "fleet" if channel_key.host else "host",
    }


def _format_devices(states: Sequence[ChannelState]) -> str:
    """Return text such as "device 0 (rank 8)" or "devices 0, 1"."""
    is_only_device = len(states) == 1
    labels = [_format_device(state.summary, is_only_device) for state in states[:MAX_MESSAGE_DEVICES]]
    text = f"{_pluralize_noun('device', len(states))} {', '.join(labels)}"
    if len(states) > MAX_MESSAGE_DEVICES:
        text += f" and {len(states) - MAX_MESSAGE_DEVICES} more"
    return text


def _format_device(summary: ActivitySummary, is_only_device: bool) -> str:
    job = summary.job
    label = str(summary.device)
    if host := identify_device(summary.device, job, summary.channel_key.host).host:
        label += f" on {host}"
    if job.rank is not None and (is_only_device or job.has_local_device_number):
        label += f" (rank {job.rank})"
    elif job.pid is not None and job.has_local_device_number:
        label += f" (pid {job.pid})"
    return label


def _pluralize_noun(noun: str, count: int) -> str:
    return f"{noun}s" if count > 1 else noun
