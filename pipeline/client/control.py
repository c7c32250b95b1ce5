"""Single requests to a supervisor on this host: status, scaling, pauses, endpoints and teams."""

import operator
import time
from collections.abc import Iterable

import msgspec
import zmq

from tasktap.client.connection import ClientConnection, PathLike
from tasktap.run_directory import resolve_run_directory
from tasktap.schemas import control
from tasktap.schemas.endpoints import AddEndpoint, Endpoint, EndpointsChanged, RemoveEndpoints
from tasktap.schemas.errors import TasktapError, check_range
from tasktap.schemas.teams import WORLD_TEAM_NAME, Team, TeamSplit
from tasktap.util.text import sanitize_text
lazy from tasktap.vendors.registry import list_device_schemes

REQUEST_TIMEOUT_SECONDS = 10
SCALE_TIMEOUT_SECONDS = 60
_MAX_REQUEST_INTEGER = 2**31  # MessagePack cannot encode arbitrarily large integers.
_MAX_ENDPOINT_DEVICE = 10**9 - 1


class NoSupervisorError(TasktapError):
    """No supervisor is listening in the run directory."""


def status(directory: PathLike | None = None) -> control.RunStatus:
    """Return the processes of the running supervisor, and its channels with their ledgers."""
    return send_control_request(directory, control.GetStatus(), control.RunStatus)


def scale(workers: int, directory: PathLike | None = None) -> None:
    """Set the number of workers, and return once the channels have moved."""
    worker_count = max(min(workers, _MAX_REQUEST_INTEGER), -_MAX_REQUEST_INTEGER)
    send_control_request(directory, control.Scale(worker_count), control.Scaled, SCALE_TIMEOUT_SECONDS)


def pause(
    seconds: float = control.DEFAULT_PAUSE_SECONDS,
    devices: Iterable[int] | None = None,
    directory: PathLike | None = None,
) -> list[int]:
    """Release Ascend `devices` (by default all) to another profiler, and return them once they are free."""
    check_range("--seconds", seconds, *control.PAUSE_SECONDS_RANGE)
    request = control.Pause(float(seconds), _normalize_devices(devices))
    return send_control_request(directory, request, control.PauseReply).devices


def resume(devices: Iterable[int] | None = None, directory: PathLike | None = None) -> list[int]:
    """End a pause early. Return the devices after one attempt to reopen each, which fails if it is busy."""
    request = control.Resume(_normalize_devices(devices))
    return send_control_request(directory, request, control.PauseReply).devices


def expect_pause(
    seconds: float,
    devices: Iterable[int] | None = None,
    directory: PathLike | None = None,
    *,
    reason: str = "",
) -> None:
    """Report no stall in the jobs of `devices` (by default all) for `seconds`. 0 cancels an earlier call."""
    _, max_seconds = control.PAUSE_SECONDS_RANGE
    check_range("--seconds", seconds, 0, max_seconds)
    request = control.ExpectPause(
        seconds=float(seconds),
        devices=_normalize_devices(devices),
        reason=sanitize_text(reason, control.MAX_REASON_CHARACTERS),
    )
    send_control_request(directory, request, control.PauseReply)


def _normalize_devices(devices: Iterable[int] | None) -> list[int] | None:
    if devices is None:
        return None
    sorted_devices = sorted(set(map(int, devices)))
    if not sorted_devices or sorted_devices[0] < 0 or sorted_devices[-1] > _MAX_REQUEST_INTEGER:
        raise TasktapError("devices must be one or more device numbers, or None for all")
    return sorted_devices


def add_endpoint(name: str, device: int | None = None, directory: PathLike | None = None) -> None:
    """Monitor the endpoint `name`. The first endpoint of a device starts that device's monitor process."""
    endpoint = Endpoint(name, None if device is None else operator.index(device))
    endpoint.resolve_device(list_device_schemes())  # Raises an error for an invalid name or device.
    send_control_request(directory, AddEndpoint(endpoint), EndpointsChanged)


