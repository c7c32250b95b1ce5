"""The stall rules for one job: which tasks have timed out, and which channel is the root cause."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tasktap.diagnosis.channel_state import ChannelState
from tasktap.diagnosis.job_grouping import JobGroup
from tasktap.diagnosis.stragglers import find_cohorts
from tasktap.schemas.events import StallCause
from tasktap.schemas.summaries import WARMUP_ITERATIONS, OpenTask, TaskRef, TaskRole, Thresholds

WAITING_ROLES: tuple[TaskRole, ...] = ("collective", "receive", "wait")
MAX_STUCK_TASK_STALLS = 16  # Per job. The last of these stalls lists all remaining devices as suspects.
MIN_IDLE_RANKS = 3  # A lagging rank is identified by a majority of its idle peers.


class StallCandidate(NamedTuple):
    cause: StallCause
    suspects: list[ChannelState]  # The most likely comes first.
    task: TaskRef | None  # The first suspect's stuck task, or else its last completed one.
    age_ns: int
    waiting_channels: list[ChannelState]
    # The stall lasts while this task is open. If None, it lasts until the first suspect completes a task.
    tracked_task: tuple[ChannelState, OpenTask] | None


def find_stall_candidates(
    job_group: JobGroup, now_ns: int, thresholds: Thresholds
) -> Iterator[StallCandidate]:
    """Yield every stall in `job_group`, including those that have already been reported."""
    reliable_states = [
        state for state in job_group.channel_states if state.is_summary_reliable(now_ns, thresholds)
    ]
    running_states = [state for state in reliable_states if state.summary.open_tasks]
    stuck_candidates = list(_find_stuck_tasks(job_group, running_states, now_ns, thresholds))
    yield from stuck_candidates

    examined_state_ids: set[int] = set()
    is_deadlocked = functools.cache(lambda: _is_deadlocked(job_group, now_ns, thresholds))
    for state in running_states:
        if id(state) in examined_state_ids:
            continue
        task = state.find_oldest_open_task(["collective"]) or state.find_oldest_open_task(["receive"])
        if task is None:
            continue
        has_timed_out = state.get_effective_age_ns(task, now_ns) >= state.wait_baseline.get_timeout_ns(
            thresholds
        )
        if has_timed_out and (task.role == "collective" or is_deadlocked()):
            peers = _select_peers(job_group, state, thresholds)
            examined_state_ids.update(map(id, peers))
            if candidate := _find_root_cause(job_group, peers, state, task, now_ns, thresholds):
                yield candidate
    if not (stuck_candidates or examined_state_ids):
        yield from _find_lagging_ranks(job_group, reliable_states, now_ns, thresholds)


def _find_stuck_tasks(
    job_group: JobGroup, running_states: list[ChannelState], now_ns: int, thresholds: Thresholds
) -> Iterator[StallCandidate]:
    stuck_tasks = []
    for state in running_states:
        task = state.find_oldest_open_task(["work"])
        if task and state.get_effective_age_ns(task, now_ns) >= state.work_baseline.get_timeout_ns(
            thresholds
        ):
            stuck_tasks.append((state, task))
    if not stuck_tasks:
        return
    waiting_group = job_group._replace(
        channel_states=[state for state in running_states if _find_blocking_wait(state, now_ns, thresholds)]
    )
    for index, (state, task) in enumerate(stuck_tasks[:MAX_STUCK_TASK_STALLS]):
        suspects = [state]
        if index == MAX_STUCK_TASK_STALLS - 1:
            suspects = [stuck_state for stuck_state, _ in stuck_tasks[index:]]
        waiting_peers = _select_peers(waiting_group, state, thresholds)
        yield StallCandidate(
            cause="stuck_task",
            suspects=suspects,
            task=task.ref,
            age_ns=task.age_ns,
            waiting_channels=[peer for peer in waiting_peers if peer is not state],
            tracked_task=(state, task),
        )


def _select_peers(job_group: JobGroup, state: ChannelState, thresholds: Thresholds) -> list[ChannelState]:
    """Return the members of `job_group` that are in the same job as `state`, which may be one of them."""

    def is_peer(other: ChannelState) -> bool:
        if other is state or (job_group.is_confirmed and not other.summary.is_last):
            return True
        # This matches ranks that are in their first collective, and so have never completed one.
        if other.last_communication_ns == state.last_communication_ns and other.find_oldest_open_task(
            ["collective"]
        ):
            return True
        return state.is_synchronized_with(other, thresholds)

    return list(filter(is_peer, job_group.channel_states))


def _find_blocking_wait(state: ChannelState, now_ns: int, thresholds: Thresholds) -> OpenTask | None:
    """Return the task in which the channel waits for others.

    It is normal for one stream to wait for another, so a task other than a collective counts only while the
    channel completes no tasks.
    """
    if not state.is_summary_reliable(now_ns, thresholds):
        return None
    if collective := state.find_oldest_open_task(["collective"]):
        return collective
    if state.get_idle_duration_ns(now_ns) > thresholds.tolerance_ns:
        return state.find_oldest_open_task(WAITING_ROLES)
    return None


def _is_deadlocked(job_group: JobGroup, now_ns: int, thresholds: Thresholds) -> bool:
    """Return whether every rank waits. In an idle server, all but the next sender may be in a receive."""
    return (
        job_group.is_confirmed
        and job_group.has_all_ranks
        and all(
            state.is_summary_reliable(now_ns, thresholds)
            and state.find_oldest_open_task(["collective", "receive"])
            for state in job_group.channel_states
        )
    )


def _find_root_cause(
    job_group: JobGroup,
    peers: list[ChannelState],
    waiting_state: ChannelState,
    waiting_task: OpenTask,
    now_ns: int,
    thresholds: Thresholds,
) -> StallCandidate | None:
    """Return the reason why `waiting_task` has timed out, or None if it is too early to report a stall."""
    if any(
        peer.find_oldest_open_task(["work"]) for peer in peers if peer.is_summary_reliable(now_ns, thresholds)
    ):
        return None  # The ranks wait for that task, which has its own timeout.
    waits_by_state_id: dict[int, OpenTask] = {}
    entered_peers = []
    absent_peers = []
    for peer in peers:
        wait = _find_blocking_wait(peer, now_ns, thresholds)
        if wait:
            waits_by_state_id[id(peer)] = wait
        if wait and wait.role != "wait":
            entered_peers.append(peer)
        else:
            absent_peers.append(peer)

    def make_candidate(cause: StallCause, suspects: list[ChannelState]) -> StallCandidate:
        suspect_ids = set(map(id, suspects))
        suspect_wait = waits_by_state_id.get(id(suspects[0]))
        suspect_task = suspects[0].last_task
        if suspect_wait and cause not in ("never_entered", "exited"):
            suspect_task = suspect_wait.ref
        return StallCandidate(
            cause=cause,
            suspects=suspects,
            task=suspect_task,
            age_ns=waiting_task.age_ns,
            waiting_channels=[peer for peer in entered_peers if id(peer) not in suspect_ids],
            tracked_task=(waiting_state, waiting_task),
        )

    if exited_peers := [peer for peer in absent_peers if peer.summary.is_last]:
        return make_candidate("exited", sorted(exited_peers, key=lambda peer: peer.last_received_ns))

    effective_age_ns = waiting_state.get_effective_age_ns(waiting_task, now_ns)
    is_past_extended_timeout = effective_age_ns >= thresholds.extended_timeout_ns
    late_peers = [
        peer
        for peer in absent_peers
        if peer.is_summary_reliable(now_ns, thresholds) and not peer.has_uncertain_task()
    ]
    if late_peers:
        is_any_busy = any(peer.get_idle_duration_ns(now_ns) < thresholds.stall_ns for peer in late_peers)
        if is_any_busy and not is_past_extended_timeout:
            return None  # For example, one rank evaluates the model or saves a checkpoint for all.
        return make_candidate("never_entered", sorted(late_peers, key=lambda peer: peer.last_completion_ns))

    shortest_wait_ns = min(waits_by_state_id[id(peer)].age_ns for peer in entered_peers)
    if shortest_wait_ns < thresholds.stall_ns - 2 * thresholds.tolerance_ns:
        return None  # The last rank entered too recently.

    # If a host stopped reporting long before the wait began, the job outlived that: only its bridge failed.
    wait_start_ns = now_ns - waiting_task.age_ns
    silent_peers = [
        peer for peer in absent_peers if abs(peer.last_received_ns - wait_start_ns) < thresholds.stall_ns / 2
    ]
    if silent_peers:
        return make_candidate("silent", silent_peers)
    if absent_peers and not is_past_extended_timeout:
        return None  # The missing data of an absent rank may include a declared pause, or work.
    if absent_peers or not job_group.has_all_ranks:
        return make_candidate("unseen_peer", [waiting_state])

    entered_waits = [(peer, waits_by_state_id[id(peer)]) for peer in entered_peers]
    if mismatched_peers := _find_mismatched_collectives(entered_waits, waiting_task.group):
        return make_candidate("other_collective", mismatched_peers)
    last_entered_peer = min(
        entered_peers, key=lambda peer: (waits_by_state_id[id(peer)].age_ns, peer.summary.device)
    )
    if len(entered_peers) > 1 or job_group.is_confirmed:
        return make_candidate("collective", [last_entered_peer])
    return make_candidate("unseen_peer", [last_entered_peer])


def _find_mismatched_collectives(
    waits: list[tuple[ChannelState, OpenTask]], group: str | None
) -> list[ChannelState]:
    """Return the members of `group` whose collective differs from that of a strict majority."""
    names_by_state_id = {id(state): task.ref.name for state, task in waits if task.group == group}
    majority_name, majority_count = Counter(names_by_state_id.values()).most_common(1)[0]
    if 2 * majority_count <= len(names_by_state_id):
        return []
    return [state for state, _ in waits if names_by_state_id.get(id(state), majority_name) != majority_name]


def _find_lagging_ranks(
    job_group: JobGroup, reliable_states: list[ChannelState], now_ns: int, thresholds: Thresholds
) -> Iterator[StallCandidate]:
    """Find idle ranks that stopped earlier in a step than their idle peers.

    This is the only sign of a hang in a source that reports only completed tasks. A job that pauses or runs
    out of requests stops at the same kernel on all ranks that have the same work.
    """
    idle_states = [state for state in reliable_states if _has_new_idle_timeout(state, now_ns, thresholds)]
    if len(idle_states) < MIN_IDLE_RANKS:
        return
    if job_group.is_confirmed and any(
        state.get_idle_duration_ns(now_ns) < thresholds.stall_ns for state in reliable_states
    ):
        return
    comparable_states = [
        state
        for state in idle_states
        if state.last_loss_ns < state.last_communication_ns and not state.find_oldest_open_task(["work"])
    ]
    if not comparable_states:
        return
    for cohort in find_cohorts([b"".join(state.recent_kernel_totals) for state in comparable_states]):
        cohort_states = [comparable_states[index] for index in cohort]
        reference_state = cohort_states[len(cohort_states) // 2]
        peers = [state for state in cohort_states if state.is_synchronized_with(reference_state, thresholds)]
        last_task_names = Counter(peer.last_task and peer.last_task.name for peer in peers)
        majority_name, majority_count = last_task_names.most_common(1)[0]
        leading_peers = [peer for peer in peers if peer.last_task and peer.last_task.name == majority_name]
        if 2 * majority_count <= len(peers) or len(leading_peers) < 2:
            continue
        leading_progress = min(map(_get_step_progress, leading_peers))
        # A rank whose last task was a copy has copied its results out, so it had less work.
        lagging_peers = [
            peer
            for peer in peers
            if _get_step_progress(peer) < leading_progress and not (peer.last_task and peer.last_task.is_copy)
        ]
        if lagging_peers:
            lagging_peers.sort(key=_get_step_progress)
            yield StallCandidate(
                cause="fell_behind",
                suspects=lagging_peers,
                task=lagging_peers[0].last_task,
                age_ns=lagging_peers[0].get_idle_duration_ns(now_ns),
                waiting_channels=leading_peers,
                tracked_task=None,
            )


def _has_new_idle_timeout(state: ChannelState, now_ns: int, thresholds: Thresholds) -> bool:
    """Return whether the channel is idle past its wait timeout, which became known within `stall_ns`."""
    if state.wait_baseline.iteration_count < WARMUP_ITERATIONS:
        return False
    overdue_ns = state.get_idle_duration_ns(now_ns) - state.wait_baseline.get_timeout_ns(thresholds)
    return overdue_ns >= 0 and min(overdue_ns, now_ns - state.baseline_restored_ns) < thresholds.stall_ns


def _get_step_progress(state: ChannelState) -> int:
    return state.summary.completed.compute_count_since_communication
