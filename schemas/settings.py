"""The settings of a run, and their validation."""

import difflib
import re
from typing import Any, Literal

import msgspec

from tasktap.schemas import limits
from tasktap.schemas.address import split_address
from tasktap.schemas.endpoints import Endpoint
from tasktap.schemas.errors import TasktapError, check_range
from tasktap.schemas.nats import Login, check_printable_name, parse_server_urls
from tasktap.schemas.teams import TeamDeviceList, TeamSplit
from tasktap.schemas.wire import KIND_NAMES

PATH_SETTINGS = ("stall_traces", "directory", "sysfs", "key", "allow", "record")
MAX_KERNEL_PATTERNS = 256


class KernelPatterns(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Regular expressions that are searched for in kernel names. `compute` takes precedence."""

    communication: tuple[str, ...] = ()
    compute: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for kind, patterns in msgspec.structs.asdict(self).items():
            key = f"kernel_kinds.{kind}"
            check_range(f"the number of patterns in {key}", len(patterns), 0, MAX_KERNEL_PATTERNS)
            for pattern in patterns:
                try:
                    matches_empty_name = re.search(pattern, "") is not None
                except (re.PatternError, OverflowError, RecursionError) as error:
                    raise TasktapError(
                        f"{key}: {pattern[:80]!r} is not a valid regular expression: {error}"
                    ) from None
                if matches_empty_name:
                    raise TasktapError(
                        f"{key}: {pattern[:80]!r} matches the empty string, and so would match any kernel"
                    )


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    directory: str | None = None
    workers: int = 1
    wait_for: int = 0
    speed: float | None = None
    follow: bool = False
    kinds: tuple[str, ...] = KIND_NAMES
    kernel_kinds: KernelPatterns = KernelPatterns()
    batch_ms: float = 75
    history_mb: int = 64
    hang_seconds: float = 5
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    observers: tuple[str, ...] = ()
    isolate_observers: bool = False
    # `make_settings` defaults this to True. Only temporary runs, such as an export, load no plugins.
    plugins: bool = False
    metrics: str | None = None
    metrics_kernels: int = 500
    teams: dict[str, TeamDeviceList | TeamSplit] = {}
    max_teams: int = 40
    record: str | None = None
    record_mb: int = 1000
    discover_endpoints: bool = False  # `tasktap run` defaults this to True.
    endpoints: tuple[Endpoint, ...] = ()  # `vendors.registry.check_endpoints` validates these.
    ignore_endpoints: tuple[str, ...] = ()
    endpoint_poll_ms: float = 1000
    sysfs: str = "/sys"
    watch: bool = False  # `make_settings` defaults this to True. It has no effect without a live source.
    stall_seconds: float = 30
    straggler_seconds: float = 30
    straggler_percent: float = 20
    stall_traces: str | None = None
    stall_trace_mb: float = 16
    group: str | None = None
    feed_group: str | None = None
    listen: str | None = None
    key: str | None = None
    allow: str | None = None
    nats: str | None = None
    nats_host: str | None = None  # If None, the supervisor substitutes the host name.
    nats_tasks: bool = False
    nats_teams: tuple[str, ...] = ()
    nats_stream_mb: int = 2048
    nats_replicas: int | None = None
    nats_login: Login = Login()

    def __post_init__(self) -> None:
        check_range("--workers", self.workers, 1, limits.MAX_WORKERS)
        check_range("--wait-for", self.wait_for, 0, limits.MAX_SUBSCRIBERS)
        check_range("--max-teams", self.max_teams, 1, limits.MAX_TEAMS)
        check_range("--batch-ms", self.batch_ms, 0.1, 1000)
        check_range("--history-mb", self.history_mb, 4, 65536)
        check_range("--hang-seconds", self.hang_seconds, 0.5, 3600)
        check_range("--metrics-kernels", self.metrics_kernels, 0, 2000)
        if self.metrics is not None:
            split_address("--metrics", self.metrics)
        check_range("--record-mb", self.record_mb, 1, 1e8)
        if self.record is not None and not (self.record and self.record.isprintable()):
            raise TasktapError(f"--record needs a printable directory path, not {self.record!r}")
        check_range("--endpoint-poll-ms", self.endpoint_poll_ms, 10, 60_000)
        check_range("--stall-seconds", self.stall_seconds, 0.5, 86400)
        check_range("--straggler-seconds", self.straggler_seconds, 0.5, 300)
        check_range("--straggler-percent", self.straggler_percent, 2, 1000)
        check_range("--stall-trace-mb", self.stall_trace_mb, 0, 200)
        if self.nats is not None:
            parse_server_urls(self.nats)
        if self.nats_host is not None:
            check_printable_name("--nats-host", self.nats_host)
        check_range("nats_stream_mb", self.nats_stream_mb, 16, 1e9)
        check_range("nats_replicas", 1 if self.nats_replicas is None else self.nats_replicas, 1, 5)
        if self.speed is not None:
            check_range("--speed", self.speed, 1e-6, 1e6)
        for kind in self.kinds:
            if kind not in KIND_NAMES:
                raise TasktapError(f"unknown task kind {kind!r}; the kinds are {', '.join(KIND_NAMES)}")


def make_settings(values: dict[str, Any]) -> Settings:
    """Convert `values` from a command line, a config file or the Python API. Errors name the invalid key."""
    _check_setting_names(values)
    _check_team_members(values.get("teams"))
    values = {"plugins": True, "watch": True} | values
    if isinstance(values.get("nats"), list):
        values["nats"] = ",".join(map(str, values["nats"]))
    if type(values.get("metrics")) is int:  # A bare port. `isinstance` would also accept a bool.
        values["metrics"] = str(values["metrics"])
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        message, _, key = str(error).rpartition(" - at `$.")
        raise TasktapError(f"{key.rstrip('`')}: {message.replace('`', '').lower()}") from None


def _check_setting_names(values: dict[str, Any]) -> None:
    for key in values.keys() - set(Settings.__struct_fields__):
        message = f"unknown setting {key!r}"
        if suggestions := difflib.get_close_matches(key, [*Settings.__struct_fields__, "sources"], n=1):
            message += f"; did you mean {suggestions[0]!r}?"
        raise TasktapError(message)


def _check_team_members(teams: object) -> None:
    """Validate each team separately, because msgspec omits dictionary keys from its error messages."""
    if not isinstance(teams, dict):
        return
    for name, members in teams.items():
        try:
            msgspec.convert(members, TeamDeviceList | TeamSplit)
        except msgspec.ValidationError as error:
            raise TasktapError(f"teams.{name}: {str(error).replace('`', '').lower()}") from None
