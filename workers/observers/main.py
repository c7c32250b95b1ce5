"""The observer process. It runs a list of observers, and saves its position for use after a restart."""

import os
import pkgutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from tasktap.client.event_types import Event
from tasktap.client.observer import Observer, ObserverList
from tasktap.client.sequencer import MessageSequencer
from tasktap.client.session import SubscriberSession
from tasktap.client.snapshot import Snapshot
from tasktap.process.connection import SupervisorConnection
from tasktap.process.roles import is_built_in_observer
from tasktap.schemas import wire
from tasktap.schemas.control import SubscriberPosition
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import ObserverFailed, ProcessFailed, ProcessRestarted
from tasktap.schemas.process_messages import HISTORY_READER_PROCESS_NAMES, ChildConfig
from tasktap.schemas.shared_memory import (
    BUILT_IN_OBSERVER_STATE_OFFSET,
    OBSERVER_CURRENT_CHANNEL_WORD,
    OBSERVER_IS_ENDING_WORD,
    OBSERVER_POSITION_OFFSET,
    OBSERVER_PROGRESS_WORD,
)
from tasktap.workers.observers.built_in import BuiltInObserver, ObserverContext
from tasktap.workers.observers.checkpoint import Checkpoint
from tasktap.workers.observers.history_transport import SharedMemoryHistoryTransport


class _ObserverProcessState(msgspec.Struct, array_like=True):
    position: SubscriberPosition
    has_ended: bool = False  # If set, a restarted process must not call `on_end` again.


def main(connection: SupervisorConnection, config: ChildConfig) -> None:
    checkpoint = Checkpoint(
        connection.persistent_state[OBSERVER_POSITION_OFFSET:BUILT_IN_OBSERVER_STATE_OFFSET],
        _ObserverProcessState,
    )
    state = checkpoint.load() or _ObserverProcessState(SubscriberPosition.from_run_start(config.run))
    if not state.has_ended:
        _run_observers(connection, config, state.position, checkpoint)
    while True:  # The supervisor would treat an exit as a crash.
        connection.receive_command()


def _run_observers(
    connection: SupervisorConnection,
    config: ChildConfig,
    position: SubscriberPosition,
    checkpoint: Checkpoint[_ObserverProcessState],
) -> None:
    """Deliver the events after `position` to the observers of `config`, until the run ends."""
    run_directory = Path(os.fsdecode(config.directory))
    history_transport = None
    command_fd = connection.fileno()
    handle_commands: Callable[[], object] = connection.receive_command
    if config.name in HISTORY_READER_PROCESS_NAMES:
        history_transport = SharedMemoryHistoryTransport(connection)
        command_fd = history_transport.fileno()
        handle_commands = history_transport.handle_ready_descriptors
    context = ObserverContext(
        settings=config.settings,
        run_directory=run_directory,
        persistent_state=connection.persistent_state[BUILT_IN_OBSERVER_STATE_OFFSET:],
        send_to_supervisor=connection.send,
        send_heartbeat=connection.send_heartbeat,
        get_position=lambda: sequencer.position,
        find_history=history_transport.find_history if history_transport else lambda _: None,
    )
    targets = config.argument.split("\n")
    observers = ObserverList((_load_observer(target, context) for target in targets), connection.send)
    built_in_observers = [observer for observer in observers if isinstance(observer, BuiltInObserver)]
    for observer in built_in_observers:
        position = observer.restore_state(config.run) or SubscriberPosition.from_run_start(config.run)
    status_words = connection.persistent_state_words
    if status_words[OBSERVER_IS_ENDING_WORD] and not built_in_observers:
        # New instances have seen none of the run's events, so their `on_end` would report wrong results.
        connection.send(
            ObserverFailed(
                observer=config.name, error="on_end was cut short", count=1, time_ns=time.time_ns()
            )
        )
        observers = ObserverList()

    def end_observers() -> None:
        status_words[OBSERVER_IS_ENDING_WORD] = 1
        observers.end()

    session = SubscriberSession(
        run_directory,
        config.name,
        None,
        recent_seconds=0,
        reconnect=False,
        timeout_seconds=None,
        position=position,
        on_end=end_observers,
        snapshot_seconds=observers.snapshot_seconds,
        history_transport=history_transport,
        orders_run_events=any(observer.needs_ordered_events for observer in built_in_observers),
    )
    assert session.sequencer
    sequencer: MessageSequencer = session.sequencer

    while not session.is_finished:
        event = session.poll()
        if event is not None:
            _deliver_event(observers, event, status_words)
            checkpoint.save(_ObserverProcessState(sequencer.position))
            if history_transport and isinstance(event, Snapshot):
                session.schedule_snapshot(observers.snapshot_seconds or 0)
        if not session.is_finished:
            for observer in built_in_observers:
                observer.run_periodic_tasks()
        timeout_seconds = session.get_poll_timeout_ms() / 1000 if event is None else 0
        readable, _, _ = zmq.select([command_fd, *session.get_poll_sockets()], [], [], timeout_seconds)
        if command_fd in readable:
            handle_commands()
    checkpoint.save(_ObserverProcessState(sequencer.position, has_ended=True))


def _deliver_event(observers: ObserverList, event: Event, status_words: memoryview) -> None:
    """Deliver `event`, and increment the progress count that is used for crash-loop detection.

    After a crash, only an event of the channel that was being delivered counts as progress.
    `ProcessRestarted`, `ProcessFailed` and `Snapshot` never count.
    """
    channel_id = 1 + getattr(event, "channel", wire.RUN_CHANNEL)
    if not status_words[OBSERVER_CURRENT_CHANNEL_WORD]:
        status_words[OBSERVER_CURRENT_CHANNEL_WORD] = channel_id
    observers.dispatch_event(event)
    if status_words[OBSERVER_CURRENT_CHANNEL_WORD] == channel_id:
        status_words[OBSERVER_CURRENT_CHANNEL_WORD] = 0
        if not isinstance(event, ProcessRestarted | ProcessFailed | Snapshot):
            status_words[OBSERVER_PROGRESS_WORD] += 1


def _load_observer(target: str, context: ObserverContext) -> Observer:
    """Import and instantiate `target`, which has the form "module:Class"."""
    sys.path.insert(0, str(Path.cwd()))
    try:
        observer_class = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise TasktapError(f"cannot load {target}: {error}") from None
    if not (isinstance(observer_class, type) and issubclass(observer_class, Observer)):
        raise TasktapError(f"{target} is not a subclass of tasktap.Observer")
    # This process is killed without a flush, and shares stdout with others, so it writes each complete line.
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    arguments = [context] if is_built_in_observer(target) else []
    return observer_class(*arguments)
