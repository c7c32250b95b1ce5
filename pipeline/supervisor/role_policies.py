"""The restart policies of producers, workers and observers."""

from collections.abc import Callable
from typing import override

from tasktap.supervisor.channels.manager import ChannelManager
from tasktap.supervisor.control_server import ControlServer
from tasktap.supervisor.processes.child import ChildProcess
from tasktap.supervisor.processes.restart_policy import RestartPolicy
from tasktap.supervisor.run_state import RunStateMachine

# Short enough that a restarted worker can drain its channels before `STOP_DRAIN_TIMEOUT_SECONDS`.
STOP_HANG_TIMEOUT_SECONDS = 1.0


class ChannelOwnerPolicy(RestartPolicy):
    """For producers and workers. They progress when one of their channels advances."""

    def __init__(
        self, hang_timeout_seconds: float, channel_manager: ChannelManager, state_machine: RunStateMachine
    ) -> None:
        super().__init__(hang_timeout_seconds)
        self._channel_manager = channel_manager
        self._state_machine = state_machine

    @override
    def get_hang_timeout_seconds(self) -> float:
        hang_timeout_seconds = super().get_hang_timeout_seconds()
        if self._state_machine.state == "stopping":
            return min(hang_timeout_seconds, STOP_HANG_TIMEOUT_SECONDS)
        return hang_timeout_seconds

    @override
    def has_progressed(self, child: ChildProcess) -> bool:
        channels = self._channel_manager.list_owned_channels(child)
        return any(channel.has_progressed(child) for channel in channels)

    @override
    def handle_start(self, child: ChildProcess) -> None:
        for channel in self._channel_manager.list_owned_channels(child):
            channel.attach_child(child)

    @override
    def handle_exit(self, child: ChildProcess) -> None:
        self._channel_manager.handle_child_exit(child)


class WorkerPolicy(ChannelOwnerPolicy):
    """A worker that exits while it joins or leaves the pool is not restarted."""

    def __init__(
        self,
        hang_timeout_seconds: float,
        channel_manager: ChannelManager,
        state_machine: RunStateMachine,
        *,
        remove_exited_worker: Callable[[ChildProcess], bool],
    ) -> None:
        super().__init__(hang_timeout_seconds, channel_manager, state_machine)
        self._remove_exited_worker = remove_exited_worker

    @override
    def try_remove_child(self, child: ChildProcess) -> bool:
        return self._remove_exited_worker(child)


class ObserverPolicy(RestartPolicy):
    """An observer progresses when its progress marker changes. A crash loop is an error of the run."""

    def __init__(
        self, hang_timeout_seconds: float, channel_manager: ChannelManager, control_server: ControlServer
    ) -> None:
        super().__init__(hang_timeout_seconds)
        self.error_by_process: dict[str, str] = {}
        self._channel_manager = channel_manager
        self._control_server = control_server
        self._marker_at_start_by_process: dict[str, int] = {}

    @override
    def has_progressed(self, child: ChildProcess) -> bool:
        return child.progress_marker != self._marker_at_start_by_process[child.name]

    @override
    def prepare_start(self, child: ChildProcess) -> None:
        self._marker_at_start_by_process[child.name] = child.progress_marker

    @override
    def handle_start(self, child: ChildProcess) -> None:
        if child in self._channel_manager.history_readers:
            for channel in self._channel_manager.open_channels.values():
                channel.attach_history_reader(child)

    @override
    def handle_crash_loop(self, child: ChildProcess) -> None:
        self.error_by_process[child.name] = child.describe_crash_loop()
        self._control_server.remove_subscriber(child.name)
