"""`tasktap.subscribe`, and the blocking and asyncio iterator that it returns."""

import contextlib
import operator
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, Self
lazy import asyncio

import zmq

from tasktap.client.batch import Task, TaskBatch
from tasktap.client.callbacks import Watch, WatchRegistry
from tasktap.client.connection import PathLike, ZmqSocket, is_socket_readable, resolve_target
from tasktap.client.event_types import Event as Event
from tasktap.client.session import SubscriberSession
from tasktap.client.timer import Timer
from tasktap.schemas.control import MAX_FILTER_DEVICES
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.nats import Login, check_printable_name, is_nats_url, parse_server_urls

# Lazy, so that a local subscriber does not load the NATS client.
lazy from tasktap.client.fleet.event_filter import FleetEventFilter
lazy from tasktap.client.fleet.session import FleetSession


class SubscriptionBackend(Protocol):
    """The interface of `SubscriberSession` and `FleetSession`. Only `close` may block."""

    is_finished: bool
    published_ns: int

    @property
    def connection_error(self) -> str: ...

    def advance_handshake(self) -> bool: ...

    def poll(self) -> Event | None: ...

    def get_poll_sockets(self) -> Sequence[ZmqSocket | int]: ...

    def get_poll_timeout_ms(self, deadline: float | None = None) -> int: ...

    def requeue_last_event(self) -> None: ...

    def close(self) -> None: ...


def subscribe(
    where: PathLike | None = None,
    *,
    devices: Iterable[int] | None = None,
    team: str | None = None,
    recent_seconds: float = 0,
    snapshot_seconds: float | None = None,
    reconnect: bool = False,
    timeout: float | None = None,
    key: PathLike | None = None,
    server_key: PathLike | None = None,
    hosts: Iterable[str] | None = None,
    tasks: bool = True,
    durable: str | None = None,
    login: Login | None = None,
) -> Subscription:
    """Subscribe to a run. Use the result in `with` or `async with`, and iterate it.

    where: a run directory, `tcp://HOST:PORT` for a gateway, or `nats://HOST:PORT` for the fleet. By
        default, TASKTAP_DIR or the user's default run directory.
    devices: only these devices' channels. Events of the whole run are always delivered.
    team: only the channels of this team, following changes of its membership.
    recent_seconds: start this far in the past, as far as history reaches.
    snapshot_seconds: also yield a Snapshot of the running tasks at this interval.
    reconnect: when the run ends or its supervisor dies, wait for the next one and yield NewRun.
    timeout: the seconds to wait for a supervisor. By default, there is no limit.
    key, server_key: your `.key_secret` file and the gateway's `.key` file, if it uses CURVE.

    Only for the fleet:
    hosts: only these hosts.
    tasks: if false, omit the tasks of hosts that send them.
    durable: a name under which the server stores this reader's offsets, so that it can resume.
    login: credentials and TLS files. By default, from the environment.
    """
    selected_devices = None if devices is None else _validate_devices(devices)
    # The condition is written so that NaN fails it.
    if not (recent_seconds >= 0 and (timeout or 0) >= 0 and (snapshot_seconds or 0) >= 0):
        raise ValueError(
            f"recent_seconds={recent_seconds}, snapshot_seconds={snapshot_seconds} and timeout={timeout}"
            " cannot be negative"
        )
    if is_nats_url(where):
        if key or server_key:
            raise TasktapError("a key and a server's key go with a gateway's tcp://HOST:PORT")
        if durable is not None:
            check_printable_name("a durable reader's name", durable)
        parse_server_urls(str(where))  # Raises an error for an invalid URL.
        if isinstance(hosts, str):
            hosts = [hosts]
        event_filter = FleetEventFilter(
            hosts=None if hosts is None else frozenset(hosts), devices=selected_devices, team=team
        )
        return Subscription(
            lambda _: FleetSession(
                str(where),
                login or Login(),
                event_filter,
                include_tasks=tasks,
                durable_name=durable,
                recent_seconds=recent_seconds,
                snapshot_seconds=snapshot_seconds,
                timeout_seconds=timeout,
            )
        )
    if not (hosts is None and tasks and durable is None and login is None):
        raise TasktapError("hosts, tasks, durable and login go with the fleet's nats://HOST:PORT")
    target = resolve_target(where, key, server_key)
    return Subscription(
        lambda subscriber_name: SubscriberSession(
            target,
            subscriber_name,
            selected_devices,
            recent_seconds=recent_seconds,
            reconnect=reconnect,
            timeout_seconds=timeout,
            snapshot_seconds=snapshot_seconds,
            team=team,
        )
    )


def _validate_devices(devices: Iterable[int]) -> frozenset[int]:
    device_set = frozenset(map(operator.index, devices))
    if len(device_set) > MAX_FILTER_DEVICES or not all(0 <= device < 2**32 for device in device_set):
        raise ValueError(f"devices must be at most {MAX_FILTER_DEVICES} numbers, each from 0 to 2**32 - 1")
    return device_set


