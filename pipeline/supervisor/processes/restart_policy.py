"""The part of child supervision that differs between roles."""

from typing import ClassVar

from tasktap.supervisor.processes.child import ChildProcess


class RestartPolicy:
    """Hooks that `ProcessManager` calls. The defaults suit a child with no state, such as the gateway."""

    # A run waits for its essential children to start, and fails if one cannot. The other children start
    # afterwards, and never delay, fail or prolong the run.
    is_essential: ClassVar[bool] = True

    def __init__(self, hang_timeout_seconds: float) -> None:
        self._hang_timeout_seconds = hang_timeout_seconds

    def get_hang_timeout_seconds(self) -> float:
        """Return how long a ping may stay unanswered before the child is killed."""
        return self._hang_timeout_seconds

    def has_progressed(self, child: ChildProcess) -> bool:
        """Return whether `child` has done useful work since it started, which resets its failure score."""
        return False

    def should_reset_failure_score(self, child: ChildProcess) -> bool:
        """Return whether the exit of `child` starts a new series of failures, instead of extending one."""
        return self.has_progressed(child)

    def prepare_start(self, child: ChildProcess) -> None:
        """Record any state that is needed before each start of `child`."""

    def handle_start(self, child: ChildProcess) -> None:
        """Send a newly started `child` its assignments."""

    def try_remove_child(self, child: ChildProcess) -> bool:
        """Return True if the exited `child` has been removed from its group, and must not restart."""
        return False

    def handle_crash_loop(self, child: ChildProcess) -> None:
        """React to the exit that puts `child` in a crash loop. This precedes `handle_exit`."""

    def handle_exit(self, child: ChildProcess) -> None:
        """React to an exit of `child`, whose failure score and restart deadline are already updated."""