def remove_endpoints(
    name: str | None = None, device: int | None = None, directory: PathLike | None = None
) -> list[str]:
    """Stop monitoring the endpoint `name`, or all of `device`. Return their names once polling has ended."""
    if (name is None) == (device is None):
        raise TasktapError("give either an endpoint or a device")
    if name is not None:
        Endpoint(name).check_name(list_device_schemes())
    if device is not None:
        device = operator.index(device)
        check_range("the device", device, 0, _MAX_ENDPOINT_DEVICE)
    return send_control_request(directory, RemoveEndpoints(name, device), EndpointsChanged).names


def teams(directory: PathLike | None = None) -> dict[str, Team]:
    """Return every team by name, oldest first."""
    return {team.name: team for team in status(directory).teams}


def create_team(name: str, devices: Iterable[int], directory: PathLike | None = None) -> Team:
    return _send_team_request(control.CreateTeam(name, list(map(int, devices))), directory)[name]


def split_team(
    name: str,
    parent: str = WORLD_TEAM_NAME,
    *,
    start: int = 0,
    stride: int = 1,
    size: int,
    directory: PathLike | None = None,
) -> Team:
    """Create a team whose rank `i` is rank `start + i * stride` of `parent`."""
    split = TeamSplit(size=size, start=start, stride=stride, parent=parent)
    return _send_team_request(control.CreateTeam(name, split), directory)[name]


def add_to_team(name: str, devices: Iterable[int], directory: PathLike | None = None) -> Team:
    return _send_team_request(control.JoinTeam(name, list(map(int, devices))), directory)[name]


def remove_from_team(name: str, devices: Iterable[int], directory: PathLike | None = None) -> Team | None:
    """Return the team, or None if it was destroyed because no device remains."""
    return _send_team_request(control.LeaveTeam(name, list(map(int, devices))), directory).get(name)


def destroy_team(name: str, directory: PathLike | None = None) -> None:
    """Destroy the team `name`. Teams that were split from it remain."""
    _send_team_request(control.LeaveTeam(name, None), directory)


def _send_team_request(request: control.TeamRequest, directory: PathLike | None) -> dict[str, Team]:
    try:
        # msgspec checks types and constraints only when it decodes.
        msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=type(request))
    except msgspec.ValidationError, OverflowError, UnicodeError:
        raise TasktapError("a team's name is text, and its devices up to 4,096 numbers from 0") from None
    return {team.name: team for team in send_control_request(directory, request, control.Teams).teams}


def send_control_request[Reply](
    directory: PathLike | None,
    request: control.ControlRequest,
    reply_type: type[Reply],
    timeout_seconds: int = REQUEST_TIMEOUT_SECONDS,
) -> Reply:
    """Send `request` on a new connection and return the reply. A refusal raises TasktapError."""
    path = resolve_run_directory(directory)
    no_supervisor_error = NoSupervisorError(
        f"no supervisor is running in {path}; start one with `tasktap run`"
    )
    try:
        connection = ClientConnection(path)
    except FileNotFoundError:
        raise no_supervisor_error from None
    try:
        connection.send_request(request)
        poller = zmq.Poller()
        poller.register(connection.control_socket, zmq.POLLIN)
        poller.register(connection.monitor_socket, zmq.POLLIN)
        deadline = time.monotonic() + timeout_seconds
        while not (reply_and_frames := connection.receive_reply()):
            if connection.poll_state().is_terminal:
                raise no_supervisor_error
            remaining_ms = max(int((deadline - time.monotonic()) * 1000), 0)
            if not poller.poll(remaining_ms):
                raise TasktapError(f"the supervisor in {path} did not answer within {timeout_seconds} s")
    finally:
        connection.close()
    reply, _ = reply_and_frames
    if isinstance(reply, control.Refused):
        raise TasktapError(reply.reason)
    assert isinstance(reply, reply_type)
    return reply
