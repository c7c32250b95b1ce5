"""The base class of the built-in observers, and the services that their process gives them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tasktap.client.observer import Observer
from tasktap.schemas.control import SubscriberPosition
from tasktap.schemas.process_messages import ChildMessage
from tasktap.schemas.settings import Settings
from tasktap.shm.history import ChannelHistory


@dataclass(frozen=True, kw_only=True)
class ObserverContext:
    settings: Settings
    run_directory: Path
    persistent_state: memoryview  # Zeroed at first. After a restart, it is as the previous process left it.
    send_to_supervisor: Callable[[ChildMessage], None]
    send_heartbeat: Callable[[], None]  # Prevents a hang timeout during long work.
    # Returns the position just after the current event. It is valid only after `restore_state`.
    get_position: Callable[[], SubscriberPosition]
    # Returns an open channel's history, or None. Only the `HISTORY_READER_PROCESS_NAMES` have any mapped.
    find_history: Callable[[int], ChannelHistory | None]


class BuiltInObserver(Observer):
    """An observer that saves its position with its output, so that a restart repeats no event."""

    needs_ordered_events = False  # See `orders_run_events` of `SubscriberSession`.

    def __init__(self, context: ObserverContext) -> None:
        self.context = context

    def restore_state(self, run: str) -> SubscriberPosition | None:
        """Load the saved state, and return the position to resume from; None for the start of `run`."""
        raise NotImplementedError

    def run_periodic_tasks(self) -> None:
        """Called after each event, and at each heartbeat while there are no events."""
