"""Endpoint names, endpoint state and monitor messages. See docs/reference/endpoints.md."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import EndpointContext, EndpointEvent, EndpointEventKind, Severity, TaggedStruct

MAX_MONITORS = 128
MAX_ENDPOINTS = 1024
MAX_ENDPOINTS_PER_DEVICE = 64
# The limit on distinct events, which keeps `EndpointPolled` within `MAX_PROCESS_MESSAGE_BYTES`.
MAX_PROBE_EVENTS_PER_POLL = 16
MAX_JOB_REPORT_BYTES = 8192
MAX_JOB_REPORT_CONTEXT_BYTES = 512

# Printable ASCII without "/", and not "." or "..".
_PATH_COMPONENT_PATTERN = r"(?!\.\.?(?:/|$))[!-.0-~]{1,63}"
_NUMBER_PATTERN = r"(?:0|[1-9][0-9]{0,8})"
# The endpoints that belong to no accelerator vendor.
_HOST_ENDPOINT_PATTERN = re.compile(
    rf"(?:net|verbs):{_PATH_COMPONENT_PATTERN}"
    rf"|(?:rdma:{_PATH_COMPONENT_PATTERN}|synthetic:{_NUMBER_PATTERN})/{_NUMBER_PATTERN}"
)
_HOST_ENDPOINT_FORMATS = ("net:INTERFACE", "rdma:ADAPTER/PORT", "verbs:ADAPTER")


class Endpoint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    device: int | None = None  # Optional if `name` contains the device number.

    def check_name(self, device_schemes: Sequence[str]) -> None:
        """`device_schemes` are the vendors' schemes, whose address is a device number."""
        scheme, _, address = self.name.partition(":")
        if scheme in device_schemes and re.fullmatch(_NUMBER_PATTERN, address):
            return
        if not _HOST_ENDPOINT_PATTERN.fullmatch(self.name):
            formats = [*_HOST_ENDPOINT_FORMATS, *(f"{device_scheme}:N" for device_scheme in device_schemes)]
            raise TasktapError(
                f"{self.name[:100]!r} is not an endpoint; write {', '.join(formats[:-1])} or {formats[-1]}"
            )

    def resolve_device(self, device_schemes: Sequence[str]) -> int:
        """Validate `name` and `device`, and return the number of the device that the endpoint belongs to."""
        self.check_name(device_schemes)
        scheme, _, address = self.name.partition(":")
        if scheme in device_schemes:
            if self.device not in (None, int(address)):
                raise TasktapError(f"{self.name} belongs to device {address}, not {self.device}")
            return int(address)
        if self.device is None or not 0 <= self.device < 10**9:
            raise TasktapError(f"{self.name} needs a device, from 0 to 999999999")
        return self.device


# Links are "up" or "down". Other endpoints are "ok" or "faulty".
type EndpointState = Literal["starting", "up", "down", "ok", "faulty", "unknown", "unused"]


class EndpointStatus(msgspec.Struct, frozen=True):
    name: str
    device: int
    origin: Literal["discovered", "user"]
    state: EndpointState
    detail: str
    since_ns: int  # The Unix time at which the endpoint entered `state`.
    flaps: int  # The number of times that the link has gone down.
    is_flapping: bool
    errors: int  # The total increase of the error counters, plus the number of faults.


# Requests on the control socket


class AddEndpoint(TaggedStruct, frozen=True, tag="add_endpoint"):
    endpoint: Endpoint


class RemoveEndpoints(TaggedStruct, frozen=True, tag="remove_endpoints"):
    """Remove the endpoint called `name`, or all endpoints of `device`."""

    name: str | None = None
    device: int | None = None


class EndpointsChanged(TaggedStruct, frozen=True, tag="endpoints_changed"):
    names: list[str]


# Messages between the supervisor and a monitor


class CounterReading(msgspec.Struct, frozen=True, array_like=True):
    value: int
    is_saturated: bool = False
    severity: Severity = "warning"


class EndpointReading(TaggedStruct, frozen=True):
    """The state of an endpoint. A monitor sends a reading only when it differs from the previous one."""

    is_up: bool | None = None  # None if the endpoint is not a link.
    detail: str = ""
    context: EndpointContext = msgspec.field(default_factory=dict)
    fault: Severity | None = None
    # The driver's count of link-down transitions. It is read before `is_up`, so it is never newer than
    # `is_up`.
    link_down_counter: CounterReading | None = None
    active_links: tuple[int, ...] = ()  # For an endpoint with several links, those that are up.
    speed_mbit: int = 0
    counters: dict[str, CounterReading] = msgspec.field(default_factory=dict)


class ProbeEvent(msgspec.Struct):
    """An event that a vendor library reported `count` times in one poll."""

    kind: EndpointEventKind
    severity: Severity
    code: str
    detail: str
    context: EndpointContext = msgspec.field(default_factory=dict)
    count: int = 1


class QueryError(TaggedStruct, frozen=True):
    kind: Literal["query_failed", "query_hung", "query_crashed"]
    detail: str
    is_unsupported: bool = False  # The host does not support this query, which is not a fault.


class WatchEndpoint(TaggedStruct, frozen=True):
    # Never reused, so that a late message about a removed endpoint cannot be attributed to a new one.
    endpoint_id: int
    name: str


class UnwatchEndpoint(TaggedStruct, frozen=True):
    endpoint_id: int


class EndpointUnwatched(TaggedStruct, frozen=True):
    """The reply to `UnwatchEndpoint`: the monitor will start no further query of the endpoint."""

    endpoint_id: int


class EndpointPolled(TaggedStruct, frozen=True):
    endpoint_id: int
    time_ns: int
    outcome: EndpointReading | QueryError
    probe_events: list[ProbeEvent] = msgspec.field(default_factory=list)


class EndpointDiscovered(TaggedStruct, frozen=True):
    endpoint: Endpoint | None  # None marks the end of discovery.


# Messages from a job


class JobErrorReport(msgspec.Struct, frozen=True):
    """An error on a job's own queue or endpoint. The job sends it as JSON in a feed frame."""

    endpoint: Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
    code: Annotated[str, msgspec.Meta(max_length=64)]
    time_ns: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
    severity: Severity = "error"
    detail: Annotated[str, msgspec.Meta(max_length=500)] = ""
    context: Annotated[str, msgspec.Meta(max_length=2 * MAX_JOB_REPORT_CONTEXT_BYTES)] = ""  # In hex.
    count: Annotated[int, msgspec.Meta(ge=1, le=2**48)] = 1
    first_ns: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0

    @classmethod
    def from_event(cls, event: EndpointEvent) -> JobErrorReport:
        return cls(
            endpoint=event.endpoint,
            code=event.code,
            time_ns=event.time_ns,
            severity=event.severity,
            detail=event.detail,
            context=str(event.context["raw"]),
            count=event.count,
            first_ns=event.first_ns,
        )

    def to_event(self, device: int, channel: int = 0) -> EndpointEvent:
        return EndpointEvent(
            device=device,
            endpoint=self.endpoint,
            kind="job_error",
            severity=self.severity,
            code=self.code,
            detail=self.detail,
            context={"raw": self.context},
            count=self.count,
            first_ns=self.first_ns or self.time_ns,
            time_ns=self.time_ns,
            channel=channel,
        )
