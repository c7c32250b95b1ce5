"""Starts the children of a run, receives their messages, and restarts those that exit or hang."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable

import msgspec

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import EventMessage, ProcessFailed
from tasktap.schemas.process_messages import ChildConfig, ChildMessage
from tasktap.supervisor.clock import Clock
from tasktap.supervisor.processes import forkserver
from tasktap.supervisor.processes.child import ChildProcess
from tasktap.supervisor.processes.restart_policy import RestartPolicy

# The minimum time between restarts of a forkserver that no child is waiting for.
FORKSERVER_RESTART_INTERVAL_SECONDS = 10.0


class ProcessManager:
    """Supervises the children of every role. Each child's `RestartPolicy` has the role's behaviour."""

    def __init__(
        self, base_config: ChildConfig, publish_event: Callable[[EventMessage], None], clock: Clock
    ) -> None:
        """Each child gets a copy of `base_config` with its own `name` and `argument`."""
        self.children_ready_event = threading.Event()  # Set once every initial essential child has started.
        self._base_config = base_config
        self._publish_event = publish_event
        self._clock = clock
        self._policy_by_child: dict[ChildProcess, RestartPolicy] = {}
        self._forkserver_restart_deadline = 0.0

    @property
    def essential_children(self) -> list[ChildProcess]:
        return [child for child, policy in self._policy_by_child.items() if policy.is_essential]

    @property
    def all_children_ready(self) -> bool:
        """Whether every essential child has answered a ping at least once."""
        return all(child.was_ever_ready for child in self.essential_children)

    def list_active_children(self) -> list[ChildProcess]:
        """Return the essential children, followed by the others once `children_ready_event` is set."""
        children = self.essential_children
        if self.children_ready_event.is_set():
            children += [child for child, policy in self._policy_by_child.items() if not policy.is_essential]
        return children

    def get_next_restart_deadline(self) -> float:
        return min((child.restart_deadline for child in self.list_active_children()), default=math.inf)

    def add_child(self, name: str, *, role: str, policy: RestartPolicy, argument: str = "") -> ChildProcess:
        """Register a child, which `start_due_children` will start."""
        config = msgspec.structs.replace(self._base_config, name=name, argument=argument)
        child = ChildProcess(role, config, self._clock)
        self._policy_by_child[child] = policy
        return child

    def terminate_children(self, children: Iterable[ChildProcess]) -> None:
        """Kill and unregister `children`, and wait for their exits. Skip any that is already terminated."""
        removed_children = [child for child in children if self._policy_by_child.pop(child, None)]
        for child in removed_children:  # Kill all of them first, so that they exit concurrently.
            child.kill()
        for child in removed_children:
            child.close()

    def start_due_children(self) -> None:
        if self.all_children_ready:
            self.children_ready_event.set()
        now = self._clock.monotonic()
        for child in self.list_active_children():
            if child.restart_deadline <= now:
                self._start_child(child)

    def receive_messages(
        self, child: ChildProcess, handle_message: Callable[[ChildProcess, ChildMessage], None]
    ) -> None:
        """Pass each queued message from `child` to `handle_message`, and then handle its exit, if any."""
        try:
            for message in child.receive_messages():
                handle_message(child, message)
        except EOFError:
            self._handle_exit(child)

    def check_liveness(self, elapsed_seconds: float) -> None:
        """Ping the children, and kill those that hang. `elapsed_seconds` counts towards their timeouts."""
        for child, policy in list(self._policy_by_child.items()):
            if not child.connection:
                continue
            is_alive = child.check_liveness(
                elapsed_seconds=elapsed_seconds,
                hang_timeout_seconds=policy.get_hang_timeout_seconds(),
                has_progressed=functools.partial(policy.has_progressed, child),
            )
            if not is_alive:
                self._handle_exit(child)
        self._restart_dead_forkserver()

    def _restart_dead_forkserver(self) -> None:
        """Replace a dead forkserver in advance, so that the next restart of a child need not wait for it."""
        now = self._clock.monotonic()
        if forkserver.get_forkserver_pid() or now < self._forkserver_restart_deadline:
            return
        if self.all_children_ready:
            self._forkserver_restart_deadline = now + FORKSERVER_RESTART_INTERVAL_SECONDS
            with contextlib.suppress(OSError):
                forkserver.start_forkserver()

    def _start_child(self, child: ChildProcess) -> None:
        policy = self._policy_by_child[child]
        policy.prepare_start(child)
        if child.start(self._publish_event):
            policy.handle_start(child)
        else:
            self._handle_exit(child)

    def _handle_exit(self, child: ChildProcess) -> None:
        policy = self._policy_by_child[child]
        was_crash_looping = child.is_crash_looping
        child.record_exit(should_reset_failure_score=policy.should_reset_failure_score(child))
        is_removed = policy.try_remove_child(child)
        cannot_start = not child.was_ever_ready and (child.is_misconfigured or child.is_crash_looping)
        if cannot_start and policy.is_essential and not is_removed:
            raise TasktapError(f"{child.name} could not start: {child.last_failure}")
        if child.is_crash_looping and not was_crash_looping:
            event = ProcessFailed(
                process=child.name,
                role=child.role,
                reason=str(child.last_failure),
                time_ns=self._clock.time_ns(),
            )
            self._publish_event(event)
            policy.handle_crash_loop(child)
        policy.handle_exit(child)
        if is_removed:
            self.terminate_children([child])