class Subscription:
    """An iterator of events that ends when the run does. It is not thread-safe.

    Everything that is published after `__enter__` returns is either delivered or counted in a Gap.
    """

    def __init__(self, create_backend: Callable[[str], SubscriptionBackend]) -> None:
        self.name = secrets.token_hex(8)  # Identifies this subscriber to the supervisor.
        self._create_backend = create_backend
        self._started_backend: SubscriptionBackend | None = None
        self._watches = WatchRegistry()
        # These persist, so that a callback that raises loses neither its batch nor the other callbacks.
        self._current_event: Event | None = None
        self._due_callbacks: Iterator[tuple[Watch, Task]] = iter(())
        self._wake_waiter: Callable[[], None] | None = None

    def on_complete(
        self,
        device: int,
        stream: int,
        task: int,
        callback: Callable[[Task], object],
        *,
        once: bool = True,
        channel: int | None = None,
    ) -> Watch:
        """Call `callback(task)` when that task next completes, or at every replay if not `once`.

        Callbacks run during iteration, just before the batch with the task is yielded. Name a
        `channel` where two jobs share the device.
        """
        return self._watches.add_watch(device, stream, task, callback, once=once, channel=channel)

    def wait(self) -> bool:
        """Discard events until no callback is waiting. Return False if the run ends first."""
        while self._watches and next(self, None) is not None:
            pass
        return not self._watches

    async def wait_async(self) -> bool:
        """The asyncio equivalent of `wait`."""
        while self._watches and await anext(self, None) is not None:
            pass
        return not self._watches

    def close(self) -> None:
        if self._wake_waiter:
            self._wake_waiter()
        self._current_event = None
        self._due_callbacks = iter(())
        with contextlib.suppress(TasktapError):  # Raised if the backend cannot be created.
            self._backend.close()

    def __enter__(self) -> Self:
        try:
            while not (self.has_ended or self._backend.advance_handshake()):
                self._wait_for_input()
        except BaseException:
            self.close()
            raise
        return self

    async def __aenter__(self) -> Self:
        try:
            while not (self.has_ended or self._backend.advance_handshake()):
                await self._wait_for_input_async()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type:
            self._backend.requeue_last_event()
        self.close()

    async def __aexit__(self, error_type: object, *_: object) -> None:
        self.__exit__(error_type)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if (event := self.receive()) is None:
            raise StopIteration
        return event

    async def __anext__(self) -> Event:
        await asyncio.sleep(0)  # A busy stream must not starve the other tasks.
        while (event := self._poll_event()) is None:
            if self.has_ended:
                raise StopAsyncIteration
            await self._wait_for_input_async()
        return event

    def receive(self, timeout: float | None = None) -> Event | None:
        """Return the next event, or None if the run has ended or `timeout` seconds pass first."""
        timeout_timer = Timer(timeout)
        while (event := self._poll_event()) is None:
            if self.has_ended or timeout_timer.is_expired:
                break
            self._wait_for_input(timeout_timer.deadline)
        return event

    @property
    def has_ended(self) -> bool:
        return self._backend.is_finished

    @property
    def trouble(self) -> str:
        """The reason why the supervisor or server cannot be read, or an empty string if it can."""
        return self._started_backend.connection_error if self._started_backend else ""

    @property
    def published_ns(self) -> int:
        """The Unix time at which a live channel published the last event received. 0 for any other event.

        For the fleet it is the time at which the event's message was made, by the server's clock.
        """
        return self._started_backend.published_ns if self._started_backend else 0

    @property
    def _backend(self) -> SubscriptionBackend:
        if self._started_backend is None:
            self._started_backend = self._create_backend(self.name)
        return self._started_backend

    def _poll_event(self) -> Event | None:
        """Return the next event if one is ready, after running the callbacks for its tasks."""
        if self._current_event is None:
            self._current_event = self._backend.poll()
            if isinstance(self._current_event, TaskBatch):
                self._due_callbacks = self._watches.iter_due_callbacks(self._current_event)
        while due_callback := next(self._due_callbacks, None):
            watch, task = due_callback
            watch.callback(task)
        event = self._current_event
        self._current_event = None
        return event

    def _wait_for_input(self, deadline: float | None = None) -> None:
        sockets = self._backend.get_poll_sockets()
        timeout_ms = self._backend.get_poll_timeout_ms(deadline)
        if sockets:
            zmq.zmq_poll([(socket, zmq.POLLIN) for socket in sockets], timeout_ms)
        else:
            time.sleep(timeout_ms / 1000)

    async def _wait_for_input_async(self) -> None:
        if self._wake_waiter:
            raise RuntimeError("another task is already waiting on this subscription")
        sockets = self._backend.get_poll_sockets()
        # The descriptor of a ZeroMQ socket is edge-triggered: it signals only input after this check.
        if any(is_socket_readable(socket) for socket in sockets if not isinstance(socket, int)):
            return
        loop = asyncio.get_running_loop()
        wakeup_event = asyncio.Event()
        fds = [socket if isinstance(socket, int) else socket.fileno() for socket in sockets]

        def wake_waiter() -> None:
            # The readers are removed synchronously, because the descriptors can be reused after `close`.
            while fds:
                loop.remove_reader(fds.pop())
            timer.cancel()
            wakeup_event.set()

        timer = loop.call_later(self._backend.get_poll_timeout_ms() / 1000, wake_waiter)
        for fd in fds:
            loop.add_reader(fd, wake_waiter)
        self._wake_waiter = wake_waiter
        try:
            await wakeup_event.wait()
        finally:
            wake_waiter()
            self._wake_waiter = None
